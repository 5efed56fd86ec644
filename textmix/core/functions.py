"""Names and arguments of users' functions."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function inside any partials."""
    while isinstance(function, functools.partial):
        function = function.func
    return function


def function_name(function: Callable[..., Any]) -> str:
    """Returns the name of a function, through any partials, or the class name of a callable."""
    function = unwrapped(function)
    return getattr(function, "__name__", type(function).__name__)


def fully_qualified_class_name(instance: object) -> str:
    """Returns `module.Class` for an object."""
    return f"{type(instance).__module__}.{type(instance).__name__}"


def parameters(function: Callable[..., Any]) -> list[str]:
    """Returns the names of a function's parameters. Some built-ins show none."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []


def unbound_parameters(function: Callable[..., Any]) -> list[str]:
    """Returns the names of the parameters to which no partial has given a value."""
    names = parameters(function)
    while isinstance(function, functools.partial):
        names = [name for name in names if name not in function.keywords]
        function = function.func
    return names


def is_defined_in(value: Any, package: str) -> bool:
    """Returns whether a package's own code defines a class, or a function and all that it wraps.

    `__module__` cannot tell, because `functools.wraps` copies it to a user's replacement.
    """
    value = getattr(value, "__func__", value)
    if inspect.isclass(value):
        module = value.__module__
        home = sys.modules.get(value.__module__)
        genuine = value.__name__ not in getattr(home, "__dict__", ()) or (
            getattr(home, value.__name__) is value
        )
    else:
        module = getattr(value, "__globals__", {}).get("__name__") or ""
        genuine = not hasattr(value, "__wrapped__") or is_defined_in(value.__wrapped__, package)
    return genuine and f"{module}.".startswith(f"{package}.")


def add_kwargs_to_transform(transform: Any, **kwargs: Any) -> Any:
    """Binds those arguments that a function takes, or sets those fields that a dataclass has.

    An argument that `functools.partial` has bound already keeps its value.
    """
    if dataclasses.is_dataclass(transform) and not isinstance(transform, type):
        fields = {field.name for field in dataclasses.fields(transform) if field.init}
        if known := {key: value for key, value in kwargs.items() if key in fields}:
            transform = dataclasses.replace(transform, **known)
        kwargs = {key: value for key, value in kwargs.items() if key not in fields}
    names = unbound_parameters(transform) if callable(transform) else []
    taken = {key: value for key, value in kwargs.items() if key in names}
    return functools.partial(transform, **taken) if taken else transform
