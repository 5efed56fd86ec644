"""The step that turns each record, as it was written, into tokens and loss masks."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from absl import logging

from textmix.core import columns, projection, seeds, specs
from textmix.core.blocks import KEY, Block, Count
from textmix.core.dtypes import dtype_of
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.projection import RECORD, FieldUse
from textmix.core.steps import Schema, Step
from textmix.formats import python_values
from textmix.preprocessors import fields, spelled_tokens
from textmix.preprocessors.conversations import names, texts
from textmix.preprocessors.conversations.layouts import Record
from textmix.preprocessors.conversations.template_format import TemplateFormat
from textmix.preprocessors.roles import Features, is_loss_mask, with_roles
from textmix.tfdata import extending
from textmix.vocabularies.feature import Feature

F = TypeVar("F", bound=Callable[..., Any])

# One message that quotes a marker is no sign of what the file's author meant.
_MIN_SPELLING_CONVERSATIONS = 8
_REMOVE_MARKERS = "If they mean the token, remove it, as the template writes all markers itself"


def revised(number: int, reason: str) -> Callable[[F], F]:
    """Marks a preprocessor whose results have changed, so that older caches of them are stale."""

    def mark(preprocessor: F) -> F:
        preprocessor.textmix_revision = (number, reason)  # type: ignore[attr-defined]
        return preprocessor

    return mark


def tokens_and_mask_keys(features: Features, name: str) -> list[str]:
    """Returns the output feature that has a loss mask, and that mask."""
    masks = [key for key, feature in features.items() if feature.aligned_with and is_loss_mask(key)]
    if len(masks) != 1:
        raise TextmixError(
            f"{name} needs one loss mask among the output features, but found {masks}. Declare "
            "'loss_mask': textmix.ContinuousFeature(aligned_with='targets')."
        )
    return [str(features[masks[0]].aligned_with), masks[0]]


def with_usual_names(dataset: tf.data.Dataset, named: Collection[str | None]) -> tf.data.Dataset:
    """Renames the columns of a table of texts, such as a CSV file, whose header says `Instruction`.

    `named` are the fields that arguments name. They keep their names.
    """
    spec = extending.schema_of(dataset).spec
    if not isinstance(spec, Mapping) or any(each != specs.TEXT for each in spec.values()):
        return dataset
    key_map: dict[str, str] = {}
    for key in spec:
        usual = key.strip().lower().replace(" ", "_")
        is_free = usual not in spec and usual not in key_map
        is_renamed = usual in names.RECORD_FIELDS and is_free and key not in named
        key_map[usual if is_renamed else key] = key
    return dataset if key_map.keys() == spec.keys() else fields.rekey(dataset, key_map)


def encode_mixed(
    examples: Sequence[Any], feature: Feature, template: Callable[[], TemplateFormat]
) -> list[pa.Array]:
    """Returns the tokens and masks of examples that are each a `TextPair` or a template's text."""
    is_text = np.array([isinstance(example, texts.TextPair) for example in examples])
    results = []
    if not is_text.all():
        results.append(template().encode(list(itertools.compress(examples, ~is_text))))
    if is_text.any():
        results.append(texts.encode(list(itertools.compress(examples, is_text)), feature))
    order = np.argsort(is_text, kind="stable").argsort()
    return [columns.take(pa.concat_arrays(parts), order) for parts in zip(*results, strict=True)]


