"""Compiles one task: records its preprocessors on an open split, and adds its checks and trimming.

The result serves every lane, epoch and host. It has a seed only because its random steps do.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from textmix import fingerprints
from textmix.cache import identity
from textmix.cache.read.stored_split import StoredSplit
from textmix.compiler import checks, losses
from textmix.compiler.default_bos import DefaultBos
from textmix.converters.datasets import trim_dataset
from textmix.converters.stages import RowTransform
from textmix.core import columns, providers, steps, trimming
from textmix.core.blocks import Count
from textmix.core.errors import TextmixError, task_label
from textmix.core.functions import add_kwargs_to_transform, parameters, unwrapped
from textmix.core.projection import Projection
from textmix.core.steps import SpanEdit, Step, describe, select
from textmix.definitions import TaskDefinition, may_hold_ids, own_records, start_of, with_where
from textmix.fingerprints.tasks import TaskFingerprint
from textmix.formats import token_ids
from textmix.guards import stored_ids, unread_masks
from textmix.order import kinds
from textmix.order.orders import LaneOrder, Order
from textmix.preprocessors import bos, eos, id_check, roles
from textmix.preprocessors.lengths import truncate_inputs_left
from textmix.preprocessors.pipeline import Pipeline, Preprocessor
from textmix.readers import epochs, indexed
from textmix.readers.budgets import Budget
from textmix.readers.chunks import Listing
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.readers.splits import OpenSplit
from textmix.readers.stores import TokenStore
from textmix.sources import counts
from textmix.sources.tokens import TokenArrayDataSource, TokenSource

_SHARE_OF_ROWS = 0.99  # The last row of each file may be short.


class Trimming(enum.Enum):
    """What cuts a task's long examples."""

    ALL = "Its steps do, and then the task trims its output features."
    STEPS = "Only its steps do."
    NONE = "Nothing does, not even append_eos_after_trim, as rows will split or drop them."

    @classmethod
    def of(cls, trim_output_features: bool) -> Trimming:
        return cls.ALL if trim_output_features else cls.STEPS


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What a task is compiled to give.

    Attributes:
      lengths: The run's `sequence_length`.
      keep: The features that are wanted beside the output features. None wants all.
      opening_features: Those that start a model's sequences, and so may get a default BOS.
    """

    lengths: Mapping[str, Any] | None = None
    keep: Sequence[str] | None = None
    trimming: Trimming = Trimming.ALL
    opening_features: tuple[str, ...] = ()


@contextlib.contextmanager
def labelled(task: str, split: str) -> Iterator[None]:
    """Has an error name the task and the split."""
    try:
        yield
    except (TextmixError, OSError) as error:
        if str(error).startswith(f"Task {task!r}"):
            raise
        raise TextmixError(task_label(task, split) + describe(error)) from error


@dataclasses.dataclass(frozen=True, eq=False)
class CompiledTask:
    """A task's source and steps, for some outputs.

    Attributes:
      pipeline: From its records to its examples.
      source: The open split of its source, or of its `cache` if it reads that.
      is_stored: Whether it reads stored tokens, and none of its preprocessors needs those.
      base: For a subset that shares the steps of its base, that task.
    """

    task: TaskDefinition
    outputs: Outputs
    pipeline: Pipeline
    source: OpenSplit
    cache: StoredSplit | None
    is_stored: bool
    base: CompiledTask | None = None
    _fingerprints: dict[object, TaskFingerprint] = dataclasses.field(default_factory=dict)

    @property
    def _listing(self) -> Listing | None:
        return None if self.cache else self.source.listing

    @functools.cached_property
    def with_ids(self) -> CompiledTask:
        """The same task, whose examples come with their documents' ids."""
        return dataclasses.replace(self, pipeline=self.pipeline.with_ids(self.task.id_field))

    def excluding(self, exclusions: Exclusions) -> CompiledTask:
        """Returns the task with a first step that drops some documents."""
        pipeline = self.with_ids.pipeline
        if not pipeline.source.has_ids:
            raise TextmixError(
                "exclude needs the documents' ids. Those are unknown behind a source or step that "
                "works on a tf.data.Dataset, and in some older caches. Use map_python or "
                "filter_python for such a step, or build the cache again with --overwrite."
            )
        return self.dropping(exclusions.step(pipeline.source.schema))

    def dropping(self, step: Step) -> CompiledTask:
        """Returns the task with a first step that goes by the documents' ids."""
        pipeline = self.with_ids.pipeline
        pipeline = dataclasses.replace(pipeline, transforms=(step, *pipeline.transforms))
        return dataclasses.replace(self, pipeline=pipeline, is_stored=False)

    @functools.cached_property
    def span_edits(self) -> list[SpanEdit] | None:
        """What the steps do to stored examples, if the task can be read by its index."""
        pipeline = self.pipeline
        if not pipeline.source.is_indexed or not indexed.holds_only_tokens(pipeline.schema):
            return None
        names = [transform.name for transform in pipeline.transforms]
        if names.count(eos.APPEND_EOS) > 1 or names.count(bos.PREPEND_BOS) > 1:
            return None  # A span has room for one of each.
        return steps.span_edits(pipeline.transforms)

    def examples(self, lane: LaneOrder, budget: Budget, last_epoch: int | None) -> Plan:
        """Returns the plan of a lane's examples. With None for `last_epoch`, it is endless."""
        narrowed = self.pipeline.narrowed
        plan = epochs.repeated(
            narrowed.source.epochs(lane, budget), last_epoch, warns_if_empty=True
        )
        count = Step("count", plan.schema, lambda block: block.counting(Count.READ, 1))
        plan = plan.then(count, *narrowed.transforms)
        plan = dataclasses.replace(plan, schema=self.pipeline.schema)
        return plan.then(*losses.counting_steps(plan.schema))

    def places(
        self, lane: LaneOrder, budget: Budget, last_epoch: int | None
    ) -> tuple[Plan, TokenStore]:
        """Returns the plan of those examples' `PLACE`s, and their store. It needs `span_edits`."""
        lane_epochs = self.pipeline.narrowed.source.epochs(lane, budget)
        assert lane_epochs.store is not None
        plan = epochs.repeated(lane_epochs, last_epoch, fetches=False, warns_if_empty=True)
        return plan, lane_epochs.store

    @functools.cached_property
    def size(self) -> int | None:
        """How many records a pass reads, about, or None if that is unknown."""
        if self.pipeline.has_dataset_steps:
            return None
        if self.cache:
            return self.cache.rows
        records = counts.rough_examples(self.task.source, self.source.name)
        subset = self.task._subset
        return records * subset.passes if records and subset else records

    @functools.cached_property
    def row_length(self) -> int | None:
        """The length of the examples, if they are stored rows that all have one."""
        if self.base:
            return self.base.row_length
        if not stored_ids.are_as_stored(self.task):
            return None
        source = self.task.source._innermost
        if isinstance(source, TokenArrayDataSource) and (source._length or source._separator):
            return source._length
        if self.cache:
            return _common_length(self.cache.stats, "targets")
        if isinstance(source, TokenSource):
            split = self.pipeline.source.name
            return source._row_length(split if split in source.splits else "train")
        blocks = self.pipeline.first_blocks(["targets"])
        lengths = [length for block in blocks for length in columns.lengths(block["targets"])]
        return token_ids.common_length(np.array(lengths))

    @property
    def is_revised(self) -> bool:
        """Whether a step that the run applies gave other examples under state format 2."""
        first = self.task._cache_index if self.cache else 0
        applied = self.task.preprocessors[first:]
        if any(hasattr(unwrapped(step), "textmix_revision") for step in applied):
            return True
        return any(isinstance(transform, RowTransform) for transform in self.pipeline.transforms)

    def fingerprint(self, order: Order) -> TaskFingerprint:
        """Returns what identifies the examples in an order. It reads a sample of the data."""
        key = order.kind, order.shuffle, order.digest_bytes
        if key not in self._fingerprints:
            rules = 1 if kinds.is_format1(order) else fingerprints.LATEST_RULES
            with fingerprints.using_rules(rules):
                self._fingerprints[key] = self._fingerprint(order)
        return self._fingerprints[key]

    def _fingerprint(self, order: Order) -> TaskFingerprint:
        task = self.task
        subset = task._subset.digest if task._subset else None
        if self.base:
            return dataclasses.replace(self.base.fingerprint(order), subset=subset)

        listed = self._listing.files if self._listing else ()
        fields_fill_pools = order.shuffle and not kinds.is_format1(order)
        parses_some_fields = self._listing is not None and self._listing.on_demand is not None
        return TaskFingerprint(
            data=self._data_digest(order),
            preprocessors=identity.steps_digest(task, use_cached=self.cache is not None),
            features=fingerprints.digest(task.output_features)[:16],
            data_files=[len(listed), sum(file.size for file in listed)] if listed else None,
            fields=self._parsed_fields() if fields_fill_pools and parses_some_fields else None,
            lengths=dict(self.outputs.lengths or {}) if _depends_on_lengths(task) else None,
            subset=subset,
        )

    def _data_digest(self, order: Order) -> str:
        if self.cache:
            return self.cache.identity(kinds.is_format1(order))
        source = self.task.source
        split = self.source.name
        if kinds.is_format1(order):
            return identity.sampled_digest(source, split)
        return identity.quick_digest(
            source, split, budget_bytes=order.digest_bytes, listing=self._listing
        )

    def _parsed_fields(self) -> list[str]:
        projection = self.pipeline.narrowed.source.projection or Projection()
        written = [f"{'.'.join(path) or 'all'} as written" for path in projection.written]
        return sorted([*map(".".join, projection.read | projection.kept), *written])


