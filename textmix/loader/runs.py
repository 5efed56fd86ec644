"""A run is what no change touches: the loader's fixed arguments, and each task's order."""

from __future__ import annotations

import dataclasses
import json
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from textmix import files
from textmix.cache.read import subsets
from textmix.cache.read.splits import CacheVersion
from textmix.compiler import default_bos, rows
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.resources import HostResources
from textmix.compiler.run_changes import RunChanges
from textmix.compiler.trees import Compiler
from textmix.converters import padding
from textmix.converters.base import FeatureConverter
from textmix.core import providers
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.definitions import MixtureDefinition, Provider, tasks_of
from textmix.engine.engine import Engine
from textmix.fingerprints import tasks as task_fingerprints
from textmix.fingerprints.tasks import TaskFingerprint
from textmix.loader import settings
from textmix.loader.lists import Lists
from textmix.loader.log import Phase
from textmix.order.orders import Order
from textmix.registry.mixture import Mixture

_KEPT_ENGINES = 8


def as_json(value: Any) -> Any:
    """Returns a value as it would come back from a file."""
    return json.loads(json.dumps(value, default=int))


class Examined(NamedTuple):
    """An engine that a loader can read, with what a state records of it."""

    engine: Engine
    orders: dict[str, Order]
    fingerprints: dict[str, TaskFingerprint]
    mixtures: dict[str, Any]


