"""Goes on from one version of a task's cache to the next, in mid-run.

A version joins when a lane has drawn `a b` of its first epoch `a b c d e f`, and adds `X Y`:

    a b        c d X e f Y        then whole epochs of the new version
    "old"      "both"             "new"

In a later epoch the added examples come first, because all others are repeats. What stands before
a join is itself such a stream, with one version fewer.

A place says which plan gave its example: the bits from `_PLACE_BITS` on are 0 for the first
version, 2n - 1 for what version n added, and 2n for all of version n.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from textmix.cache.read import tokens
from textmix.core import blocks, seeds, streams
from textmix.core.blocks import EPOCH, PLACE, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.streams import Cursor, State, Stream
from textmix.readers.indexed import Index
from textmix.readers.plans import Plan
from textmix.readers.requests import Pin, ReadRequest
from textmix.readers.stores import Located, TokenStore

_PLACE_BITS = 44
_BLOCK_ROWS = 1024


class Built(Protocol):
    """A `TaskPlan`."""

    @property
    def plan(self) -> Plan: ...
    @property
    def index(self) -> Index | None: ...
    @property
    def size(self) -> Callable[[], int | None]: ...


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


class _Versions:
    """The plans of a task's versions, for one lane. Each is made when it is first needed."""

    def __init__(self, build: Callable[[ReadRequest], Built], request: ReadRequest, task: str):
        self._build = build
        self._request = request
        self._task = task
        self._pins: Sequence[Pin] = (request.caches or {})[task]
        self._in_use: dict[int, Built] = {}
        self.joins = len(self._pins) - 1
        self.lanes = request.shard.num_shards
        self.last_epoch = request.last_epoch
        self.built = functools.cache(self._made)

    def _made(self, slot: int, epochs: int | None) -> Built:
        number = (slot + 1) // 2
        pin = self._pins[number]
        request = dataclasses.replace(self._request, max_epochs=epochs)
        if slot:  # Otherwise each version's first epoch would have the same draws.
            request = dataclasses.replace(request, seed=seeds.derive(request.seed, "version", slot))
            request = request.ordered(version=streams.ORDER_VERSION.get())
        if slot % 2:
            pin = pin._replace(since=self._pins[number - 1])
            request = dataclasses.replace(request, epochs=1)
        built = self._build(dataclasses.replace(request, caches={self._task: [pin]}))

        for other in self._in_use.values():
            if other.plan.schema.spec != built.plan.schema.spec:
                raise TextmixError(
                    f"{built.plan.label}the versions of its cache have different fields, so one "
                    "cannot follow the other. Add the new one as a task of its own."
                )
        self._in_use[slot] = built
        return built

    def any_of(self, slot: int) -> Built:
        """Returns a plan that knows a slot's places."""
        return self._in_use.get(slot) or self.built(slot, self.last_epoch)

    def locate(self, task: int, place: int) -> Any:
        slot, row = divmod(int(place), 1 << _PLACE_BITS)
        locate = self.any_of(slot).plan.locate
        return locate(task, row) if locate else None

    def store(self, slot: int) -> TokenStore:
        return _index_of(self.any_of(slot)).store


def _index_of(built: Built) -> Index:
    if built.index is None:
        raise TextmixError(f"{built.plan.label}its versions cannot be read in the same way.")
    return built.index


class _Succession:
    """The stream through all versions. `plan_of` chooses their examples, or only their places."""

    def __init__(self, versions: _Versions, plan_of: Callable[[Built], Plan]):
        self._versions = versions
        self._plan_of = plan_of

    def _slot(self, slot: int, first_epoch: int, epochs: int | None, state: State) -> Stream:
        for block, after in self._plan_of(self._versions.built(slot, epochs)).open(state):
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
            old_rows = self._versions.any_of(2 * joins - 2).size() or 0
            old_share = max(old_rows - state["drawn"] * self._versions.lanes, 0)
        added_share = self._versions.built(2 * joins - 1, 1).size() or 1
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

    def __init__(self, versions: _Versions, is_remote: bool):
        self.is_remote = is_remote
        self._versions = versions

    def _by_slot(self, places: np.ndarray) -> Iterator[tuple[TokenStore, np.ndarray, np.ndarray]]:
        """Yields each store that has some of these places, which ones, and their rows in it."""
        slots = places >> _PLACE_BITS
        for slot in np.flatnonzero(np.bincount(slots)).tolist():
            chosen = np.flatnonzero(slots == slot)
            yield self._versions.store(slot), chosen, places[chosen] - (slot << _PLACE_BITS)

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


def through_versions(build: Callable[[ReadRequest], Any], request: ReadRequest, task: str) -> Any:
    """Returns the `TaskPlan` of a task whose cache has had several versions in this run."""
    versions = _Versions(build, request, task)
    newest = versions.built(2 * versions.joins, versions.last_epoch)
    first_pin = (request.caches or {})[task][0]

    def joined(plan_of: Callable[[Built], Plan]) -> Plan:
        stream = _Succession(versions, plan_of)
        start = functools.partial(stream.open, versions.joins, versions.last_epoch)
        changes = {"start": start, "steps": (), "remote": None, "locate": versions.locate}
        return dataclasses.replace(plan_of(newest), **changes)  # type: ignore[arg-type]

    # The run's log names the later versions, so its fingerprints stay those of the first.
    plan = joined(lambda built: built.plan)
    fingerprints = dict(plan.fingerprints)
    fingerprints[f"version of {task}"] = lambda: first_pin.version
    fingerprints[f"data of {task}"] = lambda: first_pin.identity
    index = newest.index and dataclasses.replace(
        newest.index,
        places=joined(lambda built: _index_of(built).places),
        store=_Stores(versions, newest.index.store.is_remote),
    )
    plan = dataclasses.replace(plan, fingerprints=fingerprints)
    return dataclasses.replace(newest, plan=plan, index=index)  # type: ignore[type-var]
