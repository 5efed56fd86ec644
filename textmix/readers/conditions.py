"""A subset's `where`: conditions on the fields of a document, as `pyarrow.parquet` writes them."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from textmix.core import columns, dtypes, projection, specs
from textmix.core.errors import TextmixError, choices
from textmix.core.projection import RECORD, FieldUse, Path

Kind = Literal["text", "numbers", "true or false"]

_LENGTH_ENDING = "_tokens"
_NULL_BITS = 63
_EXAMPLE = "[('topic', '==', 'law'), ('score', '>=', 0.6)]"
_MEMBERSHIPS = ("in", "not in")
# Each comparison, for numbers and for text.
_COMPARISONS: dict[str, tuple[Callable[[Any, Any], np.ndarray], str]] = {
    "==": (operator.eq, "equal"),
    "!=": (operator.ne, "not_equal"),
    "<": (operator.lt, "less"),
    "<=": (operator.le, "less_equal"),
    ">": (operator.gt, "greater"),
    ">=": (operator.ge, "greater_equal"),
}


class Condition(NamedTuple):
    """`values` has one value, unless the operator is `in` or `not in`."""

    field: str
    operator: str
    values: tuple[Any, ...]


Where = tuple[tuple[Condition, ...], ...]  # A document must meet all of at least one group.


def _plain(value: Any) -> str | bool | int | float:
    """Returns a value as JSON has it, so that 3, 3.0 and NumPy's 3 are one definition."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str | bool | int):
        return value
    if isinstance(value, numbers.Real) and not np.isnan(float(value)):
        return int(float(value)) if float(value).is_integer() else float(value)
    raise TextmixError(
        f"where compares with text, numbers, True or False, not with {value!r:.80}. A date is "
        "stored as text, such as '2024-05-31', and a null matches nothing."
    )


def _is_triple(entry: Any) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 3 and isinstance(entry[0], str)


def _condition(entry: Any) -> Condition:
    if not _is_triple(entry):
        raise TextmixError(
            f"where needs (field, operator, value), as in {_EXAMPLE}, not {entry!r:.80}."
        )
    field, name, value = entry
    name = "==" if name == "=" else name
    known = [*_COMPARISONS, *_MEMBERSHIPS]
    if name not in known:
        raise TextmixError(f"where has the operator {name!r}. The operators are {known}.")
    if name not in _MEMBERSHIPS:
        return Condition(field, name, (_plain(value),))

    if not isinstance(value, list | tuple | set | frozenset | range | np.ndarray):
        raise TextmixError(f"where needs a list of values after {name!r}, not {value!r:.80}.")
    return Condition(field, name, tuple(sorted(map(_plain, value), key=repr)))


def parsed(where: Any) -> Where:
    """Takes a list of conditions that must all hold, or a list of such lists, of which one must."""
    if not isinstance(where, list | tuple) or not where or _is_triple(where):
        raise TextmixError(f"where must be a list such as {_EXAMPLE}, not {where!r:.80}.")
    are_groups = all(isinstance(entry, list | tuple) and not _is_triple(entry) for entry in where)
    groups = where if are_groups else [where]
    if not all(groups):
        raise TextmixError(f"where has an empty list of conditions: {where!r:.80}.")
    return tuple(tuple(sorted(map(_condition, group), key=repr)) for group in groups)


class Field(NamedTuple):
    """What a name stands for: the value at a path, or the number of tokens there."""

    path: Path
    kind: Kind
    is_length: bool = False

    def column(self, data: pa.Array) -> pa.Array:
        """Returns its value in each of some examples."""
        column = functools.reduce(pa.StructArray.field, self.path, data)
        return columns.from_numpy(columns.sizes(column)) if self.is_length else column


def _kind_of(leaf: specs.TensorSpec) -> Kind:
    if leaf.dtype == dtypes.string:
        return "text"
    return "numbers" if leaf.dtype.is_integer or leaf.dtype.is_floating else "true or false"


def fields_of(spec: specs.Spec) -> dict[str, Field]:
    """Returns all that a condition may name in examples with a spec."""
    scalars = {}
    lengths = {}
    for path in sorted(projection.paths(spec)) if isinstance(spec, Mapping) else ():
        leaf = functools.reduce(operator.getitem, path, spec)
        name = ".".join(path)
        if not specs.is_leaf(leaf) or name == RECORD:
            continue
        if leaf.rank == 0:
            scalars[name] = Field(path, _kind_of(leaf))
        elif leaf.dtype.is_integer:
            lengths[name + _LENGTH_ENDING] = Field(path, "numbers", is_length=True)
    return lengths | scalars


