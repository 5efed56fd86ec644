"""What the sources over files share: their patterns, and what they do with bad records."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from absl import logging

from textmix.core import files
from textmix.core.errors import TextmixError
from textmix.sources.base import ChunkedSource

OnError = Literal["raise", "skip"]
MAX_SKIPPED_SHARE = 0.1


def check_splits(by_split: Any) -> None:
    if not isinstance(by_split, Mapping) or not by_split:
        raise TextmixError(
            f"Expected a dict of splits, such as {{'train': 'data/train*'}}, not {by_split!r}."
        )


def as_patterns(split: str, patterns: Any) -> list[str]:
    single = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    given = [patterns] if single else list(patterns)
    if isinstance(patterns, Mapping) or not all(isinstance(p, str | os.PathLike) for p in given):
        raise TextmixError(
            f"Split {split!r} needs a path, a pattern or a list of them, not {patterns!r}."
        )
    return files.as_patterns(given)


class BadRecords:
    """Raises for a bad record, or lets it be skipped and logs the first one."""

    def __init__(
        self,
        on_error: OnError = "raise",
        max_share: float = MAX_SKIPPED_SHARE,
        can_skip: bool = True,
    ):
        if on_error not in ("raise", "skip"):
            raise TextmixError(f"on_error must be 'raise' or 'skip', not {on_error!r}.")
        if not isinstance(max_share, int | float) or not 0 <= max_share <= 1:
            raise TextmixError(f"max_skipped_share must be from 0 to 1, not {max_share!r}.")
        self.skips = on_error == "skip"
        self.max_share = max_share
        self._logged = False
        self._hint = ' Or pass on_error="skip" to count and skip such records.' * can_skip

    def handle(self, faults: Mapping[int, str], locate: Callable[[int], str]) -> int:
        """Takes what is wrong with each bad record, by position. Returns how many to skip."""
        if faults and not (self.skips and self._logged):
            first = min(faults)
            message = f"{locate(first)}: {faults[first]}"
            if not self.skips:
                raise TextmixError(message + self._hint)
            self._logged = True
            logging.warning("Skipping bad records. The first is %s", message)
        return len(faults)


class PatternSource(ChunkedSource):
    """A source whose splits are the files that match patterns."""

    def __init__(
        self,
        split_to_filepattern: Mapping[str, files.Patterns],
        num_input_examples: Mapping[str, int] | None,
        caching_permitted: bool,
        performs_internal_shuffling: bool = False,
    ):
        check_splits(split_to_filepattern)
        self._patterns = {
            str(split): as_patterns(split, patterns)
            for split, patterns in split_to_filepattern.items()
        }
        super().__init__(
            self._patterns, num_input_examples, caching_permitted, performs_internal_shuffling
        )

    def _files(self, split: str) -> list[files.File]:
        return files.require(self._patterns[split])

    def list_shards(self, split: str) -> Sequence[str]:
        self._check_split(split)
        return [file.path for file in self._files(split)]
