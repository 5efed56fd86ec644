"""Finds the fields of JSON Lines files from a sample, and parses blocks of their lines."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from absl import logging

from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.files.storage import SAMPLE_BYTES
from textmix.formats import decoding, json_types, lines, python_values, selection, tables
from textmix.formats.selection import Defaults, Selection

_SAMPLE_LINES = 100
_MAX_SAMPLE_BYTES = 1 << 20
_SEARCHED_BYTES = 16 << 20  # How far to look for a named field that the sample lacks.
_BLANK = b" \t\r"
_LF, _CR, _OPEN, _CLOSE = b"\n\r{}"


def find_fields(
    texts: Sequence[lines.TextFile],
    fields: Sequence[str] | None,
    types: Mapping[str, pa.DataType],
    defaults: Defaults,
) -> Selection:
    """Returns the fields that the first records have."""
    records = []
    fault = ""
    size = 0
    path = texts[0].file.path
    encoding = texts[0].encoding
    rest = _filled_lines(texts)
    for text, index, line in itertools.islice(rest, _SAMPLE_LINES):
        try:
            records.append(selection.with_defaults(_load(line, encoding), defaults))
        except json_types.Fault as error:
            fault = fault or f"{text.where(0, index)}: {error}"
        if (size := size + len(line)) > _MAX_SAMPLE_BYTES and records:
            break
    if fault and not records:
        raise TextmixError(fault)
    if not records:
        return Selection(pa.struct({n: types.get(n, pa.large_binary()) for n in fields or ()}))
    rare: list[str] = []
    kind = json_types.infer(records, fields, types, rare.append)
    known = list(tables.leaves(kind))
    if late := [name for name in fields or () if not any(tables.covers(name, p) for p in known)]:
        records += _search((line for _, _, line in rest), late, types)
        kind = json_types.infer(records, fields, types, lambda name: None)
    return Selection(tables.select(kind, fields, path), fields, defaults, rare=tuple(rare))


def _search(
    texts: Iterator[bytes], names: list[str], types: Mapping[str, pa.DataType]
) -> Iterator[dict[str, Any]]:
    """Yields a record with each of these fields. One with a stated type may come much later."""
    size = 0
    for line in texts:
        for name in [name for name in names if name.rpartition(".")[2].encode() in line]:
            with contextlib.suppress(json_types.Fault):
                record = json_types.load(line.decode(errors="replace").encode())
                if any(held.get(key) is not None for held, key in selection.places(record, name)):
                    names.remove(name)
                    yield selection.only(record, [name])
        if not names or (size := size + len(line)) > _SEARCHED_BYTES:
            stated = {name: json_types.plain(types[name])() for name in names if name in types}
            yield selection.with_defaults({}, stated)
            return


@functools.lru_cache(1024)
def _warn_of_rare(path: str, names: str) -> None:
    logging.warning(
        "%s: most records lack these fields, so only Python steps and chat get them, unless "
        "defaults= names them: %s",
        path,
        names,
    )


def _filled_lines(texts: Sequence[lines.TextFile]) -> Iterator[tuple[lines.TextFile, int, bytes]]:
    for text in texts:
        blocks = text.blocks(size=SAMPLE_BYTES)
        every = itertools.chain.from_iterable(block.split(b"\n")[:-1] for block in blocks)
        yield from ((text, index, line) for index, line in enumerate(every) if line.strip(_BLANK))


def count(block: bytes) -> int:
    """Returns the number of records in a block, without parsing them."""
    return sum(1 for line in block.split(b"\n") if line.strip(_BLANK))


def _load(line: bytes, encoding: str) -> dict[str, Any]:
    try:
        line.decode()
    except UnicodeDecodeError:
        raise json_types.Fault(decoding.invalid(encoding)) from None
    return json_types.load(line)


def _with_strings(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_strings(field.type) for field in kind})
    if pa.types.is_large_list(kind):
        return pa.list_(_with_strings(kind.value_type))
    return pa.large_string() if kind == pa.large_binary() else kind


def _object_lines(block: bytes) -> tuple[int, np.ndarray | None]:
    """Returns the number of lines, and those that are not blank, if each is within braces.

    Arrow lets a value span lines. None can, if every line starts with { and ends with }.
    """
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == _LF)
    starts = np.concatenate([[0], ends[:-1] + 1])
    lasts = ends - 1 - (data[ends - 1] == _CR)
    is_object = (data[starts] == _OPEN) & (data[lasts] == _CLOSE)
    if is_object.all():
        return len(ends), np.arange(len(ends))

    for row in np.flatnonzero(~is_object & (lasts >= starts)).tolist():
        if line := block[starts[row] : ends[row]].strip(_BLANK):
            if not (line.startswith(b"{") and line.endswith(b"}")):
                return len(ends), None
            is_object[row] = True
    return len(ends), np.flatnonzero(is_object)


class Parser:
    """Parses a block with Arrow. A block with an odd record is parsed again, line by line."""

    def __init__(
        self, chosen: Selection, types: Mapping[str, pa.DataType], encoding: str, path: str
    ):
        self._chosen = chosen
        self._encoding = encoding
        self._path = path
        self._as_text = [name for name, kind in types.items() if kind == pa.large_binary()]
        self._shape = json_types.plain(chosen.parsed)
        # Arrow counts no rows without a column.
        kind = _with_strings(chosen.parsed) or pa.struct({"no such field": pa.bool_()})
        self._options = pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(kind), unexpected_field_behavior="ignore"
        )

    def __call__(self, block: bytes) -> lines.Parsed:
        if self._chosen.rare and not self._chosen.gives_records:
            _warn_of_rare(self._path, ", ".join(self._chosen.rare[:20]))
        parsed = None
        with contextlib.suppress(pa.ArrowException):
            parsed = self._at_once(block)
        parsed = parsed or self._one_by_one(block)
        records = self._records(block, parsed.lines) if self._chosen.gives_records else None
        return parsed._replace(data=self._chosen.finish(parsed.data, records))

    def _record(self, line: bytes) -> dict[str, Any]:
        record = self._chosen.record(_load(line, self._encoding))
        for name in self._as_text:
            for holder, key in selection.places(record, name):
                if key in holder:
                    holder[key] = json_types.as_text(holder[key])
        return record

    def _records(self, block: bytes, kept: np.ndarray) -> pa.Array:
        texts = block.split(b"\n")
        stripped = [texts[line].strip(_BLANK) for line in kept.tolist()]
        if self._chosen.fields or self._chosen.defaults:
            return python_values.record_column(map(self._record, stripped))
        return pa.array(stripped, pa.large_binary())

    def _at_once(self, block: bytes) -> lines.Parsed | None:
        line_count, filled = _object_lines(block)
        whole = columns.strings(block, np.array([0, len(block)], np.int64))
        if filled is None or not decoding.is_utf8(whole):
            return None

        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        table = pyarrow.json.open_json(pa.BufferReader(block), reading, self._options).read_all()
        table.validate(full=True)  # An escape may be half of a surrogate pair.
        column, faults = self._chosen.convert(table)
        if faults or len(column) != len(filled):
            return None
        return lines.Parsed(column, filled, {}, line_count)

    def _one_by_one(self, block: bytes) -> lines.Parsed:
        texts = block.split(b"\n")[:-1]
        optional = self._chosen.optional
        records = []
        kept = []
        faults = {}
        for index, line in enumerate(texts):
            if line.strip(_BLANK):
                try:
                    records.append(json_types.conform(self._record(line), self._shape, optional))
                    kept.append(index)
                except json_types.Fault as error:
                    faults[index] = str(error)
        column = columns.struct({}, len(records))
        if self._shape:
            table = pa.RecordBatch.from_pylist(records, pa.schema(self._chosen.parsed))
            column, _ = self._chosen.convert(table)
        return lines.Parsed(column, np.array(kept, np.int64), faults, len(texts))
