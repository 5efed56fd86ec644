"""A trie of pieces in one array, for compiled code.

It is a hash table of edges. A node is the row of the edge that leads to it, and holds that
edge's key and the id of the piece that ends there, or -1.
"""

from collections.abc import Mapping

import numpy as np

from textmix.core.compiled import compiled

ROOT = 1 << 22  # Past every row, and small enough for a key to fit an int32.


def build_trie(ids: Mapping[bytes, int]) -> np.ndarray | None:
    """Returns the trie of these pieces, or None if it would have more than 2 million nodes."""
    data = np.frombuffer(bytearray().join(ids), np.uint8)
    bounds = np.cumsum([0, *map(len, ids)], dtype=np.int64)
    values = np.fromiter(ids.values(), np.int32, len(ids))
    rows = 1 << max(len(ids), 64).bit_length()
    while (rows := rows * 2) <= ROOT:
        trie = np.full((rows, 2), -1, np.int32)
        if _fill(trie, data, bounds, values):
            return trie
    return None


@compiled
def _row(trie: np.ndarray, key: int) -> int:
    """Returns the row that holds an edge, or the empty one where it belongs."""
    mask = len(trie) - 1
    row = (key * 0x9E3779B1 >> 24) & mask
    while trie[row, 0] != key and trie[row, 0] >= 0:
        row = (row + 1) & mask
    return row


@compiled
def child(trie: np.ndarray, node: int, byte: int) -> int:
    """Returns the node one byte further, or -1."""
    row = _row(trie, node << 8 | byte)
    return row if trie[row, 0] >= 0 else -1


@compiled
def longest_prefix(trie: np.ndarray, data: np.ndarray, start: int, stop: int) -> int:
    """Returns the length of the longest piece that starts here, or 0."""
    node = np.int64(ROOT)
    length = 0
    for at in range(start, stop):
        node = child(trie, node, data[at])
        if node < 0:
            break
        if trie[node, 1] >= 0:
            length = at + 1 - start
    return length


@compiled
def _fill(trie: np.ndarray, data: np.ndarray, bounds: np.ndarray, ids: np.ndarray) -> bool:
    """Adds the pieces. Gives up when the table is half full."""
    free = len(trie) // 2
    for piece in range(len(ids)):
        node = ROOT
        for at in range(bounds[piece], bounds[piece + 1]):
            key = node << 8 | data[at]
            node = _row(trie, key)
            free -= trie[node, 0] < 0
            if free < 0:
                return False
            trie[node, 0] = key
        trie[node, 1] = ids[piece]
    return True
