import functools

import numpy as np
import pytest
import tensorflow as tf

import textmix
from tests.helpers import BYTES, feature, firsts, range_task, read, text_task, texts, token_task
from textmix import ShardInfo, TaskRegistry, TextmixError, get_dataset, preprocessors


def text_source(*lines):
    return textmix.InMemoryDataSource({"train": [{"targets": line} for line in lines]})


def test_by_default_every_example_comes_once_in_order():
    steps = [preprocessors.tokenize, preprocessors.append_eos]
    TaskRegistry.add("t", text_source("a", "bc"), {"targets": textmix.Feature(BYTES)}, steps)
    assert read(get_dataset("t")) == [
        {"targets": [100, 1], "targets_pretokenized": b"a"},
        {"targets": [101, 102, 1], "targets_pretokenized": b"bc"},
    ]


def test_eos_survives_trimming_only_after_trim():
    features = {"targets": textmix.Feature(BYTES)}
    for step, wanted in [
        (preprocessors.append_eos, [100, 101]),
        (preprocessors.append_eos_after_trim, [100, 1]),
    ]:
        task = textmix.Task("t", text_source("abc"), features, [preprocessors.tokenize, step])
        assert read(task.get_dataset({"targets": 2}))[0]["targets"] == wanted


def test_a_mistyped_length_suggests_the_feature():
    range_task("t", 2, 3)
    with pytest.raises(TextmixError, match=r"Task 't'.*'target'.*Did you mean 'targets'"):
        get_dataset("t", sequence_length={"target": 2})


def test_missing_eos_gives_one_warning_that_names_the_step(caplog):
    features = {"targets": textmix.Feature(BYTES)}
    TaskRegistry.add("t", text_source(*"abc"), features, [preprocessors.tokenize])
    read(get_dataset("t", num_epochs=3))
    assert caplog.text.count("append_eos_after_trim") == 1


def test_a_users_own_eos_step_gives_no_warning(caplog):
    def end(dataset):
        return dataset.map(lambda x: {"targets": tf.concat([x["targets"], [1]], 0)})

    features = {"targets": textmix.Feature(BYTES)}
    TaskRegistry.add("t", text_source("a"), features, [preprocessors.tokenize, end])
    assert read(get_dataset("t")) == [{"targets": [100, 1]}]
    assert "EOS" not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"other": x["targets"]}, "'targets' is missing: step 'spoil' dropped it"),
        (lambda x: {"targets": tf.cast(x["targets"], tf.int64)}, "step 'spoil' gives int64"),
        (lambda x: {"targets": x["targets"][None]}, "step 'spoil' gives int32 of rank 2"),
        (lambda x: x["nothing"], "step 'spoil' failed"),
    ],
)
def test_a_wrong_feature_names_the_step_at_fault(change, message):
    def spoil(dataset):
        return dataset.map(change)

    range_task("t", 2, 3, preprocessors=[spoil, preprocessors.append_eos])
    with pytest.raises(TextmixError, match=f"(?s)Task 't', split 'train': .*{message}"):
        get_dataset("t")


def test_a_step_that_fails_on_an_example_names_its_file_and_line(tmp_path):
    @textmix.map_over_dataset
    def parse(example):
        left, right = tf.io.decode_csv(example["text"], ["", ""], field_delim="\t")
        return {"targets": left + right}

    text_task("t", tmp_path / "a.tsv", ["a\tb", "c\td", "no tab", "e\tf"], before=[parse])
    with pytest.raises(tf.errors.OpError, match=r"Task 't'.*a.tsv, line 3: step 'parse' failed"):
        read(get_dataset("t"))


@pytest.mark.parametrize("name", ["en-de", "c4:v2.1"])
def test_ordinary_names_are_accepted(name):
    assert textmix.get_mixture_or_task(range_task(name, 2, 1).name).name == name


@pytest.mark.parametrize("name", ["a:..:b", "../x", "a\n", "", "a:", None])
def test_names_that_could_leave_a_folder_are_refused(name):
    with pytest.raises(TextmixError, match="cannot name a task"):
        range_task(name, 2, 1)


def test_unknown_names_and_splits_offer_the_nearest():
    range_task("reviews", 2, 1)
    with pytest.raises(TextmixError, match="Did you mean 'reviews'"):
        get_dataset("review")
    with pytest.raises(TextmixError, match="Did you mean 'train'"):
        get_dataset("reviews", "trian")
    with pytest.raises(TextmixError, match="A task named 'reviews' is already registered"):
        textmix.MixtureRegistry.add("reviews", [("reviews", 1)])


def test_each_shuffled_epoch_is_a_new_permutation():
    range_task("t", 2, 4)
    epochs = np.reshape(firsts(get_dataset("t", shuffle=True, num_epochs=12)), (12, 4)).tolist()
    assert all(sorted(epoch) == [2, 3, 4, 5] for epoch in epochs)
    assert len(set(map(tuple, epochs))) > 5


