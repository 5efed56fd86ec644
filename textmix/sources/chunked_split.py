"""The open split of a source that lists its records as chunks."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Mapping

from textmix.core.projection import Projection
from textmix.core.shards import WHOLE
from textmix.core.steps import Schema
from textmix.core.streams import STATE_VERSION
from textmix.order import kinds
from textmix.order.orders import LaneOrder
from textmix.readers.budgets import Budget
from textmix.readers.chunked import ListedChunks
from textmix.readers.chunks import Listing
from textmix.readers.splits import Epochs, OpenSplit
from textmix.readers.token_files import TokenRows
from textmix.sources import names
from textmix.sources.documents import Documents


class ChunkedSplit(OpenSplit):
    """A listing, and what one task needs of it.

    Args:
      file_names: Gives the name by which ids call each file, by its path.
      cuts_by_bytes: Whether its pieces end at the same records, whatever is parsed.
    """

    has_ids = True
    listing: Listing

    def __init__(
        self,
        name: str,
        listing: Listing,
        file_names: Callable[[names.Naming], Mapping[str, str]] = lambda naming: {},
        cuts_by_bytes: bool = False,
    ):
        self.name = name
        self.schema = Schema(listing.spec)
        self.listing = listing
        self._file_names = file_names
        self._cuts_by_bytes = cuts_by_bytes
        self._keeps_neighbours = False
        self._id_field: str | None = None
        # All the splits that are derived from this one share it.
        self._chunks: dict[Hashable, ListedChunks] = {}

    def projected(self, projection: Projection, keeps_neighbours: bool = False) -> ChunkedSplit:
        split = copy.copy(self)
        split.projection = projection
        split._keeps_neighbours = keeps_neighbours
        return split

    def with_ids(self, id_field: str) -> ChunkedSplit:
        split = copy.copy(self)
        split._id_field = id_field
        return split

    def by_index(self) -> OpenSplit:
        index = self.listing.stored.index
        if index is None:
            return self
        file_names = functools.partial(self._file_names, names.of_run(STATE_VERSION))
        return TokenRows(self, index, file_names)

    def _needed(self, projection: Projection | None, lane: LaneOrder) -> Listing:
        listing = self.listing
        if not (self._keeps_neighbours and lane.order.cut == "fine"):  # That order lists them all.
            listing = listing.recut(lane.order.cut)
        if self._id_field is None:
            return listing.narrowed(projection)
        is_in_order = not lane.order.shuffle and lane.shard == WHOLE
        file_names = functools.partial(self._file_names, names.of_run(lane.order.since_format))
        documents = Documents(listing, self._id_field, file_names, is_in_order)
        return documents.identified(projection, may_recut=self._cuts_by_bytes)

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        projection = None if kinds.is_format1(lane.order) else self.projection
        naming = names.of_run(lane.order.since_format)
        key = projection, self._id_field, naming, lane.order.cut, self._keeps_neighbours
        if key not in self._chunks:
            self._chunks.setdefault(key, ListedChunks(self.name, self._needed(projection, lane)))
        keeps_neighbours = self._keeps_neighbours and lane.order.shuffle
        return self._chunks[key].epochs(lane, budget, keeps_neighbours)
