"""How examples cross between columns and TensorFlow, many at a time.

Any element that tf.data can hold is first simplified to *leaves*: dense tensors of known rank,
and ragged tensors. A leaf crosses as a *wire*: its flat values, then the row lengths of each
dimension. A leaf of fixed shape needs only its values.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from textmix.core import columns
from textmix.core.errors import TextmixError

Spec = Any  # A tf.data element spec: tensor specs, nested in dicts and tuples.
_VECTOR, _TEXT = tf.TensorSpec([None], tf.int64), tf.TensorSpec([], tf.string)
# Arrow lacks these types, so their bits travel as integers of the same width.
_STAND_INS = {tf.bfloat16: np.uint16, tf.complex64: np.uint64}


def _children(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Mapping):
        return {str(key): value[key] for key in sorted(value)}
    if isinstance(value, tuple):
        return {str(index): part for index, part in enumerate(value)}
    return None


def _parts(spec: Any) -> dict[str, Any] | None:
    """Returns the simpler specs that stand for a spec, or None for a leaf."""
    if spec is None or type(spec).__name__ == "NoneTensorSpec":
        return {}
    if isinstance(spec, tf.SparseTensorSpec):
        flat = tf.TensorSpec([None], spec.dtype)
        return {"dense_shape": _VECTOR, "indices": _VECTOR, "values": flat}
    if isinstance(spec, tf.TensorSpec) and spec.shape.rank is None:
        return {"shape": _VECTOR, "values": tf.TensorSpec([None], spec.dtype)}
    return _children(spec)


def leaves(spec: Spec) -> list[Any]:
    if (parts := _parts(spec)) is not None:
        return [leaf for part in parts.values() for leaf in leaves(part)]
    if (
        not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec)
        or spec.shape.rank is None
        or spec.dtype in (tf.variant, tf.resource, tf.complex128)
    ):
        raise TextmixError(
            f"An example holds {spec}. Examples may hold dense, sparse and ragged tensors of "
            "numbers or strings, in dicts and tuples."
        )
    return [spec]


def leaf_columns(spec: Spec, column: pa.Array) -> list[pa.Array]:
    if (parts := _parts(spec)) is None:
        return [column]
    return [leaf for key, part in parts.items() for leaf in leaf_columns(part, column.field(key))]


def assemble(spec: Spec, found: Iterator[pa.Array], size: int) -> pa.Array:
    """The inverse of `leaf_columns`."""
    if (parts := _parts(spec)) is None:
        return next(found)
    return columns.struct({key: assemble(part, found, size) for key, part in parts.items()}, size)


def leaf_tensors(spec: Spec, element: Any) -> list[Any]:
    if (parts := _parts(spec)) is None:
        return [element]
    if isinstance(spec, tf.SparseTensorSpec):
        return [element.dense_shape, tf.reshape(element.indices, [-1]), element.values]
    if isinstance(spec, tf.TensorSpec):
        return [tf.shape(element, tf.int64), tf.reshape(element, [-1])]
    given = _children(element) or {}
    return [leaf for key, part in parts.items() for leaf in leaf_tensors(part, given[key])]


def element_of(spec: Spec, found: Iterator[Any]) -> Any:
    """The inverse of `leaf_tensors`."""
    if (parts := _parts(spec)) is None:
        return next(found)
    built = [element_of(part, found) for part in parts.values()]
    if isinstance(spec, tf.SparseTensorSpec):
        shape, indices, flat = built
        rank = tf.size(shape) if spec.shape.rank is None else spec.shape.rank
        indices = tf.reshape(indices, [tf.size(flat), rank])
        if spec.shape.is_fully_defined():
            shape = tf.constant(spec.shape.as_list(), tf.int64)
        return tf.SparseTensor(indices, flat, tf.reshape(shape, [rank]))
    if isinstance(spec, tf.TensorSpec):
        return tf.reshape(built[1], built[0])
    if isinstance(spec, Mapping):
        by_key = dict(zip(sorted(spec), built, strict=True))
        return {key: by_key[key] for key in spec}
    if isinstance(spec, tuple):
        return type(spec)(*built) if hasattr(spec, "_fields") else tuple(built)
    return None


def is_fixed(leaf: Any) -> bool:
    return isinstance(leaf, tf.TensorSpec) and leaf.shape.is_fully_defined()


def dtypes(leaf: Any) -> list[tf.DType]:
    """Returns the types of the parts of a leaf's wire."""
    return [leaf.dtype] + [tf.int64] * (0 if is_fixed(leaf) else leaf.shape.rank)


def grouped(specs: Sequence[Any], flat: Sequence[Any]) -> list[list[Any]]:
    """Cuts the wires of several leaves, laid end to end, into one list a leaf."""
    parts = iter(flat)
    return [[next(parts) for _ in dtypes(leaf)] for leaf in specs]


