"""A compiled task with its order and its cap: all that a lane needs to read it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from textmix import files, service
from textmix.cache.read.splits import CacheVersion
from textmix.compiler import checks, tasks
from textmix.compiler.resources import HostResources, TaskData
from textmix.compiler.tasks import CompiledTask, Outputs
from textmix.core import providers
from textmix.core.errors import EmptyStreamError, TextmixError
from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.steps import Step, StreamTransform
from textmix.core.streams import STATE_VERSION, Opener, State, Stream
from textmix.engine.leaves import Leaf
from textmix.fingerprints.tasks import Fingerprints
from textmix.migrations import orders as released_orders
from textmix.order.orders import LaneOrder, Order
from textmix.readers import document_ids
from textmix.readers.budgets import Budget
from textmix.readers.caps import Passes
from textmix.readers.chunks import Location
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.readers.splits import FileMap
from textmix.readers.stores import TokenStore


def _never_empty(plan: Plan, whole: Callable[[], Plan]) -> Plan:
    """Lets a lane that got no example of a tiny task repeat the whole task."""

    def stream(opener: Opener, state: State) -> Stream:
        is_whole, within = state or (False, None)
        if not is_whole:
            try:
                yield from ((block, [False, after]) for block, after in opener(within))
                return  # It has reached its max_epochs.
            except EmptyStreamError:
                within = None
        yield from ((block, [True, after]) for block, after in whole().open(within))

    def wrap(opener: Opener, share: float) -> Opener:
        return functools.partial(stream, opener)

    return plan.then(StreamTransform("repeat the whole task", plan.schema, wrap))


@dataclasses.dataclass(eq=False)
class TaskLeaf(Leaf):
    """A task as a run reads it. Making one compiles the task, unless the host has done so.

    Attributes:
      data, outputs: What it reads, and what it gives. The shard of `data` is the first lane.
      has_reader: Whether a reader takes its examples, and so can pass over the `excluded`, and
        what `partial_passes` leave out. Otherwise a step drops them.
      service: The address of a tf.data service that runs its source and its steps.
    """

    name: str
    data: TaskData
    outputs: Outputs
    order: Order
    last_epoch: int | None = dataclasses.field()
    budget: Budget
    resources: HostResources
    excluded: Exclusions | None = None
    partial_passes: Passes | None = None
    has_reader: bool = False
    names_documents: bool = False
    service: str | None = None

    def __post_init__(self) -> None:
        task = self.data.task
        self.task = task.name
        if not self.data.use_cached:  # A cache knows its own splits, even if the source is gone.
            providers.check_split(task, self.data.split)

        with tasks.labelled(task.name, self.data.split):
            checks.check_lengths(task, self.outputs.lengths)
            self._unfiltered = self._compile()
            self._dropped: Exclusions | None = None
            self.compiled = self._with_exclusions(self._with_partial_passes(self._unfiltered))

        pipeline = self.compiled.pipeline
        self.schema = pipeline.schema
        self.is_finite = self.last_epoch is not None
        self.span_edits = self.compiled.span_edits
        self.has_ids = pipeline.has_ids
        self.joins_documents = pipeline.has_dataset_steps or not all(
            isinstance(transform, Step) for transform in pipeline.transforms
        )
        self.is_stored = self.compiled.is_stored
        self.is_revised = self.compiled.is_revised
        if self.span_edits is None:  # This also shows a fault in the source before the first draw.
            self.nondeterminism = self._first_examples.nondeterminism

    def _compile(self) -> CompiledTask:
        if self.service is None:
            return self.resources.compiled(self.data, self.outputs, self.order)

        task = self.data.task
        if task.exclude is not None:
            raise TextmixError(
                "the tf.data service does not know ids, so it cannot exclude documents."
            )
        preprocessors = tasks.preprocessors_of(task, self.outputs, is_cached=False)
        pipeline = service.jobs.pipeline(
            task, self.data.split, preprocessors, self.outputs.keep, self.order.seed, self.service
        )
        pipeline = tasks.finished(pipeline, task, self.outputs)
        return CompiledTask(task, self.outputs, pipeline, pipeline.source, None, is_stored=False)

    def _with_partial_passes(self, compiled: CompiledTask) -> CompiledTask:
        if self.partial_passes is None:
            return compiled
        document_ids.require(compiled.pipeline.has_ids)
        self.names_documents = True
        if self.has_reader:
            return compiled
        return compiled.dropping(self.partial_passes.step(compiled.pipeline.source.schema))

    def _with_exclusions(self, compiled: CompiledTask) -> CompiledTask:
        """Decides who leaves out the excluded documents."""
        task = self.data.task
        reader_excludes = self.has_reader and compiled.pipeline.has_ids
        if not reader_excludes:
            self.excluded = None
        if not reader_excludes and task.exclude is not None:
            self._dropped = self.resources.exclusions(task)
            return compiled.excluding(self._dropped)

        self.names_documents |= self.excluded is not None
        return compiled.with_ids if self.names_documents else compiled

    def _lane_order(self, lane: ShardInfo) -> LaneOrder:
        return LaneOrder(self.order, self.task, lane)

    def _whole_task(self, lane: ShardInfo) -> TaskLeaf:
        """Returns what a lane repeats if it gets no example."""
        order = self.order.reseeded(lane.index, "whole")
        if order.since_format < STATE_VERSION:
            order = released_orders.on_one_lane(order)
        return dataclasses.replace(self, data=self.data._replace(shard=WHOLE), order=order)

    def _may_repeat_whole_task(self, lane: ShardInfo) -> bool:
        return lane != WHOLE and not self.order.is_finite

    def _own_examples(self, lane: ShardInfo) -> Plan:
        with tasks.labelled(self.task, self.data.split), files.pinned(self.resources.listed):
            return self.compiled.examples(self._lane_order(lane), self.budget, self.last_epoch)

    def _in_workers(self, plan: Plan) -> Plan:
        """Has worker processes run a plan's steps, if there are any. All lanes have the same."""
        data = self.data
        if data.version and data.version.name is None and self.compiled.cache:
            # A newer version may come before the worker starts.
            opened = CacheVersion(self.compiled.cache.version, only=data.version.only)
            data = data._replace(version=opened)

        partial_passes = None if self.has_reader else self.partial_passes
        make_plan = functools.partial(
            _examples_in_worker,
            data,
            self.outputs,
            self.order,
            dataclasses.replace(self.budget, shared_pieces=None),
            self.names_documents,
            self._dropped is None and partial_passes is None,
            partial_passes,
        )
        key = self._unfiltered, self.names_documents, self._dropped, partial_passes
        return dataclasses.replace(plan, remote=self.resources.remote(key, make_plan, plan.label))

    def _new_examples(self, lane: ShardInfo) -> Plan:
        plan = self._in_workers(self._own_examples(lane))
        plan = dataclasses.replace(plan, fingerprints=self.fingerprints)
        if self._may_repeat_whole_task(lane):
            return _never_empty(plan, lambda: self._whole_task(lane).examples(WHOLE))
        return plan

    @functools.cached_property
    def _first_examples(self) -> Plan:
        return self._new_examples(self.data.shard)

    def examples(self, lane: ShardInfo) -> Plan:
        return self._first_examples if lane == self.data.shard else self._new_examples(lane)

    def places(self, lane: ShardInfo, lengths_only: bool) -> tuple[Plan, TokenStore]:
        budget = dataclasses.replace(self.budget, lengths_only=lengths_only)
        plan, store = self.compiled.places(self._lane_order(lane), budget, self.last_epoch)
        if self._may_repeat_whole_task(lane):
            plan = _never_empty(plan, lambda: self._whole_task(lane).places(WHOLE, lengths_only)[0])
        return plan, store

    @functools.cached_property
    def _with_ids(self) -> TaskLeaf:
        return dataclasses.replace(self, names_documents=True)

    def with_ids(self) -> TaskLeaf:
        return self._with_ids if self.has_ids and not self.names_documents else self

    def locate(self, place: int) -> Location | None:
        locate = self.with_ids()._first_examples.locate
        return locate(place) if locate else None

    @property
    def reads_fields(self) -> bool:
        """Whether it may need what a cache stores compressed."""
        source = self.compiled.pipeline.narrowed.source
        return source.reads_fields or not source.is_indexed

    def file_map(self) -> FileMap | None:
        """Returns what tells the files of its examples apart, if they have any."""
        source = self.compiled.pipeline.narrowed.source
        return source.epochs(self._lane_order(self.data.shard), self.budget).file_map()

    def size(self) -> int | None:
        return self._unfiltered.size

    def row_length(self) -> int | None:
        with files.pinned(self.resources.listed):
            return self._unfiltered.row_length

    def fingerprints(self) -> Fingerprints:
        with files.pinned(self.resources.listed):
            fingerprint = self._unfiltered.fingerprint(self.order)
        if self.data.version and self.compiled.cache:
            fingerprint = dataclasses.replace(
                fingerprint, version=self.compiled.cache.version or None
            )
        if self._dropped:  # The list then decides which examples there are.
            fingerprint = dataclasses.replace(fingerprint, exclusions=self._dropped.digest)
        return Fingerprints({self.task: fingerprint})


def _examples_in_worker(
    data: TaskData,
    outputs: Outputs,
    order: Order,
    budget: Budget,
    names_documents: bool,
    has_reader: bool,
    partial_passes: Passes | None,
    resources: HostResources,
) -> Plan:
    leaf = TaskLeaf(
        data.task.name,
        data,
        outputs,
        order,
        last_epoch=1,
        budget=budget,
        resources=resources,
        partial_passes=partial_passes,
        has_reader=has_reader,
        names_documents=names_documents,
    )
    return leaf.examples(data.shard)
