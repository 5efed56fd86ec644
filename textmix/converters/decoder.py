"""Converters for decoder-only models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from absl import logging

from textmix.converters import fitting, shifting
from textmix.converters.base import FeatureConverter, Lengths
from textmix.converters.rows import TOKENS, Row, RowConverter, overrides
from textmix.core import columns, dtypes, specs
from textmix.core.blocks import Block
from textmix.core.dtypes import DTypeDict
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.steps import PaddingSpec, Schema, Step, relabel
from textmix.preprocessors.roles import is_loss_mask
from textmix.schedule.options import Packing, splits
from textmix.tfdata import extending


class LMFeatureConverter(RowConverter):
    """Features for a language model, from `targets`.

    Packed, [3, 9, 1] and [4, 1] give:

        decoder_target_tokens  [3, 9, 1, 4, 1, 0]
        decoder_input_tokens   [0, 3, 9, 0, 4, 0]
        decoder_loss_weights   [1, 1, 1, 1, 1, 0]
        decoder_segment_ids    [1, 1, 1, 2, 2, 0]
        decoder_positions      [0, 1, 2, 0, 1, 0]
    """

    TASK_FEATURES = {"targets": TOKENS}
    MODEL_FEATURES = {
        "decoder_target_tokens": TOKENS,
        "decoder_input_tokens": TOKENS,
        "decoder_loss_weights": TOKENS,
    }
    PACKING_FEATURE_DTYPES = DTypeDict(
        {"decoder_segment_ids": dtypes.int32, "decoder_positions": dtypes.int32}
    )
    _ORIGINS = {"decoder_target_tokens": "targets", "decoder_input_tokens": "targets"}

    def _convert_example(self, features: Row) -> Row:
        return self._decoder(features) | self._handed_on(features)

    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        return self._lengths({"decoder": task_feature_lengths["targets"]}, task_feature_lengths)


class PrefixLMFeatureConverter(LMFeatureConverter):
    """Features for a language model that reads `inputs`, then predicts `targets`.

    The two are joined, in a row as long as both. `decoder_causal_attention` marks the positions
    that may see each other: those of the inputs, and one more.

        inputs [7, 8], targets [3, 1]  ->  decoder_target_tokens     [7, 8, 3, 1, 0]
                                           decoder_loss_weights      [0, 0, 1, 1, 0]
                                           decoder_causal_attention  [1, 1, 1, 0, 0]

    Args:
      loss_on_targets_only: Whether the inputs carry no loss.
      **kwargs: As for `FeatureConverter`.
    """

    TASK_FEATURES = {"inputs": TOKENS, "targets": TOKENS}
    MODEL_FEATURES = {**LMFeatureConverter.MODEL_FEATURES, "decoder_causal_attention": TOKENS}
    _PARTS: tuple[str, ...] = ("inputs", "targets")

    def __init__(self, loss_on_targets_only: bool = True, **kwargs: Any):
        super().__init__(**kwargs)
        self._loss_on_targets_only = loss_on_targets_only
        if self._packing and splits(self._packing):
            raise TextmixError(
                f"{self._packing} cuts examples, which would part the targets from their inputs. "
                "Use LMFeatureConverter, or another strategy and overflow."
            )

    @property
    def loss_on_targets_only(self) -> bool:
        return self._loss_on_targets_only

    def _widths(self, lengths: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the numbers that each token of a joined example carries through packing."""
        return {"inputs_width": lengths["inputs"], "inputs_width_add_pos": lengths["inputs"] + 1}

    def _concat_and_add_masks(self, features: Row) -> Row:
        """Joins one example in TensorFlow, for subclasses. `_join_step` does so on blocks."""
        joined = tf.concat([features[key] for key in self._PARTS], 0)
        widths = self._widths({key: tf.size(features[key]) for key in self._PARTS})
        return {
            "targets": joined,
            **{key: tf.fill(tf.shape(joined), width) for key, width in widths.items()},
            **{key: features[key] for key in self._passthrough_features},
        }

    def _concat_task_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        length = sum(task_feature_lengths[key] for key in self._PARTS)
        others = {k: n for k, n in task_feature_lengths.items() if k in self._passthrough_features}
        return others | dict.fromkeys(["targets", *self._widths(task_feature_lengths)], length)

    def _join_step(self, schema: Schema) -> Step:
        aligned = {name: key for key in self._PARTS for name in schema.followers(key)}
        kept = [key for key in self._passthrough_features if key not in aligned]
        widths = list(self._widths(dict.fromkeys(self._PARTS, 0)))
        spec = dict.fromkeys(["targets", *widths], specs.dense([None], dtypes.int32))
        spec |= {name: specs.dense([None], schema.spec[name].dtype) for name in aligned}
        roles = dict.fromkeys([*widths, *aligned], PaddingSpec(0, False, "targets"))

        def run(block: Block) -> Block:
            lengths = {key: columns.lengths(block[key]) for key in self._PARTS}
            total = np.sum(list(lengths.values()), axis=0)
            features = {key: block[key] for key in kept}
            features["targets"] = columns.join(*(block[key] for key in self._PARTS))
            for key, width in self._widths(lengths).items():
                features[key] = columns.rows(np.repeat(width.astype(np.int32), total), total)
            for name, leader in aligned.items():  # A mask leaves the other parts' loss as it is.
                kind = spec[name].dtype.numpy
                parts = [
                    block[name]
                    if key == leader
                    else columns.rows(np.full(n.sum(), is_loss_mask(name), kind), n)
                    for key, n in lengths.items()
                ]
                features[name] = columns.join(*parts)
            return block.with_features(features)

        spec |= {key: schema.spec[key] for key in kept}
        return Step("join inputs and targets", Schema(spec, {**schema.roles, **roles}), run)

    def _align_step(self, before: Schema, after: Schema) -> Step:
        """Ties what a subclass joined to the tokens, so that a width of 0 is not padding."""
        aligned = [name for key in self._PARTS for name in before.followers(key)]
        if lost := [name for name in aligned if name not in after.spec]:
            raise TextmixError(
                f"{type(self).__name__}._concat_and_add_masks drops {lost}. Return each with a "
                "value for every joined token."
            )
        tied = [*self._widths(dict.fromkeys(self._PARTS, 0)), *aligned]
        roles = {**after.roles, **dict.fromkeys(tied, PaddingSpec(0, False, "targets"))}
        return relabel("align", Schema(after.spec, roles))

    def _positions(self, features: Row) -> Any:
        if "targets_positions" in features:
            return features["targets_positions"]
        if isinstance(targets := features["targets"], np.ndarray):
            return np.arange(targets.shape[1])
        return tf.range(tf.size(targets))

    def _convert_example(self, features: Row) -> Row:
        positions = self._positions(features)
        chosen = positions >= features["inputs_width"] if self.loss_on_targets_only else True
        attention = shifting.cast(positions < features["inputs_width_add_pos"])
        widths = self._widths(dict.fromkeys(self._PARTS, 0))
        handed_on = {k: v for k, v in self._handed_on(features).items() if k not in widths}
        return {
            **self._decoder(features, chosen),
            "decoder_causal_attention": attention,
            **handed_on,
        }

    def _joined(self, ds: tf.data.Dataset) -> tf.data.Dataset:
        ds = extending.extend(ds, lambda schema: [fitting.strip_step(schema, list(self._PARTS))])
        if overrides(self, "_concat_and_add_masks"):
            before = extending.schema_of(ds)
            ds = ds.map(self._concat_and_add_masks)
            return extending.extend(ds, lambda after: [self._align_step(before, after)])
        return extending.extend(ds, lambda schema: [self._join_step(schema)])

    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Lengths
    ) -> tf.data.Dataset:
        return super()._convert_features(
            self._joined(ds), self._concat_task_feature_lengths(task_feature_lengths)
        )

    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        length = sum(task_feature_lengths[key] for key in self._PARTS)
        return self._lengths({"decoder": length, "target": length}, task_feature_lengths)


