"""Applies a subset's `where` to a task that is read from its source."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from textmix.core.blocks import NULLS, Block
from textmix.core.lazy import tf
from textmix.core.projection import Path
from textmix.core.steps import Schema, Step
from textmix.preprocessors.pipeline import Pipeline, Preprocessor, RecordedStep
from textmix.readers import conditions
from textmix.readers.conditions import Values
from textmix.readers.subsets import Subset

WHERE = "where"
_INDEX = -4  # It is none of the task's own preprocessors.


def where(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Stands for the step among a task's preprocessors, where reports need a name for it."""
    return dataset


def _step(schema: Schema, subset: Subset) -> RecordedStep:
    fields = conditions.fields_of(schema.spec)
    named = {name: fields[name] for name in subset.field_names}
    bits = conditions.null_bits(named)

    def run(block: Block) -> Block:
        def column(name: str) -> pa.Array:
            return named[name].column(block.data)

        return block.only(subset.matches(Values(len(block), column, block.meta[:, NULLS], bits)))

    use = conditions.nulls_use(named)
    return RecordedStep(Preprocessor(_INDEX, where), (Step(WHERE, schema, run, use=use),), schema)


def _hands_on(recorded: RecordedStep, paths: Sequence[Path]) -> bool:
    """Returns whether a preprocessor surely leaves some fields as they are."""
    if recorded.transforms is None:
        return False
    for step in recorded.transforms:
        if not isinstance(step, Step) or step.use is None:
            return False
        origins = step.use.origins
        if origins is None:  # A step changes only what it reads.
            read = [(field,) if isinstance(field, str) else field for field in step.use.reads]
            if any(path[: len(start)] == start for path in paths for start in read):
                return False
        elif any(origins.get(path) != path for path in paths):
            return False
    return True


def _position(
    schemas: Sequence[Schema], pipeline: Pipeline, subset: Subset, mark: int | None
) -> int:
    """Returns how many preprocessors must come before the conditions."""
    fields_at = [conditions.fields_of(schema.spec) for schema in schemas]
    has_fields = [subset.field_names <= fields.keys() for fields in fields_at]
    if mark is None:
        position = has_fields.index(True) if any(has_fields) else len(has_fields) - 1
    else:
        position = min(mark, len(pipeline.recorded))
    subset.check(fields_at[position])

    # The sooner they come, the fewer documents are tokenized for nothing.
    paths = [fields_at[position][name].path for name in subset.field_names]
    while position and has_fields[position - 1]:
        if not _hands_on(pipeline.recorded[position - 1], paths):
            break
        position -= 1
    return position


def filtered(start: Pipeline, pipeline: Pipeline, subset: Subset, mark: int | None) -> Pipeline:
    """Returns a pipeline with a subset's conditions among its preprocessors.

    Args:
      start, pipeline: Before the preprocessors, and after them.
      subset: Has the conditions.
      mark: How many preprocessors come before the cache's mark, where the fields are judged.
        Without a mark, they are judged as soon as all are there.
    """
    if not subset.wheres:
        return pipeline
    schemas = [start.schema, *(step.schema for step in pipeline.recorded)]
    position = _position(schemas, pipeline, subset, mark)

    steps = list(pipeline.recorded)
    steps.insert(position, _step(schemas[position], subset))
    for step in steps:
        start = start.extended(step)
    return start
