import numpy as np
import pytest
import tensorflow as tf

from textmix import TextmixError
from textmix.batching import create_bytes_feature, create_float_feature, create_int_feature


def test_each_maker_fills_its_own_list():
    assert create_bytes_feature("é").bytes_list.value == [b"\xc3\xa9"]
    assert create_bytes_feature(tf.constant(b"a\0")).bytes_list.value == [b"a\0"]
    assert create_float_feature([1, 0.5]).float_list.value == [1.0, 0.5]
    assert create_int_feature(np.array([2**40])).int64_list.value == [2**40]
    assert create_int_feature(n for n in range(2)).int64_list.value == [0, 1]


def test_an_empty_feature_keeps_its_kind():
    makers = [create_bytes_feature, create_float_feature, create_int_feature]
    kinds = [make([]).WhichOneof("kind") for make in makers]
    assert kinds == ["bytes_list", "float_list", "int64_list"]


@pytest.mark.parametrize(
    ("make", "value"),
    [(create_int_feature, [1.5]), (create_float_feature, ["1"]), (create_bytes_feature, 3)],
)
def test_values_of_another_kind_are_refused(make, value):
    with pytest.raises(TextmixError, match="This feature holds"):
        make(value)
