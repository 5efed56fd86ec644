"""Counts what a subset gives, copies included, for rates: from its list, or else by a scan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tqdm

from textmix import fingerprints
from textmix.cache import identity
from textmix.cache.build.characters import Characters
from textmix.cache.read import splits as cached
from textmix.cache.read import subsets
from textmix.cache.read.stored_split import StoredSplit
from textmix.compiler.tasks import labelled
from textmix.core import columns, once, providers
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError, choices
from textmix.definitions import TaskDefinition, source_pipeline, with_where
from textmix.preprocessors.pipeline import Pipeline, RecordedStep
from textmix.preprocessors.subsets import where
from textmix.readers import conditions
from textmix.registry import statistics


def listed(task: TaskDefinition, split: str) -> Mapping[str, int] | None:
    """Returns the statistics of a subset's list, unless its base has no cache to count from."""
    base = task._cache_owner

    def open_cache() -> StoredSplit | None:
        if cached.fresh_stats(base, split) is None:
            return None
        return cached.open_split(base, split, judge=False)

    whole = once.in_this_look(("counted cache", base, split), open_cache)
    if whole is None:
        return None
    with labelled(task.name, split):
        return subsets.list_in(whole, task).stats


def _blocks(pipeline: Pipeline) -> Iterator[Block]:
    what = f"Counting {pipeline.task}"
    with tqdm.tqdm(desc=what, unit=" examples", unit_scale=True, delay=1, leave=False) as bar:
        for block, _ in pipeline.one_pass().open():
            bar.update(len(block))
            yield block


def _extended(start: Pipeline, steps: Sequence[RecordedStep]) -> Pipeline:
    for step in steps:
        start = start.extended(step)
    return start


def _scanned(
    task: TaskDefinition,
    split: str,
    what: str,
    count: Callable[[Pipeline, Sequence[RecordedStep]], Any],
) -> Any:
    """Calls `count` with the subset's source and its steps up to its tokens, and remembers that."""
    providers.check_split(task, split)
    assert task._subset is not None

    def scan() -> Any:
        start = source_pipeline(task, split)
        pipeline = with_where(task, start, start.apply(statistics._tokenizing_steps(task)))
        return count(start, pipeline.recorded)

    with labelled(task.name, split):
        code = fingerprints.digest([list(task.preprocessors), dict(task.output_features)])
        source = statistics._source_key(task, split)
        key = [what, split, source, code, task.id_field, task._subset.digest]
        return identity.remembered(key, scan)


def examples(task: TaskDefinition, split: str) -> int:
    if stats := listed(task, split):
        return stats["examples"]

    def count(start: Pipeline, steps: Sequence[RecordedStep]) -> int:
        functions = [step.preprocessor.function for step in steps]
        needed = functions.index(where) + 1 if where in functions else 0
        return sum(map(len, _blocks(_extended(start, steps[:needed]))))

    return _scanned(task, split, "examples of a subset", count)


def tokens(task: TaskDefinition, split: str) -> int:
    stored = statistics.cached_tokens(task, listed(task, split) or {})
    if stored is not None:
        return stored

    def count(start: Pipeline, steps: Sequence[RecordedStep]) -> int:
        def token_keys(some_steps: Sequence[RecordedStep]) -> list[str]:
            schema = some_steps[-1].schema if some_steps else start.schema
            fields = conditions.fields_of(schema.spec)
            return [key for key in statistics._counted_features(task) if f"{key}_tokens" in fields]

        # As in a cache, they are counted at the mark if they are there.
        marked = len(task._steps(True, None)) + bool(task._subset and task._subset.wheres)
        if task.supports_caching and token_keys(steps[:marked]):
            steps = steps[:marked]
        keys = token_keys(steps)
        if not keys:
            raise TextmixError("its steps give no tokens. Add preprocessors.tokenize.")
        blocks = _blocks(_extended(start, steps))
        return sum(int(columns.sizes(block[key]).sum()) for block in blocks for key in keys)

    return _scanned(task, split, "tokens of a subset", count)


def characters(task: TaskDefinition, name: str) -> int:
    def count(start: Pipeline, steps: Sequence[RecordedStep]) -> dict[str, int]:
        counter = Characters(task)
        for _ in _blocks(counter.through(start, steps)):
            pass
        return counter.stats()

    stats = _scanned(task, "train", "characters of a subset", count)
    if name not in stats:
        raise TextmixError(f"Task {task.name!r} has no {name!r}. {choices(name, stats, 'counts')}")
    return stats[name]
