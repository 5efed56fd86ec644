"""Finds where the streams of formats 1 and 2 were.

Those formats nested one state in another, once for each stream between a task and a batch:

    a cursor on a stream    [the stream's state before a block, the examples taken since]
    packing or padding      [a cursor, a number]
    a mixture               [the amount given, a window, [[a cursor, credit, live] for each member]]
    a task in a Loader      [the number of its next example, its state], from format 2 on

Only the tasks' own states still mean something. A `Loader` of format 2 also noted which examples
each task had given, and continues exactly from those. Every other state goes back to the start of
the blocks that it was in, so it repeats some examples and loses none.
"""

import dataclasses
from collections.abc import Callable, Mapping

from absl import logging

from textmix.core import specs
from textmix.core.blocks import Block
from textmix.core.steps import StreamTransform
from textmix.core.streams import Opener, State, Stream
from textmix.engine.engine import Engine
from textmix.readers.plans import Checkpoint, Plan
from textmix.readers.queues import Progress
from textmix.readers.reader import Bookmark
from textmix.schedule import states
from textmix.schedule.mixing import NOBODY
from textmix.schedule.options import splits
from textmix.schedule.states import LaneState
from textmix.schedule.tree import Node

GOES_BACK = (
    "%sthis state is from an earlier textmix. %s about one mixing and packing window back, so "
    "some examples come again. None is lost."
)


def before(cursor: State) -> State:
    return cursor[0] if cursor else None


def _unnumbered(state: State) -> State:
    is_numbered = isinstance(state, list) and len(state) == 2 and type(state[0]) is int
    return state[1] if is_numbered else state


def _at_last_snapshot(state: State) -> State:
    """Takes the state of a user's dataset back to where its own streams' states were saved."""
    if not state or len(state) != 2:  # The dataset is a mixture's own, with nothing added.
        return state
    _, saved_at, snapshot = before(state[0]) or (0, 0, None)
    return [[[saved_at, saved_at, snapshot], 0], state[1]]


def _task_progress(engine: Engine, queue: int, cursor: State) -> Progress:
    leaf = engine.leaves[queue]
    state = _unnumbered(before(cursor))
    if leaf.holds_schedule:
        return Progress(Bookmark(_at_last_snapshot(state)))

    packing = engine.layout.packing
    counted_examples = not leaf.is_revised and not (packing and splits(packing))
    return Progress(Bookmark(state), cursor[1] if cursor and counted_examples else 0)


def _descend(engine: Engine, node: Node, path: str, cursor: State, lane: LaneState) -> None:
    """Enters into a lane's state what a cursor on a task or a mixture says."""
    if node.queue != NOBODY:
        progress = _task_progress(engine, node.queue, cursor)
        lane["tasks"][engine.leaves[node.queue].name] = states.task_state(progress, {})
        return
    if not before(cursor):
        return

    amount, _, saved_members = before(cursor)
    lane["given"][path] = int(amount)
    lane["units"][path] = node.unit
    mixed = {name for rates in node.stages.values() for name in rates}
    members = [member for member in node.members if member.name in mixed]
    for member, (member_cursor, *_) in zip(members, saved_members, strict=True):
        _descend(engine, member, f"{path}/{member.name}".lstrip("/"), member_cursor, lane)


def rewound(engine: Engine, state: State) -> LaneState:
    """Returns the lane that goes on from the state of its old packer, or else of its mixer."""
    cursor = [state, 0]
    layout = engine.layout
    pads_others = layout.lays_out and any(step.name == "pad" for step in engine.after)
    for _ in range(bool(layout.room) + pads_others):
        cursor = before(before(cursor))

    root = engine.root.members[0] if engine.root.is_one_task else engine.root
    lane = states.blank()
    _descend(engine, root, "", cursor, lane)
    return lane


def accepting(start: Opener, engine: Engine) -> Opener:
    """Lets the stream of an engine's rows open the nested states too."""

    def open_any(state: State) -> Stream:
        if state is None or isinstance(state, Mapping):
            return start(state)
        logging.warning(GOES_BACK, engine.label, "The rows start")
        return start(rewound(engine, state))

    return open_any


def unnumbering(opener: Opener) -> Opener:
    """Lets a task's plan open the states that a `Loader` of format 2 left inside a snapshot."""
    return lambda state: opener(_unnumbered(state))


def _of_format3(start_of: Callable[[State], Opener]) -> Opener:
    """Returns a plan's start under format 3, which marked a state that it had migrated."""
    own = start_of({"since_format": 3})

    def start(state: State) -> Stream:
        if not isinstance(state, Mapping) or "format" not in state:
            yield from own(state)
            return
        for block, after in start_of({"since_format": state["format"]})(state["within"]):
            yield block, {"format": state["format"], "within": after}

    return start


def continued_iterator(
    plan: Plan, checkpoint: Checkpoint, start_of: Callable[[State], Opener]
) -> tuple[Plan, State]:
    """Like `Plan.restore`, for an iterator that began under formats 1 to 3.

    `start_of` gives the plan's start for an origin.
    """
    origin = checkpoint.origin or {"since_format": checkpoint.version}
    start = _of_format3(start_of) if origin["since_format"] == 3 else start_of(origin)
    if checkpoint.version >= 3 or checkpoint.state is None:
        return dataclasses.replace(plan, start=start, origin=origin), checkpoint.state

    state = checkpoint.state
    for later in reversed([step for step in plan.steps if isinstance(step, StreamTransform)]):
        cursor = state if later.name == "batch" else before(state)
        state = before(cursor)

    def start_there(later_state: State) -> Stream:
        if later_state is None:  # An empty block has the later transforms remember the state.
            yield Block.of(specs.empty(plan.schema.spec)), state
        yield from start(later_state or state)

    return dataclasses.replace(plan, start=start_there, origin=origin), None
