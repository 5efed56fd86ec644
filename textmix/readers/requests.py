"""The read request: what a caller asks of one task or mixture."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from textmix.core import seeds, streams
from textmix.core.errors import TextmixError, check_positive
from textmix.core.projection import Projection
from textmix.core.shards import WHOLE, ShardInfo
from textmix.readers.plans import Plan

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What the stages after a task need of its examples.

    Attributes:
      trims: Whether the task trims its output features to `sequence_length`.
      keep_overlong: Whether the packer deals with long examples, so that no step may trim them.
      keep: The features that are wanted beside the output features. None wants all.
      lengths_only: Whether only lengths matter, so that a cache's tokens need not be read.
      demand: What the task's steps need of the source's records. With None, they read it all.
      ids: The task's `id_field`, if each example needs its document's id in `Block.meta`.
      excludes: Whether the task drops its excluded documents. Otherwise its reader will, if it can.
    """

    trims: bool = True
    keep_overlong: bool = False
    keep: Collection[str] | None = None
    lengths_only: bool = False
    demand: Projection | None = None
    ids: str | None = None
    excludes: bool = True


@dataclasses.dataclass(frozen=True)
class Order:
    """What decides the order of a task's examples, beside its data, the seed and the shard.

    Attributes:
      version: The rules that it follows. Only a task from a state of format 1 has version 1.
      share: The task's share of the mixture when it joined the run. It sizes the shuffle pools.
      buffer: How many examples a shuffle mixes, at least.
      in_file_order: Whether a later step may depend on the order within a file.
      part: Tells apart the jobs that cache one split, so that their draws differ.
    """

    version: int = dataclasses.field(default_factory=streams.ORDER_VERSION.get)
    share: float | None = None
    buffer: int | None = None
    in_file_order: bool = False
    part: int = 0


@dataclasses.dataclass(frozen=True)
class Host:
    """The process that reads.

    Attributes:
      lanes: How many such pipelines it runs. That never changes a result.
      is_loader: Whether it is a `Loader`, which has one seed on all hosts and counts each example.
      workers: The processes that run its steps, if it has any.
      memo: Work that its lanes share.
    """

    lanes: int = 1
    is_loader: bool = False
    workers: Any = None
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict, compare=False)


class Pin(NamedTuple):
    """A version of a task's cache that a run reads.

    Attributes:
      version: Its name. An earlier textmix saved none.
      identity: A digest of its examples, by which it is found if no version has that name.
      since: If only the examples that it added are to be read, the version before it.
    """

    version: str | None = None
    identity: str | None = None
    since: Any = None


@dataclasses.dataclass(frozen=True)
class ReadRequest:
    """One request for data.

    Attributes:
      split, shuffle, seed, shard, sequence_length, use_cached, service: As the user gave them.
      epochs: How many passes to make. None is endless.
      max_epochs: A mixture's cap on those. Unlike `epochs`, it never changes the order.
      task: The task's name, and `index` its number in the blocks.
      caches: In a `Loader`, the versions that each cached task has had, if it has joined the run.
        The loader judges them itself.
      share: The task's part of the pipeline's work.
    """

    split: str
    shuffle: bool = False
    seed: int = 0
    shard: ShardInfo = WHOLE
    sequence_length: Mapping[str, int] | None = None
    use_cached: bool = False
    service: str | None = None
    epochs: int | None = 1
    max_epochs: int | None = None
    task: str = ""
    index: int = 0
    share: float = 1.0
    caches: Mapping[str, Sequence[Pin]] | None = None
    wanted: Wanted = Wanted()
    order: Order = dataclasses.field(default_factory=Order)
    host: Host = dataclasses.field(default_factory=Host)

    def wanting(self, **changes: Any) -> "ReadRequest":
        return dataclasses.replace(self, wanted=dataclasses.replace(self.wanted, **changes))

    def ordered(self, **changes: Any) -> "ReadRequest":
        return dataclasses.replace(self, order=dataclasses.replace(self.order, **changes))

    def hosted(self, **changes: Any) -> "ReadRequest":
        return dataclasses.replace(self, host=dataclasses.replace(self.host, **changes))

    @property
    def last_epoch(self) -> int | None:
        """After how many passes the task ends, if it does."""
        return min(filter(None, [self.epochs, self.max_epochs]), default=None)

    @property
    def order_version(self) -> int:
        return self.order.version

    @property
    def order_share(self) -> float:
        """The share from which sizes that decide the order follow. It never changes in a run."""
        return self.share if self.order.share is None else self.order.share

    @property
    def label(self) -> str:
        return f"Task {self.task!r}, split {self.split!r}: " if self.task else ""

    @property
    def load(self) -> float:
        """The task's part of the whole process's work."""
        return self.share / self.host.lanes

    @property
    def block_share(self) -> float:
        """The share that sizes its blocks. Small blocks are slow, so a few lanes keep theirs."""
        return self.share * min(1, 4 / self.host.lanes)

    @property
    def pool_bytes(self) -> int:
        """How much a shuffle mixes at once. All tasks and lanes together share 64 MiB."""
        lanes = 1 if self.order.version == 1 else self.shard.num_shards
        return int(min(16 << 20, max(256 << 10, (64 << 20) * self.order_share / lanes)))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns what `make` gave when this host first asked for a key."""
        if key not in self.host.memo:
            self.host.memo.setdefault(key, make())
        return self.host.memo[key]

    def order_seed(self, *purpose: int | str) -> int:
        """Returns a seed for the order within this shard."""
        reader = self.shard.index, self.shard.num_shards, self.order.part
        return seeds.derive(self.seed, self.task, *reader, *purpose)

    @property
    def deal_seed(self) -> int:
        """The seed on which all shards agree. With `get_dataset`, each host may have its own."""
        common = self.shuffle and self.host.is_loader
        return seeds.derive(self.seed if common else 0, self.task, "deal")

    def key_seed(self, *purpose: int | str) -> int:
        return seeds.derive(self.task, *purpose)

    def own_key_seed(self, *purpose: int | str) -> int:
        """For examples with no fixed place in the source. The run's seed enters with each step."""
        return self.key_seed(self.shard.index, self.shard.num_shards, self.order.part, *purpose)

    def plan(self, start: streams.Opener, schema: Any, **fields: Any) -> Plan:
        tasks = (self.task,) if self.task else ()
        return Plan(start, schema, label=self.label, share=self.load, tasks=tasks, **fields)


def read_request(
    split: str | None,
    sequence_length: Mapping[str, Any] | None,
    seed: int | None,
    shard_info: ShardInfo | None,
    num_epochs: int | None,
    *,
    shuffle: bool = False,
    use_cached: bool = False,
    trims: bool = True,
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
        shuffle=shuffle,
        use_cached=use_cached,
        wanted=Wanted(trims),
    )
