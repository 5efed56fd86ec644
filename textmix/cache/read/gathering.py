"""Copies rows out of hundreds of columns at once, with no Python loop over the columns."""

from collections.abc import Mapping, Sequence

import numba
import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.addresses import pointer
from textmix.core.compiled import compiled


class Part:
    """Consecutive rows of a split, in columns that start where their buffers do.

    Attributes:
      first: The number of the first row.
      features: Each feature's column.
      addresses: For each feature of text or flat numbers, where its offsets and values are.
    """

    def __init__(self, first: int, features: Mapping[str, pa.Array]):
        self.first = first
        self.features = features
        self.addresses = {
            key: _addresses(column) for key, column in features.items() if _value_bytes(column.type)
        }


def _addresses(column: pa.Array) -> tuple[int, int]:
    _, offsets, *_, values = column.buffers()
    return offsets.address, values.address if values else 0


def _value_bytes(kind: pa.DataType) -> int:
    """Returns the size of one value of a row of text or flat numbers, and 0 for other rows."""
    if pa.types.is_large_list(kind) and pa.types.is_primitive(kind.value_type):
        return kind.value_type.bit_width // 8
    return int(pa.types.is_large_binary(kind))


@compiled
def _gather(
    addresses: np.ndarray, owners: np.ndarray, within: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    count = len(owners)
    starts = np.empty(count, np.int64)
    edges = np.zeros(count + 1, np.int64)
    for row in range(count):
        ends = numba.carray(pointer(addresses[owners[row], 0] + 8 * within[row]), 2, np.int64)
        starts[row] = addresses[owners[row], 1] + ends[0] * width
        edges[row + 1] = edges[row] + ends[1] - ends[0]
    out = np.empty(edges[count] * width, np.uint8)
    for row in range(count):
        size = (edges[row + 1] - edges[row]) * width
        target = np.uint64(edges[row] * width)
        source = numba.carray(pointer(starts[row]), size, np.uint8)
        for step in range(np.uint64(size)):  # Unsigned indices let the loop vectorize.
            out[target + step] = source[step]
    return out, edges


def gather(parts: Sequence[Part], rows: np.ndarray) -> dict[str, pa.Array]:
    """Returns each feature of these rows. The parts are in order, and hold them all."""
    firsts = np.array([part.first for part in parts], np.int64)
    owners = np.searchsorted(firsts, rows, "right") - 1
    within = rows - firsts[owners]
    features = {}
    for key, example in parts[0].features.items():
        if width := _value_bytes(kind := example.type):
            addresses = np.array([part.addresses[key] for part in parts], np.int64)
            data, edges = _gather(addresses, owners, within, width)
            if pa.types.is_large_binary(kind):
                features[key] = columns.strings(data, edges)
            else:
                values = data.view(columns.numpy_type(kind.value_type))
                features[key] = columns.rows(values, np.diff(edges))
        else:
            slots = np.argsort(owners, kind="stable")
            rows_of = np.split(within[slots], np.searchsorted(owners[slots], range(1, len(parts))))
            features[key] = columns.gather([part.features[key] for part in parts], rows_of, slots)
    return features
