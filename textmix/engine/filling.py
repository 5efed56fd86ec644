"""Copies each piece's tokens from its reader into its row. Every position is written once.

With rows of 6, the pieces [5, 6, 1] and [7, 1] of row 0 give:

    tokens       [5, 6, 1, 7, 1, 0]
    segment ids  [1, 1, 1, 2, 2, 0]
    positions    [0, 1, 2, 0, 1, 0]
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from textmix.core import blocks, columns, seeds, specs
from textmix.core.blocks import Block
from textmix.core.compiled import compiled
from textmix.core.pieces import DOCUMENT, EPOCH, MEMBER, NUMBER, OFFSET, PLACE, SIZE, Copier
from textmix.core.spans import Span
from textmix.engine.layouts import RowLayout, filler
from textmix.readers.indexed import StoredExamples
from textmix.readers.reader import Link
from textmix.runtime import cancelling
from textmix.schedule.drawing import footprint
from textmix.schedule.lanes import Placed

_FEW_LINKS = 16  # Up to so many, each is copied on its own.


class Share(NamedTuple):
    """Some pieces of one lane, in the order of their arrival, each with its row of the result."""

    lane: int
    placed: Placed
    pieces: np.ndarray
    rows: np.ndarray


class _Source(NamedTuple):
    """The pieces that one link holds: which of all they are, and their examples' indices in it."""

    link: Link
    chosen: np.ndarray
    indices: np.ndarray


@compiled
def starts_in_rows(rows: np.ndarray, sizes: np.ndarray, count: int, align: int) -> np.ndarray:
    """Returns where each piece starts in its row. A row has its pieces in the order given."""
    used = np.zeros(count, np.int64)
    starts = np.empty(len(rows), np.int64)
    for piece in range(len(rows)):
        starts[piece] = used[rows[piece]]
        used[rows[piece]] += footprint(sizes[piece], align)
    return starts


@compiled
def _number_segments(
    rows: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    segment_ids: np.ndarray,
    positions: np.ndarray,
) -> int:
    """Writes the segment ids and positions. Returns the first column that has padding."""
    count, length = segment_ids.shape
    ends = np.zeros(count, np.int64)
    segments = np.zeros(count, np.int32)
    first_padding = length
    for piece in range(len(rows)):
        row = rows[piece]
        start = starts[piece]
        if start > ends[row]:
            segment_ids[row, ends[row] : start] = 0
            positions[row, ends[row] : start] = 0
            first_padding = min(first_padding, ends[row])

        ends[row] = start + sizes[piece]
        segments[row] += 1
        number = segments[row]
        own_ids = segment_ids[row, start : ends[row]]
        own_positions = positions[row, start : ends[row]]
        for position in range(len(own_positions)):
            own_ids[position] = number
            own_positions[position] = position

    for row in range(count):
        segment_ids[row, ends[row] :] = 0
        positions[row, ends[row] :] = 0
        first_padding = min(first_padding, ends[row])
    return first_padding


def _sources(shares: Sequence[Share]) -> Iterator[_Source]:
    first = 0
    for share in shares:
        queues = share.placed.queue_of_member[share.pieces[:, MEMBER]]
        numbers = share.pieces[:, NUMBER]
        order = np.lexsort((numbers, queues))
        chosen = first + order
        numbers = numbers[order]

        start = 0
        for queue, count in enumerate(np.bincount(queues).tolist()):
            for link, held in share.placed.queues[queue].holders(numbers, start, start + count):
                yield _Source(link, chosen[held], numbers[held] - link.before.number)
            start += count
        first += len(share.pieces)


