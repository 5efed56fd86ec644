"""Builds that reuse jobs, and the versions that they leave."""

import functools
import json
import os
import pathlib
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import textmix
from tests.fixtures import formats
from tests.helpers import BYTES, text_task
from textmix import TextmixError, cache_task, preprocessors
from textmix.cache.build import jobs, planning
from textmix.cache.build import tasks as build
from textmix.cache.format import versions
from textmix.cache.read import splits
from textmix.core.blocks import DOCUMENT, PLACE
from textmix.preprocessors.pipeline import Pipeline
from textmix.readers import document_ids

RELEASED = pathlib.Path(__file__).parents[2] / "fixtures/released"


@pytest.fixture(autouse=True)
def cache(tmp_path):
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    return tmp_path / "cache"


@preprocessors.map_python
def noise(example, rng):
    return {"targets": f"{example['targets']} {rng.integers(1 << 30)}"}


def write_files(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        (folder / f"{number:03d}.txt").write_text(f"{number} a\n{number} b\n")
    return folder


def built(task, cache, **options):
    return build.cache_tasks([task], cache, build.Options(**options))


def contents(task, cache, version=None):
    """Returns each cached example's text and id, and the statistics."""
    textmix.set_global_cache_dirs([cache])
    split = splits.open_split(task, "train", version=version, judge=version is None)
    plan = Pipeline.of(task.name, split.open(task)).with_ids(task.id_field).one_pass()
    examples = []
    for block, _ in plan.open():
        ids = [plan.locate(place).id for place in block.meta[:, PLACE]]
        assert document_ids.hashes(ids).tolist() == block.meta[:, DOCUMENT].tolist()
        examples += zip(map(BYTES.decode, block["targets"].to_pylist()), ids, strict=True)
    return examples, split.stats, split.identity()


def test_only_the_jobs_of_one_file_of_100_run_again(tmp_path, cache):
    data = write_files(tmp_path / "data", 100)
    task = text_task("t", data / "*", before=[noise])
    assert built(task, cache).built.jobs == 100

    (data / "000a.txt").write_text("new\n")
    with pytest.raises(TextmixError, match=r"stale: .*000a.txt was added"):
        contents(task, cache)
    added = built(task, cache)
    (data / "050.txt").write_text("50 c\n50 d\n")
    changed = built(task, cache)
    (data / "000.txt").unlink()
    removed = built(task, cache)

    jobs_run = [(summary.built.jobs, summary.reused.jobs) for summary in (added, changed, removed)]
    assert jobs_run == [(1, 100), (1, 100), (0, 100)]
    built(task, tmp_path / "fresh", max_shards=2)
    assert contents(task, cache) == contents(task, tmp_path / "fresh")
    assert [id for _, id in contents(task, cache)[0][:3]] == [
        "000a.txt:1",
        "001.txt:1",
        "001.txt:2",
    ]


EDITS = st.dictionaries(
    st.sampled_from("abcdefgh"), st.sampled_from([None, 0, 1, 3, 60]), min_size=1
)


@settings(max_examples=10)
@given(st.lists(EDITS, min_size=2, max_size=4))
def test_any_history_of_edits_ends_as_a_fresh_build_does(tmp_path_factory, monkeypatch, history):
    for module in ("formats.lines", "formats.record_index", "files.storage"):
        monkeypatch.setattr(f"textmix.{module}.PIECE_BYTES", 64)
    monkeypatch.setattr(planning, "PYTHON_JOB_BYTES", 200)
    monkeypatch.setattr(planning, "_FILE_GROUPS", 2)
    monkeypatch.setenv("TEXTMIX_THREADS", "1")
    folder = tmp_path_factory.mktemp("history")
    data = write_files(folder / "data", 1)
    task = text_task("t", data / "*", before=[noise])
    for turn, edits in enumerate(history):
        for name, lines in edits.items():
            if lines is None:
                (data / name).unlink(missing_ok=True)
            else:
                (data / name).write_text("".join(f"{name}{turn} {n}\n" for n in range(lines)))
        cache_task(task, folder / "cache")

    cache_task(task, folder / "fresh", max_shards=1)
    examples, *_ = grown = contents(task, folder / "cache")
    assert grown == contents(task, folder / "fresh")
    wanted = [
        (line, f"{path.name}:{number}")
        for path in sorted(data.iterdir())
        for number, line in enumerate(path.read_text().splitlines(), 1)
    ]
    assert [(text.rpartition(" ")[0], id) for text, id in examples] == wanted


def test_files_that_were_copied_elsewhere_keep_their_jobs(tmp_path, cache):
    cache_task(text_task("t", write_files(tmp_path / "data", 3) / "*"), cache)
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    (moved / "new.txt").write_text("new\n")
    assert built(text_task("t", moved / "*"), cache).built.jobs == 1


def test_stated_ids_pass_through_filters_and_multiplying_steps(tmp_path, cache):
    records = [{"key": f"k{n}", "text": str(n)} if n % 3 else {"text": str(n)} for n in range(1, 8)]
    (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(record)}\n" for record in records))
    source = textmix.JsonlDataSource({"train": tmp_path / "a.jsonl"})
    copies = preprocessors.map_python(lambda x: [{"targets": x["text"]}] * (int(x["text"]) // 3))
    steps = [copies, preprocessors.tokenize, textmix.CacheDatasetPlaceholder(keep=())]
    task = textmix.Task("t", source, {"targets": textmix.Feature(BYTES)}, steps, id_field="key")
    cache_task(task, cache)
    ids = ["a.jsonl:3", "k4", "k5", "a.jsonl:6", "a.jsonl:6", "k7", "k7"]
    assert contents(task, cache)[0] == list(zip("3456677", ids, strict=True))
    with pytest.raises(TextmixError, match="stale: the id_field was 'key'"):
        contents(task.replace(id_field="text"), cache)


def test_ids_are_unknown_after_a_step_that_needs_a_dataset(tmp_path, cache):
    task = text_task("t", tmp_path / "a.txt", "ab", before=[lambda dataset: dataset.take(1)])
    cache_task(task, cache)
    rows = splits.open_split(task, "train").open(task)
    assert not rows.has_ids
    assert rows.sample("t").store.id_hashes(np.array([0])).tolist() == [0]


def test_every_version_stays_readable_until_it_is_pruned(tmp_path, cache):
    data = write_files(tmp_path / "data", 2)
    task = text_task("t", data / "*")
    cache_task(task, cache)
    first = splits.open_split(task, "train").version
    first_contents = contents(task, cache)
    (data / "001.txt").write_text("other\n")
    cache_task(task, cache)
    newest_contents = contents(task, cache)
    assert contents(task, cache, first) == first_contents != newest_contents

    (cache / "t/notes.arrow").write_text("a user's own file")
    before = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    pruned = versions.prune(str(cache / "t"))
    after = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    assert pruned == (1, before - after)
    assert len(list(cache.glob("t/*.arrow"))) == 5
    assert contents(task, cache) == newest_contents
    with pytest.raises(TextmixError, match=f"lacks the version {first}"):
        contents(task, cache, first)

    (data / "002.txt").write_text("more\n")
    assert built(task, cache).built.jobs == 1


def test_a_cache_of_format_2_stays_a_version_when_it_is_built_over(tmp_path, cache):
    shutil.copytree(RELEASED / "format2/caches/source_text", cache / "t")
    task = text_task("t", tmp_path / "a.txt", "ab")
    old = splits.open_split(task, "train", judge=False)
    cache_task(task, cache)
    assert splits.open_split(task, "train", version=old.version, judge=False) == old
    assert all((cache / "t" / shard.file).exists() for shard in old.split.shards)
    versions.prune(str(cache / "t"))
    assert not any((cache / "t" / shard.file).exists() for shard in old.split.shards)


def test_a_cache_of_format_2_knows_ids_only_if_it_holds_their_field():
    textmix.set_global_cache_dirs([RELEASED.parent / "cache_v2"])
    task = formats.register().tasks[1]
    split = splits.open_split(task, "train")
    assert not split.open(task).has_ids
    examples, *_ = contents(
        task.replace(id_field="targets_pretokenized"), RELEASED.parent / "cache_v2"
    )
    assert [id for _, id in examples] == [line.upper() for line in formats.LINES]


def test_a_job_that_runs_twice_on_a_store_does_nothing(tmp_path, store):
    task = text_task("t", tmp_path / "a.txt", "ab")
    planned = build.planned(task, "s3://faulty/cache", build.Options())
    (job,) = planned.jobs
    jobs.Runner(task, planned.listed).run(job)
    objects = dict(store.objects)
    store.requests.clear()
    jobs.Runner(task, planned.listed).run(job)
    assert not [request for request in store.requests if request.method == "PUT"]

    del store.objects[f"cache/t/jobs/{job.key}.json"]  # As if it had died before its receipt.
    jobs.Runner(task, planned.listed).run(job)
    assert store.objects == objects


def without_blocked(path):
    return preprocessors.filter_python(lambda x: x["targets"] not in path.read_text().split())


def test_a_cache_is_stale_once_a_file_that_a_step_read_is_edited(tmp_path, cache):
    data = tmp_path / "a.txt"
    blocked = tmp_path / "blocked"
    blocked.write_text("a")
    task = text_task("t", data, "abc", before=[without_blocked(blocked)])
    cache_task(task, cache)
    blocked.write_text("b")
    with pytest.raises(TextmixError, match=f"stale: the file {blocked}, which a step reads"):
        contents(task, cache)
    cache_task(task, cache)
    assert [text for text, _ in contents(task, cache)[0]] == ["a", "c"]
    os.utime(blocked, (0, 0))
    assert build.is_done(task, str(cache / "t"))


def test_a_file_that_a_step_reads_once_is_watched_for_each_task_that_uses_it(tmp_path, cache):
    blocked = tmp_path / "blocked"
    blocked.write_text("a")
    words = functools.cache(lambda: blocked.read_text().split())

    def logged(example):
        with open(tmp_path / "log", "a") as log:
            log.write("seen\n")
        return bool((tmp_path / "log").read_text())

    steps = {name: lambda x: x["targets"] not in words() for name in ("first", "second")}
    tasks = [
        text_task(name, tmp_path / "a.txt", "ab", before=[preprocessors.filter_python(step)])
        for name, step in (steps | {"other": logged}).items()
    ]
    for task in tasks:
        cache_task(task, cache)
    blocked.write_text("bb")
    (tmp_path / "log").write_text("")
    assert [build.is_done(task, str(cache / task.name)) for task in tasks] == [False, False, True]
    with pytest.raises(TextmixError, match="in a new process"):  # It still has the old words.
        cache_task(tasks[0], cache)


def test_a_newer_revision_of_a_step_makes_its_cache_stale(tmp_path, cache, monkeypatch):
    def wrapped(dataset):
        return textmix.preprocessors.rekey(dataset, {"targets": "text"})

    task = text_task("t", tmp_path / "a.txt", "ab", before=[wrapped])
    cache_task(task, cache)
    monkeypatch.setattr(preprocessors.rekey, "textmix_revision", (2, "it was off"), raising=False)
    with pytest.raises(TextmixError, match=r"stale: the step 'rekey' .*: it was off"):
        contents(task, cache)
    assert built(task, cache).built.jobs == 1
    assert len(contents(task, cache)[0]) == 2
