"""Cuts a stream of Arrow batches into pieces whose edges do not depend on the batches' sizes.

A state counts the pieces that a chunk has given, and a user's code may batch them in any way.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.files.storage import PIECE_BYTES
from textmix.readers.chunks import Records


def joined(batches: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[pa.Table]:
    """Yields the same rows in tables of at least a piece's size, which are cheap to convert."""
    waiting: list[pa.Table] = []
    size = 0
    for batch in batches:
        waiting.append(pa.table(batch))
        size += batch.nbytes
        if size >= PIECE_BYTES:
            yield pa.concat_tables(waiting, promote_options="permissive")
            waiting = []
            size = 0
    if waiting:
        yield pa.concat_tables(waiting, promote_options="permissive")


def _together(parts: list[Records]) -> Records:
    data = pa.concat_arrays([part.data for part in parts])
    rows = np.concatenate([part.rows for part in parts])
    return Records(data, sum(part.skipped for part in parts), rows)


def in_even_pieces(parts: Iterable[Records]) -> Iterator[Records]:
    """Gives each record to the piece in which its first byte lies, as if all were end to end."""
    waiting: list[Records] = []
    waiting_piece = 0
    size = 0
    for part in parts:
        edges = size + columns.offsets_of(columns.weights(part.data))
        size = int(edges[-1])
        pieces = edges[:-1] // PIECE_BYTES

        skipped = part.skipped
        start = 0
        for stop in np.flatnonzero(np.diff(pieces, prepend=waiting_piece)).tolist():
            waiting.append(Records(part.data[start:stop], skipped, part.rows[start:stop]))
            yield _together(waiting)
            waiting = []
            waiting_piece = pieces[stop]
            skipped = 0
            start = stop
        waiting.append(Records(part.data[start:], skipped, part.rows[start:]))

    if waiting:
        yield _together(waiting)
