"""Says where the documents of some token files lie, without reading a token."""

from __future__ import annotations

import abc
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from textmix.core import columns
from textmix.files import File


class FileParts(NamedTuple):
    """Ranges of documents, each within one file: the file's number, the first, and the end."""

    files: np.ndarray
    firsts: np.ndarray
    stops: np.ndarray

    @classmethod
    def one(cls, file: int, first: int, stop: int) -> FileParts:
        return cls(np.array([file]), np.array([first]), np.array([stop]))


class TokenFile(NamedTuple):
    """A file whose `tokens` start after a header of `offset` bytes."""

    file: File
    dtype: np.dtype
    documents: int
    tokens: int
    offset: int = 0


class TokenIndex(abc.ABC):
    """The documents of some files, numbered through all of them as *rows*.

    Attributes:
      unit: What names a document within its file. "document" is its number, from 1, and "token"
        is the offset of its first token.
      first_rows: The row at which each file starts, and the end.
    """

    unit = "document"

    def __init__(self, files: Sequence[TokenFile]):
        self.files = files
        self.first_rows = columns.offsets_of(np.array([file.documents for file in files], np.int64))
        self.rows = int(self.first_rows[-1])

    @abc.abstractmethod
    def edges(self, parts: FileParts) -> np.ndarray:
        """Returns for each part, end to end, where each document starts and where the last ends.

        They count a file's tokens, and are checked. Any thread may call this.
        """

    def files_of(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.first_rows, rows, "right") - 1

    def parts(self, starts: np.ndarray, stops: np.ndarray) -> FileParts:
        """Cuts some ranges of rows where files end. No part is empty."""
        first_files = self.files_of(starts)
        counts = self.files_of(stops - 1) - first_files + 1
        files = np.repeat(first_files, counts) + columns.positions(counts)

        origins = self.first_rows[files]
        firsts = np.maximum(np.repeat(starts, counts), origins) - origins
        ends = np.minimum(np.repeat(stops, counts), self.first_rows[files + 1]) - origins
        is_filled = firsts < ends
        return FileParts(files[is_filled], firsts[is_filled], ends[is_filled])


def inner_differences(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the differences between neighbours within consecutive groups of so many values.

    The values [0, 3, 5, 20, 24] in groups of [3, 2] give [3, 2, 4].
    """
    return np.delete(np.diff(values), np.cumsum(counts)[:-1] - 1)


class Extents(NamedTuple):
    """The first token of some documents within their files, and how many each has."""

    starts: np.ndarray
    lengths: np.ndarray


class HeldExtents:
    """The extents of the runs of rows that were read last. Any thread may call `of`.

    Each held run has a slot. New runs take the slots in turn, and so replace the oldest.
    """

    def __init__(self, index: TokenIndex, run_rows: int, capacity: int):
        self._index = index
        self._run_rows = max(min(run_rows, index.rows), 1)
        self._capacity = max(min(capacity, -(-index.rows // self._run_rows)), 1)
        self._starts = np.empty((self._capacity, self._run_rows), np.int64)
        self._lengths = np.empty((self._capacity, self._run_rows), np.int32)

        # These are sorted by run. The last entry stands for no run, so that every search finds one.
        self._runs = np.array([np.iinfo(np.int64).max])
        self._slots = np.array([-1])
        self._next_slot = 0
        self._lock = threading.Lock()

    def _read(self, runs: np.ndarray) -> Extents:
        """Returns the extents of some rising runs, with a row for each run."""
        starts = runs * self._run_rows
        parts = self._index.parts(starts, np.minimum(starts + self._run_rows, self._index.rows))
        edges = self._index.edges(parts)
        edge_counts = parts.stops - parts.firsts + 1

        shape = len(runs), self._run_rows  # The split's last run may be short.
        extents = Extents(np.zeros(shape, np.int64), np.zeros(shape, np.int32))
        count = len(edges) - len(edge_counts)
        extents.starts.ravel()[:count] = np.delete(edges, np.cumsum(edge_counts) - 1)
        extents.lengths.ravel()[:count] = inner_differences(edges, edge_counts)
        return extents

    def _hold(self, runs: np.ndarray, extents: Extents) -> None:
        is_new = self._runs[np.searchsorted(self._runs, runs)] != runs  # Another thread may have.
        chosen = np.flatnonzero(is_new)[: self._capacity]
        slots = (self._next_slot + np.arange(len(chosen))) % self._capacity
        self._starts[slots] = extents.starts[chosen]
        self._lengths[slots] = extents.lengths[chosen]

        stays = (self._slots - self._next_slot) % self._capacity >= len(chosen)
        stays[-1] = True
        kept_runs = self._runs[stays]
        places = np.searchsorted(kept_runs, runs[chosen])
        self._runs = np.insert(kept_runs, places, runs[chosen])
        self._slots = np.insert(self._slots[stays], places, slots)
        self._next_slot = (self._next_slot + len(chosen)) % self._capacity

    def of(self, rows: np.ndarray) -> Extents:
        runs, within = np.divmod(rows, self._run_rows)
        with self._lock:
            entries = np.searchsorted(self._runs, runs)
            lacking = np.flatnonzero(self._runs[entries] != runs)
            cells = self._slots[entries] * self._run_rows + within
            starts = self._starts.ravel()[cells]
            lengths = self._lengths.ravel()[cells].astype(np.int64)

        if len(lacking):
            new_runs, owners = np.unique(runs[lacking], return_inverse=True)
            extents = self._read(new_runs)
            starts[lacking] = extents.starts[owners, within[lacking]]
            lengths[lacking] = extents.lengths[owners, within[lacking]]
            with self._lock:
                self._hold(new_runs, extents)
        return Extents(starts, lengths)
