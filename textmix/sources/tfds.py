"""The source over TensorFlow Datasets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from textmix.core.shards import ShardInfo
from textmix.files import PathLike
from textmix.readers.chunks import Listing
from textmix.readers.splits import OpenSplit
from textmix.sources.base import EngineSource
from textmix.tfdata.tfds_loader import LazyTfdsLoader, TfdsSplit


class TfdsDataSource(EngineSource):
    """Reads a TFDS dataset stored as TFRecord, ArrayRecord or Parquet, preparing it if need be.

    Args:
      tfds_name: The dataset, as "name/config:version". None if `splits` holds `TfdsSplit`s.
      tfds_data_dir: Where TFDS keeps its data.
      splits: The splits to offer, or a dict from each to a split or slice of the dataset, such as
        "train[:90%]", or to a `TfdsSplit`. By default, all of the dataset's.
      caching_permitted: Whether tasks over this source may be cached.
      decoders: What `tfds.load` takes as `decoders`.
      tfds_builder_kwargs: More arguments for the builder, such as `config`.
      read_only: Whether to use only prepared files, and never the builder's code.
    """

    def __init__(
        self,
        tfds_name: str | None = None,
        tfds_data_dir: PathLike | None = None,
        splits: Iterable[str] | Mapping[str, str | TfdsSplit] | None = None,
        caching_permitted: bool = True,
        decoders: Any = None,
        tfds_builder_kwargs: Mapping[str, Any] | None = None,
        read_only: bool = False,
    ):
        super().__init__(splits or (), None, caching_permitted)
        split_map = splits if isinstance(splits, Mapping) else None
        self._tfds_dataset = LazyTfdsLoader(
            tfds_name, tfds_data_dir, split_map, decoders, tfds_builder_kwargs, read_only
        )

    @property
    def tfds_dataset(self) -> LazyTfdsLoader:
        return self._tfds_dataset

    @property
    def splits(self) -> Sequence[str]:
        return self._splits or tuple(map(str, self.tfds_dataset._prepared(None).info.splits))

    def _check_split(self, split: str) -> None:
        """With no list of splits, TFDS judges the name, so that any slice works."""
        if self._splits:
            super()._check_split(split)

    def list_shards(self, split: str) -> Sequence[str]:
        self._check_split(split)
        return [str(part.filename) for part in self.tfds_dataset.files(split)]

    def num_input_examples(self, split: str) -> int | None:
        self._check_split(split)
        return self.tfds_dataset.size(split)

    def _open_own_split(
        self, split: str, lengths: Mapping[str, Any] | None, shard: ShardInfo
    ) -> OpenSplit:
        if listing := self.tfds_dataset._listing(split):
            return self._chunked_split(split, listing)
        return self.tfds_dataset._dataset_split(split)

    def _listing(self, split: str) -> Listing | None:
        self._check_split(split)
        return None if self._is_overridden() else self.tfds_dataset._listing(split)

    def _identity(self, split: str) -> Any:
        self.tfds_dataset._builder(split)
        return self, self.tfds_dataset.resolved_tfds_name(split)
