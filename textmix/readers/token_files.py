"""Reads token files by their index: lengths from the index, and tokens only for a host's rows.

On a disk, the tokens of each piece are one read. On an object store a request costs more, so a lane
fetches whole runs, ahead of their use. So it does for a split that is small or read in order.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from textmix import files
from textmix.core import columns, streams
from textmix.core.addresses import address_of
from textmix.core.blocks import DOCUMENT, PLACE, Block
from textmix.core.errors import TextmixError
from textmix.core.once import Lazy
from textmix.core.projection import Projection
from textmix.core.steps import Step
from textmix.files import ranges
from textmix.order.orders import LaneOrder
from textmix.readers import document_ids
from textmix.readers.budgets import Budget
from textmix.readers.chunk_cache import HeldRows, Span, Spans, Units
from textmix.readers.chunks import Location
from textmix.readers.rows import IndexedSplit, RowEpochs
from textmix.readers.splits import Epochs, OpenSplit
from textmix.readers.stores import Located
from textmix.readers.token_index import HeldExtents, TokenIndex

KEY = "targets"


def as_int32(ids: np.ndarray, path_of: Callable[[int], str]) -> np.ndarray:
    """Returns ids of any type as int32. `path_of` names the file of the id at an index."""
    narrow = ids.astype(np.int32, copy=False)
    if not np.can_cast(ids.dtype, np.int32) and len(wrong := np.flatnonzero(narrow != ids)):
        raise TextmixError(
            f"{path_of(wrong[0])} holds {ids[wrong[0]]}, which is no token id. Check its dtype."
        )
    return narrow


class _SharedFiles:
    """What the lanes of a host share of some token files.

    Attributes:
      dtype: The type in which `read` gives tokens: the stored one, if all files have one that fits.
    """

    def __init__(self, index: TokenIndex, file_names: Callable[[], Mapping[str, str]]):
        self.index = index
        self._file_names = file_names
        self._reader = ranges.RangeReader([each.file for each in index.files])
        self.is_remote = self._reader.is_remote
        self.extents: dict[int, HeldExtents] = {}  # Those of a small split, by the rows of a run.
        self.runs: dict[int, weakref.WeakValueDictionary[int, Lazy[Spans]]] = {}

        self._types = list(dict.fromkeys(each.dtype for each in index.files))
        self._type_of_file = np.array([self._types.index(each.dtype) for each in index.files])
        self._offsets = np.array([each.offset for each in index.files], np.int64)
        first = self._types[0]
        is_usable = len(self._types) == 1 and first.isnative and np.can_cast(first, np.int32)
        self.dtype = first if is_usable else np.dtype(np.int32)

    def _read_alike(
        self, stored: np.dtype, numbers: np.ndarray, starts: np.ndarray, counts: np.ndarray
    ) -> np.ndarray:
        """Returns ranges of files that have one type, end to end."""
        first_bytes = self._offsets[numbers] + starts * stored.itemsize
        content = self._reader.read(numbers, first_bytes, counts * stored.itemsize)
        ids = np.frombuffer(content, stored)

        def path_of(position: int) -> str:
            owner = np.searchsorted(np.cumsum(counts), position, "right")
            return self.index.files[numbers[owner]].file.path

        return ids if stored == self.dtype else as_int32(ids, path_of)

    def read(self, numbers: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> Located:
        """Reads some ranges of the tokens of the files with these numbers."""
        addresses = np.empty(len(numbers), np.int64)
        arrays = []
        for code, stored in enumerate(self._types):
            chosen = np.flatnonzero(self._type_of_file[numbers] == code)
            ids = self._read_alike(stored, numbers[chosen], starts[chosen], counts[chosen])
            positions = columns.offsets_of(counts[chosen])[:-1]
            addresses[chosen] = address_of(ids) + positions * ids.itemsize
            arrays.append(ids)
        return Located(addresses, self.dtype, arrays)

    @functools.cached_property
    def id_prefixes(self) -> list[str]:
        """How the ids of each file's documents start."""
        names = self._file_names()
        paths = [each.file.path for each in self.index.files]
        return [
            document_ids.prefix(names.get(path) or files.base_name(path), self.index.unit)
            for path in paths
        ]

    @functools.cached_property
    def prefix_hashes(self) -> np.ndarray:
        return document_ids.unfinished_hashes(self.id_prefixes)


