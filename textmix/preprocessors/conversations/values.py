"""Reads the plain values of a record, in the forms that files and columns give them."""

import json
import math
import re
from collections.abc import Sized
from typing import Any

import numpy as np

from textmix.core.errors import TextmixError
from textmix.preprocessors.conversations import names

_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_JSON_OBJECTS = re.compile(r'\s*(\[\s*)?\{\s*"')
_PRINTED_MESSAGES = re.compile(
    r"\s*\[\{'(role|from|content|value)': .*'(user|human|assistant|gpt)'"
)
_KNOWN_ROLES = {*names.CALL_ROLES, *(alias for each in names.ROLES.values() for alias in each)}


def parsed(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise TextmixError(f"{what} is not valid JSON ({error}): {text!r:.60}. Mend it.") from None


def as_messages_if_json(value: Any, what: str) -> Any:
    """Parses a text that is a message or a list of messages, in JSON. Other values stay."""
    if not isinstance(value, str):
        return value
    if _PRINTED_MESSAGES.match(value):
        raise TextmixError(
            f"{what} holds messages as Python prints them, which would be learned as text: "
            f"{value!r:.60}. Write them with json.dumps."
        )
    if not _JSON_OBJECTS.match(value):
        return value
    try:
        written = json.loads(value)
    except (ValueError, RecursionError):
        return value
    messages = written if isinstance(written, list) else [written]
    return messages if all(map(_is_message, messages)) else value


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    has_role = any(str(value.get(key)).strip().lower() in _KNOWN_ROLES for key in names.ROLE)
    return has_role and any(key in value for key in (*names.CONTENT, "tool_calls"))


def is_missing(value: Any) -> bool:
    """pandas writes NaN where others write null."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: Any, what: str) -> str:
    """Returns text. A number counts as its digits, as where an answer is `12`."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not is_missing(value):
        return json.dumps(value)
    raise TextmixError(f"{what} must be valid UTF-8 text, not {value!r:.60}. Mend the record.")


def as_truth(value: Any) -> bool | None:
    """Returns the meaning of true, false, 1 or 0, also as text. Any other value gives None."""
    return _TRUTHS.get(str(value).strip().lower())


def is_filled(value: Any) -> bool:
    """Says whether a field holds anything. Tables and columns write absent fields as empty."""
    if isinstance(value, dict):
        return any(map(is_filled, value.values()))
    if isinstance(value, Sized):
        return len(value) > 0
    return not is_missing(value)


def as_list(value: Any, what: str) -> list[Any]:
    """Returns a list. It may come as JSON text, or as the dict of lists that columns hold."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed(value, what)
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, dict) or not _is_columns(value):
        raise TextmixError(f"{what} must be a list, not {value!r:.60}.")
    try:
        return [_item(value, index) for index in range(_size(value))]
    except IndexError:
        raise TextmixError(
            f"the fields of {what} differ in number. Give each for every entry."
        ) from None


def as_objects(value: Any, what: str) -> list[Any]:
    """Like `as_list`, but one object may stand alone."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = parsed(value, what)
    if isinstance(value, dict) and not _is_columns(value):
        return [value]
    return as_list(value, what)


def _is_columns(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_columns, value.values()))
    return isinstance(value, list | np.ndarray)


def _size(columns: Any) -> int:
    if isinstance(columns, dict):
        return max(map(_size, columns.values()), default=0)
    return len(columns)


def _item(columns: Any, index: int) -> Any:
    if isinstance(columns, dict):
        return {key: _item(column, index) for key, column in columns.items()}
    item = columns[index]
    return item.tolist() if isinstance(item, np.generic | np.ndarray) else item
