"""The versions of a cache that a run took in under format 3, where each wrapped the stream before.

It reads those bookmarks, and makes those steps again. A version that adds `X Y` has joined when a
lane had drawn `a b` of its first epoch `a b c d e f`:

    a b        c d X e f Y        then whole epochs of the new version
    "old"      "both"             "new"

In a later epoch the added examples come first. What stands before a join is itself such a stream.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core import blocks
from textmix.core.blocks import Block
from textmix.core.streams import Cursor, State, Stream

_BLOCK_ROWS = 1024

# Takes a part, its first epoch, its number of epochs, and a state. Part 2n is all of version n,
# and part 2n - 1 is what that version added.
PartOpener = Callable[[int, int, int | None, State], Stream]


def upgraded_log(log: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Format 3 listed all versions so far in each change, and the epochs of the last apart."""
    counts: dict[str, int] = {}
    upgraded = [dict(change) for change in log]
    for change in (change for change in upgraded if "joins" in change):
        epochs = change.pop("join_epochs", {})
        joins = {}
        for task, versions in change["joins"].items():
            if len(versions) > counts.get(task, 0):
                name, identity = versions[-1]
                own = {queue: epochs[queue] for queue in epochs if queue.partition(" (")[0] == task}
                joins[task] = {"version": name, "data": identity, "epochs": own, "is_nested": True}
            counts[task] = len(versions)
        change["joins"] = joins
    return upgraded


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


class NestedVersions:
    """One lane's stream. `size_of` gives a part's number of rows."""

    def __init__(self, open_part: PartOpener, size_of: Callable[[int], int], lanes: int):
        self._open_part = open_part
        self._size_of = size_of
        self._lanes = lanes

    def open(self, joins: int, last_epoch: int | None, state: State) -> Stream:
        """Yields the stream with so many joins, up to the end of an epoch."""
        if joins == 0:
            yield from self._open_part(0, 0, last_epoch, state)
            return

        state = state or joining(None, replayed=0, drawn=0, epoch=0)
        if state["stage"] == "old":
            state = yield from self._old(joins, last_epoch, state)
        if state["stage"] == "both":
            state = yield from self._both(joins, last_epoch, state)

        epoch = state["epoch"]
        if last_epoch is None or epoch < last_epoch:
            epochs = last_epoch and last_epoch - epoch
            for block, after in self._open_part(2 * joins, epoch, epochs, state["new"]):
                yield block, state | {"new": after}

    def _added(self, joins: int, epoch: int, state: State) -> Cursor:
        return Cursor(functools.partial(self._open_part, 2 * joins - 1, epoch, 1), state)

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
            old_rows = self._size_of(2 * joins - 2)
            old_share = max(old_rows - state["drawn"] * self._lanes, 0)
        added_share = self._size_of(2 * joins - 1) or 1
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
