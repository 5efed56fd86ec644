"""The guards of ids that another program has made, whether a file or a column holds them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np

from textmix.core import columns, specs
from textmix.core.blocks import Block
from textmix.core.dtypes import DType, dtype_of
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse
from textmix.core.spans import IdCheck, Span, Spans
from textmix.core.steps import Schema, Step
from textmix.formats import token_ids
from textmix.formats.token_ids import NO_LABEL
from textmix.preprocessors import roles
from textmix.vocabularies.feature import ContinuousFeature, Feature

CHECK_IDS = "check ids"


def vocabulary_sizes(schema: Schema, features: Mapping[str, Feature]) -> dict[str, int]:
    """Returns the size of the vocabulary of each feature that is a sequence of tokens."""
    sizes = {}
    for key, feature in features.items():
        is_sequence = key in schema.spec and feature.rank == 1 and dtype_of(feature).is_integer
        if is_sequence and not feature.aligned_with and not isinstance(feature, ContinuousFeature):
            sizes[key] = feature.vocabulary.vocab_size
    return sizes


def _cast(values: np.ndarray, key: str, dtype: DType) -> np.ndarray:
    cast = values.astype(dtype.numpy)
    if dtype.is_integer and len(changed := values[cast != values]):
        raise TextmixError(f"{key!r} holds {changed[0]}, which does not fit {dtype.name}.")
    return cast


def cast_steps(schema: Schema, features: Mapping[str, Feature], source: Schema) -> list[Step]:
    """Returns the step that gives tokens, and what is aligned with them, their feature's type.

    A file chooses its own: JSON has only int64, and Parquet often holds uint16. A type that
    no field of the `source` has is a step's mistake, and stays an error.
    """
    sizes = vocabulary_sizes(schema, features)
    spec = dict(schema.spec)
    source_types = {field.dtype for field in specs.tensors(source.spec)}
    dtypes: dict[str, DType] = {}
    for key in [name for leader in sizes for name in (leader, *schema.followers(leader))]:
        if key not in features or not specs.is_leaf(spec[key]) or spec[key].rank != 1:
            continue
        stored = spec[key].dtype
        wanted = dtype_of(features[key])
        kinds = "iu" if key in sizes else "biuf"
        are_numbers = stored.numpy.kind in kinds and wanted.numpy.kind in "iuf"
        if stored != wanted and stored in source_types and are_numbers:
            if key in sizes:
                token_ids.check_type(stored.numpy, repr(key), sizes[key])
            dtypes[key] = wanted
            spec[key] = specs.dense(spec[key].shape, wanted)

    def run(block: Block) -> Block:
        updated = block.features
        for key, dtype in dtypes.items():
            values = columns.to_numpy(columns.values(block[key]))
            updated[key] = columns.rows(_cast(values, key, dtype), columns.lengths(block[key]))
        return block.with_features(updated)

    return [Step("cast ids", schema.with_spec(spec), run, use=FieldUse(dtypes))] if dtypes else []


def _check_mask(block: Block, key: str, tokens: np.ndarray) -> None:
    weights = columns.to_numpy(columns.values(block[key]))
    are_the_ids = tokens.max(initial=0) > 1 and np.array_equal(weights, tokens)
    if (weights == NO_LABEL).any() or are_the_ids:
        raise TextmixError(
            f"{key!r} holds labels, but it must hold a weight for each token, such as 0 or 1. Read "
            "`input_ids` and `labels` with add_token_task or preprocessors.pretokenized."
        )


def _checked(span: Span, key: str, vocab_size: int, label: str) -> Span:
    """Checks a store's lowest and highest id if it has recorded them, and else each at its copy."""

    def refuse(ids: np.ndarray, where: str) -> None:
        token_ids.check_ids(ids, f"{where}step {CHECK_IDS!r} failed: {key!r}", vocab_size)

    id_range = span.store.id_range(span.key)
    if id_range is None:
        return dataclasses.replace(span, check=IdCheck(vocab_size, refuse))
    if id_range[0] <= id_range[1]:
        token_ids.check_ids(np.array(id_range), f"{label}the stored {key!r}", vocab_size)
    return span


def check_ids_step(schema: Schema, features: Mapping[str, Feature], label: str) -> Step:
    """Returns the check. It follows a task's own steps, which may mend or renumber the ids."""
    sizes = vocabulary_sizes(schema, features)
    masks = {key: roles.loss_masks(schema, key) for key in sizes}
    mask_keys = [mask for listed in masks.values() for mask in listed]

    def run(block: Block) -> Block:
        for key, vocab_size in sizes.items():
            ids = columns.to_numpy(columns.values(block[key]))
            token_ids.check_ids(ids, repr(key), vocab_size)
            for mask in masks[key]:
                _check_mask(block, mask, ids)
        return block

    def on_spans(spans: Spans) -> Spans:
        return spans | {key: _checked(spans[key], key, size, label) for key, size in sizes.items()}

    def graph(dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset

    use = FieldUse([*sizes, *mask_keys])
    return Step(
        CHECK_IDS, schema, run, graph=graph, use=use, on_spans=None if mask_keys else on_spans
    )
