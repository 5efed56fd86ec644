"""Finds the conversation in a record, whichever layout it has. `names` lists the fields.

    {"system": "Be brief.", "instruction": "Add.", "input": "1 2", "output": "3"}

means the same as

    {"messages": [system("Be brief."), user("Add.\\n1 2"), assistant("3")]}
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from textmix.core.errors import TextmixError, choices
from textmix.formats import table_values
from textmix.preprocessors.conversations import names, template_format, values
from textmix.preprocessors.conversations.messages import (
    Conversation,
    Message,
    MessageReader,
    as_function_tool,
    say,
    take_learned,
    text_of,
)
from textmix.vocabularies.base import Vocabulary

Record = Mapping[str, Any]

_OPENING_ROLES = ("system", "developer")
_NAME_THEM = "Use preprocessors.completion, and name the fields with prompt_key and completion_key."


def first_of(record: Record, keys: Sequence[str | None]) -> str | None:
    """Returns the first of some fields that the record has."""
    for key in keys:
        if key is not None and not values.is_missing(record.get(key)):
            return key
    return None


def with_json_messages(record: Record, keys: Collection[str | None]) -> Record:
    """Returns a record in which those of some fields that hold messages as JSON text are parsed."""
    present = [key for key in keys if key is not None and key in record]
    return {**record, **{k: values.as_messages_if_json(record[k], repr(k)) for k in present}}


def with_synonyms(key: str | None, synonyms: Sequence[str]) -> Sequence[str]:
    """Returns the fields that an argument stands for. Only its default stands for several."""
    if key is None:
        return ()
    return synonyms if key == synonyms[0] else (key,)


@dataclasses.dataclass(frozen=True)
class RecordReader:
    """Reads what all layouts share. The keys are the steps' arguments; None ignores a field."""

    reader: MessageReader
    system_key: str | None
    tools_key: str | None

    @property
    def variable_fields(self) -> list[str]:
        tools = with_synonyms(self.tools_key, (names.TOOLS, names.FUNCTIONS))
        return [*tools, names.DOCUMENTS, names.TEMPLATE_KWARGS]

    @property
    def other_fields(self) -> list[str]:
        """The fields that it looks at, and that are handed on all the same."""
        return [*with_synonyms(self.system_key, names.SYSTEM), *names.DESIRABLE, *names.MEDIA]

    def messages(self, value: Any, role: str, what: str) -> list[Message]:
        """Returns the messages of a field that holds a text, a message or a list of them."""
        if isinstance(value, str | int | float | bytes):
            return self.reader.read([say(role, values.as_text(value, what))])
        return self.reader.read(value, what)

    def prompt(self, record: Record, value: Any) -> list[Message]:
        """Returns the messages of a prompt, after those of the record's history."""
        messages = self.history(record)
        if values.is_filled(value):
            messages += self.messages(value, "user", "the prompt")
        return messages

    def conversation(self, record: Record, messages: list[Message], size: int) -> Conversation:
        """Returns the conversation in which the answers after `size` messages are learned."""
        whole = self.with_system(record, messages)
        first = size + len(whole) - len(messages)
        learned = take_learned(whole, ["assistant"])
        learned[:first] = [False] * first
        return Conversation(whole, learned, self.variables(record))

    def is_plain_text(self, record: Record, parts: Sequence[Any], vocabulary: Vocabulary) -> bool:
        """Says whether a prompt and its answers are only texts, which need no template."""
        if not all(isinstance(part, str | int | float | bytes) for part in parts):
            return False
        if not (self.system(record) or self.history(record) or self.variables(record)):
            return True
        if not template_format.has_template(vocabulary):
            raise TextmixError(
                "the record has a system prompt, a history or tools, which only a chat template "
                "can show. Pass template, or ignore them with system_key=None and tools_key=None."
            )
        return False

    def system(self, record: Record) -> str:
        key = first_of(record, with_synonyms(self.system_key, names.SYSTEM))
        if key is None or not values.is_filled(record[key]):
            return ""
        if not isinstance(record[key], str):
            raise TextmixError(
                f"the record's {key!r} must be text, not {record[key]!r:.60}. If it is no system "
                "prompt, pass system_key=None."
            )
        return record[key] if record[key].strip() else ""

    def with_system(self, record: Record, messages: list[Message]) -> list[Message]:
        if not (system := self.system(record)):
            return messages
        if not messages or messages[0]["role"] not in _OPENING_ROLES:
            return [say("system", system), *messages]
        if not (first := text_of(messages[0]["content"]).strip()):
            return [say("system", system), *messages[1:]]
        if first != system.strip():
            raise TextmixError(
                "the record has a system prompt as a field, and another as its first message. "
                "Pass system_key=None to keep the message, or remove one of them."
            )
        return messages

    def history(self, record: Record) -> list[Message]:
        """Returns Alpaca's earlier turns, which are pairs of texts."""
        if not values.is_filled(written := record.get(names.HISTORY)):
            return []
        messages = []
        for entry in values.as_list(written, "the history"):
            if not isinstance(entry, list | tuple):
                messages.append(entry)
            elif len(entry) == 2:
                messages += [say("user", entry[0]), say("assistant", entry[1])]
            else:
                raise TextmixError(
                    f"the history must hold pairs of a prompt and an answer, not {entry!r:.60}."
                )
        return self.reader.read(messages)

    def variables(self, record: Record) -> dict[str, Any]:
        """Returns what a record gives the template besides its messages."""
        variables: dict[str, Any] = {}
        if values.is_filled(kwargs := record.get(names.TEMPLATE_KWARGS)):
            if isinstance(kwargs, str):
                kwargs = values.parsed(kwargs, names.TEMPLATE_KWARGS)
            if not isinstance(kwargs, dict):
                raise TextmixError(
                    f"{names.TEMPLATE_KWARGS} must be an object, not {kwargs!r:.60}."
                )
            variables |= table_values.as_meant(kwargs)

        tools: list[Any] = []
        for key in with_synonyms(self.tools_key, (names.TOOLS, names.FUNCTIONS)):
            listed = _objects(record.get(key), f"the list of {key}")
            tools += map(as_function_tool, map(_tool, listed)) if key == names.FUNCTIONS else listed
        if tools:
            variables[names.TOOLS] = [_tool(tool) for tool in tools]
        if documents := _objects(record.get(names.DOCUMENTS), "the list of documents"):
            variables[names.DOCUMENTS] = documents
        return variables