def null_bits(fields: Mapping[str, Field]) -> dict[str, int]:
    """Gives a bit of `NULLS` to each field that may be null. A cache stores these bits."""
    names = sorted(name for name, field in fields.items() if not field.is_length)
    return {name: bit for bit, name in enumerate(names[:_NULL_BITS])}


def nulls_use(fields: Mapping[str, Field]) -> FieldUse:
    """Returns the use of a step that needs the `null_bits` of some fields, and their values."""
    bits = null_bits(fields)
    return FieldUse(
        reads=[field.path for field in fields.values() if field.is_length],
        sees=[field.path for field in fields.values() if not field.is_length],
        nulls=frozenset((fields[name].path, bit) for name, bit in bits.items()),
    )


def _listed(fields: Mapping[str, Field]) -> str:
    described = [f"{name} ({field.kind})" for name, field in sorted(fields.items())]
    more = f", and {len(described) - 50} more" if len(described) > 50 else ""
    return f"The fields are {', '.join(described[:50]) or 'none'}{more}."


def check_field(name: str, kind: Kind | None, fields: Mapping[str, Field], user: str) -> None:
    """Raises unless there is such a field, of this kind if one is given."""
    if name not in fields:
        guess = choices(name, fields, "fields").partition("?")
        hint = f"{guess[0]}? " if guess[1] else ""
        raise TextmixError(
            f"{user} names {name!r}, which is no field with one value for each document. {hint}"
            f"{_listed(fields)} A field must pass the steps and the `keep` of the cache's mark. If "
            "most records lack it, name it in the source's `fields`."
        )
    if kind not in (None, fields[name].kind):
        raise TextmixError(
            f"{user} needs {kind} in the field {name!r}, which holds {fields[name].kind}. "
            f"{_listed(fields)}"
        )


def check(where: Where, fields: Mapping[str, Field]) -> None:
    for condition in (condition for group in where for condition in group):
        check_field(condition.field, None, fields, "where")
        for value in condition.values:
            kind: Kind = "numbers"
            if isinstance(value, str | bool):
                kind = "text" if isinstance(value, str) else "true or false"
            user = f"where, with the value {value!r:.80},"
            check_field(condition.field, kind, fields, user)


def _text_meets(column: pa.Array, condition: Condition) -> np.ndarray:
    values = [value.encode(errors="surrogateescape") for value in condition.values]
    texts = pa.array(values, pa.large_binary())
    if condition.operator in _MEMBERSHIPS:
        is_member = columns.to_numpy(pc.is_in(column, texts))
        return is_member if condition.operator == "in" else ~is_member
    _, function = _COMPARISONS[condition.operator]
    return columns.to_numpy(pc.call_function(function, [column, texts[0]]))


def _numbers_meet(column: pa.Array, condition: Condition) -> np.ndarray:
    stored = columns.to_numpy(column)
    values: Any = condition.values
    if stored.dtype.kind == "f":  # So a score of 0.7 that is stored in 32 bits is at least 0.7.
        values = np.array(values, stored.dtype)

    if condition.operator in _MEMBERSHIPS:
        meets = np.isin(stored, values, invert=condition.operator == "not in")
    else:
        compare, _ = _COMPARISONS[condition.operator]
        meets = compare(stored, values[0])
    return meets & ~np.isnan(stored) if stored.dtype.kind == "f" else meets


class Values:
    """Some documents' fields. Each condition is tried once, however many subsets have it.

    Args:
      count: How many documents there are.
      column: Gives a field's values by its name.
      nulls, bits: The `NULLS` of each document, and the bit that stands for each field there.
    """

    def __init__(
        self,
        count: int,
        column: Callable[[str], pa.Array],
        nulls: np.ndarray,
        bits: Mapping[str, int],
    ):
        self.count = count
        self.column = column
        self._nulls = nulls
        self._bits = bits
        self._met: dict[Condition, np.ndarray] = {}

    def is_null(self, name: str) -> np.ndarray:
        if name not in self._bits:
            return np.zeros(self.count, bool)
        return (self._nulls >> self._bits[name] & 1).astype(bool)

    def _meet(self, condition: Condition) -> np.ndarray:
        if condition not in self._met:
            column = self.column(condition.field)
            is_text = pa.types.is_large_binary(column.type)
            meets = (_text_meets if is_text else _numbers_meet)(column, condition)
            self._met[condition] = meets & ~self.is_null(condition.field)
        return self._met[condition]

    def match(self, where: Where) -> np.ndarray:
        """Says for each document whether it meets the conditions."""
        by_group = (functools.reduce(operator.and_, map(self._meet, group)) for group in where)
        return functools.reduce(operator.or_, by_group)
