"""A restore takes one whole save of one timeline, or says why it cannot."""

import errno
import json
import os
import random
import re
import time

import pytest

import textmix
from tests.loader.numbered import (
    global_rows,
    hosts,
    make,
    numbered_task,
    rows,
    saved,
    shares,
    stored_task,
)
from textmix import Mixture, ShardInfo, TextmixError


@pytest.fixture
def mixture(tmp_path):
    for name in "ab":
        stored_task(name, [3 + index % 5 for index in range(400)], tmp_path)
    return Mixture("m", {"a": 1, "b": 1})


def save_all(loaders, folder):
    for loader in loaders:
        loader.save(folder)


@pytest.mark.parametrize("use_cached", [False, True])
def test_hosts_take_the_same_timeline_after_a_half_finished_save(mixture, tmp_path, use_cached):
    folder = tmp_path / "saves"
    pair = hosts(mixture, 2, use_cached=use_cached)
    first_timeline = []
    for _ in range(3):
        first_timeline += global_rows(pair, 10)
        save_all(pair, folder)

    for loader in pair:
        loader.restore(folder, step=10)
        loader.set_rates({"a": 1})
    global_rows(pair, 10)
    pair[0].save(folder)
    second_timeline = global_rows(pair, 5)

    restarted = hosts(mixture, 2, use_cached=use_cached)
    for loader in restarted:
        loader.restore(folder, step=20)
    # With one lane, the one file of the second timeline is a whole save.
    wanted = second_timeline if use_cached else first_timeline[20:25]
    assert global_rows(restarted, 5) == wanted


def restarted(provider, folder, count=2, restoring=(), **options):
    loaders = hosts(provider, count, **options)
    for loader in loaders:
        loader.restore(folder, **dict(restoring))
    return loaders


AFRESH = {"missing_ok": True}
on_one_lane_and_two = pytest.mark.parametrize("lanes", [1, 2])


@on_one_lane_and_two
@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize(
    ("fault", "message"), [("seed", "seed was"), ("rates", "Every host must call set_rates")]
)
def test_hosts_that_disagree_are_stopped_by_their_first_save(
    mixture, tmp_path, lanes, restores, fault, message
):
    folder = tmp_path / "saves"
    seeds = [0, int(fault == "seed")]
    pair = [make(mixture, shard_info=ShardInfo(n, 2), seed=seeds[n], lanes=lanes) for n in (0, 1)]
    for loader in pair if restores else ():
        loader.restore(folder, missing_ok=True)
    if fault == "rates":
        pair[1].set_rates({"a": 1})
    global_rows(pair, 2)

    pair[0].save(folder)
    with pytest.raises(TextmixError, match=f"not of one run.*{message}"):
        pair[1].save(folder)
    rows(pair[0], 1)
    pair[0].save(folder)  # As when the launcher then ends the other hosts.

    with pytest.raises(TextmixError, match=f"no save that every host finished.*{message}"):
        make(mixture).restore(folder)
    assert [loader.step for loader in restarted(mixture, folder, 2, AFRESH)] == [0, 0]


def test_a_file_that_arrives_between_two_hosts_starts_is_refused_at_the_save(tmp_path):
    source = textmix.TextLineDataSource({"train": tmp_path / "*.txt"})
    steps = [textmix.preprocessors.template(targets="{text}"), textmix.preprocessors.tokenize]
    features = {"targets": textmix.Feature(textmix.ByteVocabulary(), add_eos=False)}
    task = textmix.Task("t", source, features, steps)
    pair = []
    for host in range(2):
        (tmp_path / f"{host}.txt").write_text("one\ntwo\n")
        pair.append(make(task, shard_info=ShardInfo(host, 2)))
    pair[0].save(tmp_path / "saves")
    with pytest.raises(TextmixError, match=r"the data of t changed.*same files"):
        pair[1].save(tmp_path / "saves")


class Corpus:
    """A cached task that gains files."""

    def __init__(self, folder):
        self._folder = folder
        source = textmix.TextLineDataSource({"train": folder / "*.txt"})
        steps = [textmix.preprocessors.template(targets="{text}"), textmix.preprocessors.tokenize]
        features = {"targets": textmix.Feature(textmix.ByteVocabulary(), add_eos=False)}
        self.task = textmix.Task("t", source, features, [*steps, textmix.CacheDatasetPlaceholder()])
        self.versions = []
        textmix.add_global_cache_dirs([folder / "cache"])
        self.build()

    def build(self):
        number = len(self.versions)
        (self._folder / f"{number}.txt").write_text("".join(f"{number} {n}\n" for n in range(900)))
        textmix.cache_task(self.task, self._folder / "cache")
        manifest = json.loads((self._folder / "cache/t/manifest.json").read_text())
        self.versions.append(manifest["version"])

    def host(self, index, lanes):
        return make(self.task, shard_info=ShardInfo(index, 2), lanes=lanes, use_cached=True)

    def restored_host(self, index, lanes):
        loader = self.host(index, lanes)
        loader.restore(self._folder / "saves", allow_changes=True, missing_ok=True)
        return loader


