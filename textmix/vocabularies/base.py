"""The class that every vocabulary extends."""

from __future__ import annotations

import abc
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from textmix import fingerprints, tfdata
from textmix.core.errors import TextmixError
from textmix.core.lazy import tf
from textmix.fingerprints import arguments
from textmix.vocabularies import arrays, identity


class Vocabulary(abc.ABC):
    """Turns text into ids and back.

    A subclass gives `eos_id`, `unk_id`, `_base_vocab_size`, `_encode`, `_decode`, `_encode_tf`
    and `_decode_tf`. Pipelines encode from several threads at once. Vocabularies are equal when
    their content is, wherever their files are.

    Args:
        extra_ids: How many ids to reserve after the vocabulary's own.
    """

    _extra_ids = 0
    _parses_special_tokens = False  # Whether a text may spell EOS, and so end with it.
    _arguments: list[Any] = []
    _known_fingerprint: dict[int, str] | None = None  # By the version of the rules.

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if not identity.is_ours(cls):
            self.__dict__["_arguments"] = arguments.record_arguments(cls, args, kwargs)
        return self

    def __init__(self, extra_ids: int = 0) -> None:
        self._extra_ids = whole_number("extra_ids", extra_ids or 0)

    @property
    def bos_id(self) -> int | None:
        """The id that starts a sequence, if there is one."""
        return None

    @property
    @abc.abstractmethod
    def eos_id(self) -> int | None:
        """The id that ends a sequence, if there is one."""

    @property
    def pad_id(self) -> int | None:
        """The id of padding, or None if no id is set aside for it."""
        return 0

    @property
    @abc.abstractmethod
    def unk_id(self) -> int | None:
        """The id of text that the vocabulary cannot spell, if there is one."""

    @property
    def extra_ids(self) -> int:
        """How many ids are reserved at the end, for sentinels."""
        return self._extra_ids

    @property
    def vocab_size(self) -> int:
        """The number of ids, extra ones included."""
        return self._base_vocab_size + self.extra_ids

    @property
    @abc.abstractmethod
    def _base_vocab_size(self) -> int:
        """The number of ids that `_decode` knows."""

    @abc.abstractmethod
    def _encode(self, s: Any) -> Sequence[int]:
        """Returns the ids of one text."""

    @abc.abstractmethod
    def _decode(self, ids: Any) -> Any:
        """Returns the text of a list of known ids."""

    @abc.abstractmethod
    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        """Does what `_encode` does, on a tensor."""

    @abc.abstractmethod
    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        """Does what `_decode` does, on a tensor."""

    def encode(self, s: Sequence[int] | str) -> Sequence[int]:
        """Returns the ids of a text, with no EOS."""
        return self._encode(s)

    def decode(self, ids: Iterable[int]) -> Any:
        """Returns the text of the ids up to the first EOS. Ids out of range count as unknown."""
        return self._decode(self._decodable(ids))

    def encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        """Returns the ids of a string tensor: a vector for a scalar, else a ragged tensor."""
        return self._encode_tf(s)

    def decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        """Decodes the last dimension of a tensor. What follows the first EOS counts as padding."""
        if not isinstance(ids, tf.RaggedTensor):
            ids = tf.convert_to_tensor(ids, dtype_hint=tf.int32)
        if self.unk_id is not None:
            wide = tf.cast(ids, tf.int64)
            known = (wide >= 0) & (wide < self._base_vocab_size)
            ids = tf.where(known, ids, tf.cast(self.unk_id, ids.dtype))
        if self.eos_id is not None:
            is_eos = tf.cast(tf.equal(tf.cast(ids, tf.int64), self.eos_id), tf.int32)
            ended = tf.cumsum(is_eos, axis=-1, exclusive=True) > 0
            filler = self.eos_id if self.pad_id is None else self.pad_id
            ids = tf.where(ended, tf.cast(filler, ids.dtype), ids)
        return self._decode_tf(ids)

    def token_bytes(self) -> np.ndarray | None:
        """Returns for each id how many UTF-8 bytes of text it stands for: 0 for a special token.

        None if the ids do not say, as in a vocabulary that drops the spaces between words.
        """
        return None

    def _decodable(self, ids: Iterable[int]) -> list[int]:
        """Returns the ids up to and with the first EOS, with `unk_id` for those out of range."""
        clean = np.asarray(ids).tolist() if hasattr(ids, "__array__") else list(ids)
        if (eos := self.eos_id) is not None and eos in clean:
            clean = clean[: clean.index(eos) + 1]
        if (unk := self.unk_id) is not None:
            size = self._base_vocab_size
            clean = [int(each) if 0 <= each < size else unk for each in clean]
        return clean

    def _encode_block(self, texts: pa.LargeBinaryArray) -> pa.LargeListArray:
        """Returns the int32 ids of many texts. Safe to call from many threads, and uses one."""
        strings = arrays.as_strings(texts).to_pylist()
        if self._users_encoder() != "tensorflow":
            try:
                return arrays.join_rows([_as_row(self.encode(text)) for text in strings])
            except NotImplementedError:  # Some subclasses fill in only the TensorFlow hooks.
                pass
        return arrays.join_rows([_as_row(self.encode_tf(tf.constant(text))) for text in strings])

    def _encode_graph(self, strings: tf.Tensor) -> Any:
        """Does what `encode_tf` does with no call to Python, for remote tf.data workers."""
        return self.encode_tf(strings)

    def _users_encoder(self) -> str | None:
        """Says which kind of encoding method a user's subclass was the last to define."""
        for cls in type(self).__mro__:
            if identity.is_ours(cls):
                break
            if vars(cls).keys() & {"encode", "_encode"}:
                return "python"
            if vars(cls).keys() & {"encode_tf", "_encode_tf"}:
                return "tensorflow"
        return None

    def _content(self) -> object:
        """Returns the plain values, beyond its size and special ids, that settle the ids."""
        return None

    def _fingerprint(self) -> str:
        """Returns a hash of the content, the same in every process and at every path."""
        known = self._known_fingerprint or {}
        rules = fingerprints.current_rules()
        if rules not in known:
            cls = type(self)
            kind = (
                cls.__name__ if identity.is_ours(cls) else arguments.describe(cls, self._arguments)
            )
            numbers = [self.vocab_size, self.extra_ids, self.eos_id, self.pad_id, self.unk_id]
            fingerprint = identity.digest(kind, list(map(str, numbers)), self._content())
            known = self.__dict__["_known_fingerprint"] = known | {rules: fingerprint}
        return known[rules]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        return self is other or Vocabulary._fingerprint(self) == Vocabulary._fingerprint(other)

    def __hash__(self) -> int:
        return hash(Vocabulary._fingerprint(self))


