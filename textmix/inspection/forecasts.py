"""What a run will give: shares, tokens, epochs, padding and context, all from its own schedule.

A run on stored tokens is replayed in full, so its figures are exact. Others come from a simulation.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.compiler import rows
from textmix.compiler.run_changes import RunChanges
from textmix.compiler.trees import Compiler
from textmix.converters.base import FeatureConverter
from textmix.core import providers
from textmix.core.shards import ShardInfo
from textmix.definitions import Provider, Units, caps_of
from textmix.engine.engine import Engine
from textmix.inspection import dry_run, file_mix, simulation
from textmix.inspection.dry_run import EPOCHS, EXAMPLES, TOKENS, Course
from textmix.inspection.lengths import ratio
from textmix.inspection.measuring import Measured
from textmix.loader import arguments
from textmix.registry.mixture import Mixture
from textmix.schedule.options import Packing, splits

_CONTEXT_POINTS = 64

_READ_TOKENS = 1 << 30
# So many lanes at most show how widely a batch is mixed.
_INDEXED_LANES = 64
_STREAMED_LANES = 8


def mixes_itself(provider: Provider) -> bool:
    """Returns whether a user's code mixes, in place of the schedule, in or below a mixture."""
    if not isinstance(provider, Mixture):
        return False
    is_own = provider._samples_itself or providers.is_overridden(provider, "get_dataset")
    direct = {member for stage in provider._stages.values() for member, _ in stage}
    return is_own or any(map(mixes_itself, direct))


def _scheduled(compiler: Compiler, provider: Provider, outer: Units) -> Provider:
    """Returns a provider with the same tasks and rates, which the schedule mixes."""
    if not isinstance(provider, Mixture) or not mixes_itself(provider):
        return provider

    units = provider._units(outer)
    stages = compiler.stage_rates(provider, units)
    members = [member for rates in stages.values() for member in rates]
    plain = {member: _scheduled(compiler, member, units) for member in members}
    mixture = Mixture(provider.name, list(plain.values()), 1, rate_unit=units.unit)
    mixture._stage_unit = provider._stage_unit
    mixture._caps = provider._caps
    return mixture._with_rates(
        {
            point: {plain[member]: rate for member, rate in rates.items()}
            for point, rates in stages.items()
        }
    )


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def _shares(amounts: np.ndarray) -> np.ndarray:
    """Divides by the sum over the last axis."""
    totals = amounts.sum(axis=-1, keepdims=True)
    return amounts / np.where(totals > 0, totals, 1)


def _as_in_loader(
    compiler: Compiler, provider: Provider, converter: FeatureConverter | None, lanes: int
) -> Engine:
    endless = dataclasses.replace(compiler.arguments, num_epochs=None, shard=ShardInfo(0, lanes))
    as_in_loader = Compiler(endless, compiler.resources, changes=RunChanges())
    return rows.engine_of(as_in_loader, provider, converter)


