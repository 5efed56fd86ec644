import numpy as np
import pytest

from textmix import TextmixError
from textmix.batching import generate_input_fn


def test_the_same_params_give_the_same_batches():
    input_fn, params = generate_input_fn([3], [], 2, 5, feature_function=lambda x: x + 10)
    batches = list(input_fn(params).as_numpy_iterator())
    assert [(x.shape, y.shape) for x, y in batches] == [((2, 3), (2,))] * 2 + [((1, 3), (1,))]
    assert all(10 <= x.min() <= x.max() <= 11 for x, _ in batches)
    np.testing.assert_equal(list(input_fn(params).as_numpy_iterator()), batches)
    assert len(input_fn({**params, "batch_size": 5})) == 1


def test_each_feature_of_a_dict_has_its_own_shape_bounds_and_type():
    input_fn, params = generate_input_fn(
        {"ids": [4], "x": [50]},
        [1],
        500,
        500,
        feature_high={"ids": 5, "x": 3},
        feature_low=2,
        feature_type={"ids": np.int32, "x": np.float16},
    )
    ((features, labels),) = input_fn(params).as_numpy_iterator()
    assert (features["ids"].shape, features["ids"].dtype) == ((500, 4), np.int32)
    assert np.unique(features["ids"]).tolist() == [2, 3, 4]
    assert (features["x"].dtype, labels.dtype) == (np.float16, np.float32)
    assert 2 <= features["x"].min() < features["x"].max() < 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"feature_type": np.int64}, "float16, float32 or int32"),
        ({"label_low": 1}, "less than"),
        ({"feature_high": {"b": 1}}, r"keys \['b'\]"),
    ],
)
def test_mistakes_are_refused_at_once(options, message):
    with pytest.raises(TextmixError, match=message):
        generate_input_fn({"a": [1]}, [1], 2, 4, **options)
