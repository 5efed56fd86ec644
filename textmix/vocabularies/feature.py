"""Descriptions of the features that a task puts out."""

import dataclasses
from typing import Any

from textmix import fingerprints
from textmix.core import dtypes
from textmix.core.dtypes import DTypeField
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.passthrough import PassThroughVocabulary


@dataclasses.dataclass(frozen=True)
class Feature:
    """One output feature of a task.

    Attributes:
        vocabulary: Turns the feature's text into ids.
        add_eos: Whether the EOS steps append the vocabulary's `eos_id`.
        required: Whether every example must have the feature.
        dtype: The type of the values after preprocessing, from NumPy or TensorFlow. Reading
            the attribute gives a `tf.DType`.
        rank: The number of dimensions of one example's value.
        aligned_with: For a per-token side feature, such as a loss mask, the feature with which
            it is trimmed and packed in step.
        add_bos: Whether the EOS steps also prepend the vocabulary's `bos_id`, within the length.
            A sequence that starts with BOS already gets no second one. With None, the converters
            for transformers' models start a text with BOS if its Hugging Face tokenizer does.
    """

    vocabulary: Vocabulary
    add_eos: bool = True
    required: bool = True
    dtype: Any = DTypeField(dtypes.int32)
    rank: int = 1
    aligned_with: str | None = dataclasses.field(default=None, kw_only=True)
    add_bos: bool | None = dataclasses.field(
        default=None, kw_only=True, metadata={fingerprints.FORMER_DEFAULT: False}
    )


@dataclasses.dataclass(frozen=True)
class ContinuousFeature(Feature):
    """A feature of numbers that are not tokens, such as audio frames or weights."""

    vocabulary: Vocabulary = dataclasses.field(default_factory=lambda: PassThroughVocabulary(0))
    add_eos: bool = False
