"""Refuses new rates that would not hold alike in all lanes, or would hold up a later stage."""

import math
from collections.abc import Collection, Iterator

from textmix.core.errors import TextmixError
from textmix.engine.engine import Engine
from textmix.loader.timelines import Point
from textmix.schedule.lanes import Position
from textmix.schedule.mixing import NEVER, NOBODY, ROOT
from textmix.schedule.tree import Node

_REMEDY = 'Give the mixture stage_unit="steps", with which all lanes change at the same batch'
_DEVIATIONS = 3


def _tasks_below(node: Node, engine: Engine) -> Iterator[str]:
    if node.queue != NOBODY:
        yield engine.leaves[node.queue].task
    for member in node.members:
        yield from _tasks_below(member, engine)


def _refuse_stalled_stage(point: Point, tasks: Collection[str]) -> None:
    """New rates draw from the tasks directly, so a sub-mixture would count none of their data."""
    tree = next(iter(point.lanes.values())).tree
    for mixture in tree.mixtures:
        node = tree.nodes[mixture]
        if mixture == ROOT or node.counts_steps:
            continue
        ends = [position.members["stage_end"][mixture] for position in point.positions.values()]
        if min(ends) != NEVER and any(task in tasks for task in _tasks_below(node, point.engine)):
            raise TextmixError(
                f"set_rates would keep a later stage of the sub-mixture {node.name!r} from "
                f"beginning. {_REMEDY}, or move the stages to the top mixture."
            )


def _drift(point: Point, position: Position, step_rows: int) -> float:
    """Returns how far another lane's count may be from this one's.

    The examples in a row vary by about their mean, and its tokens only with the padding.
    """
    if not position.room:
        return 0.0
    variance = 1.0
    if point.engine.root.unit == "tokens":
        variance = 1 - position.filled / position.room
    if not variance:
        return 0.0

    rows = max(point.step * step_rows, 1)
    per_row = position.members["given"][ROOT] / rows
    return per_row * (_DEVIATIONS * math.sqrt(rows * variance) + 1)


def _refuse_divided_lanes(point: Point, lanes: int) -> None:
    """New rates end at a stage's start, and so would last only in the lanes that have passed it."""
    root = point.engine.root
    if root.counts_steps:
        return

    # Of the lanes that other hosts make, only about how far they have come is known.
    lowest = math.inf
    highest = -math.inf
    for position in point.positions.values():
        drift = 0.0
        if len(point.positions) < lanes:
            drift = _drift(point, position, point.phase.batch_size // lanes)
        lowest = min(lowest, position.members["given"][ROOT] - drift)
        highest = max(highest, position.members["given"][ROOT] + drift)

    for stage, start in zip(root.stages, root.stage_starts(lanes), strict=True):
        if stage and lowest < start <= highest:
            raise TextmixError(
                f"At step {point.step}, the {lanes} lanes are crossing the start of the stage at "
                f"{stage:,} {root.unit}, each by its own count. So set_rates would last in only "
                f"some of them. {_REMEDY}, or set the rates at a later step."
            )


def check(point: Point, tasks: Collection[str], lanes: int) -> None:
    """Raises unless new rates for these tasks can hold from a point on."""
    _refuse_stalled_stage(point, tasks)
    _refuse_divided_lanes(point, lanes)
