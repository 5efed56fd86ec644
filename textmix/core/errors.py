"""The errors of textmix, and helpers that make their messages useful."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class TextmixError(ValueError):
    """A mistake in a definition, an argument or the data. The message gives the remedy."""

    ag_pass_through = True  # Or AutoGraph would wrap it in an error of its own.


class EmptyStreamError(TextmixError):
    """An endless stream has no example to give."""


def choices(name: object, known: Iterable[object], what: str) -> str:
    """Returns a sentence that offers the known names nearest to a wrong one."""
    names = sorted(map(str, known))
    if not names:
        return f"There are no {what}."
    near = difflib.get_close_matches(str(name), names)
    hint = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    more = f" and {len(names) - 20} more" if len(names) > 20 else ""
    return f"{hint}The {what} are: {', '.join(names[:20])}{more}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TextmixError(
            f"This needs the package {module!r} ({error}). Install it from a textmix checkout "
            f'with: pip install ".[{extra}]"'
        ) from error


def task_label(task: str, split: str) -> str:
    """Returns how a message about a task starts."""
    return f"Task {task!r}, split {split!r}: " if task else ""


def check_positive(name: str, value: object) -> None:
    """Refuses anything but a whole number of at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < 1:
        raise TextmixError(f"{name} must be a whole number of at least 1, not {value!r}.")
