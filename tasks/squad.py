"""Registers `squad`: questions about a paragraph, from SQuAD 1.1."""

import collections
import re
import statistics
import string
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from textmix_tasks.vocabularies import T5_FEATURES

import textmix
from textmix import metrics, preprocessors


@textmix.map_over_dataset
def _as_text(example: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    return {
        "inputs": "question: " + example["question"] + " context: " + example["context"],
        "targets": example["answers"]["text"][0],
        "answers": example["answers"]["text"],
    }


def _normalized(text: str) -> str:
    """Drops case, punctuation and articles, which SQuAD's scores ignore."""
    text = text.lower().translate(str.maketrans("", "", string.punctuation))
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text).split())


def _answers(text: str, example: Mapping[str, Any], is_target: bool = False) -> str | list[str]:
    if is_target:
        return [_normalized(answer.decode()) for answer in example["answers"]]
    return _normalized(text)


def word_f1(targets: Sequence[Sequence[str]], predictions: Sequence[str]) -> dict[str, float]:
    """Returns the mean overlap in words with the nearest right answer, from 0 to 1."""

    def overlap(answer: str, prediction: str) -> float:
        right, given = collections.Counter(answer.split()), collections.Counter(prediction.split())
        return 2 * (right & given).total() / max(right.total() + given.total(), 1)

    pairs = zip(targets, predictions, strict=True)
    return {"f1": statistics.fmean(max(overlap(a, text) for a in right) for right, text in pairs)}


textmix.TaskRegistry.add(
    "squad",
    source=textmix.TfdsDataSource("squad/v1.1:3.0.0", splits=["train", "validation"]),
    preprocessors=[
        _as_text,
        preprocessors.tokenize,
        textmix.CacheDatasetPlaceholder(),
        preprocessors.append_eos_after_trim,
    ],
    output_features=T5_FEATURES,
    postprocess_fn=_answers,
    metric_fns=[metrics.exact_match, word_f1],
)