@textmix.map_over_dataset(num_seeds=1)
def draw(example, seed):
    return {"targets": tf.random.stateless_uniform([1], seed, 0, 1 << 30, tf.int32)}


def test_tasks_shards_epochs_and_steps_draw_independently():
    for name in "ab":
        range_task(name, 2, 20, preprocessors=[draw])
    datasets = [
        get_dataset(n, num_epochs=2, shard_info=ShardInfo(i, 2)) for n in "ab" for i in (0, 1)
    ]
    draws = [value for dataset in datasets for value in firsts(dataset)]
    assert len(set(draws)) == len(draws) == 80
    assert firsts(get_dataset("a")) == firsts(get_dataset("a")) != firsts(get_dataset("a", seed=1))


def test_two_tasks_under_one_seed_have_independent_orders():
    orders = [firsts(get_dataset(range_task(name, 2, 50), shuffle=True)) for name in "ab"]
    assert orders[0] != orders[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        (lambda ds: ds.take(3), [2, 3, 4]),
        (lambda ds: ds.skip(298), [300, 301]),
        (lambda ds: ds.filter(lambda x: x["targets"][0] < 4), [2, 3]),
        (lambda ds: ds.take(2).flat_map(lambda x: ds.from_tensors(x).repeat(2)), [2, 2, 3, 3]),
        (lambda ds: ds.batch(150).map(lambda x: {"targets": x["targets"][:, 0]}), [2, 152]),
    ],
)
def test_any_dataset_function_keeps_its_meaning_in_each_epoch(step, wanted):
    range_task("t", 2, 300, preprocessors=[step])
    assert firsts(get_dataset("t", num_epochs=2)) == wanted * 2
    assert sorted(firsts(get_dataset("t", shuffle=True))) == wanted


def test_a_preprocessor_receives_the_arguments_that_it_names():
    seen = []

    def look(dataset, sequence_length, output_features, extra):
        seen.append((sequence_length, list(output_features), extra))
        return dataset

    range_task("t", 2, 1, preprocessors=[functools.partial(look, extra=5)])
    get_dataset("t", sequence_length={"targets": 3})
    assert seen == [({"targets": 3}, ["targets"], 5)]


def test_an_endless_task_whose_filter_drops_everything_is_an_error():
    range_task("t", 2, 50, preprocessors=[lambda ds: ds.filter(lambda x: x["targets"][0] < 0)])
    assert read(get_dataset("t")) == []
    with pytest.raises(tf.errors.OpError, match=r"Task 't'.*every example is dropped"):
        read(get_dataset("t", num_epochs=None), 1)


@pytest.mark.slow
def test_a_subclass_can_replace_get_dataset_or_the_steps():
    def plus(dataset, amount):
        return dataset.map(lambda x: {"targets": x["targets"] + amount})

    class Outer(textmix.Task):
        def get_dataset(self, *args, **kwargs):
            return plus(super().get_dataset(*args, **kwargs), 100)

    class Inner(textmix.Task):
        def preprocess_postcache(self, dataset, sequence_length, seed=None):
            return plus(super().preprocess_postcache(dataset, sequence_length, seed), 200)

    source = textmix.InMemoryDataSource({"train": [{"targets": [2]}]})
    for kind in (Outer, Inner):
        TaskRegistry.add(kind.__name__, source, {"targets": feature()}, task_cls=kind)
    textmix.MixtureRegistry.add("m", ["Outer", "Inner"], 1)
    assert sorted(firsts(get_dataset("m"))) == [102, 202]


def test_replace_leaves_the_original_alone():
    task = token_task("t", [[5]])
    other = task.replace(name="u", source=textmix.InMemoryDataSource({"train": [{"targets": [6]}]}))
    assert (firsts(get_dataset(task)), firsts(get_dataset(other))) == ([5], [6])
    with pytest.raises(TextmixError, match="Did you mean 'source'"):
        task.replace(sources=None)


def test_registering_touches_no_file_and_later_files_are_seen(tmp_path):
    text_task("t", tmp_path / "*.txt", vocabulary=textmix.SentencePieceVocabulary("missing.model"))
    text_task("t", tmp_path / "*.txt")
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
        assert texts(get_dataset("t"))[-1] == name


def test_a_step_that_takes_lengths_cannot_precede_the_cache():
    steps = [preprocessors.append_eos_after_trim, textmix.CacheDatasetPlaceholder()]
    with pytest.raises(TextmixError, match="Move it after"):
        range_task("t", 2, 1, preprocessors=steps)


@pytest.mark.parametrize(
    "options",
    [{"num_epochs": 0}, {"seed": "a"}, {"sequence_length": "5"}, {"shard_info": (0, 2)}],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(TextmixError, match=next(iter(options))):
        get_dataset(range_task("t", 2, 1), **options)
