"""Batches from folders of TFRecord files."""

import abc
import glob
from typing import Any

import tensorflow as tf

from textmix import files
from textmix.batching.transform import transform_dataset
from textmix.core.errors import TextmixError, check_positive

_NAMES = ("*.tfrecord", "*.tfrecord-*-of-*")


class TfRecordsProcessor(abc.ABC):
    """Reads every `.tfrecord` file of one or more folders. A subclass gives `map_fn`.

    The steps and their options are those of `transform_dataset`. `use_multiple_workers` is
    accepted and changes nothing: records are sharded whenever an input context is given.
    """

    def __init__(
        self,
        data_dir: files.Patterns,
        batch_size: int,
        shuffle: bool = True,
        shuffle_seed: int | None = None,
        shuffle_buffer: int | None = None,
        repeat: bool = True,
        use_multiple_workers: bool = False,
        n_parallel_reads: int = 4,
        map_before_batch: bool = False,
        skip_steps: int = 0,
    ) -> None:
        check_positive("batch_size", batch_size)
        if n_parallel_reads != tf.data.AUTOTUNE:
            check_positive("n_parallel_reads", n_parallel_reads)
        self.data_dir = data_dir
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.shuffle_seed = shuffle_seed
        self.shuffle_buffer = shuffle_buffer
        self.repeat = repeat
        self.use_multiple_workers = use_multiple_workers
        self.n_parallel_reads = n_parallel_reads
        self.map_before_batch = map_before_batch
        self.skip_steps = skip_steps

    @abc.abstractmethod
    def map_fn(self, raw_record: tf.Tensor) -> Any:
        """Parses a batch of serialized records, or one record with `map_before_batch`."""

    def batch_fn(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Batches the records. Override it to pad, to bucket or to drop a short last batch."""
        return dataset.batch(self.batch_size)

    def create_tf_dataset(
        self, is_training: bool = True, input_context: tf.distribute.InputContext | None = None
    ) -> tf.data.Dataset:
        """Returns the batches. Each record goes to exactly one pipeline of `input_context`."""
        paths = self._paths()
        index = 0
        count = 1
        if input_context is not None:
            index = input_context.input_pipeline_id
            count = input_context.num_input_pipelines
        if len(paths) % count == 0:  # Whole files where they divide evenly, else a share of each.
            paths = paths[index::count]
            index = 0
            count = 1
        numbered = tf.data.Dataset.from_tensor_slices(paths).enumerate()
        if is_training and self.shuffle:
            numbered = numbered.shuffle(len(paths), seed=self.shuffle_seed)
        records = numbered.interleave(
            # The offset turns with the file, so that no pipeline gets every odd record out.
            lambda number, path: tf.data.TFRecordDataset(path).shard(
                count, (index + number) % count
            ),
            cycle_length=self.n_parallel_reads,
            num_parallel_calls=self.n_parallel_reads,
        )
        return transform_dataset(
            records,
            self.map_fn,
            self.batch_size,
            is_training,
            self.shuffle,
            shuffle_buffer=self.shuffle_buffer,
            repeat=self.repeat,
            seed=self.shuffle_seed,
            map_before_batch=self.map_before_batch,
            batch_fn=self.batch_fn,
            skip_steps=self.skip_steps,
        )

    def _paths(self) -> list[str]:
        paths: set[str] = set()
        for folder in files.as_patterns(self.data_dir):
            matches = files.list_files([files.join(glob.escape(folder), name) for name in _NAMES])
            if not matches:
                raise TextmixError(f"There is no .tfrecord file in {folder!r}. Check data_dir.")
            paths.update(matches)
        if not paths:
            raise TextmixError("data_dir is an empty list. Give at least one folder.")
        return sorted(paths)
