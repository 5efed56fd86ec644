"""Which token starts an example, where the user has not said.

A converter that shifts the targets gives the decoder a first input of its own choice. One for a
transformers model shifts nothing, so the example itself must start as that model's tokenizer would
start it. That BOS is added after a task's own steps, so no cache holds it.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from textmix.cache import call_graph, identity
from textmix.converters.base import FeatureConverter
from textmix.converters.causal import CausalLMFeatureConverter, PreferenceFeatureConverter
from textmix.core import dtypes
from textmix.core.errors import TextmixError
from textmix.core.functions import unwrapped
from textmix.core.steps import Schema, Step
from textmix.definitions import Provider, TaskDefinition, tasks_of
from textmix.guards import stored_ids
from textmix.preprocessors import bos, seqio_tokens, tokens
from textmix.preprocessors.conversations.chat import chat
from textmix.preprocessors.conversations.completion import completion
from textmix.preprocessors.conversations.messages import Conversation, say
from textmix.preprocessors.conversations.preference import preference
from textmix.preprocessors.conversations.template_format import TemplateFormat, has_template
from textmix.sources.tokens import TokenArrayDataSource
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.huggingface import HuggingFaceVocabulary

FIRST_FORMAT = 4  # A run that began in an earlier format of the state keeps the BOS that it had.

_TOKENIZING = {tokens.tokenize, tokens.tokenize_and_append_eos, *seqio_tokens.STEPS}
_TEXTS_OR_MESSAGES = {completion, preference}


def decoder_bos_id(provider: Provider, since_format: int) -> int:
    """Returns the BOS of the targets' vocabulary, else its pad id, else its EOS.

    In token files every id is a real token, the pad id too, so there EOS comes before that.
    """
    feature = provider.output_features.get("targets")
    if feature is None:
        return 0
    vocabulary = feature.vocabulary
    candidates = [getattr(vocabulary, "bos_id", None)]

    tasks = [task for task in tasks_of(provider) if isinstance(task, TaskDefinition)]
    stored = [task for task in tasks if stored_ids.are_as_stored(task)]
    if stored and since_format >= FIRST_FORMAT and "inputs" not in provider.output_features:
        candidates.append(vocabulary.eos_id)
        for source in (task.source._innermost for task in stored):
            if isinstance(source, TokenArrayDataSource) and source._separator:
                candidates.append(source._separator.id)

    candidates += [vocabulary.pad_id, vocabulary.eos_id]
    return next((int(token) for token in candidates if token is not None and token >= 0), 0)


def possible_ids(provider: Provider) -> list[int | None]:
    """Returns what `decoder_bos_id` gives for the provider's vocabulary, whatever its tasks are."""
    feature = provider.output_features.get("targets")
    if feature is None:
        return []
    vocabulary = feature.vocabulary
    bos_id = getattr(vocabulary, "bos_id", None)
    has_bos = bos_id is not None and bos_id >= 0
    return [bos_id] if has_bos else [vocabulary.pad_id, vocabulary.eos_id]


def opening_features(
    converter: FeatureConverter | None, lengths: Mapping[str, Any] | None, since_format: int
) -> tuple[str, ...]:
    """Returns the features with which a model's sequences start, if the converter adds no BOS."""
    if since_format < FIRST_FORMAT:
        return ()
    if isinstance(converter, PreferenceFeatureConverter):
        return tuple(converter.TASK_FEATURES)
    if isinstance(converter, CausalLMFeatureConverter):
        return ("inputs",) if "inputs" in (lengths or ()) else ("targets",)
    return ()


def _bound_arguments(task: TaskDefinition, function: Callable[..., Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for step in task.preprocessors:
        while isinstance(step, functools.partial) and unwrapped(step) is function:
            arguments = step.keywords | arguments
            step = step.func
    return arguments


def _template_openings(vocabulary: Vocabulary, template_kwargs: Any) -> list[list[int]]:
    """Returns the ids that the vocabulary's template writes before a conversation's first text."""
    openings = []
    for roles in (["user"], ["system", "user"]):
        with contextlib.suppress(TextmixError):  # Some templates take no system message.
            form = TemplateFormat(vocabulary, "auto", template_kwargs, add_eos=True)
            examples = []
            for text in ("Qa", "7"):
                messages = [*(say(role, text) for role in roles), say("assistant", text)]
                examples += form.prepare(Conversation(messages, [False] * len(roles) + [True], {}))
            ids, _ = form.encode(examples)
            openings.append(os.path.commonprefix(ids.to_pylist()))
    return openings


@dataclasses.dataclass(frozen=True)
class DefaultBos:
    """The BOS that a task's examples get.

    Attributes:
      ids: The BOS of each feature that gets one.
      template_openings: How the examples start that a chat template has written. They get none.
    """

    ids: Mapping[str, int] = dataclasses.field(default_factory=dict)
    template_openings: Sequence[Sequence[int]] = ()

    @classmethod
    def of(cls, task: TaskDefinition, keys: Sequence[str]) -> "DefaultBos":
        """Decides for some `opening_features`, from the task's definition alone."""
        features = task.output_features
        ids = {}
        for key in keys:
            feature = features.get(key)
            is_unstated = feature is not None and feature.add_bos is None
            if is_unstated and isinstance(features[key].vocabulary, HuggingFaceVocabulary):
                ids[key] = features[key].vocabulary._leading_id  # type: ignore[attr-defined]
        ids = {key: bos_id for key, bos_id in ids.items() if bos_id is not None}
        is_stated_elsewhere = "inputs" in ids and any(each.add_bos for each in features.values())
        if not ids or is_stated_elsewhere or stored_ids.has_no_padding(task):
            return cls()

        vocabulary = features[next(iter(ids))].vocabulary
        steps = [*identity.steps_before_mark(task), *task.preprocessors]
        functions = set(call_graph.functions(steps))
        if chat in functions:
            arguments = _bound_arguments(task, chat)
            has_roles = arguments.get("roles") is not None or not has_template(vocabulary)
            opens_itself = arguments.get("template") or arguments.get("start", ()) not in ((), [])
            return cls(ids) if has_roles and not opens_itself else cls()

        for function in functions & _TEXTS_OR_MESSAGES:
            arguments = _bound_arguments(task, function)
            if arguments.get("template"):
                return cls()
            return cls(ids, _template_openings(vocabulary, arguments.get("template_kwargs")))
        return cls(ids) if functions & _TOKENIZING else cls()

    def room_left(self, lengths: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
        """Returns the lengths that a task's steps may fill."""
        if not lengths or not self.ids:
            return lengths
        return {
            key: max(length - 1, 1) if key in self.ids and isinstance(length, int) else length
            for key, length in lengths.items()
        }

    def steps(self, schema: Schema) -> list[Step]:
        ids = {}
        for key, bos_id in self.ids.items():
            before_tokenize = schema.spec.get(f"{key}_pretokenized")
            came_as_ids = before_tokenize is not None and before_tokenize.dtype != dtypes.string
            if key in schema.spec and not came_as_ids:
                ids[key] = bos_id
        return bos.steps_for(schema, ids, self.template_openings)
