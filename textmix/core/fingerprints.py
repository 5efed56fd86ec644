"""Digests of code and values that are the same in any process and on any machine."""

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

_MAX_DEPTH = 40
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, re.Pattern)


def digest(value: Any) -> str:
    """Returns a digest of a value, or of a function's code and all that the code refers to.

    Comments, docstrings, layout and a function's own name do not count. Users' code is followed
    through closures, defaults and globals. An installed library counts only with the function
    that is given itself; what that calls counts by name.
    """
    return hashlib.sha256(repr(_Walk().describe(value, True)).encode()).hexdigest()[:32]


@functools.lru_cache(maxsize=4096)
def _source(code: types.CodeType, filename: str) -> str:
    """Returns a function's normalized source, or its bytecode if the source is unknown."""
    try:
        if code.co_name == "<lambda>":
            lambdas = _lambdas("".join(inspect.findsource(code)[0]))
            points = [(line, column) for line, _, column, end in code.co_positions() if end]
            node: Any = [
                node
                for node in lambdas
                if node.lineno == code.co_firstlineno
                and all(_start(node.body) <= point <= _end(node.body) for point in points)
            ][-1]
        else:
            node = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
            node.name, node.decorator_list, node.returns = "f", [], None
            if ast.get_docstring(node) is not None:
                node.body = node.body[1:] or [ast.Pass()]
        return ast.unparse(node)
    except (OSError, SyntaxError, IndexError):
        constants = [
            _source(c, filename) if inspect.iscode(c) else sorted(map(repr, c))
            if isinstance(c, frozenset) else c
            for c in code.co_consts
        ]  # fmt: skip
        return repr((code.co_code, code.co_names, constants))


@functools.lru_cache(maxsize=16)
def _lambdas(text: str) -> list[Any]:
    return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Lambda)]


def _start(node: Any) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Any) -> tuple[int, int]:
    return node.end_lineno, node.end_col_offset


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "textmix"


def _is_library(module: str | None) -> bool:
    if _is_ours(module) or module in sys.builtin_module_names:
        return True
    return (getattr(sys.modules.get(module or ""), "__file__", None) or "").startswith(_INSTALLED)


class _Walk:
    def __init__(self) -> None:
        self._inside: list[int] = []
        self._done: dict[int, tuple[Any, str]] = {}  # Holds each value, so that ids stay unique.

    def describe(self, value: Any, given: bool = False) -> Any:
        if isinstance(value, _PLAIN):
            return value.pattern if isinstance(value, re.Pattern) else repr(value)
        if id(value) in self._inside or len(self._inside) > _MAX_DEPTH:
            return "..."
        if id(value) not in self._done:
            self._inside.append(id(value))
            found = repr(self._describe(value, given)).encode()
            self._done[self._inside.pop()] = value, hashlib.sha256(found).hexdigest()
        return self._done[id(value)][1]

    def _describe(self, value: Any, given: bool) -> Any:
        if not inspect.isclass(value) and hasattr(type(value), "_fingerprint"):
            return value._fingerprint()
        if isinstance(value, Mapping):
            pairs = [(self.describe(k), self.describe(v, given)) for k, v in value.items()]
            return sorted(pairs, key=repr)
        if isinstance(value, list | tuple):
            return [self.describe(item, given) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value))
        if isinstance(value, os.PathLike | tf.DType | np.dtype | tf.TypeSpec | tf.TensorShape):
            return str(value)
        if isinstance(value, np.ndarray | np.generic | tf.Variable) or (
            isinstance(value, tf.Tensor) and hasattr(value, "numpy")
        ):
            array = np.asarray(value)
            content = array.tolist() if array.dtype.kind == "O" else array.tobytes()
            return array.dtype.str, array.shape, content
        if isinstance(value, tf.lookup.StaticHashTable):
            keys, values = (part.numpy().tolist() for part in value.export())
            return sorted(zip(keys, values, strict=True)), self.describe(value.default_value)
        if isinstance(value, functools.partial):
            return self.describe(value.func, given), self.describe([value.args, value.keywords])
        if inspect.ismethod(value):
            return self.describe([value.__func__, value.__self__], given)
        if hasattr(value, "__wrapped__") and (
            not inspect.isfunction(value) or _is_library(value.__globals__.get("__name__"))
        ):
            options = getattr(value, "textmix_options", None)
            return self.describe(value.__wrapped__, given), self.describe(options)
        if inspect.isfunction(value):
            return self._function(value, given)
        if inspect.ismodule(value) or inspect.isbuiltin(value):
            return value.__name__
        if inspect.isclass(value):
            return self._class(value)
        library = _is_library(type(value).__module__)
        if dataclasses.is_dataclass(value) and library:
            # Leaving out defaults lets a later release add a field.
            named = [(f, getattr(value, f.name)) for f in dataclasses.fields(value)]
            changed = {f.name: v for f, v in named if v is not f.default}
            return type(value).__name__, self.describe(changed)
        if library and not given and not _is_ours(type(value).__module__):
            return type(value).__name__
        return self.describe(type(value)), self.describe(getattr(value, "__dict__", None))

    def _class(self, kind: type) -> Any:
        if _is_library(kind.__module__):
            return kind.__name__
        members = {
            name: getattr(member, "fget", getattr(member, "__func__", member))
            for name, member in vars(kind).items()
            if name in ("__init__", "__call__") or not name.startswith(("__", "_abc_"))
        }
        return self.describe([kind.__bases__, members])

    def _function(self, function: Any, given: bool) -> Any:
        code, scope = function.__code__, function.__globals__
        library = _is_library(scope.get("__name__"))
        cells = []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                cells.append(cell.cell_contents)
        if library and (not given or _is_ours(scope.get("__name__"))):
            return function.__name__, self.describe(cells)
        referred = {}
        for name in (names := set() if library else set(_names(code))) & scope.keys():
            referred[name] = found = scope[name]
            if inspect.ismodule(found) and not _is_library(found.__name__):
                referred[name] = {key: vars(found)[key] for key in names & vars(found).keys()}
        held = [
            cells,
            function.__defaults__,
            function.__kwdefaults__,
            dict(sorted(referred.items())),
        ]
        return _source(code, code.co_filename), self.describe(held)
