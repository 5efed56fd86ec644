"""The token files of datatrove and nanotron: ids in a `.ds` file, and an index in `.ds.index`.

The index is one uint64 for each document: the number of tokens up to its end. Neither file has a
header, so the size of the ids follows from the last of those numbers.
"""

import contextlib
import functools
import re
from collections.abc import Sequence

import numpy as np
from absl import logging

from textmix import files
from textmix.files import ranges
from textmix.formats import indexed_files
from textmix.readers.token_index import FileParts, TokenFile, TokenIndex, inner_differences

ENDINGS = ".ds", ".ds.index"
_TYPES: dict[int, np.dtype] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}
_MOST_TOKENS = (1 << 31) - 1  # In one document.


def data_pattern(given: str) -> str:
    """Returns the pattern of the `.ds` files that a pattern or a folder stands for."""
    pattern = re.sub(r"\.ds(\.index|\.?\*)?\Z", ".ds", given)
    if pattern.endswith(".ds"):
        return pattern
    if pattern.endswith("*") and not pattern.endswith("**"):
        return f"{pattern}.ds"
    return files.join(pattern.removesuffix("/**"), "**", "*.ds")


@functools.lru_cache(1024)
def warn_of_loss_mask(data: files.File) -> None:
    with contextlib.suppress(files.AccessDeniedError):  # Some stores say so for any missing name.
        if files.is_file(f"{data.path}.loss"):
            logging.warning("%s.loss is not read, so every token will be learned.", data.path)


@functools.lru_cache(1 << 16)  # A task lists its files several times as it starts.
def _open(pair: tuple[files.File, files.File]) -> TokenFile:
    data, index = pair
    documents, rest = divmod(index.size, 8)
    if rest:
        raise indexed_files.damaged(index, data, f"its {index.size} bytes are no multiple of 8")

    tokens = 0
    if documents:
        (last,) = ranges.of_file(index, [index.size - 8], [8])
        tokens = int.from_bytes(last, "little")
    for width, dtype in _TYPES.items():
        if tokens * width == data.size:
            return TokenFile(data, dtype, documents, tokens)
    why = f"it lists {tokens} ids of 2 or 4 bytes, but {data.path} has {data.size} bytes"
    raise indexed_files.damaged(index, data, why)


class DatatroveIndex(TokenIndex):
    """Takes each `.ds` file with its index."""

    def __init__(self, pairs: Sequence[tuple[files.File, files.File]]):
        self._indices = [index for _, index in pairs]
        self._reader = ranges.RangeReader(self._indices)
        super().__init__(ranges.map_files(_open, pairs, self._reader.is_remote))
        self._tokens = np.array([file.tokens for file in self.files], np.int64)

    def edges(self, parts: FileParts) -> np.ndarray:
        counts = parts.stops - parts.firsts + 1
        is_first = parts.firsts == 0  # A document starts where the one before it ends.
        stored_counts = counts - is_first
        first_entries = np.maximum(parts.firsts - 1, 0)
        content = self._reader.read(parts.files, 8 * first_entries, 8 * stored_counts)
        part_starts = np.cumsum(stored_counts) - stored_counts
        edges = np.insert(np.frombuffer(content, "<i8"), part_starts[is_first], 0)

        lengths = inner_differences(edges, counts)
        is_outside = (edges < 0) | (edges > np.repeat(self._tokens[parts.files], counts))
        wrong = indexed_files.first_wrong(is_outside, counts)
        if wrong is None:
            wrong = indexed_files.first_wrong((lengths < 0) | (lengths > _MOST_TOKENS), counts - 1)
        if wrong is not None:
            number = parts.files[wrong]
            why = f"the documents from {parts.firsts[wrong] + 1} on are out of order"
            raise indexed_files.damaged(self._indices[number], self.files[number].file, why)
        return edges
