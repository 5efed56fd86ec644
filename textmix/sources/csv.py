"""A source over CSV and TSV files."""

import codecs
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from textmix import files
from textmix.engine import columns as cols
from textmix.engine import specs
from textmix.engine.errors import TextmixError
from textmix.files import storage
from textmix.formats import csv_header, csv_rows, decoding, lines, record_index, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.formats.csv_header import Layout
from textmix.reading import spooling
from textmix.reading.chunks import Chunk, Listing, Location, Piece
from textmix.sources.patterns import PatternSource

_NAMES = {",": "comma", "\t": "tab", ";": "semicolon"}
_MISQUOTED = (
    "a field opens with a quote and does not end with one. Quote the whole field and double the "
    "quotes within it, or pass quoted=False if quotes are plain text."
)


class CsvDataSource(PatternSource):
    """Reads each row of a CSV or TSV file as a dict of scalar strings. Nothing is retyped.

    Blank rows and a title above the header are passed over.

    Args:
      split_to_filepattern: For each split, a path, a pattern or a list of them.
      delimiter: One character. By default, the one of comma, tab, semicolon and bar that fits.
      columns: The columns to read, matched to the header whatever its case and spaces. By
        default, all that have a name.
      header: False if the files have no header. `columns` then names all their fields, in order.
      quoted: False if quotes are plain text, as in many TSV files.
      num_input_examples: The number of examples in each split. By default they are counted.
      caching_permitted: Whether tasks over this source may be cached.
      compression_type: "GZIP", "ZLIB", "ZSTD", "BZ2", "XZ" or "". By default, the file's ending.
      buffer_size: How many bytes to fetch at a time.
      encoding: The files' encoding. Examples are always UTF-8.
      on_error: "skip" counts and skips bad rows.
      max_skipped_share: The share of skipped rows past which reading stops.
    """

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        delimiter: str | None = None,
        columns: Iterable[str] | None = None,
        *,
        header: bool = True,
        quoted: bool = True,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        encoding: str = "utf-8",
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        super().__init__(split_to_filepattern, num_input_examples, caching_permitted)
        is_byte = isinstance(delimiter, str) and len(delimiter.encode()) == 1
        if delimiter is not None and (not is_byte or delimiter in '\r\n"'):
            raise TextmixError(
                f"delimiter must be one ASCII character, such as ',' or '\\t', not {delimiter!r}."
            )
        self._columns = tables.as_fields(columns, "columns")
        if not header and not self._columns:
            raise TextmixError("With header=False, name all the fields in columns=[...].")
        if self._columns and len(set(self._columns)) < len(self._columns):
            raise TextmixError(f"columns holds a name twice: {self._columns}. Rename one.")
        self._delimiter, self._header, self._quoted = delimiter, bool(header), bool(quoted)
        self._storage = storage.Storage(compression_type, buffer_size)
        self._encoding = decoding.canonical(encoding)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _layout(self, text: lines.TextFile, names: tuple[str, ...] | None) -> Layout | None:
        return csv_header.find(text, self._delimiter, self._quoted, names, self._header)

    def _list(self, split: str) -> Listing:
        found = self._files(split)
        texts = [lines.TextFile(file, self._storage, self._encoding) for file in found]
        layouts = filter(None, (self._layout(text, None) for text in texts))
        names = self._columns or next((tuple(layout.positions) for layout in layouts), ())
        spec = dict.fromkeys(names, specs.TEXT)
        step = storage.pieces_per_chunk(found) if record_index.is_worthwhile(found) else 0
        # In some encodings, the byte of a bar may be half of a character.
        is_plain = self._encoding == "utf-8" or self._delimiter in (None, *_NAMES)
        chunks = []
        for text in texts if names else ():
            table = _Table(text, spec, functools.partial(self._layout, text, names), self._bad)
            if step and text.is_seekable and is_plain:
                chunks += [table.chunk(*part) for part in record_index.ranges(text.file, step)]
            elif text.file.size:
                chunks.append(table.chunk(0, None, self._storage.size(text.file)))
        options = (self._delimiter, names, self._header, self._quoted, self._encoding)
        identity = repr(("csv", *options, self._bad.skips))
        return Listing(spec, spooling.spread(chunks), found, identity, self._bad.max_share)


