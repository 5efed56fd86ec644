import collections

import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.batching import map_all_components, map_one_component

Pair = collections.namedtuple("Pair", "x y")


@pytest.mark.parametrize(
    ("element", "index", "one", "every"),
    [
        ((1, 2), 0, (-1, 2), (-1, -2)),
        ((1, 2), -1, (1, -2), (-1, -2)),
        (Pair(1, 2), 1, Pair(1, -2), Pair(-1, -2)),
        ({"a": 1, "b": 2}, "b", {"a": 1, "b": -2}, {"a": -1, "b": -2}),
        (1, 0, -1, -1),
    ],
)
def test_the_chosen_components_change(element, index, one, every):
    dataset = tf.data.Dataset.from_tensors(element)
    (found,) = map_one_component(dataset, index, tf.negative).as_numpy_iterator()
    assert found == one
    assert list(map_all_components(dataset, tf.negative).as_numpy_iterator()) == [every]


@pytest.mark.parametrize(("element", "index"), [((1, 2), 2), ({"a": 1}, "b")])
def test_an_unknown_component_is_an_error(element, index):
    with pytest.raises(TextmixError, match="no component"):
        map_one_component(tf.data.Dataset.from_tensors(element), index, tf.negative)
