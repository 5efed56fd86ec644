"""A batch window is this host's batches of some consecutive steps, made at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.converters import padding
from textmix.converters.base import is_ready
from textmix.core import columns, specs
from textmix.core.pieces import DROPPED, ROW
from textmix.engine.filling import Share
from textmix.loader import tracing
from textmix.loader.timelines import Mapper, Point, Timeline
from textmix.schedule.lanes import Placed

# These set the speed and the memory of a loader. They never change a result.
FILLED_POSITIONS = 1 << 21  # A window fills about so many,
_LANE_ROWS = 16  # or so many rows of each lane, as every lane has a fixed cost,
_SCHEDULED_POSITIONS = 1 << 24  # but it schedules no more than this, other hosts' rows included.
_MANY_TASKS = 128  # Each task has a fixed cost too, so with more a window fills twice as many.


@dataclasses.dataclass(frozen=True, eq=False)
class BatchWindow:
    """Some steps within one phase.

    Attributes:
      start, end: The points before the first step and after the last.
      placed: What each lane scheduled.
      arrays: The batches, end to end, for each tensor of `spec`.
      live_steps: How many of the steps have a row in one of this host's lanes.
    """

    timeline: Timeline
    start: Point
    end: Point
    placed: Mapping[int, Placed] = dataclasses.field(default_factory=dict)
    spec: specs.Spec = None
    arrays: Sequence[np.ndarray] = ()
    live_steps: int = 0

    @property
    def steps(self) -> int:
        return self.end.step - self.start.step

    def point(self, offset: int) -> Point:
        """Returns the point after some steps. Scheduling them again reads nothing."""
        if offset == self.steps:
            return self.end
        return self.timeline.moved(self.start, offset)[1] if offset else self.start

    def batch(self, offset: int) -> dict[str, np.ndarray]:
        count = len(self.arrays[0]) // self.steps
        rows = slice(offset * count, (offset + 1) * count)
        return specs.nested(self.spec, (array[rows] for array in self.arrays))


def own_shares(
    timeline: Timeline, point: Point, placed: Mapping[int, Placed], rows: range
) -> list[Share]:
    """Returns the pieces in some rows of each global batch. Those count on from step to step."""
    lane_rows = timeline.run.lane_rows(point.phase)
    shares = []
    for number, lane in placed.items():
        steps, in_lane = np.divmod(lane.pieces[:, ROW], lane_rows)
        in_host = in_lane + (number * lane_rows - rows.start)
        is_own = (in_host >= 0) & (in_host < len(rows)) & (lane.pieces[:, DROPPED] == 0)
        if is_own.all():
            shares.append(Share(number, lane, lane.pieces, steps * len(rows) + in_host))
        else:
            own = np.flatnonzero(is_own)
            shares.append(
                Share(number, lane, lane.pieces[own], steps[own] * len(rows) + in_host[own])
            )
    return shares


def _filled(
    timeline: Timeline, point: Point, shares: list[Share], count: int, has_task_ids: bool
) -> tuple[specs.Spec, list[np.ndarray]]:
    """Returns the spec and the arrays of so many rows. A row with no piece is padding."""
    engine = point.engine
    is_real = np.zeros(count, bool)
    for share in shares:
        is_real[share.rows] = True
    real_count = int(is_real.sum())
    compact = shares
    if real_count < count:
        ranks = np.cumsum(is_real) - 1
        compact = [share._replace(rows=ranks[share.rows]) for share in shares]

    spec = dict(engine.schema.spec)
    arrays = specs.to_arrays(spec, engine.fill(compact, real_count).data)
    converter = timeline.run.converter
    if real_count < count:
        blanks = specs.to_arrays(spec, padding.padding_rows(engine.schema, count).data)
        padded = [blank.copy() for blank in blanks]
        for rows, real_rows in zip(padded, arrays, strict=True):
            rows[is_real] = real_rows
        arrays = padded
    elif converter is None or (is_ready(converter) and converter.pack):
        arrays = list(map(columns.writable, arrays))  # No two of them share their memory.
    else:
        arrays = [array.copy() for array in arrays]

    if has_task_ids:
        features = specs.nested(spec, iter(arrays))
        features["task_ids"] = tracing.task_ids(engine, shares, count, timeline.run.task_names)
        spec["task_ids"] = specs.dense(features["task_ids"].shape[1:], np.int32)
        arrays = _leaves(features)
    return spec, arrays


def _leaves(value: Any) -> list[np.ndarray]:
    if isinstance(value, np.ndarray):
        return [value]
    return [leaf for part in specs.children(value).values() for leaf in _leaves(part)]


def _next_steps(previous: BatchWindow) -> int:
    """Windows start with one step, for a quick first batch, and then double."""
    point = previous.end
    run = previous.timeline.run
    row_size = point.engine.row_size or 1024
    lane_rows = run.lane_rows(point.phase)

    positions = FILLED_POSITIONS * (2 if len(point.engine.leaves) > _MANY_TASKS else 1)
    filled = positions // (len(run.own_rows(point.phase)) * row_size)
    scheduled = _SCHEDULED_POSITIONS // (len(point.lanes) * lane_rows * row_size)
    is_one_lane = len(point.lanes) == 1
    most = min(filled if is_one_lane else max(filled, _LANE_ROWS // lane_rows), scheduled)
    return max(min(most, 2 * previous.steps, previous.timeline.steps_in_phase(point)), 1)


def scheduled(previous: BatchWindow, mapper: Mapper) -> BatchWindow:
    """Returns the window after another, with no batches yet."""
    timeline = previous.timeline
    start = previous.end
    placed, end = timeline.moved(start, _next_steps(previous), mapper)
    live_steps = max(end.last_rows - start.step, 0)
    return BatchWindow(timeline, start, timeline.settled(end), placed, live_steps=live_steps)


def with_batches(window: BatchWindow, has_task_ids: bool) -> BatchWindow:
    timeline = window.timeline
    start = window.start
    rows = timeline.run.own_rows(start.phase)
    shares = own_shares(timeline, start, window.placed, rows)
    spec, arrays = _filled(timeline, start, shares, window.steps * len(rows), has_task_ids)
    return dataclasses.replace(window, spec=spec, arrays=arrays)
