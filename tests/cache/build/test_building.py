import json
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
import tensorflow as tf

import textmix
from tests.helpers import BYTES, feature, firsts, range_task, read, text_task, texts
from textmix import TextmixError, cache_task, get_dataset, preprocessors
from textmix.cache.build import tasks as build
from textmix.cache.format import writer
from textmix.registry import rates

LINES = [f"line {number:06d} {'x' * 50}" for number in range(30_000)]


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


def test_what_a_step_samples_is_not_counted_as_text(tmp_path, cache):
    only_tokens = preprocessors.map_python(lambda example: {"targets": example["targets"]})
    *before, mark, _ = (plain := text_task("t", tmp_path / "a.txt", ["abc"] * 5)).preprocessors
    task = plain.replace(preprocessors=[*before, only_tokens, mark])
    assert textmix.mixing_rate_num_characters(task) == 15
    build.cache_tasks([task, text_task("u", tmp_path / "a.txt")], cache, build.Options())
    assert task.get_cached_stats()["text_chars"] == 15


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


@pytest.mark.slow
@pytest.mark.parametrize(("least", "most", "wanted"), [(5, None, 5), (40, 2, 40), (None, 1, 1)])
def test_the_shard_count_changes_no_example_and_no_draw(tmp_path, cache, least, most, wanted):
    @textmix.map_over_dataset(num_seeds=1)
    def noise(example, seed):
        return {"targets": example["text"] + tf.strings.as_string(seed[0])}

    text_task("t", tmp_path / "a.txt", LINES, before=[noise])
    cache_task("t", cache, min_shards=least, max_shards=most, base_seed=3)
    assert len(shards_of(cache)) == wanted
    cache_task("t", tmp_path / "plain", base_seed=3)
    assert stored_lines(cache) == stored_lines(tmp_path / "plain")
    assert len({line.rpartition("x")[2] for line in stored_lines(cache)}) > 29_900


def test_a_step_that_sees_across_examples_sees_the_whole_split(tmp_path, cache):
    text_task("t", tmp_path / "a.txt", LINES, before=[lambda dataset: dataset.take(10)])
    cache_task("t", cache, min_shards=4)
    assert stored_lines(cache) == LINES[:10]


def test_a_fresh_cache_is_kept_unless_overwritten(tmp_path, cache, monkeypatch):
    suffix = preprocessors.map_python(lambda example: {"targets": os.getenv("SUFFIX")})
    text_task("t", tmp_path / "a.txt", "a", before=[suffix])
    stored = []
    for text, overwrite in [("x", False), ("y", False), ("z", True)]:
        monkeypatch.setenv("SUFFIX", text)
        cache_task("t", cache, overwrite=overwrite)
        stored += stored_lines(cache)
    assert stored == ["x", "x", "z"]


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
    assert texts(get_dataset("t", use_cached=True), 3) == LINES[:3]


def test_a_full_disk_leaves_the_old_cache_readable(tmp_path, cache):
    resource = pytest.importorskip("resource")
    text_task("t", tmp_path / "a.txt", LINES)
    cache_task("t", cache)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(TextmixError, match="Make room"):
            cache_task("t", cache, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert texts(get_dataset("t", use_cached=True), 3) == LINES[:3]
    assert stored_lines(cache) == LINES


def test_text_is_stored_once_and_tokens_in_the_narrowest_type(tmp_path, cache):
    text_task("t", tmp_path / "a.txt", LINES)
    cache_task("t", cache)
    (shard,) = shards_of(cache)
    fields = pa.ipc.open_file(cache / "t" / shard["file"]).read_all()
    tokens = pa.ipc.open_file(cache / "t" / shard["tokens"]["file"]).read_all()
    assert "text" not in fields.column_names and shard["bytes"] < 30 * len(LINES)
    assert tokens["targets"].type == pa.large_list(pa.uint16())
    assert tokens["targets"][1].as_py() == BYTES.encode(LINES[1])
    assert read(get_dataset("t", use_cached=True), 2) == read(get_dataset("t"), 2)


def test_later_examples_that_do_not_fit_the_first_ones_form_are_kept_whole(cache, monkeypatch):
    monkeypatch.setattr(writer, "_SLAB_BYTES", 300)
    examples = [{"a": "same", "b": "same", "n": number} for number in range(40)]
    examples[15]["b"] = "other"

    @textmix.preprocessors.map_python
    def own_ids(example):
        return {**example, "targets": [-100, 70_000] if example["n"] == 30 else [example["n"]]}

    source = textmix.InMemoryDataSource({"train": examples})
    features = {"targets": textmix.Feature(textmix.PassThroughVocabulary(50), add_eos=False)}
    task = textmix.Task("t", source, features, [own_ids, textmix.CacheDatasetPlaceholder()])
    for least in (None, 7):
        cache_task(task, cache, min_shards=least, overwrite=True)
        assert len(shards_of(cache)) >= (least or 3)
        assert read(get_dataset(task, use_cached=True)) == read(get_dataset(task))


def test_the_mark_keeps_only_the_named_fields_with_or_without_a_cache(tmp_path, cache):
    def task_with(keep):
        plain = text_task("t", tmp_path / "a.txt", ["ab"])
        mark = textmix.CacheDatasetPlaceholder(keep=keep)
        return plain.replace(preprocessors=[*plain.preprocessors[:2], mark])

    for keep in ([], ["text"]):
        cache_task(task := task_with(keep), cache)
        (example,) = read(get_dataset(task, use_cached=True))
        assert [example] == read(get_dataset(task)) and set(example) == {"targets", *keep}
        assert task.get_cached_stats()["text_chars"] == 2
    with pytest.raises(TextmixError, match="stale: the fields to keep were"):
        get_dataset(task_with([]), use_cached=True)
    with pytest.raises(TextmixError, match="keep names 'txet'"):
        cache_task(task_with(["txet"]), cache)
    with pytest.raises(TextmixError, match="a list of fields"):
        task_with("text")


def test_the_share_of_bad_records_is_judged_over_the_split_and_not_a_job(tmp_path, cache):
    (tmp_path / "a.txt").write_text("good\n" * 50_000)
    (tmp_path / "b.txt").write_bytes(b"bad \xff\n" * 101)
    task = text_task("t", tmp_path / "*.txt", on_error="skip")
    cache_task(task, cache)
    assert task.get_cached_stats()["malformed"] == 101
    (tmp_path / "a.txt").write_text("good\n")
    with pytest.raises(TextmixError, match="101 of the first 102 records are bad"):
        cache_task(task, cache)


def test_the_rate_in_tokens_is_the_same_from_a_scan_and_from_the_cache(tmp_path, cache):
    task = text_task("t", tmp_path / "a.txt", ["abc", "de"])
    assert rates.mixing_rate_num_tokens(task) == 5
    cache_task(task, cache)
    (tmp_path / "a.txt").unlink()
    assert rates.mixing_rate_num_tokens(task, maximum=9, scale=2, temperature=2) == 3
