"""Follows each record of a job to its examples: its file, its line and its document's id."""

import collections
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from textmix.cache.format import layout
from textmix.core import columns, seeds
from textmix.core.blocks import KEY, PLACE, Block
from textmix.readers.chunked import RECORD_BITS
from textmix.readers.document_ids import Namer


class _Seen(NamedTuple):
    """The places of a block of records, in rising order, and their ids."""

    places: np.ndarray
    ids: pa.Array


def unknown(count: int) -> dict[str, pa.Array]:
    """Returns the columns for examples whose places are unknown."""
    return {
        layout.SOURCE: columns.from_numpy(np.zeros(count, np.int32)),
        layout.LINE: columns.from_numpy(np.zeros(count, np.int64)),
        layout.ID: columns.strings(b"", np.zeros(count + 1, np.int64)),
    }


class Places:
    """The places in a job's chunks. Blocks must come in the order of the chunks.

    Attributes:
      sources: The path and the unit of each file so far.
      rows_by_file: How many examples each file has given, by its name.
      records: How many records were read.
      weight: About how many bytes those took.
      keeps_ids: Whether the records' ids are held until their examples come.
    """

    def __init__(self, task: str, namer: Namer):
        self.sources: list[list[str | None]] = []
        self.rows_by_file: dict[str, int] = {}
        self.records = 0
        self.weight = 0
        self.keeps_ids = False
        self._task = task
        self._namer = namer
        self._seen: collections.deque[_Seen] = collections.deque()

    def stamp(self, block: Block, chunk: int, rows: np.ndarray, stated: pa.Array | None) -> None:
        """Notes a block of records, and seeds each by its file and line.

        Its place in the whole source would change its draws whenever a file is added.
        """
        lines = self._namer.start(chunk).number + rows
        file_seed = seeds.derive(self._task, ascii(self._namer.file_name(chunk)))
        block.meta[:, KEY] = seeds.scramble(lines, file_seed).view(np.int64)
        self.records += len(block)
        self.weight += columns.weight(block.data)
        if self.keeps_ids:
            places = block.meta[:, PLACE].copy()
            self._seen.append(_Seen(places, self._namer.ids(chunk, rows, stated)))

    def _ids(self, places: np.ndarray) -> pa.Array:
        while self._seen[0].places[-1] < places[0]:
            self._seen.popleft()
        needed = [seen for seen in list(self._seen) if seen.places[0] <= places[-1]]
        known_places = np.concatenate([seen.places for seen in needed])
        known_ids = pa.concat_arrays([seen.ids for seen in needed])
        if np.array_equal(known_places, places):
            return known_ids
        return known_ids.take(np.searchsorted(known_places, places))

    def of(self, block: Block) -> dict[str, pa.Array]:
        """Returns the columns that say where a block's examples are from."""
        places = block.meta[:, PLACE]
        chunks, rows = np.divmod(places, 1 << RECORD_BITS)
        numbers, which, counts = np.unique(chunks, return_inverse=True, return_counts=True)

        sources = np.empty(len(numbers), np.int32)
        first_lines = np.empty(len(numbers), np.int64)
        for index, number in enumerate(numbers.tolist()):
            start = self._namer.start(number)
            if self.sources[-1:] != [[start.path, start.unit]]:
                self.sources.append([start.path, start.unit])
            sources[index] = len(self.sources) - 1
            first_lines[index] = start.number
            name = self._namer.file_name(number)
            self.rows_by_file[name] = self.rows_by_file.get(name, 0) + int(counts[index])

        return {
            layout.SOURCE: columns.from_numpy(sources[which]),
            layout.LINE: columns.from_numpy(first_lines[which] + rows),
            layout.ID: self._ids(places) if self.keeps_ids else unknown(len(block))[layout.ID],
        }
