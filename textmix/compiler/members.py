"""From a task or mixture to the tree that the schedule mixes, and the tasks at its leaves."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from textmix import tfdata
from textmix.cache.read import splits as cached
from textmix.compiler import common_schema, provider_plan
from textmix.compiler import tasks as task_plan
from textmix.compiler.tasks import TaskPlan
from textmix.core import providers, seeds
from textmix.core.errors import TextmixError
from textmix.core.shards import ShardInfo
from textmix.core.steps import Schema, Step
from textmix.engine.engine import Feed, Purpose, Recipe
from textmix.engine.layouts import RowLayout
from textmix.readers import indexed
from textmix.readers.exclusions import Exclusions
from textmix.readers.indexed import IndexedReader
from textmix.readers.plans import Plan
from textmix.readers.reader import Fit, Reader
from textmix.readers.requests import ReadRequest
from textmix.readers.streamed import StreamedReader
from textmix.schedule.tree import Node

Orders = dict[str, dict[str, Any]]  # By leaf: the `seed`, and the fields of its `Order`.


def has_split(task: Any, request: ReadRequest) -> bool:
    if request.use_cached and request.split in cached.splits_of(task):
        return True  # The source need not be reachable.
    return request.split in task.splits


def tasks_of(provider: Any) -> list[Any]:
    return getattr(provider, "tasks", [provider])


def is_mixture(provider: Any) -> bool:
    return hasattr(provider, "tasks")


def _own_mixing(provider: Any) -> str | None:
    """Returns what mixes a provider's tasks in place of the schedule, if anything does."""
    if not is_mixture(provider):
        return None
    if providers.is_overridden(provider, "get_dataset"):
        return f"the get_dataset of {provider.name!r}"
    return "a sample_fn" if provider._samples_itself else None


def _shares(stages: Sequence[Mapping[Any, float]], members: Sequence[Any]) -> np.ndarray:
    shares = np.array([[stage.get(member, 0.0) for member in members] for stage in stages])
    shares /= shares.max(axis=1, keepdims=True)
    return shares / shares.sum(axis=1, keepdims=True)


def _summary(mixture: Any, stages: Mapping[int, Mapping[Any, float]]) -> dict[str, Any]:
    """Returns what a state records of a mixture."""
    summary = {
        "unit": mixture._rate_unit,
        "stop_on_empty": mixture._stop_on_empty,
        "stages": [
            [point, {member.name: rate for member, rate in rates.items()}]
            for point, rates in stages.items()
        ],
    }
    return summary | {"max_epochs": mixture._caps} if mixture._caps else summary


def _member_plan(mixture: Any, member: Any, request: ReadRequest) -> TaskPlan:
    """Returns the plan of a member of a mixture. With no mixture, it is read alone."""
    if is_mixture(member):
        return TaskPlan(provider_plan.plan_for(member, request))
    if mixture and providers.is_overridden(mixture, "get_task_dataset"):
        options = provider_plan.arguments(request) | {"trim_output_features": request.wanted.trims}
        dataset = mixture.get_task_dataset(member, set(request.wanted.keep or ()), **options)
        return TaskPlan(provider_plan.plan_from_dataset(dataset, member, request))
    if providers.is_overridden(member, "get_dataset") or not hasattr(member, "preprocessors"):
        return TaskPlan(provider_plan.plan_for(member, request))
    return task_plan.build(member, request)


def _for_members(mixture: Any, request: ReadRequest) -> ReadRequest:
    return request.wanting(keep=sorted({*(request.wanted.keep or ()), *mixture.output_features}))


def _member_request(
    member: Any, request: ReadRequest, share: float, caps: Mapping[str, int]
) -> ReadRequest:
    if is_mixture(member):
        request = dataclasses.replace(request, seed=seeds.derive(request.seed, member.name))
    elif member.name in caps:
        cap = min(caps[member.name], request.max_epochs or caps[member.name])
        request = dataclasses.replace(request, max_epochs=cap)
    return dataclasses.replace(request, share=request.share * float(share))


