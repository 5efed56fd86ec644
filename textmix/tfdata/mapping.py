"""Turns a user's TensorFlow function into a block step.

Features that the function hands on untouched never leave their columns. What it computes runs
on whole vectors if `vectorize` allows, and else in one graph loop over the block.
"""

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from textmix.core import columns, seeds, specs, tf_private
from textmix.core.blocks import Block, Count
from textmix.core.errors import TextmixError
from textmix.core.functions import function_name
from textmix.core.projection import FieldUse, Path
from textmix.core.steps import Schema, Step
from textmix.tfdata import nondeterminism, python_in_graphs, tensor_codec, vectorize

# Stateful ops whose results do not depend on the order of the calls.
_HARMLESS = ("Assert", "LookupTableFind", "Sentencepiece", "If", "While", "StatefulPartitionedCall")
# Each part of a remote job counts its elements from 0, so an int64 tensor tells their draws apart.
GRAPH_SALT: contextvars.ContextVar[Any] = contextvars.ContextVar("salt", default=0)


def normalized(value: Any) -> Any:
    """Returns a function's result as tf.data would hold it."""
    if isinstance(value, Mapping):
        return {key: normalized(part) for key, part in value.items()}
    if isinstance(value, tuple):
        parts = map(normalized, value)
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if value is None or isinstance(value, tf.RaggedTensor | tf.SparseTensor | tf.data.Dataset):
        return value
    return tf.convert_to_tensor(value)


def call(fn: Callable[..., Any], element: Any, seed_pairs: Any = None) -> Any:
    """Calls a function as `Dataset.map` does, with `seed` or `seeds` if there are pairs."""
    options = {}
    if seed_pairs is not None:
        count = seed_pairs.shape[-2]
        options = {"seed": seed_pairs[..., 0, :]} if count == 1 else {"seeds": seed_pairs}
    result = tf_private.with_autograph(fn)(
        *(element if type(element) is tuple else [element]), **options
    )
    return normalized(tuple(result) if isinstance(result, list) else result)


def _spec_of(value: Any) -> Any:
    return tf.nest.map_structure(lambda v: v if v is None else tf.type_spec_from_value(v), value)


def _batched_spec(leaf: Any) -> Any:
    if specs.is_fixed(leaf):
        return tf.TensorSpec([None, *leaf.shape], leaf.dtype.tensorflow)
    return tf.RaggedTensorSpec([None] * (leaf.rank + 1), leaf.dtype.tensorflow)


def _unbatched_spec(spec: Any) -> Any:
    if not isinstance(spec, tf.TensorSpec | tf.RaggedTensorSpec) or not spec.shape.rank:
        raise TextmixError(
            f"With batched=True, each result needs a first dimension for the examples: {spec}."
        )
    if getattr(spec, "ragged_rank", 0) > 1:
        return tf.RaggedTensorSpec(spec.shape[1:], spec.dtype, spec.ragged_rank - 1)
    return tf.TensorSpec(spec.shape[1:], spec.dtype)


def _leaf_paths(spec: specs.Spec, path: Path = ()) -> list[Path]:
    """Returns the field to which each leaf of a spec belongs."""
    if not isinstance(spec, Mapping):
        return [path] * len(specs.leaves(spec))
    return [leaf_path for key in sorted(spec) for leaf_path in _leaf_paths(spec[key], (*path, key))]


