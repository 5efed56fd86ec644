"""Reads text files as blocks of whole lines, from the start or from any byte range."""

import codecs
import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES
from textmix.formats import decoding, record_index
from textmix.formats.bad_records import BadRecords
from textmix.order.orders import Cut
from textmix.readers import spooling
from textmix.readers.chunks import ChunkReader, FileChunks, Location, Records

_LF, _CR = b"\n\r"
_SHORTEN = "Cut the text into shorter lines, or read whole files with TextFileDataSource."
_SLACK = 16 << 10  # Read past a range, in the hope that its last line ends there.
_SAMPLED_BLOCKS = 4
_FINE_CHUNKS = 16  # In a file of the mean size. A change needs a new kind of order.
_COUNTED_BYTES = 256 << 20  # A mere warning does not count the lines of more than this.


class Parsed(NamedTuple):
    """The records of a block. Lines are counted from the block's first, which is 0.

    Attributes:
      data: The good records.
      lines: The line on which each of them starts.
      faults: What is wrong with each bad record, by its line.
      line_count: The number of lines in the block.
    """

    data: pa.Array
    lines: np.ndarray
    faults: Mapping[int, str]
    line_count: int


def _count_lines(data: bytes, line_end: int = _LF) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == line_end))


def _measure(data: bytes, line_end: int) -> tuple[int, int]:
    return data.rfind(line_end) + 1, _count_lines(data, line_end)


_LF_LINES = record_index.Framing(_measure, _LF, "line", _SHORTEN)
_CR_LINES = record_index.Framing(_measure, _CR, "line", _SHORTEN)


def _has_cr_and_no_lf(parts: Iterable[bytes]) -> bool:
    """Looks at a text up to its first LF, and no further than a line may reach."""
    has_cr = False
    size = 0
    for part in parts:
        if b"\n" in part:
            return False
        has_cr = has_cr or b"\r" in part
        size += len(part)
        if size > storage.MAX_RECORD_BYTES:
            break
    return has_cr


