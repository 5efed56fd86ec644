"""From the positions of a batch back to tasks, files and lines. It is all read off the pieces."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from textmix.core import specs
from textmix.core.errors import TextmixError
from textmix.core.pieces import EPOCH, MEMBER, PLACE, SIZE
from textmix.engine import filling
from textmix.engine.engine import Engine
from textmix.engine.filling import Share

# The features that have a value for each target position, under each converter's name for them.
_TARGETS = ("decoder_target_tokens", "labels", "chosen_labels", "encoder_target_tokens", "targets")


@dataclasses.dataclass(frozen=True)
class Segment:
    """Positions of a batch that come from one example.

    Attributes:
      row: The row. From `explain` it counts in this host's batch, and from `find` in the global.
      start, stop: The positions within the row.
      feature: The task's feature that they hold. A prefix is part of `targets`.
      task: The example's task.
      path: Its file. None if it is in memory, or passed through a user's `tf.data` code.
      line: Its line, from 1, or the number of its record in a format without lines. An example
        that is made of several records names the first. None if it is unknown.
      epoch: The pass over the task that gave it, from 0.
      id: Its document's id, as `exclude` and `find` take it. None if it is unknown.
      step: The batch.
    """

    row: int
    start: int
    stop: int
    feature: str
    task: str
    path: str | None
    line: int | None
    epoch: int
    id: str | None = None
    step: int | None = None


class _Extents(NamedTuple):
    """Where each piece of a share lies in its row, in one feature."""

    feature: str
    starts: np.ndarray
    sizes: np.ndarray


def refuse_untraceable(engine: Engine, action: str) -> None:
    if engine.untraceable:
        raise TextmixError(
            f"{action} needs to know which example is in which row, but {engine.untraceable} "
            "hides that. Use textmix's own mixing, and a converter that only packs, pads, maps "
            "and filters."
        )


def _target_length(engine: Engine) -> int:
    spec = engine.schema.spec
    rows = [key for key in sorted(spec) if specs.is_fixed(spec[key]) and spec[key].rank]
    return next((spec[key].shape[0] for key in (*_TARGETS, *rows) if key in rows), 0)


def _extents(engine: Engine, share: Share) -> Iterator[_Extents]:
    layout = engine.layout
    count = int(share.rows.max(initial=0)) + 1
    for column, feature in enumerate(layout.room, SIZE):
        sizes = np.ascontiguousarray(share.pieces[:, column])
        align = layout.packing.align if layout.packing else 1
        yield _Extents(feature, filling.starts_in_rows(share.rows, sizes, count, align), sizes)
    if not layout.room:  # The examples are rows already.
        starts = np.zeros_like(share.rows)
        yield _Extents("targets", starts, starts + _target_length(engine))


def check_task_ids(engine: Engine) -> None:
    refuse_untraceable(engine, "task_ids=True")
    if not _target_length(engine) or "task_ids" in engine.schema.spec:
        raise TextmixError("task_ids=True needs rows of tokens, and no feature named task_ids.")


def task_ids(
    engine: Engine, shares: Sequence[Share], count: int, task_names: Sequence[str]
) -> np.ndarray:
    """Returns for each target position an index into `task_names`, or -1."""
    indices = {name: index for index, name in enumerate(task_names)}
    of_task = np.array([indices.get(name, -1) for name in engine.tasks])
    length = _target_length(engine)

    changes = np.zeros(count * length + 1, np.int32)  # Their running sum is the result.
    changes[0] = -1
    for share in shares:
        by_feature = {extents.feature: extents for extents in _extents(engine, share)}
        _, starts, sizes = by_feature.get("targets") or by_feature[min(by_feature)]
        queues = share.placed.queue_of_member[share.pieces[:, MEMBER]]
        raised = of_task[engine.task_of_queue[queues]] + 1
        np.add.at(changes, share.rows * length + starts, raised)
        np.subtract.at(changes, share.rows * length + np.minimum(starts + sizes, length), raised)
    return np.cumsum(changes[:-1], dtype=np.int32).reshape(count, length)


def segments(
    engine: Engine, share: Share, chosen: np.ndarray, first_step: int, rows_per_step: int
) -> list[Segment]:
    """Describes some of a share's pieces. Its rows count on from one step to the next."""
    all_extents = list(_extents(engine, share))
    described = []
    for index in chosen.tolist():
        piece = share.pieces[index]
        leaf = engine.leaves[share.placed.queue_of_member[piece[MEMBER]]]
        location = leaf.locate(int(piece[PLACE]))
        step, row = divmod(int(share.rows[index]), rows_per_step)
        for feature, starts, sizes in all_extents:
            if sizes[index]:
                segment = Segment(
                    row=row,
                    start=int(starts[index]),
                    stop=int(starts[index] + sizes[index]),
                    feature=feature,
                    task=leaf.task,
                    path=location.path if location else None,
                    line=int(location.number) if location else None,
                    epoch=int(piece[EPOCH]),
                    id=location.id if location else None,
                    step=first_step + step,
                )
                described.append(segment)
    return described


def in_order(described: Sequence[Segment]) -> list[Segment]:
    return sorted(described, key=lambda each: (each.step, each.row, each.feature, each.start))
