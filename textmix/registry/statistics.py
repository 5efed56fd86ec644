"""Counts a task's examples and characters, for rates."""

from collections.abc import Iterator, Mapping
from typing import Any

import tqdm

from textmix import fingerprints
from textmix.cache import identity
from textmix.cache.build.characters import Characters
from textmix.cache.read import splits as cached
from textmix.compiler.tasks import labelled
from textmix.core import columns, providers, specs
from textmix.core.errors import TextmixError, choices
from textmix.core.functions import parameters, unwrapped
from textmix.definitions import TaskDefinition, source_pipeline
from textmix.preprocessors import eos, roles, seqio_tokens, tokens
from textmix.preprocessors.pipeline import Pipeline, Preprocessor
from textmix.preprocessors.placeholder import keep_fields
from textmix.readers.plans import Plan
from textmix.sources import counts

TOKENIZERS = (tokens.tokenize, tokens.tokenize_and_append_eos, *seqio_tokens.STEPS)


def _scanned(plan: Plan, what: str) -> Iterator[int]:
    with tqdm.tqdm(desc=what, unit=" examples", unit_scale=True, delay=1, leave=False) as bar:
        for block, _ in plan.open():
            bar.update(len(block))
            yield len(block)


def _source_key(task: TaskDefinition, split: str) -> list[Any]:
    found, reader = task.source._contents(split)
    return [reader, list(map(identity.stamp, found)), task.version]


def input_examples(task: TaskDefinition, split: str) -> int:
    providers.check_split(task, split)

    def scan() -> int:
        records = task.source._open_split(split).sample(task.name).plan(0)
        return sum(_scanned(records, f"Counting {task.name}"))

    with labelled(task.name, split):
        known = counts.known_examples(task.source, split)
        if known is not None:
            return known
        return identity.remembered(["examples", split, _source_key(task, split)], scan)


def _tokenizing_steps(task: TaskDefinition) -> list[Preprocessor]:
    """Returns the steps before the mark, and those after it up to where tokens meet lengths."""
    steps = task._steps(True, None)
    if not any(unwrapped(step.function) in TOKENIZERS for step in steps):
        for step in task._steps(False, None):
            if "sequence_length" in parameters(step.function) and any(
                unwrapped(earlier.function) in TOKENIZERS for earlier in steps
            ):
                break
            steps.append(step)
    return steps


def _measured_steps(task: TaskDefinition) -> list[Preprocessor]:
    """Returns the steps that decide a task's text, without a last one that only tokenizes it."""
    steps = _tokenizing_steps(task)
    while steps and unwrapped(steps[-1].function) in (*TOKENIZERS, eos.append_eos, keep_fields):
        steps.pop()
    return steps


def characters(task: TaskDefinition, name: str) -> int:
    if name in (stats := cached.fresh_stats(task, "train") or {}):
        return stats[name]
    steps = _measured_steps(task)

    def scan() -> dict[str, int]:
        counter = Characters(task)
        start = source_pipeline(task, "train")
        pipeline = counter.through(start, start.apply(steps).recorded)
        sum(_scanned(pipeline.one_pass(), f"Measuring {task.name}"))
        return counter.stats()

    code = [fingerprints.digest(step.function) for step in steps]
    with labelled(task.name, "train"):
        key = ["characters", _source_key(task, "train"), code, sorted(task.output_features)]
        stats = identity.remembered(key, scan)
        if name not in stats:
            raise TextmixError(f"it has no {name!r}. {choices(name, stats, 'counts')}")
    return stats[name]


def _counted_features(task: TaskDefinition) -> list[str]:
    """Returns the output features that hold tokens, and not a value for each token of another."""
    features = task.output_features
    return [key for key in features if not (features[key].aligned_with or roles.is_loss_mask(key))]


def cached_tokens(task: TaskDefinition, stats: Mapping[str, int]) -> int | None:
    """Returns a cache's number of tokens, unless it holds none of the task's token features."""
    names = [f"{key}_tokens" for key in _counted_features(task) if f"{key}_tokens" in stats]
    return sum(stats[name] for name in names) if names else None


def scanned_tokens(task: TaskDefinition, split: str) -> int:
    """Tokenizes a split to count its tokens, as a cache would hold them, and remembers that."""
    keys = _counted_features(task)
    steps = task._steps(True, None)

    def through(some_steps: list[Preprocessor]) -> tuple[Pipeline, list[str]]:
        pipeline = source_pipeline(task, split).apply(some_steps)
        spec = pipeline.schema.spec if isinstance(pipeline.schema.spec, Mapping) else {}
        leaves = {key: spec[key] for key in keys if key in spec and specs.is_leaf(spec[key])}
        return pipeline, [key for key, leaf in leaves.items() if leaf.dtype.is_integer]

    def scan() -> int:
        pipeline, token_keys = through(steps)
        if not token_keys:
            pipeline, token_keys = through(_tokenizing_steps(task))
        if not token_keys:
            raise TextmixError(f"its steps give no tokens in {keys}. Add preprocessors.tokenize.")

        total = 0
        description = f"Tokenizing {task.name}"
        with tqdm.tqdm(
            desc=description, unit=" tokens", unit_scale=True, delay=1, leave=False
        ) as bar:
            for block, _ in pipeline.one_pass().open():
                count = sum(int(columns.sizes(block[key]).sum()) for key in token_keys)
                bar.update(count)
                total += count
        return total

    with labelled(task.name, split):
        code = fingerprints.digest([list(task.preprocessors), dict(task.output_features)])
        return identity.remembered(["tokens", split, _source_key(task, split), code], scan)
