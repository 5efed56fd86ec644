"""Finds the runs of words that two sets of texts share, in memory that follows the first set.

A text is reduced to its letters and digits, without case. A run of words of the first set is found
wherever its letters come again from the start of a word to the end of one. So "don't" matches
"dont", and "1,000" matches "1 000". Runs are compared by 64-bit hashes.
"""

import functools
import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.compiled import compiled

_CODE_POINTS = 0x32400  # No letter comes after these.
_STARTS_WORD = 1 << 31  # A flag on a letter.
_LETTER = _STARTS_WORD - 1
_PREFIX_LETTERS = 16  # So many letters decide whether a longer run is worth hashing.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Folding(NamedTuple):
    """For each code point: where its plain letters start, and whether it is a word by itself."""

    offsets: np.ndarray
    letters: np.ndarray
    alone: np.ndarray


@functools.cache
def _folding() -> _Folding:
    folded = []
    alone = np.zeros(_CODE_POINTS, bool)
    for point, character in enumerate(map(chr, range(_CODE_POINTS))):
        plain = ""
        if unicodedata.category(character)[0] in "LNM":
            plain = unicodedata.normalize("NFKD", character).casefold()
            plain = "".join(c for c in plain if unicodedata.category(c)[0] in "LNM")
            plain = plain if len(plain) <= len(character.encode()) else character
            alone[point] = "\u3400" <= character <= "\u9fff" or point >= 0x20000  # Chinese.
        folded.append(plain)
    letters = np.frombuffer("".join(folded).encode("utf-32-le"), np.uint32)
    return _Folding(columns.offsets_of(np.array(list(map(len, folded)))), letters, alone)


@compiled
def _fold(text: np.ndarray, folding: _Folding, out: np.ndarray) -> int:
    """Writes the letters of UTF-8 text and an end mark to `out`. Returns their number."""
    offsets, letters, alone = folding
    size = 0
    position = 0
    flag = _STARTS_WORD
    while position < len(text):
        point: Any = np.int64(text[position])
        position += 1
        if point >= 0x80:
            more = 3 if point >= 0xF0 else 2 if point >= 0xE0 else 1
            point = point & (0x3F >> more) if point >= 0xC0 else _CODE_POINTS
            while more and position < len(text) and text[position] & 0xC0 == 0x80:
                point = point << 6 | text[position] & 0x3F
                position += 1
                more -= 1
            point = _CODE_POINTS if more else point
        if point >= _CODE_POINTS or offsets[point] == offsets[point + 1]:
            flag = _STARTS_WORD
            continue
        flag = _STARTS_WORD if alone[point] else flag
        for index in range(
            offsets[point], min(offsets[point + 1], offsets[point] + position - size)
        ):
            out[size] = letters[index] | flag
            size += 1
            flag = 0
        flag = _STARTS_WORD if alone[point] else 0
    out[size] = _STARTS_WORD
    return size


@compiled
def _hash(letters: np.ndarray, start: int, stop: int, value: np.uint64) -> np.uint64:
    for index in range(start, stop):
        value = (value ^ np.uint64(letters[index] & _LETTER)) * _MULTIPLIER
        value ^= value >> np.uint64(32)
    return value


@compiled
def _hashes(letters: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(starts), np.uint64)
    for index in range(len(starts)):
        hashes[index] = _hash(letters, starts[index], stops[index], np.uint64(0))
    return hashes


class _Tables(NamedTuple):
    """The runs to look for.

    Attributes:
      prefix_letters: The length of a prefix. No run is shorter.
      possible: Whether some prefix's hash ends in these bits. It rules out most words at once.
      prefixes, lengths: The distinct pairs of a prefix's hash and a run's length, sorted.
      hashes: The distinct hashes of whole runs, sorted. A run's number is its index here.
    """

    prefix_letters: int
    possible: np.ndarray
    prefixes: np.ndarray
    lengths: np.ndarray
    hashes: np.ndarray


@compiled
def _search(data: np.ndarray, edges: np.ndarray, folding: _Folding, tables: _Tables) -> np.ndarray:
    prefix_letters, possible, prefixes, lengths, hashes = tables
    letters = np.empty(np.diff(edges).max() + 1, np.uint32)
    hits = []
    mask = np.uint64(len(possible) - 1)
    for text in range(len(edges) - 1):
        size = _fold(data[edges[text] : edges[text + 1]], folding, letters)
        for start in range(size - prefix_letters + 1):
            if not letters[start] & _STARTS_WORD:
                continue
            done = start + prefix_letters
            prefix = value = _hash(letters, start, done, np.uint64(0))
            if not possible[prefix & mask]:
                continue
            for entry in range(np.searchsorted(prefixes, prefix), len(prefixes)):
                stop = start + lengths[entry]
                if prefixes[entry] != prefix or stop > size:
                    break
                if letters[stop] & _STARTS_WORD:
                    value = _hash(letters, done, stop, value)
                    done = stop
                    run = np.searchsorted(hashes, value)
                    if run < len(hashes) and hashes[run] == value:
                        hits.append(text * len(hashes) + run)
    return np.array(hits, np.int64)


def _bytes(texts: pa.Array) -> np.ndarray:
    return np.frombuffer(texts.buffers()[2] or b"", np.uint8)


class Index:
    """Every run of `words` words in some texts.

    Attributes:
      runs: For each run in each text, in order, the number of that run. Equal runs share one.
      texts: For each of those, the index of its text.
      size: How many distinct runs there are.
    """

    def __init__(self, texts: list[bytes], words: int):
        parts = [np.zeros(0, np.uint32)]
        starts = []
        stops = []
        total = 0
        for text in texts:
            out = np.empty(len(text) + 1, np.uint32)
            size = _fold(np.frombuffer(text, np.uint8), _folding(), out)
            edges = total + np.flatnonzero(out[: size + 1] & _STARTS_WORD)
            parts.append(out[:size])
            starts.append(edges[:-words])
            stops.append(edges[words:])
            total += size
        self.texts = np.repeat(np.arange(len(texts)), list(map(len, starts)) or 0)
        self._letters = letters = np.concatenate(parts)
        none = np.zeros(0, np.int64)
        self._starts = np.concatenate([none, *starts])
        self._stops = np.concatenate([none, *stops])
        hashes, self.runs = np.unique(
            _hashes(letters, self._starts, self._stops), return_inverse=True
        )
        lengths = self._stops - self._starts
        self.size = len(hashes)
        prefix_letters = int(lengths.min(initial=_PREFIX_LETTERS))
        prefixes = _hashes(letters, self._starts, self._starts + prefix_letters)
        pairs = np.unique(np.stack([prefixes, lengths.astype(np.uint64)], 1), axis=0)
        possible = np.zeros(1 << (16 * len(pairs)).bit_length(), bool)
        possible[prefixes & np.uint64(len(possible) - 1)] = True
        self._tables = _Tables(
            prefix_letters, possible, pairs[:, 0].copy(), pairs[:, 1].astype(np.int64), hashes
        )

    def search(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index of a text and the number of a run, for each run that a text holds."""
        if not len(texts) or not self.size:
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        hits = _search(_bytes(texts), columns.offsets(texts), _folding(), self._tables)
        return np.divmod(np.unique(hits), self.size)

    def words(self, position: int) -> str:
        """Returns the run at an index of `runs`, as plain words."""
        letters = self._letters[self._starts[position] : self._stops[position]].tolist()
        spaced = "".join(" " * (each >= _STARTS_WORD) + chr(each & _LETTER) for each in letters)
        return unicodedata.normalize("NFC", spaced.strip())
