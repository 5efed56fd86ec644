"""A source over JSON Lines files."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from textmix import files
from textmix.core.projection import Projection
from textmix.files.storage import Storage
from textmix.formats import decoding, json_lines, json_types, lines, selection, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.formats.json_arrays import JsonFile
from textmix.readers.chunks import Listing
from textmix.sources.patterns import PatternSource


class JsonlDataSource(PatternSource):
    """Reads one JSON object a line, one JSON array of objects, or indented objects, as dicts.

    Objects stay nested, and a list of objects becomes a dict of lists. The first 100 records
    decide the types. A record is bad if a field that a step reads is missing, null or of another
    type. Python steps and `chat` get each record as it was written. A line that is a list of
    messages is the record `{"messages": [...]}`.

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
      defaults: The value of each field that may be missing or null, by name or dotted path.
    """

    _has_columns = True
    _cuts_by_bytes = True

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
        defaults: Mapping[str, Any] | None = None,
    ):
        super().__init__(split_to_filepattern, num_input_examples, caching_permitted)
        self._fields = tables.as_fields(fields)
        self._types = json_types.declared(fields)
        self._storage = Storage(compression_type, buffer_size)
        self._encoding = decoding.canonical(encoding)
        self._defaults = selection.as_defaults(defaults)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _list(self, split: str) -> Listing:
        split_files = self._files(split)
        texts = [JsonFile(file, self._storage, self._encoding) for file in split_files]
        chosen = json_lines.find_fields(texts, self._fields, self._types, self._defaults)
        for text in texts if texts[0].spans_lines else ():
            text.whole = True
        options = ("jsonl", json_types.plain(chosen.kind), self._encoding, self._bad.skips)
        identity = repr((*options, self._defaults) if self._defaults else options)

        def listing(demand: Projection | None) -> Listing:
            own = dataclasses.replace(chosen, demand=demand)
            parser = json_lines.Parser(own, self._types, self._encoding, split_files[0].path)
            chunks = lines.chunks(texts, parser, self._bad, json_lines.count)
            return Listing(
                own.spec, chunks, split_files, identity, self._bad.max_share, (), listing
            )

        return listing(None)
