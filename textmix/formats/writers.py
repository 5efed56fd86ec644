"""Writes rows or documents to one local file, or pair of files, of an export."""

import abc
import contextlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.formats import megatron


class Writer(contextlib.AbstractContextManager):
    """Takes the examples of one shard. Its files are whole once the context is left."""

    @abc.abstractmethod
    def write(self, data: pa.Array) -> None:
        """Adds examples."""


class ParquetWriter(Writer):
    """Writes a column for each feature, in row groups of about `group_bytes`."""

    def __init__(self, stem: Path, kind: pa.StructType, group_bytes: int):
        self._out = pq.ParquetWriter(f"{stem}.parquet", pa.schema(kind), compression="zstd")
        self._held: list[pa.RecordBatch] = []
        self._size = 0
        self._group_bytes = group_bytes

    def _flush(self) -> None:
        if self._held:
            self._out.write_table(pa.Table.from_batches(self._held))
        self._held = []
        self._size = 0

    def write(self, data: pa.Array) -> None:
        self._held.append(pa.RecordBatch.from_struct_array(data))
        self._size += columns.weight(data)
        if self._size >= self._group_bytes:
            self._flush()

    def __exit__(self, *_: object) -> None:
        with self._out:
            self._flush()


class _IdWriter(Writer):
    """Writes the ids of the one feature end to end."""

    def __init__(self, path: str, dtype: np.dtype):
        self._out = open(path, "wb")  # noqa: SIM115
        self._dtype = dtype
        self._lengths = [np.zeros(0, np.int32)]

    def write(self, data: pa.Array) -> None:
        ids = columns.to_numpy(columns.values(data.field(0)))
        if len(wrong := ids[(stored := ids.astype(self._dtype)) != ids]):
            raise TextmixError(
                f"The id {wrong[0]} does not fit {self._dtype}, which suits the vocabulary's size. "
                "Give the feature a vocabulary that holds all its ids."
            )
        self._out.write(stored.data)
        self._lengths.append(columns.lengths(data.field(0)).astype(np.int32))


class MegatronWriter(_IdWriter):
    def __init__(self, stem: Path, dtype: np.dtype):
        super().__init__(f"{stem}.bin", dtype)
        self._index = f"{stem}.idx"

    def __exit__(self, *_: object) -> None:
        with self._out, open(self._index, "wb") as index:
            megatron.write_index(index, np.concatenate(self._lengths), self._dtype)


class NpyWriter(_IdWriter):
    def __init__(self, stem: Path, dtype: np.dtype):
        super().__init__(f"{stem}.npy", dtype)
        self._write_header()

    def _write_header(self) -> None:
        """NumPy pads a header so that it keeps its size when the array grows."""
        count = sum(int(lengths.sum(dtype=np.int64)) for lengths in self._lengths)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (count,)}
        self._out.seek(0)
        np.lib.format.write_array_header_1_0(self._out, header)

    def __exit__(self, *_: object) -> None:
        with self._out:
            self._write_header()
