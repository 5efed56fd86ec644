"""Makes a preprocessor from a function of one example."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from textmix import tfdata
from textmix.core import recorder, seeds, tf_private
from textmix.core.errors import check_positive
from textmix.core.functions import function_name
from textmix.core.lazy import tf
from textmix.core.steps import Schema, Step
from textmix.tfdata import extending, python_in_graphs

_AUTOTUNE = -1  # The value of `tf.data.AUTOTUNE`.


def _in_tf_data(
    dataset: tf.data.Dataset, fn: Callable[..., Any], num_seeds: int, seed: int, parallel: Any
) -> tf.data.Dataset:
    if not num_seeds:
        return dataset.map(fn, num_parallel_calls=parallel)

    def seeded(index: tf.Tensor, element: Any) -> Any:
        return tfdata.mapping.call(
            fn, element, tfdata.mapping.seeds_in_graph(seed, index, [num_seeds, 2])
        )

    return dataset.enumerate().map(seeded, num_parallel_calls=parallel)


def map_over_dataset(
    fn: Callable[..., Any] | None = None,
    *,
    num_seeds: int | None = None,
    num_parallel_calls: int | None = _AUTOTUNE,
    batched: bool = False,
) -> Callable[..., Any]:
    """Decorates a TensorFlow function of one example, so that it takes and returns a dataset.

    Args:
      fn: The function. Its further arguments become those of the preprocessor.
      num_seeds: With 1, `fn` gets `seed`, a pair of integers that is fresh for each example. With
        more, it gets that many pairs as `seeds`.
      num_parallel_calls: With None or 1, a function with side effects sees the examples in order.
      batched: Whether `fn` takes many examples at once, stacked along a first dimension, and
        ragged where their shapes vary. It must treat each on its own and return as many.
    """
    if fn is None:
        return functools.partial(
            map_over_dataset,
            num_seeds=num_seeds,
            num_parallel_calls=num_parallel_calls,
            batched=batched,
        )
    if num_seeds is not None:
        check_positive("num_seeds", num_seeds)
    function = fn
    count = num_seeds or 0

    @functools.wraps(function)
    def preprocessor(dataset: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        seed = seeds.next_seed() if count else 0

        @tf.autograph.experimental.do_not_convert
        def bound(*parts: Any, **drawn: Any) -> Any:
            example = parts if type(dataset.element_spec) is tuple else parts[0]
            result = tf_private.with_autograph(function)(example, *args, **kwargs, **drawn)
            python_in_graphs.refuse_tensor_names(tf.nest.flatten(result))
            return result

        def in_tf_data(source: tf.data.Dataset) -> tf.data.Dataset:
            return _in_tf_data(source, bound, count, seed, num_parallel_calls)

        def in_graph(source: tf.data.Dataset) -> tf.data.Dataset:
            if not batched:
                return in_tf_data(source)
            return tfdata.mapping.over_batches(source, bound, count, seed)

        def steps(schema: Schema) -> list[Step]:
            step = tfdata.mapping.map_step(bound, schema, count, batched, seed)
            return [dataclasses.replace(step, name=function_name(function), graph=in_graph)]

        if batched or (extending.is_planned(dataset) and num_parallel_calls not in (None, 1)):
            return extending.extend(dataset, steps)
        return in_tf_data(dataset)

    preprocessor.textmix_options = (count, batched)  # type: ignore[attr-defined]
    return preprocessor


def set_preprocessor_seed(
    preprocessor_fn: Callable[..., Any], seed: int | None = None
) -> Callable[..., Any]:
    """Returns the preprocessor with a seed of its own, whatever the seed of the run."""

    @functools.wraps(preprocessor_fn)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        with seeds.map_seed_manager(seed):
            return preprocessor_fn(*args, **kwargs)

    seeded.textmix_options = seed  # type: ignore[attr-defined]
    if recorder.is_marked(preprocessor_fn):
        recorder.gives_steps(seeded)
    return preprocessor_fn if seed is None else seeded
