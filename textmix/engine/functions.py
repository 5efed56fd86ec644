"""Names and arguments of users' functions."""

import dataclasses
import functools
import inspect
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


def add_kwargs_to_transform(transform: Any, **kwargs: Any) -> Any:
    """Binds those arguments that a function takes, or sets those fields that a dataclass has."""
    if dataclasses.is_dataclass(transform) and not isinstance(transform, type):
        fields = {field.name for field in dataclasses.fields(transform) if field.init}
        if known := {key: value for key, value in kwargs.items() if key in fields}:
            transform = dataclasses.replace(transform, **known)
        kwargs = {key: value for key, value in kwargs.items() if key not in fields}
    names = parameters(transform) if callable(transform) else []
    taken = {key: value for key, value in kwargs.items() if key in names}
    return functools.partial(transform, **taken) if taken else transform
