"""Shows one example after each preprocessor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix.core import columns
from textmix.core.blocks import PLACE
from textmix.inspection.sampling import Leg
from textmix.inspection.text import decoded, printable
from textmix.preprocessors.roles import Features

_IDS = 24
_TOKENS = 400


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    return [_plain(part) for part in value[:_TOKENS]] if isinstance(value, list) else value


def _shown(key: str, value: Any, features: Features) -> dict[str, Any]:
    shown = {"feature": printable(key), "text": printable(str(_plain(value)))}
    tokens = key in features and not features[key].aligned_with
    if tokens and isinstance(value, list) and all(type(v) is int for v in value):
        text = decoded(np.array(value[:_TOKENS], np.int64), features[key])
        text = printable(text) + " …" * (len(value) > _TOKENS)
        return shown | {"text": text, "length": len(value), "ids": value[:_IDS]}
    return shown


def trace(legs: list[Leg], features: Features) -> list[dict[str, Any]]:
    """Follows the first example that lasts to the end of each leg, or else the first of all."""
    traced: list[dict[str, Any]] = []
    before: dict[str, Any] = {}
    for leg in legs:
        places = [block.meta[0, PLACE] for _, block in leg.results if len(block)]
        for part, block in leg.results:
            example: Any = {}
            if len(block):
                index = np.argmax(block.meta[:, PLACE] == places[-1])
                example = columns.take(block.data, np.array([index]))[0].as_py()
            example = example if isinstance(example, Mapping) else {"": example}
            changed = [k for k, value in example.items() if k not in before or before[k] != value]
            traced.append(
                {
                    "step": printable(part.name),
                    "per_example": part.slowness,
                    "dropped": not len(block),
                    "changed": [_shown(key, example[key], features) for key in changed],
                    "removed": [printable(key) for key in before if key not in example],
                }
            )
            before = dict(example)
    return traced
