"""The base classes of sources."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from textmix import files, fingerprints, tfdata
from textmix.core import seeds
from textmix.core.errors import TextmixError, choices
from textmix.core.functions import parameters
from textmix.core.lazy import tf
from textmix.core.shards import WHOLE, ShardInfo
from textmix.formats import holdout
from textmix.readers import source_passes
from textmix.readers.chunks import Listing
from textmix.readers.splits import OpenSplit, refuse_fieldless
from textmix.sources import names
from textmix.sources.chunked_split import ChunkedSplit
from textmix.sources.filtered_split import FilteredSplit


class DataSource(abc.ABC):
    """Where a task's raw examples come from.

    A subclass gives `get_dataset`, which must honour `shard_info`. It is called for each epoch.

    Args:
      splits: The names of the splits.
      num_input_examples: The number of examples in each split, if known.
      caching_permitted: Whether tasks over this source may be cached.
      performs_internal_shuffling: Whether `get_dataset` shuffles the examples itself.
    """

    _gives_ids = False  # Whether every id that it gives is a token, and none is padding.
    _has_columns = False  # Whether it is a table of ours, in which a column may hold ids.
    _cuts_by_bytes = False  # Whether its pieces end at the same records, whatever is parsed.

    def __init__(
        self,
        splits: Iterable[str],
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        performs_internal_shuffling: bool = False,
    ):
        if isinstance(splits, str):
            raise TextmixError(f"splits must be a list of names, such as [{splits!r}].")
        self._splits = tuple(splits)
        self._num_input_examples = dict(num_input_examples or {})
        self._caching_permitted = caching_permitted
        self._performs_internal_shuffling = performs_internal_shuffling

    @property
    def splits(self) -> Sequence[str]:
        return self._splits

    @property
    def caching_permitted(self) -> bool:
        return self._caching_permitted

    @property
    def performs_internal_shuffling(self) -> bool:
        return self._performs_internal_shuffling

    @property
    def supports_arbitrary_sharding(self) -> bool:
        """Whether any number of shards works."""
        return True

    def list_shards(self, split: str) -> Sequence[str]:
        """Returns the names of the split's files or other parts."""
        return [split]

    @abc.abstractmethod
    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: ShardInfo | None = None,
        *,
        sequence_length: Mapping[str, int] | None = None,
        use_cached: bool = False,
        num_epochs: int | None = 1,
    ) -> tf.data.Dataset:
        """Returns one pass over the raw examples of a split."""

    def num_input_examples(self, split: str) -> int | None:
        """Returns the number of raw examples, or None if only a task's scan can tell."""
        self._check_split(split)
        return self._num_input_examples.get(split)

    def with_holdout(
        self, *, key: str | Sequence[str] | None = None, **shares: float
    ) -> DataSource:
        """Returns a source with new splits taken out of `train`, as in `validation=0.01`.

        A stable hash of the field or fields `key`, or else of the whole record, decides. So copies
        of a record stay together, and adding files moves no record to another split. A source that
        reads only some fields needs a `key`.
        """
        return _HoldoutSource(self, holdout.settled_key(key, self._chosen_fields()), shares)

    def _chosen_fields(self) -> Sequence[str] | None:
        """Returns the fields that the source was told to read, or None if it reads them all."""
        return None

    @property
    def _innermost(self) -> DataSource:
        """The source that reads the data, where this one only takes splits out of it."""
        return self

    def _check_split(self, split: str) -> None:
        if split not in self.splits:
            hint = choices(split, self.splits, "splits")
            raise TextmixError(f"There is no split {str(split)!r}. {hint}")

    def _open_split(
        self, split: str, lengths: Mapping[str, Any] | None = None, shard: ShardInfo = WHOLE
    ) -> OpenSplit:
        """Opens a split for the engine.

        `lengths` and `shard` are the run's and one of this host's. Only a subclass's own
        `get_dataset` needs them.
        """
        offered = {"sequence_length": lengths, "use_cached": False, "num_epochs": 1}
        taken = parameters(self.get_dataset)
        options: dict[str, Any] = {key: value for key, value in offered.items() if key in taken}

        def make(shuffle: bool, seed: int, shard: ShardInfo) -> tf.data.Dataset:
            shard_info = None if shard == WHOLE else shard
            return self.get_dataset(
                split=split, shuffle=shuffle, seed=seed, shard_info=shard_info, **options
            )

        return tfdata.tf_dataset.DatasetSplit(split, make, own_shard=shard)

    def _listing(self, split: str) -> Listing | None:
        """Returns the split's chunks, or None if its data comes as a `tf.data.Dataset`."""
        return None

    def _file_patterns(self, split: str) -> Sequence[str]:
        """Returns the patterns of a split's files, if each of those is read on its own."""
        return ()

    def _reads_files_apart(self, split: str) -> bool:
        """Returns whether a file's records stay the same when other files come and go."""
        return bool(self._file_patterns(split))

    def _file_names(
        self, split: str, listed: Sequence[files.File], naming: names.Naming = names.SHARED
    ) -> dict[str, str]:
        """Returns the name by which ids and caches call each file, by its path."""
        return names.file_names([file.path for file in listed], self._file_patterns(split), naming)

    def _identity(self, split: str) -> Any:
        """Returns the code and values that make a split that has no listing."""
        return self

    def _contents(
        self, split: str, listing: Listing | None = None
    ) -> tuple[Sequence[files.File], str]:
        """Returns the files that hold a split, and a digest of all else that decides its data.

        `listing` is that of the open split, if the caller has it.
        """
        if listing := listing or self._listing(split):
            return listing.files, listing.identity
        named, constants = tfdata.tf_dataset.contents(self._plain(split))
        return named, fingerprints.digest([self._identity(split), constants])

    def _revision(self, split: str) -> tuple[int, str]:
        """Returns a number that grows when textmix corrects a split's examples, and the reason."""
        return 1, ""

    def _plain(self, split: str) -> tf.data.Dataset:
        """Returns the user's own dataset for a split that has no listing, unshuffled."""
        return self.get_dataset(split=split, shuffle=False, seed=0, shard_info=None)


