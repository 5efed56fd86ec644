"""A reader gives one task's examples in order: pieces first, and tokens on request.

It gives them as a chain of links, each with one block of examples. A link never changes, and it
remembers the link that follows it. So whoever holds a link can read on from there any number of
times, and the examples are freed when nobody holds a link before them.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from absl import logging

from textmix.core import pieces
from textmix.core.blocks import EPOCH, PLACE, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.streams import State, Stream
from textmix.readers.caps import Passes
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import EmptyStreak, Plan


class Bookmark(NamedTuple):
    """A state of a task's plan, and the number of the example that the plan gives from there."""

    state: State = None
    number: int = 0


class Examples(Protocol):
    """The values of a link's examples. An index counts from the link's first example."""

    def copier(self, key: str, indices: np.ndarray) -> pieces.Copier:
        """Returns what copies parts of one feature of some examples."""


@dataclasses.dataclass(eq=False)
class Link:
    """Consecutive examples of a task.

    Attributes:
      before, after: Where the plan gives these examples, and where it gives the next.
      pieces: One for each example. See `core.pieces`.
      examples: Their values.
      carried: The counts that came after the last example, and so belong to the next.
      skipped: For each example, how many of its first tokens its piece leaves out, if any does.
      is_last: Whether the task ends here.
      only_counts: Whether it ends the task. Its one piece is then marked as dropped, and holds what
        was counted after the last example, so that those counts reach the statistics too.
      streak: What the task has dropped since it last gave an example.
    """

    before: Bookmark
    after: Bookmark
    pieces: np.ndarray
    examples: Any = None
    carried: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(len(Count), np.int64))
    is_last: bool = False
    only_counts: bool = False
    streak: EmptyStreak = EmptyStreak()
    skipped: np.ndarray | None = None
    following: Link | None = None


class SpareToken(enum.Enum):
    """What becomes of a stored row that is one token longer than a row, such as 2,049 for 2,048."""

    SPLIT = "It is split like a document, which leaves a segment of one token."
    CUT = "Its last token is cut."
    AS_INPUT = "Its first token is no target, and only the input before the second."


@dataclasses.dataclass(frozen=True)
class Fit:
    """Which examples may go into a row.

    Attributes:
      room: The length of each packed feature. It is empty if the examples are given whole.
      counted: The features whose tokens count, for rates and statistics.
      overflow: "drop" or "error" if an example that is longer than a row meets that.
      drops_empty: Whether an example with no tokens is dropped.
      drops_lossless: Whether an example is dropped if cutting it has left it no loss.
      spare_token: What becomes of an example that is one token longer than a row.
    """

    room: dict[str, int] = dataclasses.field(default_factory=dict)
    counted: Sequence[str] = ()
    overflow: str | None = None
    drops_empty: bool = False
    drops_lossless: bool = False
    spare_token: SpareToken = SpareToken.SPLIT


