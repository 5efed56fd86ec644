"""The orders that states of formats 1 to 3 imply, as they stored no sizes. Never change these."""

from textmix.order.orders import Kind, Order


def implied(
    since_format: int,
    *,
    seed: int,
    shuffle: bool,
    is_finite: bool,
    is_seed_shared: bool,
    is_cached: bool,
    lanes: int,
    share: float,
    buffer: int | None,
) -> Order:
    """Returns the order that a release gave to a task with a share of its mixture."""
    kind: Kind = "windows" if is_cached else "chunks"
    pool_bytes = int(min(max((64 << 20) * share / lanes, 256 << 10), 16 << 20))
    loaded_bytes = int(min(max((64 << 20) * share, 2 << 20), 16 << 20))
    needs_even_shards = lanes > 1 and is_finite and not is_seed_shared
    window_bytes = int((192 << 20) * min(share, 1))
    of_lane = window_bytes // lanes
    return Order(
        kind="format 1" if since_format == 1 else kind,
        seed=seed,
        shuffle=shuffle,
        is_finite=is_finite,
        is_seed_shared=is_seed_shared,
        share=share,
        buffer=buffer or 1000,
        pool_bytes=pool_bytes,
        open_chunks=pool_bytes >> 18 if shuffle else 1,
        loaded_bytes=64 << 20 if needs_even_shards else loaded_bytes,
        cut="coarse",
        by_row_bytes=window_bytes,
        window_bytes=window_bytes,
        run_bytes=min(max(of_lane // 4, min(of_lane, 128 << 10)), 512 << 10),
        digest_bytes=int((16 << 20) * share / lanes),
        since_format=since_format,
    )


def on_one_lane(order: Order) -> Order:
    """Returns the sizes with which a lane repeated a whole task, if it was dealt none of it."""
    return implied(
        order.since_format,
        seed=order.seed,
        shuffle=order.shuffle,
        is_finite=order.is_finite,
        is_seed_shared=order.is_seed_shared,
        is_cached=order.kind == "windows",
        lanes=1,
        share=order.share,
        buffer=order.buffer,
    )
