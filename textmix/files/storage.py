"""The bytes of data files, plain or compressed. No file stays open between two reads."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Iterator, Sequence
from typing import Any

from textmix import files
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.files import compression

# About how much of a file is parsed at a time. It decides the order of shuffled data, so a change
# needs a new kind of order.
PIECE_BYTES = 256 << 10
SAMPLE_BYTES = 16 << 10  # How much is fetched at a time to see how a file starts.
MAX_RECORD_BYTES = 64 << 20
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB."
_MAX_CHUNKS = 100_000
_FINE_PIECES = 4  # A fine chunk has at most so many,
_MAX_FINE_CHUNKS = 1 << 25  # unless places would then run out of bits.
_REMOTE_PIECES = 8  # A request costs about as much as reading this many pieces.
_TYPICAL_RATIO = 3
_MEASURED_BYTES = 2 << 20
_ENDINGS = {"gz": "gzip", "gzip": "gzip", "zlib": "zlib", "zz": "zlib", "bz2": "bz2", "xz": "xz"}
_ENDINGS |= {
    "zst": "zstd",
    "zstd": "zstd",
    "tgz": "gzip",
    "tbz2": "bz2",
    "txz": "xz",
    "tzst": "zstd",
}
_SIGNATURES = {b"\x1f\x8b\x08": "GZIP", b"\x28\xb5\x2f\xfd": "ZSTD", b"\xfd7zXZ\x00": "XZ"}


def read(file: files.File, start: int, stop: int) -> bytes:
    """Returns a range of the bytes that a file had when it was listed."""
    try:
        return files.read(file, start, stop)
    except files.StorageError as error:  # Parsers take an OSError for a fault in the content.
        raise TextmixError(str(error)) from error


class RangeFile(io.RawIOBase):
    """A file object that opens its file anew for each read."""

    def __init__(self, file: files.File):
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = (0, self._position, self._file.size)[whence] + offset
        return self._position

    def readinto(self, target: Any) -> int:
        data = read(self._file, self._position, self._position + len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


def pieces_per_chunk(listed: Sequence[files.File]) -> int:
    """Returns how many pieces a chunk of these files should hold."""
    least = max((file.least_chunk_pieces for file in listed), default=1)
    return max(least, math.ceil(sum(file.size for file in listed) / PIECE_BYTES / _MAX_CHUNKS))


def chunk_bytes(listed: Sequence[files.File], is_fine: bool = False) -> int:
    """Returns the size of these files' chunks. Fine ones stay small, however many they are."""
    pieces = pieces_per_chunk(listed)
    if is_fine:
        fewest = math.ceil(sum(file.size for file in listed) / PIECE_BYTES / _MAX_FINE_CHUNKS)
        pieces = max(min(pieces, _FINE_PIECES), fewest)
    return PIECE_BYTES * pieces


def format_ending(path: str) -> str:
    """Returns the ending that names a file's format: "jsonl" for `a.JSONL.gz`. It may be empty."""
    _, *endings = files.base_name(path).lower().split(".")
    if endings and endings[-1] in _ENDINGS:
        endings.pop()
    return endings[-1] if endings else ""


def is_tar(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \x00")


def refuse_archive(path: str, head: bytes) -> None:
    """Explains an archive or compressed file that is being read as a plain one."""
    if is_tar(head):
        raise TextmixError(
            f"{path} is a tar archive. Read its members with TextFileDataSource, or unpack it."
        )
    if head.startswith(b"PK\x03\x04"):
        raise TextmixError(f"{path} is a zip archive. Name its members, as 'zip://*.txt::{path}'.")
    for signature, name in _SIGNATURES.items():
        if head.startswith(signature):
            raise TextmixError(f"{path} is compressed. Pass compression_type={name!r}.")


@dataclasses.dataclass(frozen=True)
class Storage:
    """How a source's files are stored, and how much of one to fetch at a time."""

    compression_type: str | None = None
    buffer_size: int | None = None

    def __post_init__(self) -> None:
        known = {name.upper() for name in _ENDINGS.values()}
        if self.compression_type and str(self.compression_type).upper() not in known:
            raise TextmixError(
                f"Unknown compression_type {self.compression_type!r}. "
                f"{choices(self.compression_type, known, 'types')} '' means none."
            )
        if self.buffer_size is not None:
            check_positive("buffer_size", self.buffer_size)

    def compression(self, file: files.File) -> str:
        if self.compression_type is not None:
            return self.compression_type.lower()
        return _ENDINGS.get(files.base_name(file.path).rpartition(".")[2].lower(), "")

    def size(self, file: files.File) -> int:
        """Returns about how large a file is once unpacked."""
        return file.size * (_TYPICAL_RATIO if self.compression(file) else 1)

    def measured_size(self, file: files.File) -> float:
        """Like `size`, but it unpacks the start of the file to see how well that is compressed."""
        name = self.compression(file)
        if not name:
            return file.size
        start = read(file, 0, _MEASURED_BYTES)
        size = 0
        with contextlib.suppress(*compression.ERRORS):  # It ends in the middle of a stream.
            for part in compression.unpacked([start], name, SAMPLE_BYTES):
                size += len(part)
        return size * file.size / len(start) if size else self.size(file)

    def parts(
        self, file: files.File, start: int = 0, stop: int | None = None, size: int | None = None
    ) -> Iterator[bytes]:
        """Yields the unpacked bytes, a piece or `size` at a time. Only plain files take a range."""
        pieces = _REMOTE_PIECES if files.is_remote(file.path) else 1
        fetch = size or self.buffer_size or PIECE_BYTES * pieces
        size = size or PIECE_BYTES
        if name := self.compression(file):
            yield from _unpacked(file, name, fetch, size)
            return
        stop = file.size if stop is None else stop
        fetch = math.ceil(fetch / size) * size
        for position in range(start, min(stop, file.size), fetch):
            data = read(file, position, min(position + fetch, stop))
            for offset in range(0, len(data), size):
                yield data[offset : offset + size]


def _unpacked(file: files.File, name: str, fetch: int, size: int) -> Iterator[bytes]:
    packed = (read(file, start, start + fetch) for start in range(0, file.size, fetch))
    try:
        yield from compression.unpacked(packed, name, size)
    except compression.ERRORS as error:
        raise TextmixError(
            f"Cannot unpack {file.path} as {name}: {error}. If the file is whole, pass the right "
            "compression_type ('' for none)."
        ) from error