@dataclasses.dataclass
class Leaf:
    """A task, or a mixture that mixes on its own, as one queue reads it.

    Attributes:
      name: What a state calls it.
      provider, request: What it reads, and how.
      make: Gives its plan for a request.
      excluded: The documents that its reader passes over.
      steps: What brings its examples to the mixture's schema.
    """

    name: str
    provider: Any
    request: ReadRequest
    make: Callable[[ReadRequest], TaskPlan]
    excluded: Exclusions | None = None
    steps: Sequence[Step] = ()

    @functools.cached_property
    def built(self) -> TaskPlan:
        """Its plan for the first lane. Those of other lanes differ only in the source."""
        return self.make(self.request)

    def _built_for(self, shard: ShardInfo, purpose: Purpose) -> Any:
        request = dataclasses.replace(self.request, shard=shard)
        if purpose is not Purpose.FILL and self.built.index:
            request = request.wanting(lengths_only=True)
        if purpose is Purpose.TRACE and self.built.has_ids:
            request = request.wanting(ids=self.provider.id_field)
        return self.built if request == self.request else self.make(request)

    @functools.cached_property
    def _traced(self) -> Plan:
        return self._built_for(self.request.shard, Purpose.TRACE).plan

    def _locate(self, place: int) -> Any:
        return self._traced.locate(self.request.index, place) if self._traced.locate else None

    def feed(self, task: int, steps: Sequence[Step], layout: RowLayout, fit: Fit) -> Feed:
        """Returns its feed, with some further steps before the rows."""
        steps = [*self.steps, *steps]
        lays_all_out = layout.lays_out and not layout.handed_on
        edits = indexed.edits_of(steps) if self.built.index and lays_all_out else None

        excluded = self.excluded if self.built.has_ids else None

        def reader(shard: ShardInfo, purpose: Purpose) -> Reader:
            built = functools.partial(self._built_for, shard, purpose)
            if edits is None:
                return StreamedReader(lambda: built().plan, steps, fit, excluded)
            return IndexedReader(lambda: built().index, edits, fit, excluded)

        return Feed(
            self.name,
            task,
            reader,
            locate=self._locate,
            size=functools.cache(self.built.size),
            is_stored=self.built.is_stored,
            is_finite=self.request.last_epoch is not None,
            last_epoch=self.request.last_epoch,
            is_revised=self.built.is_revised,
            has_ids=self.built.has_ids,
            holds_schedule=_own_mixing(self.provider) not in (None, "a sample_fn"),
        )


