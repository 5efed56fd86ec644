"""A run over a cache that is built again."""

import collections
import itertools
import json
import pathlib
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests.fixtures import formats
from tests.helpers import BYTES, text_task
from textmix import ShardInfo, TextmixError, cache_task, preprocessors
from textmix.cache.format import versions
from textmix.compiler import version_changes
from textmix.loader import caches
from textmix.order import defaults, windows


@pytest.fixture(autouse=True)
def cache(tmp_path):
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    return tmp_path / "cache"


def write(folder, name, count):
    """Writes a file, and returns its lines."""
    lines = [f"{name}{number:03d}" for number in range(count)]
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / name[0]).write_text("".join(f"{line}\n" for line in lines))
    return lines


def task_in(folder, **options):
    return text_task("t", folder / "data/*", **options)


def loader_of(task, **options):
    converter = textmix.LMFeatureConverter(pack=False)
    options = {"batch_size": 4, "use_cached": True, "feature_converter": converter} | options
    return textmix.Loader(task, sequence_length={"targets": 8}, **options)


def texts(loader, steps=None):
    batches = itertools.islice(loader, steps)
    rows = [row for batch in batches for row in batch["decoder_target_tokens"] if row[0]]
    return list(map(BYTES.decode, rows))


def restored(task, state, allow_changes=False, **options):
    loader = loader_of(task, **options)
    loader.set_state(json.loads(json.dumps(state)), allow_changes=allow_changes)
    return loader


def test_a_run_keeps_its_version_through_a_rebuild_and_a_restore(
    tmp_path, cache, caplog, monkeypatch
):
    write(tmp_path, "a", 40)
    cache_task(task := task_in(tmp_path), cache)
    wanted = texts(loader_of(task), 12)
    monkeypatch.setattr(caches, "_LOOK_EVERY_SECONDS", 0)
    running = loader_of(task)
    given = texts(running, 1)
    state = running.get_state()

    write(tmp_path, "aa", 30)
    cache_task(task, cache)
    assert given + texts(running, 11) == wanted
    for thread in threading.enumerate():
        if thread.name == "textmix-versions":
            thread.join()
    assert "has the newer version 2-" in caplog.text
    running.set_shape(sequence_length={"targets": 16})
    assert set(texts(running, 2)) <= set(wanted)

    caplog.clear()
    again = restored(task, state)
    assert texts(again, 11) == wanted[4:] and "has the newer version 2-" in caplog.text
    assert [f"a{segment.line - 1:03d}" for segment in again.explain(0)] == wanted[:4]
    versions.prune(str(cache / "t"))
    with pytest.raises(TextmixError, match=r"lacks the version 1-.*pruned"):
        restored(task, state)


def test_a_file_that_is_not_cached_yet_stops_only_a_new_run(tmp_path, cache):
    write(tmp_path, "a", 40)
    cache_task(task := task_in(tmp_path), cache)
    loader = loader_of(task)
    texts(loader, 1)
    state = loader.get_state()
    write(tmp_path, "b", 5)
    wanted = texts(loader, 3)
    assert texts(restored(task, state), 3) == texts(restored(task, state, True), 3) == wanted
    with pytest.raises(TextmixError, match=r"stale: .*b was added"):
        next(loader_of(task))
    edited = task_in(tmp_path, before=[preprocessors.filter_python(bool)])
    with pytest.raises(TextmixError, match="stale: the preprocessors were"):
        next(restored(edited, state))


def test_a_save_fits_the_same_cache_built_elsewhere(tmp_path, cache):
    write(tmp_path, "a", 40)
    cache_task(task := task_in(tmp_path), cache)
    loader = loader_of(task)
    texts(loader, 1)
    cache_task(task, tmp_path / "other", min_shards=3)
    textmix.set_global_cache_dirs([tmp_path / "other"])
    assert texts(restored(task, loader.get_state()), 3) == texts(loader, 3)


