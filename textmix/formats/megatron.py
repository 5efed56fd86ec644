"""Megatron's indexed datasets: token ids in a `.bin` file, and their lengths in an `.idx` file."""

import functools
import struct
from collections.abc import Sequence
from typing import IO, NamedTuple

import numpy as np

from textmix import files
from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.files import ranges
from textmix.formats.indexed_files import damaged, first_wrong
from textmix.readers.token_index import FileParts, TokenFile, TokenIndex, inner_differences

ENDINGS = ".bin", ".idx"
_MAGIC = b"MMIDIDX\0\0"
_LAZY_MAGIC = b"TNTIDX\0\0"
# The magic, the version, the type code, and the numbers of sequences and of document boundaries.
# Each sequence's length follows, then each one's offset in bytes, and then the boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_CHECKED_REMOTE_FILES = 16


class _Header(NamedTuple):
    """`boundaries` counts the entries of the table that groups the sequences into documents."""

    dtype: np.dtype
    sequences: int
    boundaries: int

    @property
    def lists_documents(self) -> bool:
        """If its writer never ended a document, each sequence is one."""
        return self.boundaries > 1

    @property
    def documents(self) -> int:
        return self.boundaries - 1 if self.lists_documents else self.sequences


@functools.lru_cache(1 << 16)  # A task lists its files several times as it starts.
def _header(pair: tuple[files.File, files.File]) -> _Header:
    data, index = pair
    (head,) = ranges.of_file(index, [0], [min(_HEADER.size, index.size)])
    if head.startswith(_LAZY_MAGIC):
        raise TextmixError(
            f"{index.path} is an index in the `lazy` or `cached` format of GPT-NeoX and early "
            "Megatron, and textmix reads only `mmap`. Tokenize again with --dataset-impl mmap, "
            "or read the .bin file alone with TokenArrayDataSource, its dtype and eos_id."
        )
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise damaged(index, data, "it does not start with Megatron's header")

    _, version, code, sequences, boundaries = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise damaged(index, data, f"it has version {version} and type code {code}")
    size = _HEADER.size + 12 * sequences + 8 * boundaries
    if index.size not in (size, size + sequences) or not boundaries:  # Some add a mode each.
        raise damaged(index, data, f"it has {index.size} bytes, and its header announces {size}")
    if not sequences and data.size:
        raise damaged(index, data, f"it lists nothing of the {data.size} bytes of {data.path}")
    return _Header(np.dtype(_TYPES[code]), sequences, boundaries)


