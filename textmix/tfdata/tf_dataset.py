"""Epochs of data that only tf.data can produce: users' sources, and their own steps."""

import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import tensorflow as tf

from textmix import files, fingerprints
from textmix.core import seeds, tf_private
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.steps import Schema
from textmix.core.streams import State, Stream
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.readers.budgets import Budget
from textmix.readers.plans import Plan
from textmix.readers.splits import Epochs, OpenSplit
from textmix.tfdata import bridge, nondeterminism
from textmix.tfdata.iterators import PIECE_ROWS, DatasetReader

_TINY_PIECES = 4  # A source that ends within these is held in memory after its first epoch.
_TINY_BYTES = 1 << 20
_SOURCE_INDEX = -1  # Stands for the source where a preprocessor has its index.

# Makes a source's dataset, from whether to shuffle, a seed and a shard.
SourceFunction = Callable[[bool, int, ShardInfo], tf.data.Dataset]


def pieces(dataset: tf.data.Dataset) -> Iterator[pa.Array]:
    """Yields a dataset's examples as columns."""
    return (column for column, _ in DatasetReader(dataset, share=0.0).read())


def _constants(dataset: tf.data.Dataset) -> list[Any]:
    """Returns the tensors in a dataset's graph that hold text or data. Scalars may be seeds."""
    try:
        nodes = tf_private.nodes_of(dataset)
    except tf.errors.OpError:  # It is over 2 GB, or holds a resource.
        return []
    tensors = [node.attr["value"].tensor for node in nodes if node.op == "Const"]
    return [tensor for tensor in tensors if tensor.tensor_content or tensor.string_val]


def contents(dataset: tf.data.Dataset) -> tuple[list[files.File], str]:
    """Returns the local files that a dataset names, and a digest of the data that it holds."""
    paths: set[str] = set()
    held: list[Any] = []
    for tensor in _constants(dataset):
        if tensor.string_val and os.path.isfile(tensor.string_val[0]):
            names = list(map(os.fsdecode, tensor.string_val))
            paths.update(names)
            held.append(np.argsort(names).tolist())  # Their order counts, and their folder not.
        elif tensor.tensor_content or len(tensor.string_val) > 1:
            held.append(hashlib.sha256(tensor.SerializeToString()).hexdigest())
    named = [file for path in sorted(paths) if os.path.isfile(path) for file in files.match(path)]
    return named, fingerprints.digest(sorted(held, key=str))


@dataclasses.dataclass
class _Pass:
    """The epoch that a user's dataset serves. One that holds no randomness can serve others too."""

    epoch: int


class _Built(NamedTuple):
    """A user's dataset, with what reads it."""

    serves: _Pass
    dataset: tf.data.Dataset
    findings: nondeterminism.Findings
    reader: DatasetReader
    is_reusable: bool


