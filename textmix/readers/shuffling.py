"""Shuffles a streamed epoch a pool at a time. Resuming reads one pool again."""

import functools
from collections.abc import Callable, Generator
from typing import NamedTuple

from textmix.core import blocks, seeds, streams
from textmix.core.blocks import Block
from textmix.core.streams import State, Stream
from textmix.order import kinds
from textmix.readers.splits import Epochs, WrappedEpochs
from textmix.runtime import threads


class _Position(NamedTuple):
    """How many pools were given, the source's state after the last, and what of the next is."""

    number: int = 0
    source: State = None
    given: int = 0


class _Pool(NamedTuple):
    """Permuted records, their size, and the positions before and after them."""

    records: Block
    size: int
    before: _Position
    after: _Position


FillPool = Callable[[], _Pool | None]


class _PooledEpochs(WrappedEpochs):
    def __init__(self, inner: Epochs):
        super().__init__(inner)
        self.is_shuffled = True
        self._limit = kinds.pool_limit(inner.lane, inner.per_example)

    def _next_pool(self, source: Stream, epoch: int, before: _Position) -> _Pool | None:
        """Reads the source until a pool is full."""
        pieces = []
        records = 0
        size = 0
        for block, after in source:  # noqa: B007
            pieces.append(block)
            records += len(block)
            size += self.weight(block.data)
            if self._limit.is_reached(len(pieces), records, size):
                break
        if not pieces:
            return None

        permutation = seeds.permutation(records, self.lane.seed("pool", epoch, before.number))
        permuted = blocks.concatenate(pieces, permutation)
        return _Pool(permuted, size, before, _Position(before.number + 1, after))

    def _is_worth_filling_ahead(self, pool: _Pool) -> bool:
        """The lanes of a host that has several keep the cores busy while one fills its pool."""
        return self.budget.lanes == 1 and pool.size > 2 * streams.BLOCK_BYTES

    def _parts(
        self, pool: _Pool, source: Stream, epoch: int
    ) -> Generator[tuple[Block, State], None, FillPool]:
        """Yields what is left of a pool, and returns what gives the next."""
        fill_next: FillPool = functools.partial(self._next_pool, source, epoch, pool.after)
        given = pool.before.given
        records = pool.records.split(given)[1] if given else pool.records
        if self._is_worth_filling_ahead(pool) and len(records) > 1:
            # The next is filled only once this one is under way, so that a start is quick.
            first_part, records = records.split(max(len(records) // 4, 1))
            yield first_part, pool.before._replace(given=given + len(first_part))
            fill_next = threads.in_background(fill_next)
        yield records, pool.after
        return fill_next

    def open(self, epoch: int, state: State) -> Stream:
        start = _Position(*state or ())
        source = self.inner.open(epoch, start.source)
        fill_next: FillPool = functools.partial(self._next_pool, source, epoch, start)
        while pool := fill_next():
            fill_next = yield from self._parts(pool, source, epoch)
            del pool  # It would else be held while the next is filled.


def shuffled(epochs: Epochs) -> Epochs:
    """Returns the same epochs in a random order, if their order asks for one."""
    if epochs.is_shuffled or not epochs.lane.order.shuffle:
        return epochs
    return _PooledEpochs(epochs)
