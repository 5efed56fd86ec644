"""Finds the epoch at whose end all lanes go over to a newer version of a task's cache.

Lanes do not end an epoch at the same step. With three lanes, a version may join here:

    lane 0    epoch 0 ---------|-x------- epoch 1 -------|  the new version
    lane 1    epoch 0 -----------x-|----- epoch 1 -------|  the new version
    lane 2    epoch 0 -----------x---|--- epoch 1 -------|  the new version

Lane 0 has begun its share of the old version's epoch 1, so the others must give theirs too.
Otherwise some documents would come once more than the rest, and others once less.
"""

from collections.abc import Collection

from absl import logging

from textmix.core.blocks import EPOCH
from textmix.core.shards import ShardInfo
from textmix.core.streams import Cursor
from textmix.engine.engine import Engine
from textmix.loader import tracing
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


def epochs(
    timeline: Timeline, step: int, lane_states: LaneStates, tasks: Collection[str]
) -> dict[str, int]:
    """Returns `Phase.join_epochs` for newer versions of some tasks. Every host finds the same.

    Args:
      timeline: The run without those versions. Its last phase holds at the step.
      step, lane_states: Where they join, and the lanes that are known there.
      tasks: Their names.
    """
    phase = timeline.log.phases[-1]
    engine = timeline.run.engine(phase)
    tracing.refuse_untraceable(engine, "A change in mid-run")
    leaves = {queue: leaf for queue, leaf in enumerate(engine.leaves) if leaf.task in tasks}

    latest = dict(phase.join_epochs)
    for number, state in _of_all_lanes(timeline, step, lane_states).items():
        lane = ShardInfo(number, timeline.run.lanes)
        for queue, leaf in leaves.items():
            if leaf.name in state["tasks"]:
                progress = states.progress_of(state["tasks"][leaf.name])
                epoch = _next_epoch(engine, queue, lane, progress)
                latest[leaf.name] = max(epoch, latest.get(leaf.name, 0))
    return latest
