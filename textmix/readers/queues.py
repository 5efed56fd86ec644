"""A queue holds the pieces of one task that the schedule has not drawn yet.

What a task has given is saved as a `Progress`. Here examples 0 to 4 have been drawn. Example 2
waits for a row, and so do the tokens 6 to 10 of example 4:

    Progress(bookmark, next=5, waiting=[2], parts=[[4, 6, 10]])

A queue made from it has the pieces 2, 4[6:10], 5, 6 and so on.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from textmix.core import pieces
from textmix.readers.reader import Bookmark, Link, Reader


@dataclasses.dataclass(frozen=True)
class Progress:
    """Which of a task's examples a lane has given.

    Attributes:
      bookmark: From there the task gives every example that is still needed.
      next: No example from this number on has been drawn.
      waiting: The earlier examples that are in no row yet, in order.
      parts: The same for earlier examples of which some is given, as (number, start, stop).
      end: If the task has ended, the number that another example would have had, and then the
        counts that were given with the end. A higher cap or a newer cache may bring that example.
    """

    bookmark: Bookmark = Bookmark()
    next: int = 0
    waiting: Sequence[int] = ()
    parts: Sequence[Sequence[int]] = ()
    end: Sequence[int] = ()

    @property
    def oldest(self) -> int:
        """The number of the first example that is not wholly given."""
        return min([self.next, *self.waiting[:1], *(part[0] for part in self.parts[:1])])

    @property
    def drawn_since_bookmark(self) -> int:
        return self.next - self.bookmark.number

    def left_of(self, link: Link) -> np.ndarray:
        """Returns the pieces of a link that are not given."""
        first = link.before.number
        held = range(first, link.after.number)
        table = link.pieces
        if link.only_counts and first < self.next:  # A lower cap ends it among drawn examples.
            return table[:0]
        if self.end and self.end[0] in held:
            if link.only_counts:
                return table[:0]
            table = _without_counts(table, self.end[0] - first, self.end[1:])
        if first >= self.next:
            return table

        undrawn = table[self.next - first :]
        drawn = [table[number - first] for number in self.waiting if number in held]
        for number, start, stop in self.parts:
            # A release that corrects an example may shorten it, as by taking off a second EOS.
            if number in held and start < (size := table[number - first, pieces.SIZE]):
                drawn.append(_narrowed(table[number - first], start, min(stop, size)))
        if not drawn:
            return undrawn
        drawn.sort(key=lambda piece: piece[pieces.NUMBER])
        return np.concatenate([drawn, undrawn])


def _without_counts(table: np.ndarray, index: int, counts: Sequence[int]) -> np.ndarray:
    """Returns some pieces, of which one has less to count."""
    table = table.copy()
    notes = table[index, pieces.NOTES : pieces.NOTES + len(counts)]
    notes -= np.minimum(notes, counts)
    return table


def _narrowed(piece: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Returns the tokens `start:stop` of a piece that has one feature."""
    part = piece.copy()
    part[pieces.OFFSET] += start
    part[pieces.REST] += piece[pieces.SIZE] - stop
    part[pieces.SIZE] = part[pieces.TOKENS] = stop - start
    return part


def _ranges(table: np.ndarray) -> tuple[list[int], list[list[int]]]:
    """Returns the whole examples among some pieces in order, and the parts of the others."""
    if not len(table):
        return [], []

    is_whole = (table[:, pieces.OFFSET] == 0) & (table[:, pieces.REST] == 0)
    whole = table[is_whole, pieces.NUMBER].tolist()

    parts: list[list[int]] = []
    described = table[~is_whole][:, [pieces.NUMBER, pieces.OFFSET, pieces.TOKENS, pieces.REST]]
    for number, start, size, rest in described.tolist():
        if parts and parts[-1][0] == number and parts[-1][2] == start:
            parts[-1][2] += size
        else:
            parts.append([number, start, start + size])
        if parts[-1][1] == 0 and rest == 0:
            whole.append(parts.pop()[0])
    return sorted(whole), parts


