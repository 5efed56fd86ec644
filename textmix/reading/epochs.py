"""The plan of each epoch, and how epochs are shuffled and strung together."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable

import numpy as np

from textmix.engine import blocks, columns, seeds, specs, streams
from textmix.engine.blocks import KEY, PLACE, Block, Count
from textmix.engine.errors import EmptyStreamError
from textmix.engine.plans import Plan, Step
from textmix.engine.requests import ReadRequest
from textmix.engine.streams import State, Stream

EpochPlanner = Callable[[int], Plan]  # From an epoch's number to its plan.
# Starting an epoch costs as much as a thousand examples, so epochs up to this size are held in
# memory and made many at a time. These limits decide the order, and so what a saved state means.
_TINY_ROWS, _TINY_BYTES = 512, 64 << 10


def shuffled(source: EpochPlanner, request: ReadRequest) -> EpochPlanner:
    """Permutes each epoch a pool at a time, if the reading asks for a shuffle.

    A state names the pool and the examples given from it, so resuming reads one pool again.
    """
    if not request.shuffle:
        return source

    def epoch_plan(epoch: int) -> Plan:
        plan = source(epoch)
        max_rows = 8 * (request.buffer or 1000) if plan.per_example else 1 << 20

        def pools(state: State) -> Stream:
            number, before = state or (0, None)
            pool, rows, size = [], 0, 0
            for item in itertools.chain(plan.open(before), [None]):
                if item is not None:
                    pool.append(item[0])
                    before, rows = item[1], rows + len(item[0])
                    size += columns.weight(item[0].data)
                if pool and (item is None or rows >= max_rows or size >= request.pool_bytes):
                    order = seeds.permutation(rows, request.order_seed("pool", epoch, number))
                    block, number = blocks.concatenate(pool), number + 1
                    pool, rows, size = [], 0, 0
                    block = block.permuted(order)
                    yield block, [number, before]

        return dataclasses.replace(plan, start=pools, steps=())

    return epoch_plan


def _if_tiny(plan: Plan) -> Block | None:
    """Returns all of an epoch that is tiny and like every other."""
    held, rows, size = [], 0, 0
    for block, _ in plan.open() if plan.epochs_identical() else ():
        held.append(block)
        rows, size = rows + len(block), size + columns.weight(block.data)
        if rows > _TINY_ROWS or size > _TINY_BYTES:
            return None
    return blocks.concatenate(held) if rows else None


def _tiny_epochs(epoch: Block, numbers: range, request: ReadRequest) -> Block:
    """Returns many epochs at once, each in its own order and with its own keys."""
    size, count = len(epoch), len(numbers)
    epoch_seeds = seeds.scramble(np.array(numbers), request.own_key_seed("tiny"))
    keys = seeds.scramble(epoch.meta[None, :, PLACE], epoch_seeds[:, None])
    order = np.tile(np.arange(size), (count, 1))
    if request.shuffle:
        order = np.argsort(seeds.scramble(keys, request.order_seed("tiny")), axis=1)
    meta = epoch.meta[order.ravel()]
    meta[:, KEY] = np.take_along_axis(keys, order, 1).view(np.int64).ravel()
    each = epoch.noting(request.index, Count.PASSES, 1, owner=size).tally
    tally = np.tile(each, (count, 1))
    tally[:, 0] += np.repeat(np.arange(count) * size, len(each))
    return Block(columns.take(epoch.data, order.ravel()), meta, tally)


def repeated(source: EpochPlanner, request: ReadRequest, row_bytes: float = 1.0) -> Plan:
    """Strings epochs together, in blocks that suit rows which will grow to `row_bytes`."""
    first, last = source(0), sys.maxsize if request.epochs is None else request.epochs
    tiny = functools.cache(lambda: _if_tiny(source(1)))

    def epochs(state: State) -> Stream:
        epoch, within = state or (0, None)
        nothing = Block.of(specs.empty(first.schema.spec))
        while epoch < last:
            if epoch and (held := tiny()):
                numbers = range(epoch, min(epoch + _TINY_ROWS // len(held), last))
                yield _tiny_epochs(held, numbers, request), [epoch := numbers.stop, None]
                continue
            found = within is not None
            for block, after in (source(epoch) if epoch else first).open(within):
                found = found or len(block) > 0
                yield block, [epoch, after]
            if request.epochs is None and not found:
                raise EmptyStreamError(
                    f"{request.label}it has no examples, so it cannot repeat endlessly. Check its "
                    "files and filters, or leave it out of the mixture."
                )
            epoch, within = epoch + 1, None
            yield nothing.noting(request.index, Count.PASSES, 1), [epoch, None]

    share = request.block_share
    start = streams.resized(epochs, share, streams.block_rows(share, row_bytes))
    plan = dataclasses.replace(first, start=start, steps=(), endless=request.epochs is None)
    count = Step("count", first.schema, lambda block: block.counting(Count.READ, 1))
    return plan.then(count) if request.counting else plan
