"""What the folders below `registry` know of a `Task` and of a `Mixture`, which derive from these.

A registry may also hold a user's own provider, which is neither, and only gives a dataset.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from textmix import files
from textmix.core.lazy import tf
from textmix.core.providers import DatasetProviderBase
from textmix.preprocessors import subsets
from textmix.preprocessors.pipeline import Pipeline, Preprocessor
from textmix.readers import subset_passes
from textmix.readers.exclusions import Exclusions
from textmix.readers.splits import OpenSplit
from textmix.readers.subsets import Subset
from textmix.sources.base import DataSource

Provider = DatasetProviderBase
StageRates = dict[int, dict[Provider, float]]  # From each stage's point on, each member's rate.
Unit = Literal["examples", "tokens"]


class Units(NamedTuple):
    """The unit of a mixture's rates. With `are_implied`, one that states none may have tokens."""

    unit: Unit = "examples"
    are_implied: bool = True


class TaskDefinition(DatasetProviderBase):
    """See `Task`.

    Attributes:
      _cache_index: That of the `CacheDatasetPlaceholder`, if it has one.
      _subset: Which documents it has, if it is a subset.
      _base: For a subset, the task that has all documents, and the same source and steps.
    """

    _cache_index: int | None
    _subset: Subset | None = None
    _base: TaskDefinition | None = None

    @property
    def _cache_owner(self) -> TaskDefinition:
        """The task whose cache it reads."""
        return self._base or self

    @property
    def _list_owner(self) -> TaskDefinition:
        """The task whose list of excluded documents it has."""
        return self._base if self._base and self._base.exclude == self.exclude else self

    @property
    @abc.abstractmethod
    def source(self) -> DataSource: ...

    @property
    @abc.abstractmethod
    def version(self) -> str | None: ...

    @property
    @abc.abstractmethod
    def id_field(self) -> str: ...

    @property
    @abc.abstractmethod
    def exclude(self) -> files.PathLike | Sequence[str] | None: ...

    @property
    @abc.abstractmethod
    def preprocessors(self) -> Sequence[Callable[..., Any]]: ...

    @property
    @abc.abstractmethod
    def shuffle_buffer_size(self) -> int | None: ...

    @property
    @abc.abstractmethod
    def supports_caching(self) -> bool: ...

    @property
    @abc.abstractmethod
    def requires_caching(self) -> bool: ...

    @property
    @abc.abstractmethod
    def cache_dir(self) -> str | None: ...

    @abc.abstractmethod
    def _exclusions(self) -> Exclusions:
        """Reads the list of excluded documents as it is now."""

    @abc.abstractmethod
    def _steps(self, before_cache: bool, lengths: Mapping[str, Any] | None) -> list[Preprocessor]:
        """Returns the preprocessors before the cache's mark, or those after it."""


class MixtureDefinition(DatasetProviderBase):
    """See `Mixture`.

    Attributes:
      _stages: From each stage's point on, each direct member with its rate or function.
      _caps: The most epochs of each task that has a cap, here or in a sub-mixture.
      _rate_unit: The one that it states, if any. `_units` gives the one that holds.
    """

    _stages: dict[int, list[tuple[Provider, Any]]]
    _caps: dict[str, float]
    _rate_unit: Unit | None
    _stage_unit: Literal["steps"] | None = None
    _stop_on_empty: bool
    _sample_fn: Callable[..., tf.data.Dataset]

    @property
    @abc.abstractmethod
    def tasks(self) -> Sequence[Provider]: ...

    @property
    @abc.abstractmethod
    def _samples_itself(self) -> bool:
        """Whether a user's `sample_fn` mixes its members."""

    @abc.abstractmethod
    def _units(self, outer: Units) -> Units:
        """Returns its units within a mixture that has these, or else `Units()`."""

    @abc.abstractmethod
    def _stage_rates(self, split: str, use_cached: bool, units: Units) -> StageRates:
        """Returns the rates of the members that have a split. It calls those that are functions."""

    @abc.abstractmethod
    def get_task_dataset(
        self, task: Provider, output_feature_keys: Collection[str], *args: Any, **kwargs: Any
    ) -> tf.data.Dataset: ...


def tasks_of(provider: Provider) -> Sequence[Provider]:
    """Returns every task of a mixture, by name, or else the provider itself."""
    return provider.tasks if isinstance(provider, MixtureDefinition) else [provider]


def caps_of(provider: Provider) -> Mapping[str, float]:
    return provider._caps if isinstance(provider, MixtureDefinition) else {}


def label_of(provider: Provider, split: str) -> str:
    """Returns how a message about a task or mixture starts."""
    kind = "Mixture" if isinstance(provider, MixtureDefinition) else "Task"
    return f"{kind} {provider.name!r}, split {split!r}: "


def may_hold_ids(task: TaskDefinition) -> bool:
    """Says whether a task reads token files, or records whose columns could hold ids.

    The other sources are SeqIO's, and keep its behaviour.
    """
    return task.source._gives_ids or task.source._innermost._has_columns


def start_of(task: TaskDefinition, records: OpenSplit) -> Pipeline:
    """Returns a task's pipeline before its preprocessors, on a split of its source or cache."""
    pipeline = Pipeline.of(task.name, records)
    if may_hold_ids(task):
        return pipeline.with_schema(pipeline.schema.of_stored_ids(task.output_features))
    return pipeline


def own_records(task: TaskDefinition, records: OpenSplit) -> OpenSplit:
    """Returns a split of a task's source, with the `fraction` and `repeats` of a subset."""
    if task._subset is None:
        return records
    return subset_passes.of(records, task._subset, task.id_field)


def with_where(task: TaskDefinition, start: Pipeline, pipeline: Pipeline) -> Pipeline:
    """Adds a subset's `where` to a pipeline that has gone from its source to its mark or beyond."""
    if task._subset is None:
        return pipeline
    mark = len(task._steps(True, None)) if task.supports_caching else None
    return subsets.filtered(start, pipeline, task._subset, mark)


def source_pipeline(task: TaskDefinition, split: str) -> Pipeline:
    """Opens a split of a task's source, and returns the pipeline before its preprocessors."""
    return start_of(task, own_records(task, task.source._open_split(split)))
