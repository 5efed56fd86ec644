"""The rows that a run took in with a version under format 3: those of files that were added."""

import itertools
from collections.abc import Collection

import numpy as np

from textmix import files
from textmix.cache.format import ledger, shards
from textmix.cache.format.manifest import Manifest
from textmix.cache.format.row_maps import RowMap
from textmix.definitions import TaskDefinition
from textmix.sources.names import SHORT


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
    names = task.source._file_names(split, list(listed), SHORT)
    if not all(sources) or not paths.keys() <= names.keys():
        return None
    return {names[path] for path in paths}, ()


def between(task: TaskDefinition, folder: str, old: Manifest, new: Manifest, split: str) -> RowMap:
    """A file that only has a new name is not added, nor is one whose rows are unknown."""
    new_ledger = ledger.read(folder, new.version).get(split)
    known = _known_files(task, folder, old, split) if new_ledger else None
    if new_ledger is None or known is None or not new_ledger.files:
        return RowMap.identity(0)
    old_names, old_contents = known

    counts: list[int] = []
    are_added: list[bool] = []
    for group in new_ledger.groups:
        added = {
            file.name
            for file in group.files
            if file.name not in old_names and file.content not in old_contents
        }
        for receipt in group.receipts:
            if receipt.rows_by_file is None:
                counts.append(receipt.counts.stats["examples"])
                are_added.append(len(added) == len(group.files))
            else:
                counts += receipt.rows_by_file.values()
                are_added += [name in added for name in receipt.rows_by_file]

    lengths = np.array(counts, np.int64)
    return RowMap.end_to_end(np.cumsum(lengths) - lengths, lengths * np.array(are_added, bool))
