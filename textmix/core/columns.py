"""Columns: Arrow arrays with one row an example. A sequence is flat values plus row offsets.

Strings are `large_binary`, each dimension of a tensor is a `large_list`, and a dict is a struct
whose fields are sorted by name.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core.compiled import compiled

# Numbers cross as bare buffers. Arrow's own conversions each hand over the interpreter lock, which
# costs more than they do.
_TYPES = {np.dtype(code): pa.from_numpy_dtype(np.dtype(code)) for code in "bhiqlBHIQLfd"}
_DTYPES = {kind.id: dtype for dtype, kind in _TYPES.items()}


def to_numpy(array: pa.Array) -> np.ndarray:
    """Returns a flat column's values. Strings come as an object array of bytes."""
    if (dtype := _DTYPES.get(array.type.id)) is None or not len(array):
        return array.to_numpy(zero_copy_only=False)
    view = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
    view.flags.writeable = False
    return view


def numpy_type(kind: pa.DataType) -> np.dtype:
    """Returns the NumPy type of a flat column. Arrow's `to_pandas_dtype` may import pandas."""
    return _DTYPES[kind.id] if kind.id in _DTYPES else to_numpy(pa.array([], kind)).dtype


def from_numpy(values: np.ndarray) -> pa.Array:
    if (kind := _TYPES.get(values.dtype)) is None:
        return pa.array(values, pa.large_binary() if values.dtype.kind == "O" else None)
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(kind, len(values), [None, buffer], 0)


def _lists(edges: np.ndarray, flat: pa.Array) -> pa.Array:
    buffers = [None, pa.py_buffer(edges)]
    kind = pa.large_list(flat.type)
    return pa.Array.from_buffers(kind, len(edges) - 1, buffers, 0, children=[flat])


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def offsets(column: pa.Array) -> np.ndarray:
    """Returns where each row of a list or string column starts in its values, and the end."""
    if len(column) == 0:
        return np.zeros(1, np.int64)
    return np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)


def lengths(column: pa.Array) -> np.ndarray:
    edges = offsets(column)
    return edges[1:] - edges[:-1]


def values(column: pa.Array) -> pa.Array:
    """Returns the rows of a list column, end to end."""
    edges = offsets(column)
    return column.values.slice(edges[0], edges[-1] - edges[0])


def rows(flat: pa.Array | np.ndarray, row_lengths: np.ndarray) -> pa.Array:
    """Returns the list column that cuts flat values into rows of these lengths."""
    flat = from_numpy(flat) if isinstance(flat, np.ndarray) else flat
    return _lists(offsets_of(row_lengths), flat)


def strings(data: bytes | np.ndarray, edges: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(edges), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)


