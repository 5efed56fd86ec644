"""Reads a few packed rows from the real pipeline, and describes them token by token."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from textmix.converters.causal import NO_LABEL
from textmix.core import columns
from textmix.core.dtypes import dtype_of
from textmix.core.streams import Cursor
from textmix.inspection.text import printable
from textmix.preprocessors.roles import Features
from textmix.readers.plans import Plan
from textmix.vocabularies.feature import Feature

_CANDIDATES = 256
_SEGMENTS = 16  # Those of a row whose tokens are shown,
_TOKENS = 150  # and how many of each.
_CONTEXT = 4  # A character may take this many byte tokens.


def pieces(ids: list[Any], feature: Feature) -> list[str]:
    """Returns the text that each token adds. Decoded alone, a token would lose its space."""
    if feature.rank != 1 or not dtype_of(feature).is_integer:
        return [printable(str(value), 40) for value in ids]
    vocabulary = feature.vocabulary
    token_texts = []
    start = 0
    for index, token in enumerate(ids):
        if token == vocabulary.eos_id:
            token_texts.append("<eos>")
            start = index + 1
            continue
        context = ids[max(start, index - _CONTEXT) : index]
        before = vocabulary.decode(context)
        after = vocabulary.decode([*context, token])
        if isinstance(after, str):
            # A character whose bytes were not all there changes with this token.
            while not after.startswith(before):
                before = before[:-1]
            token_texts.append(printable(after[len(before) :], 40))
        else:
            token_texts.append(f" {token}")
    return token_texts


def _side(name: str, feature: Feature, ids: list, segments: list, loss: list | None) -> dict:
    numbers = np.array(segments)
    drawn = []
    for number in np.unique(numbers[numbers > 0]).tolist():
        places = np.flatnonzero(numbers == number).tolist()
        shown = places[:_TOKENS] if number <= _SEGMENTS else []
        if shown and loss and len(places) > _TOKENS:  # The end is where a prefix's loss is.
            shown = [*places[: _TOKENS // 2], *places[-(_TOKENS // 2) :]]
        tokens = [ids[place] for place in shown]
        drawn.append(
            {
                "segment": number,
                "length": len(places),
                "ids": tokens if dtype_of(feature).is_integer else None,
                "pieces": pieces(tokens, feature),
                "positions": [place - places[0] for place in shown],
                "loss": [bool(loss and loss[place]) for place in shown],
            }
        )
    padding = len(numbers) - int(np.count_nonzero(numbers))
    return {"name": name, "length": len(numbers), "padding": padding, "segments": drawn}


def row_part(row: Mapping[str, Any], key: str) -> tuple[Any, Any, Any] | None:
    """Returns a task feature's tokens in a row, their segment ids, and their loss if known."""
    if f"{key}_segment_ids" in row:
        return row[key], row[f"{key}_segment_ids"], None
    if key == "inputs" and "encoder_input_tokens" in row:
        return row["encoder_input_tokens"], row["encoder_segment_ids"], None
    if key == "targets" and "labels" in row:
        return row["input_ids"], row["segment_ids"], np.array(row["labels"]) != NO_LABEL
    if key == "targets" and "decoder_target_tokens" in row:
        weights = np.array(row["decoder_loss_weights"])
        return row["decoder_target_tokens"], row["decoder_segment_ids"], weights
    return None


def _described(row: Mapping[str, list], sides: Sequence[Sequence[str]], features: Features) -> list:
    described = []
    for side in sides:
        if part := row_part(row, side[-1]):
            loss = None if part[2] is None else part[2].tolist()
            described.append(_side("+".join(side), features[side[-1]], part[0], part[1], loss))
    return described


def some_rows(plan: Plan, sides: Sequence[Sequence[str]], features: Features) -> list[list[dict]]:
    """Describes three early rows: with the middle, the most and the fewest examples."""
    cursor = Cursor(plan.open)
    if not (count := min(cursor.ready(), _CANDIDATES)):
        return []
    block = cursor.take(count)
    segment_ids = [column for key, column in block.features.items() if key.endswith("segment_ids")]
    counts = [
        columns.to_numpy(columns.values(c)).reshape(count, -1).max(axis=1) for c in segment_ids
    ]
    chosen = np.argsort(np.max(counts, axis=0), kind="stable")[[count // 2, -1, 0]]
    rows = [block.data[index].as_py() for index in dict.fromkeys(chosen.tolist())]
    return [_described(row, sides, features) for row in rows]
