"""Runs one job of a build. Every runner calls the same `Runner.run`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from textmix import files
from textmix.cache import file_dependencies, identity
from textmix.cache.build import places
from textmix.cache.build.characters import Characters
from textmix.cache.format import integrity, ledger, manifest, writer
from textmix.cache.format.counts import Counts
from textmix.cache.format.ledger import Receipt
from textmix.cache.read.chunk_cache import Lazy
from textmix.core import specs
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.reports import Reporter
from textmix.definitions import TaskDefinition
from textmix.order import dealing
from textmix.preprocessors import roles
from textmix.preprocessors.pipeline import Pipeline
from textmix.readers import splits
from textmix.readers.chunks import Listing
from textmix.readers.epochs import EpochPlanner
from textmix.readers.requests import ReadRequest
from textmix.sources.documents import Documents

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


class _SplitReader:
    """What the jobs of one split share within a process."""

    def __init__(self, task: TaskDefinition, split: str, listing: Listing, memo: dict[Any, Any]):
        self.listing = listing
        self.memo = memo | {(task.source, "listing"): listing}
        self._task = task
        file_names = functools.partial(task.source._file_names, split, listing.files)
        self._documents = Documents(listing, task.id_field, file_names, in_order=True)
        self._narrowed: dict[Any, Listing] = {}

    def source(self, job: Job, request: ReadRequest) -> tuple[Pipeline, places.Places]:
        if job.chunks is None or job.chunks[2] != len(self.listing.chunks):
            raise TextmixError(
                f"{request.label}this worker sees other source files than the launcher."
            )
        parts = [dealing.Part(chunk) for chunk in range(*job.chunks[:2])]
        tracker = places.Places(self._task.name, self._documents.namer(self.listing))

        def read(asked: ReadRequest) -> EpochPlanner:
            demand = asked.wanted.demand
            if demand not in self._narrowed:
                self._narrowed[demand] = self._documents.with_stated_ids(demand, may_recut=True)
            narrowed = self._narrowed[demand]
            # A job may hold a single bad file, so the share of bad records is judged at the end.
            listing = dataclasses.replace(narrowed, stamp=tracker.stamp, max_skipped_share=1.0)
            return splits.parts_epochs(listing, parts, asked)

        return Pipeline.of(read, request, self._task.source._epochs), tracker


class Runner:
    """Runs a task's jobs in one process, `lanes` at a time.

    In the process that planned them, it gets each `SplitPlan.memo`, and the plan's watcher.
    """

    def __init__(
        self,
        task: TaskDefinition,
        listed: files.Listed,
        lanes: int = 1,
        memos: Mapping[str, dict[Any, Any]] | None = None,
        watcher: file_dependencies.Watcher | None = None,
    ):
        self._memos = memos or {}
        self._task = task
        self._listed = listed
        self._lanes = lanes
        self._watcher = watcher or file_dependencies.Watcher(
            task.name, identity.steps_before_mark(task)
        )
        self._readers: dict[str, Lazy[list[_SplitReader]]] = {}

    def _reader(self, split: str) -> _SplitReader | None:
        def make() -> list[_SplitReader]:
            source = self._task.source
            memo = self._memos.get(split, {})
            with files.pinned(self._listed):
                listing = memo.get((source, "listing")) or source._listing(split)
            return [_SplitReader(self._task, split, listing, memo)] if listing else []

        readers = self._readers.setdefault(split, Lazy(make)).get()
        return readers[0] if readers else None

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
        reader = self._reader(job.split)
        request = ReadRequest(job.split, seed=job.seed, task=task.name).ordered(part=job.part)
        request = request.hosted(lanes=self._lanes, memo=reader.memo if reader else {})

        characters = Characters(task)
        tracker = None
        with files.pinned(self._listed):
            if reader:
                pipeline, tracker = reader.source(job, request)
            else:
                pipeline = Pipeline.of(task.source._epochs, request)
            pipeline = characters.through(pipeline, task._steps(True, None), request)
            plan = pipeline.plan(request)
        if tracker:
            tracker.keeps_ids = pipeline.has_ids
        located = None if pipeline.staged else tracker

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
            self._watcher.watched(reader.listing.files if reader else job.hashed),
        )
