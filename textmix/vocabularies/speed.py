"""When a vocabulary leaves its reference library for a faster encoder of the same ids."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from textmix.core.errors import TextmixError

T = TypeVar("T")
# Smaller blocks go to the reference library, so that a small job compiles and builds nothing.
_MIN_BYTES = 16_384


def wants_fast_encoder(size: int) -> bool:
    """Says whether a block of this many bytes is worth it, and TEXTMIX_FAST_ENCODE allows it."""
    setting = os.environ.get("TEXTMIX_FAST_ENCODE") or "1"
    if setting not in ("0", "1"):
        raise TextmixError(f"TEXTMIX_FAST_ENCODE must be 0 or 1, not {setting!r}.")
    return setting == "1" and size >= _MIN_BYTES


class Once(Generic[T]):
    """A value that the first of many threads makes, while the others wait."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._made: list[T] = []

    def __call__(self) -> T:
        if not self._made:
            with self._lock:
                self._made = self._made or [self._make()]
        return self._made[0]
