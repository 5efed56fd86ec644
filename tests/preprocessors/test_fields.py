import functools

import pytest
import tensorflow as tf

import textmix
from textmix import preprocessors as steps


def task(name, texts, *preprocessors, keys=("targets",)):
    source = textmix.InMemoryDataSource({"train": [{"text": text} for text in texts]})
    features = dict.fromkeys(keys, textmix.Feature(textmix.ByteVocabulary(), add_eos=False))
    return textmix.Task(name, source, features, preprocessors)


def read(provider, lengths=None):
    dataset = provider.get_dataset(lengths, "train", shuffle=False)
    return list(dataset.as_numpy_iterator())


TOKENS = steps.template(targets="{text}"), steps.tokenize


def test_preprocess_tensorflow_examples_keeps_only_inputs_and_targets():
    step = functools.partial(
        steps.preprocess_tensorflow_examples, inputs_format="say {text}", targets_format="{text}!"
    )
    plain = step(tf.data.Dataset.from_tensors({"text": "hi", "other": 1}))
    assert list(plain.as_numpy_iterator()) == [{"inputs": b"say hi", "targets": b"hi!"}]
    (found,) = read(task("t", ["hi"], step, steps.tokenize, keys=("inputs", "targets")))
    assert (found["inputs_pretokenized"], found["targets_pretokenized"]) == (b"say hi", b"hi!")


def test_print_dataset_prints_each_example_and_changes_none(capfd):
    found = read(task("t", ["first", "second"], steps.print_dataset, *TOKENS))
    assert [example["targets_pretokenized"] for example in found] == [b"first", b"second"]
    printed = capfd.readouterr().err
    assert (printed.count("first"), printed.count("second")) == (1, 1)


def test_apply_feature_converter_packs_as_a_step():
    step = functools.partial(
        steps.apply_feature_converter, feature_converter=textmix.LMFeatureConverter()
    )

    @textmix.map_over_dataset
    def as_ids(example):
        return {"targets": tf.strings.unicode_decode(example["text"], "UTF-8")}

    each = task("t", ["ab", "c"], as_ids, step, keys=("decoder_target_tokens",))
    (row,) = read(each, {"targets": 4})
    assert row["decoder_target_tokens"].tolist() == [97, 98, 99, 0]
    assert row["decoder_segment_ids"].tolist() == [1, 1, 2, 0]
    with pytest.raises(textmix.TextmixError, match="targets"):
        read(each, {"target": 4})


def test_a_step_with_several_seeds_gets_a_fresh_pair_for_each():
    @textmix.map_over_dataset(num_seeds=3)
    def draw(example, seeds):
        return {"targets": tf.cast(tf.concat([seeds[0], seeds[1], seeds[2]], 0), tf.int32)}

    found = [example["targets"].tolist() for example in read(task("t", ["a", "a"], draw))]
    assert len({tuple(row[at : at + 2]) for row in found for at in (0, 2, 4)}) == 6


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (1250000, "1250000"),
        (1250000.0, "1250000"),
        (12345.67, "12345.67"),
        (2**62 + 1, "4611686018427387905"),
    ],
)
def test_a_template_writes_the_shortest_text_that_reads_back_as_the_number(number, text):
    dataset = tf.data.Dataset.from_tensors({"a": number})
    assert [e["targets"].numpy() for e in steps.template(dataset, targets="{a}")] == [text.encode()]
