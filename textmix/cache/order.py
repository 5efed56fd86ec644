"""The order in which a cache's rows are read. The row at any position is a function of the seed."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from textmix.cache.manifest import Shard
from textmix.engine import columns, seeds, shards
from textmix.engine.compiled import compiled
from textmix.engine.shards import ShardInfo

# These decide the order, so a change to them needs a new version of the loader's state.
GROUP_BYTES = 4 << 30  # A larger cache is shuffled in groups of ranges, for local reads.
_RANGE_BYTES = 512 << 20
_SORTED_ROWS = 4096  # A Feistel network mixes poorly on fewer.


@compiled
def _feistel(start: int, stop: int, size: int, keys: np.ndarray) -> np.ndarray:
    """Permutes the next even power of two, and repeats that until the value is in range."""
    half = np.uint64(1)
    while np.uint64(1) << (half + half) < np.uint64(size):
        half += np.uint64(1)
    mask, out = (np.uint64(1) << half) - np.uint64(1), np.empty(stop - start, np.int64)
    for index in range(start, stop):
        value = np.uint64(index)
        while True:
            left, right = value >> half, value & mask
            for key in keys:
                mixed = (right ^ key) * np.uint64(0xBF58476D1CE4E5B9)
                mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
                left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
            value = (left << half) | right
            if value < np.uint64(size):
                break
        out[index - start] = value
    return out


def permuted(start: int, stop: int, size: int, seed: int) -> np.ndarray:
    """Returns the positions `start:stop` of a permutation of `size` items."""
    if size <= _SORTED_ROWS:
        return seeds.permutation(size, seed)[start:stop]
    return _feistel(start, stop, size, seeds.scramble(np.arange(6), seed))


class Order:
    """One reader's rows: every n-th of a cache that is one group, or else a range of them."""

    def __init__(self, found: Sequence[Shard], shard: ShardInfo):
        rows, size = sum(each.rows for each in found), sum(each.bytes for each in found)
        if size <= GROUP_BYTES:
            self._stride, self._groups = shard.num_shards, 1
            self._starts = np.array([shard.index])
            self._sizes = np.array([len(range(shard.index, rows, shard.num_shards))])
            return
        ranges = [
            len(range(*shards.bounds(each.rows, ShardInfo(index, ways))))
            for each in found
            for ways in [-(-each.bytes // _RANGE_BYTES)]
            for index in range(ways)
        ]
        edges = np.unique(columns.offsets_of(np.array(ranges)).clip(*shards.bounds(rows, shard)))
        self._stride, self._groups = 1, -(-size // (GROUP_BYTES * shard.num_shards))
        self._starts, self._sizes = edges[:-1], np.diff(edges)

    def rows(self, seed: int | None, position: int, step: int) -> Iterator[tuple[np.ndarray, int]]:
        """Yields an epoch's rows from a position on, with the position after them."""
        count, first = len(self._sizes), 0
        ranges = np.arange(count) if seed is None else seeds.permutation(count, seed)
        for number, group in enumerate(np.array_split(ranges, self._groups)):
            edges = columns.offsets_of(self._sizes[group])
            size = int(edges[-1])
            cuts = itertools.chain(range(max(position - first, 0), size, step), [size])
            for start, stop in itertools.pairwise(cuts):
                chosen = np.arange(start, stop)
                if seed is not None:
                    chosen = permuted(start, stop, size, seeds.derive(seed, number))
                within = np.searchsorted(edges, chosen, "right") - 1 if len(group) > 1 else 0
                offsets = (chosen - edges[within]) * self._stride
                yield self._starts[group[within]] + offsets, first + stop
            first += size
