"""Spans: runs of a binary file's rows, which become chunks once it is known how to decode them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core.errors import TextmixError
from textmix.sources import tables
from textmix.sources.chunks import Chunk, Piece
from textmix.sources.patterns import BadRecords

# From rows to the column of the good ones, and what is wrong with each of the others.
Decoder = Callable[[Any], tuple[pa.Array, dict[int, str]]]


@dataclasses.dataclass(frozen=True)
class Span:
    """Consecutive rows of a file.

    Attributes:
      path: The file.
      read: Yields the rows, as Arrow arrays or batches.
      size: About how many bytes they take.
      first: The index of the first in its file.
      count: How many there are, if known.
    """

    path: str
    read: Callable[[], Iterator[Any]]
    size: int
    first: int = 0
    count: int | None = None


def clipped(batches: Iterable[Any], start: int, stop: int) -> Iterator[Any]:
    """Yields the rows `start:stop` of consecutive batches."""
    for batch in batches:
        if start < len(batch):
            yield batch.slice(max(start, 0), stop - max(start, 0))
        start, stop = start - len(batch), stop - len(batch)
        if stop <= 0:
            return


def within(parts: Iterable[Span], start: int, stop: int) -> Iterator[Span]:
    """Yields the rows `start:stop` of a file, from its spans, whose counts are known."""

    def read(span: Span, low: int, high: int) -> Iterator[Any]:
        return clipped(span.read(), low - span.first, high - span.first)

    for span in parts:
        count = span.count or 0
        low, high = max(start, span.first), min(stop, span.first + count)
        if low >= high:
            continue
        size, reader = span.size * (high - low) // count, functools.partial(read, span, low, high)
        yield span if high - low == count else Span(span.path, reader, size, low, high - low)


def check_count(path: str, found: int, stated: int | None) -> None:
    if stated is not None and found != stated:
        raise TextmixError(
            f"{path} holds {found} records, but its dataset lists {stated}. Delete its folder "
            "and prepare it again."
        )


def counted(read: Callable[[], Iterator[Any]], path: str, stated: int | None) -> Iterator[Any]:
    """Yields a whole file's rows, and checks their number."""
    found = 0
    for rows in read():
        found += len(rows)
        yield rows
    check_count(path, found, stated)


def chunk(
    span: Span, decode: Decoder, bad: BadRecords, unit: str, shift: Callable[[], int] = int
) -> Chunk:
    """Returns a span's chunk. `shift` adds to `span.first` what only a scan can tell."""

    def where(before: int, index: int) -> str:
        return f"{span.path}, {unit} {span.first + shift() + before + index + 1}"

    def read() -> Iterator[Piece]:
        before = 0
        for rows in span.read():
            column, faults = decode(rows)
            skipped = bad.handle(faults, functools.partial(where, before))
            before += len(rows)
            for part in tables.cut(column):
                yield Piece(part, skipped)
                skipped = 0

    def locate(index: int) -> str:
        before = 0
        for rows in span.read() if bad.skips else ():
            kept = np.delete(np.arange(len(rows)), list(decode(rows)[1]))
            if index < len(kept):
                return where(before, int(kept[index]))
            index, before = index - len(kept), before + len(rows)
        return where(before, index)

    return Chunk(read, span.size, locate, None if bad.skips else span.count, span.path)
