"""Applies to a `tokenizer.json` what its `tokenizer_config.json` states, as transformers does.

For example, a configuration with `"eos_token": "<|eot|>"` adds that token if the file lacks it.
A file that agrees with its configuration is left as it is, so that its fingerprint stays.
"""

from collections.abc import Iterator, Mapping
from typing import Any

Json = dict[str, Any]

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED_FIRST = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # New ones get ids in this order.
# These classes of transformers take the file as it is.
_GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")


def configured(spec: Json, config: Json) -> Json:
    """Returns the content of a `tokenizer.json` with a configuration applied."""
    changes: Json = {}
    if (added := _added_tokens(spec, config)) != (spec.get("added_tokens") or []):
        changes["added_tokens"] = added

    class_name = str(config.get("tokenizer_class") or "").removesuffix("Fast")
    if class_name in ("LlamaTokenizer", "CodeLlamaTokenizer"):
        changes |= _llama_spaces(spec, config)
    elif class_name not in _GENERIC_CLASSES:
        changes |= _stated_options(spec, config)
    return spec | changes


def token_text(token: Any) -> str | None:
    """Returns the text of a token, which a configuration gives alone or with its flags."""
    return token.get("content") if isinstance(token, dict) else token


def tokens_around(post_processor: Json | None) -> tuple[list[str], list[str]]:
    """Returns the tokens that a tokenizer puts before each text, and those after it."""
    post_processor = post_processor or {}
    if "cls" in post_processor:  # BERT's and RoBERTa's name each token with its id.
        return [post_processor["cls"][0]], [post_processor["sep"][0]]

    before: list[str] = []
    after: list[str] = []
    for inner in post_processor.get("processors", ()):
        inner_before, inner_after = tokens_around(inner)
        before = inner_before + before
        after += inner_after

    side = before
    for part in post_processor.get("single", ()):
        if "Sequence" in part:
            side = after
        else:
            side += post_processor["special_tokens"][part["SpecialToken"]["id"]]["tokens"]
    return before, after


def _named_tokens(config: Json) -> Iterator[Json]:
    """Yields the special tokens that the configuration names."""
    names = dict.fromkeys([*(f"{role}_token" for role in _NAMED_FIRST), *config])
    tokens = [config.get(name) for name in names if name.endswith("_token")]
    for name in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(name) or []
        tokens += more.values() if isinstance(more, Mapping) else more
    for token in tokens:
        if isinstance(token, str) and token:
            yield {"content": token, "special": True}
        elif isinstance(token, dict) and token.get("content"):
            yield token | {"special": True}


def _added_tokens(spec: Json, config: Json) -> list[Json]:
    tokens = {token["content"]: token for token in spec.get("added_tokens") or []}

    decoder = config.get("added_tokens_decoder") or {}
    listed = [decoder[index] for index in sorted(decoder, key=int)]
    for token in listed:
        if (text := token["content"]) in tokens:
            tokens[text] = tokens[text] | {flag: token[flag] for flag in _FLAGS if flag in token}

    named = list(_named_tokens(config))
    special = {token["content"] for token in named}
    older: Json = config.get("added_tokens") or {}
    listed += [
        {"content": text, "special": text in special}
        for text in sorted(older, key=older.__getitem__)
    ]
    missing = [token for token in listed + named if token["content"] not in tokens]
    if not missing:
        return list(tokens.values())

    ids = spec["model"]["vocab"]
    if not isinstance(ids, dict):
        ids = {piece: index for index, (piece, _) in enumerate(ids)}
    next_id = max([*ids.values(), *(token["id"] for token in tokens.values())], default=-1) + 1
    for token in missing:
        if (text := token["content"]) in tokens:
            continue
        defaults = dict.fromkeys(_FLAGS, False) | {"normalized": not token.get("special")}
        flags = {flag: token.get(flag, default) for flag, default in defaults.items()}
        tokens[text] = {"id": ids.get(text, next_id), "content": text, **flags}
        if text not in ids:
            next_id += 1
    return list(tokens.values())


def _llama_spaces(spec: Json, config: Json) -> Json:
    """Says where a space is put before a text. The first Llama files put one after every marker."""
    if config.get("add_prefix_space") is False:
        scheme = "never"
    elif config.get("legacy") is False:
        scheme = "first"
    else:
        return {}

    pre_tokenizer = spec.get("pre_tokenizer") or {}
    if pre_tokenizer.get("type") == "Metaspace":
        return {"pre_tokenizer": pre_tokenizer | {"prepend_scheme": scheme}}
    steps = (spec.get("normalizer") or {}).get("normalizers") or []
    if pre_tokenizer or [step["type"] for step in steps] != ["Prepend", "Replace"]:
        return {}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": metaspace}


def _stated_options(spec: Json, config: Json) -> Json:
    changes = {}
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    adds_space = config.get("add_prefix_space")
    if pre_tokenizer.get("type") == "ByteLevel" and isinstance(adds_space, bool):
        changes["pre_tokenizer"] = pre_tokenizer | {"add_prefix_space": adds_space}

    normalizer = spec.get("normalizer") or {}
    lowers = config.get("do_lower_case")
    if normalizer.get("type") == "BertNormalizer" and isinstance(lowers, bool):
        changes["normalizer"] = normalizer | {"lowercase": lowers}
    return changes
