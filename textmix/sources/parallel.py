"""A source over text files whose lines belong together, such as translations."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.core import columns, specs
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.files.storage import PIECE_BYTES
from textmix.formats import decoding, lines, record_index, row_ranges
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.readers import spooling
from textmix.readers.chunks import ChunkReader, Listing
from textmix.sources import patterns
from textmix.sources.base import ChunkedSource


class ParallelTextDataSource(ChunkedSource):
    """Reads line n of several files as one dict of scalar strings. Blank lines are kept.

    The files' lines are counted before the first example, and unequal counts are an error.

    Args:
      split_to_files: For each split, a dict from a feature's name to its path. With patterns or
        lists, the features' files are paired in order.
      num_input_examples: The number of examples in each split. By default they are counted.
      caching_permitted: Whether tasks over this source may be cached.
      compression_type: "GZIP", "ZLIB", "ZSTD", "BZ2", "XZ" or "". By default, the file's ending.
      buffer_size: How many bytes to fetch at a time.
      encoding: The files' encoding. Examples are always UTF-8.
      on_error: "skip" counts and skips a line of all the files if it is not valid text in one.
      max_skipped_share: The share of skipped examples past which reading stops.
    """

    def __init__(
        self,
        split_to_files: Mapping[str, Mapping[str, files.Patterns]],
        *,
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        encoding: str = "utf-8",
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
    ):
        patterns.check_splits(split_to_files)
        self._patterns = {}
        for split, sides in split_to_files.items():
            if not isinstance(sides, Mapping) or not sides:
                raise TextmixError(
                    f"Split {split!r} needs a dict from features to files, such as "
                    f"{{'en': 'train.en', 'de': 'train.de'}}, not {sides!r}."
                )
            given = {str(name): patterns.as_patterns(split, sides[name]) for name in sorted(sides)}
            self._patterns[str(split)] = given
        super().__init__(self._patterns, num_input_examples, caching_permitted)
        self._storage = storage.Storage(compression_type, buffer_size)
        self._encoding = decoding.canonical(encoding)
        self._bad = BadRecords(on_error, max_skipped_share)

    def _list(self, split: str) -> Listing:
        sides = {name: files.require(given) for name, given in self._patterns[split].items()}
        if len({len(side) for side in sides.values()}) > 1:
            counts = " and ".join(f"{len(side)} for {name!r}" for name, side in sides.items())
            raise TextmixError(f"Each feature needs as many files, but there are {counts}.")
        listed = [file for side in sides.values() for file in side]
        step = storage.pieces_per_chunk(listed) if record_index.is_worthwhile(listed) else 0
        chunks = []
        for together in zip(*sides.values(), strict=True):
            texts = [lines.PlainText(file, self._storage, self._encoding) for file in together]
            chunks += _Aligned(dict(zip(sides, texts, strict=True)), self._bad).chunks(step)
        spec = dict.fromkeys(sides, specs.TEXT)
        identity = repr(("parallel", list(sides), self._encoding, self._bad.skips))
        return Listing(spec, spooling.spread(chunks), listed, identity, self._bad.max_share)


@functools.lru_cache(4096)
def _count(file: files.File, stored: storage.Storage, encoding: str) -> int:
    return sum(block.count(b"\n") for block in lines.PlainText(file, stored, encoding).blocks())


def _lines(text: lines.TextFile, start: int, stop: int | None) -> Iterator[pa.Array]:
    """Yields the lines `start:stop` of a seekable file, or all those of any file."""
    if stop is None:
        return map(lines.split, text.blocks())
    index = text.index
    low, before = index.at(index.holding(start))
    high = index.at(index.holding(stop - 1) + 1)[0]
    line_blocks = map(lines.split, text.blocks(low, high if high > low else text.file.size))
    return row_ranges.clipped(line_blocks, start - before, stop - before)


@dataclasses.dataclass
class _Aligned:
    """One file of each feature."""

    texts: Mapping[str, lines.TextFile]
    bad: BadRecords

    @functools.cached_property
    def _total(self) -> int:
        texts = list(self.texts.values())
        counts = [_count(text.file, text.storage, text.encoding) for text in texts]
        if len(set(counts)) > 1:
            each = (f"{t.file.path} has {n} lines" for t, n in zip(texts, counts, strict=True))
            raise TextmixError(
                f"The files do not line up: {' and '.join(each)}. Look for a missing line, or a "
                "blank one at the end."
            )
        return counts[0]

    def chunks(self, step: int) -> list[ChunkReader]:
        texts = self.texts.values()
        size = sum(text.storage.size(text.file) for text in texts)
        is_seekable = step and all(text.is_seekable for text in texts)
        ways = math.ceil(size / (step * PIECE_BYTES)) if is_seekable else min(size, 1)
        return [self._chunk(part, ways, size // ways) for part in range(ways)]

    def _chunk(self, part: int, ways: int, size: int) -> ChunkReader:
        def first() -> int:
            return self._total * part // ways

        def read() -> Iterator[pa.Array]:
            start = first()
            stop = self._total * (part + 1) // ways
            if start < stop:
                sides = [_lines(t, start, stop if ways > 1 else None) for t in self.texts.values()]
                for together in _zipped(sides):
                    named = dict(zip(self.texts, together, strict=True))
                    start += len(together[0])
                    yield columns.struct(named, len(together[0]))
            if start != stop:
                raise TextmixError(f"{paths} changed while they were read. Start the run again.")

        paths = " and ".join(text.file.path for text in self.texts.values())
        return row_ranges.chunk(
            row_ranges.RowRange(paths, read, size), self._valid, self.bad, "line", first
        )

    def _valid(self, rows: pa.Array) -> tuple[pa.Array, dict[int, str]]:
        faults = {
            row: f"for {name!r}, {decoding.invalid(text.encoding)}"
            for name, text in self.texts.items()
            for row in decoding.invalid_rows(rows.field(name))
        }
        return rows.take(np.delete(np.arange(len(rows)), list(faults))) if faults else rows, faults


def _zipped(sides: Sequence[Iterator[pa.Array]]) -> Iterator[list[pa.Array]]:
    """Yields equally long parts of several streams of arrays."""
    held = [next(side, ()) for side in sides]
    while size := min(map(len, held)):
        yield [part[:size] for part in held]
        pairs = zip(held, sides, strict=True)
        held = [part[size:] if len(part) > size else next(side, ()) for part, side in pairs]
