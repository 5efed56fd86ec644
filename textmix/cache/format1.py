"""The order of a cache's rows under a loader state of format 1. It must never change."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from textmix.cache.format.manifest import Shard
from textmix.core import columns, seeds, shards
from textmix.core.shards import ShardInfo
from textmix.order.windows import permuted

GROUP_BYTES = 4 << 30  # A larger cache is shuffled in groups of ranges, for local reads.
_RANGE_BYTES = 512 << 20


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
