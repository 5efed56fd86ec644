"""A source whose examples are the lines of text files."""

import functools
from collections.abc import Mapping

from textmix import files
from textmix.core import specs
from textmix.core.errors import TextmixError
from textmix.files.storage import Storage
from textmix.formats import decoding, lines
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.readers.chunks import Listing
from textmix.sources.patterns import PatternSource


class TextLineDataSource(PatternSource):
    """Reads each line, blank or not, as a scalar string without its line end.

    Args:
      split_to_filepattern: For each split, a path, a pattern or a list of them.
      skip_header_lines: How many lines to pass over at the start of each file.
      num_input_examples: The number of examples in each split. By default they are counted.
      caching_permitted: Whether tasks over this source may be cached.
      file_shuffle_buffer_size: Changes nothing.
      cycle_length: Changes nothing.
      block_length: Changes nothing.
      compression_type: "GZIP", "ZLIB", "ZSTD", "BZ2", "XZ" or "". By default, the file's ending.
      buffer_size: How many bytes to fetch at a time.
      encoding: The files' encoding. Examples are always UTF-8.
      on_error: "skip" counts and skips the lines that are not valid in that encoding.
      max_skipped_share: The share of skipped lines past which reading stops.
    """

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        skip_header_lines: int = 0,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        file_shuffle_buffer_size: int | None = None,
        cycle_length: int = 16,
        block_length: int = 16,
        *,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        encoding: str = "utf-8",
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        super().__init__(split_to_filepattern, num_input_examples, caching_permitted)
        if not isinstance(skip_header_lines, int) or skip_header_lines < 0:
            raise TextmixError(f"skip_header_lines must be 0 or more, not {skip_header_lines!r}.")
        self._header = int(skip_header_lines)
        self._storage = Storage(compression_type, buffer_size)
        self._encoding = decoding.canonical(encoding)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _list(self, split: str) -> Listing:
        split_files = self._files(split)
        texts = [
            lines.PlainText(f, self._storage, self._encoding, self._header) for f in split_files
        ]
        parser = functools.partial(lines.parse, encoding=self._encoding)
        return Listing(
            specs.TEXT,
            lines.chunks(texts, parser, self._bad),
            split_files,
            repr(("lines", self._header, self._encoding, self._bad.skips)),
            self._bad.max_share,
        )
