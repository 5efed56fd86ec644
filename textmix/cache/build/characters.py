"""Counts the characters of a task's text, for its cache's statistics and for rates."""

import collections
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from textmix.core import columns, dtypes, specs
from textmix.core.blocks import Block
from textmix.core.compiled import compiled
from textmix.core.functions import unwrapped
from textmix.core.projection import FieldUse, paths
from textmix.core.steps import Schema, Step
from textmix.definitions import TaskDefinition
from textmix.preprocessors import tokens
from textmix.preprocessors.pipeline import Pipeline, RecordedStep
from textmix.preprocessors.placeholder import keep_fields


@compiled
def _code_points(text: np.ndarray) -> int:
    count = 0
    for index in range(len(text)):
        count += text[index] & 0xC0 != 0x80
    return count


def _characters(column: pa.Array) -> int:
    while pa.types.is_large_list(column.type):
        column = columns.values(column)
    start, stop = columns.offsets(column)[[0, -1]]
    if start == stop:
        return 0
    return int(_code_points(np.frombuffer(column.buffers()[2], np.uint8, stop - start, start)))


def texts(schema: Schema) -> list[str]:
    spec = schema.spec if isinstance(schema.spec, Mapping) else {}
    return [
        key for key, each in spec.items() if specs.is_leaf(each) and each.dtype == dtypes.string
    ]


class Characters:
    """Counts the text of the examples that come out of some preprocessors.

    Text that does not last to the end, even as `<key>_pretokenized`, is counted before it is
    tokenized.
    """

    def __init__(self, task: TaskDefinition):
        self._outputs = task.output_features
        self._early: collections.Counter[str] = collections.Counter()
        self._late: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def _step(self, schema: Schema, counter: collections.Counter[str]) -> Step:
        names = {key.removesuffix("_pretokenized"): key for key in sorted(texts(schema))}
        counter.update(dict.fromkeys(names, 0))

        def run(block: Block) -> Block:
            counts = {name: _characters(block[key]) for name, key in names.items()}
            with self._lock:
                counter.update(counts)
            return block

        # Until the output features are made, the steps after a cache may read any field.
        made = paths(schema.spec, self._outputs)
        use = FieldUse(made, list(names.values())) if made or counter is self._early else None
        return Step("count characters", schema, run, use=use)

    def through(self, pipeline: Pipeline, steps: Sequence[RecordedStep]) -> Pipeline:
        """Returns a pipeline after some preprocessors, with steps that count between them."""
        if steps and unwrapped(steps[-1].preprocessor.function) is keep_fields:
            # The counts must not depend on which fields are stored.
            return self.through(pipeline, steps[:-1]).extended(steps[-1])

        for step in steps:
            kept = {key.removesuffix("_pretokenized") for key in texts(step.schema)}
            lost = set(texts(pipeline.schema)) - kept
            tokenizes = any(each.name == tokens.TOKENIZE for each in step.transforms or ())
            if (tokenizes or lost & set(self._outputs)) and not self._early:
                pipeline = pipeline.then(self._step(pipeline.schema, self._early))
            pipeline = pipeline.extended(step)
        return pipeline.then(self._step(pipeline.schema, self._late))

    def stats(self) -> dict[str, int]:
        counts = {**self._early, **self._late}
        if "text" not in counts and (outputs := [key for key in self._outputs if key in counts]):
            counts["text"] = sum(counts[key] for key in outputs)
        return {f"{key}_chars": count for key, count in counts.items()}
