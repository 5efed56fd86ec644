"""Finds the buffers inside an Arrow IPC file, so that any range of rows can be read on its own."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.compiled import compiled

# The columns that format 2 adds. Each feature's checksums are named after it.
CHECKSUM = "__checksum__"
SOURCE = "__source__"
LINE = "__line__"
# Format 3 adds each document's id, and its hash.
ID = "__id__"
DOCUMENT = "__document__"
PLACE_TYPES = {SOURCE: pa.int32(), LINE: pa.int64(), ID: pa.large_binary()}
NULLS = "__nulls__"  # See `conditions.null_bits`. The shards of textmix 0.2.0 lack it.
MAGIC_BYTES = 8  # They come before the first message.

ReadBytes = Callable[[int, int], np.ndarray]  # From a file's range to its bytes.


def is_token_type(kind: pa.DataType) -> bool:
    return pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type)


class Batch(NamedTuple):
    """A record batch: its rows, and the position and size of each buffer of each column."""

    rows: int
    buffers: dict[str, list[list[int]]]


def batch_at(message: pa.Message, schema: pa.Schema, origin: int) -> Batch:
    """Describes a record batch. `origin` is the address in memory of its file's first byte."""
    batch = pa.ipc.read_record_batch(message, schema)
    buffers = {
        name: [[b.address - origin, b.size] if b and b.size else [0, 0] for b in column.buffers()]
        for name, column in zip(schema.names, batch.columns, strict=True)
    }
    return Batch(batch.num_rows, buffers)


def scan(read: ReadBytes, size: int, rows: int) -> list[Batch]:
    """Finds the batches of a file that has no index. It reads their headers alone."""
    image = np.zeros(size, np.uint8)  # Pages that are never touched take no memory.
    buffer = pa.py_buffer(image)
    reader = pa.BufferReader(buffer)
    schema = None
    batches = []
    reader.seek(MAGIC_BYTES)
    while rows > 0:
        start = reader.tell()
        stop = min(start + 4096, size)
        image[start:stop] = read(start, stop)
        if (end := start + 8 + int(image[start + 4 : start + 8].view("<u4")[0])) > stop:
            image[stop:end] = read(stop, end)
        message = pa.ipc.read_message(reader)
        if schema is None:
            schema = pa.ipc.read_schema(message)
        else:
            batches.append(batch_at(message, schema, buffer.address))
            rows -= batches[-1].rows
    return batches


def _within(read: ReadBytes, buffer: list[int], start: int, stop: int) -> np.ndarray:
    position, size = buffer
    if start == stop:
        return np.zeros(0, np.uint8)
    if not 0 <= start < stop <= size:
        raise ValueError("an offset is out of range")
    return read(position + start, position + stop)


def read_offsets(read: ReadBytes, buffer: list[int], start: int, stop: int) -> np.ndarray:
    if start == stop:
        return np.zeros(1, np.int64)
    edges = _within(read, buffer, 8 * start, 8 * stop + 8).view(np.int64)
    if edges[0] < 0 or (edges[1:] < edges[:-1]).any():  # Compiled code trusts the offsets.
        raise ValueError("its offsets are out of order")
    return edges


def read_rows(
    read: ReadBytes, kind: pa.DataType, buffers: Iterator[list[int]], start: int, stop: int
) -> pa.Array:
    """Returns the rows `start:stop` of the column with these buffers."""
    next(buffers)  # The validity bitmap, which is empty, as a cache holds no nulls.
    count = stop - start
    if pa.types.is_struct(kind):
        fields = {field.name: read_rows(read, field.type, buffers, start, stop) for field in kind}
        return columns.struct(fields, count)
    if pa.types.is_large_list(kind) or pa.types.is_large_binary(kind):
        edges = read_offsets(read, next(buffers), start, stop)
        first = int(edges[0])
        last = int(edges[-1])
        if pa.types.is_large_binary(kind):
            return columns.strings(_within(read, next(buffers), first, last), edges - first)
        return columns.rows(read_rows(read, kind.value_type, buffers, first, last), np.diff(edges))
    bits = kind.bit_width
    data = _within(read, next(buffers), start * bits // 8, -(-stop * bits // 8))
    return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(data)], 0, start * bits % 8)


@compiled
def weighted_sum(words: np.ndarray) -> np.uint32:
    """Returns a row's checksum. Each weight is odd, so a change to any one word changes it."""
    total = np.uint32(0)
    weight = np.uint32(1)
    for step in range(np.uint64(len(words))):
        word = np.uint32(words[step] + np.uint32(0x9E3779B9))
        total = np.uint32(total + word * weight)
        weight = np.uint32(weight + np.uint32(0x7F4A7C16))
    return total


@compiled
def _weighted_sums(words: np.ndarray, edges: np.ndarray) -> np.ndarray:
    sums = np.empty(len(edges) - 1, np.uint32)
    for row in range(len(sums)):
        sums[row] = weighted_sum(words[edges[row] : edges[row + 1]])
    return sums


def _words(column: pa.Array) -> tuple[np.ndarray, int]:
    """Returns unsigned numbers that stand for a column's rows, and how many each row has."""
    if not pa.types.is_primitive(column.type):
        return checksums(column), 1
    values = columns.to_numpy(column)
    return values.view(f"u{min(values.itemsize, 4)}"), max(values.itemsize // 4, 1)


def checksums(column: pa.Array) -> np.ndarray:
    """Returns a 32-bit checksum of each row."""
    kind = column.type
    size = len(column)
    if pa.types.is_struct(kind):
        fields = [np.zeros(size, np.uint32), *map(checksums, columns.fields(column).values())]
        words = np.stack(fields, 1).ravel()
        edges = np.arange(size + 1) * len(fields)
    elif pa.types.is_large_binary(kind):
        words = np.frombuffer(column.buffers()[2] or b"", np.uint8)
        edges = columns.offsets(column)
    elif pa.types.is_large_list(kind):
        words, width = _words(columns.values(column))
        edges = columns.offsets(column)
        edges = (edges - edges[0]) * width
    else:
        words, width = _words(column)
        edges = np.arange(size + 1) * width
    words = words.view()
    words.flags.writeable = False  # One variant is compiled for each width.
    return _weighted_sums(words, edges.copy())
