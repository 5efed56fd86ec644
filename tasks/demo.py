"""`demo_mix`: two tasks over Python's own documentation, mixed by characters."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from textmix_tasks import demo_data

import textmix
from textmix import preprocessors

VOCABULARY = textmix.SentencePieceVocabulary(demo_data.ModelFile())
FEATURES = {"inputs": textmix.Feature(VOCABULARY), "targets": textmix.Feature(VOCABULARY)}
SEQUENCE_LENGTH = {"inputs": 96, "targets": 256}


@textmix.map_over_dataset
def continue_paragraph(example: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """Gives a paragraph's first eight words, and asks for the rest."""
    pattern = r"^((?:\S+ ){1,8})(.*)$"
    start = tf.strings.regex_replace(example["text"], pattern, r"\1")
    rest = tf.strings.regex_replace(example["text"], pattern, r"\2")
    return {"inputs": tf.strings.join(["continue: ", start]), "targets": rest}


def log_likelihood(targets: Sequence[Any], scores: Sequence[float]) -> dict[str, float]:
    """The mean score of an example."""
    return {"log_likelihood": float(sum(scores)) / len(scores)}


for name, prompt in [
    ("topics", continue_paragraph),
    ("docstrings", preprocessors.template(inputs="document: {name}", targets="{text}")),
]:
    textmix.TaskRegistry.add(
        f"demo_{name}",
        textmix.TfdsDataSource(
            f"textmix_demo/{name}:1.0.0", demo_data.folder(), splits=["train", "validation"]
        ),
        FEATURES,
        [
            prompt,
            preprocessors.tokenize,
            textmix.CacheDatasetPlaceholder(),
            preprocessors.append_eos_after_trim,
        ],
        metric_fns=[log_likelihood],
    )

textmix.MixtureRegistry.add(
    "demo_mix", ["demo_topics", "demo_docstrings"], textmix.mixing_rate_num_characters
)
