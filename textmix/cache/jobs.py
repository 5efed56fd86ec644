"""Cuts the caching of a split into jobs, and runs one. Every engine calls the same `run`."""

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from textmix import files, tfdata
from textmix.cache import store, writer
from textmix.cache.manifest import Shard
from textmix.definitions.characters import Characters
from textmix.definitions.pipeline import Pipeline
from textmix.definitions.protocols import TaskDefinition
from textmix.engine import specs, tf_private
from textmix.engine.errors import TextmixError
from textmix.engine.plans import Plan, Step
from textmix.engine.reports import Reporter
from textmix.engine.requests import ReadRequest
from textmix.reading import sharding, splits
from textmix.reading.chunks import Listing
from textmix.reading.epochs import EpochPlanner

_JOB_BYTES = 16 << 20
_MAX_JOBS = 4096
# tf.data steps whose results for an example do not depend on the other examples.
_LOCAL_STEPS = ("map", "parallel_map", "filter", "flat_map", "unbatch", "prefetch", "options")


@dataclasses.dataclass(frozen=True)
class Job:
    """The caching of a range of a split's chunks, or of all the split.

    Attributes:
      name: Names the job's receipt. Builds share it only if they would write the same examples.
      chunks: The first chunk, the end, and how many the split has.
      max_bytes: The size at which a new file starts.
    """

    task: str
    split: str
    folder: str
    seed: int
    name: str
    number: int
    chunks: tuple[int, int, int] | None
    max_bytes: float

    @property
    def receipt(self) -> str:
        return files.join(self.folder, f"receipt-{self.name}.json")


@dataclasses.dataclass(frozen=True)
class Receipt:
    """What a finished job wrote."""

    spec: Any
    shards: list[Shard]
    counts: writer.Counts


def _is_local(task: TaskDefinition, split: str) -> bool:
    """Returns whether the steps before the cache treat each example on its own."""
    request = ReadRequest(split, task=task.name)
    pipeline = Pipeline.of(task.source._epochs, request)
    for step in task._steps(True, None):
        before, pipeline = pipeline, pipeline.apply(step, request)
        if len(pipeline.staged) == len(before.staged):
            continue
        dataset = step.function(
            given := tfdata.bridge.as_dataset(Plan(lambda _: iter(()), before.schema))
        )
        while dataset is not given:
            kind = tf_private.kind_of(dataset)
            if kind not in _LOCAL_STEPS or hasattr(dataset, "textmix_plan"):
                return False
            dataset = tf_private.inputs_of(dataset)[0]
    return all(isinstance(each, Step) for each in pipeline.transforms)


def ranges(
    task: TaskDefinition, split: str, listing: Listing | None, least: int, most: int | None
) -> list[tuple[int, int, int] | None]:
    """Returns each job's chunks. Steps that see across examples need the split in one job."""
    if listing is None or len(listing.chunks) < 2 or not _is_local(task, split):
        return [None]
    sizes = np.array([max(chunk.size, 1) for chunk in listing.chunks], np.float64)
    wanted = max(least, min(math.ceil(sizes.sum() / _JOB_BYTES), most or _MAX_JOBS))
    owners = ((np.cumsum(sizes) - sizes / 2) * wanted / sizes.sum()).astype(int)
    edges = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(sizes)]
    return [(start, stop, len(sizes)) for start, stop in itertools.pairwise(edges)]


def finished(job: Job, sizes: Mapping[str, int] | None = None) -> Receipt | None:
    """Returns a job's receipt, if it has run and its files are whole."""
    if not files.exists(job.receipt):
        return None
    found = json.loads(files.read(job.receipt))
    shards = [Shard(**shard) for shard in found["shards"]]
    sizes = store.sizes(job.folder) if sizes is None else sizes
    whole = all(sizes.get(shard.file) == shard.bytes for shard in shards)
    return Receipt(found["spec"], shards, writer.Counts(**found["counts"])) if whole else None


def _source(
    task: TaskDefinition, job: Job, listing: Listing | None, request: ReadRequest
) -> Pipeline:
    if job.chunks is None:
        return Pipeline.of(task.source._epochs, request)
    start, stop, total = job.chunks
    found = listing or task.source._listing(job.split)
    if found is None or len(found.chunks) != total:
        raise TextmixError(f"{request.label}this worker sees other source files than the launcher.")
    parts = [sharding.Part(chunk) for chunk in range(start, stop)]

    def read(each: ReadRequest) -> EpochPlanner:
        return splits.parts_epochs(found.narrowed(each.wanted.demand), parts, each)

    return Pipeline.of(read, request, task.source._epochs)


def run(
    task: TaskDefinition,
    job: Job,
    listing: Listing | None = None,
    lanes: int = 1,
    progress: Callable[[int], object] = int,
) -> None:
    """Writes a job's shards, and then its receipt. `lanes` jobs run in this process at once."""
    request = ReadRequest(job.split, seed=job.seed, task=task.name)
    request = request.ordered(part=job.number).hosted(lanes=lanes)
    characters = Characters(task)
    pipeline = _source(task, job, listing, request)
    plan = characters.through(pipeline, task._steps(True, None), request).plan(request)
    spec = plan.schema.spec
    keys = [
        key
        for key, each in (spec.items() if isinstance(spec, Mapping) else ())
        if key in task.output_features and specs.is_leaf(each)
        if each.dtype.is_integer and each.rank
    ]
    counts, reporter = writer.Counts.of(specs.empty(spec), keys), Reporter([task.name])

    def pieces() -> Iterator[pa.Array]:
        for block, _ in plan.open():
            reporter.add(block)
            counts.add(writer.Counts.of(block.data, keys))
            progress(len(block))
            yield block.data

    prefix = f"{quote(job.split, safe='')}-{job.number:05d}"
    shards = writer.write_shards(job.folder, prefix, pieces(), job.max_bytes)
    counts.add(writer.Counts(characters.stats() | reporter.losses()))
    receipt = Receipt(specs.to_json(spec), shards, counts)
    files.write(job.receipt, json.dumps(dataclasses.asdict(receipt)).encode())
