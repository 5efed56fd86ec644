"""Gives a conversation's examples under a chat template, split where the loss starts and stops."""

import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from textmix.core.errors import TextmixError
from textmix.preprocessors.conversations import outlines, splitting
from textmix.preprocessors.conversations.escaping import Escaper
from textmix.preprocessors.conversations.forms import Forms
from textmix.preprocessors.conversations.jinja import Renderer
from textmix.preprocessors.conversations.messages import Conversation, Message, say
from textmix.preprocessors.conversations.outlines import Outline
from textmix.preprocessors.conversations.spans import Rendering
from textmix.preprocessors.conversations.tags import THINK_END, THINK_START
from textmix.preprocessors.conversations.template_probe import Habits
from textmix.vocabularies.markers import MarkedEncoder, MarkedText

_MAX_OUTLINES = 4096


class ChatTemplate:
    """One template for one vocabulary. Many threads may call it at once."""

    def __init__(
        self, render: Renderer, encoder: MarkedEncoder, loss_roles: Collection[str], eos: str | None
    ):
        self._render = render
        self._forms = Forms(render, loss_roles)
        self._habits = Habits.of(render, self._forms, encoder.pattern, eos)
        # A template that knows thoughts must see them in a message, even if they are special.
        parsed = {marker for marker in (THINK_START, THINK_END) if "think>" in render.source}
        self._escape = Escaper(encoder.markers.keys() - parsed)
        self._outline = functools.lru_cache(_MAX_OUTLINES)(self._find_outline)

    @property
    def closing(self) -> str:
        """What closes an assistant's turn."""
        return self._habits.closing

    def _rendering(self, messages: list[Message], variables: Mapping[str, Any]) -> Rendering:
        return Rendering(self._render, self._habits, messages, variables)

    def _find_outline(self, roles: tuple[str, ...], learned: tuple[bool, ...]) -> Outline | None:
        try:
            messages = [say(role, outlines.slot(index)) for index, role in enumerate(roles)]
            messages = list(map(self._forms.adapted, messages))
            rendering = self._rendering(messages, {})
            example = splitting.last_example(rendering, messages, learned)
        except TextmixError:  # The real conversation will say what is wrong, if anything is.
            return None
        if any(learned[: example.first]):
            return None
        shown_roles = [message["role"] for message in messages]
        return Outline(
            Outline.with_slots(example.parts),
            example.added_stop,
            rendering.follows_prompts,
            outlines.blind_trims(self._render, shown_roles, rendering.text),
        )

    def _from_outline(self, conversation: Conversation) -> MarkedText | None:
        """Returns the example of a conversation that holds only roles and harmless texts."""
        roles = []
        texts = []
        for message in conversation.messages:
            text = message["content"]
            if len(message) > 2 or type(text) is not str:
                return None
            if THINK_END in text or self._escape.spells_marker(text):
                return None
            roles.append(message["role"])
            texts.append(text)
        if not (outline := self._outline(tuple(roles), tuple(conversation.learned))):
            return None
        if not outline.follows_prompts:
            answers = itertools.compress(texts, conversation.learned)
            if not all(answer[:1].isalnum() for answer in answers):
                return None  # An answer may begin with the rest of the prompt, such as <think>.

        if outline.blind_trims is not None:
            parts = outline.filled(texts, outline.blind_trims)
            return MarkedText("".join(parts), parts)
        messages = list(map(self._forms.adapted, conversation.messages))
        rendered = self._render(messages) + outline.added_stop
        for trims in (False, True):
            if "".join(parts := outline.filled(texts, trims)) == rendered:
                return MarkedText(rendered, parts)
        return None

    def examples(self, conversation: Conversation) -> list[MarkedText]:
        """Returns one example, or several. Markers that the messages spell are escaped in them."""
        if not conversation.messages:
            raise TextmixError("the conversation has no messages. Filter such records out.")
        if not conversation.variables and (plain := self._from_outline(conversation)):
            return [plain]

        messages = list(map(self._forms.adapted, conversation.messages))
        variables = self._forms.adapted_variables(conversation.variables, conversation.messages)
        (messages, variables), restore = self._escape((messages, variables))
        render = functools.partial(self._rendering, variables=variables)
        examples = splitting.examples(messages, conversation.learned, render)
        return [MarkedText("".join(example.parts), example.parts, restore) for example in examples]
