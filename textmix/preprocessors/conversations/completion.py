"""Turns a prompt and its completion into tokens and a loss mask."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Literal

import pyarrow as pa

from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.preprocessors.conversations import layouts, names, step, values
from textmix.preprocessors.conversations.layouts import Record, RecordReader
from textmix.preprocessors.conversations.messages import MessageReader
from textmix.preprocessors.conversations.template_format import TemplateFormat
from textmix.preprocessors.conversations.texts import TextPair
from textmix.preprocessors.roles import Features
from textmix.tfdata import extending


@gives_steps
def completion(
    dataset: tf.data.Dataset,
    output_features: Features,
    *,
    prompt_key: str | None = "prompt",
    completion_key: str = "completion",
    template: str | None = None,
    system_key: str | None = "system",
    tools_key: str | None = "tools",
    template_kwargs: Mapping[str, Any] | None = None,
    drop_thoughts: bool = False,
    on_error: Literal["raise", "skip"] = "raise",
) -> tf.data.Dataset:
    """Tokenizes a prompt and its completion as one text, with loss on the completion only.

    It takes the place of `tokenize`, and writes the same features as `chat`. A token that spans
    the border, as " blue" does after "Answer: ", is learned.

    Args:
      dataset: Examples whose prompt and completion are texts or lists of messages.
      output_features: The task's.
      prompt_key: The field that holds the prompt. With None there is none.
      completion_key: The field that holds what is learned.
      template: As for `chat`. Texts then become a user's and an assistant's message. By default,
        texts are joined and end in EOS if `add_eos`, and the vocabulary's template is for messages
        and for records with a system prompt, a history or tools.
      system_key: As for `chat`.
      tools_key: As for `chat`.
      template_kwargs: As for `chat`.
      drop_thoughts: As for `chat`.
      on_error: "skip" counts and skips a record that cannot be shown or masked.
    """
    dataset = step.with_usual_names(dataset, [prompt_key, completion_key, system_key, tools_key])
    made = step.tokens_and_mask_keys(output_features, "completion")
    feature = output_features[made[0]]
    records = RecordReader(MessageReader(drop_thoughts=drop_thoughts), system_key, tools_key)
    arguments = {"prompt_key": prompt_key, "completion_key": completion_key}
    keys = [key for key in arguments.values() if key is not None]

    @functools.cache
    def form() -> TemplateFormat:
        return TemplateFormat(
            feature.vocabulary, template or "auto", template_kwargs, add_eos=feature.add_eos
        )

    def prepare(record: Record) -> list[Any]:
        layouts.refuse_media(record)
        layouts.refuse_undesirable(record)
        for key in keys:
            if record.get(key) is None:
                raise TextmixError(f"the record has no {key!r}. Filter such records out.")
        record = layouts.with_json_messages(record, keys)
        prompt = "" if prompt_key is None else layouts.prompt_of(record, prompt_key, is_named=True)
        answer = record[completion_key]

        if not template and records.is_plain_text(record, [prompt, answer], feature.vocabulary):
            prompt_text = values.as_text(prompt, "the prompt")
            return [TextPair.of(prompt_text, values.as_text(answer, "the completion"))]
        messages, size = layouts.joined(
            records.prompt(record, prompt), records.messages(answer, "assistant", "the completion")
        )
        return form().prepare(records.conversation(record, messages, size))

    def encode(examples: list[Any]) -> list[pa.Array]:
        return step.encode_mixed(examples, feature, form)

    def steps(schema: Schema) -> list[Step]:
        fields = schema.features("completion")
        for argument, key in arguments.items():
            if key is not None and key not in fields:
                hint = choices(key, fields, "fields")
                raise TextmixError(
                    f"completion: the examples lack {key!r}. {hint} Pass {argument}."
                )
        are_texts = not template and not any(isinstance(fields[key], Mapping) for key in keys)
        if not are_texts:
            form()  # A missing or faulty template is reported before any data is read.

        taken = [*keys, *records.variable_fields, names.HISTORY]
        seen = [*records.other_fields, *names.PROMPT_INPUT]
        work = step.RecordWork(
            "completion", output_features, made, taken, seen, prepare, encode, on_error
        )
        work.refuse_spelled_tokens(dataset, schema, keys, are_texts)
        return [work.step(schema)]

    return extending.extend(dataset, steps)
