"""Finds the steps and rows in which a run has given some documents."""

import dataclasses

import numpy as np
import tqdm

from textmix.core.errors import TextmixError
from textmix.core.pieces import DOCUMENT
from textmix.engine.engine import Engine
from textmix.loader import batch_windows, tracing
from textmix.loader.timelines import Timeline
from textmix.loader.tracing import Segment
from textmix.readers.exclusions import Exclusions


def _refuse_unknown_ids(engine: Engine) -> None:
    tracing.refuse_untraceable(engine, "Finding documents")
    if unknown := [leaf.name for leaf in engine.leaves if not leaf.has_ids]:
        raise TextmixError(
            f"Cannot find documents, as their ids are unknown in the tasks {unknown[:8]}. That is "
            "so behind a step that joins documents or works on a tf.data.Dataset, and in some "
            "older caches."
        )


def find(timeline: Timeline, documents: Exclusions, steps: range) -> list[Segment]:
    """Returns the segments of some documents in some steps' global batches."""
    timeline = dataclasses.replace(timeline, names_documents=True)
    lanes = range(timeline.run.lanes)
    segments = []
    bar = tqdm.tqdm(
        desc="Replaying", total=len(steps), unit=" steps", delay=1, leave=False, disable=None
    )
    with bar:
        for point, placed in timeline.replay(steps.start, steps.stop, lanes):
            _refuse_unknown_ids(point.engine)
            bar.update(max(point.step - steps.start, 0) - bar.n)

            hits = {
                n: lane
                for n, lane in placed.items()
                if documents.holds(lane.pieces[:, DOCUMENT]).any()
            }
            rows = range(point.phase.batch_size)
            for share in batch_windows.own_shares(timeline, point, hits, rows):
                chosen = np.flatnonzero(documents.holds(share.pieces[:, DOCUMENT]))
                segments += tracing.segments(point.engine, share, chosen, point.step, len(rows))
    return tracing.in_order([segment for segment in segments if segment.step in steps])
