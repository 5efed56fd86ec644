"""Turns text into tokens."""

from __future__ import annotations

import functools
from typing import Any

import pyarrow as pa

from textmix import tfdata
from textmix.core import columns, dtypes, specs
from textmix.core.blocks import Block
from textmix.core.dtypes import DType, dtype_of
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.preprocessors import eos, roles, spelled_tokens
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending
from textmix.vocabularies.feature import Feature
from textmix.vocabularies.passthrough import PassThroughVocabulary

TOKENIZE = "tokenize"


def _dtype(feature: Feature) -> DType:
    return dtype_of(feature) if dtype_of(feature).is_integer else dtypes.int32


def _encoded(column: pa.Array, feature: Feature) -> pa.Array:
    if pa.types.is_large_list(column.type):
        return columns.rows(_encoded(columns.values(column), feature), columns.lengths(column))
    tokens = feature.vocabulary._encode_block(column)
    kind = pa.from_numpy_dtype(_dtype(feature).numpy)
    return tokens if kind == tokens.type.value_type else tokens.cast(pa.large_list(kind))


def _text_step(schema: Schema, texts: Features, copies: dict[str, str]) -> Step:
    spec = schema.features(TOKENIZE)
    spec |= {copy: spec[key] for copy, key in copies.items()}
    for key, feature in texts.items():
        shape = [*spec[key].shape, None]
        kind = specs.dense if len(shape) == 1 else specs.ragged
        spec[key] = kind(shape, _dtype(feature))

    def run(block: Block) -> Block:
        old = block.features
        new = {key: _encoded(old[key], feature) for key, feature in texts.items()}
        return block.with_features(old | {copy: old[key] for copy, key in copies.items()} | new)

    def in_graph(old: dict[str, Any]) -> dict[str, Any]:
        new = {
            k: tf.cast(f.vocabulary._encode_graph(old[k]), _dtype(f).name) for k, f in texts.items()
        }
        return old | {copy: old[key] for copy, key in copies.items()} | new

    return Step(
        TOKENIZE,
        schema.with_spec(spec),
        run,
        graph=lambda dataset: dataset.map(in_graph),
        use=FieldUse([*texts, *copies.values()]),
    )


def _refuse_spelled_tokens(dataset: tf.data.Dataset, texts: Features) -> None:
    def values_of(block: Block, key: str) -> list[Any]:
        return block[key].to_pylist()

    for key, feature in texts.items():
        read = functools.partial(values_of, key=key)
        spelled_tokens.check(dataset, feature.vocabulary, read, FieldUse([key], origins={}))


@gives_steps
def tokenize(
    dataset: tf.data.Dataset,
    output_features: Features,
    copy_pretokenized: bool = True,
    with_eos: bool = False,
) -> tf.data.Dataset:
    """Encodes the text of each output feature with its vocabulary.

    Args:
      dataset: Examples as dicts. Features that are not output features pass unchanged.
      output_features: The task's.
      copy_pretokenized: Whether to keep each text as `<key>_pretokenized`.
      with_eos: Whether to do `append_eos` too.
    """

    def steps(schema: Schema) -> list[Step]:
        planned, schema = roles.prepared(schema, output_features)
        own = {k: f for k, f in output_features.items() if k in schema.spec and not f.aligned_with}
        coded = {k: f for k, f in own.items() if type(f.vocabulary) is not PassThroughVocabulary}
        texts = {k: f for k, f in coded.items() if schema.spec[k].dtype == dtypes.string}
        copies = {f"{key}_pretokenized": key for key in own if copy_pretokenized}
        if not planned:
            _refuse_spelled_tokens(dataset, texts)
        planned.append(_text_step(schema, texts, copies))
        # A user's vocabulary may encode what is not text. For ours, such values are tokens.
        others = {
            key: feature.vocabulary
            for key, feature in coded.items()
            if key not in texts and not type(feature.vocabulary).__module__.startswith("textmix.")
        }

        def encode(example: dict[str, Any]) -> dict[str, Any]:
            return example | {key: others[key].encode_tf(example[key]) for key in others}

        if others:
            planned.append(tfdata.mapping.map_step(encode, planned[-1].schema))
        return planned + (
            eos.steps_for(planned[-1].schema, output_features, {}) if with_eos else []
        )

    return extending.extend(dataset, steps)


@gives_steps
def tokenize_and_append_eos(
    dataset: tf.data.Dataset, output_features: Features, copy_pretokenized: bool = True
) -> tf.data.Dataset:
    """Does `tokenize`, then `append_eos`."""
    return tokenize(dataset, output_features, copy_pretokenized, with_eos=True)