def _objects(value: Any, what: str) -> list[Any]:
    if not values.is_filled(value) or (isinstance(value, str) and value.strip() in ("", "null")):
        return []
    return table_values.as_meant(values.as_objects(value, what))


def _tool(written: Any) -> dict[str, Any]:
    """Parses the parts of a tool that tables hold as JSON text, as their keys differ by tool."""
    tool = values.parsed(written, "a tool") if isinstance(written, str) else written
    if not isinstance(tool, dict):
        raise TextmixError(f"a tool must be an object, not {written!r:.60}.")
    if isinstance(tool.get("function"), dict | str):
        return tool | {"function": _tool(tool["function"])}
    if isinstance(tool.get("parameters"), str) and tool["parameters"].strip():
        return tool | {"parameters": values.parsed(tool["parameters"], "a tool's parameters")}
    return tool


def refuse_media(record: Record) -> None:
    for key in names.MEDIA:
        if values.is_filled(record.get(key)):
            raise TextmixError(
                f"the record has {key!r}, which the model would not see, as only text is "
                "tokenized. Filter such records out, or leave the field out of the source's fields."
            )


def refuse_undesirable(record: Record) -> None:
    for key in names.DESIRABLE:
        value = record.get(key)
        is_class = key == "label" and str(value).strip().lower() != "false"  # Such as the class 0.
        if values.as_truth(value) is False and not is_class:
            raise TextmixError(
                f"the record has {key}={value!r}, which marks a bad answer that must not be "
                f"learned. Filter such records out first, as with "
                f"filter_python(lambda record: record.get({key!r}) != {value!r})."
            )


def prompt_of(record: Record, key: str, is_named: bool) -> Any:
    """Returns a prompt. One that is text is followed by the record's `input` or `context`.

    A field that an argument names is the whole prompt, unless it is Alpaca's `instruction`.
    """
    prompt = record[key]
    if (
        not isinstance(prompt, str)
        or key not in names.PROMPT
        or (is_named and key != "instruction")
    ):
        return prompt
    texts = [prompt]
    for more in names.PROMPT_INPUT:
        if values.is_filled(record.get(more)):
            text = values.as_text(record[more], f"the record's {more!r}")
            if text.strip() and (key != "prompt" or text not in prompt):
                texts.append(text)
    return "\n".join(filter(None, texts))


