"""Steps: pure functions of a block, and what is known of their results before any is read."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from textmix.core import specs
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError, choices
from textmix.core.lazy import tf
from textmix.core.projection import FieldUse, Projection, paths
from textmix.core.spans import Spans
from textmix.core.streams import Opener

SpanEdit = Callable[[Spans], Spans]


@dataclasses.dataclass(frozen=True)
class PaddingSpec:
    """What padding and packing must know of a feature, beyond its type.

    Attributes:
      pad_id: The value that fills a row.
      strips: Whether `pad_id`s at the end of an example are padding already.
      aligned_with: The feature with which this one has a value for each token.
      bos_id: The vocabulary's BOS, if it has one.
      added_eos: The EOS with which the task ends the feature, if it does.
      may_be_ended: Whether some examples may have their EOS already, as in a file of tokens.
    """

    pad_id: int = 0
    strips: bool = True
    aligned_with: str | None = None
    bos_id: int | None = None
    added_eos: int | None = None
    may_be_ended: bool = False


@dataclasses.dataclass(frozen=True)
class Schema:
    """The element spec of the examples, and the roles of those features that have one."""

    spec: specs.Spec
    roles: Mapping[str, PaddingSpec] = dataclasses.field(default_factory=dict)

    def with_spec(self, spec: specs.Spec) -> Schema:
        return Schema(spec, self.roles)

    def of_stored_ids(self, keys: Iterable[str]) -> Schema:
        """Returns the schema in which some features may be another program's ids, with EOS."""
        return Schema(self.spec, dict.fromkeys(keys, PaddingSpec(may_be_ended=True)))

    def features(self, user: str) -> dict[str, Any]:
        """Returns the spec as a dict, for a step that needs one."""
        if not isinstance(self.spec, Mapping):
            raise TextmixError(
                f"{user} needs examples that are dicts of features, but they are {self.spec}. "
                "Add a step before it that returns a dict, such as {'targets': line}."
            )
        return dict(self.spec)

    def feature(self, key: str, user: str) -> Any:
        if key not in (features := self.features(user)):
            hint = choices(key, features, "features")
            raise TextmixError(f"{user} names {key!r}, which the examples lack. {hint}")
        return features[key]

    def followers(self, key: str) -> list[str]:
        """Returns the features that are aligned with one."""
        return [k for k, role in self.roles.items() if role.aligned_with == key and k in self.spec]


@dataclasses.dataclass(frozen=True)
class Step:
    """A pure function from a block to a block. Steps run on many threads at once.

    Attributes:
      name: What messages call it.
      schema: That of its result.
      run: The function. It treats each example on its own, and never sees an empty block.
      per_example: Whether it loops over the examples, which is slow.
      nondeterminism: Why it may give another result when run again, if it may.
      graph: The same work in TensorFlow alone, for remote workers, if there is such a form.
      python: Whether it runs a user's Python code, and so holds the interpreter lock.
      use: What it does with each field. With None, it reads them all.
      narrowed: Gives the step anew for a demand on its result, if it can spare work.
      on_spans: The same work on stored tokens that are not read, if there is such a form.
    """

    name: str
    schema: Schema
    run: Callable[[Block], Block]
    per_example: bool = False
    nondeterminism: str | None = None
    graph: Callable[[tf.data.Dataset], tf.data.Dataset] | None = None
    python: bool = False
    use: FieldUse | None = None
    narrowed: Callable[[Projection], Step] | None = None
    on_spans: SpanEdit | None = None

    @property
    def may_drop(self) -> bool:
        """Whether a step that follows a task's own may leave out examples."""
        return self.python or self.name.startswith("filter")

    @property
    def span_edit(self) -> SpanEdit | None:
        """What the step does to stored examples, or None if it needs their tokens for that."""
        return self.on_spans or self._renaming()

    def _renaming(self) -> SpanEdit | None:
        """Returns the edit of a step that reads nothing, and hands features on under new names."""
        if self.use is None or self.use.origins is None or self.use.reads or self.may_drop:
            return None
        origins = self.use.origins
        if set(origins) != paths(self.schema.spec):
            return None
        if any(len(new) != 1 or len(old) != 1 for new, old in origins.items()):
            return None
        return lambda features: {
            new: features[old] for (new,), (old,) in origins.items() if old in features
        }


@dataclasses.dataclass(frozen=True)
class StreamTransform:
    """A change to a whole stream, such as packing. `wrap` also gets the stream's share."""

    name: str
    schema: Schema
    wrap: Callable[[Opener, float], Opener]


Transform = Step | StreamTransform


def span_edits(transforms: Sequence[Transform]) -> list[SpanEdit] | None:
    """Returns the same work on stored examples, or None if some of it needs their tokens."""
    edits = []
    for transform in transforms:
        edit = transform.span_edit if isinstance(transform, Step) else None
        if edit is None:
            return None
        edits.append(edit)
    return edits


def describe(error: BaseException) -> str:
    """Returns an error's message, without TensorFlow's account of the graph."""
    if isinstance(error, TextmixError):
        return str(error)
    if "tensorflow" not in sys.modules or not isinstance(error, tf.errors.OpError):
        return f"{type(error).__name__}: {error}"
    message = error.message.split("\n\t [[")[0]
    if "TextmixError: " in message:
        return message.split("TextmixError: ", 1)[1].split("\nTraceback")[0]
    if "assertion failed: [" in message:
        return message.split("assertion failed: [", 1)[1].removesuffix("]")
    if message.startswith("Graph execution error"):
        return message.rsplit("\n\n", 1)[-1]
    return message.rsplit("}} ", 1)[-1].split(" [Op:")[0]


def select(schema: Schema, keys: Sequence[str]) -> Step:
    """Returns the step that keeps only these features."""
    return Step(
        "select",
        schema.with_spec({key: schema.spec[key] for key in keys}),
        lambda block: block.with_features({key: block[key] for key in keys}),
        graph=lambda dataset: dataset.map(lambda example: {key: example[key] for key in keys}),
        use=FieldUse(),
        on_spans=lambda features: {key: features[key] for key in keys if key in features},
    )


def relabel(name: str, schema: Schema) -> Step:
    """Returns the step that changes what the schema says of the features, and none of them."""
    return Step(name, schema, lambda block: block, on_spans=dict)
