"""Passes: the plan of each epoch, and how epochs are shuffled and strung together."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from textmix.core import blocks, columns, seeds, streams, wire
from textmix.core.blocks import KEY, PLACE, Block, Count
from textmix.core.errors import Barren
from textmix.core.plans import Plan, Step
from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.streams import State, Stream

T = TypeVar("T")
Pass = Callable[[int], Plan]  # From an epoch's number to its plan.
# Starting an epoch costs as much as a thousand examples, so epochs up to this size are held in
# memory and made many at a time. These limits decide the order, and so what a saved state means.
_TINY_ROWS, _TINY_BYTES = 512, 64 << 10


@dataclasses.dataclass(frozen=True)
class Reading:
    """One request for a task's data.

    Attributes:
      split, shuffle, seed, shard, sequence_length, use_cached: As the user gave them.
      epochs: How many passes to make. None is endless.
      trims: Whether the task trims its output features to `sequence_length`.
      whole: Whether the packer deals with long examples, so that no EOS step may trim them.
      keep: The features that are wanted beside the output features. None wants all.
      task: The task's name, and `index` its number in the blocks.
      share: The task's part of the pipeline's work.
      lanes: How many such pipelines this process runs. It never changes a result.
      part: Tells apart the jobs that cache one split, so that their draws differ.
      buffer: How many examples of a `tf.data.Dataset` a shuffle mixes, at least.
      in_file_order: Whether a later step may depend on the order within a file.
      counting: Whether a loader reads, with one seed on all hosts, and tallies each example.
      blank: Whether only lengths matter, so that a cache's tokens need not be read.
      service: The address of the tf.data service whose workers read and preprocess, if any.
      memo: Work that the lanes of one loader share.
    """

    split: str
    shuffle: bool = False
    seed: int = 0
    shard: ShardInfo = WHOLE
    sequence_length: Mapping[str, int] | None = None
    use_cached: bool = False
    epochs: int | None = 1
    trims: bool = True
    whole: bool = False
    keep: Collection[str] | None = None
    task: str = ""
    index: int = 0
    share: float = 1.0
    lanes: int = 1
    part: int = 0
    buffer: int | None = None
    in_file_order: bool = False
    counting: bool = False
    blank: bool = False
    service: str | None = None
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def label(self) -> str:
        return f"Task {self.task!r}, split {self.split!r}: " if self.task else ""

    @property
    def load(self) -> float:
        """The task's part of the whole process's work."""
        return self.share / self.lanes

    @property
    def block_share(self) -> float:
        """The share that sizes its blocks. Small blocks are slow, so a few lanes keep theirs."""
        return self.share * min(1, 4 / self.lanes)

    @property
    def pool_bytes(self) -> int:
        """How much a shuffle mixes at once: the tasks of a mixture share 64 MiB."""
        return int(min(16 << 20, max(256 << 10, (64 << 20) * self.share)))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def order_seed(self, *purpose: int | str) -> int:
        reader = self.shard.index, self.shard.num_shards, self.part
        return seeds.derive(self.seed, self.task, *reader, *purpose)

    def key_seed(self, *purpose: int | str) -> int:
        return seeds.derive(self.task, *purpose)

    def own_key_seed(self, *purpose: int | str) -> int:
        """For examples with no fixed place in the source. The run's seed enters with each step."""
        return self.key_seed(self.shard.index, self.shard.num_shards, self.part, *purpose)

    def plan(self, start: streams.Opener, schema: Any, **fields: Any) -> Plan:
        tasks = (self.task,) if self.task else ()
        return Plan(start, schema, label=self.label, share=self.load, tasks=tasks, **fields)


