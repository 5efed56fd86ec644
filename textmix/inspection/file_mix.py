"""Measures how widely a run is shuffled: from how many files its first rows are."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from textmix.compiler.task_leaves import TaskLeaf
from textmix.core.pieces import DROPPED, MEMBER, OFFSET, PLACE
from textmix.core.shards import ShardInfo
from textmix.engine.engine import Engine
from textmix.engine.leaves import Leaf
from textmix.readers.splits import FileMap
from textmix.schedule import states


class FileMix(NamedTuple):
    """The files that some rows draw from, and those of as many examples in a true shuffle.

    A cache's files are its shards. Tasks that are in no files do not count.
    """

    files: int
    true_shuffle: float
    all_files: int


def _first_examples(engine: Engine, shard: ShardInfo, rows: int) -> np.ndarray:
    """Returns the queue and the place of each example that starts in a lane's first rows."""
    lane = engine.lane(shard, lengths_only=True)
    placed, _ = engine.advance(lane, states.resume(lane, states.blank()), rows)
    starts = placed.pieces[(placed.pieces[:, DROPPED] == 0) & (placed.pieces[:, OFFSET] == 0)]
    return np.column_stack([placed.queue_of_member[starts[:, MEMBER]], starts[:, PLACE]])


def _file_map(leaf: Leaf) -> FileMap | None:
    return leaf.file_map() if isinstance(leaf, TaskLeaf) else None


def has_several_files(engine: Engine) -> bool:
    return any(file_map and len(file_map.sizes) > 1 for file_map in map(_file_map, engine.leaves))


def measure(engine: Engine, lanes: Sequence[ShardInfo], rows: int) -> FileMix:
    """Schedules so many rows of each of some lanes."""
    examples = np.concatenate([_first_examples(engine, lane, rows) for lane in lanes])

    files = 0
    true_shuffle = 0.0
    all_files = 0
    for queue, leaf in enumerate(engine.leaves):
        file_map = _file_map(leaf)
        if file_map is None:
            continue
        places = examples[examples[:, 0] == queue, 1]
        shares = file_map.sizes / max(file_map.sizes.sum(), 1)
        files += len(np.unique(file_map.files_of(places)))
        true_shuffle += float((1 - (1 - shares) ** len(places)).sum())
        all_files += int(np.count_nonzero(shares))
    return FileMix(files, true_shuffle, all_files)
