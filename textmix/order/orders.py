"""The record that fixes a task's order, and the seeds that follow from it for one lane."""

from __future__ import annotations

import dataclasses
from typing import Literal

from textmix.core import seeds
from textmix.core.shards import WHOLE, ShardInfo

Kind = Literal["chunks", "windows", "format 1"]
Cut = Literal["fine", "coarse"]


@dataclasses.dataclass(frozen=True)
class Order:
    """All that decides which records a lane gets when, beside the data and the number of lanes.

    A state stores one for each task, and readers only follow it. So a release can choose better
    numbers for new runs, and a restored run keeps its own.

    Attributes:
      kind: "chunks" deals parts of files to the lanes, and shuffles a pool of records at a time.
        "windows" permutes the numbers of the records, if an index has them. "format 1" is the
        order of the first release.
      seed: That of the task.
      shuffle: Whether each epoch has a random order.
      is_finite: Whether the run was given a number of epochs. A cap does not count.
      is_seed_shared: Whether all lanes have the same seed. With `get_dataset` they need not.
      share: The task's share of the mixture when it joined the run.
      buffer: The fewest examples that the pools of all lanes mix together.
      pool_bytes: The size at which a lane's pool is full.
      open_chunks: How many chunks a lane reads in turn.
      loaded_bytes: A split up to this size is held in memory, and dealt record by record.
      cut: How a source cuts its files. "fine" chunks stay small in a split of any size, and many
        are permuted by number. "coarse" ones are those of formats 1 to 3: a split has about 100,000
        at most, all Parquet footers are read, and a raw token file's documents are numbered.
      by_row_bytes: An indexed split up to this size is dealt row by row.
      window_bytes: How much the windows of all lanes hold together.
      run_bytes: The size of a run of neighbouring records, of which a window has many.
      digest_bytes: How much of the data is hashed for its fingerprint.
      since_format: That of the state in which the task joined the run. Where a user's own code
        calls `get_dataset` for the task, that call has the defaults of that release.
    """

    kind: Kind
    seed: int
    shuffle: bool
    is_finite: bool
    is_seed_shared: bool
    share: float
    buffer: int
    pool_bytes: int
    open_chunks: int
    loaded_bytes: int
    cut: Cut
    by_row_bytes: int
    window_bytes: int
    run_bytes: int
    digest_bytes: int
    since_format: int

    def reseeded(self, *purpose: int | str) -> Order:
        """Returns the same order with other draws."""
        return dataclasses.replace(self, seed=seeds.derive(self.seed, *purpose))


@dataclasses.dataclass(frozen=True)
class LaneOrder:
    """One lane's part in a task's order.

    Attributes:
      task: The task's name, which enters every seed.
      job: Tells apart the jobs that cache one split, so that their draws differ.
    """

    order: Order
    task: str
    shard: ShardInfo = WHOLE
    job: int = 0

    @property
    def lanes(self) -> int:
        return self.shard.num_shards

    def seed(self, *purpose: int | str) -> int:
        """Returns a seed for the order within this lane."""
        lane = self.shard.index, self.lanes, self.job
        return seeds.derive(self.order.seed, self.task, *lane, *purpose)

    @property
    def deal_seed(self) -> int:
        """The seed by which records are dealt to the lanes. All lanes have the same."""
        is_random = self.order.shuffle and self.order.is_seed_shared
        return seeds.derive(self.order.seed if is_random else 0, self.task, "deal")

    def key_seed(self, *purpose: int | str) -> int:
        """Returns a seed for the keys of examples. The run's seed enters with each random step."""
        return seeds.derive(self.task, *purpose)

    def lane_key_seed(self, *purpose: int | str) -> int:
        """Like `key_seed`, for examples that have no fixed place in their source."""
        return self.key_seed(self.shard.index, self.lanes, self.job, *purpose)
