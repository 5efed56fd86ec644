"""Finds answers that end in plain text, so that a model would have no token on which to stop."""

import re

from textmix.core.errors import TextmixError
from textmix.vocabularies.base import Vocabulary

_MARKER_SHAPE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


def is_plain_text(closing: str, vocabulary: Vocabulary) -> bool:
    """Says whether what closes an answer lacks an added token. It must hold no special one."""
    added = getattr(getattr(vocabulary, "_model", None), "added", ())
    return not any(marker in added for marker in _MARKER_SHAPE.findall(closing))


def refuse_spelled_stop(text_stop: str | None, vocabulary: Vocabulary) -> None:
    """Refuses a marker that is meant as a stop token, but that the vocabulary spells in pieces."""
    marker = _MARKER_SHAPE.search(text_stop or "")
    if not marker:
        return
    pieces = len(vocabulary.encode(marker[0]))
    if pieces > 1:
        raise TextmixError(
            f"an answer ends with {marker[0]!r}, which is no token of {vocabulary!r}. The "
            f"model would learn {pieces} pieces of text, and no token on which to stop. Add the "
            "marker to the tokenizer as a special token. Or end each example with EOS: use "
            "add_chat_task, or Feature(..., add_eos=True) and the step append_eos."
        )
