"""The names of `seqio.preprocessors`."""

from textmix.preprocessors import (
    append_eos,
    append_eos_after_trim,
    apply_feature_converter,
    preprocess_tensorflow_examples,
    print_dataset,
    rekey,
    truncate_inputs_left,
)
from textmix.preprocessors.seqio_tokens import tokenize, tokenize_and_append_eos

__all__ = [
    "append_eos",
    "append_eos_after_trim",
    "apply_feature_converter",
    "preprocess_tensorflow_examples",
    "print_dataset",
    "rekey",
    "tokenize",
    "tokenize_and_append_eos",
    "truncate_inputs_left",
]