class MegatronIndex(TokenIndex):
    """Takes each `.bin` file with its index. Of an index, only what is needed is read."""

    def __init__(self, pairs: Sequence[tuple[files.File, files.File]]):
        self._pairs = pairs
        self._reader = ranges.RangeReader([index for _, index in pairs])
        headers = ranges.map_files(_header, pairs, self._reader.is_remote)
        super().__init__(
            [
                TokenFile(data, header.dtype, header.documents, data.size // header.dtype.itemsize)
                for (data, _), header in zip(pairs, headers, strict=True)
            ]
        )
        self._sequences = np.array([header.sequences for header in headers], np.int64)
        self._lists_documents = np.array([header.lists_documents for header in headers])
        self._widths = np.array([header.dtype.itemsize for header in headers], np.int64)
        self._data_sizes = np.array([data.size for data, _ in pairs], np.int64)
        self._documents = np.diff(self.first_rows)

    def check_ends(self) -> None:
        """Finds a file that was copied only in part, before a run has reached its end.

        On a store that would take each host three more requests a file, so only some are checked.
        """
        numbers = np.flatnonzero(self._documents)
        if self._reader.is_remote:
            numbers = numbers[:_CHECKED_REMOTE_FILES]
        if len(numbers):
            self.edges(FileParts(numbers, self._documents[numbers] - 1, self._documents[numbers]))

    def _damaged(self, number: int, why: str) -> TextmixError:
        data, index = self._pairs[number]
        return damaged(index, data, why)

    def _boundaries(self, parts: FileParts) -> np.ndarray:
        """Returns the sequence with which each document starts, and the end, for each part."""
        counts = parts.stops - parts.firsts + 1
        sequences = self._sequences[parts.files]
        is_listed = self._lists_documents[parts.files]
        positions = _HEADER.size + 12 * sequences + 8 * parts.firsts
        content = self._reader.read(parts.files, positions, 8 * counts * is_listed)
        boundaries = np.frombuffer(content, "<i8")
        if not is_listed.all():
            listed = boundaries
            boundaries = np.repeat(parts.firsts, counts) + columns.positions(counts)
            boundaries[np.repeat(is_listed, counts)] = listed

        ends = np.cumsum(counts)
        lowest = boundaries[ends - counts]
        highest = boundaries[ends - 1]
        is_last = parts.stops == self._documents[parts.files]
        is_wrong = np.where(parts.firsts == 0, lowest != 0, lowest < 0)
        is_wrong |= np.where(is_last, highest != sequences, highest > sequences)
        falls = inner_differences(boundaries, counts) < 0
        wrong = is_wrong.argmax() if is_wrong.any() else first_wrong(falls, counts - 1)
        if wrong is not None:
            raise self._damaged(
                parts.files[wrong],
                f"the documents from {parts.firsts[wrong] + 1} on are out of order, or do not "
                f"cover its {sequences[wrong]} sequences",
            )
        return boundaries

    def _offsets(self, sequences: FileParts) -> np.ndarray:
        """Returns the byte at which each sequence starts, and the end, for ranges of sequences."""
        numbers, firsts, stops = sequences
        counts = stops - firsts
        totals = self._sequences[numbers]
        is_last = stops == totals  # The end of the last sequence is that of the file.
        offset_counts = counts + ~is_last
        content = self._reader.read(
            np.tile(numbers, 2),
            _HEADER.size + np.concatenate([4 * totals + 8 * firsts, 4 * firsts]),
            np.concatenate([8 * offset_counts, 4 * counts]),
        )
        stored = np.frombuffer(content, "<i8", offset_counts.sum())
        lengths = np.frombuffer(content, "<i4", offset=stored.nbytes)
        data_sizes = self._data_sizes[numbers]
        offsets = np.insert(stored, np.cumsum(offset_counts)[is_last], data_sizes[is_last])

        ends = np.cumsum(counts + 1)
        lowest = offsets[ends - counts - 1]
        is_wrong = np.where(firsts == 0, lowest != 0, lowest < 0) | (offsets[ends - 1] > data_sizes)
        is_wrong |= lowest % self._widths[numbers] != 0
        sizes = lengths * np.repeat(self._widths[numbers], counts)
        misfits = (sizes < 0) | (sizes != inner_differences(offsets, counts + 1))
        wrong = is_wrong.argmax() if is_wrong.any() else first_wrong(misfits, counts)
        if wrong is not None:
            data, _ = self._pairs[numbers[wrong]]
            raise self._damaged(
                numbers[wrong],
                f"the lengths and offsets from sequence {firsts[wrong] + 1} on do not fit each "
                f"other, or the {data.size} bytes of {data.path}",
            )
        return offsets

    def edges(self, parts: FileParts) -> np.ndarray:
        counts = parts.stops - parts.firsts + 1
        boundaries = self._boundaries(parts)
        ends = np.cumsum(counts)
        sequences = FileParts(parts.files, boundaries[ends - counts], boundaries[ends - 1])
        offsets = self._offsets(sequences)

        offset_counts = sequences.stops - sequences.firsts + 1
        origins = np.cumsum(offset_counts) - offset_counts - sequences.firsts
        first_bytes = offsets[np.repeat(origins, counts) + boundaries]
        return first_bytes // np.repeat(self._widths[parts.files], counts)


def write_index(out: IO[bytes], lengths: np.ndarray, dtype: np.dtype) -> None:
    """Writes the index of documents that are one sequence each."""
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    out.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(lengths) + 1))
    out.write(lengths.astype("<i4").tobytes())
    out.write((columns.offsets_of(lengths)[:-1] * dtype.itemsize).astype("<i8").tobytes())
    out.write(np.arange(len(lengths) + 1, dtype="<i8").tobytes())
