"""The manifest: the file whose presence says that a cache is whole. See docs/cache_format.md."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from textmix import files
from textmix.core.errors import TextmixError

FORMAT_VERSION = 3
NAME = "manifest.json"
SEQIO_MARK = "COMPLETED"  # The file that says so of a cache that SeqIO wrote.
VERSION_NAME = re.compile(r"(\d+)-[0-9a-f]{12}")  # Its number, and a digest of its content.


class Damaged(TextmixError):
    """A manifest cannot be understood."""


@dataclasses.dataclass(slots=True)
class Shard:
    """A file of examples. Format 1 has only the first four fields.

    Attributes:
      index: The position, size and CRC-32 of the JSON that lists the file's record batches.
      sources: The same for the list of the source's files from which its examples come.
      lines_before: In format 2, what to add to the line numbers of the first file in that list.
      tokens: From format 3 on, the file with the same examples' tokens.
    """

    file: str
    rows: int
    bytes: int
    sha256: str
    index: list[int] | None = None
    sources: list[int] | None = None
    lines_before: int = 0
    tokens: "Shard | None" = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Shard":
        shard = cls(**fields)
        if "/" in shard.file or not shard.sha256.isalnum():
            raise ValueError("a shard's name or checksum is not plain")
        if fields.get("tokens"):
            shard.tokens = cls.from_json(fields["tokens"])
            if shard.tokens.rows != shard.rows:
                raise ValueError("a shard's two files have other numbers of rows")
        return shard

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"file": self.file, "rows": self.rows, "bytes": self.bytes}
        fields |= {"sha256": self.sha256, "index": self.index}
        if self.sources:
            fields["sources"] = self.sources
        if self.tokens:
            fields["tokens"] = self.tokens.to_json()
        return fields


def files_of(shards: list[Shard]) -> Iterator[Shard]:
    """Yields the description of each file of some shards."""
    for shard in shards:
        yield shard
        if shard.tokens:
            yield shard.tokens


@dataclasses.dataclass(frozen=True)
class Split:
    """A cached split. Formats 1 and 2 have only the first five fields.

    Attributes:
      spec: The element spec, from `specs.to_json`.
      shards: The files, in the order of the examples.
      stats: What `Task.get_cached_stats` gives.
      id_ranges: The lowest and highest token of each output feature that has any.
      source: The fingerprint of the source's split.
      weight: About how many bytes the examples take in memory, however they are cut into shards.
      checksum: The sum of the checksums of all tokens' rows.
      has_ids: Whether the examples' documents are known.
      watched: The files that the steps read. See `watching.Watched`.
    """

    spec: Any
    shards: list[Shard]
    stats: dict[str, int]
    id_ranges: dict[str, list[int]]
    source: dict[str, Any]
    weight: int | None = None
    checksum: int | None = None
    has_ids: bool = False
    watched: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> int:
        return self.stats["examples"]

    @functools.cached_property
    def bytes(self) -> int:
        """The size from which the order of the rows follows."""
        if self.weight is not None:
            return self.weight
        return sum(shard.bytes for shard in self.shards)

    @functools.cached_property
    def content_digest(self) -> str:
        """Equal for two splits whose rows are the same, with all their fields."""
        digests = "".join(file.sha256 for file in files_of(self.shards))
        return hashlib.sha256(digests.encode()).hexdigest()[:24]

    @functools.cached_property
    def edges(self) -> list[int]:
        """The row at which each shard starts, and the end."""
        return [0, *itertools.accumulate(shard.rows for shard in self.shards)]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Split":
        fields = dict(fields, shards=list(map(Shard.from_json, fields["shards"])))
        split = cls(**fields)
        if split.edges[-1] != split.rows:
            raise ValueError("the shards do not add up to the number of examples")
        return split

    def to_json(self) -> dict[str, Any]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return fields | {"shards": [shard.to_json() for shard in self.shards]}


@dataclasses.dataclass(frozen=True)
class Manifest:
    """One version of a task's cache.

    Attributes:
      task: The task's name.
      seed: Seeded the steps before the mark.
      fingerprint: See `identity.of_steps`.
      splits: What it holds.
      version: Its name. A cache of format 1 or 2 has the number 0.
      generation: How often it was overwritten. Jobs of other generations are not reused.
    """

    task: str
    seed: int
    fingerprint: dict[str, Any]
    splits: dict[str, Split]
    version: str
    generation: int = 0
    format_version: int = FORMAT_VERSION

    def files(self) -> Iterator[Shard]:
        for split in self.splits.values():
            yield from files_of(split.shards)

    def to_bytes(self) -> bytes:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields["splits"] = {name: split.to_json() for name, split in self.splits.items()}
        return json.dumps(fields).encode()


def number_of(version: str) -> int:
    return int(version.partition("-")[0])


def version_name(number: int, content: bytes) -> str:
    return f"{number}-{hashlib.sha256(content).hexdigest()[:12]}"


def read(folder: str) -> Manifest:
    """Returns the newest version."""
    return read_file(files.join(folder, NAME))


def read_file(path: str) -> Manifest:
    text = files.read(path)  # A StorageError is a ValueError, and is no sign of damage.
    try:
        format_version, parsed = _parsed(text)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error!r}). Cache the task again.") from error
    if parsed is None:
        raise TextmixError(
            f"{path} has format version {format_version}, and this textmix reads up to "
            f"{FORMAT_VERSION}. Upgrade textmix."
        )
    return parsed


@functools.lru_cache(4)  # A run asks for a task's splits, its size and its shards in a row.
def _parsed(text: bytes) -> tuple[int, Manifest | None]:
    fields = json.loads(text)
    format_version = fields["format_version"]
    if format_version > FORMAT_VERSION:
        return format_version, None

    version = fields["version"] if format_version >= 3 else version_name(0, text)
    if not VERSION_NAME.fullmatch(version):
        raise ValueError("its version's name is not plain")
    return format_version, Manifest(
        fields["task"],
        fields["seed"],
        fields["fingerprint"],
        {name: Split.from_json(split) for name, split in fields["splits"].items()},
        version,
        fields.get("generation", 0),
        format_version,
    )
