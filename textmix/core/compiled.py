"""Compiles the few loops that NumPy cannot express, and keeps their machine code.

numba builds a function's callees and constants into its code, but only notices an edit of the
function's own file. After an upgrade it would go on running the old schedule. So the name under
which code is kept has a digest of all that the function refers to.
"""

import contextlib
import enum
import functools
import hashlib
import inspect
import pickle
import types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import caching

Function = Callable[..., Any]

# A full or failing disk, a file that a crash has cut short, and no writable folder at all.
_CACHE_FAULTS = (OSError, EOFError, pickle.UnpicklingError, RuntimeError)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    return set(code.co_names).union(*inner)


class _References:
    """Describes the code and the constants that a function reaches within its package.

    It reads them from memory, as the files may have been upgraded since they were imported.
    """

    def __init__(self, function: Function):
        self._package = _package(function.__module__)
        self._visited: set[Function] = set()
        self.description = self._describe(function)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return repr(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, tuple):
            return [self._describe(item) for item in value]
        if inspect.iscode(value):
            return value.co_code, value.co_names, self._describe(value.co_consts)
        if isinstance(value, enum.EnumType):
            return repr(list(value))
        if inspect.isclass(value):
            return value.__name__, getattr(value, "_fields", ())
        if hasattr(value, "__wrapped__"):  # A compiled function, or an intrinsic.
            return repr(getattr(value, "targetoptions", None)), self._describe(value.__wrapped__)
        if inspect.isfunction(value):
            return self._function(value)
        return value.__name__ if inspect.ismodule(value) else repr(value)

    def _function(self, function: types.FunctionType) -> Any:
        if function in self._visited or _package(function.__module__) != self._package:
            return function.__qualname__
        self._visited.add(function)

        closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        own = self._describe((function.__code__, function.__defaults__, closure))
        return own, self._members(function.__globals__, _names_in(function.__code__), ())

    def _members(self, scope: dict[str, Any], names: set[str], outer: tuple[Any, ...]) -> Any:
        """Describes the variables of a module that some code names, also as `module.NAME`."""
        members = {}
        for name in sorted(names & scope.keys()):
            value = scope[name]
            is_own_module = inspect.ismodule(value) and _package(value.__name__) == self._package
            if is_own_module and value not in outer:
                members[name] = self._members(vars(value), names, (*outer, value))
            else:
                members[name] = self._describe(value)
        return members


class _Naming(caching.CompileResultCacheImpl):
    def __init__(self, function: Function):
        description = repr(_References(function).description)
        self._digest = hashlib.sha256(description.encode()).hexdigest()[:16]
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"{fullname}-{self._digest}", abiflags)


class _Files(caching.FunctionCache):
    _impl_class = _Naming


class _Cache(caching.NullCache):
    """Keeps a function's code if it can. Otherwise each process compiles it again."""

    def __init__(self, function: Function):
        self._function = function

    @functools.cached_property
    def _files(self) -> _Files:
        """It is made at the first call, when all that the function refers to is defined."""
        return _Files(self._function)

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(*_CACHE_FAULTS):
            return self._files.load_overload(signature, context)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with contextlib.suppress(*_CACHE_FAULTS):
            self._files.save_overload(signature, result)


def _compiled(function: Function, **options: Any) -> Function:
    dispatcher = numba.njit(nogil=True, **options)(function)
    dispatcher._cache = _Cache(function)
    return dispatcher


def compiled(function: Function) -> Function:
    """Compiles on first use, to code that runs without the interpreter lock.

    The code is kept beside the module, or in the user's cache folder if that is read-only.
    """
    return _compiled(function, _nrt=True)


def compiled_part(function: Function) -> Function:
    """Like `compiled`, for a small function that compiled loops call, and that makes no array.

    It counts no references to its arrays, which would take longer than its work.
    """
    return _compiled(function, _nrt=False, forceinline=True)
