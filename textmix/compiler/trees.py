"""From a task or mixture to the tree that the schedule mixes, and the leaves that it reads."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from textmix import tfdata
from textmix.cache.read.splits import CacheVersion
from textmix.compiler import common_schema, queue_names, user_datasets
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.members import Member, own_mixing, stage_shares, summary_of
from textmix.compiler.resources import HostResources, TaskData
from textmix.compiler.run_changes import RunChanges
from textmix.compiler.task_leaves import TaskLeaf
from textmix.compiler.tasks import Outputs, Trimming
from textmix.compiler.version_changes import VersionedLeaf
from textmix.compiler.version_history import History
from textmix.core import providers
from textmix.core.errors import TextmixError, task_label
from textmix.core.shards import ShardInfo
from textmix.core.steps import Schema, Step
from textmix.core.streams import STATE_VERSION
from textmix.definitions import (
    MixtureDefinition,
    Provider,
    StageRates,
    TaskDefinition,
    Units,
    caps_of,
    label_of,
    tasks_of,
)
from textmix.engine.engine import Engine
from textmix.engine.layouts import RowLayout
from textmix.engine.leaves import Leaf, PlanLeaf
from textmix.fingerprints.tasks import Fingerprints
from textmix.migrations import nested_states
from textmix.migrations import orders as released_orders
from textmix.order import defaults
from textmix.order.orders import LaneOrder, Order
from textmix.readers.budgets import Budget
from textmix.readers.caps import Passes
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.schedule.tree import Node

_IMPLIES_UNITS_SINCE = 4  # In the runs of earlier state formats, no rate_unit means examples.


def _for_members(mixture: MixtureDefinition, outputs: Outputs) -> Outputs:
    keep = sorted({*(outputs.keep or ()), *mixture.output_features})
    return dataclasses.replace(outputs, keep=keep)


class Compiler:
    """Makes the leaves and plans of one call of `get_dataset`, or of one phase of a `Loader`.

    Args:
      arguments: The user's. The shard is the first lane that will be read.
      resources: What this host has opened and compiled.
      orders: The order of each leaf that has joined the run, by its name. Others are added.
      changes: Those of a `Loader`'s run.
    """

    def __init__(
        self,
        arguments: DatasetArguments,
        resources: HostResources | None = None,
        orders: dict[str, Order] | None = None,
        changes: RunChanges | None = None,
    ):
        self.arguments = arguments
        self.resources = resources or HostResources()
        self.orders = {} if orders is None else orders
        self.changes = changes
        # A task that joins a run later gets today's defaults.
        self._order_format = STATE_VERSION if self.orders else arguments.since_format

    def for_lane(self, lane: ShardInfo, order: Order | None = None) -> Compiler:
        """Returns the compiler for a user's dataset in one lane, whose `order` a state stores."""
        arguments = dataclasses.replace(self.arguments, shard=lane)
        if order is not None:
            arguments = dataclasses.replace(
                arguments, seed=order.seed, since_format=order.since_format
            )
        changes = self.changes
        if changes:
            changes = dataclasses.replace(changes, exclusions=None, steered={}, queues={})
        return Compiler(arguments, self.resources, changes=changes)

    def budget(self, share: float = 1.0) -> Budget:
        lanes = self.changes.host_lanes if self.changes else 1
        return Budget(share, lanes, self.resources.shared_pieces if lanes > 1 else None)

    def root(self, provider: Provider, share: float = 1.0) -> Member:
        """Returns a task or mixture as the top of a tree."""
        units = Units(are_implied=self.arguments.since_format >= _IMPLIES_UNITS_SINCE)
        if isinstance(provider, MixtureDefinition):
            units = provider._units(units)
        return Member(provider, self.arguments.seed, units, share)

    def stage_rates(self, mixture: MixtureDefinition, units: Units) -> StageRates:
        arguments = self.arguments
        stages = self.resources.stage_rates(mixture, arguments.split, arguments.use_cached, units)
        counted = dict(self.changes.counted.get(mixture.name, ())) if self.changes else {}
        if counted.keys() != stages.keys():
            return stages

        # A task is in only one of the two if it is empty in the version that the other counted.
        tasks = {task.name: task for task in tasks_of(mixture)}
        with_counts: StageRates = {}
        for point, rates in stages.items():
            members = tasks | {member.name: member for member in rates}
            if members.keys() - tasks.keys() != counted[point].keys() - tasks.keys():
                return stages
            with_counts[point] = {members[name]: rate for name, rate in counted[point].items()}
        return with_counts

    def _new_order(self, member: Member, buffer: int | None, reads_fields: bool = False) -> Order:
        arguments = self.arguments
        facts: dict[str, Any] = {
            "seed": member.seed,
            "shuffle": arguments.shuffle,
            "is_finite": arguments.num_epochs is not None,
            "is_seed_shared": self.changes is not None,
            "lanes": arguments.shard.num_shards,
            "share": member.share,
            "buffer": buffer,
        }
        if self._order_format < STATE_VERSION:
            is_cached = arguments.use_cached
            return released_orders.implied(self._order_format, is_cached=is_cached, **facts)
        task = member.provider
        has_token_files = isinstance(task, TaskDefinition) and task.source._gives_ids
        is_indexed = arguments.use_cached or has_token_files
        return defaults.choose(is_indexed=is_indexed, reads_fields=reads_fields, **facts)

    def _order(self, name: str, member: Member, buffer: int | None = None) -> Order:
        """Returns the order with which a leaf joined the run, whatever its share has become."""
        if name not in self.orders:
            if isinstance(member.provider, TaskDefinition):
                buffer = buffer or member.provider.shuffle_buffer_size
            self.orders[name] = self._new_order(member, buffer)
        return self.orders[name]

    def _passes(self, member: Member) -> Passes:
        limit = min(filter(None, [self.arguments.num_epochs, member.cap]), default=math.inf)
        cuts = self.changes.raised_caps.get(member.provider.name, ()) if self.changes else ()
        return Passes(limit, tuple(cuts))

    def _excluded(self, task: TaskDefinition) -> Exclusions | None:
        if self.changes and self.changes.exclusions is not None:
            return self.changes.exclusions.get(task.name)
        return None if task.exclude is None else self.resources.exclusions(task)

    def _task_leaf(
        self,
        name: str,
        member: Member,
        outputs: Outputs,
        has_reader: bool = False,
        buffer: int | None = None,
    ) -> Leaf:
        task = member.provider
        assert isinstance(task, TaskDefinition)
        arguments = self.arguments
        if arguments.shuffle and not (buffer or task.shuffle_buffer_size):
            raise TextmixError(
                f"{task_label(task.name, arguments.split)}it has shuffle_buffer_size=None, which "
                "forbids shuffle=True."
            )

        passes = self._passes(member)

        def leaf_of(version: CacheVersion | None, order: Order, last_epoch: int | None) -> TaskLeaf:
            return TaskLeaf(
                name,
                TaskData(task, arguments.split, arguments.use_cached, version, arguments.shard),
                outputs,
                order,
                last_epoch,
                self.budget(member.share),
                self.resources,
                excluded=self._excluded(task) if has_reader else None,
                partial_passes=None if passes.are_whole else passes,
                has_reader=has_reader,
                service=arguments.service,
            )

        is_new = name not in self.orders
        order = self._order(name, member, buffer)
        last_epoch = passes.last_epoch
        first = None
        if self.changes and arguments.use_cached:
            first = self.changes.first_versions.get(task.name, CacheVersion())
        if is_new and arguments.use_cached and leaf_of(first, order, last_epoch).reads_fields:
            order = self.orders[name] = self._new_order(member, order.buffer, reads_fields=True)

        if not (first and self.changes and task.name in self.changes.joins):
            return leaf_of(first, order, last_epoch)
        numberings = self.resources.numberings(task, arguments.split)
        history = History.of(numberings, first, self.changes.joins[task.name], name, task)
        return VersionedLeaf(leaf_of, history, order, last_epoch)

    def _dataset_leaf(self, name: str, member: Member, outputs: Outputs) -> Leaf:
        """Returns the leaf of a member that the schedule sees only as a stream of examples."""
        provider = member.provider
        order = self._order(name, member)
        passes = self._passes(member)
        last_epoch = passes.last_epoch
        if not passes.are_whole:
            raise TextmixError(
                f"{label_of(provider, self.arguments.split)}max_epochs={member.cap} needs the "
                "documents' ids, which its own get_dataset hides. Give a whole number."
            )

        def plan(lane: ShardInfo) -> Plan:
            compiler = self.for_lane(lane, order)
            arguments = dataclasses.replace(compiler.arguments, num_epochs=last_epoch)
            if member.parent and member.has_own_task_dataset:
                return user_datasets.of_get_task_dataset(
                    member.parent, provider, arguments, outputs
                )
            if providers.is_overridden(provider, "get_dataset"):
                return user_datasets.of_get_dataset(provider, arguments, outputs)
            return compiler.own_examples(provider, outputs, member.share)

        leaf = PlanLeaf(name, provider.name, plan, self.arguments.shard)
        leaf.is_finite = last_epoch is not None
        leaf.last_epoch = last_epoch
        leaf.holds_schedule = own_mixing(provider) not in (None, "a sample_fn")
        return leaf

    def leaf(self, name: str, member: Member, outputs: Outputs, has_reader: bool) -> Leaf:
        provider = member.provider
        is_users = providers.is_overridden(provider, "get_dataset") or member.has_own_task_dataset
        if isinstance(provider, TaskDefinition) and not is_users:
            return self._task_leaf(name, member, outputs, has_reader)
        return self._dataset_leaf(name, member, outputs)

    def examples(self, provider: Provider, outputs: Outputs) -> Plan:
        """Returns the plan of a provider's examples, through a subclass's own `get_dataset`."""
        if providers.is_overridden(provider, "get_dataset"):
            return user_datasets.of_get_dataset(provider, self.arguments, outputs)
        return self.own_examples(provider, outputs)

    def own_examples(
        self, provider: Provider, outputs: Outputs, share: float = 1.0, buffer: int | None = None
    ) -> Plan:
        """Like `examples`, for the `get_dataset` of `Task` or `Mixture` itself.

        `buffer` replaces a task's `shuffle_buffer_size`.
        """
        member = self.root(provider, share)
        if not isinstance(provider, MixtureDefinition):
            leaf = self._task_leaf(provider.name, member, outputs, buffer=buffer)
            return leaf.examples(self.arguments.shard)
        if provider._samples_itself:
            return self._sampled(member, provider, _for_members(provider, outputs))

        tree = MixtureTree(self, provider, outputs, share=share, in_place=True)
        return self.plan(tree.engine(RowLayout(tree.schema)), share)

    def plan(self, engine: Engine, share: float = 1.0, batch_size: int | None = None) -> Plan:
        """Returns the plan of an engine's rows, of which each step takes `batch_size`."""
        if self.arguments.is_preview:
            batch_size = sys.maxsize
        plan = engine.plan(self.arguments.shard, self.budget(share).load, batch_size)
        return dataclasses.replace(plan, start=nested_states.accepting(plan.start, engine))

    def _sampled(self, whole: Member, mixture: MixtureDefinition, outputs: Outputs) -> Plan:
        """Returns the plan of a mixture whose `sample_fn` mixes its members' datasets."""
        stages = self.stage_rates(mixture, whole.units)
        members = sorted(stages[0], key=lambda member: member.name)
        (shares,) = stage_shares([stages[0]], members)
        leaves = [
            self.leaf(member.name, whole.child(member, share, mixture._caps), outputs, False)
            for member, share in zip(members, shares, strict=True)
        ]

        label = label_of(mixture, self.arguments.split)
        schema, steps = _common_schema(mixture, members, leaves, outputs, label)
        datasets = []
        for leaf in leaves:
            plan = leaf.examples(self.arguments.shard).sealed().then(*steps[leaf.name])
            part = Plan(plan.open, schema, nondeterminism=plan.nondeterminism, tasks=plan.tasks)
            datasets.append(tfdata.bridge.as_dataset(part))

        lane = LaneOrder(self._new_order(whole, None), "", self.arguments.shard)
        seed = lane.seed("sample", mixture.name) % 2**31
        mixed = mixture._sample_fn(datasets, shares.tolist(), seed)

        def fingerprints() -> Fingerprints:
            own = Fingerprints(mixtures={mixture.name: summary_of(mixture, stages, whole.units)})
            return Fingerprints.of_all([*(leaf.fingerprints() for leaf in reversed(leaves)), own])

        plan = user_datasets.plan_of(mixed, mixture, self.arguments)
        return dataclasses.replace(plan, fingerprints=fingerprints, label=label)


