"""Reads a subset's `fraction` and `repeats` without a cache, as several passes over the source.

With `repeats=2.5`, one epoch is two whole passes, and a third that gives half of the documents.
Stored tokens are chosen by their numbers, so that only those of the subset are read.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from textmix.core.blocks import DOCUMENT, PLACE, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.projection import Projection
from textmix.core.streams import State, Stream
from textmix.order.orders import LaneOrder
from textmix.readers import document_ids, epochs
from textmix.readers.budgets import Budget
from textmix.readers.splits import Epochs, FileMap, OpenSplit, WrappedEpochs
from textmix.readers.subsets import Subset


class _Position(NamedTuple):
    """Which copies of the documents are being read, from 0, and the state within that pass."""

    copy: int = 0
    within: State = None


class _SubsetEpochs(WrappedEpochs):
    def __init__(self, inner: Epochs, subset: Subset):
        super().__init__(inner)
        self._subset = subset
        self.fetch = inner.fetch
        self.row_bytes = inner.row_bytes
        self.store = inner.store

    def file_map(self) -> FileMap | None:
        return self.inner.file_map()

    def _copies(self, block: Block, copy: int) -> Block:
        """Returns the records that have a copy with this number."""
        if not self._subset.needs_ids:
            return block
        documents = block.meta[:, DOCUMENT]
        if self.store is not None:
            documents = self.store.id_hashes(np.ascontiguousarray(block.meta[:, PLACE]))

        rows, copies = self._subset.copies(documents)
        keep = np.zeros(len(block), bool)
        keep[rows[copies > copy]] = True
        return block.counting(Count.READ, ~keep).only(keep)

    def open(self, epoch: int, state: State) -> Stream:
        passes = self._subset.passes
        first, within = _Position(*state or ())
        for copy in range(first, passes):
            for block, after in self.inner.open(epoch * passes + copy, within):
                yield self._copies(block, copy), _Position(copy, after)
            within = None


class _SubsetSplit(OpenSplit):
    def __init__(self, whole: OpenSplit, subset: Subset, keeps_neighbours: bool = False):
        self.name = whole.name
        self.schema = whole.schema
        self.has_ids = whole.has_ids
        self.is_indexed = whole.is_indexed
        self.is_remote = whole.is_remote
        self.listing = whole.listing
        self.projection = whole.projection
        self._whole = whole
        self._keeps_neighbours = keeps_neighbours
        self._subset = subset

    def projected(self, projection: Projection, keeps_neighbours: bool = False) -> OpenSplit:
        projected = self._whole.projected(projection, keeps_neighbours)
        return _SubsetSplit(projected, self._subset, keeps_neighbours)

    def with_ids(self, id_field: str) -> OpenSplit:
        return _SubsetSplit(self._whole.with_ids(id_field), self._subset, self._keeps_neighbours)

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        passes = self._whole.epochs(lane, budget)
        if self._subset.passes > 1 and not self._keeps_neighbours:
            passes = epochs.shuffled(passes)  # So no pool holds two copies of a document.
        return _SubsetEpochs(passes, self._subset)

    def sample(self, task: str) -> Epochs:
        return self._whole.sample(task)


def of(whole: OpenSplit, subset: Subset, id_field: str) -> OpenSplit:
    """Returns the split with a subset's amounts. Its conditions are left to a step."""
    if subset.repeat_fields:
        raise TextmixError(
            f"repeats={subset.repeat_fields[0]!r} names a field, which needs a cache. Cache the "
            "task and pass use_cached=True, or make a subset for each number of repeats."
        )
    if subset.needs_ids:
        document_ids.require(whole.has_ids)
        return _SubsetSplit(whole.with_ids(id_field), subset)
    return whole if subset.keeps_all else _SubsetSplit(whole, subset)
