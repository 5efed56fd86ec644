"""The last pass over a task whose `max_epochs` is no whole number."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from textmix.core.blocks import DOCUMENT, EPOCH, Block
from textmix.core.projection import FieldUse
from textmix.core.steps import Schema, Step
from textmix.readers import document_ids


class LastPass(NamedTuple):
    """The pass with this number, from 0, gives only a share of the documents."""

    epoch: int
    share: float

    @classmethod
    def of(cls, max_epochs: float) -> LastPass:
        epoch = math.floor(max_epochs)
        return cls(epoch, max_epochs - epoch)

    def leaves_out(self, epochs: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Says it for each example, given its `EPOCH` and its `DOCUMENT`."""
        return (epochs >= self.epoch) & ~document_ids.in_share(documents, self.share, "max_epochs")

    def step(self, schema: Schema) -> Step:
        def run(block: Block) -> Block:
            return block.only(~self.leaves_out(block.meta[:, EPOCH], block.meta[:, DOCUMENT]))

        return Step("max_epochs", schema, run, use=FieldUse())
