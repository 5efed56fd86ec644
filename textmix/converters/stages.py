"""The transforms that turn any stream of examples into rows.

Each list has one `RowTransform`. On a plain dataset, that runs the schedule on its one stream.
For a task or mixture, the compiler takes the list apart there: the steps before it go to each
task's reader, and those after it run on the filled rows.
"""

import dataclasses
import functools
from collections.abc import Sequence

from textmix.converters import fitting, padding
from textmix.core import trimming
from textmix.core.errors import TextmixError, check_positive
from textmix.core.shards import WHOLE
from textmix.core.steps import Schema, Step, StreamTransform, Transform, select
from textmix.core.streams import Opener
from textmix.engine.engine import Engine
from textmix.engine.layouts import RowLayout
from textmix.engine.leaves import PlanLeaf
from textmix.migrations import nested_states
from textmix.readers.plans import Plan
from textmix.schedule.options import Packing


@dataclasses.dataclass(frozen=True)
class RowTransform(StreamTransform):
    layout: RowLayout


def _row_stage(layout: RowLayout) -> RowTransform:
    def wrap(opener: Opener, share: float) -> Opener:
        leaf = PlanLeaf("examples", "examples", lambda lane: Plan(opener, layout.examples))
        engine = Engine.of_one_leaf(leaf, layout)
        rows = functools.partial(engine.stream, WHOLE, share, None)
        return nested_states.accepting(rows, engine)

    return RowTransform("pack" if layout.packing else "pad", layout.schema, wrap, layout)


def _checked_lengths(schema: Schema, lengths: trimming.Lengths) -> dict[str, int]:
    """Returns the lengths, with those of the aligned features."""
    if not lengths:
        raise TextmixError("Packing needs the length of at least one feature.")
    for key, length in lengths.items():
        trimming.sequence_spec(schema, key, "Packing")
        check_positive(f"The length of {key!r}", length)
    return {key: int(length) for key, length in trimming.with_followers(schema, lengths).items()}


def _room(schema: Schema, lengths: dict[str, int]) -> dict[str, int]:
    return {key: lengths[key] for key in sorted(trimming.leaders(schema, lengths))}


def pack_steps(schema: Schema, lengths: trimming.Lengths, packing: Packing) -> list[Transform]:
    """Returns what packs the features that have a length, and drops the others."""
    lengths = _checked_lengths(schema, lengths)
    steps = [select(schema, list(lengths))]
    steps += fitting.fit_steps(steps[-1].schema, lengths, packing)
    layout = RowLayout(steps[-1].schema, _room(schema, lengths), packing, lays_out=True)
    return [*steps, _row_stage(layout)]


def unpacked_steps(
    schema: Schema, lengths: trimming.Lengths, others: Sequence[str] = ()
) -> list[Transform]:
    """Like `pack_steps`, but gives each example a row of its own, even an empty example.

    The features in `others` are kept too, padded if they have a length.
    """
    own_lengths = _checked_lengths(schema, {k: n for k, n in lengths.items() if k not in others})
    others = [key for key in others if key not in own_lengths]
    steps = [select(schema, [*own_lengths, *others])]
    steps += fitting.fit_steps(steps[-1].schema, own_lengths, Packing())

    other_lengths = {key: lengths[key] for key in others if key in lengths}
    if other_lengths:
        steps.append(trimming.trim_step(steps[-1].schema, other_lengths))
    stage = _row_stage(RowLayout(steps[-1].schema, _room(schema, own_lengths), lays_out=True))
    pads = [s for s in padding.pad_steps(stage.schema, other_lengths) if isinstance(s, Step)]
    return [*steps, stage, *pads]
