"""What caches and token files with an index share: a split whose rows can be read by number.

A lane's order gives *numbers*. They are the rows themselves, unless a subset stands between:

    the order's numbers    2  0  1
    the subset             0 -> 5,  1 -> 6,  2 -> 9
    the rows               9  5  6

A block holds only those rows, as its `PLACE`s. A store serves their lengths and their tokens.
"""

from __future__ import annotations

import abc
import copy
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np

from textmix.core import columns, dtypes, specs, streams
from textmix.core.blocks import Block
from textmix.core.steps import Schema
from textmix.core.streams import State, Stream
from textmix.order import kinds
from textmix.order.orders import LaneOrder
from textmix.readers.budgets import Budget
from textmix.readers.epochs import TINY_ROWS
from textmix.readers.splits import Epochs, FileMap, OpenSplit
from textmix.runtime import threads

_MAPPED_ROWS = 1 << 16  # So many of a subset's rows show how it is spread over the files.


class RowSubset(Protocol):
    """Some rows of a split, numbered from 0 to `size`. A row may have several numbers."""

    @property
    def size(self) -> int:
        """How many numbers it has."""

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the row of each number."""


class IndexedSplit(OpenSplit):
    """A split of numbered rows.

    Attributes:
      subset: If set, the split has only those rows, in the order of a split of their size.
      names_documents: Whether each example gets its `DOCUMENT`.
    """

    is_indexed = True
    subset: RowSubset | None = None
    names_documents = False

    @property
    @abc.abstractmethod
    def file_sizes(self) -> Sequence[tuple[int, int]]:
        """The rows and the stored bytes of each file, whatever the subset."""

    @property
    @abc.abstractmethod
    def total_rows(self) -> int:
        """Those of all the files."""

    @property
    @abc.abstractmethod
    def total_bytes(self) -> int:
        """Those of all the files."""

    def with_subset(self, subset: RowSubset | None) -> Self:
        split = copy.copy(self)
        split.subset = subset
        return split

    def with_ids(self, id_field: str) -> Self:
        split = copy.copy(self)
        split.names_documents = True
        return split


class RowEpochs(Epochs):
    """One lane's rows of an indexed split. A subclass sets `store`, `fetch` and `locate`.

    Attributes:
      order: Gives the numbers.
      draw_rows: How many it gives at a time.
      reads_ahead: Whether runs are announced before they are needed.
    """

    is_shuffled = True

    def __init__(self, rows: IndexedSplit, lane: LaneOrder, budget: Budget):
        super().__init__(rows.name, Schema(specs.dense([], dtypes.int64)), lane, budget)
        self._subset = rows.subset
        self._file_sizes = lambda: rows.file_sizes
        self._count = rows.total_rows
        size = rows.total_bytes
        if rows.subset:
            self._count = rows.subset.size
            size = size * self._count // max(rows.total_rows, 1)

        self.order = kinds.row_order(lane, self._count, size, self._file_sizes)
        self.draw_rows = streams.block_rows(budget.block_share)
        self.reads_ahead = True
        self.is_dealt = self.order.is_dealt
        if self.order.is_small and self._count <= TINY_ROWS:
            self.all_records = self._all_rows

    @abc.abstractmethod
    def _read_ahead(self, runs: list[int]) -> None:
        """Starts to fetch some runs of the split's rows, if they must be fetched."""

    @property
    def held_runs(self) -> int:
        """How many runs cover this lane's window and the next."""
        windows = 6 if self._subset else 2
        # Rows are fetched some blocks behind the stream that announces their runs.
        rows_behind = 4 * (threads.lookahead(self.budget.load) + 2) * self.draw_rows
        return windows * self.order.window_runs + 2 + rows_behind // self.order.run_rows

    def _announce(self, due: np.ndarray) -> None:
        if self._subset:  # Each of its runs lies across several of the split's.
            size = self.order.run_rows
            numbers = (due[:, None] * size + np.arange(size)).ravel()
            runs = self._subset.rows(numbers[numbers < self._count]) // size
            _, firsts = np.unique(runs, return_index=True)
            due = runs[np.sort(firsts)]
        self._read_ahead(due.tolist())

    def _block(self, numbers: np.ndarray, epoch: int) -> Block:
        rows = self._subset.rows(numbers) if self._subset else numbers
        return Block.placed(columns.from_numpy(rows), self.lane.key_seed("cache", epoch), rows)

    def _all_rows(self) -> Block:
        return self._block(np.arange(self._count), epoch=1)

    def file_map(self) -> FileMap:
        counts = np.array([count for count, _ in self._file_sizes()], np.int64)
        ends = np.cumsum(counts)

        def files_of(rows: np.ndarray) -> np.ndarray:
            return np.searchsorted(ends, rows, "right")

        if self._subset:
            sample = self._subset.rows(np.arange(0, self._count, self._count // _MAPPED_ROWS + 1))
            counts = np.bincount(files_of(sample), minlength=len(counts))
        return FileMap(counts, files_of)

    def may_be_tiny(self) -> bool:
        return not self.is_dealt

    def open(self, epoch: int, state: State) -> Stream:
        for draw in self.order.draws(epoch, state, self.draw_rows):
            if len(draw.due) and self.reads_ahead:
                self._announce(draw.due)
            yield self._block(draw.rows, epoch), draw.state
