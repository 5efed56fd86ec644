"""How many records a source has, as far as that takes no long scan."""

import dataclasses

from textmix.sources.base import ChunkedSource, DataSource

_SAMPLED_CHUNKS = 64


def known_examples(source: DataSource, split: str) -> int | None:
    """Returns the number of raw examples, or None."""
    counts_itself = type(source).num_input_examples is ChunkedSource.num_input_examples
    if not counts_itself or DataSource.num_input_examples(source, split) is not None:
        return source.num_input_examples(split)

    listing = source._listing(split)
    return sum(listing.counts()) if listing and listing.table.is_cheap_to_count else None


def rough_examples(source: DataSource, split: str) -> int | None:
    """Like `known_examples`, but estimates a large split from a sample of its chunks."""
    known = known_examples(source, split)
    listing = source._listing(split) if known is None else None
    if listing is None:
        return known

    stride = len(listing.chunks) // _SAMPLED_CHUNKS + 1
    sample = dataclasses.replace(listing, chunks=listing.chunks[::stride])
    if not sample.table.is_cheap_to_count:
        return None
    return round(sum(sample.counts()) * listing.size / max(sample.size, 1))
