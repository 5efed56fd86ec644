"""From the kind of an `Order` to its rules.

For a streamed split, those depend on its size:

    the split                                           each lane gets
    is small, and must be read in the files' order      an even range of the records
    is small enough to hold, and is shuffled or shared  about every n-th record
    has very many fine chunks                           about every n-th chunk
    has one lane                                        all chunks
    has several                                         chunks that are dealt anew in each epoch

`ListedChunks.epochs`, in `readers/chunked.py`, asks these functions in turn.
"""

from collections.abc import Callable, Sequence

from textmix.order import format1
from textmix.order.chunk_table import ChunkTable
from textmix.order.chunks import ChunkOrder, DealtChunks, EvenRanges, FixedParts
from textmix.order.dealing import ChunkDeal, Part
from textmix.order.orders import LaneOrder, Order
from textmix.order.pools import PoolLimit
from textmix.order.windows import RowOrder, Windows

# These decide the order, so a change to one needs a new kind of order. With fewer chunks, the lanes
# would get uneven amounts unless the chunks' sizes are weighed.
_MANY_CHUNKS = 4096
_MANY_CHUNKS_EACH = 8  # For each lane, and for each file.


def is_format1(order: Order) -> bool:
    return order.kind == "format 1"


def has_many_chunks(chunks: int, files: int, lanes: int) -> bool:
    """Returns whether fine chunks of about one size are enough to be dealt by number alone."""
    return chunks >= max(_MANY_CHUNKS, _MANY_CHUNKS_EACH * max(files, lanes))


def _is_dealt_in_ranges(table: ChunkTable, lane: LaneOrder, keeps_neighbours: bool) -> bool:
    is_one_plain_pass = lane.order.is_finite and not lane.order.shuffle
    return table.is_small and lane.lanes > 1 and (keeps_neighbours or is_one_plain_pass)


def is_dealt_by_record(table: ChunkTable, lane: LaneOrder, keeps_neighbours: bool) -> bool:
    """Returns whether a host holds all of a split, and gives each lane single records of it."""
    if is_format1(lane.order) or keeps_neighbours or _is_dealt_in_ranges(table, lane, False):
        return False
    fits = table.is_small and table.size <= lane.order.loaded_bytes
    return fits and (lane.order.shuffle or lane.lanes > 1)


def chunk_order(
    table: ChunkTable,
    lane: LaneOrder,
    keeps_neighbours: bool,
    deal_for: Callable[[int, int], ChunkDeal],
) -> ChunkOrder:
    """Returns the order of a streamed split that is not dealt by record."""
    if is_format1(lane.order):
        return format1.OwnedParts(table, lane, keeps_neighbours)
    if _is_dealt_in_ranges(table, lane, keeps_neighbours):
        return EvenRanges(table, lane, keeps_neighbours)
    if lane.lanes == 1:
        every_chunk = [Part(chunk) for chunk in range(len(table))]
        return FixedParts(table, lane, keeps_neighbours, every_chunk)
    return DealtChunks(table, lane, keeps_neighbours, deal_for)


def pool_limit(lane: LaneOrder, per_example: bool) -> PoolLimit:
    if is_format1(lane.order):
        return format1.PoolLimit(lane, per_example)
    return PoolLimit(lane, per_example)


def row_order(
    lane: LaneOrder, rows: int, size: int, shards: Callable[[], Sequence[tuple[int, int]]]
) -> RowOrder:
    """Returns the order of an indexed split with so many rows and bytes.

    `shards` gives the rows and the bytes of each of its files.
    """
    if is_format1(lane.order):
        return format1.OwnedRows(shards(), lane)
    return Windows(rows, size, lane)
