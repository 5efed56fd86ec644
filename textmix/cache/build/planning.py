"""Cuts the caching of a split into jobs, and finds those that an earlier version has run.

With jobs of 16 MiB, and an earlier version that has the groups [a], [b, c] and [d]:

    the files now    a      b    c (edited)    d      e (new, 40 MiB)
    the groups       [a]    [b]  [c]           [d]    [e]
    their jobs       none   1    1             none   3

The plan depends on nothing but the source and the published version, so the tasks of a job array
all make the same one, whenever they start.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from textmix import files, fingerprints, tfdata
from textmix.cache import file_names, identity
from textmix.cache.build.jobs import CompiledSplit, Job
from textmix.cache.format import ledger, manifest, writer
from textmix.cache.format.ledger import Group, Ledger, Receipt
from textmix.cache.read import corrected_steps
from textmix.core import seeds, specs, tf_private
from textmix.core.steps import Schema, Step
from textmix.definitions import TaskDefinition
from textmix.preprocessors.pipeline import Preprocessor
from textmix.readers.chunks import Listing
from textmix.readers.plans import Plan
from textmix.sources import names

_JOB_BYTES = 16 << 20
PYTHON_JOB_BYTES = 2 << 20  # Python steps are slow, so a small split needs all cores too.
_MAX_JOBS = 4096  # Jobs grow, so that a corpus has about this many.
_FILE_GROUPS = 128  # Small files are joined, but into no fewer groups than this.
# tf.data steps whose results for an example do not depend on the other examples.
_LOCAL_STEPS = ("map", "parallel_map", "filter", "flat_map", "unbatch", "prefetch", "options")


class Settings(NamedTuple):
    """What a build was told. `least` and `most` bound the shards of a split."""

    folder: str
    seed: int
    generation: int
    least: int
    most: int | None


class Published(NamedTuple):
    """A split of the newest version."""

    split: manifest.Split
    ledger: Ledger


class _Steps(NamedTuple):
    """Whether the steps before the mark treat each example on its own, and if any is Python."""

    are_local: bool
    has_python: bool
    spec: Any = None


def _is_local(step: Preprocessor, schema: Schema) -> bool:
    """Returns whether a step that needs a real dataset treats each example on its own."""
    start = tfdata.bridge.as_dataset(Plan(lambda _: iter(()), schema))
    dataset = step.function(start)
    while dataset is not start:
        if tf_private.kind_of(dataset) not in _LOCAL_STEPS or hasattr(dataset, "textmix_plan"):
            return False
        dataset = tf_private.inputs_of(dataset)[0]
    return True


def _examine(compiled: CompiledSplit) -> _Steps:
    has_python = False
    before = compiled.start.schema
    for preprocessor, transforms, schema in compiled.pipeline.recorded:
        block_steps = [step for step in transforms or () if isinstance(step, Step)]
        has_python |= any(step.python for step in block_steps)
        if transforms is None:
            is_local = _is_local(preprocessor, before)
        else:
            is_local = len(block_steps) == len(transforms)
        if not is_local:
            return _Steps(are_local=False, has_python=has_python)
        before = schema
    return _Steps(True, has_python, specs.to_json(compiled.pipeline.schema.spec))


class _Range(NamedTuple):
    """Consecutive files, the chunks that are read from those, and about how large they are."""

    files: range
    chunks: range
    size: int


def _joined(units: Sequence[_Range]) -> _Range:
    return _Range(
        range(units[0].files.start, units[-1].files.stop),
        range(units[0].chunks.start, units[-1].chunks.stop),
        sum(unit.size for unit in units),
    )


def _units(listing: Listing) -> list[_Range] | None:
    """Returns a range for each file, or None if the chunks do not follow the files.

    A file with no chunk, such as an index, goes with the one before it.
    """
    positions = {file.path: position for position, file in enumerate(listing.files)}
    first_files = [0]
    first_chunks = [0]
    sizes = [0]
    last_position = None
    for number, chunk in enumerate(listing.chunks):
        position = positions.get(chunk.group)
        if position is None or position < (last_position or 0):
            return None
        if last_position not in (None, position):
            first_files.append(position)
            first_chunks.append(number)
            sizes.append(0)
        sizes[-1] += chunk.size
        last_position = position

    file_ranges = itertools.pairwise([*first_files, len(listing.files)])
    chunk_ranges = itertools.pairwise([*first_chunks, len(listing.chunks)])
    return [
        _Range(range(*file_ends), range(*chunk_ends), size)
        for file_ends, chunk_ends, size in zip(file_ranges, chunk_ranges, sizes, strict=True)
    ]


def _even_edges(sizes: Sequence[int], count: int) -> list[int]:
    """Cuts consecutive items into `count` runs of about equally many bytes. Some may be empty."""
    weights = np.maximum(np.array(sizes, np.float64), 1)
    owners = ((np.cumsum(weights) - weights / 2) * count / max(weights.sum(), 1)).astype(int)
    return np.searchsorted(owners, range(count + 1)).tolist()


@dataclasses.dataclass
class PlannedGroup:
    """Some source files, with the receipts of an earlier version, or else the jobs to run."""

    names: list[str]
    files: Sequence[files.File]
    size: int
    reused: Group | None = None
    jobs: list[Job] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class SplitPlan:
    """How a split is to be cached.

    Attributes:
      recipe: A digest of all that its examples depend on, but for its files.
      source: The fingerprint of the source, as far as it takes no reading.
      has_python: Whether a step holds the interpreter.
      max_skipped_share: The share of bad records that the source allows.
      groups: In the order of the examples.
      compiled: Its listing and its recorded steps, which a runner in this process can use.
    """

    recipe: str
    source: dict[str, Any]
    has_python: bool
    max_skipped_share: float
    groups: list[PlannedGroup]
    compiled: CompiledSplit | None

    @property
    def jobs(self) -> list[Job]:
        return [job for group in self.groups for job in group.jobs]

    @property
    def least_shards(self) -> int:
        """How many shards it will have, if each job writes one."""
        reused = [group.reused for group in self.groups if group.reused]
        kept = sum(len(receipt.shards) for group in reused for receipt in group.receipts)
        return kept + len(self.jobs)


class _Planner:
    def __init__(
        self,
        task: TaskDefinition,
        split: str,
        steps: Any,
        settings: Settings,
        old: Published | None,
    ):
        self._task = task
        self._split = split
        self._settings = settings
        self._listing = listing = task.source._listing(split)
        if listing:
            self._files = listing.files
            reader = listing.identity
        else:
            self._files, reader = task.source._contents(split)
        self._naming = names.SHARED
        if old:
            self._naming = file_names.kept_naming(task, split, old.split, old.ledger, self._files)
        names_by_path = task.source._file_names(split, self._files, self._naming)
        self._names = [names_by_path[file.path] for file in self._files]
        revision, _ = task.source._revision(split)
        self._source: dict[str, Any] = {
            **identity.outline(self._files, reader),
            "revision": revision,
            corrected_steps.MARK: True,
        }
        self._source["folder"] = file_names.folder_of(task, split, self._naming)

        self._steps = _Steps(are_local=False, has_python=False)
        self._compiled: CompiledSplit | None = None
        if listing:
            self._compiled = CompiledSplit(task, split, listing, settings.seed, self._naming)
            self._steps = _examine(self._compiled)
        units = None
        if listing and self._steps.are_local and task.source._reads_files_apart(split):
            units = _units(listing)
        if units and listing and listing.options:
            reader = listing.options
        self._units = units or [self._whole()]

        what = [manifest.FORMAT_VERSION, task.name, split, steps, reader, self._steps.spec]
        self._recipe = fingerprints.digest([*what, revision, settings.seed, settings.generation])

    def _whole(self) -> _Range:
        every_file = range(len(self._files))
        if self._listing is None:
            return _Range(every_file, range(0), sum(file.size for file in self._files))
        return _Range(every_file, range(len(self._listing.chunks)), self._listing.size)

    def _reusable(self, old: Ledger, is_whole: Callable[[Receipt], bool]) -> dict[int, Group]:
        """Returns each old group that can be used again, by the position of its first file."""
        positions = {name: position for position, name in enumerate(self._names)}
        unit_starts = {unit.files.start for unit in self._units}
        unit_stops = {unit.files.stop for unit in self._units}
        candidates = {}
        for group in old.groups:
            old_names = [file.name for file in group.files]
            start = positions.get(old_names[0], -1) if old_names else 0
            stop = start + len(old_names)
            is_aligned = start in unit_starts and stop in unit_stops
            if is_aligned and self._names[start:stop] == old_names:
                candidates[start] = group

        pairs = [
            (record, self._files[start + offset])
            for start, group in candidates.items()
            for offset, record in enumerate(group.files)
        ]
        answers = iter(ledger.unchanged(pairs))
        reusable = {}
        for start, group in candidates.items():
            are_unchanged = list(itertools.islice(answers, len(group.files)))
            if all(are_unchanged) and all(map(is_whole, group.receipts)):
                reusable[start] = group
        return reusable

    def _group(self, whole: _Range) -> PlannedGroup:
        chosen = slice(whole.files.start, whole.files.stop)
        return PlannedGroup(self._names[chosen], self._files[chosen], whole.size)

    def _new_group(self, whole: _Range, job_bytes: float) -> PlannedGroup:
        group = self._group(whole)
        chunks = (
            self._listing.chunks[whole.chunks.start : whole.chunks.stop] if self._listing else ()
        )
        sizes = [chunk.size for chunk in chunks]
        cuts = [(0, len(chunks))]
        if self._steps.are_local and chunks and whole.size > job_bytes:
            edges = _even_edges(sizes, math.ceil(whole.size / job_bytes))
            cuts = [(start, stop) for start, stop in itertools.pairwise(edges) if start < stop]

        settings = self._settings
        max_bytes = math.inf if settings.most else writer.SHARD_BYTES
        # Kubernetes changes the mode of a volume's files at each pod's start. That keeps the key.
        stamps = [[file.size, ledger.write_stamp(file)] for file in group.files]
        group_stamp = identity.short_digest(repr(list(map(ledger.stamp, group.files))))
        group_key = identity.short_digest(repr([self._recipe, group.names, stamps, max_bytes]))
        hashed_edges = _even_edges([file.size for file in group.files], len(cuts))
        for number, (start, stop) in enumerate(cuts):
            job_chunks = None
            if self._listing:
                first = whole.chunks.start
                job_chunks = (first + start, first + stop, len(self._listing.chunks))
            job = Job(
                self._task.name,
                self._split,
                settings.folder,
                key=identity.short_digest(repr([group_key, start, stop, len(chunks), len(cuts)])),
                seed=settings.seed,
                part=seeds.derive(ascii(group.names[:1]), start),
                chunks=job_chunks,
                size=sum(sizes[start:stop]) if chunks else whole.size,
                max_bytes=max_bytes,
                hashed=group.files[hashed_edges[number] : hashed_edges[number + 1]],
                stamp=group_stamp,
                naming=self._naming,
            )
            group.jobs.append(job)
        return group

    def _groups(
        self, reusable: dict[int, Group], job_bytes: float, most_files: float
    ) -> list[PlannedGroup]:
        groups: list[PlannedGroup] = []
        waiting: list[_Range] = []
        waiting_size = 0

        def close_waiting() -> None:
            nonlocal waiting, waiting_size
            if waiting:
                groups.append(self._new_group(_joined(waiting), job_bytes))
            waiting = []
            waiting_size = 0

        units = iter(self._units)
        for unit in units:
            if old := reusable.get(unit.files.start):
                close_waiting()
                covered = [unit]
                while covered[-1].files.stop < unit.files.start + len(old.files):
                    covered.append(next(units))
                groups.append(dataclasses.replace(self._group(_joined(covered)), reused=old))
                continue
            if waiting_size + unit.size > job_bytes or len(waiting) >= most_files:
                close_waiting()
            waiting.append(unit)
            waiting_size += unit.size
        close_waiting()
        return groups

    def _plan(self, groups: list[PlannedGroup]) -> SplitPlan:
        max_skipped_share = self._listing.max_skipped_share if self._listing else 1.0
        has_python = self._steps.has_python
        return SplitPlan(
            self._recipe, self._source, has_python, max_skipped_share, groups, self._compiled
        )

    def plan(self, old: Ledger | None, is_whole: Callable[[Receipt], bool]) -> SplitPlan:
        reusable = self._reusable(old, is_whole) if old and old.recipe == self._recipe else {}
        least = self._settings.least
        most = self._settings.most
        total = max(sum(unit.size for unit in self._units), 1)
        job_bytes: float = PYTHON_JOB_BYTES if self._steps.has_python else _JOB_BYTES
        job_bytes = min(max(job_bytes, total // _MAX_JOBS), math.ceil(total / least))

        new_files = len(self._files) - sum(len(group.files) for group in reusable.values())
        plan = self._plan(self._groups(reusable, job_bytes, max(1, new_files // _FILE_GROUPS)))
        while most and plan.least_shards > max(most, least):
            job_bytes = max(job_bytes, math.ceil(total / max(most, least)))
            plan = self._plan(self._groups({}, job_bytes, math.inf))
            job_bytes *= 1.1
        return plan


def plan_split(
    task: TaskDefinition,
    split: str,
    steps: Any,
    settings: Settings,
    old: Published | None,
    is_whole: Callable[[Receipt], bool],
) -> SplitPlan:
    """Plans a split.

    Args:
      task, split: What to cache.
      steps: The task's `identity.of_steps`.
      settings: What the build was told.
      old: The split in the published version.
      is_whole: Says whether what a finished job wrote can still be used.
    """
    return _Planner(task, split, steps, settings, old).plan(old.ledger if old else None, is_whole)
