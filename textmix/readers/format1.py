"""How a split was dealt under state format 1. A restored state of that format goes on so.

Each shard owns fixed parts of the split, and reads them in every epoch.
"""

from collections.abc import Callable, Iterator

import numpy as np

from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.order import dealing
from textmix.order.dealing import Part
from textmix.readers.chunks import Listing
from textmix.readers.parts import Taken, in_range


def deal(listing: Listing, shard: ShardInfo) -> list[Part]:
    total, index, ways = len(listing.chunks), shard.index, shard.num_shards
    if listing.nondeterminism and total < ways > 1:
        reason = listing.nondeterminism[0]
        raise TextmixError(f"Cannot cut a file into shards, as its reader {reason}")
    if listing.nondeterminism or ways == 1:
        return [Part(chunk) for chunk in range(index, total, ways)]
    if dealing.is_cheap_to_count(listing):
        return dealing.even_range(dealing.counts(listing), shard)
    sizes = np.array([chunk.size for chunk in listing.chunks], np.float64)
    if sizes.max() * 8 * ways > sizes.sum():  # Too few chunks to be even: all shards read all.
        return [Part(chunk, (index + chunk) % ways, None, 0, ways) for chunk in range(total)]
    owners = ((np.cumsum(sizes) - sizes / 2) * ways / sizes.sum()).astype(int).clip(0, ways - 1)
    return [Part(chunk) for chunk in np.flatnonzero(owners == index).tolist()]


def read(listing: Listing, part: Part) -> Iterator[Callable[[], Taken]]:
    """Reads a part. A record's place counts the good records before it, not the lines."""
    return in_range(listing.chunks[part.chunk].read(), part, by_line=False)
