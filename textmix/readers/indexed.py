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
from textmix.core.projection import paths
from textmix.core.spans import Span, Spans
from textmix.core.steps import Schema, Step, Transform
from textmix.readers.exclusions import Exclusions
from textmix.readers.plans import Plan
from textmix.readers.reader import Fit, Reader
from textmix.readers.stores import TokenStore

Edit = Callable[[Spans], Spans]


@dataclasses.dataclass(frozen=True)
class Index:
    """How to read a task by its lengths.

    Attributes:
      places: Gives blocks whose `PLACE`s are those of the task's examples, in order.
      store: Holds the tokens.
      keys: The features to take from the store.
      edits: What the task's steps do to them.
      names_documents: Whether the pieces need their `DOCUMENT`.
    """

    places: Plan
    store: TokenStore
    keys: Sequence[str]
    edits: Sequence[Edit]
    names_documents: bool


def _is_tokens(spec: specs.Spec) -> bool:
    return specs.is_dense(spec) and spec.rank == 1 and spec.dtype == dtypes.int32


def holds_only_tokens(schema: Schema) -> bool:
    return isinstance(schema.spec, Mapping) and all(map(_is_tokens, schema.spec.values()))


def token_keys(schema: Schema) -> list[str]:
    return [key for key, spec in schema.spec.items() if _is_tokens(spec)]


def renaming(step: Step) -> Edit | None:
    """Returns what a step does if it reads nothing, and only hands features on under new names."""
    if step.use is None or step.use.origins is None or step.use.reads or step.may_drop:
        return None
    origins = step.use.origins
    if set(origins) != paths(step.schema.spec):
        return None
    if any(len(new) != 1 or len(old) != 1 for new, old in origins.items()):
        return None
    return lambda features: {
        new: features[old] for (new,), (old,) in origins.items() if old in features
    }


def edits_of(transforms: Sequence[Transform]) -> list[Edit] | None:
    """Returns the same work on spans, or None if some of it needs the tokens."""
    edits = []
    for transform in transforms:
        edit = isinstance(transform, Step) and (transform.on_spans or renaming(transform))
        if not edit:
            return None
        edits.append(edit)
    return edits


@dataclasses.dataclass(frozen=True)
class StoredExamples:
    features: Spans

    def copier(self, key: str, indices: np.ndarray) -> pieces.Copier:
        return self.features[key].copier(indices)


class IndexedReader(Reader):
    """Serves a task that has an `Index`.

    Args:
      make_index: Gives the task's index for this lane.
      edits: What a mixture and a converter do to its examples before rows take them.
      fit, excluded: As for `Reader`.
    """

    def __init__(
        self,
        make_index: Callable[[], Index],
        edits: Sequence[Edit],
        fit: Fit,
        excluded: Exclusions | None = None,
    ):
        super().__init__(fit, excluded)
        self._make_index = functools.cache(make_index)
        self._edits = edits

    @property
    def plan(self) -> Plan:
        return self._make_index().places

    def _measure(
        self, block: Block, table: np.ndarray
    ) -> tuple[StoredExamples, dict[str, np.ndarray]]:
        index = self._make_index()
        store = index.store
        places = np.ascontiguousarray(block.meta[:, PLACE])
        features = {key: Span.whole(store, key, places) for key in index.keys}
        for edit in (*index.edits, *self._edits):
            features = edit(features)

        if index.names_documents:
            table[:, pieces.DOCUMENT] = store.id_hashes(places)
        table[:, pieces.NOTES + Count.READ] = 1
        table[:, pieces.NOTES + Count.TOKENS_CUT] = sum(span.cut for span in features.values())
        lengths = {key: span.lengths for key, span in features.items()}
        return StoredExamples(features), lengths
