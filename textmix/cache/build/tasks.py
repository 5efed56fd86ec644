"""Builds the caches of some tasks, with one pool for all their jobs."""

import dataclasses
from collections.abc import Callable, Sequence

from textmix import files
from textmix.cache import directories, staleness
from textmix.cache.build import beam, pool
from textmix.cache.build.jobs import Job
from textmix.cache.build.publishing import TaskBuild, explained
from textmix.cache.format import integrity, manifest, versions
from textmix.cache.format.manifest import Manifest
from textmix.cache.read import corrected_steps, subsets
from textmix.cache.read import splits as cached
from textmix.core import providers
from textmix.core.errors import TextmixError, check_positive
from textmix.core.shards import ShardInfo
from textmix.definitions import TaskDefinition
from textmix.guards import start_checks


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `cache_task`. With a `share`, only those jobs run, and none publishes."""

    overwrite: bool = False
    min_shards: int | None = None
    max_shards: int | None = None
    base_seed: int | None = None
    pipeline_options: Sequence[str] = ()
    module_import: Sequence[str] = ()
    share: ShardInfo | None = None

    def __post_init__(self) -> None:
        if self.min_shards is not None:
            check_positive("min_shards", self.min_shards)
        if self.max_shards is not None:
            check_positive("max_shards", self.max_shards)
        if isinstance(self.pipeline_options, str) or isinstance(self.module_import, str):
            raise TextmixError("pipeline_options and module_import must be lists of strings.")


@dataclasses.dataclass
class Work:
    """A number of jobs, and the bytes of source that they stand for."""

    jobs: int = 0
    bytes: int = 0

    def add(self, jobs: Sequence[Job]) -> None:
        self.jobs += len(jobs)
        self.bytes += sum(job.size for job in jobs)


@dataclasses.dataclass
class Summary:
    """What a build ran, what had been run before, and what it left to other tasks of an array."""

    built: Work = dataclasses.field(default_factory=Work)
    reused: Work = dataclasses.field(default_factory=Work)
    left: Work = dataclasses.field(default_factory=Work)


def _holds_wrong_examples(task: TaskDefinition, folder: str) -> bool:
    """Says whether an earlier release has cached the task wrongly, so that no job can be reused."""
    cache = versions.newest(folder)
    if cache is None or staleness.step_changes(task, cache):
        return False
    splits = cache.splits.keys() & set(task.splits)
    return any(corrected_steps.faults(task, folder, cache, split) for split in splits)


def is_done(task: TaskDefinition, folder: str, seed: int | None = None) -> bool:
    """Returns whether a folder holds a whole cache of the task as it is now, or one of SeqIO's."""
    cache = versions.newest(folder)
    if cache is None:
        return files.exists(files.join(folder, manifest.SEQIO_MARK))
    if seed not in (None, cache.seed) or not cache.splits.keys() >= set(task.splits):
        return False
    if any(staleness.changes(task, folder, cache, split) for split in task.splits):
        return False
    if _holds_wrong_examples(task, folder):
        return False
    if any(staleness.has_renamed_files(task, folder, cache, split) for split in task.splits):
        return False
    return not integrity.size_faults(folder, cache.files())


def folder_for(task: TaskDefinition, cache_dir: files.PathLike) -> str:
    root = cache_dir if files.is_remote(cache_dir) else files.locate(cache_dir)[1]
    return directories.task_folder(root, task.name)


def planned(task: TaskDefinition, cache_dir: files.PathLike, options: Options) -> TaskBuild:
    start_checks.check(task, "train")
    folder = folder_for(task, cache_dir)
    with explained(task.name, folder):
        return TaskBuild(
            task,
            folder,
            overwrite=options.overwrite or _holds_wrong_examples(task, folder),
            seed=options.base_seed,
            least=options.min_shards or 1,
            most=options.max_shards,
        )


def _waiting(builds: Sequence[TaskBuild], share: ShardInfo | None, summary: Summary) -> pool.Queue:
    """Returns the jobs that this process is to run, and counts all jobs."""
    queue: pool.Queue = {}
    turn = 0
    for build in builds:
        for plan in build.plans.values():
            for group in plan.groups:
                if group.reused:
                    summary.reused.jobs += len(group.reused.receipts)
                    summary.reused.bytes += group.size

        # Jobs are dealt whether or not they are done, as the tasks of an array start at any time.
        ours = []
        for job in sorted(build.jobs, key=lambda job: -job.size):
            if share is None or turn % share.num_shards == share.index:
                ours.append(job)
            else:
                summary.left.add([job])
            turn += 1

        with explained(build.task.name, build.folder):
            done = build.receipts(ours)
            if share is None:  # Only the run that publishes reads the files again.
                done = build.without_outdated(done)
        queue[build] = [job for job in ours if job.key not in done]
        summary.reused.add([job for job in ours if job.key in done])
        summary.built.add(queue[build])
    return queue


def cache_tasks(
    tasks: Sequence[TaskDefinition],
    cache_dir: files.PathLike,
    options: Options,
    on_published: Callable[[str, Manifest], object] = lambda folder, version: None,
) -> Summary:
    """Runs the jobs that some tasks lack, and publishes each task as soon as its own are done."""
    summary = Summary()
    builds: list[TaskBuild] = []
    for task in tasks:
        if builds:
            builds[-1].forget()
        builds.append(planned(task, cache_dir, options))
    queue = _waiting(builds, options.share, summary)

    def finish(build: TaskBuild) -> None:
        if options.share is None:
            with explained(build.task.name, build.folder):
                version = build.publish()
            on_published(build.folder, version)

    if options.pipeline_options:
        beam.run(queue, options.pipeline_options, options.module_import)
        for build in builds:
            finish(build)
    else:
        pool.run(queue, finish)
    return summary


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

    Only the jobs whose files or steps changed are run, and a build that was killed goes on from
    its finished jobs. The result is a new version. Earlier ones stay, for the runs that read them.
    The cache also gets the list of each subset that the program has made of the task.

    Args:
      name: A task with a `CacheDatasetPlaceholder`, or its name. A subset stands for its base.
      cache_dir: The folder for all caches, local or on an object store.
      overwrite: Whether to run every job, even if a fresh cache is there, or one that SeqIO wrote.
      min_shards: The fewest shards for a split that has that many examples. It beats `max_shards`.
      max_shards: The most.
      base_seed: Seeds the random steps before the cache. The default is that of the cache which is
        brought up to date, or else 0.
      pipeline_options: Flags for Apache Beam, which then runs the build.
      module_import: The modules that a Beam worker must import to find the task.
    """
    task = providers.find(name)
    if not isinstance(task, TaskDefinition):
        raise TextmixError(f"{task.name!r} is a mixture. Cache each of get_subtasks(mixture).")
    given = task
    task = given._cache_owner
    if not task.supports_caching:
        cached.require_folder(task)
    options = Options(
        overwrite, min_shards, max_shards, base_seed, pipeline_options or (), module_import
    )
    folder = folder_for(task, cache_dir)
    with explained(task.name, folder):
        is_needed = overwrite or not is_done(task, folder, base_seed)
    if is_needed:
        cache_tasks([task], cache_dir, options)
    subsets.store(task, folder, [given])
    return folder
