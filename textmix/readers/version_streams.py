"""One lane's stream through the versions of a cache. They stand side by side, however many.

A version that adds `X Y` joins when the lane has drawn `a b` of its first epoch `a b c d e f`, and
later one joins that adds `Z`:

    whole epochs      a b c d   e   f     | then those of the newest version
    second version           X        Y
    third version                 Z

Each example has a time, by which they are merged. That of the n-th example of the first epoch is n,
and a version's additions are spread evenly over what is left of it. Examples of later epochs are
repeats, so all additions come before them.

A version joins at an example's number, and so leaves alone all that the lane has drawn.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from textmix.core import blocks
from textmix.core.blocks import EPOCH, PLACE, Block
from textmix.core.streams import Cursor, State, Stream
from textmix.readers.reader import Bookmark


class Parts(Protocol):
    """A lane's examples of each version. Versions count from 0."""

    def whole(self, version: int, first_epoch: int, last_epoch: int | None, state: State) -> Stream:
        """Yields all of a version, in each of some epochs."""

    def added(self, version: int, state: State) -> Stream:
        """Yields once what a version has added."""

    def whole_size(self) -> int:
        """Returns the number of records in the first epoch, on all lanes."""

    def added_size(self, version: int) -> int:
        """Returns the number of records that a version has added, on all lanes."""


def _as_own(state: State, number: int) -> dict[str, Any]:
    """Until a version joins, a bookmark is that of the first version's own plan."""
    if isinstance(state, dict) and "additions" in state:
        return state
    return {
        "number": number,
        "time": number,
        "whole": [0, [state, 0]],
        "additions": [],
        "joined": 0,
        "due": {},
    }


def joining(bookmark: Bookmark, version: int, drawn: int) -> Bookmark:
    """Returns a lane's bookmark once a version is to join after so many examples."""
    state = _as_own(bookmark.state, bookmark.number)
    return bookmark._replace(state=state | {"due": state["due"] | {str(version): drawn}})


@dataclasses.dataclass
class _Addition:
    """The n-th of a version's added examples has the time `start + (n + 0.5) * spacing`."""

    version: int
    start: int
    spacing: float
    given: int
    cursor: Cursor

    def state(self) -> State:
        return [self.version, self.start, self.spacing, self.given, self.cursor.state]

    def times(self, count: int) -> np.ndarray:
        return self.start + (np.arange(self.given, self.given + count) + 0.5) * self.spacing


