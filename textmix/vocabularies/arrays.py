"""Texts and ids as Arrow arrays, and their way to and from tensors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from textmix.core.callbacks import call_python
from textmix.core.errors import TextmixError


def as_text(text: str | bytes) -> str:
    """Returns one text as a string, and refuses what is not valid Unicode."""
    if not isinstance(text, str | bytes):
        raise TextmixError(f"Expected one text to encode, as str or bytes, not {text!r:.80}.")
    try:
        return (text.encode() if isinstance(text, str) else text).decode()
    except UnicodeError as error:
        at = getattr(error, "start", 0)
        raise TextmixError(
            f"Cannot tokenize text that is not valid UTF-8, at position {at}: "
            f"{text[max(at - 30, 0) : at + 30]!r}. Give the source its `encoding`, or look for a "
            "step that cuts text inside a character."
        ) from error


def as_strings(texts: pa.LargeBinaryArray) -> pa.LargeStringArray:
    """Returns the same memory as strings, and refuses nulls and invalid UTF-8."""
    if texts.null_count:
        raise TextmixError("Cannot tokenize a missing text (null). Filter such examples out.")
    try:
        return texts.cast(pa.large_string())
    except pa.ArrowInvalid:
        for text in texts.to_pylist():
            as_text(text)
        raise


def bytes_of(texts: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bytes of all texts, not copied, and the texts' bounds within them."""
    if not len(texts):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def id_lists(ids: np.ndarray, bounds: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(pa.array(bounds, pa.int64()), pa.array(ids, pa.int32()))


def join_rows(rows: Sequence[Any]) -> pa.LargeListArray:
    """Returns one array for lists or NumPy arrays of ids."""
    return pa.array(rows, pa.large_list(pa.int32()))


@tf.autograph.experimental.do_not_convert
def encode_tensor(strings: Any, encode: Callable[[tf.Tensor], tf.RaggedTensor]) -> Any:
    """Applies an encoder of string vectors to any shape. A scalar gives a dense vector."""
    if isinstance(strings, tf.RaggedTensor):
        return strings.with_flat_values(encode_tensor(strings.flat_values, encode))
    strings = tf.convert_to_tensor(strings)
    if strings.dtype != tf.string:
        raise TextmixError(
            f"Expected text to encode, not {strings.dtype.name} values. For a feature that "
            "already holds ids, use a PassThroughVocabulary."
        )
    if not strings.shape.rank:
        return encode(tf.reshape(strings, [1])).values
    if strings.shape.rank > 1:
        return encode_tensor(tf.RaggedTensor.from_tensor(strings), encode)
    return encode(strings)


@tf.autograph.experimental.do_not_convert
def encode_in_python(
    strings: Any, encode: Callable[[pa.LargeBinaryArray], pa.LargeListArray]
) -> Any:
    """Applies an encoder of blocks to a tensor of strings."""

    def run(texts: np.ndarray) -> list[np.ndarray]:
        rows = encode(pa.array(texts, pa.large_binary()))
        return [rows.flatten().to_numpy().copy(), np.diff(rows.offsets.to_numpy())]

    def encode_vector(texts: tf.Tensor) -> tf.RaggedTensor:
        ids, lengths = call_python(run, [texts], [tf.int32, tf.int64])
        return tf.RaggedTensor.from_row_lengths(
            tf.ensure_shape(ids, [None]), tf.ensure_shape(lengths, texts.shape), validate=False
        )

    return encode_tensor(strings, encode_vector)


@tf.autograph.experimental.do_not_convert
def decode_in_python(ids: Any, decode: Callable[[list[int]], str]) -> Any:
    """Applies a decoder of one sequence to the last dimension of a dense or ragged tensor."""

    def run(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        rows = (values[start:stop].tolist() for start, stop in itertools.pairwise(bounds))
        return np.array([decode(row).encode() for row in rows], object)

    def decode_rows(values: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(call_python(run, [values, bounds], tf.string), [None])

    if isinstance(ids, tf.RaggedTensor):
        if ids.shape.rank > 2:
            return ids.with_values(decode_in_python(ids.values, decode))
        return decode_rows(ids.values, ids.row_splits)
    shape = tf.shape(ids)
    bounds = tf.range(tf.reduce_prod(shape[:-1]) + 1) * shape[-1]
    texts = tf.reshape(decode_rows(tf.reshape(ids, [-1]), bounds), shape[:-1])
    return tf.ensure_shape(texts, ids.shape[:-1])


def checked_utf8(strings: tf.Tensor) -> tf.Tensor:
    """Returns the same strings through an op that fails on invalid UTF-8."""
    return tf.strings.unicode_transcode(strings, "UTF-8", "UTF-8", errors="strict")
