"""Reads the field that holds a record's id, and leaves all else about the records as it was.

The fields that are parsed fill the shuffle's pools, and so decide the order. A parsed field must
also have one type. So ids are taken from the records as they were written, and travel beside the
data, in `Records.ids`. A record with no id has an empty text there.
"""

import bisect
import dataclasses
import functools
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, dtypes, projection, specs
from textmix.core.compiled import compiled
from textmix.core.errors import TextmixError
from textmix.core.projection import RECORD, Path, Projection
from textmix.formats import python_values
from textmix.readers import document_ids
from textmix.readers.chunks import ChunkReader, Listing, Records, changed_chunks

_QUOTE, _BACKSLASH, _COLON, _COMMA, _MINUS = b'"\\:,-'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"


def path_in(spec: specs.Spec, field: str) -> Path | None:
    """Returns the path of a field with this name or dotted path, if it can hold ids."""
    for path in sorted(projection.paths(spec), key=len):
        if path and ".".join(path) == field:
            leaf = functools.reduce(lambda part, key: part[key], path, spec)
            is_scalar = specs.is_leaf(leaf) and leaf.rank == 0
            if is_scalar and (leaf.dtype == dtypes.string or leaf.dtype.is_integer):
                return path
    return None


@compiled
def _after_string(text: np.ndarray, position: int, stop: int) -> int:
    """Returns the position after the string that opens at `position`."""
    position += 1
    while position < stop and text[np.uint64(position)] != _QUOTE:
        position += 2 if text[np.uint64(position)] == _BACKSLASH else 1
    return min(position + 1, stop)


@compiled
def _value_start(text: np.ndarray, position: int, stop: int, key: np.ndarray) -> int:
    """Returns where the value of a quoted key starts, in the object at `position`, or `stop`."""
    if position >= stop or text[position] != _OPEN_OBJECT:
        return stop
    depth = 0
    is_wanted = False
    while position < stop:
        byte = text[position]
        if byte == _QUOTE:
            end = _after_string(text, position, stop)
            is_wanted = depth == 1 and end - position == len(key)
            for step in range(len(key) if is_wanted else 0):
                is_wanted &= text[position + step] == key[step]
            position = end
            continue

        position += 1
        if byte == _COLON and is_wanted:
            while position < stop and text[position] <= 32:
                position += 1
            return position
        if byte in (_OPEN_OBJECT, _OPEN_ARRAY):
            depth += 1
        elif byte in (_CLOSE_OBJECT, _CLOSE_ARRAY):
            depth -= 1
            if depth == 0:
                break
    return stop


@compiled
def _value_starts(
    text: np.ndarray, starts: np.ndarray, stops: np.ndarray, key: np.ndarray
) -> np.ndarray:
    positions = np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        positions[row] = _value_start(text, starts[row], stops[row], key)
    return positions


