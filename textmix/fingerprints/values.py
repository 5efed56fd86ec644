"""Digests of code and values that are the same in any process and on any machine."""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import functools
import hashlib
import importlib
import importlib.util
import inspect
import numbers
import os
import re
import string
import sys
import sysconfig
import types
from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np
from absl import flags

from textmix.core import tf_private
from textmix.core.dtypes import DType
from textmix.core.lazy import tf
from textmix.fingerprints import code, rules, variables

# In the metadata of a dataclass's field: its default in an earlier release. Both count as that.
FORMER_DEFAULT = "textmix_former_default"

_MAX_DEPTH = {1: 40, 2: 120}  # By the version of the rules.
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, re.Pattern)
_PLAIN_TEXT = (os.PathLike, DType, np.dtype, numbers.Number, datetime.date)
_RECORDS = (argparse.Namespace, types.SimpleNamespace, string.Template)
# Libraries whose objects are settings or data. Those of others may be loggers, locks or generators
# of random numbers, which change as they are used.
_VALUE_LIBRARIES = {"array", "collections", "datetime", "operator", "textwrap", "uuid", "zoneinfo"}
_VALUE_LIBRARIES |= {"pyarrow", "sentencepiece", "tokenizers"}
_VIEWS = (KeysView, ValuesView, ItemsView, bytearray)


def digest(value: Any) -> str:
    """Returns a digest of a value, or of a function's code and all that the code refers to.

    Comments, docstrings, layout and a function's own name do not count. Users' code is followed
    through closures, defaults and globals. So is the installed package of a function that is
    given itself. Other libraries count by name. A variable that the code changes counts by the
    statements that first set it.
    """
    return hashlib.sha256(repr(_Walk().describe(value, True)).encode()).hexdigest()[:32]


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def pickled_state(value: Any) -> Any:
    """Returns what a pickle of an object would hold, which reaches into compiled objects too."""
    try:
        return value.__reduce_ex__(4)[1:]
    except Exception:  # Each class refuses in its own way.
        return None


@functools.cache
def _is_installed(package: str) -> bool:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # A script, or a module that was made in memory.
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    is_installed = any(place.startswith(_INSTALLED) for place in places if place)
    return is_installed or package in sys.stdlib_module_names or package == "textmix"


