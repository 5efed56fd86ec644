"""The file that lists a subset's rows in one split of a cache.

With 1, 3 and 2 copies of the rows 4, 7 and 9, it holds:

    the rows, as int64                     4 7 9   7 9   7
    each token feature's lengths, int64    one for each of 4, 7 and 9
    JSON                                   the counts, and a CRC-32 of each MiB above
    the size and the CRC-32 of that JSON

So the copies of a row lie far apart, and each *layer* of copies is sorted.
"""

from __future__ import annotations

import dataclasses
import json
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.cache.format.row_maps import RowMap
from textmix.core.errors import TextmixError

_ENTRY = np.dtype("<i8")
_CHECKED_ENTRIES = 1 << 17
_TRAILER = struct.Struct("<QI")
_HELD_RECORDS = 1 << 14  # A writer keeps any more in a temporary file.
_READ_RECORDS = 1 << 20
_NEIGHBOURS = 32  # A list is sparse if it has under half of so many rows around its own.


class SubsetList:
    """A list on a local disk. It is mapped, and each part is checked when it is first read.

    Attributes:
      size: The number of its entries, copies included.
      stats: What `Task.get_cached_stats` gives for the subset.
      is_sparse: Whether most of the rows around its own are not in it.
    """

    def __init__(self, path: Path):
        self._path = path
        with pa.memory_map(str(path)) as mapped:
            content = np.frombuffer(mapped.read_buffer(), np.uint8)
        if len(content) < _TRAILER.size:
            raise self._damaged()
        text_size, checksum = _TRAILER.unpack(content[-_TRAILER.size :].tobytes())
        body_size = max(len(content) - _TRAILER.size - text_size, 0)
        text = content[body_size : -_TRAILER.size].tobytes()
        if not text or zlib.crc32(text) != checksum:
            raise self._damaged()

        footer = json.loads(text)
        self.stats: dict[str, int] = footer["stats"]
        self.size = self.stats["examples"]
        self.is_sparse: bool = footer["is_sparse"]
        self._layers: list[int] = footer["layers"]  # How many rows have a first copy, a second...
        self._documents = sum(self._layers[:1])
        self._keys: list[str] = footer["keys"]
        if body_size != (self.size + self._documents * len(self._keys)) * _ENTRY.itemsize:
            raise self._damaged()
        self._entries = content[:body_size].view(_ENTRY)
        self._unchecked = dict(enumerate(footer["checksums"]))

    def _damaged(self) -> TextmixError:
        return TextmixError(
            f"The subset's list {self._path} is damaged. Delete it, and it will be made again."
        )

    def _read(self, indices: np.ndarray) -> np.ndarray:
        for part in np.unique(indices // _CHECKED_ENTRIES).tolist() if self._unchecked else ():
            checksum = self._unchecked.get(part)
            entries = self._entries[part * _CHECKED_ENTRIES : (part + 1) * _CHECKED_ENTRIES]
            if checksum is not None and zlib.crc32(entries.data) != checksum:
                raise self._damaged()
            self._unchecked.pop(part, None)
        return self._entries[indices]

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        return self._read(numbers)

    def numbers_of(self, rows: RowMap, layers: int | None = None) -> RowMap:
        """Returns the map to the numbers of those entries whose rows are the targets of a map.

        With `layers`, only so many copies of a row count.
        """
        ranges = rows.inverse
        firsts = [np.zeros(0, np.int64)]
        counts = [np.zeros(0, np.int64)]
        start = 0
        for size in self._layers[:layers]:
            layer = self._entries[start : start + size]
            lowest = np.searchsorted(layer, ranges.starts)
            firsts.append(start + lowest)
            counts.append(np.searchsorted(layer, ranges.starts + ranges.lengths) - lowest)
            start += size
        return RowMap.end_to_end(np.concatenate(firsts), np.concatenate(counts))

    def lengths(self, key: str, rows: np.ndarray) -> np.ndarray | None:
        """Returns a feature's length in some rows, unless one of them is not listed."""
        documents = np.searchsorted(self._entries[: self._documents], rows)
        if documents.max(initial=0) >= self._documents or (self._read(documents) != rows).any():
            return None
        return self._read(self.size + self._keys.index(key) * self._documents + documents)


@dataclasses.dataclass(frozen=True)
class ListPart:
    """Some entries of a list, numbered from 0."""

    whole: SubsetList
    numbers: RowMap

    @property
    def size(self) -> int:
        return self.numbers.size

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        return self.whole.rows(self.numbers.rows(numbers))


class _CheckedOutput:
    """Writes entries, and notes the checksum of each part."""

    def __init__(self, out: IO[bytes]):
        self.checksums: list[int] = []
        self._out = out
        self._room = 0

    def write(self, numbers: np.ndarray) -> None:
        entries = np.ascontiguousarray(numbers, _ENTRY)
        self._out.write(entries.tobytes())
        while len(entries):
            if not self._room:
                self.checksums.append(0)
                self._room = _CHECKED_ENTRIES
            part = entries[: self._room]
            self.checksums[-1] = zlib.crc32(part.data, self.checksums[-1])
            self._room -= len(part)
            entries = entries[len(part) :]


class ListWriter:
    """Collects a subset's rows, in ascending order, and then writes its list.

    Args:
      keys: The features whose lengths the list holds.
      counted: Those whose tokens its statistics count.
      spill: A temporary file that it may use.
    """

    def __init__(self, keys: Sequence[str], counted: Sequence[str], spill: Path):
        self._keys = list(keys)
        self._counted = counted
        self._spill = spill
        self._held: list[np.ndarray] = []  # Each record is a row, its copies, and its lengths.
        self._held_count = 0
        self._documents = 0
        self._neighbourhoods = 0
        self._most_copies = 0
        self._stats = {"examples": 0}
        for key in counted:
            self._stats |= {f"{key}_max_tokens": 0, f"{key}_tokens": 0}

    def add(self, rows: np.ndarray, copies: np.ndarray, lengths: Mapping[str, np.ndarray]) -> None:
        if not len(rows):
            return
        self._documents += len(rows)
        self._neighbourhoods += 1 + int(np.count_nonzero(np.diff(rows // _NEIGHBOURS)))
        self._most_copies = max(self._most_copies, int(copies.max()))
        self._stats["examples"] += int(copies.sum())
        for key in self._counted:
            self._stats[f"{key}_tokens"] += int(lengths[key] @ copies)
            longest = max(self._stats[f"{key}_max_tokens"], int(lengths[key].max()))
            self._stats[f"{key}_max_tokens"] = longest

        self._held.append(np.column_stack([rows, copies, *(lengths[key] for key in self._keys)]))
        self._held_count += len(rows)
        if self._held_count > _HELD_RECORDS:
            with self._spill.open("ab") as out:
                out.write(np.concatenate(self._held).astype(_ENTRY).tobytes())
            self._held = []
            self._held_count = 0

    def _records(self) -> Iterator[np.ndarray]:
        width = 2 + len(self._keys)
        if self._held_count < self._documents:
            with self._spill.open("rb") as spilled:
                while len(entries := np.fromfile(spilled, _ENTRY, _READ_RECORDS * width)):
                    yield entries.reshape(-1, width)
        yield from self._held

    def write(self, path: files.PathLike) -> None:
        with files.replacing(path) as out:
            body = _CheckedOutput(out)
            layers = [0] * self._most_copies
            for copy in range(self._most_copies):
                for records in self._records():
                    rows = records[records[:, 1] > copy, 0]
                    body.write(rows)
                    layers[copy] += len(rows)
            for column in range(2, 2 + len(self._keys)):
                for records in self._records():
                    body.write(records[:, column])

            footer = {
                "stats": self._stats,
                "layers": layers,
                "is_sparse": 2 * self._documents < self._neighbourhoods * _NEIGHBOURS,
                "keys": self._keys,
                "checksums": body.checksums,
            }
            text = json.dumps(footer).encode()
            out.write(text + _TRAILER.pack(len(text), zlib.crc32(text)))
