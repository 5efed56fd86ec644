"""Finds the examples from which there is nothing to learn."""

import numpy as np

from textmix.core import columns
from textmix.core.blocks import Block, Count
from textmix.core.steps import Schema, Step
from textmix.preprocessors import roles


def _masks(schema: Schema) -> list[str]:
    return [mask for leader in schema.roles for mask in roles.loss_masks(schema, leader)]


def without_loss(block: Block, schema: Schema) -> np.ndarray:
    """Says for each example whether one of its loss masks is all zeros."""
    is_lossless = np.zeros(len(block), bool)
    for key in _masks(schema):
        if schema.spec[key].rank == 1:
            learned = np.flatnonzero(columns.to_numpy(columns.values(block[key])))
            edges = columns.offsets_of(columns.lengths(block[key]))
            is_lossless |= np.diff(np.searchsorted(learned, edges)) == 0
    return is_lossless


def counting_steps(schema: Schema) -> list[Step]:
    """Returns the step that tallies such examples."""
    if not _masks(schema):
        return []

    def run(block: Block) -> Block:
        return block.counting(Count.WITHOUT_LOSS, without_loss(block, schema))

    return [Step("count", schema, run)]
