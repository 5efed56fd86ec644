"""Brings the messages of any layout into one form.

    {"from": "GPT", "value": "Yo", "thinking": "Hm.", "train": false}

becomes

    {"role": "assistant", "content": "Yo", THOUGHT: "Hm.", LEARN: False}

A message is a dict, as templates want it. It has `role` and `content`, and no nulls but the
content. Its `tool_calls` are in OpenAI's form, with objects as arguments. Unknown fields stay.
"""

import dataclasses
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from textmix.core.errors import TextmixError, choices
from textmix.formats import table_values
from textmix.preprocessors.conversations import names, values

Message = dict[str, Any]
THOUGHT = names.THOUGHT[0]
LEARN = "<learn>"  # Whether the message itself says that it is learned.
INLINE_THOUGHT = re.compile(r"(?s)\s*<think>(.*?)</think>\s*(.*)")

_USUAL_ROLES = ("user", "assistant", "system")
_ROLE_OF = {alias: role for role, aliases in names.ROLES.items() for alias in aliases}
_LOSS_FIELDS = {*names.WEIGHT, *names.LEARNED, *names.NOT_LEARNED}
_PART_NOT_LEARNED = (
    "a part of a message asks not to be learned. Messages are learned whole or not at all. Remove "
    "that field, or filter the record out."
)


class JsonResult(str):
    """The JSON text of a tool's result that was written as an object, a list or a number."""


@dataclasses.dataclass(slots=True)
class Conversation:
    """What one record means.

    Attributes:
      messages: In order.
      learned: Whether each message carries loss.
      variables: What the record gives the template, such as `tools`.
    """

    messages: list[Message]
    learned: list[bool]
    variables: dict[str, Any]


def say(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def text_of(content: str | list[Message] | None) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content)
    return content or ""


