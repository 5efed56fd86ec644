"""Turns a prompt with a chosen and a rejected answer into two sequences with loss masks."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.recorder import gives_steps
from textmix.core.steps import Schema, Step
from textmix.preprocessors.conversations import layouts, names, pairs, step
from textmix.preprocessors.conversations.layouts import Record, RecordReader
from textmix.preprocessors.conversations.messages import Conversation, MessageReader
from textmix.preprocessors.conversations.template_format import TemplateFormat
from textmix.preprocessors.conversations.texts import TextPair
from textmix.preprocessors.roles import Features, is_loss_mask
from textmix.tfdata import extending

_SIDES = ("chosen", "rejected")
_MOST_SPANNED = 4  # Tokens of a prompt that can merge with the start of an answer.
_OTHER_PROMPTS = (*names.MESSAGES, *names.PROMPT[1:], *names.PROMPT_INPUT)


def _mask_of(features: Features, side: str) -> str:
    masks = [key for key, each in features.items() if each.aligned_with == side]
    if side not in features or len(masks := list(filter(is_loss_mask, masks))) != 1:
        raise TextmixError(
            f"preference needs the output feature {side!r} and one loss mask for it. Declare "
            f"'{side}_loss_mask': textmix.ContinuousFeature(aligned_with={side!r})."
        )
    return masks[0]


def _with_one_start(made: list[pa.Array]) -> list[pa.Array]:
    """Starts both losses at one place, where a token spans the prompt's end on one side only.

    The | answer | is |« blue»          The | answer | is |« blue»
    The | answer | is | _ |«7»    ->    The | answer | is |« _ | 7»
    """
    tokens = [columns.to_numpy(columns.values(column)) for column in made[::2]]
    masks = [columns.to_numpy(columns.values(column)).copy() for column in made[1::2]]
    edges = [columns.offsets_of(columns.lengths(column)) for column in made[::2]]
    for row in range(len(made[0])):
        spans = [slice(side_edges[row], side_edges[row + 1]) for side_edges in edges]
        row_masks = [mask[span] for mask, span in zip(masks, spans, strict=True)]
        if not all(mask.any() for mask in row_masks):
            continue
        first, last = sorted(int(mask.argmax()) for mask in row_masks)
        prompts = [ids[span][:first] for ids, span in zip(tokens, spans, strict=True)]
        if 0 < last - first <= _MOST_SPANNED and np.array_equal(prompts[0], prompts[1]):
            for mask in row_masks:
                mask[first : mask.argmax()] = 1
    chosen_mask, rejected_mask = map(columns.rows, masks, map(np.diff, edges))
    return [made[0], chosen_mask, made[2], rejected_mask]


@gives_steps
@step.revised(
    2,
    "preference now keeps a prompt in any usual field and a record's system prompt, and starts "
    "both losses at one token",
)
def preference(
    dataset: tf.data.Dataset,
    output_features: Features,
    *,
    chosen_key: str = "chosen",
    rejected_key: str = "rejected",
    prompt_key: str | None = "prompt",
    template: str | None = None,
    tools_key: str | None = "tools",
    template_kwargs: Mapping[str, Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    system_key: str | None = "system",
    drop_thoughts: bool = False,
) -> tf.data.Dataset:
    """Tokenizes pairs of answers, in place of `tokenize`, with loss on the answers only.

    It writes the output features `chosen` and `rejected`, each of them the prompt and an answer,
    and the loss mask that is aligned with each. Without a prompt, the prompt is the start that both
    answers share. A pair whose sides are equal is dropped, and counted as filtered.

    Args:
      dataset: Examples whose prompt and answers are texts or lists of messages.
      output_features: The task's.
      chosen_key: The field that holds the better answer.
      rejected_key: The field that holds the worse answer.
      prompt_key: The field that holds the prompt. The default also stands for `messages`,
        `conversations`, `instruction`, `question` and `input`. None says that no field does.
      template: As for `chat`. Texts then become a user's and an assistant's message. By default,
        messages get the vocabulary's template, and texts are joined and end in EOS if `add_eos`.
      tools_key: As for `chat`.
      template_kwargs: As for `chat`.
      on_error: "skip" counts and skips a pair that cannot be shown or masked.
      system_key: As for `chat`.
      drop_thoughts: As for `chat`.
    """
    named = [chosen_key, rejected_key, prompt_key, system_key, tools_key]
    dataset = step.with_usual_names(dataset, named)
    made = [key for side in _SIDES for key in (side, _mask_of(output_features, side))]
    features = [output_features[side] for side in _SIDES]
    vocabulary = features[0].vocabulary
    if vocabulary != features[1].vocabulary:
        raise TextmixError("preference needs one vocabulary for 'chosen' and 'rejected'.")
    records = RecordReader(MessageReader(drop_thoughts=drop_thoughts), system_key, tools_key)
    answer_keys = [
        layouts.with_synonyms(chosen_key, names.CHOSEN),
        layouts.with_synonyms(rejected_key, names.REJECTED),
    ]

    @functools.cache
    def form() -> TemplateFormat:
        add_eos = all(feature.add_eos for feature in features)
        return TemplateFormat(vocabulary, template or "auto", template_kwargs, add_eos=add_eos)

    def one_example(side: TextPair | Conversation) -> Any:
        if isinstance(side, TextPair):
            return side
        if len(examples := form().prepare(side)) > 1:
            raise TextmixError(
                "an answer has several turns, and the template rewrites the earlier ones, so one "
                "sequence cannot hold them. Keep one turn, or pass drop_thoughts=True."
            )
        return examples[0]

    def encode(examples: list[Any]) -> list[pa.Array]:
        results = []
        for side, feature in enumerate(features):
            results += step.encode_mixed([pair[side] for pair in examples], feature, form)
        return _with_one_start(results)

    def steps(schema: Schema) -> list[Step]:
        fields = schema.features("preference")
        present = [next((key for key in keys if key in fields), keys[0]) for keys in answer_keys]
        for side, key in zip(_SIDES, present, strict=True):
            if key not in fields:
                raise TextmixError(
                    f"preference: the examples lack {key!r}. {choices(key, fields, 'fields')} Name "
                    f"the field of the {side} answer with {side}_key."
                )
        answer_specs = [fields[key] for key in present]
        if prompt_key not in (None, names.PROMPT[0], *fields):
            hint = choices(prompt_key, fields, "fields")
            raise TextmixError(f"preference: prompt_key={prompt_key!r} names no field. {hint}")
        are_texts = not template and not any(isinstance(spec, Mapping) for spec in answer_specs)
        if not are_texts:
            form()  # A missing or faulty template is reported before any data is read.

        taken = [*answer_keys[0], *answer_keys[1], *records.variable_fields, names.HISTORY]
        if prompt_key is not None:
            taken.append(prompt_key)
        seen = [*records.other_fields, *_OTHER_PROMPTS]
        unread = [key for key in pairs.possible_prompts(fields) if key not in (*taken, *seen)]
        reader = pairs.PairReader(
            records, vocabulary, prompt_key, answer_keys, bool(template), unread
        )

        def prepare(record: Record) -> list[Any]:
            sides = [one_example(side) for side in reader.read(record)]
            # Both a `TextPair` and a `MarkedText` start with the two fields that decide the tokens.
            prefers_nothing = not sides or sides[0][:2] == sides[1][:2]
            return [] if prefers_nothing else [sides]

        work = step.RecordWork(
            "preference", output_features, made, taken, seen, prepare, encode, on_error
        )
        work.refuse_spelled_tokens(dataset, schema, [*present, prompt_key or ""], are_texts)
        return [work.step(schema)]

    return extending.extend(dataset, steps)
