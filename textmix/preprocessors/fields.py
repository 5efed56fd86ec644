"""Preprocessors that rename, fill in, print and convert features."""

from __future__ import annotations

import dataclasses
import functools
import string
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from textmix import tfdata
from textmix.core import columns, dtypes, specs
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.nesting import flatten_dict
from textmix.core.projection import FieldUse, Path
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.formats.csv.titles import folded
from textmix.preprocessors.mapping import map_over_dataset
from textmix.tfdata import extending


@dataclasses.dataclass
class _Column:
    """One feature of all a block's examples. It stands where one example has a tensor."""

    spec: specs.Spec
    values: pa.Array
    origin: Path | None = None  # The field that it was, unless it is new.
    is_read: bool = False


def _taken_apart(spec: specs.Spec, values: pa.Array, path: Path = ()) -> Any:
    if not isinstance(spec, Mapping):
        return _Column(spec, values, path)
    return {key: _taken_apart(part, values.field(key), (*path, key)) for key, part in spec.items()}


def _columns(example: Any, path: Path = ()) -> dict[Path, _Column]:
    if not isinstance(example, Mapping):
        return {path: example} if isinstance(example, _Column) else {}
    return {p: c for key in example for p, c in _columns(example[key], (*path, key)).items()}


def _put_together(example: Any, size: int) -> _Column:
    if isinstance(example, str):
        return _Column(specs.TEXT, pa.repeat(pa.scalar(example, pa.large_binary()), size))
    if not isinstance(example, Mapping):
        return example
    parts = {key: _put_together(part, size) for key, part in example.items()}
    values = columns.struct({key: part.values for key, part in parts.items()}, size)
    return _Column({key: part.spec for key, part in parts.items()}, values)