class _Walk:
    def __init__(self) -> None:
        self._rules = rules.current_rules()
        self._inside: list[int] = []
        self._done: dict[int, tuple[Any, str]] = {}  # Holds each value, so that ids stay unique.
        self._followed: set[str] = set()  # The installed packages of the functions given.

    def _is_library(self, module: str | None) -> bool:
        package = _package(module)
        return package not in self._followed and _is_installed(package)

    def describe(self, value: Any, given: bool = False) -> Any:
        if isinstance(value, _PLAIN):
            return (value.pattern, value.flags) if isinstance(value, re.Pattern) else repr(value)
        if id(value) in self._inside or len(self._inside) > _MAX_DEPTH[self._rules]:
            return "..."
        if id(value) not in self._done:
            self._inside.append(id(value))
            description = repr(self._describe(value, given)).encode()
            if self._rules > 1 and (more := self._further_parts(value)):
                description += self.describe(more).encode()
            self._done[self._inside.pop()] = value, hashlib.sha256(description).hexdigest()
        return self._done[id(value)][1]

    def _further_parts(self, value: Any) -> list[Any]:
        """Returns the parts of an object that rules 1, and so `_describe`, leave out."""
        kind = type(value)
        if inspect.isclass(value) or hasattr(kind, "_fingerprint"):
            return []
        if isinstance(value, _VIEWS):
            return [list(value)]
        if isinstance(value, np.ufunc):
            return [value.__name__]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, collections.defaultdict):
            return [value.default_factory]
        if not self._is_library(kind.__module__):
            slots = [
                getattr(value, name, None)
                for base in kind.__mro__
                for name, member in vars(base).items()
                if inspect.ismemberdescriptor(member) and not self._is_library(base.__module__)
            ]
            # These are described by their items, or by the function that they wrap.
            if isinstance(value, Mapping | list | tuple | set) or hasattr(value, "__wrapped__"):
                own = getattr(value, "__dict__", {})
                return [kind, {k: v for k, v in own.items() if not k.startswith("__")}, *slots]
            return slots
        if _package(kind.__module__) in _VALUE_LIBRARIES and not isinstance(
            value, (Mapping, tuple, *_PLAIN_TEXT)
        ):
            state = pickled_state(value) or ()
            return [list(part) if isinstance(part, Iterator) else part for part in state]
        return []

    def _describe(self, value: Any, given: bool) -> Any:
        if isinstance(value, flags.FlagValues):  # Its attributes are flags. See `_used`.
            return "flags"
        if not inspect.isclass(value) and hasattr(type(value), "_fingerprint"):
            return value._fingerprint()
        if isinstance(value, Mapping):
            pairs = [(self.describe(k), self.describe(v, given)) for k, v in value.items()]
            return sorted(pairs, key=repr)
        if isinstance(value, list | tuple):
            return [self.describe(item, given) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value))
        if isinstance(value, _PLAIN_TEXT) and not isinstance(value, np.generic):
            return str(value)
        if isinstance(value, np.ndarray | np.generic):
            return _array(value)
        if "tensorflow" in sys.modules and (description := self._tensorflow(value)) is not None:
            return description
        if isinstance(value, flags.FlagHolder):
            return self.describe(value._flagvalues[value.name].value)
        if isinstance(value, _RECORDS):
            return self.describe(vars(value))
        if isinstance(value, functools.partial):
            order = _key_orders([*value.args, *dict(sorted(value.keywords.items())).values()])
            bound = self.describe([value.args, value.keywords, *order])
            return self.describe(value.func, given), bound
        if inspect.ismethod(value):
            return self.describe([value.__func__, value.__self__], given)
        if hasattr(value, "__wrapped__") and (
            not inspect.isfunction(value) or self._is_library(value.__globals__.get("__name__"))
        ):
            options = getattr(value, "textmix_options", None)
            return self.describe(value.__wrapped__, given), self.describe(options)
        if inspect.isfunction(value):
            return self._function(value, given)
        if inspect.ismodule(value):
            return value.__name__
        if inspect.isbuiltin(value):
            return value.__name__, self.describe(value.__self__)
        if inspect.isclass(value):
            return self._class(value)
        library = self._is_library(type(value).__module__)
        if dataclasses.is_dataclass(value) and library:
            # Leaving out defaults lets a later release add a field.
            named = [(f, _field(value, f)) for f in dataclasses.fields(value)]
            changed = {f.name: v for f, v in named if v is not _first_default(f)}
            return type(value).__name__, self.describe(changed)
        if library and not given and _package(type(value).__module__) != "textmix":
            return type(value).__name__
        return self.describe(type(value)), self.describe(_attributes(value))

    def _tensorflow(self, value: Any) -> Any:
        """Describes one of TensorFlow's values. Returns None for any other."""
        if isinstance(value, tf.DType | tf.TypeSpec | tf.TensorShape):
            return str(value)
        if isinstance(value, tf.Variable | tf.Tensor) and hasattr(value, "numpy"):
            return _array(value)
        if isinstance(value, tf.lookup.StaticHashTable):
            keys, values = (part.numpy().tolist() for part in value.export())
            return sorted(zip(keys, values, strict=True)), self.describe(value.default_value)
        if isinstance(value, tf.lookup.StaticVocabularyTable):
            return self.describe(tf_private.table_parts(value))
        return None

    def _class(self, kind: type) -> Any:
        if self._is_library(kind.__module__):
            return kind.__name__
        members = {
            name: getattr(member, "fget", getattr(member, "__func__", member))
            for name, member in vars(kind).items()
            if name in ("__init__", "__call__")
            or not name.startswith(("__", "_abc_"))
            or (self._rules > 1 and self._is_written_by_user(member))
        }
        return self.describe([kind.__bases__, members])

    def _is_written_by_user(self, member: Any) -> bool:
        """Tells a special method such as `__getitem__` from those that `dataclass` generates."""
        return (
            inspect.isfunction(member)
            and not self._is_library(member.__globals__.get("__name__"))
            and member.__code__.co_filename != "<string>"
            and not member.__name__.startswith("__annotate")
        )

    def _used(self, value: Any, names: set[str], within: tuple[Any, ...] = ()) -> Any:
        """Returns those members of a user's module, or those flags, that some code names."""
        if isinstance(value, flags.FlagValues):
            return {name: value[name].value for name in sorted(names) if name in value}
        if not inspect.ismodule(value) or value in within:
            return value
        if self._is_library(value.__name__) and value is not flags:
            return value
        used_names = sorted(names & vars(value).keys())
        return {name: self._used(vars(value)[name], names, (*within, value)) for name in used_names}

    def _function(self, function: Any, given: bool) -> Any:
        body = function.__code__
        scope = function.__globals__
        package = _package(scope.get("__name__"))
        if given and package not in (*sys.stdlib_module_names, "textmix", "tensorflow"):
            self._followed.add(package)
        outer = {}
        for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                outer[name] = cell.cell_contents
        if self._is_library(package):
            return function.__name__, self.describe(list(outer.values()))
        source = code.source_of(body, body.co_filename)
        names = set(code.names_in(body))
        outer |= {name: scope[name] for name in sorted(names & scope.keys())}
        outer = self._unchanging(function, source, outer)
        for name in code.imports_in(body, scope.get("__package__")):
            if not self._is_library(name):
                with contextlib.suppress(ImportError):  # A member that is no module.
                    outer[f"import {name}"] = importlib.import_module(name)
        used = {name: self._used(value, names) for name, value in outer.items()}
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        order = _key_orders([*used.values(), *defaults]) if code.loops(body) else []
        if self._rules > 1:
            uses = variables.uses(source)
            ordered = [v for k, v in used.items() if k in uses and uses[k].order_matters]
            order = order or [keys for keys in _key_orders(ordered) if len(keys) > 1]
            read = names - variables.stored_attributes(source)
            for name, value in outer.items():  # A function can hold settings as attributes.
                if inspect.isfunction(value) and (keys := read & vars(value).keys()):
                    used[f"attributes of {name}"] = {key: vars(value)[key] for key in keys}
        return source, self.describe([used, defaults, order])

    def _unchanging(self, function: Any, source: str, outer: dict[str, Any]) -> dict[str, Any]:
        """Returns a function's outer variables, without what the function itself changes."""
        if self._rules == 1:
            return {k: v for k, v in outer.items() if not variables.looks_changed(source, k)}
        constants = {}
        uses = variables.uses(source)
        for name, value in outer.items():
            if (use := uses.get(name)) is None or not use.changed or inspect.ismodule(value):
                constants[name] = value
            elif use.read:
                start = _starting_value(function, name)
                if isinstance(value, Mapping) and not use.changed_freely:
                    start += [item for item in value.items() if item[0] not in use.changed_keys]
                constants |= {name: start} if start else {}
        return constants


