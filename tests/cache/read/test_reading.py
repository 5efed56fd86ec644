import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import textmix
from tests.fixtures import formats
from tests.helpers import BYTES, firsts, range_task, read, text_task, texts, token_task
from textmix import ShardInfo, TextmixError, cache_task, files, get_dataset, preprocessors
from textmix.core import streams
from textmix.order import defaults, windows

MARK = [textmix.CacheDatasetPlaceholder()]


@pytest.fixture(autouse=True)
def cache(tmp_path):
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    return tmp_path / "cache"


class Shouting(textmix.ByteVocabulary):
    def _encode(self, s):
        return super()._encode(s.upper())


def suffix_step(suffix):
    return textmix.map_over_dataset(lambda example: {"targets": example["text"] + suffix})


def test_a_sorted_cache_is_shuffled_globally(cache):
    cache_task(token_task("t", [[2]] * 5000 + [[3]] * 5000, MARK), cache, min_shards=4)
    for shard in (None, ShardInfo(1, 2)):
        found = firsts(get_dataset("t", use_cached=True, shuffle=True, shard_info=shard), 1000)
        assert 450 <= found.count(2) <= 550


@pytest.mark.slow
@pytest.mark.parametrize("group_bytes", [defaults.WINDOW_BYTES, 20_000])
@pytest.mark.parametrize("hosts", [1, 3])
def test_each_epoch_is_a_new_permutation_over_all_hosts(cache, monkeypatch, group_bytes, hosts):
    monkeypatch.setattr(defaults, "WINDOW_BYTES", group_bytes)
    monkeypatch.setattr(windows, "TINY_BYTES", 0)
    task = range_task("t", 2, 9000, preprocessors=MARK)
    cache_task(task, cache, min_shards=7)
    options = {"use_cached": True, "num_epochs": 2}
    parts = [
        firsts(task.get_dataset(shard_info=ShardInfo(i, hosts), **options)) for i in range(hosts)
    ]
    first, second = np.concatenate([np.reshape(part, (2, -1)) for part in parts], axis=1).tolist()
    assert sorted(first) == sorted(second) == list(range(2, 9002))
    assert first != second
    assert firsts(get_dataset(task, use_cached=True)) == list(range(2, 9002))


@given(
    st.sampled_from([1, 4096, 4097, 65_537, 262_145]) | st.integers(1, 20_000), st.integers(0, 99)
)
def test_the_order_is_a_permutation_at_any_size(size, seed):
    found = windows.permuted(0, size, size, seed)
    np.testing.assert_array_equal(np.sort(found), np.arange(size))
    np.testing.assert_array_equal(windows.permuted(size // 2, size, size, seed), found[size // 2 :])


def test_steps_after_the_cache_still_run_and_see_every_feature(tmp_path, cache):
    count = textmix.map_over_dataset(lambda x: {"targets": [tf.strings.length(x["text"]) + 5]})
    cache_task(text_task("t", tmp_path / "a.txt", ["ab"]), cache)
    mixture = textmix.Mixture("m", [text_task("t", tmp_path / "a.txt", after=[count])], 1)
    assert read(get_dataset(mixture, use_cached=True)) == [{"targets": [7, 1]}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"before": [suffix_step("?")]}, "the preprocessor '<lambda>' changed"),
        ({"before": []}, "the preprocessors were"),
        ({"vocabulary": Shouting()}, "the vocabulary of 'targets' changed"),
        ({"lines": ["ba"]}, "the source files changed"),
        ({"skip_header_lines": 1}, "options changed"),
    ],
)
def test_a_stale_cache_says_what_changed_and_is_rebuilt(tmp_path, cache, change, message):
    options = {"before": [suffix_step("!")]}
    cache_task(text_task("t", tmp_path / "a.txt", ["ab"], **options), cache)
    text_task("t", tmp_path / "a.txt", **options | change)
    with pytest.raises(TextmixError, match=f"Task 't'.*stale: .*{message}"):
        get_dataset("t", use_cached=True)
    textmix.set_global_cache_dirs([cache], allow_stale=True)
    assert texts(get_dataset("t", use_cached=True)) == ["ab!"]
    textmix.set_global_cache_dirs([cache])
    cache_task("t", cache)
    assert read(get_dataset("t", use_cached=True)) == read(get_dataset("t"))


