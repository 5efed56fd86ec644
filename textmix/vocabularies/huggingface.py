"""A vocabulary from a Hugging Face `tokenizer.json`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix import files, fingerprints
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.vocabularies import (
    arrays,
    hf_bytes,
    hf_engines,
    hf_files,
    hf_settings,
    identity,
    long_texts,
    speed,
)
from textmix.vocabularies.base import TextVocabulary
from textmix.vocabularies.hf_files import ROLES
from textmix.vocabularies.markers import MarkedTokenizer, pattern_of
from textmix.vocabularies.sharing import SharedModel


class _Unstated(int):
    """A False that nobody has stated. Its text is that of False, as fingerprints hold it."""

    def __repr__(self) -> str:
        return "False"


_UNSTATED: Any = _Unstated()


class _Model(SharedModel):
    """A loaded tokenizer, with what a vocabulary needs to know about it."""

    def __init__(self, data: bytes, configuration: bytes, parse_special_tokens: bool) -> None:
        self.config = config = json.loads(configuration)
        self.tokenizer = hf_engines.load(data.decode())
        stored = json.loads(data)
        spec = hf_settings.configured(stored, config)
        if spec != stored:
            data = json.dumps(spec).encode()
            self.tokenizer = hf_engines.load(data.decode())
        text = data.decode()
        if spec["model"].get("dropout"):
            raise ValueError("its BPE dropout would give other ids on each run; set it to null")
        self.digest = identity.digest(json.dumps(spec, sort_keys=True), parse_special_tokens)
        self.size = max(self.tokenizer.get_vocab().values(), default=-1) + 1
        self.tokens = {"unk": spec["model"].get("unk_token")}
        if spec["model"].get("unk_id") is not None:
            self.tokens["unk"] = self.tokenizer.id_to_token(spec["model"]["unk_id"])
        for role in ROLES:
            if token := config.get(f"{role}_token"):
                self.tokens[role] = hf_settings.token_text(token)
        self.before_text, self.after_text = hf_settings.tokens_around(spec.get("post_processor"))
        added = hf_engines.added_tokens(self.tokenizer)
        self.added = {token.content: index for index, token in added.items()}
        self.special = {token.content: index for index, token in added.items() if token.special}
        # XLM-R and T5 list "</s>" among their pieces, so the model itself would match it. A BPE
        # model reaches a token only through merges, which special tokens do not have.
        if self.special and not parse_special_tokens and "merges" not in spec["model"]:
            names = {token: f"{self.digest} {index}" for token, index in self.special.items()}
            self.engine = hf_engines.Engine(hf_engines.with_renamed_tokens(data, names), False)
        else:
            self.engine = hf_engines.Engine(text, parse_special_tokens, self.tokenizer)
        self.marked = speed.Once(functools.partial(MarkedTokenizer, data, self.added, self.special))
        self.token_bytes = speed.Once(lambda: hf_bytes.token_bytes(json.loads(data), self.size))
        self.special_pattern = speed.Once(lambda: re.compile(pattern_of(self.special)))


class HuggingFaceVocabulary(TextVocabulary):
    """Gives the ids of a Hugging Face tokenizer (the extra `huggingface`), read on first use.

    Nothing is added to a text, such as `[CLS]`, and nothing is padded or cut. A special token
    that is not named here is taken from the configuration beside the tokenizer. If that does not
    name it either, its id is None.

    Args:
        name_or_path: A `tokenizer.json`, a folder that holds one, a model's name on the Hub, or a
            tokenizer object of transformers, which is copied with its tokens and templates.
        eos_token: The token that ends a sequence, such as "<|endoftext|>".
        pad_token: The token that pads a sequence.
        bos_token: The token that starts a sequence.
        unk_token: The token for what cannot be spelled. By default the model's own.
        parse_special_tokens: Whether a special token written in a text becomes its id. By
            default it is ordinary text, so that data cannot end or pad a sequence. A task
            in which 5% of the first records spell one must state True or False.
        revision: The branch, tag or commit of a model on the Hub.
    """

    def __init__(
        self,
        name_or_path: files.PathLike | Any,
        *,
        eos_token: str | None = None,
        pad_token: str | None = None,
        bos_token: str | None = None,
        unk_token: str | None = None,
        parse_special_tokens: bool = _UNSTATED,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        self._files: hf_files.StoredFiles | hf_files.ObjectFiles
        if isinstance(name_or_path, str | os.PathLike):
            self._files = hf_files.StoredFiles(name_or_path, revision)
        else:
            self._files = hf_files.ObjectFiles(name_or_path)
        self._name = self._files.name
        self._tokens = dict(zip(ROLES, (eos_token, pad_token, bos_token, unk_token), strict=True))
        self._parses_special_tokens = bool(parse_special_tokens)
        self._states_parsing = not isinstance(parse_special_tokens, _Unstated)

    @functools.cached_property
    def _model(self) -> _Model:
        with self._loading():
            data = self._files.read(hf_files.TOKENIZER)
            config = json.dumps(hf_files.configuration(self._files)).encode()
            return _Model.load(data, config, self._parses_special_tokens)

    @functools.cached_property
    def _chat_templates(self) -> dict[str, str]:
        """The model's chat templates by name."""
        with self._loading():
            return hf_files.chat_templates(self._files, self._model.config)

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            if isinstance(error, TextmixError) and not isinstance(error, files.StorageError):
                raise
            raise TextmixError(
                f"Cannot load the tokenizer {self._name!r}: {error}. Give a tokenizer.json, a "
                "folder that holds one, or the name of a model on the Hugging Face Hub."
            ) from error

    @functools.cached_property
    def _named_tokens(self) -> dict[str, str | None]:
        """The tokens that a chat template may name, such as `bos_token`. None is "has none"."""
        config = self._model.config
        extra = config.get("extra_special_tokens")
        named = {
            name: hf_settings.token_text(token)
            for name, token in (config | (extra if isinstance(extra, dict) else {})).items()
            if name.endswith("_token") and isinstance(token, str | dict | None)
        }
        return named | {f"{role}_token": token for role, token in self._tokens.items() if token}

    @functools.cached_property
    def _special_ids(self) -> dict[str, int | None]:
        ids = {}
        for role, given in self._tokens.items():
            token = self._model.tokens.get(role) if given is None else given
            ids[role] = self.tokenizer.token_to_id(token) if isinstance(token, str) else None
            if given is not None and ids[role] is None:
                raise TextmixError(
                    f"{role}_token={given!r} is not a token of {self._name!r}. "
                    + choices(given, self._model.added, "special tokens")
                )
        return ids

    @property
    def _leading_id(self) -> int | None:
        """The BOS with which the model's own tokenizer starts each text, if it does."""
        if not self._model.before_text:
            return None
        first_id = self.tokenizer.token_to_id(self._model.before_text[0])
        return first_id if self.bos_id in (None, first_id) else None

    def _implied_tokens(self) -> dict[str, str]:
        """Returns arguments for the special tokens that only the model's other settings name.

        GPT-2's tokenizer names no EOS, but its `config.json` does. RoBERTa's names neither EOS nor
        BOS, but puts them around each text.
        """
        model = self._model
        tokens = {}
        if self.bos_id is None and model.before_text:
            tokens["bos_token"] = model.before_text[0]
        if self.eos_id is not None:
            return tokens

        with self._loading():
            config = hf_files.model_configuration(self._files)
        by_id = {token_id: token for token, token_id in model.added.items()}
        for role in ("eos", "pad"):
            token_id = config.get(f"{role}_token_id")
            if self._special_ids[role] is None and isinstance(token_id, int) and token_id in by_id:
                tokens[f"{role}_token"] = by_id[token_id]
        if model.after_text and model.after_text[-1] != tokens.get("bos_token"):
            tokens.setdefault("eos_token", model.after_text[-1])
        return tokens

    @property
    def tokenizer(self) -> Any:
        """The `tokenizers` object, as its files describe it. From version 1 it is compiled."""
        return self._model.tokenizer

    @property
    def bos_id(self) -> int | None:
        return self._special_ids["bos"]

    @property
    def eos_id(self) -> int | None:
        return self._special_ids["eos"]

    @property
    def pad_id(self) -> int | None:
        """The id of padding. None if it is also EOS, which must not be taken for padding."""
        return None if self._special_ids["pad"] == self.eos_id else self._special_ids["pad"]

    @property
    def unk_id(self) -> int | None:
        return self._special_ids["unk"]

    @property
    def _base_vocab_size(self) -> int:
        return self._model.size

    def token_bytes(self) -> np.ndarray | None:
        shared_counts = self._model.token_bytes()
        if shared_counts is None:
            return None
        named_ids = [token_id for token_id in self._special_ids.values() if token_id is not None]
        byte_counts = shared_counts.copy()
        byte_counts[named_ids] = 0
        return byte_counts

    def _encode(self, s: str) -> Sequence[int]:
        ids = long_texts.encode([arrays.as_text(s)], self._model.engine.rows)
        return ids.values.to_numpy().tolist()

    def _decode(self, ids: Sequence[int]) -> str:
        # Sentinels and the unknown token are kept, so that a reader sees what the model sees.
        silent = {self.eos_id, self.pad_id, self.bos_id}
        shown = [int(each) for each in ids if each not in silent and 0 <= each < self._model.size]
        return self.tokenizer.decode(shown, skip_special_tokens=False)

    def _encode_texts(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        return self._model.engine.encode(texts)

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        _ = self._special_ids  # A wrong name is reported now, not from inside the graph.
        return super()._encode_tf(s)

    def _content(self) -> object:
        return self._model.digest, self.bos_id

    def _fingerprint(self) -> str:
        """Caches and states also depend on the chat template. Equality depends on the ids alone."""
        own = super()._fingerprint()
        if fingerprints.current_rules() == 1 or not self._chat_templates:
            return own
        parts = self._chat_templates, self._named_tokens
        return identity.digest(own, *(sorted(each.items()) for each in parts))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"
