"""Streams of blocks that can be resumed, and the cursor that reads them by the example."""

import atexit
import collections
import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from textmix.core import blocks, columns
from textmix.core.blocks import Block

State = Any  # Plain JSON data, never changed once made. None is the start.
Stream = Iterator[tuple[Block, State]]  # Each block comes with the state after it.
Opener = Callable[[State], Stream]

STATE_VERSION = 4  # Goes up when a saved state would mean other data than it did.

# These two set the speed and the memory of a pipeline. They never change a result.
BLOCK_ROWS = 16384
BLOCK_BYTES = 2 << 20
_FIRST_ROWS = 512  # Blocks start small, for a quick first batch.
MAX_JOINED = 32  # The most blocks that are joined into one, as short ones come slowly.


_LIVE: weakref.WeakSet[Generator] = weakref.WeakSet()


def closed_at_exit(stream: Stream) -> Stream:
    """Has a stream closed while the modules that its handlers name still exist."""
    if isinstance(stream, Generator):
        _LIVE.add(stream)
    return stream


@atexit.register
def _close_streams() -> None:
    for stream in list(_LIVE):
        with contextlib.suppress(ValueError):  # Another thread is inside it.
            stream.close()


@dataclasses.dataclass
class _Held:
    block: Block  # What is left of a block.
    before: State  # The state from which the stream gives that block.
    after: State
    taken: int


class Cursor:
    """Takes any number of examples from a stream, and knows the state after the last one."""

    def __init__(self, opener: Opener, state: State = None):
        self.state: State = state
        self._opener = opener
        self._before: State = state[0] if state else None
        self._skip: int = state[1] if state else 0
        self._stream: Stream | None = None
        self._held: collections.deque[_Held] = collections.deque()
        self._rows = 0

    def _pull(self) -> bool:
        if self._stream is None:
            self._stream = self._opener(self._before)
        if (item := next(self._stream, None)) is None:
            return False
        held = _Held(item[0], self._before, item[1], min(self._skip, len(item[0])))
        if self._skip:
            spent = self._skip > len(held.block)
            self._skip -= held.taken
            held.block = held.block.split(held.taken)[1]
            if spent:
                held.block = dataclasses.replace(held.block, tally=blocks.NO_TALLY)
        self._before = item[1]
        self._held.append(held)
        self._rows += len(held.block)
        return True

    def ready(self, at_least: int = 1) -> int:
        """Returns how many examples are at hand, after reading to have `at_least` if possible."""
        while self._rows < at_least and self._pull():
            pass
        return self._rows

    def ahead(self) -> Iterator[Block]:
        """Yields the blocks that follow, without consuming them."""
        index = 0
        while index < len(self._held) or self._pull():
            yield self._held[index].block
            index += 1

    def peek_parts(self, count: int) -> list[Block]:
        """Returns what `parts` would, without consuming it."""
        parts = []
        for block in self.ahead():
            parts.append(block.split(count)[0] if len(block) >= count else block)
            if (count := count - len(block)) <= 0:
                break
        return parts

    def peek(self, count: int) -> Block:
        """Returns what `take` would, without consuming it."""
        return blocks.concatenate(self.peek_parts(count))

    def fitting(self, count: int, max_bytes: int, max_blocks: float = math.inf) -> int:
        """Returns how many of the next `count` examples it takes to reach a size."""
        taken = 0
        for number, block in enumerate(self.ahead(), 1):
            data = block.data.slice(0, count - taken)
            if (weight := columns.weight(data)) >= max_bytes:
                return taken + 1 + int(np.searchsorted(np.cumsum(columns.weights(data)), max_bytes))
            taken += len(data)
            max_bytes -= weight
            if taken == count or (taken and number >= max_blocks):
                break
        return taken

    def parts(self, count: int) -> list[Block]:
        """Consumes up to `count` examples, and returns them in pieces."""
        count = min(count, self.ready(count))
        self._rows -= count
        parts = []
        while count:
            held = self._held[0]
            if count > len(held.block):
                part = self._held.popleft().block
            else:  # The rest stays, even if empty: its tally belongs to the next example.
                part, held.block = held.block.split(count)
                held.taken += count
                spent = not len(held.block) and not len(held.block.tally)
                self.state = [held.after, 0] if spent else [held.before, held.taken]
            parts.append(part)
            count -= len(part)
        return parts

    def take(self, count: int) -> Block:
        """Consumes up to `count` examples. At least one must be ready."""
        return blocks.concatenate(self.parts(count))

    def ending(self) -> Stream:
        """Yields an empty block with what was tallied after the stream's last example."""
        if left := [held.block for held in self._held if len(held.block.tally)]:
            self._held.clear()
            self.state = [self._before, 0]
            yield blocks.concatenate(left), self.state


def _scale(share: float) -> float:
    return min(1.0, max(16 * share, 1 / 256))


def block_rows(share: float, row_bytes: float = 1.0) -> int:
    """Returns how many rows of a size suit a stream with this share of the work."""
    return max(1, int(_scale(share) * min(BLOCK_ROWS, BLOCK_BYTES / max(row_bytes, 1.0))))


def resized(
    opener: Opener, share: float, max_rows: int = 1 << 30, max_joined: int = MAX_JOINED
) -> Opener:
    """Cuts and joins blocks to the size that suits a stream with this share of the work.

    The state holds the next block's size, so that a resumed stream does not start small again.
    """

    def stream(state: State) -> Stream:
        within, size = state or (None, min(_FIRST_ROWS, block_rows(share) // 8 + 1))
        cursor = Cursor(opener, within)
        most = min(block_rows(share), max_rows)
        size = min(most, size)
        while count := cursor.fitting(size, max(1, BLOCK_BYTES * size // BLOCK_ROWS), max_joined):
            size = min(most, size + size // 2 + 1)
            yield cursor.take(count), [cursor.state, size]
        yield from ((block, [after, size]) for block, after in cursor.ending())

    return stream
