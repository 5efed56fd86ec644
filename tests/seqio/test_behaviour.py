"""Corners in which code that was written for SeqIO relies on its exact behaviour."""

import functools

import pytest
import tensorflow as tf

import textmix
import textmix.seqio as seqio
from tests.helpers import feature, range_task, read
from textmix import TextmixError

SOURCE = textmix.InMemoryDataSource({"train": [{"targets": [5, 6, 7]}]})


def targets(dataset):
    return [example["targets"] for example in read(dataset)]


def cut(dataset, sequence_length, key="targets"):
    return dataset.map(lambda example: {"targets": example["targets"][: sequence_length[key]]})


@pytest.mark.parametrize("name", ["get_dataset", "preprocess_postcache"])
def test_an_override_under_functools_wraps_is_used(name):
    @functools.wraps(getattr(textmix.Task, name))
    def shortened(self, *args, **kwargs):
        return cut(getattr(textmix.Task, name)(self, *args, **kwargs), {"targets": 1})

    task = type("Short", (textmix.Task,), {name: shortened})("t", SOURCE, {"targets": feature()})
    assert targets(textmix.get_dataset(task)) == [[5]]


@pytest.mark.slow
def test_a_converters_override_under_functools_wraps_is_used():
    class Doubling(textmix.LMFeatureConverter):
        @functools.wraps(textmix.LMFeatureConverter._convert_example)
        def _convert_example(self, features):
            found = dict(super()._convert_example(features))
            return found | {"decoder_target_tokens": tf.cumsum(features["targets"])}

    task = textmix.Task("t", SOURCE, {"targets": feature()})
    rows = textmix.get_dataset(task, sequence_length={"targets": 3}, feature_converter=Doubling())
    assert read(rows)[0]["decoder_target_tokens"] == [5, 11, 18]


@pytest.mark.parametrize("after", [[], [textmix.CacheDatasetPlaceholder()]])
def test_a_length_that_partial_has_bound_is_kept(after):
    steps = [functools.partial(cut, sequence_length={"targets": 1}), *after]
    task = textmix.Task("t", SOURCE, {"targets": feature()}, steps)
    assert targets(task.get_dataset({"targets": 3})) == [[5]]


def test_a_step_may_read_a_length_that_names_no_output_feature():
    task = textmix.Task("t", SOURCE, {"targets": feature()}, [functools.partial(cut, key="window")])
    assert targets(task.get_dataset({"window": 2})) == [[5, 6]]
    with pytest.raises(TextmixError, match="'window', which is no feature"):
        task.replace(preprocessors=[textmix.preprocessors.append_eos_after_trim]).get_dataset(
            {"window": 2}
        )


@pytest.mark.parametrize(
    ("texts", "ids"),
    [
        ("a", [3, 9, 1]),
        (["a", "b"], [[3, 9], [3, 115, 1]]),
        ([["a", ""], ["", "b"]], [[[3, 9], [1]], [[], [3, 115, 1]]]),
    ],
)
def test_seqios_tokenize_ends_only_the_last_text_of_a_list(t5_model, texts, ids):
    features = {"targets": seqio.Feature(seqio.SentencePieceVocabulary(t5_model))}
    dataset = tf.data.Dataset.from_tensors({"targets": texts}).repeat(2)
    assert targets(seqio.preprocessors.tokenize(dataset, features, with_eos=True)) == [ids] * 2
    assert targets(seqio.preprocessors.tokenize_and_append_eos(dataset, features)) == [ids] * 2


def test_seqios_arguments_to_our_get_dataset_get_an_error_that_names_the_right_one():
    range_task("t", 2, 1)
    lengths, converter = {"targets": 2}, textmix.LMFeatureConverter()
    for args, kwargs in [
        (("t", lengths, converter), {}),
        (("t", lengths), {"feature_converter": converter}),
        (("t",), {"task_feature_lengths": lengths}),
    ]:
        with pytest.raises(TextmixError, match=r"textmix\.seqio\.get_dataset"):
            textmix.get_dataset(*args, **kwargs)
