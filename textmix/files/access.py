"""The one file layer. Local paths and URLs such as `s3://...` both go through fsspec."""

import contextlib
import dataclasses
import glob
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

import fsspec
import platformdirs

from textmix.engine.errors import TextmixError

PathLike = str | os.PathLike[str]
Patterns = PathLike | Iterable[PathLike]
T = TypeVar("T")
R = TypeVar("R")
_MAX_REQUESTS = 32


@dataclasses.dataclass(frozen=True)
class File:
    """A file as it was when listed. `version` changes whenever the file is written."""

    path: str
    size: int
    version: str


def is_remote(path: PathLike) -> bool:
    return fsspec.core.split_protocol(os.fspath(path))[0] not in (None, "file")


def locate(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the file system of a path, and the path within it."""
    if not is_remote(path):
        return fsspec.filesystem("file"), os.path.abspath(
            os.path.expanduser(os.fspath(path).removeprefix("file://"))
        )
    try:
        return fsspec.core.url_to_fs(os.fspath(path), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise TextmixError(
            f"Cannot open {path}: {error}. The extras 's3' and 'gcs' add those stores."
        ) from error


def join(folder: PathLike, *names: str) -> str:
    return "/".join([os.fspath(folder).rstrip("/"), *names])


def exists(path: PathLike) -> bool:
    system, inner = locate(path)
    return system.exists(inner)


def open_file(path: PathLike) -> IO[bytes]:
    system, inner = locate(path)
    return system.open(inner, "rb")


def read(path: PathLike, start: int | None = None, stop: int | None = None) -> bytes:
    system, inner = locate(path)
    return system.cat_file(inner, start=start, end=stop)


def match(pattern: PathLike) -> list[File]:
    """Returns the files that one path or glob names, sorted. A literal name wins over a glob."""
    system, inner = locate(pattern)
    if system.isfile(inner):
        found = {inner: system.info(inner)}
    elif not glob.has_magic(inner):
        found = {}
    elif is_remote(pattern):
        found = system.glob(inner, detail=True)
    else:  # Unlike fsspec's, this glob follows links and passes over hidden files.
        found = {name: system.info(name) for name in glob.glob(inner, recursive=True)}
    stamps = ("mtime", "ETag", "generation", "LastModified", "created")
    return [
        File(
            system.unstrip_protocol(name) if is_remote(pattern) else name,
            info["size"],
            str([info[key] for key in stamps if key in info]),
        )
        for name, info in sorted(found.items())
        if info["type"] == "file"
    ]


def as_patterns(patterns: Patterns) -> list[str]:
    if isinstance(patterns, str | os.PathLike):
        return [os.fspath(patterns)]
    return [os.fspath(pattern) for pattern in patterns]


def list_files(file_patterns: Patterns) -> list[str]:
    """Returns the sorted matches of one glob or several. `name@2` is not expanded."""
    return sorted({file.path for pattern in as_patterns(file_patterns) for file in match(pattern)})


def require(patterns: Patterns) -> list[File]:
    """Returns each matching file once, in the patterns' order. Every pattern must match."""
    found: dict[str, File] = {}
    for pattern in as_patterns(patterns):
        if not (matches := match(pattern)):
            raise TextmixError(
                f"No file matches {pattern!r}. Check the path; for a folder, end it with '/*'."
            )
        for file in matches:
            found.setdefault(file.path if is_remote(pattern) else os.path.realpath(file.path), file)
    if not found:
        raise TextmixError("The list of files is empty. Give at least one path or pattern.")
    return list(found.values())


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Opens a file for writing. Readers see all of it or none, whenever the writer dies."""
    system, inner = locate(path)
    if is_remote(path):  # An object appears only when its upload is committed.
        upload = system.open(inner, "wb", autocommit=False)
        try:
            with upload:
                yield upload
        except BaseException:
            upload.discard()
            raise
        upload.commit()
        return
    target = Path(inner)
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
    system, inner = locate(path)
    with contextlib.suppress(FileNotFoundError):
        system.rm_file(inner)


def map_requests(request: Callable[[T], R], items: Sequence[T], paths: Iterable[str]) -> list[R]:
    """Calls `request` on each item, many at a time if any of the `paths` is remote.

    These threads mostly wait, so they are more than the cores, and not those of the shared pool.
    """
    if len(items) < 2 or not any(map(is_remote, paths)):
        return list(map(request, items))
    pool = ThreadPoolExecutor(_MAX_REQUESTS, thread_name_prefix="textmix-files")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def home() -> Path:
    """Returns the folder for what textmix can make again: counts, local copies, the demo."""
    return Path(os.environ.get("TEXTMIX_HOME") or platformdirs.user_cache_dir("textmix"))
