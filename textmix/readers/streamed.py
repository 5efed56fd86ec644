"""The streamed reader runs a task's steps, and holds each block until its examples are given."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from textmix.core import columns, pieces
from textmix.core.blocks import DOCUMENT, INDEX, Block, Count
from textmix.core.steps import Step
from textmix.readers import reader
from textmix.readers.caps import Passes
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.readers.reader import Fit, Reader


@dataclasses.dataclass(frozen=True)
class HeldExamples:
    """A block in memory.

    Attributes:
      block: The examples that no step has dropped.
      rows: For each example of the link, its row in that block.
    """

    block: Block
    rows: np.ndarray

    def copier(self, key: str, indices: np.ndarray) -> pieces.Copier:
        column = self.block[key]
        starts = columns.offsets(column)[self.rows[indices]]

        def copy(
            offsets: np.ndarray, counts: np.ndarray, out: np.ndarray, targets: np.ndarray
        ) -> None:
            values = columns.to_dense(column.values, out.shape[1:])
            columns.copy(values, starts + offsets, counts, out, targets)

        return copy


class StreamedReader(Reader):
    """Serves any plan.

    Args:
      make_plan: Gives the task's plan for this lane.
      steps: What a mixture and a converter do to the examples before rows take them. They come
        after the examples are numbered, so that other lengths leave the numbers as they are.
      fit, excluded, partial_passes: As for `Reader`.
    """

    def __init__(
        self,
        make_plan: Callable[[], Plan],
        steps: Sequence[Step],
        fit: Fit,
        excluded: Exclusions | None = None,
        partial_passes: Passes | None = None,
    ):
        super().__init__(fit, excluded, partial_passes)
        self._make_plan = functools.cache(make_plan)
        self._steps = steps

    @property
    def plan(self) -> Plan:
        return self._make_plan()

    def _measure(
        self, block: Block, table: np.ndarray
    ) -> tuple[HeldExamples, dict[str, np.ndarray]]:
        table[:, pieces.DOCUMENT] = block.meta[:, DOCUMENT]
        meta = block.meta.copy()
        meta[:, INDEX] = np.arange(len(block))
        prepared = self.plan.run(self._steps, Block(block.data, meta))

        kept = prepared.meta[:, INDEX]
        rows = np.full(len(block), -1)
        rows[kept] = np.arange(len(kept))
        reader.drop(table, rows < 0, Count.FILTERED)

        owners, _, kinds, amounts = prepared.tally.T
        is_cut = (kinds == Count.TOKENS_CUT) & (owners < len(kept))
        np.add.at(table[:, pieces.NOTES + Count.TOKENS_CUT], kept[owners[is_cut]], amounts[is_cut])

        lengths = {}
        for key in {*self._fit.room, *self._fit.counted}:
            lengths[key] = np.zeros(len(block), np.int64)
            if pa.types.is_large_list(prepared[key].type):
                lengths[key][kept] = columns.lengths(prepared[key])
        return HeldExamples(Block(prepared.data, prepared.meta), rows), lengths
