"""Finds the list of a subset's rows, and makes those that are missing in one pass over a split.

A list is named by the content of its split and by its definition, and so is never stale:

    <the task's cache>/subsets/<split>/<definition>.rows    from `textmix cache`
    <TEXTMIX_HOME>/subsets/<split>/<definition>.rows        from any other reader, or a download
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import tqdm
from absl import logging

from textmix import files
from textmix.cache.format import layout, manifest, numbering, shards, versions
from textmix.cache.format.manifest import Shard, Split
from textmix.cache.format.row_maps import RowMap
from textmix.cache.format.subset_lists import ListPart, ListWriter, SubsetList
from textmix.cache.read import documents
from textmix.cache.read.splits import CachedSplit
from textmix.cache.read.stored_split import StoredSplit
from textmix.core import columns, specs
from textmix.core.errors import TextmixError, task_label
from textmix.definitions import TaskDefinition
from textmix.readers import conditions, document_ids
from textmix.readers.conditions import Field, Values
from textmix.readers.subsets import Subset
from textmix.runtime import threads

_PART_ROWS = 1 << 15
# The keys are the subsets, in the order in which they were defined.
_DEFINED: weakref.WeakKeyDictionary[TaskDefinition, None] = weakref.WeakKeyDictionary()


def announce(task: TaskDefinition) -> None:
    """Notes a subset, so that a pass for another subset of its task makes its list too."""
    _DEFINED[task] = None


def _defined() -> list[TaskDefinition]:
    references = _DEFINED.keyrefs()  # A copy, as another thread may define one meanwhile.
    return [task for reference in references if (task := reference()) is not None]


def defined_on(base: TaskDefinition) -> list[TaskDefinition]:
    """Returns the subsets that the program holds of a task."""
    subsets = [task for task in _defined() if task._cache_owner is base]
    return sorted(subsets, key=lambda task: task.name)


def named(name: str, digest: str | None) -> TaskDefinition | None:
    """Returns the latest subset with a name and a definition, if the program holds one."""
    subsets = (task for task in reversed(_defined()) if task.name == name)
    return next((task for task in subsets if task._subset and task._subset.digest == digest), None)


@functools.cache
def _warn_of_unknown_nulls(folder: str) -> None:
    logging.warning(
        "An earlier textmix built shards in %s, and stored a null as 0, False or an empty text. "
        "A subset's `where` takes it for that. If its fields have nulls, build with --overwrite.",
        folder,
    )


class _Part(NamedTuple):
    """Consecutive rows of a split, with all that decides which subsets have them."""

    first: int
    documents: np.ndarray
    values: Values
    lengths: Mapping[str, np.ndarray]


class SplitLists:
    """The lists of one split of one version of a cache."""

    def __init__(self, folder: str, split: Split, id_field: str):
        self._folder = folder
        self._split = split
        self._id_field = id_field
        self._own = files.home() / versions.SUBSETS / split.content_digest

    @functools.cached_property
    def _spec(self) -> specs.Spec:
        return specs.from_json(self._split.spec)

    @functools.cached_property
    def _fields(self) -> dict[str, Field]:
        return conditions.fields_of(self._spec)

    @functools.cached_property
    def _types(self) -> dict[str, pa.DataType]:
        return shards.column_types(specs.empty(self._spec).type)

    @functools.cached_property
    def _token_keys(self) -> list[str]:
        return [key for key, kind in self._types.items() if layout.is_token_type(kind)]

    @functools.cached_property
    def _counted_keys(self) -> list[str]:
        return [key for key in self._types if f"{key}_max_tokens" in self._split.stats]

    @functools.cached_property
    def _has_ids(self) -> bool:
        return documents.has_ids(self._split, self._id_field)

    def shared_path(self, subset: Subset) -> str:
        return files.join(
            self._folder, versions.SUBSETS, self._split.content_digest, _file_name(subset)
        )

    def check(self, subset: Subset) -> None:
        subset.check(self._fields)
        bits = conditions.null_bits(self._fields)
        for name in subset.field_names:
            if name not in bits and not self._fields[name].is_length:
                raise TextmixError(
                    f"The cache knows the nulls of only {len(bits)} fields, and {name!r} is not "
                    "among them. Name the fields that you filter by in the `keep` of the cache's "
                    "mark, and build the cache again."
                )
        if subset.needs_ids:
            document_ids.require(self._has_ids)

    def _unpacked_keys(self, subset: Subset) -> set[str]:
        """Returns the columns that a subset needs of the shards' compressed files."""
        return {self._fields[name].path[0] for name in subset.field_names} - {*self._token_keys}

    def _stored_fields(
        self, opened: shards.OpenShards, kinds: Mapping[str, pa.DataType], rows: range
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Like `OpenShards.columns`, with the column of nulls where a shard has it."""
        for index, within in shards.overlapping(opened.edges, rows):
            file = opened.field_file(index)
            if not file.has_nulls and conditions.null_bits(self._fields):
                _warn_of_unknown_nulls(self._folder)
            wanted = {**kinds, layout.NULLS: pa.int64()} if file.has_nulls else kinds
            for first, features in file.columns(wanted, within):
                yield opened.edges[index] + first, features

    def _read_part(
        self, opened: shards.OpenShards, names: set[str], needs_ids: bool, rows: range
    ) -> _Part:
        lengths = {}
        for key in self._token_keys:
            batches = opened.tokens(key, self._types[key], rows, lengths_only=True)
            lengths[key] = np.concatenate([np.diff(batch.offsets) for _, batch in batches])

        # A feature of several sequences lies among the fields.
        wanted = {name: self._fields[name] for name in names}
        for key in set(self._counted_keys) - lengths.keys():
            wanted[key] = Field((key,), "numbers", is_length=True)
        values = {
            name: columns.from_numpy(lengths[field.path[0]])
            for name, field in wanted.items()
            if field.path[0] in lengths
        }

        stored = {name: field for name, field in wanted.items() if name not in values}
        kinds = {field.path[0]: self._types[field.path[0]] for field in stored.values()}
        parts: dict[str, list[pa.Array]] = {name: [] for name in stored}
        nulls = np.zeros(len(rows), np.int64)
        for first, features in self._stored_fields(opened, kinds, rows) if kinds else ():
            data = columns.struct(features, len(next(iter(features.values()))))
            for name, field in stored.items():
                parts[name].append(field.column(data))
            if layout.NULLS in features:
                start = first - rows.start
                nulls[start : start + len(data)] = columns.to_numpy(features[layout.NULLS])
        values |= {name: pa.concat_arrays(arrays) for name, arrays in parts.items()}
        for key in set(self._counted_keys) - lengths.keys():
            lengths[key] = columns.to_numpy(values[key])

        hashes = np.zeros(len(rows), np.int64)
        if needs_ids and self._has_ids:
            hashes = documents.hashes_in(opened, self._split, self._id_field, rows)
        fields = Values(len(rows), values.__getitem__, nulls, conditions.null_bits(self._fields))
        return _Part(rows.start, hashes, fields, lengths)

    def _parts(self, subsets: Sequence[Subset]) -> Iterator[_Part]:
        split = self._split
        opened = shards.OpenShards(self._folder, split.shards, split.edges)
        names = {name for subset in subsets for name in subset.field_names}
        needs_ids = any(subset.needs_ids or subset.repeat_fields for subset in subsets)
        read = functools.partial(self._read_part, opened, names, needs_ids)

        starts = range(0, split.rows, _PART_ROWS)
        ranges = (range(start, min(start + _PART_ROWS, split.rows)) for start in starts)
        jobs = ((functools.partial(read, rows), None) for rows in ranges)
        with tqdm.tqdm(
            desc=f"Listing {len(subsets):,} subsets",
            total=split.rows,
            unit=" examples",
            unit_scale=True,
            delay=1,
            leave=False,
        ) as bar:
            for part, _ in threads.in_parallel(jobs, threads.count()):
                yield part
                bar.update(part.values.count)

    def make(self, paths: Mapping[Subset, files.PathLike]) -> dict[Subset, TextmixError]:
        """Writes the lists of some checked subsets. Returns the fault of each that has none."""
        faults = {}
        with tempfile.TemporaryDirectory(prefix="textmix-subsets-") as scratch:
            writers = {
                subset: ListWriter(
                    self._token_keys, self._counted_keys, Path(scratch, subset.digest)
                )
                for subset in paths
            }
            for part in self._parts(list(paths)):
                for subset, writer in list(writers.items()):
                    try:
                        rows, copies = subset.copies(part.documents, part.values)
                    except TextmixError as error:
                        faults[subset] = error
                        del writers[subset]
                        continue
                    lengths = {key: of_part[rows] for key, of_part in part.lengths.items()}
                    writer.add(part.first + rows, copies, lengths)

            def write(subset: Subset) -> None:
                writers[subset].write(paths[subset])

            files.map_requests(write, list(writers), list(map(str, paths.values())))
        return faults

    def share(self, subsets: Sequence[Subset]) -> tuple[int, dict[Subset, TextmixError]]:
        """Makes the lists that the cache lacks. Returns their number, and the others' faults."""
        faults = {}
        paths = {}
        for subset in subsets:
            try:
                self.check(subset)
                paths[subset] = self.shared_path(subset)
            except TextmixError as error:
                faults[subset] = error

        are_there = files.map_requests(files.exists, list(paths.values()), [self._folder])
        missing = dict(itertools.compress(paths.items(), np.logical_not(are_there)))
        later_faults = self.make(missing) if missing else {}
        return len(missing) - len(later_faults), faults | later_faults

    def _on_disk(self, subset: Subset) -> Path | None:
        candidates = [self._own / _file_name(subset)]
        if not files.is_remote(self._folder):
            candidates.insert(0, Path(files.paths.local_path(self.shared_path(subset))))
        return next((path for path in candidates if path.exists()), None)

    def _is_worth_making(self, other: Subset, unpacks: bool) -> bool:
        """Says whether a pass makes another subset's list too. It must not make the pass slow."""
        with contextlib.suppress(TextmixError):  # The fault shows when that subset is read.
            self.check(other)
            return (unpacks or not self._unpacked_keys(other)) and not self._on_disk(other)
        return False

    def _bring_to_disk(self, subset: Subset, others: Sequence[Subset]) -> Path:
        path = self._own / _file_name(subset)
        if files.exists(self.shared_path(subset)):
            with files.open_file(self.shared_path(subset)) as shared, files.replacing(path) as out:
                shutil.copyfileobj(shared, out)
            return path

        unpacks = bool(self._unpacked_keys(subset))
        wanted = [subset, *(other for other in others if self._is_worth_making(other, unpacks))]
        faults = self.make({each: self._own / _file_name(each) for each in wanted})
        if subset in faults:
            raise faults[subset]
        return path

    def list_of(self, task: TaskDefinition) -> SubsetList:
        """Returns a subset's list. Of a machine's processes, only one makes it."""
        subset = task._subset
        assert subset is not None
        path = self._on_disk(subset)
        if path is None:
            self.check(subset)
            others = [other._subset for other in defined_on(task._cache_owner) if other._subset]
            try:
                self._own.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise TextmixError(
                    f"Cannot keep the subset's list in {self._own}: {error}. Run `textmix cache` "
                    "on the subset, or set TEXTMIX_HOME to a folder that can be written."
                ) from error
            with versions.alone(str(self._own)):
                path = self._on_disk(subset) or self._bring_to_disk(subset, others)
        return SubsetList(path)


def list_in(whole: StoredSplit, task: TaskDefinition) -> SubsetList:
    """Returns a subset's list for a split of its base's cache."""
    if not isinstance(whole, CachedSplit):
        raise TextmixError(
            "SeqIO wrote its cache, and a subset needs one of textmix. Build that with --overwrite."
        )
    return SplitLists(whole.folder, whole.split, task.id_field).list_of(task)


def possible_rows(
    task: TaskDefinition, version: CachedSplit, others: Sequence[CachedSplit]
) -> RowMap:
    """Returns a map that leaves a subset's rows as they are, to compare it with other versions.

    A shard that all versions have holds the same subset in each. So all its rows are mapped, and
    the cost follows the size of the edits.
    """

    def content(shard: Shard) -> tuple[str, ...]:
        return tuple(file.sha256 for file in manifest.files_of([shard]))

    own = list(map(content, version.split.shards))
    common = set(own).intersection(*(map(content, other.split.shards) for other in others))
    shared = numbering.rows_of(version.split, [n for n, key in enumerate(own) if key in common])
    edited = numbering.rows_of(version.split, [n for n, key in enumerate(own) if key not in common])

    listed = list_in(version, task)
    part = ListPart(listed, listed.numbers_of(edited, layers=1))
    rows = part.rows(np.arange(part.size))
    starts = np.concatenate([shared.targets, rows])
    return RowMap.of(starts, np.concatenate([shared.lengths, np.ones_like(rows)]), starts)


def store(base: TaskDefinition, folder: str, given: Sequence[TaskDefinition]) -> int:
    """Puts the list of each subset of a task into its cache. Returns how many were missing.

    A fault in one of the `given` subsets is an error. In another, it shows when that is read.
    """
    subsets = [task._subset for task in defined_on(base) if task._subset]
    cache = versions.newest(folder) if subsets else None
    made = 0
    for name, split in cache.splits.items() if cache else ():
        count, faults = SplitLists(folder, split, base.id_field).share(subsets)
        for task in given:
            if task._cache_owner is base and task._subset in faults:
                raise TextmixError(task_label(task.name, name) + str(faults[task._subset]))
        made += count
    return made


def _file_name(subset: Subset) -> str:
    return f"{subset.digest}.rows"
