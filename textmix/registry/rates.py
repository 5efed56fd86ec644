"""Rates that follow the size of a task."""

import math
from typing import cast

from textmix.cache.read import splits as cached
from textmix.core import providers
from textmix.core.errors import TextmixError
from textmix.definitions import Provider, tasks_of
from textmix.registry import statistics, subset_counts
from textmix.registry.mixture import Mixture
from textmix.registry.task import Task


def _tasks(name: Provider | str, split: str) -> list[Task]:
    provider = providers.find(name)
    tasks = [task for task in tasks_of(provider) if cached.has_split(task, split, use_cached=True)]
    if not tasks:
        providers.check_split(provider, split)
    return cast(list[Task], tasks)  # A user's own provider can give its number of examples too.


def _is_subset(task: Provider) -> bool:
    return isinstance(task, Task) and task._subset is not None


def _tokens(task: Task, split: str) -> int:
    if _is_subset(task):
        return subset_counts.tokens(task, split)
    tokens = statistics.cached_tokens(task, cached.fresh_stats(task, split) or {})
    return statistics.scanned_tokens(task, split) if tokens is None else tokens


def _characters(task: Task, name: str) -> int:
    if _is_subset(task):
        return subset_counts.characters(task, name)
    return statistics.characters(task, name)


def _tempered(size: float, temperature: float) -> float:
    if not temperature > 0 or math.isnan(size) or size < 0:
        raise TextmixError(
            f"A rate needs a temperature above 0 and a size from 0, not {temperature} and {size}."
        )
    return float(size ** (1 / temperature)) if size else 0.0


def mixing_rate_num_examples(
    task: Task | Mixture | str,
    maximum: float | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
    fallback_to_num_input_examples: bool = True,
    split: str = "train",
) -> float:
    """Returns `min(examples * scale, maximum) ** (1 / temperature)`.

    The count comes from the cache, else from the source, else from a scan that is remembered.
    Without `fallback_to_num_input_examples`, a task that has no cache is an error.
    """
    count = 0
    for each in _tasks(task, split):
        if not fallback_to_num_input_examples:
            count += each.get_cached_stats(split)["examples"]
        elif _is_subset(each):
            count += subset_counts.examples(each, split)
        elif stats := cached.fresh_stats(each, split):
            count += stats["examples"]
        else:
            count += each.num_input_examples(split) or 0
    return _tempered(min(count * scale, math.inf if maximum is None else maximum), temperature)


def mixing_rate_num_tokens(
    task: Task | Mixture | str,
    maximum: float | None = None,
    scale: float = 1.0,
    temperature: float = 1.0,
    *,
    split: str = "train",
) -> float:
    """Returns `min(tokens * scale, maximum) ** (1 / temperature)`, as a share of tokens.

    It counts the tokens of all output features as they are at the task's `CacheDatasetPlaceholder`,
    so without an EOS that is appended later. The count comes from the cache, or else from
    tokenizing the split once, which is remembered.
    """
    count = sum(_tokens(member, split) for member in _tasks(task, split))
    return _tempered(min(count * scale, math.inf if maximum is None else maximum), temperature)


# A mixture that states no rate_unit takes it from these.
mixing_rate_num_examples.textmix_unit = "examples"  # type: ignore[attr-defined]
mixing_rate_num_tokens.textmix_unit = "tokens"  # type: ignore[attr-defined]


def mixing_rate_num_characters(
    task: Task | Mixture | str, temperature: float = 1.0, char_count_name: str = "text_chars"
) -> float:
    """Returns `characters ** (1 / temperature)`, for the code points of the `train` split.

    `<key>_chars` counts one feature's text. `text_chars` counts the feature named `text` if there
    is one, and else all output features. The count comes from the cache, or else from a scan
    that is remembered.
    """
    tasks = _tasks(task, "train")
    return _tempered(sum(_characters(member, char_count_name) for member in tasks), temperature)
