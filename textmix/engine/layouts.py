"""What a row looks like: which features are laid out in it, and how long each is."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

from textmix.core import dtypes, specs, trimming
from textmix.core.errors import TextmixError
from textmix.core.steps import PaddingSpec, Schema
from textmix.readers.reader import Fit
from textmix.schedule.options import Packing


def filler(spec: specs.TensorSpec, role: PaddingSpec | None) -> bytes | int:
    """Returns the value that pads a feature."""
    if spec.dtype == dtypes.string:
        return b""
    return role.pad_id if role and spec.dtype.is_integer else 0


@dataclasses.dataclass(frozen=True)
class RowLayout:
    """How examples become rows.

    Attributes:
      examples: The schema of the examples.
      room: The length of each feature that has one, apart from aligned features.
      packing: None gives each example a row of its own.
      lays_out: Whether those features are padded to their lengths, and get `_segment_ids` and
        `_positions`. An aligned feature is padded with the one it follows, and gets neither.
        All other features are handed on as they are.
    """

    examples: Schema
    room: Mapping[str, int] = dataclasses.field(default_factory=dict)
    packing: Packing | None = None
    lays_out: bool = False

    def __post_init__(self) -> None:
        for key, length in self.room.items():
            if self.packing and length % self.packing.align:
                raise TextmixError(
                    f"The length of {key!r} is {length}, which is no multiple of "
                    f"align={self.packing.align}."
                )

    def keys_of(self, leader: str) -> list[str]:
        return [leader, *self.examples.followers(leader)]

    @functools.cached_property
    def handed_on(self) -> list[str]:
        laid_out = [key for leader in self.room for key in self.keys_of(leader)]
        return [key for key in self.examples.spec if key not in laid_out]

    @functools.cached_property
    def schema(self) -> Schema:
        """That of the rows."""
        if not self.lays_out:
            return self.examples

        spec = dict(self.examples.spec)
        roles = dict(self.examples.roles)
        for leader, length in self.room.items():
            for key in self.keys_of(leader):
                example = trimming.sequence_spec(self.examples, key, "Packing")
                if not specs.is_dense(example) or None in example.shape[1:]:
                    raise TextmixError(
                        f"To pack {key!r}, its dimensions after the first must be fixed, but it "
                        f"is {example}. Use tf.ensure_shape in the step that makes it."
                    )
                spec[key] = specs.dense([length, *example.shape[1:]], example.dtype)

        for leader, length in self.room.items():
            for name in (f"{leader}_segment_ids", f"{leader}_positions"):
                if name in self.room:
                    raise TextmixError(f"Cannot pack {name!r}: the examples are packed already.")
                spec[name] = specs.dense([length], dtypes.int32)
                roles[name] = PaddingSpec(0, False)
        return Schema(spec, roles)

    def fit(self, counted: Sequence[str] = (), drops_lossless: bool = False) -> Fit:
        """Returns what a reader must know of the rows.

        Args:
          counted: The features whose tokens count, if no feature has a length.
          drops_lossless: Whether to drop an example that cutting has left without loss.
        """
        return Fit(
            room=dict(self.room),
            counted=list(self.room or counted),
            overflow=self.packing.overflow if self.packing else None,
            drops_empty=self.packing is not None,
            drops_lossless=drops_lossless and self.lays_out,
        )
