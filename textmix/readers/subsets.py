"""Which documents a subset has, and how many copies of each.

A subset of a subset has two *levels*. The copies of a document are the product over the levels.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.readers import conditions, document_ids
from textmix.readers.conditions import Field, Values, Where

MOST_COPIES = 1000


def _checked_amount(name: str, value: Any, most: int) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= value <= most:  # type: ignore[operator]
        raise TextmixError(f"{name} must be a number from 0 to {most:,}, not {value!r:.80}.")
    return float(value)


class Level(NamedTuple):
    """The arguments of one call of `Task.subset`. `repeats` is a number or the name of a field."""

    where: Where = ()
    fraction: float = 1.0
    repeats: float | str = 1.0

    @classmethod
    def of(cls, where: Any, fraction: Any, repeats: Any) -> Level:
        level = cls()
        if where is not None:
            level = level._replace(where=conditions.parsed(where))
        if fraction is not None:
            level = level._replace(fraction=_checked_amount("fraction", fraction, 1))
        if isinstance(repeats, str):
            level = level._replace(repeats=repeats)
        elif repeats is not None:
            level = level._replace(repeats=_checked_amount("repeats", repeats, MOST_COPIES))
        return level


def _stated_repeats(name: str, values: Values, rows: np.ndarray) -> np.ndarray:
    """Returns a field's number for some of the documents."""
    repeats = columns.to_numpy(values.column(name))[rows].astype(np.float64)
    if values.is_null(name)[rows].any():
        raise TextmixError(
            f"repeats names {name!r}, which is null in some documents. Give it a value with the "
            "source's `defaults`, or leave them out with `where`."
        )
    is_wrong = ~((repeats >= 0) & (repeats <= MOST_COPIES))
    if is_wrong.any():
        raise TextmixError(
            f"repeats names {name!r}, which holds {repeats[is_wrong][0]:g} in a document. Each "
            f"value must be from 0 to {MOST_COPIES:,}."
        )
    return repeats


@dataclasses.dataclass(frozen=True)
class Subset:
    """The definition of a subset. Its name is no part of it."""

    levels: tuple[Level, ...] = ()

    def __post_init__(self) -> None:
        if self.passes > MOST_COPIES:
            raise TextmixError(
                f"with the repeats of its base, a document would come {self.passes:,} times in an "
                f"epoch. The limit is {MOST_COPIES:,}."
            )

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.levels).encode()).hexdigest()[:16]

    @property
    def wheres(self) -> list[Where]:
        return [level.where for level in self.levels if level.where]

    @property
    def repeat_fields(self) -> list[str]:
        return [level.repeats for level in self.levels if isinstance(level.repeats, str)]

    @property
    def _repeat_numbers(self) -> list[float]:
        return [level.repeats for level in self.levels if not isinstance(level.repeats, str)]

    @property
    def field_names(self) -> set[str]:
        groups = [group for where in self.wheres for group in where]
        return {*self.repeat_fields, *(condition.field for group in groups for condition in group)}

    @property
    def passes(self) -> int:
        """The most copies of a document, unless a field gives their number."""
        fractions = [level.fraction for level in self.levels]
        return math.prod(map(math.ceil, [*fractions, *self._repeat_numbers]))

    @property
    def keeps_all(self) -> bool:
        """Whether each document that meets its conditions comes once."""
        return all(level.fraction == level.repeats == 1 for level in self.levels)

    @property
    def needs_ids(self) -> bool:
        """Whether it states a share of the documents."""
        amounts = [*self._repeat_numbers, *(level.fraction for level in self.levels)]
        return not all(amount.is_integer() for amount in amounts)

    def check(self, fields: Mapping[str, Field]) -> None:
        """Raises unless documents with these fields can be chosen."""
        for where in self.wheres:
            conditions.check(where, fields)
        for name in self.repeat_fields:
            conditions.check_field(name, "numbers", fields, "repeats")

    def matches(self, values: Values) -> np.ndarray:
        """Says for each document whether it meets the conditions of all levels. It needs some."""
        return functools.reduce(np.logical_and, map(values.match, self.wheres))

    def copies(
        self, documents: np.ndarray, values: Values | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of the documents that it has, and the copies of each.

        `documents` are the hashes of their ids, or 0 where those are unknown. Without `values`,
        all count as meeting the conditions.
        """
        rows = np.arange(len(documents))
        if values is not None and self.wheres:
            rows = np.flatnonzero(self.matches(values))
        for depth, level in enumerate(self.levels):
            if level.fraction < 1:
                rows = rows[
                    document_ids.in_share(documents[rows], level.fraction, "fraction", depth)
                ]

        copies = np.ones(len(rows), np.int64)
        for depth, level in enumerate(self.levels):
            if isinstance(level.repeats, str):
                assert values is not None
                repeats: Any = _stated_repeats(level.repeats, values, rows)
            elif level.repeats != 1:
                repeats = level.repeats
            else:
                continue
            whole, share = np.divmod(repeats, 1)
            if np.any(share):
                document_ids.require(bool(documents[rows].all()))
                whole = whole + document_ids.in_share(documents[rows], share, "repeats", depth)
            copies *= whole.astype(np.int64)

        if copies.max(initial=0) > MOST_COPIES:
            raise TextmixError(
                f"a document would have {copies.max():,} copies. The limit is {MOST_COPIES:,}."
            )
        return rows[copies > 0], copies[copies > 0]
