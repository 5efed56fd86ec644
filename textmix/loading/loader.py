"""The loader: batches that can be resumed exactly, on any number of hosts."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from textmix import files, fingerprints
from textmix.converters.base import FeatureConverter
from textmix.definitions import base
from textmix.engine import specs
from textmix.engine.blocks import Count
from textmix.engine.errors import TextmixError, check_positive
from textmix.engine.plans import Plan
from textmix.engine.requests import read_request
from textmix.engine.shards import ShardInfo
from textmix.engine.streams import STATE_VERSION
from textmix.loading import lanes as lanes_of
from textmix.loading import states
from textmix.loading.lanes import Lane, LaneState
from textmix.packing import padding
from textmix.providers import batches
from textmix.providers.mixture import Mixture
from textmix.providers.task import Task

_MARKS = 32  # How many earlier positions are kept for `seek`.
_FIRST_MARK_EVERY = 256


def _check_layout(batch_size: int, lanes: int, hosts: int) -> None:
    def divisors(number: int) -> list[int]:
        return [each for each in range(1, number + 1) if number % each == 0]

    check_positive("batch_size", batch_size)
    check_positive("lanes", lanes)
    if lanes % hosts:
        raise TextmixError(
            f"{hosts} hosts cannot share {lanes} lanes evenly. The host counts that fit are "
            f"{divisors(lanes)}."
        )
    if batch_size % lanes:
        raise TextmixError(
            f"{lanes} lanes cannot share a batch of {batch_size} evenly. The counts of lanes, or "
            f"of hosts, that fit are {divisors(batch_size)}."
        )


def _converter_setting(converter: FeatureConverter | None) -> Any:
    if converter is None:
        return None
    names = ("_pack", "_packing", "_bos_id", "_loss_on_targets_only", "_mask_id")
    options = {name: getattr(converter, name) for name in names if hasattr(converter, name)}
    known = options if batches.is_ready_converter(converter) else converter
    return f"{type(converter).__name__} {fingerprints.digest(known)[:8]}"


class Loader:
    """Iterates over dicts of NumPy arrays: this host's slice of each global batch.

    A run has a fixed number of lanes. Each reads its own shard and fills an equal slice of every
    global batch, so the batches are the same for every number of hosts that divides it.

    Args:
      name: A registered name, a Task or a Mixture.
      split: The split to read.
      sequence_length: The most tokens of each feature.
      batch_size: The rows of a global batch.
      feature_converter: Makes the model's features. Without one, the output features are packed.
      shuffle: Whether to shuffle, anew in each epoch.
      seed: Fixes the order and every random step. All hosts give the same.
      num_epochs: None is endless. In a finite run every host makes as many steps, with rows of
        padding where it has no more data.
      shard_info: This host's index, and the number of hosts.
      lanes: The number of lanes. The default is the number of hosts.
      use_cached: Whether to read the tasks' caches.
      any_host: In a finite run, every host calls this at each step with whether it has data, and
        it returns whether any has. Without it, a host that runs out reads the others' lanes.
    """

    def __init__(
        self,
        name: str | Task | Mixture,
        split: str = "train",
        *,
        sequence_length: Mapping[str, int],
        batch_size: int,
        feature_converter: FeatureConverter | None = None,
        shuffle: bool = True,
        seed: int = 0,
        num_epochs: int | None = None,
        shard_info: ShardInfo | None = None,
        lanes: int | None = None,
        use_cached: bool = False,
        any_host: Callable[[bool], bool] | None = None,
    ):
        if seed is None:
            raise TextmixError("A Loader needs a seed, the same on every host and every restart.")
        self._provider, self._converter = base.find(name), feature_converter
        options = {"shuffle": shuffle, "use_cached": use_cached}
        request = read_request(split, sequence_length, seed, shard_info, num_epochs, **options)
        host = request.shard
        self._total = host.num_shards if lanes is None else lanes
        _check_layout(batch_size, self._total, host.num_shards)
        self._rows, each = batch_size // self._total, self._total // host.num_shards
        self._own = range(host.index * each, (host.index + 1) * each)
        self._request, self._any_host = request.hosted(lanes=each, is_loader=True), any_host
        self._plans = [self._plan(lane) for lane in self._own]
        if hazards := self._plans[0].nondeterminism:
            raise TextmixError(f"A Loader could not resume this run. {hazards[0]}")
        schema = self._plans[0].schema
        padding.check_fixed(schema)
        self._padding = specs.to_arrays(schema.spec, padding.padding_rows(schema, self._rows).data)
        given = {
            "name": self._provider.name,
            "split": request.split,
            "sequence_length": dict(sequence_length or {}),
            "batch_size": batch_size,
            "feature_converter": _converter_setting(feature_converter),
            "shuffle": bool(shuffle),
            "seed": seed,
            "num_epochs": num_epochs,
            "lanes": self._total,
            "use_cached": bool(use_cached),
        }
        facts = {key: fact() for key, fact in self._plans[0].fingerprints.items()}
        self._settings = json.loads(json.dumps(given | facts, default=int))
        self._sizes = {task: functools.cache(size) for task, size in self._plans[0].sizes.items()}
        self._executor: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "textmix-loader")
        self._marks: dict[int, Sequence[LaneState | None]] = {0: [None] * each}
        self._mark_every = _FIRST_MARK_EVERY
        self._lanes: list[Lane] = []
        self._go_to(0, self._marks[0])

    def _plan(self, lane: int, blank: bool = False) -> Plan:
        blank = blank and self._request.use_cached and batches.is_ready_converter(self._converter)
        request = self._request.wanting(lengths_only=blank)
        request = dataclasses.replace(request, shard=ShardInfo(lane, self._total))
        return batches.rows_plan(self._provider, request, self._converter)

    def _lane(self, plan: Plan, state: LaneState | None = None) -> Lane:
        if self._executor is None:
            raise TextmixError("This Loader is closed. Make a new one.")
        return Lane(plan, self._rows, self._executor, state)

    def _go_to(self, step: int, positions: Sequence[LaneState | None]) -> None:
        new = [self._lane(*pair) for pair in zip(self._plans, positions, strict=True)]
        for lane in self._lanes:
            lane.close()
        self._step, self._lanes = step, new

    @functools.cached_property
    def _steps_of_others(self) -> int:
        others = [lane for lane in range(self._total) if lane not in self._own]
        return max((self._lane(self._plan(n, True)).skip(math.inf) for n in others), default=0)

    @property
    def step(self) -> int:
        """The number of batches given so far, which is the index of the next."""
        return self._step

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> dict[str, np.ndarray]:
        if self._executor is None:
            raise TextmixError("This Loader is closed. Make a new one.")
        for lane in self._lanes:
            lane.start()
        alive = [lane.has_rows() for lane in self._lanes]
        if self._any_host and self._request.epochs is not None:
            if not self._any_host(any(alive)):
                raise StopIteration
        elif not any(alive) and self._step >= self._steps_of_others:
            raise StopIteration
        parts = []
        for lane, has_rows in zip(self._lanes, alive, strict=True):
            parts += [lane.take()] if has_rows else []
            if lacking := self._rows - (len(parts[-1][0]) if has_rows else 0):
                parts.append([array[:lacking] for array in self._padding])
        self._step += 1
        if self._step % self._mark_every == 0:
            self._mark()
        arrays = map(np.concatenate, zip(*parts, strict=True))
        return specs.nested(self._plans[0].schema.spec, arrays)

    def _mark(self) -> None:
        """Remembers this position. The marks thin out evenly as the run grows."""
        self._marks[self._step] = [lane.state() for lane in self._lanes]
        if len(self._marks) > _MARKS:
            self._marks = {step: self._marks[step] for step in sorted(self._marks)[::2]}
            self._mark_every *= 2

    def seek(self, step: int) -> None:
        """Makes `step` the next batch, from the nearest earlier position that this loader has seen.

        The cost is that of making the batches in between, without the reading of cached tokens.
        """
        if step != 0:
            check_positive("step", step)
        self._marks[self._step] = [lane.state() for lane in self._lanes]
        start = max(mark for mark in self._marks if mark <= step)
        positions, reached = list(self._marks[start]), start
        for index, number in enumerate(self._own) if step > start else ():
            lane = self._lane(self._plan(number, blank=True), positions[index])
            reached = max(reached, start + lane.skip(step - start))
            positions[index] = lane.state()
            lane.close()
        if reached < step and (end := max(reached, self._steps_of_others)) < step:
            raise TextmixError(f"Cannot seek step {step}: the run ends after {end} steps.")
        self._go_to(int(step), positions)
        self._mark()

    def get_state(self) -> dict[str, Any]:
        """Returns this host's state as plain JSON data."""
        lanes = {str(n): lane.state() for n, lane in zip(self._own, self._lanes, strict=True)}
        state = {"settings": self._settings, "step": self._step, "lanes": lanes}
        return json.loads(json.dumps({"format_version": STATE_VERSION, **state}))

    def set_state(
        self,
        state: Mapping[str, Any] | Sequence[Mapping[str, Any]],
        *,
        ignore: Collection[str] = (),
    ) -> None:
        """Continues from a state, or from a list of all hosts' states if their number changed.

        A state of other data or settings is refused. `ignore` may name "data", "preprocessors",
        "features" and "feature_converter", for a change that you know keeps the examples in place.
        """
        step, positions = states.merged(state, self._settings, self._own, ignore)
        self._go_to(step, positions)
        self._marks[step] = positions

    def save(self, directory: files.PathLike) -> None:
        """Adds this host's state to a folder that all hosts share. Earlier saves stay."""
        states.write(directory, self.get_state(), self._own, self._total)

    def restore(
        self,
        directory: files.PathLike,
        *,
        step: int | None = None,
        missing_ok: bool = False,
        ignore: Collection[str] = (),
    ) -> None:
        """Continues from the latest save that every host finished, or from that of a step.

        With `missing_ok`, a folder with no such save leaves the loader as it is.
        """
        try:
            self.set_state(states.read(directory, self._own, step), ignore=ignore)
        except states.NoSave:
            if not missing_ok:
                raise

    def stats(self) -> dict[str, Any]:
        """Returns what this host's batches have held since step 0.

        The keys are `step`, `padding` (a share of all positions) and `tasks`. Each task has
        `examples`, `tokens`, `epochs`, `tokens_cut`, `examples_dropped` and `dropped_by_reason`.
        """
        totals = np.sum([lane.totals() for lane in self._lanes], axis=0)
        placed, room, rows = (
            totals[:, kind].sum() for kind in (Count.PLACED, Count.ROOM, Count.ROWS)
        )
        filled = rows / max(self._step * self._rows * len(self._own), 1)
        plan = dataclasses.replace(self._plans[0], sizes=self._sizes)
        return {
            "step": self._step,
            "padding": float(1 - filled * placed / room) if room else float(self._step > 0 == rows),
            "tasks": lanes_of.summary(plan, totals, len(self._own), self._total),
        }

    def close(self) -> None:
        """Stops reading ahead. The state and the statistics can still be read."""
        if self._executor is not None:
            self._executor.shutdown(cancel_futures=True)
            self._executor = None
        for lane in self._lanes:
            lane.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
