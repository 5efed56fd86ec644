"""What each job read and wrote. A version keeps it, so that the next build can reuse the jobs.

A *group* is some consecutive source files, with the jobs that cached them: many small files in one
job, or one large file in many. A group is reused whole, as long as all its files are unchanged.
"""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from textmix import files, fingerprints
from textmix.cache import identity
from textmix.cache.format.counts import Counts
from textmix.cache.format.manifest import Shard
from textmix.runtime import threads


class SourceFile(NamedTuple):
    """A source file as a job read it.

    Attributes:
      name: What the source calls it, wherever it is stored.
      size: Its bytes.
      stamp: Changes when it is written or copied.
      content: A digest of its bytes.
    """

    name: str
    size: int
    stamp: str
    content: str


def stamp(file: files.File) -> str:
    """Returns a stamp that is the same on all machines that share a file, at any path."""
    if not file.version:
        return identity.content(file)
    return identity.short_digest(repr((file.size, file.version)))


def write_stamp(file: files.File) -> str:
    """Like `stamp`, but a new mode or owner does not change it, nor does `cp -p` onto the file."""
    if files.is_remote(file.path) or isinstance(file, files.DescribedFile):
        return stamp(file)
    return identity.short_digest(repr((file.size, files.time_written(file))))


def unchanged(pairs: Sequence[tuple[SourceFile, files.File]]) -> list[bool]:
    """Says whether each file is as it was recorded. Only those that were touched are read."""
    answers = [record.size == file.size for record, file in pairs]
    touched = [
        index
        for index, (record, file) in enumerate(pairs)
        if answers[index] and record.stamp != stamp(file)
    ]
    hashing = ((functools.partial(identity.content, pairs[index][1]), index) for index in touched)
    for content, index in threads.in_parallel(hashing, threads.count()):
        answers[index] = content == pairs[index][0].content
    return answers


@dataclasses.dataclass(frozen=True)
class Receipt:
    """What a finished job did.

    Attributes:
      key: The job's.
      spec: That of its examples, from `specs.to_json`.
      has_ids: Whether their documents are known.
      shards: What it wrote.
      counts: The statistics of its examples.
      contents: The digests of the files that it was to hash.
      rows_by_file: How many examples each source file gave, by name, if that is known.
      watched: The files that its steps read.
      stamp: A digest of the stamps that its group's files had when it ran.
    """

    key: str
    spec: Any
    has_ids: bool
    shards: list[Shard]
    counts: Counts
    contents: list[str]
    rows_by_file: dict[str, int] | None
    watched: dict[str, list[str]]
    stamp: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Receipt":
        shards = list(map(Shard.from_json, fields["shards"]))
        fields = dict(fields, shards=shards, counts=Counts(**fields["counts"]))
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        shards = [shard.to_json() for shard in self.shards]
        return vars(self) | {"shards": shards, "counts": vars(self.counts)}


def receipt_path(folder: str, key: str) -> str:
    return files.join(folder, "jobs", f"{key}.json")


def write_receipt(folder: str, receipt: Receipt) -> None:
    files.write(receipt_path(folder, receipt.key), json.dumps(receipt.to_json()).encode())


def read_receipt(folder: str, key: str) -> Receipt | None:
    """Returns a job's receipt, unless it has none that can be understood."""
    try:
        text = files.read(receipt_path(folder, key))
    except files.MissingFileError:
        return None
    try:
        return Receipt.from_json(json.loads(text))
    except (ValueError, KeyError, TypeError):
        return None


class Group(NamedTuple):
    files: list[SourceFile]
    receipts: list[Receipt]


class Ledger(NamedTuple):
    """The groups of a split, in order, and a digest of all that they depend on but their files."""

    recipe: str
    groups: list[Group]

    @property
    def files(self) -> list[SourceFile]:
        return [file for group in self.groups for file in group.files]

    @property
    def receipts(self) -> list[Receipt]:
        return [receipt for group in self.groups for receipt in group.receipts]

    def content_digest(self) -> str:
        return fingerprints.digest([file.content for file in self.files])


def path(folder: str, version: str) -> str:
    return files.join(folder, "versions", f"{version}.jobs.json")


def write(folder: str, version: str, ledgers: dict[str, Ledger]) -> None:
    splits = {}
    for split, ledger in ledgers.items():
        groups = [
            {"files": group.files, "receipts": [receipt.to_json() for receipt in group.receipts]}
            for group in ledger.groups
        ]
        splits[split] = {"recipe": ledger.recipe, "groups": groups}
    files.write(path(folder, version), json.dumps(splits).encode())


def _group(fields: dict[str, Any]) -> Group:
    source_files = [SourceFile(*file) for file in fields["files"]]
    return Group(source_files, list(map(Receipt.from_json, fields["receipts"])))


def read(folder: str, version: str) -> dict[str, Ledger]:
    """Returns the ledger of each split of a version, or none if it has none that is whole."""
    try:
        text = files.read(path(folder, version))
    except files.MissingFileError:
        return {}
    try:
        return {
            split: Ledger(fields["recipe"], list(map(_group, fields["groups"])))
            for split, fields in json.loads(text).items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        return {}
