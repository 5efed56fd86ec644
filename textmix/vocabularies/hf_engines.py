"""Encodes with a `tokenizer.json` through whichever library is installed, with the same ids.

`tokenizers` is the reference. Beside transformers only its version 0.2x installs, which is some 30
times slower than version 1. `fastokens` is faster than both, and encodes a BPE model's large blocks
once it has matched `tokenizers` on hard texts, and on each character that the block holds.
"""

import contextlib
import itertools
import json
import os
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from absl import logging

from textmix.core import columns
from textmix.core.errors import import_extra
from textmix.vocabularies import code_points, long_texts, speed

_PLAIN = {"add_special_tokens": False, "padding": None, "truncation": None}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
# GPT-2's pattern, as it acts on a text that has been cut around every digit.
_SINGLE_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?![^\s\p{N}])|\s+"


def load(text: str) -> Any:
    """Returns the tokenizer, compiled if the library's version compiles."""
    try:
        tokenizer = import_extra("tokenizers", "huggingface").Tokenizer.from_str(text)
    except Exception as error:  # Version 0.2x raises the bare class.
        raise error if isinstance(error, ValueError) else ValueError(error) from None
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def added_tokens(tokenizer: Any) -> dict[int, Any]:
    is_new = hasattr(tokenizer, "added_tokens")
    return tokenizer.added_tokens if is_new else tokenizer.get_added_tokens_decoder()


class _Faster(NamedTuple):
    """The faster encoder, and the characters on which it may be trusted."""

    encode: Callable[[list[str]], pa.LargeListArray]
    agreement: code_points.Agreement


