"""Reads a cached split: a stream of row numbers, and a step that fetches their examples."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.cache.format import layout, shards
from textmix.cache.format.manifest import Split
from textmix.cache.format.subset_lists import ListPart, SubsetList
from textmix.cache.read import documents, gathering, tokens
from textmix.core import seeds, specs, streams
from textmix.core.blocks import DOCUMENT, KEY, PLACE, Block
from textmix.core.once import Lazy
from textmix.core.projection import Projection
from textmix.core.steps import Schema, Step
from textmix.formats import selection
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.readers.budgets import Budget
from textmix.readers.chunk_cache import HeldRows, Span, Spans, Units
from textmix.readers.rows import IndexedSplit, RowEpochs, RowSubset
from textmix.readers.splits import Epochs

ReadSpans = Callable[[range], Spans]
_Stores = tuple[documents.CachedDocuments, tokens.CachedTokens]
_HELD_SINGLE_ROWS = 4096


def _row_bytes(split: Split, spec: specs.Spec) -> float:
    """Returns about how large a row is with the features in `spec`."""
    size = split.bytes
    if isinstance(spec, Mapping) and spec.keys() <= split.id_ranges.keys():
        size = sum(4 * split.stats[f"{key}_tokens"] for key in spec)
    return size / max(split.rows, 1)


def _read_fields(
    opened: shards.OpenShards, types: Mapping[str, pa.DataType], rows: range
) -> list[Span]:
    spans = []
    for first, features in opened.columns(types, rows):
        count = len(next(iter(features.values())))
        spans.append(Span(range(first, first + count), gathering.Part(first, features)))
    return spans


class _SharedShards:
    """What the lanes of a host have read of a split's shards, by the name of what they read."""

    def __init__(self, folder: str, split: Split):
        self.opened = shards.OpenShards(folder, split.shards, split.edges)
        self.is_remote = files.is_remote(folder)
        self._split = split
        self.stores: dict[tuple[str, ...], _Stores] = {}  # Only those of a local cache are shared.
        self._mapped: dict[tuple[str, ...], HeldRows] = {}
        self._fetched: dict[object, weakref.WeakValueDictionary[int, Lazy[Spans]]] = {}

    def mapped(self, name: tuple[str, ...], read: ReadSpans) -> HeldRows:
        """Returns what maps whole shards, for all lanes."""
        if name not in self._mapped:
            units = Units(self._split.edges)
            capacity = len(self._split.shards)
            held = HeldRows(units, read, capacity, weakref.WeakValueDictionary(), is_remote=False)
            self._mapped.setdefault(name, held)
        return self._mapped[name]

    def fetched(
        self, name: tuple[str, ...], read: ReadSpans, run_rows: int, capacity: int
    ) -> HeldRows:
        """Returns what holds so many runs of rows for one lane."""
        of_all_lanes = self._fetched.setdefault((name, run_rows), weakref.WeakValueDictionary())
        units = Units(self._split.edges, run_rows)
        return HeldRows(units, read, capacity, of_all_lanes, self.is_remote)


class CachedRows(IndexedSplit):
    """The examples of a cached split.

    Attributes:
      read_spec: The features that are read. The others are left empty.
    """

    def __init__(
        self, folder: str, name: str, split: Split, id_field: str, subset: RowSubset | None = None
    ):
        self.name = name
        self.split = split
        self.id_field = id_field
        self.subset = subset
        self.shards = _SharedShards(folder, split)
        self.is_remote = self.shards.is_remote
        self.schema = Schema(specs.from_json(split.spec))
        self.read_spec = self.schema.spec
        self.has_ids = documents.has_ids(split, id_field)

    @property
    def file_sizes(self) -> list[tuple[int, int]]:
        return [(shard.rows, shard.bytes) for shard in self.split.shards]

    @property
    def total_rows(self) -> int:
        return self.split.rows

    @property
    def total_bytes(self) -> int:
        return self.split.bytes

    @property
    def reads_fields(self) -> bool:
        types = shards.column_types(specs.empty(self.read_spec).type)
        return not all(map(layout.is_token_type, types.values()))

    def projected(self, projection: Projection, keeps_neighbours: bool = False) -> CachedRows:
        spec = self.schema.spec
        if not isinstance(spec, Mapping):
            return self
        projection = projection.from_columns(spec)
        needed = {path[0] for path in projection.read | projection.kept}

        rows = copy.copy(self)
        rows.read_spec = {
            key: spec[key] for key in spec if key in needed or not _can_be_blank(spec[key])
        }
        return rows

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        return _CachedEpochs(self, lane, budget)

    def sample(self, task: str) -> Epochs:
        epochs = _CachedEpochs(self.with_subset(None), defaults.one_pass(task), Budget())
        epochs.reads_ahead = False
        return epochs


