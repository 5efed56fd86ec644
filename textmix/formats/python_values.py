"""Turns columns into plain Python values for a step, and a step's results back into columns."""

import io
import itertools
import json
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, dtypes, specs
from textmix.core.errors import TextmixError
from textmix.core.projection import NULL_BITS, RECORD, NullBits, Path, Projection, paths
from textmix.formats import table_values, tables

_STATE_TYPES = "Return one type for all examples, or state it in output_types."
_NUMBER_KINDS = {"b": "b", "i": "iu", "u": "iu", "f": "iuf"}  # What each kind of column accepts.
# A pickle's second byte is its protocol. That tells a table's rows from other records at no cost in
# size, on which the order of a shuffle depends.
_PROTOCOL = 5
_TABLE_PROTOCOL = 4
NULL_BITS_SPEC = {NULL_BITS: specs.dense([], dtypes.int64)}


class Restated(dict):
    """An example as its columns give it, which also holds the example as it was written."""

    written: dict[str, Any]


class Misfit(TextmixError):
    """A value is not of its field's type."""


def record_column(values: Iterable[Any], from_table: bool = False) -> pa.Array:
    """Returns a `RECORD` column. Only this process and its workers ever see it."""
    out = io.BytesIO()
    edges = [0]
    pickler = pickle.Pickler(out, _TABLE_PROTOCOL if from_table else _PROTOCOL)
    pickler.fast = True  # The size, which fills shuffle pools, then follows the values alone.
    for value in values:
        pickler.dump(value)
        edges.append(out.tell())
    return columns.strings(out.getvalue(), np.array(edges, np.int64))


def has_records(data: pa.Array) -> bool:
    return pa.types.is_struct(data.type) and data.type.get_field_index(RECORD) >= 0


def records(data: pa.Array, spec: specs.Spec) -> list[Any]:
    """Returns each example as it is stored. Hashes of these values decide held-out splits."""
    if not has_records(data):
        return _from_column(data, spec)
    return list(map(_stored, data.field(RECORD).to_pylist()))


def examples(data: pa.Array, spec: specs.Spec) -> list[Any]:
    """Returns each example as Python values, for a step whose `FieldUse` has `written`.

    Right after a source of records or a Python step, these are the values as they were written.
    After any other step they come from the columns, in which a list of dicts is a dict of lists.
    """
    return list(one_by_one(data, spec))


def one_by_one(data: pa.Array, spec: specs.Spec) -> Iterable[Any]:
    """Like `examples`, but parses on demand, which spares the garbage collector much work."""
    if not has_records(data):
        return _from_column(data, spec)
    return map(_written, data.field(RECORD).to_pylist())


def _stored(record: bytes) -> Any:
    return json.loads(record.decode()) if record[:1] == b"{" else pickle.loads(record)


def _written(record: bytes) -> Any:
    value = _stored(record)
    if record[1] == _TABLE_PROTOCOL:
        return table_values.decoded(value)
    return value.written if type(value) is Restated else value


def _from_column(column: pa.Array, spec: specs.Spec) -> list[Any]:
    if isinstance(spec, Mapping | tuple):
        parts = {k: _from_column(column.field(k), s) for k, s in specs.children(spec).items()}
        rows = zip(*parts.values(), strict=True) if parts else itertools.repeat((), len(column))
        return [
            row if isinstance(spec, tuple) else dict(zip(parts, row, strict=True)) for row in rows
        ]
    if not specs.is_leaf(spec):
        raise TextmixError(f"A Python step cannot take a {spec}. Make it dense, with a known rank.")
    if not pa.types.is_large_list(column.type):
        if spec.dtype == dtypes.string:
            return list(map(_as_text, column.to_pylist()))
        return columns.to_numpy(column).view(spec.dtype.numpy).tolist()
    inner = columns.values(column)
    edges = columns.offsets_of(columns.lengths(column)).tolist()
    flat: Any
    if pa.types.is_primitive(inner.type):
        flat = columns.to_numpy(inner).view(spec.dtype.numpy).copy()  # The step may write to it.
    else:
        flat = _from_column(inner, spec)
    return [flat[start:stop] for start, stop in itertools.pairwise(edges)]


def _as_text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def infer(values: Sequence[Any], known: specs.Spec = None, rank: int = 0) -> specs.Spec:
    """Returns the spec of the first values that are not None. `known` is that of the input field.

    Lists of Python numbers are mostly tokens and masks, so they take 32 bits if they fit.
    """
    values = [value for value in values if value is not None]
    if rank > tables.MAX_DEPTH:
        raise TextmixError(f"{tables.TOO_DEEP} Flatten it.")
    if not values:
        fits = known and all(len(leaf.shape) >= rank for leaf in specs.leaves(known))
        return known if fits else tables.listed("string", rank)
    if isinstance(values[0], Mapping):
        dicts = [value for value in values if isinstance(value, Mapping)]
        keys = dict.fromkeys(key for each in dicts for key in each if isinstance(key, str))
        inner = known if isinstance(known, Mapping) else {}
        field_specs = {
            key: infer([each.get(key) for each in dicts], inner.get(key), rank) for key in keys
        }
        return {key: spec for key, spec in field_specs.items() if spec != {}}
    if isinstance(values[0], np.ndarray | np.generic) and values[0].dtype.kind in "biuf":
        return tables.listed(values[0].dtype, rank + values[0].ndim)
    if _is_sequence(values[0]):
        return infer(
            [item for row in filter(_is_sequence, values) for item in row], known, rank + 1
        )
    if isinstance(values[0], bool) or not isinstance(values[0], int | float):
        return tables.listed(bool if isinstance(values[0], bool) else "string", rank)
    if any(isinstance(value, float) for value in values):
        return tables.listed("float32" if rank else "float64", rank)
    is_small = rank and all(abs(value) < 2**31 for value in values if isinstance(value, int))
    return tables.listed("int32" if is_small else "int64", rank)


