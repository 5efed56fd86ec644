"""The block: thousands of examples that pass through the pipeline together."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from textmix.core import columns, seeds
from textmix.core.projection import NULL_BITS

# The columns of `Block.meta`:
#   TASK: The index of the example's task in a mixture's blocks. It is 0 in a task's own.
#   KEY: The key that seeds its random draws.
#   PLACE, EPOCH: Where it is in its source, and which pass over the source gave it.
#   DOCUMENT: A hash of its document's id, or 0 if that is unknown.
#   INDEX: Its index in the block before some steps, for a caller that asks what they dropped.
#   NULLS: A bit for each field that was null, of those that a step asks about. See `projection`.
TASK, KEY, PLACE, EPOCH, DOCUMENT, INDEX, NULLS = range(7)
META_COLUMNS = 7


class Count(enum.IntEnum):
    """What a tally counts."""

    TOKENS_CUT = 0
    FILTERED = 1
    MALFORMED = 2
    OVERLONG = 3
    EXCLUDED = 4
    READ = 5
    PASSES = 6
    WITHOUT_LOSS = 7  # Examples whose loss mask is all zeros.
    SPLIT_OFF = 8  # The examples that a conversation gave beyond its first.


NO_TALLY = np.zeros((0, 4), np.int64)
NOT_CONTINUED = np.zeros((0, 3), np.int64)


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """Examples, where they came from, and what was counted on their way.

    Attributes:
      data: One row an example; see `columns`.
      meta: One row an example, with the columns `TASK`, `KEY` and so on.
      tally: Rows of (owner, task, kind, amount). An amount counts as consumed together with the
        example at index `owner`, so statistics are exact at any step, however far the pipeline
        has read ahead. An owner past the end means the stream's next example.
      continued: In packed rows, (row, position, token) for each segment that continues a
        document. The token is the document's last before that segment.
    """

    data: pa.Array
    meta: np.ndarray
    tally: np.ndarray = dataclasses.field(default_factory=lambda: NO_TALLY)
    continued: np.ndarray = dataclasses.field(default_factory=lambda: NOT_CONTINUED)

    @classmethod
    def of(cls, data: pa.Array, seed: int = 0, first: int = 0) -> "Block":
        """Returns a block of examples whose places count up from `first`."""
        return cls.placed(data, seed, np.arange(first, first + len(data)))

    @classmethod
    def placed(cls, data: pa.Array, seed: int, places: np.ndarray) -> "Block":
        meta = np.zeros((len(data), META_COLUMNS), np.int64)
        meta[:, PLACE] = places
        meta[:, KEY] = seeds.scramble(places, seed).view(np.int64)
        return cls(data, meta)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, key: str) -> pa.Array:
        return self.data.field(key)

    @property
    def features(self) -> dict[str, pa.Array]:
        return columns.fields(self.data)

    @property
    def keys(self) -> np.ndarray:
        return self.meta[:, KEY]

    def with_data(self, data: pa.Array) -> "Block":
        return Block(data, self.meta, self.tally, self.continued)

    def with_features(self, features: Mapping[str, pa.Array]) -> "Block":
        return self.with_data(columns.struct(features, len(self)))

    def noting_nulls(self) -> "Block":
        """Returns the block with its `NULL_BITS` column, if it has one, moved to `meta`."""
        if not pa.types.is_struct(self.data.type) or self.data.type.get_field_index(NULL_BITS) < 0:
            return self
        features = self.features
        meta = self.meta.copy()
        meta[:, NULLS] |= columns.to_numpy(features.pop(NULL_BITS))
        return dataclasses.replace(self.with_features(features), meta=meta)

    def counting(self, kind: Count, amounts: np.ndarray | int) -> "Block":
        """Returns the block with an amount tallied for each example."""
        amounts = np.broadcast_to(amounts, len(self))
        owners = np.flatnonzero(amounts)
        if not len(owners):
            return self
        entries = np.empty((len(owners), 4), np.int64)
        entries.T[:] = owners, self.meta[owners, TASK], np.full(len(owners), kind), amounts[owners]
        return Block(self.data, self.meta, np.concatenate([self.tally, entries]), self.continued)

    def noting(self, kind: Count, amount: int) -> "Block":
        """Returns the block with one amount tallied that belongs to none of its examples."""
        if not amount:
            return self
        entry = [[0, 0, kind, amount]]
        return Block(self.data, self.meta, np.concatenate([self.tally, entry]), self.continued)

    def regrouped(self, data: pa.Array, origins: np.ndarray, owners: np.ndarray) -> "Block":
        """Returns new rows made from these examples.

        Args:
          data: The new rows.
          origins: For each new row, the example whose task, key and place it takes.
          owners: For each example, the new row with which its tally is consumed.
        """
        tally = self.tally
        if len(tally):
            tally = tally.copy()
            tally[:, 0] = np.append(owners, len(data))[tally[:, 0]]
        continued = self.continued
        if len(continued):
            rows = np.full(len(self), -1)
            rows[origins] = np.arange(len(origins))
            continued = np.column_stack([rows[continued[:, 0]], continued[:, 1:]])
            continued = continued[continued[:, 0] >= 0]
        return Block(data, self.meta.take(origins, axis=0), tally, continued)

    def permuted(self, order: np.ndarray) -> "Block":
        owners = np.empty_like(order)
        owners[order] = np.arange(len(order))
        return self.regrouped(columns.take(self.data, order), order, owners)

    def filtered(self, keep: np.ndarray, reason: Count) -> "Block":
        """Returns the examples to keep, and tallies the others."""
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        owners = np.cumsum(keep) - keep
        return self.counting(reason, ~keep).regrouped(columns.take(self.data, kept), kept, owners)

    def only(self, keep: np.ndarray) -> "Block":
        """Like `filtered`, where the others are no loss, as they are no part of the task."""
        if keep.all():
            return self
        kept = np.flatnonzero(keep)
        block = self.regrouped(columns.take(self.data, kept), kept, np.cumsum(keep) - keep)
        return dataclasses.replace(block, tally=_merged(block.tally))

    def split(self, at: int) -> tuple["Block", "Block"]:
        """Returns the examples before an index, and the rest."""
        early, late = _split(self.tally, at)
        first, last = _split(self.continued, at)
        return (
            Block(self.data.slice(0, at), self.meta[:at], early, first),
            Block(self.data.slice(at), self.meta[at:], late, last),
        )


def _merged(tally: np.ndarray) -> np.ndarray:
    """Adds up the neighbouring entries of a tally that differ only in their amount."""
    if not len(tally):
        return tally
    is_first = np.append(True, (tally[1:, :3] != tally[:-1, :3]).any(axis=1))
    merged = tally[is_first]
    merged[:, 3] = np.add.reduceat(tally[:, 3], np.flatnonzero(is_first))
    return merged


def _split(entries: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
    """Splits a tally or `continued` by their first column, which is an index into a block."""
    if not len(entries):
        return entries, entries
    before = entries[:, 0] < at
    late = entries.compress(~before, axis=0)
    late[:, 0] -= at
    return entries.compress(before, axis=0), late


def _joined(entries: Sequence[np.ndarray], firsts: np.ndarray) -> np.ndarray:
    joined = np.concatenate(entries)
    if len(joined):
        joined[:, 0] += np.repeat(firsts, list(map(len, entries)))
    return joined


def _firsts(blocks: Sequence[Block]) -> np.ndarray:
    return columns.offsets_of(np.array([len(block) for block in blocks], np.int64))[:-1]


def joined_tally(blocks: Sequence[Block]) -> np.ndarray:
    """Returns the tally that `concatenate` would give."""
    return _joined([block.tally for block in blocks], _firsts(blocks)) if blocks else NO_TALLY


def concatenate(blocks: Sequence[Block], order: np.ndarray | None = None) -> Block:
    """Joins blocks. With an `order`, it also permutes their examples, and copies each only once."""
    if len(blocks) == 1:
        return blocks[0] if order is None else blocks[0].permuted(order)
    tally = joined_tally(blocks)
    continued = _joined([block.continued for block in blocks], _firsts(blocks))
    filled = [block for block in blocks if len(block)] or blocks[:1]
    if len(filled) == 1:
        return concatenate([Block(filled[0].data, filled[0].meta, tally, continued)], order)
    parts = [block.data for block in filled]
    meta = np.concatenate([b.meta for b in filled])
    if order is None:
        return Block(pa.concat_arrays(parts), meta, tally, continued)
    slots = np.empty_like(order)
    slots[order] = np.arange(len(order))
    data = columns.gather(parts, None, slots)
    return Block(data, meta, tally, continued).regrouped(data, order, slots)


def totals(tally: np.ndarray, tasks: int) -> np.ndarray:
    """Returns a tally's sums, with a row for each task and a column for each kind."""
    sums = np.zeros(tasks * len(Count), np.int64)
    np.add.at(sums, tally[:, 1] * len(Count) + tally[:, 2], tally[:, 3])
    return sums.reshape(tasks, len(Count))
