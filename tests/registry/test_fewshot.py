import functools

import pytest
import tensorflow as tf

import textmix
from tests.helpers import BYTES, read
from textmix import FewshotDataSource, TextmixError, fewshot_preprocessor


def rows(name, count):
    return [{"inputs": f"{name}{n}", "targets": f"={n}", "id": n} for n in range(count)]


SOURCE = textmix.InMemoryDataSource({"train": rows("t", 6), "test": rows("e", 9), "none": []})


def first_only(dataset):
    return dataset.filter(lambda example: example["id"] == 0)


def shots(dataset):
    return {each["eval"]["id"]: each["train"]["inputs"] for each in read(dataset)}


@pytest.mark.slow
def test_each_example_gets_shots_that_go_through_the_training_split():
    found = read(FewshotDataSource(SOURCE, 2).get_dataset("test", shuffle=False))
    assert [each["eval"]["id"] for each in found] == list(range(9))
    assert all(each["train"].keys() == {"inputs", "targets"} for each in found)
    first = [shot for each in found[:3] for shot in each["train"]["inputs"]]
    assert first != sorted(first) == [b"t0", b"t1", b"t2", b"t3", b"t4", b"t5"]


@pytest.mark.slow
def test_unshuffled_shots_depend_on_no_seed_shard_or_reading():
    source = FewshotDataSource(SOURCE, 2)
    dataset = source.get_dataset("test", shuffle=False)
    parts = [shots(source.get_dataset("test", False, n, textmix.ShardInfo(n, 2))) for n in (0, 1)]
    assert shots(dataset) == shots(dataset) == parts[0] | parts[1]
    assert len(parts[0]) + len(parts[1]) == 9


@pytest.mark.slow
def test_shuffled_shots_follow_the_seed():
    draw = functools.partial(FewshotDataSource(SOURCE, 2).get_dataset, "train", True)
    assert shots(draw(1)) == shots(draw(1)) != shots(draw(2))


@pytest.mark.slow
def test_fixed_shots_are_the_same_for_all_but_the_training_split():
    source = FewshotDataSource(SOURCE, 2, eval_on_fixed_exemplars=True)
    assert len({*map(tuple, shots(source.get_dataset("test")).values())}) == 1
    assert len({*map(tuple, shots(source.get_dataset("train")).values())}) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "expected"), [(0, "Add.|Q: e0 A:"), (2, "Add.|Q: t0 A: =0|Q: t0 A: =0|Q: e0 A:")]
)
def test_a_task_writes_the_prompt_the_shots_and_the_question(count, expected):
    source = FewshotDataSource(SOURCE, count, [first_only], [first_only])
    words = {"inputs_prefix": "Q: ", "targets_prefix": " A: ", "example_separator": "|"}
    steps = [
        functools.partial(fewshot_preprocessor, prompt="Add.", **words),
        textmix.preprocessors.tokenize,
    ]
    task = textmix.Task("shots", source, {"inputs": textmix.Feature(BYTES, add_eos=False)}, steps)
    (example,) = read(textmix.get_dataset(task, "test"))
    assert (BYTES.decode(example["inputs"]), example["targets"], example["id"]) == (
        expected,
        b"=0",
        0,
    )


def test_candidates_become_examples_with_the_same_shots_reversed():
    solved, asked = (
        {"inputs": ["a", "b"], "targets": ["1", "2"]},
        {"inputs": ["x", "y"], "targets": ["3", "4"]},
    )
    dataset = tf.data.Dataset.from_tensors({"train": solved, "eval": asked})
    assert read(fewshot_preprocessor(dataset, example_separator=" ", reverse=True)) == [
        {"inputs": b"b2 a1 x", "targets": b"3"},
        {"inputs": b"b2 a1 y", "targets": b"4"},
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_split": "none"}, "no examples to serve as shots"),
        ({"train_split": "trian"}, "Did you mean 'train'"),
        ({"train_feature_keys": ["input"]}, "Did you mean 'inputs'"),
        ({"num_shots": -1}, "num_shots"),
    ],
)
def test_shots_that_cannot_be_drawn_are_an_error(options, message):
    with pytest.raises(TextmixError, match=message):
        FewshotDataSource(SOURCE, **{"num_shots": 1} | options).get_dataset("test")


def numbered(dataset):
    return dataset.enumerate().map(lambda number, example: {**example, "targets": number})


def prefixed(dataset):
    return dataset.map(lambda example: {"inputs": "Q " + example["inputs"], "targets": "?"})


def odd_only(dataset):
    return dataset.filter(lambda example: example["id"] % 2 == 1)


def doubled(dataset):
    return dataset.flat_map(lambda example: tf.data.Dataset.from_tensors(example).repeat(2))


def spelled(dataset):
    return dataset.map(lambda row: {**row, "targets": tf.range(row["id"] % 3 + 1)})


@textmix.preprocessors.map_python
def asked_twice(example):
    return [{"inputs": f"{prefix} {example['inputs']}", "targets": "?"} for prefix in "AB"]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["test", "train"])
def test_the_shots_are_shuffled_before_their_steps(split):
    source = textmix.InMemoryDataSource({"train": rows("t", 200), "test": rows("e", 3)})
    dataset = FewshotDataSource(source, 4, [numbered]).get_dataset(split, shuffle=False)
    first, second = (example["train"] for example in read(dataset, 2))
    assert [first["targets"], second["targets"]] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert first["inputs"] != [b"t0", b"t1", b"t2", b"t3"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train_steps", "eval_steps", "shuffle"),
    [
        ([], [], False),
        ([], [], True),
        ([odd_only], [prefixed], False),
        ([spelled], [odd_only, asked_twice], True),
        ([numbered], [prefixed], True),
        ([prefixed], [odd_only, doubled], False),
    ],
)
def test_a_training_example_is_never_its_own_shot(train_steps, eval_steps, shuffle):
    source = FewshotDataSource(SOURCE, 4, train_steps, eval_steps)
    examples = read(source.get_dataset("train", shuffle, seed=3))
    assert len(examples) == 6
    for example in examples:
        shot_names = [text[-2:] for text in example["train"]["inputs"]]
        assert len(shot_names) == 4
        assert example["eval"]["inputs"][-2:] not in shot_names
        assert example["train"].keys() == {"inputs", "targets"}
        assert example["eval"].keys() <= {"inputs", "targets", "id"}


@pytest.mark.slow
def test_a_copy_of_an_example_is_not_its_shot_either():
    source = textmix.InMemoryDataSource({"train": [*rows("t", 1) * 5, *rows("u", 1)]})
    examples = read(FewshotDataSource(source, 3).get_dataset("train", shuffle=False))
    assert [example["train"]["inputs"] for example in examples] == [[b"u0"] * 3] * 5 + [[b"t0"] * 3]


@pytest.mark.parametrize("steps", [[], [doubled]])
def test_a_lone_training_example_has_no_shots(steps):
    source = FewshotDataSource(textmix.InMemoryDataSource({"train": rows("t", 1)}), 1, steps)
    with pytest.raises(TextmixError, match="never its own"):
        source.get_dataset("train")