class EngineSource(DataSource):
    """A source of ours, whose `get_dataset` is the engine reading `_open_own_split`."""

    @abc.abstractmethod
    def _open_own_split(
        self, split: str, lengths: Mapping[str, Any] | None, shard: ShardInfo
    ) -> OpenSplit:
        """Like `_open_split`, whether or not a subclass has its own `get_dataset`."""

    def _is_overridden(self) -> bool:
        return type(self).get_dataset is not EngineSource.get_dataset

    def _open_split(
        self, split: str, lengths: Mapping[str, Any] | None = None, shard: ShardInfo = WHOLE
    ) -> OpenSplit:
        self._check_split(split)
        if self._is_overridden():
            return super()._open_split(split, lengths, shard)
        return self._open_own_split(split, lengths, shard)

    def _chunked_split(self, split: str, listing: Listing) -> OpenSplit:
        file_names = functools.partial(self._file_names, split, listing.files)
        return ChunkedSplit(split, listing, file_names, self._cuts_by_bytes)

    def get_dataset(
        self,
        split: str = "train",
        shuffle: bool = True,
        seed: int | None = None,
        shard_info: ShardInfo | None = None,
        *,
        sequence_length: Mapping[str, int] | None = None,
        use_cached: bool = False,
        num_epochs: int | None = 1,
    ) -> tf.data.Dataset:
        split = str(split or "train")
        self._check_split(split)
        shard = shard_info or WHOLE
        opened = self._open_own_split(split, None, shard)
        refuse_fieldless(opened)
        plan = source_passes.plan(opened.epochs, shuffle, seeds.or_random(seed), shard)
        if self._gives_ids:
            plan = dataclasses.replace(plan, schema=plan.schema.of_stored_ids(["targets"]))
        return tfdata.bridge.as_dataset(plan)