def _common_schema(
    mixture: MixtureDefinition,
    members: Sequence[Provider],
    leaves: Sequence[Leaf],
    outputs: Outputs,
    label: str,
) -> tuple[Schema, dict[str, list[Step]]]:
    """Returns the schema of a mixture's examples, and the steps that bring each leaf to it."""
    schemas = {leaf.name: leaf.schema for leaf in leaves}
    try:
        common_schema.check_compatible(members)
        return common_schema.agree(schemas, mixture.output_features, outputs.keep or ())
    except TextmixError as error:
        raise TextmixError(label + str(error)) from None


class MixtureTree:
    """The tree of a task or mixture. Making it checks every task, and reads almost no data.

    Args:
      gives_whole: Says of a task whether rows split its long examples, so that it must not trim.
      share: The part of its lane's work that the whole tree does.
      in_place: Whether to mix the provider's members even if a subclass has its own `get_dataset`.

    Attributes:
      schema: That of the examples that the schedule gets.
    """

    def __init__(
        self,
        compiler: Compiler,
        provider: Provider,
        outputs: Outputs,
        gives_whole: Callable[[Provider], bool] = lambda task: False,
        share: float = 1.0,
        in_place: bool = False,
    ):
        self.provider = provider
        self.label = label_of(provider, compiler.arguments.split)
        self._compiler = compiler
        self._outputs = outputs
        self._gives_whole = gives_whole
        self._caps = caps_of(provider)
        self._leaves: list[Leaf] = []
        self._leaf_providers: list[Provider] = []
        self._mixtures: dict[str, dict[str, Any]] = {}
        self._queues: dict[str, list[int]] = {}  # Those of each provider, by its name.

        whole = compiler.root(provider, share)
        if isinstance(provider, MixtureDefinition) and (in_place or not own_mixing(provider)):
            self._outputs = _for_members(provider, outputs)
            steered = compiler.changes.steered if compiler.changes else {}
            self.root = self._mixture(whole, provider, steered)
            self.schema, self._steps = _common_schema(
                provider, self._leaf_providers, self._leaves, self._outputs, self.label
            )
        else:
            self._leaf(whole)
            self.root = Node.of_one_task(provider.name)
            self.schema = self._leaves[0].schema
            self._steps = {provider.name: []}

    def _leaf(self, member: Member) -> Node:
        provider = member.provider
        queues = self._queues.setdefault(provider.name, [])
        if queues and member.cap:  # A second queue would give each example again.
            return Node(provider.name, queues[0])
        name = queue_names.default_name(provider.name, len(queues))
        if changes := self._compiler.changes:
            name = changes.queues.get(member.place, name)

        outputs = self._outputs
        if all(map(self._gives_whole, tasks_of(provider))):
            outputs = dataclasses.replace(outputs, trimming=Trimming.NONE)

        queues.append(len(self._leaves))
        self._leaves.append(self._compiler.leaf(name, member, outputs, has_reader=True))
        self._leaf_providers.append(provider)
        return Node(provider.name, queues[-1])

    def _node(self, member: Member) -> Node:
        provider = member.provider
        if isinstance(provider, MixtureDefinition) and not own_mixing(provider):
            return self._mixture(member, provider, {})
        return self._leaf(member)

    def _mixture(
        self, whole: Member, mixture: MixtureDefinition, steered: Mapping[Provider, float]
    ) -> Node:
        stages = self._compiler.stage_rates(mixture, whole.units)
        self._mixtures.setdefault(mixture.name, summary_of(mixture, stages, whole.units))
        direct = {member for rates in stages.values() for member in rates}
        members = sorted(direct, key=lambda member: member.name)
        shares = stage_shares(list(stages.values()), members).max(axis=0)
        nodes = [
            self._node(whole.child(member, share, self._caps))
            for member, share in zip(members, shares, strict=True)
        ]

        for task in sorted(steered.keys() - direct, key=lambda task: task.name):
            if task.name in self._queues:
                nodes.append(Node(task.name, self._queues[task.name][0]))
            else:
                share = steered[task] / sum(steered.values())
                nodes.append(self._leaf(whole.child(task, share, self._caps)))

        return Node(
            mixture.name,
            members=tuple(sorted(nodes, key=lambda node: node.name)),
            stages=dict(self._mixtures[mixture.name]["stages"]),
            unit=whole.units.unit,
            stops_on_empty=mixture._stop_on_empty,
            counts_steps=mixture._stage_unit == "steps",
        )

    def engine(
        self,
        layout: RowLayout,
        before: Sequence[Step] = (),
        after: Sequence[Step] = (),
        drops_lossless: bool = False,
    ) -> Engine:
        """Returns the engine of some rows, with a converter's steps before them and after."""
        counted = [
            key
            for key, feature in self.provider.output_features.items()
            if key in layout.examples.spec and feature.rank and not feature.aligned_with
        ]
        tasks = [task.name for task in tasks_of(self.provider)]
        tasks += [leaf.task for leaf in self._leaves]
        own_mixings = map(own_mixing, self._leaf_providers)
        return Engine(
            self.root,
            self._leaves,
            layout,
            layout.fit(counted, drops_lossless),
            before=[[*self._steps[leaf.name], *before] for leaf in self._leaves],
            after=after,
            tasks=tuple(dict.fromkeys(tasks)),
            mixtures=self._mixtures,
            label=self.label,
            untraceable=next(filter(None, own_mixings), None),
        )