@dataclasses.dataclass
class _Table:
    """One file. Its header is read when its first chunk is."""

    text: lines.TextFile
    spec: specs.Spec
    find_layout: Callable[[], Layout | None]
    bad: BadRecords

    @functools.cached_property
    def _layout(self) -> Layout | None:
        return self.find_layout()

    @functools.cached_property
    def _marks(self) -> record_index.RecordIndex:
        assert self._layout
        has_mark = storage.read(self.text.file, 0, 3) == codecs.BOM_UTF8
        return record_index.of(self.text.file, self._layout.dialect.framing, 3 * has_mark)

    def chunk(self, first: int, stop: int | None, size: int) -> Chunk:
        def where(line: int) -> Location:
            return self.text.where(0, self._lines_before(first) + line)

        def pieces() -> Iterator[Piece]:
            before = 0
            for parsed in self._parsed(first, stop):
                yield lines.piece_of(parsed, before, self.bad, where)
                before += parsed.span

        return Chunk(lambda: lines.filled(pieces()), size, where, group=self.text.file.path)

    def _lines_before(self, block: int) -> int:
        return self._marks.at(block)[1] if block else 0

    def _parsed(self, first: int, stop: int | None) -> Iterator[lines.Parsed]:
        if not (layout := self._layout):
            return
        path = self.text.file.path
        if stop is None:
            found = record_index.blocks(path, self.text.stream(), layout.dialect.framing)
            blocks: Iterator[bytes] = (block for block, _ in found)
        else:
            blocks = decoding.as_utf8(path, self._marks.read(first, stop), self.text.encoding)
        before = self._lines_before(first)
        for block in filter(None, blocks):
            parsed = self._parse(block, layout, layout.skip - before)
            before += parsed.span
            yield parsed

    def _parse(self, block: bytes, layout: Layout, skip: int) -> lines.Parsed:
        rows = layout.dialect.rows(block)
        starts = rows.lines[:-1]
        filled = (rows.widths != csv_rows.BLANK) & (starts >= skip)
        good = filled & (rows.widths == layout.width)
        faults = {
            int(starts[row]): _fault(layout, rows.widths[row])
            for row in np.flatnonzero(filled & ~good)
        }
        for row in decoding.invalid_rows(rows.texts):
            if filled[row]:
                good[row], faults[int(starts[row])] = False, decoding.invalid(self.text.encoding)
        if layout.header and layout.width > 1:  # Files joined end to end repeat their header.
            alike = np.flatnonzero(cols.to_numpy(pc.starts_with(rows.texts, layout.header)) & good)
            for row in alike.tolist():
                good[row] = rows.texts[row].as_py().rstrip(b"\r\n") != layout.header
        if not good.any():
            return lines.Parsed(specs.empty(self.spec), starts[good], faults, int(rows.lines[-1]))
        text = block if good.all() else b"".join(rows.texts.filter(good).to_pylist())
        data = _fields(text, layout)
        assert len(data) == good.sum()
        return lines.Parsed(data, starts[good], faults, int(rows.lines[-1]))


def _fault(layout: Layout, width: int) -> str:
    if width == csv_rows.MISQUOTED:
        return _MISQUOTED
    name = _NAMES.get(layout.dialect.delimiter, repr(layout.dialect.delimiter))
    remedy = "Quote the field that holds the delimiter" if width > layout.width else "Mend the row"
    return (
        f"expected {layout.width} {name}-separated fields, found {width}. {remedy}, or check "
        "delimiter= and columns=."
    )


def _fields(text: bytes, layout: Layout) -> pa.Array:
    """Parses rows that are known to be sound."""
    # The leading line end stops Arrow from taking a record's first character for a mark.
    text = b"\n" + layout.dialect.unspaced(text).replace(b"\r\n", b"\n")
    wanted = sorted({str(position) for position in layout.positions.values()})
    table = pyarrow.csv.read_csv(
        pa.BufferReader(text),
        pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=len(text) + 1,
            column_names=[str(position) for position in range(layout.width)],
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.dialect.delimiter,
            quote_char='"' if layout.dialect.quoted else False,
            newlines_in_values=True,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.large_binary()), include_columns=wanted
        ),
    )
    found = {name: table[str(at)].combine_chunks() for name, at in layout.positions.items()}
    return cols.struct(found, len(table))
