import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests.helpers import token_task
from textmix import TextmixError, cache_task
from textmix.cache.format import writer
from textmix.cache.read import splits
from textmix.order import defaults, windows
from textmix.readers import chunk_cache

MARK = [textmix.CacheDatasetPlaceholder()]


def store_of(sequences, cache, shards):
    textmix.TaskRegistry.remove("t")
    task = token_task("t", sequences, MARK)
    cache_task(task, cache, min_shards=shards, overwrite=True)
    textmix.set_global_cache_dirs([cache])
    return splits.open_split(task, "train").open(task).sample("t").store


def tokens_at(store, places):
    located = store.locate("targets", places)
    sizes = store.lengths("targets", places) * located.dtype.itemsize
    pairs = zip(located.addresses.tolist(), sizes.tolist(), strict=True)
    return [np.frombuffer(ctypes.string_at(*pair), located.dtype).tolist() for pair in pairs]


@pytest.mark.slow
@pytest.mark.parametrize("is_remote", [False, True])
@settings(max_examples=8)
@given(seed=st.integers(0, 999), shards=st.integers(1, 9))
def test_the_store_gives_any_rows_while_it_holds_few(
    tmp_path, store, monkeypatch, is_remote, seed, shards
):
    monkeypatch.setattr(writer, "_BATCH_BYTES", 2000)
    monkeypatch.setattr(defaults, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(windows, "TINY_BYTES", 0)
    monkeypatch.setattr(chunk_cache, "_MOST_MAPPED", 3)
    random = np.random.default_rng(seed)
    sequences = [random.integers(0, 70_000, size).tolist() for size in random.integers(0, 40, 200)]
    tokens = store_of(sequences, "s3://faulty/cache" if is_remote else tmp_path, shards)
    for count in (0, 1, 5, 300, 5):
        places = random.integers(0, 200, count)
        assert tokens_at(tokens, places) == [sequences[place] for place in places]
    every_token = np.concatenate(sequences)
    assert tokens.id_range("targets") == (every_token.min(), every_token.max())
    with pytest.raises(IndexError):
        tokens.lengths("targets", np.array([200]))


def test_only_the_rows_that_are_located_are_checked(tmp_path):
    tokens = store_of([[7] * 9, [1 << 20] * 9], tmp_path, shards=1)
    pattern = np.full(9, 1 << 20, np.int32).tobytes()
    (path,) = (path for path in tmp_path.glob("t/*.arrow") if pattern in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(pattern, b"\x01" + pattern[1:]))
    assert tokens.lengths("targets", np.array([1, 0])).tolist() == [9, 9]
    assert tokens_at(tokens, np.array([0])) == [[7] * 9]
    with pytest.raises(TextmixError, match=f"{path.name} is damaged: 'targets' fails its checksum"):
        tokens.locate("targets", np.array([0, 1]))
