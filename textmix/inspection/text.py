"""Tokens and users' text, as they are shown to a person."""

from typing import Any

import numpy as np

from textmix.vocabularies.feature import Feature


def printable(text: str, limit: int = 400) -> str:
    """Escapes what a terminal would act on, and shortens a long text."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[:limit])
    return shown + (f"… ({len(text) - limit} more characters)" if len(text) > limit else "")


def decoded(values: Any, feature: Feature) -> str:
    """Returns a feature's tokens as text, with each EOS marked, or else its numbers."""
    vocabulary = feature.vocabulary
    values = np.asarray(values)
    if feature.aligned_with or values.ndim != 1 or values.dtype.kind not in "iu":
        return str(values.tolist())
    ids = values.tolist()
    parts = []
    start = 0
    for end in [*(i for i, token in enumerate(ids) if token == vocabulary.eos_id), len(ids)]:
        if not isinstance(text := vocabulary.decode(ids[start:end]), str):
            return str(ids)
        parts.append(text)
        start = end + 1
    return "<eos>".join(parts)
