"""Finds the files that match patterns, by the same rules on a local disk and on any store."""

import contextlib
import contextvars
import fnmatch
import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator

from textmix.core.errors import TextmixError
from textmix.files import paths, stores
from textmix.files.failures import AccessDeniedError, MissingFileError, StorageError, retried
from textmix.files.paths import File, PathLike, Patterns

Listed = dict[tuple[str, ...], list[File]]  # The files that some lists of patterns matched.
_PINNED: contextvars.ContextVar[Listed] = contextvars.ContextVar("pinned")


def _store(path: PathLike) -> stores.Store:
    return retried("open", path, lambda: stores.of(path))


def _describe(store: stores.Store, inner: str) -> File | None:
    return retried("find", store.url(inner), lambda: store.describe(inner))


def _file_or_none(store: stores.Store, inner: str) -> File | None:
    try:
        return _describe(store, inner)
    except MissingFileError:
        return None


def exists(path: PathLike) -> bool:
    """Returns whether there is such a file or folder. Raises if the store cannot tell."""
    try:
        _describe(store := _store(path), store.inner)
    except MissingFileError:
        return False
    return True


def is_file(path: PathLike) -> bool:
    """Returns whether there is such a file. Raises if the store cannot tell."""
    return _file_or_none(store := _store(path), store.inner) is not None


def _child(folder: str, name: str) -> str:
    return f"{folder.removesuffix('/')}/{name}" if folder else name


def _matcher(part: str) -> Callable[[str], object]:
    """Returns the test for one part of a pattern. Only a leading dot matches a hidden name."""
    hidden = "" if part.startswith(".") else r"(?!\.)"
    return re.compile(hidden + fnmatch.translate(part)).match


class _Glob:
    """Expands one pattern, a level of folders at a time. Each folder is listed once."""

    def __init__(self, store: stores.Store):
        self._store = store
        self._listed: dict[str, list[stores.Entry]] = {}

    def _in_parallel(self, request: Callable[[str], object], inners: list[str]) -> list:
        return stores.map_requests(request, inners, [self._store.url(self._store.inner)])

    def _list(self, folder: str) -> list[stores.Entry]:
        try:
            return retried("list", self._store.url(folder), lambda: self._store.entries(folder))
        except MissingFileError:
            return []

    def _matches(self, folders: list[str], part: str) -> list[tuple[str, stores.Entry]]:
        new = [folder for folder in folders if folder not in self._listed]
        self._listed.update(zip(new, self._in_parallel(self._list, new), strict=True))
        fits = _matcher(part)
        return [
            (_child(folder, entry.name), entry)
            for folder in folders
            for entry in self._listed[folder]
            if fits(entry.name)
        ]

    def _folders(self, folders: list[str], part: str) -> list[str]:
        if not glob.has_magic(part):
            return [_child(folder, part) for folder in folders]
        if part != "**":
            return [inner for inner, entry in self._matches(folders, part) if entry.is_folder]
        all_folders = list(folders)
        while folders := self._folders(folders, "*"):
            all_folders += folders
        return list(dict.fromkeys(all_folders))

    def _listed_file(self, inner: str) -> File | None:
        """Describes a name that a folder listed. A file may have been removed since then."""
        try:
            return _describe(self._store, inner)
        except MissingFileError:
            if os.path.islink(url := self._store.url(inner)):
                raise StorageError(
                    f"{url} is a link to a missing file. Mend it or remove it."
                ) from None
            return None

    def files(self) -> Iterable[File | None]:
        pattern = self._store.inner
        literal = re.split(r"[*?[]", pattern, maxsplit=1)[0]
        root = literal[: literal.rfind("/") + 1]
        *parts, last = pattern[len(root) :].split("/")
        if last == "**":
            parts = [*parts, "**"]
            last = "*"
        folders = functools.reduce(self._folders, parts, [root.rstrip("/") or root])
        if not glob.has_magic(last):
            named = [_child(folder, last) for folder in folders]
            return self._in_parallel(functools.partial(_file_or_none, self._store), named)
        matches = [pair for pair in self._matches(folders, last) if not pair[1].is_folder]
        unknown = [inner for inner, entry in matches if entry.file is None]
        return [entry.file for _, entry in matches] + self._in_parallel(self._listed_file, unknown)


def match(pattern: PathLike) -> list[File]:
    """Returns the files that one path or glob names, sorted. A literal name wins over a glob."""
    try:
        store = _store(pattern)
    except MissingFileError:  # The archive that would hold the files.
        return []
    refusal = None
    try:
        if file := _file_or_none(store, store.inner):
            return [file]
    except AccessDeniedError as error:  # Some stores answer so for any name that they lack.
        refusal = error
    matches = list(filter(None, _Glob(store).files())) if glob.has_magic(store.inner) else []
    if refusal and not matches:
        raise refusal
    return sorted(matches, key=lambda file: file.path)


def names_in(folder: PathLike, prefix: str) -> list[str]:
    """Returns the names in a folder that start with a prefix, without looking at each file."""
    store = _store(folder)
    try:
        return retried("list", folder, lambda: store.names(prefix))
    except MissingFileError:
        return []


def _match_each(patterns: list[str]) -> list[list[File]]:
    return stores.map_requests(match, patterns, patterns)


def list_files(file_patterns: Patterns) -> list[str]:
    """Returns the sorted matches of one glob or several. `name@2` is not expanded."""
    matches = _match_each(paths.as_patterns(file_patterns))
    return sorted({file.path for matched in matches for file in matched})


@contextlib.contextmanager
def pinned(listed: Listed) -> Iterator[None]:
    """Has `require` take its answers from a dict, and add new ones to it.

    A worker that is given the dict then reads the same versions of the same files, unlisted.
    """
    token = _PINNED.set(listed)
    try:
        yield
    finally:
        _PINNED.reset(token)


def require(patterns: Patterns) -> list[File]:
    """Returns each matching file once, in the patterns' order. Every pattern must match."""
    listed = _PINNED.get({})
    key = tuple(paths.as_patterns(patterns))
    if key not in listed:
        listed[key] = _required(list(key))
    return listed[key]


def _required(patterns: list[str]) -> list[File]:
    real_folder = functools.cache(os.path.realpath)

    def real_path(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else _child(real_folder(folder), name)

    by_real_path: dict[str, File] = {}
    for pattern, matches in zip(patterns, _match_each(patterns), strict=True):
        if not matches:
            raise TextmixError(
                f"No file matches {pattern!r}. Check the path; for a folder, end it with '/*'."
            )
        remote = paths.is_remote(pattern)
        for file in matches:
            by_real_path.setdefault(file.path if remote else real_path(file.path), file)
    if not by_real_path:
        raise TextmixError("The list of files is empty. Give at least one path or pattern.")
    return list(by_real_path.values())
