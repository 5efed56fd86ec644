"""Writes docs/api.md from the public names, their signatures and their docstrings."""

import enum
import importlib
import inspect
import re
import sys
from pathlib import Path
from unittest import mock

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = ["", ".preprocessors", ".batching", ".metrics", ".testing", ".utils", ".seqio"]


class _Shown(str):
    __repr__ = str.__str__


def _default(value):
    if inspect.isclass(value) or inspect.isroutine(value):
        return _Shown(value.__name__)
    return _Shown(re.sub(r" at 0x\w+", "", repr(value)))


def _signature(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty else _default(each.default),
        )
        for each in parameters
        if each.name != "self"
    ]
    return str(inspect.Signature(bare))


def _members(kind, described):
    """Yields the public members, but not those of a base that has its own entry."""
    hidden = [base for base in kind.__mro__[1:] if base in described]
    own = [b for b in kind.__mro__ if b.__module__.startswith("textmix")]
    for name in sorted({name for base in own for name in vars(base) if not name.startswith("_")}):
        if any(hasattr(base, name) for base in hidden):
            continue
        member = getattr(kind, name)
        documented = inspect.isroutine(member) or isinstance(member, property)
        summary = (inspect.getdoc(member) or "").split("\n\n")[0] if documented else ""
        call = _signature(member) if inspect.isroutine(member) or name == "Config" else ""
        yield f"- `{name}{call}`" + (f": {' '.join(summary.split())}" if summary else "")


def _framework_modules():
    """Loads `textmix.torch` and `textmix.jax` with stand-ins for the optional frameworks."""
    torch = mock.MagicMock()
    torch.utils.data.IterableDataset = object
    trainer = mock.MagicMock(
        TextDataLoaderBase=object, BaseDataLoader=type("", (), {"Config": object})
    )
    trainers = ["olmo_core.data", "torchtitan.components.data", "torchtitan.components.data.loader"]
    stand_ins = dict.fromkeys(trainers, trainer) | {"torch": torch, "jax": mock.MagicMock()}
    names = ["torch", "torch.olmo_core", "torch.torchtitan", "jax"]
    importlib.import_module("textmix.loader.loader")  # What is first imported below is dropped.
    with (
        mock.patch.dict(sys.modules, stand_ins),
        mock.patch.dict(vars(sys.modules["textmix"])),
    ):
        return [importlib.import_module(f"textmix.{name}") for name in names]


def render():
    modules = [importlib.import_module(f"textmix{name}") for name in MODULES]
    modules += _framework_modules()
    described = {v for m in modules for n in m.__all__ if inspect.isclass(v := getattr(m, n))}
    lines, seen = ["# API reference", "", "Generated from the docstrings."], set()
    for module in modules:
        lines += ["", f"## `{module.__name__}`"]
        repeated = []
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if id(value) in seen or not callable(value):
                repeated.append(f"`{name}`")
                continue
            seen.add(id(value))
            plain = inspect.isclass(value) and issubclass(value, enum.Enum | BaseException)
            heading = name + ("" if plain else _signature(value))
            lines += [
                "",
                f"### `{name}`",
                "",
                "```text",
                heading,
                "",
                inspect.getdoc(value) or "",
                "```",
            ]
            if inspect.isclass(value) and (members := list(_members(value, described))):
                lines += ["", *members]
        if repeated:
            lines += ["", f"Also here: {', '.join(repeated)}."]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