@pytest.fixture
def corpus(tmp_path):
    return Corpus(tmp_path)


@on_one_lane_and_two
@pytest.mark.parametrize("saved_before", [False, True])
def test_a_build_between_two_hosts_is_an_error_and_costs_only_the_steps_since(
    corpus, tmp_path, lanes, saved_before
):
    folder = tmp_path / "saves"
    if saved_before:
        pair = [corpus.restored_host(index, lanes) for index in range(2)]
        global_rows(pair, 10)
        save_all(pair, folder)

    first = corpus.restored_host(0, lanes)
    corpus.build()
    second = corpus.restored_host(1, lanes)
    for _ in range(2):
        global_rows([first, second], 10)
        first.save(folder)
        with pytest.raises(TextmixError, match="version {} of the .*{}".format(*corpus.versions)):
            second.save(folder)

    pair = [corpus.restored_host(index, lanes) for index in range(2)]
    assert [loader.step for loader in pair] == [10 * saved_before] * 2
    global_rows(pair, 10)
    save_all(pair, folder)
    wanted = global_rows(pair, 3)
    assert global_rows([corpus.restored_host(index, lanes) for index in range(2)], 3) == wanted


@on_one_lane_and_two
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_hosts_are_compared_although_one_saved_before_the_other_restored(
    corpus, tmp_path, lanes, order
):
    folder = tmp_path / "saves"
    pair = [corpus.restored_host(index, lanes) for index in range(2)]
    global_rows(pair, 10)
    save_all(pair, folder)

    pair = [corpus.restored_host(0, lanes)]
    pair[0].save(folder)
    corpus.build()
    pair.append(corpus.restored_host(1, lanes))
    global_rows(pair, 10)
    pair[order[0]].save(folder)
    with pytest.raises(TextmixError, match="not of one run"):
        pair[order[1]].save(folder)
    assert corpus.restored_host(0, lanes).step == 10


@on_one_lane_and_two
def test_a_restart_may_save_a_step_again_on_a_newer_version(corpus, tmp_path, lanes):
    folder = tmp_path / "saves"
    pair = [corpus.restored_host(index, lanes) for index in range(2)]
    global_rows(pair, 10)
    save_all(pair, folder)
    global_rows(pair, 10)
    pair[0].save(folder)

    corpus.build()
    pair = [corpus.host(index, lanes) for index in range(2)]
    for loader in pair:
        loader.restore(folder, step=10, allow_changes=True)
    global_rows(pair, 10)
    save_all(reversed(pair), folder)
    wanted = global_rows(pair, 3)
    assert global_rows([corpus.restored_host(index, lanes) for index in range(2)], 3) == wanted


@on_one_lane_and_two
def test_hosts_that_take_turns_on_one_machine_make_whole_saves(mixture, tmp_path, lanes):
    for start in (0, 10, 20):
        for host in range(2):
            loader = make(mixture, shard_info=ShardInfo(host, 2), lanes=lanes)
            if start:
                loader.restore(tmp_path / "saves", step=start)
            for _ in range(2):
                rows(loader, 5)
                loader.save(tmp_path / "saves")
        assert restarted(mixture, tmp_path / "saves")[0].step == start + 10


@on_one_lane_and_two
def test_a_quick_host_may_save_before_and_after_a_change(mixture, tmp_path, lanes):
    pair = hosts(mixture, 2, lanes=lanes)
    global_rows(pair, 10)
    for loader in pair:
        loader.save(tmp_path / "saves")
        loader.set_rates({"a": 1})
        loader.save(tmp_path / "saves")
    assert global_rows(restarted(mixture, tmp_path / "saves"), 3) == global_rows(pair, 3)