@dataclasses.dataclass(frozen=True, eq=False)
class Queue:
    """It never changes. Drawing from it, or reading more, makes a new one.

    Attributes:
      reader: Gives more pieces.
      resumed: The progress from which the queue was made.
      links: Those that hold a piece which is not given, and the one before them.
      pieces: Those of the last link that are not drawn.
      taken: How many tokens of the first of them are drawn.
    """

    reader: Reader
    resumed: Progress
    links: tuple[Link, ...]
    pieces: np.ndarray
    taken: int = 0

    @classmethod
    def resume(cls, reader: Reader, progress: Progress) -> Queue:
        """Returns the queue at some progress. It reads nothing yet."""
        link = reader.origin(progress.bookmark)
        return cls(reader, progress, (link,), link.pieces)

    def rewound(self, progress: Progress) -> Queue:
        """Like `resume`, for this queue's own progress. No example has to be read again."""
        kept = len(self.links) - len(self._links_from(progress.oldest)) + 1
        links = self.links[:kept]
        return Queue(self.reader, progress, links, progress.left_of(links[-1]))

    @property
    def has_ended(self) -> bool:
        """Whether no pieces come after `pieces`."""
        return self.links[-1].is_last

    def refilled(self) -> Queue:
        """Returns the queue with the next link's pieces, once all its own are drawn."""
        link = self.reader.after(self.links[-1])
        return Queue(self.reader, self.resumed, (*self.links, link), self.resumed.left_of(link))

    def after(self, drawn: int, taken: int) -> Queue:
        """Returns the queue without its first pieces, and without some tokens of the next."""
        return Queue(self.reader, self.resumed, self.links, self.pieces[drawn:], taken)

    def _head(self) -> int:
        """Returns the number of the first example that is not wholly drawn, or one before it."""
        if len(self.pieces):
            return int(self.pieces[0, pieces.NUMBER])
        return self.links[-1].after.number

    def _links_from(self, oldest: int) -> tuple[Link, ...]:
        """Starts before an example, because the counts between two examples belong to the later."""
        needless = sum(link.before.number < oldest for link in self.links[1:])
        return self.links[needless:]

    def released(self, oldest_in_pool: int) -> Queue:
        """Returns the queue without the links whose examples are all given."""
        if len(self.links) == 1:
            return self
        links = self._links_from(min(oldest_in_pool, self._head()))
        return Queue(self.reader, self.resumed, links, self.pieces, self.taken)

    def progress(self, pooled: np.ndarray) -> Progress:
        """Returns what is given, if `pooled` are the pieces that are drawn and have no row."""
        undrawn = self.pieces
        following = max(self.resumed.next, self._head() + (self.taken > 0))
        undrawn = undrawn[: np.searchsorted(undrawn[:, pieces.NUMBER], following)].copy()
        if self.taken:
            undrawn[0] = _narrowed(undrawn[0], self.taken, undrawn[0, pieces.SIZE])
        waiting, parts = _ranges(np.vstack([pooled, undrawn]))

        # What waited at the resume, and still lies ahead.
        last = self.links[-1]
        unread = last.before.number if last.only_counts else last.after.number
        waiting += [number for number in self.resumed.waiting if number >= unread]
        parts += [list(part) for part in self.resumed.parts if part[0] >= unread]

        end = self.resumed.end
        if last.only_counts and following == last.after.number > self.resumed.next:
            following -= 1
            if following in waiting:
                waiting.remove(following)
            elif following not in end[:1]:
                end = [following, *last.pieces[0, pieces.NOTES : pieces.SIZE].tolist()]

        progress = Progress(Bookmark(), following, waiting, parts, end)
        bookmark = self._links_from(progress.oldest)[0].before
        return dataclasses.replace(progress, bookmark=bookmark)

    def holders(self, numbers: np.ndarray, start: int, stop: int) -> Iterator[tuple[Link, slice]]:
        """Yields each link that holds some of the sorted `numbers[start:stop]`, and which."""
        link = self.links[0]
        while start < stop:
            end = stop
            if numbers[stop - 1] >= link.after.number:
                end = bisect.bisect_left(numbers, link.after.number, start, stop)
            if end > start:
                yield link, slice(start, end)
            start = end
            link = link.following  # type: ignore[assignment]
