"""Passes over data that only tf.data can produce: users' sources, and their own stages."""

import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from textmix.core import bridge, files, fingerprints, hazards, seeds
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.iterators import PIECE_ROWS, Pieces
from textmix.core.plans import Plan, Schema
from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.streams import State, Stream
from textmix.sources.passes import Pass, Reading

_TINY_PIECES = 4  # A source that ends within these is held in memory after its first epoch.


def pieces(dataset: tf.data.Dataset) -> Iterator[pa.Array]:
    """Yields a dataset's examples as columns."""
    return (column for column, _ in Pieces(dataset, share=0.0).read())


def _constants(dataset: tf.data.Dataset) -> list[Any]:
    """Returns the tensors in a dataset's graph that hold text or data. Scalars may be seeds."""
    policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    try:
        serialized = dataset._as_serialized_graph(external_state_policy=policy).numpy()
    except tf.errors.OpError:  # It is over 2 GB, or holds a resource.
        return []
    graph = tf.compat.v1.GraphDef.FromString(serialized)
    inner = [node for function in graph.library.function for node in function.node_def]
    tensors = [node.attr["value"].tensor for node in (*graph.node, *inner) if node.op == "Const"]
    return [tensor for tensor in tensors if tensor.tensor_content or tensor.string_val]


def contents(dataset: tf.data.Dataset) -> tuple[list[files.File], str]:
    """Returns the local files that a dataset names, and a digest of the data that it holds."""
    paths: set[str] = set()
    held: list[Any] = []
    for tensor in _constants(dataset):
        if tensor.string_val and os.path.isfile(tensor.string_val[0]):
            paths.update(names := list(map(os.fsdecode, tensor.string_val)))
            held.append(np.argsort(names).tolist())  # Their order counts, and their folder not.
        elif tensor.tensor_content or len(tensor.string_val) > 1:
            held.append(hashlib.sha256(tensor.SerializeToString()).hexdigest())
    found = [file for path in sorted(paths) if os.path.isfile(path) for file in files.match(path)]
    return found, fingerprints.digest(sorted(held, key=str))


class _Pipeline:
    """A user's dataset for one epoch. One that holds no randomness can serve the next too."""

    def __init__(self, build: Callable[["_Pipeline"], tf.data.Dataset], epoch: int, label: str):
        self.epoch = epoch
        self.dataset = build(self)
        if not isinstance(self.dataset, tf.data.Dataset):
            found = type(self.dataset).__name__
            raise TextmixError(f"{label}it returned {found}. It must return a tf.data.Dataset.")
        self.findings = hazards.examine(self.dataset)


def _pass(
    build: Callable[[_Pipeline], tf.data.Dataset],
    reading: Reading,
    what: str,
    stage: int,
    must_repeat: bool = False,
) -> tuple[Pass, hazards.Findings]:
    label = f"{reading.label}{what}: "

    def make(epoch: int) -> tuple[_Pipeline, Pieces, bool]:
        seed, salt = seeds.derive(reading.seed, stage), reading.own_key_seed(epoch)
        with seeds.map_seed_manager(seed), seeds.one_epoch(salt) as drawn:
            pipeline = _Pipeline(build, epoch, label)
        reusable = not pipeline.findings.seeds and not drawn.used
        return pipeline, Pieces(pipeline.dataset, reading.load, label), reusable

    spare = [make(0)]
    findings, schema = spare[0][0].findings, Schema(spare[0][1].spec)
    # Building it again shows a shuffle done in Python, and one that tf.random.set_seed seeded.
    if any(findings.seeds) or (must_repeat and not findings.disorder):
        builds = spare[0][0], make(0)[0]
        old, new = ([b.findings.seeds, must_repeat and contents(b.dataset)[1]] for b in builds)
        findings.disorder = findings.disorder if old == new else hazards.UNSEEDED
    reasons = tuple(f"{reading.label}{what} {reason}" for reason in findings.hazards)

    def stream(epoch: int, state: State) -> Stream:
        try:
            pipeline, source, reusable = spare.pop()
        except IndexError:
            pipeline, source, reusable = make(epoch)
        if pipeline.epoch != epoch and not reusable:
            pipeline, source, reusable = make(epoch)
        pipeline.epoch, seed = epoch, reading.own_key_seed("keys", stage, epoch)
        for data, after in source.read(state, snapshots=not reasons):
            yield Block.of(data, reading.index, seed, (after[0] - 1) * PIECE_ROWS), after
        if reusable:
            spare.append((pipeline, source, reusable))

    def epoch_plan(epoch: int) -> Plan:
        start = functools.partial(stream, epoch)
        return reading.plan(start, schema, hazards=reasons, per_example=True)

    return epoch_plan, findings


