"""A list of documents that are never given. It holds their ids' hashes, 8 bytes each."""

import dataclasses
import functools
import hashlib
import io
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from textmix import files
from textmix.core.blocks import DOCUMENT, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.projection import FieldUse
from textmix.core.steps import Schema, Step
from textmix.readers import document_ids

Ids = Iterable[str | int]
_READ_CHARACTERS = 1 << 20
_PLACE = r"[:@]\d+$"  # A line, or an offset.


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


def _file_hashes(ids: pa.Array) -> np.ndarray:
    by_place = ids.filter(pc.match_substring_regex(ids, _PLACE))
    return document_ids.hashes(pc.replace_substring_regex(by_place, _PLACE, "").unique())


@dataclasses.dataclass(frozen=True, eq=False)
class Exclusions:
    """Both arrays are sorted, and have each hash once.

    Attributes:
      hashes: Those of the ids.
      file_hashes: Those of what stands before the number in ids such as `part.txt:12`. A list that
        is read back from a save has none.
    """

    hashes: np.ndarray
    file_hashes: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))

    @classmethod
    def of(cls, listed: files.PathLike | Ids) -> "Exclusions":
        """Takes ids, or the path of a file with one a line."""
        if isinstance(listed, str | os.PathLike):
            parts: Iterable[list[str]] = _ids_in_file(listed)
        else:
            parts = [as_texts(listed)]

        joined = bytearray()
        of_files = [np.zeros(0, np.int64)]
        for part in parts:
            ids = pa.array(part, pa.large_binary())
            joined += document_ids.hashes(ids).tobytes()
            of_files.append(_file_hashes(ids))
        hashes = np.frombuffer(joined, np.int64)
        hashes.sort()
        is_repeat = hashes[1:] == hashes[:-1]
        if is_repeat.any():
            hashes = hashes[np.append(True, ~is_repeat)]
        return cls(hashes, np.unique(np.concatenate(of_files)))

    def named_files(self, names: Iterable[str]) -> list[str]:
        """Returns those of some files' names with which an id on the list starts."""
        names = list(names)
        as_in_ids = [name.encode(errors="backslashreplace") for name in names]
        hashes = document_ids.hashes(pa.array(as_in_ids, pa.large_binary()))
        return list(itertools.compress(names, np.isin(hashes, self.file_hashes)))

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
