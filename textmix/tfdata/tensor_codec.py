"""How examples cross between columns and TensorFlow's tensors, many at a time.

Each leaf of a spec crosses in an *encoded* form: a list of its flat values, then the row lengths of
each dimension. A leaf of fixed shape needs only its values.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from textmix.core import columns, specs, tf_private
from textmix.core.errors import TextmixError
from textmix.core.specs import TEXT, Spec, is_fixed


def _own_spec(spec: Any) -> Spec:
    if spec is None or type(spec).__name__ == "NoneTensorSpec":
        return None
    is_tensor = isinstance(spec, tf.TensorSpec | tf.SparseTensorSpec) or (
        isinstance(spec, tf.RaggedTensorSpec) and spec.shape.rank is not None
    )
    if not is_tensor or spec.dtype in (tf.variant, tf.resource, tf.complex128):
        raise TextmixError(
            f"An example holds {spec}. Examples may hold dense, sparse and ragged tensors of "
            "numbers or strings, in dicts and tuples."
        )
    shape = None if spec.shape.rank is None else spec.shape.as_list()
    if isinstance(spec, tf.RaggedTensorSpec):
        return specs.ragged(shape, spec.dtype, spec.ragged_rank, spec.row_splits_dtype)
    return (specs.dense if isinstance(spec, tf.TensorSpec) else specs.sparse)(shape, spec.dtype)


def from_tf_spec(element_spec: Any) -> Spec:
    return tf.nest.map_structure(_own_spec, element_spec)


def to_tf_spec(spec: Spec) -> Any:
    def convert(tensor: specs.TensorSpec) -> Any:
        shape = None if tensor.rank is None else tensor.shape
        dtype = tensor.dtype.tensorflow
        if tensor.kind == "ragged":
            splits = tensor.splits_dtype.tensorflow
            return tf.RaggedTensorSpec(shape, dtype, tensor.ragged_rank, splits)
        return (tf.TensorSpec if tensor.kind == "dense" else tf.SparseTensorSpec)(shape, dtype)

    return specs.nested(spec, map(convert, specs.tensors(spec)))


def leaf_tensors(spec: Spec, element: Any) -> list[Any]:
    """Returns the tensor of each leaf of one element."""
    if (parts := specs.parts(spec)) is None:
        return [element]
    if specs.is_dense(spec):
        return [tf.shape(element, tf.int64), tf.reshape(element, [-1])]
    if isinstance(spec, specs.TensorSpec):
        return [element.dense_shape, tf.reshape(element.indices, [-1]), element.values]
    given = specs.children(element) if parts else {}
    return [leaf for key, part in parts.items() for leaf in leaf_tensors(part, given[key])]


def element_of(spec: Spec, tensors: Iterator[Any]) -> Any:
    """Puts one element together from its leaves' tensors. The inverse of `leaf_tensors`."""

    def build(tensor: specs.TensorSpec) -> Any:
        if specs.is_leaf(tensor):
            return next(tensors)
        shape = next(tensors)
        if tensor.kind == "dense":
            return tf.reshape(next(tensors), shape)
        indices = next(tensors)
        flat = next(tensors)
        rank = tf.size(shape) if tensor.rank is None else tensor.rank
        if tensor.rank is not None and None not in tensor.shape:
            shape = tf.constant(tensor.shape, tf.int64)
        indices = tf.reshape(indices, [tf.size(flat), rank])
        return tf.SparseTensor(indices, flat, tf.reshape(shape, [rank]))

    return specs.nested(spec, map(build, specs.tensors(spec)))


def dtypes(leaf: Any) -> list[tf.DType]:
    """Returns the types of the parts of an encoded leaf."""
    return [leaf.dtype.tensorflow] + [tf.int64] * (0 if is_fixed(leaf) else leaf.rank)


def grouped(leaves: Sequence[Any], flat: Sequence[Any]) -> list[list[Any]]:
    """Cuts several encoded leaves, laid end to end, into one list a leaf."""
    parts = iter(flat)
    return [[next(parts) for _ in dtypes(leaf)] for leaf in leaves]


def encode(leaf: Any, column: pa.Array) -> list[np.ndarray]:
    """Encodes a column. The values of a fixed leaf come in their shape."""
    size = len(column)
    levels = []
    fixed = is_fixed(leaf)
    for _ in range(leaf.rank):
        levels += [] if fixed else [columns.lengths(column)]
        column = columns.values(column)
    flat = columns.to_numpy(column).view(leaf.dtype.numpy)
    return [flat.reshape(size, *leaf.shape)] if fixed else [flat, *levels]


