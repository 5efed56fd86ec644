"""Measures one task from a sample: its size, lengths, losses and steps."""

import dataclasses
from typing import Any

import numpy as np

from textmix.cache.read import splits as cached
from textmix.cache.read import subsets
from textmix.compiler import checks, losses
from textmix.compiler.arguments import DatasetArguments
from textmix.compiler.tasks import Outputs, labelled
from textmix.compiler.trees import Compiler
from textmix.converters import fitting
from textmix.core import blocks, columns
from textmix.core.blocks import Block, Count
from textmix.core.dtypes import dtype_of
from textmix.definitions import Provider, TaskDefinition
from textmix.guards import stored_ids
from textmix.inspection import sampling, tracing
from textmix.inspection.sampling import Leg
from textmix.preprocessors import eos
from textmix.sources import counts
from textmix.vocabularies.feature import Feature

_TRACED = 64
_SCANNED_BYTES = 1 << 30  # The records of a larger split are estimated, and not counted.


@dataclasses.dataclass(frozen=True)
class Tokens:
    """One feature of a sample.

    Attributes:
      lengths: Each example's tokens, as the model gets them.
      packed: Those that take room in a row: all but padding at the end.
      untrimmed: The lengths that examples would have, with EOS, if nothing were cut.
      cut: The tokens that were cut from the sample.
      unknown: Its unknown tokens, or None if the vocabulary has no id for them alone.
      eos: "missing" if nothing appends EOS, "cut" if trimming removes it, or None.
    """

    lengths: np.ndarray
    packed: np.ndarray
    untrimmed: np.ndarray
    cut: float
    unknown: int | None
    eos: str | None


@dataclasses.dataclass(frozen=True)
class Measured:
    """A task's sample. `examples` is the size of an epoch, or None if that is unknown."""

    name: str
    features: dict[str, Tokens]
    count: int
    whole: bool
    examples: float | None
    discarded: int  # Tokens that a step other than trimming threw away.
    dropped: float  # The share of examples that filters drop.
    malformed: int
    steps: list[dict[str, Any]]
    without_loss: int = 0  # Examples whose loss mask is all zeros.

    @property
    def tokens(self) -> int:
        return sum(int(each.lengths.sum()) for each in self.features.values())

    @property
    def mean_tokens(self) -> float:
        return self.tokens / max(self.count, 1)


def _tallied(block: Block, kind: Count) -> int:
    return int(block.tally[block.tally[:, 2] == kind, 3].sum())


def _ids(block: Block, key: str) -> np.ndarray:
    column = block[key]
    while hasattr(column, "values"):
        column = columns.values(column)
    return columns.to_numpy(column)


def _trimming(legs: list[Leg], key: str, feature: Feature) -> tuple[np.ndarray | None, float]:
    """Returns a feature's lengths before it was first cut, and the share that all cuts leave."""
    untrimmed = None
    kept = 1.0
    for leg in legs:
        following = [transform.name for transform, _, _ in leg.changes[1:]]
        for index, (transform, before, after) in enumerate(leg.changes):
            if transform.name != "trim" or not len(before) or key not in before.features:
                continue
            ending = int(feature.add_eos and eos.APPEND_EOS in following[index:])
            old, new = (columns.sizes(b[key]).sum() + ending * len(b) for b in (before, after))
            if new < old:
                kept *= new / old
                if untrimmed is None:
                    untrimmed = columns.lengths(before[key]) + ending
    return untrimmed, kept


def _eos_fault(legs: list[Leg], key: str, feature: Feature) -> str | None:
    block = legs[-1].block
    eos_id = feature.vocabulary.eos_id
    if not (feature.add_eos and feature.rank == 1 and dtype_of(feature).is_integer and len(block)):
        return None
    names = [transform.name for leg in legs for transform, _, _ in leg.changes]
    last_trim = legs[-1].changes[-1][1] if names[-1:] == ["trim"] else block
    before, after = (np.count_nonzero(_ids(each, key) == eos_id) for each in (last_trim, block))
    if not before and eos.APPEND_EOS not in names and columns.lengths(block[key]).any():
        return "missing"
    return "cut" if before - after > len(block) / 100 else None


