"""The task: a source, preprocessors and output features."""

from __future__ import annotations

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from textmix import files, tfdata
from textmix.cache.read import splits as cached
from textmix.cache.read import subsets
from textmix.compiler import arguments, checks, resuming
from textmix.compiler.tasks import Outputs, Trimming, labelled
from textmix.compiler.trees import Compiler
from textmix.core import providers, seeds
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.core.functions import (
    add_kwargs_to_transform,
    function_name,
    parameters,
    unbound_parameters,
)
from textmix.core.lazy import tf
from textmix.core.providers import SourceInfo
from textmix.core.shards import ShardInfo
from textmix.core.steps import describe
from textmix.definitions import TaskDefinition
from textmix.guards import stored_ids
from textmix.preprocessors.pipeline import Preprocessor
from textmix.preprocessors.placeholder import CacheDatasetPlaceholder, keep_fields
from textmix.readers import exclusions
from textmix.readers.exclusions import Exclusions, Ids
from textmix.readers.plans import Plan
from textmix.readers.subsets import Level, Subset
from textmix.registry import statistics, subset_counts
from textmix.sources.base import DataSource
from textmix.vocabularies.feature import Feature

Function = Callable[..., Any]
_METRIC_KINDS = [("predictions",), ("scores",), ("predictions", "aux_values")]
# The arguments in which a subset may differ from its base, as no example depends on them.
_OWN_TO_A_SUBSET = {
    "name",
    "exclude",
    "postprocess_fn",
    "metric_fns",
    "metric_objs",
    "shuffle_buffer_size",
    "source_info",
}