def shuffled(source: Pass, reading: Reading) -> Pass:
    """Permutes each epoch a pool at a time, if the reading asks for a shuffle.

    A state names the pool and the examples given from it, so resuming reads one pool again.
    """
    if not reading.shuffle:
        return source

    def epoch_plan(epoch: int) -> Plan:
        plan = source(epoch)
        max_rows = 8 * (reading.buffer or 1000) if plan.per_example else 1 << 20

        def pools(state: State) -> Stream:
            number, before = state or (0, None)
            pool, rows, size = [], 0, 0
            for item in itertools.chain(plan.open(before), [None]):
                if item is not None:
                    pool.append(item[0])
                    before, rows = item[1], rows + len(item[0])
                    size += columns.weight(item[0].data)
                if pool and (item is None or rows >= max_rows or size >= reading.pool_bytes):
                    order = seeds.permutation(rows, reading.order_seed("pool", epoch, number))
                    block, number = blocks.concatenate(pool), number + 1
                    pool, rows, size = [], 0, 0
                    block = block.permuted(order)
                    yield block, [number, before]

        return dataclasses.replace(plan, start=pools, steps=())

    return epoch_plan


def _if_tiny(plan: Plan) -> Block | None:
    """Returns all of an epoch that is tiny and like every other."""
    held, rows, size = [], 0, 0
    for block, _ in plan.open() if plan.alike() else ():
        held.append(block)
        rows, size = rows + len(block), size + columns.weight(block.data)
        if rows > _TINY_ROWS or size > _TINY_BYTES:
            return None
    return blocks.concatenate(held) if rows else None


def _tiny_epochs(epoch: Block, numbers: range, reading: Reading) -> Block:
    """Returns many epochs at once, each in its own order and with its own keys."""
    size, count = len(epoch), len(numbers)
    epoch_seeds = seeds.scramble(np.array(numbers), reading.own_key_seed("tiny"))
    keys = seeds.scramble(epoch.meta[None, :, PLACE], epoch_seeds[:, None])
    order = np.tile(np.arange(size), (count, 1))
    if reading.shuffle:
        order = np.argsort(seeds.scramble(keys, reading.order_seed("tiny")), axis=1)
    meta = epoch.meta[order.ravel()]
    meta[:, KEY] = np.take_along_axis(keys, order, 1).view(np.int64).ravel()
    each = epoch.noting(reading.index, Count.PASSES, 1, owner=size).tally
    tally = np.tile(each, (count, 1))
    tally[:, 0] += np.repeat(np.arange(count) * size, len(each))
    return Block(columns.take(epoch.data, order.ravel()), meta, tally)


def repeated(source: Pass, reading: Reading, row_bytes: float = 1.0) -> Plan:
    """Strings epochs together, in blocks that suit rows which will grow to `row_bytes`."""
    first, last = source(0), sys.maxsize if reading.epochs is None else reading.epochs
    tiny = functools.cache(lambda: _if_tiny(source(1)))

    def epochs(state: State) -> Stream:
        epoch, within = state or (0, None)
        nothing = Block.of(wire.empty(first.schema.spec))
        while epoch < last:
            if epoch and (held := tiny()):
                numbers = range(epoch, min(epoch + _TINY_ROWS // len(held), last))
                yield _tiny_epochs(held, numbers, reading), [epoch := numbers.stop, None]
                continue
            found = within is not None
            for block, after in (source(epoch) if epoch else first).open(within):
                found = found or len(block) > 0
                yield block, [epoch, after]
            if reading.epochs is None and not found:
                raise Barren(
                    f"{reading.label}it has no examples, so it cannot repeat endlessly. Check its "
                    "files and filters, or leave it out of the mixture."
                )
            epoch, within = epoch + 1, None
            yield nothing.noting(reading.index, Count.PASSES, 1), [epoch, None]

    share = reading.block_share
    start = streams.resized(epochs, share, streams.block_rows(share, row_bytes))
    plan = dataclasses.replace(first, start=start, steps=(), endless=reading.epochs is None)
    count = Step("count", first.schema, lambda block: block.counting(Count.READ, 1))
    return plan.then(count) if reading.counting else plan
