"""Reads other layouts of JSON as if the file held an object a line.

Those are one array of objects, indented objects, and a list of messages a line.
"""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np

from textmix import files
from textmix.core.compiled import compiled
from textmix.core.errors import TextmixError
from textmix.files.storage import MAX_RECORD_BYTES, SAMPLE_BYTES
from textmix.formats import lines
from textmix.readers.chunks import Location

_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*((\[\s*)?\{|\]\s*$)")
_MAY_LIST_MESSAGES = re.compile(
    rb'(\xef\xbb\xbf)?\s*\[ *\{( *"(content|value)"|[^\n]*"(role|from)") *:'
)
_LIST_START = re.compile(rb"\s*\[")
_LIST_LINE = re.compile(rb"(?m)^[ \t]*(\[[ \t]*(?:\{.*)?\])[ \t\r]*$")
_HEAD_BYTES = 500  # All that is sure to be at hand, with or without a byte order mark.
# The first line stops inside an object, and the second goes on with it.
_INDENTED = re.compile(rb'(\xef\xbb\xbf)?\s*\{([^\r\n]*[\[{,])?[ \t]*[\r\n]+([ \t]+[^\s]|")')
_LF, _SPACE, _QUOTE, _ESCAPE, _COMMA = b'\n "\\,'
_OPEN_LIST, _CLOSE_LIST, _OPEN_OBJECT, _CLOSE_OBJECT = b"[]{}"


@compiled
def _as_lines(data: np.ndarray, state: np.ndarray, out: np.ndarray) -> int:
    """Copies the items of an array to lines. Returns their size, or -1 for text past its end.

    `state` holds the depth, whether a string is open, and whether the last byte escapes the next.
    """
    depth = state[0]
    in_string = state[1] > 0
    escaped = state[2] > 0
    size = 0
    for byte in data:
        if in_string:
            in_string = escaped or byte != _QUOTE
            escaped = not escaped and byte == _ESCAPE
            out[size] = 1 if byte == _LF else byte  # JSON forbids both bytes in a string.
        elif depth < 2 and byte <= _SPACE:
            continue
        elif depth == 0:
            if byte != _OPEN_LIST:
                return -1
            depth = 1
            continue
        elif depth == 1 and byte in (_COMMA, _CLOSE_LIST):
            depth -= byte == _CLOSE_LIST
            out[size] = _LF
        else:
            in_string = byte == _QUOTE
            depth += byte in (_OPEN_LIST, _OPEN_OBJECT)
            depth -= depth > 1 and byte in (_CLOSE_LIST, _CLOSE_OBJECT)
            out[size] = _SPACE if byte == _LF else byte
        size += 1
    state[0] = depth
    state[1] = in_string
    state[2] = escaped
    return size


@compiled
def _objects_as_lines(data: np.ndarray, state: np.ndarray, out: np.ndarray) -> int:
    """Like `_as_lines`, for objects that follow one another. It returns -1 for other text."""
    depth = state[0]
    in_string = state[1] > 0
    escaped = state[2] > 0
    size = 0
    for byte in data:
        if in_string:
            in_string = escaped or byte != _QUOTE
            escaped = not escaped and byte == _ESCAPE
            out[size] = 1 if byte == _LF else byte
            size += 1
        elif depth == 0 and (byte <= _SPACE or byte == _COMMA):
            continue
        elif depth == 0 and byte != _OPEN_OBJECT:
            return -1
        else:
            in_string = byte == _QUOTE
            depth += byte in (_OPEN_LIST, _OPEN_OBJECT)
            depth -= byte in (_CLOSE_LIST, _CLOSE_OBJECT)
            out[size] = max(byte, _SPACE)
            size += 1
            if depth == 0:
                out[size] = _LF
                size += 1
    state[0] = depth
    state[1] = in_string
    state[2] = escaped
    return size


def _spans_lines(head: bytes) -> bool:
    if _ARRAY.match(head):
        return True
    if not (indented := _INDENTED.match(head, 0, _HEAD_BYTES)):
        return False
    # An indented line that is a record itself follows a broken line of JSON Lines.
    return not (indented[3].endswith(b"{") and indented[0].split()[-2].endswith(b","))


def _is_conversation(line: bytes) -> bool:
    try:
        items = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)


def _with_lists_as_records(block: bytes) -> bytes:
    """Makes `{"messages": [...]}` of each line that is a list of objects."""
    return _LIST_LINE.sub(rb'{"messages": \1}', block) if _LIST_START.match(block) else block


@dataclasses.dataclass
class JsonFile(lines.TextFile):
    """A file of JSON. If records span lines, only the file's start shows where they begin."""

    whole: bool = False  # Whether it is taken for such a file, and not cut into byte ranges.

    @property
    def is_seekable(self) -> bool:
        return super().is_seekable and not self.whole

    @functools.cached_property
    def spans_lines(self) -> bool:
        head = self.head if super().is_seekable else next(super().stream(SAMPLE_BYTES))
        return self._records_span_lines(head)

    def _records_span_lines(self, head: bytes) -> bool:
        if _MAY_LIST_MESSAGES.match(head, 0, _HEAD_BYTES) and self._has_a_conversation_a_line():
            return False
        return _spans_lines(head)

    def _has_a_conversation_a_line(self) -> bool:
        """Tells lines that are lists of messages from one array of records that have a `role`."""
        parts = []
        size = 0
        for part in super().stream():
            parts.append(part)
            size += len(part)
            if b"\n[" in part or size > MAX_RECORD_BYTES:
                break
        first_line, _, rest = b"".join(parts).strip().replace(b"\r", b"\n").partition(b"\n")
        name = files.base_name(self.file.path).lower()
        is_one_of_lines = bool(rest) or ".jsonl" in name or ".ndjson" in name
        return is_one_of_lines and _is_conversation(first_line)

    def _with_cr_alone(self, text: bytes) -> bytes:
        return text.replace(b"\r", b"\n")

    def stream(self, size: int | None = None) -> Iterator[bytes]:
        parts = super().stream(size)
        head = next(parts)
        parts = itertools.chain([head], parts)
        if "spans_lines" not in vars(self):  # This spares a compressed file a second read.
            self.spans_lines = self._records_span_lines(head)
        if not self.spans_lines:
            yield from parts
            return
        is_array = head.lstrip().startswith(b"[")
        copy = _as_lines if is_array else _objects_as_lines
        what = "JSON array" if is_array else "JSON object"
        state = np.zeros(3, np.int64)
        for part in parts:
            out = np.empty(2 * len(part), np.uint8)  # Each object gains a line's end.
            if (length := copy(np.frombuffer(part, np.uint8), state, out)) < 0:
                raise TextmixError(
                    f"{self.file.path} has more text after its {what}. Write one array of "
                    "objects, or one object a line."
                )
            yield out[:length].tobytes()
        if state[0]:
            raise TextmixError(
                f"{self.file.path} ends inside its {what}. Check that the file is whole."
            )

    def blocks(
        self, start: int = 0, stop: int | None = None, size: int | None = None
    ) -> Iterator[bytes]:
        if stop is not None and self.spans_lines:  # The first range stands for the whole file.
            blocks = iter(()) if start else super().blocks()
        else:
            blocks = super().blocks(start, stop, size)
        return map(_with_lists_as_records, blocks)

    def where(self, start: int, line: int) -> Location:
        if self.spans_lines:
            return Location(self.file.path, line + 1, "record")
        return super().where(start, line)
