"""Cuts TFRecord files into spans, and checks and unwraps their records a block at a time.

A record is its length in 8 bytes, a checksum of that, its data, and a checksum of the data.
TensorFlow's reader can neither start inside a file nor use textmix's file layer.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.core import columns
from textmix.core.compiled import compiled
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES
from textmix.formats import row_ranges
from textmix.formats.row_ranges import RowRange

_HEAD = 12
_FRAME = 16
_DAMAGED = -1
# Only a scan finds where records start. A split up to this size is scanned when it is listed,
# unless it has enough files to shuffle well as it is.
_MAX_SCANNED = 1 << 30
_MANY_FILES = 128


def _crc_tables() -> np.ndarray:
    """Returns the tables that take CRC-32C eight bytes at a time."""
    tables = [np.arange(256)]
    for _ in range(8):
        table = tables[-1]
        for _ in range(8):
            table = (table >> 1) ^ (0x82F63B78 * (table & 1))
        tables.append(table)
    return np.array(tables[1:], np.uint32)


_TABLES = _crc_tables()


@compiled
def _number(data: np.ndarray, start: int, size: int) -> int:
    value = 0
    for index in range(size):
        value |= np.int64(data[start + index]) << (8 * index)  # type: ignore[assignment]
    return value


@compiled
def _is_sound(data: np.ndarray, start: int, stop: int, tables: np.ndarray) -> bool:
    """Whether a range of bytes is followed by its masked checksum."""
    crc = 0xFFFFFFFF
    while start + 8 <= stop:
        word = _number(data, start, 8) ^ crc
        crc = 0
        for index in range(8):
            crc ^= tables[7 - index, (word >> (8 * index)) & 255]
        start += 8
    for index in range(start, stop):
        crc = tables[0, (crc ^ data[index]) & 255] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF == _number(data, stop, 4)


@compiled
def _unwrap(
    data: np.ndarray, tables: np.ndarray, out: np.ndarray, edges: np.ndarray
) -> tuple[int, int]:
    """Copies the whole records to `out`, unless that is empty.

    Returns their number, and the bytes that the next one takes at least, or `_DAMAGED`.
    """
    count = position = 0
    while position + _HEAD <= len(data):
        size = _number(data, position, 8)
        start = position + _HEAD
        if not 0 <= size < 1 << 60 or not _is_sound(data, position, position + 8, tables):
            return count, _DAMAGED
        if position + size + _FRAME > len(data):
            return count, size + _FRAME
        if len(out):
            if not _is_sound(data, start, start + size, tables):
                return count, _DAMAGED
            source = np.uint64(start)
            target = np.uint64(edges[count])
            for step in range(np.uint64(size)):
                out[target + np.uint64(step)] = data[source + np.uint64(step)]
        edges[count + 1] = edges[count] + size
        count += 1
        position += size + _FRAME
    return count, _FRAME


def _blocks(
    path: str, parts: Iterator[bytes], first: int = 0, copy: bool = True
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the data and the edges of consecutive records, the first of which has that index."""
    held: list[bytes] = []
    size = 0
    needed = _FRAME
    for part in parts:
        held.append(part)
        if (size := size + len(part)) < needed:
            continue
        data = b"".join(held)
        out = np.empty(size * copy, np.uint8)
        edges = np.zeros(size // _FRAME + 1, np.int64)
        count, needed = _unwrap(np.frombuffer(data, np.uint8), _TABLES, out, edges)
        where = f"{path}, record {first + count + 1}"
        if needed == _DAMAGED and first + count == 0:
            storage.refuse_archive(path, data)
        if needed == _DAMAGED:
            raise TextmixError(
                f"{where}: the checksum is wrong, so this is a damaged file or no TFRecord file. "
                "Write it again, or pass its compression_type."
            )
        if needed - _FRAME > storage.MAX_RECORD_BYTES:
            raise TextmixError(f"{where}: {storage.TOO_LARGE} Cut it into smaller ones.")
        if count:
            yield out, edges[: count + 1].copy()
        held = [data[edges[count] + _FRAME * count :]]
        first += count
        size = len(held[0])
    if size:
        raise TextmixError(f"{path}, record {first + 1}: the file is cut short. Write it again.")


@functools.lru_cache(1024)
def _marks(file: files.File, step: int) -> list[tuple[int, int]]:
    """Returns a record's index and position about every `step` bytes, and those of the end."""
    marks = [(0, 0)]
    count = 0
    position = 0
    for _, edges in _blocks(file.path, storage.Storage("").parts(file), copy=False):
        count += len(edges) - 1
        position += int(edges[-1]) + _FRAME * (len(edges) - 1)
        if position // step > marks[-1][1] // step or position == file.size:
            marks.append((count, position))
    return marks


def _read(
    file: files.File, store: storage.Storage, first: int, start: int, stop: int | None
) -> Iterator[pa.Array]:
    if stop is not None and stop - start <= 2 * PIECE_BYTES:
        parts = iter([storage.read(file, start, stop)])
    else:
        parts = store.parts(file, start, stop)
    return itertools.starmap(columns.strings, _blocks(file.path, parts, first))


def cut(
    listed: Sequence[files.File], store: storage.Storage, counts: Sequence[int] | None = None
) -> list[list[RowRange]]:
    """Returns the spans of each file, given the files' numbers of records if they are known."""
    total = sum(file.size for file in listed)
    step = PIECE_BYTES * storage.pieces_per_chunk(listed)
    large = max(step, total // _MANY_FILES) if total <= _MAX_SCANNED else total

    def of_file(file: files.File, count: int | None) -> list[RowRange]:
        if file.size <= large or store.compression(file):
            read = functools.partial(_read, file, store, 0, 0, None)
            checked = functools.partial(row_ranges.counted, read, file.path, count)
            return [RowRange(file.path, checked, store.size(file), 0, count)]
        marks = _marks(file, step)
        row_ranges.check_count(file.path, marks[-1][0], count)
        return [
            RowRange(
                file.path,
                functools.partial(_read, file, store, first, start, stop),
                stop - start,
                first,
                last - first,
            )
            for (first, start), (last, stop) in itertools.pairwise(marks)
        ]

    return list(map(of_file, listed, counts or itertools.repeat(None)))
