"""A lane's position as plain JSON data, and back. docs/architecture.md shows a whole state."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core import pieces
from textmix.core.blocks import Count
from textmix.readers.queues import Progress, Queue
from textmix.readers.reader import Bookmark
from textmix.schedule import lanes, packing
from textmix.schedule.lanes import Lane, Position
from textmix.schedule.mixing import ROOT

LaneState = dict[str, Any]

# In the order of the columns of `Position.counts`.
COUNT_NAMES = (*(kind.name.lower() for kind in Count), "examples", "tokens")


def task_state(progress: Progress, counts: Mapping[str, int]) -> dict[str, Any]:
    """Returns what a lane's state says of one task. Only the task's plan can read the bookmark."""
    state = {
        "bookmark": json.dumps(progress.bookmark.state, separators=(",", ":"), default=int),
        "bookmark_at": progress.bookmark.number,
        "next": progress.next,
        "waiting": list(progress.waiting),
        "parts": [list(part) for part in progress.parts],
        "counts": {name: count for name, count in counts.items() if count},
    }
    return state | {"end": list(progress.end)} if progress.end else state


def progress_of(task: Mapping[str, Any] | None) -> Progress:
    """Undoes `task_state`. A task with no state has given nothing."""
    if task is None:
        return Progress()
    bookmark = Bookmark(json.loads(task["bookmark"]), task["bookmark_at"])
    return Progress(bookmark, task["next"], task["waiting"], task["parts"], task.get("end", ()))


def _progresses(position: Position) -> list[Progress]:
    pools = lanes.pooled_by_queue(position.pool, position.members, len(position.queues))
    return [queue.progress(pool) for queue, pool in zip(position.queues, pools, strict=True)]


def counts_of(lane: Lane, position: Position) -> dict[str, dict[str, int]]:
    """Returns the counts of every task that the lane has read, by its name in the state."""
    counts = {name: task["counts"] for name, task in position.absent.items()}
    for name, row in zip(lane.names, position.counts.tolist(), strict=True):
        counts[name] = dict(zip(COUNT_NAMES, row, strict=True))
    return counts


def save(lane: Lane, position: Position) -> LaneState:
    counts = counts_of(lane, position)
    tasks = dict(position.absent)
    for name, progress in zip(lane.names, _progresses(position), strict=True):
        if progress != Progress(waiting=[], parts=[]) or any(counts[name].values()):
            tasks[name] = task_state(progress, counts[name])

    tree = lane.tree
    members = position.members
    pool = np.concatenate([position.pool[:, pieces.MEMBER], position.redraws])
    given = {index: int(members["given"][index]) for index in tree.mixtures}
    steps = {tree.paths[index]: given.pop(index) for index in tree.stepped}
    state = {
        "tasks": dict(sorted(tasks.items())),
        "owed": dict(zip(tree.paths[1:], members["owed"][1:].tolist(), strict=True)),
        "spent": [tree.paths[index] for index in np.flatnonzero(members["is_spent"])],
        "given": {tree.paths[index]: amount for index, amount in given.items()},
        "units": {tree.paths[index]: tree.nodes[index].unit for index in tree.mixtures},
        "steered": position.steered is not None,
        "pool": pool.tolist(),  # The member that each piece is from.
        "filled": position.filled,
        "room": position.room,
    }
    return state | {"stage_steps": steps} if steps else state


def given_back(state: LaneState) -> LaneState:
    """Returns a state whose pool has gone back to the tasks, so that a change holds at once."""
    return {**state, "pool": [], "spent": []}


def _given(lane: Lane, state: LaneState, mixture: int, step: int) -> int:
    """Returns how far a mixture has come. With another unit than before, its tasks' counts tell."""
    path = lane.tree.paths[mixture]
    node = lane.tree.nodes[mixture]
    if node.counts_steps:
        # A stage begins before its step if the tasks of the one before have run out.
        reached = max(state.get("stage_steps", {}).get(path, 0), step)
        return max(point for point in node.stages if point <= reached)

    unit = node.unit
    if state["units"].get(path) == unit and path in state["given"]:
        return state["given"][path]

    names: Any = state["tasks"]  # The whole mixture counts the tasks that it has lost, too.
    if mixture != ROOT:
        below = zip(lane.tree.paths, lane.tree.nodes, strict=True)
        queues = {node.queue for at, node in below if at.startswith(f"{path}/")}
        names = {name for queue, name in enumerate(lane.names) if queue in queues}
    return sum(
        task["counts"].get(unit, 0) for name, task in state["tasks"].items() if name in names
    )


def _members(
    lane: Lane, state: LaneState, steered: Mapping[str, float] | None, step: int
) -> np.ndarray:
    tree = lane.tree
    members = tree.blank_members.copy()
    spent = set(state["spent"])
    members["is_spent"] = [path in spent for path in tree.paths]
    members["owed"] = [state["owed"].get(path, 0) for path in tree.paths]

    for mixture in tree.mixtures:
        members["given"][mixture] = _given(lane, state, mixture, step)
        tree.enter_stage(members, mixture, lane.count, steered if mixture == ROOT else None)
        if state["units"].get(tree.paths[mixture]) != tree.nodes[mixture].unit:
            tree.stagger(members, mixture, lane.index)  # It is new, or its accounts mean nothing.
    return members


def blank() -> LaneState:
    """Returns the state of a lane that has given nothing."""
    return {
        "tasks": {},
        "owed": {},
        "spent": [],
        "given": {},
        "units": {},
        "steered": False,
        "pool": [],
        "filled": 0,
        "room": 0,
    }


def resume(
    lane: Lane,
    state: LaneState,
    steered: Mapping[str, float] | None = None,
    earlier: Sequence[Queue] = (),
    step: int = 0,
) -> Position:
    """Returns the position of a state. It reads nothing.

    Args:
      lane: The lane that goes on. Its mixture and shapes may differ if the pool is empty.
      state: From `save`.
      steered: The last rates that were set in mid-run. The state says whether they still hold.
      earlier: The queues from which the state was saved. Those with the same reader are reused.
      step: The run's, for stages that an edit has put before it.
    """
    steered = steered if state["steered"] else None
    reusable = {id(queue.reader): queue for queue in earlier}
    queues = []
    counts = np.zeros((len(lane.names), packing.COUNT_COLUMNS), np.int64)
    for index, (name, reader) in enumerate(zip(lane.names, lane.readers, strict=True)):
        task = state["tasks"].get(name)
        if id(reader) in reusable:
            queues.append(reusable[id(reader)].rewound(progress_of(task)))
        else:
            queues.append(Queue.resume(reader, progress_of(task)))
        if task is not None:
            counts[index] = [task["counts"].get(key, 0) for key in COUNT_NAMES]

    names = set(lane.names)
    return Position(
        queues=tuple(queues),
        pool=np.zeros((0, pieces.SIZE + len(lane.room)), np.int64),
        members=_members(lane, state, steered, step),
        counts=counts,
        filled=state["filled"],
        room=state["room"],
        steered=steered,
        redraws=np.array(state["pool"], np.int64),
        absent={name: task for name, task in state["tasks"].items() if name not in names},
    )
