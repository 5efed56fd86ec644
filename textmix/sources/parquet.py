"""A source over Parquet files."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from textmix import files
from textmix.core.projection import Projection
from textmix.formats import parquet_files, selection, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.readers.chunks import Listing, StoredCounts
from textmix.sources.patterns import PatternSource


class ParquetDataSource(PatternSource):
    """Reads each row of Parquet files as a dict of tensors.

    Numbers keep their types, and dates and decimals become text. Structs stay nested, and a list
    of structs becomes a dict of lists. A row with a null in a field that a step reads is bad.

    Args:
      split_to_filepattern: For each split, a path, a pattern or a list of them.
      fields: The columns to read, as names or dotted paths. By default, those of the first file.
      num_input_examples: The number of examples in each split. By default, from the files.
      caching_permitted: Whether tasks over this source may be cached.
      on_error: "skip" counts and skips bad rows.
      max_skipped_share: The share of skipped rows past which reading stops.
      defaults: The value of each field that may be missing or null, by name or dotted path.
    """

    _has_columns = True

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        fields: Iterable[str] | None = None,
        *,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
        defaults: Mapping[str, Any] | None = None,
    ):
        super().__init__(split_to_filepattern, num_input_examples, caching_permitted)
        self._fields = tables.as_fields(fields)
        self._defaults = selection.as_defaults(defaults)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _list(self, split: str) -> Listing:
        split_files = self._files(split)
        schemas = parquet_files.telling_schemas(split_files, self._fields, self._defaults)
        chosen = selection.of_tables(schemas, self._fields, self._defaults, split_files[0].path)
        options = ("parquet", list(tables.leaves(chosen.kind)), self._bad.skips)
        identity = repr((*options, self._defaults) if self._defaults else options)
        stored = StoredCounts(records_in=None if self._bad.skips else parquet_files.row_count)

        def listing(demand: Projection | None) -> Listing:
            own = dataclasses.replace(chosen, demand=demand)
            chunks = parquet_files.chunks(split_files, own, self._bad)
            share = self._bad.max_share
            return Listing(
                own.spec, chunks, split_files, identity, share, (), listing, stored=stored
            )

        return listing(None)
