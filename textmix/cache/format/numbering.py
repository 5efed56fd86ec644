"""Gives each cached document a serial number that it keeps from version to version.

    version 1    a b c d        0 1 2 3
    version 2    d a X c        3 0 4 2      b is gone, and X is new
    version 3    b d a X c      1 3 0 4 2    b is back

So any two versions can be compared by their numbers alone. A build stores them beside the version,
with the hashes of the documents that are gone. The first version has no such files, nor has one
from an earlier textmix: its rows are its numbers.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.cache.format import contents, layout, shards
from textmix.cache.format.manifest import Damaged, Shard, Split
from textmix.cache.format.row_maps import NOWHERE, RowMap
from textmix.runtime import threads

_NO_DOCUMENTS = np.zeros(0, contents.DOCUMENT)


@dataclasses.dataclass(frozen=True, eq=False)
class Numbering:
    """The serial numbers of one split of one version.

    Attributes:
      version: That version's name.
      serials: From its rows to their numbers.
      count: How many numbers have been given out.
      lineage: A digest of each numbering that led to this one, and last its own.
      gone: Reads a `contents.DOCUMENT` for each number that no row has.
    """

    version: str
    serials: RowMap
    count: int
    lineage: Sequence[str]
    gone: Callable[[], np.ndarray]

    @classmethod
    def first(cls, version: str, rows: int) -> Numbering:
        return cls(version, RowMap.identity(rows), rows, [version], _NO_DOCUMENTS.copy)

    def follows(self, earlier: Numbering) -> bool:
        """Returns whether a number means the same document in both."""
        return earlier.lineage[-1] in self.lineage


def stem(folder: str, version: str, split: str) -> str:
    """Returns how the paths of a numbering's two files start."""
    return files.join(folder, "versions", f"{version}.{quote(split, safe='')}")


def _write_checked(path: str, header: Mapping[str, Any], table: np.ndarray) -> None:
    content = json.dumps(header).encode() + b"\n" + table.tobytes()
    files.write(path, content + zlib.crc32(content).to_bytes(4, "little"))


def _read_checked(path: str) -> tuple[dict[str, Any], memoryview]:
    stored = files.read(path)
    content = memoryview(stored)[:-4]
    if not content or zlib.crc32(content) != int.from_bytes(stored[-4:], "little"):
        raise Damaged(f"{path} is damaged: it fails its checksum. Delete it.")
    header_end = stored.index(b"\n")
    return json.loads(stored[:header_end]), content[header_end + 1 :]


def write(path_stem: str, numbering: Numbering) -> None:
    serials = numbering.serials
    header = {"version": numbering.version, "count": numbering.count, "lineage": numbering.lineage}
    table = np.stack([serials.starts, serials.lengths, serials.targets]).astype("<i8")
    if numbering.count > serials.size:
        _write_checked(f"{path_stem}.gone", {}, numbering.gone())
    _write_checked(f"{path_stem}.serials", header, table)


def read(path_stem: str) -> Numbering | None:
    """Returns a stored numbering, if there is one."""
    try:
        header, table = _read_checked(f"{path_stem}.serials")
    except files.MissingFileError:
        return None
    serials = RowMap(*np.frombuffer(table, "<i8").reshape(3, -1).astype(np.int64))

    def gone() -> np.ndarray:
        if header["count"] == serials.size:
            return _NO_DOCUMENTS
        return np.frombuffer(_read_checked(f"{path_stem}.gone")[1], contents.DOCUMENT)

    return Numbering(header["version"], serials, header["count"], header["lineage"], gone)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Two versions of a split, and the fields by which their documents are compared."""

    folder: str
    old: Split
    new: Split
    output_keys: Sequence[str]

    @functools.cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return contents.compared_types(self.new, self.output_keys)

    def _digest(self, shard: Shard) -> tuple[str, ...]:
        if shard.tokens and all(map(layout.is_token_type, self._types.values())):
            return (shard.tokens.sha256,)
        return shard.sha256, (shard.tokens or shard).sha256

    @functools.cached_property
    def shared(self) -> dict[int, int]:
        """From the index of each shard of the new version that the old one has, to that there."""
        by_digest = collections.defaultdict(list)
        for index, shard in reversed(list(enumerate(self.old.shards))):
            by_digest[self._digest(shard)].append(index)

        shared = {}
        for index, shard in enumerate(self.new.shards):
            if equal_shards := by_digest[self._digest(shard)]:
                shared[index] = equal_shards.pop()
        return shared

    @property
    def old_shards(self) -> list[int]:
        """The indices of those that the new version lacks."""
        return sorted(set(range(len(self.old.shards))).difference(self.shared.values()))

    @property
    def new_shards(self) -> list[int]:
        return [index for index in range(len(self.new.shards)) if index not in self.shared]

    def _documents(self, split: Split, indices: Sequence[int]) -> np.ndarray:
        opened = shards.OpenShards(self.folder, split.shards, split.edges)
        describe = functools.partial(
            contents.documents, opened, types=self._types, has_ids=split.has_ids
        )
        jobs = ((functools.partial(describe, index), None) for index in indices)
        described = [part for part, _ in threads.in_parallel(jobs, threads.count())]
        return np.concatenate([_NO_DOCUMENTS, *described])

    def _of_shared_rows(self, earlier: Numbering) -> RowMap:
        starts = np.array([self.new.edges[index] for index in self.shared], np.int64)
        lengths = np.array([self.new.shards[index].rows for index in self.shared], np.int64)
        targets = np.array([self.old.edges[index] for index in self.shared.values()], np.int64)
        return RowMap.of(starts, lengths, targets).then(earlier.serials)

    def _of_other_rows(self, earlier: Numbering) -> tuple[RowMap, np.ndarray]:
        """Returns the numbers of the rows in unshared shards, and the documents that are gone."""
        old_rows = rows_of(self.old, self.old_shards)
        new_rows = rows_of(self.new, self.new_shards)
        candidates = self._documents(self.old, self.old_shards)
        candidates["serial"] = earlier.serials.rows(old_rows.rows(np.arange(old_rows.size)))
        candidates = np.concatenate([candidates, earlier.gone()])
        if not len(candidates):  # So a corpus that only grows is never hashed.
            by_row = new_rows.inverse
            return RowMap(by_row.starts, by_row.lengths, by_row.targets + earlier.count), candidates

        partners = contents.matched(candidates, self._documents(self.new, self.new_shards))
        is_new = partners == NOWHERE
        serials = candidates["serial"][partners]
        serials[is_new] = earlier.count + np.arange(is_new.sum())
        rows = new_rows.rows(np.arange(new_rows.size))
        gone = np.delete(candidates, partners[~is_new])
        return RowMap.of(rows, np.ones_like(rows), serials), gone

    def numbering(self, earlier: Numbering, version: str) -> Numbering:
        """Returns the new version's, from the old one's. It reads only the unshared shards."""
        of_other_rows, gone = self._of_other_rows(earlier)
        serials = RowMap.union([self._of_shared_rows(earlier), of_other_rows])
        digest = hashlib.sha256(f"{earlier.lineage[-1]} {version}".encode()).hexdigest()[:16]
        count = serials.size + len(gone)
        return Numbering(version, serials, count, [*earlier.lineage, digest], lambda: gone)


def rows_of(split: Split, indices: Sequence[int]) -> RowMap:
    """Returns the rows of some shards, end to end."""
    firsts = np.array([split.edges[index] for index in indices], np.int64)
    lengths = np.array([split.shards[index].rows for index in indices], np.int64)
    return RowMap.end_to_end(firsts, lengths)
