"""Takes in a newer version of a task's cache, at a restore.

What it adds joins at once, and what it lacks leaves at once. After that epoch it is read whole.
But lanes do not end an epoch at the same step. With three lanes, a version may join here:

    lane 0    epoch 0 ---------|-x------- epoch 1 -------|  the new version
    lane 1    epoch 0 -----------x-|----- epoch 1 -------|  the new version
    lane 2    epoch 0 -----------x---|--- epoch 1 -------|  the new version

Lane 0 has begun its share of the old version's epoch 1, so the others must give theirs too.
Otherwise some documents would come once more than the rest, and others once less.
"""

from collections.abc import Collection
from typing import Any

from absl import logging

from textmix.cache.read.splits import MissingVersion
from textmix.cache.read.version_differences import VersionChange
from textmix.compiler.version_changes import VersionedLeaf
from textmix.core.blocks import EPOCH
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.core.streams import Cursor
from textmix.engine.engine import Engine
from textmix.loader import tracing
from textmix.loader.log import Phase
from textmix.loader.runs import Run
from textmix.loader.timelines import LaneStates, Timeline
from textmix.readers.queues import Progress
from textmix.schedule import states


def _next_epoch(engine: Engine, queue: int, lane: ShardInfo, progress: Progress) -> int:
    """Returns the epoch of the example that a lane would draw next, or its last if it has ended."""
    plan = engine.reader(queue, lane, lengths_only=True).plan
    cursor = Cursor(plan.open, [progress.bookmark.state, progress.drawn_since_bookmark])
    if cursor.ready():
        return int(cursor.peek(1).meta[0, EPOCH])
    return (engine.leaves[queue].last_epoch or 1) - 1


def _of_all_lanes(timeline: Timeline, step: int, known: LaneStates) -> LaneStates:
    lacking = [lane for lane in range(timeline.run.lanes) if lane not in known]
    if not lacking:
        return known
    logging.warning(
        "Taking in a newer version of a cache needs all lanes, and this state lacks %d. So this "
        "host schedules them again from the start, which may take as long as reading their data. "
        "To avoid that, pass the list of all hosts' states, or use save and restore.",
        len(lacking),
    )
    return {**known, **timeline.point_at(step, lacking).states()}


def _epochs(
    timeline: Timeline, step: int, lane_states: LaneStates, tasks: Collection[str]
) -> dict[str, dict[str, int]]:
    """Returns `Join.epochs` for each of some tasks. Every host finds the same."""
    engine = timeline.run.engine(timeline.log.phases[-1])
    tracing.refuse_untraceable(engine, "A change in mid-run")
    leaves = {queue: leaf for queue, leaf in enumerate(engine.leaves) if leaf.task in tasks}

    by_task: dict[str, dict[str, int]] = {task: {} for task in tasks}
    for number, state in _of_all_lanes(timeline, step, lane_states).items():
        lane = ShardInfo(number, timeline.run.lanes)
        for queue, leaf in leaves.items():
            if leaf.name in state["tasks"]:
                progress = states.progress_of(state["tasks"][leaf.name])
                epoch = _next_epoch(engine, queue, lane, progress)
                by_task[leaf.task][leaf.name] = max(epoch, by_task[leaf.task].get(leaf.name, 0))
    return by_task


def _check(run: Run, before: Phase, after: Phase, change: VersionChange) -> None:
    """Raises if a document that should stay out would come."""
    name = change.task.name
    leaves = [leaf for leaf in run.engine(after).leaves if leaf.task == name]
    if change.gone and any(leaf.joins_documents for leaf in leaves):
        raise TextmixError(
            f"The run cannot go on: {change}. But a step after the cache joins documents or works "
            "on a tf.data.Dataset, so those that are gone cannot leave. Add the task again under a "
            "new name, or restore without allow_changes."
        )

    if name in after.exclude:
        earlier = run.lists.find(before.exclude[name]) if name in before.exclude else None
        change.check_list(earlier, run.lists.of_tasks({name: after.exclude[name]})[name])


def newer_versions(
    timeline: Timeline,
    step: int,
    lane_states: LaneStates,
    before: Phase,
    changes: Collection[VersionChange],
) -> dict[str, Any]:
    """Returns the `joins` of a change that takes in some versions.

    Args:
      timeline: The run without those versions. Its last phase holds at the step.
      step, lane_states: Where they join, and the lanes that are known there.
      before: The phase in which the run was saved.
      changes: From the versions in use to those.
    """
    for change in changes:
        _check(timeline.run, before, timeline.log.phases[-1], change)
    epochs = _epochs(timeline, step, lane_states, [change.task.name for change in changes])
    return {
        change.task.name: {
            "version": change.new.version,
            "data": change.new.identity(),
            "epochs": epochs[change.task.name],
        }
        for change in changes
    }


def _differs_by_document(leaf: VersionedLeaf) -> bool:
    try:
        return not leaf.joins_documents and leaf.history.differs_by_document()
    except MissingVersion:  # The run has left it behind.
        return False


def corrections(timeline: Timeline, step: int, lane_states: LaneStates) -> dict[str, Any]:
    """Returns the `joins` that take in again, by document, what format 3 took in by file.

    It has none for a task whose lanes have passed that epoch, or where both ways agree.
    """
    phase = timeline.log.phases[-1]
    leaves = timeline.run.engine(phase).leaves
    tasks = {
        leaf.task
        for leaf in leaves
        if isinstance(leaf, VersionedLeaf) and _differs_by_document(leaf)
    }
    epochs = _epochs(timeline, step, lane_states, tasks) if tasks else {}

    joins = {}
    for task, by_queue in sorted(epochs.items()):
        last = phase.joins[task][-1]
        if any(epoch <= last.epochs.get(queue, 0) for queue, epoch in by_queue.items()):
            joins[task] = {"version": last.version, "data": last.data, "epochs": by_queue}
    return joins
