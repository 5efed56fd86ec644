"""The plan of a task or mixture whose dataset a user's own method makes."""

from __future__ import annotations

import dataclasses
from typing import Any

from textmix import fingerprints, tfdata
from textmix.cache import identity
from textmix.compiler import losses
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.tasks import Outputs, Trimming
from textmix.core.blocks import TASK, Block
from textmix.core.lazy import tf
from textmix.core.shards import WHOLE
from textmix.core.streams import State, Stream
from textmix.definitions import MixtureDefinition, Provider
from textmix.fingerprints.tasks import Fingerprints, TaskFingerprint
from textmix.preprocessors import roles
from textmix.readers.plans import Plan
from textmix.tfdata import extending


def _keywords(arguments: DatasetArguments) -> dict[str, Any]:
    """Returns the arguments as a method `get_dataset` takes them."""
    return {
        "sequence_length": arguments.sequence_length,
        "split": arguments.split,
        "use_cached": arguments.use_cached,
        "shuffle": arguments.shuffle,
        "seed": arguments.seed % 2**31,
        "shard_info": None if arguments.shard == WHOLE else arguments.shard,
        "num_epochs": arguments.num_epochs,
    }


def plan_of(dataset: tf.data.Dataset, provider: Provider, arguments: DatasetArguments) -> Plan:
    """Returns the plan of a dataset that a user's code made for a provider."""
    extending.refuse_batched(dataset, "mix or pack")
    tfdata.bridge.start_as_of(dataset, arguments.since_format)
    plan = tfdata.datasets.plan_of(dataset)

    def as_one_task(state: State) -> Stream:
        for block, after in plan.open(state):
            meta = block.meta.copy()
            meta[:, TASK] = 0
            tally = block.tally.copy()
            tally[:, 1] = 0
            yield Block(block.data, meta, tally), after

    own = dataclasses.replace(
        plan,
        start=as_one_task,
        steps=(),
        schema=roles.with_roles(plan.schema, provider.output_features),
        locate=None,
        tasks=(provider.name,),
        origin=None,
        restore=None,
    )
    if hasattr(dataset, "textmix_plan"):  # Its examples without loss are tallied already.
        return own
    return own.then(*losses.counting_steps(own.schema))


def of_get_dataset(provider: Provider, arguments: DatasetArguments, outputs: Outputs) -> Plan:
    """Returns the plan of a provider's own `get_dataset`."""
    keywords = _keywords(arguments)
    if outputs.trimming is not Trimming.ALL:
        keywords["trim_output_features"] = False
    plan = plan_of(provider.get_dataset(**keywords), provider, arguments)

    def with_method() -> Fingerprints:
        rules = 1 if arguments.since_format == 1 else fingerprints.LATEST_RULES
        with fingerprints.using_rules(rules):
            method = identity.method_digest(provider, "get_dataset")[:16]
        own = Fingerprints({provider.name: TaskFingerprint(own_method=method)})
        return Fingerprints.of_all([plan.fingerprints(), own])

    return dataclasses.replace(plan, fingerprints=with_method)


def of_get_task_dataset(
    mixture: MixtureDefinition, task: Provider, arguments: DatasetArguments, outputs: Outputs
) -> Plan:
    """Returns the plan of a task as a mixture's own `get_task_dataset` gives it."""
    keywords = _keywords(arguments) | {"trim_output_features": outputs.trimming is Trimming.ALL}
    dataset = mixture.get_task_dataset(task, set(outputs.keep or ()), **keywords)
    return plan_of(dataset, task, arguments)
