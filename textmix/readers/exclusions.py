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
_LINE = r":\d+$"
_OFFSET = r"@\d+$"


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


def _file_hashes(ids: pa.Array, place: str) -> np.ndarray:
    by_place = ids.filter(pc.match_substring_regex(ids, place))
    return document_ids.hashes(pc.replace_substring_regex(by_place, place, "").unique())


def _no_hashes() -> np.ndarray:
    return np.zeros(0, np.int64)


def _among(names: Iterable[str], file_hashes: np.ndarray) -> list[str]:
    names = list(names)
    as_in_ids = [name.encode(errors="backslashreplace") for name in names]
    hashes = document_ids.hashes(pa.array(as_in_ids, pa.large_binary()))
    return list(itertools.compress(names, np.isin(hashes, file_hashes)))


@dataclasses.dataclass(frozen=True, eq=False)
class Exclusions:
    """The arrays are sorted, and have each hash once.

    Attributes:
      hashes: Those of the ids.
      by_line, by_offset: Those of the files' names in ids such as `part.txt:12`, and in those such
        as `part.npy@8120`. A list that is read back from a save has none.
    """

    hashes: np.ndarray
    by_line: np.ndarray = dataclasses.field(default_factory=_no_hashes)
    by_offset: np.ndarray = dataclasses.field(default_factory=_no_hashes)

    @classmethod
    def of(cls, listed: files.PathLike | Ids) -> "Exclusions":
        """Takes ids, or the path of a file with one a line."""
        if isinstance(listed, str | os.PathLike):
            parts: Iterable[list[str]] = _ids_in_file(listed)
        else:
            parts = [as_texts(listed)]

        joined = bytearray()
        by_line = [_no_hashes()]
        by_offset = [_no_hashes()]
        for part in parts:
            ids = pa.array(part, pa.large_binary())
            joined += document_ids.hashes(ids).tobytes()
            by_line.append(_file_hashes(ids, _LINE))
            by_offset.append(_file_hashes(ids, _OFFSET))
        hashes = np.frombuffer(joined, np.int64)
        hashes.sort()
        is_repeat = hashes[1:] == hashes[:-1]
        if is_repeat.any():
            hashes = hashes[np.append(True, ~is_repeat)]
        return cls(hashes, np.unique(np.concatenate(by_line)), np.unique(np.concatenate(by_offset)))

    @functools.cached_property
    def file_hashes(self) -> np.ndarray:
        return np.union1d(self.by_line, self.by_offset)

    def named_files(self, names: Iterable[str]) -> list[str]:
        """Returns those of some files' names with which an id on the list starts."""
        return _among(names, self.file_hashes)

    def misnumbered_files(self, names: Iterable[str], have_offsets: bool) -> list[str]:
        """Returns those whose ids on the list all have the other kind of number."""
        right = self.by_line
        wrong = self.by_offset
        if have_offsets:
            right, wrong = wrong, right
        return _among(names, np.setdiff1d(wrong, right))

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.hashes.data).hexdigest()[:16]

    def holds(self, documents: np.ndarray) -> np.ndarray:
        """Says for each `DOCUMENT` whether it is on the list."""
        if not len(self.hashes):
            return np.zeros(len(documents), bool)
        # Searches in ascending order share their first steps, which so stay in the CPU's cache.
        order = np.argsort(documents)
        ascending = documents[order]
        nearest = np.searchsorted(self.hashes, ascending).clip(max=len(self.hashes) - 1)
        is_listed = np.empty(len(documents), bool)
        is_listed[order] = self.hashes[nearest] == ascending
        return is_listed

    def step(self, schema: Schema) -> Step:
        def run(block: Block) -> Block:
            return block.filtered(~self.holds(block.meta[:, DOCUMENT]), Count.EXCLUDED)

        return Step("exclude", schema, run, use=FieldUse())
