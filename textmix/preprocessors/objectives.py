"""The pretraining objectives that treat each document on its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, seeds
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.preprocessors import documents, roles
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending
from textmix.vocabularies.base import Vocabulary

_PAIR = ("inputs", "targets")


def _marks(vocabulary: Vocabulary, given: Any, count: int, name: str) -> list[int]:
    """Returns the ids that were given, or else the vocabulary's last extra ids."""
    size = vocabulary.vocab_size
    if given is None:
        if vocabulary.extra_ids < count:
            raise TextmixError(f"Pass {name}, or give the vocabulary extra_ids={count} or more.")
        return list(range(size - 1, size - 1 - count, -1))
    ids = list(given) if isinstance(given, Sequence) else [given]
    valid = all(isinstance(each, int | np.integer) and 0 <= each < size for each in ids)
    if not valid or len(set(ids)) != count or len(ids) != count:
        wanted = "an id" if count == 1 else f"{count} different ids"
        raise TextmixError(f"{name} must be {wanted} from 0 to {size - 1}, not {given!r}.")
    return ids


def _over_pieces(
    dataset: tf.data.Dataset,
    features: Features,
    name: str,
    keys: Sequence[str],
    size: int | None,
    make: Callable[[Block], dict[str, pa.Array]],
) -> tf.data.Dataset:
    def run(block: Block) -> Block:
        block = documents.in_pieces(block, size)
        return block.with_features(make(block))

    def steps(schema: Schema) -> list[Step]:
        preparation, schema = roles.prepared(schema, features)
        first = documents.documents_step(schema, name)
        after = schema.with_spec(dict.fromkeys(keys, first.schema.spec["targets"]))
        return [*preparation, first, Step(name, after, run)]

    return extending.extend(dataset, steps)


@gives_steps
def prefix_lm(
    dataset: tf.data.Dataset, sequence_length: Mapping[str, int] | None, output_features: Features
) -> tf.data.Dataset:
    """Splits the tokens in `targets` at a random point, into `inputs` and `targets`.

    A document that is longer than both lengths is first cut into pieces. The point is drawn
    evenly from those at which both parts fit, so no token is lost. Other features are dropped.
    """
    documents.vocabulary_of(output_features, _PAIR, "prefix_lm")
    before, after = (
        documents.room(output_features, sequence_length, key, "prefix_lm") or 2**40 for key in _PAIR
    )
    seed = seeds.next_seed()

    def make(block: Block) -> dict[str, pa.Array]:
        lengths = columns.lengths(tokens := block["targets"])
        high = np.minimum(lengths - 1, before)
        low = np.maximum(np.minimum(high, 1), lengths - after)
        cuts = low + (seeds.uniform(block.keys, seed) * (high - low + 1)).astype(np.int64)
        return {
            "inputs": columns.cut(tokens, cuts),
            "targets": columns.cut(tokens, lengths - cuts, cuts),
        }

    return _over_pieces(dataset, output_features, "prefix_lm", _PAIR, max(before, after), make)


@gives_steps
def masked_lm(
    dataset: tf.data.Dataset,
    output_features: Features,
    *,
    mask_id: int | None = None,
    noise_density: float = 0.15,
) -> tf.data.Dataset:
    """Writes `inputs`: the tokens in `targets`, with some masked, for `EncoderFeatureConverter`.

    Args:
      dataset: Tokenized documents. Other features pass unchanged.
      output_features: The task's.
      mask_id: The id of the mask. The default is the vocabulary's last extra id.
      noise_density: The chance of each token to be masked. BOS, EOS and padding never are.
    """
    documents.check_share("noise_density", noise_density)
    vocabulary = documents.vocabulary_of(output_features, _PAIR, "masked_lm")
    (mask,) = _marks(vocabulary, mask_id, 1, "mask_id")
    seed = seeds.next_seed()
    special = (vocabulary.bos_id, vocabulary.eos_id, vocabulary.pad_id)
    spared = [each for each in special if each is not None]

    def run(block: Block) -> Block:
        lengths = columns.lengths(block["targets"])
        flat = columns.to_numpy(columns.values(block["targets"])).copy()
        flat[(documents.draws(block, lengths, seed) < noise_density) & ~np.isin(flat, spared)] = (
            mask
        )
        features = block.features | {"inputs": columns.rows(flat, lengths)}
        return documents.without_inputs(block).with_features(features)

    def steps(schema: Schema) -> list[Step]:
        preparation, schema = roles.prepared(schema, output_features)
        inputs = documents.token_spec(schema, "masked_lm")
        return [
            *preparation,
            Step("masked_lm", schema.with_spec({**schema.spec, "inputs": inputs}), run),
        ]

    return extending.extend(dataset, steps)


@gives_steps
def fill_in_the_middle(
    dataset: tf.data.Dataset,
    sequence_length: Mapping[str, int] | None,
    output_features: Features,
    *,
    sentinel_ids: Sequence[int] | None = None,
    rate: float = 0.5,
    suffix_first_rate: float = 0.5,
) -> tf.data.Dataset:
    """Cuts the tokens in `targets` at two random points, and moves the middle to the end.

        prefix first:  PRE prefix SUF suffix MID middle
        suffix first:  PRE SUF suffix MID prefix middle

    A long document is first cut into pieces, so that trimming never takes the middle off. Other
    features are dropped.

    Args:
      dataset: Tokenized documents, with no EOS yet.
      sequence_length: The task's.
      output_features: The task's.
      sentinel_ids: PRE, SUF and MID. The default is the last three extra ids, counting down.
      rate: The chance of each piece to be changed.
      suffix_first_rate: The chance of a changed piece to take the second form.
    """
    name = "fill_in_the_middle"
    documents.check_share("rate", rate, ends=True)
    documents.check_share("suffix_first_rate", suffix_first_rate, ends=True)
    vocabulary = documents.vocabulary_of(output_features, ("targets",), name)
    sentinels = _marks(vocabulary, sentinel_ids, 3, "sentinel_ids")
    seed = seeds.next_seed()
    room = documents.room(output_features, sequence_length, "targets", name)
    if room is not None and room < 4:
        raise TextmixError(f"{name} adds 3 sentinels, which fill {sequence_length}. Raise it.")

    def make(block: Block) -> dict[str, pa.Array]:
        lengths = columns.lengths(tokens := block["targets"])
        draws = documents.draws(block, np.full(len(block), 4), seed).reshape(-1, 4).T
        changed = draws[0] < rate
        kind = columns.numpy_type(tokens.type.value_type)
        start, end = np.sort((draws[2:] * (lengths + 1)).astype(np.int64), axis=0)
        start = np.where(changed & (draws[1] >= suffix_first_rate), start, 0)
        end = np.where(changed, end, lengths)
        pre, suf, mid = (
            columns.rows(np.full(changed.sum(), each, kind), changed.astype(np.int64))
            for each in sentinels
        )
        prefix = columns.cut(tokens, start)
        suffix = columns.cut(tokens, lengths - end, end)
        middle = columns.cut(tokens, end - start, start)
        return {"targets": columns.join(pre, prefix, suf, suffix, mid, middle)}

    return _over_pieces(dataset, output_features, name, ["targets"], room and room - 3, make)
