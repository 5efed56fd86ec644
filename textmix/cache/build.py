"""Builds a task's cache, and publishes it in one step."""

import contextlib
import errno
import glob
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import filelock
import pyarrow as pa
from absl import logging

from textmix import files, fingerprints
from textmix.cache import directories, manifest, runners, store, writer
from textmix.cache import jobs as cache_jobs
from textmix.cache import read as cached
from textmix.cache.jobs import Job
from textmix.cache.manifest import Manifest, Shard, Split
from textmix.definitions import base, identity
from textmix.definitions.protocols import TaskDefinition
from textmix.engine import shards, specs
from textmix.engine.errors import TextmixError, check_positive
from textmix.engine.plans import describe


def _published(folder: str) -> Manifest | None:
    with contextlib.suppress(FileNotFoundError, manifest.Damaged):
        return manifest.read(folder)
    return None


def is_done(task: TaskDefinition, folder: str, seed: int | None = None) -> bool:
    """Returns whether a folder holds a whole cache of the task as it is now, or one of SeqIO's."""
    if (found := _published(folder)) is None:
        return files.exists(files.join(folder, manifest.SEQIO_MARK))
    every = [shard for split in found.splits.values() for shard in split.shards]
    return (
        seed in (None, found.seed)
        and not store.faults(folder, every)
        and all(s in found.splits and not cached.changes(task, found, s) for s in task.splits)
    )


@contextlib.contextmanager
def _alone(folder: str) -> Iterator[None]:
    """Lets one build at a time into a local folder. Object stores have no locks."""
    if files.is_remote(folder):
        yield
        return
    path = Path(files.locate(folder)[1])
    path.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path / ".lock"):
        yield


def _recut(folder: str, name: str, spec: Any, old: list[Shard], count: int) -> list[Shard]:
    """Writes the same examples to more files."""
    kind, total = specs.empty(specs.from_json(spec)).type, sum(s.rows for s in old)
    parts = [part for shard in old for part in store.open_shard(folder, shard, kind).batches()[0]]
    column, found = pa.chunked_array(parts, kind), []
    for index in range(count):
        start, stop = shards.bounds(total, shards.ShardInfo(index, count))
        prefix = f"{quote(name, safe='')}-{index:05d}"
        found += writer.write_shards(folder, prefix, column[start:stop].chunks, math.inf)
    return found


def _split(jobs: Sequence[Job], source: dict[str, str], least: int) -> Split:
    folder, counts, found = jobs[0].folder, writer.Counts(), []
    sizes = store.sizes(folder)
    for job in jobs:
        if (receipt := cache_jobs.finished(job, sizes)) is None:
            raise TextmixError(
                f"job {job.number} left no whole files in {folder}. Every worker must reach that "
                "folder. Run the command again to go on."
            )
        counts.add(receipt.counts)
        found += receipt.shards
        spec = receipt.spec
    if len(found) < min(least, counts.stats["examples"]):
        found = _recut(folder, jobs[0].split, spec, found, least)
    return Split(spec, found, counts.stats, counts.id_ranges, source)


def _tidy(folder: str, old: Manifest | None, jobs: Sequence[Job]) -> None:
    """Removes what the published cache does not need.

    On an object store another build may be running, so only this build's and the last's go.
    """

    def names(found: Manifest | None) -> set[str]:
        return {s.file for split in found.splits.values() for s in split.shards} if found else set()

    sizes = store.sizes(folder)
    receipts = filter(None, (cache_jobs.finished(job, sizes) for job in jobs))
    spare = names(old) | {shard.file for receipt in receipts for shard in receipt.shards}
    spare |= {job.receipt.rpartition("/")[2] for job in jobs}
    if not files.is_remote(folder):
        patterns = [f"*-{'[0-9a-f]' * 12}.arrow", "receipt-*.json", ".*.partial"]
        found = files.list_files([files.join(glob.escape(folder), each) for each in patterns])
        spare |= {path.rpartition("/")[2] for path in found}
    for name in spare - names(manifest.read(folder)):
        files.remove(files.join(folder, name))


