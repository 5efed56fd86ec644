"""The order under states of format 1. A task that is restored from one goes on so, for ever.

Each lane owns fixed parts of the split, and reads them in every epoch. All fields of a record are
parsed, and remote files have larger chunks than local ones.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from textmix import files
from textmix.core import columns, seeds, shards
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.core.streams import State
from textmix.order import dealing, pools, windows
from textmix.order.chunk_table import ChunkTable
from textmix.order.chunks import FixedParts
from textmix.order.dealing import Part
from textmix.order.orders import LaneOrder, Order
from textmix.order.windows import Draw, RowOrder

GROUP_BYTES = 4 << 30  # A larger cache is shuffled in groups of ranges, for local reads.
_RANGE_BYTES = 512 << 20
_REMOTE_CHUNK_PIECES = 8


def with_remote_chunks(listed: files.Listed) -> files.Listed:
    """Returns the same files, of which the remote ones are cut into larger chunks."""

    def cut(file: files.File) -> files.File:
        if not files.is_remote(file.path):
            return file
        return dataclasses.replace(file, least_chunk_pieces=_REMOTE_CHUNK_PIECES)

    return {patterns: list(map(cut, matches)) for patterns, matches in listed.items()}


def _pool_bytes(order: Order) -> int:
    return int(min(max((64 << 20) * order.share, 256 << 10), 16 << 20))


class PoolLimit(pools.PoolLimit):
    def is_reached(self, pieces: int, records: int, size: int) -> bool:
        return records >= self.most_records or size >= _pool_bytes(self.lane.order)


def _owned_parts(table: ChunkTable, shard: ShardInfo) -> list[Part]:
    lanes = shard.num_shards
    if table.nondeterminism and len(table) < lanes and lanes > 1:
        raise TextmixError(f"Cannot cut a file into shards, as its reader {table.nondeterminism}")
    if table.nondeterminism or lanes == 1:
        return [Part(chunk) for chunk in range(shard.index, len(table), lanes)]
    if table.is_cheap_to_count:
        return dealing.even_range(table.counts(), shard)

    sizes = table.sizes.astype(np.float64)
    if sizes.max() * 8 * lanes > sizes.sum():  # Too few chunks to be even: all lanes read all.
        return [
            Part(chunk, start=(shard.index + chunk) % lanes, stripes=lanes)
            for chunk in range(len(table))
        ]

    middles = np.cumsum(sizes) - sizes / 2
    owners = (middles * lanes / sizes.sum()).astype(int).clip(0, lanes - 1)
    return [Part(chunk) for chunk in np.flatnonzero(owners == shard.index).tolist()]


class OwnedParts(FixedParts):
    """A lane's parts of a streamed split."""

    places_are_lines = False

    def __init__(self, table: ChunkTable, lane: LaneOrder, keeps_neighbours: bool):
        super().__init__(table, lane, keeps_neighbours, _owned_parts(table, lane.shard))

    @property
    def open_chunks(self) -> int:
        if self._keeps_neighbours or not self._lane.order.shuffle:
            return 1
        return max(_pool_bytes(self._lane.order) >> 20, 1)

    def _shuffled(self, parts: list[Part], epoch: int) -> list[Part]:
        return self._shuffled_groups([[part] for part in parts], epoch)


def _range_edges(cache_shards: Sequence[tuple[int, int]]) -> np.ndarray:
    """Cuts each of a cache's shards into even ranges of rows, and returns where each starts."""
    range_rows = []
    for rows, size in cache_shards:
        count = -(-size // _RANGE_BYTES)
        for index in range(count):
            start, stop = shards.bounds(rows, ShardInfo(index, count))
            range_rows.append(stop - start)
    return columns.offsets_of(np.array(range_rows))


class OwnedRows(RowOrder):
    """A lane's rows of a cache: every n-th of one that is a single group, or else a range.

    Args:
      cache_shards: The rows and the bytes of each of the cache's shards.
    """

    is_dealt = False

    def __init__(self, cache_shards: Sequence[tuple[int, int]], lane: LaneOrder):
        self._lane = lane
        rows = sum(shard_rows for shard_rows, _ in cache_shards)
        size = sum(shard_bytes for _, shard_bytes in cache_shards)

        row_bytes = max(size // max(rows, 1), 1)
        self.run_rows = max(windows.WHOLE_RUN_BYTES // row_bytes, 1)
        self.window_runs = 3 * GROUP_BYTES // (4 * self.run_rows * row_bytes)

        if size <= GROUP_BYTES:
            self._stride = lane.lanes
            self._groups = 1
            self._starts = np.array([lane.shard.index])
            self._sizes = np.array([len(range(lane.shard.index, rows, lane.lanes))])
        else:
            edges = np.unique(_range_edges(cache_shards).clip(*shards.bounds(rows, lane.shard)))
            self._stride = 1
            self._groups = -(-size // (GROUP_BYTES * lane.lanes))
            self._starts = edges[:-1]
            self._sizes = np.diff(edges)

    def draws(self, epoch: int, state: State, step: int) -> Iterator[Draw]:
        position = state or 0
        shuffle = self._lane.order.shuffle
        seed = self._lane.seed("cache", epoch)
        count = len(self._sizes)
        ranges = seeds.permutation(count, seed) if shuffle else np.arange(count)

        first = 0
        for number, group in enumerate(np.array_split(ranges, self._groups)):
            edges = columns.offsets_of(self._sizes[group])
            size = int(edges[-1])
            cuts = itertools.chain(range(max(position - first, 0), size, step), [size])
            for start, stop in itertools.pairwise(cuts):
                chosen = np.arange(start, stop)
                if shuffle:
                    chosen = windows.permuted(start, stop, size, seeds.derive(seed, number))
                owners = np.searchsorted(edges, chosen, "right") - 1 if len(group) > 1 else 0
                rows = self._starts[group[owners]] + (chosen - edges[owners]) * self._stride
                yield Draw(rows, first + stop, due=rows[:0])
            first += size


def instead_of(lane: LaneOrder) -> LaneOrder:
    """Returns the order that format 1 had where today's is another."""
    order = dataclasses.replace(lane.order, kind="format 1", since_format=1)
    return dataclasses.replace(lane, order=order)
