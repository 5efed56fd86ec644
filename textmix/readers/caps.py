"""The passes over a task whose `max_epochs` is no whole number, or has been none.

Each document has a draw from 0 to 1, and a pass gives those in a range. A reader never goes back,
so the rest of an epoch that a cap has cut is a pass of its own:

    max_epochs=1.4          0 to 1    0 to 0.4
    raised to 2.5 later     0 to 1    0 to 0.4    0.4 to 1    0 to 0.5
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from textmix.core.blocks import DOCUMENT, EPOCH, Block
from textmix.core.projection import FieldUse
from textmix.core.steps import Schema, Step
from textmix.readers import document_ids


class Passes(NamedTuple):
    """A task's passes up to `limit` epochs. `cuts` are the fractional caps that were raised."""

    limit: float = math.inf
    cuts: tuple[float, ...] = ()

    @property
    def last_epoch(self) -> int | None:
        """How many passes there are, or None if they are endless."""
        if self.limit == math.inf:
            return None
        return math.ceil(self.limit) + sum(cut < self.limit for cut in self.cuts)

    @property
    def are_whole(self) -> bool:
        """Whether each gives all documents."""
        return self.last_epoch == self.limit or self == Passes()

    def _epochs_before(self, passes: np.ndarray) -> np.ndarray:
        """Returns how many epochs so many passes give."""
        whole = range(math.ceil(max(self.cuts, default=0)) + 1)
        early = np.array(sorted([*whole, *self.cuts]))
        later = passes - len(self.cuts)
        epochs = np.where(passes < len(early), early[passes.clip(max=len(early) - 1)], later)
        return np.minimum(epochs, self.limit)

    def leave_out(self, passes: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Says for each `EPOCH` and `DOCUMENT` whether that pass lacks that document."""
        start = self._epochs_before(passes)
        stop = self._epochs_before(passes + 1)
        epoch = np.floor(start)
        is_earlier = document_ids.in_share(documents, start - epoch, "max_epochs")
        return is_earlier | ~document_ids.in_share(documents, stop - epoch, "max_epochs")

    def step(self, schema: Schema) -> Step:
        def run(block: Block) -> Block:
            return block.only(~self.leave_out(block.meta[:, EPOCH], block.meta[:, DOCUMENT]))

        return Step("max_epochs", schema, run, use=FieldUse())
