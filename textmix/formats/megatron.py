"""Megatron's indexed datasets: token ids in a `.bin` file, and their lengths in an `.idx` file."""

import dataclasses
import functools
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from textmix import files
from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.formats import token_arrays, token_ids
from textmix.readers.chunks import ChunkReader, Location, Records

_MAGIC = b"MMIDIDX\0\0"
_LAZY_MAGIC = b"TNTIDX\0\0"
# The magic, the version, the type code, and the numbers of sequences and of document boundaries.
# Each sequence's length follows, then each one's offset in bytes, and then the boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_READ_BYTES = 4 << 20
_SAMPLED_DOCUMENTS = 256


def _damaged(index: files.File, why: str) -> TextmixError:
    return TextmixError(
        f"The index {index.path} is damaged: {why}. Copy it and its .bin file again, or rebuild "
        "both."
    )


@dataclasses.dataclass(frozen=True)
class Pair:
    """An index and its data. Only the parts that are needed are read, and each is checked.

    Attributes:
      lists_documents: Whether the index groups the sequences. If not, each is a document.
    """

    index: files.File
    data: files.File
    dtype: np.dtype
    sequences: int
    documents: int
    lists_documents: bool = True

    @classmethod
    def open(cls, index: files.File, data: files.File) -> "Pair":
        head = storage.read(index, 0, _HEADER.size)
        if head.startswith(_LAZY_MAGIC):
            raise TextmixError(
                f"{index.path} is an index in the `lazy` or `cached` format of GPT-NeoX and early "
                "Megatron, and textmix reads only `mmap`. Tokenize again with --dataset-impl mmap, "
                "or read the .bin file alone with TokenArrayDataSource, its dtype and eos_id."
            )
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise _damaged(index, "it does not start with Megatron's header")
        _, version, code, sequences, boundaries = _HEADER.unpack(head)
        if version != 1 or code not in _TYPES:
            raise _damaged(index, f"it has version {version} and type code {code}")
        size = _HEADER.size + 12 * sequences + 8 * boundaries
        if index.size not in (size, size + sequences) or not boundaries:  # Some add a mode each.
            raise _damaged(index, f"it has {index.size} bytes, and its header announces {size}")
        pair = cls(index, data, np.dtype(_TYPES[code]), sequences, boundaries - 1)
        ends = [int(pair._boundaries(at, at)[0]) for at in (0, pair.documents)]
        if pair.documents == 0 and ends == [0, 0]:  # Its writer never ended a document.
            pair = dataclasses.replace(pair, documents=sequences, lists_documents=False)
        elif ends != [0, sequences]:
            raise _damaged(index, f"its documents cover the sequences {ends} of {sequences}")
        pair._offsets(max(sequences - 1, 0), sequences)
        return pair

    def _numbers(self, table: int, dtype: str, start: int, stop: int) -> np.ndarray:
        first, last = (_HEADER.size + table + at * np.dtype(dtype).itemsize for at in (start, stop))
        return np.frombuffer(storage.read(self.index, first, last), dtype).astype(np.int64)

    def _boundaries(self, first: int, last: int) -> np.ndarray:
        if not self.lists_documents:
            return np.arange(first, last + 1)
        found = self._numbers(12 * self.sequences, "<i8", first, last + 1)
        if found[0] < 0 or found[-1] > self.sequences or (np.diff(found) < 0).any():
            raise _damaged(self.index, f"the documents from {first + 1} on are out of order")
        return found

    def _offsets(self, start: int, stop: int) -> np.ndarray:
        """Returns where some sequences start in the data, and where the last ends."""
        sizes = self._numbers(0, "<i4", start, stop) * self.dtype.itemsize
        found = self._numbers(4 * self.sequences, "<i8", start, min(stop + 1, self.sequences))
        found = np.append(found, self.data.size) if stop == self.sequences else found
        inside = (found[0] >= 0 if start else found[0] == 0) and found[-1] <= self.data.size
        if not inside or (sizes < 0).any() or not np.array_equal(np.diff(found), sizes):
            raise _damaged(
                self.index,
                f"the lengths and offsets from sequence {start + 1} on do not fit each other, or "
                f"the {self.data.size} bytes of {self.data.path}",
            )
        return found

    def row_length(self) -> int | None:
        """Returns the length of the first documents, if they are several and all equally long."""
        boundaries = self._boundaries(0, min(self.documents, _SAMPLED_DOCUMENTS))
        edges = self._offsets(0, int(boundaries[-1]))[boundaries]
        return token_ids.common_length(np.diff(edges) // self.dtype.itemsize)

    def _read(self, first: int, stop: int) -> Iterator[Records]:
        boundaries = self._boundaries(first, stop)
        edges = self._offsets(*boundaries[[0, -1]].tolist())[boundaries - boundaries[0]]
        while len(edges) > 1:
            count = max(int(np.searchsorted(edges, edges[0] + _READ_BYTES)) - 1, 1)
            ids = np.frombuffer(storage.read(self.data, *edges[[0, count]].tolist()), self.dtype)
            lengths = np.diff(edges[: count + 1]) // self.dtype.itemsize
            yield from token_arrays.pieces(self.data.path, ids, lengths)
            edges = edges[count:]

    def _where(self, first: int, row: int) -> Location:
        return Location(self.data.path, first + row + 1, "document")

    def chunks(self, size: int) -> list[ChunkReader]:
        """Cuts the documents into equally many a chunk, so that the index need not be read."""
        mean = (self.data.size + 8 * self.documents) / max(self.documents, 1)
        step, found = max(round(size / max(mean, 1)), 1), []
        for first in range(0, self.documents, step):
            count = min(step, self.documents - first)
            read = functools.partial(self._read, first, first + count)
            where = functools.partial(self._where, first)
            found.append(ChunkReader(read, int(count * mean), where, count, self.data.path))
        return found


def write_index(out: IO[bytes], lengths: np.ndarray, dtype: np.dtype) -> None:
    """Writes the index of documents that are one sequence each."""
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    out.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1))
    out.write(lengths.astype("<i4").tobytes())
    out.write((columns.offsets_of(lengths)[:-1] * dtype.itemsize).astype("<i8").tobytes())
    out.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())
