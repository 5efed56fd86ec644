"""How many records a source has, as far as that takes no long scan."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from textmix import files
from textmix.files import ranges
from textmix.readers.chunks import ChunkReader, Listing
from textmix.runtime import threads
from textmix.sources.base import ChunkedSource, DataSource

T = TypeVar("T")

_SAMPLED_CHUNKS = 64
_FEW_FOOTERS = 256
_ESTIMATED_CHUNKS = 8
_COUNTED_BYTES = 8 << 20  # Of a larger chunk, an estimate reads only the start.
_ESTIMATED_PIECES = 4


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """Returns up to so many items, at even steps."""
    return items[:: len(items) // count + 1]


def _in_footers(listing: Listing, chosen: Sequence[files.File]) -> int:
    assert listing.stored.records_in is not None
    is_remote = files.is_remote(chosen[0].path)
    return sum(ranges.map_files(listing.stored.records_in, chosen, is_remote))


def counts_its_listing(source: DataSource, split: str) -> bool:
    """Returns whether a split's number of examples is simply that of its listing's records."""
    counts_itself = type(source).num_input_examples is ChunkedSource.num_input_examples
    return counts_itself and DataSource.num_input_examples(source, split) is None


def _known(listing: Listing) -> int | None:
    if listing.stored.records is not None:
        return listing.stored.records
    if listing.table.is_cheap_to_count:
        return sum(listing.counts())
    if listing.stored.records_in and len(listing.files) <= _FEW_FOOTERS:
        return _in_footers(listing, listing.files)
    return None


def _rough(listing: Listing) -> int | None:
    if listing.stored.records_in:
        chosen = spread(listing.files, _SAMPLED_CHUNKS)
        scale = sum(file.size for file in listing.files) / sum(file.size for file in chosen)
        return round(_in_footers(listing, chosen) * scale)

    sample = dataclasses.replace(listing, chunks=spread(listing.chunks, _SAMPLED_CHUNKS))
    if not sample.table.is_cheap_to_count:
        return None
    return round(sum(sample.counts()) * listing.size / max(sample.size, 1))


def known_examples(source: DataSource, split: str) -> int | None:
    """Returns the number of raw examples, or None."""
    if not counts_its_listing(source, split):
        return source.num_input_examples(split)
    listing = source._listing(split)
    return _known(listing) if listing else None


def rough_examples(source: DataSource, split: str) -> int | None:
    """Like `known_examples`, but estimates a large split from a sample of its chunks."""
    if not counts_its_listing(source, split):
        return source.num_input_examples(split)
    listing = source._listing(split)
    if listing is None:
        return None
    known = _known(listing)
    return _rough(listing) if known is None else known


def _estimated_in(chunk: ChunkReader, listing: Listing) -> float:
    if chunk.count is not None or chunk.size <= _COUNTED_BYTES:
        return chunk.counted
    if chunk.estimator:
        return chunk.estimator()
    pieces = [piece.data for piece in itertools.islice(chunk.read(), _ESTIMATED_PIECES)]
    return sum(map(len, pieces)) * chunk.size / max(sum(map(listing.weight, pieces)), 1)


def estimated_records(listing: Listing) -> int:
    """Estimates a split of any size. It reads a few MB, or a few footers."""
    if listing.stored.records_in:
        return _rough(listing) or 0
    sample = spread(listing.recut("fine").chunks, _ESTIMATED_CHUNKS)
    records = sum(_estimated_in(chunk, listing) for chunk in sample)
    return round(records * listing.size / max(sum(chunk.size for chunk in sample), 1))


def scanned(listing: Listing) -> Iterator[tuple[int, float]]:
    """Counts a split part by part. It yields each part's records, and its share of the work."""
    if count := listing.stored.records_in:
        jobs = ((functools.partial(count, file), 1 / len(listing.files)) for file in listing.files)
    else:
        jobs = (
            (functools.partial(getattr, chunk, "counted"), chunk.size / max(listing.size, 1))
            for chunk in listing.chunks
        )
    return threads.in_parallel(jobs, threads.count())
