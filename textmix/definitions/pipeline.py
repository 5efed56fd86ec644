"""Turns a task's preprocessors into a plan.

Each preprocessor is first called on a recorder. If it only adds block steps, those are kept.
Any other gets a real dataset for each epoch, in the source's order and before the shuffle.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from textmix import tfdata
from textmix.engine import seeds
from textmix.engine.errors import TextmixError
from textmix.engine.functions import function_name
from textmix.engine.lazy import tf
from textmix.engine.plans import Plan, Schema, Transform, describe
from textmix.engine.requests import ReadRequest
from textmix.preprocessors import roles
from textmix.reading import epochs
from textmix.reading.epochs import EpochPlanner
from textmix.tfdata import extending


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

    source: EpochPlanner
    schema: Schema
    transforms: tuple[Transform, ...] = ()
    in_file_order: Callable[[], EpochPlanner] | None = None
    shuffled: bool = False
    row_bytes: float = 1.0
    staged: tuple[Preprocessor, ...] = ()
    makers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, make: Callable[[ReadRequest], EpochPlanner], request: ReadRequest) -> Pipeline:
        source = make(request)
        first = source(0)
        again = functools.partial(make, request.ordered(in_file_order=True))
        return cls(source, first.schema, in_file_order=None if first.per_example else again)

    def then(self, *transforms: Transform) -> Pipeline:
        schema = transforms[-1].schema if transforms else self.schema
        return dataclasses.replace(self, schema=schema, transforms=(*self.transforms, *transforms))

    def with_roles(self, features: roles.Features) -> Pipeline:
        return dataclasses.replace(self, schema=roles.with_roles(self.schema, features))

    def _staged(self, step: Preprocessor, request: ReadRequest) -> Pipeline:
        source = self.in_file_order() if self.in_file_order else self.source

        def upstream(epoch: int) -> Plan:
            return dataclasses.replace(source(epoch).then(*self.transforms), schema=self.schema)

        after = tfdata.tf_dataset.stage_epochs(
            upstream, step.function, request, step.name, step.index
        )
        return Pipeline(after, after(0).schema, staged=(*self.staged, step))

    def _recorded(self, step: Preprocessor, request: ReadRequest) -> Sequence[Transform] | None:
        def record() -> Sequence[Transform] | None:
            with seeds.map_seed_manager(seeds.derive(request.seed, step.index)):
                return extending.record(step.function, self.schema)

        return request.once(
            (request.task, request.seed, request.wanted.lengths_only, step.index), record
        )

    def apply(self, step: Preprocessor, request: ReadRequest) -> Pipeline:
        try:
            found = self._recorded(step, request)
            after = self._staged(step, request) if found is None else self.then(*found)
        except Exception as error:
            if str(error).startswith(request.label):
                raise
            message = f"{request.label}step {step.name!r} failed: {describe(error)}"
            raise TextmixError(message) from error
        old, new = (_features(pipeline.schema) for pipeline in (self, after))
        changed = {key: step.name for key in (*old, *new) if old.get(key) != new.get(key)}
        return dataclasses.replace(after, makers={**self.makers, **changed})

    def plan(self, request: ReadRequest) -> Plan:
        source = self.source if self.shuffled else epochs.shuffled(self.source, request)
        plan = epochs.repeated(source, request, self.row_bytes).then(*self.transforms)
        return dataclasses.replace(plan, schema=self.schema)


def _features(schema: Schema) -> Mapping[str, Any]:
    return schema.spec if isinstance(schema.spec, Mapping) else {}
