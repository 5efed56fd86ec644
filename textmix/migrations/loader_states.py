"""Reads the states that a `Loader` saved in formats 1 and 2."""

import base64
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from textmix import fingerprints
from textmix.core.errors import TextmixError
from textmix.engine.engine import Engine
from textmix.migrations import format3
from textmix.migrations.nested_states import GOES_BACK, before, rewound
from textmix.readers.queues import Progress
from textmix.readers.reader import Bookmark
from textmix.schedule import states
from textmix.schedule.states import LaneState

# The defaults of those releases. They go on, so that a half-trained model's inputs do not change.
OLD_DEFAULTS = {"bos_id": 0, "overflow": "truncate"}
_COUNT_NAMES = (
    *("examples", "tokens", "tokens_cut", "filtered", "malformed", "overlong", "read", "passes"),
    *("filled", "room", "rows", "without_loss"),
)
_TASK_KEYS = ("data of ", "preprocessors of ", "features of ", "lengths of ", "fields of ")


def _exact_progress(position: Sequence[Any], counts: dict[str, int]) -> Progress:
    """Reads a task position of format 2, and corrects the count of the tokens given.

    That format counted all of a document's tokens together, with its last piece.
    """
    state, number, first_missing, later_bits, given_parts = position
    bits = np.unpackbits(np.frombuffer(base64.b64decode(later_bits), np.uint8))
    given_later = set((first_missing + np.flatnonzero(bits)).tolist())

    parts = []
    begun = sorted({part[0] for part in given_parts})
    for example in begun:
        own = [part for part in given_parts if part[0] == example]
        length = own[0][3]
        starts = [0, *(stop for _, _, stop, _ in own)]
        stops = [*(start for _, start, _, _ in own), length]
        gaps = [[example, a, b] for a, b in zip(starts, stops, strict=True) if a < b]
        parts += gaps

        missing = sum(stop - start for _, start, stop in gaps)
        was_counted = own[-1][2] == length
        counts["tokens"] = counts.get("tokens", 0) + (0 if was_counted else length) - missing

    following = max([first_missing - 1, *given_later, *begun]) + 1
    waiting = sorted(set(range(first_missing, following)) - given_later - set(begun))
    return Progress(Bookmark(state, number), following, waiting, parts)


def _loader_lane(old: Mapping[str, Any], engine: Engine, row_slots: int) -> LaneState:
    counts = {
        name: dict(zip(_COUNT_NAMES, row, strict=False)) for name, row in old["counts"].items()
    }
    lane = states.blank()
    if "tasks" not in old:
        lane["tasks"] = rewound(engine, before(old["position"]))["tasks"]

    revised = {leaf.name for leaf in engine.leaves if leaf.is_revised}
    for name, position in old.get("tasks", {}).items():
        if name in revised:
            progress = Progress(Bookmark(*position[:2]), position[1])
        else:
            progress = _exact_progress(position, counts.setdefault(name, {}))
        lane["tasks"][name] = states.task_state(progress, {})

    totals = {key: sum(each.get(key, 0) for each in counts.values()) for key in _COUNT_NAMES}
    lane["filled"] = totals["filled"] if totals["room"] else totals["rows"]
    lane["room"] = (totals["room"] or totals["rows"]) * row_slots // max(totals["rows"], 1)
    for name, task_counts in counts.items():
        task = lane["tasks"].setdefault(name, states.task_state(Progress(), {}))
        task["counts"] = {
            key: n for key, n in task_counts.items() if n and key in states.COUNT_NAMES
        }
    return lane


def _mixture(summary: Any) -> dict[str, Any]:
    if isinstance(summary, Mapping):
        return dict(summary)
    unit, stops_on_empty, points, names, shares = summary  # Format 1 held shares in a list.
    stages = [
        [point, {name: share for name, share in zip(names, row, strict=True) if share}]
        for point, row in zip(points, shares, strict=True)
    ]
    return {"unit": unit, "stop_on_empty": stops_on_empty, "stages": stages}


