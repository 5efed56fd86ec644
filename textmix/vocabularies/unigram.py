"""A vocabulary of whole words or labels."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from textmix import tfdata
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.vocabularies import arrays
from textmix.vocabularies.base import TextVocabulary


class UnigramVocabulary(TextVocabulary):
    """Looks up whole texts or words. "PAD" is 0, the unigrams follow, and "UNK" is last.

    Args:
        unigrams: The words or labels, each once.
        split_on_space: Whether to cut a text at each space, rather than look it up whole.
    """

    def __init__(self, unigrams: Sequence[str], split_on_space: bool = False) -> None:
        super().__init__()
        if isinstance(unigrams, str | bytes | set | frozenset):
            raise TextmixError(
                f"unigrams must be a list of words in a fixed order, not {unigrams!r:.80}."
            )
        self._words = ["PAD", *map(arrays.as_text, unigrams), "UNK"]
        self._ids = {word: index for index, word in enumerate(self._words)}
        self._split_on_space = bool(split_on_space)
        if len(self._ids) < len(self._words):
            ((word, _),) = collections.Counter(self._words).most_common(1)
            raise TextmixError(
                f"The unigram {word!r} would have two ids. List each unigram once, and leave out "
                "'PAD' and 'UNK', which are added."
            )

    @property
    def eos_id(self) -> int | None:
        return None

    @property
    def unk_id(self) -> int:
        return len(self._words) - 1

    @property
    def _base_vocab_size(self) -> int:
        return len(self._words)

    def _encode(self, s: str) -> Sequence[int]:
        text = arrays.as_text(s)
        words = text.split(" ") if self._split_on_space else [text]
        return [self._ids.get(word, self.unk_id) for word in words]

    def _decode(self, ids: Sequence[int]) -> str:
        return " ".join(self._words[each] for each in ids)

    def _encode_texts(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        words = texts
        bounds = np.arange(len(texts) + 1)
        if self._split_on_space:
            rows = pc.split_pattern(texts, " ")
            words = rows.flatten()
            bounds = rows.offsets.to_numpy()
        coded = words.dictionary_encode()
        ids = [self._ids.get(word, self.unk_id) for word in coded.dictionary.to_pylist()]
        return arrays.id_lists(np.array(ids, np.int32)[coded.indices.to_numpy()], bounds)

    def _encode_ops(self, strings: tf.Tensor) -> Any:
        with tf.init_scope():
            pairs = tf.lookup.KeyValueTensorInitializer(self._words, tf.range(len(self._words)))
            table = tf.lookup.StaticHashTable(pairs, self.unk_id)

        def encode(texts: tf.Tensor) -> tf.RaggedTensor:
            texts = tfdata.text_tensors.checked_utf8(texts)
            if self._split_on_space:
                words = tf.strings.split(texts, " ")
            else:
                words = tf.RaggedTensor.from_tensor(texts[:, None])
            return words.with_flat_values(table.lookup(words.flat_values))

        return tfdata.text_tensors.encode_tensor(strings, encode)

    def _content(self) -> object:
        return self._words, self._split_on_space

    def __repr__(self) -> str:
        count = len(self._words) - 2
        return f"{type(self).__name__}({count} unigrams, split_on_space={self._split_on_space})"
