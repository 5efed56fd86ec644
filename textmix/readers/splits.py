"""The epochs of one lane over a split that is listed as chunks."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from absl import logging

from textmix import files
from textmix.core import blocks, columns, seeds, specs, streams
from textmix.core.blocks import Block, Count
from textmix.core.errors import TextmixError
from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.steps import Schema, describe
from textmix.core.streams import State, Stream
from textmix.order import dealing
from textmix.order.dealing import Part
from textmix.readers import epochs, format1, parts, spooling
from textmix.readers.chunks import Listing, Location
from textmix.readers.epochs import EpochPlanner
from textmix.readers.plans import Plan
from textmix.readers.requests import ReadRequest
from textmix.runtime import threads

RECORD_BITS = 36  # A place is a chunk's number, then that of a line or row within the chunk.
_SMALL_BYTES = 4 << 20  # Larger parts are not read to see whether their epochs are tiny.
_LOADED_BYTES = 2 << 20, 16 << 20  # A split is held in memory up to a size that follows its share.
_SKIPS_ALLOWED = 100  # The share of bad records is judged only past this many.


class _Turns(NamedTuple):
    """Where an epoch is.

    Attributes:
      following: How many parts have been started.
      open: The index of each part that is being read, and the pieces read of it, in turn.
      good, bad: How many records of each kind were seen.
    """

    following: int = 0
    open: Sequence[Sequence[int]] = ()
    good: int = 0
    bad: int = 0


def check_skips(listing: Listing, good: int, bad: int, ended: bool) -> None:
    judged = bad > _SKIPS_ALLOWED or (ended and not good)
    if judged and bad > listing.max_skipped_share * (good + bad):
        raise TextmixError(
            f"{bad} of the first {good + bad} records are bad, which passes the limit of "
            f'{listing.max_skipped_share:.0%}. Read with on_error="raise" to see the first.'
        )


def _ordered(listing: Listing, own: list[Part], request: ReadRequest, epoch: int) -> list[Part]:
    if not request.shuffle:
        return own
    if request.order.in_file_order or request.order.version == 1:
        group = (lambda p: listing.chunks[p.chunk].group) if request.order.in_file_order else id
        groups = [list(each) for _, each in itertools.groupby(own, group)]
        order = seeds.permutation(len(groups), request.order_seed("chunks", epoch))
        return [part for index in order for part in groups[index]]
    # The seed is not the lane's own, so lanes that share a chunk come to it at about one time.
    seed = seeds.derive(request.seed, request.task, "chunks", epoch)
    keys = seeds.scramble(np.array([part.chunk for part in own], np.int64), seed)
    return [own[index] for index in np.argsort(keys, kind="stable")]


def _interleaved(
    listing: Listing, order: Sequence[Part], request: ReadRequest, seed: int, state: State
) -> Stream:
    """Reads parts in order, or several in turn when shuffling, a piece from each."""
    width = epochs.open_chunks(request)
    remote = bool(listing.files) and files.is_remote(listing.files[0].path)
    depth = threads.read_depth(request.load, remote)
    shared = request.once("pieces", parts.SharedPieces) if request.host.lanes > 1 else None

    def opened(slot: int, done: int = 0) -> parts.ReadAhead:
        part = order[slot]
        if request.order.version == 1:
            pieces = format1.read(listing, part)
        else:
            pieces = parts.read(listing.chunks[part.chunk], part, shared)
        return parts.ReadAhead(itertools.islice(pieces, done, None), remote)

    following, started, good, bad = _Turns(*state or ())
    turns = collections.deque((slot, done, opened(slot, done)) for slot, done in started)
    upcoming: collections.deque[parts.ReadAhead] = collections.deque()
    try:
        while turns or following < len(order):
            if len(turns) < width and following < len(order):
                ahead = range(following + len(upcoming), min(following + depth, len(order)))
                upcoming.extend(map(opened, ahead))
                turns.appendleft((following, 0, upcoming.popleft()))
                following += 1
            slot, done, pieces = turns.popleft()
            if (found := pieces.next()) is None:
                continue
            good, bad = good + found.good, bad + found.bad
            check_skips(listing, good, bad, ended=False)
            turns.append((slot, done + 1, pieces))
            places = (order[slot].chunk << RECORD_BITS) + found.rows
            block = Block.placed(found.data, request.index, seed, places)
            if listing.stamp and len(block):
                listing.stamp(block, order[slot].chunk, found.lines, found.ids)
            block = block.noting(request.index, Count.MALFORMED, found.bad * found.counts_bad)
            yield block, _Turns(following, [turn[:2] for turn in turns], good, bad)
        check_skips(listing, good, bad, ended=request.shard == WHOLE)
    finally:
        for pieces in (*upcoming, *(turn[2] for turn in turns)):
            pieces.cancel()


def _plan(
    listing: Listing, request: ReadRequest, read: Callable[[State], Stream], **fields: Any
) -> Plan:
    @functools.lru_cache(4096)  # It may read the chunk, and a long document has many pieces.
    def locate(task: int, place: int) -> Location:
        chunk, row = divmod(int(place), 1 << RECORD_BITS)
        found = listing.chunks[chunk]
        return found.locate(row) if request.order.version == 1 else found.where(row)

    def stream(state: State) -> Stream:
        try:
            yield from read(state)
        except (TextmixError, OSError) as error:
            message = describe(error).removeprefix(request.label)
            raise TextmixError(request.label + message) from error

    reasons = tuple(f"{request.label}the source {reason}" for reason in listing.nondeterminism)
    schema, fields["weight"] = Schema(listing.spec), listing.weight
    return request.plan(stream, schema, locate=locate, nondeterminism=reasons, **fields)


def _streamed(
    listing: Listing, parts_of: Callable[[int], list[Part]], request: ReadRequest, **fields: Any
) -> EpochPlanner:
    def read(epoch: int, state: State) -> Stream:
        order = _ordered(listing, parts_of(epoch), request, epoch)
        yield from _interleaved(listing, order, request, request.key_seed(epoch), state)

    return lambda epoch: _plan(listing, request, functools.partial(read, epoch), **fields)


def parts_epochs(listing: Listing, own: list[Part], request: ReadRequest) -> EpochPlanner:
    """Returns the epochs that each read the same parts."""
    small = sum(listing.chunks[part.chunk].size for part in own) <= _SMALL_BYTES
    identical = small and not listing.nondeterminism
    return _streamed(listing, lambda _: own, request, epochs_identical=lambda: identical)


class _Loaded:
    """All the records of a small split. A host reads them once, for all its lanes and epochs."""

    def __init__(self, listing: Listing, request: ReadRequest):
        self._listing = listing
        self._request = dataclasses.replace(request, shuffle=False, shard=WHOLE)
        self._lock = threading.Lock()
        self._block: Block | None = None

    def block(self) -> Block:
        with self._lock:
            if self._block is None:
                every = list(map(Part, range(len(self._listing.chunks))))
                found = _interleaved(self._listing, every, self._request, 0, None)
                nothing = Block.of(specs.empty(self._listing.spec))
                block = blocks.concatenate([nothing, *(block for block, _ in found)])
                if block.data.nbytes > _LOADED_BYTES[1]:
                    batch = pa.record_batch([block.data], ["record"])
                    block = block.with_data(spooling.mapped(iter([batch])).column(0).chunk(0))
                self._block = block
            return self._block


def _by_record(listing: Listing, request: ReadRequest) -> EpochPlanner:
    """Deals a split record by record. A state is the number of the lane's records given."""
    key = id(listing), request.task, "records"
    loaded, shard = request.once(key, lambda: _Loaded(listing, request)), request.shard
    step = streams.block_rows(request.block_share)

    def read(epoch: int, state: State) -> Stream:
        whole = loaded.block()
        count = dealing.record_count(len(whole), shard, epoch)
        own = np.arange(count)
        if request.shuffle:
            own = seeds.permutation(count, request.order_seed("records", epoch))
        own = dealing.record_positions(own, len(whole), shard, epoch, request.deal_seed)
        size = min(step, max(streams.BLOCK_BYTES * len(whole) // (whole.data.nbytes + 1), 1))
        for start in range(state or 0, count if state else max(count, 1), size):
            chosen = own[start : start + size]
            data, places = columns.take(whole.data, chosen), whole.meta[chosen, blocks.PLACE]
            block = Block.placed(data, request.index, request.key_seed(epoch), places)
            block.meta[:, blocks.DOCUMENT] = whole.meta[chosen, blocks.DOCUMENT]
            if start == 0 and shard.index == 0:
                block = block.noting(request.index, Count.MALFORMED, whole.tally[:, 3].sum())
            yield block, start + max(len(chosen), 1)

    def epoch_plan(epoch: int) -> Plan:
        fields = {"shuffled": True, "all_records": loaded.block, "dealt": True}
        return _plan(listing, request, functools.partial(read, epoch), **fields)

    return epoch_plan


def _by_range(listing: Listing, request: ReadRequest) -> EpochPlanner:
    """Gives each lane an even range of the records. In an endless run, each epoch's is the next."""
    lanes, index = request.shard.num_shards, request.shard.index

    def parts_of(epoch: int) -> list[Part]:
        shard = ShardInfo((index + epoch * (request.epochs is None)) % lanes, lanes)
        return dealing.even_range(dealing.counts(listing), shard)

    return _streamed(listing, parts_of, request, dealt=True)


def _warn(listing: Listing, request: ReadRequest) -> None:
    for _, details in (
        dealing.concerns(listing, request.shard.num_shards) if request.shuffle else ()
    ):
        logging.warning("%s%s. %s", request.label, details, dealing.REMEDY)


def source_epochs(listing: Listing, request: ReadRequest) -> EpochPlanner:
    """Returns the epochs of a request's lane."""
    lanes, finite = request.shard.num_shards, request.epochs is not None
    if request.order.version == 1:
        return parts_epochs(listing, format1.deal(listing, request.shard), request)
    request.once((id(listing), lanes, "concerns"), lambda: _warn(listing, request))
    small, keeps_neighbours = dealing.is_small(listing), request.order.in_file_order
    if small and lanes > 1 and (keeps_neighbours or (finite and not request.shuffle)):
        return _by_range(listing, request)
    # Hosts that read finite datasets count on shards of equal size, to make as many steps.
    needs_even = lanes > 1 and finite and not request.host.is_loader
    fits = listing.size <= np.clip((64 << 20) * request.order_share, *_LOADED_BYTES)
    if small and not keeps_neighbours and (request.shuffle or lanes > 1) and (fits or needs_even):
        return _by_record(listing, request)
    if lanes == 1:
        return parts_epochs(listing, list(map(Part, range(len(listing.chunks)))), request)
    seed = request.deal_seed
    deal = request.once((id(listing), lanes, seed), lambda: dealing.ChunkDeal(listing, lanes, seed))
    return _streamed(
        listing, functools.partial(deal.parts, request.shard.index), request, dealt=True
    )
