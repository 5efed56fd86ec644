"""`textmix verify`."""

import functools
import glob

from absl import flags

from textmix import files
from textmix.cache.format import integrity, manifest, versions
from textmix.cli import choosing
from textmix.core.errors import TextmixError
from textmix.runtime import threads


def _faults(folder: str, shards: list[manifest.Shard]) -> list[str]:
    sizes = integrity.sizes(folder)
    whole = [shard for shard in shards if sizes.get(shard.file) == shard.bytes]
    jobs = ((functools.partial(integrity.content_fault, folder, shard), None) for shard in whole)
    content_faults = [fault for fault, _ in threads.in_parallel(jobs, threads.count()) if fault]
    return integrity.size_faults(folder, shards) + content_faults


def _verify(folder: str, task: str) -> bool:
    """Checks the files of every version, and returns whether all are whole."""
    stored: dict[str, manifest.Shard] = {}
    shard_names = set()
    for version in versions.every(folder):
        stored |= {file.file: file for file in version.files()}
        shard_names |= {shard.file for split in version.splits.values() for shard in split.shards}
    faults = _faults(folder, list(stored.values()))
    for line in faults or [f"all {len(shard_names)} shards in {folder} are whole."]:
        print(f"{task}: {line}", flush=True)
    return not faults


def run(values: flags.FlagValues) -> None:
    patterns = [files.join(glob.escape(root), "**", manifest.NAME) for root in values.cache_dir]
    folders = [path.rpartition("/")[0] for path in files.list_files(patterns)]
    if not folders:
        raise TextmixError(f"There is no textmix cache in {', '.join(values.cache_dir)}.")
    tasks = {folder: manifest.read(folder).task for folder in folders}
    chosen = choosing.task_names(set(tasks.values()), values.tasks, values.excluded_tasks)

    damaged = []
    for folder, task in tasks.items():
        if task in chosen and not _verify(folder, task):
            damaged.append(task)
    if damaged:
        raise TextmixError(f"Damaged: {', '.join(damaged)}. Cache them again with --overwrite.")
