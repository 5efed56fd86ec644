"""The main call: from a name to examples, model features or batches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from textmix import service as services
from textmix import tfdata
from textmix.compiler import arguments, resuming, rows
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.tasks import Outputs, Trimming
from textmix.compiler.trees import Compiler
from textmix.converters import padding
from textmix.converters.base import FeatureConverter
from textmix.core import providers
from textmix.core.errors import TextmixError, check_positive
from textmix.core.lazy import tf
from textmix.core.shards import ShardInfo
from textmix.core.streams import State, Stream
from textmix.definitions import Provider
from textmix.guards import start_checks
from textmix.readers.plans import Plan
from textmix.registry.mixture import Mixture
from textmix.registry.task import Task

P = ParamSpec("P")
T = TypeVar("T")
_SEQIO_ARGUMENTS = {"mixture_or_task_name", "task_feature_lengths", "dataset_split", "verbose"}


def examples_plan(provider: Provider, given: DatasetArguments, outputs: Outputs) -> Plan:
    """Returns the plan of a provider's examples."""
    return resuming.resumable(lambda compiler: compiler.examples(provider, outputs), given)


def rows_plan(
    provider: Provider,
    given: DatasetArguments,
    converter: FeatureConverter | None,
    settles: bool = True,
    trimming: Trimming = Trimming.ALL,
    batch_size: int | None = None,
) -> Plan:
    """Returns the plan of a provider's model features, or else of its own features, packed.

    See `rows.engine_of` for `settles` and `trimming`. Stages by step need the `batch_size`.
    """

    def plan(compiler: Compiler) -> Plan:
        began_with_seqios_defaults = compiler.arguments.since_format < 3
        settles_here = settles and not began_with_seqios_defaults
        engine = rows.engine_of(compiler, provider, converter, settles_here, trimming)
        return compiler.plan(engine, batch_size=batch_size)

    return resuming.resumable(plan, given)


def batched(plan: Plan, batch_size: int | None, drop_remainder: bool) -> tf.data.Dataset:
    if batch_size is None:
        return tfdata.bridge.as_dataset(plan)
    check_positive("batch_size", batch_size)
    plan = plan.then(padding.batch_stage(plan.schema, batch_size, drop_remainder))
    return tfdata.bridge.as_dataset(dataclasses.replace(plan, batch_size=batch_size))


def _checked_at_start(plan: Plan, provider: Provider, split: str) -> Plan:
    """Returns a plan that checks the files, unless it goes on from a checkpoint."""

    def start(state: State) -> Stream:
        if state is None:
            start_checks.check(provider, split)
        return plan.start(state)

    return dataclasses.replace(plan, start=start)


def _refuses_seqios_arguments(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        lengths_second = len(args) > 1 and isinstance(args[1], Mapping)
        if len(args) > 2 or lengths_second or kwargs.keys() & _SEQIO_ARGUMENTS:
            raise TextmixError(
                "textmix.get_dataset takes a name, a split, and then keywords such as "
                "sequence_length= and feature_converter=. For SeqIO's arguments, call "
                "textmix.seqio.get_dataset."
            )
        return function(*args, **kwargs)

    return checked


@_refuses_seqios_arguments
def get_dataset(
    name: str | Task | Mixture,
    split: str = "train",
    *,
    sequence_length: Mapping[str, int] | int | None = None,
    feature_converter: FeatureConverter | None = None,
    batch_size: int | None = None,
    shuffle: bool = False,
    seed: int | None = 0,
    num_epochs: int | None = 1,
    shard_info: ShardInfo | None = None,
    use_cached: bool = False,
    drop_remainder: bool = False,
    service: str | None = None,
) -> tf.data.Dataset:
    """Returns a task's or mixture's data. With no options: every example once, in order.

    Args:
      name: A registered name, a Task or a Mixture.
      split: The split to read.
      sequence_length: The most tokens of each feature, or a number for the one token feature.
        Longer examples are trimmed.
      feature_converter: Makes the features that a model reads.
      batch_size: Gives batches of fully static shape. Without a converter, the output features
        are packed as by `trim_and_pack_dataset`.
      shuffle: Whether to shuffle, anew in each epoch.
      seed: Fixes the order and every random step. With None they are drawn afresh.
      num_epochs: How many times each example comes. None is endless.
      shard_info: This host's part of the data.
      use_cached: Whether to read the tasks' caches.
      drop_remainder: Whether to drop a last short batch, not fill it with rows of padding.
      service: A tf.data service, as "grpc://host:port", whose workers read, preprocess and
        tokenize. The order is then not fixed, and an iterator cannot be resumed.
    """
    provider = providers.find(name)
    given = arguments.checked(
        split,
        arguments.lengths_by_feature(provider, sequence_length),
        shuffle=shuffle,
        seed=seed,
        num_epochs=num_epochs,
        shard_info=shard_info,
        use_cached=use_cached,
        service=service,
    )
    if service is not None:
        services.jobs.check_provider(provider, given.split, use_cached, service)
    if feature_converter is None and batch_size is None:
        plan = examples_plan(provider, given, Outputs(given.sequence_length))
    else:
        plan = rows_plan(provider, given, feature_converter, batch_size=batch_size)
    return batched(_checked_at_start(plan, provider, given.split), batch_size, drop_remainder)