def as_function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a bare function's description in OpenAI's form."""
    if "name" in tool and "function" not in tool:
        return {"type": "function", "function": tool}
    return tool


def usual_role(role: str) -> str:
    return _ROLE_OF.get(role.strip().lower(), role)


def take_learned(
    messages: Sequence[Message], loss_roles: Collection[str], last_turn_only: bool = False
) -> list[bool]:
    """Says which messages carry loss, and takes `LEARN` off them."""
    last = None
    if last_turn_only:
        turns = [index for index, message in enumerate(messages) if message["role"] in loss_roles]
        last = turns[-1] if turns else -1
    learned = [message.pop(LEARN, message["role"] in loss_roles) for message in messages]
    if last is None:
        return learned
    return [is_learned and index == last for index, is_learned in enumerate(learned)]


@dataclasses.dataclass(frozen=True)
class MessageReader:
    """Reads lists of messages.

    Attributes:
      role_key: The field that is tried first for a message's role.
      content_key: The same for its content.
      own_roles: Roles that the user has named, and that are therefore not renamed.
      drop_thoughts: Whether the assistant's reasoning is left out.
    """

    role_key: str = "role"
    content_key: str = "content"
    own_roles: Collection[str] = ()
    drop_thoughts: bool = False

    def read(self, value: Any, what: str = "the messages") -> list[Message]:
        """Returns new dicts."""
        if type(value) is not list:
            value = values.as_objects(value, what)
        messages = []
        for written in value:
            if isinstance(written, dict) and len(written) == 2:  # Most need no closer look.
                role = written.get(self.role_key)
                content = written.get(self.content_key)
                if type(content) is str and role in _USUAL_ROLES and not self.drop_thoughts:
                    messages.append({"role": role, "content": content})
                    continue
            messages.append(self._message(written))
        return messages

    def _message(self, written: Any) -> Message:
        if isinstance(written, str) and written.lstrip().startswith("{"):
            written = values.parsed(written, "a message")
        if not isinstance(written, dict):
            raise TextmixError(f"a message must be an object with a role, not {written!r:.60}.")
        written = table_values.as_meant(written)
        fields = {key: value for key, value in written.items() if not values.is_missing(value)}
        if fields.get("refusal") and not fields.get(self.content_key):
            fields[self.content_key] = fields.pop("refusal")

        role = _take_first(fields, (self.role_key, *names.ROLE))
        content = _take_first(fields, (self.content_key, *names.CONTENT))
        if not isinstance(role, str):
            raise _lacks(self.role_key, written)
        content, call_parts = _without_call_parts(content)
        calls = _take_calls(fields) or call_parts  # Some files give the calls in both places.
        if call_parts and usual_role(role) in ("user", "system", "tool"):
            raise TextmixError(f"a message of the role {role!r} calls a tool. Mend its role.")
        if role.strip().lower() in names.CALL_ROLES and role not in self.own_roles:
            if content is not None:
                calls += values.as_objects(content, f"the content of a {role}")
            role = "assistant"
            content = ""
        elif role not in self.own_roles:
            role = usual_role(role)

        thoughts = [fields.pop(key) for key in names.THOUGHT if key in fields]
        content, thought_parts = _content(content, role)
        thought = _one_thought([*thoughts, "".join(thought_parts)])
        if thought and (inline := INLINE_THOUGHT.fullmatch(text_of(content))):
            thought = _one_thought([thought, inline[1]])  # Some files give it in both places.
            content = inline[2]
        if content is None and not calls:
            if not thought:
                raise _lacks(self.content_key, written)
            content = ""
        if self.drop_thoughts and role == "assistant" and "</think>" in text_of(content):
            content = text_of(content).rpartition("</think>")[2].lstrip()

        _refuse_unsupported(fields)
        if (is_learned := _take_loss_fields(fields)) is not None:
            fields[LEARN] = is_learned
        if thought and not self.drop_thoughts:
            fields[THOUGHT] = thought
        if calls:
            fields["tool_calls"] = list(map(_call, calls))
        return fields | {"role": role, "content": content}


def _take_first(fields: dict[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def _lacks(key: str, message: dict[str, Any]) -> TextmixError:
    filled = [name for name, value in message.items() if value is not None]
    return TextmixError(
        f"a message has no text as its {key!r}: {message!r:.80}. "
        f"{choices(key, filled, 'fields of the message')} Mend the message, or pass role_key and "
        "content_key."
    )


def _one_thought(thoughts: list[Any]) -> str:
    texts = [values.as_text(text, "a thought") for text in thoughts if values.is_filled(text)]
    distinct = {text.strip(): text for text in texts if text.strip()}
    if len(distinct) > 1:
        raise TextmixError(
            f"a message has several thoughts that differ, in fields such as {names.THOUGHT}. Keep "
            "one of them."
        )
    return next(iter(distinct.values()), "")


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for key in (*names.PARTLY_LEARNED, *names.MEDIA):
        if not values.is_filled(fields.get(key)):
            fields.pop(key, None)
        elif key in names.MEDIA:
            raise TextmixError(f"a message has {key!r}, which is not text. Filter the record out.")
        else:
            raise TextmixError(
                f"a message has {key!r}, which asks to learn only a part of it. Messages are "
                "learned whole or not at all. Remove the field, or filter the record out."
            )


def _take_loss_fields(fields: dict[str, Any]) -> bool | None:
    """Returns whether a message asks to be learned, or None. Any field can forbid it."""
    verdicts = []
    for key in [key for key in fields if key in _LOSS_FIELDS]:
        value = fields.pop(key)
        if (is_set := values.as_truth(value)) is None:
            raise TextmixError(
                f"a message's {key} must be 0 or 1, or false or true, not {value!r:.40}."
            )
        if key in names.NOT_LEARNED:
            verdicts.append(not is_set)
        elif key in names.LEARNED or not is_set:
            verdicts.append(is_set)
    return all(verdicts) if verdicts else None


def _content(value: Any, role: str) -> tuple[str | list[Message] | None, list[str]]:
    """Returns text, several parts of text or None, and the thoughts among the parts."""
    if value is None or isinstance(value, str):
        return value, []
    if role == "tool" and not _is_parts(value) and not isinstance(value, bytes):
        return JsonResult(json.dumps(value, ensure_ascii=False, default=str)), []
    if isinstance(value, int | float):
        return values.as_text(value, "a message's content"), []

    texts: list[str] = []
    thoughts: list[str] = []
    for part in values.as_objects(value, "a message's content, unless it is valid UTF-8 text,"):
        kind, text = _part(part)
        (thoughts if kind in names.THOUGHT_PARTS else texts).append(text)
    if len(texts) < 2:
        return "".join(texts), thoughts
    return [{"type": "text", "text": text} for text in texts], thoughts


def _is_parts(value: Any) -> bool:
    """Tells content in parts from a tool's result that is a list of objects with a `type`."""
    if not isinstance(value, list) or not value:
        return False
    kinds = [part.get("type") if isinstance(part, dict) else None for part in value]
    return all(kind in (*names.TEXT_PARTS, *names.MEDIA, "image_url") for kind in kinds)


