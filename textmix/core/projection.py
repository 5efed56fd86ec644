"""Which fields of a record the steps of a task need, so that a source parses no others.

A field is named by its *path*: the keys that lead to it through nested dicts.
"""

import dataclasses
import os
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

Path = tuple[str, ...]
EVERY_FIELD: tuple[Path] = ((),)
# The column that carries each record as it was written, from the source or step that has it to
# the next step. Its name is random, so that no field of a user's file can pass for it. A worker
# gets blocks that its parent has read, and so takes its parent's name from this variable.
RECORD_VARIABLE = "TEXTMIX_RECORD_COLUMN"
RECORD = os.environ.get(RECORD_VARIABLE) or f"<record {secrets.token_hex(8)}>"
# Columns hold no nulls, so an empty value stands for one. This column says where, with a bit for
# each field. It is made only on demand, and moves to `Block.meta` before the next step.
NULL_BITS = RECORD.replace("record", "nulls")
NullBits = frozenset[tuple[Path, int]]  # Some fields, each with its bit.


@dataclasses.dataclass(frozen=True)
class Projection:
    """What the later steps need of the examples. A field that is in no set may be left empty.

    Attributes:
      read: The fields that must be there, and fit their type.
      kept: The fields that are only handed on. A null in one becomes its type's empty value.
      written: The fields that the next step wants as they were written, in the `RECORD` column.
      nulls: The fields whose nulls a later step asks about, in the `NULL_BITS` column.
    """

    read: frozenset[Path] = frozenset()
    kept: frozenset[Path] = frozenset()
    written: frozenset[Path] = frozenset()
    nulls: NullBits = frozenset()

    def from_columns(self, spec: Any) -> "Projection":
        """Returns the demand on a step that has only columns, and cannot give `RECORD`."""
        named = self.written.difference(EVERY_FIELD)
        read = self.read | paths(spec, named)
        return Projection(read, self.kept | paths(spec, self.written), nulls=self.nulls)


@dataclasses.dataclass(frozen=True)
class FieldUse:
    """What a step does with the fields of its examples. A name stands for a path of one key.

    Attributes:
      reads: The fields on whose values its result depends.
      sees: The fields that it only measures.
      written: The fields that it takes from `formats.python_values.records`.
      origins: For each field of the result that is handed on, the field that it was. By default,
        fields keep their names.
      nulls: The fields whose nulls it looks up in `Block.meta`.
    """

    reads: Collection[str | Path] = ()
    sees: Collection[str | Path] = ()
    written: Collection[str | Path] = ()
    origins: Mapping[Path, Path] | None = None
    nulls: NullBits = frozenset()

    def before(self, after: Projection, spec: Any) -> Projection:
        """Returns the demand on the step's input, whose spec is given, from that on its result."""
        origins = {path: path for path in paths(spec)} if self.origins is None else self.origins
        return Projection(
            paths(spec, self.reads) | {origins[path] for path in after.read if path in origins},
            paths(spec, self.sees) | {origins[path] for path in after.kept if path in origins},
            frozenset(map(_as_path, self.written)),
            self.nulls | {(origins[path], bit) for path, bit in after.nulls if path in origins},
        )


def _as_path(field: str | Path) -> Path:
    return (field,) if isinstance(field, str) else field


def paths(spec: Any, under: Iterable[str | Path] = EVERY_FIELD) -> frozenset[Path]:
    """Returns the paths of the values in a spec that are not dicts, within these fields."""

    def walk(part: Any, path: Path) -> list[Path]:
        if not isinstance(part, Mapping):
            return [path]
        return [leaf_path for key in part for leaf_path in walk(part[key], (*path, key))]

    starts = list(map(_as_path, under))
    return frozenset(p for p in walk(spec, ()) if any(p[: len(s)] == s for s in starts))