class _DatasetEpochs(Epochs):
    """Has a user's code build a dataset for each epoch, under that epoch's seeds.

    Args:
      build: Builds it.
      what, index: What messages call that code, and its index among the task's preprocessors.
      must_repeat: Whether the same seed must give the same dataset, also in what Python does.

    Attributes:
      findings: What the first epoch's dataset holds.
    """

    per_example = True

    def __init__(
        self,
        split: str,
        lane: LaneOrder,
        budget: Budget,
        build: Callable[[_Pass], tf.data.Dataset],
        what: str,
        index: int,
        must_repeat: bool = False,
    ):
        super().__init__(split, Schema(None), lane, budget)
        self._build = build
        self._what = what
        self._index = index

        first = self._built(0)
        self._spare = [first]
        self.schema = Schema(first.reader.spec)
        self.findings = first.findings

        # Building it again shows a shuffle done in Python, and one that tf.random.set_seed seeded.
        if any(self.findings.seeds) or (must_repeat and not self.findings.disorder):
            second = self._built(0)
            is_same = first.findings.seeds == second.findings.seeds
            if is_same and must_repeat:
                is_same = contents(first.dataset)[1] == contents(second.dataset)[1]
            if not is_same:
                self.findings.disorder = nondeterminism.UNSEEDED
        self.nondeterminism = tuple(
            f"{self.label}{what} {reason}" for reason in self.findings.nondeterminism
        )

    def _built(self, epoch: int) -> _Built:
        label = f"{self.label}{self._what}: "
        serves = _Pass(epoch)
        seed = seeds.derive(self.lane.order.seed, self._index)
        with seeds.map_seed_manager(seed), seeds.one_epoch(self.lane.lane_key_seed(epoch)) as drawn:
            dataset = self._build(serves)
        if not isinstance(dataset, tf.data.Dataset):
            kind = type(dataset).__name__
            raise TextmixError(f"{label}it returned {kind}. It must return a tf.data.Dataset.")

        bridge.start_as_of(dataset, self.lane.order.since_format)
        findings = nondeterminism.examine(dataset)
        reader = DatasetReader(dataset, self.budget.load, label)
        return _Built(serves, dataset, findings, reader, not findings.seeds and not drawn.used)

    def _built_for(self, epoch: int) -> _Built:
        try:
            built = self._spare.pop()
        except IndexError:
            return self._built(epoch)
        if built.serves.epoch != epoch and not built.is_reusable:
            return self._built(epoch)
        built.serves.epoch = epoch
        return built

    def open(self, epoch: int, state: State) -> Stream:
        built = self._built_for(epoch)
        seed = self.lane.lane_key_seed("keys", self._index, epoch)
        for data, after in built.reader.read(state, snapshots=not self.findings.nondeterminism):
            yield Block.of(data, seed, (after.pieces - 1) * PIECE_ROWS), after
        if built.is_reusable:
            self._spare.append(built)


def _own_rows(block: Block, first: int, shard: ShardInfo) -> Block:
    """Returns every n-th of a dataset's examples. The block starts with the one at `first`."""
    kept = np.arange((shard.index - first) % shard.num_shards, len(block), shard.num_shards)
    return Block(block.data.take(kept), block.meta[kept])


