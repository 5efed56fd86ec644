"""The leaf of a task whose cache has had several versions in a run.

It reads *parts*, each a leaf of one version: part 2n is all of version n, and part 2n - 1 is what
that version added. `readers.version_streams` merges them. An example's `PLACE` then is one of:

    a row of the newest version     where the document is now
    `_tagged(part, row)`            where that part read it, if its tokens must be fetched there
    `~_tagged(part, row)`           the same for a document that is gone. The reader drops it
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from textmix.cache.format.row_maps import NOWHERE
from textmix.cache.read import tokens
from textmix.cache.read.splits import CacheVersion
from textmix.compiler.task_leaves import TaskLeaf
from textmix.compiler.version_history import History
from textmix.core.blocks import DOCUMENT, EPOCH, PLACE, Block, Count
from textmix.core.errors import TextmixError, task_label
from textmix.core.shards import ShardInfo
from textmix.core.streams import State, Stream
from textmix.engine.leaves import Leaf
from textmix.fingerprints.tasks import Fingerprints
from textmix.migrations.nested_versions import NestedVersions
from textmix.order.orders import Order
from textmix.readers.chunks import Location
from textmix.readers.plans import Plan
from textmix.readers.stores import Located, TokenStore
from textmix.readers.version_streams import VersionStream

_LEAST_WINDOW_SHARE = 1 / 16  # It decides the order, so a change needs a new kind of order.
_ROW_BITS = 44
_BLOCK_ROWS = 1024
_MAPPED_BLOCK_ROWS = 8192  # Of the places in a local cache, which hold no tokens.

# Makes the leaf of one version, from an order and a last epoch.
LeafMaker = Callable[[CacheVersion, Order, int | None], TaskLeaf]


def _tagged(part: int, rows: np.ndarray) -> np.ndarray:
    return rows + (part + 1 << _ROW_BITS)


def _by_part(places: np.ndarray) -> Iterator[tuple[int | None, np.ndarray, np.ndarray]]:
    """Yields each part that has some of these places, which ones, and their rows in its version.

    None stands for the rows of the newest version.
    """
    tags, rows = np.divmod(np.maximum(places, ~places), 1 << _ROW_BITS)
    for tag in np.flatnonzero(np.bincount(tags)).tolist():
        chosen = np.flatnonzero(tags == tag)
        yield tag - 1 if tag else None, chosen, rows[chosen]


def _version_of(part: int) -> int:
    return (part + 1) // 2


def _is_added(part: int) -> bool:
    return part % 2 == 1


class _LaneParts:
    """One lane's `Parts`. `plan_of` takes a part and its number of epochs."""

    def __init__(
        self,
        leaf: VersionedLeaf,
        lanes: int,
        plan_of: Callable[[int, int | None], Plan],
        keeps_tags: bool,
    ):
        self._leaf = leaf
        self._history = leaf.history
        self._plan_of = plan_of
        self._keeps_tags = keeps_tags
        self.nested = NestedVersions(self._open, self._size, lanes)

    def _places(self, part: int, rows: np.ndarray) -> np.ndarray:
        tagged = _tagged(part, rows)
        if not self._leaf.follows_documents:
            return tagged
        newest_rows = self._history.newest_rows(_version_of(part), _is_added(part), rows)
        return np.where(
            newest_rows == NOWHERE, ~tagged, tagged if self._keeps_tags else newest_rows
        )

    def _open(self, part: int, first_epoch: int, epochs: int | None, state: State) -> Stream:
        for block, after in self._plan_of(part, epochs).open(state):
            meta = block.meta.copy()
            meta[:, PLACE] = self._places(part, meta[:, PLACE])
            meta[:, EPOCH] += first_epoch
            tally = block.tally
            if _is_added(part):  # The added examples are part of another pass.
                tally = tally[tally[:, 2] != Count.PASSES]
            yield Block(block.data, meta, tally), after

    def _size(self, part: int) -> int:
        return self._leaf.any_of(part).size() or 0

    def whole(self, version: int, first_epoch: int, last_epoch: int | None, state: State) -> Stream:
        if version == self._history.nested:
            return self.nested.open(version, last_epoch, state)
        return self._open(2 * version, first_epoch, last_epoch and last_epoch - first_epoch, state)

    def added(self, version: int, state: State) -> Stream:
        return self._open(2 * version - 1, self._history.epochs[version], 1, state)

    def whole_size(self) -> int:
        return self._size(0)

    def added_size(self, version: int) -> int:
        rows = self._history.added(version).size
        if not rows:
            return 0
        return self._size(2 * version - 1) or rows  # A subset has its own number.


