"""Gives random access to data that can only be read from its start, through a temporary file."""

import functools
import itertools
import math
import mmap
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.files.storage import PIECE_BYTES
from textmix.readers.chunks import ChunkReader, Records

# A split that is a few large parts shuffles badly as it is. A larger split than the limit would
# keep its first example waiting too long.
_FEW_PARTS = 64
_LARGE_PART = 2 << 20
_MAX_SPOOLED = 512 << 20


def threshold(total: int) -> float:
    """Returns the size past which a part of a split of this size is spooled."""
    return max(_LARGE_PART, total // _FEW_PARTS) if total <= _MAX_SPOOLED else math.inf


class Spool:
    """Record batches that are all read when first needed, and then mapped from a temporary file."""

    def __init__(self, read: Callable[[], Iterator[pa.RecordBatch]]):
        self._read = read
        self._lock = threading.Lock()
        self._table: pa.Table | None = None
        self._failure: Exception | None = None

    def table(self) -> pa.Table:
        """Threads that wait for one attempt share its failure. A later call tries again."""
        earlier_failure = self._failure
        with self._lock:
            if self._failure is not None and self._failure is not earlier_failure:
                raise self._failure
            if self._table is None:
                try:
                    self._table = mapped(self._read())
                except Exception as error:
                    self._failure = error
                    raise
            return self._table


def mapped(batches: Iterator[pa.RecordBatch]) -> pa.Table:
    """Returns the batches, mapped from a temporary file that is gone as soon as they are."""
    if (first := next(batches, None)) is None:
        return pa.table({})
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
    return pa.ipc.open_stream(pa.py_buffer(content)).read_all()


def _cut(chunk: ChunkReader) -> list[ChunkReader]:
    """Cuts a chunk into smaller ones, each of which has a share of its pieces."""
    ways = math.ceil(chunk.size / PIECE_BYTES)

    def as_row(piece: Records) -> pa.RecordBatch:
        size = np.array([len(piece.data)])
        arrays = [columns.rows(piece.data, size), [piece.skipped], columns.rows(piece.rows, size)]
        return pa.record_batch(arrays, ["data", "skipped", "rows"])

    spool = Spool(lambda: map(as_row, chunk.numbered()))
    sizes = functools.cache(lambda: list(filter(None, chunk.counter())))  # type: ignore[misc]

    def share(pieces: Any, part: int) -> Any:
        return pieces[len(pieces) * part // ways : len(pieces) * (part + 1) // ways]

    def read(part: int) -> Iterator[Records]:
        for row in share(spool.table(), part).to_batches():
            for data, skipped, rows in zip(*row.columns, strict=True):
                yield Records(data.values, skipped.as_py(), columns.to_numpy(rows.values))

    def count(part: int) -> list[int]:
        return share(sizes(), part)

    return [
        ChunkReader(
            functools.partial(read, part),
            chunk.size // ways,
            chunk.where,
            group=chunk.group,
            spooled=True,
            counter=functools.partial(count, part) if chunk.counter else None,
        )
        for part in range(ways)
    ]


def spread(chunks: Sequence[ChunkReader]) -> list[ChunkReader]:
    """Cuts up the large chunks of unknown count, such as compressed files, if they are few."""
    large = threshold(sum(chunk.size for chunk in chunks))
    smaller = []
    for chunk in chunks:
        smaller += _cut(chunk) if chunk.count is None and chunk.size > large else [chunk]
    return smaller
