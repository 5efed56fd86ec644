"""How a source describes a split to the engine: as chunks that can be read on their own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

from textmix.core import wire
from textmix.core.files import File

# About how much a piece holds. Chunks and pieces decide the order of shuffled data, so a change
# to how a source cuts them needs a new version of the loader's state.
PIECE_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True)
class Piece:
    """Consecutive records of a chunk.

    Attributes:
      data: One row a record, in the layout of `textmix.core.columns`, with no nulls.
      skipped: How many bad records were left out since the last piece.
    """

    data: pa.Array
    skipped: int = 0


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A part of a split that can be read without the others: a byte range, row group or file.

    Small chunks shuffle, shard and resume best. A chunk that gives many pieces is read again
    from its start when a run resumes inside it.

    Attributes:
      read: Yields the records, cut into the same pieces every time. Any thread may call it.
      size: About how many bytes the records take.
      locate: Says where the record with an index is, as "path, line 7". It may be slow.
      count: The number of records, if it is known without reading.
      group: Consecutive chunks of one file share it.
    """

    read: Callable[[], Iterator[Piece]]
    size: int
    locate: Callable[[int], str]
    count: int | None = None
    group: str = ""

    @functools.cached_property
    def counted(self) -> int:
        """The number of records, by reading them if need be."""
        return sum(len(piece.data) for piece in self.read()) if self.count is None else self.count


@dataclasses.dataclass(frozen=True)
class Listing:
    """A split as it is now.

    Attributes:
      spec: The element spec of one record.
      chunks: All the records, in order.
      files: The files that hold them. Their content identifies the data.
      identity: What else identifies the data, the same on any machine and at any path: the
        options that change how it is parsed, or a digest of data that is in no file.
      max_skipped_share: The share of bad records past which reading stops.
      hazards: Why reading a chunk twice may give other records, if it may.
    """

    spec: wire.Spec
    chunks: Sequence[Chunk]
    files: Sequence[File] = ()
    identity: str = ""
    max_skipped_share: float = 1.0
    hazards: Sequence[str] = ()
