"""Tries a Python function again on the same examples, to see whether its results repeat."""

import dataclasses
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError
from textmix.core.projection import Projection

Results = Sequence[Mapping[str, Any]]  # What one example became.

_REPEATS_AFTER_A_DRAW = 32  # A rare draw, such as one that drops 1%, needs many tries to show.
_REPEATS_OF_A_LOSS = 200  # Chance must be ruled out before a step is said to have a memory.


def _global_random_state() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state(legacy=False)])


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(_is_same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if isinstance(first, str | bytes | None) or isinstance(second, str | bytes | None):
        return type(first) is type(second) and first == second

    first_array = np.asarray(first)
    second_array = np.asarray(second)
    if first_array.dtype == object and not first_array.ndim:
        return True  # No column can hold such an object, and it may compare by identity.
    if first_array.dtype.kind in "biuf" and second_array.dtype.kind in "biuf":
        return np.array_equal(first_array, second_array, equal_nan=True)
    return _is_same(first_array.tolist(), second_array.tolist())


@dataclasses.dataclass
class Trial:
    """What has differed so far between two calls on one example."""

    varies_in_number: bool = False
    varying_fields: set[str] = dataclasses.field(default_factory=set)

    def run(self, call: Callable[[bool], list[Results]]) -> list[Results]:
        """Returns the results of the first of several tries.

        Args:
          call: Gives the results of each of some examples. With True, it takes the examples from
            the last to the first, so that a step which looks at the previous one shows it.
        """
        state_before = _global_random_state()
        first_results = call(False)
        has_drawn = _global_random_state() != state_before

        later_results = call(True)
        pairs = enumerate(zip(first_results, later_results, strict=True))
        lost = [index for index, (first, later) in pairs if first and not later]
        if lost and not has_drawn:
            _refuse_a_memory(call, lost)
        self._compare(first_results, later_results)
        for _ in range(_REPEATS_AFTER_A_DRAW if has_drawn else 0):
            if not self.varies_in_number:
                self._compare(first_results, call(False))
        return first_results

    def _compare(self, first_results: list[Results], later_results: list[Results]) -> None:
        for first, later in zip(first_results, later_results, strict=True):
            if len(first) != len(later):
                self.varies_in_number = True
                continue
            for old, new in zip(first, later, strict=True):
                self.varying_fields |= {
                    key for key in (*old, *new) if not _is_same(old.get(key), new.get(key))
                }

    def nondeterminism(self, demand: Projection) -> str | None:
        """Returns why a run could not be resumed, if later steps need a result that varies."""
        needed = {path[:1] for path in demand.read | demand.kept | demand.written}
        fields = sorted(key for key in self.varying_fields if needed & {(), (key,)})
        if self.varies_in_number:
            difference = "another number of results"
        elif fields:
            difference = f"another {fields[0]!r}"
        else:
            return None
        return (
            f"gave {difference} when it was called again on the same example. For random draws, "
            "let it take the argument `rng`, and use that. Keep nothing from one call to the next."
        )


def _refuse_a_memory(call: Callable[[bool], list[Results]], lost: list[int]) -> None:
    """Raises if the examples that came only once never come back.

    Such a step has just used up the examples that it was tried on, so no run could be right.
    """
    for _ in range(_REPEATS_OF_A_LOSS):
        results = call(False)
        if any(results[index] for index in lost):
            return
    raise TextmixError(
        "it drops the examples that it has seen before. A step may be called more than once on an "
        "example, and in several processes, so data would be lost. Remove the duplicates from the "
        "files beforehand."
    )
