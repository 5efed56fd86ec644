"""Measures one task from a sample: its size, lengths, losses and steps."""

import dataclasses
from typing import Any

import numpy as np

from textmix.compiler import checks, losses
from textmix.converters import fitting
from textmix.core import blocks, columns
from textmix.core.blocks import Block, Count
from textmix.core.dtypes import dtype_of
from textmix.core.errors import TextmixError
from textmix.core.steps import describe
from textmix.inspection import sampling, tracing
from textmix.inspection.sampling import Leg, Part
from textmix.preprocessors import eos
from textmix.readers.requests import ReadRequest
from textmix.registry import statistics
from textmix.vocabularies.feature import Feature

_TRACED = 64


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
    untrimmed, kept = None, 1.0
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
    block, eos_id = legs[-1].block, feature.vocabulary.eos_id
    if not (feature.add_eos and feature.rank == 1 and dtype_of(feature).is_integer and len(block)):
        return None
    names = [transform.name for leg in legs for transform, _, _ in leg.changes]
    last_trim = legs[-1].changes[-1][1] if names[-1:] == ["trim"] else block
    before, after = (np.count_nonzero(_ids(each, key) == eos_id) for each in (last_trim, block))
    if not before and eos.APPEND_EOS not in names and columns.lengths(block[key]).any():
        return "missing"
    return "cut" if before - after > len(block) / 100 else None


def _tokens(legs: list[Leg], key: str, feature: Feature) -> Tokens:
    block, vocabulary = legs[-1].block, feature.vocabulary
    lengths, ids = columns.lengths(block[key]), _ids(block, key)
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


def _read_in_an_epoch(task: Any, parts: list[Part], leg: Leg, request: ReadRequest) -> int | None:
    """Returns how many examples an epoch has where the last leg starts."""
    if leg.whole:
        return leg.read
    if not sampling.is_opaque(task) and not parts[-1].pipeline.staged:
        if request.use_cached:
            return task.get_cached_stats(request.split)["examples"]
        if (known := statistics.known_examples(task.source, request.split)) is not None:
            return known
        if not parts[0].slowness:  # Files end, so a scan does. A user's dataset may not.
            return task.num_input_examples(request.split)
    return leg.count()


def _measure(task: Any, request: ReadRequest, size: int) -> Measured:
    features = task.output_features
    checks.check_lengths(task, request.sequence_length)
    parts = sampling.parts_of(task, request)
    legs = traced = sampling.sample(parts, request, size)
    if len(legs) > 1:  # Only in the source's order do all legs start with the same example.
        ordered = dataclasses.replace(request, shuffle=False)
        traced = sampling.sample(sampling.parts_of(task, ordered), ordered, _TRACED)
    leg, block = legs[-1], legs[-1].block
    keys = [
        k for k, f in features.items() if k in leg.schema.spec and f.rank and not f.aligned_with
    ]
    read = _read_in_an_epoch(task, parts, leg, request)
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


def measure(task: Any, request: ReadRequest, size: int) -> Measured:
    buffer = getattr(task, "shuffle_buffer_size", 1000)
    request = dataclasses.replace(
        request.ordered(buffer=buffer), task=task.name, shuffle=bool(buffer)
    )
    try:
        return _measure(task, request, size)
    except (TextmixError, OSError) as error:
        if str(error).startswith(f"Task {task.name!r}"):
            raise
        raise TextmixError(request.label + describe(error)) from error
