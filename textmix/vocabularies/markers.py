"""Encodes what a chat template wrote, in which the template's markers become single ids."""

import abc
import itertools
import json
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.vocabularies import arrays, hf_engines, speed

Restore = Callable[[str], str]
# Some models do not flag the tokens that open a turn as special. DeepSeek's do not.
_OPENS_A_TURN = re.compile(r"(?i)[<\[].*(user|assistant|system).*[>\]]")
_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
# GPT-2's alphabet: the bytes that do not print are written as the characters from 256 on.
_BYTE_OF = {256 + n: byte for n, byte in enumerate(b for b in range(256) if b not in _PRINTED)}


class MarkedText(NamedTuple):
    """What a template wrote.

    Attributes:
      text: The whole text.
      parts: The text in an odd number of parts. The second, fourth and so on are learned.
      restore: If the messages spell markers, what undoes their escaping.
    """

    text: str
    parts: Sequence[str]
    restore: Restore | None = None


def pattern_of(words: Collection[str]) -> str:
    """Returns a regular expression for the longest of some words. Common starts are tried once."""
    rests: dict[str, list[str]] = {}
    for word in filter(None, words):
        rests.setdefault(word[0], []).append(word[1:])
    if not rests:
        return "" if words else "(?!)"
    options = "|".join(re.escape(first) + pattern_of(rest) for first, rest in sorted(rests.items()))
    return f"(?:{options})?" if "" in words else f"(?:{options})" if len(rests) > 1 else options


def piece_bytes(piece: str) -> bytes:
    """Returns the bytes that a piece of a SentencePiece model stands for."""
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes([int(piece[3:5], 16)])
    return piece.replace("▁", " ").encode()


class MarkedEncoder(abc.ABC):
    """Encodes texts with markers. Many threads may call it at once.

    Attributes:
      markers: The id of each text that only a template may write, never a message.
      pattern: Finds them.
    """

    def __init__(self, markers: Mapping[str, int], spellings: Sequence[bytes]):
        self.markers = markers
        self.pattern = re.compile(f"({pattern_of(markers)})")
        self._sizes = np.array([*map(len, spellings)], np.int64)
        self._spellings = columns.rows(np.frombuffer(b"".join(spellings), np.uint8), self._sizes)

    @abc.abstractmethod
    def _encode(self, texts: list[str], restore: Restore | None) -> pa.Array:
        """Returns the ids. Markers that only `restore` brings into a text stay ordinary text."""

    def _spelled_ends(self, parts: Sequence[str], restore: Restore | None) -> list[int]:
        """Returns where each part but the last ends, in the bytes that the tokens spell.

        These differ from the bytes of the text if a tokenizer normalizes it, or adds a space. A
        part's size is what it adds to the spelling of the two parts before it.
        """
        texts = []
        for index, part in enumerate(parts[:-1]):
            context = "".join(parts[max(index - 2, 0) : index])
            texts += [context, context + part]
        ids = self._encode(texts, restore)
        ends = columns.offsets_of(self._sizes[columns.to_numpy(columns.values(ids))])
        sizes = np.diff(ends[columns.offsets_of(columns.lengths(ids))])
        return np.cumsum(sizes[1::2] - sizes[::2]).tolist()

    def _ids(self, rows: Sequence[MarkedText]) -> pa.Array:
        ids = self._encode(["" if row.restore else row.text for row in rows], None)
        if not (escaped := [index for index, row in enumerate(rows) if row.restore]):
            return ids
        order = np.arange(len(rows))
        order[escaped] = len(rows) + np.arange(len(escaped))
        restored = [self._encode([rows[index].text], rows[index].restore) for index in escaped]
        return columns.take(pa.concat_arrays([ids, *restored]), order)

    def encode(self, rows: Sequence[MarkedText]) -> tuple[pa.Array, pa.Array]:
        """Returns the ids of each whole text, and a mask of those that overlap a learned part."""
        ids = self._ids(rows)
        flat = columns.to_numpy(columns.values(ids))
        lengths = columns.lengths(ids)
        tokens = columns.take(self._spellings, flat.astype(np.int64))
        edges = columns.offsets(tokens)
        spelled = columns.to_numpy(columns.values(tokens)).tobytes()

        # Where each learned part starts and stops, within the spelling of all the tokens.
        cuts: list[int] = []
        bounds = edges[columns.offsets_of(lengths)].tolist()
        for (text, parts, restore), (at, stop) in zip(
            rows, itertools.pairwise(bounds), strict=True
        ):
            if restore or spelled[at:stop] != text.encode():
                cuts += [min(at + end, stop) for end in self._spelled_ends(parts, restore)]
                continue
            for part in parts[:-1]:
                at += len(part) if part.isascii() else len(part.encode())
                cuts.append(at)

        spans = np.array(cuts, np.int64).reshape(-1, 2)
        starts, stops = spans[spans[:, 0] < spans[:, 1]].T
        changes = np.zeros(len(flat) + 1, np.int32)
        np.add.at(changes, np.searchsorted(edges, starts, "right") - 1, 1)
        np.subtract.at(changes, np.searchsorted(edges, stops, "left"), 1)
        mask = np.cumsum(changes[:-1], dtype=np.int32) > 0
        return ids, columns.rows(mask.view(np.uint8), lengths)


