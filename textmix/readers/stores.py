"""What an indexed reader needs of stored tokens: lengths first, and the tokens on request."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numba
import numpy as np

from textmix.core import columns
from textmix.core.addresses import pointer
from textmix.core.compiled import compiled


@compiled
def _copy(addresses: np.ndarray, edges: np.ndarray, token: np.ndarray, out: np.ndarray) -> None:
    """Lays rows end to end, and converts their tokens from the type of `token` to that of `out`."""
    for index in range(len(addresses)):
        length = edges[index + 1] - edges[index]
        tokens = numba.carray(pointer(addresses[index]), length, token.dtype)
        target = np.uint64(edges[index])
        for step in range(np.uint64(length)):  # Unsigned indices let the loop vectorize.
            out[target + step] = tokens[step]


class Located(NamedTuple):
    """Where some examples' tokens lie in memory.

    Attributes:
      addresses: For each example, the address of its first token, as int64.
      dtype: The integer type in which the tokens are stored.
      owners: Keeps that memory alive. The addresses hold only as long as this is held.
    """

    addresses: np.ndarray
    dtype: np.dtype
    owners: object

    def copied(self, lengths: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Returns the examples' tokens end to end, in another type, and where each starts."""
        edges = columns.offsets_of(lengths)
        copy = np.empty(edges[-1], dtype)
        _copy(self.addresses, edges, np.empty(0, self.dtype), copy)
        return copy, edges


class TokenStore(Protocol):
    """The token features of a split. `places` are those of `Block.meta`, in any order.

    Any thread may call these methods. A store that has to read what it locates may also have
    `locate_parts(key, places, starts, stops)`. It is like `locate`, but only the tokens
    `start:stop` of each example need be there.

    Attributes:
      keys: The features that it serves.
      is_remote: Whether tokens are fetched ahead, and held only while their places are recent.
    """

    keys: Sequence[str]
    is_remote: bool

    def lengths(self, key: str, places: np.ndarray) -> np.ndarray:
        """Returns each example's number of tokens, as int64. It reads no token."""

    def locate(self, key: str, places: np.ndarray) -> Located:
        """Returns where each example's tokens are, after checking them. It copies none."""

    def id_range(self, key: str) -> tuple[int, int] | None:
        """Returns the lowest and the highest token of a feature, if they are known."""

    def id_hashes(self, places: np.ndarray) -> np.ndarray:
        """Returns the `DOCUMENT` column of these examples. It reads no token."""
