"""The mixture: tasks and other mixtures, each with a rate."""

from __future__ import annotations

import collections
import copy
import math
import numbers
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

from absl import logging

from textmix import tfdata
from textmix.cache.read import splits as cached
from textmix.compiler import arguments, common_schema, resuming
from textmix.compiler.tasks import Outputs, Trimming
from textmix.compiler.trees import Compiler
from textmix.core import once, providers
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.core.functions import unwrapped
from textmix.core.lazy import tf
from textmix.core.providers import DatasetProviderBase, SourceInfo
from textmix.core.shards import ShardInfo
from textmix.definitions import (
    MixtureDefinition,
    Provider,
    StageRates,
    Unit,
    Units,
    caps_of,
    tasks_of,
)
from textmix.readers.plans import Plan
from textmix.registry.task import Task
from textmix.vocabularies.feature import Feature

Rate = float | Callable[[Any], float]
Members = Sequence[Any] | Mapping[Any, Rate]
_MAX_DEPTH = 100


def sample_datasets(
    datasets: Sequence[tf.data.Dataset], weights: Sequence[float], seed: int | None = None
) -> tf.data.Dataset:
    """SeqIO's default `sample_fn`. A mixture that has it mixes by textmix's schedule."""
    return tf.data.Dataset.sample_from_datasets(datasets, weights, seed, stop_on_empty_dataset=True)


