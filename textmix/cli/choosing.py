"""Turns the flags that several commands share into tasks."""

import re
from collections.abc import Collection, Sequence

from absl import flags

from textmix.converters.base import FeatureConverter
from textmix.converters.naming import converter_named, packing_named
from textmix.core import providers
from textmix.core.errors import TextmixError, choices
from textmix.definitions import Provider, TaskDefinition, tasks_of


def provider(values: flags.FlagValues) -> Provider:
    """Returns the one task or mixture that `--tasks` names, or else the only one on top."""
    if len(values.tasks) == 1:
        return providers.find(values.tasks[0])
    known = providers.MIXTURES or providers.TASKS
    if values.tasks or len(known) != 1:
        hint = choices("", [*providers.MIXTURES, *providers.TASKS], "registered names")
        raise TextmixError(f"Name one task or mixture with --tasks=NAME. {hint}")
    return next(iter(known.values()))


def tasks(provider: Provider) -> list[TaskDefinition]:
    """Returns a provider's tasks, for a command that needs their sources and steps."""
    defined = []
    for task in tasks_of(provider):
        if not isinstance(task, TaskDefinition):
            raise TextmixError(f"{task.name!r} is no textmix.Task, so its source is unknown.")
        defined.append(task)
    return defined


def converter(values: flags.FlagValues, features: Collection[str]) -> FeatureConverter | None:
    """Returns the converter that `--feature_converter` and its options describe."""
    pack = packing_named(values.packing, values.overflow)
    return converter_named(values.feature_converter, features, pack, values.bos_id)


def _matches(pattern: str, names: Collection[str]) -> set[str]:
    if pattern in providers.MIXTURES:
        return {task.name for task in tasks_of(providers.MIXTURES[pattern])}
    try:
        return {pattern} if pattern in names else set(filter(re.compile(pattern).fullmatch, names))
    except re.error as error:
        raise TextmixError(f"{pattern!r} is no name and no regular expression: {error}.") from None


def task_names(names: Collection[str], wanted: Sequence[str], excluded: Sequence[str]) -> list[str]:
    """Returns the names that match. Each wanted pattern must match something."""
    chosen = set() if wanted else set(names)
    for pattern in wanted:
        if not (matches := _matches(pattern, names)):
            raise TextmixError(f"No task matches {pattern!r}. {choices(pattern, names, 'tasks')}")
        chosen |= matches
    return sorted(chosen.difference(*(_matches(pattern, names) for pattern in excluded)))
