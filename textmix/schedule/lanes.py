"""A lane is one schedule at work. `Lane.advance` takes a position to pieces and the next position.

    pieces, position = lane.advance(position, rows=8)

A position never changes, so advancing from it again gives the same pieces. `states` turns one into
plain data and back.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from textmix.core import pieces
from textmix.core.addresses import address_of
from textmix.readers.queues import Queue
from textmix.readers.reader import Reader
from textmix.runtime import cancelling
from textmix.schedule import best_fit, drawing, mixing, packing
from textmix.schedule.mixing import NEVER, ROOT
from textmix.schedule.options import Packing, splits
from textmix.schedule.tree import Tree

POOL_ROWS = 16
POOL_CROWD = 1024
_STRATEGIES = {"in_order": packing.IN_ORDER, "concat": packing.CONCAT, "best_fit": packing.BEST_FIT}
_NO_REDRAWS = np.zeros(0, np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class Position:
    """Where a lane is, between two rows.

    Attributes:
      queues: For each task, the pieces that are not drawn.
      pool: The pieces that are drawn and have no row, in the order of their arrival.
      members: The mixture's accounts. See `mixing.MEMBER`.
      counts: For each task, what has reached a row. See `packing.COUNT_COLUMNS`.
      filled, room: How many positions of the rows so far hold tokens, and how many there are.
      steered: The rates that replace those of the present stage, if any do.
      redraws: After a restore, the member of each piece that the pool must draw again.
      absent: The saved progress and counts of tasks that the mixture no longer has.
    """

    queues: tuple[Queue, ...]
    pool: np.ndarray
    members: np.ndarray
    counts: np.ndarray
    filled: int = 0
    room: int = 0
    steered: Mapping[str, float] | None = None
    redraws: np.ndarray = dataclasses.field(default_factory=lambda: _NO_REDRAWS)
    absent: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Placed(NamedTuple):
    """Some rows of a lane.

    Attributes:
      pieces: Those in the rows, and those dropped on the way, in the order of their arrival.
      rows: How many rows there are.
      queues: They hold the examples of these pieces.
      queue_of_member: The queue that each `MEMBER` reads.
    """

    pieces: np.ndarray
    rows: int
    queues: Sequence[Queue]
    queue_of_member: np.ndarray


class Clock(NamedTuple):
    """Says which step a lane's next rows belong to, for the stages that begin at a step.

    Attributes:
      row: How many rows come before them.
      step_rows: The lane's rows in each step. In a simulation, that may be a fraction.
    """

    row: int
    step_rows: float

    def rows_until(self, step: int) -> int:
        return math.ceil(step * self.step_rows) - self.row

    def later(self, rows: int) -> Clock:
        return self._replace(row=self.row + rows)


def pooled_by_queue(pool: np.ndarray, members: np.ndarray, queues: int) -> list[np.ndarray]:
    """Returns the pieces of a pool that are from each queue."""
    owners = members["queue"][pool[:, pieces.MEMBER]]
    edges = np.cumsum(np.bincount(owners, minlength=queues))
    return np.split(pool[np.argsort(owners, kind="stable")], edges[:-1])


@dataclasses.dataclass(frozen=True, eq=False)
class Lane:
    """What a lane mixes, and how it packs.

    Attributes:
      tree: The mixture.
      names: What a state calls each queue.
      readers: Feeds each queue.
      packing: None gives each example a row of its own.
      room: The length of each packed feature.
      index, count: The lane's number, and how many lanes the run has.
    """

    tree: Tree
    names: Sequence[str]
    readers: Sequence[Reader]
    packing: Packing | None
    room: Sequence[int]
    index: int = 0
    count: int = 1

    def advance(
        self, position: Position, rows: int, tokens: int = NEVER, clock: Clock | None = None
    ) -> tuple[Placed, Position]:
        """Makes so many rows, or fewer if the data ends or the rows hold so many tokens.

        Without a `clock`, no step passes.
        """
        run = _Run(self, position, rows, tokens)
        if clock and self.tree.stepped:
            run.pass_steps(clock, rows)
        run.complete()
        return run.result()

    def rows_in_stages(self, position: Position, clock: Clock | None) -> int:
        """Returns how many rows come before the next stage that begins at a step."""
        step = int(position.members["stage_end"][self.tree.stepped].min(initial=NEVER))
        return clock.rows_until(step) if clock and step != NEVER else NEVER

    def counted(self, position: Position, placed: Placed, rows: int) -> Position:
        """Returns a position with some pieces added to its counts. They were padded to `rows`."""
        counts = position.counts.copy()
        packing.add_counts(counts, position.members, placed.pieces)

        filled = placed.rows  # Where no feature has a length, a row counts as one position.
        if self.room:
            added = counts[:, packing.TOKENS_GIVEN] - position.counts[:, packing.TOKENS_GIVEN]
            filled = int(added.sum())
        room = rows * (sum(self.room) or 1)
        return dataclasses.replace(
            position, counts=counts, filled=position.filled + filled, room=position.room + room
        )


class _Run:
    """One call of `Lane.advance`: the arrays on which the compiled code works, and its errands."""

    def __init__(self, lane: Lane, start: Position, rows: int, tokens: int):
        self._lane = lane
        self._start = start
        self._steered = start.steered
        self._redraws = start.redraws
        self._members = start.members.copy()
        self._members["owned_row"] = mixing.NOBODY

        self._queues = list(start.queues)
        self._views = np.array([_view(queue) for queue in self._queues], drawing.QUEUE)
        self._features = np.zeros(len(lane.room), best_fit.FEATURE)
        self._features["room"] = lane.room
        self._features["in_pool"] = start.pool[:, pieces.SIZE :].sum(axis=0)

        capacity = len(start.pool) + min(8 * rows, 1 << 14) + 64
        self._drawn = np.empty((capacity, start.pool.shape[1]), np.int64)
        self._drawn[: len(start.pool)] = start.pool
        self._ranks = np.empty(capacity, np.int64)

        self._works = _work(lane.packing)
        self._work = self._works[0]
        self._work["wanted_rows"] = rows
        self._work["wanted_tokens"] = tokens
        self._work["drawn"] = len(start.pool)

    def pass_steps(self, clock: Clock, rows: int) -> None:
        """Makes the rows up to the last stage that begins at a step within so many rows."""
        members = self._members
        stepped = self._lane.tree.stepped
        while (step := int(members["stage_end"][stepped].min())) != NEVER:
            stage_row = clock.rows_until(step)
            if stage_row > rows:
                break
            self._work["wanted_rows"] = max(stage_row, 0)
            self.complete()
            if self._work["rows"] < stage_row:
                break

            # The stage has begun already if the tasks of the one before have run out.
            due = [mixture for mixture in stepped if members["stage_end"][mixture] == step]
            if due:
                members["given"][due] = step
                self._begin_stages()
        self._work["wanted_rows"] = rows

    def complete(self) -> None:
        while True:
            status = packing.fill_rows(
                self._works,
                self._members,
                self._views,
                self._features,
                self._drawn,
                self._ranks,
                self._redraws,
            )
            if status == drawing.NEEDS_PIECES:
                cancelling.check()
                queue = self._work["queue"]
                self._replace(queue, self._queues[queue].refilled())
            elif status == drawing.NEEDS_ROOM:
                self._drawn = np.concatenate([self._drawn, np.empty_like(self._drawn)])
                self._ranks = np.concatenate([self._ranks, np.empty_like(self._ranks)])
            elif status == drawing.NEW_STAGE:
                self._begin_stages()
            else:
                return

    def _replace(self, index: int, queue: Queue) -> None:
        self._queues[index] = queue
        self._views[index] = _view(queue)

    def _present(self, index: int) -> Queue:
        view = self._views[index]
        return self._queues[index].after(int(view["drawn"]), int(view["taken"]))

    def _begin_stages(self) -> None:
        members = self._members
        self._give_pool_back()
        self._work["ends_stage"] = False
        members["is_spent"] = False
        steerable = [ROOT, *self._lane.tree.stepped]
        if (members["given"][steerable] >= members["stage_end"][steerable]).any():
            self._steered = None
        for mixture in self._lane.tree.mixtures:
            steered = self._steered if mixture == ROOT else None
            self._lane.tree.enter_stage(members, mixture, self._lane.count, steered)

    def _give_pool_back(self) -> None:
        """Returns the waiting pieces to their queues, so that new rates hold from the next row."""
        drawn = self._drawn[: self._work["drawn"]]
        is_waiting = drawn[:, pieces.ROW] == pieces.WAITING
        pools = pooled_by_queue(drawn[is_waiting], self._members, len(self._queues))
        for index, pooled in enumerate(pools):
            if len(pooled):
                queue = self._present(index)
                self._replace(index, queue.rewound(queue.progress(pooled)))

        placed = drawn[~is_waiting]
        self._drawn[: len(placed)] = placed
        for field in ("drawn", "oldest", "unranked"):
            self._work[field] = len(placed)
        self._work["ranked"] = 0
        self._features["in_pool"] = 0
        for field in ("pooled", "in_pool", "pieces_in_pool"):
            self._members[field] = 0

    def result(self) -> tuple[Placed, Position]:
        drawn = self._drawn[: self._work["drawn"]]
        pool = drawn[:0]
        if self._members["pieces_in_pool"][ROOT]:
            is_waiting = drawn[:, pieces.ROW] == pieces.WAITING
            pool = drawn[is_waiting]
            drawn = drawn[~is_waiting]

        queue_of_member = self._members["queue"]
        oldest = np.full(len(self._queues), NEVER)
        np.minimum.at(oldest, queue_of_member[pool[:, pieces.MEMBER]], pool[:, pieces.NUMBER])
        queues = []
        for queue, view, number in zip(
            self._queues, self._views.tolist(), oldest.tolist(), strict=True
        ):
            _, _, drawn_pieces, taken, _ = view
            queues.append(queue.after(drawn_pieces, taken).released(number))

        position = dataclasses.replace(
            self._start,
            queues=tuple(queues),
            pool=pool,
            members=self._members,
            steered=self._steered,
            redraws=self._redraws[self._work["redrawn"] :],
        )
        return Placed(drawn, int(self._work["rows"]), self._queues, queue_of_member), position


def _view(queue: Queue) -> tuple[int, int, int, int, bool]:
    return address_of(queue.pieces), len(queue.pieces), 0, queue.taken, queue.has_ended


def _work(options: Packing | None) -> np.ndarray:
    works = np.zeros(1, drawing.WORK)
    options = options or Packing("in_order", max_segments=1)
    works["strategy"] = _STRATEGIES[options.strategy]
    works["splits"] = splits(options)
    works["max_segments"] = options.max_segments or NEVER
    works["align"] = options.align
    if options.window:
        works["pool_pieces"] = options.window
        works["pool_rows"] = options.window  # No piece is longer than a row.
        works["crowd"] = NEVER
    else:
        works["pool_pieces"] = POOL_ROWS * options.max_segments if options.max_segments else NEVER
        works["pool_rows"] = POOL_ROWS
        works["crowd"] = POOL_CROWD
    return works
