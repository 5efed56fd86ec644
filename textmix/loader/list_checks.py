"""Keeps a run's lists of ids by file and line from ceasing to work in silence."""

import functools
from collections.abc import Collection, Hashable, Iterator, Mapping

from textmix import files
from textmix.cache import file_names
from textmix.compiler import listed_files
from textmix.core import once
from textmix.core.errors import TextmixError, task_label
from textmix.definitions import TaskDefinition, tasks_of
from textmix.loader import caches
from textmix.loader.log import Phase, digest_of
from textmix.loader.runs import Run
from textmix.readers.exclusions import Exclusions
from textmix.sources import names


def _lists_by_file(run: Run) -> Iterator[tuple[TaskDefinition, Exclusions]]:
    """Yields each task in the run whose present list has ids by file and line."""
    lists = run.lists.of_tasks(run.lists.present)
    for task in tasks_of(run.provider):
        names_files = task.name in lists and len(lists[task.name].file_hashes)
        if isinstance(task, TaskDefinition) and names_files and task.name in run.fingerprints:
            yield task, lists[task.name]


def _naming(run: Run, task: TaskDefinition) -> names.Naming:
    order = run.orders.get(task.name)
    return names.of_run(order.since_format if order else run.arguments.since_format)


def _data_key(run: Run, phase: Phase, task: TaskDefinition) -> Hashable:
    """Returns what is equal for the subsets that read the same files, with the same list."""
    joined = tuple(join.version for join in phase.joins.get(task.name, ()))
    versions = run.fingerprints[task.name].version, joined[-1:]
    return task._list_owner, versions, _naming(run, task)


def _file_names(run: Run, phase: Phase, task: TaskDefinition) -> list[str]:
    read = functools.partial(_read_file_names, run, phase, task)
    return once.in_this_look(("file names", _data_key(run, phase, task)), read)


def _read_file_names(run: Run, phase: Phase, task: TaskDefinition) -> list[str]:
    if run.arguments.use_cached:
        cached = caches.opened_in(run, phase, task)
        return file_names.stored(cached.folder, cached.version, cached.name) if cached else []
    with files.pinned(run.resources.listed):
        return listed_files.in_source(task, run.arguments.split, _naming(run, task))


@once.one_look()
def digests(run: Run, phase: Phase) -> dict[str, str]:
    """Returns `Run.file_names`."""
    by_task = {}
    for task, exclusions in _lists_by_file(run):
        present_names = _file_names(run, phase, task)
        if exclusions.named_files(present_names):  # An id of a record's own may end in ":1" too.
            by_task[task.name] = digest_of(present_names)
    return by_task


def check_names(run: Run, phase: Phase, tasks: Collection[str]) -> None:
    """Raises if the list of one of some tasks calls a file by another name than its ids do."""
    by_data = {
        _data_key(run, phase, task): (task, exclusions)
        for task, exclusions in _lists_by_file(run)
        if task.name in tasks
    }
    for task, exclusions in by_data.values():
        with files.pinned(dict(run.resources.listed)):
            if not run.arguments.use_cached:
                listed_files.check_source(task, run.arguments.split, exclusions, _naming(run, task))
            elif cached := caches.opened_in(run, phase, task):
                listed_files.check_cache(task, cached, exclusions)


@once.one_look()
def check_renames(run: Run, phase: Phase, saved: Mapping[str, str]) -> None:
    """Raises if the files of a restored run have other names, and a list has not followed them."""
    for task, exclusions in _lists_by_file(run):
        if task.name not in saved:
            continue
        present_names = _file_names(run, phase, task)
        if digest_of(present_names) == saved[task.name]:
            continue

        is_edited = exclusions.digest != phase.exclude.get(task.name)
        if not is_edited or len(exclusions.named_files(present_names)) < len(
            exclusions.file_hashes
        ):
            raise TextmixError(
                f"{task_label(task.name, run.arguments.split)}its files have other names than when "
                f"the run was saved, such as {', '.join(map(repr, present_names[:3]))}. So its "
                "list of ids by file and line may no longer exclude the same documents. Put the "
                "names and the patterns back. Or give the list the new names, and no others, and "
                "pass allow_changes=True."
            )
