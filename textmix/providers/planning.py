"""Builds the plan of one task: source or cache, preprocessors, checks and trimming."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from textmix.core import fingerprints, seeds, trimming
from textmix.core.errors import Barren, TextmixError
from textmix.core.plans import Plan, describe, select
from textmix.core.shards import WHOLE
from textmix.core.streams import State, Stream
from textmix.preprocessors import eos, fields, roles
from textmix.providers import base, cached, checks, identity, service, statistics
from textmix.providers.pipeline import Pipeline, Preprocessor, unwrapped
from textmix.sources.passes import Reading

if TYPE_CHECKING:
    from textmix.providers.task import Task


def _origin(task: "Task", reading: Reading) -> tuple[Pipeline, Any, Any]:
    """Returns where the examples come from, with what gives their identity and their number."""
    if reading.use_cached:
        split = reading.once((task, "cache"), lambda: cached.open_split(task, reading.split))
        return split.pipeline(task, reading), split.identity, lambda: split.stats["examples"]
    if task.requires_caching:
        raise TextmixError("it may only be read from its cache. Pass use_cached=True.")
    return (
        Pipeline.of(task.source._pass, reading),
        functools.partial(identity.glimpse, task.source, reading.split),
        functools.partial(statistics.rough_examples, task.source, reading.split),
    )


def _finished(pipeline: Pipeline, task: "Task", reading: Reading) -> Pipeline:
    features = task.output_features
    pipeline = pipeline.with_roles(features)
    pipeline = pipeline.then(*roles.settle_ranks(pipeline.schema, features))
    checks.check_outputs(pipeline, features)
    if reading.keep is not None:
        keys = [key for key in pipeline.schema.spec if key in features or key in reading.keep]
        pipeline = pipeline.then(select(pipeline.schema, keys))
    pipeline = pipeline.then(*checks.eos_warning(pipeline, features, reading))
    given = (reading.sequence_length or {}) if reading.trims else {}
    lengths = {k: n for k, n in given.items() if k in features and k in pipeline.schema.spec}
    return pipeline.then(trimming.trim_step(pipeline.schema, lengths)) if lengths else pipeline


def _never_empty(plan: Plan, task: "Task", reading: Reading) -> Plan:
    """Lets a shard that got no example of a tiny task repeat the whole task."""
    seed = seeds.derive(reading.seed, reading.shard.index, "whole")

    def stream(state: State) -> Stream:
        whole, within = state or (False, None)
        if not whole:
            try:
                yield from ((block, [False, after]) for block, after in plan.open(within))
            except Barren:
                within = None
        other = task_plan(task, dataclasses.replace(reading, shard=WHOLE, seed=seed))
        yield from ((block, [True, after]) for block, after in other.open(within))

    return dataclasses.replace(plan, start=stream, steps=())


def _untrimmed(step: Preprocessor) -> Preprocessor:
    if unwrapped(step.function) is not eos.append_eos_after_trim:
        return step
    function: Callable[..., Any] = step.function
    return Preprocessor(step.index, functools.partial(function, sequence_length=None))


def _build(task: "Task", reading: Reading) -> Plan:
    features, lengths = task.output_features, reading.sequence_length
    if fields.apply_feature_converter not in map(unwrapped, task.preprocessors):
        checks.check_lengths(features, lengths)  # A converter checks the names that it reads.
    if reading.shuffle and not reading.buffer:
        raise TextmixError("it has shuffle_buffer_size=None, which forbids shuffle=True.")
    steps = [] if reading.use_cached else task._steps(True, None)
    steps += task._steps(False, lengths)
    steps = list(map(_untrimmed, steps)) if reading.whole else steps
    if reading.service:
        return _finished(service.pipeline(task, steps, reading), task, reading).plan(reading)
    pipeline, data, size = _origin(task, reading)
    for step in steps:
        pipeline = pipeline.apply(step, reading)
    plan = _finished(pipeline, task, reading).plan(reading)
    code = task.preprocessors[(task._cache_index or 0) * reading.use_cached :]
    facts = {
        f"data of {task.name}": data,
        f"preprocessors of {task.name}": lambda: fingerprints.digest(code)[:16],
        f"features of {task.name}": lambda: fingerprints.digest(features)[:16],
    }
    sizes = {} if pipeline.staged else {task.name: size}
    plan = dataclasses.replace(plan, facts=facts, sizes=sizes)
    return plan.then(*base.counting_steps(plan, features, reading))


def task_plan(task: "Task", reading: Reading) -> Plan:
    if not reading.use_cached:  # A cache knows its own splits, even if the source is gone.
        base.check_split(task, reading.split)
    buffer = reading.buffer or task.shuffle_buffer_size
    reading = dataclasses.replace(reading, task=task.name, buffer=buffer)
    try:
        plan = _build(task, reading)
    except (TextmixError, OSError) as error:
        if str(error).startswith(f"Task {task.name!r}"):
            raise
        raise TextmixError(reading.label + describe(error)) from error
    sharded = reading.shard != WHOLE
    return _never_empty(plan, task, reading) if sharded and reading.epochs is None else plan
