import functools

import pytest
import tensorflow as tf

import textmix
from tests.helpers import BYTES, range_task, text_task
from textmix import TextmixError, mixing_rate_num_characters, mixing_rate_num_examples, unimax_rates


def test_files_are_counted_with_no_declared_sizes(tmp_path):
    tasks = [text_task(f"t{n}", tmp_path / f"{n}.txt", range(n)) for n in (30, 10)]
    mixture = textmix.Mixture("m", tasks, mixing_rate_num_examples)
    assert [mixture.get_rate(task) / mixture.total_rate for task in tasks] == [0.75, 0.25]
    assert mixing_rate_num_examples(mixture) == 40


def test_the_count_is_scaled_then_capped_then_tempered():
    rate = functools.partial(mixing_rate_num_examples, range_task("t", 2, 50), temperature=2)
    assert (rate(scale=2), rate(scale=2, maximum=64)) == (10, 8)


def test_with_no_fallback_an_uncached_task_is_an_error(tmp_path):
    task = text_task("t", tmp_path / "a.txt", "ab")
    with pytest.raises(TextmixError, match="Task 't' has no cache"):
        mixing_rate_num_examples(task, fallback_to_num_input_examples=False)


def test_characters_are_code_points(tmp_path):
    task = text_task("t", tmp_path / "a.txt", ["héé 日本"])
    assert mixing_rate_num_characters(task) == 6
    assert mixing_rate_num_characters(task, char_count_name="targets_chars") == 6
    with pytest.raises(TextmixError, match="Did you mean 'targets_chars'"):
        mixing_rate_num_characters(task, char_count_name="target_chars")


def test_without_a_text_feature_all_output_features_count():
    source = textmix.InMemoryDataSource(
        {"train": [{"inputs": "ab", "targets": "cde", "id": "xyz"}]}
    )
    features = dict.fromkeys(["inputs", "targets"], textmix.Feature(BYTES))
    steps = [textmix.preprocessors.tokenize, textmix.preprocessors.append_eos_after_trim]
    assert mixing_rate_num_characters(textmix.Task("t", source, features, steps)) == 5


def test_a_scan_is_remembered_until_the_data_or_the_task_changes(tmp_path):
    path, log = tmp_path / "a.txt", tmp_path / "log"

    def note(line):
        with open(log, "a") as out:
            out.write(".")
        return line

    def dataset_fn(split, shuffle_files):
        lines = tf.data.TextLineDataset(str(path))
        return lines.map(
            lambda line: tf.ensure_shape(tf.numpy_function(note, [line], tf.string), [])
        )

    def task(pattern):
        steps = [textmix.preprocessors.template(targets=pattern), textmix.preprocessors.tokenize]
        source = textmix.FunctionDataSource(dataset_fn, ["train"])
        return textmix.Task("t", source, {"targets": textmix.Feature(BYTES)}, steps)

    rate = functools.partial(mixing_rate_num_characters, char_count_name="targets_chars")
    path.write_text("ab\ncd\n")
    assert [rate(task("{text}")), rate(task("{text}"))] == [4, 4]
    assert log.read_text() == ".."
    assert rate(task("{text}!")) == 6
    assert mixing_rate_num_examples(task("{text}")) == 2
    path.write_text("ab\ncd\nef\n")
    assert (rate(task("{text}")), mixing_rate_num_examples(task("{text}"))) == (6, 3)


@pytest.mark.slow
def test_a_cache_gives_the_same_characters_and_its_own_examples(tmp_path):
    def short(dataset):
        return dataset.filter(lambda example: tf.strings.length(example["text"]) < 4)

    task = text_task("t", tmp_path / "a.txt", ["é", "abc", "too long"], before=[short])
    assert (mixing_rate_num_examples(task), mixing_rate_num_characters(task)) == (3, 4)
    textmix.cache_task(task, tmp_path / "cache")
    textmix.add_global_cache_dirs([tmp_path / "cache"])
    (tmp_path / "a.txt").unlink()
    assert (mixing_rate_num_examples(task), mixing_rate_num_characters(task)) == (2, 4)


def test_unimax_spreads_the_budget_within_the_epoch_limit():
    sizes = {"a": 10, "b": 100, "c": 1000}
    assert unimax_rates(sizes, 300, 1) == {"a": 10, "b": 100, "c": 190}
    assert unimax_rates(sizes, 300, 2) == {"a": 20, "b": 140, "c": 140}
    with pytest.raises(TextmixError, match="Lower the budget"):
        unimax_rates(sizes, 2000, 1)


def test_unimax_keeps_as_near_to_the_weights_as_the_caps_allow():
    sizes = {"a": 10, "b": 100, "c": 1000}
    weights = {"a": 2, "b": 1, "c": 3}
    assert unimax_rates(sizes, 60, 2, weights=weights) == {"a": 20, "b": 10, "c": 30}
    assert unimax_rates(sizes, 420, 2, weights=weights) == {"a": 20, "b": 100, "c": 300}
    assert unimax_rates(sizes, 9000, {"a": 4, "c": 1}) == {"a": 40, "b": 7960, "c": 1000}
    assert unimax_rates(sizes, 90, 1, weights=weights | {"c": 0}) == {"a": 10, "b": 80, "c": 0}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"weights": {"a": 1}}, r"lacks \['b'\]"),
        ({"weights": {"a": 1, "b": -1}}, r"weights\['b'\] is -1"),
        ({"weights": {"a": 1, "b": 0}}, "which give 10"),
        ({"max_epochs": {"c": 1}}, "max_epochs names 'c'"),
    ],
)
def test_unimax_refuses_weights_and_caps_that_do_not_fit(options, message):
    with pytest.raises(TextmixError, match=message):
        unimax_rates({"a": 10, "b": 100}, 50, **{"max_epochs": 1} | options)
