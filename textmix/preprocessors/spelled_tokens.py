"""Refuses a task in which many records spell a special token, until its user says what that means.

A web page that mentions `<|endoftext|>` must not end a sequence. But where one record in 20 holds
one, their author meant the token. The split's first records decide, so all hosts give one verdict.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from textmix.core import specs
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse
from textmix.core.steps import Schema, Step
from textmix.tfdata import extending
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.huggingface import HuggingFaceVocabulary

_SAMPLE_RECORDS = 96
_SAMPLE_BLOCKS = 32  # A step before may drop nearly everything.
_TELLING_SHARE = 0.05
_SPELLED = "spelled"
PARSE = "Pass parse_special_tokens=True to the vocabulary if they mean the token"


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, bytes):
        yield value.decode(errors="replace")
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)


def _first_token(pattern: re.Pattern, value: Any) -> str:
    for text in _texts_in(value):
        if token := pattern.search(text):
            return token[0]
    return ""


def check(
    dataset: tf.data.Dataset,
    vocabulary: Vocabulary,
    values_of: Callable[[Block], list[Any]],
    use: FieldUse,
    remedy: str = PARSE,
    min_records: int = 1,
) -> None:
    """Raises an error if many of the first records spell a special token.

    Args:
      dataset: The examples before they are tokenized.
      vocabulary: What will tokenize them.
      values_of: Gives for each example the text that is tokenized, or nested lists of such texts.
      use: The fields that it needs.
      remedy: What to do if the token is meant.
      min_records: How many records must spell one.
    """
    if not isinstance(vocabulary, HuggingFaceVocabulary) or vocabulary._states_parsing:
        return
    if not extending.has_sample(dataset):
        return
    pattern = vocabulary._model.special_pattern()

    def run(block: Block) -> Block:
        tokens = [_first_token(pattern, value) for value in values_of(block)]
        return block.with_features({_SPELLED: pa.array(tokens, pa.large_binary())})

    step = Step("find special tokens", Schema({_SPELLED: specs.TEXT}), run, use=use)
    tokens: list[bytes] = []
    with contextlib.suppress(TextmixError):  # Reading the task will report a bad record.
        for block in itertools.islice(extending.sample(dataset, step), _SAMPLE_BLOCKS):
            if len(block):
                tokens += block[_SPELLED].to_pylist()
            if len(tokens) >= _SAMPLE_RECORDS:
                break

    spelled = [token.decode() for token in tokens if token]
    is_habit = len(spelled) > 1 and len(spelled) >= _TELLING_SHARE * len(tokens)
    are_most = 2 * len(spelled) > len(tokens)
    if (is_habit or are_most) and len(spelled) >= min_records:
        raise TextmixError(
            f"{len(spelled)} of the first {len(tokens)} records spell a special token, such as "
            f"{spelled[0]!r}, which would be learned as ordinary text. {remedy}. If they mean the "
            "text, pass parse_special_tokens=False to the vocabulary."
        )