def test_added_files_are_spread_over_the_rest_of_the_first_epoch(tmp_path, cache):
    old = write(tmp_path, "b", 400)
    cache_task(task := task_in(tmp_path), cache)
    loader = loader_of(task)
    before = texts(loader, 25)
    new = write(tmp_path, "a", 100)
    cache_task(task, cache)

    loader = restored(task, loader.get_state(), allow_changes=True)
    after = texts(loader, 100)
    assert sorted(before + after) == new + old
    assert 20 <= len(set(after[:100]) & set(new)) <= 30
    for step, wanted in [(3, before[12:16]), (26, after[4:8])]:
        names = [(pathlib.Path(s.path).name, s.line - 1) for s in loader.explain(step)]
        assert [f"{name}{line:03d}" for name, line in names] == wanted
    (segment,) = loader.find(["a:8"])
    assert (segment.step - 25) * 4 + segment.row == after.index("a007")

    following = texts(loader, 30)
    versions.prune(str(cache / "t"))
    assert sorted(following + texts(restored(task, loader.get_state()), 95)) == new + old


def test_changed_and_removed_files_count_at_once_and_the_next_epoch_is_whole(tmp_path, cache):
    first = write(tmp_path, "a", 20) + write(tmp_path, "b", 20) + write(tmp_path, "c", 20)
    cache_task(task := task_in(tmp_path), cache)
    loader = loader_of(task, batch_size=1)
    before = texts(loader, 8)
    (tmp_path / "data/a").rename(tmp_path / "data/renamed")
    (tmp_path / "data/c").unlink()
    second = first[:20] + write(tmp_path, "bb", 12)
    cache_task(task, cache)

    loader = restored(task, loader.get_state(), allow_changes=True, batch_size=1)
    unseen = sorted(set(second) - set(before))
    assert sorted(texts(loader, len(unseen))) == unseen
    following = texts(loader, 1)
    versions.prune(str(cache / "t"))
    loader = restored(task, loader.get_state(), batch_size=1)
    assert sorted(following + texts(loader, 31)) == second


def test_a_task_that_was_spent_goes_on_with_the_added_files(tmp_path, cache):
    old = write(tmp_path, "a", 6)
    cache_task(task := task_in(tmp_path), cache)
    cache_task(other := text_task("u", tmp_path / "u.txt", ["u"] * 999), cache)
    mixture = textmix.Mixture("m", [task, other], 1, max_epochs={"t": 1})
    loader = loader_of(mixture)
    before = texts(loader, 10)
    new = write(tmp_path, "b", 5)
    cache_task(task, cache)
    after = texts(restored(mixture, loader.get_state(), allow_changes=True), 10)
    assert sorted(text for text in before + after if text != "u") == old + new


