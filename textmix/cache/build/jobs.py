"""Runs one job of a build. Every runner calls the same `Runner.run`."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from textmix import files
from textmix.cache import file_dependencies, identity
from textmix.cache.build import places
from textmix.cache.build.characters import Characters
from textmix.cache.format import integrity, layout, ledger, manifest, writer
from textmix.cache.format.counts import Counts
from textmix.cache.format.ledger import Receipt
from textmix.core import columns, specs
from textmix.core.blocks import NULLS, Block
from textmix.core.errors import TextmixError
from textmix.core.once import Lazy
from textmix.core.projection import FieldUse, Projection
from textmix.core.reports import Reporter
from textmix.core.steps import Step
from textmix.definitions import TaskDefinition, start_of
from textmix.guards import unread_masks
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.preprocessors import roles
from textmix.preprocessors.pipeline import Pipeline
from textmix.readers import chunked, conditions
from textmix.readers.budgets import Budget
from textmix.readers.chunks import Listing
from textmix.readers.splits import Epochs, OpenSplit
from textmix.sources.chunked_split import ChunkedSplit
from textmix.sources.documents import Documents
from textmix.sources.names import Naming

Progress = Callable[[int], object]  # Takes a number of further bytes of the source.


@dataclasses.dataclass(frozen=True)
class Job:
    """The caching of a range of a split's chunks, or of all of a split that has no chunks.

    Attributes:
      task, split: What it caches.
      folder: Where it writes.
      key: Names its receipt. Builds share it only if they would write the same examples.
      seed: Seeds the steps.
      part: Tells its draws from those of other jobs, in steps that do not know a record's place.
      chunks: The first chunk, the end, and how many the split has.
      size: About how many bytes it reads.
      max_bytes: The size at which a new shard starts.
      hashed: Its share of its group's files, whose content it hashes.
      stamp: A digest of the stamps of all its group's files.
      naming: That of the files in ids.
    """

    task: str
    split: str
    folder: str
    key: str
    seed: int
    part: int
    chunks: tuple[int, int, int] | None
    size: int
    max_bytes: float
    hashed: Sequence[files.File]
    stamp: str
    naming: Naming


def is_whole(
    receipt: Receipt, sizes: Mapping[str, int], checker: file_dependencies.Checker
) -> bool:
    """Returns whether a job's shards are there, and what its steps read is unchanged."""
    if any(sizes.get(file.file) != file.bytes for file in manifest.files_of(receipt.shards)):
        return False
    return not checker.changed(receipt.watched)


def _is_done(job: Job) -> bool:
    receipt = ledger.read_receipt(job.folder, job.key)
    if receipt is None:
        return False
    sizes = integrity.sizes_of(job.folder, manifest.files_of(receipt.shards))
    return is_whole(receipt, sizes, file_dependencies.Checker())


def _features(block: Block, spec: specs.Spec) -> dict[str, Any]:
    return {"value": block.data} if specs.is_leaf(spec) else block.features


def _token_outputs(task: TaskDefinition, spec: specs.Spec) -> list[str]:
    keys = []
    for key, leaf in spec.items() if isinstance(spec, Mapping) else ():
        is_tokens = specs.is_leaf(leaf) and leaf.dtype.is_integer and leaf.rank
        if is_tokens and key in task.output_features:
            keys.append(key)
    return keys


def destination(
    task: TaskDefinition, folder: str, split: str, job_key: str, max_bytes: float = math.inf
) -> writer.Destination:
    sizes = {}
    for key, feature in task.output_features.items():
        if roles.is_loss_mask(key):
            sizes[key] = 2
        elif (size := getattr(feature.vocabulary, "vocab_size", None)) and size < 1 << 32:
            sizes[key] = size
    return writer.Destination(folder, split, job_key, sizes, max_bytes)


class CompiledSplit:
    """A split of a task with its preprocessors up to the mark. Its jobs in a process share it.

    Attributes:
      listing: The split's chunks, or None if it must be read as a whole.
      start, pipeline: The pipeline before those preprocessors, and after them.
    """

    def __init__(
        self, task: TaskDefinition, split: str, listing: Listing | None, seed: int, naming: Naming
    ):
        self.listing = listing
        self._task = task
        self._split = split
        if listing is None:
            source = task.source._open_split(split)
        else:
            file_names = functools.partial(task.source._file_names, split, listing.files)
            source = ChunkedSplit(split, listing, file_names)
            own_names = functools.partial(file_names, naming)
            self._documents = Documents(listing, task.id_field, own_names, in_order=True)
            self._with_ids = functools.cache(self._documents.with_stated_ids)
        self.start = start_of(task, source)
        self.pipeline = self.start.apply(task._steps(True, None), seed)
        unread_masks.check(task, self.pipeline)

    def job_start(self, job: Job) -> tuple[Pipeline, places.Places | None]:
        """Returns the pipeline of a job's records, and what follows their places, if any."""
        if self.listing is None:
            return self.start, None
        if job.chunks is None or job.chunks[2] != len(self.listing.chunks):
            raise TextmixError(
                f"{self.start.label}this worker sees other source files than the launcher."
            )
        tracker = places.Places(self._task.name, self._documents.namer(self.listing))

        def listing_for(projection: Projection | None) -> Listing:
            listing = self._with_ids(projection, may_recut=True)
            # A job may hold a single bad file, so the share of bad records is judged at the end.
            return dataclasses.replace(listing, stamp=tracker.stamp, max_skipped_share=1.0)

        chunks = _JobChunks(self.start.source, listing_for, range(*job.chunks[:2]))
        return dataclasses.replace(self.start, source=chunks), tracker


