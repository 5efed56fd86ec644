"""Measures how widely a run is shuffled: from how many files its first rows are."""

import collections
from collections.abc import Sequence
from typing import NamedTuple, cast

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

    # Subsets have the files of their base. For each file: is it drawn, and how likely is it missed?
    drawn: dict[str, set[int]] = collections.defaultdict(set)
    chances_of_missing: dict[str, np.ndarray] = {}
    have_examples: dict[str, np.ndarray] = {}
    for queue, leaf in enumerate(engine.leaves):
        file_map = _file_map(leaf)
        if file_map is None:
            continue
        base = cast(TaskLeaf, leaf).data.task._cache_owner.name
        places = examples[examples[:, 0] == queue, 1]
        shares = file_map.sizes / max(file_map.sizes.sum(), 1)
        drawn[base].update(file_map.files_of(places).tolist())
        chances_of_missing[base] = chances_of_missing.get(base, 1) * (1 - shares) ** len(places)
        have_examples[base] = have_examples.get(base, False) | (shares > 0)

    files = sum(map(len, drawn.values()))
    true_shuffle = sum(float((1 - chances).sum()) for chances in chances_of_missing.values())
    all_files = sum(int(np.count_nonzero(flags)) for flags in have_examples.values())
    return FileMix(files, true_shuffle, all_files)