class PrefixSuffixLMFeatureConverter(PrefixLMFeatureConverter):
    """Like `PrefixLMFeatureConverter`, with `suffixes` after the targets.

    `target_suffix_weights` marks the suffix, or the targets where the suffix is empty. As in
    SeqIO, the inputs never carry loss, whatever `loss_on_targets_only` says.
    """

    TASK_FEATURES = {**PrefixLMFeatureConverter.TASK_FEATURES, "suffixes": TOKENS}
    MODEL_FEATURES = {**PrefixLMFeatureConverter.MODEL_FEATURES, "target_suffix_weights": TOKENS}
    _PARTS = ("inputs", "targets", "suffixes")

    def __init__(self, loss_on_targets_only: bool = True, **kwargs: Any):
        super().__init__(True, **kwargs)
        if not loss_on_targets_only:
            message = "With suffixes, loss_on_targets_only=False changes nothing, as in SeqIO."
            logging.log_first_n(logging.WARNING, message, 1)

    def _widths(self, lengths: Mapping[str, Any]) -> dict[str, Any]:
        has_suffix = lengths["suffixes"] > 0
        if not isinstance(has_suffix, bool):
            has_suffix = shifting.cast(has_suffix)
        start = lengths["inputs"] + lengths["targets"] * has_suffix
        return super()._widths(lengths) | {"prefix_width": start}

    def _convert_example(self, features: Row) -> Row:
        marked = self._positions(features) >= features["prefix_width"]
        weights = shifting.cast(marked & self._real(features, "targets"))
        return {**super()._convert_example(features), "target_suffix_weights": weights}