def _build(
    task: TaskDefinition, folder: str, seed: int, least: int, most: int | None, beam: Any
) -> None:
    steps, old = identity.of_steps(task), _published(folder)
    sources = {split: identity.of_source(task.source, split, {}) for split in task.splits}
    listings = {split: task.source._listing(split) for split in task.splits}
    jobs: dict[str, list[Job]] = {}
    for split, listing in listings.items():
        limit = math.inf if most else writer.SHARD_BYTES
        key = [task.name, split, steps, sources[split], seed, limit]
        jobs[split] = [
            Job(task.name, split, folder, seed, fingerprints.digest([key, n, cut]), n, cut, limit)
            for n, cut in enumerate(cache_jobs.ranges(task, split, listing, least, most))
        ]
    every, sizes = [job for each in jobs.values() for job in each], store.sizes(folder)
    waiting = [job for job in every if cache_jobs.finished(job, sizes) is None]
    if len(waiting) < len(every):
        logging.info("Going on from %d finished jobs of %d.", len(every) - len(waiting), len(every))
    if beam is None:
        runners.run_here(task, waiting, listings)
    elif waiting:
        runners.run_on_beam(waiting, *beam)
    for split, source in sources.items():
        if identity.of_source(task.source, split, source)["files"] != source["files"]:
            raise TextmixError(f"the files of split {split!r} changed meanwhile. Cache it again.")
    splits = {split: _split(each, sources[split], least) for split, each in jobs.items()}
    manifest.write(folder, Manifest(task.name, seed, steps, splits))
    _tidy(folder, old, every)


def cache_task(
    name: str | TaskDefinition,
    cache_dir: files.PathLike,
    *,
    overwrite: bool = False,
    min_shards: int | None = None,
    max_shards: int | None = None,
    base_seed: int | None = None,
    pipeline_options: Sequence[str] | None = None,
    module_import: Sequence[str] = (),
) -> str:
    """Caches every split of a task, unless a fresh cache is there, and returns its folder.

    The old cache stays readable until the new one is whole. A build that was killed goes on
    from its finished shards.

    Args:
      name: A task with a `CacheDatasetPlaceholder`, or its name.
      cache_dir: The folder for all caches, local or on an object store.
      overwrite: Whether to build even if a fresh cache is there, or one that SeqIO wrote.
      min_shards: The fewest files for a split that has that many examples. It beats `max_shards`.
      max_shards: The most.
      base_seed: Seeds the random steps before the cache. The default is 0.
      pipeline_options: Flags for Apache Beam, which then runs the build.
      module_import: The modules that a Beam worker must import to find the task.
    """
    task = base.find(name)
    if not hasattr(task, "source"):
        raise TextmixError(f"{task.name!r} is a mixture. Cache each of get_subtasks(mixture).")
    if not task.supports_caching:
        cached.require_folder(task)
    for label, count in [("min_shards", min_shards), ("max_shards", max_shards)]:
        if count is not None:
            check_positive(label, count)
    if isinstance(pipeline_options, str) or isinstance(module_import, str):
        raise TextmixError("pipeline_options and module_import must be lists of strings.")
    root = cache_dir if files.is_remote(cache_dir) else files.locate(cache_dir)[1]
    folder = directories.task_folder(root, task.name)
    beam = (pipeline_options, module_import) if pipeline_options else None
    try:
        with _alone(folder):
            if overwrite or not is_done(task, folder, base_seed):
                _build(task, folder, base_seed or 0, min_shards or 1, max_shards, beam)
    except (TextmixError, OSError) as error:
        if str(error).startswith(f"Task {task.name!r}"):
            raise
        full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Make room, and run it again to go on." if full else ""
        message = f"Task {task.name!r}: cannot cache it in {folder}: {describe(error)}{remedy}"
        raise TextmixError(message) from error
    return folder
