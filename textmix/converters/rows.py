"""What the ready converters share: rows are made, then each row is converted."""

from __future__ import annotations

import abc
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix.converters import shifting, stages
from textmix.converters.base import FeatureConverter, Lengths
from textmix.core import columns, dtypes, specs
from textmix.core.blocks import Block
from textmix.core.functions import is_defined_in
from textmix.core.lazy import tf
from textmix.core.steps import PaddingSpec, Schema, Step, relabel
from textmix.preprocessors.roles import is_loss_mask
from textmix.schedule.options import splits
from textmix.tfdata import extending

TOKENS = FeatureConverter.FeatureSpec(dtypes.int32)
Row = Mapping[str, Any]


def overrides(converter: object, method: str) -> bool:
    """Returns whether a user's subclass replaced one of our methods."""
    return not is_defined_in(getattr(converter, method), "textmix.converters")


class RowConverter(FeatureConverter):
    """A converter whose `_convert_example` takes one row of tensors, or many rows of arrays."""

    _ORIGINS: Mapping[str, str] = {}  # The task feature whose pad id each model feature takes.
    _roles: Mapping[str, PaddingSpec] = {}

    @abc.abstractmethod
    def _convert_example(self, features: Row) -> Row:
        """Returns the model's features for a packed or padded row."""

    def _has_segments(self) -> bool:
        return self.pack

    def _pad_id(self, key: str) -> int:
        return self._roles.get(key, PaddingSpec()).pad_id

    def _real(self, features: Row, key: str) -> Any:
        """Returns where a row holds tokens. Only a subclass's own padding leaves no segment ids."""
        if f"{key}_segment_ids" in features:
            return features[f"{key}_segment_ids"] > 0
        return features[key] != self._pad_id(key)

    def _weights(self, features: Row, key: str, chosen: Any) -> Any:
        """Returns loss weights: 1 where chosen, times each loss mask aligned with the feature."""
        weights = shifting.cast(chosen)
        for name, role in self._roles.items():
            if role.aligned_with == key and is_loss_mask(name) and name in features:
                kinds = [dtypes.as_dtype(values.dtype) for values in (weights, features[name])]
                dtype = dtypes.float32 if any(kind.is_floating for kind in kinds) else dtypes.int32
                weights = shifting.cast(weights, dtype) * shifting.cast(features[name], dtype)
        return weights

    def _side(self, features: Row, side: str, key: str) -> dict[str, Any]:
        """Returns the packing features of the encoder or the decoder."""
        names = ("segment_ids", "positions") if self._has_segments() else ()
        return {f"{side}_{name}": features[f"{key}_{name}"] for name in names}

    def _decoder(self, features: Row, chosen: Any = True) -> dict[str, Any]:
        segment_ids = features["targets_segment_ids"] if self._has_segments() else None
        targets = features["targets"]
        pad_id = self._pad_id("targets")
        if chosen is True and isinstance(segment_ids, np.ndarray):
            chosen = columns.pooled(segment_ids.shape, segment_ids.dtype)
            np.minimum(segment_ids, 1, out=chosen)  # In one pass, and of the weights' type.
        else:
            chosen = self._real(features, "targets") & chosen
        return {
            "decoder_target_tokens": targets,
            "decoder_input_tokens": shifting.decoder_inputs(
                targets, segment_ids, self.bos_id, pad_id
            ),
            "decoder_loss_weights": self._weights(features, "targets", chosen),
            **self._side(features, "decoder", "targets"),
        }

    def _handed_on(self, features: Row) -> dict[str, Any]:
        """Returns the passthrough features, and the aligned ones that are no loss masks."""
        aligned = [k for k, r in self._roles.items() if r.aligned_with and not is_loss_mask(k)]
        keys = [*self._passthrough_features, *aligned]
        return {key: features[key] for key in keys if key in features}

    def _lengths(self, lengths: Lengths, given: Lengths) -> dict[str, int]:
        """Returns model lengths, from the length of the encoder, of the decoder, or of both."""
        names = [*self.MODEL_FEATURES, *(self.PACKING_FEATURE_DTYPES if self.pack else ())]
        model_lengths = {
            name: lengths[name.partition("_")[0]]
            for name in names
            if name.partition("_")[0] in lengths
        }
        return model_lengths | {
            key: given[key] for key in self._passthrough_features if key in given
        }

    def _rows(self, ds: tf.data.Dataset, lengths: Lengths) -> tf.data.Dataset:
        """Packs or pads. Padded rows get segment ids too, as lengths must decide the weights."""
        if self.pack or overrides(self, "_pack_or_pad"):
            return self._pack_or_pad(ds, lengths)
        others = list(self._passthrough_features)
        return extending.extend(ds, lambda schema: stages.unpacked_steps(schema, lengths, others))

    def _converted(self, rows: tf.data.Dataset) -> tf.data.Dataset:
        bound = copy.copy(self)  # The roles belong to this dataset, not to the converter.
        bound._roles = extending.schema_of(rows).roles
        pads = {name: PaddingSpec(bound._pad_id(key), False) for name, key in self._ORIGINS.items()}
        if overrides(self, "_convert_example"):
            converted = rows.map(bound._convert_example)
            return extending.extend(converted, lambda s: [relabel("convert", Schema(s.spec, pads))])
        return extending.extend(rows, lambda schema: [bound._block_step(schema, pads)])

    def _block_step(self, schema: Schema, pads: Mapping[str, PaddingSpec]) -> Step:
        """Converts all the rows of a block at once. Features that are handed on stay columns."""
        fixed = {
            key: tuple(spec.shape)
            for key, spec in schema.spec.items()
            if specs.is_fixed(spec) and key not in self._passthrough_features
        }

        def as_arrays(given: Row) -> dict[str, Any]:
            return {k: columns.to_dense(v, fixed[k]) if k in fixed else v for k, v in given.items()}

        def run(block: Block) -> Block:
            arrays = as_arrays(given := block.features)
            # A renamed feature keeps its column, which a loader can then hand over with no copy.
            unchanged = {id(arrays[key]): given[key] for key in fixed}
            converted = dict(self._convert_example(arrays))
            for key in made:
                column = unchanged.pop(id(converted[key]), None)
                converted[key] = columns.from_dense(converted[key]) if column is None else column
            return block.with_features(converted)

        sample = self._convert_example(as_arrays(columns.fields(specs.empty(schema.spec))))
        made = {
            key: specs.dense(value.shape[1:], value.dtype)
            for key, value in sample.items()
            if hasattr(value, "shape")
        }
        spec = {key: made.get(key) or schema.spec[key] for key in sample}
        return Step(type(self).__name__, Schema(spec, pads), run)

    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Lengths
    ) -> tf.data.Dataset:
        rows = self._rows(ds, task_feature_lengths)
        roles = extending.schema_of(rows).roles
        converted = self._converted(rows)
        # The default of 0 is no BOS, unless the vocabulary says so. Neither is a pad id.
        targets = roles.get("targets", PaddingSpec())
        is_padding = self.bos_id == 0 or (targets.strips and self.bos_id == targets.pad_id)
        is_bos = self.bos_id == targets.bos_id or not is_padding
        aligned = {key: role.aligned_with for key, role in roles.items() if role.aligned_with}
        fixed = [k for k in (*self._passthrough_features, *aligned) if aligned.get(k) != "targets"]

        def steps(schema: Schema) -> list[Step]:
            is_split = self._packing and splits(self._packing)
            is_ours = not overrides(self, "_convert_example")
            bos_steps = shifting.continue_steps(schema, self.bos_id, is_ours) if is_split else []
            if is_bos:
                has_our_rows = is_ours and not overrides(self, "_pack_or_pad")
                bos_steps += shifting.single_bos_steps(schema, self.bos_id, fixed, has_our_rows)
            return bos_steps

        return extending.extend(converted, steps)
