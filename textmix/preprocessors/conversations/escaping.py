"""Hides the special tokens that messages spell, until the template's own have been told apart."""

import re
from collections.abc import Collection
from typing import Any

from textmix.vocabularies.markers import Restore, pattern_of

_STEM = 6_048_257_193  # Codes are digits, which pass through every filter of a template.


class Escaper:
    """Replaces markers with codes. The start of a marker at a text's end counts too, because
    what the template writes next could complete it.
    """

    def __init__(self, markers: Collection[str]):
        starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
        self._pattern = re.compile(rf"{pattern_of(markers)}|{pattern_of(starts)}(?=\s*\Z)")
        self._whole_marker = re.compile(pattern_of(markers))
        self._last_characters = {start[-1] for start in starts}
        self._longest = max(map(len, markers), default=0)

    def spells_marker(self, text: str) -> bool:
        if self._whole_marker.search(text):
            return True
        text = text.rstrip()
        if text[-1:] not in self._last_characters:
            return False
        return self._pattern.search(text, max(len(text) - self._longest, 0)) is not None

    def _is_suspect(self, value: Any) -> bool:
        if isinstance(value, str):
            return self.spells_marker(value)
        if isinstance(value, dict):
            return any(map(self._is_suspect, value.values())) or any(map(self._is_suspect, value))
        return isinstance(value, list | tuple) and any(map(self._is_suspect, value))

    def __call__(self, value: Any) -> tuple[Any, Restore | None]:
        """Returns JSON data without markers, and what puts them back, if it had any."""
        if not self._is_suspect(value):
            return value, None
        stem = _STEM
        written = repr(value)
        hidden = list[str]()
        while str(stem) in written:
            stem += 1

        def code(marker: re.Match) -> str:
            if marker[0] not in hidden:
                hidden.append(marker[0])
            return f"{stem}{hidden.index(marker[0]):06d}"

        def walk(part: Any) -> Any:
            if isinstance(part, dict):
                return {walk(key): walk(each) for key, each in part.items()}
            if isinstance(part, list | tuple):
                return list(map(walk, part))
            return type(part)(self._pattern.sub(code, part)) if isinstance(part, str) else part

        def restore(text: str) -> str:
            return re.sub(rf"{stem}(\d{{6}})", lambda marker: hidden[int(marker[1])], text)

        return walk(value), restore
