"""Ends features with the vocabulary's EOS token, and starts them with its BOS."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, specs, trimming
from textmix.core.blocks import Block, Count
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse
from textmix.core.recorder import gives_steps
from textmix.core.spans import Spans
from textmix.core.steps import Schema, Step
from textmix.preprocessors import bos, roles
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending
from textmix.vocabularies.base import TextVocabulary
from textmix.vocabularies.feature import Feature

APPEND_EOS = "append_eos"
REMEDY = (
    "If each example is a whole text, add textmix.preprocessors.append_eos_after_trim. If they are "
    "rows cut from a stream of ids, or a chat template ends them, set add_eos=False."
)


def ended_features(schema: Schema, features: Features) -> list[str]:
    """Returns the features that are present and ask for EOS."""
    return [k for k, f in features.items() if f.add_eos and k in schema.spec and not f.aligned_with]


@dataclasses.dataclass(frozen=True)
class Ending:
    """Recognizes an example that has its EOS already. In a conversation, a newline may follow."""

    eos_id: int
    blanks: list[int]

    @classmethod
    def of(cls, schema: Schema, key: str, feature: Feature) -> Ending | None:
        """Returns None unless the data may bring its own EOS. Other data may repeat EOS."""
        vocabulary = feature.vocabulary
        eos_id = vocabulary.eos_id
        if eos_id is None or getattr(schema.spec[key], "rank", None) != 1:
            return None

        if not roles.loss_masks(schema, key):
            is_token_file = key in schema.roles and schema.roles[key].may_be_ended
            is_spelled = getattr(vocabulary, "_parses_special_tokens", False)
            return cls(eos_id, []) if is_token_file or is_spelled else None
        spaces = ("\n", "\n\n", " ") if isinstance(vocabulary, TextVocabulary) else ()
        ids = {int(each) for text in spaces for each in vocabulary.encode(text)}
        return cls(eos_id, sorted(ids - {eos_id, vocabulary.unk_id}))

    def found_in(self, column: pa.Array) -> np.ndarray:
        flat = columns.to_numpy(columns.values(column))
        lengths = columns.lengths(column)
        edges = columns.offsets_of(lengths)
        ends_with_eos = np.zeros(len(column), bool)
        rows = np.flatnonzero(lengths)
        last = edges[rows + 1] - 1
        while len(rows):
            ends_with_eos[rows] = flat[last] == self.eos_id
            further = np.isin(flat[last], self.blanks) & (last > edges[rows])
            rows = rows[further]
            last = last[further] - 1
        return ends_with_eos

    def found_in_graph(self, tokens: tf.Tensor) -> tf.Tensor:
        blank = tf.reduce_any(tokens[:, None] == tf.constant(self.blanks, tokens.dtype), axis=1)
        return tf.reduce_any(tf.boolean_mask(tokens, ~blank)[-1:] == self.eos_id)


def _appended(column: pa.Array, eos_id: int, ending: Ending | None = None) -> pa.Array:
    """Ends each innermost row, unless `ending` finds it ended."""
    inner = columns.values(column)
    if pa.types.is_large_list(inner.type):
        return columns.rows(_appended(inner, eos_id), columns.lengths(column))
    lacking = ~ending.found_in(column) if ending else np.ones(len(column), bool)
    ends = np.full(np.count_nonzero(lacking), eos_id, columns.numpy_type(inner.type))
    return columns.join(column, columns.rows(ends, lacking.astype(np.int64)))


def _limits(schema: Schema, key: str, length: trimming.Length) -> list[int | None]:
    """Returns a limit for each dimension. A single length is that of the rows that get EOS."""
    spare = [None] * trimming.sequence_spec(schema, key, APPEND_EOS).rank
    if isinstance(length, Sequence):
        return [*length, *spare[len(length) :]]
    return [*spare[1:], length]


def _followed(column: pa.Array, wanted: np.ndarray) -> pa.Array:
    """Gives an aligned feature a value for EOS, where it lacks one: its last value, or 0."""
    lengths = columns.lengths(column)
    flat = columns.to_numpy(columns.values(column))
    short = lengths == wanted - 1
    last = np.where(lengths > 0, np.cumsum(lengths) - 1, len(flat))[short]
    ends = np.append(flat, np.zeros(1, flat.dtype))[last]
    return columns.join(column, columns.rows(ends, short.astype(np.int64)))


def _room_step(schema: Schema, key: str, length: int, ending: Ending) -> Step:
    """Returns the step that takes a token off each row that is full and still lacks its EOS."""
    keys = [key, *schema.followers(key)]

    def run(block: Block) -> Block:
        lengths = columns.lengths(block[key])
        lost = ((lengths == length) & ~ending.found_in(block[key])).astype(np.int64)
        cut = {name: columns.cut(block[name], lengths - lost) for name in keys}
        return block.with_features(block.features | cut).counting(Count.TOKENS_CUT, lost)

    def in_graph(example: dict[str, Any]) -> dict[str, Any]:
        size = length - 1 + tf.cast(ending.found_in_graph(example[key]), tf.int32)
        return example | {name: example[name][:size] for name in keys}

    def on_spans(spans: Spans) -> Spans:
        return spans | {key: spans[key].trimmed(length - 1 + spans[key].ends_with(ending.eos_id))}

    spec = schema.spec | {name: schema.spec[name].with_shape([None]) for name in keys}
    return Step(
        "trim",
        schema.with_spec(spec),
        run,
        graph=lambda dataset: dataset.map(in_graph),
        use=FieldUse(keys),
        on_spans=on_spans if keys == [key] else None,
    )


def _trim_steps(schema: Schema, features: Features, given: trimming.Lengths) -> list[Step]:
    """Returns the steps after which EOS fits."""
    keys = [key for key in ended_features(schema, features) if key in given]
    limits = {key: _limits(schema, key, given[key]) for key in keys}
    endings = {key: Ending.of(schema, key, features[key]) for key in keys}
    plain = {key: limits[key] for key in keys if not endings[key]}
    steps = [trimming.trim_step(schema, plain, reserve=1)] if plain else []
    for key, ending in endings.items():
        if ending and (length := limits[key][0]) is not None:
            steps.append(trimming.trim_step(steps[-1].schema if steps else schema, {key: length}))
            steps.append(_room_step(steps[-1].schema, key, length, ending))
    return steps


def trim_keeping_eos(schema: Schema, key: str, eos_id: int, length: int) -> Step:
    """Returns the step that shortens each long example that ends in EOS, and keeps that EOS."""
    ending = Ending(eos_id, [])

    def run(block: Block) -> Block:
        lengths = columns.lengths(block[key])
        is_cut = ending.found_in(block[key]) & (lengths > length)
        kept = np.where(is_cut, length - 1, lengths)
        eos_ids = np.full(np.count_nonzero(is_cut), eos_id, schema.spec[key].dtype.numpy)
        ends = columns.rows(eos_ids, is_cut.astype(np.int64))
        trimmed = columns.join(columns.cut(block[key], kept), ends)
        block = block.with_features(block.features | {key: trimmed})
        return block.counting(Count.TOKENS_CUT, lengths - kept)

    def on_spans(spans: Spans) -> Spans:
        span = spans[key]
        is_cut = span.ends_with(eos_id) & (span.lengths > length)
        trimmed = span.trimmed(np.where(is_cut, length - 1, span.lengths))
        return spans | {key: trimmed.with_eos(eos_id, is_cut)}

    return Step("trim", schema, run, use=FieldUse([key]), on_spans=on_spans)


def steps_for(schema: Schema, features: Features, lengths: trimming.Lengths) -> list[Step]:
    """Returns the steps that prepend BOS, make room for EOS within the lengths, and append it."""
    steps = bos.prepend_steps(schema, features)
    steps += _trim_steps(steps[-1].schema if steps else schema, features, lengths)
    return steps + _append_steps(steps[-1].schema if steps else schema, features)


def _append_steps(schema: Schema, features: Features) -> list[Step]:
    eos_ids: dict[str, Any] = {}
    endings: dict[str, Ending | None] = {}
    spec = schema.features(APPEND_EOS)
    for key in ended_features(schema, features):
        eos_ids[key] = features[key].vocabulary.eos_id
        if eos_ids[key] is None or eos_ids[key] < 0:
            raise TextmixError(
                f"{key!r} has add_eos=True, but its vocabulary has no EOS. Give the vocabulary "
                "one, or use Feature(..., add_eos=False)."
            )
        endings[key] = Ending.of(schema, key, features[key])
        for name in (key, *schema.followers(key)):
            *outer, last = trimming.sequence_spec(schema, name, APPEND_EOS).shape
            fixed = last is not None and name == key and specs.is_dense(spec[key])
            spec[name] = spec[name].with_shape(
                [*outer, last + 1 if fixed and not endings[key] else None]
            )

    def run(block: Block) -> Block:
        updated = block.features
        for key, eos_id in eos_ids.items():
            updated[key] = _appended(updated[key], eos_id, endings[key])
            for name in schema.followers(key):
                updated[name] = _followed(updated[name], columns.lengths(updated[key]))
        return block.with_features(updated)

    def in_graph(example: dict[str, Any]) -> dict[str, Any]:
        updated = dict(example)
        for key, eos_id in eos_ids.items():
            end = tf.constant([eos_id], updated[key].dtype)
            if ending := endings[key]:
                end = end[tf.cast(ending.found_in_graph(updated[key]), tf.int32) :]
            updated[key] = tf.concat([updated[key], end], 0)
            for name in schema.followers(key):
                last = tf.concat([tf.zeros(1, updated[name].dtype), updated[name]], 0)[-1:]
                missing = tf.size(updated[key]) - tf.size(updated[name])
                updated[name] = tf.concat([updated[name], last[:missing]], 0)
        return updated

    def on_spans(spans: Spans) -> Spans:
        ended = dict(spans)
        for key, eos_id in eos_ids.items():
            lacking = ~spans[key].ends_with(eos_id) if endings[key] else True
            ended[key] = spans[key].with_eos(eos_id, lacking)
        return ended

    if not eos_ids:
        return []
    flat = all(spec[key].rank == 1 for key in eos_ids)
    has_followers = any(map(schema.followers, eos_ids))
    step = Step(
        APPEND_EOS,
        schema.with_spec(spec),
        run,
        graph=(lambda dataset: dataset.map(in_graph)) if flat else None,
        use=FieldUse(list(schema.roles)),
        on_spans=None if has_followers else on_spans,
    )
    return [step]


@gives_steps
def append_eos(dataset: tf.data.Dataset, output_features: Features) -> tf.data.Dataset:
    """Appends EOS to each output feature that has `add_eos`. Later trimming may cut it off.

    A feature aligned with one of them repeats its last value for the EOS. A conversation, or a
    document of a token file, gets no second EOS. It also prepends BOS to each feature that has
    `add_bos`.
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
        preparation, schema = roles.prepared(schema, output_features)
        return preparation + steps_for(schema, output_features, sequence_length or {})

    return extending.extend(dataset, steps)