def test_a_file_that_a_users_function_reads_is_watched_too(tmp_path, cache):
    path = tmp_path / "a.txt"
    task = text_task("t", path, ["ab"]).replace(
        source=textmix.FunctionDataSource(
            lambda split, shuffle_files: tf.data.TextLineDataset(str(path)), ["train"]
        )
    )
    cache_task(task, cache)
    path.write_text("cd\n")
    with pytest.raises(TextmixError, match="the source files changed"):
        get_dataset(task, use_cached=True)


def test_an_attribute_that_a_subclass_uses_before_the_cache_is_watched(tmp_path, cache):
    class Repeating(textmix.Task):
        def preprocess_precache(self, dataset, seed=None):
            return dataset.repeat(self.times)

    plain = range_task("t", 2, 1)
    task = Repeating("t", plain.source, plain.output_features, MARK)
    task.times = 2
    cache_task(task, cache)
    assert firsts(get_dataset(task, use_cached=True)) == [2, 2]
    task.times = 3
    with pytest.raises(TextmixError, match="'preprocess_precache' changed"):
        get_dataset(task, use_cached=True)


def test_copied_or_unreachable_data_is_not_stale(tmp_path, cache):
    cache_task(text_task("t", tmp_path / "a.txt", ["ab"]), tmp_path / "first")
    shutil.copytree(tmp_path / "first", cache)
    text_task("t", tmp_path / "copy.txt", ["ab"])
    assert texts(get_dataset("t", use_cached=True)) == ["ab"]
    text_task("t", tmp_path / "gone.txt")
    assert texts(get_dataset("t", use_cached=True)) == ["ab"]


@pytest.mark.parametrize(
    "damage",
    [Path.unlink, lambda p: p.write_bytes(b""), lambda p: p.write_bytes(p.read_bytes()[:-9])],
)
def test_a_damaged_shard_is_named_and_rebuilt(cache, damage):
    cache_task(range_task("t", 2, 10, preprocessors=MARK), cache, min_shards=2)
    damage(shard := max(cache.glob("t/*.arrow")))
    with pytest.raises(TextmixError, match=shard.name):
        get_dataset("t", use_cached=True)
    cache_task("t", cache)
    assert firsts(get_dataset("t", use_cached=True)) == list(range(2, 12))


def test_a_newer_or_damaged_manifest_is_explained(cache):
    cache_task(range_task("t", 2, 1, preprocessors=MARK), cache)
    for text, message in [(json.dumps({"format_version": 99}), "Upgrade"), ("{", "damaged")]:
        (cache / "t/manifest.json").write_text(text)
        with pytest.raises(TextmixError, match=message):
            get_dataset("t", use_cached=True)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_cache_of_each_format_still_opens_and_is_fresh(version):
    textmix.set_global_cache_dirs([formats.FOLDER / f"cache_v{version}"])
    formats.register()
    assert texts(get_dataset("words", use_cached=True)) == [line.upper() for line in formats.LINES]


