"""Chooses the template and the encoder for a vocabulary, and encodes conversations with them."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from textmix.core.errors import TextmixError
from textmix.preprocessors.conversations import jinja, stops
from textmix.preprocessors.conversations.jinja import Renderer
from textmix.preprocessors.conversations.messages import Conversation, usual_role
from textmix.preprocessors.conversations.role_format import for_plain_text
from textmix.preprocessors.conversations.template import ChatTemplate
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.byte import ByteVocabulary
from textmix.vocabularies.huggingface import HuggingFaceVocabulary
from textmix.vocabularies.markers import MarkedEncoder, MarkedPieces, MarkedText, piece_bytes
from textmix.vocabularies.sentencepiece import SentencePieceVocabulary

_MAX_TEMPLATES = 64


def _sentencepiece(
    vocabulary: SentencePieceVocabulary, sources: Collection[str]
) -> tuple[MarkedEncoder, dict[str, str | None]]:
    """The markers are the model's control pieces, such as `</s>`."""
    model = vocabulary.tokenizer
    pieces = [model.id_to_piece(index) for index in range(model.get_piece_size())]
    markers = {piece: index for index, piece in enumerate(pieces) if model.is_control(index)}
    for piece in pieces:
        is_marker = len(piece) > 2 and piece[0] + piece[-1] in ("<>", "[]") and piece not in markers
        if is_marker and any(piece in source for source in sources):
            raise TextmixError(
                f"the template's marker {piece!r} is an ordinary piece of this SentencePiece "
                "model, so a message could forge it. Use its HuggingFaceVocabulary."
            )
    ids = {"bos_token": vocabulary.bos_id, "eos_token": vocabulary.eos_id}
    tokens = {name: None if n is None or n < 0 else pieces[n] for name, n in ids.items()}
    return MarkedPieces(for_plain_text(vocabulary), markers, list(map(piece_bytes, pieces))), tokens


def _encoder(
    vocabulary: Vocabulary, sources: Collection[str]
) -> tuple[MarkedEncoder, Mapping[str, str | None]]:
    """Returns what encodes a template's text, and the tokens that the template may name."""
    if not vocabulary._users_encoder():
        if isinstance(vocabulary, HuggingFaceVocabulary):
            _ = vocabulary.eos_id  # Refuses a name that is no token.
            return vocabulary._model.marked(), vocabulary._named_tokens
        if isinstance(vocabulary, SentencePieceVocabulary):
            return _sentencepiece(vocabulary, sources)
        if isinstance(vocabulary, ByteVocabulary):
            spellings = [b"", b"", b"", *(bytes([byte]) for byte in range(256))]
            tokens = {"bos_token": None, "eos_token": "</s>"}
            return MarkedPieces(vocabulary, {"</s>": 1}, spellings), tokens
    raise TextmixError(
        "a chat template needs a HuggingFaceVocabulary, SentencePieceVocabulary or ByteVocabulary "
        f"that encodes in its own way, not {vocabulary!r}. Pass `roles` in place of `template`."
    )


def has_template(vocabulary: Vocabulary) -> bool:
    return "default" in getattr(vocabulary, "_chat_templates", ())


def _sources(vocabulary: Any, template: Any) -> Mapping[str, str]:
    if not isinstance(template, str):
        raise TextmixError(f"template must be 'auto' or the text of a template, not {template!r}.")
    if template != "auto":
        return {"default": template}
    if not has_template(vocabulary):
        raise TextmixError(
            f"template='auto' needs a vocabulary with a chat template, but {vocabulary!r} has no "
            "chat_template.jinja and none in its tokenizer_config.json. Use the tokenizer of an "
            "instruction-tuned model, or pass the text of a template."
        )
    templates = vocabulary._chat_templates
    return {name: templates[name] for name in ("default", "tool_use") if name in templates}


class TemplateFormat:
    """Encodes conversations with a chat template. Like `RoleFormat`, in two stages.

    Attributes:
      loss_roles: The roles that are learned, by the names that the template knows.
      text_stop: What closes an answer, if that is plain text with no token on which to stop.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        template: Any,
        kwargs: Any,
        loss_roles: Collection[str] = ("assistant",),
        *,
        add_eos: bool = False,
    ):
        if not isinstance(kwargs, Mapping | None):
            raise TextmixError(f"template_kwargs must be a dict of variables, not {kwargs!r}.")
        self._kwargs = dict(kwargs or {})
        self._sources = _sources(vocabulary, template)
        self._encoder, self._tokens = _encoder(vocabulary, self._sources.values())
        quoted = jinja.quoted_words(self._sources["default"])
        self.loss_roles = [role if role in quoted else usual_role(role) for role in loss_roles]
        self._template = functools.lru_cache(_MAX_TEMPLATES)(self._new_template)
        self._default = self._template("default", ())  # A faulty one is reported before any data.

        closing = self._default.closing.strip()
        has_marker = self._encoder.pattern.search(closing)
        is_text = closing and not has_marker and stops.is_plain_text(closing, vocabulary)
        self.text_stop = closing if is_text else None
        self._stops_at_eos = add_eos and self.text_stop is not None
        if not add_eos:
            stops.refuse_spelled_stop(self.text_stop, vocabulary)

    def _new_template(self, name: str, switches: tuple[tuple[str, Any], ...]) -> ChatTemplate:
        render = Renderer(self._sources[name], self._tokens, self._kwargs | dict(switches))
        return ChatTemplate(render, self._encoder, self.loss_roles, self._tokens.get("eos_token"))

    def _template_for(self, variables: Mapping[str, Any]) -> ChatTemplate:
        """A record's switches, such as `enable_thinking`, change how a template behaves."""
        if taken := sorted(variables.keys() & {"messages", "add_generation_prompt", *self._tokens}):
            raise TextmixError(f"a record's chat_template_kwargs cannot set {taken[0]!r}.")
        has_own_template = "tools" in variables and "tool_use" in self._sources
        switches: dict[str, Any] = {
            key: value for key, value in variables.items() if isinstance(value, bool)
        }
        if "now" in variables:
            switches["now"] = str(variables["now"])
        name = "tool_use" if has_own_template else "default"
        return self._template(name, tuple(sorted(switches.items())))

    def prepare(self, conversation: Conversation) -> list[MarkedText]:
        """Returns the examples of a conversation, as `encode` needs them."""
        variables = conversation.variables
        template = self._template_for(variables) if variables else self._default
        examples = template.examples(conversation)
        for example in examples:
            if not example.text.isascii():
                example.text.encode()  # Refuses half of a surrogate pair.
        return list(map(self._learned_to_its_end, examples)) if self._stops_at_eos else examples

    def _learned_to_its_end(self, example: MarkedText) -> MarkedText:
        """Learns what follows a last answer, because EOS takes the mask of the token before it."""
        if len(example.parts) == 1 or example.parts[-1].strip() not in ("", self.text_stop):
            return example
        *earlier, answer, rest = example.parts
        return example._replace(parts=[*earlier, answer + rest, ""])

    def encode(self, examples: Sequence[MarkedText]) -> tuple[pa.Array, pa.Array]:
        """Returns each example's tokens and mask."""
        return self._encoder.encode(examples)
