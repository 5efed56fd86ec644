"""Writes examples to Arrow IPC files, and counts their tokens."""

import collections
import dataclasses
import hashlib
import io
import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa

from textmix import files
from textmix.cache.manifest import Shard
from textmix.engine import columns

_BATCH_BYTES = 8 << 20
SHARD_BYTES = 256 << 20


class _Hashing(io.RawIOBase):
    def __init__(self, out: IO[bytes]):
        self._out, self.digest, self.size = out, hashlib.sha256(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._out.write(data)
        self.digest.update(data)
        self.size += len(data)
        return len(data)


def _as_batch(data: pa.Array) -> pa.RecordBatch:
    """Each feature is a column. An example that is no dict is the one column `value`."""
    if pa.types.is_struct(data.type):
        return pa.RecordBatch.from_struct_array(data)
    return pa.record_batch([data], ["value"])


def _joined(pieces: Iterable[pa.Array]) -> Iterator[pa.Array]:
    held, size = [], 0
    for piece in filter(len, pieces):
        held.append(piece)
        if (size := size + piece.nbytes) >= _BATCH_BYTES:
            yield pa.concat_arrays(held)
            held, size = [], 0
    if held:
        yield pa.concat_arrays(held)


def write_shards(
    folder: str, prefix: str, pieces: Iterable[pa.Array], max_bytes: float = SHARD_BYTES
) -> list[Shard]:
    """Writes files that no other build uses. Each appears whole or not at all."""
    batches, shards = map(_as_batch, _joined(pieces)), []
    for first in batches:
        name, rows = f"{prefix}-{uuid.uuid4().hex[:12]}.arrow", 0
        with files.replacing(files.join(folder, name)) as out:
            sink = _Hashing(out)
            with pa.ipc.new_file(sink, first.schema) as writer:
                for batch in itertools.chain([first], batches):
                    writer.write_batch(batch)
                    rows += batch.num_rows
                    if sink.size >= max_bytes:
                        break
        shards.append(Shard(name, rows, sink.size, sink.digest.hexdigest()))
    return shards


@dataclasses.dataclass
class Counts:
    """The statistics of some examples."""

    stats: dict[str, int] = dataclasses.field(default_factory=dict)
    id_ranges: dict[str, list[int]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, data: pa.Array, token_keys: Sequence[str]) -> "Counts":
        found = cls({"examples": len(data)})
        for key in token_keys:
            sizes, flat = columns.sizes(column := data.field(key)), column
            found.stats[f"{key}_tokens"] = int(sizes.sum())
            found.stats[f"{key}_max_tokens"] = int(sizes.max(initial=0))
            while pa.types.is_large_list(flat.type):
                flat = columns.values(flat)
            if len(ids := columns.to_numpy(flat)):
                found.id_ranges[key] = [int(ids.min()), int(ids.max())]
        return found

    def add(self, other: "Counts") -> None:
        stats = collections.defaultdict(int, self.stats)
        for key, value in other.stats.items():
            stats[key] = (
                max(stats[key], value) if key.endswith("_max_tokens") else stats[key] + value
            )
        self.stats = dict(sorted(stats.items()))
        for key, ends in other.id_ranges.items():
            ends = ends + self.id_ranges.get(key, [])
            self.id_ranges[key] = [min(ends), max(ends)]
