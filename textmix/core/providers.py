"""What tasks and mixtures have in common, and the tables in which their names are kept."""

from __future__ import annotations

import abc
import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from textmix.core.errors import TextmixError, choices
from textmix.core.functions import is_defined_in
from textmix.core.lazy import tf

TASKS: dict[str, DatasetProviderBase] = {}
MIXTURES: dict[str, DatasetProviderBase] = {}
_NAME_PART = re.compile(r"[\w.#+=@-]+")


@dataclasses.dataclass(frozen=True)
class SourceInfo:
    """Where a task or mixture was defined."""

    file_path: str | None = None
    line_number: int | None = None
    class_name: str | None = None


class DatasetProviderBase(abc.ABC):
    """Anything that the registries can hold."""

    name: str

    @property
    @abc.abstractmethod
    def output_features(self) -> Mapping[str, Any]:
        """The features that each example has."""

    @property
    @abc.abstractmethod
    def splits(self) -> Sequence[str]:
        """The names of the splits."""

    @abc.abstractmethod
    def get_dataset(self, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        """Returns the examples. The arguments are those of `Task.get_dataset`."""

    @abc.abstractmethod
    def num_input_examples(self, split: str) -> int | None:
        """Returns the number of raw examples in a split."""


def check_name(name: object, kind: str) -> None:
    """Refuses a task's name that could not be a folder of a cache, where `:` starts a subfolder.

    A mixture names no file, so any printable text will do.
    """
    if kind == "mixture":
        if not isinstance(name, str) or not name.strip() or not name.isprintable():
            raise TextmixError(f"{name!r} cannot name a mixture. Use one line of printable text.")
        return

    parts = name.split(":") if isinstance(name, str) else [""]
    if not all(_NAME_PART.fullmatch(p) and p.strip(".") and len(p.encode()) < 256 for p in parts):
        raise TextmixError(
            f"{name!r} cannot name a {kind}. Use letters, digits and _ . - # + = @, in parts of "
            "at most 255 bytes with ':' between them. No part may be only dots."
        )


def find(name: DatasetProviderBase | str) -> DatasetProviderBase:
    """Returns the registered task or mixture with a name. A provider stands for itself."""
    if isinstance(name, DatasetProviderBase):
        return name
    if not isinstance(name, str):
        raise TextmixError(f"Expected a Task, a Mixture or a name, not {name!r}.")
    if name in TASKS or name in MIXTURES:
        return TASKS[name] if name in TASKS else MIXTURES[name]
    hint = choices(name, [*TASKS, *MIXTURES], "registered names")
    raise TextmixError(
        f"No task or mixture is named {name!r}. {hint} Import the module that registers it."
    )


def check_split(provider: DatasetProviderBase, split: str) -> None:
    if split not in provider.splits:
        hint = choices(split, provider.splits, "splits")
        raise TextmixError(f"{provider.name!r} has no split {split!r}. {hint}")


def is_overridden(provider: object, method: str) -> bool:
    return not is_defined_in(getattr(provider, method), "textmix.registry")
