"""Gives random access to data that can only be read from its start, through a temporary file."""

import functools
import itertools
import math
import mmap
import tempfile
import threading
from collections.abc import Iterator, Sequence

import pyarrow as pa

from textmix.engine.errors import TextmixError
from textmix.files.storage import PIECE_BYTES
from textmix.reading.chunks import Chunk, Piece

# A split that is a few large parts shuffles badly as it is. A larger split than the limit would
# keep its first example waiting too long.
_FEW_PARTS = 64
_LARGE_PART = 2 << 20
_MAX_SPOOLED = 512 << 20


def threshold(total: int) -> float:
    """Returns the size past which a part of a split of this size is spooled."""
    return max(_LARGE_PART, total // _FEW_PARTS) if total <= _MAX_SPOOLED else math.inf


def mapped(batches: Iterator[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Returns the batches, mapped from a temporary file that is gone as soon as they are."""
    if (first := next(batches, None)) is None:
        return []
    try:
        with tempfile.TemporaryFile() as out:
            with pa.ipc.new_stream(out, first.schema) as writer:
                for batch in itertools.chain([first], batches):
                    writer.write_batch(batch)
            out.flush()
            content = mmap.mmap(out.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise TextmixError(
            f"Cannot unpack to a temporary file: {error}. Set TMPDIR to a folder with room."
        ) from error
    return list(pa.ipc.open_stream(pa.py_buffer(content)))


class _Spool:
    """A chunk's pieces, which are all read when any is first needed."""

    def __init__(self, chunk: Chunk):
        self._chunk, self._ways = chunk, math.ceil(chunk.size / PIECE_BYTES)
        self._lock = threading.Lock()
        self._pieces: list[Piece] | None = None

    def _all(self) -> list[Piece]:
        skipped, rows = [], []

        def batches() -> Iterator[pa.RecordBatch]:
            for piece in self._chunk.numbered():
                skipped.append(piece.skipped)
                rows.append(piece.rows)
                yield pa.record_batch([piece.data], ["record"])

        with self._lock:
            if self._pieces is None:
                self._pieces = list(
                    map(Piece, [b.column(0) for b in mapped(batches())], skipped, rows)
                )
            return self._pieces

    def _start(self, part: int) -> int:
        return len(self._all()) * part // self._ways

    def _read(self, part: int) -> Iterator[Piece]:
        yield from self._all()[self._start(part) : self._start(part + 1)]

    def chunks(self) -> list[Chunk]:
        return [
            Chunk(
                functools.partial(self._read, part),
                self._chunk.size // self._ways,
                self._chunk.where,
                group=self._chunk.group,
                spooled=True,
            )
            for part in range(self._ways)
        ]


def spread(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Cuts up the large chunks of unknown count, such as compressed files, if they are few."""
    large = threshold(sum(chunk.size for chunk in chunks))
    found = []
    for chunk in chunks:
        found += _Spool(chunk).chunks() if chunk.count is None and chunk.size > large else [chunk]
    return found
