"""Runs an engine's schedule, fills no row, and notes what has been given along the way."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import tqdm

from textmix.core import pieces
from textmix.core.blocks import Count
from textmix.core.shards import ShardInfo
from textmix.engine.engine import Engine
from textmix.schedule import states
from textmix.schedule.lanes import Clock, Lane, Placed, Position
from textmix.schedule.mixing import ROOT
from textmix.schedule.packing import EXAMPLES_GIVEN, TOKENS_GIVEN

EXAMPLES, TOKENS, EPOCHS = range(3)  # The columns of "amounts", which have a row for each queue.
_SPANS = 100
_POSITIONS = 1 << 23  # How many are scheduled at a time.

Reckoner = Callable[[Position], np.ndarray]  # Gives the amounts up to a position.


@dataclasses.dataclass(frozen=True)
class Course:
    """What some lanes have given.

    Attributes:
      by_span: The amounts of each span of the run.
      by_stage: Those of each stage of the whole mixture.
      stage_ends: After how many rows each stage ends, or else the run. Of lanes, the latest counts.
      filled: The tokens of each packed feature.
      segments: For each length, how many segments of the `context_feature` have it.
    """

    by_span: np.ndarray
    by_stage: np.ndarray
    stage_ends: np.ndarray
    filled: np.ndarray
    segments: np.ndarray

    @property
    def amounts(self) -> np.ndarray:
        return self.by_stage.sum(axis=0)

    @property
    def rows(self) -> float:
        return float(self.stage_ends[-1])

    def beside(self, other: "Course") -> "Course":
        """Returns the course of these lanes together with some others."""
        return Course(
            self.by_span + other.by_span,
            self.by_stage + other.by_stage,
            np.maximum(self.stage_ends, other.stage_ends),
            self.filled + other.filled,
            self.segments + other.segments,
        )

    def scaled(self, factor: float) -> "Course":
        return Course(*(figures * factor for figures in vars(self).values()))


def context_feature(engine: Engine) -> str:
    room = engine.layout.room
    return "targets" if "targets" in room else next(iter(room))


def span_ends(steps: int) -> np.ndarray:
    """Returns the steps at which the spans of a run end."""
    spans = min(steps, _SPANS)
    return np.arange(1, spans + 1) * steps // spans


class _Follower:
    """Moves one lane on, and stops at the very row where a stage ends."""

    def __init__(self, engine: Engine, lane: Lane, reckon: Reckoner, step_rows: float | None):
        self._engine = engine
        self._reckon = reckon
        self._lane = lane
        self._step_rows = step_rows
        self._starts = engine.root.stage_starts(lane.count)
        self._most_rows = max(_POSITIONS // engine.row_size, 1)
        self._context = list(engine.layout.room).index(context_feature(engine))

        self.position = states.resume(self._lane, states.blank())
        self.rows = 0
        self.has_ended = False
        self.stage_ends: list[tuple[int, np.ndarray]] = []  # The rows and the amounts until then.
        self.filled = np.zeros(len(engine.layout.room), np.int64)
        self.segments = np.zeros(self._lane.room[self._context] + 1, np.int64)

    def _stage(self, position: Position) -> int:
        return bisect.bisect_right(self._starts, position.members["given"][ROOT]) - 1

    def _ends_stage_early(self, after: Position) -> bool:
        """Returns whether a stage ended before the next row, because its tasks were spent."""
        if self._engine.root.counts_steps and self._step_rows:
            clock = Clock(self.rows + 1, self._step_rows)
            return clock.rows_until(after.members["given"][ROOT]) > 0
        column = TOKENS_GIVEN if self._engine.root.unit == "tokens" else EXAMPLES_GIVEN
        in_row = (after.counts - self.position.counts)[:, column].sum()
        return after.members["given"][ROOT] - self.position.members["given"][ROOT] > in_row

    def _note_stage_ends(self, stage: int) -> None:
        while len(self.stage_ends) < stage:
            self.stage_ends.append((self.rows, self._reckon(self.position)))

    def _accept(self, placed: Placed, after: Position) -> None:
        sizes = placed.pieces[:, pieces.SIZE :][placed.pieces[:, pieces.DROPPED] == 0]
        self.filled += sizes.sum(axis=0)
        self.segments += np.bincount(sizes[:, self._context], minlength=len(self.segments))
        self.rows += placed.rows
        self.position = after

    def go_to(self, row: int, progress: Callable[[int], object]) -> None:
        stride = self._most_rows
        while self.rows < row and not self.has_ended:
            wanted = min(stride, row - self.rows)
            clock = Clock(self.rows, self._step_rows) if self._step_rows else None
            placed, after = self._engine.advance(self._lane, self.position, wanted, clock=clock)
            stage = self._stage(after)
            if stage > len(self.stage_ends):
                if wanted > 1:
                    stride = wanted // 2
                    continue
                if self._ends_stage_early(after):
                    self._note_stage_ends(stage)
                stride = self._most_rows

            self._accept(placed, after)
            self._note_stage_ends(stage)
            self.has_ended = placed.rows < wanted
            progress(placed.rows)

    def finish(self) -> None:
        self._note_stage_ends(len(self._starts))


def follow(
    engine: Engine,
    lane: Lane,
    ends: Sequence[int],
    reckon: Reckoner,
    step_rows: float | None,
    progress: Callable[[int], object] = lambda rows: None,
) -> Course:
    """Returns the course of one lane. `ends` has the row at which each span ends.

    Without `step_rows`, which are the lane's rows in each step, no step passes.
    """
    follower = _Follower(engine, lane, reckon, step_rows)
    until_spans = []
    for end in ends:
        follower.go_to(end, progress)
        until_spans.append(reckon(follower.position))
    follower.finish()

    rows, until_stages = zip(*follower.stage_ends, strict=True)
    return Course(
        np.diff(until_spans, axis=0, prepend=0),
        np.diff(until_stages, axis=0, prepend=0),
        np.array(rows),
        follower.filled,
        follower.segments,
    )


def replay(
    engine: Engine, steps: int, batch_size: int, lanes: int, epoch_examples: np.ndarray
) -> Course:
    """Returns the course of a real run. Its rows count as if all lanes were as long as the longest.

    `epoch_examples` has the examples in an epoch of each queue. It serves those of unknown size.
    """
    sizes = np.array([leaf.size() or np.nan for leaf in engine.leaves])

    def reckon(position: Position) -> np.ndarray:
        examples = position.counts[:, EXAMPLES_GIVEN]
        epochs = position.counts[:, Count.READ] / sizes
        epochs = np.where(np.isnan(sizes), examples / epoch_examples, epochs)
        return np.column_stack([examples, position.counts[:, TOKENS_GIVEN], epochs])

    step_rows = batch_size // lanes
    ends = (span_ends(steps) * step_rows).tolist()
    total = steps * batch_size
    bar = tqdm.tqdm(
        desc="Scheduling", total=total, unit=" rows", delay=2, leave=False, disable=None
    )
    with bar:
        every_lane = (engine.lane(ShardInfo(n, lanes), lengths_only=True) for n in range(lanes))
        by_lane = (follow(engine, lane, ends, reckon, step_rows, bar.update) for lane in every_lane)
        course = functools.reduce(Course.beside, by_lane)
    return dataclasses.replace(course, stage_ends=course.stage_ends * lanes)
