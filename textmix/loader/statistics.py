"""What `Loader.stats` reports and what a loader logs, from the counts of its lanes."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from absl import logging

from textmix.core import providers
from textmix.core.blocks import Count
from textmix.core.reports import Reporter
from textmix.definitions import TaskDefinition
from textmix.engine.engine import Engine
from textmix.loader.runs import Run
from textmix.loader.timelines import Point
from textmix.schedule import states
from textmix.sources.counts import rough_examples

_REASONS = ("filtered", "malformed", "overlong", "excluded")
_SECOND_QUEUE = re.compile(r" \(\d+\)$")


def _own_part(run: Run, lane: int) -> Callable[[int], int]:
    """Returns what gives this host's part of a lane's count. All hosts' parts add up to it."""
    host = run.arguments.shard
    whole = host.num_shards  # In these units, a lane is `num_shards` long and a host `lanes`.
    start = max(host.index * run.lanes - lane * whole, 0)
    stop = min((host.index + 1) * run.lanes - lane * whole, whole)
    return lambda count: count * stop // whole - count * start // whole


def _size(run: Run, engine: Engine, name: str) -> int | None:
    """Returns a task's number of examples, if it is known. That of a removed task may not be."""
    for leaf in engine.leaves:
        if leaf.name == name:
            return leaf.size()
    task = providers.TASKS.get(name)
    if run.arguments.use_cached or not isinstance(task, TaskDefinition):
        return None
    return rough_examples(task.source, run.arguments.split)


def _epochs(by_lane: Sequence[Mapping[str, int]], size: int | None, lanes: int) -> dict[str, Any]:
    is_unread = not any(counts["read"] for counts in by_lane)
    if is_unread and any(counts["examples"] for counts in by_lane):
        return {"epochs": None, "max_epochs": None}

    passes = [counts["passes"] for counts in by_lane]
    if not size:
        return {"epochs": sum(passes) / len(passes), "max_epochs": float(max(passes))}
    read = [counts["read"] * lanes for counts in by_lane]
    return {
        "epochs": sum(read) / (size * len(read)),
        "max_epochs": float(max(max(read) / size, *passes)),
    }


def summary(run: Run, point: Point, final: Point | None, all_hosts: bool) -> dict[str, Any]:
    """Returns `Loader.stats`. `final` also has what was dropped after a finite run's last row."""
    counted = final or point
    by_task: dict[str, dict[int, collections.Counter[str]]] = {name: {} for name in run.task_names}
    for number, position in counted.positions.items():
        for name, counts in sorted(states.counts_of(counted.lanes[number], position).items()):
            lanes = by_task.setdefault(_SECOND_QUEUE.sub("", name), {})
            lanes.setdefault(number, collections.Counter()).update(counts)

    parts = {number: int if all_hosts else _own_part(run, number) for number in point.lanes}
    tasks = {}
    for name, lanes in by_task.items():
        totals = {
            key: sum(parts[number](counts[key]) for number, counts in lanes.items())
            for key in states.COUNT_NAMES
        }
        by_lane = [lanes.get(number, collections.Counter()) for number in point.lanes]
        size = _size(run, point.engine, name) if any(map(any, map(dict.values, by_lane))) else None
        dropped = {reason: totals[reason] for reason in _REASONS}
        tasks[name] = {
            "examples": totals["examples"],
            "tokens": totals["tokens"],
            **_epochs(by_lane, size, run.lanes),
            "tokens_cut": totals["tokens_cut"],
            "examples_without_loss": totals["without_loss"],
            "examples_split_off": totals["split_off"],
            "examples_dropped": sum(dropped.values()),
            "dropped_by_reason": dropped,
        }

    filled = sum(parts[number](at.filled) for number, at in point.positions.items())
    room = sum(parts[number](at.room) for number, at in point.positions.items())
    return {"step": point.step, "padding": 1 - filled / room if room else 0.0, "tasks": tasks}


class Logbook:
    """Logs what a host's lanes cut and drop, and the tasks that reach their `max_epochs`."""

    def __init__(self) -> None:
        self._tasks: tuple[str, ...] = ()
        self._reporter = Reporter(())
        self._spent: set[str] = set()

    def note(self, point: Point) -> None:
        engine = point.engine
        if engine.tasks != self._tasks:
            self._tasks = engine.tasks
            self._reporter = Reporter(engine.tasks)

        totals = np.zeros((len(engine.tasks), len(Count)), np.int64)
        counts = sum(position.counts for position in point.positions.values())
        np.add.at(totals, engine.task_of_queue, counts[:, : len(Count)])  # type: ignore[index]
        self._reporter.reach(totals)

        caps = point.phase.mixtures.get(point.phase.name, {}).get("max_epochs")
        for position in point.positions.values() if caps else ():
            members = position.members
            spent = members["queue"][(members["is_spent"] > 0) & (members["queue"] >= 0)]
            for name in {engine.tasks[task] for task in engine.task_of_queue[spent]} - self._spent:
                self._spent.add(name)
                message = "Task %r is spent after max_epochs=%s. The others take its share."
                logging.warning(message, name, caps.get(name))

    def finish(self, point: Point) -> None:
        self.note(point)
        self._reporter.finish()
