"""Steps that run a plain Python function on each example."""

from __future__ import annotations

import dataclasses
import functools
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core import columns, dtypes, seeds, specs
from textmix.core.blocks import KEY, Block, Count
from textmix.core.errors import TextmixError
from textmix.core.functions import function_name, parameters
from textmix.core.lazy import tf
from textmix.core.projection import EVERY_FIELD, RECORD, FieldUse, Path, Projection
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.formats import python_values, tables
from textmix.preprocessors.trials import Results, Trial
from textmix.tfdata import extending

# Types come from this many results, or from fewer if this many examples give at least one.
_SAMPLE_RESULTS = 64
_SAMPLE_EXAMPLES = 1000
_KEPT: Results = ({},)
_USE = FieldUse(written=EVERY_FIELD, origins={})


def map_python(
    fn: Callable[..., Any] | None = None, *, output_types: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Makes a preprocessor of a plain Python function of one example. It is also a decorator.

    Args:
      fn: Takes an example, with text as `str` and tokens as a NumPy array. Right after a source or
        another Python step, that is the record as it was written, with its nulls. Returns a dict,
        a list of dicts, or None to drop the example. If it names `rng`, it gets a
        `numpy.random.Generator` that is seeded for this example and epoch. Its further arguments
        become those of the preprocessor. It may run more than once on an example, and must give
        the same result each time.
      output_types: The type of every field of the results, such as
        `{"text": str, "targets": list[np.int32]}`. By default, those of the split's first results.
    """
    if fn is None:
        return functools.partial(map_python, output_types=output_types)
    if not isinstance(output_types, Mapping | None):
        raise TextmixError(
            f"output_types must be a dict such as {{'text': str}}: {output_types!r}."
        )
    stated = None if output_types is None else _stated(output_types)
    return _preprocessor(fn, stated, is_filter=False)


def filter_python(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a preprocessor that keeps the examples for which a plain Python function is true.

    `fn` is called as by `map_python`. The examples that it drops are counted.
    """
    return _preprocessor(fn, None, is_filter=True)


def _stated(kind: Any, rank: int = 0) -> specs.Spec:
    if isinstance(kind, Mapping):
        return {key: _stated(part, rank) for key, part in kind.items()}
    if typing.get_origin(kind) is list:
        return _stated(typing.get_args(kind)[0], rank + 1)
    if kind in (str, bytes, int, float, bool):
        return python_values.infer([kind()], rank=rank)
    if kind is None or kind in (list, dict, np.ndarray):
        raise TextmixError(f"output_types needs types such as str or list[int], not {kind!r}.")
    return tables.listed(dtypes.as_dtype(kind), rank)


def _preprocessor(fn: Callable[..., Any], stated: Any, is_filter: bool) -> Callable[..., Any]:
    maker = "filter_python" if is_filter else "map_python"
    if not callable(fn):
        raise TextmixError(f"{maker} needs a function of one example, not {fn!r}.")

    @functools.wraps(fn, updated=())
    def preprocessor(dataset: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        seed = seeds.next_seed() if "rng" in parameters(fn) and "rng" not in kwargs else None

        def steps(schema: Schema) -> list[Step]:
            function = _Function(fn, args, kwargs, seed, is_filter, schema)
            if stated is None and not is_filter:
                return [function.step(function.result_spec(dataset))]
            results = function.sample(dataset, is_filter) if extending.has_sample(dataset) else []
            if not is_filter:
                return [function.step(stated)]
            return [function.step(_with_kept_fields(schema.spec, results))]

        return extending.extend(dataset, steps)

    preprocessor.__name__ = function_name(fn)
    preprocessor.textmix_options = (maker, repr(stated))  # type: ignore[attr-defined]
    return gives_steps(preprocessor)


@dataclasses.dataclass(frozen=True)
class _Function:
    """A user's function with its arguments, and the schema of the examples that it gets."""

    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    seed: int | None
    is_filter: bool
    schema: Schema
    trial: Trial = dataclasses.field(default_factory=Trial)

    def _examples(self, block: Block) -> list[Any]:
        return python_values.examples(block.data, self.schema.spec)

    def _called(self, block: Block, backwards: bool = False) -> list[Results]:
        """Returns the results of each example. That of a filter is an empty dict, if it is kept."""
        examples = self._examples(block)
        example_seeds = [] if self.seed is None else seeds.scramble(block.keys, self.seed).tolist()
        results: list[Results] = [()] * len(examples)
        for index in range(len(examples))[:: -1 if backwards else 1]:
            options = self.kwargs
            if example_seeds:
                options = {**options, "rng": np.random.default_rng(example_seeds[index])}
            returned = self.fn(examples[index], *self.args, **options)
            if not self.is_filter:
                results[index] = _as_list(returned)
            elif returned:
                results[index] = _KEPT
        return results

    def _regrouped(self, block: Block, results_by_example: list[Results]) -> Block:
        """Returns a block with a row for each result."""
        counts = np.array(list(map(len, results_by_example)), np.int64)
        block = block.filtered(counts > 0, Count.FILTERED)
        counts = counts[counts > 0]
        if (counts > 1).any():
            origins = np.repeat(np.arange(len(block)), counts)
            block = block.regrouped(columns.take(block.data, origins), origins, counts.cumsum() - 1)
            fresh = seeds.scramble(columns.positions(counts), block.keys).view(np.int64)
            # An example's seeds must not depend on the others in its block.
            block.meta[:, KEY] = np.where(counts[origins] > 1, fresh, block.keys)
        return block

    def _flattened(self, regrouped: Block, results_by_example: list[Results]) -> list[Any]:
        if self.is_filter:
            return self._examples(regrouped)
        return [result for results in results_by_example for result in results]

    def sample(self, dataset: tf.data.Dataset, wants_results: bool) -> list[Any]:
        """Tries the function on the first examples. Returns their results, if they are wanted."""

        def run(block: Block) -> Block:
            results_by_example = self.trial.run(functools.partial(self._called, block))
            block = self._regrouped(block, results_by_example)
            # A filter that gets no records hands its columns on, and their types are known.
            if wants_results and (not self.is_filter or python_values.has_records(block.data)):
                results = self._flattened(block, results_by_example)
            else:
                results = [{}] * len(block)
            return block.with_features({RECORD: python_values.record_column(results)})

        sampler = Step(function_name(self.fn), Schema({RECORD: specs.TEXT}), run, use=_USE)
        results: list[Any] = []
        passed = 0
        for block in extending.sample(dataset, sampler):
            results += python_values.records(block.data, None) if len(block) else []
            passed += len(block) + block.tally[block.tally[:, 2] == Count.FILTERED, 3].sum()
            needs_a_result = wants_results and not self.is_filter and not results
            has_passed_enough = passed >= _SAMPLE_EXAMPLES and not needs_a_result
            if len(results) >= _SAMPLE_RESULTS or has_passed_enough:
                break
        return results[:_SAMPLE_RESULTS]

    def result_spec(self, dataset: tf.data.Dataset) -> specs.Spec:
        results = self.sample(dataset, wants_results=True)
        if not results:
            raise TextmixError(
                "it gives no result for any example of the split, so their types are unknown. "
                "Check the function, or pass output_types, as in output_types={'text': str}."
            )
        return python_values.infer(results, self.schema.spec)

    def step(self, spec: specs.Spec, demand: Projection | None = None) -> Step:
        wanted = demand or python_values.read_all(spec)

        def run(block: Block) -> Block:
            results_by_example = self._called(block)
            block = self._regrouped(block, results_by_example)
            if self.is_filter and not python_values.has_records(block.data):
                return block
            results = self._flattened(block, results_by_example)
            given = functools.cache(lambda: self._examples(block))

            def is_handed_on(index: int, path: Path) -> bool:
                example = given()[index]
                value = results[index][path[0]]
                return isinstance(example, Mapping) and repr(example.get(path[0])) == repr(value)

            for index, result in enumerate(results if not wanted.written else ()):
                for key in result.keys() - spec.keys():
                    is_empty = result[key] is None or (
                        isinstance(result[key], Mapping) and not result[key]
                    )
                    if not is_empty and not is_handed_on(index, (key,)):
                        raise TextmixError(
                            f"it returns the field {key!r}, which is not among {list(spec)}. "
                            "Return the same fields for all examples, or state output_types."
                        )
            column = python_values.to_column(results, spec, wanted, is_handed_on)
            return block.with_data(column).noting_nulls()

        # A filter that gets no records hands its columns on, and cannot see what was null.
        use = dataclasses.replace(_USE, nulls=wanted.nulls) if self.is_filter else _USE
        return Step(
            function_name(self.fn),
            self.schema.with_spec(spec),
            run,
            nondeterminism=self.trial.nondeterminism(wanted),
            python=True,
            use=use,
            narrowed=functools.partial(self.step, spec),
        )


def _with_kept_fields(spec: specs.Spec, kept_records: list[Any]) -> specs.Spec:
    """A filter may keep just the records with a field that most others lack."""
    if not kept_records or not isinstance(spec, Mapping):
        return spec
    return python_values.infer(kept_records, spec) | spec


def _as_list(result: Any) -> Sequence[Mapping[str, Any]]:
    examples = () if result is None else result if isinstance(result, list) else [result]
    for each in examples:
        if not isinstance(each, Mapping):
            raise TextmixError(
                f"it must return a dict, a list of dicts or None, not {each!r:.60}. For a function "
                "that says which examples to keep, use filter_python."
            )
    return examples
