"""SentencePiece's two ways to cut one normalized word into pieces.

Both fill, for each place in the word where a piece ends, `links[place]` with the place where
that piece starts and with its id, which is -1 for an unknown character.
"""

import heapq

import numpy as np

from textmix.core.compiled import compiled
from textmix.vocabularies.sentencepiece.normalizer import character_length
from textmix.vocabularies.sentencepiece.trie import ROOT, child, longest_prefix

RESET_SCORE = 100_000.0  # Past this, sentencepiece takes its running score back to zero.


@compiled
def best_path(
    word: np.ndarray,
    score: np.float32,
    trie: np.ndarray,
    scores: np.ndarray,
    links: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Finds a unigram model's best pieces, with sentencepiece's float32 sums in its order.

    `score` is that of the text before the word: it settles how near-ties round. The last of
    `scores` is that of an unknown character. `totals[place]` gets the best and the second best
    score of arriving there.
    """
    size = len(word)
    for place in range(size + 1):
        totals[place, 0] = totals[place, 1] = -np.inf
    totals[0, 0] = score
    start = reached = 0
    while start < size:
        here = totals[start, 0]
        if abs(here) > RESET_SCORE:
            for place in range(start, reached + 1):
                totals[place, 0] -= here
            here = np.float32(0)
        next_start = min(start + character_length(word[start]), size)
        node = ROOT
        end = start
        while end < size and (node >= 0 or end < next_start):
            node = child(trie, node, word[end]) if node >= 0 else -1
            end += 1
            piece = trie[node, 1] if node >= 0 else -1
            if piece < 0 and end != next_start:
                continue
            total = scores[piece] + here
            totals[end, 1] = max(totals[end, 1], min(total, totals[end, 0]))
            if total > totals[end, 0]:
                totals[end, 0] = total
                links[end, 0] = start
                links[end, 1] = piece
            reached = max(reached, end)
        start = next_start


@compiled
def _find(trie: np.ndarray, word: np.ndarray, start: int, stop: int) -> int:
    node = np.int64(ROOT)
    for at in range(start, stop):
        node = child(trie, node, word[at])
        if node < 0:
            return -1
    return trie[node, 1]


@compiled
def merge_pairs(
    word: np.ndarray, trie: np.ndarray, user_trie: np.ndarray, scores: np.ndarray, links: np.ndarray
) -> None:
    """Finds a BPE model's pieces: joins the best pair of neighbours, leftmost first, till done."""
    size = len(word)
    ends = np.zeros(size + 1, np.int64)  # Of the piece that starts here and may still be joined.
    start = 0
    while start < size:
        fixed = longest_prefix(user_trie, word, start, size)
        end = min(start + (fixed if fixed else character_length(word[start])), size)
        ends[start] = 0 if fixed else end
        links[end, 0] = start
        links[end, 1] = _find(trie, word, start, end)
        start = end
    agenda = [(0.0, 0, 0) for _ in range(0)]
    # The pieces that start in this range have a new right neighbour.
    first = 0
    last = size
    while True:
        while first < last:
            middle = ends[first]
            if middle and ends[middle]:
                piece = _find(trie, word, first, ends[middle])
                if piece >= 0:
                    heapq.heappush(agenda, (-np.float64(scores[piece]), first, ends[middle]))
            first = middle if middle else first + 1
        if not agenda:
            return
        _, start, end = heapq.heappop(agenda)
        middle = ends[start]
        if middle and ends[middle] == end:  # Otherwise one of the two has been joined since.
            ends[start] = end
            ends[middle] = 0
            links[end, 0] = start
            links[end, 1] = _find(trie, word, start, end)
            first = links[start, 0] if start else start
            last = start + 1
