import functools
import itertools
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import textmix
from tests.engine.test_plans import function_source, twice
from tests.fixtures import formats
from tests.helpers import feature, range_task, text_task, token_task
from textmix import Loader, Packing, ShardInfo, TextmixError
from textmix.core import streams

LINES = [f"line {number} of text" for number in range(60)]
not_short = functools.partial(textmix.preprocessors.filter_by_length, min_length={"targets": 4})


@textmix.map_over_dataset(num_seeds=1, batched=True)
def crop(batch, seed):
    kept = tf.ragged.range(tf.minimum(batch["targets"].row_lengths(), seed[:, 0] % 12))
    return {"targets": tf.gather(batch["targets"], kept, batch_dims=1)}


def make_mixture(folder):
    a = text_task("a", folder / "a.txt", after=[crop, not_short])
    b = text_task("b", folder / "a.txt", after=[twice, crop])
    c = text_task("c", folder / "c.txt")
    return textmix.Mixture("m", {a: 3, b: 1, c: 0.5}, stages={300: {a: 1, b: 0.01, c: 0.01}})


@pytest.fixture
def mixture(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(LINES))
    (tmp_path / "c.txt").write_text("tiny\ntask")
    found = make_mixture(tmp_path)
    for task in found.tasks:
        textmix.cache_task(task, tmp_path / "cache")
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    return found


def loader(name, strategy="best_fit", **options):
    converter = textmix.LMFeatureConverter(pack=Packing(strategy, window=40))
    defaults = {"sequence_length": {"targets": 24}, "batch_size": 8, "feature_converter": converter}
    return Loader(name, **defaults | options)


def tokens(batches, count=None):
    return [batch["decoder_target_tokens"].tolist() for batch in itertools.islice(batches, count)]


def hosts(name, count, **options):
    return [loader(name, shard_info=ShardInfo(index, count), **options) for index in range(count)]


def global_tokens(loaders, count=None):
    steps = zip(*(tokens(each, count) for each in loaders), strict=True)
    return [[row for part in step for row in part] for step in steps]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use_cached", "strategy"), [(False, "best_fit"), (True, "in_order"), (False, "concat")]
)
def test_a_restore_at_every_step_of_three_epochs_continues_exactly(mixture, use_cached, strategy):
    options = {"num_epochs": 3, "use_cached": use_cached, "strategy": strategy, "batch_size": 16}
    first, second, states, wanted = loader(mixture, **options), loader(mixture, **options), [], []
    while states.append(first.get_state()) or (batch := tokens(first, 1)):
        wanted += batch
    assert len(wanted) > 5
    for step, state in enumerate(states):
        second.set_state(json.loads(json.dumps(state)))
        assert (second.step, tokens(second)) == (step, wanted[step:])
        assert second.stats() == first.stats()


@pytest.mark.slow
def test_a_state_does_not_depend_on_the_block_size(mixture, monkeypatch):
    first = loader(mixture)
    tokens(first, 30)
    state, wanted = first.get_state(), tokens(first, 10)
    first.close()
    monkeypatch.setattr(streams, "BLOCK_ROWS", 37)
    (second := loader(mixture)).set_state(state)
    assert tokens(second, 10) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("use_cached", [False, True])
def test_a_save_on_four_hosts_continues_on_two(mixture, tmp_path, use_cached):
    options = {"lanes": 4, "use_cached": use_cached}
    wanted = tokens(loader(mixture, **options), 12)
    four, two = hosts(mixture, 4, **options), hosts(mixture, 2, **options)
    assert global_tokens(four, 5) == wanted[:5]
    for each in four:
        each.save(tmp_path / "saves")
    global_tokens(four, 2)
    for each in four[1:]:  # The first host misses this save.
        each.save(tmp_path / "saves")
    for each in two:
        each.restore(tmp_path / "saves")
    assert global_tokens(two, 7) == wanted[5:]
    two[0].set_state([each.get_state() for each in four])
    assert tokens(two[0], 1) == [wanted[7][:4]]
    with pytest.raises(TextmixError, match=r"lanes \[1\], which the state lacks"):
        two[0].set_state(four[0].get_state())


def test_restore_takes_the_last_save_or_a_chosen_step(tmp_path):
    each = loader(range_task("t", 2, 50))
    with pytest.raises(FileNotFoundError, match="missing_ok"):
        each.restore(tmp_path)
    each.restore(tmp_path, missing_ok=True)
    for step in (9, 4):
        each.seek(step)
        each.save(tmp_path)
    for step, wanted in [(9, 9), (None, 4)]:
        each.restore(tmp_path, step=step)
        assert each.step == wanted


