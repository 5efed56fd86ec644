"""A run is what no change touches: the loader's fixed arguments, and each task's order."""

from __future__ import annotations

import dataclasses
import json
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from textmix import files
from textmix.compiler import rows
from textmix.compiler.members import Orders, is_mixture, tasks_of
from textmix.converters import padding
from textmix.converters.base import FeatureConverter
from textmix.core import providers, streams
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.engine.engine import Recipe
from textmix.loader import settings
from textmix.loader.lists import Lists
from textmix.loader.log import Phase
from textmix.readers.requests import Pin, ReadRequest
from textmix.registry.mixture import Mixture

_KEPT_RECIPES = 8
_OF_MIXTURES = "rates of "


def as_json(value: Any) -> Any:
    """Returns a value as it would come back from a file."""
    return json.loads(json.dumps(value, default=int))


class Examined(NamedTuple):
    """A recipe that a loader can read, with what a state records of it."""

    recipe: Recipe
    orders: Orders
    fingerprints: dict[str, Any]
    mixtures: dict[str, Any]


@dataclasses.dataclass(eq=False)
class Run:
    """Gives the recipe of any phase.

    Attributes:
      provider, converter: As the loader was given them.
      request: Its other arguments. The shard is this host's.
      lanes: The number of lanes of the whole run.
      lists: Those of excluded documents.
      inherited: The defaults that a migrated state brought along, if any.
      orders: What fixes the order of each task that has joined the run.
      fingerprints: Those of the data, steps and features of these tasks.
      listed: Their files, as they were first listed.
      declared: The mixture and the shapes that the loader was made with, as a change of a log.
    """

    provider: Any
    converter: FeatureConverter | None
    request: ReadRequest
    lanes: int
    lists: Lists
    inherited: Mapping[str, Any] | None = None
    orders: Orders = dataclasses.field(default_factory=dict)
    fingerprints: dict[str, Any] = dataclasses.field(default_factory=dict)
    listed: files.Listed = dataclasses.field(default_factory=dict)
    declared: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self._examined: dict[str, Examined] = {}
        self._lock = threading.RLock()

        # A host schedules every lane that overlaps its rows.
        host = self.request.shard
        first = host.index * self.lanes // host.num_shards
        self.own_lanes = range(first, -(-(host.index + 1) * self.lanes // host.num_shards))

        inherited = self.inherited or {}
        bos_id = inherited.get("bos_id", rows.default_bos_id(self.provider))
        converter = settings.of_converter(self.converter, bos_id, inherited.get("overflow"))
        self.settings = as_json(
            {
                "split": self.request.split,
                "shuffle": bool(self.request.shuffle),
                "seed": self.request.seed,
                "num_epochs": self.request.epochs,
                "lanes": self.lanes,
                "use_cached": bool(self.request.use_cached),
                "feature_converter": converter,
                "inherited": self.inherited,
            }
        )

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(task.name for task in tasks_of(self.provider))

    def own_rows(self, phase: Phase) -> range:
        """Returns this host's rows of a global batch."""
        host = self.request.shard
        count = phase.batch_size // host.num_shards
        return range(host.index * count, (host.index + 1) * count)

    def lane_rows(self, phase: Phase) -> int:
        """Returns how many rows of a global batch each lane fills."""
        return phase.batch_size // self.lanes

    def _task(self, name: str) -> Any:
        own = {task.name: task for task in tasks_of(self.provider)}
        if name not in own and name not in providers.TASKS:
            raise TextmixError(
                f"An earlier part of this run read the task {name!r}. Register it again to make "
                "those batches."
            )
        return own.get(name) or providers.TASKS[name]

    def _rebuilt(self, name: str, mixtures: Mapping[str, Any]) -> Any:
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
        mixture._caps = described.get("max_epochs", {})
        stages = {
            point: {members[member]: rate for member, rate in rates.items()}
            for point, rates in described["stages"]
        }
        return mixture._with_rates(stages)

    def _provider(self, phase: Phase) -> Any:
        defined = {"name": phase.name, "mixtures": phase.mixtures}
        if phase.name != self.provider.name or settings.mixture_differences(defined, self.declared):
            return self._rebuilt(phase.name, phase.mixtures)
        return self.provider

    def pins(self, phase: Phase) -> dict[str, list[Pin]] | None:
        """Returns the versions that the cache of each task in the run has had, up to a phase."""
        if not self.request.use_cached:
            return None
        kinds = ("version of ", "data of ")
        names = {key.partition(" of ")[2] for key in self.fingerprints if key.startswith(kinds)}
        pins = {}
        for name in names:
            first = Pin(*(self.fingerprints.get(kind + name) for kind in kinds))
            pins[name] = [first, *(Pin(*joined) for joined in phase.joins.get(name, ()))]
        return pins

    def order_version(self, task: str) -> int:
        return self.orders.get(task, {}).get("version", self.request.order.version)

    def assembled(self, provider: Any, phase: Phase, orders: Orders) -> Recipe:
        """Returns the recipe of a provider in a phase, and adds the orders of its new tasks."""
        version = self.request.order.version
        # Steps are recorded for some lengths, and data is cut and sampled for some lanes.
        memo_key = json.dumps([phase.sequence_length, self.lanes, version, bool(self.inherited)])
        memo: dict[Any, Any] = self.request.once(memo_key, dict)
        request = dataclasses.replace(
            self.request.hosted(lanes=len(self.own_lanes), memo=memo),
            shard=ShardInfo(self.own_lanes[0], self.lanes),
            sequence_length=phase.sequence_length,
            caches=self.pins(phase),
        )

        rates = phase.rates if phase.rates and is_mixture(provider) else {}
        with streams.order_version(version), files.pinned(self.listed):
            return rows.recipe_of(
                provider,
                request,
                self.converter,
                settles=not self.inherited,
                orders=orders,
                steered={self._task(name): rate for name, rate in rates.items()},
                exclusions=self.lists.of_tasks(phase.exclude),
            )

    def examine(self, provider: Any, phase: Phase) -> Examined:
        """Checks that some rows can be read and resumed."""
        orders = dict(self.orders)
        recipe = self.assembled(provider, phase, orders)
        if recipe.nondeterminism:
            raise TextmixError(f"A Loader could not resume this run. {recipe.nondeterminism[0]}")
        padding.check_fixed(recipe.schema)

        with files.pinned(self.listed):
            made = as_json({key: make() for key, make in recipe.fingerprints.items()})
        of_mixtures = [key for key in made if key.startswith(_OF_MIXTURES)]
        mixtures = {key.removeprefix(_OF_MIXTURES): made.pop(key) for key in of_mixtures}
        return Examined(recipe, orders, made, mixtures)

    @staticmethod
    def _key(phase: Phase) -> str:
        """Returns what tells a phase's recipe from others. New rates count if they add a task."""
        stages = phase.mixtures.get(phase.name, {}).get("stages", ())
        members = {member for _, rates in stages for member in rates}
        added = sorted((phase.rates or {}).keys() - members) if stages else []
        parts = [
            phase.name,
            phase.mixtures,
            phase.sequence_length,
            phase.exclude,
            phase.joins,
            added,
        ]
        return json.dumps(parts, sort_keys=True)

    def remember(self, phase: Phase, examined: Examined) -> None:
        with self._lock:
            self._examined[self._key(phase)] = examined
            if len(self._examined) > _KEPT_RECIPES:
                del self._examined[next(iter(self._examined))]

    def examined(self, phase: Phase) -> Examined:
        key = self._key(phase)
        with self._lock:
            if key not in self._examined:
                self.remember(phase, self.examine(self._provider(phase), phase))
            return self._examined[key]

    def recipe(self, phase: Phase) -> Recipe:
        """Returns the recipe of a phase, once its tasks prove unchanged."""
        examined = self.examined(phase)
        settings.refuse(settings.task_differences(self.fingerprints, examined.fingerprints))
        return examined.recipe

    def admit(self, phase: Phase) -> None:
        """Records the tasks that a phase brings into the run."""
        examined = self.examined(phase)
        self.orders = self.orders | examined.orders
        self.fingerprints = self.fingerprints | examined.fingerprints
