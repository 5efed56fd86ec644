"""Puts a model's indexed results back in the order of the examples."""

import collections
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError


def in_example_order(returned: Any, count: int) -> Any:
    """Returns the list of outputs, or `(outputs, extra values by name)` if the model gave both."""
    extra = None
    if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping):
        returned, extra = returned
    try:
        pairs = iter(returned)
    except TypeError:
        raise _not_pairs(returned) from None
    indices = []
    outputs = []
    for pair in pairs:
        try:
            index, output = pair
            indices.append(operator.index(index))
        except (TypeError, ValueError):
            raise _not_pairs(pair) from None
        outputs.append(output)
    _check_indices(indices, count)
    order = np.argsort(indices).tolist()
    outputs = [outputs[position] for position in order]
    if extra is None:
        return outputs
    for name, values in extra.items():
        if not hasattr(values, "__len__") or len(values) != count:
            raise TextmixError(
                f"the extra values {name!r} must have one item for each of the {count} results, "
                "in their order."
            )
    return outputs, {name: [extra[name][position] for position in order] for name in extra}


def as_arrays(outputs: Any) -> Any:
    """Returns ordered outputs with each list as an array. Rows of unequal length are objects."""
    if isinstance(outputs, tuple):
        return as_arrays(outputs[0]), {name: as_arrays(rows) for name, rows in outputs[1].items()}
    try:
        return np.array(outputs)
    except ValueError:
        return np.fromiter(outputs, object, len(outputs))


def _not_pairs(output: Any) -> TextmixError:
    return TextmixError(
        f"the model must return (index, output) pairs with whole numbers as indices, not "
        f"{output!r:.80}. Each element of its data set is (index, features)."
    )


def _check_indices(indices: list[int], count: int) -> None:
    seen = collections.Counter(indices)
    faults = {
        "missing": [index for index in range(count) if index not in seen],
        "repeated": sorted(index for index, times in seen.items() if times > 1),
        "unknown": sorted(index for index in seen if not 0 <= index < count),
    }
    complaints = [
        f"{len(wrong)} {name}, such as {wrong[:5]}" for name, wrong in faults.items() if wrong
    ]
    if complaints:
        raise TextmixError(
            f"the model must return each index from 0 to {count - 1} once, but there are "
            f"{'; '.join(complaints)}. Join the results of all shards, and leave out padding rows."
        )