class ChunkedSource(EngineSource):
    """A source that lists its splits as chunks. The engine counts, shards and shuffles them."""

    _fields: Sequence[str] | None = None

    def _chosen_fields(self) -> Sequence[str] | None:
        return self._fields

    @abc.abstractmethod
    def _list(self, split: str) -> Listing:
        """Looks at the split as it is now, reading little. Each `get_dataset` calls it anew."""

    def _listing(self, split: str) -> Listing | None:
        self._check_split(split)
        return None if self._is_overridden() else self._list(split)

    def _open_own_split(
        self, split: str, lengths: Mapping[str, Any] | None, shard: ShardInfo
    ) -> OpenSplit:
        return self._chunked_split(split, self._list(split))

    def list_shards(self, split: str) -> Sequence[str]:
        self._check_split(split)
        return [file.path for file in self._list(split).files] or [split]

    def num_input_examples(self, split: str) -> int | None:
        """Returns the declared number of raw examples, or else counts them."""
        declared = super().num_input_examples(split)
        if declared is None and (listing := self._listing(split)):
            return sum(listing.counts())
        return declared


class _HoldoutSource(ChunkedSource):
    """What `with_holdout` returns."""

    def __init__(self, source: DataSource, key: holdout.Key, shares: Mapping[str, float]):
        super().__init__((), None, source.caching_permitted, source.performs_internal_shuffling)
        self._source = source
        self._gives_ids = source._gives_ids
        self._fields = source._chosen_fields()
        self._cuts_by_bytes = source._cuts_by_bytes
        self._depth: int = getattr(source, "_depth", -1) + 1
        self._shares = holdout.shares(key, shares, self._depth)
        if taken := sorted({"train", *getattr(source, "_splits", ())}.intersection(shares)):
            raise TextmixError(f"The source has a split {taken[0]!r} already. Choose another name.")

    @property
    def splits(self) -> Sequence[str]:
        own = self._source.splits
        new = [name for name in self._shares if name != "train"]
        if "train" not in own or set(own).intersection(new):
            raise TextmixError(
                f"with_holdout takes the new splits {new} out of 'train', but the source has the "
                f"splits {list(own)}. Name them otherwise."
            )
        return (*own, *new)

    @property
    def _innermost(self) -> DataSource:
        return self._source._innermost

    def _origin(self, split: str) -> str:
        self._check_split(split)
        return "train" if split in self._shares else split

    def _listing(self, split: str) -> Listing | None:
        whole = self._source._listing(self._origin(split))
        if whole is None or split not in self._shares:
            return whole
        options = whole.options and f"{whole.options} {self._shares[split]}"
        return dataclasses.replace(self._shares[split].of(whole), options=options)

    def _file_patterns(self, split: str) -> Sequence[str]:
        return self._source._file_patterns(self._origin(split))

    def _reads_files_apart(self, split: str) -> bool:
        return self._source._reads_files_apart(self._origin(split))

    def _file_names(
        self, split: str, listed: Sequence[files.File], naming: names.Naming = names.SHARED
    ) -> dict[str, str]:
        return self._source._file_names(self._origin(split), listed, naming)

    def _list(self, split: str) -> Listing:
        return self._listing(split)  # type: ignore[return-value]

    def _open_own_split(
        self, split: str, lengths: Mapping[str, Any] | None, shard: ShardInfo
    ) -> OpenSplit:
        if listing := self._listing(split):
            return self._chunked_split(split, listing)
        whole = self._source._open_split(self._origin(split), lengths, shard)
        return FilteredSplit(whole, self._shares[split].step) if split in self._shares else whole

    def _contents(
        self, split: str, listing: Listing | None = None
    ) -> tuple[Sequence[files.File], str]:
        if own := self._listing(split) if listing is None else listing:
            return own.files, own.identity
        named, identity = self._source._contents(self._origin(split))
        return named, f"{identity} {self._shares[split]}" if split in self._shares else identity

    def _revision(self, split: str) -> tuple[int, str]:
        return self._source._revision(self._origin(split))

    def list_shards(self, split: str) -> Sequence[str]:
        return self._source.list_shards(self._origin(split))

    def num_input_examples(self, split: str) -> int | None:
        if split in self._shares:
            return super().num_input_examples(split)
        return self._source.num_input_examples(split)
