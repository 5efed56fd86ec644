"""How a source describes a split to the engine: as chunks that can be read on their own."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from textmix.core import columns, specs
from textmix.core.blocks import Block
from textmix.core.projection import Projection
from textmix.files import File
from textmix.order import kinds
from textmix.order.chunk_table import ChunkTable
from textmix.order.orders import Cut
from textmix.readers.token_index import TokenIndex
from textmix.runtime import threads

_KEPT_CHUNKS = 4096  # So few keep what they have counted. Others last while they are read.


class Location(NamedTuple):
    """Where a record is: a file, and the number of its line, row or record, from 1.

    In a raw file of tokens the unit is "token", and the number is the offset of the first, from 0.
    `id` is that of its document, if ids were asked for and are known.
    """

    path: str | None
    number: int
    unit: str = "line"
    id: str | None = None

    def __str__(self) -> str:
        if self.path is None:  # Examples in memory are named by their index.
            return f"{self.unit} {self.number - 1}"
        return f"{self.path}, {self.unit} {self.number}"


@dataclasses.dataclass(frozen=True)
class Records:
    """Consecutive records of a chunk, about `PIECE_BYTES` of them.

    Attributes:
      data: One row a record, in the layout of `textmix.core.columns`, with no nulls.
      skipped: How many bad records were left out since the last piece.
      rows: For each record, the index of its line or row within the chunk. A reader may leave
        this out if the records of a chunk count up from 0 with no gaps.
      ids: The id that each record states, if that was asked for. See `formats.id_fields`.
    """

    data: pa.Array
    skipped: int = 0
    rows: Any = None
    ids: pa.Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ChunkReader:
    """A part of a split that can be read without the others: a byte range, row group or file.

    Small chunks shuffle, shard and resume best. A chunk that gives many pieces is read again
    from its start when a run resumes inside it. Chunks and pieces decide the order of shuffled
    data, so a change to how a source cuts them needs a new kind of order.

    Attributes:
      read: Yields the records, cut into the same pieces every time. Any thread may call it.
      size: About how many bytes the records take.
      where: Says where the line or row with an index in `Records.rows` is.
      count: The number of records, if it is known without reading.
      group: Consecutive chunks of one file share it.
      unparsed: Like `read`, but yields a function that parses each piece, so that a reader can
        skip pieces cheaply. It also yields the pieces that turn out to hold no record.
      spooled: Whether reading it unpacks the other chunks of its group too.
      counter: Gives the number of records in each piece, without parsing their fields.
      lines: For a byte range of a file, gives its number of lines, blank and bad ones included.
        That is free once the range has been read, whereas `where` scans the file up to it.
      continues: Whether such a range is not the first of its file.
      estimator: For a large chunk, gives about how many records it has, from its start alone.
    """

    read: Callable[[], Iterator[Records]]
    size: int
    where: Callable[[int], Location]
    count: int | None = None
    group: str = ""
    unparsed: Callable[[], Iterator[Callable[[], Records]]] | None = None
    spooled: bool = False
    counter: Callable[[], Iterable[int]] | None = None
    lines: Callable[[], int] | None = None
    continues: bool = False
    estimator: Callable[[], float] | None = None

    @functools.cached_property
    def counted(self) -> int:
        """The number of records, by reading them if need be."""
        if self.count is not None:
            return self.count
        return sum(self.counter() if self.counter else (len(piece.data) for piece in self.read()))

    def numbered(self) -> Iterator[Records]:
        """Like `read`, with `rows` in every piece."""
        first = 0
        for piece in self.read():
            rows = np.arange(first, first := first + len(piece.data))
            yield dataclasses.replace(piece, rows=rows) if piece.rows is None else piece

    def lazy_pieces(self) -> Iterator[Callable[[], Records]]:
        """Like `unparsed`, for every chunk."""
        if self.unparsed:
            return self.unparsed()
        return ((lambda piece=piece: piece) for piece in self.numbered())  # type: ignore[misc]

    def locate(self, index: int) -> Location:
        """Says where the good record with an index is. It reads the chunk up to there."""
        for piece in self.numbered():
            if index < len(piece.data):
                return self.where(int(piece.rows[index]))
            index -= len(piece.data)
        return self.where(0)


@dataclasses.dataclass(eq=False)
class FileChunks(Sequence[ChunkReader]):
    """The chunks of some files. Each is made when it is asked for, so they cost only the files.

    Attributes:
      counts: How many chunks each file has.
      sizes_of: Gives the sizes of some chunks, from their files' numbers and their places there.
      make: Makes a chunk, from its file's number, its place there and its size.
      recut: Gives the same records in the chunks of an order's `cut`.
      are_counted: Whether each has its `count`.
      are_even: Whether none is much larger than the others, as a whole compressed file is.
    """

    counts: np.ndarray
    sizes_of: Callable[[np.ndarray, np.ndarray], np.ndarray]
    make: Callable[[int, int, int], ChunkReader]
    recut: Callable[[Cut], Sequence[ChunkReader]]
    are_counted: bool = False
    are_even: bool = True

    def __post_init__(self) -> None:
        self._edges = columns.offsets_of(self.counts)
        self._made: MutableMapping[int, ChunkReader] = {}
        if len(self) > _KEPT_CHUNKS:
            self._made = weakref.WeakValueDictionary()

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        if isinstance(number, range):
            return [self[each] for each in number]

        chunk = self._made.get(number)
        if chunk is None:
            file = self.files_of(np.array([number]))
            place = number - self._edges[file]
            chunk = self.make(int(file[0]), int(place[0]), int(self.sizes_of(file, place)[0]))
            chunk = self._made.setdefault(number, chunk)
        return chunk

    def files_of(self, numbers: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._edges, numbers, "right") - 1

    def files_and_sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the file and the size of every chunk."""
        files = np.repeat(np.arange(len(self.counts)), self.counts)
        return files, self.sizes_of(files, columns.positions(self.counts))


