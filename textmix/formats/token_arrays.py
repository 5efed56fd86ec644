"""Reads `.npy` files and raw files of token ids, and cuts them into documents."""

import collections
import dataclasses
import functools
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from textmix import files
from textmix.core import columns, specs
from textmix.core.errors import TextmixError
from textmix.files import ranges, storage
from textmix.formats import tables, token_headers, token_ids
from textmix.order.orders import Cut
from textmix.readers import token_files
from textmix.readers.chunks import ChunkReader, FileChunks, Location, Records
from textmix.readers.token_index import FileParts, TokenFile, TokenIndex

SPEC = {"targets": specs.dense([None], np.int32)}
_BY_ENDING = storage.Storage()
_HEADER_BYTES = 4096
_SAMPLED_IDS = 1 << 17
_SLACK = 4096  # How many ids are read past a range, in the hope that its last document ends there.


def pieces(
    path: str, ids: np.ndarray, lengths: np.ndarray, first_offset: int | None = None
) -> Iterator[Records]:
    """Yields documents of these lengths, as the feature `targets`.

    With `first_offset`, their `rows` are the offsets of their first tokens, which count from that.
    """
    narrow = token_files.as_int32(ids, lambda _: path)
    data = columns.struct({"targets": columns.rows(narrow, lengths)}, len(lengths))
    offsets = None if first_offset is None else first_offset + columns.offsets_of(lengths)
    given = 0
    for piece in tables.cut(data) if len(lengths) else ():
        rows = None if offsets is None else offsets[given : given + len(piece)]
        yield Records(piece, rows=rows)
        given += len(piece)


@dataclasses.dataclass(frozen=True)
class Separator:
    """The id that parts documents. With 9 as that id, [9, 5, 6, 9, 7] is cut into:

    [9]  [5, 6, 9]  [7]    if it ends each document
    [9, 5, 6]  [9, 7]      if it starts each
    """

    id: int
    ends_documents: bool

    def __str__(self) -> str:
        return f"{'eos_id' if self.ends_documents else 'bos_id'}={self.id}"

    def starts_in(self, ids: np.ndarray) -> np.ndarray:
        """Returns the indices at which documents start."""
        return np.flatnonzero(ids == self.id) + int(self.ends_documents)


