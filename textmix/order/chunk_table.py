"""What an order knows of a split that is read in chunks: only numbers."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

# These decide the order, so a change to one needs a new kind of order.
SMALL_BYTES = 64 << 20  # Every host can afford to read all of a split up to this size,
_MANY_FILES = 256  # unless it has this many files.


@dataclasses.dataclass(frozen=True, eq=False)
class ChunkTable:
    """The chunks of a split. Each array has one entry for each.

    Attributes:
      sizes: About how many bytes it has.
      files: A number for its file.
      is_spooled: Whether reading it unpacks the other chunks of its file too.
      file_count: How many files the split has.
      uncounted_bytes: The size of the chunks whose records must be read to be counted.
      counts: Gives the number of records in each chunk.
      nondeterminism: Why reading a chunk twice may give other records, if it may.
    """

    sizes: np.ndarray
    files: np.ndarray
    is_spooled: np.ndarray
    file_count: int
    uncounted_bytes: int
    counts: Callable[[], Sequence[int]]
    nondeterminism: str | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def size(self) -> int:
        return int(self.sizes.sum())

    @property
    def is_cheap_to_count(self) -> bool:
        return self.uncounted_bytes <= SMALL_BYTES

    @property
    def is_small(self) -> bool:
        """Whether every host may read all of the split."""
        if self.nondeterminism or self.file_count >= _MANY_FILES:
            return False
        return self.size <= SMALL_BYTES
