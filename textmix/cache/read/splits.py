"""Finds a task's cache, and judges whether it is fresh."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from absl import logging

from textmix import files, fingerprints
from textmix.cache import directories, staleness
from textmix.cache.format import integrity, manifest, versions
from textmix.cache.format.row_maps import RowMap
from textmix.cache.read import corrected_steps, fetching
from textmix.cache.read.stored_split import StoredSplit
from textmix.core import once
from textmix.core.errors import TextmixError, choices, task_label
from textmix.definitions import Provider, TaskDefinition
from textmix.order import format1, windows
from textmix.readers.splits import OpenSplit

_FILES_WAIT = "%sits size is that of version %s of its cache. Files wait for `textmix cache`: %s."


class Stale(TextmixError):
    """A cache does not match its task."""


class MissingVersion(TextmixError):
    """A cache lacks the version that was asked for."""


class CacheVersion(NamedTuple):
    """A version of a task's cache that a run reads. By default, it is the newest.

    Attributes:
      name: Its name. An earlier textmix saved none.
      identity: A digest of its examples, by which it is found if no version has that name.
      only: The rows to read, if not all.
    """

    name: str | None = None
    identity: str | None = None
    only: RowMap | None = None


def _search(task: TaskDefinition) -> tuple[str, bool] | None:
    owner = task._cache_owner.name
    for folder, allow_stale in directories.candidates(owner) if task.supports_caching else ():
        if any(files.exists(files.join(folder, n)) for n in (manifest.NAME, manifest.SEQIO_MARK)):
            return folder, allow_stale
    return None


def folder_of(task: TaskDefinition) -> str | None:
    return located[0] if (located := _search(task)) else None


def require_folder(task: TaskDefinition) -> tuple[str, bool]:
    """Returns the cache's folder, and whether it may be stale."""
    if not task.supports_caching:
        raise TextmixError(
            f"Task {task.name!r} cannot be cached. Add textmix.CacheDatasetPlaceholder() to its "
            "preprocessors, after tokenize."
        )
    if (located := _search(task)) is None:
        raise TextmixError(
            f"Task {task.name!r} has no cache in {directories.get_global_cache_dirs()}. Build it "
            "with `textmix cache` or cache_task, and name its folder with add_global_cache_dirs."
        )
    return located


def _is_ours(folder: str) -> bool:
    return files.exists(files.join(folder, manifest.NAME))


def _seqio_splits(folder: str) -> list[str]:
    info_paths = files.list_files(files.join(glob.escape(folder), "info.*.json"))
    return [path.rpartition("/")[2][len("info.") : -len(".json")] for path in info_paths]


def splits_of(task: Provider) -> list[str]:
    folder = task.cache_dir if isinstance(task, TaskDefinition) else None
    if folder is None:
        return []
    return list(manifest.read(folder).splits) if _is_ours(folder) else _seqio_splits(folder)


def has_split(task: Provider, split: str, use_cached: bool) -> bool:
    owner = task._cache_owner if isinstance(task, TaskDefinition) else task
    if use_cached and split in once.in_this_look(("splits", owner), lambda: splits_of(owner)):
        return True  # The source need not be reachable.
    return split in task.splits


@dataclasses.dataclass(frozen=True)
class CachedSplit(StoredSplit):
    """A split of one version of a cache.

    Attributes:
      folder: The task's.
      cache: The version.
      name: The split's.
      allow_stale: Whether it may be read if its task has changed.
      only: The rows to read, if not all.
    """

    folder: str
    cache: manifest.Manifest
    name: str
    allow_stale: bool
    only: RowMap | None = None

    @property
    def rows(self) -> int:
        return self.split.rows if self.only is None else self.only.size

    @property
    def split(self) -> manifest.Split:
        return self.cache.splits[self.name]

    @property
    def version(self) -> str:
        return self.cache.version

    @property
    def stats(self) -> Mapping[str, int]:
        return self.split.stats

    def identity(self, is_format1: bool = False) -> str:
        """Returns a digest of the content, and of the sizes from which its order follows."""
        layout: Any = windows.rough_row_bytes(self.split.rows, self.split.bytes)
        if is_format1:
            sizes = [[shard.rows, shard.bytes] for shard in self.split.shards]
            layout = sizes if self.split.bytes > format1.GROUP_BYTES else None
        counts = {key: count for key, count in self.stats.items() if not key.endswith("_chars")}
        steps = [self.cache.seed, [digest for _, digest in self.cache.fingerprint["steps"]]]
        source = self.split.source
        parts = [source["files"], source["reader"], counts, steps, layout]
        if self.split.checksum is not None:
            parts.append(self.split.checksum)
        return fingerprints.digest(parts)[:16]

    def judge(self, task: TaskDefinition, *, source: bool = True, steps: bool = True) -> None:
        """Raises if the split is stale, or lacks a shard.

        Without `source`, the source and the files that steps read may have changed, as they may
        for a run that is under way. Without `steps`, so may the steps.
        """
        label = task_label(task.name, self.name)
        problems = []
        if steps and not self.allow_stale:
            problems += staleness.step_changes(task, self.cache)
        if source and not self.allow_stale:
            problems += staleness.input_changes(task, self.folder, self.cache, self.name)
            problems = problems or corrected_steps.faults(task, self.folder, self.cache, self.name)
        if problems:
            raise Stale(
                f"{label}the cache in {self.folder} is stale: {'; '.join(problems)}. Cache the "
                "task again, or read it as it is with add_global_cache_dirs(..., allow_stale=True)."
            )
        if faults := integrity.size_faults(self.folder, manifest.files_of(self.split.shards)):
            raise TextmixError(f"{label}{faults[0]} Cache the task again.")
        if not source:
            with contextlib.suppress(TextmixError, OSError):  # The source may be gone.
                for problem in self._faults_of_its_release(task):
                    logging.warning("%sin the cache in %s, %s.", label, self.folder, problem)

    def _faults_of_its_release(self, task: TaskDefinition) -> list[str]:
        """Says what an earlier textmix has cached wrongly, for a run that must read on."""
        problems = corrected_steps.faults(task, self.folder, self.cache, self.name)
        if problems and staleness.input_changes(task, self.folder, self.cache, self.name):
            problems = []  # The examples may differ because the source does.
        return problems + staleness.rounded_numbers(task, self.cache, self.name)

    def open(self, task: TaskDefinition) -> OpenSplit:
        return fetching.CachedRows(self.folder, self.name, self.split, task.id_field, self.only)


