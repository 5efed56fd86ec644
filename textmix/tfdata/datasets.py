"""Plans for users' `tf.data.Dataset`s, and for their functions of a dataset."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from textmix.core import seeds, tf_private
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.recorder import NeedsData, Recorder
from textmix.core.steps import Schema, Step
from textmix.core.streams import STATE_VERSION, State, Stream, resized
from textmix.fingerprints.tasks import Fingerprints
from textmix.readers.plans import Checkpoint, Plan
from textmix.tfdata import bridge, mapping, nondeterminism, tensor_codec
from textmix.tfdata.iterators import PIECE_ROWS, DatasetReader


class DatasetRecorder(Recorder, tf_private.graphless_dataset(NeedsData)):  # type: ignore[misc]
    """A recorder that a user's function can treat as a `tf.data.Dataset`."""

    @property
    def element_spec(self) -> Any:
        return tensor_codec.to_tf_spec(self.schema.spec)

    def __repr__(self) -> str:
        return f"<textmix dataset element_spec={self.element_spec}>"

    def _add(self, step: Step | None) -> "DatasetRecorder":
        if step is None:
            raise NeedsData
        return self.then(step)

    def map(self, map_func: Callable[..., Any], *args: Any, **kwargs: Any) -> "DatasetRecorder":
        return self._add(mapping.pure_map(map_func, self.schema))

    def filter(self, predicate: Callable[..., Any], name: str | None = None) -> "DatasetRecorder":
        return self._add(mapping.pure_filter(predicate, self.schema))

    def prefetch(self, buffer_size: Any, name: str | None = None) -> "DatasetRecorder":
        return self


def schema_of(dataset: tf.data.Dataset) -> Schema:
    """Returns a dataset's schema, with the padding specs of the nearest textmix dataset."""
    step = dataset
    spec = tensor_codec.from_tf_spec(dataset.element_spec)
    while not hasattr(step, "textmix_plan"):
        if not (inputs := tf_private.inputs_of(step)):
            return Schema(spec)
        step = inputs[0]
    return step.textmix_plan.schema.with_spec(spec)


def _restore_inputs(
    dataset: tf.data.Dataset, plan: Plan, checkpoint: Checkpoint
) -> tuple[Plan, State]:
    """A checkpoint with no snapshot reads the dataset again, which must start as it did then."""
    origin = checkpoint.origin or {"since_format": checkpoint.version}
    bridge.start_as_of(dataset, origin["since_format"])
    return dataclasses.replace(plan, origin=origin), checkpoint.state


def plan_of(dataset: tf.data.Dataset) -> Plan:
    """Returns a plan whose examples are the elements of any dataset."""
    if (plan := getattr(dataset, "textmix_plan", None)) and plan.batch_size is None:
        return plan
    if not tf.executing_eagerly():
        raise TextmixError(
            "textmix's functions cannot take a dataset inside tf.function or a dataset's own map. "
            "Apply them to the finished dataset."
        )
    reader = DatasetReader(dataset)
    findings = nondeterminism.examine(dataset)
    seed = seeds.derive()
    reasons = tuple(f"The dataset {reason}" for reason in findings.nondeterminism)

    def stream(state: State) -> Stream:
        for data, after in reader.read(state, snapshots=not reasons):
            yield Block.of(data, seed, (after.pieces - 1) * PIECE_ROWS), after

    def fingerprints() -> Fingerprints:
        return Fingerprints.of_all([give() for give in findings.fingerprints])

    return Plan(
        resized(stream, 1 / 32),
        schema_of(dataset),
        nondeterminism=reasons,
        per_example=True,
        fingerprints=fingerprints,
        origin={"since_format": STATE_VERSION},
        restore=functools.partial(_restore_inputs, dataset),
    )


def through(plan: Plan, fn: Callable[[tf.data.Dataset], tf.data.Dataset]) -> Plan:
    """Returns the plan after a function that needs a real dataset."""
    dataset = fn(bridge.as_dataset(plan))
    after = plan_of(dataset)
    return dataclasses.replace(
        plan,
        start=after.open,
        steps=(),
        schema=after.schema,
        nondeterminism=after.nondeterminism,
        locate=None,
        remote=None,
        origin={"since_format": STATE_VERSION},
        restore=functools.partial(_restore_inputs, dataset),
    )
