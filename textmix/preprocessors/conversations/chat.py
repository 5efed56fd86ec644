"""Turns a conversation into tokens and a loss mask."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.preprocessors.conversations import layouts, names, step, stops, template_format, values
from textmix.preprocessors.conversations.layouts import Record, RecordReader
from textmix.preprocessors.conversations.messages import (
    LEARN,
    Conversation,
    Message,
    MessageReader,
    take_learned,
)
from textmix.preprocessors.conversations.role_format import Marker, RoleFormat
from textmix.preprocessors.conversations.template_format import TemplateFormat
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending
from textmix.vocabularies.feature import Feature

_SINGLE_TURN_FIELDS = (*names.PROMPT, *names.PROMPT_INPUT, *names.ANSWER, names.HISTORY)


def _messages(
    record: Record, records: RecordReader, keys: Sequence[str], usual_fields: Collection[str]
) -> list[Message]:
    """Returns the messages of a record of any layout."""
    layouts.refuse_media(record)
    layouts.refuse_undesirable(record)
    record = layouts.with_json_messages(record, (*names.PROMPT, *names.ANSWER))
    filled = [key for key in keys if values.is_filled(record.get(key))]
    present = [key for key in record if record[key] is not None]
    key = layouts.first_of(record, filled or keys)
    if key is None or (not filled and layouts.has_prompt_and_answer(present)):
        prompt_key, answer_key = layouts.prompt_and_answer_keys(record, usual_fields)
        written = layouts.prompt_of(record, prompt_key, is_named=answer_key == "completion")
        prompt = records.messages(written, "user", "the prompt")
        messages = records.history(record) + _answered(prompt, record[answer_key], records)
        return records.with_system(record, messages)

    messages = records.reader.read(record[key])
    if messages and messages[-1]["role"] in ("user", "tool"):
        if layouts.first_of(record, names.CHOSEN):
            raise TextmixError(
                "the record has a pair of answers, which chat would leave out. Use "
                "preprocessors.preference."
            )
        if last_key := layouts.first_of(record, names.ANSWER):
            messages = _answered(messages, record[last_key], records)
    return records.with_system(record, messages)


def _answered(prompt: list[Message], answer: Any, records: RecordReader) -> list[Message]:
    """Returns a prompt and its answer. The prompt's own answers are only context."""
    messages, size = layouts.joined(prompt, records.messages(answer, "assistant", "the answer"))
    for message in messages[:size]:
        if message["role"] == "assistant":
            message.setdefault(LEARN, False)
    return messages


def _check_schema(schema: Schema, keys: Sequence[str], reader: MessageReader) -> None:
    """Reports a misnamed field before any data is read."""
    fields = schema.features("chat")
    if not (present := [key for key in keys if key in fields]):
        if keys[0] != names.MESSAGES[0]:
            schema.feature(keys[0], "chat")
        if not any(key in fields for key in _SINGLE_TURN_FIELDS):
            raise layouts.no_conversation(fields)
        return
    spec = fields[present[0]]
    for key, usual in ((reader.role_key, names.ROLE), (reader.content_key, names.CONTENT)):
        if isinstance(spec, Mapping) and key != usual[0] and key not in spec:
            hint = choices(key, spec, "fields of a message")
            raise TextmixError(
                f"chat: messages lack {key!r}. {hint} Pass role_key and content_key."
            )


def _without_last_eos(made: Sequence[pa.Array], eos: int | None) -> list[pa.Array]:
    """Leaves a last EOS to the EOS step, where that step would give it the same mask."""
    if eos is None:
        return list(made)
    lengths = columns.lengths(made[0])
    tokens, mask = (np.append([-1, -1], columns.to_numpy(columns.values(each))) for each in made)
    last = np.cumsum(lengths) + 1
    is_same = (lengths > 1) & (mask[last] == mask[last - 1]) & (tokens[last - 1] != eos)
    lengths = lengths - ((tokens[last] == eos) & is_same)
    return [columns.cut(each, lengths) for each in made]


def format_of(
    feature: Feature,
    roles: Mapping[str, tuple[Marker, Marker]] | None = None,
    loss_roles: Collection[str] = ("assistant",),
    start: Marker = (),
    template: str | None = None,
    template_kwargs: Mapping[str, Any] | None = None,
) -> RoleFormat | TemplateFormat:
    """Returns what writes the conversations. The arguments are those of `chat`."""
    learned_roles = [loss_roles] if isinstance(loss_roles, str) else list(loss_roles)
    has_markers = roles is not None or start not in ((), [])
    if template is None and not has_markers and template_format.has_template(feature.vocabulary):
        template = "auto"

    if template is None:
        if template_kwargs:
            raise TextmixError(
                "chat: template_kwargs needs a template. Leave it out, or pass the text of a "
                "template, and neither roles nor start."
            )
        form = RoleFormat.of(feature.vocabulary, roles, learned_roles, start)
        if not feature.add_eos:
            stops.refuse_spelled_stop(form.text_stop, feature.vocabulary)
        return form
    if has_markers or not learned_roles:
        raise TextmixError(
            "chat: a template writes the markers itself, so leave out roles and start. It "
            "also needs some loss_roles."
        )
    return TemplateFormat(
        feature.vocabulary, template, template_kwargs, learned_roles, add_eos=feature.add_eos
    )


