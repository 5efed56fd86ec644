"""SeqIO's tokenizing steps. They end a feature of several texts with one EOS, after the last."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from textmix.core import columns, specs
from textmix.core.blocks import Block
from textmix.core.lazy import tf
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.preprocessors import eos, tokens
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending


def _without_inner_eos(column: pa.Array) -> pa.Array:
    """Takes the last token off every text of a list but the last text."""
    inner = columns.values(column)
    counts = columns.lengths(column)
    if pa.types.is_large_list(inner.type.value_type):
        return columns.rows(_without_inner_eos(inner), counts)
    lengths = columns.lengths(inner)
    shortened = np.ones(len(inner), bool)
    shortened[np.cumsum(counts)[counts > 0] - 1] = False
    kept = np.delete(columns.to_numpy(columns.values(inner)), np.cumsum(lengths)[shortened] - 1)
    return columns.rows(columns.rows(kept, lengths - shortened), counts)


@gives_steps
def tokenize(
    dataset: tf.data.Dataset,
    output_features: Features,
    copy_pretokenized: bool = True,
    with_eos: bool = False,
) -> tf.data.Dataset:
    """`textmix.preprocessors.tokenize`, but `with_eos` ends only the last of a list of texts."""

    def steps(schema: Schema) -> list[Step]:
        ended = eos.ended_features(schema, output_features)
        keys = [
            key
            for key in ended
            if not specs.is_dense(schema.spec[key]) and schema.spec[key].rank > 1
        ]

        def run(block: Block) -> Block:
            return block.with_features(
                block.features | {key: _without_inner_eos(block[key]) for key in keys}
            )

        return [Step("keep the last EOS", schema, run)] if keys else []

    dataset = tokens.tokenize(dataset, output_features, copy_pretokenized, with_eos)
    return extending.extend(dataset, steps) if with_eos else dataset


@gives_steps
def tokenize_and_append_eos(
    dataset: tf.data.Dataset, output_features: Features, copy_pretokenized: bool = True
) -> tf.data.Dataset:
    """Does `tokenize` with `with_eos=True`."""
    return tokenize(dataset, output_features, copy_pretokenized, with_eos=True)


STEPS = (tokenize, tokenize_and_append_eos)
