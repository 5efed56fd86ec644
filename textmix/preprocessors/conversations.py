"""Turns a list of messages into tokens and a loss mask."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.engine import columns, dtypes, specs
from textmix.engine.blocks import Block
from textmix.engine.dtypes import dtype_of
from textmix.engine.errors import TextmixError, choices
from textmix.engine.lazy import tf
from textmix.engine.plans import Schema, Step
from textmix.engine.recorder import gives_steps
from textmix.preprocessors.roles import Features, with_roles
from textmix.tfdata import extending
from textmix.vocabularies.base import Vocabulary
from textmix.vocabularies.huggingface import HuggingFaceVocabulary
from textmix.vocabularies.sentencepiece import SentencePieceVocabulary

Marker = str | int | Sequence[str | int]
_ROLES = ("system", "user", "assistant", "tool")


def _for_plain_text(vocabulary: Vocabulary) -> Vocabulary:
    """Returns the vocabulary in a form that spells special tokens as ordinary text."""
    change: dict[str, Any]
    if isinstance(vocabulary, SentencePieceVocabulary) and vocabulary.extra_ids:
        change = {"_extra_ids": 0}
    elif isinstance(vocabulary, HuggingFaceVocabulary) and vocabulary._parse_special_tokens:
        change = {"_parse_special_tokens": False}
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
    return parts


def _ids(parts: list[Any], vocabulary: Vocabulary) -> list[int]:
    return [i for p in parts for i in (vocabulary.encode(p) if isinstance(p, str) else [p])]


@dataclasses.dataclass(frozen=True)
class _Format:
    """Each role's markers as a row of ids, and whether the role carries loss."""

    vocabulary: Vocabulary
    names: list[str]
    start: np.ndarray
    before: pa.Array
    after: pa.Array
    learned: np.ndarray
    reserved: list[int]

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
            _for_plain_text(vocabulary),
            list(roles),
            np.array(_ids(first, vocabulary), np.int32),
            before,
            after,
            np.array([role in learned for role in roles]),
            [int(part) for part in every if not isinstance(part, str | None)],
        )

    def _indices(self, roles: pa.Array) -> np.ndarray:
        coded, indices = roles.dictionary_encode(), []
        for name in (raw.decode(errors="replace") for raw in coded.dictionary.to_pylist()):
            if name not in self.names:
                hint = choices(name, self.names, "roles")
                raise TextmixError(f"a message has the role {name!r}. {hint} Add it to `roles`.")
            indices.append(self.names.index(name))
        return np.array(indices, np.int64)[columns.to_numpy(coded.indices)]

    def encode(self, roles: pa.Array, contents: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Returns each conversation's tokens and mask."""
        counts = columns.lengths(roles)
        if not np.array_equal(counts, columns.lengths(contents)):
            raise TextmixError("the numbers of roles and of contents differ. Give both for each.")
        indices = self._indices(columns.values(roles))
        bodies = self.vocabulary._encode_block(columns.values(contents))
        flat = columns.to_numpy(columns.values(bodies))
        if len(forged := flat[np.isin(flat, self.reserved)]):
            raise TextmixError(
                f"the text of a message encodes to {forged[0]}, the id of a marker. If that is "
                "ordinary text, give the marker as text. Else filter such messages out."
            )
        heads = columns.take(self.before, indices)
        turns = columns.join(heads, bodies, columns.take(self.after, indices))
        sizes, opening = columns.lengths(turns), columns.lengths(heads)
        weights = np.column_stack([np.zeros(len(sizes), bool), self.learned[indices]])
        mask = np.repeat(weights.ravel(), np.column_stack([opening, sizes - opening]).ravel())
        totals = np.diff(columns.offsets_of(sizes)[columns.offsets_of(counts)])
        starts, widths = np.tile(self.start, len(counts)), np.full(len(counts), len(self.start))
        return (
            columns.join(columns.rows(starts, widths), columns.rows(columns.values(turns), totals)),
            columns.join(columns.rows(starts * 0, widths), columns.rows(mask, totals)),
        )


def _check_messages(schema: Schema, field: str, keys: Sequence[str]) -> None:
    spec = schema.feature(field, "chat")
    if not isinstance(spec, Mapping):
        raise TextmixError(f"chat needs {field!r} to be a list of messages, but it is {spec}.")
    for key in keys:
        if key not in spec:
            hint = choices(key, spec, "fields of a message")
            raise TextmixError(
                f"chat: messages lack {key!r}. {hint} Pass role_key and content_key."
            )
        if getattr(spec[key], "dtype", None) != dtypes.string or spec[key].rank != 1:
            raise TextmixError(f"chat needs one string as each message's {key!r}: {spec[key]}.")


def _mask_of(features: Features) -> str:
    masks = [k for k, f in features.items() if f.aligned_with and k.endswith("loss_mask")]
    if len(masks) != 1:
        raise TextmixError(
            f"chat needs one loss mask among the output features, but found {masks}. Declare "
            "'loss_mask': textmix.ContinuousFeature(aligned_with='targets')."
        )
    return masks[0]


@gives_steps
def chat(
    dataset: tf.data.Dataset,
    output_features: Features,
    *,
    roles: Mapping[str, tuple[Marker, Marker]] | None = None,
    loss_roles: Collection[str] = ("assistant",),
    start: Marker = (),
    messages_key: str = "messages",
    role_key: str = "role",
    content_key: str = "content",
) -> tf.data.Dataset:
    """Tokenizes conversations, in place of `tokenize`, with loss on the assistant's turns only.

    It writes the output feature whose name ends in `loss_mask`, and the one that this is aligned
    with. The mask is 1 on the content and the closing marker of a turn that is learned. Special
    tokens typed in a message stay text. With `add_eos`, a last EOS is left to the EOS step.

    Args:
      dataset: Examples with a list of messages. Other features pass unchanged.
      output_features: The task's.
      roles: For each role, the markers before and after its content. A marker is text, an id, or
        a list of both. By default `system`, `user`, `assistant` and `tool` open with their name,
        a colon and a newline, and close with EOS if they are learned, else with a newline.
      loss_roles: The roles that are learned.
      start: The marker before the first message, such as the id of BOS.
      messages_key: The feature that holds the messages.
      role_key: The field of a message that holds its role.
      content_key: The field that holds its text.
    """
    mask_key = _mask_of(output_features)
    key = str(output_features[mask_key].aligned_with)
    feature, learned = (
        output_features[key],
        [loss_roles] if isinstance(loss_roles, str) else loss_roles,
    )
    form = _Format.of(feature.vocabulary, roles, learned, start)
    dtypes = {name: dtype_of(output_features[name]) for name in (key, mask_key)}
    eos = feature.vocabulary.eos_id if feature.add_eos else None

    def run(block: Block) -> Block:
        found = block.features
        messages = found.pop(messages_key)
        made = form.encode(messages.field(role_key), messages.field(content_key))
        lengths = columns.lengths(made[0])
        if eos is not None:
            last = np.append(-1, columns.to_numpy(columns.values(made[0])))[np.cumsum(lengths)]
            lengths = lengths - ((last == eos) & (lengths > 0))
        for (name, dtype), column in zip(dtypes.items(), made, strict=True):
            kind = pa.from_numpy_dtype(dtype.numpy)
            found[name] = columns.rows(
                columns.values(columns.cut(column, lengths)).cast(kind), lengths
            )
        return block.with_features(found)

    def steps(schema: Schema) -> list[Step]:
        _check_messages(schema, messages_key, [role_key, content_key])
        spec = {name: each for name, each in schema.spec.items() if name != messages_key}
        spec |= {name: specs.dense([None], dtype) for name, dtype in dtypes.items()}
        return [Step("chat", with_roles(schema.with_spec(spec), output_features), run)]

    return extending.extend(dataset, steps)
