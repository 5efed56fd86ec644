"""The arithmetic of model features, on one row as a tensor or on many rows as a NumPy array."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from textmix.converters.padding import filler
from textmix.core import columns, dtypes, specs
from textmix.core.blocks import Block
from textmix.core.compiled import compiled
from textmix.core.dtypes import DType
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.core.steps import Schema, Step


def cast(values: Any, dtype: DType = dtypes.int32) -> Any:
    if isinstance(values, np.ndarray):
        return values.astype(dtype.numpy, copy=False)
    return tf.cast(values, dtype.tensorflow)


def check_bos(bos_id: Any) -> None:
    if bos_id is None or bos_id < 0:
        raise TextmixError(
            f"bos_id must be a token id, not {bos_id}. A vocabulary with no BOS gives -1 or None; "
            "leave bos_id out then, or pass its EOS."
        )


def _shifted(values: Any, first: int) -> Any:
    if isinstance(values, np.ndarray):
        out = np.empty_like(values)
        out[:, 0] = first
        out[:, 1:] = values[:, :-1]
        return out
    start = tf.fill(tf.concat([[1], tf.shape(values)[1:]], 0), tf.cast(first, values.dtype))
    return tf.ensure_shape(tf.concat([start, values], 0)[:-1], values.shape)


@compiled
def _shift_segments(
    targets: np.ndarray, segment_ids: np.ndarray, firsts: np.ndarray, out: np.ndarray
) -> None:
    pad_id = firsts[0]
    bos_id = firsts[1]
    for row in range(len(out)):
        ids = segment_ids[row]
        tokens = targets[row]
        inputs = out[row]
        inputs[0] = bos_id if ids[0] > 0 else pad_id
        for at in range(len(ids) - 1):
            first = bos_id if ids[at + 1] > 0 else pad_id
            before = tokens[at]
            inputs[at + 1] = before if ids[at + 1] == ids[at] else first


@compiled
def _rows_opening_with(
    targets: np.ndarray, inputs: np.ndarray, positions: np.ndarray, token: int
) -> np.ndarray:
    """Says for each row if a token is a segment's first input and target. It hops between those."""
    opens = np.zeros(len(targets), np.bool_)
    for row in range(len(targets)):
        start = targets.shape[1]
        while start > 0:
            start -= positions[row, start - 1] + 1
            opens[row] |= targets[row, start] == token and inputs[row, start] == token
    return opens


def decoder_inputs(targets: Any, segment_ids: Any, bos_id: int, pad_id: int = 0) -> Any:
    """Shifts targets one step. Each segment starts with BOS, and padding holds none."""
    if segment_ids is None:
        return _shifted(targets, bos_id)
    if isinstance(targets, np.ndarray):
        inputs = columns.pooled(targets.shape, targets.dtype)
        firsts = np.array([pad_id, bos_id]).astype(targets.dtype)
        if inputs.size:
            _shift_segments(targets, segment_ids, firsts, inputs)
        return inputs
    inputs = _shifted(targets, bos_id)
    starts = segment_ids != _shifted(segment_ids, -1)
    shape = [-1] + [1] * (targets.shape.rank - 1)
    firsts = tf.cast(tf.where(segment_ids > 0, bos_id, pad_id), targets.dtype)
    return tf.where(tf.reshape(starts, shape), tf.reshape(firsts, shape), inputs)


def continue_steps(schema: Schema, bos_id: int, in_place: bool) -> list[Step]:
    """Returns the step that starts a later piece of a document with the token before, not BOS."""
    key = "decoder_input_tokens"

    def run(block: Block) -> Block:
        if not len(block.continued):
            return block
        inputs = columns.to_dense(block[key], schema.spec[key].shape)
        inputs = columns.writable(inputs) if in_place else inputs.copy()
        rows, starts, previous = block.continued.T
        inputs[rows, starts] = np.where(
            inputs[rows, starts] == bos_id, previous, inputs[rows, starts]
        )
        return block.with_features(block.features | {key: columns.from_dense(inputs)})

    spec: Any = schema.features("A converter").get(key)
    shifted = specs.is_fixed(spec) and spec.rank == 1
    return [Step("continue documents", schema, run)] if shifted else []


