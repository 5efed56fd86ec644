"""Maps rows to other numbers, a range at a time, so that its size follows the number of edits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from textmix.core import columns

NOWHERE = -1


@dataclasses.dataclass(eq=False)
class RowMap:
    """Maps each range `starts[i]:starts[i] + lengths[i]` to the one that begins at `targets[i]`.

    The starts rise, no range is empty, and no two overlap on either side.
    """

    starts: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray
    size: int = dataclasses.field(init=False)  # How many numbers it maps.

    def __post_init__(self) -> None:
        self.size = int(self.lengths.sum())

    @classmethod
    def of(cls, starts: np.ndarray, lengths: np.ndarray, targets: np.ndarray) -> RowMap:
        """Takes ranges in any order, and joins those that continue each other."""
        filled = np.flatnonzero(lengths)
        order = filled[np.argsort(starts[filled], kind="stable")]
        starts = starts[order]
        lengths = lengths[order]
        targets = targets[order]

        continues = np.zeros(len(starts), bool)
        continues[1:] = (np.diff(starts) == lengths[:-1]) & (np.diff(targets) == lengths[:-1])
        firsts = np.flatnonzero(~continues)
        edges = columns.offsets_of(lengths)[np.append(firsts, len(starts))]
        return cls(starts[firsts], np.diff(edges), targets[firsts])

    @classmethod
    def identity(cls, rows: int) -> RowMap:
        zero = np.zeros(1, np.int64)
        return cls.of(zero, zero + rows, zero)

    @classmethod
    def end_to_end(cls, firsts: np.ndarray, lengths: np.ndarray) -> RowMap:
        """Returns the map from 0, 1, 2 and so on to the rows of some ranges."""
        return cls.of(columns.offsets_of(lengths)[:-1], lengths, firsts)

    @classmethod
    def union(cls, maps: Sequence[RowMap]) -> RowMap:
        return cls.of(
            np.concatenate([each.starts for each in maps]),
            np.concatenate([each.lengths for each in maps]),
            np.concatenate([each.targets for each in maps]),
        )

    @functools.cached_property
    def inverse(self) -> RowMap:
        order = np.argsort(self.targets)
        return RowMap(self.targets[order], self.lengths[order], self.starts[order])

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Returns where each number goes, or `NOWHERE`."""
        if not len(self.starts):
            return np.full(len(numbers), NOWHERE)
        owners = np.searchsorted(self.starts, numbers, "right") - 1
        offsets = numbers - self.starts[owners]
        is_inside = (owners >= 0) & (offsets < self.lengths[owners])
        return np.where(is_inside, self.targets[owners] + offsets, NOWHERE)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        """Says for each row whether some number goes there."""
        return self.inverse.rows(rows) != NOWHERE

    def onto_itself(self) -> RowMap:
        """Returns the map that keeps each of this one's targets as it is."""
        return RowMap.of(self.targets, self.lengths, self.targets)

    def _cut_at_edges_of(self, other: RowMap) -> RowMap:
        """Returns the same map, cut where a range of another starts or ends among its targets."""
        firsts = np.append(self.targets, other.starts)
        cuts = np.unique(np.append(firsts, firsts + np.append(self.lengths, other.lengths)))
        starts = self.inverse.rows(cuts[:-1])
        is_own = starts != NOWHERE
        return RowMap(starts[is_own], np.diff(cuts)[is_own], cuts[:-1][is_own])

    def then(self, other: RowMap) -> RowMap:
        """Returns what applies this map and then another."""
        cut = self._cut_at_edges_of(other)
        targets = other.rows(cut.targets)
        return RowMap.of(cut.starts, cut.lengths * (targets != NOWHERE), targets)

    def without(self, other: RowMap) -> RowMap:
        """Returns the part of this map whose targets another lacks."""
        cut = self._cut_at_edges_of(other.inverse)
        return RowMap.of(cut.starts, cut.lengths * ~other.holds(cut.targets), cut.targets)
