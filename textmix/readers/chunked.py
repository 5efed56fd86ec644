"""The epochs of one lane over a split that is listed as chunks."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from absl import logging

from textmix import files
from textmix.core import blocks, columns, seeds, specs, streams
from textmix.core.blocks import DOCUMENT, PLACE, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.shards import WHOLE
from textmix.core.steps import Schema, describe
from textmix.core.streams import State, Stream
from textmix.order import dealing, defaults, kinds
from textmix.order.chunks import ChunkOrder, FixedParts, PermutedChunks
from textmix.order.dealing import Part
from textmix.order.orders import LaneOrder
from textmix.readers import parts, spooling
from textmix.readers.budgets import Budget
from textmix.readers.chunks import FileChunks, Listing, Location
from textmix.readers.splits import Epochs, FileMap
from textmix.runtime import threads

RECORD_BITS = 36  # A place is a chunk's number, then that of a line or row within the chunk.
_HELD_BYTES = 16 << 20  # A larger split that is dealt by record is mapped from a temporary file.
_SKIPS_ALLOWED = 100  # The share of bad records is judged only past this many.


class _Position(NamedTuple):
    """Where an epoch is.

    Attributes:
      started: How many parts have been started.
      open: The index of each part that is being read, and the pieces read of it, in turn.
      good, bad: How many records of each kind were seen.
    """

    started: int = 0
    open: Sequence[Sequence[int]] = ()
    good: int = 0
    bad: int = 0


class _OpenPart(NamedTuple):
    """A part that is being read: its index in the epoch, and how many pieces it has given."""

    number: int
    given: int
    pieces: parts.ReadAhead


def check_skips(max_skipped_share: float, good: int, bad: int, ended: bool) -> None:
    is_judged = bad > _SKIPS_ALLOWED or (ended and not good)
    if is_judged and bad > max_skipped_share * (good + bad):
        raise TextmixError(
            f"{bad} of the first {good + bad} records are bad, which passes the limit of "
            f'{max_skipped_share:.0%}. Read with on_error="raise" to see the first.'
        )


class _ListedEpochs(Epochs):
    """What all ways of reading a listing have in common."""

    def __init__(self, split: str, listing: Listing, lane: LaneOrder, budget: Budget):
        super().__init__(split, Schema(listing.spec), lane, budget)
        self._listing = listing
        self.nondeterminism = tuple(
            f"{self.label}the source {reason}" for reason in listing.nondeterminism
        )
        # It may read the chunk, and a long document is asked for once for each of its pieces.
        self.locate = functools.lru_cache(4096)(self._locate)

    def _locate(self, place: int) -> Location:
        chunk, row = divmod(place, 1 << RECORD_BITS)
        return self._listing.chunks[chunk].where(row)

    def file_map(self) -> FileMap | None:
        chunks = self._listing.chunks
        if not self._listing.files:
            return None
        if isinstance(chunks, FileChunks) and chunks.are_even:
            return FileMap(chunks.counts, lambda places: chunks.files_of(places >> RECORD_BITS))
        table = self._listing.table
        sizes = np.bincount(table.files, table.sizes)
        return FileMap(sizes, lambda places: table.files[places >> RECORD_BITS])

    def weight(self, records: pa.Array) -> int:
        return self._listing.weight(records)

    @contextlib.contextmanager
    def _labelled(self) -> Iterator[None]:
        try:
            yield
        except (TextmixError, OSError) as error:
            message = describe(error).removeprefix(self.label)
            raise TextmixError(self.label + message) from error


class PartEpochs(_ListedEpochs):
    """Reads a lane's parts in order, or several in turn, a piece from each."""

    def __init__(
        self, split: str, listing: Listing, lane: LaneOrder, budget: Budget, order: ChunkOrder
    ):
        super().__init__(split, listing, lane, budget)
        self.is_dealt = order.is_dealt
        self._order = order
        self._is_remote = bool(listing.files) and files.is_remote(listing.files[0].path)

    def _locate(self, place: int) -> Location:
        if self._order.places_are_lines:
            return super()._locate(place)
        chunk, record = divmod(place, 1 << RECORD_BITS)
        return self._listing.chunks[chunk].locate(record)

    def may_be_tiny(self) -> bool:
        return self._order.may_be_tiny

    def _pieces(self, part: Part, given: int = 0) -> parts.ReadAhead:
        chunk = self._listing.chunks[part.chunk]
        if self._order.places_are_lines:
            pieces = parts.read(chunk, part, self.budget.shared_pieces)
        else:
            pieces = parts.in_range(chunk.read(), part, by_line=False)
        return parts.ReadAhead(itertools.islice(pieces, given, None), self._is_remote)

    def _block(self, chunk: int, piece: parts.Taken, key_seed: int) -> Block:
        block = Block.placed(piece.data, key_seed, (chunk << RECORD_BITS) + piece.rows)
        if self._listing.stamp and len(block):
            self._listing.stamp(block, chunk, piece.lines, piece.ids)
        return block.noting(Count.MALFORMED, piece.bad if piece.counts_bad else 0)

    def open(self, epoch: int, state: State) -> Stream:
        with self._labelled():
            yield from self._in_turns(self._order.parts(epoch), self.lane.key_seed(epoch), state)

    def _in_turns(self, own_parts: Sequence[Part], key_seed: int, state: State) -> Stream:
        most_open = self._order.open_chunks
        depth = threads.read_depth(self.budget.load, self._is_remote)
        max_skipped_share = self._listing.max_skipped_share

        started, saved_parts, good, bad = _Position(*state or ())
        turns = collections.deque(
            _OpenPart(number, given, self._pieces(own_parts[number], given))
            for number, given in saved_parts
        )
        upcoming: collections.deque[parts.ReadAhead] = collections.deque()
        try:
            while turns or started < len(own_parts):
                if len(turns) < most_open and started < len(own_parts):
                    unread = own_parts[started + len(upcoming) : started + depth]
                    upcoming.extend(map(self._pieces, unread))
                    turns.appendleft(_OpenPart(started, 0, upcoming.popleft()))
                    started += 1

                number, given, pieces = turns.popleft()
                piece = pieces.next()
                if piece is None:
                    continue
                turns.append(_OpenPart(number, given + 1, pieces))

                good += piece.good
                bad += piece.bad
                check_skips(max_skipped_share, good, bad, ended=False)
                block = self._block(own_parts[number].chunk, piece, key_seed)
                yield block, _Position(started, [turn[:2] for turn in turns], good, bad)
            check_skips(max_skipped_share, good, bad, ended=self.lane.shard == WHOLE)
        finally:
            for pieces in (*upcoming, *(turn.pieces for turn in turns)):
                pieces.cancel()


