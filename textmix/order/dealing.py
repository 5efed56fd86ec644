"""Deals a split to the lanes, so that each lane's data looks like the whole split.

All epochs form one endless sequence, and no lane owns anything. So a lane is never stuck with a
range that is short, of one topic, or mostly filtered out. The constants here decide the order of
the examples, so a change to one needs a new kind of order.
"""

import dataclasses
import itertools
import math
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from textmix.core import columns, seeds, shards
from textmix.core.compiled import compiled
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.order.chunk_table import ChunkTable

_UNITS_PER_LANE = 64  # With fewer, lanes share the chunks of a small split,
_MAX_STRIPES = 8  # but only so many share one, as a thin stripe costs as much as a thick one.
_KEPT_EPOCHS = 16
_LARGE_CHUNK = 4 << 30
REMEDY = (
    "Write the data as more files of about equal size, at least one for each lane and each under "
    "1 GiB, or store it uncompressed, or cache the task."
)


@dataclasses.dataclass(frozen=True)
class Part:
    """What one lane reads of a chunk: of the records `start:stop`, one stripe of `stripes`."""

    chunk: int
    start: int = 0
    stop: int | None = None
    stripe: int = 0
    stripes: int = 1


def even_range(sizes: Sequence[int], shard: ShardInfo) -> list[Part]:
    """Returns a shard's range of the records, given each chunk's number of them."""
    edges = columns.offsets_of(np.array(sizes, np.int64)).tolist()
    low, high = shards.bounds(edges[-1], shard)
    return [
        Part(chunk, max(low - start, 0), None if stop <= high else high - start)
        for chunk, (start, stop) in enumerate(itertools.pairwise(edges))
        if max(start, low) < min(stop, high) or (start == stop and shard.index == 0)
    ]


def record_count(total: int, shard: ShardInfo, epoch: int) -> int:
    """Returns how many records a shard gets in an epoch, of a split dealt record by record."""
    return len(range((shard.index - epoch * total) % shard.num_shards, total, shard.num_shards))


