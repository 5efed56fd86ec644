import collections
import math

import numpy as np
import pytest
import tensorflow as tf

import textmix
from tests.helpers import feature, firsts, range_task, read, text_task, token_task
from textmix import MixtureRegistry, ShardInfo, TextmixError, get_dataset


def counts(name, count, **options):
    """Counts the examples of tasks whose ids start at multiples of 1,000."""
    found = firsts(get_dataset(name, num_epochs=None, shuffle=True, **options), count)
    return collections.Counter(first // 1000 for first in found)


@pytest.fixture
def abc():
    return [range_task(name, 1000 * (index + 1), 100) for index, name in enumerate("abc")]


def test_get_subtasks_gives_each_nested_task_once(abc):
    inner = textmix.Mixture("inner", abc[:2], 1)
    assert textmix.get_subtasks(textmix.Mixture("outer", [inner, *abc[1:]], 1)) == abc
    assert textmix.get_subtasks(abc[0]) == abc[:1]


@pytest.mark.parametrize("unit", ["examples", "tokens"])
@pytest.mark.parametrize("epochs", [1, 3])
def test_a_finite_mixture_gives_every_example_that_many_times(unit, epochs):
    MixtureRegistry.add("m", [range_task("a", 2, 2), range_task("b", 4, 100)], 1, rate_unit=unit)
    found = firsts(get_dataset("m", shuffle=True, num_epochs=epochs))
    assert sorted(found) == sorted(list(range(2, 104)) * epochs)


def test_a_mixture_can_stop_with_the_first_task_that_runs_out():
    tasks = [range_task("a", 1000, 10), range_task("b", 2000, 100)]
    MixtureRegistry.add("m", tasks, 1, stop_on_empty_dataset=True)
    found = collections.Counter(first // 1000 for first in firsts(get_dataset("m")))
    assert found[1] == 10 and 9 <= found[2] <= 11


@pytest.mark.parametrize("rates", [(0, 0), (1, -1), (1, math.nan), (1, math.inf), (1, "2")])
def test_bad_rates_are_errors_as_numbers_and_from_functions(abc, rates):
    with pytest.raises(TextmixError, match=r"Mixture 'm'.*rate"):
        MixtureRegistry.add("m", list(zip("ab", rates, strict=True)))
    MixtureRegistry.add("m", [("a", lambda _: rates[0]), ("b", lambda _: rates[1])])
    with pytest.raises(TextmixError, match=r"Mixture 'm'.*rate"):
        get_dataset("m")


def test_a_zero_rate_leaves_the_task_out(abc):
    MixtureRegistry.add("m", {"a": 0, "b": 1})
    assert firsts(get_dataset("m")) == list(range(2000, 2100))


def test_an_empty_task_adds_nothing_or_is_named():
    MixtureRegistry.add("m", [token_task("hollow", []), range_task("b", 2, 3)], 1)
    assert firsts(get_dataset("m")) == [2, 3, 4]
    for shard in (None, ShardInfo(1, 2)):
        with pytest.raises(tf.errors.OpError, match=r"Task 'hollow'.*no examples"):
            read(get_dataset("m", num_epochs=None, shard_info=shard), 10)


@pytest.mark.slow
def test_a_tiny_task_ends_no_hosts_stream():
    MixtureRegistry.add("m", [range_task("a", 1000, 2), range_task("b", 2000, 30)], 1)
    for host in range(3):
        assert counts("m", 3072, shard_info=ShardInfo(host, 3)) == {1: 1536, 2: 1536}


def test_rates_of_a_task_reached_twice_add_up(abc):
    MixtureRegistry.add("left", ["a", "b"], 1)
    MixtureRegistry.add("right", ["a", "c", "c", "c"], 1)
    mixture = MixtureRegistry.add("m", [("left", lambda mixture: len(mixture.tasks)), ("right", 4)])
    assert mixture.rate_per_task_name == {"a": 2, "b": 1, "c": 3}
    assert mixture.get_rate(abc[0]) == 2 and mixture.total_rate == 6
    assert sorted(collections.Counter(firsts(get_dataset("m"))).values()) == [1] * 300
    assert counts("m", 6000) == pytest.approx({1: 2000, 2: 1000, 3: 3000}, abs=2)


def test_a_sub_mixture_keeps_its_share_when_a_task_lacks_the_split(abc, caplog):
    MixtureRegistry.add("inner", ["a", range_task("d", 4000, 5, split="test")], 1)
    MixtureRegistry.add("m", ["inner", "b"], 1)
    assert counts("m", 3072) == {1: 1536, 2: 1536}
    assert "no split 'train': d" in caplog.text


@pytest.mark.slow
def test_close_rates_and_rare_tasks_are_followed_exactly(abc):
    MixtureRegistry.add("m", {"a": 1, "b": 1.009, "c": 1e-4})
    found = counts("m", 100_000)
    assert found[2] - found[1] == pytest.approx(448, abs=4)
    assert found[3] in (4, 5)


def test_token_rates_even_out_long_and_short_documents():
    tasks = [range_task("a", 1000, 20, 400), range_task("b", 2000, 20, 4000)]
    MixtureRegistry.add("m", tasks, 1, rate_unit="tokens")
    found = counts("m", 2200)
    assert found[1] * 400 == pytest.approx(found[2] * 4000, rel=0.02)
    trimmed = counts("m", 2400, sequence_length={"targets": 2000})
    assert trimmed[1] * 400 == pytest.approx(trimmed[2] * 2000, rel=0.02)


def test_each_task_goes_on_from_where_it_was_when_the_rates_change(abc):
    stages = {40: {"a": 1, "b": 3}, 80: {"c": 1}, 90: {"a": 1}}
    MixtureRegistry.add("m", {"a": 1}, stages=stages)
    found = firsts(get_dataset("m", num_epochs=None), 100)
    assert found[:40] == list(range(1000, 1040))
    assert sorted(found[40:80]) == [*range(1040, 1050), *range(2000, 2030)]
    assert found[80:] == [*range(3000, 3010), *range(1050, 1060)]


def test_stages_count_the_examples_of_all_hosts(abc):
    MixtureRegistry.add("m", {"a": 1}, stages={40: {"b": 1}})
    found = firsts(get_dataset("m", num_epochs=None, shard_info=ShardInfo(1, 2)), 30)
    assert [first // 1000 for first in found] == [1] * 20 + [2] * 10


def test_a_sub_mixture_with_its_own_unit_mixes_on_its_own():
    tasks = [range_task("a", 1000, 9, 10), range_task("b", 2000, 9, 30)]
    MixtureRegistry.add("inner", tasks, 1, rate_unit="tokens")
    MixtureRegistry.add("m", ["inner", range_task("c", 3000, 9)], 1)
    assert counts("m", 4096) == pytest.approx({1: 1536, 2: 512, 3: 2048}, abs=3)


def test_a_sample_fn_does_the_mixing(abc):
    def one_after_another(datasets, weights, seed):
        return datasets[1].concatenate(datasets[0])

    MixtureRegistry.add("m", ["a", "b"], 1, sample_fn=one_after_another)
    assert firsts(get_dataset("m")) == [*range(2000, 2100), *range(1000, 1100)]


def test_tasks_with_other_vocabularies_cannot_be_mixed(abc, tmp_path):
    MixtureRegistry.add("m", ["a", text_task("t", tmp_path / "a.txt", ["x"])], 1)
    with pytest.raises(TextmixError, match="'targets' has another vocabulary in 't' than in 'a'"):
        get_dataset("m")


def test_only_the_features_that_are_asked_for_pass(tmp_path):
    mixture = textmix.Mixture("m", [text_task("t", tmp_path / "a.txt", ["x"])], 1)
    assert set(mixture.get_dataset().element_spec) == {"targets"}
    dataset = mixture.get_dataset(copy_pretokenized=True, passthrough_features=["text"])
    assert read(dataset, 1) == [{"targets": [123, 1], "targets_pretokenized": b"x", "text": b"x"}]


def test_a_task_with_no_loss_mask_gets_full_loss_beside_one_that_has():
    features = {"targets": feature(), "loss_mask": feature(aligned_with="targets")}
    source = textmix.InMemoryDataSource({"train": [{"targets": [5, 6], "loss_mask": [0, 1]}]})
    MixtureRegistry.add("m", [textmix.Task("a", source, features), token_task("b", [[7, 8]])], 1)
    options = {"sequence_length": {"targets": 4}, "feature_converter": textmix.LMFeatureConverter()}
    (row,) = read(get_dataset("m", **options))
    assert row["decoder_target_tokens"] == [5, 6, 7, 8]
    assert row["decoder_loss_weights"] == [0, 1, 1, 1]


def test_every_part_of_a_window_follows_the_rates(abc):
    MixtureRegistry.add("m", {"a": 1, "b": 3})
    found = np.array(firsts(get_dataset("m", shuffle=True, num_epochs=None), 8000)) < 2000
    assert np.abs(found.reshape(-1, 100).sum(axis=1) - 25).max() <= 2


def test_the_default_sample_fn_can_be_called_as_flan_does():
    mixture = textmix.Mixture("m", [range_task("a", 2, 5)], 1)
    datasets = [tf.data.Dataset.from_tensors(number).repeat() for number in (0, 1)]
    sampled = mixture._sample_fn(datasets, [0.9, 0.1], seed=42)
    assert 20 < sum(sampled.take(500).as_numpy_iterator()) < 80
