"""SentencePiece's text normalization, for a whole block and without the interpreter lock.

At each place the longest user-defined piece is kept as it is, or else the model's longest rule
is applied. Spaces become "▁". The rules come from the model file, as a double-array trie.
"""

from typing import Any

import numpy as np

from textmix.core.compiled import compiled
from textmix.vocabularies.sentencepiece.trie import longest_prefix

_SPACE = 0x20


class Normalizer:
    """The normalizer of one model, which `sentencepiece` has already loaded and checked."""

    def __init__(self, spec: Any, user_pieces: list[bytes], user_trie: np.ndarray) -> None:
        blob = spec.precompiled_charsmap
        size = int.from_bytes(blob[:4], "little")
        no_rules = np.arange(256, dtype=np.int64) ^ 1  # No byte finds its own label.
        self._rules = (
            np.frombuffer(blob[4 : 4 + size], "<u4").astype(np.int64) if blob else no_rules
        )
        self._replacements = np.frombuffer(blob[4 + size :] + b"\0", np.uint8)
        self._user_trie = user_trie
        self._flags = spec.add_dummy_prefix, spec.remove_extra_whitespaces
        self._plain = _plain_bytes(self._rules, user_pieces)

    def __call__(self, data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the bytes and the bounds of the normalized texts."""
        tables = self._rules, self._replacements, self._user_trie, self._plain
        out_bounds = np.zeros(len(bounds), np.int64)
        room = 3 * (len(data) + len(bounds)) + 16
        while True:
            out = np.empty(room, np.uint8)
            if _normalize(data, bounds, *tables, *self._flags, out, out_bounds):
                return out[: out_bounds[-1]], out_bounds
            room *= 4


def _plain_bytes(rules: np.ndarray, user_pieces: list[bytes]) -> np.ndarray:
    """Marks the ASCII bytes at which nothing matches, as long as an ASCII byte follows."""
    plain = np.zeros(256, np.bool_)
    ascii_bytes = np.arange(128)
    for byte in range(128):
        node = _offset(rules[0]) ^ byte
        unit = rules[node]
        if unit & 0x800000FF != byte:
            plain[byte] = True
        elif not unit & 0x100:
            following = rules[node ^ _offset(unit) ^ ascii_bytes]
            plain[byte] = not np.any(following & 0x800000FF == ascii_bytes)
    plain[[piece[0] for piece in user_pieces]] = False
    return plain


@compiled
def _offset(unit: int) -> int:
    return (unit >> 10) << ((unit & 0x200) >> 6)


@compiled
def _longest_rule(rules: np.ndarray, data: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Returns how many bytes the longest rule matches, and where its replacement starts."""
    length = replacement = 0
    node = _offset(rules[0])
    for at in range(start, stop):
        node ^= data[at]
        unit = rules[node]
        if unit & 0x800000FF != data[at]:
            break
        node ^= _offset(unit)
        if unit & 0x100:
            length = at + 1 - start
            replacement = rules[node] & 0x7FFFFFFF
    return length, replacement


@compiled
def character_length(first_byte: int) -> int:
    return 1 if first_byte < 0xC0 else 2 if first_byte < 0xE0 else 3 if first_byte < 0xF0 else 4


@compiled
def is_mark(data: np.ndarray, at: int) -> bool:
    """Says whether "▁" starts here. Three bytes must be left."""
    return (data[at] == 0xE2) & (data[at + 1] == 0x96) & (data[at + 2] == 0x81)


@compiled
def _put(out: np.ndarray, size: int, byte: int) -> int:
    if byte != _SPACE:
        out[size] = byte
        return size + 1
    out[size] = 0xE2
    out[size + 1] = 0x96
    out[size + 2] = 0x81
    return size + 3


@compiled
def _normalize(
    data: np.ndarray,
    bounds: np.ndarray,
    rules: np.ndarray,
    replacements: np.ndarray,
    user_trie: np.ndarray,
    plain: np.ndarray,
    add_prefix: bool,
    squeeze: bool,
    out: np.ndarray,
    out_bounds: np.ndarray,
) -> bool:
    """Fills `out` and `out_bounds`. Returns False if `out` is too small."""
    size = np.int64(0)
    for text in range(len(bounds) - 1):
        at = bounds[text]
        stop = bounds[text + 1]
        first = size
        if size + 3 * (stop - at + 1) > len(out):  # Only a replacement can need more.
            return False
        if add_prefix and at < stop:
            size = _put(out, size, np.uint8(_SPACE))
        skip_spaces = squeeze
        while at < stop:
            byte = data[at]
            if plain[byte] and (at + 1 == stop or data[at + 1] < 0x80):
                if byte != _SPACE or not skip_spaces:
                    size = _put(out, size, byte)
                skip_spaces = squeeze and byte == _SPACE
                at += 1
                continue
            length = longest_prefix(user_trie, data, at, stop)
            begin = at
            replaced = False
            if not length:
                length, replacement = _longest_rule(rules, data, at, stop)
                replaced = length > 0
                if replaced:
                    begin = replacement
                else:
                    length = min(character_length(byte), stop - at)
            end = begin if replaced else at + length
            at += length
            if replaced:
                while replacements[end]:
                    end += 1
                if size + 3 * (end - begin + stop - at) > len(out):
                    return False
            for index in range(begin, end):  # Only its leading spaces are squeezed.
                byte = replacements[index] if replaced else data[index]
                if byte != _SPACE or not skip_spaces:
                    size = _put(out, size, byte)
                    skip_spaces = squeeze and byte == _SPACE and index + 1 == end
        while squeeze and size - 3 >= first and is_mark(out, size - 3):
            size -= 3
        out_bounds[text + 1] = size
    return True