class Reader(abc.ABC):
    """Reads one task for one lane. Any thread may call it.

    Args:
      fit: Which of their examples may go into a row.
      excluded: The documents that are passed over.
      partial_passes: The task's passes, if some give only a share of the documents.
    """

    def __init__(
        self, fit: Fit, excluded: Exclusions | None = None, partial_passes: Passes | None = None
    ):
        self._fit = fit
        self._excluded = excluded
        self._partial_passes = partial_passes
        self._lock = threading.Lock()
        self._stream: Stream | None = None
        self._newest: Link | None = None  # The link after which that stream is.
        self._has_warned_of_lossless = False

    @property
    @abc.abstractmethod
    def plan(self) -> Plan:
        """Gives the blocks. It is made at the task's first draw."""

    @abc.abstractmethod
    def _measure(self, block: Block, table: np.ndarray) -> tuple[Examples, dict[str, np.ndarray]]:
        """Returns a block's examples as rows take them, and each feature's lengths.

        It writes to the table of their pieces what it cuts and drops, and their documents.
        """

    def origin(self, bookmark: Bookmark) -> Link:
        """Returns an empty link, after which come the examples from a bookmark on."""
        return Link(bookmark, bookmark, self._table(bookmark.number, 0))

    def after(self, link: Link) -> Link:
        """Returns the link that follows one. After an error it may be asked again."""
        if link.following is not None:
            return link.following

        with self._lock:
            if link.following is None:
                stream = self._stream if self._newest is link else None
                self._newest = None
                self._stream = stream or self.plan.open(link.after.state)
                link.following = self._read(link, self._stream)
                self._newest = link.following
            return link.following

    def _table(self, first: int, count: int) -> np.ndarray:
        table = np.zeros((count, pieces.SIZE + len(self._fit.room)), np.int64)
        table[:, pieces.NUMBER] = np.arange(first, first + count)
        return table

    def _read(self, previous: Link, stream: Stream) -> Link:
        before = previous.after
        carried = previous.carried.copy()
        for block, state in stream:
            owners, _, kinds, amounts = block.tally.T
            is_late = owners >= len(block)
            if len(block):
                break
            if not len(block.tally) and not carried.any():
                before = Bookmark(state, before.number)
            np.add.at(carried, kinds, amounts)
        else:
            table = self._table(before.number, 1)
            table[:, pieces.DROPPED] = 1
            table[:, pieces.NOTES : pieces.SIZE] = carried
            after = Bookmark(before.state, before.number + 1)
            return Link(before, after, table, is_last=True, only_counts=True)

        table = self._table(before.number, len(block))
        table[:, pieces.PLACE] = block.meta[:, PLACE]
        table[:, pieces.EPOCH] = block.meta[:, EPOCH]
        table[0, pieces.NOTES : pieces.SIZE] = carried
        cells = owners * table.shape[1] + pieces.NOTES + kinds
        np.add.at(table.reshape(-1), cells[~is_late], amounts[~is_late])
        carried = np.zeros(len(Count), np.int64)
        np.add.at(carried, kinds[is_late], amounts[is_late])

        examples, lengths = self._measure(block, table)
        skipped = self._without_spare_token(table, lengths)
        self._fit_to_rows(table, lengths)

        streak = EmptyStreak()
        if table[:, pieces.DROPPED].all():
            streak = previous.streak.after(table[:, pieces.NOTES : pieces.SIZE].sum(axis=0))
            streak.check(self.plan)
        after = Bookmark(state, before.number + len(block))
        return Link(before, after, table, examples, carried, streak=streak, skipped=skipped)

    def _without_spare_token(
        self, table: np.ndarray, lengths: dict[str, np.ndarray]
    ) -> np.ndarray | None:
        """Shortens the examples that are one token too long. Returns `Link.skipped`."""
        if self._fit.spare_token is SpareToken.SPLIT:
            return None
        ((key, room),) = self._fit.room.items()
        spare = (lengths[key] == room + 1).astype(np.int64)
        lengths[key] = lengths[key] - spare
        if self._fit.spare_token is SpareToken.AS_INPUT:
            return spare
        table[:, pieces.NOTES + Count.TOKENS_CUT] += spare
        return None

    def _fit_to_rows(self, table: np.ndarray, lengths: dict[str, np.ndarray]) -> None:
        """Enters the examples' sizes, and drops those that no row may take."""
        fit = self._fit
        for column, key in enumerate(fit.room, pieces.SIZE):
            table[:, column] = lengths[key]
        table[:, pieces.TOKENS] = sum(lengths[key] for key in fit.counted)

        drop(table, table[:, pieces.PLACE] < 0, Count.EXCLUDED)  # A newer version lacks these.
        if self._partial_passes is not None:
            passes = table[:, pieces.EPOCH]
            _pass_over(table, self._partial_passes.leave_out(passes, table[:, pieces.DOCUMENT]))
        if self._excluded is not None:
            drop(table, self._excluded.holds(table[:, pieces.DOCUMENT]), Count.EXCLUDED)
        for key, room in fit.room.items():
            if fit.overflow == "drop":
                drop(table, lengths[key] > room, Count.OVERLONG)
            elif fit.overflow == "error":
                self._refuse_long(table, key, lengths[key])
        if fit.drops_empty:
            drop(table, table[:, pieces.TOKENS] == 0, Count.FILTERED)

        is_lossless = table[:, pieces.NOTES + Count.WITHOUT_LOSS] > 0
        if is_lossless.any() and not self._has_warned_of_lossless:
            self._warn_of_lossless(table[is_lossless, pieces.PLACE], len(table))
        if fit.drops_lossless:
            is_cut = table[:, pieces.NOTES + Count.TOKENS_CUT] > 0
            drop(table, is_cut & is_lossless, Count.OVERLONG)

    def _warn_of_lossless(self, places: np.ndarray, total: int) -> None:
        self._has_warned_of_lossless = True
        logging.warning(
            "%sthe example has no answer, or its prompt fills the row. Of %d examples that were "
            "read together, %d have no loss. Filter them out, or raise the length. Loader.stats() "
            "counts them, as dropped if they were cut.",
            self.plan.where(places[0]),
            total,
            len(places),
        )

    def _refuse_long(self, table: np.ndarray, key: str, lengths: np.ndarray) -> None:
        room = self._fit.room[key]
        too_long = np.flatnonzero((lengths > room) & (table[:, pieces.DROPPED] == 0))
        if len(too_long):
            example = too_long[0]
            raise TextmixError(
                f"{self.plan.where(table[example, pieces.PLACE])}{key!r} has "
                f"{lengths[example]} tokens, but a row holds {room}. Raise the length, or choose "
                "another Packing(overflow=...)."
            )


def _pass_over(table: np.ndarray, chosen: np.ndarray) -> None:
    """Marks some examples as no part of their epoch, which counts as neither read nor lost."""
    table[chosen, pieces.DROPPED] = 1
    for kind in (Count.READ, Count.TOKENS_CUT, Count.WITHOUT_LOSS, Count.SPLIT_OFF):
        table[chosen, pieces.NOTES + kind] = 0


def drop(table: np.ndarray, chosen: np.ndarray, reason: Count) -> None:
    """Marks some examples as dropped, and counts each under its first reason."""
    if chosen.any():
        examples = np.flatnonzero(chosen & (table[:, pieces.DROPPED] == 0))
        table[examples, pieces.DROPPED] = 1
        table[examples, pieces.NOTES + reason] += 1
        table[examples, pieces.NOTES + Count.WITHOUT_LOSS] = 0
