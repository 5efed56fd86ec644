"""Encodes a huge text in parts, because tokenizers need some 100 bytes for each character."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from textmix.core import columns

EncodeRows = Callable[[list[str]], list[np.ndarray]]
PART = 1 << 20  # Characters.
_CONTEXT = 1024
_TRIES = 16
_WORD_ENDS = (re.compile(r"(?<=\w)\s"), re.compile(r"(?<=\w)\W"))


def _cuts(text: str, rows: EncodeRows) -> Iterator[tuple[int, int]]:
    """Yields ends of words that no token crosses, each with the count of ids in its context."""
    for near in range(PART, len(text) - PART // 2, PART):
        ends = (end.finditer(text, near, near + PART // 4) for end in _WORD_ENDS)
        for cut in (m.start() for matches in ends for m in itertools.islice(matches, _TRIES)):
            start = cut - _CONTEXT
            before, around = rows([text[start:cut], text[start : cut + _CONTEXT]])
            if np.array_equal(around[: len(before)], before):
                yield cut, len(before)
                break


def _in_parts(text: str, rows: EncodeRows) -> np.ndarray:
    """Each part is encoded after its context, so that it is not taken for the start of a text."""
    parts = []
    start = 0
    known = 0
    for cut, count in [*_cuts(text, rows), (len(text), 0)]:
        parts.append(rows([text[start:cut]])[0][known:].astype(np.int32))
        start = cut - _CONTEXT
        known = count
    return np.concatenate(parts)


def is_long(text: str) -> bool:
    return len(text) > 2 * PART


def encode(texts: list[str], rows: EncodeRows) -> pa.LargeListArray:
    """Returns what `rows` gives for the texts, as one array."""
    pieces = [np.zeros(0, np.int32)]
    for are_long, group in itertools.groupby(texts, is_long):
        alike = list(group)
        pieces += [_in_parts(text, rows) for text in alike] if are_long else rows(alike)
    ids = np.concatenate(pieces, dtype=np.int32, casting="unsafe")
    return columns.rows(ids, np.array([*map(len, pieces[1:])], np.int64))
