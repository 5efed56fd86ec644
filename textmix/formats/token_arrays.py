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
from textmix.formats import tables, token_ids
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
class TokenArray:
    """A file of `count` ids from the byte `offset` on. `width` is the length of a matrix's rows."""

    file: files.File
    dtype: np.dtype
    offset: int
    count: int
    width: int | None = None

    @classmethod
    def open(cls, file: files.File, dtype: np.dtype | None) -> "TokenArray":
        head = storage.read(file, 0, _HEADER_BYTES)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            found = cls._of_npy(file, io.BytesIO(head))
        elif storage.Storage().compression(file) or files.base_name(file.path).endswith(".npz"):
            raise TextmixError(f"{file.path} is compressed, so it has no parts. Unpack it.")
        elif dtype is None:
            raise TextmixError(f"{file.path} is no .npy file. Pass its type, as in dtype='uint16'.")
        else:
            found = cls(file, dtype, 0, file.size // dtype.itemsize)
            first_ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
            token_ids.check_width(first_ids, file.path)
        if dtype is not None and dtype != found.dtype:
            raise TextmixError(f"{file.path} holds {found.dtype}, not {dtype}. Leave dtype out.")
        if found.offset + found.count * found.dtype.itemsize != file.size:
            raise TextmixError(
                f"{file.path} has {file.size} bytes, which are not those of {found.count} ids of "
                f"{found.dtype}. Check the dtype, or copy the file again."
            )
        return found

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

    def _starting_in(self, start: int, stop: int, eos_id: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and lengths of the documents that start within a range."""
        ids = self.ids(max(start - 1, 0), stop + _SLACK)
        ids = ids if start else np.append(np.array(eos_id, ids.dtype), ids)
        edges = np.flatnonzero(ids == eos_id) + 1  # The id at index 1 is the range's first.
        if not (count := int(np.searchsorted(edges, stop - start, "right"))):
            return ids[:0], edges[:0]
        while len(edges) == count:
            if ids.nbytes - edges[-1] * ids.itemsize > storage.MAX_RECORD_BYTES:
                raise TextmixError(
                    f"{self.file.path}, after token {start - 1 + edges[-1]}: {storage.TOO_LARGE} "
                    f"Check that eos_id={eos_id} ends the documents, or pass length= in its place."
                )
            more = self.ids(done := start - 1 + len(ids), done + len(ids))
            ends = np.flatnonzero(more == eos_id)[:1] + 1 if len(more) else np.zeros(1, np.int64)
            ids, edges = np.append(ids, more), np.append(edges, len(ids) + ends)
        return ids[edges[0] : edges[count]], np.diff(edges[: count + 1])

    def chunks_by_eos(self, eos_id: int, size: int) -> list[ChunkReader]:
        """Cuts the file after each `eos_id`. A chunk has the documents that start in it."""
        if not np.iinfo(self.dtype).min <= eos_id <= np.iinfo(self.dtype).max:
            raise TextmixError(f"{self.file.path} holds {self.dtype}, so never eos_id={eos_id}.")
        edges, counts = [*range(0, self.count, size // self.dtype.itemsize), self.count], {}

        def read(index: int) -> Iterator[Records]:
            ids, lengths = self._starting_in(edges[index], edges[index + 1], eos_id)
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
