"""Derives a task or mixture from another: with a new vocabulary, less data, or fewer tasks."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from textmix import files, fingerprints
from textmix.core import providers
from textmix.core.dtypes import dtype_of
from textmix.core.errors import TextmixError, check_positive
from textmix.core.functions import parameters
from textmix.core.shards import ShardInfo
from textmix.definitions import Provider, tasks_of
from textmix.preprocessors.placeholder import CacheDatasetPlaceholder
from textmix.readers.chunks import Listing
from textmix.readers.splits import OpenSplit
from textmix.registry.mixture import Mixture
from textmix.registry.registries import MixtureRegistry, TaskRegistry
from textmix.registry.task import Task
from textmix.sources.base import DataSource
from textmix.sources.function import FunctionDataSource
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.feature import ContinuousFeature, Feature


def _remixed(
    mixture: Mixture, name: str, replace: Callable[[Provider], Provider | None]
) -> Mixture:
    """Returns a mixture with the same rates and options. A member replaced by None is left out."""
    stages = {
        start: [(new, rate) for member, rate in members if (new := replace(member)) is not None]
        for start, members in mixture._stages.items()
    }
    caps = mixture._max_epochs
    if isinstance(caps, Mapping):  # A derived task's name ends in that of its original.
        kept = [member for members in stages.values() for member, _ in members]
        names = {task.name for member in kept for task in tasks_of(member)}
        caps = {new: caps[old] for old in caps for new in names if f".{new}".endswith(f".{old}")}

    remixed = copy.copy(mixture)
    Mixture.__init__(
        remixed,
        name,
        stages.pop(0),
        sample_fn=mixture._sample_fn,
        source_info=mixture.source_info,
        rate_unit=mixture._rate_unit,
        stages=stages,
        stage_unit=mixture._stage_unit,
        stop_on_empty_dataset=mixture._stop_on_empty,
        max_epochs=caps,
    )
    return remixed


def _register(members: Sequence[Provider]) -> None:
    """Registers all of them, or none."""
    registered = {*providers.TASKS, *providers.MIXTURES}
    if taken := [member.name for member in members if member.name in registered]:
        raise TextmixError(
            f"{taken} are already registered. Choose another name, or pass "
            "add_to_seqio_registry=False."
        )
    for provider in members:
        registry = MixtureRegistry if isinstance(provider, Mixture) else TaskRegistry
        registry.add_provider(provider.name, provider)


def _derived(
    original: Provider | str,
    new_name: str,
    changes: Callable[[Task], dict[str, Any]],
    register: bool,
) -> Any:
    """Changes each task. A member of a mixture is named `<the mixture's new name>.<its name>`."""
    made: dict[str, Any] = {}

    def derive(provider: Provider, name: str) -> Provider:
        if name not in made and isinstance(provider, Mixture):
            made[name] = _remixed(provider, name, lambda m: derive(m, f"{name}.{m.name}"))
        elif name not in made and isinstance(provider, Task):
            made[name] = provider.replace(name=name, **changes(provider))
            if provider._base and name != new_name:  # Subsets go on sharing one cache.
                made[name]._base = derive(provider._base, f"{new_name}.{provider._base.name}")
        elif name not in made:
            raise TextmixError(f"{provider.name!r} is neither a Task nor a Mixture.")
        return made[name]

    derived = derive(providers.find(original), new_name)
    _register(list(made.values()) if register else [])
    return derived


def mixture_or_task_with_new_vocab(
    mixture_or_task: Task | Mixture | str,
    new_mixture_or_task_name: str,
    *,
    new_vocab: Vocabulary | None = None,
    new_output_features: Mapping[str, Feature] | None = None,
    add_to_seqio_registry: bool = True,
    add_cache_placeholder: bool = False,
    validate_features: bool = True,
) -> Task | Mixture:
    """Returns a copy of a task or mixture that tokenizes with another vocabulary.

    Args:
      mixture_or_task: The original, which stays as it is.
      new_mixture_or_task_name: The copy's name. A mixture's members get `<name>.<member>`.
      new_vocab: The vocabulary of every feature that holds tokens.
      new_output_features: The features, in place of `new_vocab`.
      add_to_seqio_registry: Whether to register the copy and its members.
      add_cache_placeholder: Whether to give a `CacheDatasetPlaceholder` to each task that has
        none: before the first step that takes `sequence_length`, or else at the end.
      validate_features: Whether `new_output_features` must keep the names, types and ranks.
    """
    if (new_vocab is None) == (new_output_features is None):
        raise TextmixError("Pass exactly one of new_vocab and new_output_features.")

    def with_vocabulary(feature: Feature) -> Feature:
        if new_vocab is None or feature.aligned_with or isinstance(feature, ContinuousFeature):
            return feature
        return dataclasses.replace(feature, vocabulary=new_vocab)

    def changes(task: Task) -> dict[str, Any]:
        given = task.output_features if new_output_features is None else new_output_features
        old, new = (
            {key: (dtype_of(feature).name, feature.rank) for key, feature in features.items()}
            for features in (task.output_features, given)
        )
        if validate_features and old != new:
            raise TextmixError(
                f"Task {task.name!r} has the features {old}, but new_output_features has {new}. "
                "Keep the names, types and ranks, or pass validate_features=False."
            )
        steps = list(task.preprocessors)
        if add_cache_placeholder and not task.supports_caching:
            late = (i for i, step in enumerate(steps) if "sequence_length" in parameters(step))
            steps.insert(next(late, len(steps)), CacheDatasetPlaceholder())
        features = {key: with_vocabulary(feature) for key, feature in given.items()}
        return {"output_features": features, "preprocessors": steps}

    return _derived(mixture_or_task, new_mixture_or_task_name, changes, add_to_seqio_registry)


class TruncatedDatasetProvider(FunctionDataSource):
    """The first examples of another source: the same ones for any seed, epoch and sharding.

    Args:
      child: The source. Making this one does not open it.
      split_sizes: The most examples of each split. Other splits stay whole.
      shuffle_buffer_size: Accepted, and changes nothing. The task's own sets the shuffle.
    """

    def __init__(
        self,
        child: DataSource,
        split_sizes: Mapping[str, int],
        shuffle_buffer_size: int | None = None,
    ):
        super().__init__(self._first, (), caching_permitted=child.caching_permitted)
        for split, size in split_sizes.items():
            check_positive(f"The size of {split!r}", size)
        self.child = child
        self.split_sizes = dict(split_sizes)

    @property
    def splits(self) -> Sequence[str]:
        return self.child.splits

    def _chosen_fields(self) -> Sequence[str] | None:
        return self.child._chosen_fields()

    def _first(self, split: str, shuffle_files: bool) -> tf.data.Dataset:
        dataset = self.child.get_dataset(split=split, shuffle=False, seed=0, shard_info=None)
        return dataset.take(self.split_sizes.get(split, -1))

    def _open_own_split(
        self, split: str, lengths: Mapping[str, Any] | None, shard: ShardInfo
    ) -> OpenSplit:
        if split in self.split_sizes:
            return super()._open_own_split(split, lengths, shard)
        return self.child._open_split(split, lengths, shard)

    def _contents(
        self, split: str, listing: Listing | None = None
    ) -> tuple[Sequence[files.File], str]:
        named, rest = self.child._contents(split, listing)
        return named, fingerprints.digest([rest, self.split_sizes.get(split)])

    def _revision(self, split: str) -> tuple[int, str]:
        return self.child._revision(split)

    def num_input_examples(self, split: str) -> int | None:
        count = self.child.num_input_examples(split)
        return count and min(count, self.split_sizes.get(split, count))


def mixture_or_task_with_truncated_data(
    mixture_or_task: Task | Mixture | str,
    new_mixture_or_task_name: str,
    *,
    split_sizes: Mapping[str, int],
    add_to_seqio_registry: bool = True,
) -> Task | Mixture:
    """Returns a copy in which each task reads only the first `split_sizes[split]` raw examples."""

    def changes(task: Task) -> dict[str, Any]:
        return {"source": TruncatedDatasetProvider(task.source, split_sizes)}

    return _derived(mixture_or_task, new_mixture_or_task_name, changes, add_to_seqio_registry)


def mixture_with_missing_task_splits_removed(
    mixture_name: Mixture | str,
    split: str,
    new_mixture_name: str,
    *,
    add_to_seqio_registry: bool = True,
) -> Mixture:
    """Returns a mixture of those tasks that have a split. A sub-mixture keeps its share."""
    mixture = providers.find(mixture_name)
    if not isinstance(mixture, Mixture):
        raise TextmixError(f"{mixture.name!r} is a task. Give a mixture.")
    providers.check_split(mixture, split)

    def kept(member: Provider) -> Provider | None:
        if split not in member.splits:
            return None
        if isinstance(member, Mixture) and any(split not in t.splits for t in member.tasks):
            return _remixed(member, f"{new_mixture_name}.{member.name}", kept)
        return member

    remixed = _remixed(mixture, new_mixture_name, kept)
    _register([remixed] if add_to_seqio_registry else [])
    return remixed