class Mixture(MixtureDefinition):
    """Examples from several tasks, in proportion to their rates.

    Args:
      name: As for a task.
      tasks: Tasks, mixtures or their names, each alone or as `(task, rate)`; or a dict of rates.
        A rate is a number, or a function of the task. A sub-mixture's tasks share its rate.
      default_rate: The rate of those that have none.
      sample_fn: Mixes in place of textmix, as `sample_fn(datasets, weights, seed)`.
      source_info: Where the mixture was defined.
      rate_unit: Whether rates are shares of examples, or of tokens after trimming. The default is
        tokens with `mixing_rate_num_tokens`. Otherwise a plain sub-mixture has its parent's unit,
        and any other mixture shares out examples.
      stages: `{point: tasks}`. Once all hosts together have read `point` examples, or tokens,
        those rates replace the earlier ones. Each task goes on from where it was.
      stage_unit: With "steps", the points of `stages` are steps, and all hosts change with exactly
        that batch.
      stop_on_empty_dataset: Whether a finite run ends with the first task that runs out.
      max_epochs: No example comes more often than this: one number, or one for each task that is
        named. A task that is spent leaves its share to the others, and a run ends when all are.
        With 2.5, the third pass gives half of the documents.
    """

    _fixed_rates: StageRates | None = None

    def __init__(
        self,
        name: str,
        tasks: Members,
        default_rate: Rate | None = None,
        sample_fn: Callable[..., tf.data.Dataset] | None = None,
        source_info: SourceInfo | None = None,
        *,
        rate_unit: Literal["examples", "tokens"] | None = None,
        stages: Mapping[int, Members] | None = None,
        stage_unit: Literal["steps"] | None = None,
        stop_on_empty_dataset: bool = False,
        max_epochs: float | Mapping[str, float] | None = None,
    ):
        providers.check_name(name, "mixture")
        self._name = name
        self._source_info = source_info
        self._sample_fn = sample_fn or sample_datasets  # SeqIO's users call it.
        self._rate_unit = rate_unit
        self._stop_on_empty = stop_on_empty_dataset
        try:
            if rate_unit not in ("examples", "tokens", None):
                raise TextmixError(f"rate_unit must be 'examples' or 'tokens', not {rate_unit!r}.")
            if stage_unit not in ("steps", None):
                raise TextmixError(
                    f"stage_unit must be 'steps', not {stage_unit!r}. Without it, the points of "
                    "stages are in the rate_unit."
                )
            if stage_unit and stages:
                self._stage_unit = stage_unit
            if self._samples_itself and (stages or rate_unit == "tokens" or stop_on_empty_dataset):
                raise TextmixError(
                    "a sample_fn does all the mixing. Drop it, or the other options."
                )
            later = dict(stages or {})
            for point in later:
                check_positive("The point at which a stage starts", point)
            given = {0: tasks, **dict(sorted(later.items()))}
            self._stages = {int(at): _members(each, default_rate) for at, each in given.items()}
            self._tasks = self._collect()
            self._max_epochs = max_epochs
            self._caps = self._collect_caps()
        except TextmixError as error:
            raise TextmixError(f"Mixture {name!r}: {error}") from None

    def _collect(self) -> list[Task]:
        direct = [member for stage in self._stages.values() for member, _ in stage]
        self._depth: int = 1 + max((m._depth for m in direct if isinstance(m, Mixture)), default=0)
        if self._depth > _MAX_DEPTH:
            raise TextmixError(f"mixtures may be nested at most {_MAX_DEPTH} deep.")
        by_name: dict[str, Provider] = {}
        for member in direct:
            for task in tasks_of(member):
                if by_name.setdefault(task.name, task) is not task:
                    raise TextmixError(f"it holds two tasks named {task.name!r}. Rename one.")
        return _in_order(by_name.values())

    def _collect_caps(self) -> dict[str, float]:
        """Returns the most epochs of each task that has a cap, here or in a sub-mixture."""
        names = [task.name for task in self._tasks]
        own: Any = self._max_epochs
        if not isinstance(own, Mapping):
            own = {} if own is None else dict.fromkeys(names, own)
        for name in own:
            if name not in names:
                raise TextmixError(f"max_epochs names {name!r}. {choices(name, names, 'tasks')}")

        caps = {name: _checked_cap(cap) for name, cap in own.items()}
        for member in (member for stage in self._stages.values() for member, _ in stage):
            for name, cap in caps_of(member).items():
                caps[name] = min(cap, caps.get(name, cap))
        return caps

    @property
    def _samples_itself(self) -> bool:
        return self._sample_fn not in (sample_datasets, None)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self._name

    @property
    def source_info(self) -> SourceInfo | None:
        return self._source_info

    @property
    def tasks(self) -> list[Task]:
        """Every task, those of sub-mixtures too, by name."""
        return list(self._tasks)

    @property
    def splits(self) -> Sequence[str]:
        return tuple(dict.fromkeys(split for task in self._tasks for split in task.splits))

    @property
    def output_features(self) -> Mapping[str, Feature]:
        features = {k: f for task in reversed(self._tasks) for k, f in task.output_features.items()}
        return dict(sorted(features.items()))

    def num_input_examples(self, split: str) -> int:
        providers.check_split(self, split)
        tasks = [task for task in self._tasks if split in task.splits]
        return sum(task.num_input_examples(split) or 0 for task in tasks)

    @property
    def total_rate(self) -> float:
        return sum(self._rates(0, None, {}, self._units(Units())).values())

    @property
    def rate_per_task_name(self) -> dict[str, float]:
        """Each task's rate in the first stage."""
        rates = self._rates(0, None, {}, units=None)
        return {task.name: rates.get(task, 0.0) for task in self._tasks}

    def get_rate(self, task: Task | str) -> float:
        """Returns a task's rate in the first stage, summed over the ways it is reached."""
        rates = self.rate_per_task_name
        name = task if isinstance(task, str) else task.name
        if name not in rates:
            hint = choices(name, rates, "tasks")
            raise TextmixError(f"Mixture {self.name!r} has no task {name!r}. {hint}")
        return rates[name]

    def _unit_of_sizes(self) -> Unit | None:
        """Returns the unit of the sizes that its rates count, if a function of ours gives them."""
        rates = [rate for stage in self._stages.values() for _, rate in stage]
        counted = {
            getattr(unwrapped(rate), "textmix_unit", None) for rate in filter(callable, rates)
        }
        if "tokens" in counted:
            return "tokens"
        return "examples" if "examples" in counted else None

    def _units(self, outer: Units) -> Units:
        if self._rate_unit:
            return outer._replace(unit=self._rate_unit)
        if not outer.are_implied or self._samples_itself:
            return outer._replace(unit="examples")
        if unit := self._unit_of_sizes():
            return outer._replace(unit=unit)
        if len(self._stages) > 1 or self._stop_on_empty:
            return outer._replace(unit="examples")
        return outer

    def _dissolves_in(self, parent: Units) -> bool:
        """Returns whether a parent with these units can mix this mixture's members as its own."""
        methods = ("get_dataset", "get_task_dataset", "get_rate")
        special = len(self._stages) > 1 or self._samples_itself or self._stop_on_empty
        special = special or any(providers.is_overridden(self, method) for method in methods)
        return self._units(parent) == parent and not special

    def _own_rates(
        self, start: int, present: Collection[str] | None
    ) -> list[tuple[Provider, float]]:
        """Returns a stage's members that have a task in `present`, with their rates as numbers."""
        members = [
            (member, rate)
            for member, rate in self._stages[start]
            if present is None or any(task.name in present for task in tasks_of(member))
        ]
        rates = [
            (member, checked_rate(rate(member), member, self.name) if callable(rate) else rate)
            for member, rate in members
        ]
        if any(rate for _, rate in rates) or not self._unit_of_sizes():
            return rates

        # All are empty. That is an error only once they are read, as a restore may go back to a
        # version of the cache in which they were not.
        return [(member, 1.0) for member, rate in members if callable(rate)]

    @once.one_look()
    def _rates(
        self, start: int, present: Collection[str] | None, memo: dict, units: Units | None
    ) -> dict[Provider, float]:
        """Returns a stage's rate for each task and each sub-mixture that must mix on its own.

        Only tasks with a name in `present` count, if it is given. `units` are this mixture's.
        Without them, every sub-mixture is replaced by its tasks.
        """
        if (self, start) in memo:
            return memo[self, start]
        shares: dict[Provider, float] = collections.defaultdict(float)
        for member, value in self._own_rates(start, present):
            inner = {member: 1.0}
            if isinstance(member, Mixture) and (units is None or member._dissolves_in(units)):
                inner = member._rates(0, present, memo, units) if value else {}
            if value and not (total := sum(inner.values())):
                raise TextmixError(f"Mixture {member.name!r}: all rates are 0. Raise one.")
            for part, weight in inner.items() if value else ():
                shares[part] += value * weight / total
        memo[self, start] = {part: rate for part, rate in shares.items() if rate}
        return memo[self, start]

    @once.one_look()
    def _stage_rates(self, split: str, use_cached: bool, units: Units) -> StageRates:
        if self._fixed_rates:
            return self._fixed_rates
        present = {task.name for task in self._tasks if cached.has_split(task, split, use_cached)}
        if not present:
            providers.check_split(self, split)
        if lacking := [task.name for task in self._tasks if task.name not in present]:
            message = "Mixture %r leaves out the tasks that have no split %r: %s."
            logging.warning(message, self.name, split, ", ".join(lacking))
        if providers.is_overridden(self, "get_rate"):
            tasks = [task for task in self._tasks if task.name in present]
            own = {task: checked_rate(self.get_rate(task), task, self.name) for task in tasks}
            by_stage: StageRates = {0: {task: rate for task, rate in own.items() if rate}}
        else:
            memo: dict[Any, Any] = {}
            by_stage = {start: self._rates(start, present, memo, units) for start in self._stages}
        if not all(by_stage.values()):
            raise TextmixError(
                f"Mixture {self.name!r}, split {split!r}: all rates are 0. Raise one."
            )
        return by_stage

    def _with_rates(self, stages: StageRates) -> Mixture:
        """Returns a copy that mixes at these rates, whatever its own are."""
        changed = copy.copy(self)
        changed._fixed_rates = stages
        direct = [member for stage in stages.values() for member in stage]
        tasks = {task for member in direct for task in tasks_of(member)}
        changed._tasks = _in_order(tasks.union(self._tasks))
        return changed

    def get_task_dataset(
        self,
        task: Provider,
        output_feature_keys: Collection[str],
        sequence_length: Mapping[str, int] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: ShardInfo | None = None,
        num_epochs: int | None = None,
        trim_output_features: bool = True,
        try_in_mem_cache: bool = True,
    ) -> tf.data.Dataset:
        """Returns one task's examples, as they are mixed. A subclass may change them here."""
        given = arguments.checked(
            split,
            sequence_length,
            shuffle=shuffle,
            seed=seed,
            num_epochs=num_epochs,
            shard_info=shard_info,
            use_cached=use_cached,
        )
        keep = sorted(output_feature_keys)
        outputs = Outputs(sequence_length, keep, Trimming.of(trim_output_features))

        def plan(compiler: Compiler) -> Plan:
            examples = compiler.examples(task, outputs)
            return examples.then(*common_schema.selection(examples.schema, keep))

        return tfdata.bridge.as_dataset(resuming.resumable(plan, given))

    def get_dataset(
        self,
        sequence_length: Mapping[str, int] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: ShardInfo | None = None,
        num_epochs: int | None = None,
        copy_pretokenized: bool = False,
        compute_stats_empirically: bool = False,
        log_mixing_proportions: bool = True,
        passthrough_features: Sequence[str] | None = None,
        trim_output_features: bool = True,
        try_in_mem_cache: bool = True,
    ) -> tf.data.Dataset:
        """Returns the mixed examples, endlessly by default. See `Task.get_dataset`.

        Examples hold the output features, the `passthrough_features`, and with
        `copy_pretokenized` each `<key>_pretokenized`. `compute_stats_empirically`,
        `log_mixing_proportions` and `try_in_mem_cache` are accepted, and change nothing.
        """
        given = arguments.checked(
            split,
            sequence_length,
            shuffle=shuffle,
            seed=seed,
            num_epochs=num_epochs,
            shard_info=shard_info,
            use_cached=use_cached,
        )
        keep = [f"{key}_pretokenized" for key in self.output_features if copy_pretokenized]
        keep += passthrough_features or ()
        outputs = Outputs(sequence_length, keep, Trimming.of(trim_output_features))

        def plan(compiler: Compiler) -> Plan:
            return compiler.own_examples(self, outputs)

        return tfdata.bridge.as_dataset(resuming.resumable(plan, given))


