"""Preprocessors that rename, fill in, print and convert features."""

import string
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from textmix.core.errors import TextmixError, choices
from textmix.core.nesting import flatten_dict
from textmix.preprocessors.mapping import map_over_dataset


@tf.autograph.experimental.do_not_convert
def _field(example: Any, name: str, user: str) -> Any:
    """Returns a feature. A name with dots reaches into nested dicts."""
    if not isinstance(example, Mapping):
        raise TextmixError(f"{user} needs examples that are dicts of features, not {example}.")
    if name in example:
        return example[name]
    if name not in (known := flatten_dict(example, ".")):
        hint = choices(name, known, "fields")
        raise TextmixError(f"{user} names {name!r}, which the examples lack. {hint}")
    return known[name]


@map_over_dataset
def rekey(x: Any, key_map: Mapping[str, str | None] | None = None) -> Any:
    """Keeps only the features in `key_map`, which maps each new name to an old one.

    An old name of None or "" gives an empty string.
    """
    if not key_map:
        return x
    return {new: _field(x, old, "key_map") if old else "" for new, old in key_map.items()}


@tf.autograph.experimental.do_not_convert
def _filled(pattern: str, example: Any) -> tf.Tensor:
    parts = [""]
    try:
        parsed = list(string.Formatter().parse(pattern))
    except ValueError as error:
        raise TextmixError(f"Template {pattern!r}: {error}. Write a brace twice.") from None
    for literal, name, spec, conversion in parsed:
        parts.append(literal)
        if name is None:
            continue
        value = _field(example, name, f"Template {pattern!r}")
        if spec or conversion or not isinstance(value, tf.Tensor) or value.shape.rank:
            raise TextmixError(
                f"Template {pattern!r}: {{{name}}} must be one string or number, with no format. "
                "Compute other text in a map_over_dataset function."
            )
        if value.dtype != tf.string:
            value = tf.strings.as_string(value, shortest=value.dtype.is_floating)
        parts.append(value)
    return tf.strings.join(parts)


def template(
    dataset: tf.data.Dataset | None = None, /, **templates: str
) -> tf.data.Dataset | Callable[[tf.data.Dataset], tf.data.Dataset]:
    """Writes features from patterns, as in `template(inputs="question: {q}", targets="{a}")`.

    Without a dataset it returns the preprocessor. Other features are kept. `{a.b}` reaches into a
    nested dict, `{{` is a brace, and a line of a text file is `{text}`.
    """
    if not templates or not all(isinstance(pattern, str) for pattern in templates.values()):
        raise TextmixError('template needs patterns by feature, as in template(targets="{text}").')

    @map_over_dataset
    def template(example: Any) -> dict[str, Any]:
        fields = example if isinstance(example, Mapping) else {"text": example}
        return {**fields, **{key: _filled(pattern, fields) for key, pattern in templates.items()}}

    return template if dataset is None else template(dataset)


@map_over_dataset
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
