"""The report's figures, held to what a Loader really gives."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import textmix
from textmix import preprocessors
from textmix.inspection import tables
from textmix.inspection.report import inspect

LENGTHS = {"targets": 64}


def texts(count, longest, seed=0):
    return ["x" * n for n in np.random.default_rng(seed).integers(1, longest, count)]


def by_name(report):
    return {task["name"]: task for task in report["tasks"]}


def loaded(name, steps, lengths=LENGTHS, converter=None, **options):
    options |= {"sequence_length": lengths, "feature_converter": converter}
    with textmix.Loader(name, batch_size=32, **options) as loader:
        sum(1 for _ in itertools.islice(loader, steps))
        return loader.stats()


@pytest.mark.slow
@given(st.lists(st.integers(0, 40), min_size=1, max_size=30), st.integers(2, 20), st.booleans())
def test_lengths_and_cuts_are_those_of_the_examples(sizes, limit, trim_first):
    ending = preprocessors.append_eos_after_trim if trim_first else preprocessors.append_eos
    task = textmix.Task(
        "sizes",
        textmix.InMemoryDataSource({"train": [{"targets": "x" * n} for n in sizes]}),
        {"targets": textmix.Feature(textmix.ByteVocabulary())},
        [preprocessors.tokenize, ending],
    )
    report = inspect(task, sequence_length={"targets": limit}, overflow="truncate")
    found, whole = report["features"]["targets"], np.array(sizes) + 1
    assert not report["sampled"] and report["tasks"][0]["examples"] == len(sizes)
    assert found["longest"] == whole.max()
    assert found["too_long"] == pytest.approx(np.mean(whole > limit))
    assert found["tokens_cut"] == pytest.approx(1 - np.minimum(whole, limit).sum() / whole.sum())
    counts = np.bincount(np.minimum(whole - 1, 2 * limit), minlength=2 * limit + 1)
    assert found["histogram"] == pytest.approx(counts / len(sizes), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rate_unit": "tokens"},
        {"stages": {5000: {"short": 1, "late": 1}}},
        {"rate_unit": "tokens", "stages": {200_000: {"inner": 1}}},
        {"stages": {3000: {"inner": 2, "long": 1}}},
    ],
)
def test_shares_and_epochs_are_those_of_a_run(add, options):
    add("short", texts(300, 12))
    add("long", texts(500, 90))
    add("late", texts(200, 30))
    stages = {100_000: {"late": 1, "long": 1}}
    textmix.MixtureRegistry.add("inner", {"short": 1, "late": 3}, rate_unit="tokens", stages=stages)
    textmix.MixtureRegistry.add("mix", {"short": 1, "long": 2}, **options)
    report = inspect("mix", sequence_length=LENGTHS, steps=600)
    real = loaded("mix", 600)["tasks"]
    for name, task in by_name(report).items():
        assert task["epochs"] == pytest.approx(real[name]["epochs"], rel=0.05)
        for unit in ("example", "token"):
            share = real[name][f"{unit}s"] / sum(each[f"{unit}s"] for each in real.values())
            assert task[f"{unit}_share"] == pytest.approx(share, abs=0.015)


def test_each_stage_has_its_shares_however_late_it_starts(add):
    add("a", ["x"])
    add("b", ["xxxxx"])
    stages = {10**13: {"a": 1, "b": 3}}
    textmix.MixtureRegistry.add("mix", {"a": 1}, rate_unit="tokens", stages=stages)
    report = inspect("mix", sequence_length=LENGTHS)
    assert by_name(report)["b"]["stage_shares"] == pytest.approx([0, 0.5])
    assert "100.0%, then 50.0%" in tables.as_text(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kind, lengths, strategies",
    [
        ("lm", textmix.LMFeatureConverter, LENGTHS, ["best_fit", "in_order", "concat", "none"]),
        ("enc_dec", textmix.EncDecFeatureConverter, {"inputs": 48, **LENGTHS}, None),
        ("prefix_lm", textmix.PrefixLMFeatureConverter, {"inputs": 48, **LENGTHS}, None),
    ],
)
def test_padding_and_steps_an_epoch_are_those_of_a_run(add, name, kind, lengths, strategies):
    features = [texts(1500, 50, seed) for seed in range(len(lengths))]
    add("task", [dict(zip(lengths, each, strict=True)) for each in zip(*features, strict=True)])
    report = inspect("task", sequence_length=lengths, feature_converter=name)
    found = {each["strategy"]: each["padding"] for each in report["padding"]}
    assert list(found) == (strategies or ["best_fit", "in_order", "none"])
    for strategy, padding in found.items():
        converter = kind(pack=strategy != "none" and textmix.Packing(strategy))
        real = loaded("task", 200, lengths, converter)["padding"]
        assert padding == pytest.approx(real, abs=0.015)
    steps = loaded("task", None, lengths, kind(), num_epochs=1)["step"]
    assert report["steps_per_epoch"] == pytest.approx(steps, abs=1)


def test_a_sample_of_sorted_data_is_fair_and_marked(add):
    def short_ones(dataset):
        return preprocessors.filter_by_length(dataset, max_length={"targets": 30})

    steps = [preprocessors.tokenize, short_ones, preprocessors.append_eos]
    add("sorted", ["x" * (1 + n // 200) for n in range(8000)], steps)
    report = inspect("sorted", sequence_length=LENGTHS, sample_size=1000)
    task = report["tasks"][0]
    assert task["sampled"] and task["dropped"] == pytest.approx(0.25, abs=0.04)
    assert task["examples"] == pytest.approx(6000, rel=0.05)
    assert task["mean_tokens"] == pytest.approx(16.5, rel=0.05)
    assert f"from a sample of {task['sample_size']} examples" in tables.as_text(report)
    assert tables.tasks_table(report)[1][1:5] == [
        f"~{task['examples']:,}",
        *["100.0%"] * 2,
        "~0.0%",
    ]


def test_a_sample_grows_where_a_filter_keeps_little(add):
    def rare(dataset):
        return dataset.filter(lambda example: example["targets"] == "rare")

    add("rare", ["rare", *["common"] * 999], [rare, preprocessors.tokenize_and_append_eos])
    report = inspect("rare", sequence_length=LENGTHS, sample_size=20)
    assert report["tasks"][0]["examples"] == 1
    assert [each["kind"] for each in report["warnings"]] == ["dropped"]


@pytest.mark.slow
def test_a_step_on_a_real_dataset_is_counted_and_never_guessed(add):
    steps = [preprocessors.tokenize, preprocessors.append_eos_after_trim]
    add("taken", ["x" * 127] * 3000, [*steps, lambda dataset: dataset.take(700)])
    add("endless", ["x"] * 5000, [lambda dataset: dataset.repeat(), *steps])
    taken = inspect("taken", sequence_length=LENGTHS, sample_size=100, overflow="truncate")[
        "tasks"
    ][0]
    assert (taken["examples"], taken["tokens_cut"]) == (700, pytest.approx(0.5))
    report = inspect("endless", sequence_length=LENGTHS, sample_size=100, steps=10)
    assert report["tasks"][0]["epochs"] is report["steps_per_epoch"] is None
    assert "Only a whole pass could count the examples of endless" in tables.as_text(report)


def test_a_cache_gives_the_figures_of_its_source(add, tmp_path):
    steps = [preprocessors.tokenize, textmix.CacheDatasetPlaceholder(), preprocessors.append_eos]
    for name, longest in [("a", 20), ("b", 100)]:
        add(name, texts(200, longest), steps)
        textmix.cache_task(name, tmp_path / "cache")
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    textmix.MixtureRegistry.add("mix", ["a", "b"], 1)
    plain, cached = (inspect("mix", sequence_length=LENGTHS, use_cached=c) for c in (False, True))
    for key in ("examples", "token_share", "tokens_cut", "features"):
        assert by_name(cached)["b"][key] == by_name(plain)["b"][key]
    assert [step["step"] for step in cached["tasks"][0]["steps"]] == ["cache", "append_eos", "trim"]
    sampled = inspect("mix", sequence_length=LENGTHS, use_cached=True, sample_size=50)
    assert (sampled["sample_size"], sampled["tasks"][0]["examples"]) == (100, 200)


@pytest.mark.slow
def test_a_pretraining_objective_is_measured_after_it_joins_documents(add):
    feature = textmix.Feature(textmix.ByteVocabulary())
    steps = [preprocessors.tokenize, preprocessors.prefix_lm, preprocessors.append_eos_after_trim]
    examples = [{"targets": "x" * (1 + n % 90)} for n in range(3000)]
    task = add("documents", examples, steps, dict.fromkeys(["inputs", "targets"], feature))
    lengths = {"inputs": 32, "targets": 32}
    found = inspect("documents", sequence_length=lengths, sample_size=1000)["tasks"][0]
    real = sum(1 for _ in task.get_dataset(lengths, seed=0))
    assert found["examples"] == pytest.approx(real, rel=0.06)


def test_padding_that_examples_bring_takes_no_room(add):
    feature = textmix.Feature(textmix.PassThroughVocabulary(9), False, dtype=tf.int64)
    add("padded", [{"targets": [5, 6, 0, 0]}] * 8, [], {"targets": feature})
    best = inspect("padded", sequence_length={"targets": 4})["padding"][0]
    assert (best["padding"], best["examples_per_row"]) == (0, 2)


def test_a_task_with_its_own_get_dataset_is_read_through_it(add):
    class Doubled(textmix.Task):
        def get_dataset(self, *args, **kwargs):
            return super().get_dataset(*args, **kwargs).repeat(2)

    plain = add("plain", ["abc", "de"])
    task = Doubled("doubled", plain.source, plain.output_features, plain.preprocessors)
    found = inspect(task, sequence_length=LENGTHS)["tasks"][0]
    assert (found["examples"], found["mean_tokens"]) == (4, 3.5)
