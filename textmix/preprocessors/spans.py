"""T5's span corruption."""

from __future__ import annotations

import bisect
import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, seeds
from textmix.core.blocks import Block
from textmix.core.compiled import compiled
from textmix.core.errors import TextmixError, check_positive
from textmix.core.lazy import tf
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step, Transform
from textmix.preprocessors import documents, roles
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending

_NAME = "span_corruption"


@dataclasses.dataclass(frozen=True)
class _Noise:
    density: float
    mean_span: float

    def counts(self, lengths: Any) -> tuple[Any, Any]:
        """Returns how many tokens are noise, and in how many spans, for rows of these lengths."""
        tokens = np.maximum(np.minimum(np.rint(lengths * self.density), lengths - 1), 1)
        spans = np.maximum(np.minimum(np.rint(tokens / self.mean_span), lengths - tokens), 1)
        return tokens.astype(np.int64), spans.astype(np.int64)

    def longest(self, room: int) -> int:
        """Returns the most raw tokens whose inputs fit the room."""

        def inputs_length(length: int) -> int:
            tokens, spans = self.counts(length)
            return length - tokens + spans

        return bisect.bisect_right(range(1, 2**40), room, key=inputs_length)


@compiled
def _partitions(totals: np.ndarray, counts: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Splits each total into `count` positive parts, each way equally likely (Floyd's sampling)."""
    parts = np.empty(len(draws), np.int64)
    is_cut = np.zeros(totals.max() + 1, np.bool_)
    at = 0
    for row in range(len(totals)):
        total = totals[row]
        count = counts[row]
        for step in range(count - 1):
            top = total - count + 1 + step
            cut = 1 + int(draws[at + step] * top)
            is_cut[top if is_cut[cut] else cut] = True
        start = 0
        for cut in range(1, total):
            if is_cut[cut]:
                parts[at] = cut - start
                is_cut[cut] = False
                start = cut
                at += 1
        parts[at] = total - start
        at += 1
    return parts


def _corrupted(block: Block, noise: _Noise, top: int, seed: int) -> dict[str, pa.Array]:
    lengths = columns.lengths(block["targets"])
    flat = columns.to_numpy(columns.values(block["targets"]))
    tokens, spans = noise.counts(lengths)
    kept = _partitions(lengths - tokens, spans, documents.draws(block, spans, seed))
    hidden = _partitions(tokens, spans, documents.draws(block, spans, seeds.derive(seed)))
    starts = columns.offsets_of(kept + hidden)[:-1]
    sentinels = top - columns.positions(spans)

    def with_sentinels(firsts: np.ndarray, sizes: np.ndarray, leading: bool) -> np.ndarray:
        edges = columns.offsets_of(sizes + 1)
        out = np.empty(edges[-1], flat.dtype)
        columns.copy(flat, firsts, sizes, out, edges[:-1] + leading)
        out[edges[:-1] if leading else edges[1:] - 1] = sentinels
        return out

    return {
        "inputs": columns.rows(with_sentinels(starts, kept, False), lengths - tokens + spans),
        "targets": columns.rows(with_sentinels(starts + kept, hidden, True), tokens + spans),
    }


@gives_steps
def span_corruption(
    dataset: tf.data.Dataset,
    sequence_length: Mapping[str, int] | None,
    output_features: Features,
    mean_noise_span_length: float = 3.0,
    noise_density: float = 0.15,
    *,
    num_sentinels: int | None = None,
) -> tf.data.Dataset:
    """Hides spans of the tokens in `targets` behind sentinels, which count down from the top id.

        [a, b, c, d, e, f, g]  ->  inputs [a, b, X, e, f, Y], targets [X, c, d, Y, g]

    Documents are joined and cut so that `inputs` is full once it has its EOS: a length of 512
    takes 568 tokens, and gives targets of 114. Other features are dropped.

    Args:
      dataset: Tokenized documents.
      sequence_length: The task's. It must name `inputs`.
      output_features: The task's.
      mean_noise_span_length: The mean length of a hidden span.
      noise_density: The share of the tokens to hide.
      num_sentinels: How many ids at the top of the vocabulary are sentinels. The default is its
        `extra_ids`.
    """
    documents.check_share("noise_density", noise_density)
    mean = mean_noise_span_length
    if not isinstance(mean, numbers.Real) or not 1 <= mean < math.inf:
        raise TextmixError(f"mean_noise_span_length must be a number from 1, not {mean!r}.")
    vocabulary = documents.vocabulary_of(output_features, ("inputs", "targets"), _NAME)
    if num_sentinels is not None:
        check_positive("num_sentinels", num_sentinels)
    rooms = [
        documents.room(output_features, sequence_length, k, _NAME) for k in ("inputs", "targets")
    ]
    if rooms[0] is None:
        raise TextmixError(
            f"{_NAME} cuts documents to fill 'inputs', so it needs its length. Pass "
            "sequence_length, such as {'inputs': 512, 'targets': 114}."
        )
    noise = _Noise(noise_density, mean)
    seed = seeds.next_seed()
    size = noise.longest(rooms[0])
    tokens, spans = noise.counts(size)
    if rooms[1] is not None and tokens + spans > rooms[1]:
        needed = tokens + spans + output_features["targets"].add_eos
        raise TextmixError(
            f"{_NAME} gives targets of {needed} tokens for these inputs, which "
            f"{sequence_length} would cut. Raise the length of 'targets' to {needed}."
        )
    if spans > (sentinels := min(num_sentinels or vocabulary.extra_ids, vocabulary.vocab_size)):
        raise TextmixError(
            f"{_NAME} needs {spans} sentinels, but the vocabulary has {sentinels}. Give it "
            f"extra_ids={spans} or more, or pass num_sentinels if its last ids are sentinels."
        )
    top = vocabulary.vocab_size - 1

    def run(block: Block) -> Block:
        return block.with_features(_corrupted(block, noise, top, seed))

    def steps(schema: Schema) -> list[Transform]:
        preparation, schema = roles.prepared(schema, output_features)
        first = documents.documents_step(schema, _NAME)
        after = schema.with_spec(dict.fromkeys(["inputs", "targets"], first.schema.spec["targets"]))
        return [
            *preparation,
            first,
            documents.join_stage(first.schema, size),
            Step(_NAME, after, run),
        ]

    return extending.extend(dataset, steps)
