"""Starts features with the vocabulary's BOS token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, trimming
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse
from textmix.core.spans import Spans
from textmix.core.steps import Schema, Step
from textmix.preprocessors.roles import Features

PREPEND_BOS = "prepend_bos"


def started_features(schema: Schema, features: Features) -> list[str]:
    """Returns the features that are present and ask for BOS."""
    return [k for k, f in features.items() if f.add_bos and k in schema.spec and not f.aligned_with]


def is_lacking(column: pa.Array, bos_id: int | None) -> np.ndarray:
    """Says for each row whether it is empty or starts with another token."""
    lengths = columns.lengths(column)
    lacking = lengths == 0
    starts = columns.offsets_of(lengths)[:-1]
    lacking[lengths > 0] = columns.to_numpy(columns.values(column))[starts[lengths > 0]] != bos_id
    return lacking


def _prepended(column: pa.Array, value: int, lacking: np.ndarray) -> pa.Array:
    firsts = np.full(lacking.sum(), value, columns.numpy_type(column.type.value_type))
    return columns.join(columns.rows(firsts, lacking.astype(np.int64)), column)


def _starts_with(column: pa.Array, opening: Sequence[int]) -> np.ndarray:
    rows = np.flatnonzero(columns.lengths(column) >= len(opening))
    starts = columns.offsets_of(columns.lengths(column))[rows]
    flat = columns.to_numpy(columns.values(column))
    matches = np.zeros(len(column), bool)
    matches[rows] = (flat[starts[:, None] + np.arange(len(opening))] == opening).all(axis=1)
    return matches


def prepend_steps(schema: Schema, features: Features) -> list[Step]:
    """Returns the step that starts each feature that has `add_bos` with BOS."""
    bos_ids = {}
    for key in started_features(schema, features):
        bos_id = features[key].vocabulary.bos_id
        if bos_id is None or bos_id < 0:
            raise TextmixError(
                f"{key!r} has add_bos=True, but its vocabulary has no BOS. Give the vocabulary "
                "one, as with bos_token=, or use Feature(..., add_bos=False)."
            )
        bos_ids[key] = bos_id
    return steps_for(schema, bos_ids)


def steps_for(
    schema: Schema, bos_ids: Mapping[str, int], other_openings: Sequence[Sequence[int]] = ()
) -> list[Step]:
    """Returns the step that prepends BOS where it lacks, and a 0 to each aligned feature.

    An example that starts with one of the `other_openings` gets none.
    """
    spec = schema.features(PREPEND_BOS)
    for key in bos_ids:
        for name in (key, *schema.followers(key)):
            if trimming.sequence_spec(schema, name, PREPEND_BOS).rank != 1:
                raise TextmixError(f"add_bos needs {name!r} to have rank 1, not {spec[name]}.")
            spec[name] = spec[name].with_shape([None])

    def run(block: Block) -> Block:
        features = block.features
        for key, bos_id in bos_ids.items():
            lacking = is_lacking(features[key], bos_id)
            for opening in other_openings:
                lacking &= ~_starts_with(features[key], opening)
            features[key] = _prepended(features[key], bos_id, lacking)
            features |= {
                name: _prepended(features[name], 0, lacking) for name in schema.followers(key)
            }
        return block.with_features(features)

    def in_graph(example: dict[str, Any]) -> dict[str, Any]:
        features = dict(example)
        for key, bos_id in bos_ids.items():
            count = 1 - tf.reduce_sum(tf.cast(example[key][:1] == bos_id, tf.int32))
            for name in (key, *schema.followers(key)):
                first = tf.cast([bos_id if name == key else 0], features[name].dtype)
                features[name] = tf.concat([first[:count], features[name]], 0)
        return features

    def graph(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset.map(in_graph)

    def on_spans(spans: Spans) -> Spans:
        started = dict(spans)
        for key, bos_id in bos_ids.items():
            started[key] = spans[key].with_bos(bos_id, ~spans[key].starts_with(bos_id))
        return started

    if not bos_ids:
        return []
    needs_tokens = other_openings or any(map(schema.followers, bos_ids))
    step = Step(
        PREPEND_BOS,
        schema.with_spec(spec),
        run,
        graph=None if other_openings else graph,
        use=FieldUse(list(schema.roles)),
        on_spans=None if needs_tokens else on_spans,
    )
    return [step]
