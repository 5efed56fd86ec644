"""A subset of a cached task reads that task's open cache and compiled steps, through its list."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from textmix.cache.format.subset_lists import ListPart
from textmix.cache.read import subsets
from textmix.cache.read.splits import CachedSplit
from textmix.cache.read.stored_split import StoredSplit
from textmix.compiler.tasks import CompiledTask, compile_task
from textmix.definitions import TaskDefinition
from textmix.readers.rows import IndexedSplit, RowSubset
from textmix.readers.splits import OpenSplit


@dataclasses.dataclass(frozen=True)
class _ListedSplit(StoredSplit):
    """A subset's rows of a cached split."""

    whole: StoredSplit
    source: IndexedSplit
    listed: RowSubset
    listed_stats: Mapping[str, int]

    @property
    def version(self) -> str | None:
        return self.whole.version

    @property
    def stats(self) -> Mapping[str, int]:
        return self.listed_stats

    @property
    def rows(self) -> int:
        return self.listed.size

    def identity(self, is_format1: bool = False) -> str:
        return self.whole.identity(is_format1)

    def open(self, task: TaskDefinition) -> OpenSplit:
        return self.source.with_subset(self.listed)


def compile_subset(task: TaskDefinition, whole: CompiledTask, seed: int) -> CompiledTask:
    """Compiles a subset, given its base as it is compiled on its cache."""
    assert whole.cache is not None
    listed = subsets.list_in(whole.cache, task)
    assert isinstance(whole.source, IndexedSplit)
    rows: RowSubset = listed
    if isinstance(whole.cache, CachedSplit) and whole.cache.only is not None:
        rows = ListPart(listed, listed.numbers_of(whole.cache.only))
    cache = _ListedSplit(whole.cache, whole.source, rows, listed.stats)
    source = cache.open(task)

    if whole.pipeline.has_dataset_steps:  # Those hold the split that they read.
        return compile_task(task, source, whole.outputs, seed, cache)
    pipeline = dataclasses.replace(whole.pipeline, task=task.name, source=source)
    return CompiledTask(task, whole.outputs, pipeline, source, cache, whole.is_stored, base=whole)
