"""The manifest: the one file whose presence says that a cache is whole. See docs/cache.md."""

import dataclasses
import json
from typing import Any

from textmix import files
from textmix.engine.errors import TextmixError

FORMAT_VERSION = 1
NAME = "manifest.json"
SEQIO_MARK = "COMPLETED"  # The file that says so of a cache that SeqIO wrote.


class Damaged(TextmixError):
    """A manifest cannot be understood."""


@dataclasses.dataclass(frozen=True)
class Shard:
    file: str
    rows: int
    bytes: int
    sha256: str


@dataclasses.dataclass(frozen=True)
class Split:
    """A cached split.

    Attributes:
      spec: The element spec, from `specs.to_json`.
      shards: The files, in the order of the examples.
      stats: What `Task.get_cached_stats` gives.
      id_ranges: The lowest and highest token of each output feature that has any.
      source: The fingerprint of the source's split.
    """

    spec: Any
    shards: list[Shard]
    stats: dict[str, int]
    id_ranges: dict[str, list[int]]
    source: dict[str, str]


@dataclasses.dataclass(frozen=True)
class Manifest:
    task: str
    seed: int
    fingerprint: dict[str, Any]
    splits: dict[str, Split]


def write(folder: str, manifest: Manifest) -> None:
    found = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest)}
    files.write(files.join(folder, NAME), json.dumps(found, indent=1).encode())


def read(folder: str) -> Manifest:
    path = files.join(folder, NAME)
    text = files.read(path)  # A StorageError is a ValueError, and is no sign of damage.
    try:
        found = json.loads(text)
        if (version := found.pop("format_version")) <= FORMAT_VERSION:
            splits = {name: _split(split) for name, split in found["splits"].items()}
            return Manifest(found["task"], found["seed"], found["fingerprint"], splits)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error!r}). Cache the task again.") from error
    raise TextmixError(
        f"{path} has format version {version}, and this textmix reads up to {FORMAT_VERSION}. "
        "Upgrade textmix."
    )


def _split(found: dict[str, Any]) -> Split:
    shards = [Shard(**shard) for shard in found["shards"]]
    if any("/" in shard.file or not shard.sha256.isalnum() for shard in shards):
        raise ValueError("a shard's name or checksum is not plain")
    if sum(shard.rows for shard in shards) != found["stats"]["examples"]:
        raise ValueError("the shards do not add up to the number of examples")
    return Split(found["spec"], shards, found["stats"], found["id_ranges"], found["source"])