def test_no_clock_decides_which_save_is_the_last(mixture, tmp_path, monkeypatch):
    folder = tmp_path / "saves"
    four = hosts(mixture, 4)
    now = time.time_ns()
    for step in (10, 20, 30):
        global_rows(four, 10)
        for index, loader in enumerate(four):
            behind = 3600 * 10**9 if index == 2 and step > 10 else 0
            monkeypatch.setattr(time, "time_ns", lambda behind=behind: now - behind)
            loader.save(folder)
    for number, path in enumerate(sorted(folder.iterdir(), reverse=True)):
        os.utime(path, (number, number))
    assert [loader.step for loader in restarted(mixture, folder, 4)] == [30] * 4


@pytest.mark.parametrize("way", ["restore", "seek", "set_state", "new run"])
def test_a_run_that_went_back_is_restored_there(mixture, tmp_path, way):
    folder = tmp_path / "saves"
    pair = hosts(mixture, 2)
    start = [loader.get_state() for loader in pair]
    for _ in range(3):
        global_rows(pair, 10)
        save_all(pair, folder)

    if way == "restore":
        pair = restarted(mixture, folder, 2, {"step": 10})
    elif way == "new run":
        pair = hosts(mixture, 2)
    else:
        for loader in pair:
            if way == "seek":
                loader.seek(10)
            else:
                loader.set_state(start)
    global_rows(pair, 5)
    pair[0].save(folder)
    assert restarted(mixture, folder)[0].step == 30
    pair[1].save(folder)
    assert restarted(mixture, folder)[0].step == pair[0].step < 30


@pytest.mark.parametrize("restores", [False, True])
def test_runs_that_each_died_in_their_first_save_leave_a_fresh_start(mixture, tmp_path, restores):
    folder = tmp_path / "saves"
    for step, host in [(10, 0), (7, 0), (12, 1)]:
        pair = restarted(mixture, folder, 2, AFRESH) if restores else hosts(mixture, 2)
        global_rows(pair, step)
        pair[host].save(folder)
    assert [loader.step for loader in restarted(mixture, folder, 2, AFRESH)] == [0, 0]


@pytest.mark.parametrize("has_times", [False, True])
def test_a_step_that_two_timelines_saved_in_part_is_passed_over(mixture, tmp_path, has_times):
    folder = tmp_path / "saves"
    pair = hosts(mixture, 2)
    global_rows(pair, 10)
    save_all(pair, folder)
    for host, rates in enumerate([{"a": 1}, {"b": 1}]):
        pair = restarted(mixture, folder)
        for loader in pair:
            loader.set_rates(rates)
        global_rows(pair, 10)
        pair[host].save(folder)
    if has_times:
        name_as_format_3(folder)
    assert [loader.step for loader in restarted(mixture, folder)] == [10, 10]


def name_as_format_3(folder):
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(folder / re.sub(r"launch-\d+-\d+", f"at-{10**18 + number}", path.name))


def test_a_new_save_ranks_above_those_that_have_a_time(mixture, tmp_path):
    folder = tmp_path / "saves"
    pair = hosts(mixture, 2)
    for _ in range(3):
        global_rows(pair, 10)
        save_all(pair, folder)
    name_as_format_3(folder)
    assert restarted(mixture, folder)[0].step == 30

    pair = restarted(mixture, folder, 2, {"step": 10})
    for loader in pair:
        loader.skip(1)
    global_rows(pair, 10)
    save_all(pair, folder)
    assert global_rows(restarted(mixture, folder), 3) == global_rows(pair, 3)