def _can_be_blank(spec: specs.Spec) -> bool:
    return all(map(specs.is_dense, specs.tensors(spec)))


class _CachedEpochs(RowEpochs):
    """One lane's row numbers. It holds the runs of its window, if those must be fetched.

    Of a sparse subset, a run would be mostly other rows. So each row is fetched alone, when its
    tokens are needed, and the subset's list gives the lengths.
    """

    def __init__(self, rows: CachedRows, lane: LaneOrder, budget: Budget):
        super().__init__(rows, lane, budget)
        self._rows = rows
        split = rows.split
        listed = rows.subset.whole if isinstance(rows.subset, ListPart) else rows.subset
        self._list = listed if isinstance(listed, SubsetList) else None
        self._is_sparse = self._list is not None and self._list.is_sparse

        types = shards.column_types(specs.empty(rows.read_spec).type)
        self._token_types = {key: types[key] for key in types if layout.is_token_type(types[key])}
        field_types = {key: types[key] for key in types if key not in self._token_types}

        # Where rows are fetched by the run, a draw must not be far ahead of the reading.
        self.row_bytes = _row_bytes(split, rows.read_spec)
        is_remote = rows.shards.is_remote
        if is_remote or field_types:
            self.draw_rows = streams.block_rows(budget.block_share, self.row_bytes)
        self.reads_ahead = bool(is_remote or field_types) and not self._is_sparse

        opened = rows.shards.opened
        stores = {} if is_remote else rows.shards.stores
        keys = tuple(self._token_types)
        if keys not in stores:
            stores.setdefault(keys, self._new_stores())
        self._documents, self._tokens = stores[keys]

        self._fields: HeldRows | None = None
        if field_types:
            read = functools.partial(_read_fields, opened, field_types)
            self._fields = self._held_runs(("fields", *field_types), read)

        self.store = self._tokens
        self.locate = self._documents.locate
        self.fetch = Step("read the cache", rows.schema, self._fetched)

    def _new_stores(self) -> _Stores:
        rows = self._rows
        opened = rows.shards.opened
        is_remote = rows.shards.is_remote
        holder = self._held_runs if is_remote else rows.shards.mapped
        ids = documents.CachedDocuments(opened, rows.split, rows.id_field, holder)
        listed = self._list if is_remote and self._is_sparse else None
        id_ranges = rows.split.id_ranges
        return ids, tokens.CachedTokens(
            opened, self._token_types, id_ranges, holder, is_remote, ids, listed
        )

    def _block(self, numbers: np.ndarray, epoch: int) -> Block:
        block = super()._block(numbers, epoch)
        if self._list is not None:  # So a random step draws anew for each copy of a document.
            block.meta[:, KEY] = seeds.scramble(numbers, block.keys).view(np.int64)
        return block

    def _held_runs(self, name: tuple[str, ...], read: ReadSpans) -> HeldRows:
        if self._is_sparse:
            return self._rows.shards.fetched(name, read, 1, _HELD_SINGLE_ROWS)
        return self._rows.shards.fetched(name, read, self.order.run_rows, self.held_runs)

    def _read_ahead(self, runs: list[int]) -> None:
        if self._tokens.is_remote:
            self._tokens.read_ahead(runs, self.budget.lengths_only)
        if self._fields and not self.budget.lengths_only:
            self._fields.read_ahead(runs)

    def _fetched(self, block: Block) -> Block:
        rows = block.meta[:, PLACE].copy()
        features = {key: self._tokens.column(key, rows) for key in self._token_types}
        if self._fields:
            table, spans = self._fields.find(rows)
            used = np.flatnonzero(np.bincount(spans))
            features |= gathering.gather(table.contents[used].tolist(), rows)
        if self._rows.names_documents:
            block.meta[:, DOCUMENT] = self._documents.hashes(rows)

        spec = self._rows.schema.spec
        if specs.is_leaf(spec):
            return block.with_data(features["value"])
        if isinstance(spec, Mapping):
            for key in spec.keys() - features.keys():
                features[key] = selection.with_blanks(None, spec[key], len(block))
        return block.with_features(features)