class DecoderFeatureConverter(FeatureConverter):
    """`PrefixLMFeatureConverter` if the lengths name `inputs`, else `LMFeatureConverter`.

    With `suffixes` too, it is `PrefixSuffixLMFeatureConverter`.
    """

    TASK_FEATURES = LMFeatureConverter.TASK_FEATURES
    MODEL_FEATURES = PrefixLMFeatureConverter.MODEL_FEATURES
    PACKING_FEATURE_DTYPES = LMFeatureConverter.PACKING_FEATURE_DTYPES

    def __init__(
        self,
        loss_on_targets_only: bool = True,
        pack: bool | Packing = True,
        use_custom_packing_ops: bool = False,
        apply_length_check: bool = True,
        bos_id: int | None = None,
        passthrough_features: Mapping[str, FeatureConverter.FeatureSpec] | None = None,
    ):
        super().__init__(
            pack, use_custom_packing_ops, apply_length_check, bos_id, passthrough_features
        )
        self._loss_on_targets_only = loss_on_targets_only

    def _chosen(self, lengths: Lengths) -> FeatureConverter:
        options: dict[str, Any] = {
            "pack": self._packing or self.pack,
            "apply_length_check": self._apply_length_check,
            "bos_id": self.bos_id,
            "passthrough_features": self._passthrough_features,
        }
        if "inputs" not in lengths:
            return LMFeatureConverter(**options)
        kind = PrefixSuffixLMFeatureConverter if "suffixes" in lengths else PrefixLMFeatureConverter
        return kind(self._loss_on_targets_only, **options)

    def _convert(self, ds: tf.data.Dataset, lengths: Lengths) -> tf.data.Dataset:
        return self._convert_features(ds, lengths)

    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Lengths
    ) -> tf.data.Dataset:
        return self._chosen(task_feature_lengths)(ds, task_feature_lengths)

    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        return self._chosen(task_feature_lengths).get_model_feature_lengths(task_feature_lengths)
