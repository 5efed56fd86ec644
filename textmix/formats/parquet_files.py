"""Cuts Parquet files into chunks of row groups."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from textmix import files
from textmix.core import shards
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES
from textmix.formats import row_ranges
from textmix.formats.bad_records import BadRecords
from textmix.formats.row_ranges import RowRange
from textmix.formats.selection import Selection
from textmix.order.orders import Cut
from textmix.readers import spooling
from textmix.readers.chunks import ChunkReader, FileChunks, Location, Records

_FOOTERS_AT_ONCE = 32
_BATCH_ROWS = 2048  # Bounds a batch of values that a dictionary makes look small.

# These decide the order, so a change to one needs a new kind of order.
_FEW_FILES = 256  # All footers are read at the start only up to so many files,
_FEW_BYTES = 1 << 30  # and so many bytes of rows.
_LEAST_SHARE_BYTES = 4 << 20
_BYTES_PER_FOOTER_BYTE = 32
_LEAST_SHARES = 16384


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


def _read_footer(file: files.File) -> ParquetFile:
    with _explained(file):
        footer = pq.read_metadata(storage.RangeFile(file))
        return ParquetFile(file, footer, footer.schema.to_arrow_schema())


_open = functools.lru_cache(1 << 15)(_read_footer)  # A task lists its files several times.
_open_briefly = functools.lru_cache(16)(_read_footer)  # For a split whose footers are not all kept.


def row_count(file: files.File) -> int:
    return _open_briefly(file).footer.num_rows


def telling_schemas(
    listed: Sequence[files.File], fields: Sequence[str] | None, defaults: Collection[str]
) -> list[pa.Schema]:
    """Returns the schemas of the first files, up to where each column's type is known.

    A column that may be missing, or that has held only nulls, is looked for in few files.
    """
    schemas: list[pa.Schema] = []
    types: dict[str, pa.DataType] = {}

    def is_lacking(name: str) -> bool:
        return not any(f"{name}.".startswith(f"{column}.") for column in types)

    for file in listed:
        schemas.append((_open_briefly if schemas else _open)(file).schema)
        for field in schemas[-1]:
            if pa.types.is_null(types.get(field.name, pa.null())):
                types[field.name] = field.type

        lacks_field = any(is_lacking(name) for name in fields or () if name not in defaults)
        is_unsure = any(map(is_lacking, defaults)) or any(map(pa.types.is_null, types.values()))
        if not lacks_field and (not is_unsure or len(schemas) >= _FEW_FILES):
            break
    return schemas


def open_all(listed: Sequence[files.File]) -> list[ParquetFile]:
    """Reads the footers in parallel. A job of the shared pool may call this, so it has its own."""
    if len(listed) == 1:
        return [_open(listed[0])]
    with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as pool:
        return list(pool.map(_open, listed))


def _leaf_columns(footer: pq.FileMetaData, names: Sequence[str]) -> list[int]:
    prefixes = tuple(f"{name}." for name in names)
    schema = footer.schema
    return [i for i in range(len(schema)) if f"{schema.column(i).path}.".startswith(prefixes)]


@dataclasses.dataclass
class _RowGroups:
    """Consecutive row groups of one file."""

    opened: ParquetFile
    first: int
    groups: list[int] = dataclasses.field(default_factory=list)
    count: int = 0
    size: int = 0

    def add(self, index: int, leaf_columns: Sequence[int]) -> None:
        """Adds the next row group. Only some columns count for the size."""
        group = self.opened.footer.row_group(index)
        self.groups.append(index)
        self.count += group.num_rows
        self.size += sum(group.column(column).total_uncompressed_size for column in leaf_columns)
        self.size += 8 * group.num_rows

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
            batches = self._batches(names, None)
            if "INT96" in kinds:
                batches = map(_with_right_dates, batches, self._batches(names, "us"))
            yield from batches

    def ranges(self, names: Sequence[str], spools: bool) -> list[RowRange]:
        """A row group can only be read from its start, so one that is cut up must be spooled."""
        path = self.opened.file.path
        read = functools.partial(self.read, names)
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
    arrays = [
        (fine if fine.cast(wide.type, safe=False).equals(wide) else wide).cast(
            _text_dates(wide.type)
        )
        for fine, wide in zip(nanos.columns, micros.columns, strict=True)
    ]
    return pa.record_batch(arrays, nanos.schema.names)


def _row_groups(opened: ParquetFile, names: Sequence[str], least: int) -> Iterator[_RowGroups]:
    """Joins row groups until these columns of theirs take `least` bytes."""
    footer = opened.footer
    wanted = _leaf_columns(opened.footer, names)
    run = _RowGroups(opened, 0)
    for index in range(footer.num_row_groups):
        run.add(index, wanted)
        if run.count and (run.size >= least or index == footer.num_row_groups - 1):
            yield run
            run = _RowGroups(opened, run.first + run.count)


def _for_file(chosen: Selection, opened: ParquetFile, first: ParquetFile) -> Selection:
    """Returns the selection for a file whose columns may differ from those of the first."""
    if opened.schema == first.schema:
        return chosen
    return chosen.for_table(opened.schema, first.file.path, opened.file.path)


def _of_row_groups(
    listed: Sequence[files.File], chosen: Selection, bad: BadRecords
) -> list[ChunkReader]:
    """Reads every footer, and makes a chunk of each few row groups."""
    opened = open_all(listed)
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


class _Shares:
    """Cuts each file by its size alone, so that its footer is read only with its records.

    Chunk k of a file's n has the k-th n-th of its row groups, which may be none. The largest file
    shows how large row groups and footers are.

    Attributes:
      unpacked_bytes: About how large all the rows are.
      counts: How many chunks each file has.
    """

    def __init__(self, listed: Sequence[files.File], chosen: Selection, bad: BadRecords):
        self._listed = listed
        self._chosen = chosen
        self._bad = bad
        self._every = [field.name for field in chosen.kind]

        largest = _open(max(listed, key=lambda file: file.size))
        footer = largest.footer
        group_count = max(footer.num_row_groups, 1)
        sample_bytes = max(self._groups(largest, range(footer.num_row_groups)).size, 1)
        sizes = np.array([file.size for file in listed]) * (sample_bytes / largest.file.size)
        self.unpacked_bytes = sizes.sum()

        # A chunk is worth its footer, unless that would leave too few chunks for many lanes.
        worthwhile = max(_LEAST_SHARE_BYTES, _BYTES_PER_FOOTER_BYTE * footer.serialized_size)
        chunk_bytes = min(worthwhile, max(self.unpacked_bytes / _LEAST_SHARES, PIECE_BYTES))
        chunk_bytes = max(chunk_bytes, sample_bytes / group_count)
        self.counts = np.maximum(np.round(sizes / chunk_bytes), 1).astype(np.int64)
        self._chunk_sizes = (sizes / self.counts).astype(np.int64)

    def _groups(self, opened: ParquetFile, indices: range) -> _RowGroups:
        footer = opened.footer
        first = sum(footer.row_group(index).num_rows for index in range(indices.start))
        wanted = _leaf_columns(footer, self._every)
        run = _RowGroups(opened, first)
        for index in indices:
            run.add(index, wanted)
        return run

    def _own_groups(self, number: int, place: int) -> _RowGroups:
        opened = _open_briefly(self._listed[number])
        share = ShardInfo(place, int(self.counts[number]))
        return self._groups(opened, range(*shards.bounds(opened.footer.num_row_groups, share)))

    def _read(self, number: int, place: int) -> Iterator[Records]:
        run = self._own_groups(number, place)
        if run.count:
            columns = run.opened.schema.names
            (rows,) = run.ranges(self._chosen.needed(columns) or columns[:1], spools=False)
            own = _for_file(self._chosen, run.opened, _open(self._listed[0]))
            yield from row_ranges.chunk(rows, own.decode, self._bad, "row").read()

    def sizes(self, numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self._chunk_sizes[numbers]

    def make(self, number: int, place: int, size: int) -> ChunkReader:
        path = self._listed[number].path
        first_row = functools.cache(lambda: self._own_groups(number, place).first)

        def where(row: int) -> Location:
            return Location(path, first_row() + row + 1, "row")

        def counter() -> list[int]:
            return [self._own_groups(number, place).count]

        read = functools.partial(self._read, number, place)
        return ChunkReader(
            read, size, where, group=path, counter=None if self._bad.skips else counter
        )


def chunks(
    listed: Sequence[files.File], chosen: Selection, bad: BadRecords, cut: Cut | None = None
) -> Sequence[ChunkReader]:
    """Returns the chunks of some files. Their edges do not depend on what a task needs."""
    if cut == "coarse":
        return _of_row_groups(listed, chosen, bad)
    shares = _Shares(listed, chosen, bad)
    if len(listed) <= _FEW_FILES and shares.unpacked_bytes <= _FEW_BYTES:
        return _of_row_groups(listed, chosen, bad)
    recut = functools.partial(chunks, listed, chosen, bad)
    return FileChunks(shares.counts, shares.sizes, shares.make, recut)


def column_ranges(file: files.File, name: str, count: int) -> list[RowRange]:
    """Returns the rows of one binary column, which must have this many."""

    def read(run: _RowGroups) -> Iterator[pa.Array]:
        return (batch.column(name).cast(pa.large_binary()) for batch in run.read([name]))

    if (held := _open(file).footer.num_rows) != count:
        raise TextmixError(
            f"{file.path} holds {held} records, but its dataset lists {count}. TFDS 4.9.10 drops "
            "records when it writes over 100 to a Parquet file. Prepare it in another file_format."
        )
    least = PIECE_BYTES * storage.pieces_per_chunk([file]) * 3 // 4
    return [
        RowRange(file.path, functools.partial(read, run), run.size, run.first, run.count)
        for run in _row_groups(_open(file), [name], least)
    ]
