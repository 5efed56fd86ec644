"""Finds the functions that some steps may call, as far as their code names them."""

import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any

from textmix.fingerprints import code

_MOST_VALUES = 10_000
_LONGEST_LIST = 64  # A longer one is data.


@functools.cache
def _library_folders() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    return tuple(f"{paths[name]}/" for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def is_installed(path: str) -> bool:
    """Returns whether a file belongs to Python or to an installed package."""
    return path.startswith(_library_folders()) or "/site-packages/" in path


def _is_users(module_name: Any) -> bool:
    if str(module_name).partition(".")[0] == "textmix":
        return False
    module = sys.modules.get(module_name)
    if module is None or module_name == "__main__":
        return True
    path = getattr(module, "__file__", None)
    return path is not None and not is_installed(path)


def _named_by(function: FunctionType) -> Iterator[Any]:
    names = set(code.names_in(function.__code__))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    values += function.__defaults__ or ()

    modules_seen = set()
    while values:
        value = values.pop()
        if not inspect.ismodule(value):
            yield value
        elif value not in modules_seen:
            modules_seen.add(value)
            is_ours = value.__name__.partition(".")[0] == "textmix"
            if is_ours:  # Its names are loaded lazily.
                values += [getattr(value, name, None) for name in names]
            elif _is_users(value.__name__):
                values += [vars(value).get(name) for name in names]


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, list | tuple):
        return value if len(value) <= _LONGEST_LIST else ()
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, property):
        return [value.fget]
    if inspect.isclass(value):
        return [*vars(value).values(), *value.__bases__] if _is_users(value.__module__) else ()

    wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
    if inspect.isfunction(value):
        is_users = _is_users(value.__globals__.get("__name__"))
        return [wrapped, *_named_by(value)] if is_users else [wrapped]
    if _is_users(type(value).__module__):
        return [wrapped, type(value), *getattr(value, "__dict__", {}).values()]
    return [wrapped]


def functions(steps: Iterable[Any]) -> list[FunctionType]:
    """Returns the steps' functions, and those that a user's code among them names."""
    seen: dict[int, Any] = {}
    waiting = list(steps)
    while waiting and len(seen) < _MOST_VALUES:
        value = waiting.pop()
        if value is not None and id(value) not in seen:
            seen[id(value)] = value
            waiting += _parts(value)
    return [value for value in seen.values() if inspect.isfunction(value)]
