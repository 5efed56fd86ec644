"""Finds where in a rendered conversation each turn is, from how the template behaves.

A turn starts after the generation prompt that the template writes for the messages before it. It
ends where the template ends a conversation that stops there:

    up to U, with the prompt    <user>Hi①<end><assistant>
    up to A                     <user>Hi①<end><assistant>Yo②<end>
    the whole                   <user>Hi①<end><assistant>Yo②<end><user>Bye③<end>
                                                         ^^^^^^^^

Many templates rewrite earlier turns once later ones follow, so the shorter texts need not be
prefixes of the whole. They are therefore compared from the last tag on, here ① and ②. That also
lets them leave out all but the last few messages, so the time grows only with the length.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from textmix.core.errors import TextmixError
from textmix.preprocessors.conversations import marks, tags
from textmix.preprocessors.conversations.jinja import Renderer, TemplateRefusal
from textmix.preprocessors.conversations.marks import NOBODY, Span
from textmix.preprocessors.conversations.messages import Message, text_of
from textmix.preprocessors.conversations.tags import REACH, Tagged
from textmix.preprocessors.conversations.template_probe import Habits

_SHORT = 8  # Up to this many messages, a shorter text leaves none out.


def _uncertain(index: int, why: str) -> TextmixError:
    return TextmixError(
        f"cannot tell which tokens belong to message {index + 1}, because {why}. Mark the "
        "assistant's text in the template with {% generation %} and {% endgeneration %}."
    )


class Turn(NamedTuple):
    """What a message adds to the loss.

    Attributes:
      spans: Its places in the text.
      stops: Whether it ends there with a token at which a model stops.
    """

    spans: list[Span]
    stops: bool = True


class Rendering:
    """A rendered conversation, in which turns can be found.

    Attributes:
      text: What the template gives.
      tagged: Each message with its tags.
      shown: The tags that the template has not left out.
      follows_prompts: Whether each turn found so far starts with the whole generation prompt.
    """

    def __init__(
        self,
        render: Renderer,
        habits: Habits,
        messages: list[Message],
        variables: Mapping[str, Any],
    ):
        self._render = functools.partial(render, variables=variables)
        self._has_marks = render.has_marks
        self._habits = habits
        self.text = text = self._render(messages)
        self.follows_prompts = True
        self.tagged = [Tagged.of(message, index) for index, message in enumerate(messages)]
        self._roles = [message["role"] for message in messages]

        self._messages = [tagged.message for tagged in self.tagged]
        self._whole = self._render(self._messages)
        self._places = tags.Places(self._whole)
        self.shown = self._places.of_tag.keys()
        if tags.without_tags(self._whole) != text:  # The template reacts to a tag, so do without.
            self._messages = messages
            self._whole = text
            self._places = tags.Places(text)

    def prompt_for(self, index: int) -> str:
        """Returns what the model sees before it generates a message, with tags."""
        return self._render(self._messages[:index], prompt=True)

    def after_text(self, index: int) -> int | None:
        """Returns where in `text` the text of a message ends, if that is known."""
        place = self._places.of_tag.get(tags.tag(index))
        written = text_of(self._messages[index].get("content"))
        if place is None:
            return None
        return self._places.untagged(place) + len(written.partition(tags.tag(index))[2].rstrip())

    @functools.cached_property
    def _latest(self) -> list[dict[str, int]]:
        """For each message, the index of the last user's and assistant's message before it."""
        latest: list[dict[str, int]] = [{}]
        for index, role in enumerate(self._roles):
            latest.append(
                latest[-1] | {role: index} if role in ("user", "assistant") else latest[-1]
            )
        return latest

    def _before(self, index: int, is_brief: bool) -> list[Message]:
        """Returns the messages before one. A brief list has only those that a template needs."""
        question = self._latest[index + 1].get("user") if is_brief else None
        if question is None:
            return self._messages[:index]
        opening = self._messages[:1] if self._roles[0] in ("system", "developer") else []
        answer = self._latest[index].get("assistant", -1)
        if answer > question:
            return [*opening, self._messages[question], *self._messages[answer:index]]
        return [*opening, *self._messages[question:index]]

    def _rendered(self, messages: list[Message], index: int, prompt: bool = False) -> str:
        try:
            return self._render(messages, prompt=prompt)
        except TemplateRefusal as error:
            raise _uncertain(index, f"for the messages up to it, {str(error)[:-1]}") from None

    def _tail(self, part: str, index: int, is_brief: bool) -> tuple[str, int]:
        """Returns a shorter text after a message's last tag, and that place in the whole."""
        places = self._places.of_tag
        shared = [tag for tag in self.tagged[index].tags if tag in places and tag in part]
        if not shared:
            if is_brief:
                raise _uncertain(index, "it has no tag")
            return part, 0
        last = max(shared, key=places.__getitem__)
        return part[part.index(last) + len(last) :], places[last] + len(last)

    def _shared(self, tail: str, at: int) -> int:
        return self._habits.common(tail, self._whole[at : at + len(tail) + REACH])

    def _first_start(self) -> int:
        """Finds the start of an assistant's turn that nothing precedes."""
        prompt = self._habits.prompt
        first = tags.TAG.search(self._whole)
        at = self._whole.rfind(prompt, 0, first.start()) if prompt.strip() and first else -1
        if at < 0:
            raise _uncertain(0, "it opens the conversation without the generation prompt")
        return at + len(prompt)

    def _answer_start(self, index: int, is_brief: bool) -> int:
        if not index:
            return self._first_start()
        habits = self._habits
        before = self._before(index, is_brief)
        prompted = self._rendered(before, index, prompt=True)
        tail, at = self._tail(prompted, index - 1, is_brief)
        shared = self._shared(tail, at)
        if rest := tail[shared:]:  # As where the prompt opens a thought that the turn lacks.
            self.follows_prompts = False
            prompt_size = len(prompted) - habits.common(self._rendered(before, index), prompted)
            ends_opening = habits.opening.endswith(rest) and len(rest) < len(habits.opening)
            is_prompt = len(rest) < prompt_size or ends_opening
            if not is_prompt and self._roles[index - 1] != "assistant":
                raise _uncertain(index, "it does not follow the template's generation prompt")
        return at + shared

    def _text_start(self, index: int) -> int:
        """Finds the start of the text of a message that is not the assistant's."""
        content = text_of(self._messages[index]["content"])
        low = 0
        high = len(self._whole)
        if (place := self._places.of_tag.get(tags.tag(index))) is not None:
            low = max(place - len(content), 0)
            high = place + len(content)
        for text in (content, content.strip()):
            if self._whole.count(text, low, high) == 1:
                return self._whole.index(text, low, high)
        raise _uncertain(index, "the template changes its text")

    def _stop(self, index: int, is_brief: bool) -> tuple[int, bool]:
        """Returns where a message ends, and whether that is with a stop token."""
        habits = self._habits
        messages = [*self._before(index, is_brief), self._messages[index]]
        ended = self._rendered(messages, index).removesuffix(habits.trailer)
        tail, at = self._tail(ended, index, is_brief)
        shared = self._shared(tail, at)
        stop = at + shared
        if (rest := tail[shared:].strip()) and self._roles[index] == "assistant":
            # The last turn may have a marker of its own. OLMo stops at the other too, but gpt-oss
            # goes on after it, as it also closes a thought.
            other = habits.markers.match(self._whole, stop)
            if not (other and habits.markers.fullmatch(rest)):
                raise _uncertain(index, "the template ends it otherwise when more messages follow")
            return other.end(), other[0] not in habits.forms.after_thought
        if habits.leaves_turns_open:
            return stop, True
        if self.tagged[index].calls and habits.leaves_call_open(tail):
            raise TextmixError(
                f"the chat template writes no stop token after the tool call of message "
                f"{index + 1}, so the model would not learn to wait for the result. Use another."
            )
        return at + len(self._whole[at:stop].rstrip()), True

    def _found_turn(self, index: int, is_brief: bool) -> Turn:
        if self._roles[index] == "assistant":
            start = self._answer_start(index, is_brief)
        else:
            start = self._text_start(index)
        stop, stops = self._stop(index, is_brief)
        inside = {match[0] for match in tags.TAG.finditer(self._whole, start, stop)}
        if start > stop or inside != self._places.of_tag.keys() & set(self.tagged[index].tags):
            raise _uncertain(index, "the template mixes it with other messages")
        return Turn([(self._places.untagged(start), self._places.untagged(stop))], stops)

    @functools.cached_property
    def _blocks(self) -> dict[int, list[Span]]:
        marked = self._render(self._messages, marked=True)
        if tags.MARK.sub("", marked) != self._whole:
            raise TextmixError(
                "the template changes the text of its own {% generation %} blocks, so their places "
                "are unknown. Move the marks out of macros and `set` blocks."
            )
        return marks.blocks_by_message(marked, self.tagged)

    def _marked_turn(self, index: int) -> Turn:
        if index not in self._blocks and NOBODY not in self._blocks:
            raise _uncertain(index, "no {% generation %} block holds it")
        spans = self._blocks.get(index, [])
        for tag in self._places.of_tag.keys() & set(self.tagged[index].tags):
            place = self._places.untagged(self._places.of_tag[tag])
            if not any(start <= place <= stop for start, stop in spans):
                raise _uncertain(index, "a part of it lies outside its {% generation %} block")
        return Turn(spans)

    def turn(self, index: int) -> Turn:
        """Returns what is learned of a message."""
        is_answer = self._roles[index] == "assistant"
        if self._has_marks and is_answer:
            turn = self._marked_turn(index)
        elif index <= _SHORT:
            turn = self._found_turn(index, is_brief=False)
        else:
            try:
                turn = self._found_turn(index, is_brief=True)
            except TextmixError:  # The template may count its messages or calls.
                turn = self._found_turn(index, is_brief=False)
        if is_answer and turn.spans and self._habits.leaves_turns_open:
            return self._with_next_marker(turn, index)
        return turn

    def _with_next_marker(self, turn: Turn, index: int) -> Turn:
        """Adds to an open turn the marker with which the model would hand over."""
        start, stop = turn.spans[-1]
        if self._roles[index + 1 : index + 2] in (["user"], ["tool"]):
            end = self._habits.marker_after(self.text, stop)
            if end is not None:
                return Turn([*turn.spans[:-1], (start, end)])
        marks_decide = self._has_marks and self._handover(index) is None
        return Turn(turn.spans, stops=marks_decide)

    def _handover(self, index: int) -> str | None:
        """Returns the marker that would follow a message, if a user or a tool spoke next."""
        message = self._messages[index]
        reply = self._habits.replies["tool" if "tool_calls" in message else "user"]
        messages = [*self._before(index, is_brief=index > _SHORT), message]
        ended = self._rendered(messages, index)
        continued = self._rendered([*messages, reply], index)
        for tag in reversed(self.tagged[index].tags):
            if tag in ended and tag in continued:
                ended = ended.partition(tag)[2]
                continued = continued.partition(tag)[2]
                break
        end = self._habits.marker_after(continued, len(ended))
        return continued[len(ended) : end] if end and continued.startswith(ended) else None

    def missing_stop(self) -> str:
        """Returns the stop token for a last turn that the template leaves open."""
        if stop := self._handover(len(self._messages) - 1) or self._habits.eos:
            return stop
        raise TextmixError(
            "the chat template ends an answer with no marker, and the vocabulary has no EOS, so "
            "the model would never learn to stop. Pass eos_token to the vocabulary."
        )

    def unowned_spans(self, learned: Sequence[bool]) -> list[Span]:
        """Returns the marked blocks of no message. Checks that no unlearned turn shares a block."""
        answers = [index for index, role in enumerate(self._roles) if role == "assistant"]
        if not self._has_marks or not any(learned[index] for index in answers):
            return []
        blocks = self._blocks
        taken = {span for index in answers if learned[index] for span in blocks.get(index, ())}
        for index in answers:
            if not learned[index] and (NOBODY in blocks or taken & set(blocks.get(index, ()))):
                raise _uncertain(index, "its {% generation %} block is not its own")
        return blocks.get(NOBODY, [])


def split(text: str, spans: Sequence[Span]) -> list[str]:
    """Returns a text's parts, of which the second, fourth and so on are the spans."""
    parts = []
    done = 0
    for start, stop in sorted(set(spans)):
        start = max(start, done)
        stop = max(stop, done)
        parts += [text[done:start], text[start:stop]]
        done = stop
    return [*parts, text[done:]]
