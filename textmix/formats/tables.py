"""Brings Arrow data of any types into the layout of `textmix.engine.columns`.

A list of dicts becomes a dict of lists, as in a TFDS sequence.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from textmix.engine import columns, specs
from textmix.engine.errors import TextmixError, choices
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES

MAX_DEPTH = 32
TOO_DEEP = f"the record nests more than {MAX_DEPTH} levels deep."
UNSELECT = "If you do not need that field, name those that you do in fields=[...]."
Path = tuple[str, ...]


def as_fields(fields: Any, argument: str = "fields") -> tuple[str, ...] | None:
    if fields is None:
        return None
    names = tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise TextmixError(f"{argument} must be a list of names, such as ['text'], not {fields!r}.")
    return names


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _unwrapped(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _unwrapped(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _unwrapped(kind.value_type)
    if pa.types.is_map(kind):
        return pa.list_(pa.struct([("key", kind.key_type), ("value", kind.item_type)]))
    return kind


def leaves(kind: pa.DataType, path: Path = ()) -> Iterator[Path]:
    """Yields the keys that lead to each value that is not a dict. Lists add no key."""
    kind = _unwrapped(kind)
    if pa.types.is_struct(kind):
        for field in kind:
            yield from leaves(field.type, (*path, field.name))
    elif _is_list(kind):
        yield from leaves(kind.value_type, path)
    else:
        yield path


def covers(field: str, path: Path) -> bool:
    """Whether a dotted name is that of a path or of a dict on the way to it."""
    return any(field == ".".join(path[:size]) for size in range(1, len(path) + 1))


def select(kind: pa.DataType, fields: Sequence[str] | None, origin: str) -> pa.DataType:
    """Returns a struct type with only the named fields, and plain types throughout."""
    paths = list(leaves(kind))
    for field in fields or ():
        if not any(covers(field, path) for path in paths):
            hint = choices(field, map(".".join, paths), "fields")
            raise TextmixError(f"{origin} has no field {field!r}. {hint}")
    if (kept := _pruned(kind, fields, (), 0, origin)) is None:
        raise TextmixError(f"{origin} has no fields. Check that it is the right data.")
    return kept


def _pruned(
    kind: pa.DataType, fields: Sequence[str] | None, path: Path, depth: int, origin: str
) -> pa.DataType | None:
    kind = _unwrapped(kind)
    if fields and not any(covers(field, leaf) for leaf in leaves(kind, path) for field in fields):
        return None
    if depth > MAX_DEPTH:
        raise TextmixError(f"{origin}: {TOO_DEEP} {UNSELECT}")
    if pa.types.is_struct(kind):
        kept: dict[str, pa.DataType] = {}
        for field in sorted(kind, key=lambda field: field.name):
            inner = _pruned(field.type, fields, (*path, field.name), depth + 1, origin)
            if inner is not None and kept.setdefault(field.name, inner) is not inner:
                raise TextmixError(f"{origin} has two fields named {field.name!r}. Rename one.")
        return pa.struct(kept) if kept else None
    if _is_list(kind):
        inner = _pruned(kind.value_type, fields, path, depth + 1, origin)
        return None if inner is None else pa.large_list(inner)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return kind if is_number or pa.types.is_boolean(kind) else pa.large_binary()


def spec(kind: pa.DataType, rank: int = 0) -> specs.Spec:
    """Returns the element spec of a type that `select` gave."""
    if pa.types.is_struct(kind):
        return {field.name: spec(field.type, rank) for field in kind}
    if _is_list(kind):
        return spec(kind.value_type, rank + 1)
    dtype = columns.numpy_type(kind)
    if rank < 2:
        return specs.dense([None] * rank, dtype)
    return specs.ragged([None] * rank, dtype, ragged_rank=rank - 1)


def convert(table: pa.Table | pa.RecordBatch, kind: pa.DataType) -> tuple[pa.Array, dict[int, str]]:
    """Returns the column of the rows that hold no null, and what is wrong with each other row."""
    arrays = {field.name: _joined(table.column(field.name)) for field in kind}
    whole = columns.struct(arrays, table.num_rows)
    faults: dict[int, str] = {}
    column = _converted(whole, kind, (), [], faults)
    if column.nbytes > storage.MAX_RECORD_BYTES:
        large = np.flatnonzero(columns.weights(column) > storage.MAX_RECORD_BYTES).tolist()
        faults.update(dict.fromkeys(large, f"{storage.TOO_LARGE} Cut it into smaller ones."))
    if faults:
        column = column.take(np.delete(np.arange(len(whole)), list(faults)))
    return column, faults


def _joined(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(array, pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def _converted(
    array: pa.Array,
    kind: pa.DataType,
    path: Path,
    levels: list[np.ndarray],
    faults: dict[int, str],
) -> pa.Array:
    """Converts the values at a path. `levels` are the row lengths of the lists around them."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_map(array.type):
        array = array.cast(_unwrapped(array.type))
    if array.null_count:
        rows = np.flatnonzero(columns.to_numpy(array.is_null()))
        for level in reversed(levels):
            rows = np.unique(np.searchsorted(np.cumsum(level), rows, side="right"))
        fault = f"the field {'.'.join(path)!r} is null or missing. {UNSELECT}"
        faults.update({row: fault for row in rows.tolist() if row not in faults})
    if pa.types.is_struct(kind):
        inner = {
            f.name: _converted(array.field(f.name), f.type, (*path, f.name), levels, faults)
            for f in kind
        }
        return columns.struct(inner, len(levels[0]) if levels else len(array))
    if _is_list(kind):
        lengths = columns.to_numpy(pc.list_value_length(array).fill_null(0))
        return _converted(array.flatten(), kind.value_type, path, [*levels, lengths], faults)
    if pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type):
        array = array.cast(pa.large_string())
    array = array.cast(kind)
    for level in reversed(levels):
        array = columns.rows(array, level)
    return array


def cut(column: pa.Array) -> Iterator[pa.Array]:
    """Cuts a column into parts of at most about twice `PIECE_BYTES`, or of one row."""
    if column.nbytes <= 2 * PIECE_BYTES:
        yield column
        return
    part = columns.offsets_of(columns.weights(column))[:-1] // PIECE_BYTES
    edges = [0, *(np.flatnonzero(np.diff(part)) + 1).tolist(), len(column)]
    for start, stop in itertools.pairwise(edges):
        yield column.slice(start, stop - start)