class Traced:
    """A function traced on the leaves of an example, or of a batch."""

    def __init__(
        self, fn: Callable[..., Any], spec: specs.Spec, num_seeds: int = 0, batched: bool = False
    ):
        self._input_spec = spec
        self._leaves = specs.leaves(spec)
        self._handed_on: list[int | None] = []  # For each output, the input that it is.
        self._computed: list[Any] = []
        if num_seeds:
            self._leaves = [*self._leaves, specs.dense([num_seeds, 2], tf.int64)]

        def on_leaves(*given: Any) -> list[Any]:
            element = tensor_codec.element_of(spec, iter(given))
            result = call(fn, element, given[-1] if num_seeds else None)
            result_spec = _spec_of(result)
            if batched:
                result_spec = tf.nest.map_structure(_unbatched_spec, result_spec)
            self.spec = tensor_codec.from_tf_spec(result_spec)
            leaves = specs.leaves(self.spec)
            outputs = tensor_codec.leaf_tensors(self.spec, result)
            index_of = {id(tensor): index for index, tensor in enumerate(given)}
            self._handed_on = [index_of.get(id(output)) for output in outputs]
            self._computed = [v for v, i in zip(leaves, self._handed_on, strict=True) if i is None]
            return [v for v, i in zip(outputs, self._handed_on, strict=True) if i is None]

        signature = list(map(_batched_spec if batched else tensor_codec.to_tf_spec, self._leaves))
        traced = tf.function(tf.autograph.experimental.do_not_convert(on_leaves), autograph=False)
        self._function = traced.get_concrete_function(*signature)
        nodes = list(nondeterminism.nodes(self._function.graph))
        python_in_graphs.refuse_tensor_names(python_in_graphs.used_texts(nodes))
        self.ops = {node.op for node in nodes}
        placeholders = iter(self._function.graph.inputs)
        self._used = [
            sum(len(next(placeholders).consumers()) for _ in tf.nest.flatten(s, True))
            for s in signature
        ]
        self.per_example = False
        self._compute: Callable[[Sequence[pa.Array], int], list[Any]]
        if not self._computed and self.ops <= {"Placeholder", "NoOp"}:
            self._compute = lambda inputs, size: []
        elif batched:
            self._compute = self._on_batch
        elif lifted := vectorize.lift(self._function):
            self._lifted = lifted
            self._compute = self._on_vectors
        else:
            self.per_example = True
            self._loop = tf.function(self._graph_loop, autograph=False, reduce_retracing=True)
            self._looped = self._loop.get_concrete_function(
                tf.TensorSpec([], tf.int64), *self._encoded_specs()
            )
            self._compute = self._in_loop

    def _encoded_specs(self) -> list[tf.TensorSpec]:
        return [
            tf.TensorSpec([None, *leaf.shape] if specs.is_fixed(leaf) else [None], dtype)
            for leaf in self._leaves
            for dtype in tensor_codec.dtypes(leaf)
        ]

    def _on_vectors(self, inputs: Sequence[pa.Array], size: int) -> list[Any]:
        vectors = [
            tensor_codec.vector_of(leaf, column) if used else None
            for leaf, column, used in zip(self._leaves, inputs, self._used, strict=True)
        ]
        return [[result] for result in self._lifted(vectors, size)]

    def _on_batch(self, inputs: Sequence[pa.Array], size: int) -> list[Any]:
        pairs = zip(self._leaves, inputs, strict=True)
        results = self._function(
            *(tensor_codec.batch_of(leaf, tensor_codec.encode(leaf, c)) for leaf, c in pairs)
        )
        if wrong := [result.shape[0] for result in results if result.shape[0] != size]:
            raise TextmixError(f"it returned {wrong[0]} examples for {size}; return as many.")
        return [
            tensor_codec.encode_batch(*pair) for pair in zip(self._computed, results, strict=True)
        ]

    def _in_loop(self, inputs: Sequence[pa.Array], size: int) -> list[Any]:
        parts = [
            part
            for pair in zip(self._leaves, inputs, strict=True)
            for part in tensor_codec.encode(*pair)
        ]
        tensors = [
            tf.constant(p, s.dtype) for p, s in zip(parts, self._encoded_specs(), strict=True)
        ]
        return tensor_codec.grouped(
            self._computed, self._looped(tf.constant(size, tf.int64), *tensors)
        )

    def _graph_loop(self, size: tf.Tensor, *parts: tf.Tensor) -> list[tf.Tensor]:
        encoded = [
            tensor_codec.indexed(encoded_leaf)
            for encoded_leaf in tensor_codec.grouped(self._leaves, parts)
        ]
        outputs = [(leaf, dtype) for leaf in self._computed for dtype in tensor_codec.dtypes(leaf)]

        def body(index: tf.Tensor, *arrays: tf.TensorArray) -> list[Any]:
            example = [
                tensor_codec.example_at(*p, index) for p in zip(self._leaves, encoded, strict=True)
            ]
            pairs = zip(self._computed, self._function(*example), strict=True)
            encoded_parts = [part for pair in pairs for part in tensor_codec.encode_example(*pair)]
            slot = tf.cast(index, tf.int32)
            return [
                index + 1,
                *(a.write(slot, p) for a, p in zip(arrays, encoded_parts, strict=True)),
            ]

        start = [
            tf.TensorArray(
                dtype,
                tf.cast(size, tf.int32),
                infer_shape=False,
                element_shape=leaf.shape if specs.is_fixed(leaf) else [None],
            )
            for leaf, dtype in outputs
        ]
        first = tf.constant(0, tf.int64)
        arrays = tf.nest.flatten(tf.while_loop(lambda i, *_: i < size, body, [first, *start]))[1:]
        pairs = zip(outputs, arrays, strict=True)
        return [a.stack() if specs.is_fixed(leaf) else a.concat() for (leaf, _), a in pairs]

    def __call__(self, data: pa.Array, seed_pairs: np.ndarray | None = None) -> pa.Array:
        inputs = specs.leaf_columns(self._input_spec, data)
        if seed_pairs is not None:
            inputs.append(columns.from_dense(seed_pairs))
        with tf.device("/CPU:0"):
            encoded = self._compute(inputs, len(data))
        computed = (
            tensor_codec.decode(*pair) for pair in zip(self._computed, encoded, strict=True)
        )
        leaves = (next(computed) if index is None else inputs[index] for index in self._handed_on)
        return specs.assemble(self.spec, leaves, len(data))

    def use(self, hands_all_on: bool = False) -> FieldUse:
        """Says which fields the function computes with, and which it hands on."""
        given = _leaf_paths(self._input_spec)
        made = _leaf_paths(self.spec)
        pairs = [
            (p, given[i])
            for p, i in zip(made, self._handed_on, strict=True)
            if i is not None and i < len(given)
        ]
        reads = [path for path, used in zip(given, self._used, strict=False) if used]
        # A tuple is one field, which several fields may enter.
        reads += [old for new, old in pairs if made.count(new) > 1 or not new]
        return FieldUse(reads, origins=None if hands_all_on else dict(pairs))

    @property
    def nondeterminism(self) -> str | None:
        return nondeterminism.UNSEEDED if any(map(nondeterminism.draws, self.ops)) else None

    @property
    def is_pure(self) -> bool:
        """Whether the examples may be taken in any order, by several threads."""
        stateful = [op for op in self._function.graph.get_operations() if op.op_def.is_stateful]
        effects = self.nondeterminism or any(
            op.startswith(("Assign", "EagerPyFunc")) for op in self.ops
        )
        return not effects and all(op.type.startswith(_HARMLESS) for op in stateful)


