"""Writes examples to shards. A shard is two Arrow files, each named after its own content.

    train-5f1c....tokens.arrow   targets (uint16), its checksums, the hashes of the documents' ids
    train-09ab....arrow          targets_pretokenized, and each example's place and id, with zstd

So a job that runs twice writes the same files, and no file is ever replaced by other content.
"""

import base64
import contextlib
import dataclasses
import hashlib
import io
import json
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.cache.format import integrity, layout
from textmix.cache.format.manifest import Shard
from textmix.core import columns
from textmix.readers import document_ids

SHARD_BYTES = 1 << 30
_SLAB_BYTES = 1 << 20  # So much is compressed at a time, and unpacked to read any of it.
_BATCH_BYTES = 8 << 20  # The size of a record batch of tokens,
_BATCH_ROWS = 16384  # and its most rows.
_UPLOAD_MEMORY_BYTES = 32 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Piece = dict[str, pa.Array]  # Some examples' features, with the columns of `layout.PLACE_TYPES`.


def _joined(pieces: Sequence[Piece]) -> Piece:
    return {key: pa.concat_arrays([piece[key] for piece in pieces]) for key in pieces[0]}


def _slabs(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Cuts examples into slabs whose ends do not depend on how the examples came."""
    held: list[Piece] = []
    weight_before = 0
    for piece in pieces:
        weights = sum(map(columns.weights, piece.values()), np.int64(0))
        weights = np.maximum(weights, _SLAB_BYTES // _BATCH_ROWS + 1)
        edges = weight_before + columns.offsets_of(weights)
        weight_before = int(edges[-1])

        start = 0
        for stop in (np.flatnonzero(np.diff(edges // _SLAB_BYTES)) + 1).tolist():
            held.append({key: column[start:stop] for key, column in piece.items()})
            yield _joined(held)
            held = []
            start = stop
        if start < len(weights):
            held.append({key: column[start:] for key, column in piece.items()})
    if held:
        yield _joined(held)


def _fits(column: pa.Array, dtype: np.dtype) -> bool:
    tokens = columns.to_numpy(columns.values(column))
    limits = np.iinfo(dtype)
    return not len(tokens) or (limits.min <= tokens.min() and tokens.max() <= limits.max)


@dataclasses.dataclass(frozen=True)
class _Form:
    """How a shard stores its features. A slab that does not fit it starts a new shard.

    Attributes:
      types: The type in which each token feature is stored.
      copies: Each field that is not stored, with the stored one that it equals.
    """

    types: Mapping[str, np.dtype]
    copies: Mapping[str, str]

    @classmethod
    def hoped_for(cls, slab: Piece, sizes: Mapping[str, int]) -> "_Form":
        """Returns the narrowest types, and the copies that the first slab has."""
        types = {}
        for key, column in slab.items():
            if layout.is_token_type(column.type):
                full = columns.numpy_type(column.type.value_type)
                narrow = np.min_scalar_type(sizes[key] - 1) if sizes.get(key) else full
                types[key] = narrow if narrow.itemsize < full.itemsize else full

        # Of equal fields the pretokenized one is kept, as that is what other readers look for.
        keys = [key for key in slab if key not in types and key not in layout.PLACE_TYPES]
        keys.sort(key=lambda key: not key.endswith("_pretokenized"))
        copies = {}
        for position, key in enumerate(keys):
            if pa.types.is_large_binary(slab[key].type) and not key.endswith("_pretokenized"):
                equal = [earlier for earlier in keys[:position] if slab[earlier].equals(slab[key])]
                if equal:
                    copies[key] = equal[0]
        return cls(types, copies)

    def loosened_for(self, slab: Piece) -> "_Form":
        types = dict(self.types)
        for key, dtype in self.types.items():
            if not _fits(slab[key], dtype):
                types[key] = columns.numpy_type(slab[key].type.value_type)
        copies = {key: kept for key, kept in self.copies.items() if slab[key].equals(slab[kept])}
        return _Form(types, copies)


class _Output(io.RawIOBase):
    """A file that is hashed as it is written, and gets its name at the end."""

    def __init__(self, folder: str, label: str):
        self._folder = folder
        self._digest = hashlib.sha256()
        self._kept: list[bytes] = []
        self.size = 0
        self._partial: Path | None = None
        self._file: IO[bytes]
        if files.is_remote(folder):
            self._file = tempfile.SpooledTemporaryFile(_UPLOAD_MEMORY_BYTES)  # noqa: SIM115
        else:
            name = f".{label}.{uuid.uuid4().hex}.partial"
            self._partial = Path(files.paths.local_path(folder), name)
            self._partial.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._partial.open("wb")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._digest.update(data)
        self.size += len(data)
        self._kept.append(bytes(data))
        return len(data)

    def write_json(self, value: Any) -> list[int]:
        text = json.dumps(value, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return [self.size, self.write(text), zlib.crc32(text)]

    def taken(self) -> pa.Buffer:
        """Returns what was written since the last call."""
        written = b"".join(self._kept)
        self._kept = []
        return pa.py_buffer(written)

    def publish(self, split: str, ending: str) -> tuple[str, str]:
        """Has the file appear, whole. Returns its name and its digest."""
        sha256 = self._digest.hexdigest()
        name = f"{quote(split, safe='')}-{sha256[:24]}{ending}"
        if integrity.holds(self._folder, Shard(name, 0, self.size, sha256)):
            self.discard()  # A run may have that file mapped, and on NFS a new one would end it.
        elif self._partial:
            self._file.flush()
            os.fsync(self._file.fileno())
            self._partial.replace(self._partial.with_name(name))
        else:
            self._file.seek(0)
            with files.replacing(files.join(self._folder, name)) as upload:
                shutil.copyfileobj(self._file, upload)
        return name, sha256

    def discard(self) -> None:
        with contextlib.suppress(OSError):  # A full disk has been reported already.
            self._file.close()
        if self._partial:
            self._partial.unlink(missing_ok=True)


class _ArrowFile:
    """An Arrow IPC file, with lists of ours before its footer, which other readers pass over."""

    def __init__(self, output: _Output, options: pa.ipc.IpcWriteOptions):
        self._output = output
        self._options = options
        self._writer: Any = None
        self.rows = 0

    def write(self, batch: pa.RecordBatch) -> tuple[int, pa.Buffer]:
        """Returns the position of the batch's message in the file, and its bytes."""
        if self._writer is None:
            self._writer = pa.ipc.new_file(self._output, batch.schema, options=self._options)
        self._writer.write_batch(batch)
        written = self._output.taken()
        if self.rows == 0:  # The file's start and its schema came with it.
            reader = pa.BufferReader(written)
            reader.seek(layout.MAGIC_BYTES)
            pa.ipc.read_message(reader)
            written = written.slice(reader.tell())
        self.rows += batch.num_rows
        return self._output.size - written.size, written

    def finish(self, split: str, ending: str, *lists: Any) -> Shard:
        self._output.write(_END_OF_STREAM)
        sections: list[Any] = [self._output.write_json(content) for content in lists]
        self._writer.close()
        name, sha256 = self._output.publish(split, ending)
        return Shard(name, self.rows, self._output.size, sha256, *sections)


class _ShardWriter:
    def __init__(self, folder: str, label: str, form: _Form):
        self.form = form
        self._outputs = [_Output(folder, label), _Output(folder, label)]
        packed = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
        self._fields = _ArrowFile(self._outputs[0], packed)
        self._tokens = _ArrowFile(self._outputs[1], pa.ipc.IpcWriteOptions())
        self._field_schema = b""
        self._field_batches: list[list[int]] = []
        self._token_batches: list[layout.Batch] = []
        self._held: list[Piece] = []
        self._held_bytes = 0
        self._held_rows = 0
        self._sources_used = 0

    @property
    def size(self) -> int:
        return sum(output.size for output in self._outputs) + self._held_bytes

    def add(self, slab: Piece) -> None:
        self._add_fields(slab)

        ids = slab[layout.ID]
        hashes = np.where(columns.lengths(ids) > 0, document_ids.hashes(ids), 0)
        tokens = {layout.DOCUMENT: columns.from_numpy(hashes)}
        for key, dtype in self.form.types.items():
            values = columns.to_numpy(columns.values(slab[key])).astype(dtype, copy=False)
            tokens[key] = columns.rows(values, columns.lengths(slab[key]))
            tokens[layout.CHECKSUM + key] = columns.from_numpy(layout.checksums(tokens[key]))

        if self._held_rows + len(ids) > _BATCH_ROWS or self._held_bytes >= _BATCH_BYTES:
            self._write_tokens()
        self._held.append(tokens)
        self._held_rows += len(ids)
        self._held_bytes += sum(column.nbytes for column in tokens.values())

    def _add_fields(self, slab: Piece) -> None:
        left_out = {*self.form.types, *self.form.copies}
        batch = pa.RecordBatch.from_pydict({key: slab[key] for key in slab if key not in left_out})
        self._field_schema = self._field_schema or batch.schema.serialize().to_pybytes()
        position, message = self._fields.write(batch)
        self._field_batches.append([batch.num_rows, position, message.size, zlib.crc32(message)])
        last_source = int(columns.to_numpy(slab[layout.SOURCE]).max())
        self._sources_used = max(self._sources_used, last_source + 1)

    def _write_tokens(self) -> None:
        if not self._held:
            return
        tokens = _joined(self._held)
        hashes = tokens[layout.DOCUMENT]
        tokens[layout.CHECKSUM + layout.DOCUMENT] = columns.from_numpy(layout.checksums(hashes))
        batch = pa.RecordBatch.from_pydict(tokens)
        position, written = self._tokens.write(batch)
        message = pa.ipc.read_message(pa.BufferReader(written))
        origin = written.address - position
        self._token_batches.append(layout.batch_at(message, batch.schema, origin))
        self._held = []
        self._held_rows = 0
        self._held_bytes = 0

    def finish(self, split: str, sources: Sequence[Any]) -> Shard:
        self._write_tokens()
        field_index = {
            "schema": base64.b64encode(self._field_schema).decode(),
            "copies": self.form.copies,
            "batches": self._field_batches,
        }
        token_index = {
            "types": {key: dtype.name for key, dtype in self.form.types.items()},
            "batches": self._token_batches,
        }
        shard = self._fields.finish(split, ".arrow", field_index, sources[: self._sources_used])
        shard.tokens = self._tokens.finish(split, ".tokens.arrow", token_index)
        self.discard()
        return shard

    def discard(self) -> None:
        for output in self._outputs:
            output.discard()


@dataclasses.dataclass(frozen=True)
class Destination:
    """Where and how shards are written.

    Attributes:
      folder: The task's.
      split: Starts the name of each file.
      label: Starts the name of each unfinished file.
      vocabulary_sizes: For each token feature, a number that its tokens should all be below.
      max_bytes: The size at which a new shard starts.
    """

    folder: str
    split: str
    label: str
    vocabulary_sizes: Mapping[str, int]
    max_bytes: float


def write_shards(
    target: Destination, pieces: Iterable[Piece], sources: Sequence[Any]
) -> list[Shard]:
    """Writes shards, whose files each appear whole or not at all.

    `sources` is what the column `layout.SOURCE` indexes. It may grow as the pieces come.
    """
    shards = []
    writer: _ShardWriter | None = None
    try:
        for slab in _slabs(pieces):
            form = writer.form if writer else _Form.hoped_for(slab, target.vocabulary_sizes)
            form = form.loosened_for(slab)
            if writer and (form != writer.form or writer.size >= target.max_bytes):
                shards.append(writer.finish(target.split, sources))
                writer = None
            writer = writer or _ShardWriter(target.folder, target.label, form)
            writer.add(slab)
        if writer:
            shards.append(writer.finish(target.split, sources))
    finally:
        if writer:
            writer.discard()
    return shards