def _metric_kind(function: Function) -> tuple[str, ...]:
    signature = inspect.signature(function).parameters.values()
    named = [p for p in signature if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for names in ([p.name for p in named if p.default is p.empty], [p.name for p in named[:2]]):
        if names[:1] == ["targets"] and tuple(names[1:]) in _METRIC_KINDS:
            return tuple(names[1:])
    raise TextmixError(
        f"The metric {function_name(function)} must take (targets, predictions), (targets, "
        f"scores) or (targets, predictions, aux_values), not ({', '.join(parameters(function))})."
    )


class Task(TaskDefinition):
    """Examples from a source, made into tokens by preprocessors. Making one touches no file.

    Args:
      name: Letters, digits and `_ . - # + = @`, in parts with `:` between them.
      source: Gives the raw examples.
      output_features: What each example holds after the preprocessors.
      preprocessors: Functions from a dataset to a dataset. One that names `sequence_length` or
        `output_features` receives them.
      postprocess_fn: Turns a decoded prediction or target into what the metrics take.
      metric_fns: Functions of `targets`, and of `predictions` or `scores`.
      metric_objs: Metric objects.
      shuffle_buffer_size: The fewest examples that a shuffle mixes, over all lanes or shards. Up
        to the default, huge documents may lower that number. None forbids shuffling.
      source_info: Where the task was defined.
      version: A label of yours. Change it when the task's data changes in a way that textmix
        cannot see, such as a service that a step asks. Caches and saved states then no longer fit.
      id_field: The source's field, by name or dotted path, that names a document within the task.
        A record without it is named by its file's path below the pattern's first wildcard, a colon
        and its line, as in `en/part-3.jsonl:412`.
      exclude: The ids of documents that are never given, or the path of a file with one id a line.
        The other documents keep their order, and no cache has to be built again.
    """

    def __init__(
        self,
        name: str,
        source: DataSource,
        output_features: Mapping[str, Feature],
        preprocessors: Sequence[Function] | None = None,
        postprocess_fn: Function | None = None,
        metric_fns: Sequence[Function] | None = None,
        metric_objs: Sequence[Any] | None = None,
        shuffle_buffer_size: int | None = 1000,
        source_info: SourceInfo | None = None,
        *,
        version: str | int | None = None,
        id_field: str = "id",
        exclude: files.PathLike | Ids | None = None,
    ):
        providers.check_name(name, "task")
        self._name = name
        self._source = source
        self._source_info = source_info
        self._postprocess_fn = postprocess_fn
        self._shuffle_buffer_size = shuffle_buffer_size
        self._metric_fns = list(metric_fns or ())
        self._metric_objs = list(metric_objs or ())
        try:
            if callable(preprocessors) or not all(map(callable, preprocessors or ())):
                raise TextmixError(f"preprocessors must be a list of functions: {preprocessors!r}.")
            if not isinstance(source, DataSource):
                raise TextmixError(f"source must be a textmix.DataSource, not {source!r}.")
            if not isinstance(version, str | int | None):
                raise TextmixError(f"version must be a text or a whole number, not {version!r}.")
            self._version = None if version is None else str(version)
            if not isinstance(id_field, str) or not id_field:
                raise TextmixError(f"id_field must be the name of a field, not {id_field!r}.")
            self._id_field = id_field
            is_listed = not isinstance(exclude, str | os.PathLike | None)
            self._exclude: Any = tuple(exclusions.as_texts(exclude)) if is_listed else exclude
            checks.check_features(output_features)
            self._metric_kinds = list(map(_metric_kind, self._metric_fns))
            self._preprocessors = tuple(preprocessors or ())
            self._cache_index = self._find_placeholder()
        except TextmixError as error:
            raise TextmixError(f"Task {name!r}: {error}") from None
        self._output_features = dict(sorted(output_features.items()))

    def _find_placeholder(self) -> int | None:
        steps = self._preprocessors
        marks = [i for i, step in enumerate(steps) if isinstance(step, CacheDatasetPlaceholder)]
        if not marks:
            return None
        if len(marks) > 1:
            raise TextmixError(f"it has {len(marks)} CacheDatasetPlaceholders. Keep one.")
        if not self._source.caching_permitted:
            raise TextmixError("its source forbids caching. Remove the CacheDatasetPlaceholder.")
        for step in steps[: marks[0]]:
            if "sequence_length" in unbound_parameters(step):
                raise TextmixError(
                    f"step {function_name(step)!r} takes sequence_length, which a cache must not "
                    "depend on. Move it after the CacheDatasetPlaceholder."
                )
        return marks[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    @property
    def name(self) -> str:  # type: ignore[override]
        return self._name

    @property
    def source(self) -> DataSource:
        return self._source

    @property
    def version(self) -> str | None:
        return self._version

    @property
    def id_field(self) -> str:
        return self._id_field

    @property
    def exclude(self) -> files.PathLike | Sequence[str] | None:
        return self._exclude

    def _exclusions(self) -> Exclusions:
        """Reads the list as it is now."""
        try:
            return Exclusions.of(self._exclude)
        except (TextmixError, OSError) as error:
            raise TextmixError(f"Task {self.name!r}, exclude: {describe(error)}") from error

    @property
    def source_info(self) -> SourceInfo | None:
        return self._source_info

    @property
    def output_features(self) -> Mapping[str, Feature]:
        return self._output_features

    @property
    def preprocessors(self) -> Sequence[Function]:
        return self._preprocessors

    @property
    def postprocessor(self) -> Function | None:
        return self._postprocess_fn

    @property
    def shuffle_buffer_size(self) -> int | None:
        return self._shuffle_buffer_size

    @property
    def splits(self) -> Sequence[str]:
        return self.source.splits

    @property
    def metric_fns(self) -> Sequence[Function]:
        return self._metric_fns

    @property
    def metric_objs(self) -> Sequence[Any]:
        return self._metric_objs

    def _metrics_of(self, *kind: str) -> list[Function]:
        pairs = zip(self._metric_fns, self._metric_kinds, strict=True)
        return [function for function, its_kind in pairs if its_kind == kind]

    @property
    def predict_metric_fns(self) -> Sequence[Function]:
        return self._metrics_of("predictions")

    @property
    def score_metric_fns(self) -> Sequence[Function]:
        return self._metrics_of("scores")

    @property
    def predict_with_aux_metric_fns(self) -> Sequence[Function]:
        return self._metrics_of("predictions", "aux_values")

    @property
    def supports_caching(self) -> bool:
        return self._cache_index is not None

    @property
    def requires_caching(self) -> bool:
        mark: Any = None if self._cache_index is None else self._preprocessors[self._cache_index]
        return bool(mark and mark.required)

    @property
    def cache_dir(self) -> str | None:
        """The folder of the task's cache, or None if the global cache directories hold none."""
        return cached.folder_of(self)

    def assert_cached(self) -> None:
        cached.require_folder(self)

    def get_cached_stats(self, split: str = "train") -> Mapping[str, int]:
        """Returns `examples`, `text_chars`, and `<key>_tokens`, `_max_tokens` and `_chars`.

        A subset counts its copies, and has no counts of characters.
        """
        whole = cached.open_split(self._cache_owner, str(split))
        if self._subset is None:
            return dict(whole.stats)
        with labelled(self.name, str(split)):
            return dict(subsets.list_in(whole, self).stats)

    def num_input_examples(self, split: str) -> int | None:
        """Returns the number of raw examples: from the source, or else from a remembered scan."""
        if self._subset is not None:
            return subset_counts.examples(self, str(split))
        return statistics.input_examples(self, str(split))

    def postprocess_fn(self, decoded_model_output: Any, **postprocess_kwargs: Any) -> Any:
        if self._postprocess_fn is None:
            return decoded_model_output
        return self._postprocess_fn(decoded_model_output, **postprocess_kwargs)

    def replace(self, **kwargs: Any) -> Task:
        """Returns a task like this one, with some of the constructor's arguments changed."""
        known = {key: getattr(self, f"_{key}") for key in parameters(Task)}
        for key in kwargs.keys() - known.keys():
            raise TextmixError(f"A task has no {key!r}. {choices(key, known, 'arguments')}")
        task = copy.copy(self)
        Task.__init__(task, **(known | kwargs))
        if isinstance(self._base, Task):
            if kwargs.keys() - _OWN_TO_A_SUBSET:  # It then needs a cache of its own.
                task._base = self._base.replace(**kwargs)
            subsets.announce(task)
        return task

    def subset(
        self,
        name: str,
        *,
        where: Sequence[Any] | None = None,
        fraction: float | None = None,
        repeats: float | str | None = None,
    ) -> Task:
        """Returns a task with some of this one's documents. It is not registered.

        It shares this task's cache and `exclude`, and works wherever a task does.

        Args:
          name: The subset's.
          where: Conditions that must all hold, such as `[("topic", "==", "law"), ("score", ">=",
            0.6)]`, or a list of such lists, of which one must. They name fields at the cache's
            mark, dotted paths, or `targets_tokens` for the length. A null matches nothing.
          fraction: That share of the documents, by a hash of their ids. It is the same for every
            seed, and a smaller share lies within a larger one.
          repeats: How often each document comes in an epoch: a number, or the name of a field,
            which needs a cache. 2.5 gives half of them a third copy, and 0 leaves one out.
        """
        providers.check_name(name, "task")
        try:
            if name in (self.name, self._cache_owner.name):
                raise TextmixError("a subset needs another name than its base.")
            if providers.is_overridden(self, "get_dataset"):
                raise TextmixError(
                    f"{self.name!r} has its own get_dataset, which would ignore a subset. Put that "
                    "code into its preprocessors."
                )
            levels = self._subset.levels if self._subset else ()
            subset = Subset((*levels, Level.of(where, fraction, repeats)))
        except TextmixError as error:
            raise TextmixError(f"Task {name!r}: {error}") from None

        task = copy.copy(self)
        task._name = name
        task._base = self._cache_owner
        task._subset = subset
        subsets.announce(task)
        return task

    def _bound(self, before_cache: bool, lengths: Mapping[str, Any] | None) -> list[Preprocessor]:
        """Returns the steps before the cache, or the others. With no cache, all come after."""
        mark = -1 if self._cache_index is None else self._cache_index

        def bound(index: int, step: Function) -> Function:
            features = stored_ids.features_at(self, index)
            return add_kwargs_to_transform(step, output_features=features, sequence_length=lengths)

        return [
            Preprocessor(index, bound(index, step))
            for index, step in enumerate(self.preprocessors)
            if (index < mark if before_cache else index > mark)
        ]

    def _keeping(self) -> list[Preprocessor]:
        """Returns the step that drops the fields which the mark does not keep, if it has any."""
        if self._cache_index is None:
            return []
        keep = getattr(self._preprocessors[self._cache_index], "keep", None)
        if keep is None:
            return []
        step = functools.partial(keep_fields, keep=keep, outputs=list(self.output_features))
        return [Preprocessor(self._cache_index, step)]

    def _steps(self, before_cache: bool, lengths: Mapping[str, Any] | None) -> list[Preprocessor]:
        """Like `_bound`, but a subclass's own method stands for all the steps."""
        name = "preprocess_precache" if before_cache else "preprocess_postcache"
        last = self._keeping() if before_cache else []
        if not providers.is_overridden(self, name):
            return self._bound(before_cache, lengths) + last
        options = {} if before_cache else {"sequence_length": lengths}

        @functools.wraps(method := getattr(self, name))
        def run(dataset: tf.data.Dataset) -> tf.data.Dataset:
            return method(dataset, seed=seeds.next_seed() % 2**31, **options)

        return [Preprocessor(-2 if before_cache else -3, run), *last]

    def preprocess_precache(
        self, dataset: tf.data.Dataset, seed: int | None = None
    ) -> tf.data.Dataset:
        """Applies the preprocessors before the `CacheDatasetPlaceholder`."""
        return _applied(self._bound(True, None), dataset, seed)

    def preprocess_postcache(
        self,
        dataset: tf.data.Dataset,
        sequence_length: Mapping[str, int] | None,
        seed: int | None = None,
    ) -> tf.data.Dataset:
        """Applies the preprocessors after the `CacheDatasetPlaceholder`, or all if it has none."""
        return _applied(self._bound(False, sequence_length), dataset, seed)

    def get_dataset(
        self,
        sequence_length: Mapping[str, int] | None = None,
        split: str = "train",
        use_cached: bool = False,
        shuffle: bool = True,
        shuffle_buffer_size: int | None = None,
        seed: int | None = None,
        shard_info: ShardInfo | None = None,
        num_epochs: int | None = 1,
        trim_output_features: bool = True,
        try_in_mem_cache: bool = True,
    ) -> tf.data.Dataset:
        """Returns the task's examples, one at a time.

        Args:
          sequence_length: The most tokens of each output feature.
          split: The split to read.
          use_cached: Whether to read the task's cache, not its source.
          shuffle: Whether to shuffle, anew in each epoch.
          shuffle_buffer_size: Replaces the task's.
          seed: Fixes the order and every random step. With None they are drawn afresh.
          shard_info: The part of the split to read.
          num_epochs: How many passes to make. None is endless.
          trim_output_features: Whether to trim to `sequence_length` after the last step.
          try_in_mem_cache: Accepted, and changes nothing.
        """
        given = arguments.checked(
            split,
            sequence_length,
            shuffle=shuffle,
            seed=seed,
            num_epochs=num_epochs,
            shard_info=shard_info,
            use_cached=use_cached,
        )
        if shuffle_buffer_size is not None:
            check_positive("shuffle_buffer_size", shuffle_buffer_size)
        outputs = Outputs(sequence_length, None, Trimming.of(trim_output_features))

        def plan(compiler: Compiler) -> Plan:
            return compiler.own_examples(self, outputs, buffer=shuffle_buffer_size)

        return tfdata.bridge.as_dataset(resuming.resumable(plan, given))


def _applied(
    steps: Sequence[Preprocessor], dataset: tf.data.Dataset, seed: int | None
) -> tf.data.Dataset:
    for step in steps:
        with seeds.map_seed_manager(None if seed is None else seeds.derive(seed, step.index)):
            dataset = step.function(dataset)
    return dataset
