"""What every source and cache gives to be read: an open split, and a lane's epochs over it.

A task's way to its records has four steps:

    split = source._open_split("train")    its fields are known, and almost no data is read
    split = split.projected(projection)    it parses only the fields that the steps need
    epochs = split.epochs(lane, budget)    one lane's records
    epochs.open(epoch, state)              the blocks of one pass, from any state on
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError, task_label
from textmix.core.projection import Projection
from textmix.core.steps import Schema, Step
from textmix.core.streams import State, Stream
from textmix.order import defaults
from textmix.order.orders import LaneOrder
from textmix.readers.budgets import Budget
from textmix.readers.chunks import Listing, Location
from textmix.readers.plans import Plan
from textmix.readers.stores import TokenStore


class FileMap(NamedTuple):
    """The size of each file of a split, in any unit, and what gives the file of some `PLACE`s."""

    sizes: np.ndarray
    files_of: Callable[[np.ndarray], np.ndarray]


class Epochs(abc.ABC):
    """One lane's passes over a split.

    Attributes:
      schema: That of the blocks that `open` gives.
      is_shuffled: Whether they come in a random order already, if the order asks for one.
      is_dealt: Whether each epoch gives the lane other records.
      per_example: Whether they come from a `tf.data.Dataset`, one at a time.
      nondeterminism: Why an epoch cannot be resumed exactly, if it cannot.
      locate: Says where the record with a `PLACE` is, if that is known.
      all_records: Gives the records of all lanes, if the host holds them in memory.
      fetch: If the blocks hold only the numbers of stored examples, the step that reads those.
      row_bytes: About how large an example is after that step.
      store: Then serves the lengths and the tokens of those examples.
    """

    is_shuffled = False
    is_dealt = False
    per_example = False
    nondeterminism: tuple[str, ...] = ()
    locate: Callable[[int], Location] | None = None
    all_records: Callable[[], Block] | None = None
    fetch: Step | None = None
    row_bytes = 1.0
    store: TokenStore | None = None

    def __init__(self, split: str, schema: Schema, lane: LaneOrder, budget: Budget):
        self.split = split
        self.schema = schema
        self.lane = lane
        self.budget = budget
        self.label = task_label(lane.task, split)

    @abc.abstractmethod
    def open(self, epoch: int, state: State) -> Stream:
        """Yields the blocks of an epoch from a state on, each with the state after it."""

    def may_be_tiny(self) -> bool:
        """Returns whether the epochs after the first have the same records, and perhaps few."""
        return False

    def weight(self, records: pa.Array) -> int:
        """Returns the size of some records, by which they fill a shuffle's pool."""
        return columns.weight(records)

    def file_map(self) -> FileMap | None:
        """Returns what tells the records' files apart, if they have any. It reads nothing."""
        return None

    def plan(self, epoch: int) -> Plan:
        """Returns the plan of one epoch's examples."""
        plan = Plan(
            functools.partial(self.open, epoch),
            self.schema,
            label=self.label,
            locate=self.locate,
            share=self.budget.load,
            nondeterminism=self.nondeterminism,
            tasks=(self.lane.task,) if self.lane.task else (),
            per_example=self.per_example,
        )
        return plan.then(self.fetch) if self.fetch else plan


class WrappedEpochs(Epochs):
    """Epochs that are like some others, in all that a subclass does not change."""

    def __init__(self, inner: Epochs):
        super().__init__(inner.split, inner.schema, inner.lane, inner.budget)
        self.inner = inner
        self.is_shuffled = inner.is_shuffled
        self.is_dealt = inner.is_dealt
        self.per_example = inner.per_example
        self.nondeterminism = inner.nondeterminism
        self.locate = inner.locate

    def may_be_tiny(self) -> bool:
        return self.inner.may_be_tiny()

    def weight(self, records: pa.Array) -> int:
        return self.inner.weight(records)


class OpenSplit(abc.ABC):
    """A split whose fields are known. It holds what the lanes that read it share.

    Attributes:
      name: The split's.
      schema: That of its records, with all their fields.
      has_ids: Whether `with_ids` can name its documents.
      is_indexed: Whether its epochs have a `store`.
      is_remote: Whether that store is on another machine.
      listing: Its chunks, if it is read in chunks.
      projection: What has been asked of its records, if anything.
    """

    name: str
    schema: Schema
    has_ids = False
    is_indexed = False
    is_remote = False
    listing: Listing | None = None
    projection: Projection | None = None

    @abc.abstractmethod
    def epochs(self, lane: LaneOrder, budget: Budget) -> Epochs:
        """Returns what one lane reads."""

    @property
    def reads_fields(self) -> bool:
        """Whether an indexed split reads any feature that is stored compressed."""
        return False

    def by_index(self) -> OpenSplit:
        """Returns the same records as an indexed split, if their files have an index."""
        return self

    def projected(self, projection: Projection, keeps_neighbours: bool = False) -> OpenSplit:
        """Returns the split for steps that need no more than this of each record.

        With `keeps_neighbours`, they may depend on the order within a file.
        """
        return self

    def with_ids(self, id_field: str) -> OpenSplit:
        """Returns the split whose blocks and locations name each record's document."""
        return self

    def sample(self, task: str) -> Epochs:
        """Returns the records in their own order, for a step that learns from the first few."""
        return self.epochs(defaults.one_pass(task), Budget())


def refuse_fieldless(split: OpenSplit) -> None:
    if split.schema.spec == {}:
        raise TextmixError(
            "the split is empty, so its fields are unknown. Name them to the source, or leave the "
            "split out."
        )