def split(block: bytes) -> pa.Array:
    """Returns the lines of a block, without their LF or CRLF."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n")
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == 10)
    edges = np.zeros(len(ends) + 1, np.int64)
    np.subtract(ends, np.arange(len(ends)), out=edges[1:])
    return columns.strings(block.replace(b"\n", b""), edges)


def parse(block: bytes, encoding: str) -> Parsed:
    """Makes a record of each line."""
    texts = split(block)
    kept = np.arange(len(texts))
    if not (bad := decoding.invalid_rows(texts)):
        return Parsed(texts, kept, {}, len(texts))
    kept = np.delete(kept, bad)
    faults = dict.fromkeys(bad, decoding.invalid(encoding))
    return Parsed(texts.take(kept), kept, faults, len(texts))


def _after_lines(parts: Iterable[bytes], count: int) -> Iterator[bytes]:
    for part in parts:
        if count:
            *passed, part = part.split(b"\n", count)
            if count := count - len(passed):
                continue
        yield part


@dataclasses.dataclass
class TextFile:
    """A text file, less its byte order mark and its first `header` lines.

    `range_lines` has the number of lines of some byte ranges that were read, by start and stop.
    """

    file: files.File
    storage: storage.Storage
    encoding: str
    header: int = 0
    range_lines: dict[tuple[int, int | None], int] = dataclasses.field(
        default_factory=dict, kw_only=True
    )

    @property
    def is_seekable(self) -> bool:
        return not self.storage.compression(self.file) and decoding.is_seekable(self.encoding)

    def stream(self, size: int | None = None) -> Iterator[bytes]:
        """Yields all the text as UTF-8, cut anywhere. `size` is as in `Storage.parts`."""
        parts = self.storage.parts(self.file, size=size)
        head = next(parts, b"")
        decoding.check_head(self.file.path, head[:512], self.encoding)
        text = decoding.as_utf8(self.file.path, itertools.chain([head], parts), self.encoding)
        yield next(text, b"").removeprefix(codecs.BOM_UTF8)
        yield from text

    @functools.cached_property
    def ends_lines_in_cr(self) -> bool:
        """Whether each CR counts as an LF when the file is cut into ranges and blocks."""
        return False

    def _with_lf(self, parts: Iterable[bytes]) -> Iterator[bytes]:
        """Yields parts of the file with LF as their line ends. No byte moves."""
        for part in parts:
            may_be_cr_alone = b"\r" in part and b"\n" not in part  # This spares most files a read.
            yield part.replace(b"\r", b"\n") if may_be_cr_alone and self.ends_lines_in_cr else part

    @property
    def index(self) -> record_index.RecordIndex:
        """Where the lines of a seekable file start."""
        return record_index.of(self.file, _CR_LINES if self.ends_lines_in_cr else _LF_LINES)

    @functools.cached_property
    def head(self) -> bytes:
        """The first bytes of a seekable file."""
        return storage.read(self.file, 0, 512)

    @functools.cached_property
    def _body(self) -> int:
        """Where the first record of a seekable file starts."""
        decoding.check_head(self.file.path, self.head, self.encoding)
        if not self.header:
            return len(codecs.BOM_UTF8) if self.head.startswith(codecs.BOM_UTF8) else 0
        left = self.header
        position = 0
        for part in self._with_lf(self.storage.parts(self.file)):
            ends = np.flatnonzero(np.frombuffer(part, np.uint8) == 10)
            if len(ends) >= left:
                return position + int(ends[left - 1]) + 1
            left -= len(ends)
            position += len(part)
        return position

    def _range(self, start: int, stop: int) -> Iterator[bytes]:
        """Yields the lines that start within a byte range, cut anywhere."""
        inside = start <= self._body
        position = self._body if inside else start - 1
        if position >= stop:
            return
        for part in self._with_lf(self._fetch(position, stop)):
            first = 0 if inside else part.find(b"\n", 0, stop - 1 - position) + 1
            inside = inside or first > 0
            last = part.find(b"\n", max(0, stop - 1 - position)) + 1
            position += len(part)
            if inside:
                yield part[first : last or None]
            if last or (not inside and position >= stop - 1):
                return

    def _fetch(self, start: int, stop: int) -> Iterator[bytes]:
        if stop - start <= PIECE_BYTES + 1:
            yield storage.read(self.file, start, stop + _SLACK)
        else:
            yield from self.storage.parts(self.file, start, stop + _SLACK)
        yield from self.storage.parts(self.file, stop + _SLACK)

    def blocks(
        self, start: int = 0, stop: int | None = None, size: int | None = None
    ) -> Iterator[bytes]:
        """Yields UTF-8 lines that all end in LF: those of a byte range, or else all."""
        if stop is None:
            parts = _after_lines(self._with_lf(self.stream(size)), self.header)
        else:
            parts = decoding.as_utf8(self.file.path, self._range(start, stop), self.encoding)
        held: list[bytes] = []
        length = done = 0
        for part in parts:
            cut = part.rfind(b"\n") + 1
            if length + (part.find(b"\n") if cut else len(part)) > storage.MAX_RECORD_BYTES:
                where = self._where_block(start, stop, done)
                raise TextmixError(f"{where}: {storage.TOO_LARGE} {_SHORTEN}")
            if cut:
                block = b"".join([*held, part[:cut]])
                held = []
                length = 0
                done += 1
                yield block
            held.append(part[cut:])
            length += len(part) - cut
        if length:
            last = b"".join([*held, b"\n"])
            if not (start or done) and last.find(b"\r", 0, -2) >= 0:
                last = self._with_cr_alone(last)
            yield last

    def _with_cr_alone(self, text: bytes) -> bytes:
        """Returns the lines of a last block that has CRs and no LF, if it is also the first."""
        return text

    def _where_block(self, start: int, stop: int | None, index: int) -> Location:
        earlier = itertools.islice(self.blocks(start, stop), index)
        return self.where(start, sum(block.count(b"\n") for block in earlier))

    def where(self, start: int, line: int) -> Location:
        """Locates a line, given its index among the lines of the range that begins at `start`."""
        if not start or start <= self._body:
            return Location(self.file.path, self.header + line + 1)
        offset, before = self.index.at((start - 1) // PIECE_BYTES)
        passed = self._with_lf(self.storage.parts(self.file, offset, start - 1))
        before += sum(map(_count_lines, passed))
        return Location(self.file.path, before + line + 2)

    def roughly_where(self, start: int, line: int) -> Location | str:
        """Like `where`, but it does not count the lines of a large file for a mere warning."""
        if start > _COUNTED_BYTES:
            return f"{self.file.path}, line {line + 1} after byte {start}"
        return self.where(start, line)


class PlainText(TextFile):
    """A file of plain lines. They end in CR if it has no LF; otherwise a lone CR is text."""

    @functools.cached_property
    def ends_lines_in_cr(self) -> bool:
        if not self.is_seekable:
            return _has_cr_and_no_lf(self.stream())
        rest = self.storage.parts(self.file, len(self.head))
        return _has_cr_and_no_lf(itertools.chain([self.head], rest))


def piece_of(
    parsed: Parsed, before: int, bad: BadRecords, where: Callable[[int], object]
) -> Records:
    """Returns the piece of a block that follows `before` lines of its chunk."""
    faults = {before + line: fault for line, fault in parsed.faults.items()}
    return Records(parsed.data, bad.handle(faults, where), before + parsed.lines)


def filled(pieces: Iterable[Records]) -> Iterator[Records]:
    return (piece for piece in pieces if piece.skipped or len(piece.data))


def _fine_step(listed: Sequence[files.File]) -> int:
    """Returns the size of a fine chunk.

    A record without an id is named by its line, which takes a scan of its file up to the chunk. So
    a chunk is no tiny part of a file.
    """
    pieces = sum(file.size for file in listed) // (len(listed) * _FINE_CHUNKS * PIECE_BYTES)
    finest = storage.chunk_bytes(listed, is_fine=True)
    return min(max(pieces * PIECE_BYTES, finest), storage.chunk_bytes(listed))


def chunks(
    texts: Sequence[TextFile],
    parser: Callable[[bytes], Parsed],
    bad: BadRecords,
    count: Callable[[bytes], int] = _count_lines,
) -> Sequence[ChunkReader]:
    """Cuts files that hold a record a line into chunks, without reading them.

    `count` gives the number of records in a block, if none of them is bad.
    """

    def chunk(text: TextFile, start: int, stop: int | None, size: int) -> ChunkReader:
        blame = functools.partial(text.roughly_where if bad.skips else text.where, start)

        def parse(block: bytes, before: int) -> Records:
            return piece_of(parser(block), before, bad, blame)

        def unparsed() -> Iterator[Callable[[], Records]]:
            before = 0
            for block in text.blocks(start, stop):
                yield functools.partial(parse, block, before)
                before += _count_lines(block)
            text.range_lines[start, stop] = before

        def total() -> int:
            if (start, stop) not in text.range_lines:
                collections.deque(unparsed(), maxlen=0)
            return text.range_lines[start, stop]

        def read() -> Iterator[Records]:
            return filled(piece() for piece in unparsed())

        def estimate() -> float:
            first_blocks = list(itertools.islice(text.blocks(), _SAMPLED_BLOCKS))
            records_a_byte = sum(map(count, first_blocks)) / max(sum(map(len, first_blocks)), 1)
            return records_a_byte * text.storage.measured_size(text.file)

        where = functools.partial(text.where, start)
        counter = None if bad.skips else lambda: map(count, text.blocks(start, stop))
        return ChunkReader(
            read,
            size,
            where,
            group=text.file.path,
            unparsed=unparsed,
            counter=counter,
            lines=None if stop is None else total,
            continues=start > 0,
            estimator=estimate if stop is None else None,
        )

    listed = [text.file for text in texts]
    is_seekable = np.array([text.is_seekable for text in texts], bool)
    are_ranges = bool(is_seekable.all())
    file_sizes = np.array([text.storage.size(text.file) for text in texts], np.int64)

    def cut_into(cut: Cut | None) -> FileChunks:
        step = _fine_step(listed) if cut == "fine" and are_ranges else storage.chunk_bytes(listed)

        def sizes(numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
            left = file_sizes[numbers] - places * step
            return np.where(is_seekable[numbers], np.minimum(left, step), left)

        def make(number: int, place: int, size: int) -> ChunkReader:
            stop = (place + 1) * step if is_seekable[number] else None
            return chunk(texts[number], place * step, stop, size)

        counts = np.where(is_seekable, -(-file_sizes // step), file_sizes > 0)
        return FileChunks(counts, sizes, make, cut_into, are_even=are_ranges)

    may_spool = not are_ranges and spooling.threshold(file_sizes.sum()) < math.inf
    return spooling.spread(cut_into(None)[:]) if may_spool else cut_into(None)
