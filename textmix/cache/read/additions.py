"""Finds the rows that a version has from files which an earlier version did not have."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from textmix import files
from textmix.cache.format import ledger, shards
from textmix.cache.format.manifest import Manifest
from textmix.core import columns
from textmix.definitions import TaskDefinition


class Additions(NamedTuple):
    """The added rows, in order, and whether other rows may be from added files too."""

    ranges: list[range]
    is_exact: bool

    @property
    def rows(self) -> int:
        return sum(map(len, self.ranges))


class Subset:
    """Numbers some ranges of a split's rows from 0."""

    def __init__(self, ranges: list[range]):
        self._starts = np.array([rows.start for rows in ranges], np.int64)
        self._edges = columns.offsets_of(np.array(list(map(len, ranges)), np.int64))
        self.size = int(self._edges[-1])

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        owners = np.searchsorted(self._edges, numbers, "right") - 1
        return self._starts[owners] + numbers - self._edges[owners]


def _known_files(
    task: TaskDefinition, folder: str, cache: Manifest, split: str
) -> tuple[Collection[str], Collection[str]] | None:
    """Returns the names and the contents of a version's source files, as far as they are known."""
    if split_ledger := ledger.read(folder, cache.version).get(split):
        records = split_ledger.files
        return {file.name for file in records}, {file.content for file in records}

    # Format 2 has only the paths, in its shards. They tell nothing if the source has moved since.
    stored = cache.splits[split]
    opened = shards.OpenShards(folder, stored.shards, stored.edges)
    sources = [opened.field_file(index).sources for index in range(len(stored.shards))]
    paths = dict.fromkeys(path for path, _ in itertools.chain.from_iterable(sources))
    try:
        listed: Collection[files.File] = task.source._contents(split)[0]
    except Exception:  # A user's source may fail in any way.
        return None
    names = task.source._file_names(split, list(listed))
    if not all(sources) or not paths.keys() <= names.keys():
        return None
    return {names[path] for path in paths}, ()


def between(
    task: TaskDefinition, folder: str, old: Manifest, new: Manifest, split: str
) -> Additions:
    """A file that only has a new name is not added."""
    new_ledger = ledger.read(folder, new.version).get(split)
    known = _known_files(task, folder, old, split) if new_ledger else None
    if new_ledger is None or known is None or not new_ledger.files:
        return Additions([], is_exact=False)
    old_names, old_contents = known

    runs: list[tuple[int, bool]] = []  # A number of rows, and whether they were added.
    is_exact = True
    for group in new_ledger.groups:
        added = {
            file.name
            for file in group.files
            if file.name not in old_names and file.content not in old_contents
        }
        for receipt in group.receipts:
            if receipt.rows_by_file is not None:
                runs += [(count, name in added) for name, count in receipt.rows_by_file.items()]
                continue
            is_all_added = len(added) == len(group.files)
            is_exact &= is_all_added or not added
            runs.append((receipt.counts.stats["examples"], is_all_added))

    ranges = []
    start = 0
    for is_added, alike in itertools.groupby(runs, lambda run: run[1]):
        stop = start + sum(count for count, _ in alike)
        if is_added and stop > start:
            ranges.append(range(start, stop))
        start = stop
    return Additions(ranges, is_exact)
