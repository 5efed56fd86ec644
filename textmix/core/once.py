"""Values that are made once: by the first thread that needs them, or in one look at the disk."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_LOOK: contextvars.ContextVar[dict[Hashable, Any] | None] = contextvars.ContextVar(
    "look", default=None
)


@contextlib.contextmanager
def one_look() -> Iterator[None]:
    """Within it, files count as unchanged, so 480 subsets of a task ask about its cache once."""
    known = _LOOK.get()
    token = _LOOK.set({} if known is None else known)
    try:
        yield
    finally:
        _LOOK.reset(token)


def in_this_look(key: Hashable, make: Callable[[], T]) -> T:
    """Returns what `make` gives, or has given for this key within the present `one_look`."""
    known = _LOOK.get()
    if known is None:
        return make()
    if key not in known:
        known[key] = make()
    return known[key]


class Lazy(Generic[T]):
    """A value that one thread makes when it is first needed. A failure is not remembered."""

    def __init__(self, make: Callable[[], T]):
        self._make = make
        self._lock = threading.Lock()
        self._value: T | None = None

    def get(self) -> T:
        if self._value is None:
            with self._lock:
                if self._value is None:
                    self._value = self._make()
        return self._value
