"""Brings Arrow data of any types into the layout of `textmix.core.columns`.

A list of dicts becomes a dict of lists, as in a TFDS sequence.
"""

import functools
import itertools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from absl import logging

from textmix.core import columns, specs
from textmix.core.errors import TextmixError, choices
from textmix.core.projection import NULL_BITS, NullBits, Path
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES

MAX_DEPTH = 32
TOO_DEEP = f"the record nests more than {MAX_DEPTH} levels deep."
UNSELECT = "If you do not need that field, name those that you do in fields=[...]."
FILL = "Give it a value with defaults={...}, or drop such records with filter_python."


def type_advice(name: str, kind: str, purpose: str) -> str:
    """Says how to state one field's type without losing the others, which `fields` also selects."""
    return (
        f"To {purpose}, pass fields={{{name!r}: {kind}}}, and add to that dict each other field "
        "that you need, with None."
    )


def as_fields(fields: Any, argument: str = "fields") -> tuple[str, ...] | None:
    if fields is None:
        return None
    names = tuple(fields) if isinstance(fields, Iterable) and not isinstance(fields, str) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise TextmixError(f"{argument} must be a list of names, such as ['text'], not {fields!r}.")
    return names


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and hasattr(kind, "value_type")


def _unwrapped(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _unwrapped(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _unwrapped(kind.value_type)
    if pa.types.is_map(kind):
        return pa.list_(pa.struct([("key", kind.key_type), ("value", kind.item_type)]))
    return kind


def leaves(
    kind: pa.DataType, path: Path = (), rank: int = 0
) -> dict[Path, tuple[int, pa.DataType]]:
    """Returns the path of each value that is not a dict, with its rank and type.

    Lists add to the rank, and add no key.
    """
    kind = _unwrapped(kind)
    if pa.types.is_struct(kind):
        return {p: v for f in kind for p, v in leaves(f.type, (*path, f.name), rank).items()}
    return leaves(kind.value_type, path, rank + 1) if is_list(kind) else {path: (rank, kind)}


def unlike(kind: pa.DataType, other: pa.DataType) -> list[Path]:
    """Returns the fields of a type from `select` that hold something else in another type."""
    other_leaves = {
        p: (r, _plain(k)) for p, (r, k) in leaves(other).items() if not pa.types.is_null(k)
    }
    return [
        path
        for path, own in leaves(kind).items()
        if any(
            p[: len(path)] == path[: len(p)] and (p, v) != (path, own)
            for p, v in other_leaves.items()
        )
    ]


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
    if is_list(kind):
        inner = _pruned(kind.value_type, fields, path, depth + 1, origin)
        return None if inner is None else pa.large_list(inner)
    return _plain(kind)


def _plain(kind: pa.DataType) -> pa.DataType:
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    return kind if is_number or pa.types.is_boolean(kind) else pa.large_binary()


def spec(kind: pa.DataType, rank: int = 0) -> specs.Spec:
    """Returns the element spec of a type that `select` gave."""
    if pa.types.is_struct(kind):
        return {field.name: spec(field.type, rank) for field in kind}
    if is_list(kind):
        return spec(kind.value_type, rank + 1)
    return listed(columns.numpy_type(kind), rank)


def listed(dtype: Any, rank: int) -> specs.TensorSpec:
    """Returns the spec of values within `rank` levels of lists."""
    return (specs.dense if rank < 2 else specs.ragged)([None] * rank, dtype)


def blank(leaf: specs.TensorSpec, size: int) -> pa.Array:
    """Returns a column that holds its type's empty value in every row."""
    if leaf.shape:
        return columns.rows(blank(leaf.with_shape(leaf.shape[1:]), 0), np.zeros(size, np.int64))
    if leaf.dtype.name == "string":
        return columns.strings(b"", np.zeros(size + 1, np.int64))
    return columns.from_numpy(np.zeros(size, leaf.dtype.stored))


@functools.lru_cache(1024)
def warn_of_mixed(name: str) -> None:
    logging.warning(
        "The field %r has values of several types. No step reads it, so the odd ones are handed on "
        "as text or as empty values. %s",
        name,
        type_advice(name, "str", "keep them"),
    )


def convert(
    table: pa.Table | pa.RecordBatch,
    kind: pa.DataType,
    optional: Collection[Path] = (),
    defaults: Mapping[str, Any] | None = None,
    nulls: NullBits = frozenset(),
) -> tuple[pa.Array, dict[int, str]]:
    """Returns the column of the good rows, and what is wrong with each other row.

    A null takes its field's default. If it has none, it is empty in an `optional` field, and
    makes its row bad in any other. With `nulls`, the column also has `NULL_BITS`.
    """
    size = table.num_rows
    conversion = _Conversion(optional, defaults or {})
    arrays = {field.name: column_of(table, field.name) for field in kind}
    column = conversion.of(columns.struct(arrays, size), kind, (), [])
    faults = conversion.faults
    if column.nbytes > storage.MAX_RECORD_BYTES:
        large = np.flatnonzero(columns.weights(column) > storage.MAX_RECORD_BYTES).tolist()
        faults.update(dict.fromkeys(large, f"{storage.TOO_LARGE} Cut it into smaller ones."))
    if nulls:
        bits = np.zeros(size, np.int64)
        for path, bit in nulls:
            if path in conversion.nulls:
                bits |= conversion.nulls[path].astype(np.int64) << bit
        column = columns.struct(
            columns.fields(column) | {NULL_BITS: columns.from_numpy(bits)}, size
        )
    if faults:
        column = column.take(np.delete(np.arange(size), list(faults)))
    return column, faults


def column_of(table: pa.Table | pa.RecordBatch, name: str) -> pa.Array:
    if name not in table.schema.names:
        return pa.nulls(table.num_rows)
    if not isinstance(array := table.column(name), pa.ChunkedArray):
        return array
    return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()


def is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _unquoted(text: str | None) -> str | None:
    """Returns the text that a JSON string holds. Other values stay JSON."""
    if text == "null":
        return None
    if text is None or not text.startswith('"'):
        return text
    try:
        return json.loads(text).encode().decode()
    except ValueError:
        return text


def with_plain_type(array: pa.Array) -> pa.Array:
    """Returns the same values in a plain type, with dates and decimals as text."""
    if is_json(array.type):
        return pa.array(map(_unquoted, array.storage.to_pylist()), pa.large_string())
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if pa.types.is_map(array.type):
        return array.cast(_unwrapped(array.type))
    is_text = pa.types.is_temporal(array.type) or pa.types.is_decimal(array.type)
    return array.cast(pa.large_string()) if is_text else array


def list_lengths(lists: pa.Array) -> np.ndarray:
    return columns.to_numpy(pc.list_value_length(lists).fill_null(0))


class _Conversion:
    """Converts one table, and collects the faults of its rows."""

    def __init__(self, optional: Collection[Path], defaults: Mapping[str, Any]):
        self._optional = optional
        self._defaults = defaults
        self.faults: dict[int, str] = {}
        self.nulls: dict[Path, np.ndarray] = {}  # Of the fields with one value in each row.

    def of(
        self, array: pa.Array, kind: pa.DataType, path: Path, levels: list[np.ndarray]
    ) -> pa.Array:
        """Converts the values at a path. `levels` are the row lengths of the lists around them."""
        array = with_plain_type(array)
        if pa.types.is_null(array.type):
            array = pa.nulls(len(array), kind)
        if pa.types.is_struct(kind):  # The fields of a null are null.
            by_name = dict(zip([field.name for field in array.type], array.flatten(), strict=True))
            inner = {
                f.name: self.of(
                    by_name[f.name] if f.name in by_name else pa.nulls(len(array)),
                    f.type,
                    (*path, f.name),
                    levels,
                )
                for f in kind
            }
            return columns.struct(inner, len(levels[0]) if levels else len(array))
        if array.type == pa.large_string() and kind == pa.large_binary():
            array = array.view(kind)  # The same, without the work of a cast.
        elif not is_list(kind):
            array = array.cast(kind)
        if array.null_count:
            array = self._filled(array, kind, path, levels)
        if is_list(kind):
            return self.of(array.flatten(), kind.value_type, path, [*levels, list_lengths(array)])
        for level in reversed(levels):
            array = columns.rows(array, level)
        return array

    def _filled(
        self, array: pa.Array, kind: pa.DataType, path: Path, levels: list[np.ndarray]
    ) -> pa.Array:
        name = ".".join(path)
        default = self._defaults.get(name)
        if default is not None and isinstance(default, list) == is_list(kind):
            try:
                return array.fill_null(pa.scalar(default, array.type))
            except (pa.ArrowException, TypeError, OverflowError):
                raise TextmixError(
                    f"The default {default!r} is not of the type of the field {name!r}, {kind}."
                ) from None
        if not all(leaf in self._optional for leaf in leaves(kind, path)):
            rows = np.flatnonzero(columns.to_numpy(array.is_null()))
            for level in reversed(levels):
                rows = np.unique(np.searchsorted(np.cumsum(level), rows, side="right"))
            for row in rows.tolist():
                self.faults.setdefault(row, f"the field {name!r} is null or missing. {FILL}")
        if is_list(kind):
            return array
        if not levels:
            self.nulls[path] = columns.to_numpy(array.is_null())
        return pc.if_else(array.is_null(), blank(spec(kind), len(array)), array)


def cut(column: pa.Array) -> Iterator[pa.Array]:
    """Cuts a column into parts of at most about twice `PIECE_BYTES`, or of one row."""
    if column.nbytes <= 2 * PIECE_BYTES:
        yield column
        return
    part = columns.offsets_of(columns.weights(column))[:-1] // PIECE_BYTES
    edges = [0, *(np.flatnonzero(np.diff(part)) + 1).tolist(), len(column)]
    for start, stop in itertools.pairwise(edges):
        yield column.slice(start, stop - start)