def converter_digest(converter: Any, is_ready: bool) -> str | None:
    """Returns what an earlier release would have saved of a converter."""
    if converter is None:
        return None
    old = copy.copy(converter)
    old._bos_id = converter.bos_id
    if old._packing and old._packing.overflow == "truncate":
        old._packing = dataclasses.replace(old._packing, overflow=None)

    names = ("_pack", "_packing", "_bos_id", "_loss_on_targets_only", "_mask_id")
    options = {name: getattr(old, name) for name in names if hasattr(old, name)}
    return f"{type(old).__name__} {fingerprints.digest(options if is_ready else old)[:8]}"


class OldSave:
    """The states that the hosts of a `Loader` saved at one step, in format 1 or 2.

    Attributes:
      version, step: Their format, and their step.
      settings: The arguments that never change in a run. The converter is a `converter_digest`.
      converter: The converter's arguments, if the state has them.
      declared: The mixture and the shapes.
      rates: Those of `set_rates`, if they hold.
      since_format: That of the state in which its run began.
      orders: What fixes the order of each task. Format 1 has none, as they follow from the rates.
      fingerprints: Those of its tasks.
    """

    def __init__(self, saved: Sequence[Mapping[str, Any]]):
        first = saved[0]
        outlines = [
            [state["settings"], [{**phase, "lanes": None} for phase in state.get("phases", ())]]
            for state in saved
        ]
        if any(outline != outlines[0] for outline in outlines):
            raise TextmixError(
                "The hosts' states are not of one run. Every host must have the same arguments "
                "and data, and must call set_rates at the same step, with the same rates."
            )

        self.version: int = first["format_version"]
        self.step: int = first["step"]
        self._lanes = {int(n): lane for state in saved for n, lane in state["lanes"].items()}
        old = first["settings"]
        fixed = (
            "split",
            "shuffle",
            "seed",
            "num_epochs",
            "lanes",
            "use_cached",
            "feature_converter",
        )
        self.settings = {key: old[key] for key in fixed}
        self.converter = first.get("converter")
        of_tasks = {key: old[key] for key in old if key.startswith(_TASK_KEYS)}
        self.fingerprints = format3.task_fingerprints(of_tasks)

        mixtures = {
            key.removeprefix("rates of "): key for key in old if key.startswith("rates of ")
        }
        self.declared = {
            "name": old["name"],
            "mixtures": {name: _mixture(old[key]) for name, key in mixtures.items()},
            "batch_size": old["batch_size"],
            "sequence_length": old["sequence_length"],
            "exclude": {},
        }

        self.since_format: int = first.get("order_version", 1)
        self.orders = {
            name: format3.order_of(self.since_format, self.settings, *saved_order)
            for name, saved_order in first.get("orders", {}).items()
        }

        begun = [phase for phase in first.get("phases", ()) if phase["step"] <= self.step]
        phase: Any = (
            begun[-1] if begun else {"step": 0, "row_slots": 0, "rates": None, "definition": None}
        )
        self.rates = None if phase["definition"] else phase["rates"]
        rows = (phase["definition"] or old)["batch_size"] // old["lanes"]
        self._row_slots = phase["row_slots"] + (self.step - phase["step"]) * rows

    def lanes(self, engine: Engine) -> dict[int, LaneState]:
        """Returns the state of each saved lane. The engine is that of `declared`."""
        is_exact = all("tasks" in lane for lane in self._lanes.values())
        going_back = [leaf.name for leaf in engine.leaves if leaf.is_revised or not is_exact]
        if going_back and self.step:
            logging.warning(GOES_BACK, engine.label, f"The tasks {going_back} start")

        migrated = {}
        for number, old in self._lanes.items():
            migrated[number] = _loader_lane(old, engine, self._row_slots)
            migrated[number]["steered"] = self.rates is not None
        return migrated
