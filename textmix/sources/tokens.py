"""Sources over files that hold token ids already."""

import abc
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError, check_positive
from textmix.files import File, Patterns, map_requests, require
from textmix.formats import megatron, token_arrays
from textmix.formats.token_arrays import Separator, TokenArray
from textmix.readers.chunks import ChunkReader, Listing
from textmix.sources.patterns import PatternSource, by_split


class TokenSource(PatternSource):
    """A source over files of ids, which it gives as int32 `targets`."""

    _gives_ids = True

    @abc.abstractmethod
    def _id_type(self, split: str) -> np.dtype:
        """Returns the type in which a split's first file stores its ids."""

    @abc.abstractmethod
    def _row_length(self, split: str) -> int | None:
        """Returns the length of a split's examples, if they are rows of one length."""


class MegatronDataSource(TokenSource):
    """Reads Megatron's `.bin` and `.idx` pairs. Each document is an example, as int32 `targets`.

    No id is stripped as padding. Most such files end each document with EOS already. If an index
    lists no documents, each sequence is one.

    Args:
      split_to_prefix: For each split, a path without its ending, a pattern or a list of them.
      caching_permitted: Whether tasks over this source may be cached.
    """

    def __init__(
        self, split_to_prefix: Mapping[str, Patterns] | Patterns, *, caching_permitted: bool = True
    ):
        super().__init__(by_split(split_to_prefix), None, caching_permitted)
        for patterns in self._patterns.values():
            patterns[:] = [re.sub(r"(\.(bin|idx))?\Z", ".bin", each, count=1) for each in patterns]

    def _indices(self, split: str) -> dict[File, File]:
        """Returns the index of each `.bin` file."""
        data = self._files(split)
        listed = require([f"{pattern[:-4]}.idx" for pattern in self._patterns[split]])
        indices = {file.path[:-4]: file for file in listed}
        for prefix in sorted(indices.keys() ^ {file.path[:-4] for file in data}):
            raise TextmixError(
                f"{prefix} needs both a .bin and an .idx file. Copy the missing one."
            )
        return {file: indices[file.path[:-4]] for file in data}

    def _first_pair(self, split: str) -> megatron.Pair:
        data, index = next(iter(self._indices(split).items()))
        return megatron.Pair.open(index, data)

    def _id_type(self, split: str) -> np.dtype:
        return self._first_pair(split).dtype

    def _row_length(self, split: str) -> int | None:
        return self._first_pair(split).row_length()

    def _list(self, split: str) -> Listing:
        indices = self._indices(split)
        data = list(indices)
        pairs = map_requests(
            lambda file: megatron.Pair.open(indices[file], file), data, [file.path for file in data]
        )
        size = token_arrays.chunk_bytes(data)
        chunks = [chunk for pair in pairs for chunk in pair.chunks(size)]
        found = [file for pair in pairs for file in (pair.data, pair.index)]
        return Listing(token_arrays.SPEC, chunks, found, "megatron")


class TokenArrayDataSource(TokenSource):
    """Reads flat `.npy` or raw files of ids, cut into examples with int32 `targets`.

    No id is dropped or stripped as padding, so a file's last example may be unfinished. The header
    of llm.c's files is passed over, and gives their type.

    Args:
      files: For each split, a path, a pattern or a list of them. Without a dict, those of `train`.
      dtype: The type of a raw file's ids, such as "uint16".
      eos_id: Cut after each of these.
      length: Or cut after every so many ids. With no such argument, each row of a matrix is an
        example.
      caching_permitted: Whether tasks over this source may be cached.
      bos_id: Or cut before each of these, where the writer put the separator first.
      offset: How many bytes to pass over at the start of each raw file.
    """

    # An instance holds these only if they are given, because its attributes enter fingerprints.
    _bos_id: int | None = None
    _offset: int | None = None

    def __init__(
        self,
        files: Mapping[str, Patterns] | Patterns,
        *,
        dtype: Any = None,
        eos_id: int | None = None,
        length: int | None = None,
        caching_permitted: bool = True,
        bos_id: int | None = None,
        offset: int | None = None,
    ):
        super().__init__(by_split(files), None, caching_permitted)
        cuts = {"eos_id": eos_id, "bos_id": bos_id, "length": length}
        stated = {name: value for name, value in cuts.items() if value is not None}
        if len(stated) > 1 or not all(isinstance(n, int | np.integer) for n in stated.values()):
            raise TextmixError(f"Pass one number, as eos_id, bos_id or length, not {stated}.")
        if length is not None:
            check_positive("length", length)
        if offset is not None and not (isinstance(offset, int | np.integer) and offset >= 0):
            raise TextmixError(f"offset must be a number of bytes, not {offset!r}.")

        self._dtype = None if dtype is None else _integer_type(dtype)
        self._length = None if length is None else int(length)
        self._eos_id = None if eos_id is None else int(eos_id)
        if bos_id is not None:
            self._bos_id = int(bos_id)
        if offset is not None:
            self._offset = int(offset)

    @property
    def _separator(self) -> Separator | None:
        if self._eos_id is not None:
            return Separator(self._eos_id, ends_documents=True)
        if self._bos_id is not None:
            return Separator(self._bos_id, ends_documents=False)
        return None

    def _open(self, file: File) -> TokenArray:
        return TokenArray.open(file, self._dtype, self._offset)

    def _first_array(self, split: str) -> TokenArray:
        return self._open(self._files(split)[0])

    def _id_type(self, split: str) -> np.dtype:
        return self._first_array(split).dtype

    def _row_length(self, split: str) -> int | None:
        return None if self._separator else self._length or self._first_array(split).width

    def _revision(self, split: str) -> tuple[int, str]:
        if self._first_array(split).has_llmc_header:
            return 2, "llm.c's header is no longer read as ids"
        return super()._revision(split)

    def _chunks(self, array: TokenArray, size: int) -> list[ChunkReader]:
        if self._separator:
            return array.chunks_by_separator(self._separator, size)
        if length := self._length or array.width:
            return array.chunks_of_length(length, size)
        raise TextmixError(
            f"Say where to cut the ids of {array.file.path}: pass eos_id or length. If the "
            "separator comes before each document, pass it as bos_id."
        )

    def _options(self, arrays: Sequence[TokenArray]) -> str:
        """Describes how the files are read. States and caches hold a digest of this text."""
        types = sorted({array.dtype.str for array in arrays})
        options: list[Any] = ["token array", types, self._eos_id, self._length]
        if self._bos_id is not None:
            options.append(f"bos_id={self._bos_id}")
        if self._offset:
            options.append(f"offset={self._offset}")
        return repr(tuple(options))

    def _list(self, split: str) -> Listing:
        listed = self._files(split)
        arrays = map_requests(self._open, listed, [file.path for file in listed])
        size = token_arrays.chunk_bytes(listed)
        chunks = [chunk for array in arrays for chunk in self._chunks(array, size)]
        return Listing(token_arrays.SPEC, chunks, listed, self._options(arrays))


def _integer_type(dtype: Any) -> np.dtype:
    try:
        if (found := np.dtype(dtype)).kind in "iu":
            return found
    except TypeError:
        pass
    raise TextmixError(f"dtype must be a type of integers, such as 'uint16', not {dtype!r}.")
