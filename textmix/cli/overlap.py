"""`textmix overlap`."""

import dataclasses
import json
import sys
import urllib.parse
from typing import Any

from absl import flags

from textmix import files
from textmix.cli import choosing
from textmix.core import providers
from textmix.definitions import Provider, TaskDefinition, tasks_of
from textmix.inspection import overlap
from textmix.inspection.text import printable


def _tasks(patterns: list[str]) -> list[TaskDefinition]:
    """Returns the tasks with these names, and those of the mixtures with these names.

    A subset stands for its base, whose list of excluded documents it shares.
    """
    members = {
        task.name: task
        for each in providers.MIXTURES.keys() & patterns
        for task in tasks_of(providers.find(each))
    }
    known = providers.TASKS | members
    names = choosing.task_names(known, patterns, [])
    tasks = [task for name in names for task in choosing.tasks(known[name])]
    return list(dict.fromkeys(task._cache_owner for task in tasks))


def _held_out_splits(task: Provider) -> list[str]:
    return [split for split in task.splits if split != "train"] or list(task.splits)


def _shown(place: overlap.Place) -> str:
    if place.line is None:
        return f"task {place.task}"
    return printable(f"{place.path}:{place.line}" if place.path else f"{place.task}:{place.line}")


def _as_json(value: Any) -> Any:
    if dataclasses.is_dataclass(value) or isinstance(value, overlap.Place):
        fields = value._asdict() if isinstance(value, overlap.Place) else vars(value)
        return {key: _as_json(each) for key, each in fields.items()}
    return list(map(_as_json, value)) if isinstance(value, list) else value


def _add_to_list(folder: str, task: str, ids: list[str]) -> None:
    """Keeps the ids that the file has. They may be excluded already, and so match no longer."""
    path = files.join(folder, urllib.parse.quote(task, safe=":") + ".txt")
    lines = files.read(path).splitlines() if files.exists(path) else []
    listed = set(lines)
    added = [line for line in map(str.encode, ids) if line not in listed]
    if added or not lines:
        files.write(path, b"".join(line + b"\n" for line in [*lines, *added]))
    print(f"Added {len(added):,} ids to {path}, which had {len(lines):,}.", file=sys.stderr)


def _print_split(split: overlap.Overlap, words: int) -> None:
    print(
        f"{split.task}, split {split.split}: {len(split.matches):,} of {split.examples:,} examples "
        f"share {words} words in a row with the training data."
    )
    if split.too_short:
        print(f"  {split.too_short:,} are too short to compare. A lower --ngram includes them.")
    for match in split.matches:
        print(f"  {_shown(match.evaluation)} and {_shown(match.training)} ({match.share:.0%})")
        print(f"    {printable(match.words)}")


def run(values: flags.FlagValues) -> None:
    with_ids = bool(values.output_dir)
    training = [overlap.TaskText(task, values.split, with_ids) for task in _tasks(values.tasks)]
    evaluation = [
        overlap.TaskText(task, split)
        for task in _tasks(values.against)
        for split in values.against_splits or _held_out_splits(task)
    ]
    findings = overlap.find(training, evaluation, values.ngram)
    matching = dict(zip(training, findings.documents, strict=True))
    counts = {task.name: len(documents) for task, documents in matching.items()}

    if values.json:
        report = {"ngram": values.ngram, "splits": _as_json(findings.splits), "documents": counts}
        print(json.dumps(report, indent=1))
    else:
        for split in findings.splits:
            _print_split(split, values.ngram)
        for name, count in counts.items():
            if count:
                print(f"{name}: {count:,} of its documents match.")

    if values.output_dir:
        for task, documents in matching.items():
            _add_to_list(values.output_dir, task.name, task.ids(documents))
