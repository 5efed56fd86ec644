"""The base class of feature converters, which turn a task's features into a model's."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from textmix.converters.datasets import trim_and_pack_dataset, trim_and_pad_dataset
from textmix.converters.shifting import check_bos
from textmix.core import columns
from textmix.core.blocks import Block
from textmix.core.dtypes import DTypeField, dtype_of
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.recorder import gives_steps
from textmix.core.spans import Spans
from textmix.core.steps import Schema, Step, Transform
from textmix.schedule.options import Packing
from textmix.tfdata import extending

Lengths = Mapping[str, int]


def _length_step(
    schema: Schema, checks: dict[str, tuple[int, int]], strict: bool, label: str
) -> Step:
    """Returns the step that checks each feature's (axis, length)."""
    spec = dict(schema.spec)
    for key, (axis, length) in checks.items() if strict else ():
        shape = spec[key].shape
        spec[key] = spec[key].with_shape([*shape[:axis], length, *shape[axis + 1 :]])

    def check(key: str, lengths: np.ndarray, length: int) -> None:
        wrong = lengths[lengths != length if strict else lengths > length]
        if len(wrong):
            remedy = "" if strict else " Trim it first, or pass apply_length_check=False."
            raise TextmixError(
                f"Feature {key!r} has length {wrong[0]} in {label}, which must be "
                f"{'exactly' if strict else 'at most'} {length}.{remedy}"
            )

    def run(block: Block) -> Block:
        for key, (axis, length) in checks.items():
            column = block[key]
            for _ in range(axis):
                column = columns.values(column)
            check(key, columns.lengths(column), length)
        return block

    def on_spans(features: Spans) -> Spans:
        for key, (_, length) in checks.items():
            check(key, features[key].lengths, length)
        return features

    return Step("check lengths", schema.with_spec(spec), run, on_spans=on_spans)


def is_ready(converter: object) -> bool:
    """Returns whether a converter is one of textmix's own, and no user's subclass."""
    return type(converter).__module__.startswith("textmix.")


def marked(convert: Callable[[Any], Any], converter: object) -> Callable[[Any], Any]:
    """Marks a function that calls a converter as needing no TensorFlow, if that holds."""
    return gives_steps(convert) if is_ready(converter) else convert


