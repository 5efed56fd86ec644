"""Registers `cnn_dailymail`: summaries of news articles."""

import functools
import re

from textmix_tasks.vocabularies import T5_FEATURES

import textmix
from textmix import metrics, preprocessors

# TFDS gives "Cats purr." and sometimes "Cats purr .". A title or an initial ends no sentence.
_SHORTENED = "".join(rf"(?<!\b{word})" for word in ["[A-Z]", "Mr", "Mrs", "Ms", "Dr", "St"])
_SENTENCE_END = re.compile(rf"""((?:{_SHORTENED}\.|[!?])["'’”)]*(?= [^a-z])| \.) """)


def sentence_lines(text: str, **_: object) -> str:
    """Puts each sentence on a line, for `rougeLsum`. T5's vocabulary cannot write a newline."""
    return _SENTENCE_END.sub("\\1\n", " ".join(text.split()))


textmix.TaskRegistry.add(
    "cnn_dailymail",
    source=textmix.TfdsDataSource("cnn_dailymail:3.4.0", splits=["train", "validation", "test"]),
    preprocessors=[
        preprocessors.template(inputs="summarize: {article}", targets="{highlights}"),
        preprocessors.tokenize,
        textmix.CacheDatasetPlaceholder(),
        preprocessors.append_eos_after_trim,
    ],
    output_features=T5_FEATURES,
    postprocess_fn=sentence_lines,
    metric_fns=[functools.partial(metrics.rouge, use_stemmer=True)],
)
