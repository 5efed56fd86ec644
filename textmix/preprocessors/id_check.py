"""The step that keeps the ids of token files within the vocabulary."""

from collections.abc import Mapping

from textmix.core import columns
from textmix.core.blocks import Block
from textmix.core.dtypes import dtype_of
from textmix.core.projection import FieldUse
from textmix.core.steps import Schema, Step
from textmix.formats import token_ids
from textmix.vocabularies.feature import ContinuousFeature, Feature

CHECK_IDS = "check ids"


def vocabulary_sizes(schema: Schema, features: Mapping[str, Feature]) -> dict[str, int]:
    """Returns the size of the vocabulary of each feature that is a sequence of tokens."""
    sizes = {}
    for key, feature in features.items():
        is_sequence = key in schema.spec and feature.rank == 1 and dtype_of(feature).is_integer
        if is_sequence and not feature.aligned_with and not isinstance(feature, ContinuousFeature):
            sizes[key] = feature.vocabulary.vocab_size
    return sizes


def check_ids_step(schema: Schema, features: Mapping[str, Feature]) -> Step:
    """Returns the check. It follows a task's own steps, which may mend or renumber the ids."""
    sizes = vocabulary_sizes(schema, features)

    def run(block: Block) -> Block:
        for key, vocab_size in sizes.items():
            ids = columns.to_numpy(columns.values(block[key]))
            token_ids.check_ids(ids, repr(key), vocab_size)
        return block

    return Step(CHECK_IDS, schema, run, graph=lambda dataset: dataset, use=FieldUse(sizes))
