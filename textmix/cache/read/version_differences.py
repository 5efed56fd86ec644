"""How a newer version of a cache differs from the one that a run reads."""

import dataclasses
import functools

import numpy as np

from textmix.cache import file_names
from textmix.cache.format import numbering
from textmix.cache.format.row_maps import RowMap
from textmix.cache.read.numberings import Numberings
from textmix.cache.read.splits import CachedSplit, CacheVersion
from textmix.core.errors import TextmixError, task_label
from textmix.definitions import TaskDefinition
from textmix.readers.exclusions import Exclusions

_ROWS_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True, eq=False)
class VersionChange:
    """Two versions of a task's cache. As text, it says how many documents differ."""

    task: TaskDefinition
    numberings: Numberings
    old: CachedSplit
    new: CachedSplit

    @functools.cached_property
    def _comparison(self) -> numbering.Comparison:
        versions = CacheVersion(self.old.version), CacheVersion(self.new.version)
        return self.numberings.comparison(*versions)

    @functools.cached_property
    def _kept(self) -> RowMap:
        """From the old version's rows to the new one's."""
        old = self.numberings.own(CacheVersion(self.old.version))
        new = self.numberings.after(old, CacheVersion(self.new.version))
        return old.serials.then(new.serials.inverse)

    @property
    def gone(self) -> int:
        return self.old.split.rows - self._kept.size

    def __str__(self) -> str:
        added = self.new.split.rows - self._kept.size
        shared = numbering.rows_of(self.new.split, list(self._comparison.shared)).size
        return (
            f"the task {self.task._cache_owner.name} goes from version {self.old.version} of its "
            f"cache to {self.new.version}, in which {added:,} documents are new, {self.gone:,} are "
            f"gone, and {self._kept.size - shared:,} have only moved"
        )

    def _names_a_vanished_file(self, exclusions: Exclusions) -> bool:
        old, new = (
            file_names.stored(each.folder, each.version, each.name) for each in (self.old, self.new)
        )
        return bool(exclusions.named_files(set(old).difference(new)))

    def check_list(self, before: Exclusions | None, present: Exclusions) -> None:
        """Raises if an id of both lists names another document, as a file or a line has moved.

        If the earlier list is unknown, only the name of a file tells that an id is an old one.
        """
        if before is None and not self._names_a_vanished_file(present):
            return
        old = self.old.open(self.task).sample(self.task.name)
        new = self.new.open(self.task).sample(self.task.name)
        assert old.store and old.locate and new.store and new.locate

        rewritten = numbering.rows_of(self.old.split, self._comparison.old_shards).then(self._kept)
        rewritten = RowMap.end_to_end(rewritten.targets, rewritten.lengths)
        for start in range(0, rewritten.size, _ROWS_AT_ONCE):
            numbers = np.arange(start, min(start + _ROWS_AT_ONCE, rewritten.size))
            new_rows = rewritten.rows(numbers)
            old_rows = self._kept.inverse.rows(new_rows)
            old_ids = old.store.id_hashes(old_rows)
            new_ids = new.store.id_hashes(new_rows)

            was_listed = (before or present).holds(old_ids)
            is_listed = present.holds(new_ids)
            slips_off = was_listed & present.holds(old_ids) & ~is_listed
            slips_on = np.zeros_like(slips_off)
            if before is not None:
                slips_on = ~was_listed & before.holds(new_ids) & is_listed & (old_ids != 0)
            for index in np.flatnonzero(slips_off if slips_off.any() else slips_on)[:1]:
                outcome = "no longer" if slips_off[index] else "wrongly"
                raise TextmixError(
                    f"{task_label(self.task.name, self.new.name)}the document "
                    f"{old.locate(int(old_rows[index])).id!r} is "
                    f"{new.locate(int(new_rows[index])).id!r} in version {self.new.version} of its "
                    f"cache, so the list would {outcome} exclude it. Give the list the new ids, or "
                    "restore without allow_changes. A field `id` stays wherever a document moves."
                )
