"""Turns a task's preprocessors into a plan.

Each preprocessor is first called on a recorder. If it only adds block steps, those are kept.
Any other gets a real dataset for each epoch, in the source's order and before the shuffle.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from textmix.core import extending, seeds
from textmix.core.errors import TextmixError
from textmix.core.functions import function_name
from textmix.core.plans import Plan, Schema, Transform, describe
from textmix.preprocessors import roles
from textmix.sources import foreign, passes
from textmix.sources.passes import Pass, Reading


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """A task's preprocessor with its arguments bound, and its index in the task's list."""

    index: int
    function: Callable[[tf.data.Dataset], tf.data.Dataset]

    @property
    def name(self) -> str:
        return function_name(self.function)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A source and the preprocessors so far.

    Attributes:
      source: Reads an epoch, through the last step that needs a real dataset.
      schema: That of the examples after `transforms`.
      transforms: The block steps after `source`.
      in_file_order: Gives `source` anew, for a step that may depend on the order in a file.
      shuffled: Whether `source` has done all the shuffling.
      row_bytes: The size to which `transforms` make a row grow, if they fetch its data.
      staged: The preprocessors that need a real dataset.
      makers: For each feature, the preprocessor that last made, changed or dropped it.
    """

    source: Pass
    schema: Schema
    transforms: tuple[Transform, ...] = ()
    in_file_order: Callable[[], Pass] | None = None
    shuffled: bool = False
    row_bytes: float = 1.0
    staged: tuple[Preprocessor, ...] = ()
    makers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, make: Callable[[Reading], Pass], reading: Reading) -> "Pipeline":
        source = make(reading)
        first = source(0)
        again = functools.partial(make, dataclasses.replace(reading, in_file_order=True))
        ordered = first.per_example or not reading.shuffle
        return cls(source, first.schema, in_file_order=None if ordered else again)

    def then(self, *transforms: Transform) -> "Pipeline":
        schema = transforms[-1].schema if transforms else self.schema
        return dataclasses.replace(self, schema=schema, transforms=(*self.transforms, *transforms))

    def with_roles(self, features: roles.Features) -> "Pipeline":
        return dataclasses.replace(self, schema=roles.with_roles(self.schema, features))

    def _staged(self, step: Preprocessor, reading: Reading) -> "Pipeline":
        source = self.in_file_order() if self.in_file_order else self.source

        def upstream(epoch: int) -> Plan:
            return dataclasses.replace(source(epoch).then(*self.transforms), schema=self.schema)

        after = foreign.stage_pass(upstream, step.function, reading, step.name, step.index)
        return Pipeline(after, after(0).schema, staged=(*self.staged, step))

    def _recorded(self, step: Preprocessor, reading: Reading) -> Sequence[Transform] | None:
        def record() -> Sequence[Transform] | None:
            with seeds.map_seed_manager(seeds.derive(reading.seed, step.index)):
                return extending.record(step.function, self.schema)

        return reading.once((reading.task, reading.seed, reading.blank, step.index), record)

    def apply(self, step: Preprocessor, reading: Reading) -> "Pipeline":
        try:
            found = self._recorded(step, reading)
            after = self._staged(step, reading) if found is None else self.then(*found)
        except Exception as error:
            if str(error).startswith(reading.label):
                raise
            message = f"{reading.label}step {step.name!r} failed: {describe(error)}"
            raise TextmixError(message) from error
        old, new = (_features(pipeline.schema) for pipeline in (self, after))
        changed = {key: step.name for key in (*old, *new) if old.get(key) != new.get(key)}
        return dataclasses.replace(after, makers={**self.makers, **changed})

    def plan(self, reading: Reading) -> Plan:
        source = self.source if self.shuffled else passes.shuffled(self.source, reading)
        plan = passes.repeated(source, reading, self.row_bytes).then(*self.transforms)
        return dataclasses.replace(plan, schema=self.schema)


def _features(schema: Schema) -> Mapping[str, Any]:
    return schema.spec if isinstance(schema.spec, Mapping) else {}


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function inside any partials."""
    while isinstance(function, functools.partial):
        function = function.func
    return function
