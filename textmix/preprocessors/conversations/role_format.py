"""Writes conversations with the markers that a user gives for each role."""

import copy
import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns
from textmix.core.errors import TextmixError, choices
from textmix.preprocessors.conversations import stops
from textmix.preprocessors.conversations.messages import THOUGHT, Conversation, text_of
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.huggingface import HuggingFaceVocabulary
from textmix.vocabularies.markers import pattern_of
from textmix.vocabularies.sentencepiece import SentencePieceVocabulary

Marker = str | int | Sequence[str | int]
_ROLES = ("system", "user", "assistant", "tool")


def for_plain_text(vocabulary: Vocabulary) -> Vocabulary:
    """Returns the vocabulary in a form that spells special tokens as ordinary text."""
    change: dict[str, Any]
    if isinstance(vocabulary, SentencePieceVocabulary) and vocabulary.extra_ids:
        change = {"_extra_ids": 0}
    elif isinstance(vocabulary, HuggingFaceVocabulary) and vocabulary._parses_special_tokens:
        change = {"_parses_special_tokens": False}
    else:
        return vocabulary
    plain = copy.copy(vocabulary)
    vars(plain).update(change, _known_fingerprint=None)
    vars(plain).pop("_model", None)
    return plain


def _parts(marker: Any, vocabulary: Vocabulary) -> list[Any]:
    parts = list(marker) if isinstance(marker, list | tuple) else [marker]
    for part in parts:
        is_id = isinstance(part, int | np.integer) and 0 <= part < vocabulary.vocab_size
        if not is_id and not isinstance(part, str):
            raise TextmixError(
                f"chat: a marker holds text, or ids below {vocabulary.vocab_size}, not {part!r}."
            )
    if not isinstance(vocabulary, HuggingFaceVocabulary):
        return parts
    # A special token in a marker's text stands for its id.
    special = vocabulary._model.special
    pattern = re.compile(f"({pattern_of(special)})")
    template_parts = []
    for part in parts:
        pieces = filter(None, pattern.split(part)) if isinstance(part, str) else [part]
        template_parts += [special.get(piece, piece) for piece in pieces]
    return template_parts


def _ids(parts: list[Any], vocabulary: Vocabulary) -> list[int]:
    return [i for p in parts for i in (vocabulary.encode(p) if isinstance(p, str) else [p])]


def _text_stop(closings: list[list[Any]], vocabulary: Vocabulary) -> str | None:
    for parts in closings:
        is_text = all(isinstance(part, str) for part in parts)
        if is_text and stops.is_plain_text("".join(parts), vocabulary):
            return "".join(parts)
    return None


@dataclasses.dataclass(frozen=True)
class RoleFormat:
    """Each role's markers as a row of ids, and whether the role carries loss.

    `text_stop` is what closes a learned turn, if that is plain text with no token on which to stop.
    """

    vocabulary: Vocabulary
    names: list[str]
    start: np.ndarray
    before: pa.Array
    after: pa.Array
    learned: np.ndarray
    reserved: list[int]
    text_stop: str | None

    @classmethod
    def of(cls, vocabulary: Vocabulary, roles: Any, learned: Collection[str], start: Any) -> Any:
        eos = vocabulary.eos_id
        if roles is None:
            ends = {role: eos if role in learned and eos is not None else "\n" for role in _ROLES}
            roles = {role: (f"{role}:\n", end) for role, end in ends.items()}
        if not isinstance(roles, Mapping) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in roles.values()
        ):
            raise TextmixError(f"chat: roles must be {{role: (before, after)}}, not {roles!r}.")
        if unknown := [role for role in learned if role not in roles] or ([] if learned else [""]):
            hint = choices(unknown[0], roles, "roles")
            raise TextmixError(f"chat: loss_roles must name some roles, not {learned!r}. {hint}")
        first = _parts(start, vocabulary)
        sides = [[_parts(pair[side], vocabulary) for pair in roles.values()] for side in (0, 1)]
        every = [*first, eos, *(part for side in sides for parts in side for part in parts)]
        before, after = (
            pa.array([_ids(parts, vocabulary) for parts in side], pa.large_list(pa.int32()))
            for side in sides
        )
        return cls(
            for_plain_text(vocabulary),
            list(roles),
            np.array(_ids(first, vocabulary), np.int32),
            before,
            after,
            np.array([role in learned for role in roles]),
            [int(part) for part in every if not isinstance(part, str | None)],
            _text_stop([_parts(roles[role][1], vocabulary) for role in learned], vocabulary),
        )

    def _index(self, name: str) -> int:
        if name == "developer" and name not in self.names:
            name = "system"
        if name not in self.names:
            hint = choices(name, self.names, "roles")
            raise TextmixError(f"a message has the role {name!r}. {hint} Add it to `roles`.")
        return self.names.index(name)

    def _joined(
        self, counts: np.ndarray, indices: np.ndarray, contents: pa.Array, learned: np.ndarray
    ) -> tuple[pa.Array, pa.Array]:
        bodies = self.vocabulary._encode_block(contents)
        flat = columns.to_numpy(columns.values(bodies))
        if len(forged := flat[np.isin(flat, self.reserved)]):
            raise TextmixError(
                f"the text of a message encodes to {forged[0]}, the id of a marker. If that is "
                "ordinary text, give the marker as text. Else filter such messages out."
            )
        heads = columns.take(self.before, indices)
        turns = columns.join(heads, bodies, columns.take(self.after, indices))
        sizes = columns.lengths(turns)
        opening = columns.lengths(heads)
        weights = np.column_stack([np.zeros(len(sizes), bool), learned])
        mask = np.repeat(weights.ravel(), np.column_stack([opening, sizes - opening]).ravel())
        totals = np.diff(columns.offsets_of(sizes)[columns.offsets_of(counts)])
        starts = np.tile(self.start, len(counts))
        widths = np.full(len(counts), len(self.start))
        return (
            columns.join(columns.rows(starts, widths), columns.rows(columns.values(turns), totals)),
            columns.join(columns.rows(starts * 0, widths), columns.rows(mask, totals)),
        )

    def prepare(self, conversation: Conversation) -> list[Any]:
        """Returns the conversation's one example, as `encode` needs it."""
        messages = conversation.messages
        if any("tool_calls" in message for message in messages):
            raise TextmixError(
                "a message calls a tool, which `roles` cannot show, so the model would learn to "
                "say nothing. Pass a template that shows tool calls, and no `roles`."
            )
        if any(THOUGHT in message for message in messages):
            raise TextmixError(
                "a message has a thought, which `roles` cannot show. Pass a template that shows "
                "it, or drop_thoughts=True."
            )
        if unshown := sorted(conversation.variables.keys() & {"tools", "documents"}):
            raise TextmixError(
                f"the record has {unshown[0]}, which `roles` cannot show. Pass a template that "
                "shows them. To ignore them, pass tools_key=None, or name the source's fields."
            )
        roles = [self._index(message["role"]) for message in messages]
        contents = [text_of(message["content"]).encode() for message in messages]
        return [(roles, contents, conversation.learned)]

    def encode(self, prepared: Sequence[Any]) -> tuple[pa.Array, pa.Array]:
        """Returns each conversation's tokens and mask."""
        roles, contents, learned = ([x for each in prepared for x in each[n]] for n in range(3))
        return self._joined(
            np.array([len(each[0]) for each in prepared], np.int64),
            np.array(roles, np.int64),
            pa.array(contents, pa.large_binary()),
            np.array(learned, bool),
        )
