"""Tells a run that 0.2.0 saved which of its data is now corrected, and keeps it from losing any."""

import contextlib
from collections.abc import Iterator

from absl import logging

from textmix import files
from textmix.core.blocks import Count
from textmix.core.errors import TextmixError, task_label
from textmix.core.functions import unwrapped
from textmix.core.shards import ShardInfo
from textmix.definitions import TaskDefinition, tasks_of
from textmix.engine.engine import Engine
from textmix.engine.leaves import Leaf
from textmix.guards import stored_ids
from textmix.loader.runs import Run
from textmix.loader.timelines import LaneStates
from textmix.migrations.nested_states import GOES_BACK
from textmix.preprocessors.conversations.chat import chat
from textmix.preprocessors.conversations.completion import completion
from textmix.preprocessors.conversations.preference import preference
from textmix.readers.queues import Progress
from textmix.readers.reader import SpareToken
from textmix.schedule import states
from textmix.sources.tokens import TokenSource


def _reasons(run: Run, engine: Engine, leaf: Leaf, task: TaskDefinition) -> Iterator[str]:
    source = task.source
    if isinstance(source._innermost, TokenSource) and not run.arguments.use_cached:
        with files.pinned(run.resources.listed):
            revision, reason = source._revision(run.arguments.split)
        if revision > 1:
            yield reason
    if stored_ids.asks_for_eos_in_rows(task, len(task.preprocessors)):
        yield stored_ids.NO_EOS_IN_ROWS
    if stored_ids.appends_eos_to_a_column(task):
        yield "ids that end in EOS get no second EOS"
    if engine.spare_token_of(leaf) is not SpareToken.SPLIT:
        yield "a stored row with one token to spare fills one row"
    if any(step in _applied(run, task) for step in (chat, completion, preference)):
        yield "messages as JSON text, transcripts, equal pairs and stops of plain text are mended"


def _applied(run: Run, task: TaskDefinition) -> list[object]:
    first = task._cache_index if run.arguments.use_cached else 0
    return list(map(unwrapped, task.preprocessors[first:]))


def _has_filtered(leaf: Leaf, lane: ShardInfo, progress: Progress) -> bool:
    """Says whether a step drops one of the examples between a bookmark and the next to draw."""
    left = progress.drawn_since_bookmark
    with contextlib.suppress(TextmixError):  # The run will report a bad record.
        for block, _ in leaf.examples(lane).open(progress.bookmark.state):
            owners, _, kinds, _ = block.tally.T
            if ((kinds == Count.FILTERED) & (owners < left)).any():
                return True
            left -= len(block)
            if left <= 0:
                break
    return False


def continued(run: Run, engine: Engine, saved_lanes: LaneStates) -> LaneStates:
    """Logs the corrections, and returns the lanes from which the run goes on.

    A state counts examples from a bookmark. If an equal pair among them is now dropped, that count
    would pass over other pairs, so the task goes back to its bookmark.
    """
    tasks = {task.name: task for task in tasks_of(run.provider) if isinstance(task, TaskDefinition)}
    lanes = dict(saved_lanes)
    for leaf in (leaf for leaf in engine.leaves if leaf.task in tasks):
        task = tasks[leaf.task]
        label = task_label(task.name, run.arguments.split)
        for reason in _reasons(run, engine, leaf, task):
            logging.warning("%swhere the data calls for it, %s.", label, reason)

        for number, lane in saved_lanes.items() if preference in _applied(run, task) else ():
            saved_task = lane["tasks"].get(leaf.name)
            progress = states.progress_of(saved_task)
            if progress.end or not _has_filtered(leaf, ShardInfo(number, run.lanes), progress):
                continue
            logging.warning(GOES_BACK, label, "The task starts")
            rewound = Progress(progress.bookmark, progress.bookmark.number)
            own = {leaf.name: states.task_state(rewound, saved_task["counts"])}
            lanes[number] = states.given_back(lanes[number]) | {
                "tasks": lanes[number]["tasks"] | own
            }
    return lanes
