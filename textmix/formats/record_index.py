"""Random access to files in which only a scan from the start can tell where records begin."""

import bisect
import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from textmix import files
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES

# With this many files, whole files shuffle well enough, and no read waits for a scan.
_MANY_FILES = 64
_SMALL_SPLIT = 64 << 20


@dataclasses.dataclass(frozen=True)
class Framing:
    """How a format marks off its records.

    Attributes:
      measure: Takes bytes that begin with a record, and `option`. Returns the size of the whole
        records among them, and how many units those hold.
      option: What else `measure` needs.
      unit: "line" or "record".
      remedy: What to check when a record seems too large.
    """

    measure: Callable[[bytes, int], tuple[int, int]]
    option: int
    unit: str
    remedy: str


def blocks(
    path: str, parts: Iterable[bytes], framing: Framing, before: int = 0
) -> Iterator[tuple[bytes, int]]:
    """Yields whole records and their units for each part, and at last any unfinished record."""
    held: list[bytes] = []
    size = tried = 0
    for part in parts:
        held.append(part)
        size += len(part)
        # Waiting for twice the bytes keeps the time for a long record linear.
        if size < min(2 * tried, storage.MAX_RECORD_BYTES) and tried > PIECE_BYTES:
            yield b"", 0
            continue
        data = b"".join(held)
        whole, units = framing.measure(data, framing.option)
        held = [data[whole:]]
        before += units
        size = tried = len(data) - whole
        if size > storage.MAX_RECORD_BYTES:
            where = f"{path}, {framing.unit} {before + 1}"
            raise TextmixError(f"{where}: {storage.TOO_LARGE} {framing.remedy}")
        yield data[:whole], units
    if size:
        data = b"".join(held)
        whole, units = framing.measure(data, framing.option)
        yield data, units + (whole < size)


def is_worthwhile(listed: Sequence[files.File]) -> bool:
    """Whether to cut these files into chunks."""
    return len(listed) < _MANY_FILES or sum(file.size for file in listed) <= _SMALL_SPLIT


class RecordIndex:
    """Where the blocks of a plain file start. The file is scanned once, as far as is needed."""

    def __init__(self, file: files.File, framing: Framing, start: int):
        self._file = file
        self._framing = framing
        self._offsets = [start]
        self._units = [0]
        self._lock = threading.Lock()
        self._scan: Iterator[tuple[bytes, int]] | None = None
        self._done = False

    def _extend(self, enough: Callable[[], bool]) -> None:
        with self._lock:
            if self._done or enough():
                return
            parts = storage.Storage("").parts(self._file, self._offsets[0])
            scan = self._scan
            self._scan = None  # A scan that fails starts again.
            if scan is None:
                scan = blocks(self._file.path, parts, self._framing)
                del self._offsets[1:], self._units[1:]
            for block, units in scan:
                self._offsets.append(self._offsets[-1] + len(block))
                self._units.append(self._units[-1] + units)
                if enough():
                    self._scan = scan
                    return
            self._done = True

    def at(self, index: int) -> tuple[int, int]:
        """Returns the offset at which a block starts, and the units before it."""
        self._extend(lambda: len(self._offsets) > index)
        index = min(index, len(self._offsets) - 1)
        return self._offsets[index], self._units[index]

    def holding(self, unit: int) -> int:
        """Returns the block that holds a unit."""
        self._extend(lambda: self._units[-1] > unit)
        return bisect.bisect_right(self._units, unit) - 1

    def read(self, first: int, stop: int) -> Iterator[bytes]:
        """Yields the blocks from `first` to just before `stop`, fetching several at once."""
        step = storage.pieces_per_chunk([self._file])
        for low in range(first, stop, step):
            edges = [self.at(index)[0] for index in range(low, min(low + step, stop) + 1)]
            data = storage.read(self._file, edges[0], edges[-1])
            for start, end in itertools.pairwise(edges):
                if end > start:
                    yield data[start - edges[0] : end - edges[0]]


@functools.lru_cache(256)
def of(file: files.File, framing: Framing, start: int = 0) -> RecordIndex:
    return RecordIndex(file, framing, start)


def ranges(file: files.File, step: int) -> list[tuple[int, int, int]]:
    """Returns the first block, the end and about the size of each chunk of `step` blocks."""
    count = math.ceil(file.size / PIECE_BYTES)
    return [
        (
            first,
            first + step + (first + step >= count),  # An unfinished record is one block more.
            min(step * PIECE_BYTES, file.size - first * PIECE_BYTES),
        )
        for first in range(0, count, step)
    ]
