"""Randomness as a hash of where it is used, so that it depends on no thread or machine.

Orders come from these hashes, not from NumPy's generators, whose streams may change between
releases and would then spoil saved states.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
import secrets
from collections.abc import Iterator

import numpy as np


def derive(*parts: int | str) -> int:
    """Returns a 63-bit seed that is unrelated to the seed of any other parts."""
    text = repr([part if isinstance(part, str) else int(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 1


def or_random(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else int(seed)


def scramble(values: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    """Returns well-mixed uint64s, one for each value. For one seed, no two values collide."""
    mixed = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = mixed ^ np.asarray(seed).astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def uniform(values: np.ndarray, seed: int | np.ndarray) -> np.ndarray:
    """Returns a float in [0, 1) for each value."""
    return (scramble(values, seed) >> np.uint64(11)) * 2.0**-53


def permutation(size: int, seed: int) -> np.ndarray:
    return np.argsort(scramble(np.arange(size), seed))


@dataclasses.dataclass
class _Scope:
    seed: int
    used: int = 0


_SCOPE: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("seed", default=None)
_EPOCH: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("epoch", default=None)


@contextlib.contextmanager
def map_seed_manager(initial_seed: int | None = None) -> Iterator[None]:
    """Fixes the seeds of the random steps made inside it. With None, they are drawn afresh."""
    token = _SCOPE.set(None if initial_seed is None else _Scope(int(initial_seed)))
    try:
        yield
    finally:
        _SCOPE.reset(token)


@contextlib.contextmanager
def one_epoch(salt: int) -> Iterator[_Scope]:
    """Sets the steps made for one epoch and shard apart from those of others, under any seed.

    The result's `used` counts the seeds that were taken.
    """
    token = _EPOCH.set(epoch := _Scope(salt))
    try:
        yield epoch
    finally:
        _EPOCH.reset(token)


def next_seed() -> int:
    """Returns the seed for a random step that is being made."""
    scope = _SCOPE.get()
    epoch = _EPOCH.get()
    for each in filter(None, (scope, epoch)):
        each.used += 1
    if scope is None:
        return or_random(None)
    return derive(scope.seed, scope.used, *([epoch.seed] if epoch else []))
