"""Preprocessors that go by the lengths of features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from textmix.core import columns, trimming
from textmix.core.blocks import Block, Count
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.tfdata import extending


@gives_steps
def truncate_inputs_left(
    dataset: tf.data.Dataset, sequence_length: trimming.Lengths | None
) -> tf.data.Dataset:
    """Trims `inputs` to its length by cutting the start, so that the end of a prompt survives."""

    def steps(schema: Schema) -> list[Step]:
        if not sequence_length or "inputs" not in sequence_length or "inputs" not in schema.spec:
            return []
        return [trimming.trim_step(schema, {"inputs": sequence_length["inputs"]}, from_left=True)]

    return extending.extend(dataset, steps)


@gives_steps
def filter_by_length(
    dataset: tf.data.Dataset,
    *,
    min_length: Mapping[str, int] | None = None,
    max_length: Mapping[str, int] | None = None,
) -> tf.data.Dataset:
    """Keeps the examples whose tokenized features are within bounds, and counts the others.

    Args:
      dataset: Tokenized examples.
      min_length: The fewest tokens that each named feature may have.
      max_length: The most.
    """
    if not all(isinstance(bounds, Mapping | None) for bounds in (min_length, max_length)):
        raise TextmixError("Give the bounds by feature, as max_length={'targets': 512}.")
    low = min_length or {}
    high = max_length or {}
    bounds = {key: (low.get(key, 0), high.get(key, 2**31 - 1)) for key in (*low, *high)}
    if not bounds or any(least > most for least, most in bounds.values()):
        raise TextmixError(
            f"filter_by_length needs min_length or max_length, in that order of size: {bounds}."
        )

    def run(block: Block) -> Block:
        keep = np.ones(len(block), bool)
        for key, (least, most) in bounds.items():
            lengths = columns.lengths(block[key])
            keep &= (lengths >= least) & (lengths <= most)
        return block.filtered(keep, Count.FILTERED)

    def in_graph(example: dict[str, Any]) -> tf.Tensor:
        lengths = [tf.shape(example[key])[0] for key in bounds]
        pairs = zip(lengths, bounds.values(), strict=True)
        return tf.reduce_all([(size >= least) & (size <= most) for size, (least, most) in pairs])

    def steps(schema: Schema) -> list[Step]:
        for key in bounds:
            trimming.sequence_spec(schema, key, "filter_by_length")
        return [
            Step(
                "filter_by_length",
                schema,
                run,
                graph=lambda ds: ds.filter(in_graph),
                use=FieldUse(bounds),
            )
        ]

    return extending.extend(dataset, steps)


@gives_steps
def filter_blank(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Drops and counts the examples whose text `targets` is empty, or only white space."""

    def run(block: Block) -> Block:
        texts = block["targets"]
        is_space = columns.to_numpy(pc.ascii_is_space(texts.view(pa.large_string())))
        return block.filtered((columns.lengths(texts) > 0) & ~is_space, Count.FILTERED)

    def graph(examples: tf.data.Dataset) -> tf.data.Dataset:
        return examples.filter(lambda example: tf.strings.strip(example["targets"]) != "")

    def steps(schema: Schema) -> list[Step]:
        return [Step("filter_blank", schema, run, graph=graph, use=FieldUse(["targets"]))]

    return extending.extend(dataset, steps)
