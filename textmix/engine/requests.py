"""The read request: what a caller asks of one task."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, TypeVar

import numpy as np

from textmix.engine import seeds, streams
from textmix.engine.errors import TextmixError, check_positive
from textmix.engine.plans import Plan
from textmix.engine.shards import WHOLE, ShardInfo

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """One request for a task's data.

    Attributes:
      split, shuffle, seed, shard, sequence_length, use_cached: As the user gave them.
      epochs: How many passes to make. None is endless.
      trims: Whether the task trims its output features to `sequence_length`.
      keep_overlong: Whether the packer deals with long examples, so that no EOS step may trim them.
      keep: The features that are wanted beside the output features. None wants all.
      task: The task's name, and `index` its number in the blocks.
      share: The task's part of the pipeline's work.
      lanes: How many such pipelines this process runs. It never changes a result.
      part: Tells apart the jobs that cache one split, so that their draws differ.
      buffer: How many examples of a `tf.data.Dataset` a shuffle mixes, at least.
      in_file_order: Whether a later step may depend on the order within a file.
      counting: Whether a loader reads, with one seed on all hosts, and tallies each example.
      lengths_only: Whether only lengths matter, so that a cache's tokens need not be read.
      service: The address of the tf.data service whose workers read and preprocess, if any.
      memo: Work that the lanes of one loader share.
    """

    split: str
    shuffle: bool = False
    seed: int = 0
    shard: ShardInfo = WHOLE
    sequence_length: Mapping[str, int] | None = None
    use_cached: bool = False
    epochs: int | None = 1
    trims: bool = True
    keep_overlong: bool = False
    keep: Collection[str] | None = None
    task: str = ""
    index: int = 0
    share: float = 1.0
    lanes: int = 1
    part: int = 0
    buffer: int | None = None
    in_file_order: bool = False
    counting: bool = False
    lengths_only: bool = False
    service: str | None = None
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def label(self) -> str:
        return f"Task {self.task!r}, split {self.split!r}: " if self.task else ""

    @property
    def load(self) -> float:
        """The task's part of the whole process's work."""
        return self.share / self.lanes

    @property
    def block_share(self) -> float:
        """The share that sizes its blocks. Small blocks are slow, so a few lanes keep theirs."""
        return self.share * min(1, 4 / self.lanes)

    @property
    def pool_bytes(self) -> int:
        """How much a shuffle mixes at once: the tasks of a mixture share 64 MiB."""
        return int(min(16 << 20, max(256 << 10, (64 << 20) * self.share)))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.memo:
            self.memo[key] = make()
        return self.memo[key]

    def order_seed(self, *purpose: int | str) -> int:
        reader = self.shard.index, self.shard.num_shards, self.part
        return seeds.derive(self.seed, self.task, *reader, *purpose)

    def key_seed(self, *purpose: int | str) -> int:
        return seeds.derive(self.task, *purpose)

    def own_key_seed(self, *purpose: int | str) -> int:
        """For examples with no fixed place in the source. The run's seed enters with each step."""
        return self.key_seed(self.shard.index, self.shard.num_shards, self.part, *purpose)

    def plan(self, start: streams.Opener, schema: Any, **fields: Any) -> Plan:
        tasks = (self.task,) if self.task else ()
        return Plan(start, schema, label=self.label, share=self.load, tasks=tasks, **fields)


def read_request(
    split: str | None,
    sequence_length: Mapping[str, Any] | None,
    seed: int | None,
    shard_info: ShardInfo | None,
    num_epochs: int | None,
    **fields: Any,
) -> ReadRequest:
    """Checks the arguments of a `get_dataset`."""
    if not isinstance(sequence_length, Mapping | None):
        raise TextmixError(
            f"sequence_length must be a dict, such as {{'targets': 512}}, not {sequence_length!r}."
        )
    if not isinstance(seed, int | np.integer | None):
        raise TextmixError(f"seed must be a whole number or None, not {seed!r}.")
    if not isinstance(shard_info, ShardInfo | None):
        raise TextmixError(f"shard_info must be a textmix.ShardInfo, not {shard_info!r}.")
    if not isinstance(split, str | None):
        raise TextmixError(f"split must be a name, such as 'train', not {split!r}.")
    if num_epochs is not None:
        check_positive("num_epochs", num_epochs)
    return ReadRequest(
        str(split or "train"),
        seed=seeds.or_random(seed),
        shard=shard_info or WHOLE,
        sequence_length=sequence_length,
        epochs=num_epochs,
        **fields,
    )
