import numpy as np
import pytest
import tensorflow as tf

from textmix import TextmixError, testing

Dataset = tf.data.Dataset


def test_every_kind_of_tensor_equals_its_literal():
    dataset = Dataset.from_tensors(
        {
            "text": ["é"],
            "float": [0.1, np.nan],
            "nested": {"n": 1},
            "ragged": tf.ragged.constant([[1], []]),
            "sparse": tf.sparse.from_dense([0, 2]),
        }
    )
    expected = {
        "text": ["é"],
        "float": [0.1, np.nan],
        "nested": {"n": 1},
        "ragged": [[1], []],
        "sparse": [0, 2],
    }
    testing.assert_dataset(dataset, expected, {"float": tf.float32}, rtol=0)
    with pytest.raises(AssertionError, match="example 0, 'nested', 'n': expected 2, found 1"):
        testing.assert_dataset(dataset, {**expected, "nested": {"n": 2}})


@pytest.mark.parametrize(
    ("expected", "options", "message"),
    [
        ({"a": [2**40 + 1, 2**40]}, {}, "example 0, 'a'"),
        ({"a": 2**40}, {}, "example 0, 'a'"),
        ({"a": [2**40]}, {}, "example 0, 'a'"),
        ({}, {}, "expected the keys"),
        ([], {}, "Expected 0 examples, found more"),
        ([{}, {}], {}, "Expected 2 examples, found 1"),
        ({"a": [2**40] * 2}, {"expected_dtypes": {"a": tf.int32}}, "dtype"),
    ],
)
def test_any_difference_fails(expected, options, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_dataset(Dataset.from_tensors({"a": [2**40] * 2}), expected, **options)


def test_floats_have_a_tolerance():
    dataset = Dataset.from_tensors({"a": 1.0})
    testing.assert_dataset(dataset, {"a": 1.05}, atol=0.1)
    with pytest.raises(AssertionError):
        testing.assert_dataset(dataset, {"a": 1.05})


def test_data_sets_are_compared_by_content_and_length():
    three = Dataset.range(3).map(lambda n: (n, {"a": n}))
    testing.assert_datasets_eq(three, three.take(5))
    testing.assert_datasets_neq(three.repeat(), three)
    with pytest.raises(AssertionError, match="found 2"):
        testing.assert_datasets_eq(three.take(2), three)
    with pytest.raises(AssertionError, match="are equal"):
        testing.assert_datasets_neq(three, three)


def test_dicts_are_compared_whole_or_in_part():
    actual = {"a": np.array([1]), "b": b"x"}
    testing.assert_dict_values_equal(actual, {"a": [1], "b": "x"})
    testing.assert_dict_contains({"a": [1]}, actual)
    with pytest.raises(AssertionError):
        testing.assert_dict_values_equal(actual, {"a": [1]})
    with pytest.raises(AssertionError):
        testing.assert_dict_contains({"c": [1]}, actual)


def test_literal_examples_make_a_data_set_and_come_back_as_text():
    examples = [{"inputs": [1, 2], "targets": []}, {"inputs": [3], "targets": [4]}]
    testing.assert_dataset(testing.create_default_dataset(examples), examples, {"inputs": tf.int32})
    texts = testing.create_default_dataset([{"t": "é"}], ["t"], {"t": tf.string}, {"t": []})
    assert list(testing.dataset_as_text(texts)) == [{"t": "é"}]
    with pytest.raises(TextmixError, match="feature_names"):
        testing.create_default_dataset([{"t": [1]}])