def only_one(record: Record, keys: Sequence[str], remedy: str) -> str | None:
    """Returns the one of some fields that a record has. Several must hold the same."""
    present = [key for key in keys if values.is_filled(record.get(key))]
    if len({repr(record[key]) for key in present}) > 1:
        raise TextmixError(f"the record has both {present[0]!r} and {present[1]!r}. {remedy}")
    return present[0] if present else first_of(record, keys)


def prompt_and_answer_keys(record: Record, usual_fields: Collection[str]) -> tuple[str, str]:
    """Returns the fields that hold the prompt and the answer of a record without messages.

    `usual_fields` are those that most records have.
    """
    for usual in (("instruction", "output"), ("prompt", "completion")):
        if all(record.get(key) is not None for key in usual):
            return usual
    prompt_key = only_one(record, names.PROMPT, _NAME_THEM) or first_of(record, ["input"])
    answer_key = only_one(record, names.ANSWER, _NAME_THEM)
    if prompt_key is None or answer_key is None:
        raise no_conversation([key for key in record if record[key] is not None])
    if prompt_key == "input" and (lost := [key for key in names.PROMPT if key in usual_fields]):
        raise TextmixError(
            f"the record has an input but no {lost[0]!r}. Mend it, or filter it out."
        )
    if values.is_filled(record.get(names.CHOICES)):
        raise TextmixError(
            f"the record has {names.CHOICES!r}, which the model would not see. Write them into the "
            "prompt with map_python."
        )
    return prompt_key, answer_key


def has_prompt_and_answer(fields: Collection[str]) -> bool:
    has_prompt = any(key in fields for key in (*names.PROMPT, "input"))
    return has_prompt and any(key in fields for key in names.ANSWER)


def no_conversation(fields: Collection[str]) -> TextmixError:
    remedy = f"Pass messages_key, or filter it out. Or, if it has two texts: {_NAME_THEM}"
    if any(key in fields for key in names.CHOSEN):
        remedy = "For pairs of answers, use preprocessors.preference."
    elif "text" in fields:
        remedy = (
            "For plain text, use add_text_task or preprocessors.tokenize. Else pass messages_key."
        )
    return TextmixError(
        "the record has no 'messages', and no prompt with an answer. "
        f"{choices('messages', fields, 'fields')} {remedy}"
    )


def joined(prompt: list[Message], answer: list[Message]) -> tuple[list[Message], int]:
    """Returns a whole conversation, and how many of its messages surely belong to the prompt.

    Many data sets repeat the prompt, or a part of it, in the answer:

        [S, U] + [A]       -> [S, U, A], 2
        [S, U] + [U, A]    -> [S, U, A], 2
        [U] + [S, U, A]    -> [S, U, A], 2
    """
    if not prompt or not answer or answer[0]["role"] not in (*_OPENING_ROLES, "user"):
        return prompt + answer, len(prompt)

    prompt_texts = list(map(_gist, prompt))
    answer_texts = list(map(_gist, answer))
    for skipped in range(len(prompt)):
        repeated = prompt_texts[skipped:]
        if answer_texts[: len(repeated)] == repeated:
            return prompt[:skipped] + answer, len(prompt)

    places = {gist: index for index, gist in reversed(list(enumerate(answer_texts)))}
    missing = [message for message in prompt if _gist(message) not in places]
    lacks_system = answer[0]["role"] == "user" and all(m["role"] in _OPENING_ROLES for m in missing)
    if len(missing) < len(prompt) and (not missing or lacks_system):
        last = max(places.get(gist, 0) for gist in prompt_texts)
        return missing + answer, len(missing) + last + 1
    if prompt[-1]["role"] == "user" or answer[0]["role"] != "user":
        raise TextmixError(
            "the answer is a whole conversation, whose messages differ from the prompt. Pass "
            "prompt_key=None to use that conversation alone."
        )
    return prompt + answer, len(prompt)


def _gist(message: Message) -> tuple[str, str]:
    return message["role"], text_of(message["content"]).strip()