def record_positions(
    indices: np.ndarray, total: int, shard: ShardInfo, epoch: int, seed: int
) -> np.ndarray:
    """Returns where a shard's records are in such a split. `indices` count its own, from 0.

    Each run of as many records as there are shards gives one to every shard, starting at a random
    shard. The shards take turns at the shorter run that may end the split.
    """
    ways = shard.num_shards
    if ways == 1:
        return indices
    turns = (seeds.scramble(indices, seeds.derive(seed, epoch)) % np.uint64(ways)).astype(np.int64)
    turns[indices >= total // ways] = -epoch * total % ways
    return indices * ways + (shard.index + turns) % ways


@compiled
def _to_lightest(sizes: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Gives each size in turn to the lane with the least load, and adds it to that load."""
    leaves = 1
    while leaves < len(loads):
        leaves *= 2
    winners = np.zeros(2 * leaves, np.int64)  # A tournament tree. The lower lane wins a tie.
    for leaf in range(leaves):
        winners[leaves + leaf] = min(leaf, len(loads) - 1)
    for node in range(leaves - 1, 0, -1):
        left = winners[2 * node]
        right = winners[2 * node + 1]
        winners[node] = right if loads[right] < loads[left] else left
    owners = np.empty(len(sizes), np.int32)
    for unit in range(len(sizes)):
        owners[unit] = lane = winners[1]
        loads[lane] += sizes[unit]
        node = (leaves + lane) // 2
        while node:
            left = winners[2 * node]
            right = winners[2 * node + 1]
            winners[node] = right if loads[right] < loads[left] else left
            node //= 2
    return owners


class Deal:
    """Gives each unit of each epoch to the lane that has been dealt the fewest bytes so far.

    An epoch visits runs of neighbouring units, as many as there are lanes, in a random order. So
    every region of sorted data is spread evenly over the lanes. The lanes of a host share one
    `Deal`, from any threads.

    Args:
      sizes: The bytes of each unit, which is anything that a lane can read on its own.
      lanes: The number of lanes of the whole run.
      seed: The same for all lanes.
      groups: A number for each unit. Units with the same one are dealt one after another.
    """

    def __init__(self, sizes: np.ndarray, lanes: int, seed: int, groups: np.ndarray | None = None):
        self._sizes = np.maximum(np.asarray(sizes, np.int64), 1)
        self._groups = np.arange(len(sizes)) if groups is None else groups
        self._lanes = lanes
        self._seed = seed
        self._loads = {0: np.zeros(lanes, np.int64)}  # Before each of some epochs.
        self._owners: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def _dealt(self, epoch: int, loads: np.ndarray) -> np.ndarray:
        seed = seeds.derive(self._seed, epoch)
        units = np.arange(len(self._sizes))
        shift = seed % self._lanes if len(units) > self._lanes else 0
        runs = seeds.scramble((units + shift) // self._lanes, seed)
        order = np.lexsort((seeds.scramble(self._groups, seed + 1), runs))
        owners = np.empty(len(units), np.int32)
        owners[order] = _to_lightest(self._sizes[order], loads)
        return owners

    def units(self, lane: int, epoch: int) -> np.ndarray:
        """Returns the units that a lane reads in an epoch, in the order of the split."""
        if self._lanes == 1:
            return np.arange(len(self._sizes))
        with self._lock:
            if epoch not in self._owners:
                self._deal_up_to(epoch)
            return np.flatnonzero(self._owners[epoch] == lane)

    def _deal_up_to(self, last: int) -> None:
        first = max(known for known in self._loads if known <= last)
        loads = self._loads[first].copy()
        for epoch in range(first, last + 1):
            if epoch % _KEPT_EPOCHS == 0:  # Lanes drift apart, and a seek goes back.
                self._loads[epoch] = loads.copy()
            owners = self._dealt(epoch, loads)
        self._loads[last + 1] = loads
        self._owners[last] = owners

        if len(self._owners) > _KEPT_EPOCHS:
            oldest = next(iter(self._owners))
            del self._owners[oldest]
            if (oldest + 1) % _KEPT_EPOCHS:
                self._loads.pop(oldest + 1, None)


def _stripes(sizes: np.ndarray, lanes: int, small: bool) -> np.ndarray:
    """Returns how many lanes share each unit. Of a large split, only as many as leave none idle."""
    stripes = np.ones(len(sizes), np.int64)
    if small and len(sizes):
        stripes *= min(math.ceil(_UNITS_PER_LANE * lanes / len(sizes)), _MAX_STRIPES, lanes)
    for _ in range(lanes - stripes.sum() if len(sizes) else 0):
        stripes[np.argmax(sizes // stripes)] += 1
    return stripes


def _wholes(table: ChunkTable) -> tuple[np.ndarray, np.ndarray]:
    """Returns the edges of the runs of chunks that are best read together, and their sizes."""
    starts_a_whole = np.ones(len(table), bool)
    if not table.is_small:
        are_spooled = table.is_spooled[1:] & table.is_spooled[:-1]
        are_of_one_file = table.files[1:] == table.files[:-1]
        starts_a_whole[1:] = ~(are_spooled & are_of_one_file)

    edges = np.append(np.flatnonzero(starts_a_whole), len(table))
    return edges, np.diff(columns.offsets_of(table.sizes)[edges])


def concerns(table: ChunkTable, lanes: int) -> Iterator[tuple[str, str]]:
    """Yields the kind and the details of each way in which a split's files suit lanes badly."""
    if table.is_small or not len(table):
        return

    _, sizes = _wholes(table)
    if len(sizes) < lanes:
        most = _stripes(sizes, lanes, False).max()
        yield "few_files", f"{len(sizes)} files for {lanes} lanes, so up to {most} unpack each"
    elif (ratio := sizes.max() * lanes / sizes.sum()) > 2:
        yield "uneven_files", f"the largest file is {ratio:.1f} times a lane's share of an epoch"
    if sizes.max() > _LARGE_CHUNK:
        size = f"about {sizes.max() >> 30} GiB"
        yield "large_files", f"a file of {size} is read in order, and from its start at a restore"


class ChunkDeal:
    """A `Deal` of a split's chunks.

    A unit is a chunk, or all the chunks of a spooled file, or one stripe of either.
    """

    def __init__(self, table: ChunkTable, lanes: int, seed: int):
        if table.nondeterminism and len(table) < lanes and lanes > 1:
            raise TextmixError(
                f"Cannot cut a file into shards, as its reader {table.nondeterminism}"
            )
        self._edges, sizes = _wholes(table)
        self._stripes = _stripes(sizes, lanes, table.is_small)
        self._whole_of_unit = np.repeat(np.arange(len(sizes)), self._stripes)
        self._stripe_of_unit = columns.positions(self._stripes)
        unit_sizes = (sizes // self._stripes)[self._whole_of_unit]
        self._deal = Deal(unit_sizes, lanes, seed, self._whole_of_unit)

    def parts(self, lane: int, epoch: int) -> list[Part]:
        """Returns what a lane reads in an epoch, in the order of the split."""
        parts: list[Part] = []
        for unit in self._deal.units(lane, epoch).tolist():
            whole = self._whole_of_unit[unit]
            stripe = int(self._stripe_of_unit[unit])
            stripes = int(self._stripes[whole])
            chunks = range(self._edges[whole], self._edges[whole + 1])
            if len(chunks) >= 4 * stripes:
                parts += map(Part, chunks[stripe::stripes])
            else:
                parts += [Part(chunk, stripe=stripe, stripes=stripes) for chunk in chunks]
        return sorted(parts, key=lambda part: part.chunk)
