"""Reads `.npy` files and raw files of token ids, and cuts them into documents."""

import dataclasses
import functools
import io
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from textmix import files
from textmix.core import columns, specs
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.formats import tables, token_headers, token_ids
from textmix.readers.chunks import ChunkReader, Location, Records

SPEC = {"targets": specs.dense([None], np.int32)}
_HEADER_BYTES = 4096
_SLACK = 4096  # How many ids are read past a range, in the hope that its last document ends there.


def pieces(path: str, ids: np.ndarray, lengths: np.ndarray) -> Iterator[Records]:
    """Yields documents of these lengths, as the feature `targets`."""
    narrow = ids.astype(np.int32, copy=False)
    if not np.can_cast(ids.dtype, np.int32) and len(wrong := ids[narrow != ids]):
        raise TextmixError(f"{path} holds {wrong[0]}, which is no token id. Check its dtype.")
    data = columns.struct({"targets": columns.rows(narrow, lengths)}, len(lengths))
    return map(Records, tables.cut(data) if len(lengths) else ())


def chunk_bytes(listed: Sequence[files.File]) -> int:
    return storage.PIECE_BYTES * storage.pieces_per_chunk(listed)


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
    def open(
        cls, file: files.File, dtype: np.dtype | None, offset: int | None = None
    ) -> "TokenArray":
        """Reads a file's header. `dtype` and `offset` are what the user has stated."""
        head = storage.read(file, 0, _HEADER_BYTES)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            array = cls._of_npy(file, io.BytesIO(head))
        elif storage.Storage().compression(file) or files.base_name(file.path).endswith(".npz"):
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

    def _where(self, index: int) -> Location:
        return Location(self.file.path, index + 1, "document")

    def chunks_of_length(self, length: int, size: int) -> list[ChunkReader]:
        """Cuts the file every `length` ids. The last document may be shorter."""
        step = max(size // self.dtype.itemsize // length, 1) * length

        def chunk(start: int, stop: int) -> ChunkReader:
            def read() -> Iterator[Records]:
                lengths = np.diff([*range(start, stop, length), stop])
                return pieces(self.file.path, self.ids(start, stop), lengths)

            def where(row: int) -> Location:
                return self._where(start // length + row)

            count = -(-(stop - start) // length)
            return ChunkReader(
                read, (stop - start) * self.dtype.itemsize, where, count, self.file.path
            )

        return [chunk(at, min(at + step, self.count)) for at in range(0, self.count, step)]

    def _starting_in(
        self, start: int, stop: int, separator: Separator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and lengths of the documents that start within a range."""
        first = max(start - separator.ends_documents, 0)  # An EOS before the range counts.
        ids = self.ids(first, stop + _SLACK)
        edges = separator.starts_in(ids)
        if start == 0:
            edges = np.append(0, edges[edges > 0])
        count = int(np.searchsorted(edges, stop - first))
        if not count:
            return ids[:0], edges[:0]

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
        return ids[edges[0] : edges[count]], np.diff(edges[: count + 1])

    def chunks_by_separator(self, separator: Separator, size: int) -> list[ChunkReader]:
        """Cuts the file into documents. A chunk has those that start in it."""
        if not np.iinfo(self.dtype).min <= separator.id <= np.iinfo(self.dtype).max:
            raise TextmixError(
                f"{self.file.path} holds {self.dtype}, so never {separator}. Check the dtype, and "
                "that this vocabulary wrote the file."
            )
        step = size // self.dtype.itemsize
        # Saved states place the edges as if llm.c's header held ids.
        header_ids = self.offset // self.dtype.itemsize if self.has_llmc_header else 0
        inner_edges = range(step - header_ids % step, self.count, step)
        edges = [0, *inner_edges, self.count] if self.count else []
        counts: dict[int, int] = {}

        def read(index: int) -> Iterator[Records]:
            ids, lengths = self._starting_in(edges[index], edges[index + 1], separator)
            counts[index] = len(lengths)
            return pieces(self.file.path, ids, lengths)

        def count(index: int) -> int:
            if index not in counts:
                read(index)
            return counts[index]

        def where(index: int, row: int) -> Location:
            return self._where(sum(map(count, range(index))) + row)

        return [
            ChunkReader(
                functools.partial(read, index),
                (stop - start) * self.dtype.itemsize,
                functools.partial(where, index),
                group=self.file.path,
                lines=functools.partial(count, index),
                continues=index > 0,
            )
            for index, (start, stop) in enumerate(itertools.pairwise(edges))
        ]
