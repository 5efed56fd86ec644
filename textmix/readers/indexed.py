"""The indexed reader knows lengths without touching tokens, and copies them only on request.

It serves stored tokens whose later steps only rename, trim, or add BOS and EOS. It gives the same
examples, numbers and bookmarks as the streamed reader would.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from textmix.core import dtypes, pieces, specs
from textmix.core.blocks import PLACE, Block, Count
from textmix.core.spans import Span, Spans
from textmix.core.steps import Schema, SpanEdit
from textmix.readers.caps import Passes
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.readers.reader import Fit, Reader
from textmix.readers.stores import TokenStore


def _is_tokens(spec: specs.Spec) -> bool:
    return specs.is_dense(spec) and spec.rank == 1 and spec.dtype == dtypes.int32


def holds_only_tokens(schema: Schema) -> bool:
    return isinstance(schema.spec, Mapping) and all(map(_is_tokens, schema.spec.values()))


@dataclasses.dataclass(frozen=True)
class StoredExamples:
    """`where` says how a message about the example at a place starts."""

    features: Spans
    where: Callable[[int], str]

    def copier(self, key: str, indices: np.ndarray) -> pieces.Copier:
        return self.features[key].copier(indices, self.where)


class IndexedReader(Reader):
    """Serves a task by the places of its stored examples.

    Args:
      open_places: Gives the plan whose blocks have those `PLACE`s, and the store of their tokens.
      edits: What the task's steps, a mixture and a converter do to the examples.
      names_documents: Whether the pieces need their `DOCUMENT`.
      fit, excluded, partial_passes: As for `Reader`.
    """

    def __init__(
        self,
        open_places: Callable[[], tuple[Plan, TokenStore]],
        edits: Sequence[SpanEdit],
        names_documents: bool,
        fit: Fit,
        excluded: Exclusions | None = None,
        partial_passes: Passes | None = None,
    ):
        super().__init__(fit, excluded, partial_passes)
        self._open_places = functools.cache(open_places)
        self._edits = edits
        self._names_documents = names_documents

    @property
    def plan(self) -> Plan:
        plan, _ = self._open_places()
        return plan

    def _measure(
        self, block: Block, table: np.ndarray
    ) -> tuple[StoredExamples, dict[str, np.ndarray]]:
        _, store = self._open_places()
        places = np.ascontiguousarray(block.meta[:, PLACE])
        features = {key: Span.whole(store, key, places) for key in store.keys}
        for edit in self._edits:
            features = edit(features)

        if self._names_documents:
            table[:, pieces.DOCUMENT] = store.id_hashes(places)
        table[:, pieces.NOTES + Count.READ] = 1
        table[:, pieces.NOTES + Count.TOKENS_CUT] = sum(span.cut for span in features.values())
        lengths = {key: span.lengths for key, span in features.items()}
        return StoredExamples(features, self.plan.where), lengths
