"""Reads a tokenizer's files from a folder or the Hub, or makes them from a transformers object."""

import json
import os
import re
from typing import Any

from textmix import files
from textmix.core.errors import TextmixError, import_extra

TOKENIZER = "tokenizer.json"
CONFIG = "tokenizer_config.json"
ROLES = ("eos", "pad", "bos", "unk")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class StoredFiles:
    """The files beside a `tokenizer.json`. A name is looked for on disk first, then on the Hub."""

    def __init__(self, name_or_path: files.PathLike, revision: str | None) -> None:
        self.name = os.fspath(name_or_path)
        self._is_path = not isinstance(name_or_path, str)
        self._revision = revision

    def read(self, name: str) -> bytes | None:
        """Returns a file, or None if there certainly is none. `TOKENIZER` must be there."""
        system, inner = files.locate(self.name)
        is_file = self.name.endswith(".json") or system.isfile(inner)
        path = self.name if is_file else files.join(self.name, TOKENIZER)
        could_be_on_hub = _HUB_NAME.fullmatch(self.name) and not is_file and not self._is_path
        if could_be_on_hub and not files.exists(path):
            return self._download(name)
        if name == TOKENIZER:
            return files.read(path)
        beside = re.sub(r"[^/\\]*$", name, path, count=1)
        return files.read(beside) if files.exists(beside) else None

    def _download(self, name: str) -> bytes | None:
        hub = import_extra("huggingface_hub", "huggingface")
        try:
            return files.read(hub.hf_hub_download(self.name, name, revision=self._revision))
        except hub.errors.LocalEntryNotFoundError as error:  # It is raised for any fault too.
            if name == TOKENIZER:
                raise
            if self._is_known_absent(hub, name, error):
                return None
            raise TextmixError(
                f"Cannot fetch {name} of {self.name!r} from the Hub: {error.__cause__ or error}. "
                "The ids may depend on it. Try again, or download the tokenizer and give its "
                "folder. With HF_HUB_OFFLINE=1, the files that were fetched before count as all."
            ) from error
        except hub.errors.EntryNotFoundError as error:
            if name == TOKENIZER:
                raise FileNotFoundError(f"the model has no {TOKENIZER}") from error
            return None

    def _is_known_absent(self, hub: Any, name: str, error: Exception) -> bool:
        response = getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) == 404 or hub.constants.HF_HUB_OFFLINE:
            return True
        # The Hub's cache keeps a mark for each file that an earlier request found absent.
        return hub.try_to_load_from_cache(self.name, name, revision=self._revision) is not None


class ObjectFiles:
    """The files that describe a transformers tokenizer as it is now."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise TextmixError(
                "Expected a path, a model's name or a tokenizer of transformers that is backed by "
                f"`tokenizers`, not a {type(tokenizer).__name__}."
            )
        self.name = str(tokenizer.name_or_path or type(tokenizer).__name__)
        config: dict[str, Any] = {f"{role}_token": None for role in ROLES}
        for name, token in tokenizer.special_tokens_map.items():
            if name.endswith("_token"):
                config[name] = str(token)
        config["chat_template"] = tokenizer.chat_template
        self._files = {
            TOKENIZER: tokenizer.backend_tokenizer.to_str().encode(),
            CONFIG: json.dumps(config).encode(),
        }

    def read(self, name: str) -> bytes | None:
        return self._files.get(name)


def configuration(folder: StoredFiles | ObjectFiles) -> dict[str, Any]:
    """Returns `tokenizer_config.json`, with the older files that transformers reads beside it."""
    config = _object_in(folder, CONFIG)
    if "added_tokens_decoder" in config:
        return config
    config |= _object_in(folder, "special_tokens_map.json")
    if added := _object_in(folder, "added_tokens.json"):
        config["added_tokens"] = added
    return config


def model_configuration(folder: StoredFiles | ObjectFiles) -> dict[str, Any]:
    """Returns the model's own `config.json`, which gives the ids of some special tokens."""
    return _object_in(folder, "config.json")


def _object_in(folder: StoredFiles | ObjectFiles, name: str) -> dict[str, Any]:
    try:
        value = json.loads(folder.read(name) or b"{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"its {name} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"its {name} holds no object")
    return value


def chat_templates(folder: StoredFiles | ObjectFiles, config: dict[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. As in transformers, files of their own win."""
    paths = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    templates = {}
    for name, path in paths.items():
        if content := folder.read(path):
            templates[name] = content.decode("utf-8-sig").replace("\r\n", "\n")
    if "default" in templates:
        return templates

    configured = config.get("chat_template") or {}
    if isinstance(configured, str):
        configured = {"default": configured}
    elif isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}
    return configured | templates
