"""A source over CSV and TSV files."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from textmix import files
from textmix.core import specs
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.formats import decoding, lines, record_index, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.formats.csv import header as csv_header
from textmix.formats.csv import table as csv_table
from textmix.formats.csv.header import Layout
from textmix.readers import spooling
from textmix.readers.chunks import Listing
from textmix.sources.patterns import PatternSource


class CsvDataSource(PatternSource):
    """Reads each row of a CSV or TSV file as a dict of scalar strings. Nothing is retyped.

    Blank rows and a title above the header are passed over.

    Args:
      split_to_filepattern: For each split, a path, a pattern or a list of them.
      delimiter: One character. By default, the one of comma, tab, semicolon and bar that fits.
      columns: The columns to read, matched to the header whatever its case and spaces. By
        default, all that have a name.
      header: False if the files have no header. `columns` then names all their fields, in order.
      quoted: False if quotes are plain text, as in many TSV files. By default they enclose
        fields, and it is an error if a pair of them would join whole rows.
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
        quoted: bool | None = None,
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
        self._delimiter = delimiter
        self._header = bool(header)
        self._quoted = quoted is None or bool(quoted)
        self._trusts_quotes = quoted is not None
        self._storage = storage.Storage(compression_type, buffer_size)
        self._encoding = decoding.canonical(encoding)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _chosen_fields(self) -> Sequence[str] | None:
        return self._columns if self._header else None

    def _layout(self, text: lines.TextFile, names: tuple[str, ...] | None) -> Layout | None:
        return csv_header.find(text, self._delimiter, self._quoted, names, self._header)

    def _list(self, split: str) -> Listing:
        split_files = self._files(split)
        texts = [lines.TextFile(file, self._storage, self._encoding) for file in split_files]
        layouts = filter(None, (self._layout(text, None) for text in texts))
        names = self._columns or next((tuple(layout.positions) for layout in layouts), ())
        spec = dict.fromkeys(names, specs.TEXT)
        step = (
            storage.pieces_per_chunk(split_files) if record_index.is_worthwhile(split_files) else 0
        )
        # In some encodings, the byte of a bar may be half of a character.
        is_plain = self._encoding == "utf-8" or self._delimiter in (
            None,
            *csv_table.DELIMITER_NAMES,
        )
        chunks = []
        for text in texts if names else ():
            find_layout = functools.partial(self._layout, text, names)
            table = csv_table.Table(text, spec, find_layout, self._bad, self._trusts_quotes)
            if step and text.is_seekable and is_plain:
                chunks += [table.chunk(*part) for part in record_index.ranges(text.file, step)]
            elif text.file.size:
                chunks.append(table.chunk(0, None, self._storage.size(text.file)))
        options = (self._delimiter, names, self._header, self._quoted, self._encoding)
        identity = repr(("csv", *options, self._bad.skips))
        return Listing(spec, spooling.spread(chunks), split_files, identity, self._bad.max_share)
