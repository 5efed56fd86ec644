"""Registers `c4_span_corruption`: T5's pretraining task."""

import functools

from textmix_tasks.vocabularies import T5_FEATURES

import textmix
from textmix import preprocessors

textmix.TaskRegistry.add(
    "c4_span_corruption",
    source=textmix.TfdsDataSource("c4/en:3.1.0", splits=["train", "validation"]),
    preprocessors=[
        functools.partial(preprocessors.rekey, key_map={"targets": "text"}),
        functools.partial(preprocessors.tokenize, copy_pretokenized=False),
        textmix.CacheDatasetPlaceholder(),
        preprocessors.span_corruption,
        preprocessors.append_eos_after_trim,
    ],
    output_features=T5_FEATURES,
)
