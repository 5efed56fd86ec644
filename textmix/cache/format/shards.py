"""Reads the files of a shard, on a local disk or an object store, and checks what it reads."""

import base64
import bisect
import contextlib
import functools
import itertools
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.cache.format import layout
from textmix.cache.format.manifest import Shard
from textmix.core import columns
from textmix.core.addresses import address_of
from textmix.core.errors import TextmixError
from textmix.core.once import Lazy

# A remote file, or a buffer with a number for each row, is fetched whole up to this size, and kept,
# because the neighbouring rows will need it too.
_KEPT_BUFFER_BYTES = 136 << 10
_KEPT_FACTOR = 16  # But a buffer only if it is at most so much more than what was asked for.
_KEPT_BUFFERS = 1024
_DAMAGE = (OSError, ValueError, LookupError, EOFError, StopIteration, pa.ArrowException)


def damaged(path: str, fault: object) -> TextmixError:
    return TextmixError(
        f"The shard {path} is damaged: {fault}. Cache the task again (--overwrite)."
    )


def overlapping(edges: Sequence[int], rows: range) -> Iterator[tuple[int, range]]:
    """Yields each of the ranges between `edges` that holds some of these rows, and which.

    With the edges [0, 10, 20], the rows 8 to 12 give (0, range(8, 10)) and (1, range(0, 3)).
    """
    first_number = bisect.bisect_right(edges, rows.start) - 1
    for number in range(first_number, bisect.bisect_left(edges, rows.stop)):
        first = edges[number]
        end = edges[number + 1]
        if within := range(max(rows.start, first) - first, min(rows.stop, end) - first):
            yield number, within


def column_types(kind: pa.DataType) -> dict[str, pa.DataType]:
    """Each feature is a column. An example that is no dict is the one column `value`."""
    if pa.types.is_struct(kind):
        return {field.name: field.type for field in kind}
    return {"value": kind}


