"""Holds this code to the API, the states and the caches of the released commit 83889a6.

A failure here is a break for users: mend the code, and leave the fixtures as they are. Nothing here
fixes the order of a new run, only that of a run which continues from a released state.
"""

import importlib
import itertools
import json
import shutil

import pytest
import tensorflow as tf

import textmix
from tests.released import cases, data, surface
from tests.released.data import FOLDER


def expected(kind, name):
    return json.loads((FOLDER / "expected" / kind / f"{name}.json").read_bytes())


def digests(batches, count):
    return list(map(cases.digest, itertools.islice(batches, count)))


def assert_holds(found, wanted):
    """Compares statistics, to which later code may add keys."""
    for key, value in wanted.items():
        if isinstance(value, dict):
            assert_holds(found[key], value)
        else:
            assert found[key] == pytest.approx(value), key


def skip_without_extras(name):
    if "array_record" in name:
        pytest.importorskip("array_record")
    if "huggingface" in name:
        pytest.importorskip("datasets" if name.startswith("source") else "tokenizers")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    data.write_large(folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def copied_caches(tmp_path_factory):
    return shutil.copytree(FOLDER / "caches", tmp_path_factory.mktemp("released") / "caches")


@pytest.fixture(autouse=True)
def caches(clean_slate, copied_caches):
    textmix.set_global_cache_dirs([str(copied_caches)])
    return copied_caches


# These read through `tf.data`, and take about half a minute each.
SLOW = ("source_subclass", "source_fewshot", "step_own_skip")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in cases.RUNS],
)
def test_a_released_state_continues_seeks_and_saves_again(name, large):
    skip_without_extras(name)
    run = cases.RUNS[name]
    provider, options = run.arguments(large)
    options["shard_info"] = textmix.ShardInfo(run.hosts - 1, run.hosts)
    wanted = expected("runs", name)[str(run.hosts - 1)]
    batches = wanted["batches"]

    with textmix.Loader(provider, **options) as loader:
        loader.restore(FOLDER / "states" / name)
        assert loader.step == run.step
        assert_holds(loader.stats(), wanted["stats"])
        assert digests(loader, 1) == batches[run.step : run.step + 1]
        again = json.dumps(loader.get_state())
        assert digests(loader, run.count - 1) == batches[run.step + 1 :]
        assert_holds(loader.stats(), wanted["last_stats"])

    with textmix.Loader(provider, **options) as loader:
        loader.set_state(json.loads(again))
        assert digests(loader, 1) == batches[run.step + 1 : run.step + 2]
        loader.seek(len(batches) - 1)
        assert digests(loader, 1) == batches[-1:]
        loader.seek(1)  # Before the save, so the released order is made again from its start.
        assert digests(loader, 2) == batches[1:3]


@pytest.mark.parametrize("name", [name for name, run in cases.RUNS.items() if run.hosts > 1])
def test_released_states_of_several_hosts_continue_on_one_and_back(name, large, tmp_path):
    run, wanted = cases.RUNS[name], expected("runs", name)
    provider, options = run.arguments(large)
    saves = shutil.copytree(FOLDER / "states" / name, tmp_path / "saves")
    with textmix.Loader(provider, **options) as loader:
        loader.restore(saves)
        found = digests(loader, 1)
        loader.save(saves)
        assert found + digests(loader, run.count - 1) == wanted["all"]["batches"][run.step :]
    with textmix.Loader(provider, shard_info=textmix.ShardInfo(0, run.hosts), **options) as loader:
        loader.restore(saves, step=run.step + 1)
        assert digests(loader, run.count - 1) == wanted["0"]["batches"][run.step + 1 :]


def test_a_released_state_of_other_settings_is_refused(large):
    provider, options = cases.RUNS["source_text"].arguments(large)
    with (
        textmix.Loader(provider, **options | {"seed": 4}) as loader,
        pytest.raises(textmix.TextmixError, match="seed"),
    ):
        loader.restore(FOLDER / "states/source_text")


@pytest.mark.parametrize("name", cases.CHECKPOINTS)
def test_a_released_checkpoint_of_an_iterator_continues(name, large):
    iterator, wanted = cases.iterator(name, large), expected("checkpoints", name)["batches"]
    tf.train.Checkpoint(data=iterator).read(str(FOLDER / "checkpoints" / name)).assert_consumed()
    assert digests(iterator, len(wanted)) == wanted


@pytest.mark.parametrize("name", cases.CACHES)
def test_a_released_cache_is_fresh_and_gives_its_examples(name, caches):
    skip_without_extras(name)
    task, wanted = cases.CACHES[name](), expected("caches", name)
    assert cases.cached_examples(task) == wanted["examples"]
    assert_holds(task.get_cached_stats(), wanted["stats"])
    textmix.cache_task(task, str(caches), base_seed=7)
    manifest = f"{name}/manifest.json"
    assert (caches / manifest).read_bytes() == (FOLDER / "caches" / manifest).read_bytes()


@pytest.mark.parametrize(
    ("size", "features", "before"),
    [
        ("medium", cases.ONE, cases.TOKENS),
        ("small", {"targets": textmix.Feature(textmix.ByteVocabulary())}, cases.TOKENS),
        ("small", cases.ONE, [cases.TARGETS, textmix.preprocessors.tokenize_and_append_eos]),
    ],
    ids=["source", "vocabulary", "step"],
)
def test_a_released_cache_of_a_changed_task_is_stale(size, features, before):
    task = cases.task("source_text", cases.SOURCES["text"](cases.DATA / size), features, before)
    with pytest.raises(textmix.TextmixError, match="stale"):
        cases.cached_examples(task)


@pytest.mark.parametrize("module", surface.MODULES)
def test_every_released_name_takes_its_released_arguments(module):
    imported, broken = importlib.import_module(module), {}
    for name, old in expected("api", module).items():
        value = imported
        try:
            for part in name.split("."):
                value = getattr(value, part)
        except AttributeError:
            broken[name] = "is gone"
            continue
        if old is not None:
            new = surface.parameters(value)
            if not surface.accepts_the_same_calls(old, new):
                broken[name] = f"took {old} and takes {new}"
    assert not broken
