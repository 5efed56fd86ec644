"""Builds the plan of a mixture from those of its members."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from textmix.converters.rows import is_loss_mask
from textmix.core import bridge, columns, seeds
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.core.plans import Plan, Schema, Step, select
from textmix.mixing import mixer
from textmix.preprocessors import roles
from textmix.providers import base, cached
from textmix.sources.passes import Reading

if TYPE_CHECKING:
    from textmix.providers.mixture import Mixture


def has_split(task: Any, reading: Reading) -> bool:
    if reading.use_cached and (known := cached.splits_of(task)) and reading.split in known:
        return True  # The source need not be reachable.
    return reading.split in task.splits


def selected(plan: Plan, keys: Collection[str]) -> Plan:
    found = [key for key in plan.schema.features("A mixture") if key in keys]
    return plan if len(found) == len(plan.schema.spec) else plan.then(select(plan.schema, found))


def _check_compatible(members: Sequence[Any]) -> None:
    first: dict[str, tuple[str, Any]] = {}
    for member in members:
        for key, feature in member.output_features.items():
            name, known = first.setdefault(key, (member.name, feature))
            for field in ("dtype", "rank", "aligned_with", "vocabulary"):
                own, other = getattr(feature, field), getattr(known, field)
                if own is not other and own != other:
                    raise TextmixError(
                        f"{key!r} has another {field} in {member.name!r} than in {name!r}: "
                        f"{own!r} and {other!r}. Give the tasks the same Feature."
                    )


def _full_mask(schema: Schema, key: str, leader: str, dtype: tf.DType) -> Step:
    """Returns the step that gives a task with no loss mask one of all ones."""

    def run(block: Block) -> Block:
        lengths = columns.lengths(block[leader])
        ones = columns.rows(np.ones(lengths.sum(), dtype.as_numpy_dtype), lengths)
        return block.with_features(block.features | {key: ones})

    return Step("mask", schema.with_spec(schema.spec | {key: tf.TensorSpec([None], dtype)}), run)


def _common_spec(key: str, plans: Mapping[str, Plan]) -> Any:
    specs = {name: plan.schema.spec.get(key) for name, plan in plans.items()}
    (first, common), *others = sorted(specs.items(), key=lambda pair: pair[1] is None)
    for name, spec in others:
        if spec is None:
            raise TextmixError(f"{first!r} gives {key!r}, but {name!r} does not. Give it to both.")
        if spec == common:
            continue
        known = common
        common = common.most_specific_common_supertype([spec]) if hasattr(spec, "shape") else None
        if common is None or common.shape.rank != spec.shape.rank:
            raise TextmixError(f"{key!r} is {known} in {first!r}, but {spec} in {name!r}.")
    return common


def _member_plan(mixture: "Mixture", member: Any, reading: Reading) -> Plan:
    keys = set(reading.keep or ())
    if hasattr(member, "tasks"):
        seed = seeds.derive(reading.seed, member.name)
        return selected(base.plan_for(member, dataclasses.replace(reading, seed=seed)), keys)
    if not base.is_overridden(mixture, "get_task_dataset"):
        return selected(base.plan_for(member, reading), keys)
    options: dict[str, Any] = base.arguments(reading) | {"trim_output_features": reading.trims}
    return base.adopted(mixture.get_task_dataset(member, keys, **options), member, reading)


def _agreed(plans: dict[str, Plan], features: roles.Features) -> Schema:
    """Gives the plans the same features, and returns their schema."""
    keys = sorted({key for plan in plans.values() for key in plan.schema.spec})
    for key in keys:
        if key in features and (leader := features[key].aligned_with) and is_loss_mask(key):
            for name, plan in plans.items():
                if key not in plan.schema.spec and leader in plan.schema.spec:
                    plans[name] = plan.then(
                        _full_mask(plan.schema, key, leader, features[key].dtype)
                    )
    known = {key: role for plan in plans.values() for key, role in plan.schema.roles.items()}
    return Schema({key: _common_spec(key, plans) for key in keys}, known)


def mixture_plan(
    mixture: "Mixture", rates: Mapping[int, Mapping[Any, float]], reading: Reading
) -> Plan:
    label, features = (
        f"Mixture {mixture.name!r}, split {reading.split!r}: ",
        mixture.output_features,
    )
    members = sorted({member for stage in rates.values() for member in stage}, key=lambda m: m.name)
    shares = np.array([[stage.get(member, 0.0) for member in members] for stage in rates.values()])
    shares /= shares.max(axis=1, keepdims=True)
    shares /= shares.sum(axis=1, keepdims=True)
    indices = reading.once("tasks", lambda: {task.name: i for i, task in enumerate(mixture.tasks)})
    keep, plans = {*(reading.keep or ()), *features}, {}
    for member, share in zip(members, shares.max(axis=0), strict=True):
        index = indices[getattr(member, "tasks", [member])[0].name]
        own = dataclasses.replace(reading, keep=keep, share=reading.share * share, index=index)
        plans[member.name] = _member_plan(mixture, member, own)
    try:
        _check_compatible(members)
        schema = _agreed(plans, features)
    except TextmixError as error:
        raise TextmixError(label + str(error)) from None
    names = tuple(indices)

    def locate(task: int, place: int) -> str:
        found = plans[names[task]].locate if names[task] in plans else None
        return f"task {names[task]!r}" + (f", {found(task, place)}" if found else "")

    summary = [mixture._rate_unit, mixture._stop_on_empty, list(rates), list(plans)]
    facts = {f"rates of {mixture.name}": lambda: [*summary, shares.round(12).tolist()]}
    plan = Plan(
        start=next(iter(plans.values())).open,
        schema=schema,
        label=label,
        locate=locate,
        share=reading.load,
        hazards=tuple(hazard for plan in plans.values() for hazard in plan.hazards),
        tasks=names,
        endless=reading.epochs is None,
        facts=facts | {key: fact for plan in plans.values() for key, fact in plan.facts.items()},
        sizes={key: size for plan in plans.values() for key, size in plan.sizes.items()},
    )
    if mixture._sample_fn:
        parts = [Plan(p.open, schema, hazards=p.hazards, tasks=names) for p in plans.values()]
        mixed = mixture._sample_fn(
            [bridge.as_dataset(part) for part in parts],
            shares[0].tolist(),
            reading.order_seed("sample", mixture.name) % 2**31,
        )
        own_plan = base.adopted(mixed, mixture, reading)
        return dataclasses.replace(own_plan, facts=plan.facts, label=label)
    schedule = mixer.Schedule(
        list(rates),
        shares,
        base.token_counter(plan, features) if mixture._rate_unit == "tokens" else None,
        reading.order_seed("mix", mixture.name) if reading.shuffle else None,
        reading.shard,
        mixture._stop_on_empty,
    )
    openers = [each.open for each in plans.values()]
    return dataclasses.replace(plan, start=mixer.mix(openers, schedule, reading.load))
