"""Holds parts of a split in memory, and finds the part that has each row.

A split is read in *units* of consecutive rows: whole shards, which are mapped, or chunks, which are
fetched. A unit gives one *span* for each record batch that it touches. With chunks of 100 rows and
a record batch that ends at row 130:

    unit 1   ->   the spans of the rows 100 to 129, and 130 to 199

The spans of all held units form one table, so compiled code can serve any rows in one call.
"""

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from textmix.core.compiled import compiled
from textmix.core.once import Lazy

_REQUESTS = 32  # How many a process has under way at once.
# Linux lets a process have 65,530 mappings, so all its tasks together keep fewer shards than that.
_MOST_MAPPED = 32_768
_MAPPED: weakref.WeakSet[Any] = weakref.WeakSet()


class Span(NamedTuple):
    """Consecutive rows in memory.

    Attributes:
      rows: Their numbers in the split.
      content: What holds them.
      numbers: What compiled code needs to read them, such as addresses.
    """

    rows: range
    content: Any
    numbers: Sequence[int] = ()


class Table(NamedTuple):
    """Spans in the order of their rows, with an array for each field. It never changes."""

    starts: np.ndarray
    stops: np.ndarray
    units: np.ndarray
    numbers: np.ndarray
    contents: np.ndarray


class SpanArrays(NamedTuple):
    """All the spans of a mapped file, which are too many to make one by one.

    Attributes:
      edges: The row at which each starts, and the end.
      content: What holds them all.
      numbers: Those of each.
    """

    edges: np.ndarray
    content: Any
    numbers: np.ndarray


Spans = list[Span] | SpanArrays


def _table_of_arrays(arrays_by_unit: dict[int, SpanArrays]) -> Table:
    every = arrays_by_unit.values()
    counts = [len(arrays.numbers) for arrays in every]
    contents = np.fromiter((arrays.content for arrays in every), object, len(every))
    table = Table(
        np.concatenate([arrays.edges[:-1] for arrays in every]),
        np.concatenate([arrays.edges[1:] for arrays in every]),
        np.repeat(list(arrays_by_unit), counts),
        np.concatenate([arrays.numbers for arrays in every]),
        np.repeat(contents, counts),
    )
    return _subset(table, table.starts < table.stops)


def _table(spans_by_unit: dict[int, Any]) -> Table:
    if isinstance(next(iter(spans_by_unit.values()), None), SpanArrays):
        return _table_of_arrays(spans_by_unit)

    spans = [span for unit_spans in spans_by_unit.values() for span in unit_spans]
    units = [unit for unit, unit_spans in spans_by_unit.items() for _ in unit_spans]
    return Table(
        np.array([span.rows.start for span in spans], np.int64),
        np.array([span.rows.stop for span in spans], np.int64),
        np.array(units, np.int64),
        np.array([span.numbers for span in spans], np.int64),
        np.fromiter((span.content for span in spans), object, len(spans)),
    )


