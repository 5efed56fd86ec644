"""Renders a chat template in Jinja's sandbox, with the helpers that transformers gives it."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from absl import logging
from jinja2 import nodes

from textmix.core.errors import TextmixError
from textmix.preprocessors.conversations.messages import JsonResult

# These surround each `{% generation %}` block. Digits pass through every filter unchanged.
MARK_START = "8290417356102401"
MARK_END = "8290417356102402"
_DEFAULT_DATE = "2025-01-01"
_OURS = {"messages", "tools", "add_generation_prompt"}


class TemplateRefusal(TextmixError):
    """A template raised an error for a conversation."""


class _Generation(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_block"), [], [], body).set_lineno(line)

    def _block(self, caller: Any) -> str:
        return caller()


class _MarkedGeneration(_Generation):
    def _block(self, caller: Any) -> str:
        return MARK_START + caller() + MARK_END


class _UnknownToken(jinja2.Undefined):
    """Is false in a test, and an error if the template writes it."""

    __str__ = jinja2.Undefined._fail_with_undefined_error


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Remembers Jinja's verdicts, which are slow and depend only on the type and the name."""

    def __init__(self, **options: Any):
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it escapes no HTML and keeps the order of keys."""
    if isinstance(value, JsonResult):
        return str(value)
    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def environment(marked: bool = False, **options: Any) -> jinja2.Environment:
    """Returns a sandbox. With `marked`, its templates show their `{% generation %}` blocks."""
    sandbox = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_MarkedGeneration if marked else _Generation, jinja2.ext.loopcontrols],
        **options,
    )
    sandbox.filters["tojson"] = _tojson
    sandbox.globals["raise_exception"] = _raise_exception
    return sandbox


@functools.lru_cache(64)
def _compiled(source: str, marked: bool) -> jinja2.Template:
    try:
        template = environment(marked).from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise TextmixError(
            f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}"
        ) from None
    template.globals = dict(template.globals)  # Each rendering copies them, slowly from a ChainMap.
    return template


def quoted_words(source: str) -> set[str]:
    """Returns the words that a template holds as strings, among which are its roles."""
    return set(re.findall(r"['\"](\w+)['\"]", source))


@functools.lru_cache(64)
def _names(source: str) -> frozenset[str]:
    tokens = _compiled(source, False).environment.lex(source)
    return frozenset(text for _, kind, text in tokens if kind == "name")


class Renderer:
    """Renders conversations with one template.

    Attributes:
      source: The template.
      names: The variables, attributes and keywords in its code.
      variables: What it gets beside each conversation.
      has_marks: Whether it has `{% generation %}` blocks.

    Args:
      source: The template.
      tokens: The vocabulary's named tokens, such as `eos_token`. None means that it has none.
      kwargs: The user's further variables. `now` is the date that `strftime_now` gives.
    """

    def __init__(self, source: str, tokens: Mapping[str, str | None], kwargs: Mapping[str, Any]):
        if taken := sorted(_OURS & kwargs.keys()):
            raise TextmixError(f"template_kwargs cannot set {taken}, which come from each record.")
        self.source = source
        self.names = _names(source)
        self.has_marks = "endgeneration" in self.names
        self._template = _compiled(source, False)
        try:
            now = datetime.datetime.fromisoformat(str(kwargs.get("now", _DEFAULT_DATE)))
        except ValueError:
            raise TextmixError(
                f"template_kwargs needs a date such as '2025-01-31' as 'now': {kwargs['now']!r}."
            ) from None
        if "strftime_now" in self.names and "now" not in kwargs:
            message = "The chat template gets %s as today's date. Set template_kwargs={'now': ...}."
            logging.log_first_n(logging.WARNING, message, 1, _DEFAULT_DATE)
        unknown = {
            name: _UnknownToken(f"the vocabulary names no {name}. Pass {name}= to it")
            for name in ("bos_token", "eos_token")
            if name not in tokens
        }
        named = {name: token for name, token in tokens.items() if token is not None}
        self.variables: dict[str, Any] = {
            "strftime_now": now.strftime,
            "documents": None,
            "tools": None,
        }
        self.variables |= {**unknown, **named, **kwargs}

    def __call__(
        self,
        messages: Sequence[Any],
        variables: Mapping[str, Any] | None = None,
        prompt: bool = False,
        marked: bool = False,
    ) -> str:
        """With `prompt`, the text opens an assistant's turn. With `marked`, it shows the marks."""
        template = _compiled(self.source, True) if marked else self._template
        context = {**self.variables, **variables} if variables else self.variables
        try:
            return template.render(context, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # A template is a program, and may fail in any way.
            raise TemplateRefusal(f"the chat template failed: {error}.") from error
