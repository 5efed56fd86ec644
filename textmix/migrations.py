"""Turns states of formats 1 and 2 into format 3. No other module knows their layout.

Those formats nested one state in another, once for each stream between a task and a batch:

    a cursor on a stream    [the stream's state before a block, the examples taken since]
    packing or padding      [a cursor, a number]
    a mixture               [the amount given, a window, [[a cursor, credit, live] for each member]]
    a task in a Loader      [the number of its next example, its state], from format 2 on

Only the tasks' own states still mean something. A `Loader` of format 2 also noted which examples
each task had given, and continues exactly from those. Every other state goes back to the start of
the blocks that it was in, so it repeats some examples and loses none.
"""

import base64
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from textmix import fingerprints
from textmix.core import specs
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.steps import StreamTransform
from textmix.core.streams import Opener, State, Stream
from textmix.readers.plans import Plan
from textmix.readers.queues import Progress
from textmix.readers.reader import Bookmark
from textmix.schedule import states
from textmix.schedule.mixing import NOBODY
from textmix.schedule.options import splits
from textmix.schedule.states import LaneState
from textmix.schedule.tree import Node

Recipe = Any  # A `converters.recipes.Recipe`, which calls this module.

# The defaults of those releases. They go on, so that a half-trained model's inputs do not change.
OLD_DEFAULTS = {"bos_id": 0, "overflow": "truncate"}
_COUNT_NAMES = (
    *("examples", "tokens", "tokens_cut", "filtered", "malformed", "overlong", "read", "passes"),
    *("filled", "room", "rows", "without_loss"),
)
_TASK_KEYS = ("data of ", "preprocessors of ", "features of ", "lengths of ", "fields of ")
_GOES_BACK = (
    "%sthis state is from an earlier textmix. %s about one mixing and packing window back, so "
    "some examples come again. None is lost."
)


def _before(cursor: State) -> State:
    return cursor[0] if cursor else None


def _unnumbered(state: State) -> State:
    is_numbered = isinstance(state, list) and len(state) == 2 and type(state[0]) is int
    return state[1] if is_numbered else state


def _at_last_snapshot(state: State) -> State:
    """Takes the state of a user's dataset back to where its own streams' states were saved."""
    if not state or len(state) != 2:  # The dataset is a mixture's own, with nothing added.
        return state
    _, saved_at, snapshot = _before(state[0]) or (0, 0, None)
    return [[[saved_at, saved_at, snapshot], 0], state[1]]


def _task_progress(recipe: Recipe, queue: int, cursor: State) -> Progress:
    feed = recipe.feeds[queue]
    state = _unnumbered(_before(cursor))
    if feed.holds_schedule:
        return Progress(Bookmark(_at_last_snapshot(state)))

    packing = recipe.layout.packing
    counted_examples = not feed.is_revised and not (packing and splits(packing))
    return Progress(Bookmark(state), cursor[1] if cursor and counted_examples else 0)


def _descend(recipe: Recipe, node: Node, path: str, cursor: State, lane: LaneState) -> None:
    """Enters into a lane's state what a cursor on a task or a mixture says."""
    if node.queue != NOBODY:
        progress = _task_progress(recipe, node.queue, cursor)
        lane["tasks"][recipe.feeds[node.queue].name] = states.task_state(progress, {})
        return
    if not _before(cursor):
        return

    amount, _, saved_members = _before(cursor)
    lane["given"][path] = int(amount)
    lane["units"][path] = node.unit
    mixed = {name for rates in node.stages.values() for name in rates}
    members = [member for member in node.members if member.name in mixed]
    for member, (member_cursor, *_) in zip(members, saved_members, strict=True):
        _descend(recipe, member, f"{path}/{member.name}".lstrip("/"), member_cursor, lane)


def _rewound(recipe: Recipe, state: State) -> LaneState:
    """Returns the lane that goes on from the state of its old packer, or else of its mixer."""
    cursor = [state, 0]
    layout = recipe.layout
    pads_others = layout.lays_out and any(step.name == "pad" for step in recipe.after)
    for _ in range(bool(layout.room) + pads_others):
        cursor = _before(_before(cursor))

    root = recipe.root.members[0] if recipe.root.is_one_task else recipe.root
    lane = states.blank()
    _descend(recipe, root, "", cursor, lane)
    return lane


def lane_state(state: State, recipe: Recipe) -> LaneState:
    """Returns the state of a recipe's stream, which may be None or of an earlier format."""
    if isinstance(state, Mapping):
        return dict(state)
    if state is None:
        return states.blank()
    logging.warning(_GOES_BACK, recipe.label, "The rows start")
    return _rewound(recipe, state)


def unnumbering(opener: Opener) -> Opener:
    """Lets a task's plan open the states that a `Loader` of format 2 left inside a snapshot."""
    return lambda state: opener(_unnumbered(state))


def continued_iterator(plan: Plan, version: int, state: State) -> Plan:
    """Returns the plan that goes on from an iterator that `tf.train.Checkpoint` saved.

    The plan's `start` must take `{"format": version, "within": state}`.
    """
    for stage in reversed([step for step in plan.steps if isinstance(step, StreamTransform)]):
        cursor = state if stage.name == "batch" else _before(state)
        state = _before(cursor)
    marked = {"format": version, "within": state}

    def start(later_state: State) -> Stream:
        if later_state is None:  # An empty block has the later stages remember the state.
            yield Block.of(specs.empty(plan.schema.spec)), marked
        yield from plan.start(later_state or marked)

    return dataclasses.replace(plan, start=start)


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


def _loader_lane(old: Mapping[str, Any], recipe: Recipe, row_slots: int) -> LaneState:
    counts = {
        name: dict(zip(_COUNT_NAMES, row, strict=False)) for name, row in old["counts"].items()
    }
    lane = states.blank()
    if "tasks" not in old:
        lane["tasks"] = _rewound(recipe, _before(old["position"]))["tasks"]

    revised = {feed.name for feed in recipe.feeds if feed.is_revised}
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
      order: The version of the order that its tasks follow.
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
        self.fingerprints = {key: old[key] for key in old if key.startswith(_TASK_KEYS)}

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

        self.order: int = first.get("order_version", 1)
        self.orders = {
            name: {"seed": seed, "share": share, "buffer": buffer, "version": self.order}
            for name, (seed, share, buffer) in first.get("orders", {}).items()
        }

        begun = [phase for phase in first.get("phases", ()) if phase["step"] <= self.step]
        phase: Any = (
            begun[-1] if begun else {"step": 0, "row_slots": 0, "rates": None, "definition": None}
        )
        self.rates = None if phase["definition"] else phase["rates"]
        rows = (phase["definition"] or old)["batch_size"] // old["lanes"]
        self._row_slots = phase["row_slots"] + (self.step - phase["step"]) * rows

    def lanes(self, recipe: Recipe) -> dict[int, LaneState]:
        """Returns the state of each saved lane. The recipe is that of `declared`."""
        is_exact = all("tasks" in lane for lane in self._lanes.values())
        going_back = [feed.name for feed in recipe.feeds if feed.is_revised or not is_exact]
        if going_back and self.step:
            logging.warning(_GOES_BACK, recipe.label, f"The tasks {going_back} start")

        migrated = {}
        for number, old in self._lanes.items():
            migrated[number] = _loader_lane(old, recipe, self._row_slots)
            migrated[number]["steered"] = self.rates is not None
        return migrated