def test_counts_that_do_not_fit_list_those_that_do():
    range_task("t", 2, 5)
    with pytest.raises(TextmixError, match=r"host counts that fit are \[1, 2, 4, 8\]"):
        loader("t", lanes=4, shard_info=ShardInfo(0, 3))
    with pytest.raises(TextmixError, match=r"multiples of 6, such as \[6, 12\]"):
        loader("t", lanes=3, shard_info=ShardInfo(0, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"lanes": 2}, "lanes was 1 and is now 2"),
        ({"sequence_length": {"targets": 8}}, "sequence_length was"),
        ({"strategy": "concat"}, "feature_converter was"),
        ({"name": "a"}, "name was 'm' and is now 'a'"),
    ],
)
def test_a_state_of_other_settings_is_refused(mixture, change, message):
    with pytest.raises(TextmixError, match=message):
        loader(**{"name": mixture} | change).set_state(loader(mixture).get_state())


def test_a_state_of_other_data_rates_or_steps_is_refused(tmp_path):
    def make(line="ab", rate=1, after=()):
        tasks = {text_task("a", tmp_path / "a.txt", [line], after=after): rate}
        return loader(textmix.Mixture("m", tasks | {text_task("b", tmp_path / "a.txt"): 1}))

    state = make().get_state()
    for change, message in [({"line": "ba"}, "data of a"), ({"rate": 2}, "rates of m")]:
        with pytest.raises(TextmixError, match=message):
            make(**change).set_state(state)
    with pytest.raises(TextmixError, match="preprocessors of a changed"):
        make(after=[not_short]).set_state(state)
    make(after=[not_short]).set_state(state, ignore=["preprocessors"])


@pytest.mark.parametrize(("kind", "message"), [("generator", "generator"), ("unseeded", "seed")])
def test_a_source_that_cannot_be_saved_says_so_at_once(kind, message):
    with pytest.raises(TextmixError, match=f"could not resume.*Task 't'.*{message}"):
        loader(range_task("t", 2, 1).replace(source=function_source(kind)))


@pytest.mark.slow
def test_a_long_dataset_of_a_users_function_resumes_from_a_snapshot():
    def dataset_fn(split, shuffle_files, seed=None):
        numbers = tf.data.Dataset.range(2, 60_000).shuffle(100, seed=seed)
        return numbers.map(lambda number: {"targets": tf.cast([number], tf.int32)})

    task = range_task("t", 2, 1).replace(source=textmix.FunctionDataSource(dataset_fn, ["train"]))
    first, second = loader(task), loader(task)
    first.seek(200)
    second.set_state(first.get_state())
    assert len(json.dumps(first.get_state())) > 2000
    assert tokens(second, 150) == tokens(first, 150)


@pytest.mark.parametrize("collective", [False, True])
def test_every_host_makes_as_many_steps_and_no_example_is_lost(collective):
    range_task("t", 2, 5)
    options = {"batch_size": 4, "num_epochs": 1, "sequence_length": {"targets": 1}}
    options["feature_converter"] = textmix.LMFeatureConverter(pack=False)
    found = []
    for index in range(2):
        agreed = iter([True, True, False])
        options["any_host"] = (lambda _, agreed=agreed: next(agreed)) if collective else None
        found.append(list(loader("t", shard_info=ShardInfo(index, 2), **options)))
    assert list(map(len, found)) == [2, 2]
    batches = [batch for host in found for batch in host]
    assert sorted(np.ravel(tokens(batches))) == [0, 0, 0, 2, 3, 4, 5, 6]
    assert sum(batch["decoder_loss_weights"].sum() for batch in batches) == 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m", "c"])
@pytest.mark.parametrize("use_cached", [False, True])
def test_seek_goes_forwards_and_back(mixture, name, use_cached):
    provider = mixture if name == "m" else name
    unbroken, each = (loader(provider, use_cached=use_cached, lanes=2) for _ in range(2))
    wanted = tokens(unbroken, 40)
    for step in (25, 3, 0, 38):
        each.seek(step)
        assert tokens(each, 2) == wanted[step : step + 2]
    assert each.stats() == unbroken.stats()


def test_seeking_past_the_end_is_an_error():
    with pytest.raises(TextmixError, match="ends after 1 steps"):
        loader(range_task("t", 2, 5), num_epochs=1).seek(2)


def test_stats_count_exactly_what_the_batches_held():
    def drop(dataset):
        return dataset.filter(lambda example: example["targets"][0] != 9)

    token_task("t", [[2] * 6, [9], [3] * 2, [4], [9]], [drop])
    converter = textmix.LMFeatureConverter(pack=False)
    options = {"sequence_length": {"targets": 4}, "batch_size": 2, "feature_converter": converter}
    with loader("t", shuffle=False, num_epochs=1, **options) as each:
        next(each)
        assert each.stats()["padding"] == 0.25
        assert each.stats()["tasks"]["t"]["epochs"] == 0.6
        list(each)
    assert each.stats() == {
        "step": 2,
        "padding": 9 / 16,
        "tasks": {
            "t": {
                "examples": 3,
                "tokens": 7,
                "epochs": 1.0,
                "max_epochs": 1.0,
                "tokens_cut": 2,
                "examples_split_off": 0,
                "examples_without_loss": 0,
                "examples_dropped": 2,
                "dropped_by_reason": {"filtered": 2, "malformed": 0, "overlong": 0, "excluded": 0},
            }
        },
    }
    with pytest.raises(TextmixError, match="closed"):
        next(each)


