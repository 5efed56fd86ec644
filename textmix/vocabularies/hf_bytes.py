"""How many bytes of text each token of a `tokenizer.json` stands for.

Kind of tokenizer    Token       Bytes
Byte-level           "ĠcafÃ©"    6      Each character spells one byte.
SentencePiece's      "▁café"     6      The marker is a space.
                     "<0xC3>"    1      With byte fallback.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from textmix.vocabularies.hf_settings import Json

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def _steps(component: Any) -> Iterator[Json]:
    """Yields the steps of a normalizer or a pre-tokenizer, which may be a nested sequence."""
    if not component:
        return
    yield component
    for step in component.get("normalizers") or component.get("pretokenizers") or []:
        yield from _steps(step)


def _space_marker(steps: list[Json]) -> str | None:
    """Returns the character that stands for a space in the tokens, if one does."""
    for step in steps:
        if step.get("type") == "Metaspace":
            return step["replacement"]
        if step.get("type") == "Replace" and step["pattern"] == {"String": " "}:
            return step["content"] or None
    return None


def _byte_counter(spec: Json) -> Callable[[str], int] | None:
    """Returns what counts the bytes of the model's own tokens, or None if they omit spaces."""
    model = spec["model"]
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return None

    steps = [*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))]
    if any(step.get("type") == "ByteLevel" for step in steps):
        return len

    marker = _space_marker(steps)
    if marker is None:
        return None

    def count(token: str) -> int:
        if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(token):
            return 1
        return len(token.replace(marker, " ").encode())

    return count


def token_bytes(spec: Json, vocab_size: int) -> np.ndarray | None:
    """Returns `Vocabulary.token_bytes` for the content of a `tokenizer.json`."""
    count = _byte_counter(spec)
    if count is None:
        return None

    ids = spec["model"]["vocab"]
    if not isinstance(ids, dict):  # A unigram model lists its tokens with their scores.
        ids = {token: token_id for token_id, (token, _) in enumerate(ids)}

    byte_counts = np.zeros(vocab_size, np.int32)
    for token, token_id in ids.items():
        byte_counts[token_id] = count(token)

    # An added token is looked for in the text itself, before the model sees it.
    for added in spec.get("added_tokens") or []:
        byte_counts[added["id"]] = 0 if added.get("special") else len(added["content"].encode())
    return byte_counts
