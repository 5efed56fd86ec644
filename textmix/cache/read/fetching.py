"""Reads a cached split: a stream of row numbers, and a step that fetches their examples."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.cache import format1
from textmix.cache.format import layout, shards
from textmix.cache.format.manifest import Split
from textmix.cache.read import gathering, tokens
from textmix.cache.read.additions import Subset
from textmix.cache.read.chunk_cache import HeldRows, Lazy, Span, Units
from textmix.cache.read.documents import CachedDocuments
from textmix.core import columns, dtypes, specs, streams
from textmix.core.blocks import DOCUMENT, PLACE, Block
from textmix.core.steps import Schema, Step
from textmix.core.streams import State, Stream
from textmix.order import windows as order
from textmix.readers.plans import Plan
from textmix.readers.requests import ReadRequest
from textmix.runtime import threads

_TINY_ROWS = 512


def _row_bytes(split: Split, spec: specs.Spec) -> float:
    """Returns about how large a row is with the features in `spec`."""
    size = split.bytes
    if isinstance(spec, Mapping) and spec.keys() <= split.id_ranges.keys():
        size = sum(4 * split.stats[f"{key}_tokens"] for key in spec)
    return size / max(split.rows, 1)


def _read_fields(
    opened: shards.OpenShards, kinds: Mapping[str, pa.DataType], rows: range
) -> list[Span]:
    spans = []
    for first, features in opened.columns(kinds, rows):
        count = len(next(iter(features.values())))
        spans.append(Span(range(first, first + count), gathering.Part(first, features)))
    return spans


class Reader:
    """Reads one lane's rows, with the features in `spec`. The lanes of a host share what they read.

    With a `subset`, it reads only those rows, in the order that a split of their size would have.

    Attributes:
      store: Serves the token features.
      documents: Knows where each example is from.
      row_bytes: About how large an example is.
    """

    def __init__(
        self,
        folder: str,
        split: Split,
        spec: specs.Spec,
        request: ReadRequest,
        id_field: str,
        subset: Subset | None = None,
    ):
        self._split = split
        self._spec = spec
        self._request = request
        self._is_remote = files.is_remote(folder)
        self._subset = subset
        self._total = subset.size if subset else split.rows
        part = split
        if subset:
            weight = split.bytes * subset.size // max(split.rows, 1)
            part = dataclasses.replace(split, stats={"examples": subset.size}, weight=weight)
        self._order = order.Order(part, request)
        self.row_bytes = _row_bytes(split, spec)
        self._opened = request.once(
            (folder, id(split.shards), "shards"),
            lambda: shards.OpenShards(folder, split.shards, split.edges),
        )

        kinds = shards.column_types(specs.empty(spec).type)
        self._token_kinds = {key: kinds[key] for key in kinds if layout.is_token_type(kinds[key])}
        # Where rows are fetched by the chunk, a draw must not run far ahead of the reading.
        is_mapped = not self._is_remote and len(self._token_kinds) == len(kinds)
        self._draw_rows = streams.block_rows(
            request.block_share, 1 if is_mapped else self.row_bytes
        )

        holder = self._held_chunks if self._is_remote else self._held_shards
        self.documents = CachedDocuments(self._opened, split, id_field, holder)
        self.store = tokens.CachedTokens(
            self._opened,
            self._token_kinds,
            split.id_ranges,
            holder,
            self._is_remote,
            self.documents,
        )

        field_kinds = {key: kinds[key] for key in kinds if key not in self._token_kinds}
        self._fields: HeldRows | None = None
        if field_kinds:
            read = functools.partial(_read_fields, self._opened, field_kinds)
            self._fields = self._held_chunks(("fields", *field_kinds), read)

    def _held_shards(self, name: tuple[str, ...], read: Callable[[range], list[Span]]) -> HeldRows:
        """Returns what maps whole shards, for all the lanes of this host."""

        def make() -> HeldRows:
            units = Units(self._split.edges)
            capacity = len(self._split.shards)
            return HeldRows(units, read, capacity, weakref.WeakValueDictionary(), is_remote=False)

        return self._request.once((self._opened, name), make)

    def _held_chunks(self, name: tuple[str, ...], read: Callable[[range], list[Span]]) -> HeldRows:
        """Returns what holds the chunks of this lane's window, and of the next."""
        chunk_rows = self._order.chunk_rows
        capacity = (4 if self._subset else 2) * self._order.window_chunks
        if self._request.order_version == 1:  # It draws from gigabytes at a time.
            stored_row_bytes = max(self._split.bytes // max(self._split.rows, 1), 1)
            chunk_rows = max(1, order.WHOLE_CHUNK_BYTES // stored_row_bytes)
            capacity = 3 * format1.GROUP_BYTES // (2 * chunk_rows * stored_row_bytes)

        # Rows are fetched some blocks behind the stream that announces their chunks.
        rows_behind = 4 * (threads.lookahead(self._request.load) + 2) * self._draw_rows
        capacity += 2 + rows_behind // chunk_rows
        shared: weakref.WeakValueDictionary[int, Lazy[list[Span]]]
        shared = self._request.once((self._opened, name, chunk_rows), weakref.WeakValueDictionary)
        units = Units(self._split.edges, chunk_rows)
        return HeldRows(units, read, capacity, shared, self._is_remote)

    def _in_split(self, rows: np.ndarray) -> np.ndarray:
        return self._subset.rows(rows) if self._subset else rows

    def _announce(self, due: np.ndarray) -> None:
        if self._subset:  # Its chunks mostly lie across two of the split's.
            size = self._order.chunk_rows
            ends = np.stack([due * size, np.minimum(due * size + size, self._total) - 1], 1)
            due = self._subset.rows(ends.ravel()) // size
        chunks = due.tolist()
        lengths_only = self._request.wanted.lengths_only
        if self._is_remote:
            self.store.read_ahead(chunks, lengths_only)
        if self._fields and not lengths_only:
            self._fields.read_ahead(chunks)

    def _rows(self, epoch: int, state: State) -> Iterator[tuple[np.ndarray, State]]:
        request = self._request
        if request.order_version == 1:
            seed = request.order_seed("cache", epoch) if request.shuffle else None
            step = streams.block_rows(request.block_share)
            yield from format1.Order(self._split.shards, request.shard).rows(seed, state or 0, step)
            return
        for draw in self._order.draws(epoch, state, self._draw_rows):
            if len(draw.due):
                self._announce(draw.due)
            yield self._in_split(draw.rows), draw.state

    def row_epochs(self, epoch: int) -> Plan:
        """Returns the plan of an epoch whose examples are the numbers of rows."""
        request = self._request
        total = self._total
        key_seed = request.key_seed("cache", epoch)

        def block(rows: np.ndarray) -> Block:
            return Block.placed(columns.from_numpy(rows), request.index, key_seed, rows)

        def stream(state: State) -> Stream:
            for rows, after in self._rows(epoch, state):
                yield block(rows), after

        is_old = request.order_version == 1
        is_tiny = not is_old and total <= _TINY_ROWS and self._order.is_small
        return request.plan(
            stream,
            Schema(specs.dense([], dtypes.int64)),
            locate=lambda _, row: self.documents.locate(int(row)),
            epochs_identical=lambda: is_old,
            dealt=not is_old,
            all_records=(lambda: block(self._in_split(np.arange(total)))) if is_tiny else None,
        )

    def sample(self) -> Plan:
        """Returns the numbers of all the split's rows, in order, whatever the lane and the seed."""
        request = self._request
        total = self._split.rows
        key_seed = request.key_seed("cache", 0)

        def stream(state: State) -> Stream:
            for start in range(state or 0, total, _TINY_ROWS):
                rows = np.arange(start, min(start + _TINY_ROWS, total))
                yield Block.placed(columns.from_numpy(rows), 0, key_seed, rows), start + len(rows)

        return dataclasses.replace(self.row_epochs(0), start=stream)

    def _fetch(self, block: Block) -> Block:
        rows = block.meta[:, PLACE].copy()
        features = {key: self.store.column(key, rows) for key in self._token_kinds}
        if self._fields:
            table, spans = self._fields.find(rows)
            used = np.flatnonzero(np.bincount(spans))
            features |= gathering.gather(table.contents[used].tolist(), rows)
        if self._request.wanted.ids:
            block.meta[:, DOCUMENT] = self.documents.hashes(rows)
        if specs.is_leaf(self._spec):
            return block.with_data(features["value"])
        return block.with_features(features)

    def step(self) -> Step:
        return Step("read the cache", Schema(self._spec), self._fetch)
