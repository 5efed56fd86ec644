"""The base class for a format of a user's own."""

import abc
import collections
import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from textmix import files, fingerprints
from textmix.core.errors import TextmixError
from textmix.core.projection import Projection
from textmix.core.steps import describe
from textmix.formats import record_batches, row_ranges, selection, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.formats.selection import Selection
from textmix.readers import spooling
from textmix.readers.chunks import ChunkReader, Listing, Records
from textmix.sources import names
from textmix.sources.base import ChunkedSource


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A part of a split that can be read alone.

    Attributes:
      name: Tells it from the split's other chunks. A record without an id is `name:row`, from 1.
      size: About how many bytes it has. Some megabytes shuffle, shard and resume best.
      version: Any text. Another size or version means other content.
    """

    name: str
    size: int
    version: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise TextmixError(f"A Chunk's name must be a text, not {self.name!r}.")
        if not isinstance(self.size, numbers.Integral) or self.size < 0:
            raise TextmixError(
                f"The size of the Chunk {self.name!r} must be a number of bytes, not {self.size!r}."
            )
        if not isinstance(self.version, str):
            raise TextmixError(
                f"The version of the Chunk {self.name!r} must be a text, not {self.version!r}."
            )


def _as_file(chunk: Chunk) -> files.File:
    """Returns what caches and states record of a chunk. Its version is never empty."""
    return files.DescribedFile(chunk.name, int(chunk.size), f"{chunk.name} {chunk.version}")


class ArrowDataSource(ChunkedSource):
    """The base class for a format of your own. A subclass has `list_chunks` and `read_chunk`.

    It then shuffles, shards, resumes, names its documents, and is cached a chunk at a time. The
    fields are those of the split's first records, and are read as `ParquetDataSource` reads its
    own. Caches and states notice another chunk, and other code in `read_chunk`, but no other
    attribute of the source: put whatever else decides the records into each chunk's version.

    Args:
      splits: The names of the splits.
      caching_permitted: Whether tasks over this source may be cached.
      on_error: "skip" counts and skips the records with a null in a field that a step reads.
      max_skipped_share: The share of skipped records past which reading stops.
      defaults: The value of each field that may be missing or null, by name or dotted path.
    """

    _has_columns = True

    def __init__(
        self,
        splits: Iterable[str],
        *,
        caching_permitted: bool = True,
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
        defaults: Mapping[str, Any] | None = None,
    ):
        super().__init__(splits, None, caching_permitted)
        self._defaults = selection.as_defaults(defaults)
        self._bad = BadRecords(on_error, max_skipped_share)

    @abc.abstractmethod
    def list_chunks(self, split: str) -> Iterable[Chunk]:
        """Returns the chunks of a split, in a fixed order."""

    @abc.abstractmethod
    def read_chunk(self, chunk: Chunk, fields: list[str] | None) -> Iterable[pa.RecordBatch]:
        """Yields a chunk's records, the same every time, in batches of any size.

        `fields` names the columns that are needed, or is None for all. More may be given. Any
        thread may call it, and may ask for the next batch.
        """

    def _checked_chunks(self, split: str) -> list[Chunk]:
        method = f"{type(self).__name__}.list_chunks"
        chunks = list(self.list_chunks(split))
        for chunk in chunks:
            if not isinstance(chunk, Chunk):
                raise TextmixError(f"{method} must give textmix.Chunks, not {chunk!r:.80}.")

        name_counts = collections.Counter(chunk.name for chunk in chunks)
        for name, count in name_counts.items():
            if count > 1:
                raise TextmixError(f"{method} gave {count} chunks named {name!r}. Rename them.")
        return chunks

    @contextlib.contextmanager
    def _reading(self, chunk: Chunk) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A user's code may fail in any way.
            raise TextmixError(
                f"{type(self).__name__} cannot read the chunk {chunk.name!r}: {describe(error)}"
            ) from error

    def _batches(self, chunk: Chunk, fields: list[str] | None) -> Iterator[pa.RecordBatch]:
        for batch in self.read_chunk(chunk, fields):
            if not isinstance(batch, pa.RecordBatch | pa.Table):
                raise TextmixError(
                    f"read_chunk must yield pyarrow.RecordBatches, not {type(batch).__name__}. "
                    "pyarrow.RecordBatch.from_pylist makes one of a list of dicts."
                )
            yield batch

    def _tables(self, chunk: Chunk, fields: list[str] | None) -> Generator[pa.Table, None, None]:
        with self._reading(chunk):
            yield from record_batches.joined(self._batches(chunk, fields))

    def _first_schema(self, chunks: Sequence[Chunk]) -> tuple[pa.Schema, str] | None:
        """Returns the schema of the first records, and the name of their chunk."""
        for chunk in chunks:
            with contextlib.closing(self._tables(chunk, None)) as chunk_tables:
                table = next(chunk_tables, None)
            if table is not None and table.num_rows:
                return table.schema, chunk.name
        return None

    def _reader(self, chunk: Chunk, chosen: Selection, names: list[str], first: str) -> ChunkReader:
        """Returns what reads some columns of a chunk. `first` names the one that gave the types."""

        def decode(table: pa.Table) -> tuple[pa.Array, dict[int, str]]:
            return chosen.for_table(table.schema, first, chunk.name).decode(table)

        read = functools.partial(self._tables, chunk, names)
        rows = row_ranges.RowRange(chunk.name, read, int(chunk.size))
        reader = row_ranges.chunk(rows, decode, self._bad, "row")

        def even_pieces() -> Iterator[Records]:
            return record_batches.in_even_pieces(reader.read())

        return dataclasses.replace(reader, read=even_pieces)

    def _list(self, split: str) -> Listing:
        chunks = self._checked_chunks(split)
        described = [_as_file(chunk) for chunk in chunks]
        first = self._first_schema(chunks)
        if first is None:
            return Listing({}, [], described)

        schema, first_name = first
        chosen = selection.of_tables([schema], None, self._defaults, first_name)
        code = fingerprints.digest(type(self).read_chunk)
        leaves = list(tables.leaves(chosen.kind))
        options = repr(("arrow", code, leaves, self._bad.skips, self._defaults))
        identity = f"{options} {fingerprints.digest(repr(described))}"

        def listing(projection: Projection | None) -> Listing:
            own = dataclasses.replace(chosen, demand=projection)
            names = own.needed(schema.names) or schema.names[:1]  # One column counts the rows.
            readers = [self._reader(chunk, own, names, first_name) for chunk in chunks]
            return Listing(
                own.spec,
                spooling.spread(readers),
                described,
                identity,
                max_skipped_share=self._bad.max_share,
                on_demand=listing,
                options=options,
            )

        return listing(None)

    def _reads_files_apart(self, split: str) -> bool:
        return True

    def _file_names(
        self, split: str, listed: Sequence[files.File], naming: names.Naming = names.SHARED
    ) -> dict[str, str]:
        return {file.path: file.path for file in listed}

    def list_shards(self, split: str) -> Sequence[str]:
        self._check_split(split)
        return [chunk.name for chunk in self._checked_chunks(split)]
