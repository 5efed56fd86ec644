"""A lane: one shard's rows, with its own state and statistics."""

import dataclasses
from concurrent.futures import Executor, Future
from typing import Any

import numpy as np

from textmix.engine import blocks, specs
from textmix.engine.blocks import Count
from textmix.engine.plans import Plan
from textmix.engine.streams import Cursor, State

LaneState = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """Rows for a whole number of steps, unless they are the last."""

    before: State
    size: int
    arrays: list[np.ndarray]
    tally: np.ndarray


class Lane:
    """Gives `rows` rows a step. The next chunk of them is made ahead, on the executor's thread."""

    def __init__(self, plan: Plan, rows: int, executor: Executor, state: LaneState | None = None):
        state = state or {"position": None, "offset": 0, "counts": {}}
        self._plan, self._rows, self._executor = plan, rows, executor
        self._cursor, self._offset = Cursor(plan.open, state["position"]), state["offset"]
        self._chunk = _Chunk(state["position"], 0, [], blocks.NO_TALLY)
        self._next: Future[_Chunk] | None = None
        self._totals = blocks.totals(blocks.NO_TALLY, len(plan.tasks))
        for index, task in enumerate(plan.tasks):
            counts = state["counts"].get(task, [])
            self._totals[index, : len(counts)] = counts

    def _fetch(self, cursor: Cursor, skip: int = 0) -> _Chunk:
        rows = self._rows
        cursor.parts(skip)
        before = cursor.state
        if not (ready := cursor.ready(rows)):
            return _Chunk(before, 0, [], blocks.NO_TALLY)
        first = next(len(block) for block in cursor.ahead() if len(block))
        block = cursor.take(min(max(first // rows, 1) * rows, ready))
        tally = block.counting(Count.ROWS, 1).tally
        if not self._plan.endless and not cursor.ready(1):
            for last, _ in cursor.ending():  # What was dropped after the last row goes with it.
                owned = np.column_stack(
                    [np.full(len(last.tally), len(block) - 1), last.tally[:, 1:]]
                )
                tally = np.concatenate([tally, owned])
        return _Chunk(
            before, len(block), specs.to_arrays(self._plan.schema.spec, block.data), tally
        )

    def start(self) -> None:
        """Starts reading, if it has not."""
        self._next = self._next or self._executor.submit(self._fetch, self._cursor, self._offset)

    def has_rows(self) -> bool:
        if self._offset >= self._chunk.size:
            self.start()
            assert self._next
            if not (chunk := self._next.result()).size:
                return False
            self._totals += blocks.totals(self._chunk.tally, len(self._totals))
            self._chunk, self._offset = chunk, 0
            self._next = self._executor.submit(self._fetch, self._cursor)
        return True

    def take(self) -> list[np.ndarray]:
        """Returns the next step's rows, or fewer at the end. `has_rows` must be true."""
        start = self._offset
        self._offset = min(start + self._rows, self._chunk.size)
        return [array[start : self._offset] for array in self._chunk.arrays]

    def skip(self, steps: float) -> int:
        """Passes over some steps, and returns how many of them had rows."""
        done = 0
        while done < steps and self.has_rows():
            count = int(min(steps - done, -(-(self._chunk.size - self._offset) // self._rows)))
            self._offset = min(self._offset + count * self._rows, self._chunk.size)
            done += count
        return done

    def totals(self) -> np.ndarray:
        """Returns what the rows so far have counted: a row a task, and a column a `Count`."""
        tally = self._chunk.tally
        return self._totals + blocks.totals(tally[tally[:, 0] < self._offset], len(self._totals))

    def state(self) -> LaneState:
        pairs = zip(self._plan.tasks, self.totals().tolist(), strict=True)
        counts = {task: row for task, row in pairs if any(row)}
        return {"position": self._chunk.before, "offset": self._offset, "counts": counts}

    def close(self) -> None:
        """Lets go of the stream."""
        if self._next:
            self._next.cancel()
        self._cursor, self._next = Cursor(lambda _: iter(())), None


def summary(plan: Plan, totals: np.ndarray, lanes: int, of: int) -> dict[str, dict[str, Any]]:
    """Returns each task's statistics, from the totals of `lanes` lanes of `of`."""
    found = {}
    for task, row in zip(plan.tasks, totals.tolist(), strict=True):
        size = plan.sizes[task]() if task in plan.sizes else None
        dropped = {
            k.name.lower(): row[k] for k in (Count.FILTERED, Count.MALFORMED, Count.OVERLONG)
        }
        epochs = (row[Count.READ] * of / size if size else row[Count.PASSES]) / lanes
        found[task] = {
            "examples": row[Count.EXAMPLES],
            "tokens": row[Count.TOKENS],
            "epochs": None if row[Count.EXAMPLES] and not row[Count.READ] else epochs,
            "tokens_cut": row[Count.TOKENS_CUT],
            "examples_dropped": sum(dropped.values()),
            "dropped_by_reason": dropped,
        }
    return found