def changed_chunks(
    chunks: Sequence[ChunkReader],
    change: Callable[[int, ChunkReader], ChunkReader],
    keeps_counts: bool = True,
) -> Sequence[ChunkReader]:
    """Returns what a function makes of each chunk and its number. It must keep their sizes."""
    if not isinstance(chunks, FileChunks):
        return [change(number, chunk) for number, chunk in enumerate(chunks)]
    firsts = columns.offsets_of(chunks.counts)

    def make(file: int, place: int, size: int) -> ChunkReader:
        return change(int(firsts[file]) + place, chunks.make(file, place, size))

    def recut(cut: Cut) -> Sequence[ChunkReader]:
        return changed_chunks(chunks.recut(cut), change, keeps_counts)

    are_counted = chunks.are_counted and keeps_counts
    return dataclasses.replace(chunks, make=make, recut=recut, are_counted=are_counted)


@dataclasses.dataclass(frozen=True)
class StoredCounts:
    """What sizes, headers or footers say of a split, so that no record need be read.

    Attributes:
      records, tokens: Those of the whole split, if they are at hand.
      records_in: Gives the records of one file, with a request or two.
      index: Says where each record lies, in files of tokens.
    """

    records: int | None = None
    tokens: int | None = None
    records_in: Callable[[File], int] | None = None
    index: TokenIndex | None = None


@dataclasses.dataclass(frozen=True)
class Listing:
    """A split as it is now.

    Attributes:
      spec: The spec of one record.
      chunks: All the records, in order.
      files: The files that hold them. Their content identifies the data.
      identity: What else identifies the data, the same on any machine and at any path: the
        options that change how it is parsed, or a digest of data that is in no file.
      max_skipped_share: The share of bad records past which reading stops.
      nondeterminism: Why reading a chunk twice may give other records, if it may.
      on_demand: Gives the same chunks with only some fields parsed, if the format allows that.
      located: The fields that say where a record is stored. No order may depend on them.
      stamp: Writes into the `meta` of a block that was just read. It also gets the number of the
        chunk, and `Records.rows` and `Records.ids` for the block's records.
      options: `identity` without the names of the files, if that has them.
      stored: What is known of the records without reading them.
    """

    spec: specs.Spec
    chunks: Sequence[ChunkReader]
    files: Sequence[File] = ()
    identity: str = ""
    max_skipped_share: float = 1.0
    nondeterminism: Sequence[str] = ()
    on_demand: Callable[[Projection], Listing] | None = None
    located: Sequence[str] = ()
    stamp: Callable[[Block, int, np.ndarray, pa.Array | None], None] | None = None
    options: str | None = None
    stored: StoredCounts = StoredCounts()

    def weight(self, data: pa.Array) -> int:
        """Returns about how many bytes some records take, wherever they are stored."""
        return columns.weight(data) - sum(columns.weight(data.field(key)) for key in self.located)

    @functools.cached_property
    def size(self) -> int:
        return self.table.size

    def counts(self) -> list[int]:
        """Returns the number of records in each chunk, by reading them if need be."""
        if all(chunk.count is not None for chunk in self.chunks):
            return [chunk.counted for chunk in self.chunks]
        jobs = ((functools.partial(getattr, chunk, "counted"), None) for chunk in self.chunks)
        return [count for count, _ in threads.in_parallel(jobs, threads.count())]

    @functools.cached_property
    def table(self) -> ChunkTable:
        """What an order needs to know of the chunks."""
        if isinstance(self.chunks, FileChunks):
            files, sizes = self.chunks.files_and_sizes()
            is_spooled = np.zeros(len(sizes), bool)
            uncounted_bytes = 0 if self.chunks.are_counted else int(sizes.sum())
        else:
            file_numbers: dict[str, int] = {}
            for chunk in self.chunks:
                file_numbers.setdefault(chunk.group, len(file_numbers))
            files = np.array([file_numbers[chunk.group] for chunk in self.chunks], np.int64)
            sizes = np.array([chunk.size for chunk in self.chunks], np.int64)
            is_spooled = np.array([chunk.spooled for chunk in self.chunks], bool)
            uncounted_bytes = sum(chunk.size for chunk in self.chunks if chunk.count is None)

        return ChunkTable(
            sizes=sizes,
            files=files,
            is_spooled=is_spooled,
            file_count=len(self.files),
            uncounted_bytes=uncounted_bytes,
            counts=self.counts,
            nondeterminism=next(iter(self.nondeterminism), None),
        )

    def has_many_chunks(self, lanes: int) -> bool:
        """Returns whether its chunks can be dealt by number, with no `table`."""
        chunks = self.chunks
        if not (isinstance(chunks, FileChunks) and chunks.are_even):
            return False
        return kinds.has_many_chunks(len(chunks), len(chunks.counts), lanes)

    def recut(self, cut: Cut) -> Listing:
        """Returns the listing with the chunks that an order asks for."""
        if not isinstance(self.chunks, FileChunks):
            return self

        def on_demand(demand: Projection) -> Listing:
            return self.narrowed(demand).recut(cut)

        chunks = self.chunks.recut(cut)
        return dataclasses.replace(self, chunks=chunks, on_demand=self.on_demand and on_demand)

    def narrowed(self, demand: Projection | None) -> Listing:
        """Returns the listing for a task that needs no more than this of each record."""
        return self.on_demand(demand) if demand and self.on_demand else self
