"""The owner of what the lanes of a host share: listings, open caches, compiled tasks, workers."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

from textmix import files
from textmix.cache import directories
from textmix.cache.read import splits as cached
from textmix.cache.read.numberings import Numberings
from textmix.cache.read.splits import CacheVersion
from textmix.cache.read.stored_split import StoredSplit
from textmix.compiler.subsets import compile_subset
from textmix.compiler.tasks import CompiledTask, Outputs, compile_task
from textmix.core.errors import TextmixError
from textmix.core.shards import WHOLE, ShardInfo
from textmix.definitions import MixtureDefinition, StageRates, TaskDefinition, Units
from textmix.order import format1, kinds
from textmix.order.orders import Order
from textmix.readers.exclusions import Exclusions
from textmix.readers.parts import SharedPieces
from textmix.readers.plans import Plan
from textmix.readers.splits import OpenSplit
from textmix.runtime.workers import Remote, Workers
from textmix.sources.base import DataSource

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class TaskData(NamedTuple):
    """Which data a task reads.

    Attributes:
      version: The version of its cache, in a `Loader`, which judges the cache itself. With None,
        it is the newest, and that must be fresh.
      shard: One that this host reads, for a source that can only make a single shard.
    """

    task: TaskDefinition
    split: str
    use_cached: bool = False
    version: CacheVersion | None = None
    shard: ShardInfo = WHOLE


class HostResources:
    """Each thing is made when it is first asked for. Any thread may ask.

    Args:
      listed: The files of the run's sources, as they were first listed. New ones are added.
      workers: The processes that run the tasks' steps, if there are any.
      warns_of_eos: Whether a task logs that its examples lack their EOS.
    """

    def __init__(
        self,
        listed: files.Listed | None = None,
        workers: Workers | None = None,
        warns_of_eos: bool = True,
    ):
        self.listed: files.Listed = {} if listed is None else listed
        self.workers = workers
        self.shared_pieces = SharedPieces()
        self._warns_of_eos = warns_of_eos
        self._listings: dict[tuple[DataSource, str, bool], OpenSplit] = {}
        self._caches: dict[tuple[TaskData, bool], StoredSplit] = {}
        self._compiled: dict[tuple[TaskData, str, int, bool, bool], CompiledTask] = {}
        self._indexed: dict[tuple[TaskDefinition, str, str], CompiledTask] = {}
        self._numberings: dict[tuple[TaskDefinition, str], Numberings] = {}
        self._exclusions: dict[TaskDefinition, Exclusions] = {}
        self._rates: dict[tuple[MixtureDefinition, str, Units], StageRates] = {}
        self._remotes: dict[Hashable, Remote] = {}

    def renewed(self) -> HostResources:
        """Returns resources with the same files and workers, which hold nothing else yet."""
        return HostResources(self.listed, self.workers)

    def _once(self, table: dict[Key, Value], key: Key, make: Callable[[], Value]) -> Value:
        if key not in table:
            table.setdefault(key, make())
        return table[key]

    def _source(self, data: TaskData, outputs: Outputs, is_format1: bool) -> OpenSplit:
        source = data.task.source
        key = source, data.split, is_format1
        if key in self._listings:
            return self._listings[key]

        with files.pinned(self.listed):
            split = source._open_split(data.split, outputs.lengths, data.shard)
        if split.listing is None:  # A user's dataset may depend on the lengths.
            return split
        if is_format1:
            with files.pinned(format1.with_remote_chunks(self.listed)):
                split = source._open_split(data.split, outputs.lengths, data.shard)
        return self._listings.setdefault(key, split)

    def _cache(self, data: TaskData, is_format1: bool) -> StoredSplit:
        def open_cache() -> StoredSplit:
            if data.version is None:
                return cached.open_split(data.task, data.split)
            return cached.open_version(data.task, data.split, data.version, is_format1)

        return self._once(self._caches, (data, is_format1), open_cache)

    def compiled(self, data: TaskData, outputs: Outputs, order: Order) -> CompiledTask:
        """Returns a task as it is compiled for some outputs, and for the seed of an order."""
        task = data.task
        is_format1 = kinds.is_format1(order)
        is_by_index = order.kind == "windows" and not data.use_cached
        if task.requires_caching and not data.use_cached:
            raise TextmixError("it may only be read from its cache. Pass use_cached=True.")

        def compile_it() -> CompiledTask:
            if task._base and data.use_cached:
                whole = self.compiled(data._replace(task=task._base), outputs, order)
                return compile_subset(task, whole, order.seed)
            cache = self._cache(data._replace(shard=WHOLE), is_format1) if data.use_cached else None
            source = cache.open(task) if cache else self._source(data, outputs, is_format1)
            if is_by_index:
                source = source.by_index()

            # Steps that need no tokens draw nothing, so the additions of all versions share them.
            steps_key = task, data.split, repr(outputs)
            other = self._indexed.get(steps_key) if data.version and data.version.only else None
            if other and other.source.schema.spec == source.schema.spec:
                pipeline = dataclasses.replace(other.pipeline, source=source)
                return CompiledTask(task, outputs, pipeline, source, cache, other.is_stored)

            with files.pinned(self.listed):
                made = compile_task(task, source, outputs, order.seed, cache, self._warns_of_eos)
            if cache and made.span_edits is not None:
                self._indexed.setdefault(steps_key, made)
            return made

        key = data._replace(shard=WHOLE), repr(outputs), order.seed, is_format1, is_by_index
        return self._once(self._compiled, key, compile_it)

    def numberings(self, task: TaskDefinition, split: str) -> Numberings:
        owner = task._cache_owner
        return self._once(self._numberings, (owner, split), lambda: Numberings(owner, split))

    @property
    def lists(self) -> dict[TaskDefinition, Exclusions]:
        """The lists of excluded documents that have been read so far."""
        return dict(self._exclusions)

    def exclusions(self, task: TaskDefinition) -> Exclusions:
        return self._once(self._exclusions, task._list_owner, task._exclusions)

    @property
    def compiled_tasks(self) -> list[CompiledTask]:
        return list(self._compiled.values())

    def stage_rates(
        self, mixture: MixtureDefinition, split: str, use_cached: bool, units: Units
    ) -> StageRates:
        count = functools.partial(mixture._stage_rates, split, use_cached, units)
        return self._once(self._rates, (mixture, split, units), count)

    def remote(
        self, key: Hashable, make_plan: Callable[[HostResources], Plan], label: str
    ) -> Remote | None:
        """Returns what has the workers run a plan's steps, if there are workers.

        Each worker calls `make_plan` with its own resources. Plans with one key have equal steps.
        """
        if self.workers is None:
            return None
        in_worker = functools.partial(_plan_in_worker, make_plan)
        return self._once(
            self._remotes, key, functools.partial(self.workers.remote, in_worker, label)
        )


def _plan_in_worker(make_plan: Callable[[HostResources], Plan], listed: files.Listed) -> Plan:
    # The parent has judged the caches. Code that was sent here may have another fingerprint.
    directories.set_global_cache_dirs(directories.get_global_cache_dirs(), allow_stale=True)
    return make_plan(HostResources(listed))
