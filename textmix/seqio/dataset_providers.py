"""The names of `seqio.dataset_providers`."""

from collections.abc import Mapping

import tensorflow as tf

from textmix import (
    CacheDatasetPlaceholder,
    ContinuousFeature,
    DataSource,
    Feature,
    FeatureConverter,
    FileDataSource,
    FunctionDataSource,
    Mixture,
    MixtureRegistry,
    PassThroughVocabulary,
    ProtoDataSource,
    ShardInfo,
    Task,
    TaskRegistry,
    TextLineDataSource,
    TfdsDataSource,
    TFExampleDataSource,
    Vocabulary,
    get_mixture_or_task,
    get_subtasks,
)
from textmix import get_mixture_or_task as maybe_get_mixture_or_task
from textmix.definitions import base
from textmix.definitions.base import DatasetProviderBase, SourceInfo
from textmix.engine.requests import read_request
from textmix.providers import batches
from textmix.providers.registry import DatasetProviderRegistry

__all__ = [
    "SHUFFLE_BUFFER_SIZE",
    "CacheDatasetPlaceholder",
    "ContinuousFeature",
    "DataSource",
    "DatasetProviderBase",
    "DatasetProviderRegistry",
    "Feature",
    "FeatureConverter",
    "FileDataSource",
    "FunctionDataSource",
    "Mixture",
    "MixtureRegistry",
    "PassThroughVocabulary",
    "ProtoDataSource",
    "ShardInfo",
    "SourceInfo",
    "TFExampleDataSource",
    "Task",
    "TaskRegistry",
    "TextLineDataSource",
    "TfdsDataSource",
    "Vocabulary",
    "get_dataset",
    "get_mixture_or_task",
    "get_subtasks",
    "maybe_get_mixture_or_task",
]

SHUFFLE_BUFFER_SIZE = 1000


def get_dataset(
    mixture_or_task_name: str | Task | Mixture,
    task_feature_lengths: Mapping[str, int],
    feature_converter: FeatureConverter,
    dataset_split: str = "train",
    use_cached: bool = False,
    shuffle: bool = False,
    num_epochs: int | None = 1,
    shard_info: ShardInfo | None = None,
    verbose: bool = True,
    seed: int | None = None,
    batch_size: int | None = None,
    trim_output_features: bool = True,
) -> tf.data.Dataset:
    """`textmix.get_dataset` with SeqIO's signature. A last short batch is dropped."""
    options = {"use_cached": use_cached, "shuffle": shuffle, "trims": trim_output_features}
    request = read_request(
        dataset_split, task_feature_lengths, seed, shard_info, num_epochs, **options
    )
    plan = batches.rows_plan(base.find(mixture_or_task_name), request, feature_converter)
    return batches.batched(plan, batch_size, drop_remainder=True)