@compiled
def _plain_values(
    text: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the start and size of each string's content or number, and if it has an escape."""
    firsts = starts.copy()
    sizes = np.zeros(len(starts), np.int64)
    is_escaped = np.zeros(len(starts), np.bool_)
    for row in range(len(starts)):
        end = starts[row]
        if end < stops[row] and text[end] == _QUOTE:
            firsts[row] += 1
            end = max(_after_string(text, end, stops[row]) - 1, firsts[row])
            for position in range(firsts[row], end):
                is_escaped[row] |= text[position] == _BACKSLASH
        elif end < stops[row] and (text[end] == _MINUS or 48 <= text[end] <= 57):
            while end < stops[row] and text[end] > 32 and text[end] not in (_COMMA, _CLOSE_OBJECT):
                end += 1
        sizes[row] = end - firsts[row]
    return firsts, sizes, is_escaped


def _text(value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str | int | float | np.integer) and not isinstance(value, bool):
        return str(value).encode(errors="backslashreplace")
    return b""


def _from_json(records: pa.Array, text: np.ndarray, path: Path) -> pa.Array:
    """Finds a field in JSON objects, and reads each only up to there."""
    edges = columns.offsets(records)
    starts = edges[:-1].copy()
    stops = edges[1:].copy()
    for key in path:
        starts = _value_starts(text, starts, stops, np.frombuffer(f'"{key}"'.encode(), np.uint8))

    firsts, sizes, is_escaped = _plain_values(text, starts, stops)
    id_edges = columns.offsets_of(sizes)
    id_text = np.empty(id_edges[-1], np.uint8)
    columns.copy(text, firsts, sizes, id_text, id_edges[:-1])
    ids = columns.strings(id_text, id_edges)
    if not is_escaped.any():
        return ids

    values = ids.to_pylist()
    for row in np.flatnonzero(is_escaped).tolist():
        values[row] = _text(json.loads(b'"%s"' % values[row], strict=False))
    return pa.array(values, pa.large_binary())


def _at(record: Any, path: Path) -> Any:
    for key in path:
        record = record.get(key) if isinstance(record, Mapping) else None
    return record


def stated_ids(data: pa.Array, path: Path) -> pa.Array:
    """Returns the id that each record states, or an empty text."""
    if not len(data):
        return pa.array([], pa.large_binary())
    if not python_values.has_records(data):
        return document_ids.from_values(functools.reduce(pa.StructArray.field, path, data))

    records = data.field(RECORD)
    text = np.frombuffer(records.buffers()[2], np.uint8)
    text.flags.writeable = False
    is_json = (text[columns.offsets(records)[:-1]] == _OPEN_OBJECT).all()
    if is_json and all(json.dumps(key) == f'"{key}"' for key in path):
        return _from_json(records, text, path)
    values = [_text(_at(record, path)) for record in python_values.records(data, None)]
    return pa.array(values, pa.large_binary())


def _changed(chunk: ChunkReader, change: Callable[[Records], Records]) -> ChunkReader:
    """Returns a chunk whose pieces pass through a function."""

    def read() -> Iterator[Records]:
        return map(change, chunk.numbered())

    def parsed(parse: Callable[[], Records]) -> Records:
        return change(parse())

    def unparsed() -> Iterator[Callable[[], Records]]:
        return (functools.partial(parsed, parse) for parse in chunk.lazy_pieces())

    return dataclasses.replace(chunk, read=read, unparsed=unparsed)


def _with_record(listing: Listing, wanted: Projection | None, path: Path) -> Listing:
    wanted = wanted or python_values.read_all(listing.spec)
    return listing.narrowed(dataclasses.replace(wanted, written=wanted.written | {path}))


class _ChunkIds:
    """The stated ids of one chunk. It is read only as far as they are asked for."""

    def __init__(self, chunk: ChunkReader, path: Path):
        self._chunk = chunk
        self._path = path
        self._pieces: Iterator[Records] | None = None
        self._last_rows: list[int] = []
        self._read: list[tuple[np.ndarray, pa.Array]] = []  # The rows and the ids of each piece.
        self._lock = threading.Lock()

    def _read_up_to(self, row: int) -> None:
        while not self._last_rows or self._last_rows[-1] < row:
            # A stream that has failed is not used again, and the next starts at the same piece.
            pieces = self._pieces or itertools.islice(self._filled_pieces(), len(self._read), None)
            self._pieces = None
            piece = next(pieces)
            self._read.append((piece.rows, stated_ids(piece.data, self._path)))
            self._last_rows.append(int(piece.rows[-1]))
            self._pieces = pieces

    def _filled_pieces(self) -> Iterator[Records]:
        yield from (piece for piece in self._chunk.numbered() if len(piece.data))
        raise TextmixError(f"{self._chunk.group} gave other records when it was read again.")

    def of(self, rows: np.ndarray) -> pa.Array:
        if not len(rows):
            return pa.array([], pa.large_binary())
        with self._lock:
            self._read_up_to(rows.max())
            first = bisect.bisect_left(self._last_rows, rows.min())
            last = bisect.bisect_left(self._last_rows, rows.max())
            known_rows, known_ids = zip(*self._read[first : last + 1], strict=True)
        return pa.concat_arrays(known_ids).take(np.searchsorted(np.concatenate(known_rows), rows))


class IdReader:
    """Reads the stated ids of a split apart from its other fields."""

    def __init__(self, listing: Listing, path: Path):
        self._listing = listing
        self._path = path
        self._of_chunk = functools.lru_cache(64)(self._open)

    @functools.cached_property
    def _chunks(self) -> Sequence[ChunkReader]:
        return _with_record(self._listing, Projection(), self._path).chunks

    def _open(self, number: int) -> _ChunkIds:
        return _ChunkIds(self._chunks[number], self._path)

    def ids(self, number: int, rows: np.ndarray) -> pa.Array:
        """Returns the stated ids of some rows of a chunk."""
        return self._of_chunk(number).of(rows)


def with_ids(listing: Listing, wanted: Projection | None, path: Path, may_recut: bool) -> Listing:
    """Returns `listing.narrowed(wanted)`, with the stated ids in each piece.

    Args:
      listing: The split, with all its fields.
      wanted: What the task needs of each record.
      path: The field with the ids.
      may_recut: Whether the ids may be parsed together with the other fields. In a table, that
        changes where pieces end. Without it, they are read apart, which a table makes cheap.
    """
    narrowed = listing.narrowed(wanted)
    if listing.on_demand and not may_recut:
        reader = IdReader(listing, path)

        def add_apart(number: int, piece: Records) -> Records:
            return dataclasses.replace(piece, ids=reader.ids(number, piece.rows))

        def with_ids_apart(number: int, chunk: ChunkReader) -> ChunkReader:
            return _changed(chunk, functools.partial(add_apart, number))

        return dataclasses.replace(narrowed, chunks=changed_chunks(narrowed.chunks, with_ids_apart))

    def add(piece: Records) -> Records:
        data = piece.data
        if RECORD not in narrowed.spec and python_values.has_records(data):
            fields = {key: data.field(key) for key in narrowed.spec}
            data = columns.struct(fields, len(data))
        return dataclasses.replace(piece, data=data, ids=stated_ids(piece.data, path))

    with_record = _with_record(listing, wanted, path)
    chunks = changed_chunks(with_record.chunks, lambda _, chunk: _changed(chunk, add))
    return dataclasses.replace(narrowed, chunks=chunks)
