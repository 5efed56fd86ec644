"""Estimates a run by scheduling a miniature of it, on the lengths of a sample.

One lane of 1,000 meets each stage at a thousandth of its point, and has a thousandth of each
task. So that lane, times 1,000, is the whole run.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core import pieces
from textmix.core.blocks import Count
from textmix.core.shards import WHOLE, ShardInfo
from textmix.engine.engine import Engine
from textmix.inspection import dry_run
from textmix.inspection.dry_run import Course
from textmix.inspection.measuring import Measured
from textmix.readers.reader import Bookmark
from textmix.schedule import mixing
from textmix.schedule.lanes import Position
from textmix.schedule.lengths import LengthsReader
from textmix.schedule.options import Packing
from textmix.schedule.packing import EXAMPLES_GIVEN, TOKENS_GIVEN
from textmix.schedule.tree import Node

_RUN_PIECES = 1 << 19  # About so many stand for a whole run,
_STEADY_PIECES = 1 << 15  # and so many for a time of fixed rates.
_FEWEST_ROWS = 2048


@dataclasses.dataclass(frozen=True)
class Sample:
    """A queue's first examples, as the schedule gets them.

    Attributes:
      sizes: For each example that reaches a row, its length in each packed feature.
      epoch_examples: How many such examples an epoch has. NaN if that is unknown.
      overlong: The share of the examples that are dropped as too long.
    """

    sizes: np.ndarray
    epoch_examples: float
    overlong: float

    @property
    def mean_tokens(self) -> float:
        return float(self.sizes.sum() / len(self.sizes)) if len(self.sizes) else 1.0


def sample_of(engine: Engine, queue: int, task: Measured) -> Sample:
    """Reads as many examples as were measured, through the reader that a run has."""
    reader = engine.reader(queue, WHOLE, lengths_only=True)
    link = reader.origin(Bookmark())
    tables = [link.pieces]
    while link.after.number < task.count:
        link = reader.after(link)
        if link.is_last:
            break
        tables.append(link.pieces)

    table = np.concatenate(tables)[: task.count]
    sizes = table[table[:, pieces.DROPPED] == 0, pieces.SIZE :]
    if not len(table):
        return Sample(sizes, 0.0, 0.0)
    examples = np.nan if task.examples is None else task.examples
    overlong = float(table[:, pieces.NOTES + Count.OVERLONG].mean())
    return Sample(sizes, examples * len(sizes) / len(table), overlong)


def _in_first_stage(node: Node) -> Node:
    members = tuple(map(_in_first_stage, node.members))
    stages = {0: node.stages[0]} if node.stages else {}
    return dataclasses.replace(node, members=members, stages=stages)


def _flat(examples: np.ndarray) -> Node:
    """Returns the mixture that draws from the queues in these proportions."""
    rates = {str(queue): float(count) for queue, count in enumerate(examples)}
    members = tuple(Node(name, int(name)) for name in rates)
    return Node("", members=members, stages={0: rates})


class Simulation:
    """An engine whose queues give their samples over and over."""

    def __init__(self, engine: Engine, samples: Sequence[Sample]):
        self._engine = dataclasses.replace(engine, after=())
        self._samples = samples
        self._mean_tokens = np.array([sample.mean_tokens for sample in samples])
        self.epoch_examples = np.array([sample.epoch_examples for sample in samples])

    def _rows_for(self, piece_count: int) -> int:
        pieces_a_row = max(self._engine.row_size / self._mean_tokens.min(), 1)
        return max(int(piece_count / pieces_a_row), _FEWEST_ROWS)

    def _reckon(self, limits: np.ndarray, position: Position) -> np.ndarray:
        """Counts what each task is due, so that one which is too rare to be drawn has its share."""
        examples = position.counts[:, EXAMPLES_GIVEN].astype(float)
        members = position.members
        leaves = members[members["queue"] >= 0]
        queues = leaves["queue"]

        by_tokens = members["by_tokens"][leaves["parent"]] > 0
        tokens = position.counts[queues, TOKENS_GIVEN]
        examples[queues[by_tokens]] = (tokens / self._mean_tokens[queues])[by_tokens]
        units_an_example = np.where(by_tokens, self._mean_tokens[queues], 1)
        np.add.at(examples, queues, leaves["owed"] / mixing.WHOLE / units_an_example)

        is_spent = [queue.has_ended for queue in position.queues]
        examples = np.where(is_spent, limits, examples.clip(0, limits))
        epochs = examples / np.where(self.epoch_examples > 0, self.epoch_examples, np.nan)
        return np.column_stack([examples, examples * self._mean_tokens, epochs])

    def _follow(
        self,
        root: Node,
        ends: Sequence[int],
        lanes: int = 1,
        limits: np.ndarray | None = None,
        packing: Packing | None = None,
        step_rows: float | None = None,
    ) -> Course:
        """Follows one of so many lanes. `limits` has the examples of each queue in that lane."""
        limits = np.full(len(self._samples), np.inf) if limits is None else limits
        limits = np.where([len(sample.sizes) for sample in self._samples], limits, 0)

        readers: list[Any] = [
            LengthsReader(sample.sizes, math.ceil(min(limit, mixing.NEVER // 2)))
            for sample, limit in zip(self._samples, limits, strict=True)
        ]

        layout = self._engine.layout
        layout = dataclasses.replace(layout, packing=packing or layout.packing)
        engine = dataclasses.replace(self._engine, root=root, layout=layout)
        reckon = functools.partial(self._reckon, limits)
        lane = engine.lane_of(ShardInfo(0, lanes), readers)
        return dry_run.follow(engine, lane, ends, reckon, step_rows)

    def at_rates(self, rates: Mapping[str, float]) -> Course:
        """Returns some rows at the rates of one stage, with sub-mixtures in their first."""
        root = _in_first_stage(dataclasses.replace(self._engine.root, stages={0: rates}))
        return self._follow(root, [self._rows_for(_STEADY_PIECES)])

    def packed(self, examples: np.ndarray, packing: Packing) -> Course:
        """Returns some rows of another packing, with the queues' examples in these proportions."""
        return self._follow(_flat(examples), [self._rows_for(_STEADY_PIECES)], packing=packing)

    def epoch_rows(self, examples: np.ndarray) -> float:
        """Returns the rows that so many examples of each queue fill, in a run that ends there."""
        if not examples.any():
            return 0.0
        lanes = math.ceil(examples.sum() / _STEADY_PIECES)
        limits = examples / lanes
        course = self._follow(_flat(examples), [mixing.NEVER], lanes, limits)
        return course.rows * float(examples @ self._mean_tokens) / course.filled.sum()

    def run(self, steps: int, batch_size: int, max_epochs: np.ndarray) -> Course:
        """Returns the course of a whole run. `max_epochs` is infinite for a queue with no cap."""
        rows = steps * batch_size
        lanes = math.ceil(rows / self._rows_for(_RUN_PIECES))
        ends = dry_run.span_ends(steps) * batch_size // lanes

        is_known = self.epoch_examples > 0
        limits = max_epochs * np.where(is_known, self.epoch_examples, np.inf) / lanes
        root = self._engine.root
        course = self._follow(root, ends.tolist(), lanes, limits, step_rows=batch_size / lanes)
        return course.scaled(lanes)
