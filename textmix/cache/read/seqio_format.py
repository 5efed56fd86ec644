"""Reads the caches that SeqIO writes: TFRecord files beside JSON descriptions."""

import copy
import glob
import json
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from textmix import files
from textmix.cache import identity
from textmix.cache.read.stored_split import StoredSplit
from textmix.core.errors import TextmixError
from textmix.core.steps import Schema, Step
from textmix.definitions import TaskDefinition
from textmix.readers.splits import OpenSplit
from textmix.sources.records import ProtoDataSource, TFExampleDataSource
from textmix.tfdata import mapping
from textmix.tfdata.tfexample import tfexample_ragged_length_key


def _json(folder: str, name: str) -> Any:
    try:
        return json.loads(files.read(files.join(folder, name)))
    except (OSError, ValueError) as error:
        raise TextmixError(f"Cannot read {files.join(folder, name)}: {error}") from error


def _stored(dtype: tf.DType) -> tf.DType:
    return dtype if dtype == tf.string else tf.float32 if dtype.is_floating else tf.int64


class SeqioSplit(StoredSplit):
    """A split of such a cache: it has no fingerprint, so it is never judged stale."""

    def __init__(self, folder: str, split: str):
        info = _json(folder, f"info.{split}.json")
        self._stats: dict[str, int] = _json(folder, f"stats.{split}.json")
        count = info.get("num_shards", 0)
        features = info.get("features", {})
        self._specs = {k: tf.TensorSpec(f["shape"], f["dtype"]) for k, f in features.items()}
        paths = [
            files.join(folder, f"{split}.tfrecord-{i:05d}-of-{count:05d}") for i in range(count)
        ]
        if not paths or not features:
            raise TextmixError(f"The cache in {folder} has no examples of the split {split!r}.")
        present = files.match(files.join(glob.escape(folder), f"{glob.escape(split)}.tfrecord-*"))
        sizes = {file.path.rpartition("/")[2]: file.size for file in present}
        for path in paths:  # SeqIO leaves shards empty only when examples are few.
            size = sizes.get(path.rpartition("/")[2])
            if size is None or (not size and self.stats["examples"] >= 20 * count):
                raise TextmixError(f"The shard {path} is missing or empty. Cache the task again.")
        self._extras = self._extra_keys(paths)
        described = {key: tf.io.RaggedFeature(tf.int64) for key in self._extras}
        for key, spec in self._specs.items():
            fixed = spec.shape.is_fully_defined()
            kind = _stored(spec.dtype)
            described[key] = (
                tf.io.FixedLenFeature(spec.shape, kind) if fixed else tf.io.RaggedFeature(kind)
            )
        self.source = TFExampleDataSource({split: paths}, described)

    @property
    def version(self) -> None:
        return None

    @property
    def stats(self) -> Mapping[str, int]:
        return self._stats

    def _extra_keys(self, paths: list[str]) -> list[str]:
        """Returns the keys under which the first record holds shapes and row lengths."""
        if all(spec.shape.rank < 2 for spec in self._specs.values()):
            return []
        records = ProtoDataSource({"all": paths}, lambda record: record).get_dataset("all", False)
        first = tf.train.Example.FromString(next(records.as_numpy_iterator(), b""))
        extra_keys = sorted(first.features.feature.keys() - self._specs.keys())
        if sparse := [key for key in extra_keys if key.startswith("_sp:")]:
            raise TextmixError(f"The cache holds the sparse feature {sparse[0]}. Cache it again.")
        return extra_keys

    def _shaped(self, key: str, record: dict[str, Any]) -> Any:
        flat = record[key]
        shape = self._specs[key].shape
        names = [tfexample_ragged_length_key(key, dim) for dim in range(shape.rank)]
        if lengths := [record[name] for name in names if name in self._extras]:
            return tf.RaggedTensor.from_nested_row_lengths(flat, lengths)
        if shape.is_fully_defined() or shape.rank == 1:
            return flat
        sizes = record.get(f"_sh:{key}", [-1 if size is None else size for size in shape])
        return tf.ensure_shape(tf.reshape(flat, sizes), shape)

    def restore_step(self, schema: Schema) -> Step:
        flat = all(spec.shape.rank < 2 for spec in self._specs.values())

        def restore(record: dict[str, Any]) -> dict[str, Any]:
            features = {key: self._shaped(key, record) for key in self._specs}
            return {
                key: value
                if value.dtype == self._specs[key].dtype
                else tf.cast(value, self._specs[key].dtype)
                for key, value in features.items()
            }

        return mapping.map_step(restore, schema, batched=flat)

    def identity(self, is_format1: bool = False) -> str:
        return identity.sampled_digest(self.source, self.source.splits[0])

    def open(self, task: TaskDefinition) -> OpenSplit:
        records = copy.copy(self.source._open_split(self.source.splits[0]))
        records.has_ids = False  # The places of its records say nothing of the documents.
        return records

    def first_steps(self, schema: Schema) -> list[Step]:
        return [self.restore_step(schema)]
