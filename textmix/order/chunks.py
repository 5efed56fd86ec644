"""The order of a streamed split: which parts of its chunks a lane reads in each epoch, and when."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from textmix.core import seeds
from textmix.core.shards import ShardInfo
from textmix.order import dealing, windows
from textmix.order.chunk_table import ChunkTable
from textmix.order.dealing import ChunkDeal, Part
from textmix.order.orders import LaneOrder

_TINY_BYTES = 4 << 20  # Larger parts are not read to see whether their epochs are tiny.


class ChunkOrder(abc.ABC):
    """One lane's parts.

    Attributes:
      is_dealt: Whether each epoch gives the lane other parts.
      places_are_lines: Whether a record's place in its chunk is its line or row. Otherwise it
        counts only the good records.
    """

    is_dealt = True
    places_are_lines = True

    def __init__(self, lane: LaneOrder):
        self._lane = lane

    @abc.abstractmethod
    def parts(self, epoch: int) -> Sequence[Part]:
        """Returns what the lane reads in an epoch, in the order in which it starts each part."""

    @property
    def open_chunks(self) -> int:
        """How many parts are read in turn."""
        return self._lane.order.open_chunks

    @property
    def may_be_tiny(self) -> bool:
        """Whether all epochs have the same records, and those may be very few."""
        return False


class _PermutedParts(Sequence[Part]):
    """A lane's chunks of one epoch. Each is worked out when it is asked for."""

    def __init__(self, total: int, lane: LaneOrder, epoch: int):
        self._total = total
        self._lane = lane
        self._epoch = epoch
        self._count = dealing.record_count(total, lane.shard, epoch)
        self._seed = lane.seed("chunks", epoch)
        self._deal_seed = lane.deal_seed

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        place = range(self._count)[index]
        if isinstance(place, range):
            return [self[each] for each in place]

        own = np.array([place])
        if self._lane.order.shuffle:
            own = windows.permuted(place, place + 1, self._count, self._seed)
        shard = self._lane.shard
        chunks = dealing.record_positions(own, self._total, shard, self._epoch, self._deal_seed)
        return Part(int(chunks[0]))


class PermutedChunks(ChunkOrder):
    """Deals very many chunks of about one size, at no cost for those that are not yet read.

    Of each *n* neighbours, each of the *n* lanes gets one. A lane then permutes its own.
    """

    def __init__(self, count: int, lane: LaneOrder):
        super().__init__(lane)
        self._count = count

    def parts(self, epoch: int) -> Sequence[Part]:
        return _PermutedParts(self._count, self._lane, epoch)


class TableOrder(ChunkOrder):
    """An order that lists all the lane's parts, from a table of the chunks.

    Args:
      keeps_neighbours: Whether a file must be read in order, as a later step may depend on that.
    """

    def __init__(self, table: ChunkTable, lane: LaneOrder, keeps_neighbours: bool):
        super().__init__(lane)
        self._table = table
        self._keeps_neighbours = keeps_neighbours

    @abc.abstractmethod
    def _own_parts(self, epoch: int) -> list[Part]:
        """Returns what the lane reads in an epoch, in the order of the split."""

    @property
    def open_chunks(self) -> int:
        return 1 if self._keeps_neighbours else self._lane.order.open_chunks

    def parts(self, epoch: int) -> list[Part]:
        parts = self._own_parts(epoch)
        if not self._lane.order.shuffle:
            return parts
        if self._keeps_neighbours:
            by_file = itertools.groupby(parts, lambda part: self._table.files[part.chunk])
            return self._shuffled_groups([list(group) for _, group in by_file], epoch)
        return self._shuffled(parts, epoch)

    def _shuffled_groups(self, groups: Sequence[Sequence[Part]], epoch: int) -> list[Part]:
        permutation = seeds.permutation(len(groups), self._lane.seed("chunks", epoch))
        return [part for index in permutation for part in groups[index]]

    def _shuffled(self, parts: list[Part], epoch: int) -> list[Part]:
        # The seed is not the lane's own, so lanes that share a chunk come to it at about one time.
        seed = seeds.derive(self._lane.order.seed, self._lane.task, "chunks", epoch)
        chunks = np.array([part.chunk for part in parts], np.int64)
        keys = seeds.scramble(chunks, seed)
        return [parts[index] for index in np.argsort(keys, kind="stable")]


class FixedParts(TableOrder):
    """Reads the same parts in every epoch, as the only lane of a run does."""

    is_dealt = False

    def __init__(
        self, table: ChunkTable, lane: LaneOrder, keeps_neighbours: bool, parts: list[Part]
    ):
        super().__init__(table, lane, keeps_neighbours)
        self._parts = parts

    def _own_parts(self, epoch: int) -> list[Part]:
        return self._parts

    @property
    def may_be_tiny(self) -> bool:
        size = self._table.sizes[[part.chunk for part in self._parts]].sum()
        return size <= _TINY_BYTES and not self._table.nondeterminism


class EvenRanges(TableOrder):
    """Gives each lane an even range of the records. In an endless run, each epoch's is the next."""

    def _own_parts(self, epoch: int) -> list[Part]:
        lane = self._lane
        shift = 0 if lane.order.is_finite else epoch
        shard = ShardInfo((lane.shard.index + shift) % lane.lanes, lane.lanes)
        return dealing.even_range(self._table.counts(), shard)


class DealtChunks(TableOrder):
    """Gives the lane other chunks in each epoch, from all over the split.

    `deal_for` takes a number of lanes and a seed. The lanes of a host share what it gives.
    """

    def __init__(
        self,
        table: ChunkTable,
        lane: LaneOrder,
        keeps_neighbours: bool,
        deal_for: Callable[[int, int], ChunkDeal],
    ):
        super().__init__(table, lane, keeps_neighbours)
        self._deal = deal_for(lane.lanes, lane.deal_seed)

    def _own_parts(self, epoch: int) -> list[Part]:
        parts = self._deal.parts(self._lane.shard.index, epoch)
        if self._lane.order.cut == "coarse" or self._table.is_small:
            return parts
        return [self._with_another_stripe(part, epoch) for part in parts]

    def _with_another_stripe(self, part: Part, epoch: int) -> Part:
        """Turns the stripes of a shared chunk. In one with few records, the last are empty."""
        if part.stripes == 1:
            return part
        turn = seeds.derive(self._lane.deal_seed, "stripes", epoch, part.chunk)
        return dataclasses.replace(part, stripe=(part.stripe + turn) % part.stripes)
