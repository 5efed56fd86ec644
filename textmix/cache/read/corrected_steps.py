"""Finds the caches of 0.2.0 and before that hold examples which their steps got wrong.

Only some data was affected, such as messages that were stored as JSON text. No fingerprint tells
that, so the first examples are made again and compared. `loader/corrections.py` lists the faults.
"""

import itertools
from collections.abc import Iterator

from textmix.cache.format.manifest import Manifest
from textmix.cache.read.fetching import CachedRows
from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.core.functions import unwrapped
from textmix.definitions import TaskDefinition, source_pipeline, start_of
from textmix.guards import stored_ids
from textmix.preprocessors.conversations.chat import chat
from textmix.preprocessors.conversations.completion import completion
from textmix.preprocessors.conversations.preference import preference
from textmix.preprocessors.pipeline import Pipeline

# A build sets this key in the fingerprint of a split's source. Those releases did not.
MARK = "has_corrected_steps"
_COMPARED_EXAMPLES = 256


def _has_a_corrected_step(task: TaskDefinition) -> bool:
    before_mark = list(map(unwrapped, task.preprocessors[: task._cache_index]))
    has_chats = any(step in before_mark for step in (chat, completion, preference))
    return has_chats or stored_ids.appends_eos_to_a_column(task)


def _is_reachable(task: TaskDefinition, split: str) -> bool:
    """Says whether the source lists its records, which gives them a fixed order."""
    try:
        return task.source._listing(split) is not None
    except Exception:  # A user's source may fail in any way.
        return False


def _first_examples(pipeline: Pipeline, features: list[str]) -> set[str]:
    def examples() -> Iterator[str]:
        for block, _ in pipeline.one_pass().open():
            compared = columns.struct({key: block[key] for key in features}, len(block))
            yield from map(repr, compared[:_COMPARED_EXAMPLES].to_pylist())

    return set(itertools.islice(examples(), _COMPARED_EXAMPLES))


def faults(task: TaskDefinition, folder: str, cache: Manifest, split: str) -> list[str]:
    """Says that the first examples are no longer what the task gives, if they are not."""
    stored = cache.splits[split]
    if MARK in stored.source or not _has_a_corrected_step(task) or not _is_reachable(task, split):
        return []

    cached = start_of(task, CachedRows(folder, split, stored, task.id_field))
    features = [key for key in task.output_features if key in cached.schema.spec]

    def made_again(seed: int) -> set[str]:
        pipeline = source_pipeline(task, split).apply(task._steps(True, None), seed)
        return _first_examples(pipeline, features)

    try:
        present = made_again(seed=0)
        # A correction may drop examples, but adds none. Random steps leave nothing to compare.
        if _first_examples(cached, features) <= present or made_again(seed=1) != present:
            return []
    except TextmixError as error:
        return [f"its steps now refuse the data ({str(error).rstrip('.')})"]
    return ["its steps give other examples than they did, as the changelog of 0.3.0 says"]
