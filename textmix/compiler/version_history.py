"""What each version of a cache adds to a run, and where its documents are in the newest."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from textmix.cache.format.numbering import Numbering
from textmix.cache.format.row_maps import RowMap
from textmix.cache.read import subsets
from textmix.cache.read.numberings import Numberings
from textmix.cache.read.splits import CacheVersion
from textmix.definitions import TaskDefinition
from textmix.migrations import added_files


class Join(NamedTuple):
    """A version that a run has taken in, as its log has it.

    Attributes:
      version, data: Its name, and the digest of its examples.
      epochs: By the name of each of the task's queues, the epoch in which it joined.
      is_nested: Whether it joined under format 3. See `migrations.nested_versions`.
    """

    version: str
    data: str
    epochs: Mapping[str, int]
    is_nested: bool = False

    @property
    def cache_version(self) -> CacheVersion:
        return CacheVersion(self.version, self.data)


@dataclasses.dataclass(eq=False)
class History:
    """The versions that one queue has read. It opens only those that it is asked about.

    Attributes:
      versions: From the first on.
      epochs: The epoch in which each joined. The first has -1.
      nested: How many joined under format 3.
      subset: The task, if it is a subset. A document then also comes and goes with its fields.
    """

    numberings: Numberings
    versions: Sequence[CacheVersion]
    epochs: Sequence[int]
    nested: int
    subset: TaskDefinition | None = None

    @classmethod
    def of(
        cls,
        numberings: Numberings,
        first: CacheVersion,
        joins: Sequence[Join],
        queue: str,
        task: TaskDefinition,
    ) -> History:
        epochs = [-1]
        for join in joins:
            epochs.append(max(join.epochs.get(queue, 0), epochs[-1]))
        versions = [first, *(join.cache_version for join in joins)]
        nested = sum(join.is_nested for join in joins)
        return cls(numberings, versions, epochs, nested, task if task._subset else None)

    def __post_init__(self) -> None:
        self.newest = len(self.versions) - 1
        self.added = functools.cache(self._added)
        self._given = functools.cache(self._serials_given)
        self._covered = functools.cache(self._serials_covered)
        self.to_newest = functools.cache(self._to_newest)
        self._numbering = functools.cache(self._numbered)
        self._serials = functools.cache(self._own_serials)

    def _base(self, version: int) -> int:
        """Returns the version that is read whole in the epoch in which another joined."""
        return self.epochs.index(self.epochs[version]) - 1

    def _numbered(self, base: int, version: int) -> Numbering:
        """Returns a version's numbering, in which numbers mean what they do in that of `base`."""
        if version == base:
            return self.numberings.own(self.versions[base])
        earlier = self._numbering(base, version - 1)
        return self.numberings.after(earlier, self.versions[version])

    def _own_serials(self, base: int, version: int) -> RowMap:
        """Returns the map from the task's rows in a version to their numbers."""
        serials = self._numbering(base, version).serials
        if self.subset is None:
            return serials
        compared = list(map(self.numberings.open, self.versions[base:]))
        return subsets.possible_rows(self.subset, compared[version - base], compared).then(serials)

    def _added_files(self, version: int) -> RowMap:
        old, new = map(self.numberings.open, self.versions[version - 1 : version + 1])
        return added_files.between(self.numberings.task, new.folder, old.cache, new.cache, new.name)

    def _serials_given(self, base: int, version: int) -> RowMap:
        """Returns the rows of a version that the epoch of `base` gives, and their numbers."""
        serials = self._serials(base, version)
        if base < version <= self.nested:
            serials = self.added(version).onto_itself().then(serials)
        if version == base:
            return serials
        return serials.without(self._covered(base, version - 1))

    def _serials_covered(self, base: int, version: int) -> RowMap:
        """Returns the numbers that the epoch of `base` has up to a version. Each maps to itself."""
        given = self._given(base, version).onto_itself()
        return given if version == base else RowMap.union([self._covered(base, version - 1), given])

    def _added(self, version: int) -> RowMap:
        """Returns the rows of a version that no earlier one has brought into its epoch."""
        if version <= self.nested:
            return self._added_files(version)
        given = self._given(self._base(version), version)
        return RowMap.end_to_end(given.starts, given.lengths)

    def _to_newest(self, version: int, is_added: bool) -> RowMap:
        """Returns the map from the rows of a version, or those that it added, to the newest's."""
        base = self._base(version) if is_added else version
        return self._given(base, version).then(self._serials(base, self.newest).inverse)

    def newest_rows(self, version: int, is_added: bool, rows: np.ndarray) -> np.ndarray:
        """Returns where some rows' documents are in the newest version, or `NOWHERE`."""
        if version == self.newest:
            return rows
        return self.to_newest(version, is_added).rows(rows)

    def differs_by_document(self) -> bool:
        """Returns whether the epoch of the last join gives anything but the newest's documents."""
        base = self._base(self.newest)
        added = range(base + 1, self.newest + 1)
        given = self._numbering(base, base).serials.size + sum(self.added(n).size for n in added)
        kept = self.to_newest(base, False).size + sum(self.to_newest(n, True).size for n in added)
        return not given == kept == self._numbering(base, self.newest).serials.size
