"""Checks that stored numbers are ids of a vocabulary."""

import numpy as np

from textmix.core.errors import TextmixError

NO_LABEL = -100  # In the labels of transformers' models, a token that carries no loss.

_FEWEST_TELLING_IDS = 64
_FEWEST_DISTINCT_IDS = 16
_LARGEST_VOCABULARY = 1 << 24  # A size above it only says that any id will do.
_LARGEST_HIGH_HALF = 15  # That of an id of 32 bits, in a vocabulary of a million.


def check_ids(ids: np.ndarray, holder: str, vocab_size: int) -> None:
    """Refuses a number that is no id of the vocabulary. `holder` names the file, or the feature."""
    if ids.dtype.kind == "f" and len(fractions := ids[ids != np.trunc(ids)]):
        raise TextmixError(f"{holder} holds {fractions[0]}, which is no token id. Mend the record.")
    if not ids.size or (ids.min() >= 0 and ids.max() < vocab_size):
        return
    wrong_id = ids[(ids < 0) | (ids >= vocab_size)][0]
    remedy = "Check the file's dtype, and that the Feature has the vocabulary that wrote it."
    if wrong_id == NO_LABEL:
        remedy = (
            "That marks a label with no loss. Read `input_ids` and `labels` with add_token_task or "
            "preprocessors.pretokenized. For values that are no tokens, use a ContinuousFeature."
        )
    raise TextmixError(
        f"{holder} holds the id {wrong_id}, but the vocabulary's ids are 0 to {vocab_size - 1}. "
        f"{remedy}"
    )


def check_type(dtype: np.dtype, holder: str, vocab_size: int) -> None:
    """Refuses a type too narrow for the vocabulary. Its larger ids have wrapped to valid ones."""
    largest = int(np.iinfo(dtype).max)
    if largest < vocab_size - 1 < _LARGEST_VOCABULARY:
        raise TextmixError(
            f"{holder} is read as {dtype.name}, which ends at {largest}, but the vocabulary has "
            f"{vocab_size} ids. Either it was written with a wider dtype, which you must pass, or "
            "with another vocabulary, or its larger ids are lost and it must be tokenized again. "
            f"If it truly has no larger id, use PassThroughVocabulary({largest + 1}, eos_id=...)."
        )


def common_length(lengths: np.ndarray) -> int | None:
    """Returns the length that several examples all have, which makes them rows. Else None."""
    return int(lengths[0]) if len(lengths) > 1 and (lengths == lengths[0]).all() else None


def check_width(first_ids: np.ndarray, path: str) -> None:
    """Refuses a raw file whose ids are wider than their stated type, so that each is cut in parts.

    The id 5000 as int32 reads as 5000 and 0 as uint16. Both are ids, so `check_ids` cannot tell.
    """
    if len(first_ids) < _FEWEST_TELLING_IDS:
        return
    low_halves = first_ids[0::2]
    high_halves = first_ids[1::2]
    largest_high_half = _LARGEST_HIGH_HALF if first_ids.itemsize == 2 else 0
    are_high_halves = high_halves.max() <= largest_high_half and high_halves.min() == 0
    if are_high_halves and len(np.unique(low_halves)) >= _FEWEST_DISTINCT_IDS:
        raise TextmixError(
            f"Every other id of {path} is 0 or close to it, so its ids are wider than "
            f"{first_ids.dtype}. Pass the dtype that it was written with, or save it as .npy."
        )