@dataclasses.dataclass(frozen=True)
class TokenArray:
    """A file of `count` ids from the byte `offset` on.

    Attributes:
      width: The length of a matrix's rows.
      has_llmc_header: Whether `offset` is the end of such a header.
    """

    file: files.File
    dtype: np.dtype
    offset: int
    count: int
    width: int | None = None
    has_llmc_header: bool = False

    @classmethod
    @functools.lru_cache(1 << 16)  # A task lists its files several times as it starts.
    def open(
        cls, file: files.File, dtype: np.dtype | None, offset: int | None = None
    ) -> "TokenArray":
        """Reads a file's header. `dtype` and `offset` are what the user has stated."""
        (head,) = ranges.of_file(file, [0], [min(_HEADER_BYTES, file.size)])
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            array = cls._of_npy(file, io.BytesIO(head))
        elif _BY_ENDING.compression(file) or files.base_name(file.path).endswith(".npz"):
            raise TextmixError(f"{file.path} is compressed, so it has no parts. Unpack it.")
        elif header := token_headers.llmc_header(file, head):
            array = cls(file, header.dtype, header.size, header.count, has_llmc_header=True)
        else:
            array = cls._of_raw(file, head, dtype, offset)

        if dtype is not None and not array._is_read_alike_as(dtype):
            raise TextmixError(f"{file.path} holds {array.dtype}, not {dtype}. Leave dtype out.")
        if offset is not None and offset != array.offset:
            raise TextmixError(
                f"{file.path} has a header of {array.offset} bytes, not {offset}. Leave offset out."
            )
        if array.offset + array.count * array.dtype.itemsize != file.size:
            raise TextmixError(
                f"{file.path} has {file.size} bytes, which are not those of {array.count} ids of "
                f"{array.dtype}. Check the dtype, or copy the file again."
            )
        return array

    def _is_read_alike_as(self, dtype: np.dtype) -> bool:
        is_same_width = self.has_llmc_header and (self.dtype, dtype) == (np.uint32, np.int32)
        return dtype == self.dtype or is_same_width

    @classmethod
    def _of_raw(
        cls, file: files.File, head: bytes, dtype: np.dtype | None, offset: int | None
    ) -> "TokenArray":
        if offset is None:
            token_headers.refuse_other_formats(file, head)
            offset = 0
        elif offset > file.size:
            raise TextmixError(f"{file.path} has {file.size} bytes, so offset={offset} is past it.")
        else:
            head = storage.read(file, offset, offset + _HEADER_BYTES)
        if dtype is None:
            raise TextmixError(
                f"{file.path} has no header that gives the type of its ids. Pass the type that it "
                "was written with, such as dtype='uint16' or dtype='uint32'."
            )

        first_ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
        token_ids.check_width(first_ids, file.path)
        return cls(file, dtype, offset, (file.size - offset) // dtype.itemsize)

    @classmethod
    def _of_npy(cls, file: files.File, head: io.BytesIO) -> "TokenArray":
        npy = np.lib.format
        try:
            is_first = npy.read_magic(head)[0] == 1
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, by_column, dtype = read(head)
        except ValueError as error:
            raise TextmixError(f"The header of {file.path} is damaged: {error}") from error
        if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_column and len(shape) == 2):
            raise TextmixError(
                f"{file.path} holds {dtype} of shape {shape}{', by column' * by_column}. Save a "
                "vector of integers, or a matrix in C order."
            )
        return cls(file, dtype, head.tell(), math.prod(shape), shape[1] if shape[1:] else None)

    def ids(self, start: int, stop: int) -> np.ndarray:
        first, last = (self.offset + index * self.dtype.itemsize for index in (start, stop))
        return np.frombuffer(storage.read(self.file, first, last), self.dtype)

    def starting_in(
        self, start: int, stop: int, separator: Separator
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """Returns the offset, the ids and the lengths of the documents that start in a range."""
        first = max(start - separator.ends_documents, 0)  # An EOS before the range counts.
        ids = self.ids(first, stop + _SLACK)
        edges = separator.starts_in(ids)
        if start == 0:
            edges = np.append(0, edges[edges > 0])
        count = int(np.searchsorted(edges, stop - first))
        if not count:
            return start, ids[:0], edges[:0]

        while len(edges) == count:  # The last document ends past what has been read.
            if ids.nbytes - edges[-1] * ids.itemsize > storage.MAX_RECORD_BYTES:
                raise TextmixError(
                    f"{self.file.path}, after token {first + edges[-1]}: {storage.TOO_LARGE} "
                    f"Check that {separator} parts the documents, or pass length= in its place."
                )
            more = self.ids(first + len(ids), first + 2 * len(ids))
            next_edge = separator.starts_in(more)[:1] if len(more) else np.zeros(1, np.int64)
            edges = np.append(edges, len(ids) + next_edge)
            ids = np.append(ids, more)
        return first + int(edges[0]), ids[edges[0] : edges[count]], np.diff(edges[: count + 1])

    def check_can_hold(self, separator: Separator) -> None:
        if not np.iinfo(self.dtype).min <= separator.id <= np.iinfo(self.dtype).max:
            raise TextmixError(
                f"{self.file.path} holds {self.dtype}, so never {separator}. Check the dtype, and "
                "that this vocabulary wrote the file."
            )


def _likely_separator(samples: Sequence[tuple[np.ndarray, np.ndarray]]) -> Separator | None:
    """Takes the start and the end of some files. Most end or start with their separator."""
    ids = np.concatenate([start for start, _ in samples])
    lasts = [Separator(int(end[-1]), ends_documents=True) for _, end in samples]
    firsts = [Separator(int(start[0]), ends_documents=False) for start, _ in samples]
    for candidate, files_with_it in collections.Counter([*lasts, *firsts]).most_common(2):
        is_typical = 2 * files_with_it > len(samples)
        if is_typical and np.count_nonzero(ids == candidate.id) > files_with_it:
            return candidate
    return None


def missing_separator(arrays: Iterable[TokenArray], separator: Separator) -> str | None:
    """Says what is wrong if a separator is neither near the start nor near the end of any file."""
    samples = []
    for array in arrays:
        start = array.ids(0, min(_SAMPLED_IDS, array.count))
        if separator.id in start:
            return None
        end = array.ids(max(array.count - _SAMPLED_IDS, 0), array.count)
        if separator.id in end:
            return None
        if array.count:
            samples.append((start, end))
    if not samples:
        return None

    likely = _likely_separator(samples)
    advice = (
        f"They seem to have {likely}, so pass that." if likely else "Pass the id that they have."
    )
    return (
        f"{separator} is nowhere in a sample of the files, so each would be one document. {advice} "
        "For files without a separator, pass length= in its place."
    )


class RowIndex(TokenIndex):
    """The index of files that are each cut after every so many ids. A last row may be short."""

    unit = "token"

    def __init__(self, arrays: Sequence[TokenArray], lengths: Sequence[int]):
        super().__init__(
            [
                TokenFile(array.file, array.dtype, -(-array.count // n), array.count, array.offset)
                for array, n in zip(arrays, lengths, strict=True)
            ]
        )
        self._lengths = np.array(lengths, np.int64)
        self._tokens = np.array([array.count for array in arrays], np.int64)

    def edges(self, parts: FileParts) -> np.ndarray:
        counts = parts.stops - parts.firsts + 1
        numbers = np.repeat(parts.files, counts)
        rows = np.repeat(parts.firsts, counts) + columns.positions(counts)
        return np.minimum(rows * self._lengths[numbers], self._tokens[numbers])


def _at_offset(path: str, start: int, row: int) -> Location:
    return Location(path, start + row, "token")


def chunks_of_length(
    arrays: Sequence[TokenArray], lengths: Sequence[int], cut: Cut | None = None
) -> FileChunks:
    """Cuts each file after every so many ids."""
    size = storage.chunk_bytes([array.file for array in arrays], is_fine=cut == "fine")
    widths = np.array([array.dtype.itemsize for array in arrays])
    totals = np.array([array.count for array in arrays], np.int64)
    steps = np.maximum(size // widths // lengths, 1) * lengths

    def sizes(numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        left = totals[numbers] - places * steps[numbers]
        return np.minimum(left, steps[numbers]) * widths[numbers]

    def make(number: int, place: int, size: int) -> ChunkReader:
        array = arrays[number]
        path = array.file.path
        length = lengths[number]
        start = place * int(steps[number])
        stop = start + size // array.dtype.itemsize

        def read() -> Iterator[Records]:
            row_lengths = np.diff([*range(start, stop, length), stop])
            return pieces(path, array.ids(start, stop), row_lengths, None if cut == "coarse" else 0)

        def where(row: int) -> Location:
            if cut == "coarse":
                return Location(path, start // length + row + 1, "document")
            return _at_offset(path, start, row)

        return ChunkReader(read, size, where, -(-(stop - start) // length), path)

    recut = functools.partial(chunks_of_length, arrays, lengths)
    return FileChunks(-(-totals // steps), sizes, make, recut, are_counted=True)


class _SeparatedChunks:
    """Cuts files into documents. A chunk has those that start in its range of ids."""

    def __init__(self, arrays: Sequence[TokenArray], separator: Separator, cut: Cut | None):
        self._arrays = arrays
        self._separator = separator
        self._numbers_documents = cut == "coarse"
        self._documents: dict[tuple[int, int], int] = {}  # How many each chunk has, if counted.

        size = storage.chunk_bytes([array.file for array in arrays], is_fine=cut == "fine")
        self._widths = np.array([array.dtype.itemsize for array in arrays])
        self._totals = np.array([array.count for array in arrays], np.int64)
        self._steps = size // self._widths
        # Saved states place the edges as if llm.c's header held ids.
        headers = np.array([array.offset * array.has_llmc_header for array in arrays])
        self._shifts = headers // self._widths % self._steps
        self.counts = -(-(self._totals + self._shifts) // self._steps) * (self._totals > 0)

    def _edge(self, numbers: Any, places: Any) -> Any:
        """Returns where some chunks' ranges start."""
        edges = places * self._steps[numbers] - self._shifts[numbers]
        return np.clip(edges, 0, self._totals[numbers])

    def sizes(self, numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        counts = self._edge(numbers, places + 1) - self._edge(numbers, places)
        return counts * self._widths[numbers]

    def _read(self, number: int, place: int) -> Iterator[Records]:
        array = self._arrays[number]
        start = int(self._edge(number, place))
        stop = int(self._edge(number, place + 1))
        offset, ids, lengths = array.starting_in(start, stop, self._separator)
        if not self._numbers_documents:
            return pieces(array.file.path, ids, lengths, offset - start)
        self._documents[number, place] = len(lengths)
        return pieces(array.file.path, ids, lengths)

    def _count(self, number: int, place: int) -> int:
        if (number, place) not in self._documents:
            self._read(number, place)
        return self._documents[number, place]

    def _by_number(self, number: int, place: int, row: int) -> Location:
        """It scans the file up to there."""
        before = sum(self._count(number, earlier) for earlier in range(place))
        return Location(self._arrays[number].file.path, before + row + 1, "document")

    def make(self, number: int, place: int, size: int) -> ChunkReader:
        path = self._arrays[number].file.path
        read = functools.partial(self._read, number, place)
        if not self._numbers_documents:
            where = functools.partial(_at_offset, path, int(self._edge(number, place)))
            return ChunkReader(read, size, where, group=path)

        return ChunkReader(
            read,
            size,
            functools.partial(self._by_number, number, place),
            group=path,
            lines=functools.partial(self._count, number, place),
            continues=place > 0,
        )


def chunks_by_separator(
    arrays: Sequence[TokenArray], separator: Separator, cut: Cut | None = None
) -> FileChunks:
    chunks = _SeparatedChunks(arrays, separator, cut)
    recut = functools.partial(chunks_by_separator, arrays, separator)
    return FileChunks(chunks.counts, chunks.sizes, chunks.make, recut)
