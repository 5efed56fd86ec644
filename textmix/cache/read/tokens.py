"""The `TokenStore` of a cached split: lengths without tokens, and checked tokens where they lie."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numba
import numpy as np
import pyarrow as pa

from textmix.cache.format import layout, shards
from textmix.cache.format.layout import weighted_sum
from textmix.cache.format.subset_lists import SubsetList
from textmix.cache.read.documents import CachedDocuments
from textmix.core import columns
from textmix.core.addresses import pointer
from textmix.core.compiled import compiled
from textmix.readers.chunk_cache import HeldRows, Holder, Span, SpanArrays, Spans
from textmix.readers.stores import Located

# A span's numbers. The first three are the addresses that row 0 of the split, or offset 0 of the
# record batch, would have, so that no subtraction is left to do.
#   OFFSETS, CHECKSUMS: Of the rows' offsets and checksums.
#   TOKENS: Of the tokens.
#   LOWEST, HIGHEST: The bounds of the offsets.
#   TYPE: The tokens' type, as the code of its character in NumPy.
#   IS_SUMMED: Whether there are checksums. Format 1 has none.
OFFSETS, CHECKSUMS, TOKENS, LOWEST, HIGHEST, TYPE, IS_SUMMED = range(7)


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _span(first_row: int, rows: shards.TokenRows) -> Span:
    numbers = [0] * 7
    numbers[OFFSETS] = _address(rows.offsets) - 8 * first_row
    numbers[LOWEST] = rows.bounds.start
    numbers[HIGHEST] = rows.bounds.stop
    if rows.tokens is not None:
        numbers[TOKENS] = _address(rows.tokens) - rows.tokens.itemsize * rows.bounds.start
        numbers[TYPE] = ord(rows.tokens.dtype.char)
    if rows.checksums is not None:
        numbers[CHECKSUMS] = _address(rows.checksums) - 4 * first_row
        numbers[IS_SUMMED] = 1
    return Span(range(first_row, first_row + len(rows.offsets) - 1), rows, numbers)


def _mapped_spans(
    file: shards.PlainFile, key: str, kind: pa.DataType, first_row: int
) -> SpanArrays:
    """Returns the spans of a whole local file. It touches only the file's index."""
    edges = first_row + file.edges
    counts = np.diff(edges)
    with file.explained():
        dtype = file.stored_type(key, kind)

    numbers = np.zeros((len(counts), 7), np.int64)
    offsets, _ = file.mapped_buffers(key, 1, least_sizes=8 * (counts + 1) * (counts > 0))
    numbers[:, OFFSETS] = offsets - 8 * edges[:-1]
    numbers[:, TOKENS], sizes = file.mapped_buffers(key, 3)
    numbers[:, HIGHEST] = sizes // dtype.itemsize
    numbers[:, TYPE] = ord(dtype.char)
    if file.shard.index:
        checksums, _ = file.mapped_buffers(layout.CHECKSUM + key, 1, least_sizes=4 * counts)
        numbers[:, CHECKSUMS] = checksums - 4 * edges[:-1]
        numbers[:, IS_SUMMED] = 1
    return SpanArrays(edges, file.memory, numbers)


def _read_spans(
    opened: shards.OpenShards, key: str, kind: pa.DataType, lengths_only: bool, rows: range
) -> Spans:
    if not opened.is_remote:
        return _mapped_spans(opened.token_file_at(rows.start), key, kind, rows.start)
    return [_span(first, tokens) for first, tokens in opened.tokens(key, kind, rows, lengths_only)]


