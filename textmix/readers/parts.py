"""Reads one lane's part of one chunk, a piece at a time, ahead of the lane and on other threads."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.files import storage
from textmix.order.dealing import Part
from textmix.readers.chunks import ChunkReader, Records
from textmix.runtime import threads

_PIECES_PER_STRIPE = 16  # Lanes that share a chunk this large take whole pieces in turn.
_SHARED_PIECES = 384  # About 100 MiB for the host.

LazyPiece = Callable[[], Records]


class Taken(NamedTuple):
    """A lane's records of one piece.

    Attributes:
      data: The records.
      rows: The place of each within its chunk.
      good, bad: How many records of each kind the piece had, for all lanes.
      counts_bad: Whether this is the one lane that counts the bad ones.
      piece: The piece, and `chosen` the indices of the records within it.
    """

    data: pa.Array
    rows: np.ndarray
    good: int
    bad: int
    counts_bad: bool
    piece: Records
    chosen: np.ndarray

    @property
    def lines(self) -> np.ndarray:
        """`Records.rows` of these records."""
        return self.rows if self.piece.rows is None else self.piece.rows[self.chosen]

    @property
    def ids(self) -> pa.Array | None:
        return None if self.piece.ids is None else self.piece.ids.take(self.chosen)


def _taken(piece: Records, chosen: np.ndarray, rows: np.ndarray, counts_bad: bool) -> Taken:
    data = piece.data if len(chosen) == len(piece.data) else columns.take(piece.data, chosen)
    return Taken(data, rows, len(piece.data), piece.skipped, counts_bad, piece, chosen)


def in_range(pieces: Iterator[Records], part: Part, by_line: bool) -> Iterator[Callable[[], Taken]]:
    """Yields the records `start:stop:stripes` of a chunk, counting only the good ones."""
    first = 0
    step = part.stripes
    for piece in pieces:
        start = part.start - first if part.start >= first else (part.start - first) % step
        stop = len(piece.data) if part.stop is None else min(len(piece.data), part.stop - first)
        chosen = np.arange(start, stop, step)
        rows = piece.rows[chosen] if by_line else first + chosen
        yield functools.partial(_taken, piece, chosen, rows, start == 0)
        first += len(piece.data)
        if part.stop is not None and first >= part.stop:
            return


def _stripe_of(parse: LazyPiece, stripe: int, stripes: int) -> Taken:
    piece = parse()
    chosen = np.arange(stripe, len(piece.data), stripes)
    return _taken(piece, chosen, piece.rows[chosen], stripe == 0)


@dataclasses.dataclass
class _SharedFile:
    pieces: Iterator[LazyPiece]
    failed: bool = False
    read: int = 0
    ended: bool = False
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class SharedPieces:
    """The pieces that a host read last. Its lanes then fetch, unpack and parse a chunk once."""

    def __init__(self) -> None:
        self._recent: collections.OrderedDict[tuple[ChunkReader, int], LazyPiece] = (
            collections.OrderedDict()
        )
        self._files: dict[ChunkReader, _SharedFile] = {}
        self._lock = threading.Lock()

    def _advance(self, chunk: ChunkReader, file: _SharedFile) -> LazyPiece | None:
        try:
            parse = next(file.pieces, None)
        except BaseException:
            file.failed = True
            raise
        file.ended = parse is None
        if parse is None:
            return None
        with self._lock:
            self._recent[chunk, file.read] = parse = functools.cache(parse)
            file.read += 1
            while len(self._recent) > _SHARED_PIECES:
                (key, index), _ = self._recent.popitem(last=False)
                if index == 0:  # A lane that starts this chunk from now on opens it anew.
                    self._files.pop(key, None)
        return parse

    def read(self, chunk: ChunkReader) -> Iterator[LazyPiece]:
        with self._lock:
            if (file := self._files.get(chunk)) is None or file.failed:
                file = self._files[chunk] = _SharedFile(chunk.lazy_pieces())
        for index in itertools.count():
            with file.lock:
                parse = self._recent.get((chunk, index))
                while parse is None and not (file.failed or file.ended) and file.read <= index:
                    newest = self._advance(chunk, file)
                    parse = newest if file.read > index else None
                if parse is None and file.ended and index >= file.read:
                    return
            if parse is None:  # This lane has fallen too far behind the others.
                yield from itertools.islice(chunk.lazy_pieces(), index, None)
                return
            yield parse


def read(
    chunk: ChunkReader, part: Part, shared: SharedPieces | None
) -> Iterator[Callable[[], Taken]]:
    """Yields a function for each piece of a part. Skipping one costs no parsing."""
    if part.start or part.stop is not None:
        yield from in_range(chunk.numbered(), part, by_line=True)
        return
    pieces = shared.read(chunk) if shared and part.stripes > 1 else chunk.lazy_pieces()
    if chunk.size >= part.stripes * _PIECES_PER_STRIPE * storage.PIECE_BYTES:
        for piece in itertools.islice(pieces, part.stripe, None, part.stripes):
            yield functools.partial(_stripe_of, piece, 0, 1)
        return
    for index, piece in enumerate(pieces):
        yield functools.partial(
            _stripe_of, piece, (part.stripe + index) % part.stripes, part.stripes
        )


class ReadAhead:
    """The pieces of one part. The next is always being read on another thread."""

    def __init__(self, pieces: Iterator[Callable[[], Taken]], remote: bool):
        self._pieces = pieces
        self._remote = remote
        self._upcoming: Callable[[], Taken] | None = None
        self._future: Future[Taken | None] | None = threads.read_ahead(self._fetch, remote)

    def _fetch(self) -> Taken | None:
        if (parse := self._upcoming or next(self._pieces, None)) is None:
            return None
        records = parse()
        self._upcoming = next(self._pieces, None)  # Saves a job whose only news is the end.
        return records

    def next(self) -> Taken | None:
        if self._future is None:
            return None
        records = self._future.result()
        more = records is not None and self._upcoming is not None
        self._future = threads.read_ahead(self._fetch, self._remote) if more else None
        return records

    def cancel(self) -> None:
        if self._future:
            self._future.cancel()
