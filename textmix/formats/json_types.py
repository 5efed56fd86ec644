"""Finds the Arrow type of JSON records, and says how a record departs from it."""

import collections
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from textmix.core.errors import TextmixError, choices
from textmix.core.projection import Path
from textmix.formats import tables

_KINDS = {dict: "an object", list: "a list", str: "text", bool: "true or false"}
_KINDS |= {int: "a number", float: "a number"}
_TEXT = pa.large_binary()
_DECLARABLE = {str: _TEXT, int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


class Fault(Exception):
    """What is wrong with one record."""


def declared(fields: Any) -> dict[str, pa.DataType]:
    """Returns the types that a `fields` argument states."""
    if not isinstance(fields, Mapping):
        return {}
    for name, kind in fields.items():
        if kind is not None and not any(kind is known for known in _DECLARABLE):
            raise TextmixError(
                f"The type of the field {name!r} must be str, int, float, bool or None, "
                f"not {kind!r}."
            )
    return {name: _DECLARABLE[kind] for name, kind in fields.items() if kind is not None}


def load(line: bytes) -> dict[str, Any]:
    try:
        record = json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise Fault(
            f"the line is not valid JSON: {error.msg.removesuffix(' at')} at column "
            f"{error.colno}. Write one whole object a line."
        ) from None
    except RecursionError:
        raise Fault(f"{tables.TOO_DEEP} Flatten it.") from None
    except ValueError:
        raise Fault("a number has thousands of digits. Write it as text.") from None
    if not isinstance(record, dict):
        kind = _KINDS.get(type(record), "null")
        raise Fault(f"expected a JSON object, found {kind}. Write one object a line.")
    return record


def infer(
    records: Sequence[Any],
    fields: Sequence[str] | None,
    types: Mapping[str, pa.DataType],
    on_rare: Callable[[str], None],
) -> pa.DataType:
    """Returns the type that most of the records have, so that an odd first one is blamed.

    A key counts if `fields` names it or most objects have it. The others go to `on_rare`.
    """

    def kind_of(values: Sequence[Any], path: Path, depth: int) -> pa.DataType:
        name = ".".join(path)
        votes = collections.Counter(_KINDS[type(value)] for value in values if value is not None)
        winner = votes.most_common(1)[0][0] if votes else "text"
        values = [value for value in values if _KINDS.get(type(value)) == winner]
        if depth > tables.MAX_DEPTH:
            return _TEXT
        if winner == "a list":
            return pa.list_(kind_of([item for row in values for item in row], path, depth + 1))
        if winner == "an object":
            return pa.struct(members(values, path, depth))
        if name in types:
            return types[name]
        if winner == "a number":
            return pa.int64() if all(type(value) is int for value in values) else pa.float64()
        return _TEXT if winner == "text" else pa.bool_()

    def members(objects: Sequence[Any], path: Path, depth: int) -> dict[str, pa.DataType]:
        by_key = collections.defaultdict(list)
        for entry in objects:
            for key, value in entry.items():
                by_key[key].append(value)
        field_types = {}
        for key, values in by_key.items():
            inner = (*path, key.encode(errors="replace").decode())
            name = ".".join(inner)
            named = any(f"{field}.".startswith(f"{name}.") for field in fields or ())
            if named or 2 * len(values) + (key in objects[0]) > len(objects):
                field_types[inner[-1]] = kind_of(values, inner, depth + 1)
            elif not fields or any(tables.covers(field, inner) for field in fields):
                on_rare(name)
        return field_types

    kind = kind_of(records, (), 0)
    if kind.num_fields:
        return kind
    return kind_of(records[:1], (), 0)  # The records are of several kinds, and none leads.


def plain(kind: pa.DataType) -> Any:
    """Returns a type as dicts, one-item lists and Python types, which `conform` walks quickly."""
    if pa.types.is_struct(kind):
        return {field.name: plain(field.type) for field in kind}
    if pa.types.is_large_list(kind):
        return [plain(kind.value_type)]
    return next(python for python, arrow in _DECLARABLE.items() if arrow == kind)


def as_text(value: Any) -> Any:
    """Returns a value for a field whose stated type is `str`, with numbers written as text."""
    if isinstance(value, list):
        return list(map(as_text, value))
    return json.dumps(value) if isinstance(value, int | float) else value


def conform(value: Any, shape: Any, optional: Collection[Path] = (), path: Path = ()) -> Any:
    """Returns the parts of a value that a shape from `plain` has, or raises a `Fault`.

    A value of an `optional` field that does not fit becomes JSON text, or else None.
    """
    try:
        return _conformed(value, shape, optional, path)
    except Fault:
        if not _is_optional(shape, optional, path):
            raise
    if value is not None:
        tables.warn_of_mixed(".".join(path))
    return json.dumps(value).encode() if shape is str and value is not None else None


def _is_optional(shape: Any, optional: Collection[Path], path: Path) -> bool:
    if isinstance(shape, dict):
        return all(_is_optional(inner, optional, (*path, key)) for key, inner in shape.items())
    return _is_optional(shape[0], optional, path) if isinstance(shape, list) else path in optional


def _conformed(value: Any, shape: Any, optional: Collection[Path], path: Path) -> Any:
    wanted = shape if isinstance(shape, type) else type(shape)
    actual = type(value)
    name = ".".join(path)
    if value is None:
        raise Fault(f"the field {name!r} is null. {tables.FILL}")
    if _KINDS[actual] != _KINDS[wanted]:
        raise Fault(
            f"the field {name!r} holds {_KINDS[actual]}, where {_KINDS[wanted]} is expected. Give "
            f"it one type in all records. {tables.type_advice(name, 'str', 'read numbers as text')}"
        )
    if wanted is list:
        return [conform(item, shape[0], optional, path) for item in value]
    if wanted is dict:
        for key, inner in shape.items():
            if key not in value and not _is_optional(inner, optional, (*path, key)):
                hint = choices(key, list(value)[:100], "fields there")
                raise Fault(
                    f"the field {'.'.join((*path, key))!r} is missing. {hint} {tables.FILL}"
                )
        return {k: conform(value.get(k), s, optional, (*path, k)) for k, s in shape.items()}
    if wanted is int and (actual is float or not -(2**63) <= value < 2**63):
        raise Fault(
            f"the field {name!r} holds {value!r:.40}, where a whole number of 64 bits is "
            f"expected. {tables.type_advice(name, 'float', 'take such numbers')}"
        )
    try:
        return value.encode() if wanted is str else wanted(value)
    except UnicodeEncodeError:
        raise Fault(f"the field {name!r} holds half of a surrogate pair. Mend the text.") from None
    except OverflowError:
        raise Fault(f"the field {name!r} holds too large a number. Write it as text.") from None
