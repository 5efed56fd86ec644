"""Turns a task's preprocessors into a plan.

Each preprocessor is first called on a recorder. If it only adds block steps, those are kept.
Any other gets a real dataset for each epoch, in the source's order and before the shuffle.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from textmix import tfdata
from textmix.core import seeds
from textmix.core.errors import TextmixError
from textmix.core.functions import function_name
from textmix.core.lazy import tf
from textmix.core.projection import Projection, paths
from textmix.core.steps import Schema, Step, Transform, describe
from textmix.preprocessors import roles
from textmix.readers import epochs
from textmix.readers.epochs import EpochPlanner
from textmix.readers.plans import Plan
from textmix.readers.requests import ReadRequest
from textmix.readers.stores import TokenStore
from textmix.tfdata import extending, python_in_graphs


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """A task's preprocessor with its arguments bound, and its index in the task's list."""

    index: int
    function: Callable[[tf.data.Dataset], tf.data.Dataset]

    @property
    def name(self) -> str:
        return function_name(self.function)


Reader = Callable[[ReadRequest], EpochPlanner]


@dataclasses.dataclass(frozen=True)
class _Origin:
    """What reads a pipeline's source, what reads the whole split, and what was asked of them."""

    read: Reader
    read_whole: Reader
    request: ReadRequest


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A source and the preprocessors so far.

    Attributes:
      source: Reads an epoch, through the last step that needs a real dataset.
      schema: That of the examples after `transforms`.
      transforms: The block steps after `source`.
      origin: Gives `source` anew for another request, if it is read in blocks.
      shuffled: Whether `source` has done all the shuffling.
      row_bytes: The size to which `transforms` make a row grow, if they fetch its data.
      staged: The preprocessors that need a real dataset.
      makers: For each feature, the preprocessor that last made, changed or dropped it.
      demand: What has been asked of the source's records, once the pipeline is narrowed.
      store: Holds the tokens, if the first of `transforms` only fetches them by their place.
      has_ids: Whether the examples' documents are known, should the request ask for their ids.
      sample: Reads the whole split in order, if `source` has no `origin` from which to make that.
    """

    source: EpochPlanner
    schema: Schema
    transforms: tuple[Transform, ...] = ()
    origin: _Origin | None = None
    shuffled: bool = False
    row_bytes: float = 1.0
    staged: tuple[Preprocessor, ...] = ()
    makers: Mapping[str, str] = dataclasses.field(default_factory=dict)
    demand: Projection | None = None
    store: TokenStore | None = None
    has_ids: bool = False
    sample: Callable[[], Plan] | None = None

    @classmethod
    def of(cls, read: Reader, request: ReadRequest, whole: Reader | None = None) -> Pipeline:
        """Starts a pipeline. If `read` gives only a part of the split, `whole` gives all of it."""
        source = read(request)
        epochs.refuse_fieldless(first := source(0))
        origin = None if first.per_example else _Origin(read, whole or read, request)
        return cls(source, first.schema, origin=origin, has_ids=first.locate is not None)

    def narrowed(
        self, in_file_order: bool = False, reads_all: bool = False, shows_all: bool = False
    ) -> Pipeline:
        """Returns the pipeline with a source and steps that make only the fields that are needed.

        Args:
          in_file_order: Whether what follows may depend on the order within a file.
          reads_all: Whether what follows may read any field, and not just the output features.
          shows_all: Whether someone looks at every field after every step.
        """
        specs = [self.source(0).schema.spec, *(each.schema.spec for each in self.transforms)]
        read = paths(specs[-1]) if reads_all else paths(specs[-1], self.schema.roles)
        demand, steps = Projection(read, paths(specs[-1])), []
        for index, step in reversed(list(enumerate(self.transforms))):
            before, after = specs[index : index + 2]
            if isinstance(step, Step) and step.narrowed:
                step = step.narrowed(demand)
            else:
                demand = demand.from_columns(after)
            use = step.use if isinstance(step, Step) else None
            demand = use.before(demand, before) if use else Projection(paths(before))
            demand = dataclasses.replace(demand, kept=paths(before)) if shows_all else demand
            steps.append(step)
        found = dataclasses.replace(self, transforms=tuple(steps[::-1]))
        if not self.origin:
            return found
        request = self.origin.request.wanting(demand=demand)
        if in_file_order and request.shuffle:
            request = request.ordered(in_file_order=True)
        return dataclasses.replace(found, source=self.origin.read(request), demand=demand)

    def _sample(self, transforms: Sequence[Transform]) -> Plan:
        """Returns the split's first examples, which are the same for every shard and seed."""
        pipeline = self.then(*transforms)
        if origin := self.origin:
            given = origin.request
            request = ReadRequest(given.split, task=given.task).hosted(memo=given.host.memo)
            request = dataclasses.replace(request, sequence_length=given.sequence_length)
            pipeline = dataclasses.replace(
                pipeline, origin=_Origin(origin.read_whole, origin.read_whole, request)
            )
        pipeline = pipeline.narrowed()
        first = self.sample() if self.sample else pipeline.source(0)
        return extending.in_small_blocks(first).then(*pipeline.transforms)

    def then(self, *transforms: Transform) -> Pipeline:
        schema = transforms[-1].schema if transforms else self.schema
        # A stage may make one example of several documents.
        has_ids = self.has_ids and all(isinstance(change, Step) for change in transforms)
        every = (*self.transforms, *transforms)
        return dataclasses.replace(self, schema=schema, transforms=every, has_ids=has_ids)

    def with_roles(self, features: roles.Features) -> Pipeline:
        return dataclasses.replace(self, schema=roles.with_roles(self.schema, features))

    def _staged(self, step: Preprocessor, request: ReadRequest) -> Pipeline:
        before = self.narrowed(in_file_order=True, reads_all=True)

        def upstream(epoch: int) -> Plan:
            return dataclasses.replace(
                before.source(epoch).then(*before.transforms), schema=self.schema
            )

        after = tfdata.tf_dataset.stage_epochs(
            upstream, step.function, request, step.name, step.index
        )
        return Pipeline(after, after(0).schema, staged=(*self.staged, step), demand=before.demand)

    def _recorded(self, step: Preprocessor, request: ReadRequest) -> Sequence[Transform] | None:
        def record() -> Sequence[Transform] | None:
            with seeds.map_seed_manager(seeds.derive(request.seed, step.index)):
                return extending.record(step.function, self.schema, self._sample)

        return request.once(
            (request.task, request.seed, request.wanted.lengths_only, step.index), record
        )

    def apply(self, step: Preprocessor, request: ReadRequest) -> Pipeline:
        try:
            found = self._recorded(step, request)
            after = self._staged(step, request) if found is None else self.then(*found)
        except Exception as error:
            message = describe(error)
            if not message.startswith(request.label):
                message = f"{request.label}step {step.name!r} failed: {message}"
            if (message := python_in_graphs.with_hint(message)) == str(error):
                raise
            raise TextmixError(message) from error
        old, new = (_features(pipeline.schema) for pipeline in (self, after))
        changed = {key: step.name for key in (*old, *new) if old.get(key) != new.get(key)}
        return dataclasses.replace(after, makers={**self.makers, **changed})

    def plan(self, request: ReadRequest) -> Plan:
        own = self.narrowed()
        source = own.source if self.shuffled else epochs.shuffled(own.source, request)
        plan = epochs.repeated(source, request, self.row_bytes).then(*own.transforms)
        return dataclasses.replace(plan, schema=self.schema)


def _features(schema: Schema) -> Mapping[str, Any]:
    return schema.spec if isinstance(schema.spec, Mapping) else {}