def _own_rows(block: Block, state: State, shard: ShardInfo) -> Block:
    first = (state[0] - 1) * PIECE_ROWS
    kept = np.arange((shard.index - first) % shard.num_shards, len(block), shard.num_shards)
    return Block(block.data.take(kept), block.meta[kept])


def source_pass(
    make: Callable[[bool, int], tf.data.Dataset], reading: Reading, shards_itself: bool = False
) -> Pass:
    """Reads `make(shuffle, seed)`. Unless it shards itself, a shard keeps every n-th example."""
    sharded = reading.shard != WHOLE
    # All shards must see one order, even if each host has a seed of its own.
    agreed = reading.seed if reading.counting else 0
    common = dataclasses.replace(reading, seed=agreed, shard=WHOLE) if sharded else reading

    def source(shuffle: bool) -> tuple[Pass, hazards.Findings]:
        def build(pipeline: _Pipeline) -> tf.data.Dataset:
            if shuffle:
                seeds.next_seed()  # The function may use its seed in Python, unseen.
            return make(shuffle, common.order_seed("source", pipeline.epoch) % 2**31)

        return _pass(build, common, "the source", -1, sharded or reading.counting)

    whole, findings = source(reading.shuffle)
    if (findings.disorder or findings.generator) and sharded and not shards_itself:
        whole, findings = source(False)
        if findings.disorder:
            raise TextmixError(
                f"{reading.label}shards would overlap, because the source {findings.disorder}"
            )

    @functools.cache
    def tiny() -> list[tuple[Block, State]] | None:
        """Starting a dataset takes milliseconds, which would stall epochs of a few examples."""
        if findings.generator or findings.callbacks or (sharded and shards_itself):
            return None
        plain, found = source(False)
        if found.hazards or found.seeds:
            return None
        bags = []
        for each in (whole(0), whole(1), plain(0)) if reading.shuffle else [plain(0)]:
            held = list(itertools.islice(each.open(), _TINY_PIECES + 1))
            if len(held) > _TINY_PIECES or sum(block.data.nbytes for block, _ in held) > 1 << 20:
                return None
            bags.append(sorted(repr(row) for block, _ in held for row in block.data.to_pylist()))
        return held if bags.count(bags[0]) == len(bags) else None  # Else the seed picks examples.

    def epoch_plan(epoch: int) -> Plan:
        plan = whole(epoch)

        def stream(state: State) -> Stream:
            held = tiny() if epoch else None
            seed = reading.own_key_seed("keys", epoch)
            for block, after in (
                plan.open(state) if held is None else held[state[0] if state else 0 :]
            ):
                block = Block.of(block.data, reading.index, seed, (after[0] - 1) * PIECE_ROWS)
                cut = sharded and not shards_itself
                yield _own_rows(block, after, reading.shard) if cut else block, after

        return dataclasses.replace(plan, start=stream, alike=lambda: tiny() is not None)

    return epoch_plan


def stage_pass(
    upstream: Pass,
    apply: Callable[[tf.data.Dataset], tf.data.Dataset],
    reading: Reading,
    name: str,
    stage: int,
) -> Pass:
    """Hands each epoch to a `Dataset -> Dataset` function, and forms blocks again after it."""
    before = upstream(0)

    def build(pipeline: _Pipeline) -> tf.data.Dataset:
        def stream(state: State) -> Stream:
            epoch, within = state or (pipeline.epoch, None)
            return ((block, [epoch, after]) for block, after in upstream(epoch).open(within))

        tasks = (reading.task,) * (reading.index + 1)
        feed = dataclasses.replace(before, start=stream, steps=(), tasks=tasks, per_example=False)
        return apply(bridge.as_dataset(feed))

    after_stage, _ = _pass(build, reading, f"step {name!r}", stage)

    def epoch_plan(epoch: int) -> Plan:
        plan = after_stage(epoch)
        schema = before.schema.with_spec(plan.schema.spec)
        return dataclasses.replace(plan, schema=schema, hazards=before.hazards + plan.hazards)

    return epoch_plan