@pytest.mark.slow
@pytest.mark.parametrize("is_indexed", [True, False])
@settings(max_examples=8)
@given(
    sizes=st.lists(st.sampled_from([2, 12, 90]), min_size=2, max_size=4),
    steps=st.lists(st.integers(1, 30), min_size=3, max_size=3),
    block_rows=st.sampled_from([3, 1024]),
)
def test_unseen_documents_come_before_any_repeat_and_every_step_can_be_made_again(
    tmp_path_factory, monkeypatch, is_indexed, sizes, steps, block_rows
):
    monkeypatch.setattr(defaults, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(windows, "TINY_BYTES", 500)
    monkeypatch.setattr(version_changes, "_BLOCK_ROWS", block_rows)
    monkeypatch.setattr(version_changes, "_MAPPED_BLOCK_ROWS", block_rows)
    folder = tmp_path_factory.mktemp("run")
    textmix.set_global_cache_dirs([folder])
    odd = preprocessors.filter_python(lambda example: example["targets"][-1] % 2 == 1)
    task = task_in(folder, after=[] if is_indexed else [odd])

    given_texts = []
    documents = set()
    state = None
    for name, size, count in zip("dbca", sizes, [*steps[: len(sizes) - 1], 130], strict=False):
        documents |= set(write(folder, name, size)[:: 1 if is_indexed else 2])
        cache_task(task, folder)
        loader = restored(task, state, allow_changes=True) if state else loader_of(task)
        for text in texts(loader, count):
            assert text not in given_texts or set(given_texts) == documents
            given_texts.append(text)
        state = loader.get_state()

    counts = collections.Counter(given_texts[-2 * len(documents) :])
    assert counts.keys() == documents
    for step in (0, steps[0] - 1, steps[0] + 1, len(given_texts) // 4 - 128):
        loader.seek(step)
        assert texts(restored(task, loader.get_state()), 9) == given_texts[4 * step : 4 * step + 36]
    loader.seek(0)
    assert texts(loader, len(given_texts) // 4) == given_texts


def test_hosts_with_lanes_of_their_own_take_in_each_document_once(tmp_path, cache):
    old = write(tmp_path, "a", 40)
    cache_task(task := task_in(tmp_path), cache)
    hosts = [{"shard_info": ShardInfo(i, 2), "lanes": 2, "num_epochs": 2} for i in range(2)]
    loaders = [loader_of(task, **host) for host in hosts]
    given_texts = [text for loader in loaders for text in texts(loader, 3)]
    new = write(tmp_path, "b", 21)
    cache_task(task, cache)
    for loader, host in zip(loaders, hosts, strict=True):
        given_texts += texts(restored(task, loader.get_state(), allow_changes=True, **host))
    assert sorted(given_texts) == sorted(2 * (old + new))


def drifting_task(folder):
    """It keeps every fifth line, so each lane passes through the epochs at its own pace."""
    keep = preprocessors.filter_python(lambda example: example["targets"][-1] % 5 == 1)
    return task_in(folder, after=[keep])


def hosts_of(task, count, **options):
    return [loader_of(task, shard_info=ShardInfo(i, count), **options) for i in range(count)]


def epochs_of(loaders):
    return {loader.explain()[-1].epoch for loader in loaders}


@pytest.mark.slow
@pytest.mark.parametrize("source", ["folder", "all states", "own state"])
def test_lanes_in_different_epochs_go_over_to_a_version_together(tmp_path, cache, caplog, source):
    old = write(tmp_path, "a", 100)[::5]
    cache_task(task := drifting_task(tmp_path), cache)
    loaders = hosts_of(task, 4, num_epochs=4)
    given_texts = [text for loader in loaders for text in texts(loader, 5)]
    assert epochs_of(loaders) == {0, 1}
    states = [loader.get_state() for loader in loaders]
    for loader in loaders:
        loader.save(tmp_path / "saves")
    new = write(tmp_path, "b", 50)[::5]
    cache_task(task, cache)

    loaders = hosts_of(task, 4, num_epochs=4)
    for loader, own_state in zip(loaders, states, strict=True):
        if source == "folder":
            loader.restore(tmp_path / "saves", allow_changes=True)
        else:
            loader.set_state(own_state if source == "own state" else states, allow_changes=True)
        given_texts += texts(loader)

    assert sorted(given_texts) == sorted(4 * old + 3 * new)
    assert len({loader.get_state()["timeline"] for loader in loaders}) == 1
    assert ("schedules them again from the start" in caplog.text) == (source == "own state")


@pytest.mark.slow
@pytest.mark.parametrize("is_indexed", [True, False])
@settings(max_examples=12)
@given(
    sizes=st.lists(st.sampled_from([1, 3, 17, 60]), min_size=3, max_size=3),
    steps=st.lists(st.integers(1, 12), min_size=2, max_size=2),
    seed=st.integers(0, 99),
)
def test_the_documents_of_each_file_come_equally_often_whenever_lanes_take_it_in(
    tmp_path_factory, is_indexed, sizes, steps, seed
):
    folder = tmp_path_factory.mktemp("run")
    textmix.set_global_cache_dirs([folder])
    task = task_in(folder) if is_indexed else drifting_task(folder)
    cache_task(other := text_task("u", folder / "u.txt", ["u"] * 40), folder)
    mixture = textmix.Mixture("m", [task, other], 1, max_epochs={"t": 4, "u": 9})

    counts = collections.Counter()
    documents = {}
    state = None
    for name, size, count in zip("cba", sizes, [*steps, None], strict=True):
        documents[name] = write(folder, name, size)[:: 1 if is_indexed else 5]
        cache_task(task, folder)
        options = {"lanes": 4, "seed": seed}
        loader = (
            restored(mixture, state, True, **options) if state else loader_of(mixture, **options)
        )
        counts.update(texts(loader, count))
        state = loader.get_state()

    times = {name: {counts[text] for text in lines} for name, lines in documents.items()}
    assert times["c"] == {4}
    assert len(times["b"]) == len(times["a"]) == 1
    assert 4 >= max(times["b"]) >= max(times["a"]) >= 1


def test_a_lower_cap_holds_while_a_version_is_being_taken_in(tmp_path, cache):
    write(tmp_path, "a", 4000)
    cache_task(task := task_in(tmp_path), cache)
    shape = {"batch_size": 500}
    loader = loader_of(textmix.Mixture("m", [task], 1, max_epochs={"t": 3}), **shape)
    texts(loader, 9)
    write(tmp_path, "b", 10)
    cache_task(task, cache)
    mixture = textmix.Mixture("m", [task], 1, max_epochs={"t": 3})
    loader = restored(mixture, loader.get_state(), allow_changes=True, **shape)
    texts(loader, 3)

    capped = textmix.Mixture("m", [task], 1, max_epochs={"t": 1})
    assert texts(restored(capped, loader.get_state(), allow_changes=True, **shape)) == []


def test_a_run_on_a_cache_of_format_2_takes_in_a_file_through_format_3(tmp_path, cache):
    fixtures = formats.FOLDER
    shutil.copytree(fixtures / "cache_v2/crops", cache / "t")
    words = (fixtures / "words.txt").read_bytes()
    textmix.files.write("memory:///words.txt", words)
    try:
        task = text_task("t", "memory:///words*.txt")
        loader = loader_of(task, batch_size=1)
        before = texts(loader, 2)
        textmix.files.write("memory:///words2.txt", b"new\n")
        cache_task(task, cache)
        loader = restored(task, loader.get_state(), allow_changes=True, batch_size=1)
        after = texts(loader, len(words.splitlines()) - 1)
    finally:
        for name in ("words.txt", "words2.txt"):
            textmix.files.remove(f"memory:///{name}")
    wanted = [line[:8] for line in words.decode().splitlines()]
    assert sorted(before + after) == sorted([*wanted, "new"])


def test_a_task_that_is_read_from_files_says_what_changed_and_what_to_do(tmp_path):
    write(tmp_path, "a", 40)
    loader = loader_of(task := task_in(tmp_path), use_cached=False)
    texts(loader, 1)
    write(tmp_path, "b", 2)
    message = r"t had 1 file of 200 bytes, and now has 2 files of 210 .*cache the task.*new task"
    with pytest.raises(TextmixError, match=message):
        restored(task, loader.get_state(), allow_changes=True, use_cached=False)


@pytest.mark.slow
def test_a_run_on_a_store_with_workers_takes_in_files_of_a_wider_type(tmp_path, store):
    def write_tokens(name, tokens):
        lines = [json.dumps({"targets": [token, 1]}) for token in tokens]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))

    def firsts(loader, steps):
        batches = itertools.islice(loader, steps)
        return [int(row[0]) for batch in batches for row in batch["decoder_target_tokens"]]

    textmix.set_global_cache_dirs(["s3://faulty/cache"])
    write_tokens("a", range(2, 42))
    source = textmix.JsonlDataSource({"train": tmp_path / "*.jsonl"})
    features = {"targets": textmix.Feature(textmix.PassThroughVocabulary(50), add_eos=False)}
    as_int32 = preprocessors.map_python(dict, output_types={"targets": list[np.int32]})
    steps = [as_int32, textmix.CacheDatasetPlaceholder()]
    indexed = textmix.Task("t", source, features, steps)
    streamed = indexed.replace(preprocessors=[*steps, as_int32])
    cache_task(indexed, "s3://faulty/cache")
    loaders = [loader_of(indexed), loader_of(streamed)]
    (before, _) = (firsts(loader, 2) for loader in loaders)
    write_tokens("b", range(1000, 1020))
    cache_task(indexed, "s3://faulty/cache")

    after = firsts(restored(indexed, loaders[0].get_state(), allow_changes=True), 13)
    assert sorted(before + after) == [*range(2, 42), *range(1000, 1020)]
    with restored(streamed, loaders[1].get_state(), allow_changes=True, workers=1) as loader:
        assert firsts(loader, 13) == after


def test_a_state_of_format_2_finds_its_cache_among_the_versions(cache):
    shutil.copytree(formats.FOLDER / "cache_v2", cache)
    mixture = formats.register()

    def following():
        loader = formats.loader(mixture, use_cached=True)
        loader.restore(formats.FOLDER / "state_v2/cached")
        return next(loader)["decoder_target_tokens"].tolist()

    wanted = following()
    for task in mixture.tasks:
        cache_task(task, cache, overwrite=True)
    assert following() == wanted


@pytest.mark.slow
def test_workers_read_the_version_that_their_loader_opened(tmp_path, cache):
    old = write(tmp_path, "a", 8)
    task = task_in(tmp_path, after=[preprocessors.map_python(dict)])
    cache_task(task, cache)
    with loader_of(task, workers=1) as loader:
        write(tmp_path, "aa", 8)
        cache_task(task, cache)
        assert sorted(texts(loader, 2)) == old
