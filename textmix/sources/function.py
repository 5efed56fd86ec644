"""Sources whose examples come from a user's tf.data code."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from textmix import files, fingerprints
from textmix.core.errors import TextmixError
from textmix.core.functions import function_name, parameters
from textmix.core.shards import ShardInfo
from textmix.readers.chunks import ChunkReader, Listing, Location, Records
from textmix.readers.splits import OpenSplit
from textmix.sources.base import ChunkedSource, EngineSource
from textmix.tfdata import nondeterminism, tensor_codec, tf_dataset


class FunctionDataSource(EngineSource):
    """Examples from `dataset_fn(split, shuffle_files)`, which may also take `seed`.

    Each shard reads the whole dataset and keeps every n-th example.
    """

    def __init__(
        self,
        dataset_fn: Callable[..., tf.data.Dataset],
        splits: Iterable[str],
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
    ):
        super().__init__(splits, num_input_examples, caching_permitted)
        names = parameters(dataset_fn)
        if not {"split", "shuffle_files"} <= set(names):
            raise TextmixError(
                f"dataset_fn must take (split, shuffle_files) and may take seed, but "
                f"{function_name(dataset_fn)} takes ({', '.join(names)})."
            )
        self._dataset_fn = dataset_fn

    def _make(self, split: str, shuffle: bool, seed: int) -> tf.data.Dataset:
        options = {"seed": seed} if "seed" in parameters(self._dataset_fn) else {}
        return self._dataset_fn(split=split, shuffle_files=shuffle, **options)

    def _open_own_split(
        self, split: str, lengths: Mapping[str, Any] | None, shard: ShardInfo
    ) -> OpenSplit:
        return tf_dataset.DatasetSplit(
            split, lambda shuffle, seed, _: self._make(split, shuffle, seed)
        )

    def _plain(self, split: str) -> tf.data.Dataset:
        return super()._plain(split) if self._is_overridden() else self._make(split, False, 0)

    def _identity(self, split: str) -> Any:
        return self if self._is_overridden() else self._dataset_fn


class FileDataSource(ChunkedSource):
    """Examples from `read_file_fn(path)`, called for each file with a string tensor.

    `file_shuffle_buffer_size`, `cycle_length` and `block_length` are accepted and change nothing.
    """

    def __init__(
        self,
        read_file_fn: Callable[[tf.Tensor], tf.data.Dataset],
        split_to_filepattern: Mapping[str, files.Patterns],
        num_input_examples: Mapping[str, int] | None = None,
        caching_permitted: bool = True,
        file_shuffle_buffer_size: int | None = None,
        cycle_length: int = 16,
        block_length: int = 16,
        performs_internal_shuffling: bool = False,
    ):
        super().__init__(
            split_to_filepattern, num_input_examples, caching_permitted, performs_internal_shuffling
        )
        self._reader = read_file_fn
        self._split_to_filepattern = {
            split: files.as_patterns(patterns) for split, patterns in split_to_filepattern.items()
        }

    def _read(self, path: str) -> Iterator[Records]:
        try:
            yield from map(Records, tf_dataset.pieces(self._reader(tf.constant(path))))
        except TextmixError as error:
            raise TextmixError(f"{path}: {error}") from error

    def _list(self, split: str) -> Listing:
        split_files = files.require(self._split_to_filepattern[split])
        chunks = [
            ChunkReader(
                functools.partial(self._read, file.path),
                file.size,
                lambda record, path=file.path: Location(path, record + 1, "record"),  # type: ignore[misc]
                group=file.path,
            )
            for file in split_files
        ]
        sample = self._reader(tf.constant(split_files[0].path))
        disorder = nondeterminism.examine(sample).disorder
        identity = fingerprints.digest(self._reader)
        return Listing(
            tensor_codec.from_tf_spec(sample.element_spec),
            chunks,
            split_files,
            identity,
            nondeterminism=[disorder] if disorder else [],
        )
