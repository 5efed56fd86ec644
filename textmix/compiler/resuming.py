"""Lets the plan of a `tf.data.Dataset` go on from any checkpoint, in the order that it had."""

import dataclasses
from collections.abc import Callable

from textmix.cache.read import splits as cached
from textmix.compiler import listed_files
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.trees import Compiler
from textmix.core.streams import Opener, State, Stream
from textmix.migrations import nested_states
from textmix.order.orders import Order
from textmix.readers.plans import Checkpoint, Plan
from textmix.sources import names


def _origin(compiler: Compiler) -> State:
    orders = {name: dataclasses.asdict(order) for name, order in compiler.orders.items()}
    return {"since_format": compiler.arguments.since_format, "orders": orders}


def _check_lists(compiler: Compiler) -> None:
    split = compiler.arguments.split
    for task, exclusions in compiler.resources.lists.items():
        if not compiler.arguments.use_cached:
            naming = names.of_run(compiler.arguments.since_format)
            listed_files.check_source(task, split, exclusions, naming)
        elif isinstance(opened := cached.open_split(task, split, judge=False), cached.CachedSplit):
            listed_files.check_cache(task, opened, exclusions)


def resumable(make: Callable[[Compiler], Plan], arguments: DatasetArguments) -> Plan:
    """Returns the plan that `make` gives. It is made again for a checkpoint with other orders."""
    compiler = Compiler(arguments)
    plan = make(compiler)

    def checked_start(state: State) -> Stream:
        if state is None:
            _check_lists(compiler)
        return plan.open(state)

    def start_of(origin: State) -> Opener:
        orders = {name: Order(**saved) for name, saved in origin.get("orders", {}).items()}
        as_it_began = dataclasses.replace(arguments, since_format=origin["since_format"])
        return make(Compiler(as_it_began, compiler.resources, orders)).open

    def restore(extended: Plan, checkpoint: Checkpoint) -> tuple[Plan, State]:
        if checkpoint.origin is not None and "orders" in checkpoint.origin:
            start = start_of(checkpoint.origin)
            restored = dataclasses.replace(extended, start=start, origin=checkpoint.origin)
            return restored, checkpoint.state
        return nested_states.continued_iterator(extended, checkpoint, start_of)

    return dataclasses.replace(
        plan, start=checked_start, steps=(), origin=_origin(compiler), restore=restore
    )