class Engine:
    """Encodes texts with nothing added, padded or cut. Many threads may call it at once.

    Args:
      text: The content of a `tokenizer.json`.
      parse_special_tokens: Whether a special token in a text becomes its id.
      tokenizer: `load(text)`, if it is at hand.
    """

    def __init__(self, text: str, parse_special_tokens: bool, tokenizer: Any = None) -> None:
        self._text = text
        self._parses = parse_special_tokens
        self._is_old = not hasattr(import_extra("tokenizers", "huggingface"), "CompiledTokenizer")
        self.tokenizer = load(text) if tokenizer is None or self._is_old else tokenizer
        self._options = {**_PLAIN, "encode_special_tokens": not parse_special_tokens}
        if self._is_old:
            self.tokenizer.no_padding()
            self.tokenizer.no_truncation()
            self.tokenizer.encode_special_tokens = not parse_special_tokens
        self._faster = speed.Once(self._fastokens)

    def rows(self, texts: list[str]) -> list[np.ndarray]:
        """Returns the ids that `tokenizers` gives, one text a call, so that it uses one thread."""
        if self._is_old:  # Only its batch call lets go of the interpreter lock.
            encode = self.tokenizer.encode_batch_fast
            return [np.array(encode([t], add_special_tokens=False)[0].ids, np.int32) for t in texts]
        encode = self.tokenizer.encode
        return [np.from_dlpack(encode(text, **self._options).ids_dlpack) for text in texts]

    def encode(self, texts: pa.LargeStringArray) -> pa.LargeListArray:
        strings = texts.to_pylist()
        reference = self.rows if self._is_old else self._batch
        faster = self._faster() if speed.wants_fast_encoder(texts.nbytes) else None
        if faster is None:
            return long_texts.encode(strings, reference)

        doubtful = faster.agreement.doubtful_rows(texts)
        if not len(doubtful):
            return faster.encode(strings)
        slow_ids = long_texts.encode([strings[row] for row in doubtful], reference)
        for row in doubtful:
            strings[row] = ""
        order = np.arange(len(strings))
        order[doubtful] = len(strings) + np.arange(len(doubtful))
        both = pa.concat_arrays([faster.encode(strings), slow_ids])
        return columns.take(both, order)

    def _batch(self, texts: list[str]) -> list[np.ndarray]:
        with _ONE_THREAD.hold():
            encodings = self.tokenizer.encode_batch(texts, **self._options)
        return [np.from_dlpack(each.ids_dlpack) for each in encodings]

    def _fastokens(self) -> _Faster | None:
        spec = json.loads(self._text) | {"padding": None, "truncation": None}
        if "merges" not in spec["model"]:
            return None
        spec["model"]["type"] = "BPE"
        spec["pre_tokenizer"] = _in_one_pass(spec.get("pre_tokenizer"))
        os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # Blocks are spread over threads.

        def flat(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
            ids, bounds = fast.encode_batch_flat(texts, split_special_tokens=not self._parses)
            return np.frombuffer(ids, np.int32), np.frombuffer(bounds, np.int64)

        def rows(texts: list[str]) -> list[np.ndarray]:
            ids, bounds = flat(texts)
            return [ids[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]

        def rows_or_reference(texts: list[str]) -> list[np.ndarray]:
            try:
                return rows(texts)
            except ValueError:  # It refuses a byte that the model lacks, which `tokenizers` drops.
                if len(texts) == 1:
                    return self.rows(texts)
                half = len(texts) // 2
                return rows_or_reference(texts[:half]) + rows_or_reference(texts[half:])

        def encode(texts: list[str]) -> pa.LargeListArray:
            if not any(map(long_texts.is_long, texts)):
                with contextlib.suppress(ValueError):  # `rows_or_reference` finds the cause.
                    ids, bounds = flat(texts)
                    return columns.rows(ids, np.diff(bounds))
            return long_texts.encode(texts, rows_or_reference)

        def agree(texts: list[str]) -> list[bool]:
            return list(map(np.array_equal, rows_or_reference(texts), self.rows(texts)))

        probe = _hard_texts([token["content"] for token in spec.get("added_tokens") or []])
        try:
            fast = import_extra("fastokens", "huggingface").Tokenizer.from_json_str(
                json.dumps(spec)
            )
            if all(agree(probe)):
                return _Faster(encode, code_points.Agreement(agree))
            reason = "it gives other ids"
        except (ImportError, ValueError, RuntimeError) as error:
            reason = str(error)
        logging.info("Tokenizing without fastokens, which is slower: %s", reason)
        return None


def _in_one_pass(pre_tokenizer: Any) -> Any:
    """Joins SmolLM's and StarCoder's two cuts into one pattern, which is several times faster."""
    match pre_tokenizer:
        case {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            ]
        }:
            split = {"type": "Split", "pattern": {"Regex": _SINGLE_DIGITS}, "invert": False}
            steps = [split | {"behavior": "Isolated"}, _BYTE_LEVEL | {"use_regex": False}]
            return {"type": "Sequence", "pretokenizers": steps}
    return pre_tokenizer


def _hard_texts(added: Sequence[str]) -> list[str]:
    """Returns short mixes of spaces, digits, contractions, odd characters and added tokens."""
    parts = [
        *" \n\t\r'sStTd0123.,!<>|_-aAé\u0301",
        *"\u00a0\u3000\u2028\x85\x1c\x00\x04你٣²½Ⅷ🤗\u200bſ\u212a’ﬁ▁",
        *("'ll", "'re", "'S", "  ", "\n\n", "\r\n", "hello", " world", "12345"),
        *added[:: len(added) // 8 + 1],
    ]
    draw = random.Random(0)
    mixes = ["".join(draw.choices(parts, k=draw.randint(1, 12))) for _ in range(1500)]
    ascii_probes = [code_points.probe(chr(point)) for point in range(128)]
    long_runs = [" " * 300, "-" * 300, "ab" * 300]
    return ["", *added[:500], *ascii_probes, *mixes, "".join(mixes), *long_runs]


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


def with_renamed_tokens(data: bytes, names: dict[str, str]) -> str:
    """Returns a `tokenizer.json` in which these added tokens keep their ids under new names."""
    spec = json.loads(data)
    model = spec["model"]
    for token in spec.get("added_tokens") or []:
        token["content"] = names.get(token["content"], token["content"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(word, word): index for word, index in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [[a, b] for a, b in pairs if names.keys().isdisjoint((a, b, a + b))]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return json.dumps(spec | {"post_processor": None, "padding": None})
