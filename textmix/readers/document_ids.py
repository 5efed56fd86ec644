"""The ids of documents, and the hashes that stand for them in `Block.meta`.

A document's id is the text of its task's `id_field`. A record without one is named by its file and
its line: under the pattern `data/*/*.txt`, the third line of `data/en/a.txt` is `en/a.txt:3`.
In a raw file of tokens, its first token's offset names it, as that takes no scan: `part.npy@8120`.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

from textmix.core import columns, seeds
from textmix.core.compiled import compiled, compiled_part
from textmix.core.errors import TextmixError
from textmix.readers.chunks import ChunkReader, Location


# Caches store these hashes, so they must never change.
@compiled_part
def _with_byte(state: np.uint64, byte: int) -> np.uint64:
    state = (state ^ np.uint64(byte)) * np.uint64(0xBF58476D1CE4E5B9)
    return state ^ (state >> np.uint64(32))


@compiled_part
def _finished(state: np.uint64) -> np.uint64:
    state *= np.uint64(0x94D049BB133111EB)
    return max(state ^ (state >> np.uint64(31)), np.uint64(1))


@compiled
def _hashes(text: np.ndarray, edges: np.ndarray, finishes: bool) -> np.ndarray:
    hashed = np.empty(len(edges) - 1, np.int64)
    for row in range(len(hashed)):
        state = np.uint64(0x9E3779B97F4A7C15)
        for position in range(edges[row], edges[row + 1]):
            state = _with_byte(state, text[position])
        hashed[row] = _finished(state) if finishes else state
    return hashed


@compiled
def numbered_hashes(unfinished: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Returns the `hashes` of ids that end in a number, given the `unfinished_hashes` before it."""
    hashed = np.empty(len(numbers), np.int64)
    digits = np.empty(20, np.uint8)
    for row in range(len(numbers)):
        rest = np.uint64(numbers[row])
        count = 0
        while rest or not count:
            digits[count] = rest % np.uint64(10)
            rest //= np.uint64(10)
            count += 1

        state = np.uint64(unfinished[row])
        for place in range(count - 1, -1, -1):
            state = _with_byte(state, 48 + digits[place])
        hashed[row] = _finished(state)
    return hashed


def _bytes_of(texts: pa.Array) -> np.ndarray:
    data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
    data.flags.writeable = False  # So that one variant is compiled.
    return data


def hashes(ids: Sequence[str] | pa.Array) -> np.ndarray:
    """Returns a nonzero int64 for each id, as the column `DOCUMENT` has it."""
    texts = ids if isinstance(ids, pa.Array) else pa.array(ids, pa.large_binary())
    if texts.type != pa.large_binary():
        texts = texts.cast(pa.large_binary())
    return _hashes(_bytes_of(texts), columns.offsets(texts).copy(), True)


def unfinished_hashes(prefixes: Sequence[str]) -> np.ndarray:
    """Returns what `numbered_hashes` needs of the starts of some ids."""
    encoded = [text.encode(errors="backslashreplace") for text in prefixes]
    texts = pa.array(encoded, pa.large_binary())
    return _hashes(_bytes_of(texts), columns.offsets(texts).copy(), False)


def prefix(file_name: str, unit: str) -> str:
    """Returns what stands before the number in the id of a record that states none."""
    mark = "@" if unit == "token" else ":"
    return file_name + mark if file_name else ""


def require(are_known: bool) -> None:
    """Refuses a share of the documents, unless their ids are known."""
    if not are_known:
        raise TextmixError(
            "a fraction of the documents, of their repeats or of an epoch needs their ids. Those "
            "are unknown behind a source or step that works on a tf.data.Dataset or joins "
            "documents, and in some older caches. Give a whole number, use map_python or "
            "filter_python for such a step, or build the cache again with --overwrite."
        )


def in_share(documents: np.ndarray, share: float | np.ndarray, *use: str | int) -> np.ndarray:
    """Says for each `DOCUMENT` whether it is in a share of all. Each `use` draws anew.

    Users rely on a document staying in its share for good, so this must never change.
    """
    return seeds.uniform(documents, seeds.derive("share", *use)) < share


def from_values(column: pa.Array) -> pa.Array:
    """Returns the ids in a column of texts or whole numbers."""
    if pa.types.is_integer(column.type):
        return column.cast(pa.large_string()).cast(pa.large_binary())
    return column


@compiled
def _completed(
    text: np.ndarray, edges: np.ndarray, prefix: np.ndarray, lines: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns texts in which each empty one is replaced by the prefix and the row's line."""
    out = np.empty(edges[-1] - edges[0] + len(lines) * (len(prefix) + 19), np.uint8)
    out_edges = np.zeros(len(lines) + 1, np.int64)
    for row in range(len(lines)):
        stated = text[edges[row] : edges[row + 1]]
        start = stated if len(stated) else prefix
        end = out_edges[row]
        for byte in start:
            out[end] = byte
            end += 1

        if not len(stated):
            power = 1
            while power * 10 <= lines[row]:
                power *= 10
            while power:
                out[end] = 48 + lines[row] // power % 10
                end += 1
                power //= 10
        out_edges[row + 1] = end
    return out[: out_edges[-1]].copy(), out_edges


def completed(stated: pa.Array | None, start: str, lines: np.ndarray) -> pa.Array:
    """Returns each record's id: the one that it states, or else a `prefix` and its line."""
    if stated is None:
        stated = columns.strings(b"", np.zeros(len(lines) + 1, np.int64))
    elif columns.lengths(stated).all():
        return stated
    prefix_bytes = np.frombuffer(start.encode(errors="backslashreplace"), np.uint8)
    edges = columns.offsets(stated).copy()
    return columns.strings(*_completed(_bytes_of(stated), edges, prefix_bytes, lines))


class Namer:
    """Gives the ids of a split's records.

    Args:
      chunks: The split's chunks.
      name_of: Returns the name by which ids call the file at a path.
      in_order: Whether the chunks are read one after another, which spares a scan for their lines.
    """

    def __init__(
        self, chunks: Sequence[ChunkReader], name_of: Callable[[str], str], in_order: bool
    ):
        self._chunks = chunks
        self._name_of = name_of
        self._in_order = in_order
        self._starts: dict[int, Location] = {}

    def start(self, number: int) -> Location:
        """Returns where a chunk's first line is."""
        if number not in self._starts:
            self._starts[number] = self._find_start(number)
        return self._starts[number]

    def _find_start(self, number: int) -> Location:
        chunk = self._chunks[number]
        if not (self._in_order and chunk.continues):
            return chunk.where(0)

        # Chunks with no record, such as those within a long line, have not been asked for.
        known = number - 1
        while known not in self._starts and self._chunks[known].continues and number - known < 256:
            known -= 1
        if known not in self._starts:
            return chunk.where(0)
        start = self._starts[known]
        lines = sum(earlier.lines() for earlier in self._chunks[known:number] if earlier.lines)
        return start._replace(number=start.number + lines)

    def file_name(self, number: int) -> str:
        path = self.start(number).path
        return self._name_of(path) if path else ""

    def ids(self, number: int, rows: np.ndarray, stated: pa.Array | None) -> pa.Array:
        """Returns the ids of some rows of a chunk, given those that they state."""
        if stated is not None and columns.lengths(stated).all():
            return stated
        start = self.start(number)
        lines = start.number + rows.astype(np.int64)
        return completed(stated, prefix(self.file_name(number), start.unit), lines)
