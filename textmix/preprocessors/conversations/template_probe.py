"""What a template writes around the turns of a plain conversation."""

import dataclasses
import os
import re

from textmix.preprocessors.conversations.forms import Forms
from textmix.preprocessors.conversations.jinja import Renderer
from textmix.preprocessors.conversations.messages import Message, say
from textmix.preprocessors.conversations.tags import REACH, tag


@dataclasses.dataclass(frozen=True)
class Habits:
    """How a template writes a plain conversation.

    Attributes:
      markers: Finds the vocabulary's special tokens.
      atoms: Finds what a boundary must not cut: a marker, something in angle brackets, or a word.
      eos: The text of the vocabulary's EOS, if it has one.
      replies: For the roles `user` and `tool`, a message in a form that the template takes.
      forms: Says what the template writes within a turn.
      opening: What follows a user's text, up to the end of the generation prompt.
      prompt: The generation prompt alone.
      closing: What closes an assistant's turn within a conversation.
      trailer: What follows that only at the end of a conversation, as Phi-3's EOS.
    """

    markers: re.Pattern
    atoms: re.Pattern
    eos: str | None
    replies: dict[str, Message]
    forms: Forms
    opening: str = ""
    prompt: str = ""
    closing: str = ""
    trailer: str = ""

    @classmethod
    def of(cls, render: Renderer, forms: Forms, markers: re.Pattern, eos: str | None) -> "Habits":
        atoms = re.compile(rf"{markers.pattern}|<[^<>\s]{{1,{REACH}}}>|[^\W\d_]+")
        replies = {role: forms.adapted(say(role, "Text")) for role in ("user", "tool")}
        eos = eos if eos and markers.fullmatch(eos) else None
        habits = cls(markers, atoms, eos, replies, forms)

        roles = ("user", "assistant", "user")
        turns = [forms.adapted(say(role, f"Text{tag(n)}")) for n, role in enumerate(roles)]
        asked = render(turns[:1]).partition(tag(0))[2]
        prompted = render(turns[:1], prompt=True).partition(tag(0))[2]
        as_last = render(turns[:2]).partition(tag(1))[2]
        as_inner = render(turns).partition(tag(1))[2]

        stop = len(as_last)
        shared = habits.common(as_last, as_inner)
        end = markers.search(as_last)
        if end and end.end() <= shared < len(as_last) and asked.endswith(as_last[shared:]):
            size = len(os.path.commonprefix([asked[::-1], as_last[::-1]]))
            stop = max(end.end(), len(as_last) - size)  # The trailer may begin like the next turn.
        return dataclasses.replace(
            habits,
            opening=prompted,
            prompt=prompted[habits.common(asked, prompted) :],
            closing=as_last[:stop],
            trailer=as_last[stop:],
        )

    @property
    def leaves_turns_open(self) -> bool:
        """Whether nothing closes a turn, so that the model stops by opening the next, as GLM."""
        return not self.closing.strip()

    def common(self, first: str, second: str) -> int:
        """Returns the length of the start that two texts share, without a part of an atom."""
        if second.startswith(first):
            return len(first)
        size = len(os.path.commonprefix([first, second]))
        for text in (first, second):
            for atom in self.atoms.finditer(text, max(size - REACH, 0), size + REACH):
                if atom.start() < size < atom.end():
                    size = atom.start()
        return size

    def leaves_call_open(self, ending: str) -> bool:
        """Says whether a turn's last marker only closes a tool call, so that another may follow."""
        last = [marker[0] for marker in self.markers.finditer(ending)][-1:]
        return any(
            marker not in self.closing and marker in self.forms.between_calls for marker in last
        )

    def marker_after(self, text: str, position: int) -> int | None:
        """Returns the end of the marker that comes next in a text, perhaps after blanks."""
        following = text[position : position + 2 * REACH]
        marker = self.markers.match(text, position + len(following) - len(following.lstrip()))
        return marker.end() if marker else None
