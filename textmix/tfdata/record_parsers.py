"""Decodes blocks of serialized records with TensorFlow's parsers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from textmix.core import columns, specs
from textmix.core.steps import describe
from textmix.files import storage
from textmix.tfdata.mapping import Traced

RECORD = specs.TEXT


@dataclasses.dataclass(frozen=True)
class Parser:
    """Turns a column of records into one of examples, and says what is wrong with bad ones."""

    spec: specs.Spec
    run: Callable[[pa.Array], pa.Array]
    nondeterminism: str | None = None

    def __call__(self, records: pa.Array) -> tuple[pa.Array, dict[int, str]]:
        if not len(records):
            return specs.empty(self.spec), {}
        if columns.lengths(records).max() > storage.MAX_RECORD_BYTES:
            fault = f"{storage.TOO_LARGE} Cut it into smaller ones."
        else:
            try:
                return self.run(records), {}
            except tf.errors.OpError as error:
                fault = f"cannot parse the record: {describe(error).strip().rstrip('.')}."
        if len(records) == 1:
            return specs.empty(self.spec), {0: fault}
        half = len(records) // 2
        early, faults = self(records[:half])
        late, later = self(records[half:])
        faults |= {half + index: fault for index, fault in later.items()}
        return pa.concat_arrays([early, late]), faults


def one_by_one(decode: Callable[[tf.Tensor], Any]) -> Parser:
    """Returns the parser that runs a function of one record, in a graph loop."""
    traced = Traced(decode, RECORD)
    return Parser(traced.spec, traced, traced.nondeterminism)


def all_at_once(decode: Callable[[tf.Tensor], Any]) -> Parser:
    """Returns the parser that runs a function of a vector of records."""
    traced = Traced(tf.autograph.experimental.do_not_convert(decode), RECORD, batched=True)
    return Parser(traced.spec, traced)


def for_blocks(feature: Any) -> Any:
    """Returns the feature that gives a block the values that this one gives each example."""
    if isinstance(feature, tf.io.FixedLenFeature):
        return feature
    is_list = (
        isinstance(feature, tf.io.VarLenFeature)
        or (isinstance(feature, tf.io.RaggedFeature) and not feature.partitions)
        or (
            isinstance(feature, tf.io.FixedLenSequenceFeature)
            and feature.allow_missing
            and tf.TensorShape(feature.shape).rank == 0
        )
    )
    key = getattr(feature, "value_key", None)
    return tf.io.RaggedFeature(feature.dtype, key, row_splits_dtype=tf.int64) if is_list else None


def _as_sparse(column: pa.Array) -> pa.Array:
    sizes = columns.lengths(column)
    parts = {
        "dense_shape": columns.rows(sizes, np.ones_like(sizes)),
        "indices": columns.rows(columns.positions(sizes), sizes),
        "values": column,
    }
    return columns.struct(parts, len(column))


def examples(description: Mapping[str, Any]) -> Parser:
    """Returns the parser that gives what `tf.io.parse_single_example` gives."""
    features = {key: for_blocks(feature) for key, feature in description.items()}
    if any(feature is None for feature in features.values()):
        return one_by_one(lambda record: tf.io.parse_single_example(record, description))
    dense = all_at_once(lambda records: tf.io.parse_example(records, features))
    sparse = {
        key: specs.sparse([None], feature.dtype)
        for key, feature in description.items()
        if isinstance(feature, tf.io.VarLenFeature)
    }

    def run(records: pa.Array) -> pa.Array:
        fields = columns.fields(dense.run(records))
        return columns.struct(
            fields | {key: _as_sparse(fields[key]) for key in sparse}, len(records)
        )

    return Parser(dense.spec | sparse, run)
