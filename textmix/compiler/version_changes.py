"""Goes on from one version of a task's cache to the next, in mid-run.

A version joins when a lane has drawn `a b` of its first epoch `a b c d e f`, and adds `X Y`:

    a b        c d X e f Y        then whole epochs of the new version
    "old"      "both"             "new"

In a later epoch the added examples come first, because all others are repeats. What stands before
a join is itself such a stream, with one version fewer.

A place says which plan gave its example: the bits from `_PLACE_BITS` on are 0 for the first
version, 2n - 1 for what version n added, and 2n for all of version n.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from textmix.cache.read import tokens
from textmix.cache.read.splits import CacheVersion
from textmix.compiler.task_leaves import TaskLeaf
from textmix.core import blocks
from textmix.core.blocks import EPOCH, PLACE, Block, Count
from textmix.core.errors import TextmixError, task_label
from textmix.core.shards import ShardInfo
from textmix.core.streams import Cursor, State, Stream
from textmix.engine.leaves import Leaf
from textmix.fingerprints.tasks import Fingerprints
from textmix.order.orders import Order
from textmix.readers.chunks import Location
from textmix.readers.plans import Plan
from textmix.readers.stores import Located, TokenStore

_PLACE_BITS = 44
_BLOCK_ROWS = 1024

# Makes the leaf of one version, from an order and a last epoch.
LeafMaker = Callable[[CacheVersion, Order, int | None], TaskLeaf]


def joining(state: State, replayed: int, drawn: int, epoch: int) -> State:
    """Returns a lane's bookmark once one more version has joined.

    Args:
      state: Its bookmark before.
      replayed: How many examples from there on have been drawn, and so must come as they did.
      drawn: How many it has drawn in all.
      epoch: The last one of the version before. It is the same for all lanes.
    """
    return {"stage": "old", "old": [state, 0], "left": replayed, "drawn": drawn, "epoch": epoch}


def _from_added(turn: int, count: int, old_share: int, added_share: int) -> np.ndarray:
    """Says for each of some turns whether an added example comes, spreading those evenly."""
    total = old_share + added_share
    due = (turn * added_share % total + np.arange(count + 1) * added_share) // total
    return np.diff(due) > 0


def _merged(old: Cursor, added: Cursor, from_added: np.ndarray) -> Block | None:
    """Takes the examples of some turns. The turns of a stream that has ended are passed over."""
    if not old.ready() or not added.ready():
        rest = old if old.ready() else added
        return rest.take(min(rest.ready(), len(from_added))) if rest.ready() else None

    parts = []
    turns = []
    for cursor, own_turns in [(old, ~from_added), (added, from_added)]:
        wanted = np.flatnonzero(own_turns)
        count = min(len(wanted), cursor.ready(len(wanted)))
        if count:
            parts.append(cursor.take(count))
            turns.append(wanted[:count])
    return blocks.concatenate(parts, np.argsort(np.concatenate(turns)))


class _Succession:
    """One lane's stream through all versions.

    `plan_of` takes a slot and its last epoch, and gives its examples, or only their places.
    """

    def __init__(self, leaf: VersionedLeaf, lanes: int, plan_of: Callable[[int, int | None], Plan]):
        self._leaf = leaf
        self._lanes = lanes
        self._plan_of = plan_of

    def _slot(self, slot: int, first_epoch: int, epochs: int | None, state: State) -> Stream:
        for block, after in self._plan_of(slot, epochs).open(state):
            meta = block.meta.copy()
            meta[:, PLACE] += slot << _PLACE_BITS
            meta[:, EPOCH] += first_epoch
            tally = block.tally
            if slot % 2:  # The added examples are part of another pass.
                tally = tally[tally[:, 2] != Count.PASSES]
            yield Block(block.data, meta, tally), after

    def open(self, joins: int, last_epoch: int | None, state: State) -> Stream:
        """Yields the stream with so many joins, up to the end of an epoch."""
        if joins == 0:
            yield from self._slot(0, 0, last_epoch, state)
            return

        state = state or joining(None, replayed=0, drawn=0, epoch=0)
        if state["stage"] == "old":
            state = yield from self._old(joins, last_epoch, state)
        if state["stage"] == "both":
            state = yield from self._both(joins, last_epoch, state)

        epoch = state["epoch"]
        if last_epoch is None or epoch < last_epoch:
            epochs = last_epoch and last_epoch - epoch
            for block, after in self._slot(2 * joins, epoch, epochs, state["new"]):
                yield block, state | {"new": after}

    def _added(self, joins: int, epoch: int, state: State) -> Cursor:
        return Cursor(functools.partial(self._slot, 2 * joins - 1, epoch, 1), state)

    def _old(self, joins: int, last_epoch: int | None, state: State) -> Any:
        """Gives again what was drawn before the join, and returns the state after that."""
        old = Cursor(functools.partial(self.open, joins - 1, last_epoch), state["old"])
        left = state["left"]
        while left and old.ready():
            block = old.take(min(left, old.ready()))
            left -= len(block)
            yield block, state | {"old": old.state, "left": left}

        epoch = state["epoch"]
        old_share = 0
        if epoch == 0:
            old_rows = self._leaf.any_of(2 * joins - 2).size() or 0
            old_share = max(old_rows - state["drawn"] * self._lanes, 0)
        added_share = self._leaf.of_slot(2 * joins - 1, 1).size() or 1
        both = {"stage": "both", "epoch": epoch, "shares": [old_share, added_share], "turn": 0}
        both |= {"old": old.state, "added": None}

        if left:
            # The task had ended, and its reader gave that end a number. This example takes it, so
            # it counts as drawn, and so did what was tallied after the last example.
            list(old.ending())
            both["old"] = old.state
            added = self._added(joins, epoch, None)
            if added.ready():
                stand_in = added.peek(1)
                yield Block(stand_in.data, stand_in.meta), both
        return both

    def _both(self, joins: int, last_epoch: int | None, state: State) -> Any:
        """Gives the rest of the old epoch with the added examples, and returns the next state."""
        epoch = state["epoch"]
        old_epochs = min(epoch + 1, last_epoch or epoch + 1)
        old = Cursor(functools.partial(self.open, joins - 1, old_epochs), state["old"])
        added = self._added(joins, epoch, state["added"])
        turn = state["turn"]
        last_blocks = []
        while block := _merged(old, added, _from_added(turn, _BLOCK_ROWS, *state["shares"])):
            turn += _BLOCK_ROWS
            if not old.ready() and not added.ready():
                last_blocks.append(block)
                break
            yield block, state | {"turn": turn, "old": old.state, "added": added.state}

        # The last block has the next stage as its state, which needs the old version no more.
        following = {"stage": "new", "epoch": epoch + 1, "new": None}
        last_blocks += [block for block, _ in (*old.ending(), *added.ending())]
        if last_blocks:
            yield blocks.concatenate(last_blocks), following
        return following


class _Stores:
    """The `TokenStore` of all versions."""

    def __init__(self, newest: TokenStore, store_of: Callable[[int], TokenStore]):
        self.keys = newest.keys
        self.is_remote = newest.is_remote
        self._store_of = store_of

    def _by_slot(self, places: np.ndarray) -> Iterator[tuple[TokenStore, np.ndarray, np.ndarray]]:
        """Yields each store that has some of these places, which ones, and their rows in it."""
        slots = places >> _PLACE_BITS
        for slot in np.flatnonzero(np.bincount(slots)).tolist():
            chosen = np.flatnonzero(slots == slot)
            yield self._store_of(slot), chosen, places[chosen] - (slot << _PLACE_BITS)

    def lengths(self, key: str, places: np.ndarray) -> np.ndarray:
        lengths = np.empty(len(places), np.int64)
        for store, chosen, rows in self._by_slot(places):
            lengths[chosen] = store.lengths(key, rows)
        return lengths

    def id_hashes(self, places: np.ndarray) -> np.ndarray:
        hashes = np.empty(len(places), np.int64)
        for store, chosen, rows in self._by_slot(places):
            hashes[chosen] = store.id_hashes(rows)
        return hashes

    def locate(self, key: str, places: np.ndarray) -> Located:
        parts = [(chosen, store.locate(key, rows)) for store, chosen, rows in self._by_slot(places)]
        return tokens.joined(parts, functools.partial(self.lengths, key, places))

    def id_range(self, key: str) -> tuple[int, int] | None:
        """It is unknown, as asking would open versions that may have been pruned."""
        return None


class VersionedLeaf(Leaf):
    """A task whose cache has had several versions in this run. Each is opened when it is needed."""

    def __init__(
        self,
        leaf_of: LeafMaker,
        versions: Sequence[CacheVersion],
        order: Order,
        last_epoch: int | None,
    ):
        self._leaf_of = leaf_of
        self._versions = versions
        self._order = order
        self._joins = len(versions) - 1
        self._in_use: dict[int, TaskLeaf] = {}
        self.of_slot = functools.cache(self._new_leaf)

        self._newest = newest = self.of_slot(2 * self._joins, last_epoch)
        self.name = newest.name
        self.task = newest.task
        self.schema = newest.schema
        self.is_finite = newest.is_finite
        self.last_epoch = last_epoch
        self.excluded = newest.excluded
        self.span_edits = newest.span_edits
        self.nondeterminism = newest.nondeterminism
        self.has_ids = newest.has_ids
        self.names_documents = newest.names_documents
        self.is_stored = newest.is_stored
        self.is_revised = newest.is_revised

    def _new_leaf(self, slot: int, last_epoch: int | None) -> TaskLeaf:
        number = (slot + 1) // 2
        version = self._versions[number]
        order = self._order
        if slot:  # Otherwise each version's first epoch would have the same draws.
            order = dataclasses.replace(order.reseeded("version", slot), kind="windows")
        if slot % 2:
            version = version._replace(since=self._versions[number - 1])
            order = dataclasses.replace(order, is_finite=True)
        leaf = self._leaf_of(version, order, last_epoch)

        label = task_label(leaf.task, leaf.data.split)
        for other in self._in_use.values():
            if other.schema.spec != leaf.schema.spec:
                raise TextmixError(
                    f"{label}the versions of its cache have different fields, so one cannot "
                    "follow the other. Add the new one as a task of its own."
                )
            if (other.span_edits is None) != (leaf.span_edits is None):
                raise TextmixError(f"{label}its versions cannot be read in the same way.")
        self._in_use[slot] = leaf
        return leaf

    def any_of(self, slot: int) -> TaskLeaf:
        """Returns a leaf that knows a slot's places."""
        return self._in_use.get(slot) or self.of_slot(slot, self.last_epoch)

    def _joined(self, lane: ShardInfo, plan_of: Callable[[int, int | None], Plan]) -> Plan:
        stream = _Succession(self, lane.num_shards, plan_of)
        return dataclasses.replace(
            plan_of(2 * self._joins, self.last_epoch),
            start=functools.partial(stream.open, self._joins, self.last_epoch),
            steps=(),
            remote=None,
            locate=self.locate,
        )

    def examples(self, lane: ShardInfo) -> Plan:
        @functools.cache
        def plan_of(slot: int, last_epoch: int | None) -> Plan:
            return self.of_slot(slot, last_epoch).examples(lane)

        return self._joined(lane, plan_of)

    def places(self, lane: ShardInfo, lengths_only: bool) -> tuple[Plan, TokenStore]:
        stores: dict[int, TokenStore] = {}

        @functools.cache
        def plan_of(slot: int, last_epoch: int | None) -> Plan:
            plan, stores[slot] = self.of_slot(slot, last_epoch).places(lane, lengths_only)
            return plan

        plan = self._joined(lane, plan_of)
        return plan, _Stores(stores[2 * self._joins], stores.__getitem__)

    def with_ids(self) -> VersionedLeaf:
        def leaf_of(version: CacheVersion, order: Order, last_epoch: int | None) -> TaskLeaf:
            return self._leaf_of(version, order, last_epoch).with_ids()

        return VersionedLeaf(leaf_of, self._versions, self._order, self.last_epoch)

    def locate(self, place: int) -> Location | None:
        slot, row = divmod(place, 1 << _PLACE_BITS)
        return self.any_of(slot).locate(row)

    def row_length(self) -> int | None:
        return self._newest.row_length()

    def size(self) -> int | None:
        return self._newest.size()

    def fingerprints(self) -> Fingerprints:
        """The run's log names the later versions, so these stay those of the first."""
        first = self._versions[0]
        newest = self._newest.fingerprints().tasks[self.task]
        of_first = dataclasses.replace(newest, version=first.name, data=first.identity)
        return Fingerprints({self.task: of_first})