class _Filling:
    """The pieces of some rows, and the links that hold their examples."""

    def __init__(self, layout: RowLayout, shares: Sequence[Share], count: int):
        self._layout = layout
        self._count = count
        self._sources = list(_sources(shares))
        self._pieces = np.concatenate([share.pieces for share in shares])
        self._rows = np.concatenate([share.rows for share in shares])
        self.continued = blocks.NOT_CONTINUED

        self._offsets = self._pieces[:, OFFSET].copy()  # Where each starts in its stored example.
        for link, chosen, indices in self._sources:
            if link.skipped is not None:
                self._offsets[chosen] += link.skipped[indices]

    def _copiers(self, key: str) -> list[tuple[Copier, np.ndarray]]:
        """Returns what copies a feature from each link, and the pieces that it serves.

        Links with one store share a copier. A step may draw from hundreds of a cache's subsets.
        """
        copiers = []
        by_store: dict[tuple[int, str], list[_Source]] = {}
        for source in self._sources:
            examples = source.link.examples
            span = examples.features[key] if isinstance(examples, StoredExamples) else None
            if span is not None and span.check is None and len(self._sources) > _FEW_LINKS:
                by_store.setdefault((id(span.store), span.key), []).append(source)
            else:
                cancelling.check()
                copiers.append((examples.copier(key, source.indices), source.chosen))

        for sources in by_store.values():
            cancelling.check()
            span = Span.joined(
                [(each.link.examples.features[key], each.indices) for each in sources]
            )
            chosen = np.concatenate([each.chosen for each in sources])
            copiers.append((span.copier(np.arange(len(chosen))), chosen))
        return copiers

    def _note_continued(
        self, key: str, copiers: list[tuple[Copier, np.ndarray]], starts: np.ndarray
    ) -> None:
        """Looks up the token before each piece that is not the first of its example."""
        offsets = self._offsets
        spec = self._layout.schema.spec[key]
        if spec.rank != 1 or not spec.dtype.is_integer or not offsets.any():
            return

        counts = np.minimum(offsets, 1)
        previous = np.empty(len(offsets), spec.dtype.stored)
        for copy, chosen in copiers:
            copy(offsets[chosen] - counts[chosen], counts[chosen], previous, chosen)
        self.continued = np.column_stack([self._rows, starts, previous])[offsets > 0]

    def laid_out(self, leader: str, column: int) -> dict[str, pa.Array]:
        """Returns the rows of a feature, of those aligned with it, and its two numberings."""
        layout = self._layout
        length = layout.room[leader]
        sizes = np.ascontiguousarray(self._pieces[:, column])
        align = layout.packing.align if layout.packing else 1
        starts = starts_in_rows(self._rows, sizes, self._count, align)

        segment_ids = columns.pooled((self._count, length), np.int32)
        positions = columns.pooled((self._count, length), np.int32)
        first_padding = _number_segments(self._rows, starts, sizes, segment_ids, positions)
        arrays = {f"{leader}_segment_ids": segment_ids, f"{leader}_positions": positions}

        targets = self._rows * length + starts
        for key in layout.keys_of(leader):
            spec = layout.schema.spec[key]
            arrays[key] = columns.pooled((self._count, *spec.shape), spec.dtype.stored)
            arrays[key][:, first_padding:] = filler(spec, layout.examples.roles.get(key))
            end_to_end = arrays[key].reshape(-1, *spec.shape[1:])
            copiers = self._copiers(key)
            for copy, chosen in copiers:
                copy(self._offsets[chosen], sizes[chosen], end_to_end, targets[chosen])
            if key == leader:
                self._note_continued(leader, copiers, starts)

        return {key: columns.from_dense(array) for key, array in arrays.items()}

    def gathered(self, key: str | None = None) -> pa.Array:
        """Returns one feature of the examples, or all of them. Each has a row of its own."""
        parts = []
        chosen_rows = []
        for link, _, indices in self._sources:
            parts.append(link.examples.block[key] if key else link.examples.block.data)
            chosen_rows.append(link.examples.rows[indices])
        slots = np.concatenate([self._rows[chosen] for _, chosen, _ in self._sources])
        return columns.gather(parts, chosen_rows, slots)

    def meta(self, tasks: np.ndarray, lanes: np.ndarray) -> np.ndarray:
        """Returns each row's `Block.meta`: that of its last piece, with a key of its own."""
        last = np.zeros(self._count, np.int64)
        last[self._rows] = np.arange(len(self._rows))
        pieces = self._pieces[last]
        keys = lanes[last]
        for column in (MEMBER, NUMBER, OFFSET):
            keys = seeds.scramble(pieces[:, column] + 1, keys)

        meta = np.zeros((self._count, blocks.META_COLUMNS), np.int64)
        meta[:, blocks.TASK] = tasks[last]
        meta[:, blocks.KEY] = keys.view(np.int64)
        meta[:, [blocks.PLACE, blocks.EPOCH, blocks.DOCUMENT]] = pieces[:, [PLACE, EPOCH, DOCUMENT]]
        return meta


def fill(layout: RowLayout, shares: Sequence[Share], count: int, tasks: np.ndarray) -> Block:
    """Returns the rows of some pieces.

    Args:
      layout: What a row looks like.
      shares: The pieces. None is dropped.
      count: The number of rows. Each has at least one piece.
      tasks: The index that a block gives to each queue's task.
    """
    if not count:
        return Block.of(specs.empty(layout.schema.spec))

    filling = _Filling(layout, shares, count)
    if layout.lays_out:
        features = {key: filling.gathered(key) for key in layout.handed_on}
        for column, leader in enumerate(layout.room, SIZE):
            features |= filling.laid_out(leader, column)
        data = columns.struct(features, count)
    else:
        data = filling.gathered()

    queues = [share.placed.queue_of_member[share.pieces[:, MEMBER]] for share in shares]
    lanes = np.repeat([share.lane for share in shares], [len(share.pieces) for share in shares])
    meta = filling.meta(tasks[np.concatenate(queues)], lanes)
    return Block(data, meta, continued=filling.continued)
