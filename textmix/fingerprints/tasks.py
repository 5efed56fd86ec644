"""What a loader's state records of its tasks and mixtures, to see that they have not changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True)
class TaskFingerprint:
    """All that decides a task's examples. A part is None if it is unknown, or does not apply.

    Attributes:
      data, preprocessors, features: Digests of those.
      own_method: A digest of the `get_dataset` of a subclass.
      data_files: The number of its files, and their size.
      version: The version of its cache with which the run began.
      fields: The fields that are parsed. They fill the shuffle's pools, and so decide the order.
      lengths: The run's, if they decide how many examples a record gives.
      exclusions: A digest of its list, if a step drops those documents. Such a list cannot change.
      subset: A digest of its definition, if it is a subset.
    """

    data: str | None = None
    preprocessors: str | None = None
    features: str | None = None
    own_method: str | None = None
    data_files: Sequence[int] | None = None
    version: str | None = None
    fields: Sequence[str] | None = None
    lengths: Mapping[str, Any] | None = None
    exclusions: str | None = None
    subset: str | None = None

    def parts(self) -> dict[str, Any]:
        """Returns those that are known, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}


def joined(
    first: Mapping[str, TaskFingerprint], second: Mapping[str, TaskFingerprint]
) -> dict[str, TaskFingerprint]:
    """Returns the fingerprints of both. Where both know a part of a task, the second counts."""
    by_task = dict(first)
    for task, fingerprint in second.items():
        if task in first and first[task] != fingerprint:
            fingerprint = dataclasses.replace(first[task], **fingerprint.parts())
        by_task[task] = fingerprint
    return by_task


@dataclasses.dataclass(frozen=True)
class Fingerprints:
    """Those of some tasks, and the unit, stages and caps of the mixtures that hold them."""

    tasks: Mapping[str, TaskFingerprint] = dataclasses.field(default_factory=dict)
    mixtures: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_all(cls, parts: Sequence[Fingerprints]) -> Fingerprints:
        """Puts some together. Where two know the same thing, the later counts."""
        tasks: dict[str, TaskFingerprint] = {}
        mixtures: dict[str, Mapping[str, Any]] = {}
        for part in parts:
            known = {task: tasks[task] for task in part.tasks if task in tasks}
            tasks |= joined(known, part.tasks)
            mixtures |= part.mixtures
        return cls(tasks, mixtures)
