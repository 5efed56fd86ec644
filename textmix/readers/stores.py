"""What an indexed reader needs of stored tokens: lengths first, and the tokens on request."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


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


class TokenStore(Protocol):
    """The token features of a split. `places` are those of `Block.meta`, in any order.

    Any thread may call these methods.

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
