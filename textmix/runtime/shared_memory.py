"""Passes arrays between a worker and its parent through memory that both can reach.

The memory is a file with no name, so the system frees it when both processes have ended.
"""

import collections
import mmap
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable
from typing import IO, Any, NamedTuple

import numpy as np

_ALIGNMENT = 64


class Parcel(NamedTuple):
    """A pickled value whose arrays are at some (start, stop) within a region of the file."""

    pickled: bytes
    region: tuple[int, int]  # Its offset and its size.
    arrays: list[tuple[int, int]]


class Sender:
    """The end that writes. It uses a region again once the other end has given it back."""

    def __init__(self, descriptor: int):
        self._descriptor = descriptor
        self._end = 0
        self._free: dict[int, list[int]] = collections.defaultdict(list)

    def take_back(self, regions: Iterable[tuple[int, int]]) -> None:
        for offset, size in regions:
            self._free[size].append(offset)

    def _region(self, needed: int) -> tuple[int, int]:
        least = max(1 << needed.bit_length(), mmap.ALLOCATIONGRANULARITY)
        for size in (least, 2 * least):
            if self._free[size]:
                return self._free[size].pop(), size
        self._end += least
        os.ftruncate(self._descriptor, self._end)
        return self._end - least, least

    def pack(self, value: Any) -> Parcel:
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        arrays = []
        end = 0
        for view in views:
            arrays.append((end, end + len(view)))
            end += -(-len(view) // _ALIGNMENT) * _ALIGNMENT
        region = self._region(end)
        for view, (_, stop) in zip(views, arrays, strict=True):
            while view:
                view = view[os.pwrite(self._descriptor, view, region[0] + stop - len(view)) :]
        return Parcel(pickled, region, arrays)


def nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("textmix"), "r+b")
    return tempfile.TemporaryFile()


class Receiver:
    """The end that reads. The arrays that it gives are read-only views of the memory."""

    def __init__(self, descriptor: int):
        self._descriptor = descriptor
        self._mapped: mmap.mmap | bytes = b""
        self._unused: collections.deque[tuple[int, int]] = collections.deque()

    def unpack(self, parcel: Parcel) -> Any:
        offset, size = parcel.region
        if offset + size > len(self._mapped):
            self._mapped = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        region = np.frombuffer(self._mapped, np.uint8, size, offset)
        weakref.finalize(region, self._unused.append, parcel.region)
        return pickle.loads(parcel.pickled, buffers=[region[a:b] for a, b in parcel.arrays])

    def unused(self) -> list[tuple[int, int]]:
        """Returns the regions whose last array has gone since the previous call."""
        return [self._unused.popleft() for _ in range(len(self._unused))]
