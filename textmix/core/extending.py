"""Adds steps to a dataset: the one path behind every public `Dataset -> Dataset` function."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from textmix.core import bridge, hazards, mapping, seeds
from textmix.core.batch_detection import inputs_of, is_batched
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.iterators import PIECE_ROWS, Pieces
from textmix.core.plans import Plan, Schema, Transform
from textmix.core.streams import State, Stream, resized


class NeedsData(BaseException):
    """Raised when a function does to a `Recorder` what only a real dataset can do.

    It is no `Exception`, so that the function's own handlers let it pass.
    """


class Recorder(tf.data.Dataset):
    """Stands in for a dataset, to learn which block steps a function would apply to it."""

    def __init__(self, schema: Schema, transforms: Sequence[Transform] = ()):
        self.schema, self.transforms = schema, tuple(transforms)

    @property
    def element_spec(self) -> Any:
        return self.schema.spec

    def _inputs(self) -> list[tf.data.Dataset]:
        return []

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("_variant_tensor", "_graph", "_options")):
            raise NeedsData
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"<textmix dataset element_spec={self.element_spec}>"

    def _add(self, step: Any) -> "Recorder":
        if step is None:
            raise NeedsData
        return Recorder(step.schema, (*self.transforms, step))

    def map(self, map_func: Callable[..., Any], *args: Any, **kwargs: Any) -> "Recorder":
        return self._add(mapping.pure_map(map_func, self.schema))

    def filter(self, predicate: Callable[..., Any], name: str | None = None) -> "Recorder":
        return self._add(mapping.pure_filter(predicate, self.schema))

    def prefetch(self, buffer_size: Any, name: str | None = None) -> "Recorder":
        return self


def record(fn: Callable[[Any], Any], schema: Schema) -> tuple[Transform, ...] | None:
    """Returns the block steps that a function stands for, or None if it needs real data."""
    try:
        result = fn(Recorder(schema))
    except NeedsData:
        return None
    return result.transforms if isinstance(result, Recorder) else None


def schema_of(dataset: tf.data.Dataset) -> Schema:
    """Returns a dataset's schema, with the roles of the nearest textmix dataset before it."""
    step = dataset
    while not isinstance(step, Recorder) and not hasattr(step, "textmix_plan"):
        if not (inputs := inputs_of(step)):
            return Schema(dataset.element_spec)
        step = inputs[0]
    known = step.schema if isinstance(step, Recorder) else step.textmix_plan.schema
    return known.with_spec(dataset.element_spec)


def plan_of(dataset: tf.data.Dataset) -> Plan:
    """Returns a plan whose examples are the elements of any dataset."""
    if (plan := getattr(dataset, "textmix_plan", None)) and plan.batch_size is None:
        return plan
    if not tf.executing_eagerly():
        raise TextmixError(
            "textmix's functions cannot take a dataset inside tf.function or a dataset's own map. "
            "Apply them to the finished dataset."
        )
    pieces, findings, seed = Pieces(dataset), hazards.examine(dataset), seeds.derive()
    found = findings.hazards

    def stream(state: State) -> Stream:
        for data, after in pieces.read(state, snapshots=not found):
            yield Block.of(data, 0, seed, (after[0] - 1) * PIECE_ROWS), after

    reasons = tuple(f"The dataset {reason}" for reason in found)
    start, schema = resized(stream, 1 / 32), schema_of(dataset)
    return Plan(start, schema, hazards=reasons, per_example=True, facts=findings.facts)


def extend(
    dataset: tf.data.Dataset, make: Callable[[Schema], Sequence[Transform]]
) -> tf.data.Dataset:
    """Returns a dataset with the steps that `make` gives for its schema."""
    if not isinstance(dataset, tf.data.Dataset):
        raise TextmixError(f"Expected a tf.data.Dataset, not {type(dataset).__name__}.")
    if not (transforms := make(schema_of(dataset))):
        return dataset
    if isinstance(dataset, Recorder):
        return Recorder(transforms[-1].schema, (*dataset.transforms, *transforms))
    return bridge.as_dataset(plan_of(dataset).then(*transforms))


def refuse_batched(dataset: tf.data.Dataset, action: str) -> None:
    if not isinstance(dataset, Recorder) and is_batched(dataset):
        raise TextmixError(
            f"Cannot {action} a dataset that is already batched. Batch it afterwards, or call "
            "unbatch() first."
        )


def through(plan: Plan, fn: Callable[[tf.data.Dataset], tf.data.Dataset]) -> Plan:
    """Returns the plan after a `Dataset -> Dataset` function, on blocks if it allows that."""
    if (transforms := record(fn, plan.schema)) is not None:
        return plan.then(*transforms)
    after = plan_of(fn(bridge.as_dataset(plan)))
    return dataclasses.replace(
        plan, start=after.open, steps=(), schema=after.schema, hazards=after.hazards, locate=None
    )
