"""The names of `seqio.dataset_providers`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from textmix.compiler import arguments
from textmix.compiler.tasks import Trimming
from textmix.core import providers
from textmix.core.exports import lazy_exports
from textmix.core.lazy import tf
from textmix.registry import batches

if TYPE_CHECKING:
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
    from textmix.core.providers import DatasetProviderBase, SourceInfo
    from textmix.registry.registries import DatasetProviderRegistry
    from textmix.seqio._annotations import (
        DatasetFnCallable,
        DatasetReaderType,
        DataSourceInterface,
        DecodeFnType,
        MetricFnCallable,
        MixtureRate,
        SampleFn,
        SubtaskOrName,
    )

__getattr__, __dir__, __all__ = lazy_exports(globals(), "SHUFFLE_BUFFER_SIZE", "get_dataset")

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
    given = arguments.checked(
        dataset_split,
        task_feature_lengths,
        shuffle=shuffle,
        seed=seed,
        num_epochs=num_epochs,
        shard_info=shard_info,
        use_cached=use_cached,
    )
    provider = providers.find(mixture_or_task_name)
    trimming = Trimming.of(trim_output_features)
    plan = batches.rows_plan(
        provider, given, feature_converter, settles=False, trimming=trimming, batch_size=batch_size
    )
    return batches.batched(plan, batch_size, drop_remainder=True)
