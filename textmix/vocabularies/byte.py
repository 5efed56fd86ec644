"""A vocabulary of UTF-8 bytes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix import tfdata
from textmix.core.lazy import tf
from textmix.vocabularies import arrays
from textmix.vocabularies.base import TextVocabulary

_SPECIAL_IDS = 3


class ByteVocabulary(TextVocabulary):
    """Encodes each UTF-8 byte as its value plus 3, after padding (0), EOS (1) and unknown (2).

    Decoding passes over special ids, extra ids and bytes that do not form a character.

    Args:
        extra_ids: How many ids to reserve after the 259.
    """

    def __init__(self, extra_ids: int = 0) -> None:
        super().__init__(extra_ids)

    @property
    def eos_id(self) -> int | None:
        return 1

    @property
    def unk_id(self) -> int | None:
        return 2

    @property
    def _base_vocab_size(self) -> int:
        return _SPECIAL_IDS + 256

    def token_bytes(self) -> np.ndarray:
        byte_counts = np.zeros(self.vocab_size, np.int32)
        byte_counts[_SPECIAL_IDS : _SPECIAL_IDS + 256] = 1
        return byte_counts

    def _encode(self, s: str) -> Sequence[int]:
        return [byte + _SPECIAL_IDS for byte in arrays.as_text(s).encode()]

    def _decode(self, ids: Sequence[int]) -> str:
        data = bytes(each - _SPECIAL_IDS for each in ids if 0 <= each - _SPECIAL_IDS < 256)
        return data.decode(errors="ignore")

    def _encode_texts(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        data, bounds = arrays.bytes_of(texts)
        return arrays.id_lists(np.add(data, _SPECIAL_IDS, dtype=np.int32), bounds)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        return super()._encode_tf(s) if self._only_python_is_overridden() else self._encode_ops(s)

    def _encode_ops(self, strings: tf.Tensor) -> Any:
        def encode(texts: tf.Tensor) -> tf.RaggedTensor:
            data = tf.io.decode_raw(
                tf.strings.reduce_join(tfdata.text_tensors.checked_utf8(texts)), tf.uint8
            )
            lengths = tf.cast(tf.strings.length(texts), tf.int64)
            ids = tf.cast(data, tf.int32) + _SPECIAL_IDS
            return tf.RaggedTensor.from_row_lengths(ids, lengths, validate=False)

        return tfdata.text_tensors.encode_tensor(strings, encode)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(extra_ids={self.extra_ids})"