class _Stores:
    """The `TokenStore` of all parts."""

    def __init__(
        self, leaf: VersionedLeaf, newest: TokenStore, store_of: Callable[[int], TokenStore]
    ):
        self.keys = newest.keys
        self.is_remote = newest.is_remote
        self._leaf = leaf
        self._newest = newest
        self._store_of = store_of

    def _by_store(self, places: np.ndarray) -> Iterator[tuple[TokenStore, np.ndarray, np.ndarray]]:
        for part, chosen, rows in _by_part(places):
            yield self._newest if part is None else self._store_of(part), chosen, rows

    def lengths(self, key: str, places: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(places), np.int64)
        for store, chosen, rows in self._by_store(places):
            lengths[chosen] = store.lengths(key, rows)
        return lengths

    def id_hashes(self, places: np.ndarray) -> np.ndarray:
        """A document has the id that the newest version gives it."""
        hashes = np.zeros(len(places), np.int64)
        present = np.flatnonzero(places >= 0)
        for store, chosen, rows in self._by_store(self._leaf.untagged(places[present])):
            hashes[present[chosen]] = store.id_hashes(rows)
        return hashes

    def locate(self, key: str, places: np.ndarray) -> Located:
        parts = [
            (chosen, store.locate(key, rows)) for store, chosen, rows in self._by_store(places)
        ]
        return tokens.joined(parts, functools.partial(self.lengths, key, places))

    def id_range(self, key: str) -> tuple[int, int] | None:
        return self._newest.id_range(key) if self._leaf.follows_documents else None