def _common_length(stats: Mapping[str, int], key: str) -> int | None:
    """Returns the length of nearly all of a cache's examples, if there is one."""
    longest = stats.get(f"{key}_max_tokens", 0)
    are_rows = stats.get(f"{key}_tokens", 0) >= _SHARE_OF_ROWS * stats["examples"] * longest
    return longest if are_rows and stats["examples"] > 1 else None


def _depends_on_lengths(task: TaskDefinition) -> bool:
    """Returns whether other lengths may turn a task's records into another number of examples."""
    return providers.is_overridden(task, "preprocess_postcache") or any(
        "sequence_length" in parameters(step)
        and unwrapped(step) not in (eos.append_eos_after_trim, truncate_inputs_left, trim_dataset)
        and not isinstance(getattr(unwrapped(step), "textmix_options", None), tuple)
        for step in task.preprocessors
    )


def _untrimmed(step: Preprocessor, task: TaskDefinition) -> Preprocessor:
    if unwrapped(step.function) is not eos.append_eos_after_trim:
        return step
    given = {"output_features": stored_ids.features_at(task, step.index), "sequence_length": None}
    function = add_kwargs_to_transform(task.preprocessors[step.index], **given)
    return Preprocessor(step.index, function)


def preprocessors_of(task: TaskDefinition, outputs: Outputs, is_cached: bool) -> list[Preprocessor]:
    """Returns those that a run applies."""
    applied = [] if is_cached else task._steps(True, None)
    lengths = DefaultBos.of(task, outputs.opening_features).room_left(outputs.lengths)
    applied += task._steps(False, lengths)
    if outputs.trimming is Trimming.NONE:
        return [_untrimmed(step, task) for step in applied]
    return applied


