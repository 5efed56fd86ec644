"""Counts a task's examples and characters, for rates."""

import contextlib
import datetime
import time
from collections.abc import Iterator, Mapping
from typing import Any, cast

import tqdm
from absl import logging

from textmix import fingerprints
from textmix.cache import identity
from textmix.cache.build.characters import Characters
from textmix.cache.read import splits as cached
from textmix.compiler.tasks import labelled
from textmix.core import columns, providers, specs
from textmix.core.blocks import PLACE, Block
from textmix.core.errors import TextmixError, choices
from textmix.core.functions import parameters, unwrapped
from textmix.core.steps import Step, span_edits
from textmix.definitions import TaskDefinition, source_pipeline
from textmix.preprocessors import bos, eos, roles, seqio_tokens, tokens
from textmix.preprocessors.pipeline import Pipeline, Preprocessor
from textmix.preprocessors.placeholder import keep_fields
from textmix.readers.chunked import RECORD_BITS
from textmix.readers.chunks import Listing
from textmix.readers.plans import Plan
from textmix.sources import counts

TOKENIZERS = (tokens.tokenize, tokens.tokenize_and_append_eos, *seqio_tokens.STEPS)

_BAR = "{l_bar}{bar}| {elapsed}, {remaining} left"
_FORECAST_SECONDS = 10  # After so long, a scan's speed is known.
_LONG_SECONDS = 60
_SCANNED_TOKENS = 1 << 27  # Of more stored tokens, a sample shows how many lack EOS or BOS.


class _Progress:
    """Shows how far a scan is, and says once how long a long one will take."""

    def __init__(self, what: str):
        self._what = what
        self._started = time.monotonic()
        self._has_warned = False
        self._bar = tqdm.tqdm(desc=what, total=1.0, bar_format=_BAR, delay=1, leave=False)

    def reach(self, share: float) -> None:
        self._bar.update(min(share, 1) - self._bar.n)
        seconds = time.monotonic() - self._started
        if self._has_warned or seconds < _FORECAST_SECONDS or not share:
            return
        self._has_warned = True
        if seconds / share > _LONG_SECONDS:
            logging.warning(
                "%s reads the whole split, and will take about %s. The result is remembered. To "
                "start at once, state the rates as numbers, or cache the task.",
                self._what,
                datetime.timedelta(seconds=round(seconds / share)),
            )

    def close(self) -> None:
        self._bar.close()


def _scanned(plan: Plan, listing: Listing | None, what: str) -> Iterator[Block]:
    """Yields the blocks of one pass. Their places, in a split's `listing`, show how far it is."""
    if listing is None:
        with tqdm.tqdm(desc=what, unit=" examples", unit_scale=True, delay=1, leave=False) as bar:
            for block, _ in plan.open():
                bar.update(len(block))
                yield block
        return

    chunks = len(listing.recut("fine").chunks)
    with contextlib.closing(_Progress(what)) as progress:
        for block, _ in plan.open():
            if len(block):
                progress.reach(int(block.meta[-1, PLACE] >> RECORD_BITS) / chunks)
            yield block


def _pass_over(pipeline: Pipeline, what: str) -> Iterator[Block]:
    return _scanned(pipeline.one_pass(), pipeline.source.listing, what)


def _source_key(task: TaskDefinition, split: str) -> list[Any]:
    listed, reader = task.source._contents(split)
    return [reader, list(map(identity.stamp, listed)), task.version]


def input_examples(task: TaskDefinition, split: str) -> int:
    providers.check_split(task, split)

    def scan() -> int:
        what = f"Counting {task.name}"
        opened = task.source._open_split(split)
        if opened.listing is None or not counts.counts_its_listing(task.source, split):
            return sum(map(len, _scanned(opened.sample(task.name).plan(0), None, what)))

        total = 0
        done = 0.0
        with contextlib.closing(_Progress(what)) as progress:
            for count, share in counts.scanned(opened.listing):
                total += count
                done += share
                progress.reach(done)
        return total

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
        sum(map(len, _pass_over(pipeline, f"Measuring {task.name}")))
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


def _tokens_in(block: Block, keys: list[str]) -> int:
    return sum(int(columns.sizes(block[key]).sum()) for key in keys)


def _stored_tokens(pipeline: Pipeline, keys: list[str]) -> int | None:
    """Returns the count from the sizes of token files, if the steps keep their documents."""
    listing = pipeline.source.listing
    if listing is None or listing.stored.tokens is None or span_edits(pipeline.transforms) is None:
        return None
    tokens = listing.stored.tokens * len(keys)
    if not any(step.name in (eos.APPEND_EOS, bos.PREPEND_BOS) for step in pipeline.transforms):
        return tokens
    if tokens <= _SCANNED_TOKENS:
        return None

    records = pipeline.source.sample(pipeline.task).plan(0)
    before = next(block for block, _ in records.open() if len(block))
    after = records.run(cast(list[Step], pipeline.transforms), before)
    added = _tokens_in(after, keys) - len(keys) * _tokens_in(before, ["targets"])
    documents = listing.stored.records or counts.estimated_records(listing)
    return tokens + round(added * documents / len(before))


def scanned_tokens(task: TaskDefinition, split: str) -> int:
    """Counts a split's tokens as a cache would hold them. A scan's result is remembered."""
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

        stored = _stored_tokens(pipeline, token_keys)
        if stored is not None:
            return stored
        blocks = _pass_over(pipeline, f"Tokenizing {task.name}")
        return sum(_tokens_in(block, token_keys) for block in blocks)

    with labelled(task.name, split):
        code = fingerprints.digest([list(task.preprocessors), dict(task.output_features)])
        return identity.remembered(["tokens", split, _source_key(task, split), code], scan)
