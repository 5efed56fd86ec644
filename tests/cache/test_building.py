import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import textmix
from tests.helpers import feature, firsts, range_task, read, text_task, texts
from textmix import TextmixError, cache_task, get_dataset

LINES = [f"line {number:06d} {'x' * 50}" for number in range(30_000)]
SLOW_TASK = """
import os, pathlib, time
import tensorflow as tf
import textmix
from tests.helpers import text_task

@textmix.map_over_dataset(batched=True)
def stall(batch):
    def wait(lines):
        while os.path.exists("hold") and lines[-1] > b"line 020000":
            time.sleep(0.05)
        return lines
    text = tf.numpy_function(wait, [batch["text"]], tf.string)
    return {"targets": tf.ensure_shape(text, [None])}

text_task("t", pathlib.Path("a.txt"), before=[stall])
"""


@pytest.fixture(autouse=True)
def cache(tmp_path):
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    return tmp_path / "cache"


def shards_of(cache):
    return json.loads((cache / "t/manifest.json").read_text())["splits"]["train"]["shards"]


def stored_lines(cache):
    """Reads a cache with pyarrow alone."""
    tables = [
        pa.ipc.open_file(cache / "t" / shard["file"]).read_all() for shard in shards_of(cache)
    ]
    return [line.decode() for line in pa.concat_tables(tables)["targets_pretokenized"].to_pylist()]


def test_a_cache_gives_the_same_examples_and_their_statistics(tmp_path, cache):
    task = text_task("t", tmp_path / "a.txt", ["héé 日本", "", "ab"])
    assert cache_task("t", cache) == task.cache_dir == str(cache / "t")
    assert read(get_dataset("t", use_cached=True)) == read(get_dataset("t"))
    assert task.get_cached_stats() == {
        "examples": 3,
        "targets_tokens": 14,
        "targets_max_tokens": 12,
        "targets_chars": 8,
        "text_chars": 8,
    }


def test_every_kind_of_feature_is_read_back_unchanged(cache):
    def kinds(number):
        size = tf.cast(number, tf.int32)
        return {
            "targets": tf.range(size),
            "float64": tf.fill([size], tf.constant(1 / 3, tf.float64)),
            "half": tf.cast(tf.range(size), tf.float16),
            "uint8": tf.cast(number + 250, tf.uint8),
            "bool": tf.range(size) % 2 == 0,
            "ragged": tf.ragged.range(tf.range(size)),
            "matrix": tf.eye(size, 2),
            "nested": {"bytes": tf.fill([size], b"\xff\x00")},
        }

    def dataset_fn(split, shuffle_files):
        return tf.data.Dataset.range(4 if split == "train" else 0).map(kinds)

    source = textmix.FunctionDataSource(dataset_fn, ["train", "empty"])
    task = textmix.Task("t", source, {"targets": feature()}, [textmix.CacheDatasetPlaceholder()])
    cache_task(task, cache, min_shards=2)
    cached, original = get_dataset(task, use_cached=True), dataset_fn("train", False)
    assert cached.element_spec == original.element_spec
    assert read(cached) == read(original)
    assert read(get_dataset(task, "empty", use_cached=True)) == []


@pytest.mark.parametrize(("least", "most", "wanted"), [(5, None, 5), (40, 2, 40), (None, 1, 1)])
def test_the_shard_count_changes_no_example_and_no_draw(tmp_path, cache, least, most, wanted):
    @textmix.map_over_dataset(num_seeds=1)
    def noise(example, seed):
        return {"targets": example["text"] + tf.strings.as_string(seed[0])}

    text_task("t", tmp_path / "a.txt", LINES, before=[noise])
    cache_task("t", cache, min_shards=least, max_shards=most, base_seed=3)
    assert len(shards_of(cache)) == wanted
    batches = get_dataset("t", seed=3).map(lambda x: x["targets_pretokenized"]).batch(30_000)
    assert stored_lines(cache) == [line.decode() for line in next(iter(batches)).numpy()]


