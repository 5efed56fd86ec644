"""Lets the plan of a `tf.data.Dataset` go on from any checkpoint, in the order that it had."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from textmix.cache.read import splits as cached
from textmix.cache.read.splits import CacheVersion
from textmix.compiler import listed_files
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.run_changes import RunChanges
from textmix.compiler.trees import Compiler
from textmix.core.errors import TextmixError
from textmix.core.streams import Opener, State, Stream
from textmix.migrations import nested_states
from textmix.order.orders import Order
from textmix.readers.plans import Checkpoint, Plan
from textmix.sources import names


def _data(compiler: Compiler) -> dict[str, Any]:
    """Returns what gives a position its meaning beside the orders, as far as that is cheap."""
    arguments = compiler.arguments
    data: dict[str, Any] = {
        "split": arguments.split,
        "use_cached": arguments.use_cached,
        "the number of shards": arguments.shard.num_shards,
    }
    for compiled in compiler.resources.compiled_tasks:
        if compiled.cache is None and compiled.source.listing:
            listed = compiled.source.listing.files
            size = sum(file.size for file in listed)
            data[f"the source of {compiled.task.name}"] = f"{len(listed)} file(s) of {size} bytes"
    return data


def _origin(compiler: Compiler) -> State:
    return {
        "since_format": compiler.arguments.since_format,
        "orders": {name: dataclasses.asdict(order) for name, order in compiler.orders.items()},
        "data": _data(compiler),
        "versions": {
            compiled.task.name: [compiled.cache.version, compiled.cache.identity()]
            for compiled in compiler.resources.compiled_tasks
            if compiled.cache and compiled.cache.version
        },
    }


def _check_data(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    changed = [key for key in own if saved.get(key, own[key]) != own[key]]
    if changed:
        raise TextmixError(
            f"This checkpoint is of other data: {changed[0]} was {saved[changed[0]]} and is now "
            f"{own[changed[0]]}. Going on would lose some examples and repeat others. Put that "
            "back, or start afresh. A Loader can go on with other hosts, and with new files in a "
            "cache."
        )


def _check_lists(compiler: Compiler) -> None:
    split = compiler.arguments.split
    for task, exclusions in compiler.resources.lists.items():
        if not compiler.arguments.use_cached:
            naming = names.of_run(compiler.arguments.since_format)
            listed_files.check_source(task, split, exclusions, naming)
        elif isinstance(opened := cached.open_split(task, split, judge=False), cached.CachedSplit):
            listed_files.check_cache(task, opened, exclusions)


def resumable(make: Callable[[Compiler], Plan], arguments: DatasetArguments) -> Plan:
    """Returns the plan that `make` gives. It is made again for a checkpoint with another origin."""
    compiler = Compiler(arguments)
    plan = make(compiler)
    own_origin = _origin(compiler)

    def checked_start(state: State) -> Stream:
        if state is None:
            _check_lists(compiler)
        return plan.open(state)

    def start_of(origin: State) -> Opener:
        orders = {name: Order(**saved) for name, saved in origin.get("orders", {}).items()}
        as_it_began = dataclasses.replace(arguments, since_format=origin["since_format"])
        changes = None
        if origin.get("versions", own_origin["versions"]) != own_origin["versions"]:
            versions = {task: CacheVersion(*saved) for task, saved in origin["versions"].items()}
            changes = RunChanges(first_versions=versions)
        return make(Compiler(as_it_began, compiler.resources, orders, changes)).open

    def restore(extended: Plan, checkpoint: Checkpoint) -> tuple[Plan, State]:
        if checkpoint.origin is not None and "orders" in checkpoint.origin:
            _check_data(checkpoint.origin["data"], own_origin["data"])
            start = start_of(checkpoint.origin)
            restored = dataclasses.replace(extended, start=start, origin=checkpoint.origin)
            return restored, checkpoint.state
        return nested_states.continued_iterator(extended, checkpoint, start_of)

    return dataclasses.replace(
        plan, start=checked_start, steps=(), origin=own_origin, restore=restore
    )
