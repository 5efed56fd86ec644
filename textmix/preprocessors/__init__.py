"""Ready preprocessors: functions from a dataset to a dataset, for a task's `preprocessors`."""

from textmix.preprocessors.conversations.chat import chat
from textmix.preprocessors.conversations.completion import completion
from textmix.preprocessors.conversations.preference import preference
from textmix.preprocessors.eos import append_eos, append_eos_after_trim
from textmix.preprocessors.fields import (
    apply_feature_converter,
    preprocess_tensorflow_examples,
    print_dataset,
    rekey,
    template,
)
from textmix.preprocessors.lengths import filter_by_length, truncate_inputs_left
from textmix.preprocessors.objectives import fill_in_the_middle, masked_lm, prefix_lm
from textmix.preprocessors.python import filter_python, map_python
from textmix.preprocessors.spans import span_corruption
from textmix.preprocessors.token_columns import pretokenized
from textmix.preprocessors.tokens import tokenize, tokenize_and_append_eos

__all__ = [
    "append_eos",
    "append_eos_after_trim",
    "apply_feature_converter",
    "chat",
    "completion",
    "fill_in_the_middle",
    "filter_by_length",
    "filter_python",
    "map_python",
    "masked_lm",
    "preference",
    "prefix_lm",
    "preprocess_tensorflow_examples",
    "pretokenized",
    "print_dataset",
    "rekey",
    "span_corruption",
    "template",
    "tokenize",
    "tokenize_and_append_eos",
    "truncate_inputs_left",
]
