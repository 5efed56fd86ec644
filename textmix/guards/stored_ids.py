"""What a task's definition says about ids that another program has made.

That needs no data, so a task has the same answers when it is read from its cache.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from textmix.core import specs
from textmix.core.functions import unwrapped
from textmix.definitions import TaskDefinition
from textmix.preprocessors import eos, fields, lengths, seqio_tokens, token_columns, tokens
from textmix.preprocessors.pipeline import Pipeline
from textmix.preprocessors.placeholder import CacheDatasetPlaceholder
from textmix.sources.tokens import TokenArrayDataSource
from textmix.vocabularies.feature import Feature

NO_EOS_IN_ROWS = "a stored row no longer gets an EOS"

_EOS_STEPS = (
    eos.append_eos,
    eos.append_eos_after_trim,
    tokens.tokenize_and_append_eos,
    seqio_tokens.tokenize_and_append_eos,
)
# After these, an example that came as ids is still the stored one.
_KEEPING_STEPS = (
    *_EOS_STEPS,
    fields.rekey,
    lengths.filter_by_length,
    token_columns.pretokenized,
    tokens.tokenize,
    seqio_tokens.tokenize,
)


def _is_python_filter(step: Callable[..., Any]) -> bool:
    options = getattr(unwrapped(step), "textmix_options", None)
    return isinstance(options, tuple) and options[0] == "filter_python"


def _keep_ids(steps: Iterable[Callable[..., Any]]) -> bool:
    return all(
        isinstance(step, CacheDatasetPlaceholder)
        or unwrapped(step) in _KEEPING_STEPS
        or _is_python_filter(step)
        for step in steps
    )


def reads_ids(task: TaskDefinition, pipeline: Pipeline) -> bool:
    """Says whether a task's tokens may come from a file or a column. Its own steps may make any."""
    if task.source._gives_ids:
        return True
    if not task.source._innermost._has_columns or pipeline.has_dataset_steps:
        return False
    if pipeline.source.is_indexed:  # A cache holds what the steps before its mark have made.
        return _keep_ids(task.preprocessors[: task._cache_index])
    return any(map(token_columns.is_number_list, specs.tensors(pipeline.source.schema.spec)))


def has_no_padding(task: TaskDefinition) -> bool:
    """Says whether a pad id at the end of an example is an ordinary token."""
    return task.source._gives_ids or token_columns.pretokenized in map(
        unwrapped, task.preprocessors
    )


def are_as_stored(task: TaskDefinition) -> bool:
    """Says whether the examples are those of token files or `pretokenized`, with the same ids."""
    return has_no_padding(task) and _keep_ids(task.preprocessors)


def _flat_file(task: TaskDefinition, step_count: int) -> TokenArrayDataSource | None:
    """Returns the source of flat files, if its examples are unchanged after so many steps."""
    source = task.source._innermost
    is_unchanged = _keep_ids(task.preprocessors[:step_count])
    return source if isinstance(source, TokenArrayDataSource) and is_unchanged else None


def features_at(task: TaskDefinition, index: int) -> Mapping[str, Feature]:
    """Returns the output features as the step with an index gets them.

    A flat file has an EOS wherever a document ends. An example that lacks one is a row, or was cut
    by the file's end, so no step may add it.
    """
    source = _flat_file(task, index + 1)
    if source is None:
        return task.output_features

    separator = source._separator
    features = dict(task.output_features)
    for key, feature in task.output_features.items():
        if feature.add_eos and (separator is None or separator.id == feature.vocabulary.eos_id):
            features[key] = dataclasses.replace(feature, add_eos=False)
    return features


def final_features(task: TaskDefinition) -> Mapping[str, Feature]:
    """Returns the output features, with `add_eos` only where an example should end in EOS."""
    return features_at(task, len(task.preprocessors))


def keeps_eos_when_trimmed(task: TaskDefinition) -> list[str]:
    """Returns the features whose stored EOS `append_eos_after_trim` would have kept."""
    source = _flat_file(task, len(task.preprocessors))
    trims = eos.append_eos_after_trim in map(unwrapped, task.preprocessors)
    if not (source and source._separator and source._separator.ends_documents and trims):
        return []
    final = final_features(task)
    return [key for key, each in task.output_features.items() if each.add_eos != final[key].add_eos]


def asks_for_eos_in_rows(task: TaskDefinition, step_count: int) -> bool:
    """Says whether one of the first steps gave each stored row a false EOS in earlier releases."""
    if not any(feature.add_eos for feature in task.output_features.values()):
        return False
    for index, step in enumerate(task.preprocessors[:step_count]):
        source = _flat_file(task, index)
        if source and source._separator is None and unwrapped(step) in _EOS_STEPS:
            return True
    return False


def appends_eos_to_a_column(task: TaskDefinition) -> bool:
    """Says whether a task tokenizes nothing, and ends the ids of a column with EOS."""
    steps = list(map(unwrapped, task.preprocessors))
    appends = eos.append_eos in steps or eos.append_eos_after_trim in steps
    tokenizes = tokens.tokenize in steps or seqio_tokens.tokenize in steps
    is_column = task.source._innermost._has_columns
    return is_column and appends and not tokenizes and _keep_ids(task.preprocessors)
