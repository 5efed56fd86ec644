"""Finds the prompt and the two answers in a record of preference data."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from textmix.core import dtypes
from textmix.core.errors import TextmixError
from textmix.preprocessors.conversations import layouts, names, template_format, texts, values
from textmix.preprocessors.conversations.layouts import Record, RecordReader
from textmix.preprocessors.conversations.messages import Conversation, Message, say
from textmix.preprocessors.conversations.texts import TextPair
from textmix.vocabularies.base import Vocabulary

# Anthropic's HH-RLHF writes each side as one transcript.
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_DESCRIBES = re.compile(
    r"(?i)(^|_)(id|idx|uuid)$|source|origin|model|score|rating|category|subset|split|lang|label"
    r"|type|url|dataset|domain|chosen|rejected|system"
)
_FEW_WORDS = 8  # Two answers may start with this many equal words by chance.
_NAME_IT = "Name the prompt's field with prompt_key, or pass prompt_key=None if there is none."


def possible_prompts(fields: Mapping[str, Any]) -> list[str]:
    """Returns the fields of text in a spec, without those that only describe a record."""
    text_fields = [
        key
        for key, spec in fields.items()
        if isinstance(spec, Mapping) or spec.dtype == dtypes.string
    ]
    return [key for key in text_fields if not _DESCRIBES.search(key) and "meta" not in key]


@dataclasses.dataclass(frozen=True)
class PairReader:
    """Reads pairs.

    Attributes:
      records: Reads what all layouts share.
      vocabulary: That of both sides.
      prompt_key: The argument of `preference`.
      answer_keys: For each side, the fields that may hold it.
      wants_messages: Whether texts become messages.
      unread: Fields that might hold a prompt under an unknown name.
    """

    records: RecordReader
    vocabulary: Vocabulary
    prompt_key: str | None
    answer_keys: Sequence[Sequence[str]]
    wants_messages: bool
    unread: Sequence[str] = ()

    def read(self, record: Record) -> list[TextPair] | list[Conversation]:
        """Returns the chosen side and the rejected one, or neither if the answers are equal."""
        layouts.refuse_media(record)
        text_keys = [*self.answer_keys[0], *self.answer_keys[1], *names.PROMPT, self.prompt_key]
        record = layouts.with_json_messages(record, text_keys)
        answers = [self._answer(record, keys) for keys in self.answer_keys]
        if all(isinstance(answer, str) for answer in answers) and answers[0] == answers[1]:
            return []

        key = self._key_of_prompt(record)
        prompt = None
        if key is not None and isinstance(record[key], dict) and "messages" in record[key]:
            record = {**record, **record[key]}  # OpenAI keeps the tools beside the messages.
            prompt = record["messages"]
        elif key in names.MESSAGES:
            prompt = self._without_answer(self.records.reader.read(record[key]), answers[0])
        elif key is not None:
            prompt = layouts.prompt_of(record, key, is_named=key == self.prompt_key)

        has_template = template_format.has_template(self.vocabulary)
        if (has_template or self.wants_messages) and (sides := _transcripts(prompt, answers)):
            return self._conversations(record, None, sides)

        # An `instruction` or a `question` is a user's turn, where there is a template to say so.
        is_turn = key is not None and key != self.prompt_key and has_template
        written = answers if prompt is None else [prompt, *answers]
        is_text = not self.wants_messages and not is_turn
        is_text = is_text and self.records.is_plain_text(record, written, self.vocabulary)

        if prompt is None and all(isinstance(answer, str) for answer in answers):
            prompt = self._shared_prompt(record, answers)
            answers = [answer[len(prompt) :] for answer in answers]
            if not is_text:
                answers = [answer.lstrip() for answer in answers]
        if is_text:
            start = "" if prompt is None else values.as_text(prompt, "the prompt")
            return [TextPair.of(start, values.as_text(answer, "an answer")) for answer in answers]
        return self._conversations(record, prompt, answers)

    @staticmethod
    def _answer(record: Record, keys: Sequence[str]) -> Any:
        if (key := layouts.first_of(record, keys)) is None:
            raise TextmixError(f"the record has no {keys[0]!r}. Filter such records out.")
        return record[key]

    def _key_of_prompt(self, record: Record) -> str | None:
        if self.prompt_key != names.PROMPT[0]:
            if self.prompt_key is not None and record.get(self.prompt_key) is None:
                raise TextmixError(
                    f"the record has no {self.prompt_key!r}, which prompt_key names."
                )
            return self.prompt_key
        if values.is_filled(record.get(self.prompt_key)):
            return self.prompt_key
        for keys in (names.MESSAGES, names.PROMPT[1:], ["input"]):
            key = layouts.only_one(record, keys, "Name the prompt's field with prompt_key.")
            if key is not None and values.is_filled(record[key]):
                return key
        return None

    def _without_answer(self, messages: list[Message], chosen: Any) -> list[Message]:
        """Some records have the whole chosen conversation as their `messages`."""
        last = self.records.messages(chosen, "assistant", "an answer")[-1:]
        return messages[:-1] if messages[-1:] == last else messages

    def _shared_prompt(self, record: Record, answers: list[str]) -> str:
        shared = texts.shared_start(answers)
        if self.prompt_key is None or record.get(self.prompt_key) == "":
            return shared
        if not shared:
            raise TextmixError(f"the pair has no prompt, and its texts share no start. {_NAME_IT}")
        if self.unread and len(shared.split()) < _FEW_WORDS and not _SPEAKER.match(shared):
            raise TextmixError(
                f"the pair's prompt could be the shared start {shared!r:.40}, or a field such as "
                f"{self.unread[0]!r}. {_NAME_IT}"
            )
        return shared

    def _conversations(self, record: Record, prompt: Any, answers: list[Any]) -> list[Conversation]:
        sides = []
        sizes = []
        are_whole = True
        for answer in answers:
            if not (messages := self.records.messages(answer, "assistant", "an answer")):
                raise TextmixError("an answer has no messages. Filter such pairs out.")
            side, size = layouts.joined(self.records.prompt(record, prompt), messages)
            if messages[0]["role"] == "assistant":
                are_whole = False
                if not size and self.prompt_key is not None:
                    raise TextmixError(f"the pair has no prompt. {_NAME_IT}")
            sides.append(side)
            sizes.append(size)

        if are_whole:  # What both conversations share is their prompt, whatever a field says.
            sizes = [_shared_messages(*sides)] * len(sides)
        return [
            self.records.conversation(record, side, size)
            for side, size in zip(sides, sizes, strict=True)
        ]


def _shared_messages(chosen: list[Message], rejected: list[Message]) -> int:
    """Returns how many messages two conversations start with. Each keeps its last one."""
    most = min(len(chosen), len(rejected)) - 1
    shared = 0
    while shared < most and chosen[shared] == rejected[shared]:
        shared += 1
    return shared


def _transcripts(prompt: Any, answers: list[Any]) -> list[list[Message]] | None:
    """Returns both whole conversations, if they are written as `Human:` and `Assistant:` turns."""
    if not all(isinstance(text, str) for text in (prompt or "", *answers)):
        return None
    if prompt and prompt.rstrip().endswith("\n\nAssistant:"):
        answers = [prompt + answer for answer in answers]
    elif prompt is not None:
        return None
    return list(map(_transcript, answers)) if all(map(_SPEAKER.match, answers)) else None


def _transcript(text: str) -> list[Message]:
    _, *parts = _SPEAKER.split(text)
    return [say(speaker, words) for speaker, words in zip(parts[::2], parts[1::2], strict=True)]
