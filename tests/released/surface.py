"""Describes the public names and their signatures as JSON data."""

import inspect
import re

_SEQIO = [
    "dataset_providers",
    "evaluation",
    "experimental",
    "feature_converters",
    "helpers",
    "loggers",
    "metrics",
    "preprocessors",
    "test_utils",
    "utils",
    "vocabularies",
]
MODULES = [
    "textmix",
    *(f"textmix.{name}" for name in ("batching", "metrics", "preprocessors", "testing", "utils")),
    "textmix.seqio",
    *(f"textmix.seqio.{name}" for name in _SEQIO),
]

# The defaults that the entry point now settles. CHANGELOG.md has the upgrade step of each.
_CORRECTED = {
    f"POSITIONAL_OR_KEYWORD {name}={released}": f"POSITIONAL_OR_KEYWORD {name}=None"
    for name, released in [("bos_id", "0"), ("overflow", "'truncate'"), ("window", "4096")]
}


def _default(value):
    """Returns a default's text, without the module that defines it."""
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    return re.sub(r"<(?:\w+\.)*(\w+) object at 0x\w+>", r"<\1>", repr(value))


def parameters(value):
    """Returns each parameter as `KIND name=default`, or None if there is no signature."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        f"{each.kind.name} {each.name}"
        + ("" if each.default is each.empty else f"={_default(each.default)}")
        for each in found
        if each.name != "self"
    ]


def exports(module):
    """Returns the parameters of each exported name, and of its classes' public members."""
    names = getattr(module, "__all__", None) or [
        name
        for name, value in vars(module).items()
        if not name.startswith("_") and not inspect.ismodule(value)
    ]
    found = {}
    for name in names:
        value = getattr(module, name)
        found[name] = parameters(value)
        for base in value.__mro__ if inspect.isclass(value) else ():
            for key in vars(base) if base.__module__.startswith("textmix") else ():
                if not key.startswith("_") or key == "__call__":
                    member = getattr(value, key)
                    routine = inspect.isroutine(member)
                    found[f"{name}.{key}"] = parameters(member) if routine else None
    return found


# Arguments whose default is now None, so that textmix chooses the value. CHANGELOG.md names each.
NOW_UNSTATED = {"add_bos", "quoted", "rate_unit", "tokenize"}


def _as_it_is_now(parameter, new):
    kind_and_name = parameter.partition("=")[0]
    unstated = f"{kind_and_name}=None"
    return unstated if kind_and_name.split()[1] in NOW_UNSTATED and unstated in new else parameter


def accepts_the_same_calls(old, new):
    """Returns whether `new` is `old` with, at most, further arguments that have defaults."""
    if new is None:
        return False
    old = [_CORRECTED.get(each, each) if _CORRECTED.get(each) in new else each for each in old]
    old = [_as_it_is_now(each, new) for each in old]
    positional = [each for each in old if each.startswith(("POSITIONAL", "VAR_POSITIONAL"))]
    return (
        new[: len(positional)] == positional
        and [each for each in new if each in old] == old
        and all("=" in each for each in new if each not in old)
    )
