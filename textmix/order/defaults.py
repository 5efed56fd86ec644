"""Chooses the order of a task that joins a run. A change here affects no restored run."""

import dataclasses
import math

from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.streams import STATE_VERSION
from textmix.order import chunk_table
from textmix.order.orders import LaneOrder, Order
from textmix.order.pools import DEFAULT_BUFFER

# All tasks and lanes share these.
POOL_BYTES = 64 << 20
WINDOW_BYTES = 192 << 20
WIDE_WINDOW_BYTES = 512 << 20
_LOADED_BYTES = 64 << 20
_DIGEST_BYTES = 16 << 20

# The tasks of one lane share these.
_LEAST_OPEN_CHUNKS = 8
_LEAST_WIDE_WINDOW_BYTES = 4 << 20

_LOADED_RANGE = 2 << 20, 16 << 20  # For one task.
_POOL_BYTES_PER_OPEN_CHUNK = 256 << 10
_MOST_OPEN_CHUNKS = 128
_SHORT_RUN_RANGE = 16 << 10, 48 << 10
_SMALL_WINDOW_BYTES = 2 << 20
_EXAMPLE_BYTES = 4 << 10  # What `shuffle_buffer_size` is taken to count.

# So many hosts may all fetch the same data from an object store.
SHARING_HOSTS = 8
_BY_ROW_BYTES_PER_LANE = 256 << 10  # For more lanes than that.


def _clipped(size: float, least: int, most: int) -> int:
    return int(min(max(size, least), most))


def _open_chunks(pool_bytes: int, lane_buffer_bytes: int, share: float) -> int:
    for_pool = pool_bytes // _POOL_BYTES_PER_OPEN_CHUNK
    for_buffer = min(lane_buffer_bytes // _POOL_BYTES_PER_OPEN_CHUNK, _MOST_OPEN_CHUNKS)
    return max(for_pool, for_buffer, math.ceil(_LEAST_OPEN_CHUNKS * min(share, 1)))


def _long_runs(lanes: int, share: float) -> tuple[int, int]:
    """Returns the bytes of the windows and of a run, where a short read would cost too much."""
    window_bytes = int(WINDOW_BYTES * min(share, 1))
    lane_bytes = window_bytes // lanes
    return window_bytes, _clipped(lane_bytes // 4, min(lane_bytes, 128 << 10), 512 << 10)


def _short_runs(lanes: int, share: float) -> tuple[int, int]:
    """Like `_long_runs`. With 10,000 runs in the windows, a batch is near a true shuffle's."""
    window_bytes = int(max(WIDE_WINDOW_BYTES, _LEAST_WIDE_WINDOW_BYTES * lanes) * min(share, 1))
    return window_bytes, _clipped(window_bytes // lanes // 8, *_SHORT_RUN_RANGE)


def choose(
    *,
    seed: int,
    shuffle: bool,
    is_finite: bool = True,
    is_seed_shared: bool = False,
    is_indexed: bool = False,
    reads_fields: bool = False,
    lanes: int = 1,
    share: float = 1.0,
    buffer: int | None = None,
) -> Order:
    """Returns the order of a task that has a share of its mixture. See `Order` for the rest.

    `reads_fields` says that it needs a cache's compressed fields, which are unpacked in slabs.
    """
    buffer = buffer or DEFAULT_BUFFER
    buffer_bytes = buffer * _EXAMPLE_BYTES if buffer > DEFAULT_BUFFER else 0
    pool_bytes = _clipped(POOL_BYTES * share / lanes, 256 << 10, 16 << 20)

    loaded_bytes = _clipped(_LOADED_BYTES * share, *_LOADED_RANGE)
    if lanes > 1 and is_finite and not is_seed_shared:
        # Hosts that read finite datasets count on shards of equal size, to make as many steps.
        loaded_bytes = chunk_table.SMALL_BYTES

    has_short_runs = shuffle and not reads_fields
    window_bytes, run_bytes = (_short_runs if has_short_runs else _long_runs)(lanes, share)

    # A small split that one window would hold anyway is shuffled faster row by row.
    by_row_bytes = max(int(WINDOW_BYTES * min(share, 1)), min(window_bytes, _SMALL_WINDOW_BYTES))
    if lanes > SHARING_HOSTS:  # A lane that is dealt single rows fetches all of a remote split.
        by_row_bytes = min(by_row_bytes, _BY_ROW_BYTES_PER_LANE * lanes)

    return Order(
        kind="windows" if is_indexed else "chunks",
        seed=seed,
        shuffle=shuffle,
        is_finite=is_finite,
        is_seed_shared=is_seed_shared,
        share=share,
        buffer=buffer,
        pool_bytes=pool_bytes,
        open_chunks=_open_chunks(pool_bytes, buffer_bytes // lanes, share) if shuffle else 1,
        loaded_bytes=loaded_bytes,
        cut="fine",
        by_row_bytes=by_row_bytes,
        window_bytes=max(window_bytes, buffer_bytes),
        run_bytes=run_bytes,
        digest_bytes=int(_DIGEST_BYTES * share / lanes),
        since_format=STATE_VERSION,
    )


def one_pass(
    task: str = "", *, shuffle: bool = False, seed: int = 0, shard: ShardInfo = WHOLE, job: int = 0
) -> LaneOrder:
    """Returns the order of a single pass over a split, as for counting or caching it."""
    order = choose(seed=seed, shuffle=shuffle, lanes=shard.num_shards)
    return LaneOrder(order, task, shard, job)


def of_a_source(shuffle: bool, seed: int, shard: ShardInfo) -> LaneOrder:
    """Returns the order of a source's own `get_dataset`. No state stores it, so keep it."""
    lane = one_pass(shuffle=shuffle, seed=seed, shard=shard)
    open_chunks = lane.order.pool_bytes // _POOL_BYTES_PER_OPEN_CHUNK if shuffle else 1
    order = dataclasses.replace(lane.order, cut="coarse", open_chunks=open_chunks)
    return dataclasses.replace(lane, order=order)
