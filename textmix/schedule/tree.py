"""A mixture as the schedule sees it: a tree whose leaves are the tasks' queues."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Mapping

import numpy as np

from textmix.schedule import mixing
from textmix.schedule.mixing import NEVER, NOBODY, ROOT, WHOLE

_LANE_STRIDE = 1_000_003  # A prime, so that lanes start evenly spread over any short period.


@dataclasses.dataclass(frozen=True)
class Node:
    """A task, which has a `queue`, or a mixture, which has `members`.

    Attributes:
      stages: From each point on, counted over all lanes, the rates of the members by name.
      counts_steps: Whether those points are steps. Otherwise they are in the `unit` of the rates.
    """

    name: str
    queue: int = NOBODY
    members: tuple[Node, ...] = ()
    stages: Mapping[int, Mapping[str, float]] = dataclasses.field(default_factory=dict)
    unit: str = "examples"
    stops_on_empty: bool = False
    counts_steps: bool = False

    def stage_starts(self, lanes: int) -> list[int]:
        """Returns the point at which each stage begins in one of so many lanes."""
        if self.counts_steps:
            return list(self.stages)
        return [-(-point // lanes) for point in self.stages]

    @classmethod
    def of_one_task(cls, name: str) -> Node:
        return cls(name, members=(cls(name, 0),), stages={0: {name: 1.0}})

    @property
    def is_one_task(self) -> bool:
        return [member.name for member in self.members] == [self.name]


class Tree:
    """The nodes of a mixture in the order of a `MEMBER` table.

    Args:
      root: The whole mixture.
      row_tokens: How many tokens a packed row holds, or 1 if rows are not packed.

    Attributes:
      paths: What a state calls each node, such as "inner/task". The root is "".
      mixtures: The indices of the nodes that are no tasks.
      stepped: Those of the mixtures whose stages begin at steps.
    """

    def __init__(self, root: Node, row_tokens: int):
        self.nodes = [root]
        self.paths = [""]
        parents = [NOBODY]
        firsts = []
        for index, node in enumerate(self.nodes):  # The list grows, level by level.
            firsts.append(len(self.nodes))
            self.nodes += node.members
            self.paths += [f"{self.paths[index]}/{each.name}".lstrip("/") for each in node.members]
            parents += [index] * len(node.members)
        self.mixtures = [index for index, node in enumerate(self.nodes) if node.queue == NOBODY]
        self.stepped = [index for index in self.mixtures if self.nodes[index].counts_steps]

        table = np.zeros(len(self.nodes), mixing.MEMBER)
        table["parent"] = parents
        table["queue"] = [node.queue for node in self.nodes]
        table["first"] = firsts
        table["stop"] = table["first"] + [len(node.members) for node in self.nodes]
        table["by_tokens"] = [node.unit == "tokens" for node in self.nodes]
        table["stops_on_empty"] = [node.stops_on_empty for node in self.nodes]
        table["counts_steps"] = [node.counts_steps for node in self.nodes]
        table["usual_size"] = np.where(table["by_tokens"], row_tokens, 1)
        table["stage_end"] = NEVER
        table["owned_row"] = NOBODY
        self.blank_members = table

    def enter_stage(
        self, members: np.ndarray, mixture: int, lanes: int, steered: Mapping[str, float] | None
    ) -> None:
        """Gives a mixture the rates of the stage that it has reached, or else the `steered`."""
        node = self.nodes[mixture]
        starts = node.stage_starts(lanes)
        stage = bisect.bisect_right(starts, members["given"][mixture]) - 1
        members["stage_end"][mixture] = [*starts, NEVER][stage + 1]

        rates = steered or list(node.stages.values())[stage]
        largest = max(rates.values())  # Dividing by it keeps the sum finite.
        own = slice(members["first"][mixture], members["stop"][mixture])
        members["rate"][own] = [rates.get(member.name, 0.0) / largest for member in node.members]
        mixing.weigh(members, mixture)

    def stagger(self, members: np.ndarray, mixture: int, lane: int) -> None:
        """Sets a mixture's first accounts in a lane as if it had made some draws already.

        Otherwise all lanes would choose the same task at once, and no batch would have the shares.
        """
        own = slice(members["first"][mixture], members["stop"][mixture])
        owed = members["weight"][own] * (lane * _LANE_STRIDE % WHOLE) % WHOLE
        paid = np.argsort(-owed, kind="stable")[: owed.sum() // WHOLE]
        owed[paid] -= WHOLE
        members["owed"][own] = owed * members["usual_size"][mixture]

    @property
    def root(self) -> Node:
        return self.nodes[ROOT]
