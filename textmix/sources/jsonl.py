"""A source over JSON Lines files."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from absl import logging

from textmix import files
from textmix.engine import columns
from textmix.engine.errors import TextmixError
from textmix.files.storage import Storage
from textmix.formats import decoding, json_types, lines, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.reading.chunks import Listing
from textmix.sources.patterns import PatternSource

_SAMPLE_LINES = 100
_SAMPLE_BYTES = 1 << 20
_BLANK = b" \t\r"


class JsonlDataSource(PatternSource):
    """Reads one JSON object a line as a dict of tensors.

    Objects stay nested, and a list of objects becomes a dict of lists. The first 100 records
    decide the types. A record in which a field is missing, null or of another type is bad.

    Args:
      split_to_filepattern: For each split, a path, a pattern or a list of them.
      fields: The fields to read, as names or dotted paths. The others may hold anything. A dict
        also states types: `{"score": float, "text": str}`. By default, those of most records.
      num_input_examples: The number of examples in each split. By default they are counted.
      caching_permitted: Whether tasks over this source may be cached.
      compression_type: "GZIP", "ZLIB", "ZSTD", "BZ2", "XZ" or "". By default, the file's ending.
      buffer_size: How many bytes to fetch at a time.
      encoding: The files' encoding. Examples are always UTF-8.
      on_error: "skip" counts and skips bad records.
      max_skipped_share: The share of skipped records past which reading stops.
    """

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        fields: Iterable[str] | Mapping[str, type | None] | None = None,
        *,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        encoding: str = "utf-8",
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        super().__init__(split_to_filepattern, num_input_examples, caching_permitted)
        self._fields = tables.as_fields(fields)
        self._types = json_types.declared(fields)
        self._storage = Storage(compression_type, buffer_size)
        self._encoding = decoding.canonical(encoding)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _list(self, split: str) -> Listing:
        found = self._files(split)
        texts = [lines.TextFile(file, self._storage, self._encoding) for file in found]
        kind = self._kind(texts)
        return Listing(
            tables.spec(kind),
            lines.chunks(texts, _Parser(kind, self._encoding), self._bad),
            found,
            repr(("jsonl", json_types.plain(kind), self._encoding, self._bad.skips)),
            self._bad.max_share,
        )

    def _kind(self, texts: Sequence[lines.TextFile]) -> pa.DataType:
        records, fault, size = [], "", 0
        for where, line in itertools.islice(_filled_lines(texts), _SAMPLE_LINES):
            try:
                records.append(_load(line, self._encoding))
            except json_types.Fault as error:
                fault = fault or f"{where}: {error}"
            if (size := size + len(line)) > _SAMPLE_BYTES and records:
                break
        if fault and not records:
            raise TextmixError(fault)
        path = texts[0].file.path
        if not records:
            text = pa.large_binary()
            return pa.struct({name: self._types.get(name, text) for name in self._fields or ()})
        rare: list[str] = []
        kind = json_types.infer(records, self._fields, self._types, rare.append)
        if rare:
            _warn_once(path, ", ".join(rare[:20]))
        return tables.select(kind, self._fields, path)


@functools.lru_cache(1024)
def _warn_once(path: str, names: str) -> None:
    logging.warning("%s: most records lack these fields, so they are not read: %s", path, names)


def _filled_lines(texts: Sequence[lines.TextFile]) -> Iterator[tuple[object, bytes]]:
    for text in texts:
        every = itertools.chain.from_iterable(block.split(b"\n")[:-1] for block in text.blocks())
        for index, line in enumerate(every):
            if line.strip(_BLANK):
                yield text.where(0, index), line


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


class _Parser:
    """Parses a block with Arrow. A block with a bad record is parsed again, line by line."""

    def __init__(self, kind: pa.DataType, encoding: str):
        self._kind, self._encoding = kind, encoding
        self._shape = json_types.plain(kind)
        self._options = pyarrow.json.ParseOptions(
            explicit_schema=pa.schema(_with_strings(kind)), unexpected_field_behavior="ignore"
        )

    def __call__(self, block: bytes) -> lines.Parsed:
        with contextlib.suppress(pa.ArrowException):
            if parsed := self._at_once(block):
                return parsed
        return self._one_by_one(block)

    def _at_once(self, block: bytes) -> lines.Parsed | None:
        data = np.frombuffer(block, np.uint8)
        ends = np.flatnonzero(data == 10)
        starts, lasts = np.r_[0, ends[:-1] + 1], ends - 1 - (data[ends - 1] == 13)
        # Arrow lets a value span lines. None can, if every line starts with { and ends with }.
        framed = (data[starts] == ord("{")) & (data[lasts] == ord("}"))
        for row in np.flatnonzero(~framed & (lasts >= starts)).tolist():
            if line := block[starts[row] : ends[row]].strip(_BLANK):
                if not (line.startswith(b"{") and line.endswith(b"}")):
                    return None
                framed[row] = True
        filled = np.flatnonzero(framed)
        if not decoding.is_utf8(columns.strings(block, np.array([0, len(block)], np.int64))):
            return None
        reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
        table = pyarrow.json.read_json(pa.BufferReader(block), reading, self._options)
        table.validate(full=True)  # An escape may be half of a surrogate pair.
        column, faults = tables.convert(table, self._kind)
        if faults or len(column) != len(filled):
            return None
        return lines.Parsed(column, filled, {}, len(ends))

    def _one_by_one(self, block: bytes) -> lines.Parsed:
        texts = block.split(b"\n")[:-1]
        records, kept, faults = [], [], {}
        for index, line in enumerate(texts):
            if line.strip(_BLANK):
                try:
                    records.append(json_types.conform(_load(line, self._encoding), self._shape))
                    kept.append(index)
                except json_types.Fault as error:
                    faults[index] = str(error)
        table = pa.RecordBatch.from_pylist(records, pa.schema(self._kind))
        column, _ = tables.convert(table, self._kind)
        return lines.Parsed(column, np.array(kept, np.int64), faults, len(texts))
