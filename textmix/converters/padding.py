"""Pads examples to fixed shapes, and groups rows into whole batches."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from absl import logging

from textmix.core import blocks, columns, specs, streams, trimming
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.steps import Schema, Step, StreamTransform, Transform
from textmix.core.streams import Cursor, Opener, State, Stream
from textmix.engine.layouts import filler

_PADDED_VALUES = 1 << 20  # Padding inflates short examples, so blocks are cut to this first.


@dataclasses.dataclass(frozen=True)
class PadTransform(StreamTransform):
    """Keeps blocks small enough to be padded. `room` has the lengths to which they will be."""

    room: Mapping[str, int]


def _pad_stage(schema: Schema, lengths: trimming.Lengths) -> PadTransform:
    limits = {key: trimming.limits_of(key, length) for key, length in lengths.items()}
    values = sum(math.prod(limit or 1 for limit in sizes) for sizes in limits.values())
    count = max(1, _PADDED_VALUES // values)

    def wrap(opener: Opener, share: float) -> Opener:
        return streams.resized(opener, share, count)

    firsts = {key: limits[key][0] for key in trimming.leaders(schema, lengths)}
    return PadTransform("resize", schema, wrap, {key: size for key, size in firsts.items() if size})


def _padded(column: pa.Array, shape: Sequence[int | None], pad: Any) -> pa.Array:
    """Pads each dimension to its size, or with None to the longest of its example."""
    count = len(column)
    levels = []
    owners = np.arange(len(column))
    inner = column
    sizes = np.empty((count, len(shape)), np.int64)
    for axis, size in enumerate(shape):
        levels.append(lengths := columns.lengths(inner))
        sizes[:, axis] = size or 0
        if size is None:
            np.maximum.at(sizes[:, axis], owners, lengths)
        owners = np.repeat(owners, lengths)
        inner = columns.values(inner)
    within = np.zeros(count, np.int64)
    owners = np.arange(count)
    for axis, lengths in enumerate(levels):
        within = np.repeat(within * sizes[owners, axis], lengths) + columns.positions(lengths)
        owners = np.repeat(owners, lengths)
    flat = columns.to_numpy(inner)
    edges = columns.offsets_of(sizes.prod(axis=1))
    out = np.full(edges[-1], pad, flat.dtype)
    out[edges[owners] + within] = flat
    padded = columns.from_numpy(out)
    for axis in reversed(range(len(shape))):
        padded = columns.rows(padded, np.repeat(sizes[:, axis], sizes[:, :axis].prod(axis=1)))
    return padded


def pad_steps(schema: Schema, lengths: trimming.Lengths) -> list[Transform]:
    """Returns what trims and pads the features that have a length, and keeps the others."""
    lengths = {key: size for key, size in lengths.items() if key in schema.features("Padding")}
    if not lengths:
        return []
    trim = trimming.trim_step(schema, lengths)
    spec = dict(trim.schema.spec)
    shapes = {}
    for key, length in trimming.with_followers(schema, lengths).items():
        limits = trimming.limits_of(key, length)
        known = list(spec[key].shape)
        shapes[key] = [n or known[axis] for axis, n in enumerate(limits)] + known[len(limits) :]
        spec[key] = specs.dense(shapes[key], spec[key].dtype)
    pads = {key: filler(spec[key], schema.roles.get(key)) for key in shapes}

    def run(block: Block) -> Block:
        padded = {key: _padded(block[key], shape, pads[key]) for key, shape in shapes.items()}
        return block.with_features(block.features | padded)

    return [trim, _pad_stage(trim.schema, lengths), Step("pad", schema.with_spec(spec), run)]


def padding_rows(schema: Schema, count: int) -> Block:
    """Returns rows that hold nothing but padding."""

    def rows_of(spec: Any, role: Any = None) -> pa.Array:
        padded = [
            columns.from_dense(np.full(shape, filler(leaf, role), leaf.dtype.stored))
            for leaf in specs.leaves(spec)
            for shape in [(count, *(size or 0 for size in leaf.shape))]
        ]
        return specs.assemble(spec, iter(padded), count)

    features = schema.features("Batching")
    padded = {key: rows_of(spec, schema.roles.get(key)) for key, spec in features.items()}
    return Block.of(columns.struct(padded, count))


def check_fixed(schema: Schema) -> None:
    for key, spec in schema.features("Batching").items():
        if not all(map(specs.is_fixed, specs.leaves(spec))):
            raise TextmixError(
                f"Batches need fixed shapes, but {key!r} is {spec}. Give it a length and use a "
                "converter that packs or pads it, or set its shape with tf.ensure_shape."
            )


def batch_stage(schema: Schema, size: int, drop_remainder: bool) -> StreamTransform:
    """Returns the stage after which every block is a whole number of batches."""
    check_fixed(schema)

    def wrap(opener: Opener, share: float) -> Opener:
        def stream(state: State) -> Stream:
            cursor = Cursor(opener, state)
            while (ready := cursor.ready(size)) >= size:
                # Only a batch that spans two blocks is copied.
                first = next(len(block) for block in cursor.ahead() if len(block))
                yield cursor.take(max(first // size, 1) * size), cursor.state
            if ready and drop_remainder:
                logging.warning("The last %d rows were dropped, as they fill no batch.", ready)
            elif ready:
                last = blocks.concatenate([cursor.take(ready), padding_rows(schema, size - ready)])
                yield last, cursor.state
            yield from ((block.split(len(block))[1], after) for block, after in cursor.ending())

        return stream

    return StreamTransform("batch", schema, wrap)
