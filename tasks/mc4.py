"""Registers a span corruption task `mc4_<language>` for each language, and the mixture `mc4`."""

import functools

from textmix_tasks.vocabularies import MT5_FEATURES

import textmix
from textmix import preprocessors

_CODES = """
af am ar az be bg bg-Latn bn ca ceb co cs cy da de el el-Latn en eo es et eu fa fi fil fr fy ga
gd gl gu ha haw hi hi-Latn hmn ht hu hy id ig is it iw ja ja-Latn jv ka kk km kn ko ku ky la lb
lo lt lv mg mi mk ml mn mr ms mt my ne nl no ny pa pl ps pt ro ru ru-Latn sd si sk sl sm sn so
sq sr st su sv sw ta te tg th tr uk ur uz vi xh yi yo zh zh-Latn zu
"""
LANGUAGES = tuple(_CODES.split())
TEMPERATURE = 1 / 0.3

for _language in LANGUAGES:
    textmix.TaskRegistry.add(
        f"mc4_{_language}",
        source=textmix.TfdsDataSource(
            "c4/multilingual:3.1.0",
            splits={"train": _language, "validation": f"{_language}-validation"},
        ),
        preprocessors=[
            functools.partial(preprocessors.rekey, key_map={"targets": "text"}),
            functools.partial(preprocessors.tokenize, copy_pretokenized=False),
            textmix.CacheDatasetPlaceholder(),
            functools.partial(preprocessors.span_corruption, num_sentinels=100),
            preprocessors.append_eos_after_trim,
        ],
        output_features=MT5_FEATURES,
    )

textmix.MixtureRegistry.add(
    "mc4",
    [f"mc4_{language}" for language in LANGUAGES],
    default_rate=functools.partial(textmix.mixing_rate_num_characters, temperature=TEMPERATURE),
)
