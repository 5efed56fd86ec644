"""Chooses the order of a task that joins a run. A change here affects no restored run."""

from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.streams import STATE_VERSION
from textmix.order import chunk_table
from textmix.order.orders import LaneOrder, Order
from textmix.order.pools import DEFAULT_BUFFER

# All tasks and lanes share these.
POOL_BYTES = 64 << 20
WINDOW_BYTES = 192 << 20
_LOADED_BYTES = 64 << 20
_DIGEST_BYTES = 16 << 20

_LOADED_RANGE = 2 << 20, 16 << 20  # For one task.
_POOL_BYTES_PER_OPEN_CHUNK = 256 << 10


def _clipped(size: float, least: int, most: int) -> int:
    return int(min(max(size, least), most))


def choose(
    *,
    seed: int,
    shuffle: bool,
    is_finite: bool = True,
    is_seed_shared: bool = False,
    is_indexed: bool = False,
    lanes: int = 1,
    share: float = 1.0,
    buffer: int | None = None,
) -> Order:
    """Returns the order of a task that has a share of its mixture. See `Order` for the rest."""
    pool_bytes = _clipped(POOL_BYTES * share / lanes, 256 << 10, 16 << 20)

    loaded_bytes = _clipped(_LOADED_BYTES * share, *_LOADED_RANGE)
    if lanes > 1 and is_finite and not is_seed_shared:
        # Hosts that read finite datasets count on shards of equal size, to make as many steps.
        loaded_bytes = chunk_table.SMALL_BYTES

    window_bytes = int(WINDOW_BYTES * min(share, 1))
    lane_window_bytes = window_bytes // lanes
    least_run_bytes = min(lane_window_bytes, 128 << 10)

    return Order(
        kind="windows" if is_indexed else "chunks",
        seed=seed,
        shuffle=shuffle,
        is_finite=is_finite,
        is_seed_shared=is_seed_shared,
        share=share,
        buffer=buffer or DEFAULT_BUFFER,
        pool_bytes=pool_bytes,
        open_chunks=pool_bytes // _POOL_BYTES_PER_OPEN_CHUNK if shuffle else 1,
        loaded_bytes=loaded_bytes,
        window_bytes=window_bytes,
        run_bytes=_clipped(lane_window_bytes // 4, least_run_bytes, 512 << 10),
        digest_bytes=int(_DIGEST_BYTES * share / lanes),
        since_format=STATE_VERSION,
    )


def one_pass(
    task: str = "", *, shuffle: bool = False, seed: int = 0, shard: ShardInfo = WHOLE, job: int = 0
) -> LaneOrder:
    """Returns the order of a single pass over a split, as for counting or caching it."""
    order = choose(seed=seed, shuffle=shuffle, lanes=shard.num_shards)
    return LaneOrder(order, task, shard, job)