def _tokens(legs: list[Leg], key: str, feature: Feature) -> Tokens:
    block = legs[-1].block
    vocabulary = feature.vocabulary
    lengths = columns.lengths(block[key])
    ids = _ids(block, key)
    untrimmed, kept = _trimming(legs, key, feature)
    unk_id = vocabulary.unk_id if dtype_of(feature).is_integer else None
    known = unk_id not in (None, vocabulary.eos_id, vocabulary.pad_id)
    return Tokens(
        lengths,
        columns.lengths(fitting.strip_step(legs[-1].schema, [key]).run(block)[key]),
        lengths if untrimmed is None else untrimmed,
        float(lengths.sum() * (1 / kept - 1)) if kept else 0.0,
        int(np.count_nonzero(ids == unk_id)) if known else None,
        _eos_fault(legs, key, feature),
    )


def _read_of_a_subset(task: TaskDefinition, leg: Leg, given: DatasetArguments) -> float | None:
    if given.use_cached:
        return subsets.list_in(cached.open_split(task, given.split, judge=False), task).size
    assert task._subset is not None
    unchosen = dataclasses.replace(leg, count=lambda: None)
    records = _read_in_an_epoch(task._cache_owner, [unchosen], given)
    if records is None:
        return leg.count()
    passed_over = _tallied(leg.block, Count.READ)
    return records * task._subset.passes * leg.read / max(leg.read + passed_over, 1)


def _read_in_an_epoch(task: Provider, legs: list[Leg], given: DatasetArguments) -> float | None:
    """Returns how many examples an epoch has where the last leg starts."""
    leg = legs[-1]
    if leg.whole:
        return leg.read
    if isinstance(task, TaskDefinition) and task._subset and len(legs) == 1:
        return _read_of_a_subset(task, leg, given)
    if isinstance(task, TaskDefinition) and not sampling.is_opaque(task) and len(legs) == 1:
        if given.use_cached:
            return cached.open_split(task, given.split).rows
        if (known := counts.known_examples(task.source, given.split)) is not None:
            return known
        source, _ = leg.results[0]
        listing = None if source.slowness else task.source._listing(given.split)
        if listing and listing.size > _SCANNED_BYTES:
            return counts.estimated_records(listing)
        if not source.slowness:  # Files end, so a scan does. A user's dataset may not.
            return task.num_input_examples(given.split)
    return leg.count()


def _measure(
    compiler: Compiler, task: Provider, outputs: Outputs, share: float, size: int
) -> Measured:
    features = task.output_features
    checks.check_lengths(task, outputs.lengths)

    def sampled(shuffle: bool, count: int) -> list[Leg]:
        given = dataclasses.replace(compiler.arguments, shuffle=shuffle)
        parts = sampling.parts_of(Compiler(given, compiler.resources), task, outputs, share)
        return sampling.sample(parts, count)

    legs = sampled(may_shuffle(task), size)
    # Only in the source's order do all legs start with the same example.
    traced = sampled(False, _TRACED) if len(legs) > 1 else legs
    if isinstance(task, TaskDefinition):
        features = stored_ids.final_features(task)
    leg = legs[-1]
    block = leg.block
    keys = [
        k for k, f in features.items() if k in leg.schema.spec and f.rank and not f.aligned_with
    ]
    read = _read_in_an_epoch(task, legs, compiler.arguments)
    totals = [blocks.totals(each.block.tally, 1)[0] for each in legs]
    passing = [
        1 - t[Count.FILTERED] / max(each.read, 1) for t, each in zip(totals, legs, strict=True)
    ]
    return Measured(
        name=task.name,
        features={key: _tokens(legs, key, features[key]) for key in keys},
        count=len(block),
        whole=all(each.whole for each in legs),
        examples=None if read is None else read * len(block) / max(leg.read, 1),
        discarded=_tallied(block, Count.TOKENS_CUT)
        - sum(
            _tallied(after, Count.TOKENS_CUT) - _tallied(before, Count.TOKENS_CUT)
            for transform, before, after in leg.changes
            if transform.name == "trim"
        ),
        dropped=float(1 - np.prod(np.clip(passing, 0, 1))),
        malformed=int(totals[0][Count.MALFORMED]),
        steps=tracing.trace(traced, features),
        without_loss=int(losses.without_loss(block, leg.schema).sum()),
    )


def may_shuffle(task: Provider) -> bool:
    return not isinstance(task, TaskDefinition) or bool(task.shuffle_buffer_size)


def measure(
    compiler: Compiler, task: Provider, outputs: Outputs, share: float, size: int
) -> Measured:
    """Measures about `size` examples of a task, with its `share` of the memory."""
    with labelled(task.name, compiler.arguments.split):
        return _measure(compiler, task, outputs, share, size)