def finished(
    pipeline: Pipeline, task: TaskDefinition, outputs: Outputs, warns_of_eos: bool = True
) -> Pipeline:
    """Adds what follows a task's own preprocessors: checks, and the choice of the outputs."""
    features = stored_ids.final_features(task)
    pipeline = pipeline.with_roles(task.output_features)
    if stored_ids.has_no_padding(task):
        pipeline = pipeline.with_schema(roles.never_stripped(pipeline.schema))
    pipeline = pipeline.then(*roles.settle_ranks(pipeline.schema, features))

    if may_hold_ids(task):
        pipeline = pipeline.then(
            *id_check.cast_steps(pipeline.schema, features, pipeline.source.schema)
        )
    checks.check_outputs(pipeline, features)
    if stored_ids.reads_ids(task, pipeline):
        pipeline = pipeline.then(id_check.check_ids_step(pipeline.schema, features, pipeline.label))

    pipeline = pipeline.then(*DefaultBos.of(task, outputs.opening_features).steps(pipeline.schema))
    if outputs.keep is not None:
        keys = [key for key in pipeline.schema.spec if key in features or key in outputs.keep]
        pipeline = pipeline.then(select(pipeline.schema, keys))
    pipeline = pipeline.then(*checks.eos_warning(pipeline, features, warns_of_eos))
    pipeline = pipeline.then(*checks.check_bos(pipeline, features))

    lengths = {
        key: length
        for key, length in (outputs.lengths or {}).items()
        if key in features and key in pipeline.schema.spec
    }
    if outputs.trimming is not Trimming.NONE:
        for key in lengths.keys() & stored_ids.keeps_eos_when_trimmed(task):
            eos_id: Any = features[key].vocabulary.eos_id
            pipeline = pipeline.then(
                eos.trim_keeping_eos(pipeline.schema, key, eos_id, lengths[key])
            )
    if outputs.trimming is Trimming.ALL and lengths:
        pipeline = pipeline.then(trimming.trim_step(pipeline.schema, lengths))
    return pipeline


def first_steps(task: TaskDefinition, source: OpenSplit, cache: StoredSplit | None) -> Pipeline:
    """Returns a task's pipeline before the first preprocessor that a run applies."""
    pipeline = start_of(task, source)
    return pipeline.then(*cache.first_steps(pipeline.schema)) if cache else pipeline


def compile_task(
    task: TaskDefinition,
    source: OpenSplit,
    outputs: Outputs,
    seed: int,
    cache: StoredSplit | None = None,
    warns_of_eos: bool = True,
) -> CompiledTask:
    """Compiles a task. `source` is a split of its own source, or else that of `cache`."""
    preprocessors = preprocessors_of(task, outputs, is_cached=cache is not None)
    if cache is None:
        source = own_records(task, source)
    start = first_steps(task, source, cache)
    pipeline = start.apply(preprocessors, seed)
    if cache is None:
        pipeline = with_where(task, start, pipeline)

    has_tokens = source.is_indexed or task.source._gives_ids
    needs_tokens = pipeline.has_dataset_steps or steps.span_edits(pipeline.transforms) is None
    pipeline = finished(pipeline, task, outputs, warns_of_eos)
    unread_masks.check(task, pipeline)
    return CompiledTask(
        task,
        outputs,
        pipeline,
        source,
        cache,
        is_stored=has_tokens and not needs_tokens,
    )
