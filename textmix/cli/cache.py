"""`textmix cache`."""

import re
from collections.abc import Sequence

import tqdm
from absl import flags

from textmix import files
from textmix.cache import directories
from textmix.cache.build import tasks as build
from textmix.cache.format import manifest, versions
from textmix.cache.read import subsets
from textmix.cli import choosing
from textmix.core import providers
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.definitions import Provider, TaskDefinition, tasks_of


def _size(count: int) -> str:
    return tqdm.tqdm.format_sizeof(count, "B") if count >= 1000 else f"{count}B"


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _work(work: build.Work) -> str:
    return f"{_counted(work.jobs, 'job')} ({_size(work.bytes)})"


def _share(text: str | None) -> ShardInfo | None:
    if text is None:
        return None
    numbers = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise TextmixError(
            f"--job={text} names no share of the jobs. They count from 0, so an array of 64 "
            "has --job=0/64 to --job=63/64."
        )
    return ShardInfo(int(numbers[1]), int(numbers[2]))


def _cached_in(task: TaskDefinition, values: flags.FlagValues) -> str | None:
    """Returns a folder whose cache makes a build needless."""
    if values.overwrite:
        return None
    others = [] if values.ignore_other_caches else directories.get_global_cache_dirs()
    for root in [values.output_cache_dir, *others]:
        folder = directories.task_folder(root, task.name)
        if build.is_done(task, folder, values.base_seed):
            return folder
    return None


def _report(folder: str, version: manifest.Manifest) -> None:
    lines = [f"{version.task}: cached in {folder}, as version {version.version}"]
    for name, split in version.splits.items():
        counts = ", ".join(f"{key} {count:,}" for key, count in split.stats.items())
        lines.append(f"  {name}: shards {len(split.shards)}, {counts}")
    tqdm.tqdm.write("\n".join(lines))


def _prune(tasks: Sequence[TaskDefinition], cache_dir: str) -> None:
    folders = {task.name: build.folder_for(task, cache_dir) for task in tasks}
    cached = [name for name in folders if files.exists(files.join(folders[name], manifest.NAME))]
    if not cached:
        raise TextmixError(
            f"No task of {list(folders)[:20]} has a cache in {cache_dir}. Check --module_import."
        )
    freed = 0
    for name in cached:
        pruned = versions.prune(folders[name])
        freed += pruned.bytes
        removed = _counted(pruned.versions, "earlier version")
        print(f"{name}: removed {removed}, and {_size(pruned.bytes)}", flush=True)
    print(f"Freed {_size(freed)}.")


def _known_tasks() -> dict[str, Provider]:
    """Returns the registered tasks, and the subsets in registered mixtures."""
    members = [task for mixture in providers.MIXTURES.values() for task in tasks_of(mixture)]
    in_mixtures = {
        task.name: task for task in members if isinstance(task, TaskDefinition) and task._subset
    }
    return in_mixtures | providers.TASKS


def _list_subsets(task: TaskDefinition, folder: str, given: Sequence[TaskDefinition]) -> None:
    if made := subsets.store(task, folder, given):
        print(f"{task.name}: made {_counted(made, 'list')} of subsets", flush=True)


def run(values: flags.FlagValues) -> None:
    known = _known_tasks()
    names = choosing.task_names(known, values.tasks, values.excluded_tasks)
    chosen = [known.get(name) or providers.find(name) for name in names]
    given = [task for task in chosen if isinstance(task, TaskDefinition)]
    tasks = list({task._cache_owner.name: task._cache_owner for task in given}.values())
    if values.prune:
        if values.job is not None or values.overwrite or values.pipeline_options:
            raise TextmixError("--prune builds nothing. Run it as a command of its own.")
        _prune(tasks, values.output_cache_dir)
        return
    if not any(task.supports_caching for task in tasks):
        raise TextmixError(
            f"No task of {names[:20]} can be cached. Add textmix.CacheDatasetPlaceholder() to its "
            "preprocessors, after tokenize."
        )
    options = build.Options(
        overwrite=values.overwrite,
        min_shards=values.min_shards if values.min_shards > 0 else None,
        max_shards=values.max_shards if values.max_shards > 0 else None,
        base_seed=values.base_seed,
        pipeline_options=values.pipeline_options,
        module_import=values.module_import,
        share=_share(values.job),
    )

    needed = []
    for task in tasks:
        if not task.supports_caching:
            print(f"{task.name}: skipped, as it has no CacheDatasetPlaceholder", flush=True)
        elif folder := _cached_in(task, values):
            print(f"{task.name}: already cached in {folder}", flush=True)
            if not options.share:
                _list_subsets(task, folder, given)
        else:
            needed.append(task)
    if not needed:
        return

    summary = build.cache_tasks(needed, values.output_cache_dir, options, _report)
    print(f"Built {_work(summary.built)}, and reused {_work(summary.reused)}.")
    if options.share:
        print(
            f"The array's other tasks have {_work(summary.left)}. When all have ended, run the "
            "same command without --job, to publish."
        )
        return
    for task in needed:
        _list_subsets(task, build.folder_for(task, values.output_cache_dir), given)