@pytest.mark.slow
def test_seqios_cache_is_read_as_it_is(shared, t5_model, cache):
    features = dict.fromkeys(
        ["inputs", "targets"], textmix.Feature(textmix.SentencePieceVocabulary(t5_model))
    )
    lines = [
        gzip.decompress((shared / f"corpora/multi30k/val.{n}.gz").read_bytes()).splitlines()
        for n in ("en", "de")
    ]
    examples = [{"inputs": a, "targets": b} for a, b in zip(*lines, strict=True)][:40]
    source = textmix.InMemoryDataSource({"validation": examples})
    steps = [preprocessors.tokenize, *MARK, preprocessors.append_eos]
    task = textmix.Task("captions_en_de", source, features, steps)
    shutil.copytree(shared / "fixtures/seqio_cache", cache)
    cached, fresh = (read(get_dataset(task, "validation", use_cached=use)) for use in (True, False))
    assert sorted(cached, key=str) == sorted(({k: x[k] for k in cached[0]} for x in fresh), key=str)
    assert textmix.mixing_rate_num_examples(task, split="validation") == 40
    (shard := min(cache.glob("*/*.tfrecord-*"))).write_bytes(b"")
    with pytest.raises(TextmixError, match=shard.name):
        get_dataset(task, "validation", use_cached=True)


@pytest.mark.slow
def test_a_cache_on_an_object_store_is_read_with_no_local_copy(bucket, monkeypatch, tmp_path):
    monkeypatch.setenv("TEXTMIX_HOME", str(tmp_path))
    task = range_task("a:b", 2, 2000, preprocessors=MARK)
    for overwrite in (False, True):
        cache_task(task, f"{bucket}/cache", min_shards=8, overwrite=overwrite)
    textmix.set_global_cache_dirs([f"{bucket}/cache"])
    assert sorted(firsts(get_dataset(task, use_cached=True, shuffle=True))) == list(range(2, 2002))
    assert not list(tmp_path.glob("**/*.arrow"))
    assert len(textmix.utils.list_files(f"{bucket}/cache/a/b/*.arrow")) == 16


def remote_cache(store, name, examples, shards=4):
    task = range_task(name, 2, examples, length=64, preprocessors=MARK)
    cache_task(task, "s3://faulty/cache", min_shards=shards)
    textmix.set_global_cache_dirs(["s3://faulty/cache"])
    return task


def loader_of(task, **options):
    options |= {"sequence_length": {"targets": 64}, "batch_size": 8, "use_cached": True}
    return textmix.Loader(task, **options)


@pytest.mark.slow
def test_a_large_remote_cache_starts_after_one_window(store, monkeypatch):
    monkeypatch.setattr(defaults, "WINDOW_BYTES", 128 << 10)
    monkeypatch.setattr(streams, "BLOCK_BYTES", 32 << 10)
    fetched, read = [], files.read
    task = remote_cache(store, "t", 40_000)
    monkeypatch.setattr(files, "read", lambda *given: fetched.append(read(*given)) or fetched[-1])
    with loader_of(task, lanes=8, shard_info=ShardInfo(1, 4)) as loader:
        next(loader)
    assert sum(map(len, fetched)) < sum(map(len, store.objects.values())) / 3


def test_a_cache_gives_the_same_batches_from_a_disk_and_from_a_store(store, cache, monkeypatch):
    monkeypatch.setattr(defaults, "WINDOW_BYTES", 64 << 10)
    task = remote_cache(store, "t", 3000)
    remote = [batch["targets"].tolist() for batch in loader_of(task, lanes=4, num_epochs=1)]
    cache_task(task, cache, min_shards=4)
    textmix.set_global_cache_dirs([cache])
    assert [b["targets"].tolist() for b in loader_of(task, lanes=4, num_epochs=1)] == remote
    assert sorted(row[0] for rows in remote for row in rows if row[0]) == list(range(2, 3002))


def test_a_flipped_bit_in_a_shard_is_an_error(store):
    task = remote_cache(store, "t", 100, shards=1)
    (key,) = (key for key in store.objects if key.endswith(".tokens.arrow"))
    data = bytearray(store.objects[key])
    data[data.index(np.full(8, 50, np.int32).tobytes())] ^= 1
    store.objects[key] = bytes(data)
    with pytest.raises(TextmixError, match=rf"{key} is damaged: 'targets' fails its checksum"):
        list(loader_of(task, num_epochs=1))