@pytest.mark.parametrize("use_cached", [False, True])
@pytest.mark.parametrize(("version", "step"), [(1, 1500), (2, 150)])
def test_a_state_of_an_earlier_format_goes_on_from_its_step_and_not_before(
    version, step, use_cached
):
    textmix.set_global_cache_dirs([formats.FOLDER / f"cache_v{version}"])
    folder = formats.FOLDER / f"state_v{version}" / ("cached" if use_cached else "on_the_fly")
    migrated = formats.loader(formats.register(), use_cached)
    migrated.restore(folder)
    before = migrated.stats()["tasks"]
    batches = tokens(migrated, 40)

    after = migrated.stats()["tasks"]
    added = {name: after[name]["examples"] - before[name]["examples"] for name in after}
    share = {1: 1 / 3, 2: 3 / 4}[version]  # The run of format 2 has called set_rates.
    assert added["crops"] / sum(added.values()) == pytest.approx(share, abs=0.05)

    migrated.seek(step)
    assert tokens(migrated, 40) == batches
    for call in (migrated.seek, migrated.explain):
        with pytest.raises(TextmixError, match=f"earlier textmix made the steps before {step}"):
            call(step - 1)


@pytest.mark.parametrize("name", ["on_the_fly", "cached"])
def test_a_stored_state_of_format_3_gives_its_next_batches(name):
    textmix.set_global_cache_dirs([formats.FOLDER / "cache_v2"])
    restored = formats.loader(formats.register(), use_cached=name == "cached")
    restored.restore(formats.FOLDER / "state_v3" / name)
    wanted = json.loads((formats.FOLDER / f"state_v3/{name}.json").read_text())
    assert tokens(restored, 10) == wanted

    restored.seek(0)
    assert tokens(restored, 160)[150:] == wanted


# Importing TensorFlow takes seconds, so one process imports it, and forks a host for each request.
HOST_SERVER = """
import json, os, pathlib, signal, sys, threading, time
from tests.loader.test_loader import ShardInfo, loader, make_mixture, tokens

def host(index, count, start, last, delay):
    each = loader(make_mixture(pathlib.Path()), lanes=4, shard_info=ShardInfo(index, count))
    each.restore("saves", step=start, missing_ok=not start)
    with open(f"batches-{os.getpid()}.jsonl", "w", buffering=1) as log:
        while True:
            if each.step == last:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
            print(json.dumps([each.step, index, count, *tokens(each, 1)]), file=log)
            each.save("saves")

for line in sys.stdin:
    children = [os.fork() or host(*job) for job in json.loads(line)]
    print([os.waitpid(child, 0)[1] for child in children], flush=True)
"""


@pytest.mark.slow
def test_hosts_killed_at_random_and_restarted_on_other_counts_miss_no_batch(mixture, tmp_path):
    draw, probe = random.Random(0), loader(mixture, lanes=4)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOST_SERVER], cwd=tmp_path, **pipes) as server:
        for count in [2, 4, 1, 2, 1]:
            start = probe.step
            jobs = [
                [i, count, start, start + draw.randint(2, 9), draw.random() / 300]
                for i in range(count)
            ]
            print(json.dumps(jobs), file=server.stdin, flush=True)
            assert json.loads(server.stdout.readline()) == [9] * count
            probe.restore(tmp_path / "saves")
            assert probe.step >= start + 2
    logs = [path.read_text().split("\n")[:-1] for path in tmp_path.glob("batches-*")]
    logged = [json.loads(line) for log in logs for line in log]
    wanted = tokens(loader(mixture, lanes=4), max(logged)[0] + 1)
    covered = np.zeros((len(wanted), 8), bool)
    for step, index, count, rows in logged:
        own = slice(index * 8 // count, (index + 1) * 8 // count)
        assert rows == wanted[step][own]
        covered[step, own] = True
    assert covered[: probe.step].all()


def test_a_subclasses_own_dataset_still_knows_its_data():
    class Shifted(textmix.Task):
        def get_dataset(self, *args, **kwargs):
            return super().get_dataset(*args, **kwargs).map(lambda x: {"targets": x["targets"] + 1})

    def make(count):
        source = textmix.InMemoryDataSource({"train": [{"targets": [2]}] * count})
        return loader(Shifted("t", source, {"targets": feature()}), num_epochs=1)

    next(first := make(50))
    assert first.stats()["tasks"]["t"]["epochs"] is None
    make(50).set_state(first.get_state())
    with pytest.raises(TextmixError, match="data of t changed"):
        make(70).set_state(first.get_state())
