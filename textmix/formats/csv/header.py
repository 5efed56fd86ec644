"""Finds the delimiter and the header of a CSV file from its first rows."""

import csv
import dataclasses
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError, choices
from textmix.formats import decoding, lines
from textmix.formats.csv import rows as csv_rows
from textmix.formats.csv import titles
from textmix.formats.csv.rows import Dialect

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 200
_TITLE_ROWS = 20
_HEADER_BYTES = 128 << 10


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one file is laid out.

    Attributes:
      dialect: How its fields are separated.
      width: The number of fields in a row.
      positions: The field that holds each column.
      skip: The number of lines up to the end of the header.
      header: The header as it is written, without its line end.
    """

    dialect: Dialect
    width: int
    positions: dict[str, int]
    skip: int = 0
    header: bytes = b""


class _Sample:
    """The first rows that are not blank, as one dialect reads them."""

    def __init__(self, head: bytes, final: bool, dialect: Dialect):
        self.dialect = dialect
        self._rows = dialect.rows(head, final)
        self._filled = np.flatnonzero(self._rows.widths != csv_rows.BLANK)[:_SAMPLE_ROWS]
        self.widths = self._rows.widths[self._filled]

    def text(self, row: int) -> bytes:
        return self._rows.texts[self._filled[row]].as_py().rstrip(b"\r\n")

    def cells(self, row: int) -> list[str]:
        if self.widths[row] == csv_rows.MISQUOTED or len(self.text(row)) > _HEADER_BYTES:
            return []
        text = io.StringIO(
            self.dialect.unspaced(self.text(row)).decode(errors="replace"), newline=""
        )
        quoting: Any = csv.QUOTE_MINIMAL if self.dialect.quoted else csv.QUOTE_NONE
        cells = next(csv.reader(text, delimiter=self.dialect.delimiter, quoting=quoting))
        return [cell.strip() for cell in cells]

    def has_all_spaces(self) -> bool:
        """Whether the header and a row have spaces after delimiters, and only quotes lack them."""
        spaces = []
        before_quote = f'{self.dialect.delimiter}"'.encode()
        for row in np.flatnonzero(self.widths > 1).tolist():
            text = self.text(row)
            spaces.append(len(text) - len(self.dialect.unspaced(text)))
            if spaces[-1] + text.count(before_quote) < self.widths[row] - 1:
                return False
        return any(spaces[:1]) and any(spaces[1:])

    def line_after(self, row: int) -> int:
        return int(self._rows.lines[self._filled[row] + 1])

    def fit(self, row: int) -> float:
        """Returns the share of the rows from this one on that are as wide as it is."""
        return float(np.mean(self.widths[row:] == self.widths[row]))

    def row_naming(self, columns: Sequence[str]) -> int | None:
        keys = set(map(titles.folded, columns))
        rows = range(min(len(self.widths), _TITLE_ROWS + 1))
        named = [row for row in rows if keys <= set(map(titles.folded, self.cells(row)))]
        return next((row for row in named if self.fit(row) > 0.5), named[0] if named else None)

    def row_after_titles(self) -> int:
        """A title fills only its first field, or is narrower than the table and set off from it."""
        for row in range(1, min(len(self.widths) // 2, _TITLE_ROWS) + 1):
            if row == len(self.widths):
                break
            above = self.cells(row - 1)
            is_set_off = self._filled[row] > self._filled[row - 1] + 1
            if any(above[1:]) and not (is_set_off and len(above) < self.widths[row]):
                break
            if (
                not is_set_off
                and len(above) == self.widths[row]
                and titles.is_header(above, self.cells(row))
            ):
                break
            if any(self.cells(row)[1:]) and self.fit(row) >= 0.9 and row + 1 < len(self.widths):
                return row
        return 0

    def has_sure_title(self, header_row: int) -> bool:
        """Whether the first line cannot instead be the header of a file with one column."""
        if not header_row or self.widths[0] != 1:
            return True
        is_set_off = self._filled[header_row] >= self._filled[0] + header_row + 1
        is_spaced = f"{self.dialect.delimiter} ".encode() in self.text(header_row)
        first_line = self.text(0).decode(errors="replace").strip('" ')
        if first_line == f"sep={self.dialect.delimiter}":
            return True
        return titles.is_title(first_line, self.cells(header_row), is_set_off, is_spaced)


def _sample(head: bytes, final: bool, dialect: Dialect, header: bool) -> _Sample:
    """Without a header, nothing shows that a space after a delimiter is not part of the text."""
    if header and dialect.delimiter in ",;":
        spaced = _Sample(head, final, dataclasses.replace(dialect, spaced=True))
        if spaced.has_all_spaces():
            return spaced
    return _Sample(head, final, dialect)


def _head(text: lines.TextFile) -> tuple[bytes, bool]:
    """Returns the start of a file, and whether that is all of it."""
    head = b""
    for part in text.stream():
        if len(head) >= _HEADER_BYTES and head.strip():
            return head, False
        head += part
        if len(head) > 8 * _HEADER_BYTES:
            return head, False
    return head, True


def _best(path: str, candidates: list[tuple[_Sample, int]]) -> tuple[_Sample, int]:
    """Picks the delimiter that gives a table. A file's ending breaks ties in favour of tabs."""
    is_tsv = re.search(r"\.(tsv|tab)(\.\w+)?$", path, re.IGNORECASE)
    candidates = sorted(
        candidates, key=lambda pair: not (is_tsv and pair[0].dialect.delimiter == "\t")
    )
    wide = [(sample, row) for sample, row in candidates if sample.widths[row] > 1]
    if not wide:
        return candidates[0]
    best = max(sample.fit(row) for sample, row in wide)
    tied = [(sample, row) for sample, row in wide if sample.fit(row) == best]
    if len(tied) > 1:
        first = min(row for _, row in tied)
        tied = [(sample, row) for sample, row in tied if row == first]
    if len(tied) > 1 and not (is_tsv and tied[0][0].dialect.delimiter == "\t"):
        options = " or ".join(f"delimiter={sample.dialect.delimiter!r}" for sample, _ in tied)
        raise TextmixError(f"The fields of {path} can be split in several ways. Pass {options}.")
    return tied[0]


