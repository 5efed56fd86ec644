"""Reads a whole file as one document, or each member of a tar archive as one."""

import codecs
import dataclasses
import functools
import io
import itertools
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa

from textmix import files
from textmix.core import columns
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.formats import decoding
from textmix.formats.bad_records import BadRecords
from textmix.readers.chunks import ChunkReader, Location, Records

_LINK = "it is a hard link. Make the archive with `tar --hard-dereference`."


class _Stream(io.RawIOBase):
    """A file object over parts of bytes."""

    def __init__(self, parts: Iterator[bytes]):
        self._parts = parts
        self._rest = memoryview(b"")

    def readinto(self, target: Any) -> int:
        self._rest = self._rest or memoryview(next(self._parts, b""))
        size = min(len(target), len(self._rest))
        target[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        return size


class _Header(tarfile.TarInfo):
    """Raises where `tarfile` would take a damaged or missing header for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Self:
        is_ended = getattr(archive, "is_ended", False)
        archive.is_ended = False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.is_ended = type(error).__name__ == "EOFHeaderError"
            if archive.is_ended or (is_ended and type(error).__name__ == "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from None


def _members(path: str, parts: Iterator[bytes]) -> Iterator[tuple[str, bytes | str]]:
    """Yields the name of each file in an archive, and its content or what is wrong with it."""
    try:
        with tarfile.open(None, "r|", _Stream(parts), tarinfo=_Header, ignore_zeros=True) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                name = posixpath.basename(member.name)
                if name.startswith("._") or name == ".DS_Store":  # macOS adds them.
                    continue
                if member.islnk() or member.size > storage.MAX_RECORD_BYTES:
                    yield member.name, _LINK if member.islnk() else storage.TOO_LARGE
                elif member.isfile():
                    yield member.name, tar.extractfile(member).read()  # type: ignore[union-attr]
    except tarfile.TarError as error:
        raise TextmixError(f"The archive {path} is damaged ({error}). Copy it again.") from error


def _whole(parts: Iterable[bytes]) -> bytes | str:
    held = []
    size = 0
    for part in parts:
        if (size := size + len(part)) > storage.MAX_RECORD_BYTES:
            return f"{storage.TOO_LARGE} Cut it into smaller files, or read it by line."
        held.append(part)
    return b"".join(held)


@dataclasses.dataclass(frozen=True)
class Documents:
    """Makes records with `text` and `path` of files that are stored in one way."""

    storage: storage.Storage
    encoding: str
    bad: BadRecords

    def _contents(self, file: files.File) -> Iterator[tuple[str, bytes | str]]:
        parts = self.storage.parts(file)
        parts = itertools.chain([head := next(parts, b"")], parts)
        if not storage.is_tar(head):
            yield file.path, _whole(parts)
            return
        for name, content in _members(file.path, parts):
            yield f"{file.path}/{name.removeprefix('./')}", content

    def _text(self, path: str, content: bytes) -> bytes | str:
        try:
            decoding.check_head(path, content[:512], self.encoding)
            text = b"".join(decoding.as_utf8(path, [content], self.encoding))
            text.decode()
        except UnicodeDecodeError:
            return decoding.invalid(self.encoding)
        except TextmixError as error:
            return str(error).removeprefix(path).lstrip(", ")
        return text.removeprefix(codecs.BOM_UTF8)

    def _pieces(self, file: files.File) -> Iterator[Records]:
        held: list[tuple[int, bytes, bytes]] = []
        size = skipped = 0
        for row, (path, content) in enumerate(self._contents(file)):
            text = self._text(path, content) if isinstance(content, bytes) else content
            if isinstance(text, str):
                skipped += self.bad.handle({row: text}, {row: path}.get)
                continue
            held.append((row, path.encode(errors="backslashreplace"), text))
            if (size := size + len(text) + 64) >= storage.PIECE_BYTES:
                yield _piece(held, skipped)
                held = []
                size = 0
                skipped = 0
        if held or skipped:
            yield _piece(held, skipped)

    def chunk(self, file: files.File) -> ChunkReader:
        def where(row: int) -> Location:
            return Location(file.path, row + 1, "document")

        read = functools.partial(self._pieces, file)
        return ChunkReader(read, self.storage.size(file) + 64, where, group=file.path)


def _piece(held: list[tuple[int, bytes, bytes]], skipped: int) -> Records:
    rows, paths, texts = ([each[field] for each in held] for field in range(3))
    fields = {
        "path": pa.array(paths, pa.large_binary()),
        "text": pa.array(texts, pa.large_binary()),
    }
    return Records(columns.struct(fields, len(held)), skipped, np.array(rows, np.int64))