@dataclasses.dataclass(eq=False)
class Run:
    """Gives the engine of any phase.

    Attributes:
      provider, converter: As the loader was given them.
      arguments: Its other arguments. The shard is this host's.
      resources: What this host has opened and compiled.
      lanes: The number of lanes of the whole run.
      lists: Those of excluded documents.
      inherited: The defaults that a migrated state brought along, if any.
      orders: What fixes the order of each task that has joined the run.
      fingerprints: Those of the data, steps and features of these tasks.
      bos_id: The default `bos_id` with which a restored run began.
      declared: The mixture and the shapes that the loader was made with, as a change of a log.
      rate_definitions: See `counted_rates.definitions`.
      file_names: For each task with a list of ids by file and line, a digest of its files' names.
    """

    provider: Provider
    converter: FeatureConverter | None
    arguments: DatasetArguments
    resources: HostResources
    lanes: int
    lists: Lists
    inherited: Mapping[str, Any] | None = None
    orders: dict[str, Order] = dataclasses.field(default_factory=dict)
    fingerprints: dict[str, TaskFingerprint] = dataclasses.field(default_factory=dict)
    bos_id: int | None = None
    declared: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    rate_definitions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    file_names: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._examined: dict[str, Examined] = {}
        self._lock = threading.RLock()

        # A host schedules every lane that overlaps its rows.
        host = self.arguments.shard
        first = host.index * self.lanes // host.num_shards
        self.own_lanes = range(first, -(-(host.index + 1) * self.lanes // host.num_shards))

        inherited = self.inherited or {}
        if self.bos_id is None:
            self.bos_id = default_bos.decoder_bos_id(self.provider, self.arguments.since_format)
        bos_id = inherited.get("bos_id", self.bos_id)
        converter = settings.of_converter(self.converter, bos_id, inherited.get("overflow"))
        self.settings = as_json(
            {
                "split": self.arguments.split,
                "shuffle": self.arguments.shuffle,
                "seed": self.arguments.seed,
                "num_epochs": self.arguments.num_epochs,
                "lanes": self.lanes,
                "use_cached": self.arguments.use_cached,
                "feature_converter": converter,
                "inherited": self.inherited,
                "since_format": self.arguments.since_format,
            }
        )

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(task.name for task in tasks_of(self.provider))

    def own_rows(self, phase: Phase) -> range:
        """Returns this host's rows of a global batch."""
        host = self.arguments.shard
        count = phase.batch_size // host.num_shards
        return range(host.index * count, (host.index + 1) * count)

    def lane_rows(self, phase: Phase) -> int:
        """Returns how many rows of a global batch each lane fills."""
        return phase.batch_size // self.lanes

    def _task(self, name: str) -> Provider:
        own = {task.name: task for task in tasks_of(self.provider)}
        task = own.get(name) or providers.TASKS.get(name)
        if task is None and name in self.fingerprints:  # A subset is seldom registered.
            task = subsets.named(name, self.fingerprints[name].subset)
        if task is None:
            raise TextmixError(
                f"An earlier part of this run read the task {name!r}. Register it again, or keep "
                "it if it is a subset, to make those batches."
            )
        return task

    def _rebuilt(self, name: str, mixtures: Mapping[str, Any]) -> Provider:
        """Returns a task or mixture as a log describes it."""
        if name not in mixtures:
            return self._task(name)

        described = mixtures[name]
        names = sorted({member for _, rates in described["stages"] for member in rates})
        members = {member: self._rebuilt(member, mixtures) for member in names}
        mixture = Mixture(
            name,
            list(members.values()),
            default_rate=1,
            rate_unit=described["unit"],
            stop_on_empty_dataset=described["stop_on_empty"],
        )
        mixture._stage_unit = described.get("stage_unit")
        mixture._caps = described.get("max_epochs", {})
        stages = {
            point: {members[member]: rate for member, rate in rates.items()}
            for point, rates in described["stages"]
        }
        return mixture._with_rates(stages)

    def _provider(self, phase: Phase) -> Provider:
        defined = {"name": phase.name, "mixtures": phase.mixtures}
        if phase.name != self.provider.name or settings.mixture_differences(defined, self.declared):
            return self._rebuilt(phase.name, phase.mixtures)
        return self.provider

    @property
    def first_versions(self) -> dict[str, CacheVersion]:
        """The version of each task's cache with which it joined the run."""
        return {
            task: CacheVersion(fingerprint.version, fingerprint.data)
            for task, fingerprint in self.fingerprints.items()
            if self.arguments.use_cached and (fingerprint.version or fingerprint.data)
        }

    def assembled(self, provider: Provider, phase: Phase, orders: dict[str, Order]) -> Engine:
        """Returns the engine of a provider in a phase, and adds the orders of its new tasks."""
        arguments = dataclasses.replace(
            self.arguments,
            shard=ShardInfo(self.own_lanes[0], self.lanes),
            sequence_length=phase.sequence_length,
        )
        rates = phase.rates if phase.rates and isinstance(provider, MixtureDefinition) else {}
        changes = RunChanges(
            host_lanes=len(self.own_lanes),
            first_versions=self.first_versions,
            joins=phase.joins,
            counted={
                name: mixture["stages"]
                for name, mixture in phase.mixtures.items()
                if name in self.rate_definitions
            },
            exclusions=self.lists.of_tasks(phase.exclude),
            steered={self._task(name): rate for name, rate in rates.items()},
            queues=phase.queues,
            raised_caps=phase.raised_caps,
        )
        compiler = Compiler(arguments, self.resources, orders, changes)
        with files.pinned(self.resources.listed):
            return rows.engine_of(
                compiler, provider, self.converter, settles=not self.inherited, bos_id=self.bos_id
            )

    def examine(self, provider: Provider, phase: Phase) -> Examined:
        """Checks that some rows can be read and resumed."""
        orders = dict(self.orders)
        engine = self.assembled(provider, phase, orders)
        if reasons := engine.nondeterminism:
            raise TextmixError(f"A Loader could not resume this run. {reasons[0]}")
        padding.check_fixed(engine.schema)

        with files.pinned(self.resources.listed):
            fingerprints = engine.fingerprints()
        as_saved = {
            task: TaskFingerprint(**as_json(fingerprint.parts()))
            for task, fingerprint in fingerprints.tasks.items()
        }
        return Examined(engine, orders, as_saved, as_json(fingerprints.mixtures))

    @staticmethod
    def _key(phase: Phase) -> str:
        """Returns what tells a phase's engine from others. New rates count if they add a task."""
        stages = phase.mixtures.get(phase.name, {}).get("stages", ())
        members = {member for _, rates in stages for member in rates}
        added = sorted((phase.rates or {}).keys() - members) if stages else []
        parts = [
            phase.name,
            phase.mixtures,
            phase.sequence_length,
            phase.exclude,
            phase.joins,
            phase.queues,
            phase.raised_caps,
            added,
        ]
        return json.dumps(parts, sort_keys=True)

    def remember(self, phase: Phase, examined: Examined) -> None:
        with self._lock:
            self._examined[self._key(phase)] = examined
            if len(self._examined) > _KEPT_ENGINES:
                del self._examined[next(iter(self._examined))]

    def examined(self, phase: Phase) -> Examined:
        key = self._key(phase)
        with self._lock:
            if key not in self._examined:
                self.remember(phase, self.examine(self._provider(phase), phase))
            return self._examined[key]

    def engine(self, phase: Phase) -> Engine:
        """Returns the engine of a phase, once its tasks prove unchanged."""
        examined = self.examined(phase)
        settings.refuse_other_tasks(self.fingerprints, examined.fingerprints)
        return examined.engine

    def admit(self, phase: Phase) -> None:
        """Records the tasks that a phase brings into the run."""
        examined = self.examined(phase)
        self.orders = self.orders | examined.orders
        self.fingerprints = task_fingerprints.joined(self.fingerprints, examined.fingerprints)