@compiled
def _extents(
    numbers: np.ndarray, spans: np.ndarray, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Returns each row's offset and length, and the index of a row whose are impossible, or -1."""
    starts = np.empty(len(rows), np.int64)
    lengths = np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        ends = numba.carray(pointer(numbers[spans[index], OFFSETS] + 8 * rows[index]), 2, np.int64)
        starts[index] = ends[0]
        lengths[index] = ends[1] - ends[0]

    for index in range(len(rows)):
        start = starts[index]
        highest = numbers[spans[index], HIGHEST]
        is_inside = numbers[spans[index], LOWEST] <= start <= highest
        if not (is_inside and 0 <= lengths[index] <= highest - start):
            return starts, lengths, index
    return starts, lengths, -1


@compiled
def _first_wrong_sum(
    numbers: np.ndarray,
    spans: np.ndarray,
    rows: np.ndarray,
    addresses: np.ndarray,
    word_counts: np.ndarray,
    word: np.ndarray,
) -> int:
    """Returns the index of a row that fails its checksum, or -1. `word` gives only its type."""
    for index in range(len(rows)):
        if numbers[spans[index], IS_SUMMED]:
            words = numba.carray(pointer(addresses[index]), word_counts[index], word.dtype)
            address = numbers[spans[index], CHECKSUMS] + 4 * rows[index]
            if weighted_sum(words) != numba.carray(pointer(address), 1, np.uint32)[0]:
                return index
    return -1


@compiled
def _first_outside(
    addresses: np.ndarray, lengths: np.ndarray, token: np.ndarray, lowest: int, highest: int
) -> int:
    """Returns the index of a row with a token outside a range, or -1."""
    for index in range(len(lengths)):
        tokens = numba.carray(pointer(addresses[index]), lengths[index], token.dtype)
        is_outside = False
        for step in range(np.uint64(len(tokens))):
            is_outside |= (tokens[step] < lowest) | (tokens[step] > highest)
        if is_outside:
            return index
    return -1


def joined(
    parts: Sequence[tuple[np.ndarray, Located]], lengths: Callable[[], np.ndarray]
) -> Located:
    """Joins parts, each with the indices of its rows. Those of a narrower type are copied."""
    types = [located.dtype for _, located in parts]
    dtype = max(types, key=lambda kind: kind.itemsize, default=np.dtype(np.int32))
    addresses = np.empty(sum(len(chosen) for chosen, _ in parts), np.int64)
    owners: list[object] = []
    for chosen, located in parts:
        addresses[chosen] = located.addresses
        owners.append(located.owners)
        if located.dtype != dtype:
            copy, edges = located.copied(lengths()[chosen], dtype)
            addresses[chosen] = _address(copy) + edges[:-1] * dtype.itemsize
            owners.append(copy)
    return Located(addresses, dtype, owners)


class CachedTokens:
    """A `TokenStore` over shards. Its places are the numbers of rows.

    Args:
      opened: The split's shards.
      kinds: The type of each token feature, as the steps gave it.
      id_ranges: The lowest and the highest token of each feature, where they are known.
      holder: Makes what holds the rows that have been read.
      is_remote: Whether tokens must be fetched, so that lengths are worth holding apart.
      documents: Knows the documents' ids.
      listed: Has the lengths of the rows that will be asked for, if they are a subset's.
    """

    def __init__(
        self,
        opened: shards.OpenShards,
        kinds: Mapping[str, pa.DataType],
        id_ranges: Mapping[str, Sequence[int]],
        holder: Holder,
        is_remote: bool,
        documents: CachedDocuments,
        listed: SubsetList | None = None,
    ):
        self.keys: Sequence[str] = [key for key in kinds if kinds[key].value_type == pa.int32()]
        self.is_remote = is_remote
        self._documents = documents
        self._listed = listed
        self._opened = opened
        self._kinds = kinds
        self._id_ranges = id_ranges
        self._tokens: dict[str, HeldRows] = {}
        self._lengths: dict[str, HeldRows] = {}
        for key, kind in kinds.items():
            read = functools.partial(_read_spans, opened, key, kind)
            self._tokens[key] = holder(("tokens", key), functools.partial(read, False))
            self._lengths[key] = self._tokens[key]
            if is_remote:
                self._lengths[key] = holder(("lengths", key), functools.partial(read, True))

    def read_ahead(self, chunks: Iterable[int], lengths_only: bool) -> None:
        """Starts to fetch some chunks of a remote split."""
        for chunk in chunks:
            for key in self._kinds:
                self._lengths[key].read_ahead([chunk])
                if not lengths_only:
                    self._tokens[key].read_ahead([chunk])

    def _damaged(self, row: int, fault: str) -> Exception:
        return shards.damaged(self._opened.token_path(int(row)), fault)

    def _extents(
        self, numbers: np.ndarray, spans: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        starts, lengths, wrong = _extents(numbers, spans, rows)
        if wrong >= 0:
            raise self._damaged(rows[wrong], "an offset is out of range")
        return starts, lengths

    def lengths(self, key: str, places: np.ndarray) -> np.ndarray:
        rows = np.array(places, np.int64)
        if not len(rows):
            return rows
        lengths = self._listed.lengths(key, rows) if self._listed else None
        if lengths is not None:
            return lengths
        table, spans = self._lengths[key].find(rows)
        return self._extents(table.numbers, spans, rows)[1]

    def locate(self, key: str, places: np.ndarray) -> Located:
        return self._located(key, np.array(places, np.int64))[0]

    def _located(self, key: str, rows: np.ndarray) -> tuple[Located, np.ndarray]:
        """Returns where some rows are, and their lengths."""
        if not len(rows):
            return Located(rows, self._full_type(key), None), rows
        table, spans = self._tokens[key].find(rows)
        types = table.numbers[spans, TYPE]
        if types.min() != types.max():  # A token outside the vocabulary has widened a shard.
            groups = [np.flatnonzero(types == code) for code in np.unique(types)]
            parts = [(chosen, self.locate(key, rows[chosen])) for chosen in groups]
            lengths = self.lengths(key, rows)
            return joined(parts, lambda: lengths), lengths
        starts, lengths = self._extents(table.numbers, spans, rows)
        dtype = np.dtype(chr(types[0]))
        addresses = table.numbers[spans, TOKENS] + starts * dtype.itemsize

        word = np.empty(0, f"u{min(dtype.itemsize, 4)}")
        word_counts = lengths * (dtype.itemsize // word.itemsize)
        wrong = _first_wrong_sum(table.numbers, spans, rows, addresses, word_counts, word)
        if wrong >= 0:
            raise self._damaged(rows[wrong], f"{key!r} fails its checksum")

        if not self._opened.shards[0].index and key in self._id_ranges:
            # This stands in for the checksums that format 1 lacks.
            lowest, highest = self._id_ranges[key]
            wrong = _first_outside(addresses, lengths, np.empty(0, dtype), lowest, highest)
            if wrong >= 0:
                fault = f"{key!r} has an id outside {lowest} to {highest}"
                raise self._damaged(rows[wrong], fault)
        return Located(addresses, dtype, table), lengths

    def _full_type(self, key: str) -> np.dtype:
        return columns.numpy_type(self._kinds[key].value_type)

    def column(self, key: str, places: np.ndarray) -> pa.Array:
        """Returns a copy of some examples' tokens, in the type that the steps gave them."""
        located, lengths = self._located(key, np.array(places, np.int64))
        return columns.rows(located.copied(lengths, self._full_type(key))[0], lengths)

    def id_range(self, key: str) -> tuple[int, int] | None:
        if key not in self._id_ranges:
            return None
        lowest, highest = self._id_ranges[key]
        return lowest, highest

    def id_hashes(self, places: np.ndarray) -> np.ndarray:
        return self._documents.hashes(places)
