"""Sources over files that hold token ids already."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError, check_positive
from textmix.files import Patterns, map_requests, require
from textmix.formats import megatron, token_arrays
from textmix.formats.token_arrays import TokenArray
from textmix.readers.chunks import ChunkReader, Listing
from textmix.sources.patterns import PatternSource, by_split


class MegatronDataSource(PatternSource):
    """Reads Megatron's `.bin` and `.idx` pairs. Each document is an example, as int32 `targets`.

    No id is stripped as padding. Most such files end each document with EOS already.

    Args:
      split_to_prefix: For each split, a path without its ending, a pattern or a list of them.
      caching_permitted: Whether tasks over this source may be cached.
    """

    _gives_ids = True

    def __init__(
        self, split_to_prefix: Mapping[str, Patterns] | Patterns, *, caching_permitted: bool = True
    ):
        super().__init__(by_split(split_to_prefix), None, caching_permitted)
        for patterns in self._patterns.values():
            patterns[:] = [re.sub(r"(\.(bin|idx))?\Z", ".bin", each, count=1) for each in patterns]

    def _list(self, split: str) -> Listing:
        data = self._files(split)
        listed = require([f"{pattern[:-4]}.idx" for pattern in self._patterns[split]])
        indices = {file.path[:-4]: file for file in listed}
        for prefix in sorted(indices.keys() ^ {file.path[:-4] for file in data}):
            raise TextmixError(
                f"{prefix} needs both a .bin and an .idx file. Copy the missing one."
            )
        pairs = map_requests(
            lambda file: megatron.Pair.open(indices[file.path[:-4]], file),
            data,
            [file.path for file in data],
        )
        size = token_arrays.chunk_bytes(data)
        chunks = [chunk for pair in pairs for chunk in pair.chunks(size)]
        found = [file for pair in pairs for file in (pair.data, pair.index)]
        return Listing(token_arrays.SPEC, chunks, found, "megatron")


class TokenArrayDataSource(PatternSource):
    """Reads flat `.npy` or raw files of ids, cut into examples with int32 `targets`.

    No id is dropped or stripped as padding, so a file's last example may be unfinished.

    Args:
      files: For each split, a path, a pattern or a list of them. Without a dict, those of `train`.
      dtype: The type of a raw file's ids, such as "uint16".
      eos_id: Cut after each of these.
      length: Or cut after every so many ids. With neither, each row of a matrix is an example.
      caching_permitted: Whether tasks over this source may be cached.
    """

    _gives_ids = True

    def __init__(
        self,
        files: Mapping[str, Patterns] | Patterns,
        *,
        dtype: Any = None,
        eos_id: int | None = None,
        length: int | None = None,
        caching_permitted: bool = True,
    ):
        super().__init__(by_split(files), None, caching_permitted)
        if eos_id is not None and (length is not None or not isinstance(eos_id, int | np.integer)):
            raise TextmixError(f"Pass an id as eos_id, or a length, not {eos_id=} and {length=}.")
        if length is not None:
            check_positive("length", length)
        self._dtype = None if dtype is None else _integer_type(dtype)
        self._eos_id, self._length = (None if n is None else int(n) for n in (eos_id, length))

    def _chunks(self, array: TokenArray, size: int) -> list[ChunkReader]:
        if self._eos_id is not None:
            return array.chunks_by_eos(self._eos_id, size)
        if length := self._length or array.width:
            return array.chunks_of_length(length, size)
        raise TextmixError(f"Say where to cut the ids of {array.file.path}: pass eos_id or length.")

    def _list(self, split: str) -> Listing:
        found, open_array = (
            self._files(split),
            functools.partial(TokenArray.open, dtype=self._dtype),
        )
        arrays = map_requests(open_array, found, [file.path for file in found])
        size = token_arrays.chunk_bytes(found)
        chunks = [chunk for array in arrays for chunk in self._chunks(array, size)]
        types = sorted({array.dtype.str for array in arrays})
        identity = repr(("token array", types, self._eos_id, self._length))
        return Listing(token_arrays.SPEC, chunks, found, identity)


def _integer_type(dtype: Any) -> np.dtype:
    try:
        if (found := np.dtype(dtype)).kind in "iu":
            return found
    except TypeError:
        pass
    raise TextmixError(f"dtype must be a type of integers, such as 'uint16', not {dtype!r}.")
