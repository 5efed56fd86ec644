"""Ends features with the vocabulary's EOS token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.engine import columns, specs, trimming
from textmix.engine.blocks import Block
from textmix.engine.demand import FieldUse
from textmix.engine.errors import TextmixError
from textmix.engine.lazy import tf
from textmix.engine.plans import Schema, Step
from textmix.engine.recorder import gives_steps
from textmix.preprocessors import roles
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending

APPEND_EOS = "append_eos"


def ended_features(schema: Schema, features: Features) -> list[str]:
    """Returns the features that are present and ask for EOS."""
    return [k for k, f in features.items() if f.add_eos and k in schema.spec and not f.aligned_with]


def _appended(column: pa.Array, eos_id: int) -> pa.Array:
    """Ends each innermost row."""
    inner = columns.values(column)
    if pa.types.is_large_list(inner.type):
        return columns.rows(_appended(inner, eos_id), columns.lengths(column))
    ends = np.full(len(column), eos_id, columns.numpy_type(inner.type))
    return columns.join(column, columns.rows(ends, np.ones(len(column), np.int64)))


def _limits(schema: Schema, key: str, length: trimming.Length) -> list[int | None]:
    """Returns a limit for each dimension. A single length is that of the rows that get EOS."""
    spare = [None] * trimming.sequence_spec(schema, key, APPEND_EOS).rank
    if isinstance(length, Sequence):
        return [*length, *spare[len(length) :]]
    return [*spare[1:], length]


def _followed(column: pa.Array, wanted: np.ndarray) -> pa.Array:
    """Gives an aligned feature a value for EOS, where it lacks one: its last value, or 0."""
    lengths, flat = columns.lengths(column), columns.to_numpy(columns.values(column))
    short = lengths == wanted - 1
    last = np.where(lengths > 0, np.cumsum(lengths) - 1, len(flat))[short]
    ends = np.append(flat, np.zeros(1, flat.dtype))[last]
    return columns.join(column, columns.rows(ends, short.astype(np.int64)))


def append_steps(schema: Schema, features: Features) -> list[Step]:
    eos_ids: dict[str, Any] = {}
    spec = schema.features(APPEND_EOS)
    for key in ended_features(schema, features):
        eos_ids[key] = features[key].vocabulary.eos_id
        if eos_ids[key] is None or eos_ids[key] < 0:
            raise TextmixError(
                f"{key!r} has add_eos=True, but its vocabulary has no EOS. Give the vocabulary "
                "one, or use Feature(..., add_eos=False)."
            )
        for name in (key, *schema.followers(key)):
            *outer, last = trimming.sequence_spec(schema, name, APPEND_EOS).shape
            fixed = last is not None and name == key and specs.is_dense(spec[key])
            spec[name] = spec[name].with_shape([*outer, last + 1 if fixed else None])

    def run(block: Block) -> Block:
        found = block.features
        for key, eos_id in eos_ids.items():
            found[key] = _appended(found[key], eos_id)
            for name in schema.followers(key):
                found[name] = _followed(found[name], columns.lengths(found[key]))
        return block.with_features(found)

    def in_graph(example: dict[str, Any]) -> dict[str, Any]:
        found = dict(example)
        for key, eos_id in eos_ids.items():
            found[key] = tf.concat([found[key], tf.constant([eos_id], found[key].dtype)], 0)
            for name in schema.followers(key):
                last = tf.concat([tf.zeros(1, found[name].dtype), found[name]], 0)[-1:]
                missing = tf.size(found[key]) - tf.size(found[name])
                found[name] = tf.concat([found[name], last[:missing]], 0)
        return found

    flat = all(spec[key].rank == 1 for key in eos_ids)
    graph = (lambda dataset: dataset.map(in_graph)) if flat else None
    return (
        [
            Step(
                APPEND_EOS,
                schema.with_spec(spec),
                run,
                graph=graph,
                use=FieldUse(list(schema.roles)),
            )
        ]
        if eos_ids
        else []
    )


@gives_steps
def append_eos(dataset: tf.data.Dataset, output_features: Features) -> tf.data.Dataset:
    """Appends EOS to each output feature that has `add_eos`. Later trimming may cut it off.

    A feature aligned with one of them repeats its last value for the EOS.
    """
    return append_eos_after_trim(dataset, output_features)


@gives_steps
def append_eos_after_trim(
    dataset: tf.data.Dataset,
    output_features: Features,
    sequence_length: trimming.Lengths | None = None,
) -> tf.data.Dataset:
    """Trims each output feature that has `add_eos` so that EOS fits, and appends EOS."""

    def steps(schema: Schema) -> list[Step]:
        found, schema = roles.prepared(schema, output_features)
        keys = ended_features(schema, output_features)
        given = sequence_length or {}
        if lengths := {key: _limits(schema, key, given[key]) for key in keys if key in given}:
            found.append(trimming.trim_step(schema, lengths, reserve=1))
            schema = found[-1].schema
        return found + append_steps(schema, output_features)

    return extending.extend(dataset, steps)
