"""Which fields of a source's records are parsed, and what stands in for a null."""

import copy
import dataclasses
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, specs
from textmix.core.errors import TextmixError
from textmix.core.projection import NULL_BITS, RECORD, NullBits, Path, Projection
from textmix.formats import python_values, table_values, tables

Defaults = Mapping[str, Any]


def as_defaults(defaults: Any) -> dict[str, Any]:
    if not isinstance(defaults, Mapping | None) or not all(
        isinstance(name, str) and isinstance(value, str | int | float | list)
        for name, value in (defaults or {}).items()
    ):
        raise TextmixError(
            "defaults must be a dict from a field's name or dotted path to text, a number or a "
            f"list, such as {{'input': ''}}, not {defaults!r}."
        )
    return dict(sorted((defaults or {}).items()))


def places(value: Any, name: str, create: bool = False) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields each dict within a record that holds, or would hold, a field, and its key there."""
    if isinstance(value, list):
        for item in value:
            yield from places(item, name, create)
    elif isinstance(value, dict):
        key, _, rest = (name, "", "") if name in value else name.partition(".")
        if rest and create and value.get(key) is None:
            value[key] = {}
        yield from places(value.get(key), rest, create) if rest else [(value, key)]


def with_defaults(record: dict[str, Any], defaults: Defaults) -> dict[str, Any]:
    """Fills in the fields that are missing or null, in place."""
    for name, default in defaults.items():
        for holder, key in places(record, name, create=True):
            if holder.get(key) is None:
                holder[key] = copy.deepcopy(default)
    return record


def only(value: Any, fields: Collection[str] | None) -> Any:
    """Returns the parts of a record that some names or dotted paths cover."""
    if fields is None or not isinstance(value, dict | list):
        return value
    if isinstance(value, list):
        return [only(item, fields) for item in value]
    selected = {}
    for key, part in value.items():
        inner = [name[len(key) + 1 :] for name in fields if name.startswith(f"{key}.")]
        if key in fields or inner:
            selected[key] = part if key in fields else only(part, inner)
    return selected


@dataclasses.dataclass(frozen=True)
class Selection:
    """A source's fields, and what one task needs of them.

    Attributes:
      kind: The type of a record, as `tables.select` gives it.
      fields: The source's argument.
      defaults: The source's argument.
      demand: What the task needs. With None, every field is read.
      ignored: The columns of a table that are taken for nulls, as they have another type.
      rare: The fields that `kind` leaves out, because most records lack them.
    """

    kind: pa.DataType
    fields: Sequence[str] | None = None
    defaults: Defaults = dataclasses.field(default_factory=dict)
    demand: Projection | None = None
    ignored: Collection[str] = ()
    rare: Sequence[str] = ()

    @property
    def gives_records(self) -> bool:
        return bool(self.demand and self.demand.written)

    @functools.cached_property
    def _field_spec(self) -> specs.Spec:
        return tables.spec(self.kind)

    @property
    def nulls(self) -> NullBits:
        return self.demand.nulls if self.demand else frozenset()

    @functools.cached_property
    def spec(self) -> specs.Spec:
        spec = self._field_spec | (python_values.NULL_BITS_SPEC if self.nulls else {})
        return spec | ({RECORD: specs.TEXT} if self.gives_records else {})

    @functools.cached_property
    def parsed(self) -> pa.DataType:
        """The part of `kind` that is parsed."""
        if self.demand is None:
            return self.kind
        return _within(self.kind, self.demand.read | self.demand.kept, ()) or pa.struct([])

    @functools.cached_property
    def optional(self) -> frozenset[Path]:
        """The fields in which a null is no fault."""
        return self.demand.kept - self.demand.read if self.demand else frozenset()

    def _written(self, names: Sequence[str]) -> list[str]:
        """Returns those columns of a table that go into its `RECORD` column."""
        wanted = {path[:1] for path in self.demand.written} if self.demand else set()
        offered = [name for name in names if not self.fields or name in self._field_spec]
        return [name for name in offered if wanted & {(), (name,)}]

    def needed(self, names: Sequence[str]) -> list[str]:
        """Returns those columns of a table that must be fetched."""
        parsed = {field.name for field in self.parsed}
        return sorted({*self._written(names), *parsed.intersection(names)})

    def for_table(self, schema: pa.Schema, first: str, origin: str) -> "Selection":
        """Returns the selection for a table whose columns may differ from those of the first.

        `first` and `origin` say where the two are.
        """
        odd = {path[0] for path in tables.unlike(self.parsed, pa.struct(schema))}
        for path in tables.leaves(self.parsed):
            if path[0] in odd and path not in self.optional:
                raise TextmixError(
                    f"The field {path[0]!r} has one type in {first} and another in {origin}. "
                    f"Write them alike. {tables.UNSELECT}"
                )
        for name in odd:
            tables.warn_of_mixed(name)
        return dataclasses.replace(self, ignored=odd) if odd else self

    def convert(self, table: pa.Table | pa.RecordBatch) -> tuple[pa.Array, dict[int, str]]:
        """Returns the parsed fields of the good rows, and what is wrong with each other row."""
        if self.ignored:
            table = table.select([name for name in table.schema.names if name not in self.ignored])
        return tables.convert(table, self.parsed, self.optional, self.defaults, self.nulls)

    def finish(self, column: pa.Array, records: pa.Array | None) -> pa.Array:
        """Adds the fields that were not parsed, and the records as they were written."""
        if self.demand is None:
            return column
        whole = with_blanks(column, self._field_spec, len(column))
        if self.nulls:
            bits = {NULL_BITS: column.field(NULL_BITS)}
            whole = columns.struct(columns.fields(whole) | bits, len(column))
        if records is None:
            return whole
        return columns.struct(columns.fields(whole) | {RECORD: records}, len(column))

    def record(self, value: dict[str, Any]) -> dict[str, Any]:
        return only(with_defaults(value, self.defaults), self.fields)

    def decode(self, table: pa.Table | pa.RecordBatch) -> tuple[pa.Array, dict[int, str]]:
        """Like `convert` and `finish` in one, for the formats that hold tables."""
        column, faults = self.convert(table)
        if not self.gives_records:
            return self.finish(column, None), faults
        rows = table_values.to_python(table, self._written(table.schema.names))
        kept = np.delete(np.arange(len(rows)), list(faults))
        records = python_values.record_column(
            (self.record(rows[row]) for row in kept), from_table=True
        )
        return self.finish(column, records), faults


def of_tables(
    schemas: Sequence[pa.Schema], fields: Sequence[str] | None, defaults: Defaults, origin: str
) -> Selection:
    """Returns the columns of the first table, and those that `fields` or `defaults` name."""
    named = [*(fields or ()), *defaults]
    later = [field for schema in schemas[1:] if schema != schemas[0] for field in schema]
    later = list(dict.fromkeys(later))
    later += [pa.field(name, pa.scalar(value).type) for name, value in defaults.items()]
    selected = list(schemas[0])
    for field in later:
        if pa.types.is_null(field.type):
            continue
        is_new = not any(
            tables.covers(field.name, path) for path in tables.leaves(pa.struct(selected))
        )
        if is_new and any(f"{name}.".startswith(f"{field.name}.") for name in named):
            selected.append(field)
        selected = [
            field if f.name == field.name and pa.types.is_null(f.type) else f for f in selected
        ]
    return Selection(tables.select(pa.struct(selected), fields, origin), fields, defaults)


def _within(kind: pa.DataType, wanted: Collection[Path], path: Path) -> pa.DataType | None:
    if pa.types.is_struct(kind):
        inner = {f.name: _within(f.type, wanted, (*path, f.name)) for f in kind}
        kept = {name: part for name, part in inner.items() if part is not None}
        return pa.struct(kept) if kept else None
    if pa.types.is_large_list(kind):
        item = _within(kind.value_type, wanted, path)
        return None if item is None else pa.large_list(item)
    return kind if path in wanted else None


def with_blanks(column: pa.Array | None, spec: specs.Spec, size: int) -> pa.Array:
    """Returns a column with all the fields of a spec. Those that it lacks are empty."""
    if not isinstance(spec, Mapping):
        return tables.blank(spec, size) if column is None else column
    present = {} if column is None else columns.fields(column)
    return columns.struct(
        {key: with_blanks(present.get(key), spec[key], size) for key in spec}, size
    )