def _part(part: Any) -> tuple[str, str]:
    """Returns the type and the text of a part."""
    if isinstance(part, str):
        return "text", part
    if isinstance(part, dict):
        kind = part.get("type", "text" if part.keys() == {"text"} else "")
        if kind in (*names.TEXT_PARTS, *names.THOUGHT_PARTS):
            fields = {key: value for key, value in part.items() if value is not None}
            if _take_loss_fields(fields) is False:
                raise TextmixError(_PART_NOT_LEARNED)
            if isinstance(text := _take_first(fields, (kind, *names.CONTENT)), str):
                return kind, text
    raise TextmixError(
        f"a message's content has the part {part!r:.60}, which is not text. Only parts such as "
        "{'type': 'text', 'text': ...} can be tokenized. Filter the others out."
    )


def _without_call_parts(content: Any) -> tuple[Any, list[Any]]:
    """Returns a message's content without the parts that are tool calls, and those calls."""
    if not isinstance(content, list) or not any(map(_is_call_part, content)):
        return content, []
    others = [part for part in content if not _is_call_part(part)]
    calls = [_call_in(part) for part in content if _is_call_part(part)]
    return others or None, calls


def _is_call_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in names.CALL_PARTS


def _call_in(part: dict[str, Any]) -> Any:
    """A part has the call's own fields, or holds the call under its type or as its value."""
    fields = {key: value for key, value in part.items() if values.is_filled(value)}
    kind = fields.pop("type")
    if _take_loss_fields(fields) is False:
        raise TextmixError(_PART_NOT_LEARNED)
    call = _take_first(fields, (kind, *names.CONTENT))
    if isinstance(call, str):
        call = values.parsed(call, "a tool call")
    if call is None:
        return fields
    return fields | call if isinstance(call, dict) else call


def _take_calls(fields: dict[str, Any]) -> list[Any]:
    calls = []
    for key in ("tool_calls", "function_call"):
        if values.is_filled(value := fields.pop(key, None)):
            calls += values.as_objects(value, f"a message's {key}")
    return calls


def _call(call: Any) -> Message:
    """Returns a tool call in OpenAI's form, with the function under its own key."""
    if isinstance(call, str):
        call = values.parsed(call, "a tool call")
    fields = dict(call) if isinstance(call, dict) else {}
    function = fields.pop("function", None)
    if not function:
        keys = [key for key in ("name", "arguments", "parameters", "args") if key in fields]
        function = {key: fields.pop(key) for key in keys}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise TextmixError(f"a tool call needs the name of a function, but is {call!r:.80}.")

    function = {key: value for key, value in function.items() if value is not None}
    arguments = _take_first(function, ("arguments", "parameters", "args"))
    function["arguments"] = _arguments(arguments)
    fields = {key: value for key, value in fields.items() if value is not None}
    return fields | {"type": fields.get("type", "function"), "function": function}


def _arguments(written: Any) -> dict[str, Any]:
    arguments = written
    while isinstance(arguments, str) and arguments.strip():  # Some files encode them twice.
        arguments = values.parsed(arguments, "a tool call's arguments")
    if isinstance(arguments, dict):
        return arguments
    if arguments is None or isinstance(arguments, str):
        return {}
    if isinstance(arguments, list) and all(map(_is_map_entry, arguments)):
        return {entry["key"]: entry.get("value") for entry in arguments}
    raise TextmixError(f"a tool call's arguments must be an object, not {written!r:.60}.")


def _is_map_entry(value: Any) -> bool:
    return isinstance(value, dict) and "key" in value and value.keys() <= {"key", "value"}
