import pytest
import tensorflow as tf

import textmix
from textmix import TextmixError, testing
from textmix.testing import test_task  # pytest must not collect it.

FIRST, SECOND = {"inputs": "a b", "targets": "yes"}, {"inputs": "c", "targets": "no"}


def total(targets, scores):
    return {"total": sum(scores)}


@pytest.fixture(autouse=True)
def task(tmp_path):
    vocabulary = testing.MockVocabulary({"a b": [3, 4], "c": [5], "yes": [6], "no": [7]})
    with testing.temporary_registry():
        yield textmix.TaskRegistry.add(
            "t",
            textmix.TextLineDataSource({"train": tmp_path / "absent.txt"}),
            {key: textmix.Feature(vocabulary) for key in ("inputs", "targets")},
            [textmix.preprocessors.tokenize, textmix.preprocessors.append_eos_after_trim],
            metric_fns=[textmix.metrics.accuracy, total],
        )


def inputs(examples):
    return [example["inputs"].tolist() for example in examples]


def test_injected_data_replaces_the_source_until_the_end_even_on_an_error(task):
    source = task.source
    data = {"one": FIRST, "list": [FIRST, SECOND], "dataset": tf.data.Dataset.from_tensors(SECOND)}
    found = {}
    with pytest.raises(ZeroDivisionError), testing.DataInjector("t", data):
        for split in task.splits:
            found[split] = inputs(task.get_dataset(None, split, shuffle=False).as_numpy_iterator())
        raise ZeroDivisionError
    assert found == {"one": [[3, 4, 1]], "list": [[3, 4, 1], [5, 1]], "dataset": [[5, 1]]}
    assert task.source is source


def test_injected_examples_may_differ_in_length():
    raw = [{**FIRST, "tags": [1]}, {**SECOND, "tags": [2, 3]}]
    examples = testing.test_preprocessing("t", {"train": raw})
    assert [example["tags"].tolist() for example in examples] == [[1], [2, 3]]


def test_preprocessing_runs_on_the_given_examples():
    assert inputs(testing.test_preprocessing("t", {"x": [FIRST, SECOND]})) == [[3, 4, 1], [5, 1]]
    lengths = {"inputs": 2, "targets": 2}
    assert inputs([testing.test_preprocessing_single("t", {"x": FIRST}, 0, lengths)]) == [[3, 1]]


def test_postprocessing_gives_the_metrics_of_the_given_outputs():
    found = testing.test_postprocessing(
        "t", {"x": [FIRST, SECOND]}, predict_output=["yes", [6, 1]], score_output=[1, 2]
    )
    assert found == {"accuracy": 0.5, "total": 3}


def test_a_whole_task_is_run_with_a_perfect_model():
    example, found = test_task("t", {"x": [FIRST, SECOND]})
    assert (inputs([example]), found) == ([[3, 4, 1]], {"accuracy": 1.0, "total": 0})
    assert testing.create_prediction("t", "no") == [(0, [7])]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: testing.test_preprocessing("t", FIRST), "one split"),
        (lambda: testing.test_postprocessing("t", {"x": FIRST}), "predict_output"),
        (lambda: testing.DataInjector("t", [FIRST]), "by split"),
        (lambda: testing.DataInjector("t", {"x": [FIRST, {"n": 1}]}), "same features"),
        (lambda: testing.encode_str("t", "no", "target"), "Did you mean 'targets'"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises(TextmixError, match=message):
        call()


@pytest.mark.parametrize(("keep", "names"), [(False, []), (True, ["t"])])
def test_a_temporary_registry_is_restored(task, keep, names):
    with testing.temporary_registry(keep=keep):
        assert list(textmix.TaskRegistry.names()) == names
        textmix.TaskRegistry.add_provider("u", task.replace(name="u"))
        textmix.MixtureRegistry.add("m", ["u"], default_rate=1)
    assert list(textmix.TaskRegistry.names()) == ["t"]
    assert list(textmix.MixtureRegistry.names()) == []
