"""Tools that batch and sample any `tf.data.Dataset`, textmix's own among them."""

from textmix.batching.buckets import bucketed_batch
from textmix.batching.components import map_all_components, map_one_component
from textmix.batching.features import (
    create_bytes_feature,
    create_float_feature,
    create_int_feature,
)
from textmix.batching.poisson import PoissonBatch, poisson_batches
from textmix.batching.records import TfRecordsProcessor
from textmix.batching.synthetic import generate_input_fn
from textmix.batching.transform import transform_dataset
from textmix.batching.wrapper import DataSpecs, TensorflowDataset
from textmix.tfdata.batch_detection import batch_size_of, is_batched

__all__ = [
    "DataSpecs",
    "PoissonBatch",
    "TensorflowDataset",
    "TfRecordsProcessor",
    "batch_size_of",
    "bucketed_batch",
    "create_bytes_feature",
    "create_float_feature",
    "create_int_feature",
    "generate_input_fn",
    "is_batched",
    "map_all_components",
    "map_one_component",
    "poisson_batches",
    "transform_dataset",
]