class _JobChunks(OpenSplit):
    """Some consecutive chunks of a split."""

    has_ids = True

    def __init__(
        self, whole: OpenSplit, listing_for: Callable[[Projection | None], Listing], chunks: range
    ):
        self.name = whole.name
        self.schema = whole.schema
        self._listing_for = listing_for
        self._chunks = chunks

    def projected(self, projection: Projection, keeps_neighbours: bool = False) -> OpenSplit:
        split = copy.copy(self)
        split.projection = projection
        return split

    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        listing = self._listing_for(self.projection)
        return chunked.fixed_parts(self.name, listing, self._chunks, lane, budget)


class Runner:
    """Runs a task's jobs in one process, `lanes` at a time.

    In the process that planned them, it gets the splits that the plan compiled, and its watcher.
    """

    def __init__(
        self,
        task: TaskDefinition,
        listed: files.Listed,
        lanes: int = 1,
        compiled: Mapping[str, CompiledSplit | None] | None = None,
        watcher: file_dependencies.Watcher | None = None,
    ):
        self._planned = compiled or {}
        self._task = task
        self._listed = listed
        self._budget = Budget(lanes=lanes)
        self._watcher = watcher or file_dependencies.Watcher(
            task.name, identity.steps_before_mark(task)
        )
        self._compiled: dict[str, Lazy[CompiledSplit]] = {}

    def _compiled_split(self, job: Job) -> CompiledSplit:
        def compile_split() -> CompiledSplit:
            if planned := self._planned.get(job.split):
                return planned
            with files.pinned(self._listed):
                listing = self._task.source._listing(job.split)
                return CompiledSplit(self._task, job.split, listing, job.seed, job.naming)

        return self._compiled.setdefault(job.split, Lazy(compile_split)).get()

    def run(self, job: Job, progress: Progress = int) -> None:
        """Writes a job's shards, and then its receipt. A job that is done does nothing."""
        if _is_done(job):
            return
        try:
            with self._watcher.watching():
                receipt = self._written(job, progress)
        except FileNotFoundError:
            if _is_done(job):  # Another build has run it too, and removed the unfinished files.
                return
            raise
        ledger.write_receipt(job.folder, receipt)

    def _written(self, job: Job, progress: Progress) -> Receipt:
        task = self._task
        compiled = self._compiled_split(job)
        start, tracker = compiled.job_start(job)
        characters = Characters(task)
        pipeline = characters.through(start, compiled.pipeline.recorded)
        fields = conditions.fields_of(pipeline.schema.spec)
        nulls = conditions.nulls_use(fields).nulls
        if nulls:  # A subset must be able to tell a null from the empty value that stands for it.
            use = FieldUse(nulls=nulls)
            pipeline = pipeline.then(Step("keep nulls", pipeline.schema, lambda b: b, use=use))
        with files.pinned(self._listed):
            lane = defaults.one_pass(task.name, seed=job.seed, job=job.part)
            plan = pipeline.plan(lane, self._budget)
        if tracker:
            tracker.keeps_ids = pipeline.has_ids
        located = None if pipeline.has_dataset_steps else tracker

        spec = plan.schema.spec
        outputs = _token_outputs(task, spec)
        counts = Counts.of(_features(Block.of(specs.empty(spec)), spec), 0, outputs)
        reporter = Reporter([task.name])

        def pieces() -> Iterator[writer.Piece]:
            reported = 0
            for block, _ in plan.open():
                reporter.add(block)
                bytes_read = min(tracker.weight, job.size) if tracker else 0
                progress(bytes_read - reported)
                reported = bytes_read
                if len(block):
                    features = _features(block, spec)
                    counts.add(Counts.of(features, len(block), outputs))
                    if nulls:
                        features[layout.NULLS] = columns.from_numpy(block.meta[:, NULLS].copy())
                    yield features | (located.of(block) if located else places.unknown(len(block)))

        sources = located.sources if located else []
        target = destination(task, job.folder, job.split, job.key, job.max_bytes)
        shards = writer.write_shards(target, pieces(), sources)
        counts.add(Counts(characters.stats() | reporter.losses()))
        counts.records = tracker.records if tracker else 0
        return Receipt(
            job.key,
            specs.to_json(spec),
            pipeline.has_ids,
            shards,
            counts,
            list(map(identity.content, job.hashed)),
            located.rows_by_file if located else None,
            self._watcher.watched(compiled.listing.files if compiled.listing else job.hashed),
            job.stamp,
        )
