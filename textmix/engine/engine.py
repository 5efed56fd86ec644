"""A recipe says how a run makes its rows. It is the one engine behind every way to get them.

    readers  ->  schedule  ->  fill  ->  the converter's steps on whole rows

A `Loader` calls `advance` and `fill` itself, because it fills only its host's rows. Everything
else reads the rows as a `stream`.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from textmix import migrations
from textmix.core import blocks
from textmix.core.blocks import INDEX, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.pieces import DROPPED, MEMBER, NOTES, REST, ROW, SIZE
from textmix.core.shards import ShardInfo
from textmix.core.steps import Schema, Step
from textmix.core.streams import State, Stream
from textmix.engine import filling
from textmix.engine.filling import Share
from textmix.engine.layouts import RowLayout
from textmix.readers.plans import Plan
from textmix.readers.reader import Reader
from textmix.runtime import threads
from textmix.schedule import states
from textmix.schedule.lanes import Lane, Placed, Position
from textmix.schedule.mixing import NEVER
from textmix.schedule.tree import Node, Tree

_BLOCK_POSITIONS = 1 << 19  # A stream's blocks grow to about this size,
_BLOCK_ROWS = 4096  # or to this many rows.
_FIRST_BLOCK_SHARE = 16  # They start this much smaller, for a quick first batch.


class Purpose(enum.Enum):
    """What a lane is for. That never changes its rows."""

    FILL = "Its rows are filled."
    REPLAY = "Only its position is wanted, so no stored token is fetched."
    TRACE = "As for a replay, and its pieces name their documents."


@dataclasses.dataclass(frozen=True)
class Feed:
    """One queue of a recipe.

    Attributes:
      name: What a state calls it. That is its task's name, unless the task is reached twice.
      task: Its task's index in `Recipe.tasks`.
      reader: Gives its reader for a lane.
      locate: Says where the example with a `PLACE` is, if that is known.
      size: Gives how many examples a pass reads, or None if that is unknown.
      is_stored: Whether it reads stored tokens, and its steps only rename, trim or add BOS and EOS.
      is_finite: Whether it ends,
      last_epoch: and after how many epochs, if that is known.
      is_revised: Whether an earlier release made other examples of the same records.
      has_ids: Whether its documents' ids are known.
      holds_schedule: Whether it reads a user's dataset that mixes or packs with textmix.
    """

    name: str
    task: int
    reader: Callable[[ShardInfo, Purpose], Reader]
    locate: Callable[[int], Any] = lambda place: None
    size: Callable[[], int | None] = lambda: None
    is_stored: bool = False
    is_finite: bool = False
    last_epoch: int | None = None
    is_revised: bool = False
    has_ids: bool = False
    holds_schedule: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """All that is known of the rows before any data is read.

    Attributes:
      root: The mixture, whose leaves are the `feeds`.
      feeds: Give the examples.
      layout: What a row looks like.
      after: What a converter does to whole rows.
      tasks: The names of the tasks.
      label: Starts each error message.
      untraceable: What hides which example is in which row, if anything does.
      nondeterminism, fingerprints: As for a `Plan`.
    """

    root: Node
    feeds: Sequence[Feed]
    layout: RowLayout
    after: Sequence[Step] = ()
    tasks: tuple[str, ...] = ()
    label: str = ""
    untraceable: str | None = None
    nondeterminism: tuple[str, ...] = ()
    fingerprints: Mapping[str, Callable[[], Any]] = dataclasses.field(default_factory=dict)

    @property
    def schema(self) -> Schema:
        return self.after[-1].schema if self.after else self.layout.schema

    @property
    def row_size(self) -> int:
        """How many positions a row has, or 0 if no feature has a length."""
        return sum(self.layout.room.values())

    @property
    def may_end(self) -> bool:
        return any(feed.is_finite for feed in self.feeds)

    @functools.cached_property
    def _tree(self) -> Tree:
        return Tree(self.root, self.row_size if self.layout.packing else 1)

    @functools.cached_property
    def task_of_queue(self) -> np.ndarray:
        return np.array([feed.task for feed in self.feeds], np.int64)

    def lane(self, shard: ShardInfo, purpose: Purpose = Purpose.FILL) -> Lane:
        """Returns a lane with readers of its own. They open their tasks at the first draw."""
        return Lane(
            self._tree,
            [feed.name for feed in self.feeds],
            [feed.reader(shard, purpose) for feed in self.feeds],
            self.layout.packing,
            list(self.layout.room.values()),
            shard.index,
            shard.num_shards,
        )

    def advance(
        self, lane: Lane, position: Position, rows: int, tokens: int = NEVER
    ) -> tuple[Placed, Position]:
        """Like `Lane.advance`, but counts the pieces, and makes up for rows that a step drops."""
        if any(step.may_drop for step in self.after):
            placed, position = self._advance_past_filters(lane, position, rows)
        else:
            placed, position = lane.advance(position, rows, tokens)
        return placed, lane.counted(position, placed, rows)

    def _advance_past_filters(
        self, lane: Lane, position: Position, rows: int
    ) -> tuple[Placed, Position]:
        queues = position.queues  # The later links hang on these.
        tables = []
        kept_rows = 0
        while kept_rows < rows:
            placed, position = lane.advance(position, rows - kept_rows)
            is_kept = np.zeros(placed.rows + 1, bool)
            is_kept[self._convert(self._fill_all(lane, placed)).meta[:, INDEX]] = True

            table = placed.pieces.copy()
            is_lost = ~is_kept[table[:, ROW]] & (table[:, DROPPED] == 0)
            table[is_lost, DROPPED] = 1
            table[is_lost, NOTES + Count.FILTERED] += 1
            table[:, ROW] = kept_rows + (np.cumsum(is_kept) - is_kept)[table[:, ROW]]
            tables.append(table)
            kept_rows += int(is_kept.sum())
            if not placed.rows:
                break
        return Placed(np.concatenate(tables), kept_rows, queues, placed.queue_of_member), position

    def _fill_all(self, lane: Lane, placed: Placed) -> Block:
        given = placed.pieces[placed.pieces[:, DROPPED] == 0]
        share = Share(lane.index, placed, given, np.ascontiguousarray(given[:, ROW]))
        return filling.fill(self.layout, [share], placed.rows, self.task_of_queue)

    def _convert(self, rows: Block) -> Block:
        rows.meta[:, INDEX] = np.arange(len(rows))
        return Plan(_no_stream, self.schema, label=self.label).run(self.after, rows)

    def fill(self, shares: Sequence[Share], count: int) -> Block:
        """Returns the converted rows of some pieces. See `filling.fill`."""
        rows = self._convert(filling.fill(self.layout, shares, count, self.task_of_queue))
        if len(rows) != count:
            raise TextmixError(
                f"{self.label}the converter made {len(rows)} rows of {count}. Its steps must give "
                "the same result each time."
            )
        return rows

    def _block(self, lane: Lane, placed: Placed) -> Block:
        """Returns a stream's block: all the rows, and a tally of what was cut and dropped."""
        rows = self._convert(self._fill_all(lane, placed))
        ends = placed.pieces[placed.pieces[:, REST] == 0]
        notes = ends[:, NOTES:SIZE].copy()
        notes[:, Count.READ] = 0
        noted, kinds = np.nonzero(notes)
        tasks = self.task_of_queue[placed.queue_of_member[ends[noted, MEMBER]]]
        tally = np.column_stack([ends[noted, ROW], tasks, kinds, notes[noted, kinds]])
        return Block(rows.data, rows.meta, np.concatenate([blocks.NO_TALLY, tally]), rows.continued)

    def _jobs(self, lane: Lane, state: State) -> Iterator[tuple[Any, State]]:
        position = states.resume(lane, migrations.lane_state(state, self))
        most = min(max(_BLOCK_POSITIONS // max(self.row_size, 1), 1), _BLOCK_ROWS)
        rows = max(most // _FIRST_BLOCK_SHARE, 1)
        while True:
            placed, position = self.advance(lane, position, rows, _BLOCK_POSITIONS)
            if not len(placed.pieces):
                return
            yield functools.partial(self._block, lane, placed), states.save(lane, position)
            rows = min(2 * rows, most)

    def stream(self, shard: ShardInfo, share: float, state: State) -> Stream:
        """Yields all the rows of one lane. `share` is its part of the process's work."""
        return threads.in_parallel(self._jobs(self.lane(shard), state), threads.lookahead(share))

    def plan(self, shard: ShardInfo, share: float) -> Plan:
        return Plan(
            functools.partial(self.stream, shard, share),
            self.schema,
            label=self.label,
            share=share,
            nondeterminism=self.nondeterminism,
            tasks=self.tasks,
            endless=not self.may_end,
            fingerprints=self.fingerprints,
        )


def _no_stream(state: State) -> Stream:
    return iter(())
