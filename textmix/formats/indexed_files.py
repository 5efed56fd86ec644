"""What Megatron's and datatrove's files share: an index beside each file, and their chunks."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from textmix import files
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.formats import token_arrays, token_ids
from textmix.order.orders import Cut
from textmix.readers.chunks import ChunkReader, FileChunks, Location, Records
from textmix.readers.token_index import FileParts, TokenIndex

_READ_BYTES = 4 << 20
_SAMPLED_DOCUMENTS = 256


def damaged(index: files.File, data: files.File, why: str) -> TextmixError:
    return TextmixError(
        f"The index {index.path} is damaged: {why}. Copy it and its "
        f".{storage.format_ending(data.path)} file again, or rebuild both."
    )


def paired(
    data: Sequence[files.File], indices: Sequence[files.File], endings: tuple[str, str]
) -> list[tuple[files.File, files.File]]:
    """Returns each data file with its index. `endings` are those of the two kinds."""
    data_ending, index_ending = endings
    data_by_prefix = {file.path.removesuffix(data_ending): file for file in data}
    index_by_prefix = {file.path.removesuffix(index_ending): file for file in indices}
    for prefix in sorted(data_by_prefix.keys() ^ index_by_prefix.keys()):
        raise TextmixError(
            f"{prefix} needs both a {data_ending} and an {index_ending} file. Copy the missing one."
        )
    return [(file, index_by_prefix[prefix]) for prefix, file in data_by_prefix.items()]


def first_wrong(is_wrong: np.ndarray, counts: np.ndarray) -> int | None:
    """Returns the first of consecutive groups, of so many entries each, that has a wrong one."""
    if not is_wrong.any():
        return None
    return int(np.searchsorted(np.cumsum(counts), is_wrong.argmax(), "right"))


def row_length(index: TokenIndex) -> int | None:
    """Returns the length of the first documents, if they are several and all equally long."""
    count = min(index.files[0].documents, _SAMPLED_DOCUMENTS)
    if not count:
        return None
    return token_ids.common_length(np.diff(index.edges(FileParts.one(0, 0, count))))


def _read(index: TokenIndex, number: int, first: int, stop: int) -> Iterator[Records]:
    file = index.files[number]
    edges = index.edges(FileParts.one(number, first, stop)) * file.dtype.itemsize
    while len(edges) > 1:
        count = max(int(np.searchsorted(edges, edges[0] + _READ_BYTES)) - 1, 1)
        content = storage.read(file.file, int(edges[0]), int(edges[count]))
        lengths = np.diff(edges[: count + 1]) // file.dtype.itemsize
        yield from token_arrays.pieces(file.file.path, np.frombuffer(content, file.dtype), lengths)
        edges = edges[count:]


def _where(path: str, first: int, row: int) -> Location:
    return Location(path, first + row + 1, "document")


def chunks(index: TokenIndex, cut: Cut | None = None) -> FileChunks:
    """Cuts each file's documents into equally many a chunk, so that no index need be read."""
    data = [each.file for each in index.files]
    documents = np.diff(index.first_rows)
    mean_bytes = (np.array([file.size for file in data]) + 8 * documents) / np.maximum(documents, 1)
    chunk_bytes = storage.chunk_bytes(data, is_fine=cut == "fine")
    steps = np.maximum(np.round(chunk_bytes / np.maximum(mean_bytes, 1)), 1).astype(np.int64)

    def sizes(numbers: np.ndarray, places: np.ndarray) -> np.ndarray:
        counts = np.minimum(steps[numbers], documents[numbers] - places * steps[numbers])
        return (counts * mean_bytes[numbers]).astype(np.int64)

    def make(number: int, place: int, size: int) -> ChunkReader:
        first = place * int(steps[number])
        stop = min(first + int(steps[number]), int(documents[number]))
        path = data[number].path
        read = functools.partial(_read, index, number, first, stop)
        return ChunkReader(read, size, functools.partial(_where, path, first), stop - first, path)

    recut = functools.partial(chunks, index)
    return FileChunks(-(-documents // steps), sizes, make, recut, are_counted=True)
