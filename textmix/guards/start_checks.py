"""Checks of a task's files that a run makes at its first batch, and a cache when it is built.

A run that is restored at a later step has trained on those files already, and is not stopped.
"""

import contextlib
import re

from absl import logging

from textmix import files
from textmix.core.errors import TextmixError, task_label
from textmix.definitions import Provider, TaskDefinition, tasks_of
from textmix.formats import token_arrays, token_ids
from textmix.guards import stored_ids
from textmix.sources import counts
from textmix.sources.patterns import PatternSource
from textmix.sources.tokens import TokenArrayDataSource, TokenSource

_SAMPLED_FILES = 16
_HELD_OUT = re.compile(r"(?i)val|dev|test|eval")


def _paths(source: PatternSource, split: str) -> set[str]:
    """Returns a split's files, or none if they cannot be listed."""
    with contextlib.suppress(TextmixError, OSError):
        return {file.path for file in files.require(source._file_patterns(split))}
    return set()


def _check_overlap(source: PatternSource, split: str, label: str) -> None:
    """Refuses a pattern of `train` that also matches the files of a split that is held out.

    A split that has all the files of `train` was meant to, as in a quick test.
    """
    if "train" not in source.splits:
        return
    other_splits = [name for name in source.splits if name != "train" and split in ("train", name)]
    trained = _paths(source, "train") if other_splits else set()
    for other in other_splits:
        shared = sorted(trained & _paths(source, other))
        if not shared:
            continue
        overlap = f"{label}'train' and {other!r} share {len(shared)} file(s), such as {shared[0]}"
        if _HELD_OUT.match(other) and len(shared) < len(trained):
            raise TextmixError(
                f"{overlap}, so the model would be judged on what it has learned. Narrow the "
                f"pattern of 'train'. For a part of the training data, name the split "
                f"'train_{other}'."
            )
        logging.warning("%s.", overlap)


def _check_id_type(task: TaskDefinition, source: TokenSource, split: str, label: str) -> None:
    try:
        dtype = source._id_type(split)
    except (TextmixError, OSError):  # Reading says why, unless a cache stands in for the files.
        return
    holder = f"{label}{source._file_patterns(split)[0]}"
    for feature in task.output_features.values():
        token_ids.check_type(dtype, holder, feature.vocabulary.vocab_size)


def _check_separator(source: TokenArrayDataSource, split: str, label: str) -> None:
    if source._separator is None or not _paths(source, split):
        return
    arrays = map(source._open, counts.spread(source._files(split), _SAMPLED_FILES))
    if advice := token_arrays.missing_separator(arrays, source._separator):
        raise TextmixError(label + advice)


def check(provider: Provider, split: str) -> None:
    tasks = [task for task in tasks_of(provider) if isinstance(task, TaskDefinition)]
    for task in dict.fromkeys(task._cache_owner for task in tasks):
        source = task.source._innermost
        if not isinstance(source, PatternSource) or split not in task.source.splits:
            continue

        label = task_label(task.name, split)
        file_split = split if split in source.splits else "train"  # A holdout has no own files.
        _check_overlap(source, file_split, label)
        if isinstance(source, TokenSource) and stored_ids.are_as_stored(task):
            _check_id_type(task, source, file_split, label)
        if isinstance(source, TokenArrayDataSource):
            _check_separator(source, file_split, label)
