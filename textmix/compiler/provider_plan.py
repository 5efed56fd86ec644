"""The plan of any provider, also of one whose subclass makes its own dataset."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from textmix import fingerprints, migrations, tfdata
from textmix.cache import identity
from textmix.compiler import losses
from textmix.core import streams
from textmix.core.blocks import TASK, Block
from textmix.core.lazy import tf
from textmix.core.providers import is_overridden
from textmix.core.shards import WHOLE
from textmix.core.streams import State, Stream
from textmix.preprocessors import roles
from textmix.readers.plans import Plan
from textmix.readers.requests import ReadRequest
from textmix.tfdata import extending


def arguments(request: ReadRequest) -> dict[str, Any]:
    """Returns a request as the arguments of `get_dataset`."""
    return {
        "sequence_length": request.sequence_length,
        "split": request.split,
        "use_cached": request.use_cached,
        "shuffle": request.shuffle,
        "seed": request.seed % 2**31,
        "shard_info": None if request.shard == WHOLE else request.shard,
        "num_epochs": request.last_epoch,
    }


def sealed(plan: Plan) -> Plan:
    """Returns a plan to which steps may be added that a worker process does not know."""
    return dataclasses.replace(plan, start=plan.open, steps=(), remote=None)


def plan_from_dataset(dataset: tf.data.Dataset, provider: Any, request: ReadRequest) -> Plan:
    """Returns the plan of a dataset that a user's own method made for a provider."""
    extending.refuse_batched(dataset, "mix or pack")
    plan = tfdata.datasets.plan_of(dataset)

    def relabelled(state: State) -> Stream:
        for block, after in plan.open(state):
            meta = block.meta.copy()
            tally = block.tally.copy()
            meta[:, TASK] = tally[:, 1] = request.index
            yield Block(block.data, meta, tally), after

    schema = roles.with_roles(plan.schema, provider.output_features)
    labelled = dataclasses.replace(
        plan,
        start=relabelled,
        steps=(),
        schema=schema,
        locate=None,
        tasks=(provider.name,),
        migrate=None,
    )
    if hasattr(dataset, "textmix_plan"):  # Its examples without loss are tallied already.
        return labelled
    return labelled.then(*losses.counting_steps(schema, request))


def plan_for(provider: Any, request: ReadRequest) -> Plan:
    """Returns the plan of a task or mixture. A subclass's own `get_dataset` has the last word."""
    if not is_overridden(provider, "get_dataset"):
        return provider._plan(request)

    options = arguments(request)
    if not request.wanted.trims:
        options["trim_output_features"] = False
    with streams.order_version(request.order.version):
        plan = plan_from_dataset(provider.get_dataset(**options), provider, request)

    @fingerprints.using_rules(request.order.version)
    def method() -> str:
        return identity.method_digest(provider, "get_dataset")[:16]

    own = {f"preprocessors in {provider.name}": method}
    return dataclasses.replace(plan, fingerprints={**plan.fingerprints, **own})


def resumable_as(make: Callable[[ReadRequest, bool], Plan], request: ReadRequest) -> Plan:
    """Returns the plan of a `tf.data.Dataset`, which can continue any released checkpoint.

    `make` takes a request, and whether the plan continues a checkpoint of an earlier format.
    """
    plan = make(request, False)

    def continued(version: int, state: State) -> Stream:
        with streams.order_version(version):
            earlier = make(request.ordered(version=version).hosted(memo={}), True)
        for block, after in earlier.open(state):
            yield block, {"format": version, "within": after}

    def start(state: State) -> Stream:
        if isinstance(state, Mapping) and "format" in state:
            return continued(state["format"], state["within"])
        return plan.open(state)

    return dataclasses.replace(plan, start=start, steps=(), migrate=migrations.continued_iterator)


def resumable(make: Callable[[ReadRequest], Plan], request: ReadRequest) -> Plan:
    """Like `resumable_as`, for examples, to which no default of a converter applies."""
    return resumable_as(lambda own, is_continued: make(own), request)
