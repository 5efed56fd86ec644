"""Cuts Parquet files into chunks of row groups."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from textmix import files
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES
from textmix.formats import row_ranges
from textmix.formats.bad_records import BadRecords
from textmix.formats.row_ranges import RowRange
from textmix.formats.selection import Selection
from textmix.readers import spooling
from textmix.readers.chunks import ChunkReader

_FOOTERS_AT_ONCE = 32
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


class ParquetFile(NamedTuple):
    """A file with its footer."""

    file: files.File
    footer: pq.FileMetaData
    schema: pa.Schema


@functools.lru_cache(1 << 15)  # A task lists its files several times as it starts.
def _open(file: files.File) -> ParquetFile:
    with _explained(file):
        footer = pq.read_metadata(storage.RangeFile(file))
        return ParquetFile(file, footer, footer.schema.to_arrow_schema())


def open_all(listed: Sequence[files.File]) -> list[ParquetFile]:
    """Reads the footers in parallel. A job of the shared pool may call this, so it has its own."""
    if len(listed) == 1:
        return [_open(listed[0])]
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        return list(pool.map(_open, listed))


def _leaf_columns(footer: pq.FileMetaData, names: Sequence[str]) -> list[int]:
    prefixes, schema = tuple(f"{name}." for name in names), footer.schema
    return [i for i in range(len(schema)) if f"{schema.column(i).path}.".startswith(prefixes)]


@dataclasses.dataclass
class _RowGroups:
    """Consecutive row groups of one file."""

    opened: ParquetFile
    first: int
    groups: list[int] = dataclasses.field(default_factory=list)
    count: int = 0
    size: int = 0

    @property
    def piece_rows(self) -> int:
        return math.ceil(self.count * PIECE_BYTES / max(self.size, 1))

    def _batches(self, names: Sequence[str], unit: str | None) -> Iterator[pa.RecordBatch]:
        reader = pq.ParquetFile(
            storage.RangeFile(self.opened.file),
            metadata=self.opened.footer,
            buffer_size=PIECE_BYTES * storage.pieces_per_chunk([self.opened.file]),
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=unit,
        )
        rows = min(self.piece_rows, _BATCH_ROWS)
        return reader.iter_batches(rows, self.groups, names, use_threads=False)

    def read(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        file, footer, _ = self.opened
        if self.size > self.count * 2 * storage.MAX_RECORD_BYTES:
            where = f"{file.path}, row {self.first + 1}"
            raise TextmixError(f"{where}: {storage.TOO_LARGE} Cut it into smaller ones.")
        kinds = {footer.schema.column(i).physical_type for i in _leaf_columns(footer, names)}
        with _explained(file):
            found = self._batches(names, None)
            if "INT96" in kinds:
                found = map(_with_right_dates, found, self._batches(names, "us"))
            yield from found

    def ranges(self, names: Sequence[str], spools: bool) -> list[RowRange]:
        """A row group can only be read from its start, so one that is cut up must be spooled."""
        path, read = self.opened.file.path, functools.partial(self.read, names)
        if not spools:
            return [RowRange(path, read, self.size, self.first, self.count)]
        spool = spooling.Spool(read)

        def part(start: int) -> RowRange:
            count = min(self.piece_rows, self.count - start)
            return RowRange(
                path,
                lambda: iter(spool.table().slice(start, count).to_batches()),
                self.size * count // self.count,
                self.first + start,
                count,
                spooled=True,
            )

        return list(map(part, range(0, self.count, self.piece_rows)))


def _text_dates(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_text_dates(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_text_dates(kind.key_type), _text_dates(kind.item_type))
    if pa.types.is_list(kind):
        return pa.list_(_text_dates(kind.value_type))
    return pa.large_string() if pa.types.is_timestamp(kind) else kind


def _with_right_dates(nanos: pa.RecordBatch, micros: pa.RecordBatch) -> pa.RecordBatch:
    """Returns a batch with its dates as text. Nanoseconds overflow outside 1678 to 2261."""
    found = [
        (fine if fine.cast(wide.type, safe=False).equals(wide) else wide).cast(
            _text_dates(wide.type)
        )
        for fine, wide in zip(nanos.columns, micros.columns, strict=True)
    ]
    return pa.record_batch(found, nanos.schema.names)


def _row_groups(opened: ParquetFile, names: Sequence[str], least: int) -> Iterator[_RowGroups]:
    """Joins row groups until these columns of theirs take `least` bytes."""
    footer, wanted = opened.footer, _leaf_columns(opened.footer, names)
    run = _RowGroups(opened, 0)
    for index in range(footer.num_row_groups):
        group = footer.row_group(index)
        run.groups.append(index)
        run.count += group.num_rows
        run.size += sum(group.column(column).total_uncompressed_size for column in wanted)
        run.size += 8 * group.num_rows
        if run.count and (run.size >= least or index == footer.num_row_groups - 1):
            yield run
            run = _RowGroups(opened, run.first + run.count)


def _for_file(chosen: Selection, opened: ParquetFile, first: ParquetFile) -> Selection:
    """Returns the selection for a file whose columns may differ from those of the first."""
    if opened.schema == first.schema:
        return chosen
    return chosen.for_table(opened.schema, first.file.path, opened.file.path)


def chunks(opened: Sequence[ParquetFile], chosen: Selection, bad: BadRecords) -> list[ChunkReader]:
    """Returns the chunks of some files. Their edges do not depend on what a task needs."""
    least = PIECE_BYTES * storage.pieces_per_chunk([each.file for each in opened]) // 2
    every = [field.name for field in chosen.kind]
    by_file = [list(_row_groups(each, every, least)) for each in opened]
    large = spooling.threshold(sum(run.size for runs in by_file for run in runs))

    def of_file(file: ParquetFile, runs: list[_RowGroups]) -> list[ChunkReader]:
        own = functools.cache(functools.partial(_for_file, chosen, file, opened[0]))
        if chosen.demand:  # Without one, it may yet turn out that no step reads the odd field.
            own()
        names = chosen.needed(file.schema.names) or file.schema.names[:1]  # One counts the rows.
        return [
            row_ranges.chunk(rows, lambda batch: own().decode(batch), bad, "row")
            for run in runs
            for rows in run.ranges(names, run.size > large)
        ]

    return [chunk for pair in zip(opened, by_file, strict=True) for chunk in of_file(*pair)]


def column_ranges(file: files.File, name: str, count: int) -> list[RowRange]:
    """Returns the rows of one binary column, which must have this many."""

    def read(run: _RowGroups) -> Iterator[pa.Array]:
        return (batch.column(name).cast(pa.large_binary()) for batch in run.read([name]))

    if (found := _open(file).footer.num_rows) != count:
        raise TextmixError(
            f"{file.path} holds {found} records, but its dataset lists {count}. TFDS 4.9.10 drops "
            "records when it writes over 100 to a Parquet file. Prepare it in another file_format."
        )
    least = PIECE_BYTES * storage.pieces_per_chunk([file]) * 3 // 4
    return [
        RowRange(file.path, functools.partial(read, run), run.size, run.first, run.count)
        for run in _row_groups(_open(file), [name], least)
    ]
