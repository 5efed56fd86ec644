"""Each order gives every record exactly once in an epoch, on any lanes."""

import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from textmix import ShardInfo
from textmix.order import defaults
from textmix.order.chunks import PermutedChunks
from textmix.order.orders import LaneOrder
from textmix.order.windows import Windows


def lanes_of(count, **options):
    order = defaults.choose(lanes=count, is_seed_shared=True, is_indexed=True, **options)
    return [LaneOrder(order, "task", ShardInfo(index, count)) for index in range(count)]


@settings(max_examples=30)
@given(st.integers(0, 300), st.integers(1, 9), st.booleans(), st.integers(0, 5), st.integers(0, 9))
def test_permuted_chunks_come_once_an_epoch(count, lanes, shuffle, epoch, seed):
    orders = [PermutedChunks(count, lane) for lane in lanes_of(lanes, seed=seed, shuffle=shuffle)]
    by_lane = [[part.chunk for part in order.parts(epoch)] for order in orders]

    assert sorted(chunk for chunks in by_lane for chunk in chunks) == list(range(count))
    assert max(map(len, by_lane)) - min(map(len, by_lane)) <= 1


def test_a_lane_finds_its_first_chunks_among_any_number():
    (lane, *_) = lanes_of(512, seed=0, shuffle=True)
    parts = PermutedChunks(10**12, lane).parts(0)
    tenths = {part.chunk // 10**11 for part in parts[:100]}
    assert tenths == set(range(10))


@settings(max_examples=40)
@given(
    rows=st.integers(1, 20_000),
    row_bytes=st.sampled_from([30, 2000, 100_000]),
    lanes=st.sampled_from([1, 2, 7, 16]),
    share=st.sampled_from([1, 0.01, 0.0001]),
    shuffle=st.booleans(),
    epoch=st.integers(0, 3),
    stop=st.integers(0, 5),
)
def test_windows_give_each_row_once_also_after_a_stop(
    rows, row_bytes, lanes, share, shuffle, epoch, stop
):
    given_rows = []
    for lane in lanes_of(lanes, seed=1, shuffle=shuffle, share=share):
        before = list(Windows(rows, rows * row_bytes, lane).draws(epoch, None, 1000))[:stop]
        state = before[-1].state if before else None
        after = Windows(rows, rows * row_bytes, lane).draws(epoch, state, 777)
        given_rows += [draw.rows for draw in (*before, *after)]

    assert np.array_equal(np.sort(np.concatenate(given_rows)), np.arange(rows))


def files_in_a_batch(lanes):
    """Returns from how many of 4,096 files the first 4,096 of a billion documents are."""
    windows = [Windows(10**9, 2 * 10**12, lane) for lane in lanes]
    rows = [next(each.draws(0, None, 4096 // len(lanes))).rows for each in windows]
    return len(np.unique(np.concatenate(rows) * 4096 // 10**9))


def test_a_batch_of_a_trillion_tokens_is_mixed_nearly_as_in_a_true_shuffle():
    true_shuffle = 4096 * (1 - 1 / np.e)
    assert files_in_a_batch(lanes_of(1, seed=0, shuffle=True)) > 0.85 * true_shuffle
    assert files_in_a_batch(lanes_of(512, seed=0, shuffle=True)) > 0.85 * true_shuffle


def test_a_large_shuffle_buffer_widens_every_order():
    plain, wide = (
        lanes_of(512, seed=0, shuffle=True, buffer=buffer)[0].order for buffer in (None, 2_000_000)
    )
    assert (plain.open_chunks, wide.open_chunks) == (8, 61)
    assert wide.window_bytes > 3 * plain.window_bytes
    same = {"buffer": plain.buffer, "open_chunks": 8, "window_bytes": plain.window_bytes}
    assert dataclasses.replace(wide, **same) == plain