def decode(leaf: Any, encoded: Sequence[Any]) -> pa.Array:
    """The inverse of `encode`."""
    if leaf == TEXT and tf.is_tensor(encoded[0]):  # Joined, to make no object for each text.
        edges = columns.offsets_of(tf.raw_ops.StringLength(input=encoded[0]).numpy())
        joined = tf.raw_ops.ReduceJoin(inputs=encoded[0], reduction_indices=0).numpy()
        return columns.strings(joined, edges)
    flat, *levels = map(np.asarray, encoded)
    if leaf.dtype.stored != leaf.dtype.numpy:
        flat = flat.view(leaf.dtype.stored)
    if is_fixed(leaf):
        return columns.from_dense(flat)
    column = columns.from_numpy(flat.reshape(-1))
    for level in reversed(levels):
        column = columns.rows(column, level.reshape(-1))
    return column


def decode_examples(spec: Spec, parts: Sequence[Any], size: int) -> pa.Array:
    """Returns the column of examples whose leaves are encoded, end to end, in `parts`."""
    leaves = specs.leaves(spec)
    pairs = zip(leaves, grouped(leaves, [part.numpy() for part in parts]), strict=True)
    return specs.assemble(spec, (decode(*pair) for pair in pairs), size)


def encode_element(spec: Spec, element: Any) -> tuple[tf.Tensor, ...]:
    """Returns a mark that counts the element, and then its encoded leaves, end to end."""
    pairs = zip(specs.leaves(spec), leaf_tensors(spec, element), strict=True)
    return (tf.constant(True), *(part for pair in pairs for part in encode_example(*pair)))


def indexed(encoded: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Turns an encoded leaf's lengths into offsets, for `example_at`."""
    return [encoded[0], *(tf.pad(tf.cumsum(level), [[1, 0]]) for level in encoded[1:])]


def example_at(leaf: Any, indexed_leaf: Sequence[tf.Tensor], index: tf.Tensor) -> Any:
    flat, *levels = indexed_leaf
    if is_fixed(leaf):
        return tf.ensure_shape(flat[index], leaf.shape)
    ragged_rank = leaf.ragged_rank
    low = index
    high = index + 1
    splits = []
    shape = []
    for depth, level in enumerate(levels):
        count = high - low
        start = level[low]
        stop = level[high]
        if 0 < depth <= ragged_rank:
            splits.append(tf.cast(level[low : high + 1] - start, leaf.splits_dtype.tensorflow))
        if depth == ragged_rank:
            shape.append(stop - start)
        elif depth > ragged_rank:
            known = leaf.shape[depth]
            shape.append((stop - start) // tf.maximum(count, 1) if known is None else known)
        low = start
        high = stop
    dense = flat[low:high]
    if len(shape) > 1:
        dense = tf.reshape(dense, tf.stack([tf.cast(size, tf.int64) for size in shape]))
    if not splits:
        return tf.ensure_shape(dense, leaf.shape)
    ragged = tf.RaggedTensor.from_nested_row_splits(dense, splits, validate=False)
    tf_private.set_ragged_shape(ragged, leaf.shape)
    return ragged


def vector_of(leaf: Any, column: pa.Array) -> tf.Tensor:
    """Returns a column of scalars as a tensor. Text crosses joined, and is cut by TensorFlow."""
    if leaf != TEXT:
        return batch_of(leaf, encode(leaf, column))
    edges = columns.offsets(column)
    joined = column.buffers()[2][edges[0] : edges[-1]].to_pybytes()
    return tf.raw_ops.Substr(input=joined, pos=edges[:-1] - edges[0], len=np.diff(edges))


def batch_of(leaf: Any, encoded: Sequence[Any]) -> Any:
    """Returns the examples of an encoded leaf as one tensor, ragged unless the leaf is fixed."""
    if is_fixed(leaf):
        return tf.convert_to_tensor(encoded[0], leaf.dtype.tensorflow)
    flat = tf.convert_to_tensor(encoded[0], leaf.dtype.tensorflow)
    return tf.RaggedTensor.from_nested_row_lengths(flat, list(encoded[1:]), validate=False)


def encode_batch(leaf: Any, batch: Any) -> list[tf.Tensor]:
    """Encodes a tensor whose first dimension counts the examples."""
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


def encode_example(leaf: Any, example: Any) -> list[tf.Tensor]:
    """Encodes one example's leaf. Stack the parts of fixed leaves, and join the others."""
    if is_fixed(leaf):
        return [example]
    flat, *levels = encode_batch(leaf, example)
    ragged = isinstance(example, tf.RaggedTensor)
    count = tf.cast(example.nrows(), tf.int64) if ragged else tf.shape(example, tf.int64)[0]
    return [flat, count[None], *levels]
