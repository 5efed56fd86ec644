"""Checks what a user passes to a `Loader`."""

import math
from collections.abc import Mapping
from typing import Any

from textmix.core.errors import TextmixError, check_positive, choices
from textmix.definitions import Provider, tasks_of
from textmix.registry.mixture import checked_rate


def check_batch_size(batch_size: int, lanes: int, hosts: int) -> None:
    check_positive("batch_size", batch_size)
    check_positive("lanes", lanes)
    if batch_size % hosts:
        fitting = [count for count in range(1, batch_size + 1) if batch_size % count == 0]
        raise TextmixError(
            f"{hosts} hosts cannot share a batch of {batch_size} evenly. The host counts that fit "
            f"are {fitting}."
        )
    if batch_size % lanes:
        unit = math.lcm(lanes, hosts)
        below = batch_size // unit * unit
        nearest = [size for size in (below, below + unit) if size]
        raise TextmixError(
            f"The run's {lanes} lanes cannot share a batch of {batch_size} evenly. The batch sizes "
            f"that fit are the multiples of {unit}, such as {nearest}."
        )


def checked_step(name: str, value: Any) -> int:
    if value != 0:
        check_positive(name, value)
    return int(value)


def checked_lengths(lengths: Any) -> dict[str, Any]:
    if not isinstance(lengths, Mapping):
        raise TextmixError(
            f"sequence_length must be a dict, such as {{'targets': 512}}, not {lengths!r}."
        )
    return dict(lengths)


def checked_rates(rates: Any, provider: Provider) -> dict[str, float]:
    tasks = {task.name: task for task in tasks_of(provider)}
    if not isinstance(rates, Mapping):
        raise TextmixError(f"Give the rates by task name, as {dict.fromkeys(tasks, 1)!r:.80}.")
    for name in rates.keys() - tasks.keys():
        hint = choices(name, tasks, "tasks")
        raise TextmixError(
            f"{provider.name!r} has no task {name!r}. {hint} To add one, edit the mixture and "
            "restore with allow_changes=True."
        )

    checked = {
        name: checked_rate(rates[name], tasks[name], provider.name) for name in sorted(rates)
    }
    if not any(checked.values()):
        raise TextmixError(f"All the new rates of {provider.name!r} are 0. Raise one.")
    return {name: rate for name, rate in checked.items() if rate}