class Forecast:
    """The figures of a run.

    Args:
      compiler: For one epoch of the run's data.
      provider, converter, batch_size, lanes: As the run's `Loader` gets them.
      tasks: What was measured of the tasks that have the split.
      steps: The length of the run. Without it, the figures are those of the first stage.

    Attributes:
      engine: That of one epoch.
      is_exact: Whether the run itself was scheduled.
    """

    def __init__(
        self,
        compiler: Compiler,
        provider: Provider,
        converter: FeatureConverter | None,
        tasks: Sequence[Measured],
        batch_size: int,
        lanes: int,
        steps: int | None,
    ):
        self._tasks = tasks
        self._batch_size = batch_size
        self._steps = steps
        self.engine = rows.engine_of(compiler, _scheduled(compiler, provider, Units()), converter)
        self._packing = self.engine.layout.packing or Packing()

        leaves = self.engine.leaves
        indices = {task.name: index for index, task in enumerate(tasks)}
        self._task_of_queue = np.array([indices[leaf.task] for leaf in leaves])
        self._samples = [
            simulation.sample_of(self.engine, queue, tasks[index])
            for queue, index in enumerate(self._task_of_queue)
        ]
        self._simulation = simulation.Simulation(self.engine, self._samples)
        self._stages = list(map(self._simulation.at_rates, self.engine.root.stages.values()))

        # Token files without an index must be read to be scheduled, so only a short run is.
        is_short = (steps or 0) * batch_size * self.engine.row_size <= _READ_TOKENS
        is_readable = all(leaf.is_stored for leaf in leaves) and is_short
        is_stored = compiler.arguments.use_cached or self.engine.is_indexed or is_readable
        can_run = all(len(sample.sizes) for sample in self._samples) and not mixes_itself(provider)
        self.is_exact = bool(steps) and is_stored and can_run
        caps = caps_of(provider)
        self._caps = np.array([caps.get(task.name, np.inf) for task in tasks], float)
        self._lanes = lanes
        self._real = _as_in_loader(compiler, provider, converter, lanes) if can_run else None
        if not steps:
            self._course = self._stages[0]
        elif self._real and self.is_exact:
            arguments.check_batch_size(batch_size, lanes, 1)
            epoch_examples = self._simulation.epoch_examples
            self._course = dry_run.replay(self._real, steps, batch_size, lanes, epoch_examples)
        else:
            self._course = self._simulation.run(steps, batch_size, self._caps[self._task_of_queue])

    def shuffle(self) -> dict[str, Any] | None:
        """Returns from how many files the first batch is, unless each task has at most one."""
        if self._real is None or not file_mix.has_several_files(self._real):
            return None
        most = _INDEXED_LANES if self._real.is_indexed else _STREAMED_LANES
        numbers = range(0, self._lanes, math.ceil(self._lanes / most))
        lane_rows = max(self._batch_size // self._lanes, 1)
        mix = file_mix.measure(self._real, [ShardInfo(n, self._lanes) for n in numbers], lane_rows)
        return {"rows": lane_rows * len(numbers), **mix._asdict()}

    def _by_task(self, by_queue: np.ndarray) -> np.ndarray:
        """Adds up over the last axis, as a task that is reached twice has two queues."""
        by_task = np.zeros((*by_queue.shape[:-1], len(self._tasks)))
        np.add.at(by_task.T, self._task_of_queue, by_queue.T)
        return by_task

    def _epoch_examples(self) -> np.ndarray:
        """Returns for each queue the examples of one epoch, or 0 if no stage draws from it."""
        drawn = sum(course.amounts[:, EXAMPLES] for course in [self._course, *self._stages])
        return np.where(drawn > 0, self._simulation.epoch_examples, 0)

    @property
    def overflow(self) -> str:
        return self._packing.overflow or ("split" if splits(self._packing) else "truncate")

    @property
    def units(self) -> set[str]:
        """The units of the rates, in the mixture and its sub-mixtures."""
        nodes = [self.engine.root]
        for node in nodes:  # The list grows, level by level.
            nodes += [member for member in node.members if member.members]
        return {node.unit for node in nodes}

    def steps_per_epoch(self) -> int | None:
        examples = self._epoch_examples()
        if np.isnan(examples).any():
            return None
        return math.ceil(round(self._simulation.epoch_rows(examples)) / self._batch_size)

    def _stated_shares(self) -> np.ndarray:
        """Returns the share that each task with a cap would have if none had one, or else NaN.

        The shares are in the unit of the whole mixture.
        """
        stated = np.full(len(self._tasks), np.nan)
        if self._steps and np.isfinite(self._caps).any():
            steps = max(min(self._stage_ends()[-1], self._steps), 1)
            no_caps = np.full(len(self._task_of_queue), np.inf)
            course = self._simulation.run(steps, self._batch_size, no_caps)
            column = TOKENS if self.engine.root.unit == "tokens" else EXAMPLES
            shares = _shares(self._by_task(course.amounts[:, column]))
            stated = np.where(np.isfinite(self._caps), shares, np.nan)
        return stated

    def tasks(self) -> list[dict[str, Any]]:
        """Returns the figures of each task."""
        course = self._course
        examples, tokens, epochs = self._by_task(course.amounts.T)
        example_shares = _shares(examples)
        token_shares = _shares(tokens)
        stage_examples = np.array([stage.amounts[:, EXAMPLES] for stage in self._stages])
        stage_shares = _shares(self._by_task(stage_examples))
        stage_tokens = self._by_task(course.by_stage[..., TOKENS])
        stage_epochs = self._by_task(course.by_stage[..., EPOCHS])
        span_shares = _shares(self._by_task(course.by_span[..., TOKENS]))

        passes = ratio(self._epoch_examples().sum(), examples.sum())
        overlong = np.zeros(len(self._tasks))
        if self.overflow == "drop":
            overlong[self._task_of_queue] = [sample.overlong for sample in self._samples]

        stated_shares = self._stated_shares()
        entries = []
        for index, task_epochs in enumerate(epochs):
            steps_per_epoch = course.rows / self._batch_size / (task_epochs or np.nan)
            entry = {
                "overlong": float(overlong[index]),
                "example_share": float(example_shares[index]),
                "token_share": float(token_shares[index]),
                "share_without_caps": _known(stated_shares[index]),
                "stage_shares": stage_shares[:, index].tolist(),
                "steps_per_epoch": _known(steps_per_epoch),
                "epochs_per_pass": _known(task_epochs * passes),
            }
            of_run = {
                "tokens": round(tokens[index]),
                "epochs": _known(task_epochs),
                "stage_tokens": list(map(round, stage_tokens[:, index])),
                "stage_epochs": list(map(_known, stage_epochs[:, index])),
                "span_shares": span_shares[:, index].round(6).tolist(),
            }
            entries.append(entry | (of_run if self._steps else dict.fromkeys(of_run)))
        return entries

    def _stage_ends(self) -> list[int]:
        return [math.ceil(rows / self._batch_size) for rows in self._course.stage_ends]

    def run(self) -> dict[str, Any] | None:
        if not self._steps:
            return None
        stage_ends = [min(end, self._steps) for end in self._stage_ends()]
        return {
            "exact": self.is_exact,
            "steps": stage_ends[-1],
            "stage_ends": stage_ends,
            "span_ends": dry_run.span_ends(self._steps).tolist(),
        }

    def _padding(self, course: Course, row_count: float, names: Mapping[str, str]) -> dict:
        room = self.engine.layout.room
        spare = 1 - course.filled / (row_count * np.array(list(room.values())))
        return {
            "padding": float(1 - course.filled.sum() / (row_count * self.engine.row_size)),
            "by_feature": {
                names.get(key, key): float(share) for key, share in zip(room, spare, strict=True)
            },
            "examples_per_row": float(course.amounts[:, EXAMPLES].sum() / row_count),
        }

    def padding(self, sides: Sequence[Sequence[str]]) -> list[dict[str, Any]]:
        """Returns the padding under each strategy that suits rows with these parts."""
        examples = self._course.amounts[:, EXAMPLES]
        if not examples.any():
            return []

        overflow: Any = "split" if splits(self._packing) else None
        packings = {
            "best_fit": Packing("best_fit", overflow=overflow),
            "in_order": Packing("in_order", overflow=overflow),
            "concat": Packing("concat"),
            "none": Packing("in_order", overflow=overflow, max_segments=1),
        }
        if sum(map(len, sides)) > 1:
            del packings["concat"]

        names = {side[-1]: "+".join(side) for side in sides}
        entries = []
        for strategy, packing in packings.items():
            is_exact = self.is_exact and strategy == self._packing.strategy
            if is_exact:
                row_count = self._stage_ends()[-1] * self._batch_size
                figures = self._padding(self._course, row_count, names)
            else:
                course = self._simulation.packed(examples, packing)
                figures = self._padding(course, course.rows, names)
            entries.append({"strategy": strategy, "exact": is_exact, **figures})
        return entries

    def context(self) -> dict[str, Any] | None:
        """Describes how many earlier tokens of its own segment each token has before it."""
        longer_than = np.cumsum(self._course.segments[::-1])[::-1][1:]
        if not longer_than.any():
            return None

        # Each segment that is longer than n has one token with n before it.
        shares = longer_than / longer_than.sum()
        at_least = np.cumsum(shares[::-1])[::-1]
        limit = len(shares)
        points = np.unique(np.linspace(0, limit - 1, _CONTEXT_POINTS).round().astype(int))
        return {
            "feature": dry_run.context_feature(self.engine),
            "limit": limit,
            "mean": float(shares @ np.arange(limit)),
            "median": int(np.flatnonzero(at_least >= 0.5)[-1]),
            "half_a_row": float(at_least[limit // 2]),
            "at_least": [[int(point), round(float(at_least[point]), 6)] for point in points],
        }
