"""Finds where the rows of CSV text end and how wide they are, so that bad ones can be named."""

import dataclasses

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.compiled import compiled
from textmix.formats import record_index

# Widths that stand for rows which hold no record.
BLANK = 0
MISQUOTED = -1

_LF, _CR, _SPACE, _QUOTE = b'\n\r "'

# Added to a delimiter's code, to make one number of a dialect.
_QUOTED = 256
_SPACED = 512


@compiled
def _scan(data: np.ndarray, dialect: int, final: bool, out: np.ndarray) -> int:
    """Fills `out` with each row's end, width and last line. Returns the number of rows.

    If `out` is too short, its last entry describes the last row.
    """
    delimiter = dialect % _QUOTED
    quoted = dialect & _QUOTED > 0
    size = len(data)
    count = at = line = 0
    while at < size:
        width = 1
        filled = False
        broken = False
        fresh = True
        first_line = line
        while at < size and data[at] != _LF and data[at] != _CR:
            byte = data[at]
            at += 1
            if byte == delimiter:
                width += 1
                fresh = True
                at += dialect >= _SPACED and at < size and data[at] == _SPACE
                continue
            opens = fresh and quoted and byte == _QUOTE and not broken
            filled = filled or byte != _SPACE
            fresh = False
            if not opens:
                continue
            opened_at = at
            opened_line = line
            closed = False
            while at < size and not closed:
                byte = data[at]
                following = data[min(at + 1, size - 1)]
                at += 1
                if byte == _QUOTE:
                    closed = at == size or following != _QUOTE
                    at += not closed
                elif byte == _LF or (byte == _CR and following != _LF):
                    line += 1
            if at == size and not final:
                return count
            after = data[at] if at < size else _LF
            broken = not closed or (after != delimiter and after != _LF and after != _CR)
            if broken and opened_line == first_line:  # A stray quote spoils only its own line.
                at = opened_at
                line = opened_line
        if not final and (at == size or (at == size - 1 and data[at] == _CR)):
            return count
        at += 2 if at + 1 < size and data[at] == _CR and data[at + 1] == _LF else 1
        line += 1
        row = min(count, len(out) - 1)
        out[row, 0] = min(at, size)
        out[row, 2] = line
        out[row, 1] = MISQUOTED if broken else width if filled else BLANK
        count += 1
    return count


@compiled
def _unspace(data: np.ndarray, dialect: int, out: np.ndarray) -> int:
    """Copies sound rows without the space after each delimiter. Returns their new size."""
    size = 0
    fresh = True
    in_quotes = False
    is_quoted = False
    separated = False
    for byte in data:
        if separated and byte == _SPACE:
            separated = False
            continue
        if fresh:
            is_quoted = dialect & _QUOTED > 0 and byte == _QUOTE
        in_quotes ^= is_quoted and byte == _QUOTE
        separated = not in_quotes and byte == dialect % _QUOTED
        fresh = separated or (not in_quotes and byte in (_LF, _CR))
        out[size] = byte
        size += 1
    return size


def _measure(data: bytes, dialect: int) -> tuple[int, int]:
    last = np.zeros((1, 3), np.int64)
    _scan(np.frombuffer(data, np.uint8), dialect, False, last)
    return int(last[0, 0]), int(last[0, 2])


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of a block.

    Attributes:
      texts: Each row, with its line end.
      widths: Each row's number of fields, or `BLANK` or `MISQUOTED`.
      lines: The line on which each row starts, from 0, and then the number of lines.
    """

    texts: pa.Array
    widths: np.ndarray
    lines: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How fields are written. In a `spaced` file, one space belongs to each delimiter."""

    delimiter: str
    quoted: bool
    spaced: bool = False

    @property
    def _code(self) -> int:
        return ord(self.delimiter) + _QUOTED * self.quoted + _SPACED * self.spaced

    def unspaced(self, text: bytes) -> bytes:
        if not self.spaced:
            return text
        out = np.empty(len(text), np.uint8)
        return out[: _unspace(np.frombuffer(text, np.uint8), self._code, out)].tobytes()

    @property
    def framing(self) -> record_index.Framing:
        return record_index.Framing(
            _measure, self._code, "line", "Look for a quote that is not closed."
        )

    def rows(self, block: bytes, final: bool = True) -> Rows:
        """Cuts a block into rows. Unless it is `final`, an unfinished last row is left out."""
        data = np.frombuffer(block, np.uint8)
        most = np.count_nonzero(data <= _CR) + 1
        if most > 1 << 20:  # Mostly line ends within one field.
            most = _scan(data, self._code, final, np.zeros((1, 3), np.int64)) + 1
        out = np.zeros((most + 1, 3), np.int64)
        out = out[: _scan(data, self._code, final, out[1:]) + 1]
        return Rows(columns.strings(block, out[:, 0].copy()), out[1:, 1], out[:, 2])
