"""Dense, ragged and sparse tensors to a `tf.train.Example`, and back."""

import collections
import numbers
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from textmix.core.errors import TextmixError

_INT64 = np.iinfo(np.int64)
_DTYPES = {"int64_list": tf.int64, "float_list": tf.float32, "bytes_list": tf.string}
_PART = re.compile(r"_(rl|sp):(\d{1,9}):(.*)|_sh:(.*)", re.DOTALL)
_MAX_RANK = 64


def tfexample_ragged_length_key(key: str, dim: int) -> str:
    """Returns the key of a ragged tensor's row lengths. Dimension 0 has the outermost rows."""
    return f"_rl:{dim}:{key}"


def tfexample_sparse_indices_key(key: str, dim: int) -> str:
    """Returns the key of a sparse tensor's indices along one dimension."""
    return f"_sp:{dim}:{key}"


def dict_to_tfexample(dct: Mapping[str, Any], store_shapes: bool = False) -> tf.train.Example:
    """Stores a flat dict of tensors, arrays, lists or scalars in a `tf.train.Example`.

    Integers and bools become int64, and floats float32. Values are stored flat. `store_shapes`
    adds `_sh:<key>` for sparse tensors and for dense ones of rank 2 or more, which
    `tfexample_to_dict` needs to restore them.
    """
    features: dict[str, tf.train.Feature] = {}
    for key, value in dct.items():
        if not isinstance(key, str):
            raise TextmixError(f"Keys must be strings, not {key!r}. Convert them with str().")
        try:
            for name, part in _parts(key, value, store_shapes):
                if name in features:
                    raise TextmixError(f"The key {name!r} is needed twice. Rename the feature.")
                features[name] = as_feature(part)
        except TextmixError as error:
            raise TextmixError(f"Cannot store the feature {key!r}: {error}") from None
    return tf.train.Example(features=tf.train.Features(feature=features))


def tfexample_to_dict(example: tf.train.Example) -> dict[str, Any]:
    """Returns the tensors that `dict_to_tfexample` stored, as int64, float32 or string.

    A dense feature without a stored shape is a vector, even if it was a scalar.
    """
    values: dict[str, tf.Tensor] = {}
    parts: dict[str, dict[str, dict[int, tf.Tensor]]] = collections.defaultdict(dict)
    stored = example.features.feature
    for name in sorted(stored):
        kind = stored[name].WhichOneof("kind") or "float_list"
        tensor = tf.constant(list(getattr(stored[name], kind).value), _DTYPES[kind])
        match = _PART.fullmatch(name)
        key = match and (match[3] if match[1] else match[4])
        if match and key in stored:
            parts[str(key)].setdefault(match[1] or "sh", {})[int(match[2] or 0)] = tensor
        else:
            values[name] = tensor
    result = {}
    for key, flat in values.items():
        try:
            result[key] = _assemble(flat, parts[key])
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            raise TextmixError(f"Cannot restore the feature {key!r}: {error}") from error
    return result


def as_feature(value: Any) -> tf.train.Feature:
    """Stores the values of a dense tensor, array, list or scalar in the list that suits them."""
    flat = as_array(value).ravel()
    if flat.dtype.kind in "OSU":
        texts = [text.encode() if isinstance(text, str) else text for text in flat.tolist()]
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=texts))
    if flat.dtype.kind in "biu":
        if flat.dtype == np.uint64 and flat.size:
            _check_int64(int(flat.max()))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=flat.astype(np.int64).tolist()))
    if flat.dtype.kind == "f" or flat.dtype == tf.bfloat16.as_numpy_dtype:
        return tf.train.Feature(float_list=tf.train.FloatList(value=flat.astype(float).tolist()))
    raise TextmixError(
        f"Values of type {flat.dtype} have no form in a tf.train.Example. Cast them."
    )


def as_array(value: Any) -> np.ndarray:
    """Returns an array of numbers or of text.

    Python values go through an object array: NumPy's own guess turns large integers into floats
    and cuts the zero bytes off the end of a string.
    """
    if isinstance(value, tf.Tensor | tf.Variable):
        value = value.numpy()
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return np.asarray(value)
    array = np.array(value, dtype=object)
    items = [item.numpy() if isinstance(item, tf.Tensor) else item for item in array.ravel()]
    kinds = set(map(type, items))
    if not kinds:
        return array if isinstance(value, np.ndarray) else array.astype(np.float32)
    if all(issubclass(kind, str | bytes) for kind in kinds):
        dtype: type = object
    elif all(issubclass(kind, numbers.Integral | np.bool_) for kind in kinds):
        _check_int64(min(map(int, items)))
        _check_int64(max(map(int, items)))
        dtype = np.int64
    elif all(issubclass(kind, numbers.Real) for kind in kinds):
        dtype = float
    else:
        raise TextmixError(
            f"Expected all numbers or all text, but found {sorted(k.__name__ for k in kinds)}. "
            "Use flatten_dict for nested dicts, and tf.ragged.constant for rows of unequal length."
        )
    return np.array(items, dtype).reshape(array.shape)


def _check_int64(number: int) -> None:
    if not _INT64.min <= number <= _INT64.max:
        raise TextmixError(f"{number} does not fit in int64. Store it as text.")


def _parts(key: str, value: Any, store_shapes: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tf.RaggedTensor):
        inner = value.flat_values.numpy()
        lengths = list(value.nested_row_lengths())
        # Uniform inner dimensions get row lengths too, so that no structure is lost.
        for axis in range(1, inner.ndim):
            lengths.append(np.full(np.prod(inner.shape[:axis]), inner.shape[axis]))
        yield key, inner
        for dim, row_lengths in enumerate(lengths):
            yield tfexample_ragged_length_key(key, dim), row_lengths
    elif isinstance(value, tf.SparseTensor):
        yield key, value.values
        for dim, indices in enumerate(value.indices.numpy().T):
            yield tfexample_sparse_indices_key(key, dim), indices
        if store_shapes:
            yield f"_sh:{key}", value.dense_shape
    else:
        array = as_array(value)
        yield key, array
        if store_shapes and array.ndim >= 2:
            yield f"_sh:{key}", np.array(array.shape)


def _assemble(flat: tf.Tensor, parts: dict[str, dict[int, tf.Tensor]]) -> Any:
    if "rl" in parts:
        return tf.RaggedTensor.from_nested_row_lengths(flat, _in_order(parts["rl"]))
    if "sp" in parts:
        if "sh" not in parts:
            raise ValueError("it is sparse and has no shape. Write it with store_shapes=True.")
        return tf.SparseTensor(tf.stack(_in_order(parts["sp"]), axis=1), flat, parts["sh"][0])
    if "sh" in parts:
        return tf.reshape(flat, parts["sh"][0])
    return flat


def _in_order(by_dim: dict[int, tf.Tensor]) -> list[tf.Tensor]:
    if len(by_dim) > _MAX_RANK:
        raise ValueError(f"it has more than {_MAX_RANK} dimensions.")
    if max(by_dim) >= len(by_dim):
        raise ValueError(f"it has keys for the dimensions {sorted(by_dim)} only.")
    return [by_dim[dim] for dim in range(len(by_dim))]
