"""A vocabulary from a Hugging Face `tokenizer.json`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.engine.errors import TextmixError, choices, import_extra
from textmix.engine.lazy import tf
from textmix.vocabularies import arrays, identity
from textmix.vocabularies.base import TextVocabulary
from textmix.vocabularies.sharing import SharedModel

_ROLES = ("eos", "pad", "bos", "unk")
_PLAIN = {"add_special_tokens": False, "padding": None, "truncation": None}


class _Model(SharedModel):
    """A compiled tokenizer, with what a vocabulary needs to know about it."""

    def __init__(self, data: bytes, configuration: bytes, parse_special_tokens: bool) -> None:
        text, config = data.decode(), json.loads(configuration)
        load = import_extra("tokenizers", "huggingface").Tokenizer.from_str
        self.tokenizer = self.encoder = load(text).compile()
        spec = json.loads(text)
        if spec["model"].get("dropout"):
            raise ValueError("its BPE dropout would give other ids on each run; set it to null")
        self.digest = identity.digest(json.dumps(spec, sort_keys=True), parse_special_tokens)
        self.size = max(self.tokenizer.get_vocab().values(), default=-1) + 1
        self.tokens = {"unk": spec["model"].get("unk_token")}
        if spec["model"].get("unk_id") is not None:
            self.tokens["unk"] = self.tokenizer.id_to_token(spec["model"]["unk_id"])
        for role in _ROLES:
            if token := config.get(f"{role}_token"):
                self.tokens[role] = token["content"] if isinstance(token, dict) else token
        self.options = {**_PLAIN, "encode_special_tokens": not parse_special_tokens}
        if not parse_special_tokens and _hide_special_tokens(spec, self.digest):
            self.encoder = load(json.dumps(spec)).compile()


class HuggingFaceVocabulary(TextVocabulary):
    """Gives the ids of a Hugging Face tokenizer (the extra `huggingface`), read on first use.

    Nothing is added to a text, such as `[CLS]`, and nothing is padded or cut. A special token
    that is not named here is taken from the `tokenizer_config.json` beside the tokenizer. If
    that does not name it either, its id is None.

    Args:
        name_or_path: A `tokenizer.json`, a folder that holds one, or a model's name on the Hub.
        eos_token: The token that ends a sequence, such as "<|endoftext|>".
        pad_token: The token that pads a sequence.
        bos_token: The token that starts a sequence.
        unk_token: The token for what cannot be spelled. By default the model's own.
        parse_special_tokens: Whether a special token written in a text becomes its id. By
            default it is ordinary text, so that data cannot end or pad a sequence.
        revision: The branch, tag or commit of a model on the Hub.
    """

    def __init__(
        self,
        name_or_path: files.PathLike,
        *,
        eos_token: str | None = None,
        pad_token: str | None = None,
        bos_token: str | None = None,
        unk_token: str | None = None,
        parse_special_tokens: bool = False,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        self._name = os.fspath(name_or_path)
        self._is_path = not isinstance(name_or_path, str)
        self._tokens = dict(zip(_ROLES, (eos_token, pad_token, bos_token, unk_token), strict=True))
        self._parse_special_tokens = bool(parse_special_tokens)
        self._revision = revision

    @functools.cached_property
    def _model(self) -> _Model:
        try:
            return _Model.load(*self._read(), self._parse_special_tokens)
        except (OSError, ValueError) as error:
            if isinstance(error, TextmixError) and not isinstance(error, files.StorageError):
                raise
            raise TextmixError(
                f"Cannot load the tokenizer {self._name!r}: {error}. Give a tokenizer.json, a "
                "folder that holds one, or the name of a model on the Hugging Face Hub."
            ) from error

    def _read(self) -> tuple[bytes, bytes]:
        """Returns the tokenizer's file and its configuration's."""
        name = self._name
        path = name if name.endswith(".json") or files.is_file(name) else None
        path = path or files.join(name, "tokenizer.json")
        could_be_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and path != name
        if self._is_path or not could_be_on_hub or files.exists(path):
            beside = re.sub(r"[^/\\]*$", "tokenizer_config.json", path, count=1)
            return files.read(path), files.read(beside) if files.exists(beside) else b"{}"
        hub = import_extra("huggingface_hub", "huggingface")
        download = functools.partial(hub.hf_hub_download, name, revision=self._revision)
        text = files.read(download("tokenizer.json"))
        try:
            return text, files.read(download("tokenizer_config.json"))
        except hub.errors.EntryNotFoundError:
            return text, b"{}"

    @functools.cached_property
    def _special_ids(self) -> dict[str, int | None]:
        ids = {}
        for role, given in self._tokens.items():
            token = self._model.tokens.get(role) if given is None else given
            ids[role] = self.tokenizer.token_to_id(token) if isinstance(token, str) else None
            if given is not None and ids[role] is None:
                known = [added.content for added in self.tokenizer.added_tokens.values()]
                raise TextmixError(
                    f"{role}_token={given!r} is not a token of {self._name!r}. "
                    + choices(given, known, "special tokens")
                )
        return ids

    @property
    def tokenizer(self) -> Any:
        """The `tokenizers.CompiledTokenizer`, as its file describes it."""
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

    def _encode(self, s: str) -> Sequence[int]:
        return self._model.encoder.encode(arrays.as_text(s), **self._model.options).ids

    def _decode(self, ids: Sequence[int]) -> str:
        # Sentinels and the unknown token are kept, so that a reader sees what the model sees.
        silent = {self.eos_id, self.pad_id, self.bos_id}
        shown = [int(each) for each in ids if each not in silent and 0 <= each < self._model.size]
        return self.tokenizer.decode(shown, skip_special_tokens=False)

    def _encode_texts(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        model = self._model
        with _ONE_THREAD.hold():
            encodings = model.encoder.encode_batch(texts.to_pylist(), **model.options)
        rows = [np.zeros(0, np.int64), *(np.from_dlpack(each.ids_dlpack) for each in encodings)]
        return arrays.id_lists(np.concatenate(rows, dtype=np.int32), np.cumsum([*map(len, rows)]))

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        _ = self._special_ids  # A wrong name is reported now, not from inside the graph.
        return super()._encode_tf(s)

    def _content(self) -> object:
        return self._model.digest, self.bos_id

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"


def _hide_special_tokens(spec: dict[str, Any], tag: str) -> bool:
    """Renames special tokens that the model itself could match, and says whether any were.

    XLM-R and T5 list "</s>" among their pieces, so `encode_special_tokens` alone still gives
    its id. A BPE model reaches a token only through merges, which special tokens do not have.
    """
    model = spec["model"]
    special = [token for token in spec.get("added_tokens") or [] if token.get("special")]
    if "merges" in model or not special:
        return False
    names = {token["content"]: f"{tag} {index}" for index, token in enumerate(special)}
    for token in special:
        token["content"] = names[token["content"]]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(word, word): index for word, index in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    spec.update(post_processor=None, padding=None)
    return True


class _OneThread:
    """Turns off the thread pool of `tokenizers`, which is the process's, while blocks encode."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._before = 1

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        tokenizers = import_extra("tokenizers", "huggingface")
        with self._lock:
            if not self._holders:
                self._before = tokenizers.get_max_threads()
                tokenizers.set_max_threads(1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    tokenizers.set_max_threads(self._before)


_ONE_THREAD = _OneThread()