class MarkedTokenizer(MarkedEncoder):
    """Encodes each text whole with a `tokenizer.json`, as transformers does."""

    def __init__(self, data: bytes, added: Mapping[str, int], special: Mapping[str, int]):
        self._engine = hf_engines.Engine(data.decode(), True)
        vocab = self._engine.tokenizer.get_vocab()
        is_byte_level = '"ByteLevel"' in json.dumps(json.loads(data).get("pre_tokenizer"))
        spellings = [b""] * (max(vocab.values()) + 1)
        for token, index in vocab.items():
            if token in added:
                spellings[index] = token.encode()
            elif is_byte_level:
                spellings[index] = token.translate(_BYTE_OF).encode("latin-1", "replace")
            else:
                spellings[index] = piece_bytes(token)
        openers = {token: n for token, n in added.items() if _OPENS_A_TURN.fullmatch(token)}
        super().__init__({**special, **openers}, spellings)
        # Under other names the markers keep their ids and options, and their own names are text.
        secret = secrets.token_hex(12)
        names = self._names = {token: f"{secret}{n:07d}" for token, n in self.markers.items()}
        self._renamed = speed.Once(
            lambda: hf_engines.Engine(hf_engines.with_renamed_tokens(data, names), True)
        )

    def _encode(self, texts: list[str], restore: Restore | None) -> pa.Array:
        if restore is None:
            return self._engine.encode(pa.array(texts, pa.large_string()))
        renamed = [self.pattern.sub(lambda marker: self._names[marker[0]], text) for text in texts]
        return arrays.join_rows(self._renamed().rows(list(map(restore, renamed))))


class MarkedPieces(MarkedEncoder):
    """Encodes the texts between the markers one by one, for vocabularies that parse no markers."""

    def __init__(self, vocabulary: Any, markers: Mapping[str, int], spellings: Sequence[bytes]):
        spellings = list(spellings)
        for marker, index in markers.items():
            spellings[index] = marker.encode()
        super().__init__(markers, spellings)
        self._vocabulary = vocabulary

    def _encode(self, texts: list[str], restore: Restore | None) -> pa.Array:
        split = list(map(self.pattern.split, texts))
        between = [(restore or str)(text) for parts in split for text in parts[::2]]
        encoded = self._vocabulary._encode_block(pa.array(between, pa.large_binary()))
        plain = iter(encoded.to_pylist())
        rows = []
        for parts in split:
            rows.append(next(plain))
            for marker in parts[1::2]:
                rows[-1] += [self.markers[marker], *next(plain)]
        return arrays.join_rows(rows)
