"""Deals a split's chunks to the shards, and reads one shard's part."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from textmix.engine import columns, seeds, shards, threads
from textmix.engine.blocks import Block, Count
from textmix.engine.errors import TextmixError
from textmix.engine.plans import Plan, Schema, describe
from textmix.engine.requests import ReadRequest
from textmix.engine.shards import ShardInfo
from textmix.engine.streams import State, Stream
from textmix.reading.chunks import Listing
from textmix.reading.epochs import EpochPlanner

_COUNTED_BYTES = 64 << 20  # A split up to this size is counted, so that its shards are even.
_SMALL_BYTES = 4 << 20  # Larger parts are not read to see whether their epochs are tiny.
_RECORD_BITS = 36  # A place is a chunk's number, then a record's.
_SKIPS_ALLOWED = 100  # The share of bad records is judged only past this many.


@dataclasses.dataclass(frozen=True)
class Part:
    """The records `start:stop:stride` of one chunk."""

    chunk: int
    start: int = 0
    stop: int | None = None
    stride: int = 1


def counts(listing: Listing) -> list[int]:
    jobs = (((lambda chunk=chunk: chunk.counted), None) for chunk in listing.chunks)
    if all(chunk.count is not None for chunk in listing.chunks):
        return [job() for job, _ in jobs]
    return [found for found, _ in threads.in_parallel(jobs, threads.count())]


def count(listing: Listing) -> int:
    return sum(counts(listing))


def is_cheap_to_count(listing: Listing) -> bool:
    return sum(chunk.size for chunk in listing.chunks if chunk.count is None) <= _COUNTED_BYTES


def deal(listing: Listing, shard: ShardInfo) -> list[Part]:
    """Returns a shard's parts. They depend on no seed, so hosts need not agree on one."""
    total, (index, ways) = len(listing.chunks), (shard.index, shard.num_shards)
    if ways == 1:
        return [Part(chunk) for chunk in range(total)]
    if listing.nondeterminism and total < ways:
        raise TextmixError(
            f"Cannot cut a file into shards, as its reader {listing.nondeterminism[0]}"
        )
    if listing.nondeterminism:
        return [Part(chunk) for chunk in range(index, total, ways)]
    if is_cheap_to_count(listing):
        edges = columns.offsets_of(np.array(counts(listing), np.int64)).tolist()
        low, high = shards.bounds(edges[-1], shard)
        return [
            Part(chunk, max(low - start, 0), None if stop <= high else high - start)
            for chunk, (start, stop) in enumerate(itertools.pairwise(edges))
            if max(start, low) < min(stop, high) or (start == stop and index == 0)
        ]
    sizes = np.array([chunk.size for chunk in listing.chunks], np.float64)
    if sizes.max() * 8 * ways > sizes.sum():  # Too few chunks to be even: all shards read all.
        return [Part(chunk, (index + chunk) % ways, None, ways) for chunk in range(total)]
    owners = ((np.cumsum(sizes) - sizes / 2) * ways / sizes.sum()).astype(int).clip(0, ways - 1)
    return [Part(chunk) for chunk in np.flatnonzero(owners == index).tolist()]


def _read(listing: Listing, part: Part, task: int, seed: int) -> Iterator[tuple[Block, int, int]]:
    """Yields a part's blocks, each with the numbers of good and bad records that were seen."""
    first = 0
    for piece in listing.chunks[part.chunk].read():
        size = len(piece.data)
        start = part.start - first if part.start >= first else (part.start - first) % part.stride
        stop = size if part.stop is None else min(size, part.stop - first)
        taken = np.arange(start, stop, part.stride)
        data = piece.data if len(taken) == size else piece.data.take(taken)
        block = Block.placed(data, task, seed, (part.chunk << _RECORD_BITS) + first + taken)
        # The shard that owns the piece's first record tallies its bad ones.
        yield block.noting(task, Count.MALFORMED, piece.skipped * (start == 0)), size, piece.skipped
        first += size
        if part.stop is not None and first >= part.stop:
            return


def _ordered(listing: Listing, parts: list[Part], request: ReadRequest, epoch: int) -> list[Part]:
    if not request.shuffle:
        return parts
    groups = [[part] for part in parts]
    if request.in_file_order:
        by_file = itertools.groupby(parts, lambda part: listing.chunks[part.chunk].group)
        groups = [list(group) for _, group in by_file]
    order = seeds.permutation(len(groups), request.order_seed("chunks", epoch))
    return [part for index in order for part in groups[index]]


def _check_skips(listing: Listing, good: int, bad: int, ended: bool) -> None:
    judged = bad > _SKIPS_ALLOWED or (ended and not good)
    if judged and bad > listing.max_skipped_share * (good + bad):
        raise TextmixError(
            f"{bad} of the first {good + bad} records are bad, which passes the limit of "
            f'{listing.max_skipped_share:.0%}. Read with on_error="raise" to see the first.'
        )


def parts_epochs(listing: Listing, parts: list[Part], request: ReadRequest) -> EpochPlanner:
    """Reads parts in order, or several in turn when shuffling, a piece from each."""
    mixing = request.shuffle and not request.in_file_order
    width = max(1, request.pool_bytes >> 20) if mixing else 1

    small = sum(listing.chunks[part.chunk].size for part in parts) <= _SMALL_BYTES

    def locate(task: int, place: int) -> str:
        chunk, record = divmod(int(place), 1 << _RECORD_BITS)
        return str(listing.chunks[chunk].locate(record))

    def epoch_plan(epoch: int) -> Plan:
        seed = request.key_seed(epoch)

        def interleave(state: State) -> Stream:
            order = _ordered(listing, parts, request, epoch)

            def opened(slot: int, done: int) -> tuple[int, int, Iterator[Any]]:
                pieces = _read(listing, order[slot], request.index, seed)
                return slot, done, itertools.islice(pieces, done, None)

            following, started, good, bad = state or (0, [], 0, 0)
            turns = [opened(slot, done) for slot, done in started]
            while turns or following < len(order):
                if len(turns) < width and following < len(order):
                    turns.insert(0, opened(following, 0))
                    following += 1
                slot, done, pieces = turns.pop(0)
                if (found := next(pieces, None)) is None:
                    continue
                good, bad = good + found[1], bad + found[2]
                _check_skips(listing, good, bad, ended=False)
                turns.append((slot, done + 1, pieces))
                yield found[0], [following, [list(turn[:2]) for turn in turns], good, bad]
            _check_skips(listing, good, bad, ended=request.shard == shards.WHOLE)

        def stream(state: State) -> Stream:
            try:
                yield from interleave(state)
            except (TextmixError, OSError) as error:
                raise TextmixError(request.label + describe(error)) from error

        hazards = tuple(f"{request.label}the source {reason}" for reason in listing.nondeterminism)
        known = {
            "locate": locate,
            "nondeterminism": hazards,
            "epochs_identical": lambda: small and not hazards,
        }
        return request.plan(stream, Schema(listing.spec), **known)

    return epoch_plan


def source_epochs(listing: Listing, request: ReadRequest) -> EpochPlanner:
    return parts_epochs(listing, deal(listing, request.shard), request)
