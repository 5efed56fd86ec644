"""One pass over a split, as a source's own `get_dataset` gives it."""

import dataclasses
from collections.abc import Callable

from textmix.core.shards import ShardInfo
from textmix.core.streams import State
from textmix.order import defaults, format1
from textmix.order.orders import LaneOrder
from textmix.readers import epochs
from textmix.readers.budgets import Budget
from textmix.readers.plans import Checkpoint, Plan
from textmix.readers.splits import Epochs


def plan(
    epochs_of: Callable[[LaneOrder, Budget], Epochs], shuffle: bool, seed: int, shard: ShardInfo
) -> Plan:
    """Returns the plan of the pass. Within a run that began in format 1, it has that order."""
    lane = defaults.of_a_source(shuffle, seed, shard)

    def in_order(order: LaneOrder) -> Plan:
        return epochs.repeated(epochs_of(order, Budget())).sealed()

    def restore(extended: Plan, checkpoint: Checkpoint) -> tuple[Plan, State]:
        origin = checkpoint.origin or {"since_format": checkpoint.version}
        if origin["since_format"] == 1:
            start = in_order(format1.instead_of(lane)).start
            extended = dataclasses.replace(extended, start=start, origin=origin)
        return extended, checkpoint.state

    return dataclasses.replace(in_order(lane), restore=restore)
