"""A source over Parquet files."""

import functools
from collections.abc import Iterable, Mapping

import pyarrow as pa

from textmix import files
from textmix.engine.errors import TextmixError
from textmix.formats import parquet_files, row_ranges, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.reading.chunks import Listing
from textmix.sources.patterns import PatternSource


class ParquetDataSource(PatternSource):
    """Reads each row of Parquet files as a dict of tensors.

    Numbers keep their types, and dates and decimals become text. Structs stay nested, and a list
    of structs becomes a dict of lists. A row with a null in a field that is read is bad.

    Args:
      split_to_filepattern: For each split, a path, a pattern or a list of them.
      fields: The columns to read, as names or dotted paths. By default, those of the first file.
      num_input_examples: The number of examples in each split. By default, from the files.
      caching_permitted: Whether tasks over this source may be cached.
      on_error: "skip" counts and skips bad rows.
      max_skipped_share: The share of skipped rows past which reading stops.
    """

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        fields: Iterable[str] | None = None,
        *,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        super().__init__(split_to_filepattern, num_input_examples, caching_permitted)
        self._fields = tables.as_fields(fields)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _list(self, split: str) -> Listing:
        found = self._files(split)
        first = parquet_files.schema(found[0])
        kind = tables.select(pa.struct(first), self._fields, found[0].path)
        names = [".".join(path) for path in tables.leaves(kind)]
        for file in found[1:]:
            if (schema := parquet_files.schema(file)) != first:
                other = tables.select(pa.struct(schema), names, file.path)
                if changed := [field.name for field in other if field not in kind]:
                    raise TextmixError(
                        f"The field {changed[0]!r} has one type in {found[0].path} and another "
                        f"in {file.path}. Write them alike. {tables.UNSELECT}"
                    )
        decode = functools.partial(tables.convert, kind=kind)
        parts = parquet_files.cut(found, [field.name for field in kind])
        return Listing(
            tables.spec(kind),
            [row_ranges.chunk(span, decode, self._bad, "row") for span in parts],
            found,
            repr(("parquet", list(tables.leaves(kind)), self._bad.skips)),
            self._bad.max_share,
        )