def test_a_step_that_sees_across_examples_sees_the_whole_split(tmp_path, cache):
    text_task("t", tmp_path / "a.txt", LINES, before=[lambda dataset: dataset.take(10)])
    cache_task("t", cache, min_shards=4)
    assert stored_lines(cache) == LINES[:10]


def test_a_fresh_cache_is_kept_unless_overwritten(tmp_path, cache):
    text_task("t", tmp_path / "a.txt", "ab")
    found = []
    for overwrite in (False, False, True):
        cache_task("t", cache, overwrite=overwrite)
        found.append(shards_of(cache)[0]["file"])
    assert found[0] == found[1] != found[2]
    assert [path.name for path in cache.glob("t/*.arrow")] == found[2:]


def test_a_task_with_no_placeholder_cannot_be_cached(cache):
    with pytest.raises(TextmixError, match="CacheDatasetPlaceholder"):
        cache_task(range_task("t", 2, 1), cache)


def test_a_task_that_requires_its_cache_is_read_only_from_it(cache):
    task = range_task("t", 2, 2, preprocessors=[textmix.CacheDatasetPlaceholder(required=True)])
    with pytest.raises(TextmixError, match="use_cached=True"):
        get_dataset(task)
    cache_task(task, cache)
    assert firsts(get_dataset(task, use_cached=True)) == [2, 3]


def test_two_builds_at_once_leave_one_whole_cache(tmp_path, cache):
    text_task("t", tmp_path / "a.txt", LINES)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda n: cache_task("t", cache, overwrite=True, min_shards=n), [2, 3]))
    assert stored_lines(cache) == LINES
    assert len(list(cache.glob("t/*.arrow"))) == len(shards_of(cache))


def test_a_full_disk_leaves_the_old_cache_readable(tmp_path, cache):
    resource = pytest.importorskip("resource")
    text_task("t", tmp_path / "a.txt", LINES)
    cache_task("t", cache)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, limits[1]))
    try:
        with pytest.raises(TextmixError, match="Make room"):
            cache_task("t", cache, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert texts(get_dataset("t", use_cached=True), 3) == LINES[:3]
    assert stored_lines(cache) == LINES


@pytest.mark.parametrize("shards", [6, 4])
@pytest.mark.slow
def test_a_killed_build_publishes_nothing_and_goes_on(tmp_path, cache, python, shards):
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    (tmp_path / "slow.py").write_text(SLOW_TASK)
    (tmp_path / "hold").touch()
    command = ["-m", "textmix", "cache", "--module_import=slow", "--output_cache_dir=cache"]
    with subprocess.Popen([sys.executable, *command, "--min_shards=6"], cwd=tmp_path) as build:
        while len(list(cache.glob("t/receipt-*"))) < 2 and build.poll() is None:
            time.sleep(0.05)
        build.kill()
    assert build.returncode == -signal.SIGKILL
    assert not (cache / "t/manifest.json").exists()
    finished = {json.loads(p.read_text())["shards"][0]["file"] for p in cache.glob("t/receipt-*")}
    (tmp_path / "hold").unlink()
    python(*command, f"--min_shards={shards}")
    assert stored_lines(cache) == LINES
    kept = {shard["file"] for shard in shards_of(cache)}
    assert (finished <= kept) == (shards == 6)
    assert set(os.listdir(cache / "t")) - {".lock"} == {*kept, "manifest.json"}


@pytest.mark.slow
def test_beam_on_several_processes_writes_the_same_shards(tmp_path, cache, python, monkeypatch):
    pytest.importorskip("apache_beam")
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    (tmp_path / "slow.py").write_text(SLOW_TASK)
    options = "--runner=FnApiRunner,--direct_running_mode=multi_processing,--direct_num_workers=2"
    flags = ["--module_import=slow", "--output_cache_dir=cache", "--min_shards=4"]
    python("-m", "textmix", "cache", *flags, f"--pipeline_options={options}")
    on_beam = [shard["sha256"] for shard in shards_of(cache)]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "slow", raising=False)
    __import__("slow")
    assert np.size(firsts(get_dataset("t", use_cached=True))) == len(LINES)
    cache_task("t", cache, overwrite=True, min_shards=4)
    assert [shard["sha256"] for shard in shards_of(cache)] == on_beam