class TextVocabulary(Vocabulary):
    """The base of our own text vocabularies, which encode a whole block in one call.

    A subclass gives `_encode_texts`. That shortcut is left when a user overrides an encoder.
    """

    @abc.abstractmethod
    def _encode_texts(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        """Returns the ids of valid texts."""

    def _encode_ops(self, strings: tf.Tensor) -> Any:
        """Returns the ids from TensorFlow's ops alone."""
        raise TextmixError(
            f"{type(self).__name__} needs Python to encode, and remote tf.data workers have "
            "none. Cache the task, or tokenize after the data leaves the service."
        )

    def _encode_own(self, texts: pa.LargeBinaryArray) -> pa.LargeListArray:
        return self._encode_texts(arrays.as_strings(texts))

    def _encode_block(self, texts: pa.LargeBinaryArray) -> pa.LargeListArray:
        if self._users_encoder():
            return super()._encode_block(texts)
        return self._encode_own(texts)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        encode = self._encode_block if self._only_python_is_overridden() else self._encode_own
        return tfdata.text_tensors.encode_in_python(s, encode)

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        if self._overrides("decode_tf", "_decode_tf"):  # Which may do the work of their `_decode`.
            ours: Any = next(filter(identity.is_ours, type(self).__mro__))
            return tfdata.text_tensors.decode_in_python(
                ids, lambda r: ours._decode(self, self._decodable(r))
            )
        return tfdata.text_tensors.decode_in_python(ids, self.decode)

    def _encode_graph(self, strings: tf.Tensor) -> Any:
        if self._users_encoder():
            return self.encode_tf(strings)
        return self._encode_ops(strings)

    def _only_python_is_overridden(self) -> bool:
        # A user who overrides both kinds has made the change in each: it must not be made twice.
        return bool(self._users_encoder()) and not self._overrides("encode_tf", "_encode_tf")

    def _overrides(self, *names: str) -> bool:
        theirs = [cls for cls in type(self).__mro__ if not identity.is_ours(cls)]
        return any(name in vars(cls) for cls in theirs for name in names)


def whole_number(name: str, value: Any) -> int:
    """Returns an argument as an int, and refuses anything but a whole number from 0."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        raise TextmixError(f"{name} must be a whole number of at least 0, not {value!r}.")
    return operator.index(value)


def _as_row(ids: Any) -> np.ndarray:
    row = np.asarray(ids)
    if row.ndim != 1 or (
        row.size and (row.dtype.kind not in "iu" or np.any(row != row.astype(np.int32)))
    ):
        raise TextmixError(
            f"A vocabulary must encode one text as a flat sequence of int32 ids, not {ids!r:.80}."
        )
    return row.astype(np.int32)
