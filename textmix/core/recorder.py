"""The recorder: a stand-in for a dataset, which collects the block steps applied to it."""

from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from textmix.core.functions import unwrapped
from textmix.core.steps import Schema, Transform

F = TypeVar("F", bound=Callable[..., Any])
# Gives the plan of a split's first examples, in small blocks, through some further steps.
Sampler = Callable[[Sequence[Transform]], Any]


class NeedsData(BaseException):
    """Raised when a function does to a `Recorder` what only a real dataset can do.

    It is no `Exception`, so that the function's own handlers let it pass.
    """


class Recorder:
    """The steps so far, the schema of the examples after them, and a sample of those before."""

    def __init__(
        self, schema: Schema, transforms: Sequence[Transform] = (), sampler: Sampler | None = None
    ):
        self.schema = schema
        self.transforms = tuple(transforms)
        self.sampler = sampler

    def then(self, *transforms: Transform) -> Self:
        return type(self)(transforms[-1].schema, (*self.transforms, *transforms), self.sampler)


def gives_steps(preprocessor: F) -> F:
    """Marks a function that only calls `extend` on its dataset, and so needs no TensorFlow."""
    # The mark names its function, because `functools.wraps` copies it to users' wrappers.
    preprocessor.textmix_gives_steps = preprocessor  # type: ignore[attr-defined]
    return preprocessor


def is_marked(preprocessor: Callable[..., Any]) -> bool:
    """Returns whether a function, within any partials, has the mark of `gives_steps`."""
    function = unwrapped(preprocessor)
    return getattr(function, "textmix_gives_steps", None) is function
