"""A leaf of the mixture's tree is what one queue reads: a task, or a dataset of a user's own."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence

from textmix.core.shards import WHOLE, ShardInfo
from textmix.core.steps import Schema, SpanEdit
from textmix.fingerprints.tasks import Fingerprints
from textmix.readers.caps import Passes
from textmix.readers.chunks import Location
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.readers.stores import TokenStore


class Leaf(abc.ABC):
    """The examples of one queue, for any lane.

    Attributes:
      name: What a state calls it. That is its task's name, unless the task is reached twice.
      task: The name of its task.
      schema: That of its examples.
      is_finite: Whether it ends,
      last_epoch: and after how many epochs, if that is known.
      excluded: The documents that its reader passes over.
      partial_passes: Its passes, if its reader gives only a share of some.
      span_edits: If it can be read by its `places`, what its steps do to the stored examples.
      nondeterminism: Why it cannot be resumed exactly, if it cannot.
      has_ids: Whether its documents' ids are known,
      names_documents: and whether its examples come with them.
      joins_documents: Whether one example may be made of several records.
      is_stored: Whether it reads stored tokens, and none of its steps needs those.
      is_revised: Whether an earlier release made other examples of the same records.
      holds_schedule: Whether it reads a user's dataset that mixes or packs with textmix.
    """

    name: str
    task: str
    schema: Schema
    is_finite = False
    last_epoch: int | None = None
    excluded: Exclusions | None = None
    partial_passes: Passes | None = None
    span_edits: Sequence[SpanEdit] | None = None
    nondeterminism: tuple[str, ...] = ()
    has_ids = False
    names_documents = False
    joins_documents = False
    is_stored = False
    is_revised = False
    holds_schedule = False

    @abc.abstractmethod
    def examples(self, lane: ShardInfo) -> Plan:
        """Returns the plan of a lane's examples."""

    def places(self, lane: ShardInfo, lengths_only: bool) -> tuple[Plan, TokenStore]:
        """Returns the plan of their `PLACE`s, and what holds their tokens. It needs `span_edits`.

        With `lengths_only`, no token is fetched ahead.
        """
        raise NotImplementedError

    def with_ids(self) -> Leaf:
        """Returns the same leaf with `names_documents`, if it `has_ids`."""
        return self

    def locate(self, place: int) -> Location | None:
        """Says where the example with a `PLACE` is, if that is known."""
        return None

    def size(self) -> int | None:
        """Returns how many records a pass reads, if that is known."""
        return None

    def row_length(self) -> int | None:
        """Returns the length of its examples, if they are stored rows that all have one."""
        return None

    def fingerprints(self) -> Fingerprints:
        return Fingerprints()


class PlanLeaf(Leaf):
    """A leaf of which only a plan for each lane is known. That of `first_lane` is made at once."""

    def __init__(
        self,
        name: str,
        task: str,
        make_plan: Callable[[ShardInfo], Plan],
        first_lane: ShardInfo = WHOLE,
    ):
        self.name = name
        self.task = task
        self._make_plan = make_plan
        self._first_lane = first_lane
        self._first = make_plan(first_lane)
        self.schema = self._first.schema
        self.nondeterminism = self._first.nondeterminism

    def examples(self, lane: ShardInfo) -> Plan:
        return self._first if lane == self._first_lane else self._make_plan(lane)

    def fingerprints(self) -> Fingerprints:
        return self._first.fingerprints()
