"""Judges whether a cache still holds what its task would give."""

import functools
import operator
from collections.abc import Sequence

from absl import logging

from textmix import files, fingerprints
from textmix.cache import file_dependencies, file_names, identity
from textmix.cache.format import ledger
from textmix.cache.format.manifest import Manifest
from textmix.core import projection, specs
from textmix.core.steps import Step, describe
from textmix.definitions import TaskDefinition, source_pipeline

_FILES_CHANGED = "the source files changed"
_TEMPLATES = ("template", "preprocess_tensorflow_examples")


def _some(names: Sequence[str], what: str) -> list[str]:
    if not names:
        return []
    if len(names) == 1:
        return [f"{names[0]} was {what}"]
    return [f"{names[0]} and {len(names) - 1} more were {what}"]


def _file_changes(
    records: Sequence[ledger.SourceFile], listed: Sequence[files.File], names: Sequence[str]
) -> list[str]:
    """Says how the files differ from those that were cached. New names alone are no change."""
    if len(records) == len(listed):
        pairs = list(zip(records, listed, strict=True))
        if all(record.size == file.size for record, file in pairs) and all(ledger.unchanged(pairs)):
            return []

    old = {record.name: record for record in records}
    new = dict(zip(names, listed, strict=True))
    details = _some([name for name in new if name not in old], "added")
    details += _some([name for name in old if name not in new], "removed")
    both = [name for name in new if name in old]
    resized = [name for name in both if old[name].size != new[name].size]
    written = [name for name in both if old[name].stamp != ledger.stamp(new[name])]
    details += _some(resized or ([] if details else written), "written to")
    return [f"{_FILES_CHANGED} ({', '.join(details)})" if details else _FILES_CHANGED]


def _source_changes(task: TaskDefinition, folder: str, cache: Manifest, split: str) -> list[str]:
    old = cache.splits[split].source
    listed, reader = task.source._contents(split)
    new = identity.outline(listed, reader)
    problems = []
    if new["stamps"] != old.get("stamps"):
        split_ledger = ledger.read(folder, cache.version).get(split)
        if split_ledger:
            present = file_names.present(task, split, cache.splits[split], split_ledger, listed)
            problems = _file_changes(split_ledger.files, listed, present)
        else:  # Before format 3, only one digest of all the files was kept.
            is_resized = old.get("sizes", new["sizes"]) != new["sizes"]
            if is_resized or old["files"] != identity.contents(listed):
                problems = [_FILES_CHANGED]
    if not problems and new["reader"] != old["reader"]:
        problems = ["the source's data, code or options changed"]
    return problems


def _source_corrections(task: TaskDefinition, cache: Manifest, split: str) -> list[str]:
    """Says why textmix itself now reads the source otherwise, if it does."""
    revision, reason = task.source._revision(split)
    cached_revision = cache.splits[split].source.get("revision", 1)
    if cached_revision < revision:
        return [f"the source gives other examples than it did: {reason}"]
    return []


def _floats_read(step: Step, spec: specs.Spec) -> list[str]:
    paths = projection.paths(spec, step.use.reads if step.use else ())
    leaves = {path: functools.reduce(operator.getitem, path, spec) for path in sorted(paths)}
    return [
        ".".join(path)
        for path, leaf in leaves.items()
        if specs.is_leaf(leaf) and leaf.dtype.name.startswith("float")
    ]


def rounded_numbers(task: TaskDefinition, cache: Manifest, split: str) -> list[str]:
    """Says which float a template has cut to 6 digits, as it did in a cache of format 1."""
    has_template = any(name in _TEMPLATES for name, _ in cache.fingerprint["steps"])
    if cache.format_version > 1 or not has_template:
        return []

    start = source_pipeline(task, split)
    spec = start.schema.spec
    for preprocessor, transforms, schema in start.apply(task._steps(True, None)).recorded:
        for step in transforms or () if preprocessor.name in _TEMPLATES else ():
            if isinstance(step, Step) and (fields := _floats_read(step, spec)):
                return [f"a template has rounded {fields[0]!r} to 6 digits, as in 1.25e+06"]
        spec = schema.spec
    return []


def step_changes(task: TaskDefinition, cache: Manifest) -> list[str]:
    """Says how the steps and features differ from those that were cached."""
    with identity.rules_of(cache.fingerprint, task):
        return identity.changed_steps(cache.fingerprint, identity.of_steps(task))


def input_changes(task: TaskDefinition, folder: str, cache: Manifest, split: str) -> list[str]:
    """Says how the source, and the files that steps read, differ. Unreachable ones do not."""
    changed = file_dependencies.Checker().changed(cache.splits[split].watched)
    problems = [f"the file {path}, which a step reads, changed" for path in changed]
    rules = min(cache.fingerprint.get("rules", 1), fingerprints.LATEST_RULES)
    try:
        problems += _source_corrections(task, cache, split)
        with fingerprints.using_rules(rules):
            problems += _source_changes(task, folder, cache, split)
        problems += rounded_numbers(task, cache, split)
    except Exception as error:  # A user's source may fail in any way.
        message = "Task %r: cannot check that its cache is fresh, as its source is unreachable: %s"
        logging.warning(message, task.name, describe(error))
    return problems


def has_renamed_files(task: TaskDefinition, folder: str, cache: Manifest, split: str) -> bool:
    """Returns whether a fresh cache has other ids than its source, which no read minds."""
    try:
        listed, reader = task.source._contents(split)
    except Exception:  # A user's source may fail in any way.
        return False
    stored = cache.splits[split]
    if identity.outline(listed, reader)["stamps"] == stored.source.get("stamps"):
        return False
    split_ledger = ledger.read(folder, cache.version).get(split)
    if split_ledger is None or not task.source._reads_files_apart(split):
        return False
    present = file_names.present(task, split, stored, split_ledger, listed)
    return present != [file.name for file in split_ledger.files]


def changes(task: TaskDefinition, folder: str, cache: Manifest, split: str) -> list[str]:
    return step_changes(task, cache) + input_changes(task, folder, cache, split)
