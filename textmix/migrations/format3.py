"""Turns a `Loader`'s state of format 3 into format 4.

Format 3 stored of an order only its seed, share and buffer, and named fingerprints in words:

    "orders": {"web": {"seed": 0, "share": 1.0, "buffer": 1000, "version": 2}},
    "fingerprints": {"data of web": "7a362039a05e6b38", "data files of web": [1, 127]}
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from textmix.fingerprints.tasks import TaskFingerprint
from textmix.migrations import nested_versions, orders
from textmix.order.orders import Order

_PARTS = {
    "data of ": "data",
    "preprocessors of ": "preprocessors",
    "features of ": "features",
    "preprocessors in ": "own_method",
    "data files of ": "data_files",
    "version of ": "version",
    "fields of ": "fields",
    "lengths of ": "lengths",
    "exclusions of ": "exclusions",
}


def task_fingerprints(by_words: Mapping[str, Any]) -> dict[str, TaskFingerprint]:
    by_task: dict[str, dict[str, Any]] = {}
    for key, value in by_words.items():
        words = next(words for words in _PARTS if key.startswith(words))
        by_task.setdefault(key.removeprefix(words), {})[_PARTS[words]] = value
    return {task: TaskFingerprint(**parts) for task, parts in by_task.items()}


def order_of(
    since_format: int, settings: Mapping[str, Any], seed: int, share: float, buffer: int | None
) -> Order:
    """Returns the order of a task in a run with some settings."""
    return orders.implied(
        since_format,
        seed=seed,
        shuffle=settings["shuffle"],
        is_finite=settings["num_epochs"] is not None,
        is_seed_shared=True,
        is_cached=settings["use_cached"],
        lanes=settings["lanes"],
        share=share,
        buffer=buffer,
    )


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a state in the layout of format 4. Its digests stay those of the state as saved."""
    settings = state["settings"]
    task_orders = {}
    for name, saved in state["orders"].items():
        since_format = 1 if saved["version"] == 1 else 3
        order = order_of(since_format, settings, saved["seed"], saved["share"], saved["buffer"])
        task_orders[name] = dataclasses.asdict(order)

    fingerprints = task_fingerprints(state["fingerprints"])
    return {
        **state,
        "settings": {**settings, "since_format": 3},
        "log": nested_versions.upgraded_log(state["log"]),
        "orders": task_orders,
        "fingerprints": {task: fingerprint.parts() for task, fingerprint in fingerprints.items()},
    }