def test_a_flipped_bit_in_the_other_fields_is_an_error(tmp_path, cache):
    cache_task(text_task("t", tmp_path / "a.txt", ["a rare word"]), cache)
    (path,) = (path for path in cache.glob("t/*.arrow") if "tokens" not in path.name)
    path.write_bytes(path.read_bytes().replace(b"rare", b"rarf"))
    with pytest.raises(tf.errors.OpError, match=rf"{path.name} is damaged: .* fail their checksum"):
        read(get_dataset("t", use_cached=True))


def test_a_shard_that_may_not_be_read_is_not_called_damaged(store):
    task = remote_cache(store, "t", 100)
    store.fault = lambda request: (
        403 if request.key.endswith("arrow") and "*" not in request.key else None
    )
    with pytest.raises(TextmixError, match=r"Access denied.*\.arrow") as caught:
        next(loader_of(task))
    assert "again" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("other_seed", [0, 1])
def test_two_builds_side_by_side_leave_a_whole_cache(store, monkeypatch, other_seed):
    task = remote_cache(store, "t", 500, shards=1)
    for moment in ("jobs/", "manifest.json"):
        waiting = [
            lambda: cache_task(task, "s3://faulty/cache", overwrite=True, base_seed=other_seed)
        ]

        def fault(request, moment=moment, waiting=waiting):
            if request.method == "PUT" and moment in request.key and waiting:
                waiting.pop()()  # The other build runs from start to end, right here.

        store.fault = fault
        cache_task(task, "s3://faulty/cache", overwrite=True)
        assert not waiting
        assert firsts(get_dataset(task, use_cached=True)) == list(range(2, 502))


@pytest.mark.slow
def test_places_are_right_when_jobs_start_inside_a_file(tmp_path, cache, monkeypatch):
    for module in ("formats.lines", "formats.record_index", "files.storage"):
        monkeypatch.setattr(f"textmix.{module}.PIECE_BYTES", 64)
    task = text_task("t", tmp_path / "a.txt", [f"line {number}" for number in range(1, 401)])
    for shards in (7, 150):
        cache_task(task, cache, min_shards=shards, overwrite=True)
        options = {"sequence_length": {"targets": 64}, "batch_size": 100, "num_epochs": 1}
        loader = textmix.Loader(task, use_cached=True, **options)
        rows, segments = next(loader)["targets"], loader.explain()
        texts = [BYTES.decode(rows[each.row, each.start : each.stop]) for each in segments]
        assert texts == [f"line {each.line}" for each in segments] and len(texts) == 400


@pytest.mark.parametrize(("value", "is_stale"), [(12345.67, True), (12345, False)])
def test_a_format_1_cache_that_holds_rounded_numbers_is_stale(cache, value, is_stale):
    source = textmix.InMemoryDataSource({"train": [{"a": value, "unused": 0.5}]})
    steps = [preprocessors.template(targets="{a}"), preprocessors.tokenize, *MARK]
    task = textmix.Task("t", source, {"targets": textmix.Feature(textmix.ByteVocabulary())}, steps)
    cache_task(task, cache)
    path = cache / "t/manifest.json"
    path.write_text(path.read_text().replace('"format_version": 3', '"format_version": 1'))
    if is_stale:
        with pytest.raises(TextmixError, match="stale: a template has rounded 'a'"):
            get_dataset(task, use_cached=True)
    cache_task(task, cache)
    assert ('"format_version": 3' in path.read_text()) == is_stale


def test_a_python_step_after_the_mark_finds_its_types_on_a_host_with_no_example(cache):
    task = range_task("t", 2, 1, preprocessors=[*MARK, preprocessors.map_python(lambda e: e)])
    cache_task(task, cache)
    shares = [get_dataset(task, use_cached=True, shard_info=ShardInfo(i, 2)) for i in range(2)]
    assert sorted(map(firsts, shares)) == [[], [2]]
