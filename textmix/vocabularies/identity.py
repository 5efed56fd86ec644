"""Describes a user's vocabulary class by its code and by the arguments that made it."""

import contextlib
import functools
import hashlib
import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from textmix import files, fingerprints

_MAX_DEPTH = 60


def digest(*parts: object) -> str:
    """Returns a hash of plain values that is the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith("textmix.vocabularies.")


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
    return [cls.__qualname__, fingerprints.digest(cls), _content(arguments)]


def _plain(value: Any, seen: dict[int, Any], depth: int = 0) -> Any:
    """Returns nested lists of numbers and strings. `seen` ends cycles, and keeps ids unique."""
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return value.__qualname__
    if any(map(is_ours, type(value).__mro__)):  # Another vocabulary, which is read later.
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
        with contextlib.suppress(OSError, TypeError):
            return inspect.getsource(value)
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    try:  # What a pickle would hold, which reaches into a compiled tokenizer too.
        state = value.__reduce_ex__(4)[1:]
    except Exception:
        state = None
    return [type(value).__qualname__, inner(state)]


def _content(value: Any) -> Any:
    """Puts fingerprints in place of vocabularies, and hashes in place of files' paths."""
    if isinstance(value, list):
        return [_content(item) for item in value]
    if isinstance(value, str):
        # A bare word is not taken for a path, or the current folder would change the result.
        if re.search(r"\w[./\\]\w", value) and os.path.isfile(value):
            with files.open_file(value) as file:
                return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        return value
    return value._fingerprint() if hasattr(value, "_fingerprint") else value
