"""An open split that holds only those records of another that a step keeps."""

from __future__ import annotations

from collections.abc import Callable

from textmix.core.projection import Projection
from textmix.core.steps import Schema, Step
from textmix.core.streams import State, Stream
from textmix.order.orders import LaneOrder
from textmix.readers.budgets import Budget
from textmix.readers.splits import Epochs, OpenSplit, WrappedEpochs

StepMaker = Callable[[Schema], Step]


class _FilteredEpochs(WrappedEpochs):
    def __init__(self, inner: Epochs, make_filter: StepMaker):
        super().__init__(inner)
        self._filter = make_filter(inner.schema)

    def open(self, epoch: int, state: State) -> Stream:
        return self.inner.plan(epoch).then(self._filter).open(state)


class FilteredSplit(OpenSplit):
    def __init__(self, inner: OpenSplit, make_filter: StepMaker):
        self.name = inner.name
        self.schema = inner.schema
        self.has_ids = inner.has_ids
        self._inner = inner
        self._make_filter = make_filter

    def projected(self, projection: Projection, keeps_neighbours: bool = False) -> FilteredSplit:
        return FilteredSplit(self._inner.projected(projection, keeps_neighbours), self._make_filter)

    def with_ids(self, id_field: str) -> FilteredSplit:
        return FilteredSplit(self._inner.with_ids(id_field), self._make_filter)

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        return _FilteredEpochs(self._inner.epochs(lane, budget), self._make_filter)

    def sample(self, task: str) -> Epochs:
        return _FilteredEpochs(self._inner.sample(task), self._make_filter)
