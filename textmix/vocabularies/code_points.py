"""Keeps from a fast encoder the texts with a character on which it departs from the reference.

Two libraries may hold different Unicode tables, so that one takes U+180E for a space and the other
does not. Trying all 1.1 million code points would take minutes. So each is tried when a text first
holds it, in the places where its class could matter. A text's ids then depend on that text alone.
"""

import threading
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from textmix.core.compiled import compiled
from textmix.vocabularies import arrays

_AGREES = 0
_UNTRIED = 1
_DIFFERS = 2
_SCANNED_BYTES = 256  # Most stretches of this size are ASCII, even in a text that is not.
# Beside letters of each case, digits, punctuation, spaces, line ends, contractions and accents.
_PLACES = "#a#'s A#b #'ll 1#234 .#. '#t  #  x\n\n#\n\n#1 e\u0301#\u0316 ### 你#好#'S#  #"


@compiled
def _is_ascii(text: np.ndarray) -> bool:
    bits = np.uint8(0)
    for at in range(np.uint64(len(text))):  # Unsigned indices let the loop vectorize.
        bits |= text[at]
    return bool(bits < 0x80)


@compiled
def _code_point(text: np.ndarray, at: int) -> int:
    """Returns the character of two or more bytes that starts at a position."""
    lead = np.int64(text[at])
    size = 2 if lead < 0xE0 else 3 if lead < 0xF0 else 4
    point = lead & (0xFF >> (size + 1))
    for following in range(at + 1, at + size):
        point = point << 6 | (text[following] & 0x3F)
    return int(point)


@compiled
def _worst_verdicts(
    data: np.ndarray, bounds: np.ndarray, verdicts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the highest verdict on the characters of each UTF-8 text, and the untried ones."""
    worst = np.zeros(len(bounds) - 1, np.uint8)
    untried = np.empty(len(data) // 2, np.int32)
    untried_count = 0
    for row in range(len(worst)):
        text = data[bounds[row] : bounds[row + 1]]
        for start in range(0, len(text), _SCANNED_BYTES):
            stop = min(start + _SCANNED_BYTES, len(text))
            if _is_ascii(text[start:stop]):
                continue
            for at in range(start, stop):
                if text[at] < 0xC0:
                    continue
                point = _code_point(text, at)
                worst[row] = max(worst[row], verdicts[point])
                if verdicts[point] == _UNTRIED:
                    untried[untried_count] = point
                    untried_count += 1
    return worst, untried[:untried_count]


def probe(character: str) -> str:
    return _PLACES.replace("#", character)


class Agreement:
    """What is known of two encoders on the code points beyond ASCII. Threads may share it.

    Args:
      agree: Says of each of some texts whether both encoders give the same ids.
    """

    def __init__(self, agree: Callable[[list[str]], list[bool]]) -> None:
        self._agree = agree
        self._verdicts = np.full(0x110000, _UNTRIED, np.uint8)
        self._lock = threading.Lock()

    def doubtful_rows(self, texts: pa.LargeStringArray) -> np.ndarray:
        """Returns the indices of the texts that the reference must encode."""
        data, bounds = arrays.bytes_of(texts)
        worst, untried = _worst_verdicts(data, bounds, self._verdicts)
        if len(untried):
            points = np.unique(untried)
            self._try(points)
            if (self._verdicts[points] == _AGREES).all():
                return np.flatnonzero(worst == _DIFFERS)
            worst, _ = _worst_verdicts(data, bounds, self._verdicts)
        return np.flatnonzero(worst)

    def _try(self, points: np.ndarray) -> None:
        with self._lock:
            points = points[self._verdicts[points] == _UNTRIED]
            # Tables differ most on new characters, whose few merges may hide that from a probe.
            is_known = [unicodedata.category(chr(point)) != "Cn" for point in points.tolist()]
            agrees = np.array(is_known, bool)
            if agrees.any():
                probes = [probe(chr(point)) for point in points[agrees].tolist()]
                agrees[np.flatnonzero(agrees)] = self._agree(probes)
            self._verdicts[points] = np.where(agrees, _AGREES, _DIFFERS)
