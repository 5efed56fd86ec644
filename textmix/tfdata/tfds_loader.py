"""Finds, prepares and reads TensorFlow Datasets, building nothing until asked."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds
from absl import logging

from textmix import fingerprints
from textmix.core import seeds
from textmix.core.errors import TextmixError, choices
from textmix.core.shards import WHOLE, ShardInfo
from textmix.files import PathLike
from textmix.order.orders import LaneOrder
from textmix.readers import source_passes
from textmix.readers.budgets import Budget
from textmix.readers.chunked import ListedChunks
from textmix.readers.chunks import Listing
from textmix.readers.splits import Epochs, OpenSplit
from textmix.runtime import settings
from textmix.tfdata import bridge, tf_dataset, tfds_files

_overrides: dict[str, Any] = {"data_dir": None, "read_config": None}
settings.share(__name__, "_overrides")
_builders: dict[tuple[Any, ...], Any] = {}  # Shared, as many tasks often read one dataset.
_lock = threading.RLock()


def set_tfds_data_dir_override(tfds_data_dir: PathLike | None) -> None:
    """Makes every loader use this data directory in place of its own. None undoes it."""
    _overrides["data_dir"] = tfds_data_dir and os.fspath(tfds_data_dir)


def set_tfds_read_config_override(tfds_read_config: Any) -> None:
    """Makes every loader read with this `tfds.ReadConfig`. None undoes it.

    `add_tfds_id`, `file_format` and `experimental_interleave_sort_fn` take effect. The other
    fields tune TFDS's own reader, which runs only for builders that have no record files.
    """
    _overrides["read_config"] = tfds_read_config


@dataclasses.dataclass(frozen=True)
class TfdsSplit:
    """A split or slice, such as "train[:90%]", of a TFDS dataset."""

    dataset: str
    split: str | None
    data_dir: str | None = None


class LazyTfdsLoader:
    """A TFDS dataset, or one for each split. A dataset is prepared when its data is first needed.

    Args:
      name: The dataset, as "name/config:version". None if `split_map` holds `TfdsSplit`s.
      data_dir: Where TFDS keeps its data.
      split_map: For each split, a split or slice of the dataset, or a `TfdsSplit`.
      decoders: What `tfds.load` takes as `decoders`.
      builder_kwargs: More arguments for the builder, such as `config`.
      read_only: Whether to use only prepared files, and never the builder's code.
    """

    def __init__(
        self,
        name: str | None = None,
        data_dir: PathLike | None = None,
        split_map: Mapping[str, str | TfdsSplit] | None = None,
        decoders: Any = None,
        builder_kwargs: Mapping[str, Any] | None = None,
        read_only: bool = False,
    ):
        self._split_map = dict(split_map or {})
        own = [isinstance(split, TfdsSplit) for split in self._split_map.values()]
        if not name and not (own and all(own)):
            raise TextmixError("Give the name of a TFDS dataset, or a TfdsSplit for each split.")
        self._name = name
        self._data_dir = os.fspath(data_dir) if data_dir else None
        self._decoders = decoders
        self._read_only = read_only
        self._builder_kwargs = dict(builder_kwargs or {})

    def __repr__(self) -> str:
        return f"LazyTfdsLoader(name={self._name!r}, data_dir={self.data_dir!r})"

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def tfds_splits(self) -> Mapping[str, TfdsSplit] | None:
        """The splits that name a dataset of their own, if any do."""
        return {k: v for k, v in self._split_map.items() if isinstance(v, TfdsSplit)} or None

    @property
    def data_dir(self) -> str | None:
        return _overrides["data_dir"] or self._data_dir

    def override_data_dir(self, data_dir: PathLike) -> None:
        self._data_dir = os.fspath(data_dir)

    @property
    def read_config(self) -> Any:
        return _overrides["read_config"] or tfds.ReadConfig()

    def set_decoders(self, decoders: Any) -> None:
        self._decoders = decoders

    def get_split_params(self, split: str | None = None) -> tuple[str | None, str | None]:
        """Returns the dataset and the data directory that a split comes from."""
        if isinstance(own := self._own_split(split), TfdsSplit):
            folder = _overrides["data_dir"] or own.data_dir or self._data_dir
            return own.dataset, os.fspath(folder) if folder else None
        return self._name, self.data_dir

    def _own_split(self, split: str | None) -> str | TfdsSplit | None:
        if split is None or not self._split_map:
            return split
        if split not in self._split_map:
            hint = choices(split, self._split_map, "splits")
            raise TextmixError(f"There is no split {str(split)!r}. {hint}")
        return self._split_map[split]

    def _tfds_split(self, split: str) -> Any:
        own = self._own_split(split)
        return (own.split or split) if isinstance(own, TfdsSplit) else own

    def _key(self, split: str | None) -> tuple[Any, ...]:
        options = fingerprints.digest(self._builder_kwargs)
        return *self.get_split_params(split), options, self._read_only

    def is_memoized(self, split: str | None = None) -> bool:
        """Returns whether a split's builder has been made."""
        return self._key(split) in _builders

    def resolved_tfds_name(self, split: str | None = None) -> str | None:
        """Returns the dataset's name. Once loaded, it has its exact version and its config."""
        if not self.is_memoized(split):
            return self.get_split_params(split)[0]
        namespace = tfds.core.naming.parse_builder_name_kwargs(self._dataset(split))[0].namespace
        name, _, version = self._builder(split).info.full_name.rpartition("/")
        return f"{namespace}:{name}:{version}" if namespace else f"{name}:{version}"

    def _dataset(self, split: str | None) -> str:
        if (name := self.get_split_params(split)[0]) is None:
            raise TextmixError(
                f"Each split has a dataset of its own. Name one of: {', '.join(self._split_map)}."
            )
        return name

    def builder_cls(self, split: str | None = None) -> type | None:
        """Returns the class of a split's builder, or None if its code is unknown."""
        name, _ = tfds.core.naming.parse_builder_name_kwargs(self._dataset(split))
        try:
            return tfds.builder_cls(str(name))
        except tfds.core.DatasetNotFoundError:
            return None

    def _builder(self, split: str | None) -> Any:
        name = self._dataset(split)
        data_dir = self.get_split_params(split)[1]
        options = self._builder_kwargs | ({"data_dir": data_dir} if data_dir else {})
        with _lock:
            if (key := self._key(split)) not in _builders:
                files_only = tfds.core.read_only_builder.builder_from_files
                try:
                    _builders[key] = (files_only if self._read_only else tfds.builder)(
                        name, **options
                    )
                except (ValueError, TypeError, AssertionError) as error:
                    # TFDS follows its message with its whole catalogue.
                    reason = str(error).split("Available datasets:")[0].strip()
                    raise TextmixError(
                        f"Cannot load the TFDS dataset {name!r} from {data_dir or 'TFDS_DATA_DIR'}:"
                        f" {reason} Check its name and directory, and import its builder's module."
                    ) from error
            return _builders[key]

    def _prepared(self, split: str | None) -> Any:
        builder = self._builder(split)
        with _lock:
            if not builder.info.splits:
                logging.warning("Preparing %s in %s.", builder.info.full_name, builder.data_dir)
                config = tfds.download.DownloadConfig(try_download_gcs=False)
                builder.download_and_prepare(download_config=config)
        return builder

    @property
    def builder(self) -> Any:
        return self._builder(None)

    @property
    def info(self) -> Any:
        return self.builder.info

    def _split_info(self, split: str) -> Any:
        info = self._prepared(split).info
        wanted = self._tfds_split(split)
        try:
            return info.splits[wanted]
        except (KeyError, ValueError, AssertionError) as error:
            raise TextmixError(
                f"{info.full_name} cannot give the split {wanted!r}: {error} "
                f"{choices(wanted, info.splits, 'splits')}"
            ) from error

    def files(self, split: str) -> Sequence[Any]:
        """Returns TFDS's file instructions for a split: each a file, and a range of its records."""
        return self._split_info(split).file_instructions

    def size(self, split: str) -> int | None:
        """Returns the number of examples in a split."""
        return self._split_info(split).num_examples

    def _listing(self, split: str) -> Listing | None:
        builder = self._builder(split)
        config = self.read_config
        if not tfds_files.is_listable(builder, config):
            return None
        return tfds_files.listing(builder, self.files(split), self._decoders, config)

    def _dataset_split(self, split: str) -> OpenSplit:
        """Opens a split that has no listing, through TFDS's own reader."""

        def make(shuffle: bool, seed: int, shard: ShardInfo) -> tf.data.Dataset:
            return self._prepared(split).as_dataset(
                split=self._tfds_split(split),
                shuffle_files=shuffle,
                decoders=self._decoders,
                read_config=dataclasses.replace(self.read_config, shuffle_seed=seed),
            )

        return tf_dataset.DatasetSplit(split, make)

    def load(
        self,
        split: str | None,
        shuffle_files: bool,
        seed: int | None = None,
        shard_info: ShardInfo | None = None,
    ) -> tf.data.Dataset:
        """Returns the examples of a split, or of one of its even shards."""
        split = split or "train"
        listing = self._listing(split)
        epochs_of = _listed_epochs(split, listing) if listing else self._dataset_split(split).epochs
        seed = seeds.or_random(seed)
        plan = source_passes.plan(epochs_of, shuffle_files, seed, shard_info or WHOLE)
        return bridge.as_dataset(plan)

    def load_shard(
        self, file_instruction: Any, shuffle_files: bool = False, seed: int | None = None
    ) -> tf.data.Dataset:
        """Returns the examples of one of the instructions that `files` gives."""
        owners = (name for name in self.tfds_splits or () if file_instruction in self.files(name))
        builder = self._prepared(next(owners, None))
        listing = tfds_files.listing(builder, [file_instruction], self._decoders, self.read_config)
        epochs_of = _listed_epochs("", listing)
        plan = source_passes.plan(epochs_of, shuffle_files, seeds.or_random(seed), WHOLE)
        return bridge.as_dataset(plan)


def _listed_epochs(split: str, listing: Listing) -> Callable[[LaneOrder, Budget], Epochs]:
    return functools.partial(ListedChunks(split, listing).epochs, keeps_neighbours=False)
