"""Refuses a task that reads `input_ids`, but not the labels or masks that are stored beside them.

It would learn prompts and padding. The split's first records decide, so all hosts give one verdict.
"""

from collections.abc import Mapping

import numpy as np

from textmix.core import columns
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError
from textmix.definitions import TaskDefinition
from textmix.preprocessors import roles, token_columns
from textmix.preprocessors.pipeline import Pipeline
from textmix.preprocessors.token_columns import IDS, MASK_FIELDS


def _hides_tokens(block: Block, name: str, pad_ids: list[int]) -> bool:
    """Says whether a field masks anything but pad ids at the end, which packing strips anyway."""
    lengths = columns.lengths(block[IDS])
    if not np.array_equal(columns.lengths(block[name]), lengths):
        return False  # It is something else, such as the targets of a decoder.
    is_masked = token_columns.is_masked(name, block[name])
    ids = columns.to_numpy(columns.values(block[IDS]))
    is_first = columns.positions(lengths) == 0
    is_stripped = np.isin(ids, pad_ids) & ~is_first
    return bool((is_masked & ~is_stripped).any())


def check(task: TaskDefinition, pipeline: Pipeline) -> None:
    """Checks some steps that follow a task's source."""
    spec = pipeline.source.schema.spec
    if not isinstance(spec, Mapping) or not token_columns.is_number_list(spec.get(IDS)):
        return
    projection = pipeline.narrowed.source.projection
    if pipeline.has_dataset_steps or projection is None or projection.written:
        return  # A step that gets the whole record may read any field.

    used = {path[0] for path in projection.read | projection.kept}
    masks = [name for name in MASK_FIELDS if token_columns.is_number_list(spec.get(name))]
    if IDS not in used or not masks or used.intersection(masks) - {token_columns.ATTENTION}:
        return

    padding = [roles.role_of(feature) for feature in task.output_features.values()]
    pad_ids = [role.pad_id for role in padding if role.strips]
    for block in Pipeline.of(task.name, pipeline.source).first_blocks([IDS, *masks]):
        for name in masks:
            if name not in used and _hides_tokens(block, name, pad_ids):
                raise TextmixError(
                    f"the records' {name!r} says that some of their {IDS!r} are not to be learned, "
                    f"but no step reads it. Use add_token_task, or the step "
                    f"preprocessors.pretokenized. To learn them all the same, leave {name!r} out "
                    "of the source's fields."
                )