@gives_steps
@step.revised(
    2,
    "chat now uses the vocabulary's own template by default, honours a record's system prompt and "
    "loss flags, and learns every thought and stop token",
)
def chat(
    dataset: tf.data.Dataset,
    output_features: Features,
    *,
    roles: Mapping[str, tuple[Marker, Marker]] | None = None,
    loss_roles: Collection[str] = ("assistant",),
    start: Marker = (),
    messages_key: str = "messages",
    role_key: str = "role",
    content_key: str = "content",
    template: str | None = None,
    tools_key: str | None = "tools",
    template_kwargs: Mapping[str, Any] | None = None,
    last_turn_only: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
    system_key: str | None = "system",
    drop_thoughts: bool = False,
) -> tf.data.Dataset:
    """Tokenizes conversations, in place of `tokenize`, with loss on the assistant's turns only.

    It reads OpenAI's, ShareGPT's and Alpaca's layouts. It writes the output feature whose name ends
    in `loss_mask`, and the one that this is aligned with. The mask is 1 on what the assistant would
    generate: its thought, text, tool calls and stop token. Where the template would drop one of
    those from an earlier turn, the conversation becomes several examples. Special tokens typed in
    a message stay text. With `roles` and `add_eos`, a last EOS is left to the EOS step.

    Args:
      dataset: Examples that hold conversations. Other features pass unchanged.
      output_features: The task's.
      roles: In place of a template: for each role, the markers before and after its content. A
        marker is text, an id, or a list of both. If there is no template either, `system`, `user`,
        `assistant` and `tool` open with their name, a colon and a newline, and close with EOS if
        they are learned, else with a newline.
      loss_roles: The roles that are learned, unless a message says otherwise.
      start: With `roles`, the marker before the first message, such as the id of BOS.
      messages_key: The feature that holds the messages.
      role_key: The field of a message that holds its role.
      content_key: The field that holds its text, whole or in parts.
      template: The text of a Jinja template, or "auto" for the vocabulary's own. That is also the
        default if it has one, unless `roles` or `start` is given.
      tools_key: The feature that describes the tools to a template. None ignores it.
      template_kwargs: Further variables of the template. `now` is the date that it takes for today.
      last_turn_only: Whether only the last message of the `loss_roles` is learned.
      on_error: "skip" counts and skips a conversation that cannot be shown or masked.
      system_key: The feature that holds a system prompt. None ignores it.
      drop_thoughts: Whether to leave out the assistant's reasoning.
    """
    dataset = step.with_usual_names(dataset, [messages_key, system_key, tools_key])
    made = step.tokens_and_mask_keys(output_features, "chat")
    feature = output_features[made[0]]
    learned_roles = [loss_roles] if isinstance(loss_roles, str) else list(loss_roles)
    form = format_of(feature, roles, learned_roles, start, template, template_kwargs)
    if isinstance(form, RoleFormat):
        own_roles = form.names
        eos = feature.vocabulary.eos_id if feature.add_eos else None
    else:
        own_roles = learned_roles = form.loss_roles
        eos = None

    reader = MessageReader(role_key, content_key, own_roles, drop_thoughts)
    records = RecordReader(reader, system_key, tools_key)
    keys = layouts.with_synonyms(messages_key, names.MESSAGES)
    other_fields = {*records.variable_fields, *records.other_fields, *_SINGLE_TURN_FIELDS}
    other_fields |= {*keys[1:], *names.CHOSEN}

    def prepare(usual_fields: Collection[str], record: Record) -> list[Any]:
        if other_fields.isdisjoint(record) and record.get(messages_key) is not None:
            messages = reader.read(record[messages_key])  # Most records hold nothing else.
            variables = {}
        else:
            messages = _messages(record, records, keys, usual_fields)
            variables = records.variables(record)
        learned = take_learned(messages, learned_roles, last_turn_only)
        return form.prepare(Conversation(messages, learned, variables))

    def encode(examples: list[Any]) -> list[pa.Array]:
        return _without_last_eos(form.encode(examples), eos)

    def steps(schema: Schema) -> list[Step]:
        _check_schema(schema, keys, reader)
        has_messages = any(key in schema.spec for key in keys)
        taken = [*keys, *records.variable_fields]
        seen = [*records.other_fields, *names.ANSWER, *names.CHOSEN]
        if not has_messages:
            taken += _SINGLE_TURN_FIELDS
        if not has_messages or layouts.has_prompt_and_answer(schema.spec):
            seen += [*_SINGLE_TURN_FIELDS, names.CHOICES]
        prepare_one = functools.partial(prepare, schema.spec)
        work = step.RecordWork(
            "chat", output_features, made, taken, seen, prepare_one, encode, on_error
        )
        spoken = keys if has_messages else _SINGLE_TURN_FIELDS
        work.refuse_spelled_tokens(dataset, schema, spoken, are_texts=False)
        return [work.step(schema)]

    return extending.extend(dataset, steps)