def _in_order(tasks: Iterable[Provider]) -> list[Task]:
    """Sorts tasks by name. A user's own provider counts as a task."""
    return cast(list[Task], sorted(tasks, key=lambda task: task.name))


def checked_rate(rate: Any, member: Provider, mixture: str = "") -> float:
    if not isinstance(rate, numbers.Real) or not math.isfinite(rate) or rate < 0:
        prefix = f"Mixture {mixture!r}: " if mixture else ""
        raise TextmixError(
            f"{prefix}the rate of {member.name!r} is {rate!r}. Give a finite number from 0, or a "
            "function of the task that returns one."
        )
    return float(rate)


def _checked_cap(cap: Any) -> float:
    """Returns a whole number as an int, which is how a state has it."""
    if isinstance(cap, bool) or not isinstance(cap, numbers.Real) or not 0 < float(cap) < math.inf:
        raise TextmixError(f"max_epochs must be a number above 0, such as 1 or 2.5, not {cap!r}.")
    epochs = float(cap)
    return int(epochs) if epochs.is_integer() else epochs


def _members(given: Members, default_rate: Rate | None) -> list[tuple[Provider, Rate]]:
    if isinstance(given, str | DatasetProviderBase) or not given:
        raise TextmixError(f"tasks must be a list of at least one task, not {given!r}.")
    members: list[tuple[Provider, Rate]] = []
    for entry in given.items() if isinstance(given, Mapping) else given:
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        name, rate = entry if is_pair else (entry, None)
        member = providers.find(cast(Provider | str, name))
        if (rate := default_rate if rate is None else rate) is None:
            raise TextmixError(f"{member.name!r} has no rate. Give it one, or a default_rate.")
        members.append((member, rate if callable(rate) else checked_rate(rate, member)))
    if not any(rate for _, rate in members):
        raise TextmixError("all rates are 0. Raise one.")
    return members
