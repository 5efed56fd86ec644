"""Registers a task `glue_<name>` for each part of GLUE, and the mixture `glue`.

The test splits are left out, because their labels are not public.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from textmix_tasks.vocabularies import T5_FEATURES

import textmix
from textmix import metrics, preprocessors

_SENTENCES = ("sentence1", "sentence2")
# Each part's text fields, and its labels in the order of their numbers. STS-B has scores.
_PARTS = {
    "cola": (("sentence",), ("unacceptable", "acceptable")),
    "sst2": (("sentence",), ("negative", "positive")),
    "mrpc": (_SENTENCES, ("not_equivalent", "equivalent")),
    "qqp": (("question1", "question2"), ("not_duplicate", "duplicate")),
    "stsb": (_SENTENCES, ()),
    "mnli": (("hypothesis", "premise"), ("entailment", "neutral", "contradiction")),
    "qnli": (("question", "sentence"), ("entailment", "not_entailment")),
    "rte": (_SENTENCES, ("entailment", "not_entailment")),
    "wnli": (_SENTENCES, ("not_entailment", "entailment")),
}
_MNLI_SPLITS = {
    "train": "train",
    "validation": "validation_matched",
    "validation_mismatched": "validation_mismatched",
}


@textmix.map_over_dataset
def _as_text(
    example: Mapping[str, tf.Tensor], name: str, fields: Sequence[str], labels: Sequence[str]
) -> dict[str, tf.Tensor]:
    parts = [name, *(part for field in fields for part in (f"{field}:", example[field]))]
    if labels:
        target = tf.gather(labels, example["label"])
    else:  # Steps of 0.2 make the scores a small set of texts.
        target = tf.strings.as_string(tf.round(example["label"] * 5) / 5, precision=1)
    return {"inputs": tf.strings.join(parts, " "), "targets": target, "label": example["label"]}


def _score(text: str, example: Mapping[str, Any], is_target: bool = False) -> float:
    """Returns a target's exact score, or the number that a model wrote, or else -1."""
    if is_target:
        return float(example["label"])
    try:
        return float(text) if math.isfinite(float(text)) else -1.0
    except ValueError:
        return -1.0


def _binary(
    targets: Sequence[str], predictions: Sequence[str], positive: str
) -> tuple[list[bool], list[bool]]:
    """Says which labels are positive. A prediction that is no label becomes the wrong one."""
    true = [target == positive for target in targets]
    hits = [target == text for target, text in zip(targets, predictions, strict=True)]
    return true, [label == hit for label, hit in zip(true, hits, strict=True)]


def matthews(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """Returns CoLA's Matthews correlation. A prediction that is no label counts as wrong."""
    from sklearn.metrics import matthews_corrcoef  # The extra `metrics`.

    return {"matthews": float(matthews_corrcoef(*_binary(targets, predictions, "acceptable")))}


def f1(targets: Sequence[str], predictions: Sequence[str], *, positive: str) -> dict[str, float]:
    """Returns the F1 score of a label. A prediction that is no label counts as wrong."""
    from sklearn.metrics import f1_score  # The extra `metrics`.

    return {"f1": float(f1_score(*_binary(targets, predictions, positive), zero_division=0))}


def correlations(targets: Sequence[float], predictions: Sequence[float]) -> dict[str, float]:
    """Returns STS-B's Pearson and Spearman correlations."""
    from scipy import stats  # The extra `metrics`.

    return {
        "pearson": float(stats.pearsonr(targets, predictions).statistic),
        "spearman": float(stats.spearmanr(targets, predictions).statistic),
    }


_METRICS: dict[str, list[Any]] = {
    "cola": [matthews],
    "mrpc": [metrics.accuracy, functools.partial(f1, positive="equivalent")],
    "qqp": [metrics.accuracy, functools.partial(f1, positive="duplicate")],
    "stsb": [correlations],
}

for _name, (_fields, _labels) in _PARTS.items():
    textmix.TaskRegistry.add(
        f"glue_{_name}",
        source=textmix.TfdsDataSource(
            f"glue/{_name}:2.0.0",
            splits=_MNLI_SPLITS if _name == "mnli" else ["train", "validation"],
        ),
        preprocessors=[
            functools.partial(_as_text, name=_name, fields=_fields, labels=_labels),
            preprocessors.tokenize,
            textmix.CacheDatasetPlaceholder(),
            preprocessors.append_eos_after_trim,
        ],
        output_features=T5_FEATURES,
        postprocess_fn=None if _labels else _score,
        metric_fns=_METRICS.get(_name, [metrics.accuracy]),
    )

textmix.MixtureRegistry.add(
    "glue", [f"glue_{name}" for name in _PARTS], default_rate=textmix.mixing_rate_num_examples
)