@pytest.mark.slow
@on_one_lane_and_two
@pytest.mark.parametrize("before_the_crash", [(), (0,), (1,), (0, 1)])
def test_a_script_that_skips_and_saves_skips_once_however_often_it_runs(
    mixture, tmp_path, lanes, before_the_crash
):
    def script(host):
        loader = make(mixture, shard_info=ShardInfo(host, 2))
        loader.restore(folder, step=10)
        loader.set_rates({"a": 1, "b": 3})
        loader.skip(3)
        loader.save(folder)
        return loader

    folder = tmp_path / "saves"
    pair = hosts(mixture, 2, lanes=lanes)
    global_rows(pair, 10)
    save_all(pair, folder)
    for loader in pair:
        loader.set_rates({"a": 1, "b": 3})
    wanted = global_rows(pair, 8)[3:]

    for host in before_the_crash:
        script(host)
    pair = [script(host) for host in range(2)]
    assert global_rows(pair, 2) == wanted[:2]
    save_all(pair, folder)
    assert global_rows(restarted(mixture, folder), 3) == wanted[2:]
    assert global_rows(restarted(mixture, folder, 2, {"step": 10}), 5) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_after_any_kills_all_hosts_restore_the_last_whole_save(mixture, tmp_path, seed):
    draw = random.Random(seed)
    folder = tmp_path / "saves"
    lanes = draw.choice([1, 4])
    last_whole = None
    for launch in range(10):
        loaders = restarted(mixture, folder, draw.choice([2, 4]), AFRESH, lanes=lanes)
        for loader in loaders:
            state = loader.get_state()
            assert (state["step"], state["timeline"]) == (last_whole or (0, state["timeline"]))

        if draw.random() < 0.3:
            for loader in loaders:
                loader.seek(loader.step // 2)
        for loader in loaders:
            loader.set_rates({"a": 1, "b": 2 + launch})
        for is_killed in [*[False] * draw.randrange(3), True]:
            global_rows(loaders, draw.randint(1, 3))
            savers = draw.sample(loaders, len(loaders) - is_killed)
            save_all(savers, folder)
            if lanes == 1 or not is_killed:
                last_whole = savers[0].step, savers[0].get_state()["timeline"]


def test_only_a_call_that_the_save_holds_is_left_out(mixture):
    wanted = rows(make(mixture), 20)
    loader = make(mixture)
    rows(loader, 2)
    loader.skip(3)
    state = loader.get_state()
    for skips, first in [([3], 5), ([3, 3], 8), ([4], 9)]:
        loader.set_state(state)
        for steps in skips:
            loader.skip(steps)
        assert rows(loader, 2) == wanted[first : first + 2]

    loader.set_state(state)
    rows(loader, 1)
    loader.skip(3)
    assert rows(loader, 2) == wanted[9:11]

    loader.set_rates({"a": 1})
    loader.set_rates({"b": 1})
    loader.set_state(loader.get_state())
    loader.set_rates({"a": 1})
    assert shares(rows(loader, 3)) == {"a": 1}


def test_a_save_to_an_object_store_lists_only_its_own_step(mixture, store):
    folder = f"{store.roots['s3']}/saves"
    pair = restarted(mixture, folder, 2, AFRESH)
    global_rows(pair, 10)
    store.requests.clear()
    save_all(pair, folder)
    listed = {request.key for request in store.requests if request.method == "LIST"}
    assert listed == {"saves/loader-step-000000010-"}
    assert global_rows(restarted(mixture, folder), 3) == global_rows(pair, 3)


def test_missing_ok_is_only_for_a_run_that_never_finished_a_save(tmp_path):
    numbered_task("a", [4] * 400)
    pair = hosts("a", 2)
    pair[0].restore(tmp_path / "none", missing_ok=True)

    global_rows(pair, 10)
    save_all(pair, tmp_path / "whole")
    with pytest.raises(TextmixError, match=r"no save of step 11.*steps \[10\]"):
        pair[0].restore(tmp_path / "whole", step=11, missing_ok=True)

    pair[0].save(tmp_path / "half")
    make("a").restore(tmp_path / "half", missing_ok=True)  # It was killed in its first save.
    rows(pair[0], 1)
    pair[0].save(tmp_path / "half")
    with pytest.raises(TextmixError, match="none has the files of all 2 lanes"):
        make("a").restore(tmp_path / "half", missing_ok=True)

    (tmp_path / "file").touch()
    with pytest.raises(TextmixError, match="file is a file"):
        make("a").restore(tmp_path / "file", missing_ok=True)


@pytest.mark.parametrize(
    ("written", "damaged"),
    [('"step":3', '"step":4'), ('"format_version":4', '"format_version":"2"'), ("{", "")],
)
def test_a_damaged_save_is_named(tmp_path, written, damaged):
    numbered_task("a", [4] * 400)
    loader = make("a")
    rows(loader, 3)
    loader.save(tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_text(path.read_text().replace(written, damaged, 1))
    with pytest.raises(TextmixError, match=f"{path.name} is damaged"):
        loader.restore(tmp_path)


def test_a_full_disk_is_an_error_with_the_path(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    numbered_task("a", [4] * 400)
    loader = make("a")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(TextmixError, match=f"{tmp_path}/loader-step.*No space left"):
        loader.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_state_is_flat_and_survives_any_order_of_its_keys(mixture):
    def depth(value):
        parts = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth, parts), default=0) if isinstance(value, dict | list) else 0

    loader, other = make(mixture, True, lanes=2), make(mixture, True)
    rows(loader, 3)
    assert depth(saved(loader)["lanes"]) <= 6
    other.set_state(json.loads(json.dumps(loader.get_state(), sort_keys=True)))
    assert saved(other) == saved(loader)
    assert rows(other, 5) == rows(loader, 5)
