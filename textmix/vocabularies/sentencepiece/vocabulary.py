"""A vocabulary from a SentencePiece model file."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import sentencepiece
from google.protobuf.message import DecodeError

from textmix import files, tfdata
from textmix.core.errors import TextmixError, import_extra
from textmix.core.lazy import tf
from textmix.vocabularies import arrays, speed
from textmix.vocabularies.base import TextVocabulary
from textmix.vocabularies.sentencepiece import model_proto
from textmix.vocabularies.sentencepiece.words import Encoder, word_encoder
from textmix.vocabularies.sharing import SharedModel


class _Model(SharedModel):
    """A loaded model, which all vocabularies of the same content share."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self.digest = hashlib.sha256(serialized).hexdigest()
        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.load_from_serialized_proto(serialized)
        self._by_words = speed.Once(lambda: word_encoder(serialized, self.encode_each))

    @property
    def _for_blocks(self) -> Encoder:
        return self._by_words() or self.encode_each

    def encode(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        is_fast = speed.wants_fast_encoder(texts.nbytes)
        return (self._for_blocks if is_fast else self.encode_each)(texts)

    def encode_each(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        data = texts.view(pa.large_binary()).to_pylist()
        return arrays.join_rows(self.processor.encode(data, num_threads=1, return_type="numpy"))


class SentencePieceVocabulary(TextVocabulary):
    """Gives exactly the ids that `sentencepiece` gives. The file is read on first use.

    Args:
        sentencepiece_model_file: The path or URL of the model.
        extra_ids: How many sentinels, `<extra_id_0>` and so on, to add after the model's pieces.
        normalizer_spec_overrides: Settings of the model's normalizer to change, as a
            `NormalizerSpec` message or a dict such as `{"add_dummy_prefix": False}`.
        reverse_extra_ids: Whether `<extra_id_0>` has the last id, as in T5.
        use_fast_tokenizer: Makes `tf_tokenizer` tensorflow-text's `FastSentencepieceTokenizer`.
            It changes neither `encode_tf` nor any pipeline.
    """

    def __init__(
        self,
        sentencepiece_model_file: files.PathLike,
        extra_ids: int = 0,
        normalizer_spec_overrides: Any | None = None,
        reverse_extra_ids: bool = True,
        use_fast_tokenizer: bool = False,
    ) -> None:
        super().__init__(extra_ids)
        if not isinstance(sentencepiece_model_file, str | os.PathLike):
            raise TextmixError(f"Expected a model's path, not {sentencepiece_model_file!r:.80}.")
        self._sentencepiece_model_file = sentencepiece_model_file
        self._normalizer_overrides = _serialize_overrides(normalizer_spec_overrides)
        self._reverse_extra_ids = reverse_extra_ids
        self._use_fast_tokenizer = use_fast_tokenizer

    @functools.cached_property
    def _model(self) -> _Model:
        path = self.sentencepiece_model_file
        try:
            model = model_proto.Model.FromString(files.read(path))
            numbers = range(self.extra_ids)
            for number in reversed(numbers) if self._reverse_extra_ids else numbers:
                piece = f"▁<extra_id_{number}>".encode()
                model.pieces.add(piece=piece, score=0.0, type=model_proto.USER_DEFINED)
            if self._normalizer_overrides:
                model.normalizer_spec.MergeFromString(self._normalizer_overrides)
            return _Model.load(model.SerializeToString())
        except OSError as error:
            raise TextmixError(
                f"Cannot read the SentencePiece model {path!r}: {error}. Check the path, or make "
                "a model with `textmix train-vocab`."
            ) from error
        except (DecodeError, RuntimeError) as error:
            remedy = (
                "The model has its own sentinels, so pass extra_ids=0."
                if "<extra_id_" in str(error)
                else "Give a SentencePiece .model file; HuggingFaceVocabulary reads tokenizer.json."
            )
            raise TextmixError(
                f"Cannot load {path!r} as a SentencePiece model ({str(error).strip()}). {remedy}"
            ) from error

    def load_model(self) -> None:
        """Reads the file now, if it has not been read yet."""
        _ = self._model

    @property
    def sentencepiece_model_file(self) -> str:
        """The path that the vocabulary was given."""
        return os.fspath(self._sentencepiece_model_file)

    @property
    def sp_model(self) -> bytes:
        """The serialized model, with its sentinels and overrides."""
        return self._model.serialized

    @property
    def tokenizer(self) -> sentencepiece.SentencePieceProcessor:
        """The model's `SentencePieceProcessor`."""
        return self._model.processor

    @property
    def tf_tokenizer(self) -> Any:
        """The model in tensorflow-text (the extra `service`), whose ids can differ on ties."""
        text = import_extra("tensorflow_text", "service")
        if self._use_fast_tokenizer:
            return text.FastSentencepieceTokenizer(self.sp_model)
        return text.SentencepieceTokenizer(self.sp_model)

    @property
    def bos_id(self) -> int | None:
        """The id that starts a sequence, or -1 if the model has none."""
        return self.tokenizer.bos_id()

    @property
    def eos_id(self) -> int | None:
        return _if_present(self.tokenizer.eos_id())

    @property
    def pad_id(self) -> int | None:
        return _if_present(self.tokenizer.pad_id())

    @property
    def unk_id(self) -> int | None:
        return _if_present(self.tokenizer.unk_id())

    @property
    def vocab_size(self) -> int:
        return self._base_vocab_size

    @property
    def _base_vocab_size(self) -> int:
        return self.tokenizer.get_piece_size()

    def token_bytes(self) -> np.ndarray:
        pieces = model_proto.Model.FromString(self.sp_model).pieces
        first_sentinel = len(pieces) - self.extra_ids

        byte_counts = np.zeros(len(pieces), np.int32)
        for token_id, piece in enumerate(pieces[:first_sentinel]):
            if piece.type == model_proto.BYTE:
                byte_counts[token_id] = 1
            elif piece.type not in (model_proto.UNKNOWN, model_proto.CONTROL):
                byte_counts[token_id] = len(piece.piece.replace("▁".encode(), b" "))
        return byte_counts

    def _encode(self, s: str | list[str]) -> Sequence[int]:
        texts = list(map(arrays.as_text, s)) if isinstance(s, list) else arrays.as_text(s)
        return self.tokenizer.encode(texts, num_threads=1)

    def _decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(ids)) if len(ids) else ""

    def _encode_texts(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        return self._model.encode(texts)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        self.load_model()  # A missing file is reported now, not from inside the graph.
        return super()._encode_tf(s)

    def _encode_ops(self, strings: tf.Tensor) -> Any:
        tokenizer = import_extra("tensorflow_text", "service").SentencepieceTokenizer(self.sp_model)
        return tfdata.text_tensors.encode_tensor(
            strings, lambda texts: tokenizer.tokenize(tfdata.text_tensors.checked_utf8(texts))
        )

    def _content(self) -> object:
        return self._model.digest

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}({self._sentencepiece_model_file!r}, extra_ids={self.extra_ids})"


def _if_present(token_id: int) -> int | None:
    return token_id if token_id >= 0 else None


def _serialize_overrides(overrides: Any) -> bytes:
    if overrides is None:
        return b""
    try:
        if isinstance(overrides, Mapping):
            overrides = model_proto.NormalizerSpec(**overrides)
        return overrides.SerializeToString()
    except (AttributeError, TypeError, ValueError) as error:
        names = ", ".join(model_proto.NormalizerSpec.DESCRIPTOR.fields_by_name)
        raise TextmixError(
            f"normalizer_spec_overrides must be a NormalizerSpec or a dict of its fields ({names})"
            f", not {overrides!r:.200}."
        ) from error
