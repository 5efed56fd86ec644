"""A list of documents that are never given. It holds their ids' hashes, 8 bytes each."""

import dataclasses
import functools
import hashlib
import io
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from textmix import files
from textmix.core.blocks import DOCUMENT, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.projection import FieldUse
from textmix.core.steps import Schema, Step
from textmix.readers import document_ids

Ids = Iterable[str | int]
_READ_CHARACTERS = 1 << 20


def as_texts(ids: Any) -> list[str]:
    """Returns ids as the texts that they stand for."""
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise TextmixError(f"Give the ids as a list, such as ['doc-1'], not as {ids!r:.80}.")

    texts = []
    for value in ids:
        if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
            raise TextmixError(f"An id is a text or a whole number, not {value!r:.80}.")
        texts.append(str(value))
    return texts


def _ids_in_file(path: files.PathLike) -> Iterator[list[str]]:
    """Yields a file's lines, some at a time. One with blanks around it counts either way."""
    try:
        with io.TextIOWrapper(files.open_file(path), "utf-8-sig") as text:
            while lines := text.readlines(_READ_CHARACTERS):
                as_written = [line.rstrip("\n") for line in lines]
                stripped = [line.strip() for line in as_written]
                yield list(filter(None, stripped))
                if stripped != as_written:
                    yield [line for line in as_written if line.strip() not in ("", line)]
    except UnicodeDecodeError as error:
        raise TextmixError(f"{path} must be UTF-8 text, with one id a line: {error}.") from error


@dataclasses.dataclass(frozen=True, eq=False)
class Exclusions:
    """`hashes` are sorted, and each is there once."""

    hashes: np.ndarray

    @classmethod
    def of(cls, listed: files.PathLike | Ids) -> "Exclusions":
        """Takes ids, or the path of a file with one a line."""
        if isinstance(listed, str | os.PathLike):
            parts: Iterable[list[str]] = _ids_in_file(listed)
        else:
            parts = [as_texts(listed)]

        joined = bytearray()
        for part in parts:
            joined += document_ids.hashes(part).tobytes()
        hashes = np.frombuffer(joined, np.int64)
        hashes.sort()
        is_repeat = hashes[1:] == hashes[:-1]
        return cls(hashes[np.append(True, ~is_repeat)] if is_repeat.any() else hashes)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.hashes.data).hexdigest()[:16]

    def holds(self, documents: np.ndarray) -> np.ndarray:
        """Says for each `DOCUMENT` whether it is on the list."""
        if not len(self.hashes):
            return np.zeros(len(documents), bool)
        nearest = np.searchsorted(self.hashes, documents).clip(max=len(self.hashes) - 1)
        return self.hashes[nearest] == documents

    def step(self, schema: Schema) -> Step:
        def run(block: Block) -> Block:
            return block.filtered(~self.holds(block.meta[:, DOCUMENT]), Count.EXCLUDED)

        return Step("exclude", schema, run, use=FieldUse())