class ShardFile:
    """The bytes of one file. A local one is mapped into memory, and no file stays open."""

    def __init__(self, folder: str, shard: Shard):
        self.shard = shard
        self.path = files.join(folder, shard.file)
        self._mapped: np.ndarray | None = None
        if not files.is_remote(folder):
            with self.explained(), pa.memory_map(files.paths.local_path(self.path)) as source:
                self._mapped = np.frombuffer(source.read_buffer(), np.uint8)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turns any failure into an error that names the file and the remedy."""
        try:
            yield
        except (files.MissingFileError, FileNotFoundError) as error:
            raise TextmixError(
                f"The shard {self.path} is gone. If the cache was pruned, put the shard back, or "
                "start a new run."
            ) from error
        except PermissionError as error:
            raise TextmixError(f"Access denied to {self.path}. Check its permissions.") from error
        except (TextmixError, MemoryError):
            raise
        except _DAMAGE as error:
            if getattr(error, "errno", None):
                raise TextmixError(f"Cannot read the shard {self.path}: {error}") from error
            raise damaged(self.path, error) from error

    def fetched(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(files.read(self.path, start, stop), np.uint8)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self._mapped is not None:
            data = self._mapped[start:stop]
        elif self.shard.bytes <= _KEPT_BUFFER_BYTES:
            data = _kept_buffer(self, 0, self.shard.bytes).get()[start:stop]
        else:
            data = self.fetched(start, stop)
        if len(data) != stop - start:
            raise ValueError("it ends too early")
        return data

    def checked(self, position: int, size: int, checksum: int) -> np.ndarray:
        data = self.read(position, position + size)
        if zlib.crc32(data.data) != checksum:
            raise ValueError(f"the {size} bytes from byte {position} on fail their checksum")
        return data

    def json(self, section: Sequence[int]) -> Any:
        return json.loads(self.checked(*section).tobytes())

    def numbers(self, buffer: list[int], dtype: type, rows: range) -> np.ndarray:
        """Returns some of the numbers in a buffer that has one for each row."""
        position, size = buffer
        width = np.dtype(dtype).itemsize
        if rows.stop * width > size:
            raise ValueError("a buffer is too short")
        is_worth_keeping = size <= min(_KEPT_BUFFER_BYTES, _KEPT_FACTOR * len(rows) * width)
        if self._mapped is None and is_worth_keeping and self.shard.bytes > _KEPT_BUFFER_BYTES:
            whole = _kept_buffer(self, position, size).get()
            if len(whole) < size:
                raise ValueError("it ends too early")
            return whole[rows.start * width : rows.stop * width].view(dtype)
        return self.read(position + rows.start * width, position + rows.stop * width).view(dtype)

    def edges_of(self, batch_rows: Sequence[int]) -> list[int]:
        """Returns the row at which each record batch starts, and the end."""
        edges = [0, *itertools.accumulate(batch_rows)]
        if edges[-1] != self.shard.rows or edges != sorted(edges):
            raise ValueError(f"it has {edges[-1]} rows, not {self.shard.rows}")
        return edges

    @functools.cached_property
    def sources(self) -> list[list[Any]]:
        """The path of each source file that the examples come from, and the name of its unit."""
        with self.explained():
            return self.json(self.shard.sources) if self.shard.sources else []


@functools.lru_cache(_KEPT_BUFFERS)
def _kept_buffer(file: ShardFile, position: int, size: int) -> Lazy[np.ndarray]:
    return Lazy(functools.partial(file.fetched, position, position + size))


class TokenRows(NamedTuple):
    """Consecutive rows of a token feature. Nothing in them has been checked yet.

    Attributes:
      offsets: Where each row starts, and the end, in tokens from the record batch's first.
      bounds: The range within which the offsets must lie.
      tokens: The tokens within those bounds, unless only the lengths were asked for.
      checksums: One for each row, if the file has them and the tokens were asked for.
    """

    offsets: np.ndarray
    bounds: range
    tokens: np.ndarray | None = None
    checksums: np.ndarray | None = None


class PlainFile(ShardFile):
    """An Arrow file that is not compressed, so that any rows of any column can be read alone."""

    has_nulls = False

    def __init__(self, folder: str, shard: Shard):
        super().__init__(folder, shard)
        self._types: dict[str, str] = {}  # From format 3 on, the stored type of each feature.
        with self.explained():
            index = self.json(shard.index) if shard.index else None
            if index is None:
                batches = layout.scan(self.read, shard.bytes, shard.rows)
            elif isinstance(index, list):
                batches = index
            else:
                batches = index["batches"]
                self._types = index["types"]
            self._batches = [layout.Batch(*batch) for batch in batches]
            self._edges = self.edges_of([batch.rows for batch in self._batches])

    def _column(self, batch: layout.Batch, key: str, kind: pa.DataType, rows: range) -> pa.Array:
        column = layout.read_rows(self.read, kind, iter(batch.buffers[key]), rows.start, rows.stop)
        if self.shard.index:
            stored = self._checksums(batch, key, rows)
            if not np.array_equal(layout.checksums(column), stored):
                raise ValueError(f"{key!r} fails its checksum")
        return column

    def _checksums(self, batch: layout.Batch, key: str, rows: range) -> np.ndarray:
        _, values = batch.buffers[layout.CHECKSUM + key]
        return self.numbers(values, np.uint32, rows)

    def columns(
        self, kinds: Mapping[str, pa.DataType], rows: range
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Yields some rows, a record batch at a time: the first row, and the checked columns."""
        with self.explained():
            for number, within in overlapping(self._edges, rows):
                batch = self._batches[number]
                features = {key: self._column(batch, key, kinds[key], within) for key in kinds}
                yield self._edges[number] + within.start, features

    @property
    def edges(self) -> np.ndarray:
        """The row at which each record batch starts, and the end."""
        return np.array(self._edges, np.int64)

    def mapped_buffers(
        self, name: str, buffer: int, least_sizes: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the address and the size of one buffer of a column, in each record batch.

        The file must be local. The addresses hold as long as its `memory` is held.
        """
        assert self._mapped is not None
        with self.explained():
            buffers = [batch.buffers[name][buffer] for batch in self._batches]
            positions, sizes = np.array(buffers, np.int64).reshape(-1, 2).T
            if (sizes < least_sizes).any():
                raise ValueError("a buffer is too short")
            if ((positions < 0) | (sizes > len(self._mapped) - positions)).any():
                raise ValueError("it ends too early")
        return address_of(self._mapped) + positions, sizes

    @property
    def memory(self) -> np.ndarray | None:
        """What keeps a local file mapped."""
        return self._mapped

    def stored_type(self, key: str, kind: pa.DataType) -> np.dtype:
        dtype = np.dtype(self._types.get(key) or columns.numpy_type(kind.value_type))
        if dtype.kind not in "iu":
            raise ValueError(f"{key!r} has the type {dtype}")
        return dtype

    def document_hashes(self, rows: range) -> Iterator[tuple[int, np.ndarray]]:
        """Like `columns`, for the hashes of the documents' ids."""
        with self.explained():
            for number, within in overlapping(self._edges, rows):
                batch = self._batches[number]
                hashes = self.numbers(batch.buffers[layout.DOCUMENT][1], np.int64, within)
                stored = self._checksums(batch, layout.DOCUMENT, within)
                if not np.array_equal(layout.checksums(columns.from_numpy(hashes)), stored):
                    raise ValueError("its documents' ids fail their checksum")
                yield self._edges[number] + within.start, hashes

    def tokens(
        self, key: str, kind: pa.DataType, rows: range, lengths_only: bool
    ) -> Iterator[tuple[int, TokenRows]]:
        """Like `columns`, for one token feature. On a local disk it touches no token."""
        with self.explained():
            dtype = self.stored_type(key, kind)
            for number, within in overlapping(self._edges, rows):
                batch = self._batches[number]
                first = self._edges[number] + within.start
                yield first, self._token_rows(batch, key, dtype, within, lengths_only)

    def _token_rows(
        self, batch: layout.Batch, key: str, dtype: np.dtype, rows: range, lengths_only: bool
    ) -> TokenRows:
        _, offset_buffer, _, (position, size) = batch.buffers[key]
        offsets = self.numbers(offset_buffer, np.int64, range(rows.start, rows.stop + 1))
        bounds = range(size // dtype.itemsize)
        if lengths_only:
            return TokenRows(offsets, bounds)

        if len(rows) < batch.rows:
            if not 0 <= offsets[0] <= offsets[-1] <= bounds.stop:
                raise ValueError("an offset is out of range")
            bounds = range(int(offsets[0]), int(offsets[-1]))
        start = position + bounds.start * dtype.itemsize
        tokens = self.read(start, start + len(bounds) * dtype.itemsize).view(dtype)
        checksums = self._checksums(batch, key, rows) if self.shard.index else None
        return TokenRows(offsets, bounds, tokens, checksums)


class PackedFile(ShardFile):
    """An Arrow file whose record batches are compressed, and so are read and checked whole."""

    def __init__(self, folder: str, shard: Shard):
        super().__init__(folder, shard)
        with self.explained():
            index = self.json(shard.index or ())
            self._schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(index["schema"])))
            self._copies: dict[str, str] = index["copies"]
            self._sections = [section for _, *section in index["batches"]]
            self._edges = self.edges_of([rows for rows, *_ in index["batches"]])

    @property
    def has_nulls(self) -> bool:
        return layout.NULLS in self._schema.names

    def batch(self, number: int) -> pa.RecordBatch:
        message = pa.py_buffer(self.checked(*self._sections[number]))
        return pa.ipc.read_record_batch(message, self._schema)

    def columns(
        self, kinds: Mapping[str, pa.DataType], rows: range
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Like `PlainFile.columns`. It copies the rows, so that they do not hold their batch."""
        stored_names = {key: self._copies.get(key, key) for key in kinds}
        with self.explained():
            for number, within in overlapping(self._edges, rows):
                batch = _unpacked(self, number)[within.start : within.stop]
                stored = {
                    name: pa.concat_arrays([batch[name]]) for name in {*stored_names.values()}
                }
                features = {key: stored[name] for key, name in stored_names.items()}
                if any(features[key].type != kinds[key] for key in kinds):
                    raise ValueError("its columns are not those of the manifest")
                yield self._edges[number] + within.start, features


@functools.lru_cache(8)  # The next chunk or example is often in the same batch.
def _unpacked(file: PackedFile, number: int) -> pa.RecordBatch:
    return file.batch(number)


class OpenShards:
    """The shards of a split, each opened when it is first read. Those used last stay open.

    The methods are those of a file, with rows that count through the split.
    """

    def __init__(self, folder: str, shards: Sequence[Shard], edges: Sequence[int]):
        self.folder = folder
        self.shards = shards
        self.edges = edges
        self.is_remote = files.is_remote(folder)
        # What holds rows of a mapped file keeps it mapped, so few need to stay open here.
        kept = 4096 if self.is_remote else 16

        @functools.lru_cache(kept)
        def lazy_plain(index: int) -> Lazy[PlainFile]:
            return Lazy(functools.partial(PlainFile, folder, shards[index].tokens or shards[index]))

        @functools.lru_cache(kept)
        def lazy_packed(index: int) -> Lazy[PackedFile]:
            return Lazy(functools.partial(PackedFile, folder, shards[index]))

        self._lazy_plain = lazy_plain
        self._lazy_packed = lazy_packed

    def token_file(self, index: int) -> PlainFile:
        return self._lazy_plain(index).get()

    def token_file_at(self, row: int) -> PlainFile:
        """Opens a file anew. Kept, the indexes of thousands would busy the garbage collector."""
        shard = self.shards[bisect.bisect_right(self.edges, row) - 1]
        return PlainFile(self.folder, shard.tokens or shard)

    def field_file(self, index: int) -> PlainFile | PackedFile:
        """Before format 3, a shard's one file has both the tokens and the other fields."""
        if self.shards[index].tokens:
            return self._lazy_packed(index).get()
        return self.token_file(index)

    def token_path(self, row: int) -> str:
        shard = self.shards[bisect.bisect_right(self.edges, row) - 1]
        return files.join(self.folder, (shard.tokens or shard).file)

    def columns(
        self, kinds: Mapping[str, pa.DataType], rows: range
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        for index, within in overlapping(self.edges, rows):
            for first, features in self.field_file(index).columns(kinds, within):
                yield self.edges[index] + first, features

    def tokens(
        self, key: str, kind: pa.DataType, rows: range, lengths_only: bool
    ) -> Iterator[tuple[int, TokenRows]]:
        for index, within in overlapping(self.edges, rows):
            for first, tokens in self.token_file(index).tokens(key, kind, within, lengths_only):
                yield self.edges[index] + first, tokens

    def document_hashes(self, rows: range) -> Iterator[tuple[int, np.ndarray]]:
        for index, within in overlapping(self.edges, rows):
            for first, hashes in self.token_file(index).document_hashes(within):
                yield self.edges[index] + first, hashes

    def token_column(self, key: str, kind: pa.DataType, rows: range) -> pa.Array:
        """Returns consecutive rows of a token feature, checked, as the type `kind`."""
        parts = []
        for index, within in overlapping(self.edges, rows):
            file = self.token_file(index)
            stored = pa.large_list(pa.from_numpy_dtype(file.stored_type(key, kind)))
            parts += [part[key].cast(kind) for _, part in file.columns({key: stored}, within)]
        return pa.concat_arrays(parts)
