"""Stored examples that are trimmed, and given BOS and EOS, without reading their tokens.

A `Span` says that each example is `[bos] + stored[:size] + [eos]`:

    stored [5, 6, 7]    size  bos  eos
                           3    -    -   [5, 6, 7]
    trimmed(2)             2    -    -   [5, 6]
    with_eos(1)            2    -    1   [5, 6, 1]
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np

from textmix.core.addresses import pointer
from textmix.core.compiled import compiled
from textmix.core.pieces import Copier

_NONE = -1  # In place of a BOS or an EOS.


@compiled
def _copy(
    addresses: np.ndarray,
    stored_type: np.ndarray,
    bos: np.ndarray,
    size: np.ndarray,
    eos: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    out: np.ndarray,
    targets: np.ndarray,
) -> None:
    for piece in range(len(addresses)):
        start = offsets[piece]
        stop = start + counts[piece]
        target = targets[piece]
        if start == stop:
            continue

        if bos[piece] != _NONE:  # From here on, start and stop count stored tokens.
            start -= 1
            stop -= 1
        if start < 0:
            out[target] = bos[piece]
            target += 1
            start = 0
        if stop > size[piece]:
            stop -= 1
            out[target + stop - start] = eos[piece]

        stored = numba.carray(pointer(addresses[piece]), stop, stored_type.dtype)
        first = np.uint64(start)
        place = np.uint64(target)
        for step in range(np.uint64(stop - start)):  # Unsigned indices let the loop vectorize.
            out[place + step] = stored[first + step]


@compiled
def _first_outside(ids: np.ndarray, starts: np.ndarray, counts: np.ndarray, limit: int) -> int:
    """Returns the first of some ranges that has an id below 0, or from a limit on. Else -1."""
    for piece in range(len(starts)):
        start = np.uint64(starts[piece])
        is_outside = False
        for step in range(np.uint64(counts[piece])):
            is_outside |= (ids[start + step] < 0) | (ids[start + step] >= limit)
        if is_outside:
            return piece
    return -1


class IdCheck(NamedTuple):
    """A check of ids as they are copied. `refuse` gets wrong ones, and the start of its message."""

    vocab_size: int
    refuse: Callable[[np.ndarray, str], None]


@dataclasses.dataclass(frozen=True)
class Span:
    """One token feature of some stored examples.

    Attributes:
      store: The `TokenStore` that holds them.
      key: The feature's name in the store.
      places: Which examples they are.
      size: How many of each one's stored tokens are kept.
      bos, eos: The token before them and the token after them, or -1.
      cut: How many tokens each has lost.
      check: What the tokens must pass, if nothing has vouched for them.
    """

    store: Any
    key: str
    places: np.ndarray
    size: np.ndarray
    bos: np.ndarray
    eos: np.ndarray
    cut: np.ndarray
    check: IdCheck | None = None

    @classmethod
    def whole(cls, store: Any, key: str, places: np.ndarray) -> Span:
        none = np.full(len(places), _NONE)
        return cls(store, key, places, store.lengths(key, places), none, none, np.zeros_like(none))

    @classmethod
    def joined(cls, parts: Sequence[tuple[Span, np.ndarray]]) -> Span:
        """Returns some examples of each of some spans, which have one store and no check."""
        first, _ = parts[0]
        rows = np.concatenate([span._table.take(examples, axis=0) for span, examples in parts])
        places, size, bos, eos = np.ascontiguousarray(rows.T)
        return cls(first.store, first.key, places, size, bos, eos, np.zeros_like(size))

    @functools.cached_property
    def _table(self) -> np.ndarray:
        return np.column_stack([self.places, self.size, self.bos, self.eos])

    @property
    def lengths(self) -> np.ndarray:
        return self.size + (self.bos != _NONE) + (self.eos != _NONE)

    def trimmed(self, limits: int | np.ndarray) -> Span:
        """Returns the examples without the tokens past a length."""
        excess = np.maximum(self.lengths - limits, 0)
        if not excess.any():
            return self

        loses_eos = (excess > 0) & (self.eos != _NONE)
        size = self.size - (excess - loses_eos)
        return dataclasses.replace(
            self,
            size=np.maximum(size, 0),
            bos=np.where(size < 0, _NONE, self.bos),
            eos=np.where(loses_eos, _NONE, self.eos),
            cut=self.cut + excess,
        )

    def with_bos(self, token: int, lacking: np.ndarray) -> Span:
        """Starts some examples with a token. They must have got none before."""
        return dataclasses.replace(self, bos=np.where(lacking, token, self.bos))

    def with_eos(self, token: int, lacking: np.ndarray | bool = True) -> Span:
        """Ends some examples with a token. They must have got none before."""
        return dataclasses.replace(self, eos=np.where(lacking, token, self.eos))

    def starts_with(self, token: int) -> np.ndarray:
        is_stored = (self.bos == _NONE) & (self.size > 0)
        is_added = (self.bos == token) | ((self.lengths == 1) & (self.eos == token))
        return is_added | self._stored_is(token, is_stored, np.zeros_like(self.size))

    def ends_with(self, token: int) -> np.ndarray:
        is_stored = (self.eos == _NONE) & (self.size > 0)
        is_added = (self.eos == token) | ((self.lengths == 1) & (self.bos == token))
        return is_added | self._stored_is(token, is_stored, self.lengths - 1)

    def _stored_is(self, token: int, asked: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Says where the token at an offset is this one. It reads none if the store has none."""
        matches = np.zeros(len(asked), bool)
        id_range = self.store.id_range(self.key)
        if id_range is not None and not id_range[0] <= token <= id_range[1]:
            return matches

        examples = np.flatnonzero(asked)
        tokens = np.empty(len(examples), np.int32)
        ones = np.ones_like(examples)
        self.copier(examples)(offsets[examples], ones, tokens, np.arange(len(examples)))
        matches[examples] = tokens == token
        return matches

    def _located_parts(self, examples: np.ndarray, offsets: np.ndarray, counts: np.ndarray) -> Any:
        """Has the store read only the stored tokens of some pieces."""
        starts = offsets - (self.bos[examples] != _NONE)
        sizes = self.size[examples]
        stored = np.clip(starts, 0, sizes), np.clip(starts + counts, 0, sizes)
        return self.store.locate_parts(self.key, self.places[examples], *stored)

    def _located_whole(self, examples: np.ndarray) -> Any:
        is_new = np.ones(len(examples), bool)  # A long example has many pieces.
        places = self.places[examples]
        is_new[1:] = places[1:] != places[:-1]
        located = self.store.locate(self.key, places[is_new])
        return located._replace(addresses=located.addresses[np.cumsum(is_new) - 1])

    def copier(self, examples: np.ndarray, where: Callable[[int], str] = lambda _: "") -> Copier:
        """Returns what finds, checks and copies parts of some examples.

        `where` says how a message about the example at a place starts.
        """
        whole = None if hasattr(self.store, "locate_parts") else self._located_whole(examples)
        shapes = self.bos[examples], self.size[examples], self.eos[examples]

        def copy(
            offsets: np.ndarray, counts: np.ndarray, out: np.ndarray, targets: np.ndarray
        ) -> None:
            located = whole or self._located_parts(examples, offsets, counts)
            stored_type = np.empty(0, located.dtype)  # `located` also keeps the tokens in memory.
            _copy(located.addresses, stored_type, *shapes, offsets, counts, out, targets)

            if self.check is None:
                return
            wrong = _first_outside(out, targets, counts, self.check.vocab_size)
            if wrong >= 0:
                ids = out[targets[wrong] : targets[wrong] + counts[wrong]]
                self.check.refuse(ids, where(int(self.places[examples[wrong]])))

        return copy


Spans = dict[str, Span]
