"""Cuts ArrayRecord files into spans."""

import functools
import hashlib
import math
import shutil
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from textmix import files
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES
from textmix.formats import row_ranges
from textmix.formats.row_ranges import RowRange

_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_BATCH_ROWS = 2048  # Bounds a batch of records that compression makes look small.
_MANY_FILES = 64  # As many stay open. A split with more is shuffled a file at a time.


def is_array_record(file: files.File) -> bool:
    return storage.read(file, 0, len(_SIGNATURE)) == _SIGNATURE


def _local_path(file: files.File) -> str:
    """The library opens files itself, so a remote one is first copied to textmix's home."""
    if not files.is_remote(file.path):
        return file.path
    copy = files.home() / "copies" / hashlib.sha256(repr(file).encode()).hexdigest()
    if not copy.exists():
        with storage.RangeFile(file) as remote, files.replacing(copy) as out:
            shutil.copyfileobj(remote, out, 8 << 20)
    return str(copy)


class _Reader:
    """An open file, which holds its index in memory. Threads take turns at it."""

    def __init__(self, file: files.File):
        # The package has no build for Windows, where the other formats must still work.
        from array_record.python.array_record_module import ArrayRecordReader

        self._path = file.path
        self._lock = threading.Lock()
        self._reader = ArrayRecordReader(
            _local_path(file), "readahead_buffer_size:0,max_parallelism:0"
        )
        if not self._reader.ok():
            self._call(self._reader.close)  # Raises what went wrong.
        self.count = self._reader.num_records()

    def _call(self, method: Any, *arguments: int) -> Any:
        try:
            with self._lock:
                return method(*arguments)
        except RuntimeError as error:
            raise TextmixError(
                f"Cannot read {self._path} as ArrayRecord: {error}. Check that the pattern "
                "matches only whole ArrayRecord files."
            ) from error

    def read(self, start: int, stop: int) -> pa.Array:
        return pa.array(self._call(self._reader.read, start, stop), pa.large_binary())


_open = functools.lru_cache(_MANY_FILES)(_Reader)


def _read(file: files.File, count: int | None, start: int, stop: int | None) -> Iterator[pa.Array]:
    reader = _open(file)
    row_ranges.check_count(file.path, reader.count, count)
    stop = reader.count if stop is None else stop
    rows = min(_piece_rows(file, reader.count), _BATCH_ROWS)
    for at in range(start, stop, rows):
        yield reader.read(at, min(at + rows, stop))


def _piece_rows(file: files.File, count: int) -> int:
    return max(1, math.ceil(count * PIECE_BYTES / max(file.size, 1)))


def cut(listed: Sequence[files.File], counts: Sequence[int] | None = None) -> list[list[RowRange]]:
    """Returns the spans of each file, given the files' numbers of records if they are known."""
    pieces = storage.pieces_per_chunk(listed)

    def of_file(index: int, file: files.File) -> list[RowRange]:
        count = counts[index] if counts else None
        if len(listed) > _MANY_FILES:
            read = functools.partial(_read, file, count, 0, None)
            return [RowRange(file.path, read, file.size, 0, count)]
        count = _open(file).count if count is None else count
        step = min(_piece_rows(file, count), _BATCH_ROWS) * pieces
        ranges = []
        for start in range(0, count, step):
            rows = min(step, count - start)
            read = functools.partial(_read, file, count, start, start + rows)
            ranges.append(RowRange(file.path, read, file.size * rows // count, start, rows))
        return ranges

    return [of_file(index, file) for index, file in enumerate(listed)]