@compiled
def _search(starts: np.ndarray, stops: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the span of each row, or -1 if none has it, and how many rows lack a span.

    All rows take each step of the binary search together, so that no load waits for another.
    """
    spans = np.zeros(len(rows), np.int64)
    if len(starts) == 0:
        return spans - 1, len(rows)

    width = len(starts)
    while width > 1:
        half = width // 2
        for index in range(len(rows)):
            spans[index] += half * (starts[np.uint64(spans[index] + half)] <= rows[index])
        width -= half

    missing = 0
    for index in range(len(rows)):
        if not starts[spans[index]] <= rows[index] < stops[spans[index]]:
            spans[index] = -1
            missing += 1
    return spans, missing


class Units:
    """How a split is cut for reading: into chunks of `chunk_rows`, or without that, into shards."""

    def __init__(self, shard_edges: Sequence[int], chunk_rows: int | None = None):
        self.chunk_rows = chunk_rows
        self.total_rows = shard_edges[-1]
        self._shard_edges = shard_edges

    @functools.cached_property
    def _edge_array(self) -> np.ndarray:
        return np.array(self._shard_edges, np.int64)

    def having(self, rows: np.ndarray) -> list[int]:
        if self.chunk_rows:
            return np.unique(rows // self.chunk_rows).tolist()
        return np.unique(np.searchsorted(self._edge_array, rows, "right") - 1).tolist()

    def rows_of(self, unit: int) -> range:
        if self.chunk_rows:
            start = unit * self.chunk_rows
            return range(start, min(start + self.chunk_rows, self.total_rows))
        return range(self._shard_edges[unit], self._shard_edges[unit + 1])


@functools.cache
def _request_pool(process: int, is_urgent: bool) -> ThreadPoolExecutor:
    """A forked process inherits no threads, so it gets pools of its own."""
    return ThreadPoolExecutor(_REQUESTS, thread_name_prefix="textmix-cache")


def _read_if_wanted(unit: "weakref.ref[Lazy[Spans]]") -> None:
    wanted = unit()
    if wanted is not None and threading.main_thread().is_alive():
        wanted.get()


def _start_reading(unit: Lazy[Spans], is_urgent: bool = False) -> None:
    if threading.main_thread().is_alive():
        _request_pool(os.getpid(), is_urgent).submit(_read_if_wanted, weakref.ref(unit))


class HeldRows:
    """The units that a reader used last. Any thread may call its methods.

    Args:
      units: How the split is cut.
      read: Returns the spans of a unit's rows.
      capacity: How many units to hold.
      shared: The units that any reader of this host holds, so that each is read once.
      is_remote: Whether units are worth reading side by side.
    """

    def __init__(
        self,
        units: Units,
        read: Callable[[range], Spans],
        capacity: int,
        shared: "weakref.WeakValueDictionary[int, Lazy[Spans]]",
        is_remote: bool,
    ):
        self._units = units
        self._read = read
        self._capacity = capacity
        self._shared = shared
        self._is_remote = is_remote
        self._held: collections.OrderedDict[int, Lazy[Spans]] = collections.OrderedDict()
        self._has_dropped = False
        self._has_served = False
        self._table = _table({})
        self._lock = threading.Lock()

    def _hold(self, number: int) -> Lazy[Spans]:
        """Returns a unit, and holds it in place of the one that has been held longest."""
        with self._lock:
            unit = self._shared.get(number)
            if unit is None:
                unit = Lazy(functools.partial(self._read, self._units.rows_of(number)))
                unit = self._shared.setdefault(number, unit)
                if not self._units.chunk_rows:
                    _MAPPED.add(unit)
            self._held[number] = unit
            self._held.move_to_end(number)
            if len(self._held) > self._capacity or len(_MAPPED) > _MOST_MAPPED:
                self._held.popitem(last=False)
                self._has_dropped = True
            return unit

    def read_ahead(self, numbers: Iterable[int]) -> None:
        """Says which units will be needed soon. So that a first batch is quick, it comes first."""
        for number in numbers:
            unit = self._hold(number)
            if self._is_remote and self._has_served:
                _start_reading(unit)

    def find(self, rows: np.ndarray) -> tuple[Table, np.ndarray]:
        """Returns a table that has these rows, and the index of each row's span in it."""
        table = self._table
        spans, missing = _search(table.starts, table.stops, rows)
        if not missing:
            return table, spans
        if rows.min() < 0 or rows.max() >= self._units.total_rows:
            raise IndexError(f"A row is outside the split's {self._units.total_rows}.")

        units = {number: self._hold(number) for number in self._units.having(rows[spans < 0])}
        if self._is_remote and len(units) > 1:
            for unit in units.values():
                _start_reading(unit, is_urgent=True)
        table = _joined(table, _table({number: unit.get() for number, unit in units.items()}))

        with self._lock:
            self._table = table
            if self._has_dropped:
                self._table = _subset(table, np.isin(table.units, list(self._held)))
            announced = [] if self._has_served else list(self._held.values())
            self._has_served = True
        if self._is_remote:
            for unit in announced:
                _start_reading(unit)
        return table, _search(table.starts, table.stops, rows)[0]


# From a name that the lanes of a host agree on, and a reader of units, to what holds those.
Holder = Callable[[tuple[str, ...], Callable[[range], Spans]], HeldRows]


def _subset(table: Table, chosen: np.ndarray) -> Table:
    return Table(*(field[chosen] for field in table))


def _joined(old: Table, new: Table) -> Table:
    if not len(old.starts):
        return new
    places = np.searchsorted(old.starts, new.starts)
    return Table(*(np.insert(a, places, b, axis=0) for a, b in zip(old, new, strict=True)))
