"""Reads many small ranges of many files, as an index asks for. No file stays open."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from textmix.core.errors import TextmixError
from textmix.files import paths, storage, stores
from textmix.files.failures import StorageError, retried
from textmix.files.paths import File

T = TypeVar("T")
R = TypeVar("R")

# A file in the page cache takes microseconds, and threads would only slow that down.
_SLOW_SECONDS = 0.0005
_TIMED_FILES = 15


def map_files(request: Callable[[T], R], items: Sequence[T], is_remote: bool) -> list[R]:
    """Calls `request` on each item, many at a time on a store or if a disk proves slow."""
    if is_remote:
        return stores.in_threads(request, items)

    results = []
    seconds = []
    for item in items[:_TIMED_FILES]:
        started = time.monotonic()
        results.append(request(item))
        seconds.append(time.monotonic() - started)

    rest = items[_TIMED_FILES:]
    if rest and statistics.median(seconds) > _SLOW_SECONDS:
        return results + stores.in_threads(request, rest)
    return results + list(map(request, rest))


def _from_disk(file: File, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
    def request() -> list[bytes]:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            parts = list(map(os.pread, itertools.repeat(descriptor), sizes, starts))
            stores.check_unchanged(file, os.fstat(descriptor))
        finally:
            os.close(descriptor)
        if sum(map(len, parts)) != sum(sizes):
            raise stores.changed(file)
        return parts

    try:
        return retried("read", file.path, request)
    except StorageError as error:
        raise TextmixError(str(error)) from error


def of_file(file: File, starts: Sequence[int], sizes: Sequence[int]) -> list[bytes]:
    """Returns some ranges of a file as it was listed. They must lie within it."""
    if not paths.is_remote(file.path):
        return _from_disk(file, starts, sizes)
    ranges = zip(starts, sizes, strict=True)
    return [storage.read(file, start, start + size) for start, size in ranges]


class RangeReader:
    """Reads ranges of some files, which it calls by their numbers."""

    def __init__(self, listed: Sequence[File]):
        self._files = listed
        self.is_remote = any(paths.is_remote(file.path) for file in listed)

    def read(self, numbers: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> bytes:
        """Returns the ranges end to end, in the order given. A disk opens each file once."""
        order = np.flatnonzero(sizes)
        order = order[np.argsort(numbers[order], kind="stable")]
        file_numbers = numbers[order]
        firsts = np.arange(len(order))
        if not self.is_remote:
            firsts = np.flatnonzero(np.diff(file_numbers, prepend=-1))

        sorted_starts = starts[order].tolist()
        sorted_sizes = sizes[order].tolist()
        read = of_file if self.is_remote else _from_disk

        def request(group: tuple[int, int, int]) -> list[bytes]:
            number, first, stop = group
            return read(self._files[number], sorted_starts[first:stop], sorted_sizes[first:stop])

        stops = np.append(firsts, len(order))[1:]
        groups = zip(file_numbers[firsts].tolist(), firsts.tolist(), stops.tolist(), strict=True)
        by_group = map_files(request, list(groups), self.is_remote)
        parts = list(itertools.chain.from_iterable(by_group))
        return b"".join(map(parts.__getitem__, np.argsort(order).tolist()))