def pooled(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Like `np.empty`. Arrow's pool reuses freed memory, where NumPy's must be paged in again."""
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * dtype.itemsize))


def from_dense(tensor: np.ndarray) -> pa.Array:
    """Returns the column of an array whose first dimension counts the examples."""
    column = from_numpy(tensor.reshape(-1))
    for axis in range(tensor.ndim - 1, 0, -1):
        edges = np.arange(math.prod(tensor.shape[:axis]) + 1) * tensor.shape[axis]
        column = _lists(edges, column)
    return column


def to_dense(column: pa.Array, shape: Sequence[Any]) -> np.ndarray:
    """Returns the array of a column whose rows all have this shape."""
    size = len(column)
    for _ in shape:
        column = values(column)
    return to_numpy(column).reshape(size, *shape)


def writable(dense: np.ndarray) -> np.ndarray:
    """Returns a result of `to_dense` for writing. Its column must be the caller's alone."""
    buffer: Any = dense
    while isinstance(buffer, np.ndarray):
        buffer = buffer.base
    if not getattr(buffer, "is_mutable", False) or not dense.flags.c_contiguous:
        return dense.copy()
    offset = dense.__array_interface__["data"][0] - buffer.address
    return np.ndarray(dense.shape, dense.dtype, buffer, offset)


def stacked(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Joins arrays, as `np.concatenate` does.

    NumPy gives up the interpreter lock for each part, and winning it back takes longer than
    copying a few rows.
    """
    dtype = parts[0].dtype
    shape = parts[0].shape[1:]
    alike = all(p.dtype == dtype and p.shape[1:] == shape and p.flags.c_contiguous for p in parts)
    if not (alike and dtype.kind in "biuf" and parts[0].size):
        return np.concatenate(parts)
    joined = bytearray().join(part.data for part in parts)
    return np.frombuffer(joined, dtype).reshape(-1, *shape)


def fields(struct: pa.Array) -> dict[str, pa.Array]:
    return {field.name: struct.field(index) for index, field in enumerate(struct.type)}


def struct(columns: Mapping[str, pa.Array], size: int) -> pa.Array:
    if not columns:
        return pa.Array.from_buffers(pa.struct([]), size, [None])
    names = sorted(columns)
    return pa.StructArray.from_arrays([columns[name] for name in names], names)


def positions(row_lengths: np.ndarray) -> np.ndarray:
    """Returns each value's index within its row."""
    edges = offsets_of(row_lengths)
    return np.arange(edges[-1]) - np.repeat(edges[:-1], row_lengths)


@compiled
def _copy(
    source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray, targets: np.ndarray
) -> None:
    for piece in range(len(sizes)):
        start = np.uint64(starts[piece])
        target = np.uint64(targets[piece])
        for step in range(np.uint64(sizes[piece])):  # Unsigned indices let the loop vectorize.
            out[target + step] = source[start + step]


def copy(
    source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray, targets: np.ndarray
) -> None:
    """Copies runs of values: `out[target:target + size] = source[start:start + size]`."""
    if source.dtype.kind == "O" or source.ndim > 1:
        steps = positions(sizes)
        out[np.repeat(targets, sizes) + steps] = source[np.repeat(starts, sizes) + steps]
        return

    def uniform(array: np.ndarray, dtype: str = "i8") -> np.ndarray:
        """One type for each width, so that few variants are compiled."""
        array = np.ascontiguousarray(array).view(dtype)
        array.flags.writeable = False
        return array

    bits = f"u{source.itemsize}"
    _copy(uniform(source, bits), uniform(starts), uniform(sizes), out.view(bits), uniform(targets))


def runs(flat: pa.Array, starts: np.ndarray, sizes: np.ndarray) -> pa.Array:
    """Returns the list column whose rows are these runs of the flat values."""
    if not pa.types.is_primitive(flat.type):
        return rows(flat.take(np.repeat(starts, sizes) + positions(sizes)), sizes)
    source = to_numpy(flat)
    edges = offsets_of(sizes)
    out = np.empty(edges[-1], source.dtype)
    copy(source, starts, sizes, out, edges[:-1])
    return _lists(edges, from_numpy(out))


def _holds_numbers(column: pa.Array) -> bool:
    kind = column.type.value_type if pa.types.is_large_list(column.type) else pa.null()
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def take(column: pa.Array, indices: np.ndarray) -> pa.Array:
    """Returns these rows. Arrow's own `take` would copy a list one value at a time."""
    if pa.types.is_struct(column.type):
        return struct({key: take(c, indices) for key, c in fields(column).items()}, len(indices))
    if not _holds_numbers(column):
        return column.take(indices)
    edges = offsets(column)
    starts = edges[indices]
    return runs(column.values, starts, edges[indices + 1] - starts)


def _flat(column: pa.Array) -> np.ndarray:
    """Returns the numbers of a list column, or the bytes of a string column."""
    if pa.types.is_large_binary(column.type):
        return np.frombuffer(column.buffers()[2] or b"", np.uint8)
    return to_numpy(column.values)


def _is_worth_copying_apart(parts: Sequence[pa.Array]) -> bool:
    """Returns whether columns are flat, and large enough for a call for each."""
    if not _holds_numbers(parts[0]) and not pa.types.is_large_binary(parts[0].type):
        return False
    size = sum(int(edges[-1] - edges[0]) for edges in map(offsets, parts))
    return size >= 4096 * len(parts)


def gather(
    parts: Sequence[pa.Array], rows_of: Sequence[np.ndarray] | None, slots: np.ndarray
) -> pa.Array:
    """Takes some or all rows of several columns. Laid end to end, they go to the `slots`."""
    if pa.types.is_struct(parts[0].type):
        keys = [field.name for field in parts[0].type]
        by_key = {key: gather([part.field(key) for part in parts], rows_of, slots) for key in keys}
        return struct(by_key, len(slots))
    if not _is_worth_copying_apart(parts):
        taken = parts if rows_of is None else list(map(take, parts, rows_of))
        order = np.empty_like(slots)
        order[slots] = np.arange(len(slots))
        return take(pa.concat_arrays(taken), order)

    rows_of = rows_of or [np.arange(len(part)) for part in parts]
    pairs = list(zip(map(offsets, parts), rows_of, strict=True))
    starts = np.concatenate([edges[chosen] for edges, chosen in pairs])
    counts = np.concatenate([edges[chosen + 1] for edges, chosen in pairs]) - starts
    counts_by_slot = np.empty_like(counts)
    counts_by_slot[slots] = counts
    edges = offsets_of(counts_by_slot)
    targets = edges[slots]

    out = pooled([edges[-1]], _flat(parts[0]).dtype)
    first = 0
    for part, chosen in zip(parts, rows_of, strict=True):
        own = slice(first, first + len(chosen))
        copy(_flat(part), starts[own], counts[own], out, targets[own])
        first = own.stop
    is_text = pa.types.is_large_binary(parts[0].type)
    return strings(out, edges) if is_text else _lists(edges, from_numpy(out))


def cut(column: pa.Array, sizes: np.ndarray, skip: np.ndarray | int = 0) -> pa.Array:
    """Returns `row[skip:skip + size]` of each row. The ranges must lie within the rows."""
    old = lengths(column)
    if np.array_equal(sizes, old):
        return column
    return runs(values(column), offsets_of(old)[:-1] + skip, sizes)


def join(*parts: pa.Array) -> pa.Array:
    """Returns each row of the first list column followed by that of the next, and so on."""
    sizes = [lengths(part) for part in parts]
    edges = offsets_of(np.sum(sizes, axis=0))
    flats = [to_numpy(values(part)) for part in parts]
    out = np.empty(edges[-1], flats[0].dtype)
    targets = edges[:-1]
    for flat, size in zip(flats, sizes, strict=True):
        copy(flat.astype(out.dtype, copy=False), offsets_of(size)[:-1], size, out, targets)
        targets = targets + size
    return _lists(edges, from_numpy(out))


def weight(column: pa.Array) -> int:
    """Returns the sum of `weights`, without a look at each row."""
    kind = column.type
    if pa.types.is_struct(kind):
        return sum(weight(column.field(index)) for index in range(kind.num_fields))
    if pa.types.is_large_list(kind):
        return 8 * len(column) + weight(values(column))
    if pa.types.is_large_binary(kind):
        edges = offsets(column)
        return 8 * len(column) + int(edges[-1] - edges[0])
    return 4 * len(column)


def weights(column: pa.Array) -> np.ndarray:
    """Returns about how many bytes each row takes. The values alone decide, not their layout."""
    if pa.types.is_struct(column.type):
        return sum(map(weights, fields(column).values()), np.zeros(len(column), np.int64))
    if pa.types.is_large_binary(column.type):
        return lengths(column) + 8
    if not pa.types.is_large_list(column.type):
        return np.full(len(column), 4, np.int64)
    if pa.types.is_primitive(column.type.value_type):
        return 4 * lengths(column) + 8
    return np.diff(offsets_of(weights(values(column)))[offsets_of(lengths(column))]) + 8


def sizes(column: pa.Array) -> np.ndarray:
    """Returns how many values each row holds, over all its dimensions."""
    edges = np.arange(len(column) + 1)
    while pa.types.is_large_list(column.type):
        edges = offsets(column)[edges]
        column = column.values
    return np.diff(edges)
