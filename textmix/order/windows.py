"""The order in which a lane reads a cache's rows. It is the same wherever the cache is stored.

A small split is dealt to the lanes row by row, and each lane permutes all its rows. A larger one is
dealt in chunks of consecutive rows, and each lane permutes a window of random chunks at a time.
Chunks hold equally many rows, so dealing them in turn gives each to the lane that has the fewest.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from textmix.cache.format.manifest import Split
from textmix.core import columns, seeds, shards
from textmix.core.compiled import compiled
from textmix.core.shards import ShardInfo
from textmix.core.streams import State
from textmix.order import dealing
from textmix.readers.requests import ReadRequest

# These decide the order, so a change to them needs a new version of the loader's state.
WINDOW_BYTES = 192 << 20  # The windows of all tasks and lanes together.
TINY_BYTES = 256 << 10  # A split up to this size is small, whatever its share.
_MAX_CHUNK_BYTES, _MIN_CHUNK_BYTES = 512 << 10, 128 << 10
_UNSHUFFLED_CHUNKS = 16
_SORTED_ROWS = 4096  # A Feistel network mixes poorly on fewer.
WHOLE_CHUNK_BYTES = 4 << 20  # How much to fetch at a time of a split that is read at random.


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


def rough_row_bytes(split: Split) -> int:
    """Returns a row's stored size, or 0 for a tiny split.

    It is rounded up to three significant bits, so that other shards seldom change it.
    """
    if split.bytes <= TINY_BYTES:
        return 0
    exact = -(-split.bytes // split.rows)
    shift = max(exact.bit_length() - 3, 0)
    return -(-exact >> shift) << shift


class Draw(NamedTuple):
    """The next rows, the state after them, and the chunks that it is time to fetch."""

    rows: np.ndarray
    state: State
    due: np.ndarray


class Order:
    """One lane's rows.

    Attributes:
      is_small: Whether the split is dealt row by row.
      chunk_rows: The rows in each chunk but the split's last.
      window_chunks: The most chunks from which the lane draws at a time.
    """

    def __init__(self, split: Split, request: ReadRequest):
        self._request, self._rows = request, split.rows
        row_bytes, budget = rough_row_bytes(split), int(WINDOW_BYTES * min(request.order_share, 1))
        self.is_small = row_bytes * split.rows <= budget
        window = budget // request.shard.num_shards
        chunk = min(_MAX_CHUNK_BYTES, max(window // 4, min(window, _MIN_CHUNK_BYTES)))
        self.chunk_rows = max(
            1, (WHOLE_CHUNK_BYTES if self.is_small else chunk) // (row_bytes or 1)
        )
        self._chunks = -(-split.rows // self.chunk_rows)
        self.window_chunks = self._chunks
        if not self.is_small:
            most = math.inf if request.shuffle else _UNSHUFFLED_CHUNKS
            self.window_chunks = int(max(1, min(window // (self.chunk_rows * row_bytes), most)))

    def _permuted(self, epoch: int, count: int, start: int, stop: int) -> np.ndarray:
        """Returns the places `start:stop` in the order of the lane's `count` rows or chunks."""
        if not self._request.shuffle:
            return np.arange(start, stop)
        return permuted(start, stop, count, self._request.order_seed("cache", epoch))

    def draws(self, epoch: int, state: State, step: int) -> Iterator[Draw]:
        """Yields an epoch's rows from a state on, up to `step` at a time."""
        if not self.is_small:
            number, position = state or (0, 0)
            yield from self._by_window(epoch, number, position, step)
            return
        count = dealing.record_count(self._rows, self._request.shard, epoch)
        due = np.arange(self._chunks)
        for start in range(state or 0, count, step):
            stop = min(start + step, count)
            own, request = self._permuted(epoch, count, start, stop), self._request
            rows = dealing.record_positions(
                own, self._rows, request.shard, epoch, request.deal_seed
            )
            yield Draw(rows, stop, due)
            due = due[:0]

    def _window(self, epoch: int, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first row and the size of each of a window's chunks, or none past the end.

        The lanes take whole chunks in turn. The rows that are left are cut into one even range for
        each, so that all lanes get equally many rows. An epoch's windows are equally wide.
        """
        shard, lanes = self._request.shard, self._request.shard.num_shards
        turns, left = divmod(self._rows, lanes * self.chunk_rows)
        count = turns + bool(left)
        windows = max(1, -(-count // self.window_chunks))
        ends = (min(count * each // windows, count) for each in (number, number + 1))
        own = self._permuted(epoch, count, *ends)
        dealt = dealing.record_positions(own, count * lanes, shard, epoch, self._request.deal_seed)
        start, stop = shards.bounds(left, ShardInfo((shard.index + epoch) % lanes, lanes))
        firsts = np.where(own < turns, dealt * self.chunk_rows, self._rows - left + start)
        return firsts, np.where(own < turns, self.chunk_rows, stop - start)

    def _by_window(self, epoch: int, number: int, position: int, step: int) -> Iterator[Draw]:
        (firsts, sizes), announced = self._window(epoch, number), 0
        while len(firsts):
            following = self._window(epoch, number + 1)
            later = following[0] if len(following[0]) else self._window(epoch + 1, 0)[0]
            upcoming, edges = np.append(firsts, later) // self.chunk_rows, columns.offsets_of(sizes)
            size, seed = int(edges[-1]), self._request.order_seed("window", epoch, number)
            for start in range(position, size, step):
                chosen = np.arange(start, stop := min(start + step, size))
                if self._request.shuffle:
                    chosen = permuted(start, stop, size, seed)
                owners = np.searchsorted(edges, chosen, "right") - 1
                # The next window is fetched while this one is read, but not before a first batch.
                ahead = len(firsts) + len(later) * (start - position) // (size - position)
                due, announced = upcoming[announced:ahead], ahead
                yield Draw(firsts[owners] + chosen - edges[owners], [number, stop], due)
            announced = max(announced - len(firsts), 0)
            (firsts, sizes), number, position = following, number + 1, 0
