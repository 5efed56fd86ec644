"""Converters for examples that are model features, or packed rows, already."""

from __future__ import annotations

from typing import Any

from textmix.converters.base import FeatureConverter, Lengths
from textmix.converters.datasets import trim_and_pad_dataset
from textmix.converters.encoder import EncDecFeatureConverter
from textmix.converters.rows import TOKENS
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.steps import Schema, Transform, select
from textmix.tfdata import extending


class PassThroughFeatureConverter(FeatureConverter):
    """Hands the examples on unchanged."""

    TASK_FEATURES = MODEL_FEATURES = {}

    def __init__(self, **unused_kwargs: Any):
        super().__init__(pack=False)

    def __call__(self, ds: tf.data.Dataset, task_feature_lengths: Lengths) -> tf.data.Dataset:
        return self._convert_features(ds, task_feature_lengths)

    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Lengths
    ) -> tf.data.Dataset:
        return ds

    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        return task_feature_lengths


class PrePackedLMFeatureConverter(PassThroughFeatureConverter):
    """Keeps the features of `LMFeatureConverter`, which the examples hold, at fixed shapes."""

    BATCH_FEATURES: tuple[str, ...] = (
        "decoder_input_tokens",
        "decoder_loss_weights",
        "decoder_positions",
        "decoder_segment_ids",
        "decoder_target_tokens",
    )

    def _length(self, lengths: Lengths) -> int:
        return lengths["targets"]

    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Lengths
    ) -> tf.data.Dataset:
        name = type(self).__name__
        wanted = {}

        def kept(schema: Schema) -> list[Transform]:
            for key in self.BATCH_FEATURES:
                wanted[key] = self.FeatureSpec(schema.feature(key, name).dtype)
            return [select(schema, self.BATCH_FEATURES)]

        lengths = dict.fromkeys(self.BATCH_FEATURES, self._length(task_feature_lengths))
        return self._validate_dataset(
            extending.extend(ds, kept), wanted, lengths, True, "its input"
        )


class PrePackedPrefixLMFeatureConverter(PrePackedLMFeatureConverter):
    """The same for the features of `PrefixLMFeatureConverter`."""

    BATCH_FEATURES = (*PrePackedLMFeatureConverter.BATCH_FEATURES, "decoder_causal_attention")

    def _length(self, lengths: Lengths) -> int:
        return lengths["inputs"] + lengths["targets"]


class PrePackedEncDecFeatureConverter(EncDecFeatureConverter):
    """Encoder-decoder features from the rows of `trim_and_pack_dataset`. Needs `pack=False`."""

    TASK_FEATURES = {
        f"{key}{ending}": TOKENS
        for key in ("inputs", "targets")
        for ending in ("", "_positions", "_segment_ids")
    }
    MODEL_FEATURES = {
        **EncDecFeatureConverter.MODEL_FEATURES,
        **dict.fromkeys(EncDecFeatureConverter.PACKING_FEATURE_DTYPES, TOKENS),
    }

    def __init__(self, **kwargs: Any):
        super().__init__(**kwargs)
        if self.pack:
            raise TextmixError("The rows are packed already, so pass pack=False.")

    def _has_segments(self) -> bool:
        return True

    def _rows(self, ds: tf.data.Dataset, lengths: Lengths) -> tf.data.Dataset:
        return trim_and_pad_dataset(ds, lengths)