def single_bos_steps(
    schema: Schema, bos_id: int, fixed: Collection[str], is_ours: bool
) -> list[Step]:
    """Returns the step that takes BOS off each example that starts with one of its own.

    The rest of the example moves one place to the left, and its last place becomes padding:

        decoder_target_tokens  [B, 5, 6, 1]  ->  [5, 6, 1, 0]
        decoder_input_tokens   [B, B, 5, 6]  ->  [B, 5, 6, 0]
        decoder_loss_weights   [1, 1, 1, 1]  ->  [1, 1, 1, 0]

    The features in `fixed` have no value for each target, and stay as they are. `is_ours` says that
    no subclass had a hand in the rows.
    """
    tokens = ("decoder_target_tokens", "decoder_input_tokens")
    spec = schema.features("A converter")
    if not all(specs.is_fixed(spec.get(key)) and spec[key].rank == 1 for key in tokens):
        return []
    shape = spec[tokens[0]].shape
    moved = [
        key
        for key, each in spec.items()
        if specs.is_fixed(each) and each.shape[:1] == shape and key not in fixed
        if not key.startswith("encoder_") and not key.endswith(("_segment_ids", "_positions"))
    ]

    def run(block: Block) -> Block:
        targets, inputs = (columns.to_dense(block[key], shape) for key in tokens)
        if is_ours and "decoder_positions" in spec:
            positions = columns.to_dense(block["decoder_positions"], shape)
            affected = np.flatnonzero(_rows_opening_with(targets, inputs, positions, bos_id))
        else:
            affected = np.flatnonzero(((targets == bos_id) & (inputs == bos_id)).any(axis=1))
        if not len(affected):
            return block

        is_doubled = (targets[affected] == bos_id) & (inputs[affected] == bos_id)
        segment_ids = np.ones(is_doubled.shape, np.int32)
        if "decoder_segment_ids" in spec:
            segment_ids = columns.to_dense(block["decoder_segment_ids"], shape)[affected]
        is_start = (segment_ids != _shifted(segment_ids, -1)).ravel()
        segment_moves = (is_doubled & (segment_ids > 0)).ravel()[is_start]
        moves = segment_moves[np.cumsum(is_start) - 1]
        is_last = moves & np.append(is_start[1:], True)
        places = np.flatnonzero(moves & ~is_last)

        features = block.features
        for key in moved:
            dense = columns.to_dense(block[key], spec[key].shape)
            flat = dense[affected].reshape(-1, *dense.shape[2:])
            flat[places] = flat[places + 1]
            flat[is_last] = filler(spec[key], schema.roles.get(key))

            rows = columns.pooled(dense.shape, dense.dtype)
            rows[:] = dense
            rows[affected] = flat.reshape(-1, *dense.shape[1:])
            features[key] = columns.from_dense(rows)
        return block.with_features(features)

    return [Step("keep one BOS", schema, run)]


def make_autoregressive_inputs(
    targets: Any, sequence_id: Any = None, output_dtype: tf.DType | None = None, bos_id: int = 0
) -> tf.Tensor:
    """Returns the inputs from which a decoder predicts `targets`.

        targets      [3, 8, 1, 9, 1, 5, 4, 1, 0, 0]
        sequence_id  [1, 1, 1, 2, 2, 3, 3, 3, 0, 0]
        result       [0, 3, 8, 0, 9, 0, 5, 4, 0, 0]

    Args:
      targets: One row. Its first dimension is time.
      sequence_id: The row's segment ids, if it is packed.
      output_dtype: The result's type. The default is that of `targets`.
      bos_id: The token that starts each segment.
    """
    check_bos(bos_id)
    targets = tf.convert_to_tensor(targets)
    if sequence_id is not None:
        sequence_id = tf.convert_to_tensor(sequence_id)
        if not sequence_id.dtype.is_integer or sequence_id.shape.rank not in (1, None):
            raise TextmixError(f"sequence_id must be a vector of integers, not {sequence_id}.")
        sequence_id = tf.cast(sequence_id, tf.int64)
    return tf.cast(decoder_inputs(targets, sequence_id, bos_id), output_dtype or targets.dtype)


def non_padding_position(tensor: Any, dtype: Any = dtypes.int32, pad_id: int = 0) -> tf.Tensor:
    """Returns 1 where a value is not `pad_id`. Prefer segment ids, as a real token may equal it."""
    return tf.cast(tf.not_equal(tensor, pad_id), dtypes.as_dtype(dtype).tensorflow)
