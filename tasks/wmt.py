"""Registers `wmt14_en_de`: translation from English to German."""

import functools

from textmix_tasks.vocabularies import T5_FEATURES

import textmix
from textmix import metrics, preprocessors

textmix.TaskRegistry.add(
    "wmt14_en_de",
    source=textmix.TfdsDataSource(
        "wmt14_translate/de-en:1.0.0", splits=["train", "validation", "test"]
    ),
    preprocessors=[
        preprocessors.template(inputs="translate English to German: {en}", targets="{de}"),
        preprocessors.tokenize,
        textmix.CacheDatasetPlaceholder(),
        preprocessors.append_eos_after_trim,
    ],
    output_features=T5_FEATURES,
    metric_fns=[functools.partial(metrics.bleu, tokenize="intl")],
)
