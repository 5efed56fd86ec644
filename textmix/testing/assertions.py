"""Assertions on data sets and examples. A failure names the example and the feature."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def assert_dataset(
    dataset: tf.data.Dataset,
    expected: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    expected_dtypes: Mapping[str, tf.DType] | None = None,
    rtol: float = 1e-07,
    atol: float = 0,
) -> None:
    """Asserts that a data set holds exactly the expected example or examples, in order.

    Keys and shapes must match. Text equals its UTF-8 bytes. The tolerances apply to floats only.
    """
    examples = [expected] if isinstance(expected, Mapping) else list(expected)
    given = list(dataset.take(len(examples) + 1))  # So an endless data set fails too.
    if len(given) != len(examples):
        count = "more" if len(given) > len(examples) else len(given)
        raise AssertionError(f"Expected {len(examples)} examples, found {count}.")
    for number, (actual, wanted) in enumerate(zip(given, examples, strict=True)):
        _compare(actual, wanted, f"example {number}", rtol, atol)
    for key, dtype in (expected_dtypes or {}).items():
        actual = getattr(dataset.element_spec.get(key), "dtype", None)
        if actual != dtype:
            raise AssertionError(f"{key!r}: expected the dtype {dtype!r}, found {actual!r}.")


def assert_datasets_eq(dataset1: tf.data.Dataset, dataset2: tf.data.Dataset) -> None:
    """Asserts that two data sets hold equal examples in the same order. `dataset2` must end."""
    assert_dataset(dataset1, list(dataset2), rtol=0)


def assert_datasets_neq(dataset1: tf.data.Dataset, dataset2: tf.data.Dataset) -> None:
    """Asserts that two data sets differ in an example, in order or in length."""
    try:
        assert_datasets_eq(dataset1, dataset2)
    except AssertionError:
        return
    raise AssertionError("The data sets are equal.")


def assert_dict_values_equal(a: Mapping[str, Any], b: Mapping[str, Any]) -> None:
    """Asserts that two dicts, which may hold arrays and other dicts, are equal."""
    _compare(a, b, "dict", 0, 0)


def assert_dict_contains(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    """Asserts that `actual` has every key of `expected`, with an equal value."""
    assert_dict_values_equal({key: actual[key] for key in expected if key in actual}, expected)


def _compare(actual: Any, expected: Any, where: str, rtol: float, atol: float) -> None:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if set(actual) != set(expected):
            raise AssertionError(
                f"{where}: expected the keys {list(expected)}, found {list(actual)}."
            )
        for key in expected:
            _compare(actual[key], expected[key], f"{where}, {key!r}", rtol, atol)
    elif isinstance(actual, tuple) and isinstance(expected, tuple) and len(actual) == len(expected):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            _compare(pair[0], pair[1], f"{where}, part {index}", rtol, atol)
    elif not _equal(_plain(actual), _plain(expected), _float_type(actual), rtol, atol):
        raise AssertionError(
            f"{where}: expected {_plain(expected)!r:.1000}, found {_plain(actual)!r:.1000}."
        )


def _plain(value: Any) -> Any:
    """Returns nested lists of Python values, with text as bytes."""
    if isinstance(value, tf.SparseTensor):
        value = tf.sparse.to_dense(tf.sparse.reorder(value))
    if isinstance(value, tf.RaggedTensor | tf.compat.v1.ragged.RaggedTensorValue):
        value = value.to_list()
    if isinstance(value, tf.Tensor):
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value.encode() if isinstance(value, str) else value


def _float_type(value: Any) -> Any:
    """Returns the type to which an expected float is rounded, so that 0.1 equals float32 0.1."""
    dtype = getattr(value, "dtype", None)
    for narrow in (tf.float16, tf.bfloat16, tf.float32):
        if dtype is not None and dtype.name == narrow.name:
            return narrow.as_numpy_dtype
    return float


def _equal(actual: Any, expected: Any, float_type: Any, rtol: float, atol: float) -> bool:
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(
            _equal(left, right, float_type, rtol, atol)
            for left, right in zip(actual, expected, strict=True)
        )
    if isinstance(actual, float) and isinstance(expected, int | float):
        rounded = float(float_type(expected))
        return actual == rounded or bool(np.isclose(actual, rounded, rtol, atol, equal_nan=True))
    return actual == expected
