"""Converters for models that shift the labels themselves, as those of transformers do."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from textmix.converters import shifting
from textmix.converters.base import FeatureConverter, Lengths
from textmix.converters.decoder import PrefixLMFeatureConverter
from textmix.converters.rows import TOKENS, Row, RowConverter
from textmix.core import columns
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.steps import PaddingSpec, Schema, Step, relabel
from textmix.preprocessors import eos
from textmix.schedule.options import Packing
from textmix.tfdata import extending

NO_LABEL = -100
_NAMES = ("input_ids", "labels", "position_ids", "segment_ids")
_SIDES = ("chosen", "rejected")


def _open_prefix_steps(schema: Schema) -> list[Step]:
    """Returns the step that takes off the EOS with which the task has ended `inputs`."""
    eos_id = schema.roles.get("inputs", PaddingSpec()).added_eos
    if eos_id is None:
        return []
    keys = ["inputs", *schema.followers("inputs")]

    def run(block: Block) -> Block:
        is_ended = eos.Ending(eos_id, []).found_in(block["inputs"])
        lengths = columns.lengths(block["inputs"]) - is_ended
        opened = {key: columns.cut(block[key], lengths) for key in keys}
        return block.with_features(block.features | opened)

    spec = schema.spec | {key: schema.spec[key].with_shape([None]) for key in keys}
    return [Step("open the prefix", schema.with_spec(spec), run)]


class _LabelConverter(RowConverter):
    PACKING_FEATURE_DTYPES: Any = {}

    def _labelled(self, features: Row, key: str, chosen: Any = True) -> dict[str, Any]:
        """Returns the four model features of one task feature."""
        tokens = features[key]
        positions = features[f"{key}_positions"]
        weights = self._weights(features, key, (positions > 0) & chosen)
        if isinstance(weights, np.ndarray) and len(odd := weights[(weights != 0) & (weights != 1)]):
            raise TextmixError(
                f"a loss mask of {key!r} holds {odd[0]}, but labels can only keep or drop a "
                "token. Give it zeros and ones, or use LMFeatureConverter, which has weights."
            )
        labels = (tokens - NO_LABEL) * shifting.cast(weights != 0) + NO_LABEL
        values = tokens, labels, positions, features[f"{key}_segment_ids"]
        return dict(zip(_NAMES, values, strict=True))

    def _converted(self, rows: tf.data.Dataset) -> tf.data.Dataset:
        def steps(schema: Schema) -> list[Step]:
            """Rows of padding, as at the end of a finite run, must have no labels either."""
            keys = [key for key in self.MODEL_FEATURES if key.endswith("labels")]
            roles = {**schema.roles, **dict.fromkeys(keys, PaddingSpec(NO_LABEL, False))}
            return [relabel("convert", Schema(schema.spec, roles))]

        return extending.extend(super()._converted(rows), steps)


class CausalLMFeatureConverter(_LabelConverter):
    """Features for a language model that shifts its labels itself, from `targets`.

    Packed, [3, 9, 1] and [4, 1] give:

        input_ids     [   3, 9, 1,    4, 1,    0]
        labels        [-100, 9, 1, -100, 1, -100]
        position_ids  [   0, 1, 2,    0, 1,    0]
        segment_ids   [   1, 1, 1,    2, 2,    0]

    A label is -100 on padding, where a loss mask is 0, and on the first token of each segment.
    An `inputs` feature is a prefix with no loss, in a row as long as both features. The EOS that
    its `add_eos` asks for is left out, as the text goes on.

    Args:
      pack: Whether to pack several examples into a row, or a `Packing` that says how.
      **kwargs: `apply_length_check` and `passthrough_features`, as for `FeatureConverter`.
    """

    TASK_FEATURES = {"targets": TOKENS}
    MODEL_FEATURES = dict.fromkeys(_NAMES, TOKENS)
    _ORIGINS = {"input_ids": "targets"}

    def __init__(self, pack: bool | Packing = True, **kwargs: Any):
        if kwargs.get("bos_id"):
            raise TextmixError(
                f"{type(self).__name__} shifts nothing, so it takes no bos_id. To start each "
                "example with BOS, use Feature(..., add_bos=True)."
            )
        super().__init__(pack, **kwargs)

    def _convert(self, ds: tf.data.Dataset, lengths: Lengths) -> tf.data.Dataset:
        schema = extending.schema_of(ds)
        if "inputs" in schema.roles and "inputs" in schema.spec and "inputs" not in lengths:
            raise TextmixError(
                f"{type(self).__name__} needs a length for 'inputs', the prefix, but got "
                f"{dict(lengths)}."
            )
        if "inputs" not in lengths:
            return super()._convert(ds, lengths)
        prefixed = copy.copy(self)
        prefixed.TASK_FEATURES = {"inputs": TOKENS, **self.TASK_FEATURES}
        return FeatureConverter._convert(prefixed, ds, lengths)

    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Lengths
    ) -> tf.data.Dataset:
        lengths = task_feature_lengths
        if "inputs" in lengths:
            joiner = PrefixLMFeatureConverter(
                pack=self._packing or self.pack, passthrough_features=self._passthrough_features
            )
            ds = joiner._joined(extending.extend(ds, _open_prefix_steps))
            lengths = joiner._concat_task_feature_lengths(lengths)
        return self._converted(self._rows(ds, lengths))

    def _convert_example(self, features: Row) -> Row:
        chosen = features["targets_positions"] >= features.get("inputs_width", 0)
        others = {k: v for k, v in self._handed_on(features).items() if "inputs_width" not in k}
        return self._labelled(features, "targets", chosen) | others

    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        length = task_feature_lengths.get("inputs", 0) + task_feature_lengths["targets"]
        return dict.fromkeys(_NAMES, length) | self._lengths({}, task_feature_lengths)


class PreferenceFeatureConverter(_LabelConverter):
    """Features for learning from pairs, as DPO does, from `chosen` and `rejected`.

    Each row holds one pair. It has the features of `CausalLMFeatureConverter` twice, with the
    prefixes `chosen_` and `rejected_`.

    Args:
      pack: Must be False.
      **kwargs: `apply_length_check` and `passthrough_features`, as for `FeatureConverter`.
    """

    TASK_FEATURES = dict.fromkeys(_SIDES, TOKENS)
    MODEL_FEATURES = {f"{side}_{name}": TOKENS for side in _SIDES for name in _NAMES}
    _ORIGINS = {f"{side}_input_ids": side for side in _SIDES}

    def __init__(self, *, pack: bool = False, **kwargs: Any):
        if pack or kwargs.get("bos_id"):
            raise TextmixError(
                f"{type(self).__name__} gives each pair a row, and shifts nothing. Leave out pack "
                "and bos_id."
            )
        super().__init__(False, **kwargs)

    def _convert_example(self, features: Row) -> Row:
        sides = {side: self._labelled(features, side) for side in _SIDES}
        converted = {f"{side}_{name}": sides[side][name] for side in _SIDES for name in _NAMES}
        return converted | self._handed_on(features)

    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        sides = {side: task_feature_lengths[side] for side in _SIDES}
        return self._lengths(sides, task_feature_lengths)
