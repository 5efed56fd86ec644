"""Reads, writes and removes single files."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from textmix.files import paths, stores
from textmix.files.failures import MissingFileError, retried
from textmix.files.paths import File, PathLike

_COPY_BYTES = 8 << 20
_UPLOAD_MEMORY_BYTES = 32 << 20  # A larger file waits for its upload in the temporary folder.


def open_file(path: PathLike) -> IO[bytes]:
    """Opens a file. Its reads are neither retried nor checked, unlike a `storage.RangeFile`'s."""
    system, inner = paths.locate(path)
    return retried("read", path, lambda: system.open(inner, "rb"))


def read(file: File | PathLike, start: int | None = None, stop: int | None = None) -> bytes:
    """Returns a file's bytes from `start` up to `stop`, or up to its end if that comes first.

    Given a listed `File`, it returns exactly that range of the listed version, or raises.
    """
    listed, path = (file, file.path) if isinstance(file, File) else (None, file)
    first = start or 0
    if listed:
        stop = listed.size if stop is None else min(stop, listed.size)
    if stop is not None and first >= stop:
        return b""

    def request() -> bytes:
        data = stores.of(path).read(first, stop, listed)
        if stop is not None and (len(data) > stop - first or (listed and len(data) < stop - first)):
            if listed and not paths.is_remote(path):
                raise stores.changed(listed)
            raise ConnectionError(f"the store gave {len(data)} bytes in place of {stop - first}")
        return data

    return retried("read", path, request)


def _upload(content: IO[bytes], path: PathLike) -> None:
    """An object appears only when its upload is committed."""
    system, inner = paths.locate(path)
    size = content.seek(0, os.SEEK_END)
    content.seek(0)
    if system.async_impl and size <= _UPLOAD_MEMORY_BYTES:  # An object store, and one request.
        system.pipe_file(inner, content.read())
        return
    upload = system.open(inner, "wb", autocommit=False)
    try:
        with upload:
            shutil.copyfileobj(content, upload, _COPY_BYTES)
        upload.commit()
    except BaseException:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            upload.discard()
        raise


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens a file for writing. Readers see all of it or none, whenever the writer dies."""
    if paths.is_remote(path):  # The content is kept, so that a failed upload can be repeated.
        with tempfile.SpooledTemporaryFile(_UPLOAD_MEMORY_BYTES) as content:
            yield content
            retried("write", path, lambda: _upload(content, path))
        return
    target = Path(paths.local_path(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write(path: PathLike, data: bytes) -> None:
    with replacing(path) as out:
        out.write(data)


def remove(path: PathLike) -> None:
    system, inner = paths.locate(path)
    with contextlib.suppress(MissingFileError):
        retried("remove", path, lambda: system.rm_file(inner))
