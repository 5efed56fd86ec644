"""Finds the serial numbers of the documents in the versions of a cache that a run reads."""

import functools

from absl import logging

from textmix import files, fingerprints
from textmix.cache.format import numbering
from textmix.cache.format.numbering import Comparison, Numbering
from textmix.cache.read import splits as cached
from textmix.cache.read.splits import CachedSplit, CacheVersion
from textmix.core.errors import TextmixError, task_label
from textmix.definitions import TaskDefinition


def compared_features(task: TaskDefinition) -> list[str]:
    """Returns the features by which two of a task's documents are the same."""
    return [key for key, feature in task.output_features.items() if feature.required]


class Numberings:
    """Those of one split of a task's cache. Each is read or made once."""

    def __init__(self, task: TaskDefinition, split: str):
        self.task = task
        self._split = split
        self.open = functools.cache(self._open)
        self.own = functools.cache(self._own)
        self.after = functools.cache(self._after)

    @functools.cached_property
    def _folder(self) -> str:
        return cached.require_folder(self.task)[0]

    def _open(self, version: CacheVersion) -> CachedSplit:
        try:
            opened = cached.open_version(self.task, self._split, version, is_format1=False)
        except cached.MissingVersion:
            opened = cached.open_version(self.task, self._split, version, is_format1=True)
        assert isinstance(opened, CachedSplit)  # SeqIO's caches have no versions.
        return opened

    def _stored(self, name: str | None) -> Numbering | None:
        return numbering.read(numbering.stem(self._folder, name, self._split)) if name else None

    def _own(self, version: CacheVersion) -> Numbering:
        """Returns the numbering that a version's build gave it."""
        if stored := self._stored(version.name):
            return stored
        opened = self.open(version)  # It has another name if the cache was built elsewhere.
        return self._stored(opened.version) or Numbering.first(opened.version, opened.split.rows)

    def comparison(self, old: CacheVersion, new: CacheVersion) -> Comparison:
        old_split = self.open(old).split
        new_split = self.open(new).split
        if old_split.spec != new_split.spec:
            raise TextmixError(
                f"{task_label(self.task.name, self._split)}the versions of its cache have "
                "different fields, so one cannot follow the other. Add the new one as a task of "
                "its own."
            )
        return Comparison(self._folder, old_split, new_split, compared_features(self.task))

    def _after(self, earlier: Numbering, version: CacheVersion) -> Numbering:
        """Returns a version's numbering in which numbers mean what they do in an earlier one."""
        own = self.own(version)
        if own.follows(earlier):
            return own
        if own.version == earlier.version:
            return earlier

        # An earlier textmix built it, or it was not built on top of that version.
        key = fingerprints.digest([self.task.name, self._split, earlier.lineage[-1], own.version])
        remembered = str(files.home() / "numberings" / key)
        if stored := numbering.read(remembered):
            return stored
        logging.info("Comparing the versions %s and %s of a cache.", earlier.version, own.version)
        comparison = self.comparison(CacheVersion(earlier.version), version)
        made = comparison.numbering(earlier, own.version)
        try:
            numbering.write(remembered, made)
        except OSError as error:
            logging.warning("Cannot remember how two versions of a cache differ: %s", error)
        return made
