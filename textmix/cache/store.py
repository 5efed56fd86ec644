"""Opens and checks shards. Those on an object store are read through a bounded local copy."""

import contextlib
import glob
import hashlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.cache.manifest import Shard
from textmix.engine import columns
from textmix.engine.errors import TextmixError

_READ_BYTES = 32 << 20
_LOCAL_BYTES = 32 << 30
_AGAIN = "Cache the task again."


def sizes(folder: str) -> dict[str, int]:
    """Returns the size of each Arrow file in a folder."""
    found = files.match(files.join(glob.escape(folder), "*.arrow"))
    return {file.path.rpartition("/")[2]: file.size for file in found}


def faults(folder: str, shards: Sequence[Shard]) -> list[str]:
    """Returns what is wrong with the shards, as far as their sizes tell."""
    found, problems = sizes(folder), []
    for shard in shards:
        if (size := found.get(shard.file)) != shard.bytes:
            state = "is missing" if size is None else f"has {size} bytes, not {shard.bytes}"
            problems.append(f"the shard {files.join(folder, shard.file)} {state}.")
    return problems


def checked_parts(folder: str, shard: Shard) -> Iterator[bytes]:
    """Yields a shard's bytes, and raises at the end if they fail its checksum."""
    path, digest = files.join(folder, shard.file), hashlib.sha256()
    for start in range(0, shard.bytes, _READ_BYTES):
        part = files.read(path, start, start + _READ_BYTES)
        digest.update(part)
        yield part
    if digest.hexdigest() != shard.sha256:
        raise TextmixError(f"the shard {path} fails its checksum.")


def _make_room(copies: Path, needed: int) -> None:
    """Removes the copies that were opened longest ago."""
    setting = os.environ.get("TEXTMIX_LOCAL_COPY_BYTES", str(_LOCAL_BYTES))
    if not setting.isdecimal():
        raise TextmixError(f"TEXTMIX_LOCAL_COPY_BYTES must be a number of bytes, not {setting!r}.")
    found = []
    for path in copies.glob("*.arrow"):
        with contextlib.suppress(FileNotFoundError):  # Another process made room too.
            found.append((path.stat().st_mtime_ns, path.stat().st_size, path))
    for _, size, path in sorted(found, reverse=True):
        if (needed := needed + size) > int(setting):
            path.unlink(missing_ok=True)


def _mapped(folder: str, shard: Shard) -> pa.MemoryMappedFile:
    if not files.is_remote(folder):
        return pa.memory_map(files.locate(files.join(folder, shard.file))[1])
    copy = files.home() / "shards" / f"{shard.sha256}.arrow"
    while True:
        with contextlib.suppress(FileNotFoundError):
            os.utime(copy)
            return pa.memory_map(str(copy))
        _make_room(copy.parent, shard.bytes)
        with files.replacing(copy) as out:
            out.writelines(checked_parts(folder, shard))


class OpenShard:
    """A shard's record batches, mapped into memory when first needed. No file stays open."""

    def __init__(self, folder: str, shard: Shard, kind: pa.DataType):
        self._folder, self._shard, self._kind = folder, shard, kind
        self._lock = threading.Lock()
        self._opened: tuple[list[pa.Array], np.ndarray] | None = None

    def _column(self, batch: pa.RecordBatch) -> pa.Array:
        if pa.types.is_struct(self._kind):
            found = {field.name: batch[field.name] for field in self._kind}
            column = columns.struct(found, batch.num_rows)
        else:
            column = batch["value"]
        column.validate(full=True)  # Compiled code trusts the offsets.
        if column.type != self._kind:
            raise ValueError(f"it holds {column.type}, not {self._kind}")
        return column

    def _open(self) -> tuple[list[pa.Array], np.ndarray]:
        path = files.join(self._folder, self._shard.file)
        try:
            with _mapped(self._folder, self._shard) as source:
                reader = pa.ipc.open_file(source)
                parts = [
                    self._column(reader.get_batch(i)) for i in range(reader.num_record_batches)
                ]
            edges = columns.offsets_of(np.array(list(map(len, parts)), np.int64))
            if edges[-1] != self._shard.rows:
                raise ValueError(f"it has {edges[-1]} rows, not {self._shard.rows}")
        except (OSError, ValueError, KeyError, pa.ArrowException) as error:
            raise TextmixError(f"Cannot read the shard {path}: {error} {_AGAIN}") from error
        return parts, edges

    def batches(self) -> tuple[list[pa.Array], np.ndarray]:
        """Returns the batches as columns, and the row at which each starts."""
        with self._lock:
            self._opened = self._opened or self._open()
            return self._opened


_OPEN: weakref.WeakValueDictionary[tuple, OpenShard] = weakref.WeakValueDictionary()


def open_shard(folder: str, shard: Shard, kind: pa.DataType) -> OpenShard:
    """Returns a shard with the columns of a type. All readers in a process share it."""
    return _OPEN.setdefault((folder, shard, kind), OpenShard(folder, shard, kind))
