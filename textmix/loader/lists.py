"""The lists of excluded documents that a run has had. A state names each by its digest."""

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from textmix import files
from textmix.core.errors import TextmixError
from textmix.definitions import Provider, TaskDefinition
from textmix.readers.exclusions import Exclusions


def _path(directory: files.PathLike, digest: str) -> str:
    return files.join(directory, f"exclude-{digest}.int64")


class Lists:
    """Holds the tasks' present lists, and finds earlier ones beside the saves.

    Attributes:
      present: The digest of each task's list, by the task's name.
      folders: Where the run was restored from.
    """

    def __init__(self, tasks: Iterable[Provider]):
        self.present: dict[str, str] = {}
        self.folders: list[files.PathLike] = []
        self._held: dict[str, Exclusions] = {}
        read = functools.cache(lambda owner: owner._exclusions())  # Subsets share their base's.
        for task in tasks:
            if isinstance(task, TaskDefinition) and task.exclude is not None:
                exclusions = read(task._list_owner)
                self._held.setdefault(exclusions.digest, exclusions)
                self.present[task.name] = exclusions.digest

    def _stored(self, digest: str) -> Exclusions | None:
        for path in (_path(folder, digest) for folder in self.folders):
            if files.exists(path):
                content = files.read(path)
                exclusions = Exclusions(np.frombuffer(content, "<i8", len(content) // 8))
                if exclusions.digest != digest:
                    raise TextmixError(f"{path} is damaged: it fails its checksum.")
                return exclusions
        return None

    def find(self, digest: str) -> Exclusions | None:
        return self._held.get(digest) or self._stored(digest)

    def of_tasks(self, digests: Mapping[str, str]) -> dict[str, Exclusions]:
        """Returns the lists that a phase names."""
        lists = {}
        for task, digest in digests.items():
            exclusions = self.find(digest)
            if exclusions is None:
                raise TextmixError(
                    f"At that step the task {task!r} had another list of excluded documents. Use "
                    f"restore, on a folder of saves that has {_path('...', digest)}."
                )
            lists[task] = exclusions
        return lists

    def unsaved(self, directory: files.PathLike, digests: Iterable[str]) -> dict[str, bytes]:
        """Returns the files that a folder of saves still lacks, of the lists that are at hand."""
        contents = {}
        for digest in digests:
            if not files.exists(_path(directory, digest)):
                exclusions = self.find(digest)
                if exclusions is not None:
                    contents[_path(directory, digest)] = exclusions.hashes.astype("<i8").tobytes()
        return contents
