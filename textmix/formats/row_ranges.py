"""Ranges of a binary file's rows, which become chunks once it is known how to decode them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core.errors import TextmixError
from textmix.formats import tables
from textmix.formats.bad_records import BadRecords
from textmix.readers.chunks import ChunkReader, Location, Records

# From rows to the column of the good ones, and what is wrong with each of the others.
Decoder = Callable[[Any], tuple[pa.Array, dict[int, str]]]


@dataclasses.dataclass(frozen=True)
class RowRange:
    """Consecutive rows of a file.

    Attributes:
      path: The file.
      read: Yields the rows, as Arrow arrays or batches.
      size: About how many bytes they take.
      first: The index of the first in its file.
      count: How many there are, if known.
      spooled: As in `ChunkReader`.
    """

    path: str
    read: Callable[[], Iterator[Any]]
    size: int
    first: int = 0
    count: int | None = None
    spooled: bool = False


def clipped(batches: Iterable[Any], start: int, stop: int) -> Iterator[Any]:
    """Yields the rows `start:stop` of consecutive batches."""
    for batch in batches:
        if start < len(batch):
            yield batch.slice(max(start, 0), stop - max(start, 0))
        start -= len(batch)
        stop -= len(batch)
        if stop <= 0:
            return


def within(parts: Iterable[RowRange], start: int, stop: int) -> Iterator[RowRange]:
    """Yields the rows `start:stop` of a file, from its ranges, whose counts are known."""

    def read(part: RowRange, low: int, high: int) -> Iterator[Any]:
        return clipped(part.read(), low - part.first, high - part.first)

    for part in parts:
        count = part.count or 0
        low = max(start, part.first)
        high = min(stop, part.first + count)
        if low >= high:
            continue
        size = part.size * (high - low) // count
        reader = functools.partial(read, part, low, high)
        yield part if high - low == count else RowRange(part.path, reader, size, low, high - low)


def check_count(path: str, held: int, stated: int | None) -> None:
    if stated is not None and held != stated:
        raise TextmixError(
            f"{path} holds {held} records, but its dataset lists {stated}. Delete its folder "
            "and prepare it again."
        )


def counted(read: Callable[[], Iterator[Any]], path: str, stated: int | None) -> Iterator[Any]:
    """Yields a whole file's rows, and checks their number."""
    row_count = 0
    for rows in read():
        row_count += len(rows)
        yield rows
    check_count(path, row_count, stated)


def chunk(
    part: RowRange, decode: Decoder, bad: BadRecords, unit: str, shift: Callable[[], int] = int
) -> ChunkReader:
    """Returns a range's chunk. `shift` adds to `part.first` what only a scan can tell."""

    def where(row: int) -> Location:
        return Location(part.path, part.first + shift() + row + 1, unit)

    def read() -> Iterator[Records]:
        before = 0
        for rows in part.read():
            column, faults = decode(rows)
            skipped = bad.handle({before + row: fault for row, fault in faults.items()}, where)
            kept = before + np.delete(np.arange(len(rows)), list(faults))
            before += len(rows)
            for data in tables.cut(column):
                yield Records(data, skipped, kept[: len(data)])
                skipped = 0
                kept = kept[len(data) :]

    count = None if bad.skips else part.count
    return ChunkReader(read, part.size, where, count, part.path, spooled=part.spooled)