class _SourceEpochs(Epochs):
    """Reads a source's dataset. Unless it shards itself, a lane keeps every n-th example."""

    per_example = True

    def __init__(
        self, split: str, lane: LaneOrder, budget: Budget, make: SourceFunction, shards_itself: bool
    ):
        super().__init__(split, Schema(None), lane, budget)
        self._make = make
        self._is_own_shard = lane.shard != WHOLE and shards_itself
        self._keeps_own_rows = lane.shard != WHOLE and not shards_itself

        self._whole = self._dataset_epochs(lane.order.shuffle)
        findings = self._whole.findings
        if self._keeps_own_rows and (findings.disorder or findings.generator):
            self._whole = self._dataset_epochs(shuffle=False)
            if disorder := self._whole.findings.disorder:
                raise TextmixError(
                    f"{self.label}shards would overlap, because the source {disorder}"
                )
        self.schema = self._whole.schema
        self.nondeterminism = self._whole.nondeterminism

    def _dataset_epochs(self, shuffle: bool) -> _DatasetEpochs:
        order = self.lane.order
        is_sharded = self.lane.shard != WHOLE
        common = self.lane
        if is_sharded:  # All shards must see one order, even if each host has a seed of its own.
            agreed = dataclasses.replace(order, seed=order.seed if order.is_seed_shared else 0)
            common = dataclasses.replace(self.lane, order=agreed, shard=WHOLE)

        def build(serves: _Pass) -> tf.data.Dataset:
            if shuffle:
                seeds.next_seed()  # The function may use its seed in Python, unseen.
            seed = common.seed("source", serves.epoch) % 2**31
            return self._make(shuffle, seed, self.lane.shard)

        must_repeat = is_sharded or order.is_seed_shared
        return _DatasetEpochs(
            self.split, common, self.budget, build, "the source", _SOURCE_INDEX, must_repeat
        )

    @functools.cached_property
    def _tiny_epoch(self) -> list[tuple[Block, State]] | None:
        """Starting a dataset takes milliseconds, which would stall epochs of a few examples."""
        findings = self._whole.findings
        if findings.generator or findings.callbacks or self._is_own_shard:
            return None
        unshuffled = self._dataset_epochs(shuffle=False)
        if unshuffled.findings.nondeterminism or unshuffled.findings.seeds:
            return None

        passes = [(self._whole, 0), (self._whole, 1)] if self.lane.order.shuffle else []
        examples_of_passes = set()
        for epochs, epoch in [*passes, (unshuffled, 0)]:
            held = list(itertools.islice(epochs.open(epoch, None), _TINY_PIECES + 1))
            size = sum(block.data.nbytes for block, _ in held)
            if len(held) > _TINY_PIECES or size > _TINY_BYTES:
                return None
            examples = [repr(example) for block, _ in held for example in block.data.to_pylist()]
            examples_of_passes.add(tuple(sorted(examples)))
        return held if len(examples_of_passes) == 1 else None  # Else the seed picks the examples.

    def may_be_tiny(self) -> bool:
        return self._tiny_epoch is not None

    def open(self, epoch: int, state: State) -> Stream:
        held = self._tiny_epoch if epoch else None
        if held is None:
            stream = self._whole.open(epoch, state)
        else:
            stream = iter(held[state[0] if state else 0 :])

        seed = self.lane.lane_key_seed("keys", epoch)
        for block, after in stream:
            first = (after.pieces - 1) * PIECE_ROWS
            block = Block.of(block.data, seed, first)
            if self._keeps_own_rows:
                block = _own_rows(block, first, self.lane.shard)
            yield block, after


class DatasetSplit(OpenSplit):
    """A split whose records come from a user's `tf.data.Dataset`.

    Args:
      make: Makes the dataset.
      own_shard: If that dataset holds only the shard that `make` is given, one that this host
        reads. It shows the fields, as the whole split may be too much for a host.
    """

    def __init__(self, name: str, make: SourceFunction, own_shard: ShardInfo | None = None):
        self.name = name
        self._make = make
        self._shards_itself = own_shard is not None
        self._sample = self.epochs(defaults.one_pass(shard=own_shard or WHOLE), Budget())
        self.schema = self._sample.schema

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        return _SourceEpochs(self.name, lane, budget, self._make, self._shards_itself)

    def sample(self, task: str) -> Epochs:
        return self._sample


def through_step(
    upstream: Epochs,
    epoch_plan: Callable[[int], Plan],
    step: Callable[[tf.data.Dataset], tf.data.Dataset],
    name: str,
    index: int,
) -> Epochs:
    """Hands each epoch to a `Dataset -> Dataset` function, and forms blocks again after it.

    Args:
      upstream: The lane's records.
      epoch_plan: Gives an epoch of those after the earlier steps.
      step, name, index: The function, its name, and its index among the task's preprocessors.
    """
    before = epoch_plan(0)

    def build(serves: _Pass) -> tf.data.Dataset:
        def stream(state: State) -> Stream:
            epoch, within = state or (serves.epoch, None)
            return ((block, [epoch, after]) for block, after in epoch_plan(epoch).open(within))

        examples = dataclasses.replace(before, start=stream, steps=(), per_example=False)
        return step(bridge.as_dataset(examples))

    what = f"step {name!r}"
    epochs = _DatasetEpochs(upstream.split, upstream.lane, upstream.budget, build, what, index)
    epochs.schema = before.schema.with_spec(epochs.schema.spec)
    epochs.is_dealt = upstream.is_dealt
    epochs.nondeterminism = before.nondeterminism + epochs.nondeterminism
    return epochs
