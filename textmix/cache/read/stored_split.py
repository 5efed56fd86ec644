"""What a cache of textmix and a cache of SeqIO have in common."""

import abc
from collections.abc import Mapping

from textmix.core.steps import Schema, Step
from textmix.definitions import TaskDefinition
from textmix.readers.splits import OpenSplit


class StoredSplit(abc.ABC):
    """One split of one version of a cache."""

    @property
    @abc.abstractmethod
    def version(self) -> str | None:
        """The version's name. SeqIO's caches have none."""

    @property
    @abc.abstractmethod
    def stats(self) -> Mapping[str, int]:
        """See `Task.get_cached_stats`."""

    @property
    def rows(self) -> int:
        """How many examples a pass reads."""
        return self.stats["examples"]

    @abc.abstractmethod
    def identity(self, is_format1: bool = False) -> str:
        """Returns a digest of the examples, and of all else from which their order follows."""

    @abc.abstractmethod
    def open(self, task: TaskDefinition) -> OpenSplit:
        """Opens the stored records."""

    def first_steps(self, schema: Schema) -> list[Step]:
        """Returns what turns those records into the examples at the task's mark, if they differ."""
        return []