class VersionedLeaf(Leaf):
    """Each part is opened when it is needed.

    Attributes:
      follows_documents: Whether it looks up each example's document in the newest version.
    """

    def __init__(self, leaf_of: LeafMaker, history: History, order: Order, last_epoch: int | None):
        self._leaf_of = leaf_of
        self.history = history
        self._order = order
        self._newest_part = 2 * history.newest
        self._in_use: dict[int, TaskLeaf] = {}
        self._of_part = functools.cache(self._new_leaf)

        self._newest = newest = self._of_part(self._newest_part, last_epoch)
        self.name = newest.name
        self.task = newest.task
        self.schema = newest.schema
        self.is_finite = newest.is_finite
        self.last_epoch = last_epoch
        self.excluded = newest.excluded
        self.partial_passes = newest.partial_passes
        self.span_edits = newest.span_edits
        self.nondeterminism = newest.nondeterminism
        self.has_ids = newest.has_ids
        self.names_documents = newest.names_documents
        self.is_stored = newest.is_stored
        self.is_revised = newest.is_revised
        self.joins_documents = newest.joins_documents
        self.follows_documents = history.newest > history.nested and not newest.joins_documents

    def _of_addition(self, order: Order, version: int) -> Order:
        """Its windows follow the cache's growth, so that many hold little more than one task."""
        history = self.history
        share = 1.0
        if version > history.nested:
            compared = map(history.numberings.own, history.versions[version - 1 : version + 1])
            old_rows, new_rows = (numbering.serials.size for numbering in compared)
            share = max(1 - old_rows / max(new_rows, 1), _LEAST_WINDOW_SHARE)
        return dataclasses.replace(
            order,
            is_finite=True,
            window_bytes=int(order.window_bytes * share),
            by_row_bytes=int(order.by_row_bytes * share),
        )

    def _new_leaf(self, part: int, last_epoch: int | None) -> TaskLeaf:
        version = self.history.versions[_version_of(part)]
        order = self._order
        if part:  # Otherwise each version's first epoch would have the same draws.
            order = dataclasses.replace(order.reseeded("version", part), kind="windows")
        if _is_added(part):
            version = version._replace(only=self.history.added(_version_of(part)))
            order = self._of_addition(order, _version_of(part))
        leaf = self._leaf_of(version, order, last_epoch)

        label = task_label(leaf.task, leaf.data.split)
        if newest := self._in_use.get(self._newest_part):
            if newest.schema.spec != leaf.schema.spec:
                raise TextmixError(
                    f"{label}the versions of its cache have different fields, so one cannot "
                    "follow the other. Add the new one as a task of its own."
                )
            if (newest.span_edits is None) != (leaf.span_edits is None):
                raise TextmixError(f"{label}its versions cannot be read in the same way.")
        self._in_use[part] = leaf
        return leaf

    def any_of(self, part: int) -> TaskLeaf:
        """Returns a leaf that knows a part's rows."""
        return self._in_use.get(part) or self._of_part(part, 1)

    def untagged(self, places: np.ndarray) -> np.ndarray:
        """Returns the places of some documents that are not gone, as rows of the newest version."""
        if not self.follows_documents:
            return places
        newest_rows = places.copy()
        for part, chosen, rows in _by_part(places):
            if part is not None:
                version = _version_of(part)
                newest_rows[chosen] = self.history.newest_rows(version, _is_added(part), rows)
        return newest_rows

    def _merged(
        self, lane: ShardInfo, plan_of: Callable[[int, int | None], Plan], store: TokenStore | None
    ) -> Plan:
        history = self.history
        is_remote = store is not None and store.is_remote
        parts = _LaneParts(self, lane.num_shards, plan_of, keeps_tags=is_remote)
        block_rows = _BLOCK_ROWS if store is None or is_remote else _MAPPED_BLOCK_ROWS

        def start(state: State) -> Stream:
            if history.newest == history.nested:
                return parts.nested.open(history.nested, self.last_epoch, state)
            epochs = history.epochs
            stream = VersionStream(
                parts, epochs, history.nested, self.last_epoch, block_rows, state
            )
            return stream.blocks(lane.num_shards)

        newest = plan_of(self._newest_part, self.last_epoch)
        return dataclasses.replace(newest, start=start, steps=(), remote=None, locate=self.locate)

    def examples(self, lane: ShardInfo) -> Plan:
        @functools.cache
        def plan_of(part: int, last_epoch: int | None) -> Plan:
            return self._of_part(part, last_epoch).examples(lane)

        plan = self._merged(lane, plan_of, None)
        if not (self.follows_documents and self.names_documents):
            return plan
        _, newest_store = self._newest.places(lane, lengths_only=True)

        def with_newest_ids(state: State) -> Stream:
            for block, after in plan.open(state):
                present = np.flatnonzero(block.meta[:, PLACE] >= 0)
                block.meta[present, DOCUMENT] = newest_store.id_hashes(block.meta[present, PLACE])
                yield block, after

        return dataclasses.replace(plan, start=with_newest_ids)

    def places(self, lane: ShardInfo, lengths_only: bool) -> tuple[Plan, TokenStore]:
        stores: dict[int, TokenStore] = {}

        @functools.cache
        def plan_of(part: int, last_epoch: int | None) -> Plan:
            plan, stores[part] = self._of_part(part, last_epoch).places(lane, lengths_only)
            return plan

        plan_of(self._newest_part, self.last_epoch)
        newest = stores[self._newest_part]
        return self._merged(lane, plan_of, newest), _Stores(self, newest, stores.__getitem__)

    def with_ids(self) -> VersionedLeaf:
        def leaf_of(version: CacheVersion, order: Order, last_epoch: int | None) -> TaskLeaf:
            return self._leaf_of(version, order, last_epoch).with_ids()

        return VersionedLeaf(leaf_of, self.history, self._order, self.last_epoch)

    def locate(self, place: int) -> Location | None:
        places = np.array([place])
        ((part, _, rows),) = _by_part(self.untagged(places) if place >= 0 else places)
        return (self._newest if part is None else self.any_of(part)).locate(int(rows[0]))

    def row_length(self) -> int | None:
        return self._newest.row_length()

    def size(self) -> int | None:
        return self._newest.size()

    def fingerprints(self) -> Fingerprints:
        """The run's log names the later versions, so these stay those of the first."""
        first = self.history.versions[0]
        newest = self._newest.fingerprints().tasks[self.task]
        of_first = dataclasses.replace(newest, version=first.name, data=first.identity)
        return Fingerprints({self.task: of_first})
