"""Strings a lane's epochs together."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from absl import logging

from textmix.core import blocks, columns, seeds, specs, streams
from textmix.core.blocks import EPOCH, KEY, PLACE, Block, Count
from textmix.core.errors import EmptyStreamError
from textmix.core.shards import WHOLE
from textmix.core.streams import State, Stream
from textmix.readers.plans import Plan
from textmix.readers.shuffling import shuffled
from textmix.readers.splits import Epochs

# Starting an epoch costs as much as a thousand examples, so epochs up to this size are held in
# memory and made many at a time. These decide the order, so a change needs a new kind of order.
TINY_ROWS = 512
_TINY_BYTES = 64 << 10
_COPY_SHIFT = 52

# A restore orders one block again, so a block of numbers spans only a few epochs of a small task.
_MAX_JOINED_DRAWS = 6


class _EpochPosition(NamedTuple):
    """The epoch that is being read, and the state within it."""

    epoch: int = 0
    within: State = None


def _if_tiny(epochs: Epochs) -> Block | None:
    """Returns all of an epoch that is tiny and like every other."""
    if epochs.all_records:
        stream: Stream = iter([(epochs.all_records(), None)])
    elif epochs.may_be_tiny():
        stream = epochs.open(1, None)
    else:
        return None

    held = []
    records = 0
    size = 0
    for block, _ in stream:
        held.append(block)
        records += len(block)
        size += epochs.weight(block.data)
        if records > TINY_ROWS or size > _TINY_BYTES:
            return None
    return blocks.concatenate(held) if records else None


def _tiny_tally(epoch: Block, is_own: np.ndarray, counts_bad_records: bool) -> np.ndarray:
    """Returns the tally of many epochs. `is_own` has a row for each, and says what a lane takes."""
    epoch_count, size = is_own.shape
    bad_records = epoch.tally if counts_bad_records else blocks.NO_TALLY
    of_one_epoch = np.concatenate([bad_records, [[size, 0, Count.PASSES, 1]]])

    tally = np.tile(of_one_epoch, (epoch_count, 1))
    owners = tally[:, 0] + np.repeat(np.arange(epoch_count) * size, len(of_one_epoch))
    tally[:, 0] = columns.offsets_of(is_own.ravel())[owners]
    return tally


def _told_apart(places: np.ndarray) -> np.ndarray:
    """Returns another number for each record, even for a subset's copies, which share a place."""
    order = np.argsort(places, kind="stable")
    copies = np.empty_like(places)
    copies[order] = np.arange(len(places)) - np.searchsorted(places[order], places[order])
    return places + (copies << _COPY_SHIFT)


def _tiny_epochs(epochs: Epochs, epoch: Block, numbers: Sequence[int]) -> Block:
    """Returns many epochs at once, each in its own order and with its own keys.

    In each array here, a row stands for an epoch and a column for a record.
    """
    lane = epochs.lane
    numbered = np.array(numbers)
    epoch_seeds = seeds.scramble(numbered, lane.lane_key_seed("tiny"))
    keys = seeds.scramble(_told_apart(epoch.meta[:, PLACE])[None, :], epoch_seeds[:, None])
    records = np.tile(np.arange(len(epoch)), (len(numbers), 1))

    # If the block holds the records of all lanes, they take those in turn.
    shard = lane.shard if epochs.all_records else WHOLE
    turns = numbered[:, None] * len(epoch) + records
    if shard != WHOLE:
        draws = seeds.scramble(records, seeds.scramble(numbered, lane.deal_seed)[:, None])
        turns = np.take_along_axis(turns, np.argsort(draws, axis=1), 1)

    if lane.order.shuffle:
        records = np.argsort(seeds.scramble(keys, lane.seed("tiny")), axis=1)
    is_own = np.take_along_axis(turns % shard.num_shards == shard.index, records, 1)

    meta = epoch.meta[records[is_own]]
    meta[:, KEY] = np.take_along_axis(keys, records, 1).view(np.int64)[is_own]
    meta[:, EPOCH] = np.repeat(numbered, is_own.sum(axis=1))
    tally = _tiny_tally(epoch, is_own, counts_bad_records=shard.index == 0)
    return Block(columns.take(epoch.data, records[is_own]), meta, tally)


class _Repetition:
    """The stream through all epochs. `last_epoch` is None for an endless one.

    Attributes:
      patience: How many epochs in a row may give this lane nothing, though the split has records.
    """

    def __init__(self, epochs: Epochs, last_epoch: int | None, warns_if_empty: bool):
        self._epochs = epochs
        # One of several lanes may well get nothing of a small split.
        self._warns_if_empty = warns_if_empty and epochs.lane.lanes == 1
        self._last_epoch = last_epoch
        self._tiny_epoch = functools.cache(functools.partial(_if_tiny, epochs))
        self._sharing_lanes = epochs.lane.lanes if epochs.is_dealt else 1
        self.patience = 8 * self._sharing_lanes if self._sharing_lanes > 1 else 1

    def open(self, state: State) -> Stream:
        epoch, within = _EpochPosition(*state or ())
        end = self._last_epoch or sys.maxsize
        nothing = Block.of(specs.empty(self._epochs.schema.spec))
        empty_epochs = 0
        while epoch < end:
            tiny_epoch = self._tiny_epoch() if epoch else None
            if tiny_epoch:
                count = TINY_ROWS * min(self._sharing_lanes, 64) // len(tiny_epoch)
                numbers = range(epoch, min(epoch + count, end))
                epoch = numbers.stop
                yield _tiny_epochs(self._epochs, tiny_epoch, numbers), _EpochPosition(epoch)
                continue

            empty_epochs = empty_epochs + 1 if within is None else 0
            for block, after in self._epochs.open(epoch, within):
                block.meta[:, EPOCH] = epoch
                if len(block):
                    empty_epochs = 0
                yield block, _EpochPosition(epoch, after)
            if self._last_epoch is None and empty_epochs >= self.patience:
                raise EmptyStreamError(
                    f"{self._epochs.label}it has no examples, so it cannot repeat endlessly. Check "
                    "its files and filters, or leave it out of the mixture."
                )
            if self._warns_if_empty and epoch == 0 and empty_epochs:
                logging.warning(
                    "%sit has no examples. Its files may be empty, or hold only a header.",
                    self._epochs.label,
                )

            epoch += 1
            within = None
            yield nothing.noting(Count.PASSES, 1), _EpochPosition(epoch)


def repeated(
    epochs: Epochs, last_epoch: int | None = 1, fetches: bool = True, warns_if_empty: bool = False
) -> Plan:
    """Returns the plan of a lane's epochs, shuffled and one after another. None is endless.

    Without `fetches`, the blocks of an indexed split hold only the numbers of its examples.
    """
    epochs = shuffled(epochs)
    repetition = _Repetition(epochs, last_epoch, warns_if_empty)
    plan = epochs.plan(0)
    if not fetches:
        plan = dataclasses.replace(plan, steps=(), schema=epochs.schema)

    # Blocks of numbers can be long, unless the tokens are held only while their numbers are recent.
    are_long = not fetches and epochs.store is not None and not epochs.store.is_remote
    share = epochs.budget.block_share
    most_rows = streams.block_rows(share, 1.0 if are_long else epochs.row_bytes)
    most_joined = streams.MAX_JOINED if fetches else _MAX_JOINED_DRAWS
    return dataclasses.replace(
        plan,
        start=streams.resized(repetition.open, share, most_rows, most_joined),
        endless=last_epoch is None,
        patience=repetition.patience,
    )
