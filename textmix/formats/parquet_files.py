"""Cuts Parquet files into spans."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from textmix import files
from textmix.engine.errors import TextmixError
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES
from textmix.formats.row_ranges import RowRange
from textmix.reading import spooling

_BATCH_ROWS = 2048  # Bounds a batch of values that a dictionary makes look small.


@contextlib.contextmanager
def _explained(file: files.File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise TextmixError(
            f"Cannot read {file.path} as Parquet: {error} Check that the pattern matches only "
            "whole Parquet files."
        ) from error


@functools.lru_cache(256)
def metadata(file: files.File) -> pq.FileMetaData:
    with _explained(file):
        return pq.read_metadata(storage.Reader(file))


def schema(file: files.File) -> pa.Schema:
    with _explained(file):
        return metadata(file).schema.to_arrow_schema()


@dataclasses.dataclass
class _Run:
    """Consecutive row groups of one file."""

    file: files.File
    footer: pq.FileMetaData
    names: Sequence[str]
    first: int
    groups: list[int] = dataclasses.field(default_factory=list)
    count: int = 0
    size: int = 0

    @property
    def piece_rows(self) -> int:
        return math.ceil(self.count * PIECE_BYTES / max(self.size, 1))

    def read(self) -> Iterator[pa.RecordBatch]:
        if self.size > self.count * 2 * storage.MAX_RECORD_BYTES:
            where = f"{self.file.path}, row {self.first + 1}"
            raise TextmixError(f"{where}: {storage.TOO_LARGE} Cut it into smaller ones.")
        with _explained(self.file):
            reader = pq.ParquetFile(
                storage.Reader(self.file),
                metadata=self.footer,
                buffer_size=PIECE_BYTES * storage.pieces_per_chunk([self.file]),
                pre_buffer=False,
                page_checksum_verification=True,
            )
            rows = min(self.piece_rows, _BATCH_ROWS)
            yield from reader.iter_batches(rows, self.groups, self.names, use_threads=False)

    def whole(self) -> list[RowRange]:
        return [RowRange(self.file.path, self.read, self.size, self.first, self.count)]

    def in_parts(self) -> list[RowRange]:
        table, step = _Unpacked(self.read), self.piece_rows
        found = []
        for start in range(0, self.count, step):
            count = min(step, self.count - start)
            read = functools.partial(table.read, start, count)
            size = self.size * count // self.count
            found.append(RowRange(self.file.path, read, size, self.first + start, count, True))
        return found


class _Unpacked:
    """A row group can only be read from its start, so a large one is spooled on first use."""

    def __init__(self, batches: Callable[[], Iterator[pa.RecordBatch]]):
        self._batches = batches
        self._lock = threading.Lock()
        self._table: pa.Table | None = None

    def read(self, start: int, count: int) -> Iterator[pa.RecordBatch]:
        with self._lock:
            if self._table is None:
                self._table = pa.Table.from_batches(spooling.mapped(self._batches()))
        return iter(self._table.slice(start, count).to_batches())


def _runs(file: files.File, names: Sequence[str], least: int) -> Iterator[_Run]:
    footer = metadata(file)
    paths = [footer.schema.column(index).path for index in range(footer.num_columns)]
    prefixes = tuple(f"{name}." for name in names)
    wanted = [index for index, path in enumerate(paths) if f"{path}.".startswith(prefixes)]
    run = _Run(file, footer, names, 0)
    for index in range(footer.num_row_groups):
        group = footer.row_group(index)
        run.groups.append(index)
        run.count += group.num_rows
        run.size += sum(group.column(column).total_uncompressed_size for column in wanted)
        run.size += 8 * group.num_rows
        if run.count and (run.size >= least or index == footer.num_row_groups - 1):
            yield run
            run = _Run(file, footer, names, run.first + run.count)


def cut(listed: Sequence[files.File], names: Sequence[str]) -> list[RowRange]:
    """Returns spans of record batches that hold these top-level columns."""
    least = PIECE_BYTES * storage.pieces_per_chunk(listed) // 2
    runs = [run for file in listed for run in _runs(file, names, least)]
    large = spooling.threshold(sum(run.size for run in runs))
    return [span for run in runs for span in (run.in_parts() if run.size > large else run.whole())]


def column_spans(file: files.File, name: str, count: int) -> list[RowRange]:
    """Returns spans of one binary column, which must have this many rows."""

    def read(run: _Run) -> Iterator[pa.Array]:
        return (batch.column(name).cast(pa.large_binary()) for batch in run.read())

    if (found := metadata(file).num_rows) != count:
        raise TextmixError(
            f"{file.path} holds {found} records, but its dataset lists {count}. TFDS 4.9.10 drops "
            "records when it writes over 100 to a Parquet file. Prepare it in another file_format."
        )
    runs = _runs(file, [name], PIECE_BYTES * storage.pieces_per_chunk([file]) * 3 // 4)
    return [
        RowRange(file.path, functools.partial(read, run), run.size, run.first, run.count)
        for run in runs
    ]