class FeatureConverter(abc.ABC):
    """Turns a task's features into those that a model reads, packed or padded.

    A subclass sets `TASK_FEATURES`, `MODEL_FEATURES` and `PACKING_FEATURE_DTYPES`, and gives
    `_convert_features` and `get_model_feature_lengths`. It may call `_pack_or_pad`.

    Args:
      pack: Whether to pack several examples into a row, or a `Packing` that says how.
      use_custom_packing_ops: Accepted, and changes nothing.
      apply_length_check: Whether an example that is too long is an error, not trimmed. With a
        `Packing`, its `overflow` decides.
      bos_id: The token that starts the decoder's inputs. By default, `Loader` and `get_dataset`
        take the vocabulary's BOS, else its pad id, else its EOS. Elsewhere the default is 0.
      passthrough_features: Further task features to hand on, padded to their lengths.
    """

    @dataclasses.dataclass(frozen=True)
    class FeatureSpec:
        """A feature's type and rank, and which of its dimensions is the sequence."""

        dtype: Any = DTypeField()
        rank: int = 1
        sequence_dim: int = 0

    TASK_FEATURES: Mapping[str, FeatureSpec]
    MODEL_FEATURES: Mapping[str, FeatureSpec]
    PACKING_FEATURE_DTYPES: Mapping[str, Any]

    def __init__(
        self,
        pack: bool | Packing = True,
        use_custom_packing_ops: bool = False,
        apply_length_check: bool = True,
        bos_id: int | None = None,
        passthrough_features: Mapping[str, FeatureSpec] | None = None,
    ):
        if not isinstance(pack, bool | np.bool_ | Packing):
            raise TextmixError(f"pack must be True, False or a textmix.Packing, not {pack!r}.")
        if bos_id is not None:
            check_bos(bos_id)
        needed = ["TASK_FEATURES", "MODEL_FEATURES", *["PACKING_FEATURE_DTYPES"] * bool(pack)]
        for name in needed:
            if getattr(self, name, None) is None:
                raise TextmixError(f"{type(self).__name__} must define {name}.")
        self._pack = bool(pack)
        self._bos_id = bos_id
        self._packing = pack if isinstance(pack, Packing) else None
        self._use_custom_packing_ops = use_custom_packing_ops
        self._apply_length_check = apply_length_check
        self._passthrough_features = dict(passthrough_features or {})

    @property
    def pack(self) -> bool:
        return self._pack

    @property
    def bos_id(self) -> int:
        return self._bos_id or 0

    @abc.abstractmethod
    def _convert_features(
        self, ds: tf.data.Dataset, task_feature_lengths: Lengths
    ) -> tf.data.Dataset:
        """Returns the model's features."""

    @abc.abstractmethod
    def get_model_feature_lengths(self, task_feature_lengths: Lengths) -> Lengths:
        """Returns the length of each model feature."""

    def _pack_or_pad(self, ds: tf.data.Dataset, packed_lengths: Lengths) -> tf.data.Dataset:
        if self.pack:
            return trim_and_pack_dataset(ds, packed_lengths, packing=self._packing)
        return trim_and_pad_dataset(ds, packed_lengths)

    def _validate_dataset(
        self,
        ds: tf.data.Dataset,
        expected_features: Mapping[str, FeatureSpec],
        expected_lengths: Lengths,
        strict: bool,
        error_label: str,
    ) -> tf.data.Dataset:
        """Checks presence, type and rank now, and lengths as examples pass: exactly if `strict`."""
        user = f"{type(self).__name__}, in {error_label},"

        def steps(schema: Schema) -> list[Transform]:
            checks = {}
            for key, expected in expected_features.items():
                spec = schema.feature(key, user)
                weights = key.endswith("loss_weights") and spec.dtype.is_floating
                if (spec.dtype != dtype_of(expected) and not weights) or spec.rank != expected.rank:
                    raise TextmixError(
                        f"{user} needs {key!r} to be {dtype_of(expected).name} of rank "
                        f"{expected.rank}, not {spec.dtype.name} of rank {spec.rank}."
                    )
                length = expected_lengths.get(key)
                axis = expected.sequence_dim
                if expected.rank and isinstance(length, int) and spec.shape[axis] != length:
                    checks[key] = axis, length
            wanted = strict or (self._apply_length_check and self._packing is None)
            return [_length_step(schema, checks, strict, error_label)] if checks and wanted else []

        return extending.extend(ds, steps)

    def _convert(self, ds: tf.data.Dataset, lengths: Lengths) -> tf.data.Dataset:
        schema = extending.schema_of(ds)
        name = type(self).__name__
        features = {**self.TASK_FEATURES, **self._passthrough_features}
        aligned = [follower for key in features for follower in schema.followers(key)]
        for key in lengths.keys() - features.keys() - set(aligned):
            hint = choices(key, features, "features that it takes")
            raise TextmixError(f"{name} got a length for {key!r}, which it does not take. {hint}")
        for key, spec in features.items():
            if spec.rank and key not in lengths and key not in aligned:
                raise TextmixError(f"{name} needs a length for {key!r}, but got {dict(lengths)}.")
        if self.pack and (loose := self._passthrough_features.keys() - set(aligned)):
            raise TextmixError(
                f"{name} cannot pass {sorted(loose)} through packing. Use pack=False, or declare "
                "each as Feature(..., aligned_with=...)."
            )
        lengths = {key: length for key, length in lengths.items() if key in features}
        ds = self._validate_dataset(ds, features, lengths, False, "input validation")
        ds = self._convert_features(ds, lengths)
        expected = {**self.MODEL_FEATURES, **self._passthrough_features}
        if self.pack:
            kinds = getattr(self.PACKING_FEATURE_DTYPES, "data", self.PACKING_FEATURE_DTYPES)
            expected |= {key: self.FeatureSpec(kind) for key, kind in kinds.items()}
        model_lengths = self.get_model_feature_lengths(lengths)
        return self._validate_dataset(ds, expected, model_lengths, True, "output validation")

    def __call__(self, ds: tf.data.Dataset, task_feature_lengths: Lengths) -> tf.data.Dataset:
        """Returns the model features of a dataset of task features."""
        extending.refuse_batched(ds, "pack" if self.pack else "convert")
        if not isinstance(task_feature_lengths, Mapping):
            raise TextmixError(
                f"{type(self).__name__} needs the lengths of {list(self.TASK_FEATURES)}. "
                "Pass them as sequence_length."
            )

        def convert(dataset: Any) -> tf.data.Dataset:
            return self._convert(dataset, task_feature_lengths)

        transforms = extending.record(marked(convert, self), extending.schema_of(ds))
        return convert(ds) if transforms is None else extending.extend(ds, lambda _: transforms)