def fixed_parts(
    split: str, listing: Listing, chunks: range, lane: LaneOrder, budget: Budget
) -> Epochs:
    """Returns epochs that each read the same chunks, whatever the number of lanes."""
    order = FixedParts(listing.table, lane, False, [Part(chunk) for chunk in chunks])
    return PartEpochs(split, listing, lane, budget, order)


class ListedChunks:
    """A listing, with what the lanes of a host share of it: its deals, or all its records."""

    def __init__(self, split: str, listing: Listing):
        self._split = split
        self._listing = listing
        self._deal_for = functools.cache(
            lambda lanes, seed: dealing.ChunkDeal(listing.table, lanes, seed)
        )
        self._judged_lanes: set[int] = set()
        self._lock = threading.Lock()
        self._records: Block | None = None

    def epochs(self, lane: LaneOrder, budget: Budget, keeps_neighbours: bool) -> Epochs:
        is_fine = lane.order.cut == "fine" and not keeps_neighbours
        if is_fine and self._listing.has_many_chunks(lane.lanes):
            permuted = PermutedChunks(len(self._listing.chunks), lane)
            return PartEpochs(self._split, self._listing, lane, budget, permuted)

        table = self._listing.table
        if kinds.is_dealt_by_record(table, lane, keeps_neighbours):
            return _RecordEpochs(self._split, self._listing, lane, budget, self)

        order = kinds.chunk_order(table, lane, keeps_neighbours, self._deal_for)
        epochs = PartEpochs(self._split, self._listing, lane, budget, order)
        if lane.order.shuffle and lane.lanes not in self._judged_lanes:
            self._judged_lanes.add(lane.lanes)
            for _, details in dealing.concerns(table, lane.lanes):
                logging.warning("%s%s. %s", epochs.label, details, dealing.REMEDY)
        return epochs

    def all_records(self, budget: Budget) -> Block:
        """Reads the whole split, once."""
        with self._lock:
            if self._records is None:
                self._records = self._read_all(budget)
            return self._records

    def _read_all(self, budget: Budget) -> Block:
        listing = self._listing
        every_chunk = range(len(listing.chunks))
        epochs = fixed_parts(self._split, listing, every_chunk, defaults.one_pass(), budget)
        nothing = Block.of(specs.empty(listing.spec))
        block = blocks.concatenate([nothing, *(block for block, _ in epochs.open(0, None))])
        if block.data.nbytes <= _HELD_BYTES:
            return block

        batch = pa.record_batch([block.data], ["record"])
        return block.with_data(spooling.mapped(iter([batch])).column(0).chunk(0))


class _RecordEpochs(_ListedEpochs):
    """Deals a small split record by record. A state is the number of the lane's records given."""

    is_shuffled = True
    is_dealt = True

    def __init__(
        self, split: str, listing: Listing, lane: LaneOrder, budget: Budget, chunks: ListedChunks
    ):
        super().__init__(split, listing, lane, budget)
        self._chunks = chunks
        self.all_records = self._all_records

    def _all_records(self) -> Block:
        with self._labelled():
            return self._chunks.all_records(self.budget)

    def _own_records(self, total: int, epoch: int) -> np.ndarray:
        lane = self.lane
        count = dealing.record_count(total, lane.shard, epoch)
        own = np.arange(count)
        if lane.order.shuffle:
            own = seeds.permutation(count, lane.seed("records", epoch))
        return dealing.record_positions(own, total, lane.shard, epoch, lane.deal_seed)

    def open(self, epoch: int, state: State) -> Stream:
        whole = self._all_records()
        own = self._own_records(len(whole), epoch)
        key_seed = self.lane.key_seed(epoch)
        fitting = streams.BLOCK_BYTES * len(whole) // (whole.data.nbytes + 1)
        block_rows = min(streams.block_rows(self.budget.block_share), max(fitting, 1))

        # A lane with no record still gives one block, which may count the bad records.
        stop = len(own) if state else max(len(own), 1)
        for start in range(state or 0, stop, block_rows):
            chosen = own[start : start + block_rows]
            records = columns.take(whole.data, chosen)
            block = Block.placed(records, key_seed, whole.meta[chosen, PLACE])
            block.meta[:, DOCUMENT] = whole.meta[chosen, DOCUMENT]
            if start == 0 and self.lane.shard.index == 0:
                block = block.noting(Count.MALFORMED, whole.tally[:, 3].sum())
            yield block, start + max(len(chosen), 1)
