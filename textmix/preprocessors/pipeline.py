"""A pipeline is an open split and the steps that follow it. Any lane can read it.

Each preprocessor is first called on a recorder. If it only adds block steps, those are kept.
Any other gets a real dataset for each epoch, in the source's order and before the shuffle.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from textmix import tfdata
from textmix.core import seeds
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError, task_label
from textmix.core.functions import function_name
from textmix.core.lazy import tf
from textmix.core.projection import Projection, paths
from textmix.core.steps import Schema, Step, Transform, describe, select
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.preprocessors import roles
from textmix.readers import epochs
from textmix.readers.budgets import Budget
from textmix.readers.plans import Plan
from textmix.readers.splits import Epochs, OpenSplit, refuse_fieldless
from textmix.tfdata import extending, python_in_graphs

_SAMPLE_BLOCKS = 4


@dataclasses.dataclass(frozen=True)
class Preprocessor:
    """A task's preprocessor with its arguments bound, and its index in the task's list."""

    index: int
    function: Callable[[tf.data.Dataset], tf.data.Dataset]

    @property
    def name(self) -> str:
        return function_name(self.function)


class RecordedStep(NamedTuple):
    """A preprocessor, the block steps that it stands for, and the schema after it.

    `transforms` is None if it needs a real dataset.
    """

    preprocessor: Preprocessor
    transforms: tuple[Transform, ...] | None
    schema: Schema


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """A source and the preprocessors so far.

    Attributes:
      task: The task's name.
      source: Gives the examples after the last preprocessor that needs a real dataset.
      schema: That of the examples after `transforms`.
      transforms: The block steps after `source`.
      recorded: The preprocessors so far.
      makers: For each feature, the preprocessor that last made, changed or dropped it.
    """

    task: str
    source: OpenSplit
    schema: Schema
    transforms: tuple[Transform, ...] = ()
    recorded: tuple[RecordedStep, ...] = ()
    makers: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, task: str, source: OpenSplit) -> Pipeline:
        refuse_fieldless(source)
        return cls(task, source, source.schema)

    @property
    def label(self) -> str:
        return task_label(self.task, self.source.name)

    @property
    def has_dataset_steps(self) -> bool:
        return any(step.transforms is None for step in self.recorded)

    @property
    def has_ids(self) -> bool:
        """Whether each example is of one document, which `with_ids` can name."""
        # A transform of the whole stream may make one example of several documents.
        return self.source.has_ids and all(isinstance(step, Step) for step in self.transforms)

    def with_ids(self, id_field: str) -> Pipeline:
        return dataclasses.replace(self, source=self.source.with_ids(id_field))

    def with_schema(self, schema: Schema) -> Pipeline:
        return dataclasses.replace(self, schema=schema)

    def with_roles(self, features: roles.Features) -> Pipeline:
        return self.with_schema(roles.with_roles(self.schema, features))

    def then(self, *transforms: Transform) -> Pipeline:
        if not transforms:
            return self
        every = (*self.transforms, *transforms)
        return dataclasses.replace(self, schema=transforms[-1].schema, transforms=every)

    def apply(self, preprocessors: Iterable[Preprocessor], seed: int = 0) -> Pipeline:
        """Returns the pipeline after some preprocessors. `seed` is for those that draw."""
        pipeline = self
        for preprocessor in preprocessors:
            pipeline = pipeline.extended(pipeline._record(preprocessor, seed))
        return pipeline

    def extended(self, step: RecordedStep) -> Pipeline:
        """Returns the pipeline after a preprocessor that was recorded on the same fields."""
        if step.transforms is None:
            source = _AfterDatasetStep(self, step.preprocessor, step.schema)
            pipeline = Pipeline(self.task, source, step.schema)
        else:
            pipeline = self.then(*step.transforms)

        before = _features(self.schema)
        after = _features(pipeline.schema)
        changed = [key for key in (*before, *after) if before.get(key) != after.get(key)]
        makers = {**self.makers, **dict.fromkeys(changed, step.preprocessor.name)}
        return dataclasses.replace(pipeline, recorded=(*self.recorded, step), makers=makers)

    def _record(self, preprocessor: Preprocessor, seed: int) -> RecordedStep:
        try:
            with seeds.map_seed_manager(seeds.derive(seed, preprocessor.index)):
                transforms = extending.record(preprocessor.function, self.schema, self._sample)
            if transforms is None:
                after = _AfterDatasetStep(self, preprocessor, self.schema).sample(self.task)
                return RecordedStep(preprocessor, None, after.schema)
            return RecordedStep(preprocessor, transforms, self.then(*transforms).schema)
        except Exception as error:
            message = describe(error)
            if not message.startswith(self.label):
                step = f"step {preprocessor.name!r}"
                names_step = message.startswith(step)
                message = self.label + (message if names_step else f"{step} failed: {message}")
            message = python_in_graphs.with_hint(message)
            if message == str(error):
                raise
            raise TextmixError(message) from error

    def _sample(self, transforms: Sequence[Transform]) -> Plan:
        """Returns the split's first examples after some more steps, whatever the lane and seed."""
        pipeline = self.then(*transforms).narrowed
        first_epoch = pipeline.source.sample(self.task).plan(0)
        first_epoch = dataclasses.replace(first_epoch, label=self.label)
        return extending.in_small_blocks(first_epoch).then(*pipeline.transforms)

    def first_blocks(self, keys: Sequence[str]) -> list[Block]:
        """Returns some features of the first few examples. Reading the task reports a bad one."""
        blocks = []
        with contextlib.suppress(TextmixError):
            stream = self._sample([select(self.schema, keys)]).open()
            for block, _ in itertools.islice(stream, _SAMPLE_BLOCKS):
                if len(block):
                    blocks.append(block)
        return blocks

    def _narrowed(self, read: frozenset[tuple[str, ...]], keeps_neighbours: bool) -> Pipeline:
        """Works back from the fields that are `read` at the end to those that the source parses."""
        specs = [self.source.schema.spec, *(step.schema.spec for step in self.transforms)]
        projection = Projection(read, kept=paths(specs[-1]))
        narrowed_steps = []
        for index, step in reversed(list(enumerate(self.transforms))):
            before, after = specs[index : index + 2]
            if isinstance(step, Step) and step.narrowed:
                step = step.narrowed(projection)
            else:
                projection = projection.from_columns(after)
            narrowed_steps.append(step)

            use = step.use if isinstance(step, Step) else None
            projection = use.before(projection, before) if use else Projection(paths(before))

        if projection.nulls:
            narrowed_steps.append(Step("note nulls", self.source.schema, Block.noting_nulls))
        source = self.source.projected(projection, keeps_neighbours)
        return dataclasses.replace(self, source=source, transforms=tuple(reversed(narrowed_steps)))

    @functools.cached_property
    def narrowed(self) -> Pipeline:
        """The same pipeline, with a source and steps that make only the fields that are needed."""
        output_features = paths(self.schema.spec, self.schema.roles)
        return self._narrowed(output_features, keeps_neighbours=False)

    def plan(self, lane: LaneOrder, budget: Budget, last_epoch: int | None = 1) -> Plan:
        """Returns the plan of a lane's examples. With None for `last_epoch`, it is endless."""
        narrowed = self.narrowed
        plan = epochs.repeated(narrowed.source.epochs(lane, budget), last_epoch)
        return dataclasses.replace(plan.then(*narrowed.transforms), schema=self.schema)

    def one_pass(self, *, shuffle: bool = False, seed: int = 0) -> Plan:
        """Returns the plan that gives each example once."""
        return self.plan(defaults.one_pass(self.task, shuffle=shuffle, seed=seed), Budget())


class _AfterDatasetStep(OpenSplit):
    """The examples of a pipeline after a preprocessor that needs a real dataset."""

    def __init__(self, before: Pipeline, preprocessor: Preprocessor, schema: Schema):
        # The preprocessor may read any field, and may depend on the order within a file.
        self._before = before._narrowed(paths(before.schema.spec), keeps_neighbours=True)
        self._preprocessor = preprocessor
        self.name = before.source.name
        self.schema = schema
        self.projection = self._before.source.projection

    def _after(self, upstream: Epochs) -> Epochs:
        def epoch_plan(epoch: int) -> Plan:
            plan = upstream.plan(epoch).then(*self._before.transforms)
            return dataclasses.replace(plan, schema=self._before.schema)

        step = self._preprocessor
        return tfdata.tf_dataset.through_step(
            upstream, epoch_plan, step.function, step.name, step.index
        )

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        return self._after(self._before.source.epochs(lane, budget))

    def sample(self, task: str) -> Epochs:
        return self._after(self._before.source.sample(task))


def _features(schema: Schema) -> Mapping[str, Any]:
    return schema.spec if isinstance(schema.spec, Mapping) else {}
