"""Deals a split to the lanes, so that each lane's data looks like the whole split.

All epochs form one endless sequence, and no lane owns anything. So a lane is never stuck with a
range that is short, of one topic, or mostly filtered out. The constants here decide the order of
the examples, so a change to one needs a new version of the loader's state.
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
from textmix.readers.chunks import Listing
from textmix.runtime import threads

SMALL_BYTES = 64 << 20  # Every host can afford to read all of a split up to this size,
_MANY_FILES = 256  # unless it has this many files.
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


def counts(listing: Listing) -> list[int]:
    """Returns the number of records in each chunk."""
    jobs = (((lambda chunk=chunk: chunk.counted), None) for chunk in listing.chunks)
    if all(chunk.count is not None for chunk in listing.chunks):
        return [job() for job, _ in jobs]
    return [found for found, _ in threads.in_parallel(jobs, threads.count())]


def count(listing: Listing) -> int:
    return sum(counts(listing))


def is_cheap_to_count(listing: Listing) -> bool:
    return sum(chunk.size for chunk in listing.chunks if chunk.count is None) <= SMALL_BYTES


def is_small(listing: Listing) -> bool:
    """Returns whether every host may read all of a split."""
    few = len(listing.files) < _MANY_FILES and not listing.nondeterminism
    return few and listing.size <= SMALL_BYTES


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
        left, right = winners[2 * node], winners[2 * node + 1]
        winners[node] = right if loads[right] < loads[left] else left
    owners = np.empty(len(sizes), np.int32)
    for unit in range(len(sizes)):
        owners[unit] = lane = winners[1]
        loads[lane] += sizes[unit]
        node = (leaves + lane) // 2
        while node:
            left, right = winners[2 * node], winners[2 * node + 1]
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
        self._lanes, self._seed = lanes, seed
        self._loads = {0: np.zeros(lanes, np.int64)}  # Before each of some epochs.
        self._owners: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def _dealt(self, epoch: int, loads: np.ndarray) -> np.ndarray:
        seed, units = seeds.derive(self._seed, epoch), np.arange(len(self._sizes))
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
                first = max(known for known in self._loads if known <= epoch)
                loads = self._loads[first].copy()
                for each in range(first, epoch + 1):
                    if each % _KEPT_EPOCHS == 0:  # Lanes drift apart, and a seek goes back.
                        self._loads[each] = loads.copy()
                    owners = self._dealt(each, loads)
                self._loads[epoch + 1], self._owners[epoch] = loads, owners
                if len(self._owners) > _KEPT_EPOCHS:
                    del self._owners[oldest := next(iter(self._owners))]
                    if (oldest + 1) % _KEPT_EPOCHS:
                        self._loads.pop(oldest + 1, None)
            return np.flatnonzero(self._owners[epoch] == lane)


def _stripes(sizes: np.ndarray, lanes: int, small: bool) -> np.ndarray:
    """Returns how many lanes share each unit. Of a large split, only as many as leave none idle."""
    stripes = np.ones(len(sizes), np.int64)
    if small and len(sizes):
        stripes *= min(math.ceil(_UNITS_PER_LANE * lanes / len(sizes)), _MAX_STRIPES, lanes)
    for _ in range(lanes - stripes.sum() if len(sizes) else 0):
        stripes[np.argmax(sizes // stripes)] += 1
    return stripes


def _wholes(listing: Listing) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each run of chunks that is best read together starts, and the runs' sizes."""
    chunks, small = listing.chunks, is_small(listing)
    joined = [
        not small and after.spooled and before.spooled and after.group == before.group
        for before, after in itertools.pairwise(chunks)
    ]
    edges = np.flatnonzero([True, *np.logical_not(joined), True][: len(chunks) + 1])
    return edges, np.diff(columns.offsets_of(np.array([c.size for c in chunks], int))[edges])


def concerns(listing: Listing, lanes: int) -> Iterator[tuple[str, str]]:
    """Yields the kind and the details of each way in which a split's files suit lanes badly."""
    if is_small(listing) or not len(sizes := _wholes(listing)[1]):
        return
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

    def __init__(self, listing: Listing, lanes: int, seed: int):
        if listing.nondeterminism and len(listing.chunks) < lanes > 1:
            reason = listing.nondeterminism[0]
            raise TextmixError(f"Cannot cut a file into shards, as its reader {reason}")
        self._edges, sizes = _wholes(listing)
        self._stripes = _stripes(sizes, lanes, is_small(listing))
        self._wholes = np.repeat(np.arange(len(sizes)), self._stripes)
        self._stripe = columns.positions(self._stripes)
        self._deal = Deal((sizes // self._stripes)[self._wholes], lanes, seed, self._wholes)

    def parts(self, lane: int, epoch: int) -> list[Part]:
        """Returns what a lane reads in an epoch, in the order of the split."""
        found: list[Part] = []
        for unit in self._deal.units(lane, epoch).tolist():
            whole, stripe = self._wholes[unit], int(self._stripe[unit])
            (first, stop), stripes = self._edges[whole : whole + 2].tolist(), self._stripes[whole]
            if stop - first >= 4 * stripes:
                found += map(Part, range(first + stripe, stop, stripes))
            else:
                found += [Part(at, 0, None, stripe, int(stripes)) for at in range(first, stop)]
        return sorted(found, key=lambda part: part.chunk)
