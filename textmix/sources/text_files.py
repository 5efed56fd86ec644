"""A source whose examples are whole text files."""

from collections.abc import Mapping

from textmix import fingerprints
from textmix.core import specs
from textmix.files import Patterns, base_name
from textmix.files.storage import Storage
from textmix.formats import decoding
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.formats.documents import Documents
from textmix.readers.chunks import Listing
from textmix.sources.patterns import PatternSource, by_split


class TextFileDataSource(PatternSource):
    """Reads each file as one example, with `text` and `path`. A tar archive gives its members.

    Args:
      files: For each split, a path, a pattern or a list of them. Without a dict, those of `train`.
      encoding: The files' encoding. Examples are always UTF-8.
      caching_permitted: Whether tasks over this source may be cached.
      compression_type: "GZIP", "ZLIB", "ZSTD", "BZ2", "XZ" or "". By default, the file's ending.
      on_error: "skip" counts and skips the files that are not text in that encoding.
      max_skipped_share: The share of skipped files past which reading stops.
    """

    def __init__(
        self,
        files: Mapping[str, Patterns] | Patterns,
        encoding: str = "utf-8",
        *,
        caching_permitted: bool = True,
        compression_type: str | None = None,
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        super().__init__(by_split(files), None, caching_permitted)
        bad = BadRecords(on_error, max_skipped_share)
        self._documents = Documents(Storage(compression_type), decoding.canonical(encoding), bad)

    def _list(self, split: str) -> Listing:
        split_files = self._files(split)
        reader = self._documents
        names = [base_name(file.path) for file in split_files]  # A step may read them from `path`.
        return Listing(
            {"path": specs.TEXT, "text": specs.TEXT},
            list(map(reader.chunk, split_files)),
            split_files,
            fingerprints.digest(["files", reader.encoding, reader.bad.skips, names]),
            reader.bad.max_share,
            located=["path"],
            options=repr(("files", reader.encoding, reader.bad.skips)),
        )