@dataclasses.dataclass(frozen=True)
class RecordWork:
    """What a preprocessor does with records.

    Attributes:
      name: The preprocessor's.
      features: The task's output features.
      made: The features that it makes. The first holds tokens.
      taken: The fields that those replace.
      seen: The further fields that it looks at.
      prepare: Gives the examples of one record, not yet tokenized. With none, it is filtered out.
      encode: Gives the `made` features of many such examples.
      on_error: With "skip", a record that cannot be prepared is dropped and counted.
    """

    name: str
    features: Features
    made: Sequence[str]
    taken: Collection[str]
    seen: Collection[str]
    prepare: Callable[[Record], list[Any]]
    encode: Callable[[list[Any]], Sequence[pa.Array]]
    on_error: str

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise TextmixError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}.")

    @property
    def _read(self) -> list[str]:
        return [*self.taken, *self.seen]

    def _records(self, block: Block, schema: Schema) -> Iterable[Record]:
        wanted = {key: spec for key, spec in schema.spec.items() if key in self._read}
        keys = [RECORD] if python_values.has_records(block.data) else wanted
        data = columns.struct({key: block[key] for key in keys}, len(block))
        return python_values.one_by_one(data, wanted)

    def refuse_spelled_tokens(
        self, dataset: tf.data.Dataset, schema: Schema, keys: Sequence[str], are_texts: bool
    ) -> None:
        """Looks for special tokens in some fields, which hold plain texts or messages."""

        def values_of(block: Block) -> list[Any]:
            return [list(map(record.get, keys)) for record in self._records(block, schema)]

        vocabulary = self.features[self.made[0]].vocabulary
        use = FieldUse(written=self._read, origins={})
        if are_texts:
            spelled_tokens.check(dataset, vocabulary, values_of, use)
        else:
            spelled_tokens.check(
                dataset, vocabulary, values_of, use, _REMOVE_MARKERS, _MIN_SPELLING_CONVERSATIONS
            )

    def _prepared(self, record: Record) -> list[Any] | None:
        """Returns a record's examples, or None if it is bad and skipped."""
        try:
            return self.prepare(record)
        except (TextmixError, UnicodeEncodeError) as error:
            if self.on_error == "raise":
                remedy = 'Pass on_error="skip" to count and skip such records.'
                raise TextmixError(f"{str(error).rstrip('.')}. {remedy}") from error
            logging.log_first_n(logging.WARNING, "%s skips a record: %s", 5, self.name, error)
            return None

    def step(self, before: Schema) -> Step:
        handed_on = {
            key: spec
            for key, spec in before.features(self.name).items()
            if key not in self.taken and key not in self.made
        }
        made = {key: specs.dense([None], dtype_of(self.features[key])) for key in self.made}
        after = with_roles(before.with_spec(handed_on | made), self.features)

        def run(block: Block) -> Block:
            prepared = list(map(self._prepared, self._records(block, before)))
            is_good = np.array([examples is not None for examples in prepared], bool)
            by_record = [examples for examples in prepared if examples is not None]
            counts = np.array(list(map(len, by_record)), np.int64)

            block = block.with_features({key: block[key] for key in handed_on})
            block = block.filtered(is_good, Count.MALFORMED).filtered(counts > 0, Count.FILTERED)
            block = _repeated(block, counts[counts > 0])
            if not len(block):
                return block.with_data(specs.empty(after.spec))
            results = self.encode([example for examples in by_record for example in examples])
            return _with_results(block, after, dict(zip(self.made, results, strict=True)))

        origins = {path: path for path in projection.paths(handed_on)}
        return Step(self.name, after, run, use=FieldUse(written=self._read, origins=origins))


def _repeated(block: Block, counts: np.ndarray) -> Block:
    """Returns a block with a row for each example of each record."""
    if not (counts > 1).any():
        return block
    block = block.counting(Count.SPLIT_OFF, counts - 1)
    origins = np.repeat(np.arange(len(block)), counts)
    block = block.regrouped(columns.take(block.data, origins), origins, counts.cumsum() - 1)
    fresh_keys = seeds.scramble(columns.positions(counts), block.keys).view(np.int64)
    block.meta[:, KEY] = np.where(counts[origins] > 1, fresh_keys, block.keys)
    return block


def _with_results(block: Block, schema: Schema, made: Mapping[str, pa.Array]) -> Block:
    features = block.features
    for key, column in made.items():
        flat = columns.to_numpy(columns.values(column))
        typed = flat.astype(schema.spec[key].dtype.numpy, copy=False)
        features[key] = columns.rows(typed, columns.lengths(column))
    return block.with_features(features)