def find(
    text: lines.TextFile,
    delimiter: str | None,
    quoted: bool,
    columns: Sequence[str] | None,
    header: bool,
) -> Layout | None:
    """Returns the layout of a file, or None if it is blank."""
    path = text.file.path
    head, final = _head(text)
    dialects = [Dialect(each, quoted) for each in delimiter or _DELIMITERS]
    samples = [_sample(head, final, dialect, header) for dialect in dialects]
    samples = [sample for sample in samples if len(sample.widths)]
    if not samples and final:
        return None
    if not header:
        assert columns
        return _headerless(path, samples, columns, Dialect(delimiter or "\t", quoted))
    if not samples:
        raise TextmixError(f"{path} has no header in its first {len(head)} bytes. Add one.")
    named = [(sample, sample.row_naming(columns)) for sample in samples] if columns else []
    candidates = [(sample, row) for sample, row in named if row is not None]
    sample, row = _best(path, candidates or [(each, each.row_after_titles()) for each in samples])
    if not candidates and not sample.has_sure_title(row):
        raise _title_or_header(path, sample, row)
    where = f"{path}, line {sample.line_after(row)}"
    names = sample.cells(row)
    try:
        sample.text(row).decode()
    except UnicodeDecodeError:
        raise TextmixError(f"{where}: {decoding.invalid(text.encoding)}") from None
    if not any(names):
        raise TextmixError(
            f"{where}: the header has a stray quote, no names or over {_HEADER_BYTES >> 10} KiB. "
            "Mend it, or pass quoted=False if quotes are plain text."
        )
    positions = {name: _position(where, name, names) for name in columns or filter(None, names)}
    return Layout(sample.dialect, len(names), positions, sample.line_after(row), sample.text(row))


def _title_or_header(path: str, sample: _Sample, row: int) -> TextmixError:
    first_line = sample.text(0).decode(errors="replace")
    return TextmixError(
        f"{path}, line {sample.line_after(0)}: {first_line!r:.60} may be the header of one column "
        f"whose text holds {sample.dialect.delimiter!r}, or a title above the header "
        f"{sample.cells(row)!r:.80}. For one column, {one_column_remedy(sample.dialect)}. For a "
        "title, name the columns in columns=[...]."
    )


def one_column_remedy(dialect: Dialect) -> str:
    absent_delimiter = "|" if dialect.delimiter == "\t" else "\t"
    return f"quote its fields, or pass a delimiter that they lack: delimiter={absent_delimiter!r}"


def _position(where: str, column: str, names: list[str]) -> int:
    matches = [index for index, name in enumerate(names) if name == column]
    if not matches:
        wanted = titles.folded(column)
        matches = [index for index, name in enumerate(names) if titles.folded(name) == wanted]
    if not matches:
        hint = choices(column, (name[:40] for name in names if name), "columns")
        raise TextmixError(
            f"{where}: the header has no column {column!r}. {hint} If the file has no header, "
            "pass header=False."
        )
    if len(matches) > 1:
        raise TextmixError(
            f"{where}: the header has {len(matches)} columns named {column!r}. Rename one, or name "
            "the columns that you need in columns=[...]."
        )
    return matches[0]


def _headerless(
    path: str, samples: list[_Sample], columns: Sequence[str], otherwise: Dialect
) -> Layout:
    positions = {name: index for index, name in enumerate(columns)}
    fits = [np.mean(sample.widths == len(columns)) for sample in samples]
    if not samples:
        return Layout(otherwise, len(columns), positions)
    best = [sample for sample, fit in zip(samples, fits, strict=True) if fit == max(fits)]
    candidates = [(sample, int(np.argmax(sample.widths == len(columns)))) for sample in best]
    return Layout(_best(path, candidates)[0].dialect, len(columns), positions)
