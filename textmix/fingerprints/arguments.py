"""Describes an object of a user's class, such as a vocabulary, by the arguments that made it.

`digest` cannot take the arguments themselves: they may change later or refuse to be pickled, and
a path among them stands for its file's content. So they are first copied as plain values.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from textmix.fingerprints import rules, values

_MAX_DEPTH = 60


class _Function(NamedTuple):
    """A function among the arguments. Only its digest covers the values that it uses."""

    source: str
    digest: str


def record_arguments(cls: type, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Returns a constructor's arguments as values that can be pickled. Touches no file."""
    try:
        bound = inspect.signature(cls.__init__).bind(None, *args, **kwargs)  # type: ignore[misc]
    except TypeError:  # The constructor will say so, or this is a copy that is being unpickled.
        return []
    bound.apply_defaults()
    return [_plain(value, {}) for value in (*bound.args[1:], bound.kwargs)]


def describe(cls: type, arguments: list[Any]) -> list[Any]:
    """Returns the name and code of a user's class, and the content of its arguments."""
    return [cls.__qualname__, values.digest(cls), _content(arguments)]


def _plain(value: Any, seen: dict[int, Any], depth: int = 0) -> Any:
    """Returns nested lists of numbers and strings. `seen` ends cycles, and keeps ids unique."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return value.__qualname__
    if hasattr(type(value), "_fingerprint"):  # Another vocabulary, which is read later.
        return value
    if depth > _MAX_DEPTH:
        return type(value).__qualname__
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = f"object {len(seen)}", value
    inner = functools.partial(_plain, seen=seen, depth=depth + 1)
    if isinstance(value, Mapping):
        return [[inner(key), inner(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [inner(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, {}, depth + 1) for item in value), key=ascii)
    if isinstance(value, np.ndarray | np.generic):
        return inner(value.tolist())
    if inspect.isroutine(value):
        source = str(getattr(value, "__qualname__", type(value).__qualname__))
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(value)
        with rules.using_rules(rules.LATEST_RULES):
            return _Function(source, values.digest([value]))
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    return [type(value).__qualname__, inner(values.pickled_state(value))]


def _content(value: Any) -> Any:
    """Puts fingerprints in place of vocabularies, and hashes in place of files' paths."""
    if isinstance(value, list):
        return [_content(item) for item in value]
    if isinstance(value, _Function):
        return value.source if rules.current_rules() == 1 else list(value)
    if isinstance(value, str):
        # A bare word is not taken for a path, or the current folder would change the result.
        if re.search(r"\w[./\\]\w", value) and os.path.isfile(value):
            with open(value, "rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
        return value
    return value._fingerprint() if hasattr(value, "_fingerprint") else value