def _starting_value(function: Any, name: str) -> list[Any]:
    """Returns the statements that set a global variable, and the values that they name."""
    body = function.__code__
    scope = function.__globals__
    if name in (*body.co_freevars, *body.co_varnames, *body.co_cellvars):
        return []
    statements, names = variables.initialization(code.module_source(body), name)
    return [*statements, *(scope[each] for each in names if each in scope)]


def _first_default(field: dataclasses.Field) -> Any:
    return field.metadata.get(FORMER_DEFAULT, field.default)


def _field(value: Any, field: dataclasses.Field) -> Any:
    """Returns a dataclass's field as it is stored, because reading a dtype imports TensorFlow."""
    attributes = getattr(value, "__dict__", {})
    stored = attributes[field.name] if field.name in attributes else getattr(value, field.name)
    return _first_default(field) if stored is field.default else stored


def _attributes(value: Any) -> dict[str, Any] | None:
    """Returns an object's `__dict__`. A user's subclass may have inherited a changed default."""
    attributes = getattr(value, "__dict__", None)
    if attributes is None or not dataclasses.is_dataclass(value):
        return attributes
    changed = [field for field in dataclasses.fields(value) if FORMER_DEFAULT in field.metadata]
    if not changed:
        return attributes
    return {**attributes, **{field.name: _field(value, field) for field in changed}}


def _array(value: Any) -> Any:
    array = np.asarray(value)
    return (
        array.dtype.str,
        array.shape,
        array.tolist() if array.dtype.kind == "O" else array.tobytes(),
    )


def _key_orders(values: list[Any]) -> list[list[Any]]:
    """Returns the order of each dict's keys, for code that may depend on it."""
    return [list(value) for value in values if isinstance(value, Mapping)]
