"""Reads the columns that transformers and TRL train on: ids, with labels or masks.

input_ids       [  11, 12, 2,    2,    2]        targets    [11, 12, 2]
labels          [-100, 12, 2, -100, -100]   ->   loss_mask  [ 0,  1, 1]
attention_mask  [   1,  1, 1,    0,    0]
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, projection, specs
from textmix.core.blocks import Block
from textmix.core.dtypes import dtype_of
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.formats import token_ids
from textmix.formats.token_ids import NO_LABEL
from textmix.preprocessors import roles
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending

IDS = "input_ids"
LABELS = "labels"
ATTENTION = "attention_mask"
LOSS_FIELDS = (LABELS, "completion_mask", "assistant_masks")
MASK_FIELDS = (*LOSS_FIELDS, ATTENTION)


def is_number_list(spec: Any) -> bool:
    return specs.is_leaf(spec) and spec.rank == 1 and spec.dtype.numpy.kind in "biuf"


def _flat(column: pa.Array) -> np.ndarray:
    return columns.to_numpy(columns.values(column))


def is_masked(name: str, column: pa.Array) -> np.ndarray:
    """Says for each token whether one of the `MASK_FIELDS` keeps it from being learned."""
    return _flat(column) == (NO_LABEL if name == LABELS else 0)


def _check_fields(fields: Mapping[str, Any], present: list[str]) -> None:
    if IDS not in fields:
        raise TextmixError(
            f"the examples lack {IDS!r}. {choices(IDS, fields, 'fields')} If the ids have another "
            f"name, add a step before this one, such as functools.partial(preprocessors.rekey, "
            f"key_map={{{IDS!r}: 'tokens'}}), and keep any labels and masks in it."
        )
    for name in (IDS, *present):
        if not is_number_list(fields[name]):
            raise TextmixError(
                f"{name!r} must be a list with a whole number for each token, but it is "
                f"{fields[name]}. Convert it with map_python, or leave it out of the source's "
                "fields."
            )


def _mask_key(features: Features, present: list[str]) -> str | None:
    """Returns the output feature that takes the loss mask. It is needed if the data has one."""
    if "targets" not in features:
        raise TextmixError("it writes 'targets', so the task needs that output feature.")
    aligned = [key for key, feature in features.items() if feature.aligned_with == "targets"]
    mask_key = next(filter(roles.is_loss_mask, aligned), None)
    loss_fields = [name for name in present if name in LOSS_FIELDS]
    if mask_key is None and loss_fields:
        raise TextmixError(
            f"the examples have {loss_fields[0]!r}, so the task needs a loss mask among its output "
            "features. Declare 'loss_mask': textmix.ContinuousFeature(aligned_with='targets')."
        )
    return mask_key


def _aligned_values(block: Block, name: str) -> np.ndarray:
    """Returns a field's values, end to end. It must have one for each id."""
    lengths = columns.lengths(block[name])
    id_counts = columns.lengths(block[IDS])
    wrong = np.flatnonzero(lengths != id_counts)
    if len(wrong):
        raise TextmixError(
            f"{name!r} has {lengths[wrong[0]]} values, but {IDS!r} has {id_counts[wrong[0]]}. Give "
            "it one for each token. For an encoder and a decoder, rekey the two to 'inputs' and "
            "'targets' in place of this step."
        )
    return _flat(block[name])


def _is_learned(name: str, values: np.ndarray, ids: np.ndarray) -> np.ndarray:
    if name != LABELS:
        if len(odd := values[(values != 0) & (values != 1)]):
            raise TextmixError(f"{name!r} must hold zeros and ones, not {odd[0]}. Mend the record.")
        return values != 0

    is_learned = values != NO_LABEL
    wrong = np.flatnonzero(is_learned & (values != ids))
    if len(wrong):
        raise TextmixError(
            f"the id {ids[wrong[0]]} has the label {values[wrong[0]]}, which is neither "
            f"{NO_LABEL} nor that id. The model shifts the labels itself. If these are shifted "
            "already, shift them back with map_python."
        )
    return is_learned


@gives_steps
def pretokenized(dataset: tf.data.Dataset, output_features: Features) -> tf.data.Dataset:
    """Makes `targets` and their loss mask of `input_ids`, in place of `tokenize`.

    A token is learned unless its `labels` is -100, or its `completion_mask` or `assistant_masks` is
    0. Where `attention_mask` is 0 it is padding, and is removed. Each of those fields is optional.
    A label that is neither -100 nor the token's id is an error.

    Args:
      dataset: Examples that hold `input_ids`. Other features pass unchanged.
      output_features: The task's. They need a loss mask only if the examples say what is learned.
    """

    def steps(schema: Schema) -> list[Step]:
        fields = schema.features("pretokenized")
        present = [name for name in MASK_FIELDS if name in fields]
        _check_fields(fields, present)
        mask_key = _mask_key(output_features, present)
        vocab_size = output_features["targets"].vocabulary.vocab_size
        if fields[IDS].dtype.is_integer:
            token_ids.check_type(fields[IDS].dtype.numpy, repr(IDS), vocab_size)

        made = {
            key: specs.dense([None], dtype_of(output_features[key]))
            for key in filter(None, ["targets", mask_key])
        }
        taken = (IDS, *present, *made)
        handed_on = {key: spec for key, spec in fields.items() if key not in taken}

        def run(block: Block) -> Block:
            ids = _flat(block[IDS])
            lengths = columns.lengths(block[IDS])
            masks = {name: _aligned_values(block, name) for name in present}
            if ATTENTION in masks:
                is_token = masks.pop(ATTENTION) != 0
                ids = ids[is_token]
                masks = {name: values[is_token] for name, values in masks.items()}
                lengths = np.diff(columns.offsets_of(is_token)[columns.offsets_of(lengths)])
            token_ids.check_ids(ids, repr(IDS), vocab_size)

            is_learned = np.ones(len(ids), bool)
            for name, values in masks.items():
                is_learned &= _is_learned(name, values, ids)

            features = {key: block[key] for key in handed_on}
            for key, spec in made.items():
                values = ids if key == "targets" else is_learned
                features[key] = columns.rows(values.astype(spec.dtype.numpy, copy=False), lengths)
            return block.with_features(features)

        after = roles.with_roles(schema.with_spec(handed_on | made), output_features)
        origins = {path: path for path in projection.paths(handed_on)}
        return [Step("pretokenized", after, run, use=FieldUse([IDS, *present], origins=origins))]

    return extending.extend(dataset, steps)
