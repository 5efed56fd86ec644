"""Sources over files that hold token ids already."""

import abc
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError, check_positive
from textmix.files import File, Patterns, is_remote, ranges, require
from textmix.formats import datatrove, indexed_files, megatron, token_arrays
from textmix.formats.token_arrays import Separator, TokenArray
from textmix.readers.chunks import Listing, StoredCounts
from textmix.readers.token_index import TokenIndex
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


class _PairedSource(TokenSource):
    """A source whose files each have an index beside them. Its patterns name the former.

    Attributes:
      _ENDINGS: That of a file of tokens, and that of its index.
      _FORMAT: What states and caches call the format.
    """

    _ENDINGS: tuple[str, str]
    _FORMAT: str

    @abc.abstractmethod
    def _index(self, pairs: Sequence[tuple[File, File]]) -> TokenIndex:
        """Reads the header or the last entry of each index."""

    def _pairs(self, split: str) -> list[tuple[File, File]]:
        data = self._files(split)
        ending, index_ending = self._ENDINGS
        patterns = [each.removesuffix(ending) + index_ending for each in self._patterns[split]]
        return indexed_files.paired(data, require(patterns), self._ENDINGS)

    def _id_type(self, split: str) -> np.dtype:
        pairs = self._pairs(split)
        first_filled = next((pair for pair in pairs if pair[0].size), pairs[0])
        return self._index([first_filled]).files[0].dtype

    def _row_length(self, split: str) -> int | None:
        return indexed_files.row_length(self._index(self._pairs(split)[:1]))

    def _list(self, split: str) -> Listing:
        pairs = self._pairs(split)
        index = self._index(pairs)
        return Listing(
            token_arrays.SPEC,
            indexed_files.chunks(index),
            [file for pair in pairs for file in pair],
            self._FORMAT,
            stored=_counts_of(index),
        )


def _counts_of(index: TokenIndex) -> StoredCounts:
    return StoredCounts(index.rows, sum(file.tokens for file in index.files), index=index)


class MegatronDataSource(_PairedSource):
    """Reads Megatron's `.bin` and `.idx` pairs. Each document is an example, as int32 `targets`.

    No id is stripped as padding. Most such files end each document with EOS already. If an index
    lists no documents, each sequence is one.

    Args:
      split_to_prefix: For each split, a path without its ending, a pattern or a list of them.
      caching_permitted: Whether tasks over this source may be cached.
    """

    _ENDINGS = megatron.ENDINGS
    _FORMAT = "megatron"

    def __init__(
        self, split_to_prefix: Mapping[str, Patterns] | Patterns, *, caching_permitted: bool = True
    ):
        super().__init__(by_split(split_to_prefix), None, caching_permitted)
        for patterns in self._patterns.values():
            patterns[:] = [re.sub(r"(\.(bin|idx))?\Z", ".bin", each, count=1) for each in patterns]

    def _index(self, pairs: Sequence[tuple[File, File]]) -> TokenIndex:
        index = megatron.MegatronIndex(pairs)
        index.check_ends()
        return index


class DatatroveDataSource(_PairedSource):
    """Reads the `.ds` files of datatrove and nanotron. Each document is an example, as `targets`.

    The `.ds.index` beside each file says where its documents end, and how wide its ids are. No id
    is stripped as padding. A `.ds.loss` file is not read.

    Args:
      files: For each split, a folder, a pattern or a list of them. Without a dict, those of
        `train`. A folder stands for all the `.ds` files in and below it.
      caching_permitted: Whether tasks over this source may be cached.
    """

    _ENDINGS = datatrove.ENDINGS
    _FORMAT = "datatrove"

    def __init__(self, files: Mapping[str, Patterns] | Patterns, *, caching_permitted: bool = True):
        super().__init__(by_split(files), None, caching_permitted)
        for patterns in self._patterns.values():
            patterns[:] = map(datatrove.data_pattern, patterns)

    def _index(self, pairs: Sequence[tuple[File, File]]) -> TokenIndex:
        datatrove.warn_of_loss_mask(pairs[0][0])
        return datatrove.DatatroveIndex(pairs)


class TokenArrayDataSource(TokenSource):
    """Reads flat `.npy` or raw files of ids, cut into examples with int32 `targets`.

    No id is dropped or stripped as padding, so a file's last example may be unfinished. The header
    of llm.c's files is passed over, and gives their type. A document's id is its file and the
    offset of its first token, as in `part.npy@8120`.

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

    def _row_length_of(self, array: TokenArray) -> int:
        if length := self._length or array.width:
            return length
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
        arrays = ranges.map_files(self._open, listed, is_remote(listed[0].path))
        if separator := self._separator:
            for array in arrays:
                array.check_can_hold(separator)
            chunks = token_arrays.chunks_by_separator(arrays, separator)
            stored = StoredCounts(tokens=sum(array.count for array in arrays))
        else:
            lengths = list(map(self._row_length_of, arrays))
            chunks = token_arrays.chunks_of_length(arrays, lengths)
            stored = _counts_of(token_arrays.RowIndex(arrays, lengths))

        identity = self._options(arrays)
        # A cache whose documents are numbered is not extended, but built again with offsets.
        options = f"{identity}, named by offsets"
        return Listing(token_arrays.SPEC, chunks, listed, identity, options=options, stored=stored)


def _integer_type(dtype: Any) -> np.dtype:
    try:
        if (numpy_type := np.dtype(dtype)).kind in "iu":
            return numpy_type
    except TypeError:
        pass
    raise TextmixError(f"dtype must be a type of integers, such as 'uint16', not {dtype!r}.")
