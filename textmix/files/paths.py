"""Paths and URLs, and the record of a listed file. Nothing here reads data."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

import fsspec
import platformdirs

from textmix.core.errors import TextmixError

PathLike = str | os.PathLike[str]
Patterns = PathLike | Iterable[PathLike]
WEB = ("http://", "https://")


@dataclasses.dataclass(frozen=True)
class File:
    """A file as it was when listed.

    Attributes:
      path: Its absolute path, or its URL.
      size: Its size in bytes.
      version: Changes whenever the file is written. It is empty if the store keeps no versions.
      tag: What each read compares with the store's answer, to be sure that it got this version.
      least_chunk_pieces: The fewest pieces in each of the chunks into which a source cuts it.
    """

    path: str
    size: int
    version: str
    tag: tuple[object, ...] = dataclasses.field(default=(), repr=False, compare=False)
    least_chunk_pieces: int = dataclasses.field(default=1, repr=False)


@dataclasses.dataclass(frozen=True)
class DescribedFile(File):
    """A part of a split that only its source can read. Its version stands for its content."""


def is_remote(path: PathLike) -> bool:
    return fsspec.core.split_protocol(os.fspath(path))[0] not in (None, "file")


def local_path(path: PathLike) -> str:
    return os.path.abspath(os.path.expanduser(os.fspath(path).removeprefix("file://")))


def locate(path: PathLike) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the file system of a path, and the path within it."""
    if not is_remote(path):
        return fsspec.filesystem("file"), local_path(path)
    if os.fspath(path).startswith("hf://buckets/"):
        raise TextmixError(
            f"Cannot open {path}: textmix reads the Hub's repositories, such as "
            "hf://datasets/<owner>/<name>/<path>, but not its buckets. Download the files, or put "
            "them in a data set or on S3."
        )
    try:
        return fsspec.core.url_to_fs(os.fspath(path), use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise TextmixError(
            f"Cannot open {path}: {error}. The extras 's3' and 'gcs' add those stores."
        ) from error


def split_archive(path: PathLike) -> tuple[str, str]:
    """Splits `zip://x.txt::a.zip` into `zip://x.txt` and `::a.zip`. Other paths stay whole."""
    member, mark, archive = (path := os.fspath(path)).partition("::")
    if mark and is_remote(member) and not member.startswith(WEB):
        return member, mark + archive
    return path, ""


def join(folder: PathLike, *names: str) -> str:
    folder, archive = split_archive(folder)
    return "/".join([folder.rstrip("/"), *names]) + archive


def base_name(path: PathLike) -> str:
    """Returns a file's own name, without its folder, its archive or its URL's query."""
    path = split_archive(path)[0]
    return (path.partition("?")[0] if path.startswith(WEB) else path).rpartition("/")[2]


def as_patterns(patterns: Patterns) -> list[str]:
    if isinstance(patterns, str | os.PathLike):
        return [os.fspath(patterns)]
    return [os.fspath(pattern) for pattern in patterns]


def home() -> Path:
    """Returns the folder for what textmix can make again: counts, local copies, the demo."""
    return Path(os.environ.get("TEXTMIX_HOME") or platformdirs.user_cache_dir("textmix"))
