import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.testing import MockVocabulary

TABLE = {"a b": [3, 4], "c": [5, 1], "": []}


def test_texts_and_ids_are_looked_up_both_ways():
    vocabulary = MockVocabulary(TABLE)
    assert vocabulary.encode("a b") == [3, 4]
    assert vocabulary.encode_tf(tf.constant("a b")).numpy().tolist() == [3, 4]
    assert vocabulary.encode_tf(tf.constant(["c", ""])).to_list() == [[5, 1], []]
    assert vocabulary.decode([3, 4, 1, 9]) == "a b"
    assert vocabulary.decode_tf([[3, 4], [5, 0]]).numpy().tolist() == [b"a b", b"c"]
    assert (vocabulary.vocab_size, MockVocabulary(TABLE, 10).vocab_size) == (6, 10)


def test_equality_follows_the_table():
    assert MockVocabulary(TABLE) == MockVocabulary(dict(TABLE))
    assert MockVocabulary({"a": [2]}) != MockVocabulary({"b": [2]})


def test_what_the_table_lacks_is_an_error():
    with pytest.raises(TextmixError, match="lacks 'x'"):
        MockVocabulary(TABLE).encode("x")
    with pytest.raises(TextmixError, match=r"no text for \[4\]"):
        MockVocabulary(TABLE).decode([4])
