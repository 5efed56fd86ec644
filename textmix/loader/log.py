"""The log of a run: what it began with, and every change since. It can make any step again.

    {"step": 0, "name": "web", "mixtures": {...}, "batch_size": 8, "sequence_length": {...}}
    {"step": 50, "rates": {"code": 3.0, "news": 1.0}}
    {"step": 70, "skip": 100}
    {"step": 90, "is_edit": true, "batch_size": 16}

A change holds from its step on. Several may have the same step, and then apply in turn. An edit is
a change to the program or its data, which a restore took in.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from textmix.compiler.version_history import Join

Change = Mapping[str, Any]


def digest_of(value: Any) -> str:
    """Returns a digest of JSON data that does not depend on the order of any keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Phase:
    """The run as some first changes of its log leave it.

    Attributes:
      name: That of the task or mixture.
      mixtures: The unit and the stages of that mixture and of its sub-mixtures, by name.
      rates: The last ones that were set in mid-run, unless an edit of the mixture has ended them.
      exclude: The digest of each task's list of excluded documents.
      joins: For each task, the versions of its cache after the first. A change adds one.
      queues: The queues that an edit has left with another name than their place would give them.
      highest_caps: The highest `max_epochs` that each task has had. Without a cap, it is infinite.
      raised_caps: Those that were fractions, and were raised. See `readers.caps`.
      step: That of the last of those changes,
      index: its index in the log,
      digest: and a digest of them all.
    """

    name: str = ""
    mixtures: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    batch_size: int = 0
    sequence_length: Mapping[str, int] = dataclasses.field(default_factory=dict)
    rates: Mapping[str, float] | None = None
    exclude: Mapping[str, str] = dataclasses.field(default_factory=dict)
    joins: Mapping[str, Sequence[Join]] = dataclasses.field(default_factory=dict)
    queues: Mapping[str, str] = dataclasses.field(default_factory=dict)
    highest_caps: Mapping[str, float] = dataclasses.field(default_factory=dict)
    raised_caps: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    step: int = 0
    index: int = -1
    digest: str = ""

    def after(self, change: Change) -> Phase:
        fields = {key: value for key, value in change.items() if key not in ("skip", "is_edit")}
        fields["joins"] = dict(self.joins)
        for task, join in change.get("joins", {}).items():
            fields["joins"][task] = [*self.joins.get(task, ()), Join(**join)]
        digest = digest_of([self.digest, change])
        phase = dataclasses.replace(self, **fields, index=self.index + 1, digest=digest)
        return phase._with_caps_noted() if "mixtures" in change else phase

    def _with_caps_noted(self) -> Phase:
        caps = self.mixtures.get(self.name, {}).get("max_epochs", {})
        stages = [stage for mixture in self.mixtures.values() for stage in mixture["stages"]]
        highest_caps = dict(self.highest_caps)
        raised_caps = dict(self.raised_caps)
        for name in {self.name, *(member for _, rates in stages for member in rates)}:
            cap = caps.get(name, math.inf)
            highest = highest_caps.get(name, 0)
            if cap > highest and highest % 1:
                raised_caps[name] = [*raised_caps.get(name, ()), highest]
            highest_caps[name] = max(cap, highest)
        return dataclasses.replace(self, highest_caps=highest_caps, raised_caps=raised_caps)


@dataclasses.dataclass(frozen=True)
class Log:
    """The changes, and the phase after each."""

    changes: tuple[Change, ...]
    phases: tuple[Phase, ...]

    @classmethod
    def of(cls, changes: Sequence[Change]) -> Log:
        phases = [Phase()]
        for change in changes:
            phases.append(phases[-1].after(change))
        return cls(tuple(changes), tuple(phases[1:]))

    def following(self, phase: Phase) -> Phase | None:
        return self.phases[phase.index + 1] if phase.index + 1 < len(self.phases) else None

    def branched(self, phase: Phase, change: Change) -> Log:
        """Returns the log in which a change follows a phase, in place of any later ones.

        Later edits move up to its step, so that going back never brings back an excluded document.
        """
        kept = phase.index + 1
        edits = [later for later in self.changes[kept:] if later.get("is_edit")]
        added = [*({**edit, "step": change["step"]} for edit in edits), change]
        phases = list(self.phases[:kept])
        for entry in added:
            phases.append(phases[-1].after(entry))
        return Log((*self.changes[:kept], *added), tuple(phases))

    def leads_to(self, step: int, index: int, digest: str) -> bool:
        """Returns whether this run comes to a step in the phase with that index and digest."""
        if index >= len(self.phases) or self.phases[index].digest != digest:
            return False
        following = self.following(self.phases[index])
        return following is None or following.step >= step
