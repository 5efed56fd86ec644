"""Finds what in a user's TensorFlow code could give other results when it runs again."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from textmix.core import tf_private
from textmix.fingerprints.tasks import Fingerprints

UNSEEDED = (
    "draws random numbers that textmix does not seed. Use map_over_dataset(num_seeds=1) with "
    "tf.random.stateless_* functions, and give each shuffle a seed."
)
UNORDERED = "gives its examples in no fixed order. Remove deterministic=False."
GENERATOR = (
    "reads a Python generator, whose position cannot be saved. Use a file source or "
    "InMemoryDataSource, or cache the task."
)
_DRAWS = ("Random", "TruncatedNormal", "Multinomial", "Stateful", "RngReadAndSkip", "RngSkip")
_SHUFFLES = ("ShuffleDataset", "ShuffleAndRepeatDataset", "RandomDataset")


def nodes(graph: tf.Graph) -> Iterator[Any]:
    """Yields the `NodeDef`s of a graph and of the functions that it calls."""
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def draws(op: str) -> bool:
    """Returns whether an op takes random numbers from a stateful generator."""
    return op.startswith(_DRAWS) and not op.startswith(
        (*_SHUFFLES, "StatefulPartitionedCall", "RandomIndexShuffle")
    )


@dataclasses.dataclass
class Findings:
    """What a dataset holds.

    Attributes:
      generator: Whether it reads a Python generator.
      disorder: Why two passes may give other examples or another order, if they may.
      seeds: Those of its shuffles. Each new iterator reshuffles, so it cannot be used again.
      inherited: The nondeterminism of the textmix datasets that it reads.
      fingerprints: What gives their fingerprints.
      callbacks: Whether it calls Python, which may do anything.
    """

    generator: bool = False
    disorder: str | None = None
    seeds: list[Any] = dataclasses.field(default_factory=list)
    inherited: list[str] = dataclasses.field(default_factory=list)
    fingerprints: list[Callable[[], Fingerprints]] = dataclasses.field(default_factory=list)
    callbacks: bool = False

    @property
    def nondeterminism(self) -> list[str]:
        own = [GENERATOR] * self.generator + ([self.disorder] if self.disorder else [])
        return own + self.inherited


def examine(dataset: tf.data.Dataset) -> Findings:
    """Looks through a dataset's steps, as far back as a dataset of textmix."""
    findings = Findings()
    waiting = [dataset]
    seen = set()
    while waiting:
        step = waiting.pop()
        if id(step) in seen:
            continue
        seen.add(id(step))
        if plan := getattr(step, "textmix_plan", None):
            findings.inherited += [f"reads another dataset. {why}" for why in plan.nondeterminism]
            findings.fingerprints.append(plan.fingerprints)
            findings.seeds += [None] * plan.per_example  # Its own input may hold a shuffle.
            continue
        waiting += tf_private.inputs_of(step)
        if tf_private.is_unordered(step):
            findings.disorder = UNORDERED
        if pair := tf_private.seeds_of(step):
            findings.seeds.append(pair)
            if pair == (0, 0):
                findings.disorder = UNSEEDED
        for node in (node for graph in tf_private.functions_of(step) for node in nodes(graph)):
            findings.generator |= node.op == "GeneratorDataset"
            findings.callbacks |= "PyFunc" in node.op
            if node.op.startswith(_SHUFFLES):
                findings.seeds.append(None)
            if draws(node.op):
                findings.disorder = UNSEEDED
    return findings
