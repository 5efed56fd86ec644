"""A data set's samples in memory, so that a batch of any of them costs only that batch."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from textmix.batching.checks import check_finite
from textmix.core.errors import TextmixError

Batcher = Callable[[tf.data.Dataset, Any], tf.data.Dataset]

_READ_SIZE = 256
_STRING_OVERHEAD = 24


def memory_limit() -> int:
    """Returns half of the machine's memory: joining the pieces needs them twice for a moment."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


class SampleStore:
    """Reads a data set once, and holds one column for each tensor of a sample.

    A tensor of fixed shape is stacked. Any other is serialized, so that no padding is held.
    """

    def __init__(self, dataset: tf.data.Dataset, max_bytes: int) -> None:
        check_finite(dataset)
        self._spec = dataset.element_spec
        self._leaves = tf.nest.flatten(self._spec, expand_composites=True)
        self._fixed = all(map(_is_fixed, tf.nest.flatten(self._spec)))
        # The largest shape of each tensor, or an empty one where its rank is unknown.
        self.largest = [
            np.array([size or 0 for size in (leaf.shape if leaf.shape.rank else [])], np.int32)
            for leaf in self._leaves
        ]
        if self._fixed:  # Spares a map over single samples, which costs more than all the rest.
            blocks = dataset.batch(_READ_SIZE).map(lambda *rows: (tuple(tf.nest.flatten(rows)), ()))
        else:
            blocks = dataset.map(self._encode).batch(_READ_SIZE)
        pieces: list[list[tf.Tensor]] = []
        held = 0
        for columns, shapes in blocks:
            held += sum(map(_bytes_in, columns))
            if held > max_bytes:
                raise TextmixError(
                    f"Sampling holds the data set in memory, and it takes more than the limit of "
                    f"{max_bytes:,} bytes. Make sure that it ends, or sample ids and read the "
                    "data afterwards."
                )
            pieces.append(columns)
            for largest, shape in zip(self.largest, shapes, strict=False):
                np.maximum(largest, shape.numpy().max(axis=0), out=largest)
        if not pieces:
            raise TextmixError("The data set is empty, so there is nothing to sample.")
        self._columns = [tf.concat(column, 0) for column in zip(*pieces, strict=True)]
        self.size = len(self._columns[0])

    def batch(self, indices: tf.Tensor, batcher: Batcher) -> Any:
        """Returns the samples at `indices`, which may be empty, joined as `batcher` joins them."""
        if self._fixed:
            rows = [tf.gather(column, indices) for column in self._columns]
            return tf.nest.pack_sequence_as(self._spec, rows)
        # tf.data makes no empty batch, so for one we batch a sample and then cut it off.
        count = tf.size(indices, tf.int64)
        chosen = tf.concat([indices, [0]], 0)[: tf.maximum(count, 1)]
        rows = [tf.gather(column, chosen) for column in self._columns]
        samples = tf.data.Dataset.from_tensor_slices(tuple(rows)).map(self._decode)
        batch = batcher(samples, tf.maximum(count, 1)).get_single_element()
        return tf.nest.map_structure(lambda part: _first_rows(part, count), batch)

    def _encode(self, *sample: Any) -> tuple[Any, Any]:
        columns = []
        shapes = []
        tensors = tf.nest.flatten(sample, expand_composites=True)
        for tensor, leaf in zip(tensors, self._leaves, strict=True):
            columns.append(tensor if _is_fixed(leaf) else tf.io.serialize_tensor(tensor))
            shapes.append(tf.shape(tensor)[: leaf.shape.rank or 0])
        return tuple(columns), tuple(shapes)

    def _decode(self, *columns: tf.Tensor) -> Any:
        tensors = [
            column
            if _is_fixed(leaf)
            else tf.ensure_shape(tf.io.parse_tensor(column, leaf.dtype), leaf.shape)
            for column, leaf in zip(columns, self._leaves, strict=True)
        ]
        return tf.nest.pack_sequence_as(self._spec, tensors, expand_composites=True)


def _is_fixed(spec: tf.TypeSpec) -> bool:
    return isinstance(spec, tf.TensorSpec) and spec.shape.is_fully_defined()


def _bytes_in(column: tf.Tensor) -> int:
    count = column.shape.num_elements()
    if column.dtype == tf.string:
        return int(tf.strings.length(column).numpy().sum()) + count * _STRING_OVERHEAD
    return count * column.dtype.size


def _first_rows(part: Any, count: tf.Tensor) -> Any:
    if isinstance(part, tf.SparseTensor):
        shape = tf.concat([[count], part.dense_shape[1:]], 0)
        return tf.sparse.slice(part, tf.zeros_like(shape), shape)
    return None if part is None else part[:count]
