"""Cuts and joins tokenized documents, which the pretraining objectives read from `targets`."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix.core import columns, seeds, specs, trimming
from textmix.core.blocks import KEY, Block, Count
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.core.steps import Schema, Step, StreamTransform
from textmix.core.streams import Cursor, Opener, State, Stream
from textmix.preprocessors.roles import Features
from textmix.vocabularies.base import Vocabulary


def check_share(name: str, value: Any, ends: bool = False) -> None:
    """Refuses anything but a number between 0 and 1, which are allowed if `ends`."""
    if not isinstance(value, numbers.Real) or not (
        0 < float(value) < 1 or (ends and value in (0, 1))
    ):
        raise TextmixError(f"{name} must be a number between 0 and 1, not {value!r}.")


def vocabulary_of(features: Features, keys: tuple[str, ...], user: str) -> Vocabulary:
    """Returns the one vocabulary of the features that an objective writes."""
    for key in keys:
        if key not in features:
            hint = choices(key, features, "output features")
            raise TextmixError(f"{user} writes {key!r}, which is no output feature. {hint}")
    if any(features[key].vocabulary != features["targets"].vocabulary for key in keys):
        raise TextmixError(
            f"{user} moves tokens from 'targets' to 'inputs'. Give both the same vocabulary."
        )
    return features["targets"].vocabulary


def room(features: Features, lengths: Mapping[str, Any] | None, key: str, user: str) -> int | None:
    """Returns how many tokens a feature holds before its EOS, or None if it has no length."""
    if (length := (lengths or {}).get(key)) is None:
        return None
    check_positive(f"The length of {key!r}", length)
    if length <= features[key].add_eos:
        raise TextmixError(f"{user}: a length of 1 leaves {key!r} only its EOS. Raise it.")
    return int(length) - features[key].add_eos


def token_spec(schema: Schema, user: str) -> specs.TensorSpec:
    spec = trimming.sequence_spec(schema, "targets", user)
    if not spec.dtype.is_integer or spec.rank != 1:
        raise TextmixError(
            f"{user} needs 'targets' to be a vector of tokens, not {spec}. Put it after tokenize."
        )
    return specs.dense([None], spec.dtype)


def without_inputs(block: Block) -> Block:
    """Tallies the tokens of an `inputs` that is about to be replaced."""
    inputs = block.features.get("inputs")
    if inputs is None or not hasattr(inputs, "values"):
        return block
    return block.counting(Count.TOKENS_CUT, columns.sizes(inputs))


def documents_step(schema: Schema, user: str) -> Step:
    """Returns the step that keeps `targets` alone, and drops the documents that are empty."""

    def run(block: Block) -> Block:
        block = without_inputs(block).with_features({"targets": block["targets"]})
        return block.filtered(columns.lengths(block["targets"]) > 0, Count.FILTERED)

    return Step(user, schema.with_spec({"targets": token_spec(schema, user)}), run)


def _as_rows(
    block: Block, flat: Any, sizes: np.ndarray, origins: np.ndarray, skips: np.ndarray, owners: Any
) -> Block:
    """Each row's key comes from the document, and the place within it, at which the row starts."""
    data = columns.struct({"targets": columns.rows(flat, sizes)}, len(sizes))
    block = block.regrouped(data, origins, owners)
    block.meta[:, KEY] = seeds.scramble(skips, block.keys).view(np.int64)
    return block


def in_pieces(block: Block, size: int | None) -> Block:
    """Cuts each document into the fewest pieces of at most `size` tokens, all about as long."""
    lengths = columns.lengths(block["targets"])
    counts = np.ones_like(lengths) if size is None else -(-lengths // size)
    origins = np.repeat(np.arange(len(block)), counts)
    nth = columns.positions(counts)
    starts, ends = (lengths[origins] * edge // counts[origins] for edge in (nth, nth + 1))
    flat = columns.values(block["targets"])
    return _as_rows(block, flat, ends - starts, origins, starts, np.cumsum(counts) - 1)


def _joined(opener: Opener, size: int, state: State) -> Stream:
    """The state is that before the first unfinished document, and the tokens it has given."""
    within, skip = state or (None, 0)
    cursor = Cursor(opener, within)
    while True:
        count = 0
        tokens = -skip
        for block in cursor.ahead():
            if len(block):
                count += len(block)
                tokens += len(columns.values(block["targets"]))
            if count and tokens >= size:
                break
        if not count:
            break
        used = tokens - tokens % size if tokens >= size else tokens
        block = cursor.peek(count)
        edges = columns.offsets_of(columns.lengths(block["targets"])) - skip
        starts = np.arange(0, used, size)
        origins = np.searchsorted(edges, starts, "right") - 1
        done = int(np.searchsorted(edges, used, "right")) - 1
        block = Block(block.data, block.meta, cursor.take(done).tally if done else block.tally[:0])
        flat = columns.values(block["targets"]).slice(skip, used)
        sizes = np.minimum(used - starts, size)
        owners = (edges[1:] - 1) // size
        rows = _as_rows(block, flat, sizes, origins, starts - edges[origins], owners)
        skip = used - int(edges[done])
        yield rows, [cursor.state, skip]
    for block, after in cursor.ending():
        yield block, [after, 0]


def join_stage(schema: Schema, size: int) -> StreamTransform:
    """Lays documents end to end and cuts rows of `size` tokens. Only the last may be shorter."""
    return StreamTransform(
        "join documents", schema, lambda opener, _: functools.partial(_joined, opener, size)
    )


def draws(block: Block, counts: np.ndarray, seed: int) -> np.ndarray:
    """Returns `counts` floats in [0, 1) for each example, end to end."""
    keys = seeds.scramble(block.keys, seed)
    return seeds.uniform(columns.positions(counts), np.repeat(keys, counts))
