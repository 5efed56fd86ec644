"""Reads the rows of one CSV or TSV file, a chunk at a time."""

import codecs
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from textmix.core import columns as cols
from textmix.core import specs
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.formats import decoding, lines, record_index
from textmix.formats.bad_records import BadRecords
from textmix.formats.csv import rows as csv_rows
from textmix.formats.csv.header import Layout, one_column_remedy
from textmix.readers.chunks import ChunkReader, Location, Records

DELIMITER_NAMES = {",": "comma", "\t": "tab", ";": "semicolon"}
_PUNCTUATION = re.compile(rb"[,;]\s|\d,\d{3}\b")
_MISQUOTED = (
    "a field opens with a quote and does not end with one. Quote the whole field and double the "
    "quotes within it, or pass quoted=False if quotes are plain text."
)


@dataclasses.dataclass
class Table:
    """One file. Its header is read when its first chunk is.

    Unless it `trusts_quotes`, whole rows between two quotes are an error.
    """

    text: lines.TextFile
    spec: specs.Spec
    find_layout: Callable[[], Layout | None]
    bad: BadRecords
    trusts_quotes: bool

    @functools.cached_property
    def _layout(self) -> Layout | None:
        return self.find_layout()

    @functools.cached_property
    def _marks(self) -> record_index.RecordIndex:
        assert self._layout
        has_mark = storage.read(self.text.file, 0, 3) == codecs.BOM_UTF8
        return record_index.of(self.text.file, self._layout.dialect.framing, 3 * has_mark)

    def chunk(self, first: int, stop: int | None, size: int) -> ChunkReader:
        def where(line: int) -> Location:
            return self.text.where(0, self._lines_before(first) + line)

        def pieces() -> Iterator[Records]:
            before = 0
            for parsed in self._parsed(first, stop):
                yield lines.piece_of(parsed, before, self.bad, where)
                before += parsed.line_count

        return ChunkReader(lambda: lines.filled(pieces()), size, where, group=self.text.file.path)

    def _lines_before(self, block: int) -> int:
        return self._marks.at(block)[1] if block else 0

    def _parsed(self, first: int, stop: int | None) -> Iterator[lines.Parsed]:
        if not (layout := self._layout):
            return
        path = self.text.file.path
        if stop is None:
            numbered_blocks = record_index.blocks(path, self.text.stream(), layout.dialect.framing)
            blocks: Iterator[bytes] = (block for block, _ in numbered_blocks)
        else:
            blocks = decoding.as_utf8(path, self._marks.read(first, stop), self.text.encoding)
        before = self._lines_before(first)
        for block in filter(None, blocks):
            parsed = self._parse(block, layout, before)
            before += parsed.line_count
            yield parsed

    def _parse(self, block: bytes, layout: Layout, before: int) -> lines.Parsed:
        skip = layout.skip - before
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
                good[row] = False
                faults[int(starts[row])] = decoding.invalid(self.text.encoding)
        if layout.header and layout.width > 1:  # Files joined end to end repeat their header.
            alike = np.flatnonzero(cols.to_numpy(pc.starts_with(rows.texts, layout.header)) & good)
            for row in alike.tolist():
                good[row] = rows.texts[row].as_py().rstrip(b"\r\n") != layout.header
        if not self.trusts_quotes and (merged := _merged_row(rows, good, layout)) is not None:
            raise TextmixError(
                f"{self.text.where(0, before + int(starts[merged]))}: a quote opens here and "
                "closes on a later line, but each of those lines is a whole row. Pass "
                "quoted=False if quotes are plain text, or quoted=True if this is one field."
            )
        if not good.any():
            return lines.Parsed(specs.empty(self.spec), starts[good], faults, int(rows.lines[-1]))
        text = block if good.all() else b"".join(rows.texts.filter(good).to_pylist())
        data = _fields(text, layout)
        assert len(data) == good.sum()
        return lines.Parsed(data, starts[good], faults, int(rows.lines[-1]))


def _merged_row(rows: csv_rows.Rows, good: np.ndarray, layout: Layout) -> int | None:
    """Returns a row of several lines, of which each would be a whole row but for the quotes."""
    if layout.width == 1:
        return None
    delimiter = layout.dialect.delimiter.encode()
    for row in np.flatnonzero(good & (np.diff(rows.lines) > 1)).tolist():
        text = rows.texts[row].as_py()
        row_lines = filter(None, text.splitlines())
        if any(line.count(delimiter) != layout.width - 1 for line in row_lines):
            continue
        # Prose has commas too, and a writer of CSV quotes it for that reason.
        is_prose = delimiter in b",;" and _PUNCTUATION.search(text)
        if not is_prose:
            return row
    return None


def _fault(layout: Layout, width: int) -> str:
    if width == csv_rows.MISQUOTED:
        return _MISQUOTED
    name = DELIMITER_NAMES.get(layout.dialect.delimiter, repr(layout.dialect.delimiter))
    if layout.width == 1:
        return (
            f"the header names one column, but this row has {width} {name}-separated fields. If "
            f"the row is one text, {one_column_remedy(layout.dialect)}."
        )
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
    fields = {name: table[str(at)].combine_chunks() for name, at in layout.positions.items()}
    return cols.struct(fields, len(table))
