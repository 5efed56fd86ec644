"""The order of an indexed split, as the numbers of its rows. It is the same wherever it is stored.

A small split is dealt to the lanes row by row, and each lane permutes all its rows. A larger one is
dealt in *runs* of neighbouring rows, and each lane permutes a *window* of random runs at a time.
With runs of 2 rows and windows of 2 runs, one lane may give 8 rows like this:

    the runs, permuted      [4 5] [0 1]    [6 7] [2 3]
    each window, permuted    1 4   5 0      3 7   2 6
"""

import abc
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from textmix.core import columns, seeds, shards
from textmix.core.compiled import compiled
from textmix.core.shards import ShardInfo
from textmix.core.streams import State
from textmix.order import dealing
from textmix.order.orders import LaneOrder

# These decide the order, so a change to one needs a new kind of order.
TINY_BYTES = 256 << 10  # A split up to this size is small, whatever its share.
_UNSHUFFLED_RUNS = 16
_SORTED_ROWS = 4096  # A Feistel network mixes poorly on fewer.

WHOLE_RUN_BYTES = 4 << 20  # How much to fetch at a time of a split that is read at random.


@compiled
def _feistel(start: int, stop: int, size: int, keys: np.ndarray) -> np.ndarray:
    """Permutes the next even power of two, and repeats that until the value is in range."""
    half = np.uint64(1)
    while np.uint64(1) << (half + half) < np.uint64(size):
        half += np.uint64(1)
    mask = (np.uint64(1) << half) - np.uint64(1)

    out = np.empty(stop - start, np.int64)
    for index in range(start, stop):
        value = np.uint64(index)
        while True:
            left = value >> half
            right = value & mask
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


def rough_row_bytes(rows: int, size: int) -> int:
    """Returns the stored size of a row of a split, or 0 if the split is tiny.

    It is rounded up to three significant bits, so that other shards seldom change it.
    """
    if size <= TINY_BYTES:
        return 0
    exact = -(-size // rows)
    shift = max(exact.bit_length() - 3, 0)
    return -(-exact >> shift) << shift


class Draw(NamedTuple):
    """The next rows, the state after them, and the runs that it is time to fetch."""

    rows: np.ndarray
    state: State
    due: np.ndarray


class RowOrder(abc.ABC):
    """One lane's rows of an indexed split.

    Attributes:
      is_dealt: Whether each epoch gives the lane other rows.
      is_small: Whether the split is dealt row by row.
      run_rows: The rows in each run but the split's last.
      window_runs: The most runs from which the lane draws at a time.
    """

    is_dealt = True
    is_small = False
    run_rows: int
    window_runs: int

    @abc.abstractmethod
    def draws(self, epoch: int, state: State, step: int) -> Iterator[Draw]:
        """Yields an epoch's rows from a state on, up to `step` at a time."""


class _Window(NamedTuple):
    """The first row and the number of rows of each run."""

    firsts: np.ndarray
    sizes: np.ndarray


class Windows(RowOrder):
    """The order of a split with so many rows and bytes."""

    def __init__(self, rows: int, size: int, lane: LaneOrder):
        self._rows = rows
        self._lane = lane
        order = lane.order
        row_bytes = rough_row_bytes(rows, size)
        self.is_small = row_bytes * rows <= order.by_row_bytes

        run_bytes = WHOLE_RUN_BYTES if self.is_small else order.run_bytes
        self.run_rows = max(run_bytes // (row_bytes or 1), 1)
        self._runs = -(-rows // self.run_rows)

        self.window_runs = self._runs
        if not self.is_small:
            fitting = order.window_bytes // lane.lanes // (self.run_rows * row_bytes)
            self.window_runs = max(fitting if order.shuffle else min(fitting, _UNSHUFFLED_RUNS), 1)

    def draws(self, epoch: int, state: State, step: int) -> Iterator[Draw]:
        if self.is_small:
            return self._by_row(epoch, state or 0, step)
        number, position = state or (0, 0)
        return self._by_window(epoch, number, position, step)

    def _permuted(self, epoch: int, count: int, start: int, stop: int) -> np.ndarray:
        """Returns the places `start:stop` in the order of the lane's `count` rows or runs."""
        if not self._lane.order.shuffle:
            return np.arange(start, stop)
        return permuted(start, stop, count, self._lane.seed("cache", epoch))

    def _dealt(self, own: np.ndarray, total: int, epoch: int) -> np.ndarray:
        """Returns where some of the lane's own rows or runs are among those of all lanes."""
        return dealing.record_positions(own, total, self._lane.shard, epoch, self._lane.deal_seed)

    def _by_row(self, epoch: int, position: int, step: int) -> Iterator[Draw]:
        count = dealing.record_count(self._rows, self._lane.shard, epoch)
        due = np.arange(self._runs)
        for start in range(position, count, step):
            stop = min(start + step, count)
            own = self._permuted(epoch, count, start, stop)
            yield Draw(self._dealt(own, self._rows, epoch), stop, due)
            due = due[:0]

    def _window(self, epoch: int, number: int) -> _Window:
        """Returns one of an epoch's windows, which are equally wide. Past the end, it is empty.

        The lanes take whole runs in turn, and share the rows that are left. Two lanes, 11 rows:

            [0 1] [2 3]   [4 5] [6 7]   [8 9] [10]
            first turn    second turn   what is left
        """
        lanes = self._lane.lanes
        turns, left = divmod(self._rows, lanes * self.run_rows)
        count = turns + bool(left)
        windows = max(-(-count // self.window_runs), 1)
        start = min(count * number // windows, count)
        stop = min(count * (number + 1) // windows, count)
        own = self._permuted(epoch, count, start, stop)
        is_whole = own < turns

        left_shard = ShardInfo((self._lane.shard.index + epoch) % lanes, lanes)
        left_start, left_stop = shards.bounds(left, left_shard)
        whole_firsts = self._dealt(own, count * lanes, epoch) * self.run_rows
        return _Window(
            np.where(is_whole, whole_firsts, self._rows - left + left_start),
            np.where(is_whole, self.run_rows, left_stop - left_start),
        )

    def _by_window(self, epoch: int, number: int, position: int, step: int) -> Iterator[Draw]:
        window = self._window(epoch, number)
        announced = 0
        while len(window.firsts):
            following = self._window(epoch, number + 1)
            later = following if len(following.firsts) else self._window(epoch + 1, 0)
            upcoming = np.append(window.firsts, later.firsts) // self.run_rows

            edges = columns.offsets_of(window.sizes)
            size = int(edges[-1])
            are_whole = size == len(window.sizes) * self.run_rows
            seed = self._lane.seed("window", epoch, number)
            for start in range(position, size, step):
                stop = min(start + step, size)
                chosen = np.arange(start, stop)
                if self._lane.order.shuffle:
                    chosen = permuted(start, stop, size, seed)
                if are_whole:
                    owners = chosen // self.run_rows
                else:
                    owners = np.searchsorted(edges, chosen, "right") - 1
                rows = window.firsts[owners] + chosen - edges[owners]

                # The next window is fetched while this one is read, but not before a first batch.
                of_later = len(later.firsts) * (start - position) // (size - position)
                wanted = len(window.firsts) + of_later
                yield Draw(rows, [number, stop], upcoming[announced:wanted])
                announced = wanted

            announced = max(announced - len(window.firsts), 0)
            window = following
            number += 1
            position = 0