def open_split(
    task: TaskDefinition, split: str, *, version: str | None = None, judge: bool = True
) -> StoredSplit:
    """Returns a split of a task's cache. It opens no shard.

    Args:
      task, split: What to open.
      version: The version's name. By default, the newest.
      judge: Whether to call the result's `judge`. Without that, only the manifest is read.
    """
    folder, allow_stale = require_folder(task)
    if version is None:
        cache = manifest.read(folder) if _is_ours(folder) else None
    else:
        cache = versions.named(folder, version)
        if cache is None:
            raise MissingVersion(
                f"{task_label(task.name, split)}the cache in {folder} lacks the version "
                f"{version}. It was pruned, or this is another cache."
            )

    known = list(cache.splits) if cache else _seqio_splits(folder)
    if split not in known:
        hint = choices(split, known, "cached splits")
        raise Stale(f"{task_label(task.name, split)}the cache in {folder} lacks this split. {hint}")
    if cache is None:
        # Reading a cache that SeqIO wrote needs TensorFlow.
        return importlib.import_module("textmix.cache.read.seqio_format").SeqioSplit(folder, split)
    cached = CachedSplit(folder, cache, split, allow_stale)
    if judge:
        cached.judge(task)
    return cached


def open_version(
    task: TaskDefinition, split: str, version: CacheVersion, is_format1: bool
) -> StoredSplit:
    """Like `open_split`, for the version that a run has read. It is not judged.

    The same examples may be in a version with another name, if the cache was built again elsewhere.
    `is_format1` says whether the version's identity is that under the order of format 1.
    """
    opened = _find_version(task, split, version, is_format1)
    if isinstance(opened, CachedSplit):
        return dataclasses.replace(opened, only=version.only)
    return opened


def _find_version(
    task: TaskDefinition, split: str, version: CacheVersion, is_format1: bool
) -> StoredSplit:
    with contextlib.suppress(MissingVersion):
        named = open_split(task, split, version=version.name, judge=False)
        if version.name or named.version is None or version.identity is None:
            return named

    folder, allow_stale = require_folder(task)
    for cache in versions.every(folder):
        opened = CachedSplit(folder, cache, split, allow_stale)
        if split in cache.splits and version.identity in (None, opened.identity(is_format1)):
            return opened
    raise MissingVersion(
        f"{task_label(task.name, split)}the data of {task.name} changed: the cache in {folder} "
        f"lacks the version {version.name or 'of this state'}, which this run read. It was pruned, "
        "or this is another cache. Put that version back, or add the task under a new name."
    )


def fresh_stats(task: Provider, split: str) -> Mapping[str, int] | None:
    """Returns the statistics of a task's newest version, unless it has none that its steps made.

    Files that wait for the next build do not count, as no run on the cache reads them.
    """
    if not isinstance(task, TaskDefinition) or not task.cache_dir:
        return None
    try:
        opened = open_split(task, split, judge=False)
        if isinstance(opened, CachedSplit):
            opened.judge(task, source=False)
    except Stale:
        return None

    if isinstance(opened, CachedSplit) and not opened.allow_stale:
        changes = staleness.input_changes(task, opened.folder, opened.cache, split)
        if changes:
            logging.warning(_FILES_WAIT, task_label(task.name, split), opened.version, changes[0])
    return opened.stats