class VersionStream:
    """Iterates over blocks, each with the state after it.

    Args:
      parts: The examples.
      epochs: For each version, the epoch in which it joined. Its whole epochs come after that.
      first: The version with whose whole epochs the stream starts.
      last_epoch: The task's cap, if it has one.
      block_rows: About how many examples are merged at a time.
      state: Where to start. A version of which it knows nothing joins before the first example.
    """

    def __init__(
        self,
        parts: Parts,
        epochs: Sequence[int],
        first: int,
        last_epoch: int | None,
        block_rows: int,
        state: State,
    ):
        self._parts = parts
        self._epochs = epochs
        self._first = first
        self._last_epoch = last_epoch
        self._block_rows = block_rows

        state = _as_own(state, 0)
        self._number: int = state["number"]
        self._time: int = state["time"]
        self._joined: int = max(state["joined"], first)
        self._due: dict[str, int] = state["due"]
        self._additions = [self._addition(*addition) for addition in state["additions"]]
        version, cursor_state = state["whole"]
        self._open_whole(max(version, first), cursor_state)

    def _state(self) -> State:
        return {
            "number": self._number,
            "time": self._time,
            "whole": [self._whole_version, self._whole.state],
            "additions": [addition.state() for addition in self._additions],
            "joined": self._joined,
            "due": {version: n for version, n in self._due.items() if int(version) > self._joined},
        }

    def _addition(
        self, version: int, start: int, spacing: float, given: int = 0, state: State = None
    ) -> _Addition:
        cursor = Cursor(functools.partial(self._parts.added, version), state)
        return _Addition(version, start, spacing, given, cursor)

    def _whole_epochs(self, version: int) -> tuple[int, int | None]:
        """Returns the first epoch that reads all of a version, and the end of those."""
        start = 0 if version == self._first else self._epochs[version] + 1
        ends = [self._last_epoch] + [epoch + 1 for epoch in self._epochs[version + 1 :]]
        return start, min(filter(None, ends), default=None)

    def _has_whole_epochs(self, version: int) -> bool:
        start, end = self._whole_epochs(version)
        return end is None or start < end

    def _open_whole(self, version: int, state: State) -> None:
        def opener(state: State) -> Stream:
            if self._has_whole_epochs(version):
                yield from self._parts.whole(version, *self._whole_epochs(version), state)

        self._whole_version = version
        self._whole = Cursor(opener, state)

    def _close_ended(self) -> list[Block]:
        """Lets go of the parts that have ended. Returns what was counted after their examples."""
        endings = []
        for addition in list(self._additions):
            if not addition.cursor.ready():
                endings += [block for block, _ in addition.cursor.ending()]
                self._additions.remove(addition)

        while not self._whole.ready():
            endings += [block for block, _ in self._whole.ending()]
            later = range(self._whole_version + 1, len(self._epochs))
            following = next(filter(self._has_whole_epochs, later), None)
            if following is None:
                break
            self._open_whole(following, None)
        return endings

    def _until_next_join(self) -> float:
        if self._joined + 1 == len(self._epochs):
            return math.inf
        return self._due.get(str(self._joined + 1), 0) - self._number

    def _is_in_first_epoch(self) -> bool:
        return bool(self._whole.ready()) and self._whole.peek(1).meta[0, EPOCH] == 0

    def _join(self, lanes: int) -> Block | None:
        """Lets the next version join.

        If a lower cap has ended the task before examples that were drawn, it returns dropped
        examples that take their numbers.
        """
        missing = int(max(self._until_next_join(), 0))
        self._joined += 1
        size = self._parts.added_size(self._joined)
        if not size:
            return None

        left = self._parts.whole_size() - self._time * lanes if self._is_in_first_epoch() else 0
        addition = self._addition(self._joined, self._time, max(left, 1) / size)
        if not addition.cursor.ready():
            return None
        self._additions.append(addition)
        if not missing:
            return None

        example = addition.cursor.peek(1)
        stand_ins = blocks.concatenate([Block(example.data, example.meta.copy())] * missing)
        places = stand_ins.meta[:, PLACE]
        stand_ins.meta[:, PLACE] = np.minimum(places, ~places)
        return stand_ins

    def _take_whole(self, count: int) -> Block:
        self._time += count
        return self._whole.take(count)

    def _merged(self, most: int) -> Block:
        """Takes examples in the order of their times, until one part has no more at hand."""
        takes_whole = self._is_in_first_epoch()
        span = most / (takes_whole + sum(1 / addition.spacing for addition in self._additions))
        times = []
        for addition in self._additions:
            wanted = int(span / addition.spacing) + 2
            times.append(addition.times(min(wanted, addition.cursor.ready(wanted))))
        if takes_whole:
            epochs = self._whole.peek(int(span) + 2).meta[:, EPOCH]
            times.append(self._time + np.flatnonzero(epochs == 0))

        owners = np.repeat(np.arange(len(times)), list(map(len, times)))
        order = np.argsort(np.concatenate(times), kind="stable")
        is_last_at_hand = np.append(owners[1:] != owners[:-1], True)
        order = order[: min(int(np.argmax(is_last_at_hand[order])) + 1, most)]
        counts = np.bincount(owners[order], minlength=len(times)).tolist()

        taken = []
        for addition, count in zip(self._additions, counts, strict=False):
            if count:
                addition.given += count
                taken.append(addition.cursor.take(count))
        if takes_whole and counts[-1]:
            taken.append(self._take_whole(counts[-1]))
        return blocks.concatenate(taken, np.searchsorted(np.sort(order), order))

    def blocks(self, lanes: int) -> Stream:
        if endings := self._close_ended():
            yield blocks.concatenate(endings), self._state()

        while True:
            room = self._until_next_join()
            has_examples = self._additions or self._whole.ready()
            if room == math.inf and not has_examples:
                return

            if room <= 0 or not has_examples:
                block = self._join(lanes)
            elif self._additions:
                block = self._merged(int(min(self._block_rows, room)))
            else:
                block = self._take_whole(int(min(self._whole.ready(), room)))
            if block is not None:
                self._number += len(block)
                yield blocks.concatenate([block, *self._close_ended()]), self._state()
