"""The versions of the caches that a run reads: judging them, and finding newer ones."""

import dataclasses
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from absl import logging

from textmix import files
from textmix.cache import directories, file_names
from textmix.cache.read import splits as cached
from textmix.cache.read.splits import CachedSplit, CacheVersion
from textmix.cache.read.version_differences import VersionChange
from textmix.core.errors import TextmixError
from textmix.definitions import TaskDefinition, tasks_of
from textmix.loader.log import Phase
from textmix.loader.runs import Run
from textmix.order import kinds

T = TypeVar("T")
_LOOK_EVERY_SECONDS = 600


def _in_use(run: Run, phase: Phase) -> list[tuple[TaskDefinition, CacheVersion]]:
    """Returns each of the loader's cached tasks, with the last version that has joined."""
    first_versions = run.first_versions
    in_use = []
    for task in tasks_of(run.provider):
        last = first_versions.get(task.name, CacheVersion())
        if joins := phase.joins.get(task.name):
            last = joins[-1].cache_version
        if last.name and isinstance(task, TaskDefinition):
            in_use.append((task, last))
    return in_use


def _each(ask: Callable[[TaskDefinition, CacheVersion], T], run: Run, phase: Phase) -> list[T]:
    """Calls a function with each task and its version, side by side if the caches are remote.

    The tasks that share a cache and a version share one call, and its result.
    """
    in_use = _in_use(run, phase)
    keys = [(task._cache_owner, version) for task, version in in_use]
    asked = dict(zip(keys, in_use, strict=True))
    folders = directories.get_global_cache_dirs()
    results = files.map_requests(lambda pair: ask(*pair), list(asked.values()), folders)
    by_key = dict(zip(asked, results, strict=True))
    return [by_key[key] for key in keys]


def _differ(current: CachedSplit, newest: CachedSplit) -> bool:
    """Returns whether two versions have other examples, or call their files by other names."""
    if newest.identity() != current.identity():
        return True
    old_names, new_names = (
        file_names.stored(each.folder, each.version, each.name) for each in (current, newest)
    )
    return bool(old_names) and old_names != new_names


def _opened(
    run: Run, task: TaskDefinition, version: CacheVersion
) -> tuple[CachedSplit, CachedSplit | None]:
    """Returns the version in use, and the newest if that differs."""
    split = run.arguments.split
    newest = cached.open_split(task, split, judge=False)
    if isinstance(newest, CachedSplit) and newest.version == version.name:
        return newest, None

    is_format1 = task.name in run.orders and kinds.is_format1(run.orders[task.name])
    current = cached.open_version(task, split, version, is_format1)
    assert isinstance(current, CachedSplit)  # SeqIO's caches have no versions.
    if not isinstance(newest, CachedSplit) or not _differ(current, newest):
        return current, None
    return current, newest


def opened_in(run: Run, phase: Phase, task: TaskDefinition) -> CachedSplit | None:
    """Returns the version of a task's cache that a phase reads, unless SeqIO wrote it."""
    version = dict(_in_use(run, phase)).get(task)
    return _opened(run, task, version)[0] if version else None


def newer_versions(run: Run, phase: Phase) -> list[VersionChange]:
    """Returns a change for each cache that has a newer version than the one in use."""

    def change(task: TaskDefinition, version: CacheVersion) -> VersionChange | None:
        current, newest = _opened(run, task, version)
        if newest is None:
            return None
        newest.judge(task, source=False)
        numberings = run.resources.numberings(task, run.arguments.split)
        return VersionChange(task, numberings, current, newest)

    tasks = [task for task, _ in _in_use(run, phase)]
    pairs = zip(tasks, _each(change, run, phase), strict=True)
    return [dataclasses.replace(shared, task=task) for task, shared in pairs if shared]


class Watch:
    """Judges each cache before the first batch that may need it, and later looks for newer ones.

    Args:
      saved: The tasks of the state from which the run goes on. They keep their versions, whatever
        has become of their sources.
    """

    def __init__(self, saved: Collection[str] = ()):
        self._saved = saved
        self._judged: set[tuple[str, CacheVersion]] = set()
        self._seen: Mapping[str, Any] | None = None
        self._announced: set[tuple[str, str]] = set()
        self._next_look = time.monotonic() + _LOOK_EVERY_SECONDS

    def before_batch(self, run: Run, phase: Phase) -> None:
        if not run.arguments.use_cached:
            return
        if run.fingerprints is not self._seen:  # A task may have joined.
            _each(lambda task, version: self._judge(run, task, version), run, phase)
            self._seen = run.fingerprints
        elif run.arguments.shard.index == 0 and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_EVERY_SECONDS
            name = "textmix-versions"
            threading.Thread(target=self._look, args=(run, phase), name=name, daemon=True).start()

    def _judge(self, run: Run, task: TaskDefinition, version: CacheVersion) -> None:
        owner = task._cache_owner
        if (owner.name, version) in self._judged:
            return
        current, newest = _opened(run, task, version)
        self._announce(task, current, newest)
        # A task that has been cached again is described by the newer version, and not by this.
        is_superseded = newest is not None
        is_restored = task.name in self._saved or self._has_saved_subset(run, owner)
        current.judge(task, source=not (is_restored or is_superseded), steps=not is_superseded)
        self._judged.add((owner.name, version))

    def _has_saved_subset(self, run: Run, owner: TaskDefinition) -> bool:
        saved = [task for task in tasks_of(run.provider) if task.name in self._saved]
        return any(
            isinstance(task, TaskDefinition) and task._cache_owner is owner for task in saved
        )

    def _announce(
        self, task: TaskDefinition, current: CachedSplit, newest: CachedSplit | None
    ) -> None:
        name = task._cache_owner.name
        if newest and (name, newest.version) not in self._announced:
            self._announced.add((name, newest.version))
            logging.warning(
                "Task %r: its cache has the newer version %s, and this run goes on with %s. To "
                "take it in, restore a save with allow_changes=True.",
                name,
                newest.version,
                current.version,
            )

    def _look(self, run: Run, phase: Phase) -> None:
        in_use = {(task._cache_owner, version): task for task, version in _in_use(run, phase)}
        for (_, version), task in in_use.items():
            try:
                self._announce(task, *_opened(run, task, version))
            except (TextmixError, OSError) as error:
                logging.warning("Cannot look for a newer version of a cache: %s", error)