class Members:
    """The tree of a task or mixture. Making it checks every task, and reads almost no data.

    Args:
      provider: The task or mixture.
      request: For the first lane that will be read.
      gives_whole: Says of a task whether rows split its long examples, so that it must not trim.
      orders: What fixed the order of each leaf when it joined a run. Other leaves are added.
      steered: Rates that replace the mixture's. Their tasks become members of the root.
      exclusions: The list of each task that has one, in place of the task's own.
      in_place: Whether to mix the provider's members even if a subclass has its own `get_dataset`.

    Attributes:
      schema: That of the examples, after each leaf's `steps`.
    """

    def __init__(
        self,
        provider: Any,
        request: ReadRequest,
        gives_whole: Callable[[Any], bool] = lambda task: False,
        orders: Orders | None = None,
        steered: Mapping[Any, float] | None = None,
        exclusions: Mapping[str, Exclusions] | None = None,
        in_place: bool = False,
    ):
        self.provider = provider
        self.leaves: list[Leaf] = []
        self._gives_whole = gives_whole
        self._exclusions = exclusions
        self._orders = {} if orders is None else orders
        self._caps: Mapping[str, int] = getattr(provider, "_caps", {})
        self._mixtures: dict[str, Any] = {}
        self._queues: dict[str, list[int]] = {}  # Those of each provider, by its name.
        self._tasks = {task.name: index for index, task in enumerate(tasks_of(provider))}

        kind = "Mixture" if is_mixture(provider) else "Task"
        self.label = f"{kind} {provider.name!r}, split {request.split!r}: "
        if is_mixture(provider) and (in_place or not _own_mixing(provider)):
            request = _for_members(provider, request)
            self.root = self._mixture(provider, request, steered or {})
            self.schema = _agree(provider, self.leaves, request, self.label)
        else:
            self._leaf(None, provider, request)
            self.root = Node.of_one_task(provider.name)
            self.schema = self.leaves[0].built.plan.schema

    def _ordered(self, name: str, provider: Any, request: ReadRequest) -> ReadRequest:
        """Returns the request that keeps a task's order, whatever its share has become."""
        own = {
            "seed": request.seed,
            "share": request.share,
            "buffer": getattr(provider, "shuffle_buffer_size", None),
            "version": request.order.version,
        }
        order = dict(self._orders.setdefault(name, own))
        if order["version"] != request.order.version:  # It may cut the files otherwise.
            request = request.hosted(memo=request.once(("order", order["version"]), dict))
        return dataclasses.replace(request, seed=order.pop("seed")).ordered(**order)

    def _excluded(self, provider: Any, request: ReadRequest) -> Exclusions | None:
        if self._exclusions is not None:
            return self._exclusions.get(provider.name)
        if getattr(provider, "exclude", None) is None:
            return None
        return request.once((provider, "exclusions"), provider._exclusions)

    def _leaf(self, mixture: Any, provider: Any, request: ReadRequest) -> Node:
        queues = self._queues.setdefault(provider.name, [])
        if queues and request.max_epochs:  # A second queue would give each example again.
            return Node(provider.name, queues[0])
        name = f"{provider.name} ({len(queues) + 1})" if queues else provider.name

        request = self._ordered(name, provider, request)
        if is_mixture(provider):  # Its own members have their own shares.
            request = request.ordered(share=None)
        index = self._tasks.setdefault(provider.name, len(self._tasks))
        request = dataclasses.replace(request, index=index)
        if all(map(self._gives_whole, tasks_of(provider))):
            request = request.wanting(trims=False, keep_overlong=True)

        excluded = self._excluded(provider, request)
        if hasattr(provider, "exclude"):
            request = request.wanting(excludes=False, ids=excluded and provider.id_field)

        queues.append(len(self.leaves))
        make = functools.partial(_member_plan, mixture, provider)
        self.leaves.append(Leaf(name, provider, request, make, excluded))
        return Node(provider.name, queues[-1])

    def _mixture(self, mixture: Any, request: ReadRequest, steered: Mapping[Any, float]) -> Node:
        stages = mixture._stage_rates(request)
        self._mixtures.setdefault(mixture.name, _summary(mixture, stages))
        direct = {member for rates in stages.values() for member in rates}
        members = sorted(direct, key=lambda member: member.name)

        nodes = []
        for member, share in zip(
            members, _shares([*stages.values()], members).max(axis=0), strict=True
        ):
            own = _member_request(member, request, share, self._caps)
            if is_mixture(member) and not _own_mixing(member):
                nodes.append(self._mixture(member, own, {}))
            else:
                nodes.append(self._leaf(mixture, member, own))

        for task in sorted(steered.keys() - direct, key=lambda task: task.name):
            if task.name in self._queues:
                nodes.append(Node(task.name, self._queues[task.name][0]))
            else:
                share = steered[task] / sum(steered.values())
                own = _member_request(task, request, share, self._caps)
                nodes.append(self._leaf(mixture, task, own))

        return Node(
            mixture.name,
            members=tuple(sorted(nodes, key=lambda node: node.name)),
            stages=dict(self._mixtures[mixture.name]["stages"]),
            unit=mixture._rate_unit,
            stops_on_empty=mixture._stop_on_empty,
        )

    def recipe(
        self,
        layout: RowLayout,
        before: Sequence[Step] = (),
        after: Sequence[Step] = (),
        drops_lossless: bool = False,
    ) -> Recipe:
        """Returns the recipe of some rows, with a converter's steps before them and after."""
        features = self.provider.output_features
        counted = [
            key
            for key, feature in features.items()
            if key in layout.examples.spec and feature.rank and not feature.aligned_with
        ]
        fit = layout.fit(counted, drops_lossless)

        fingerprints = {
            f"rates of {name}": _constant(each) for name, each in self._mixtures.items()
        }
        for leaf in reversed(self.leaves):
            fingerprints |= leaf.built.plan.fingerprints
        reasons = [reason for leaf in self.leaves for reason in leaf.built.plan.nondeterminism]
        reasons += [
            f"{self.label}step {step.name!r} {step.nondeterminism}"
            for step in (*before, *after)
            if step.nondeterminism
        ]
        hiding = [_own_mixing(leaf.provider) for leaf in self.leaves]
        return Recipe(
            self.root,
            [leaf.feed(leaf.request.index, before, layout, fit) for leaf in self.leaves],
            layout,
            after,
            tuple(self._tasks),
            self.label,
            next(filter(None, hiding), None),
            tuple(reasons),
            fingerprints,
        )


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _agree(mixture: Any, leaves: Sequence[Leaf], request: ReadRequest, label: str) -> Schema:
    """Gives each leaf the steps after which all have one schema, and returns that."""
    schemas = {leaf.name: leaf.built.plan.schema for leaf in leaves}
    try:
        common_schema.check_compatible([leaf.provider for leaf in leaves])
        schema, steps = common_schema.agree(
            schemas, mixture.output_features, request.wanted.keep or ()
        )
    except TextmixError as error:
        raise TextmixError(label + str(error)) from None
    for leaf in leaves:
        leaf.steps = steps[leaf.name]
    return schema


