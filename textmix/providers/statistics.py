"""Counts a task's examples and characters, for rates."""

import collections
import dataclasses
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tqdm

from textmix.core import columns, fingerprints
from textmix.core.blocks import Block
from textmix.core.compiled import compiled
from textmix.core.errors import TextmixError, choices
from textmix.core.functions import parameters
from textmix.core.plans import Plan, Schema, Step, describe
from textmix.preprocessors import eos, tokens
from textmix.providers import base, cached, identity
from textmix.providers.pipeline import Pipeline, Preprocessor, unwrapped
from textmix.sources import dealing
from textmix.sources.base import ChunkedSource, DataSource
from textmix.sources.passes import Reading

if TYPE_CHECKING:
    from textmix.providers.task import Task

TOKENIZERS = (tokens.tokenize, tokens.tokenize_and_append_eos)


@compiled
def _code_points(text: np.ndarray) -> int:
    found = 0
    for index in range(len(text)):
        found += text[index] & 0xC0 != 0x80
    return found


def _characters(column: pa.Array) -> int:
    while pa.types.is_large_list(column.type):
        column = columns.values(column)
    start, stop = columns.offsets(column)[[0, -1]]
    if start == stop:
        return 0
    return int(_code_points(np.frombuffer(column.buffers()[2], np.uint8, stop - start, start)))


def texts(schema: Schema) -> list[str]:
    spec = schema.spec if isinstance(schema.spec, Mapping) else {}
    dense = (tf.TensorSpec, tf.RaggedTensorSpec)
    return [
        k
        for k, s in spec.items()
        if isinstance(s, dense) and s.dtype == tf.string and s.shape.rank is not None
    ]


class Characters:
    """Counts the text of the examples that come out of some preprocessors.

    Text that does not last to the end, even as `<key>_pretokenized`, is counted before it is
    tokenized.
    """

    def __init__(self, task: "Task"):
        self._outputs = task.output_features
        self._early: collections.Counter[str] = collections.Counter()
        self._late: collections.Counter[str] = collections.Counter()
        self._lock = threading.Lock()

    def _step(self, schema: Schema, counter: collections.Counter[str]) -> Step:
        names = {key.removesuffix("_pretokenized"): key for key in sorted(texts(schema))}
        counter.update(dict.fromkeys(names, 0))

        def run(block: Block) -> Block:
            found = {name: _characters(block[key]) for name, key in names.items()}
            with self._lock:
                counter.update(found)
            return block

        return Step("count characters", schema, run)

    def through(self, pipeline: Pipeline, steps: list[Preprocessor], reading: Reading) -> Pipeline:
        for step in steps:
            after = pipeline.apply(step, reading)
            kept = {key.removesuffix("_pretokenized") for key in texts(after.schema)}
            lost = set(texts(pipeline.schema)) - kept
            tokenizes = any(t.name == tokens.TOKENIZE for t in after.transforms)
            if (tokenizes or lost & set(self._outputs)) and not self._early:
                counting = pipeline.then(self._step(pipeline.schema, self._early))
                after = counting.apply(step, reading)
            pipeline = after
        return pipeline.then(self._step(pipeline.schema, self._late))

    def stats(self) -> dict[str, int]:
        found = {**self._early, **self._late}
        if "text" not in found and (outputs := [key for key in self._outputs if key in found]):
            found["text"] = sum(found[key] for key in outputs)
        return {f"{key}_chars": count for key, count in found.items()}


def _scanned(plan: Plan, what: str) -> Iterator[int]:
    with tqdm.tqdm(desc=what, unit=" examples", unit_scale=True, delay=1, leave=False) as bar:
        for block, _ in plan.open():
            bar.update(len(block))
            yield len(block)


def _source_key(task: "Task", split: str) -> list[Any]:
    found, reader = task.source._contents(split)
    return [reader, list(map(identity.stamp, found))]


def known_examples(source: DataSource, split: str) -> int | None:
    """Returns the number of raw examples, if it takes no long scan."""
    counts_itself = type(source).num_input_examples is ChunkedSource.num_input_examples
    if counts_itself and DataSource.num_input_examples(source, split) is None:
        listing = source._listing(split)
        return dealing.count(listing) if listing and dealing.is_cheap_to_count(listing) else None
    return source.num_input_examples(split)


def rough_examples(source: DataSource, split: str) -> int | None:
    """Like `known_examples`, but estimates a large split from a sample of its chunks."""
    known = known_examples(source, split)
    if known is not None or (listing := source._listing(split)) is None:
        return known
    sample = dataclasses.replace(listing, chunks=listing.chunks[:: len(listing.chunks) // 64 + 1])
    if not dealing.is_cheap_to_count(sample):
        return None
    whole, part = (sum(chunk.size for chunk in each.chunks) for each in (listing, sample))
    return round(dealing.count(sample) * whole / max(part, 1))


def input_examples(task: "Task", split: str) -> int:
    base.check_split(task, split)
    reading = Reading(split, task=task.name)

    def scan() -> int:
        return sum(_scanned(task.source._pass(reading)(0), f"Counting {task.name}"))

    try:
        if (known := known_examples(task.source, split)) is not None:
            return known
        return identity.remembered(["examples", split, _source_key(task, split)], scan)
    except (TextmixError, OSError) as error:
        raise TextmixError(reading.label + describe(error).removeprefix(reading.label)) from error


def _measured_steps(task: "Task") -> list[Preprocessor]:
    """Returns the steps that decide a task's text, without a last one that only tokenizes it."""
    steps = task._steps(True, None)
    if not any(unwrapped(step.function) in TOKENIZERS for step in steps):
        for step in task._steps(False, None):
            if "sequence_length" in parameters(step.function) and any(
                unwrapped(earlier.function) in TOKENIZERS for earlier in steps
            ):
                break
            steps.append(step)
    while steps and unwrapped(steps[-1].function) in (*TOKENIZERS, eos.append_eos):
        steps.pop()
    return steps


def characters(task: "Task", name: str) -> int:
    if name in (stats := cached.fresh_stats(task, "train") or {}):
        return stats[name]
    reading, steps = Reading("train", task=task.name), _measured_steps(task)

    def scan() -> dict[str, int]:
        counter = Characters(task)
        pipeline = counter.through(Pipeline.of(task.source._pass, reading), steps, reading)
        sum(_scanned(pipeline.plan(reading), f"Measuring {task.name}"))
        return counter.stats()

    code = [fingerprints.digest(step.function) for step in steps]
    try:
        key = ["characters", _source_key(task, "train"), code, sorted(task.output_features)]
        stats = identity.remembered(key, scan)
    except (TextmixError, OSError) as error:
        raise TextmixError(reading.label + describe(error).removeprefix(reading.label)) from error
    if name not in stats:
        raise TextmixError(f"{reading.label}it has no {name!r}. {choices(name, stats, 'counts')}")
    return stats[name]