def send(leaf: Any, column: pa.Array) -> list[np.ndarray]:
    """Returns a column's wire. The values of a fixed leaf come in their shape."""
    size, levels, fixed = len(column), [], is_fixed(leaf)
    for _ in range(leaf.shape.rank):
        levels += [] if fixed else [columns.lengths(column)]
        column = columns.values(column)
    flat = columns.to_numpy(column)
    if leaf.dtype in _STAND_INS:
        flat = flat.view(leaf.dtype.as_numpy_dtype)
    return [flat.reshape(size, *leaf.shape)] if fixed else [flat, *levels]


def receive(leaf: Any, wire: Sequence[Any]) -> pa.Array:
    """The inverse of `send`."""
    if leaf == _TEXT and tf.is_tensor(wire[0]):  # Joined, to make no object for each text.
        edges = columns.offsets_of(tf.raw_ops.StringLength(input=wire[0]).numpy())
        joined = tf.raw_ops.ReduceJoin(inputs=wire[0], reduction_indices=0).numpy()
        return columns.strings(joined, edges)
    flat, *levels = map(np.asarray, wire)
    if leaf.dtype in _STAND_INS:
        flat = flat.view(_STAND_INS[leaf.dtype])
    if is_fixed(leaf):
        return columns.from_dense(flat)
    column = columns.from_numpy(flat.reshape(-1))
    for level in reversed(levels):
        column = columns.rows(column, level.reshape(-1))
    return column


def empty(spec: Spec) -> pa.Array:
    """Returns the column of no examples."""
    found = []
    for leaf in leaves(spec):
        shape = [0, *leaf.shape] if is_fixed(leaf) else [0]
        wire = [np.zeros(shape, dtype.as_numpy_dtype) for dtype in dtypes(leaf)]
        found.append(receive(leaf, wire))
    return assemble(spec, iter(found), 0)


def indexed(wire: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Turns a wire's lengths into offsets, for `example_at`."""
    return [wire[0], *(tf.pad(tf.cumsum(level), [[1, 0]]) for level in wire[1:])]


def example_at(leaf: Any, index_wire: Sequence[tf.Tensor], index: tf.Tensor) -> Any:
    flat, *levels = index_wire
    if is_fixed(leaf):
        return tf.ensure_shape(flat[index], leaf.shape)
    ragged_rank = getattr(leaf, "ragged_rank", 0)
    low, high, splits, shape = index, index + 1, [], []
    for depth, level in enumerate(levels):
        count, start, stop = high - low, level[low], level[high]
        if 0 < depth <= ragged_rank:
            splits.append(tf.cast(level[low : high + 1] - start, leaf.row_splits_dtype))
        if depth == ragged_rank:
            shape.append(stop - start)
        elif depth > ragged_rank:
            known = leaf.shape[depth]
            shape.append((stop - start) // tf.maximum(count, 1) if known is None else known)
        low, high = start, stop
    dense = flat[low:high]
    if len(shape) > 1:
        dense = tf.reshape(dense, tf.stack([tf.cast(size, tf.int64) for size in shape]))
    if not splits:
        return tf.ensure_shape(dense, leaf.shape)
    ragged = tf.RaggedTensor.from_nested_row_splits(dense, splits, validate=False)
    return tf.RaggedTensor._set_shape(ragged, leaf.shape) or ragged


def vector_of(leaf: Any, column: pa.Array) -> tf.Tensor:
    """Returns a column of scalars as a tensor. Text crosses joined, and is cut by TensorFlow."""
    if leaf != _TEXT:
        return batch_of(leaf, send(leaf, column))
    edges = columns.offsets(column)
    joined = column.buffers()[2][edges[0] : edges[-1]].to_pybytes()
    return tf.raw_ops.Substr(input=joined, pos=edges[:-1] - edges[0], len=np.diff(edges))


def batch_of(leaf: Any, wire: Sequence[Any]) -> Any:
    """Returns all the examples of a wire as one tensor, ragged unless the leaf is fixed."""
    if is_fixed(leaf):
        return tf.convert_to_tensor(wire[0], leaf.dtype)
    flat = tf.convert_to_tensor(wire[0], leaf.dtype)
    return tf.RaggedTensor.from_nested_row_lengths(flat, list(wire[1:]), validate=False)


def wire_of_batch(leaf: Any, batch: Any) -> list[tf.Tensor]:
    """Returns the wire of a tensor whose first dimension counts the examples."""
    if is_fixed(leaf):
        return [batch]
    levels = []
    if isinstance(batch, tf.RaggedTensor):
        levels = [tf.cast(level, tf.int64) for level in batch.nested_row_lengths()]
        batch = batch.flat_values
    shape = tf.shape(batch, tf.int64)
    for axis in range(1, batch.shape.rank):
        levels.append(tf.fill([tf.reduce_prod(shape[:axis])], shape[axis]))
    return [tf.reshape(batch, [-1]), *levels]


def wire_of_example(leaf: Any, example: Any) -> list[tf.Tensor]:
    """Returns one example's wire. Stack the parts of fixed leaves, and concatenate the others."""
    if is_fixed(leaf):
        return [example]
    flat, *levels = wire_of_batch(leaf, example)
    ragged = isinstance(example, tf.RaggedTensor)
    count = tf.cast(example.nrows(), tf.int64) if ragged else tf.shape(example, tf.int64)[0]
    return [flat, count[None], *levels]