class FileTokens:
    """A `TokenStore` over token files. Its places are the rows of their index."""

    keys: Sequence[str] = (KEY,)

    def __init__(self, shared: _SharedFiles, extents: HeldExtents):
        self.is_remote = shared.is_remote
        self._shared = shared
        self._index = shared.index
        self._extents = extents
        self._runs: HeldRows | None = None

    def hold_runs(self, run_rows: int, capacity: int) -> None:
        """Has tokens read by the run from now on."""
        of_all_lanes = self._shared.runs.setdefault(run_rows, weakref.WeakValueDictionary())
        units = Units([0, self._index.rows], run_rows)
        read = functools.partial(_read_run, self._shared, self._extents)
        self._runs = HeldRows(units, read, capacity, of_all_lanes, self.is_remote)

    def read_ahead(self, runs: list[int]) -> None:
        if self._runs and self.is_remote:
            self._runs.read_ahead(runs)

    def lengths(self, key: str, places: np.ndarray) -> np.ndarray:
        return self._extents.of(places).lengths

    def locate(self, key: str, places: np.ndarray) -> Located:
        return self.locate_parts(key, places, np.zeros_like(places), self.lengths(key, places))

    def locate_parts(
        self, key: str, places: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> Located:
        firsts = self._extents.of(places).starts
        width = self._shared.dtype.itemsize
        if self._runs and len(places):
            table, spans = self._runs.find(np.array(places, np.int64))
            return Located(table.numbers[spans, 0] + firsts * width, self._shared.dtype, table)

        located = self._shared.read(self._index.files_of(places), firsts + starts, stops - starts)
        return located._replace(addresses=located.addresses - starts * width)

    def id_range(self, key: str) -> tuple[int, int] | None:
        return None

    def _names(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each document's file, and the number that names it there."""
        numbers = self._index.files_of(places)
        if self._index.unit == "token":
            return numbers, self._extents.of(places).starts
        return numbers, places - self._index.first_rows[numbers] + 1

    def id_hashes(self, places: np.ndarray) -> np.ndarray:
        numbers, within = self._names(places)
        return document_ids.numbered_hashes(self._shared.prefix_hashes[numbers], within)

    def location(self, place: int) -> Location:
        (number,), (within,) = self._names(np.array([place]))
        path = self._index.files[number].file.path
        document_id = f"{self._shared.id_prefixes[number]}{within}"
        return Location(path, int(within), self._index.unit, document_id)


def _read_run(shared: _SharedFiles, extents: HeldExtents, rows: range) -> list[Span]:
    """Returns a span for each file. Its number is the address that token 0 would have."""
    parts = shared.index.parts(np.array([rows.start]), np.array([rows.stop]))
    first_rows = shared.index.first_rows[parts.files] + parts.firsts
    stop_rows = first_rows + parts.stops - parts.firsts
    starts = extents.of(first_rows).starts
    lasts = extents.of(stop_rows - 1)

    located = shared.read(parts.files, starts, lasts.starts + lasts.lengths - starts)
    origins = located.addresses - starts * located.dtype.itemsize
    return [
        Span(range(first, stop), located.owners, [origin])
        for first, stop, origin in zip(first_rows, stop_rows, origins, strict=True)
    ]


class TokenRows(IndexedSplit):
    """The documents of token files.

    Args:
      streamed: The same split, read in chunks. It serves whatever needs the order within a file.
      index: That of its files.
      file_names: Gives the name by which ids call each file, by its path.
    """

    has_ids = True

    def __init__(
        self, streamed: OpenSplit, index: TokenIndex, file_names: Callable[[], Mapping[str, str]]
    ):
        self.name = streamed.name
        self.schema = streamed.schema
        self.listing = streamed.listing
        self.shared = _SharedFiles(index, file_names)
        self.is_remote = self.shared.is_remote
        self._streamed = streamed
        # An index takes some bytes too, which matters if documents are empty.
        self._file_sizes = [
            (each.documents, each.tokens * each.dtype.itemsize + 8 * each.documents)
            for each in index.files
        ]
        self._total_bytes = sum(size for _, size in self._file_sizes)

    @property
    def file_sizes(self) -> list[tuple[int, int]]:
        return self._file_sizes

    @property
    def total_rows(self) -> int:
        return self.shared.index.rows

    @property
    def total_bytes(self) -> int:
        return self._total_bytes

    def projected(self, projection: Projection, keeps_neighbours: bool = False) -> OpenSplit:
        return self._streamed.projected(projection, True) if keeps_neighbours else self

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        return _TokenEpochs(self, lane, budget)

    def sample(self, task: str) -> Epochs:
        return self._streamed.sample(task)


class _TokenEpochs(RowEpochs):
    def __init__(self, rows: TokenRows, lane: LaneOrder, budget: Budget):
        super().__init__(rows, lane, budget)
        self._names_documents = rows.names_documents
        self.row_bytes = rows.total_bytes / max(rows.total_rows, 1)
        shared = rows.shared
        run_rows = self.order.run_rows
        reads_runs = shared.is_remote or self.order.is_small or not lane.order.shuffle
        if shared.is_remote:  # A draw must not be far ahead of the reading.
            self.draw_rows = streams.block_rows(budget.block_share, self.row_bytes)

        extents = HeldExtents(shared.index, run_rows, self.held_runs)
        if self.order.is_small and not rows.subset:
            extents = shared.extents.setdefault(run_rows, extents)
        self._tokens = FileTokens(shared, extents)
        if reads_runs:
            # Nothing is read ahead from a disk, so it needs no room for that.
            capacity = self.held_runs if shared.is_remote else self.order.window_runs + 2
            self._tokens.hold_runs(run_rows, capacity)

        self.store = self._tokens
        self.locate = self._tokens.location
        self.fetch = Step("read the tokens", rows.schema, self._fetched)

    def _read_ahead(self, runs: list[int]) -> None:
        if not self.budget.lengths_only:
            self._tokens.read_ahead(runs)

    def _fetched(self, block: Block) -> Block:
        rows = block.meta[:, PLACE].copy()
        lengths = self._tokens.lengths(KEY, rows)
        ids, _ = self._tokens.locate(KEY, rows).copied(lengths, np.dtype(np.int32))
        if self._names_documents:
            block.meta[:, DOCUMENT] = self._tokens.id_hashes(rows)
        return block.with_features({KEY: columns.rows(ids, lengths)})