def seed_pairs(keys: np.ndarray, seed: int, count: int) -> np.ndarray:
    """Returns `count` pairs of 31-bit integers for each key, so that they fit int32 too."""
    lanes = seeds.scramble(np.arange(2 * count), seed)
    drawn = seeds.scramble(keys[:, None], lanes) >> np.uint64(33)
    return drawn.astype(np.int64).reshape(-1, count, 2)


def seeds_in_graph(seed: int, index: tf.Tensor, shape: Any) -> tf.Tensor:
    """Graph version of `seed_pairs`. It derives seeds from the element's index."""
    key = tf.stack([tf.bitwise.bitwise_xor(tf.constant(seed, tf.int64), GRAPH_SALT.get()), index])
    return tf.random.stateless_uniform(shape, key, 0, 2**31, tf.int64)


def over_batches(
    dataset: tf.data.Dataset, fn: Callable[..., Any], num_seeds: int, seed: int
) -> tf.data.Dataset:
    """Applies a function of many examples in tf.data alone, to one example at a time."""

    def one(index: tf.Tensor, batch: Any) -> Any:
        pairs = seeds_in_graph(seed, index, [1, num_seeds, 2]) if num_seeds else None
        return tf.nest.map_structure(lambda value: value[0], call(fn, batch, pairs))

    return dataset.ragged_batch(1).enumerate().map(one)


def map_step(
    fn: Callable[..., Any], schema: Schema, num_seeds: int = 0, batched: bool = False, seed: int = 0
) -> Step:
    return _step(fn, Traced(fn, schema.spec, num_seeds, batched), schema, num_seeds, seed)


def _step(
    fn: Callable[..., Any], traced: Traced, schema: Schema, num_seeds: int = 0, seed: int = 0
) -> Step:
    def run(block: Block) -> Block:
        pairs = seed_pairs(block.keys, seed, num_seeds) if num_seeds else None
        return block.with_data(traced(block.data, pairs))

    after = schema.with_spec(traced.spec)
    return Step(
        function_name(fn),
        after,
        run,
        traced.per_example,
        traced.nondeterminism,
        lambda ds: ds.map(fn),
        use=traced.use(),
    )


def pure_map(fn: Callable[..., Any], schema: Schema) -> Step | None:
    """Returns the step for `dataset.map(fn)`, or None if only tf.data can keep its meaning."""
    try:
        traced = Traced(fn, schema.spec)
    except python_in_graphs.TensorNameInText:
        raise
    except TextmixError:
        return None
    return _step(fn, traced, schema) if traced.is_pure else None


def pure_filter(predicate: Callable[..., Any], schema: Schema) -> Step | None:
    """Returns the step for `dataset.filter(predicate)`, or None as for `pure_map`."""
    traced = Traced(predicate, schema.spec)
    if not traced.is_pure or traced.spec != specs.dense([], tf.bool):
        return None
    return Step(
        f"filter {function_name(predicate)}",
        schema,
        lambda block: block.filtered(columns.to_numpy(traced(block.data)), Count.FILTERED),
        traced.per_example,
        graph=lambda dataset: dataset.filter(predicate),
        use=traced.use(hands_all_on=True),
    )


def stateless_shuffle(value: Any, seed: Any) -> tf.Tensor:
    """Returns a tensor's elements permuted by a seed of two integers, in the same shape."""
    value = tf.convert_to_tensor(value)
    flat = tf.reshape(value, [-1])
    draws = tf.random.stateless_uniform(tf.shape(flat), seed, dtype=tf.float64)
    return tf.reshape(tf.gather(flat, tf.argsort(draws, stable=True)), tf.shape(value))
