"""When a shuffle's pool is full. A streamed lane fills a pool, permutes it, and gives it whole."""

import dataclasses

from textmix.order.orders import LaneOrder

DEFAULT_BUFFER = 1000
# These decide the order, so a change to one needs a new kind of order.
_MOST_PIECES = 1024  # Tiny files fill no pool, so the pools of all lanes end at this many.
_MOST_RECORDS = 1 << 20


@dataclasses.dataclass(frozen=True)
class PoolLimit:
    """Says when a lane's pool is full.

    Attributes:
      per_example: Whether the records come from a `tf.data.Dataset`, which is slow to read again.
    """

    lane: LaneOrder
    per_example: bool

    @property
    def most_records(self) -> int:
        return 8 * self.lane.order.buffer if self.per_example else _MOST_RECORDS

    def is_reached(self, pieces: int, records: int, size: int) -> bool:
        """Takes how many pieces of chunks, records and bytes the pool holds."""
        order = self.lane.order
        has_huge_records = size >= 8 * order.pool_bytes
        if has_huge_records and order.buffer <= DEFAULT_BUFFER:
            return True

        if records * self.lane.lanes < order.buffer:
            return False
        is_large = records >= self.most_records or size >= order.pool_bytes
        if self.per_example:
            return is_large

        most_pieces = max(_MOST_PIECES // self.lane.lanes, 16)
        return pieces >= order.open_chunks and (is_large or pieces >= most_pieces)