def _over_fields(edit: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a preprocessor of a function that takes a dict of tensors, or one of `_Column`s."""

    @functools.wraps(edit)
    def preprocessor(dataset: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        def in_graph(source: tf.data.Dataset) -> tf.data.Dataset:
            unconverted = tf.autograph.experimental.do_not_convert(edit)
            return map_over_dataset(unconverted)(source, *args, **kwargs)

        def steps(schema: Schema) -> list[Step]:
            def run(block: Block) -> Block:
                example = edit(_taken_apart(schema.spec, block.data), *args, **kwargs)
                return block.with_data(_put_together(example, len(block)).values)

            given = _taken_apart(schema.spec, specs.empty(schema.spec))
            made = edit(given, *args, **kwargs)
            use = FieldUse(
                [path for path, column in _columns(given).items() if column.is_read],
                origins={p: c.origin for p, c in _columns(made).items() if c.origin is not None},
            )
            after = schema.with_spec(_put_together(made, 0).spec)
            return [Step(edit.__name__, after, run, graph=in_graph, use=use)]

        if extending.is_planned(dataset):
            return extending.extend(dataset, steps)
        return in_graph(dataset)

    # Stored fingerprints describe these steps as those of `map_over_dataset`.
    preprocessor.textmix_options = (0, False)  # type: ignore[attr-defined]
    return gives_steps(preprocessor)


def _field(example: Any, name: str, user: str) -> Any:
    """Returns a feature. A name with dots reaches into nested dicts.

    Failing an exact match, it is the one whose name differs only in case or spacing.
    """
    if not isinstance(example, Mapping):
        spec = getattr(example, "spec", example)
        raise TextmixError(f"{user} needs examples that are dicts of features, not {spec}.")
    if name in example:
        return example[name]
    known = flatten_dict(example, ".")
    if name in known:
        return known[name]

    alike = [key for key in known if folded(key) == folded(name)]
    if len(alike) == 1:
        return known[alike[0]]
    hint = choices(name, known, "fields")
    raise TextmixError(
        f"{user} names {name!r}, which the examples lack. {hint} If only some "
        "records have it, give the source a value for the others with defaults={...}."
    )


@_over_fields
def rekey(x: Any, key_map: Mapping[str, str | None] | None = None) -> Any:
    """Keeps only the features in `key_map`, which maps each new name to an old one.

    An old name of None or "" gives an empty string.
    """
    if not key_map:
        return x
    return {new: _field(x, old, "key_map") if old else "" for new, old in key_map.items()}


def _float_text(value: Any) -> bytes:
    """Returns the shortest text that reads back as the same number."""
    if value and not 1e-4 <= abs(float(value)) < 1e16:
        return np.format_float_scientific(value, trim="-").encode()
    return np.format_float_positional(value, trim="-").encode()


def _as_text(value: Any) -> Any:
    """Returns a scalar tensor, or a column of scalars, as text. Returns None for other values."""
    if isinstance(value, _Column):
        value.is_read = True
        if not specs.is_dense(value.spec) or value.spec.rank != 0:
            return None
        if value.spec.dtype.is_floating:
            (numbers,) = specs.to_arrays(value.spec, value.values)
            return pa.array(map(_float_text, numbers), pa.large_binary())
        is_text = value.spec.dtype == dtypes.string
        return value.values if is_text else value.values.cast(pa.string()).cast(pa.large_binary())
    if isinstance(value, Mapping) or not isinstance(value, tf.Tensor) or value.shape.rank:
        return None
    if value.dtype.is_floating:  # TensorFlow's own conversion keeps only six digits.
        text = tfdata.callbacks.call_python(lambda x: _float_text(x[()]), [value], tf.string)
        return tf.ensure_shape(text, [])
    return value if value.dtype == tf.string else tf.strings.as_string(value)


def _joined(parts: list[Any]) -> Any:
    values = [part for part in parts if not isinstance(part, str)]
    if not values:
        return "".join(parts)
    if not isinstance(values[0], pa.Array):
        return tf.strings.join(parts)
    if len(parts) == 1:
        return _Column(specs.TEXT, parts[0])
    texts = [pa.scalar(p, pa.large_binary()) if isinstance(p, str) else p for p in [*parts, ""]]
    return _Column(specs.TEXT, pc.binary_join_element_wise(*texts))


def _filled(pattern: str, example: Any) -> Any:
    try:
        parsed = list(string.Formatter().parse(pattern))
    except ValueError as error:
        raise TextmixError(f"Template {pattern!r}: {error}. Write a brace twice.") from None
    parts: list[Any] = []
    for literal, name, spec, conversion in parsed:
        parts += [literal] if literal else []
        if name is None:
            continue
        text = _as_text(_field(example, name, f"Template {pattern!r}"))
        if spec or conversion or text is None:
            raise TextmixError(
                f"Template {pattern!r}: {{{name}}} must be one string or number, with no format. "
                "Compute other text with map_python."
            )
        parts.append(text)
    return _joined(parts)


@gives_steps
def template(
    dataset: tf.data.Dataset | None = None, /, **templates: str
) -> tf.data.Dataset | Callable[[tf.data.Dataset], tf.data.Dataset]:
    """Writes features from patterns, as in `template(inputs="question: {q}", targets="{a}")`.

    Without a dataset it returns the preprocessor. Other features are kept. `{a.b}` reaches into a
    nested dict, `{{` is a brace, and a line of a text file is `{text}`. A number becomes the
    shortest text that reads back as the same number.
    """
    if not templates or not all(isinstance(pattern, str) for pattern in templates.values()):
        raise TextmixError('template needs patterns by feature, as in template(targets="{text}").')

    @_over_fields
    def template(example: Any) -> dict[str, Any]:
        fields = example if isinstance(example, Mapping) else {"text": example}
        return {**fields, **{key: _filled(pattern, fields) for key, pattern in templates.items()}}

    return template if dataset is None else template(dataset)


@_over_fields
def preprocess_tensorflow_examples(
    example: Mapping[str, Any], inputs_format: str, targets_format: str
) -> dict[str, tf.Tensor]:
    """Returns only `inputs` and `targets`, from patterns as in `template`."""
    return {"inputs": _filled(inputs_format, example), "targets": _filled(targets_format, example)}


@map_over_dataset(num_parallel_calls=None)
def print_dataset(features: Any, summarize: int = 3) -> Any:
    """Prints each example as it passes, with `summarize` values from each end of a tensor."""
    tf.print(features, summarize=summarize)
    return features


def apply_feature_converter(
    dataset: tf.data.Dataset, sequence_length: Mapping[str, int], feature_converter: Any
) -> tf.data.Dataset:
    """Runs a feature converter as a preprocessor."""
    return feature_converter(dataset, sequence_length)
