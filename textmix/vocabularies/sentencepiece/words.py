"""Encodes a block with a SentencePiece model, working on each distinct word only once.

The ids are exactly sentencepiece's. A word starts at each "▁" that follows another character,
unless one of the model's pieces has that character before a "▁", as Gemma 3's `>▁</` has. No piece
then reaches across two words, so under BPE a word's pieces depend on the word alone.

A unigram model sums float32 scores along the whole text,
so rounding breaks a near-tie inside a word according to what came before it. The same running
score is therefore kept here, and a word's pieces are used again only where rounding cannot
change them (see `_reuse_limit`). Elsewhere the word is cut again, from the true running score.

Nothing is remembered from one block to the next.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core.compiled import compiled
from textmix.vocabularies import arrays
from textmix.vocabularies.sentencepiece import model_proto
from textmix.vocabularies.sentencepiece.normalizer import Normalizer, is_mark
from textmix.vocabularies.sentencepiece.segmentation import RESET_SCORE, best_path, merge_pairs
from textmix.vocabularies.sentencepiece.trie import build_trie

Encoder = Callable[[pa.LargeStringArray], pa.LargeListArray]

# Where a word's bytes, ids and pieces' scores are, and up to which running score they hold.
_MEMO = np.dtype(
    [(name, np.int64) for name in ("start", "first_id", "first_score")]
    + [(name, np.int32) for name in ("length", "num_ids", "num_scores")]
    + [("limit", np.float32)]
)
_MEMO_ROWS = 1 << 15
_MAX_NESTED_USER_PIECES = 64  # sentencepiece looks at no more matches than this at one place.
_UNKNOWN_PENALTY = np.float32(10)


def word_encoder(serialized: bytes, reference: Encoder) -> Encoder | None:
    """Returns a faster equal of `reference`, the model in sentencepiece, if the model has one."""
    model = model_proto.Model.FromString(serialized)
    pieces = [(piece.piece, piece.score, piece.type) for piece in model.pieces]
    usable = (model_proto.NORMAL, model_proto.USER_DEFINED)
    ids = {text: index for index, (text, _, kind) in enumerate(pieces) if kind in usable}
    user_ids = {text: ids[text] for text, _, kind in pieces if kind == model_proto.USER_DEFINED}
    if not _splits_into_words(model, pieces, ids) or _nests_deeply(user_ids):
        return None
    trie = build_trie(ids)
    user_trie = build_trie(user_ids)
    if trie is None or user_trie is None:
        return None
    is_bpe = model.trainer_spec.model_type == model_proto.BPE
    normalize = Normalizer(model.normalizer_spec, list(user_ids), user_trie)
    scores = _scores(pieces, is_bpe)
    largest_score = float(np.abs(scores).max())
    unknown = next((i for i, (*_, kind) in enumerate(pieces) if kind == model_proto.UNKNOWN), -1)
    spelling = sorted((text, i) for i, (text, _, k) in enumerate(pieces) if k == model_proto.BYTE)
    byte_ids = np.array([index for _, index in spelling], np.int32)
    joiners = _joiners(ids)

    def encode(texts: pa.LargeStringArray) -> pa.LargeListArray:
        data, bounds = arrays.bytes_of(texts)
        data.flags.writeable = False  # Or each kind of array would be compiled for.
        data, bounds = normalize(data, bounds)
        tables = trie, user_trie, scores, byte_ids, joiners
        return arrays.id_lists(*_encode(data, bounds, *tables, unknown, largest_score, is_bpe))

    # Another release of sentencepiece, or its build for another processor, may round otherwise.
    probe = _probe(list(ids))
    return encode if encode(probe).equals(reference(probe)) else None


def _splits_into_words(model: Any, pieces: list[tuple], ids: dict[bytes, int]) -> bool:
    kinds = {kind for _, _, kind in pieces}
    model_type = model.trainer_spec.model_type
    try:
        b"\0".join(ids).decode()
    except UnicodeDecodeError:
        return False
    return (
        model_type in (model_proto.UNIGRAM, model_proto.BPE)
        and not (model_type == model_proto.BPE and model_proto.UNUSED in kinds)
        and model_proto.NORMAL in kinds
        and all(abs(score) < 1e30 for _, score, _ in pieces)  # So that no sum overflows.
        and not any(b"\0" in piece for piece in ids)
        and model.normalizer_spec.escape_whitespaces
        and not model.trainer_spec.treat_whitespace_as_suffix
    )


def _joiners(ids: dict[bytes, int]) -> np.ndarray:
    """Says for each byte whether some piece has it before a "▁" that would start a word."""
    is_joiner = np.zeros(256, np.bool_)
    for match in re.finditer("▁(?<=[^\0▁]▁)", spelled := b"\0".join(ids).decode()):
        is_joiner[spelled[match.start() - 1].encode()[-1]] = True
    return is_joiner


def _nests_deeply(user_ids: dict[bytes, int]) -> bool:
    prefixes: list[bytes] = []
    for piece in sorted(user_ids):
        prefixes = [*filter(piece.startswith, prefixes), piece]
        if len(prefixes) > _MAX_NESTED_USER_PIECES:
            return True
    return False


def _scores(pieces: list[tuple], is_bpe: bool) -> np.ndarray:
    """Returns the score that sentencepiece gives each piece, then an unknown character."""
    if is_bpe:  # Only their order counts, in which -0.0 is below 0.0.
        return np.array([-1e-30 if str(s) == "-0.0" else s for _, s, _ in pieces], np.float32)
    lowest = min(score for _, score, kind in pieces if kind == model_proto.NORMAL)
    scores = [
        0.1 * (len(text) - 1) if kind == model_proto.USER_DEFINED else score
        for text, score, kind in pieces
    ]
    return np.array([*scores, np.float32(lowest) - _UNKNOWN_PENALTY], np.float32)


def _probe(pieces: list[bytes]) -> pa.LargeStringArray:
    """Returns texts with many ties and odd characters, one of them past `RESET_SCORE`."""
    sample = [piece.decode() for piece in pieces[:: len(pieces) // 200 + 1] + pieces[-3:]]
    runs = " ".join(character * count for character in ".-0a" for count in range(2, 12))
    odd = " ﬁ e\u0301\u00a0▁ ▁x\t\n\u200b 🤗🤗 ㍿  ¨ "
    texts = ["", " ", odd, " ".join(sample), "".join(sample), f"{runs} {'🤗' * 500} " * 12]
    return pa.array(texts, pa.large_string())


@compiled
def _reuse_limit(size: int, margin: float, score: float, largest_score: float) -> float:
    """Returns the size of running score below which a word's best pieces stay the best.

    A path through the word has at most `size` pieces, which move the score by at most `span`,
    and each addition is off by at most 2**-24 of its sum. Two paths' difference is thus off by
    less than size * 2**-23 * (|score| + span), once where `margin` was measured and once where
    the pieces are used again. The margin must exceed both together; twice that is asked for.
    """
    span = size * largest_score
    before_reset = RESET_SCORE - 2 * span
    if abs(score) >= before_reset:
        return -1.0
    return min(margin * 2.0**22 / size - abs(score) - 2 * span, before_reset)


@compiled
def _next_word(data: np.ndarray, start: int, stop: int, joiners: np.ndarray) -> tuple[int, int]:
    """Returns where the word that starts here ends, and a hash of it."""
    end = start
    while end + 3 <= stop and is_mark(data, end):
        end += 3
    code = end - start
    while end < stop:
        byte = data[end]
        if byte == 0xE2 and end + 3 <= stop and is_mark(data, end):
            if not joiners[data[end - 1]]:
                break
            while end + 3 <= stop and is_mark(data, end):
                end += 3
            continue
        code = (code * 257 + byte) & 0x7FFFFFFF
        end += 1
    return end, code * 0x9E3779B1 >> 24


@compiled
def _encode(
    data: np.ndarray,
    bounds: np.ndarray,
    trie: np.ndarray,
    user_trie: np.ndarray,
    scores: np.ndarray,
    byte_ids: np.ndarray,
    joiners: np.ndarray,
    unknown: int,
    largest_score: float,
    is_bpe: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids of normalized texts, and their bounds."""
    longest = 0
    for text in range(len(bounds) - 1):
        longest = max(longest, bounds[text + 1] - bounds[text])
    links = np.empty((longest + 1, 2), np.int32)
    totals = np.empty((longest + 1, 2), np.float32)
    ends = np.empty(longest + 1, np.int32)
    out = np.empty(len(data), np.int32)
    out_bounds = np.zeros(len(bounds), np.int64)
    kept_scores = np.empty(len(data), np.float32)
    # A word takes its row from any other with the same hash, which bounds time and memory.
    rows = 256
    while rows < min(len(data) // 16, _MEMO_ROWS):
        rows *= 2
    memo = np.zeros(rows, _MEMO)
    count = kept = 0
    for text in range(len(bounds) - 1):
        end = bounds[text]
        stop = bounds[text + 1]
        score = np.float32(0)
        while end < stop:
            start = end
            end, code = _next_word(data, start, stop, joiners)
            size = end - start
            seen = memo[code & (rows - 1)]
            known = seen.length == size and abs(score) < seen.limit
            for index in range(size if known else 0):
                known &= data[seen.start + index] == data[start + index]
            if known:
                for index in range(seen.num_ids):
                    out[count + index] = out[seen.first_id + index]
                count += seen.num_ids
                for index in range(seen.num_scores):
                    score += kept_scores[seen.first_score + index]
                continue

            if is_bpe:
                merge_pairs(data[start:end], trie, user_trie, scores, links)
            else:
                best_path(data[start:end], score, trie, scores, links, totals)
            place = size
            steps = 0
            while place:
                ends[steps] = place
                steps += 1
                place = links[place, 0]
            seen.start = start
            seen.length = size
            seen.first_id = count
            seen.first_score = kept
            margin = np.inf
            for step in range(steps - 1, -1, -1):
                place = ends[step]
                piece = links[place, 1]
                if piece >= 0:
                    out[count] = piece
                    count += 1
                elif len(byte_ids):
                    for index in range(start + links[place, 0], start + place):
                        out[count] = byte_ids[data[index]]
                        count += 1
                elif count == out_bounds[text] or out[count - 1] != unknown:  # One for a run.
                    out[count] = unknown
                    count += 1
                if not is_bpe:
                    kept_scores[kept] = scores[piece]
                    kept += 1
                    margin = min(margin, np.float64(totals[place, 0]) - totals[place, 1])
            seen.num_ids = count - seen.first_id
            seen.num_scores = kept - seen.first_score
            if links[ends[steps - 1], 1] < 0:  # An unknown start may join the word before.
                seen.limit = -1
            elif is_bpe:
                seen.limit = np.inf
            else:
                seen.limit = _reuse_limit(size, margin, score, largest_score)
            if not is_bpe:
                score = totals[size, 0]
        out_bounds[text + 1] = count
    return out[:count].copy(), out_bounds
