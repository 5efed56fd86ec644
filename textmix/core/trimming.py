"""Cuts features to their lengths, and counts what is lost."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, dtypes, specs
from textmix.core.blocks import Block, Count
from textmix.core.errors import TextmixError, check_positive
from textmix.core.projection import FieldUse
from textmix.core.spans import Spans
from textmix.core.steps import Schema, Step

Length = int | Sequence[int | None] | None  # For the first dimension, or for each.
Lengths = Mapping[str, Any]


def limits_of(key: str, length: Length) -> list[int | None]:
    limits: list[Any] = list(length) if isinstance(length, Sequence) else [length]
    for limit in limits:
        if limit is not None:
            check_positive(f"The length of {key!r}", limit)
    return [limit and int(limit) for limit in limits]


def with_followers(schema: Schema, lengths: Lengths) -> dict[str, Any]:
    """Returns the lengths, with that of each aligned feature taken from the one it follows."""
    all_lengths = dict(lengths)
    for key, length in lengths.items():
        for follower in schema.followers(key):
            if lengths.get(follower, length) != length:
                raise TextmixError(
                    f"{follower!r} is aligned with {key!r}, so its length must be {length}, not "
                    f"{lengths[follower]}. It needs no length of its own."
                )
            all_lengths[follower] = length
    return all_lengths


def leaders(schema: Schema, keys: Sequence[str] | Lengths) -> list[str]:
    """Returns those of the keys that are not aligned with another of them."""
    followers = {follower for key in keys for follower in schema.followers(key)}
    return [key for key in keys if key not in followers]


def check_aligned(block: Block, schema: Schema, key: str) -> None:
    for follower in schema.followers(key):
        own = columns.lengths(block[follower])
        other = columns.lengths(block[key])
        if len(wrong := np.flatnonzero(own != other)):
            raise TextmixError(
                f"{follower!r} has {own[wrong[0]]} values, but {key!r}, with which it is aligned, "
                f"has {other[wrong[0]]}. Give it one value for each token."
            )


def sequence_spec(schema: Schema, key: str, user: str, rank: int = 1) -> Any:
    """Returns the spec of a feature that must have at least this rank."""
    spec = schema.feature(key, user)
    if not specs.is_leaf(spec) or spec.rank < rank:
        remedy = "Tokenize it first." if getattr(spec, "dtype", None) == dtypes.string else ""
        raise TextmixError(
            f"{user} needs {key!r} to be a sequence of known rank, at least {rank}, but it is "
            f"{spec}. {remedy}"
        )
    return spec


def _trimmed(column: pa.Array, limits: Sequence[int | None], from_left: bool) -> pa.Array:
    if limits[0] is not None:
        old = columns.lengths(column)
        new = np.minimum(old, limits[0])
        column = columns.cut(column, new, old - new if from_left else 0)
    if len(limits) == 1:
        return column
    inner = _trimmed(columns.values(column), limits[1:], from_left)
    return columns.rows(inner, columns.lengths(column))


def trim_step(
    schema: Schema,
    lengths: Lengths,
    *,
    reserve: int = 0,
    from_left: bool = False,
) -> Step:
    """Returns the step that trims features, and those aligned with them.

    Args:
      schema: That of the examples.
      lengths: The features to trim.
      reserve: Room to leave in the last dimension that has a length, as for EOS.
      from_left: Whether to keep the end, not the start.
    """
    limits = {key: limits_of(key, size) for key, size in with_followers(schema, lengths).items()}
    spec = schema.features("trim")
    first = leaders(schema, limits)
    for key, sizes in limits.items():
        sizes[-1] = sizes[-1] and sizes[-1] - reserve
        shape = list(sequence_spec(schema, key, "trim", len(sizes)).shape)
        for axis, size in enumerate(sizes):
            if size is not None and shape[axis] is not None:
                shape[axis] = min(shape[axis], size)
        spec[key] = spec[key].with_shape(shape)

    def run(block: Block) -> Block:
        for key in first:
            check_aligned(block, schema, key)
        before = block.features
        after = {key: _trimmed(before[key], sizes, from_left) for key, sizes in limits.items()}
        changed = [key for key in first if after[key] is not before[key]]
        lost = sum(columns.sizes(before[key]) - columns.sizes(after[key]) for key in changed)
        if not np.any(lost):
            return block
        return block.with_features(before | after).counting(Count.TOKENS_CUT, lost)

    def on_spans(features: Spans) -> Spans:
        trimmed = dict(features)
        for key, (limit,) in limits.items():
            if limit is not None:
                trimmed[key] = features[key].trimmed(limit)
        return trimmed

    def in_graph(example: dict[str, Any]) -> dict[str, Any]:
        def span(size: int | None) -> slice:
            return slice(-size, None) if from_left and size else slice(size)

        return example | {key: example[key][tuple(map(span, limits[key]))] for key in limits}

    return Step(
        "trim",
        schema.with_spec(spec),
        run,
        graph=lambda dataset: dataset.map(in_graph),
        use=FieldUse(limits),
        on_spans=None if from_left else on_spans,
    )
