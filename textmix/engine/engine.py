"""The engine makes a run's rows. It is the one behind every way to get them.

    readers  ->  schedule  ->  fill  ->  the converter's steps on whole rows

A `Loader` calls `advance` and `fill` itself, because it fills only its host's rows. Everything
else reads the rows as a `stream`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core import blocks, steps
from textmix.core.blocks import INDEX, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.pieces import DROPPED, MEMBER, NOTES, REST, ROW, SIZE
from textmix.core.shards import ShardInfo
from textmix.core.steps import Schema, SpanEdit, Step
from textmix.core.streams import State, Stream
from textmix.engine import filling
from textmix.engine.filling import Share
from textmix.engine.layouts import RowLayout
from textmix.engine.leaves import Leaf
from textmix.fingerprints.tasks import Fingerprints
from textmix.readers.indexed import IndexedReader
from textmix.readers.plans import Plan
from textmix.readers.reader import Fit, Reader, SpareToken
from textmix.readers.streamed import StreamedReader
from textmix.runtime import threads
from textmix.schedule import states
from textmix.schedule.lanes import Clock, Lane, Placed, Position
from textmix.schedule.mixing import NEVER
from textmix.schedule.tree import Node, Tree

_BLOCK_POSITIONS = 1 << 19  # A stream's blocks grow to about this size,
_BLOCK_ROWS = 4096  # or to this many rows.
_FIRST_BLOCK_SHARE = 16  # They start this much smaller, for a quick first batch.


@dataclasses.dataclass(frozen=True, eq=False)
class Engine:
    """All that is known of the rows before any data is read.

    Attributes:
      root: The mixture. Its queues read the `leaves`.
      layout: What a row looks like.
      fit: Which examples may go into one.
      before: For each leaf, what the mixture and the converter do to its examples.
      after: What the converter does to whole rows.
      tasks: The names of the tasks.
      mixtures: What a state records of each mixture in the tree, by its name.
      label: Starts each error message.
      untraceable: What hides which example is in which row, if anything does.
    """

    root: Node
    leaves: Sequence[Leaf]
    layout: RowLayout
    fit: Fit
    before: Sequence[Sequence[Step]]
    after: Sequence[Step] = ()
    tasks: tuple[str, ...] = ()
    mixtures: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    label: str = ""
    untraceable: str | None = None

    @classmethod
    def of_one_leaf(cls, leaf: Leaf, layout: RowLayout) -> Engine:
        root = Node.of_one_task(leaf.name)
        return cls(root, [leaf], layout, layout.fit(), before=[()], tasks=(leaf.task,))

    @property
    def schema(self) -> Schema:
        return self.after[-1].schema if self.after else self.layout.schema

    @property
    def row_size(self) -> int:
        """How many positions a row has, or 0 if no feature has a length."""
        return sum(self.layout.room.values())

    @property
    def may_end(self) -> bool:
        return any(leaf.is_finite for leaf in self.leaves)

    @property
    def nondeterminism(self) -> tuple[str, ...]:
        """Why the rows cannot be resumed exactly, if they cannot."""
        of_leaves = [reason for leaf in self.leaves for reason in leaf.nondeterminism]
        of_converter = [
            f"{self.label}step {step.name!r} {step.nondeterminism}"
            for step in (*self.before[0], *self.after)
            if step.nondeterminism
        ]
        return (*of_leaves, *of_converter)

    def fingerprints(self) -> Fingerprints:
        of_leaves = [leaf.fingerprints() for leaf in reversed(self.leaves)]
        return Fingerprints.of_all([Fingerprints(mixtures=self.mixtures), *of_leaves])

    @functools.cached_property
    def with_ids(self) -> Engine:
        """The engine of the same rows, whose pieces name their documents."""
        return dataclasses.replace(self, leaves=[leaf.with_ids() for leaf in self.leaves])

    @functools.cached_property
    def _tree(self) -> Tree:
        return Tree(self.root, self.row_size if self.layout.packing else 1)

    @functools.cached_property
    def task_of_queue(self) -> np.ndarray:
        """For each queue, the index of its task in `tasks`."""
        indices = {name: index for index, name in enumerate(self.tasks)}
        return np.array([indices[leaf.task] for leaf in self.leaves], np.int64)

    @functools.cached_property
    def _span_edits(self) -> list[list[SpanEdit] | None]:
        """For each queue that needs no tokens until rows are filled, all that is done to those."""
        if not self.layout.lays_out or self.layout.handed_on:
            return [None] * len(self.leaves)

        by_queue: list[list[SpanEdit] | None] = []
        for leaf, before in zip(self.leaves, self.before, strict=True):
            later = None if leaf.span_edits is None else steps.span_edits(before)
            by_queue.append(None if later is None else [*(leaf.span_edits or ()), *later])
        return by_queue

    def spare_token_of(self, leaf: Leaf) -> SpareToken:
        """Returns the rule for a leaf's examples of one token more than a row. Documents split."""
        if self.fit.spare_token is SpareToken.SPLIT or leaf.row_length() != self.row_size + 1:
            return SpareToken.SPLIT
        return self.fit.spare_token

    @property
    def is_indexed(self) -> bool:
        """Whether its rows can be scheduled from an index of every task."""
        return all(edits is not None for edits in self._span_edits)

    def reader(self, queue: int, shard: ShardInfo, lengths_only: bool = False) -> Reader:
        """Returns a lane's reader for a queue. It opens its task at the first draw."""
        leaf = self.leaves[queue]
        edits = self._span_edits[queue]
        fit = dataclasses.replace(self.fit, spare_token=self.spare_token_of(leaf))
        if edits is None:
            examples = functools.partial(leaf.examples, shard)
            return StreamedReader(
                examples, self.before[queue], fit, leaf.excluded, leaf.partial_passes
            )
        places = functools.partial(leaf.places, shard, lengths_only)
        return IndexedReader(
            places, edits, leaf.names_documents, fit, leaf.excluded, leaf.partial_passes
        )

    def lane(self, shard: ShardInfo, lengths_only: bool = False) -> Lane:
        """Returns a lane with readers of its own.

        With `lengths_only`, its rows will not be filled, so that it fetches no stored token ahead.
        """
        readers = [self.reader(queue, shard, lengths_only) for queue in range(len(self.leaves))]
        return self.lane_of(shard, readers)

    def lane_of(self, shard: ShardInfo, readers: Sequence[Reader]) -> Lane:
        return Lane(
            self._tree,
            [leaf.name for leaf in self.leaves],
            readers,
            self.layout.packing,
            list(self.layout.room.values()),
            shard.index,
            shard.num_shards,
        )

    def advance(
        self,
        lane: Lane,
        position: Position,
        rows: int,
        tokens: int = NEVER,
        clock: Clock | None = None,
    ) -> tuple[Placed, Position]:
        """Like `Lane.advance`, but counts the pieces, and makes up for rows that a step drops."""
        if any(step.may_drop for step in self.after):
            placed, position = self._advance_past_filters(lane, position, rows, clock)
        else:
            placed, position = lane.advance(position, rows, tokens, clock)
        return placed, lane.counted(position, placed, rows)

    def _advance_past_filters(
        self, lane: Lane, position: Position, rows: int, clock: Clock | None
    ) -> tuple[Placed, Position]:
        queues = position.queues  # The later links hang on these.
        tables = []
        kept_rows = 0
        while kept_rows < rows:
            # Only the rows that are kept bring a step nearer.
            in_stages = lane.rows_in_stages(position, clock and clock.later(kept_rows))
            placed, position = lane.advance(position, min(rows - kept_rows, in_stages))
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
            if clock and lane.tree.stepped:
                _, position = lane.advance(position, 0, clock=clock.later(kept_rows))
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

    def _jobs(
        self, lane: Lane, batch_size: int | None, state: State
    ) -> Iterator[tuple[Any, State]]:
        state = state or states.blank()
        position = states.resume(lane, state)
        clock = (
            Clock(state.get("rows", 0), batch_size) if batch_size and lane.tree.stepped else None
        )
        most = min(max(_BLOCK_POSITIONS // max(self.row_size, 1), 1), _BLOCK_ROWS)
        rows = max(most // _FIRST_BLOCK_SHARE, 1)
        while True:
            placed, position = self.advance(lane, position, rows, _BLOCK_POSITIONS, clock)
            if not len(placed.pieces):
                return

            state = states.save(lane, position)
            if clock:
                clock = clock.later(placed.rows)
                state["rows"] = clock.row
            yield functools.partial(self._block, lane, placed), state
            rows = min(2 * rows, most)

    def stream(
        self, shard: ShardInfo, share: float, batch_size: int | None, state: State
    ) -> Stream:
        """Yields all the rows of one lane. `share` is its part of the process's work."""
        jobs = self._jobs(self.lane(shard), batch_size, state)
        return threads.in_parallel(jobs, threads.lookahead(share))

    def plan(self, shard: ShardInfo, share: float, batch_size: int | None = None) -> Plan:
        """Returns the plan of one lane's rows, of which each step takes `batch_size`."""
        if batch_size is None and self._tree.stepped:
            raise TextmixError(
                f"{self.label}stage_unit='steps' needs a Loader, or textmix.get_dataset with a "
                "batch_size. Steps are also unknown behind a sample_fn, or a converter's own "
                "tf.data code."
            )
        return Plan(
            functools.partial(self.stream, shard, share, batch_size),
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