def _sampled_plan(mixture: Any, request: ReadRequest) -> Plan:
    """Returns the plan of a mixture whose `sample_fn` mixes its members' datasets."""
    stages = mixture._stage_rates(request)
    members = sorted(stages[0], key=lambda member: member.name)
    (shares,) = _shares([stages[0]], members)
    for_members = _for_members(mixture, request)
    leaves = []
    for index, (member, share) in enumerate(zip(members, shares, strict=True)):
        own = _member_request(member, for_members, share, mixture._caps)
        make = functools.partial(_member_plan, mixture, member)
        leaves.append(Leaf(member.name, member, dataclasses.replace(own, index=index), make))

    label = f"Mixture {mixture.name!r}, split {request.split!r}: "
    schema = _agree(mixture, leaves, for_members, label)
    fingerprints = {f"rates of {mixture.name}": _constant(_summary(mixture, stages))}
    datasets = []
    for leaf in leaves:
        plan = provider_plan.sealed(leaf.built.plan).then(*leaf.steps)
        fingerprints = {**plan.fingerprints, **fingerprints}
        tasks = plan.tasks if is_mixture(leaf.provider) else tuple(m.name for m in members)
        part = Plan(plan.open, schema, nondeterminism=plan.nondeterminism, tasks=tasks)
        datasets.append(tfdata.bridge.as_dataset(part))

    seed = request.order_seed("sample", mixture.name) % 2**31
    mixed = mixture._sample_fn(datasets, shares.tolist(), seed)
    plan = provider_plan.plan_from_dataset(mixed, mixture, request)
    return dataclasses.replace(plan, fingerprints=fingerprints, label=label)


def mixed_plan(mixture: Any, request: ReadRequest) -> Plan:
    """Returns the plan of a mixture's examples, each whole."""
    if mixture._samples_itself:
        return _sampled_plan(mixture, request)
    members = Members(mixture, request, in_place=True)
    return members.recipe(RowLayout(members.schema)).plan(request.shard, request.load)