def to_column(
    rows: Sequence[Any],
    spec: specs.Spec,
    demand: Projection,
    is_lenient: Callable[[int, Path], bool],
) -> pa.Array:
    """Returns the column of some dicts, with the fields that `demand` asks for.

    Args:
      rows: The examples.
      spec: Their spec.
      demand: What the later steps need.
      is_lenient: Says whether a field of a row may have another type, if it is only handed on.
    """

    def field(leaf: specs.TensorSpec, path: Path) -> pa.Array:
        if path not in demand.read and path not in demand.kept:
            return tables.blank(leaf, len(rows))
        name = ".".join(path)
        is_read = path in demand.read
        try:
            return _leaf([_picked(row, path) for row in rows], leaf, name, is_read)
        except Misfit:
            if is_read:
                raise
        parts = []
        for index, row in enumerate(rows):
            try:
                parts.append(_leaf([_picked(row, path)], leaf, name, is_read))
            except Misfit:
                if not is_lenient(index, path):
                    raise
                tables.warn_of_mixed(name)
                parts.append(tables.blank(leaf, 1))
        return pa.concat_arrays(parts)

    def walk(part: specs.Spec, path: Path) -> pa.Array:
        if not isinstance(part, Mapping):
            return field(part, path)
        return columns.struct({key: walk(part[key], (*path, key)) for key in part}, len(rows))

    data = with_null_bits(walk(spec, ()), rows, demand.nulls)
    if not demand.written:
        return data
    return columns.struct({**columns.fields(data), RECORD: record_column(rows)}, len(rows))


def with_null_bits(data: pa.Array, rows: Sequence[Any], nulls: NullBits) -> pa.Array:
    """Adds the column `NULL_BITS` to that of some dicts, if any field is asked about."""
    if not nulls:
        return data
    bits = np.zeros(len(rows), np.int64)
    for path, bit in nulls:
        bits |= np.array([_is_null(row, path) for row in rows], np.int64) << bit
    return columns.struct({**columns.fields(data), NULL_BITS: columns.from_numpy(bits)}, len(rows))


def _is_null(value: Any, path: Path) -> bool:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value is None


def read_all(spec: specs.Spec) -> Projection:
    return Projection(paths(spec))


def _picked(value: Any, path: Path) -> Any:
    """Returns the value at a path. A list of dicts on the way gives a list."""
    if not path or value is None:
        return value
    if isinstance(value, Mapping):
        return _picked(value.get(path[0]), path[1:])
    if _is_sequence(value):
        return [_picked(item, path) for item in value]
    raise Misfit(f"expected a dict with {path[0]!r}, found {value!r:.60}. {_STATE_TYPES}")


def _leaf(values: list[Any], spec: specs.TensorSpec, name: str, is_read: bool) -> pa.Array:
    """Returns the column of one field. Only a field that no step reads may hold None."""

    def misfit(value: Any) -> Misfit:
        kind = "text" if spec.dtype == dtypes.string else spec.dtype.name
        return Misfit(
            f"the field {name!r} holds the {type(value).__name__} {value!r:.60}, but its type is "
            f"{'list of ' * len(spec.shape)}{kind}. {_STATE_TYPES}"
        )

    def filled(values: list[Any], empty: Any) -> list[Any]:
        if is_read and any(value is None for value in values):
            raise Misfit(
                f"the field {name!r} is None or missing, and a later step reads it. Give it a "
                "value, drop the example, or pass defaults= to the source."
            )
        return [empty if value is None else value for value in values]

    def numbers(flat: np.ndarray, value: Any) -> np.ndarray:
        wanted = spec.dtype.numpy
        if flat.dtype != wanted and flat.size:
            if flat.dtype.kind not in _NUMBER_KINDS.get(wanted.kind, ""):
                raise misfit(value)
            if wanted.kind != "f" and not np.array_equal(flat.astype(wanted), flat):
                raise misfit(flat[flat.astype(wanted) != flat][0].item())
        return flat.astype(wanted, copy=False).view(spec.dtype.stored)

    def scalars(values: list[Any]) -> pa.Array:
        if spec.dtype == dtypes.string:
            values = filled(values, "")
            for value in values:
                if not isinstance(value, str | bytes):
                    raise misfit(value)
            try:
                return pa.array(values, pa.large_binary())
            except UnicodeEncodeError:
                raise Misfit(f"the field {name!r} holds half of a surrogate pair.") from None
        values = filled(values, spec.dtype.numpy.type(0).item())
        for value in {type(value): value for value in values}.values():
            if _is_sequence(value):
                raise misfit(value)
            numbers(np.array([value]), value)
        return columns.from_numpy(numbers(np.array(values), max(values, key=abs, default=0)))

    def lists(values: list[Any], rank: int) -> pa.Array:
        if not rank:
            return scalars(values)
        values = filled(values, ())
        for value in values:
            if not _is_sequence(value):
                raise misfit(value)
        lengths = np.array([len(value) for value in values], np.int64)
        are_vectors = all(isinstance(value, np.ndarray) and value.ndim == 1 for value in values)
        if values and rank == 1 and are_vectors and spec.dtype != dtypes.string:
            return columns.rows(np.concatenate([numbers(each, each) for each in values]), lengths)
        return columns.rows(lists([item for row in values for item in row], rank - 1), lengths)

    return lists(values, len(spec.shape))
