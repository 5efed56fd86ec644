"""What the compiler must know of a `Loader`'s run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from textmix.cache.read.splits import CacheVersion
from textmix.compiler.version_history import Join
from textmix.definitions import Provider
from textmix.readers.exclusions import Exclusions


@dataclasses.dataclass(frozen=True)
class RunChanges:
    """What a `Loader`'s run has taken in up to some step, and how this host runs it.

    Attributes:
      host_lanes: How many lanes the host runs.
      first_versions: For each cached task that has joined the run, the version that it began with,
      joins: and the later ones.
      exclusions: The list of each task that has one. With None, each has its own.
      counted: The stages of each mixture whose rates functions gave, as the run has them.
      steered: Rates that replace the mixture's. Their tasks become members of the root.
      queues: The name of the queue at each place of the tree, where an edit has fixed it.
      raised_caps: The fractional caps of each task that edits have raised.
    """

    host_lanes: int = 1
    first_versions: Mapping[str, CacheVersion] = dataclasses.field(default_factory=dict)
    joins: Mapping[str, Sequence[Join]] = dataclasses.field(default_factory=dict)
    exclusions: Mapping[str, Exclusions] | None = None
    counted: Mapping[str, Sequence[Any]] = dataclasses.field(default_factory=dict)
    steered: Mapping[Provider, float] = dataclasses.field(default_factory=dict)
    queues: Mapping[str, str] = dataclasses.field(default_factory=dict)
    raised_caps: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
