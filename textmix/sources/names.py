"""The names by which ids and caches call a source's files, wherever those are stored.

A name is the file's path below one folder, so no other file can change it. That folder is the one
that all patterns share. A cache keeps the folder with which it began:

    the patterns                       the folder    the names
    data/en/*.txt                      data/en       a.txt
    data/en/*.txt, data/de/*.txt       data          en/a.txt, de/a.txt
    the first, and later the second    data/en       a.txt, ../de/a.txt
"""

import collections
import glob
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from textmix import files
from textmix.files import paths, stores

_VOTERS = 100  # So many files are enough to tell where a folder has moved.


class Naming(NamedTuple):
    """How files are named.

    Attributes:
      folder: The one below which names start, if it is not that which the patterns share.
      is_short: Whether they have the names of 0.2.0, which its runs and caches keep.
    """

    folder: str | None = None
    is_short: bool = False


SHARED = Naming()
SHORT = Naming(is_short=True)


def of_run(since_format: int) -> Naming:
    """Returns the naming of a task that joined its run in a state of some format."""
    return SHORT if since_format <= 3 else SHARED


def _root(pattern: str) -> str:
    """Returns the folder that holds a pattern's first wildcard, as a listing spells it."""
    store = stores.of(pattern)
    literal = re.split(r"[*?[]", store.inner, maxsplit=1)[0]
    return paths.split_archive(store.url(literal[: literal.rfind("/") + 1] + "x"))[0][:-2]


def _as_one_path(path: str) -> str:
    """Returns a path without its URL's query, and with its archive as a folder."""
    member, archive = paths.split_archive(path)
    if member.startswith(paths.WEB):
        return member.partition("?")[0]  # A query may hold a signature.
    if archive:
        inner = member.partition("://")[2].lstrip("/")
        return f"{_as_one_path(archive.removeprefix('::'))}/{inner}"
    return member


def _shared_parts(folders: Iterable[str]) -> list[str]:
    """Returns the parts with which some folders all start, unless that is only a store's root."""
    parts = list(os.path.commonprefix([folder.split("/") for folder in folders]))
    return parts if any(part and not part.endswith(":") for part in parts) else []


def shared_folder(patterns: Sequence[str]) -> str | None:
    """Returns the folder that holds all that some patterns can match, if there is one."""
    folders = {
        _as_one_path(f"{_root(pattern)}/x{paths.split_archive(pattern)[1]}")[:-2]
        for pattern in patterns
    }
    if len(folders) == 1:
        return folders.pop()
    return "/".join(_shared_parts(folders)) or None


def _name(path: str, folder: str | None) -> str:
    path = _as_one_path(path)
    if folder is not None and path.startswith(f"{folder}/"):
        return path[len(folder) + 1 :]
    shared = len(_shared_parts([path, folder])) if folder else 0
    if not folder or not shared:
        return path
    upwards = [".."] * (len(folder.split("/")) - shared)
    return "/".join([*upwards, *path.split("/")[shared:]])


def file_names(
    file_paths: Iterable[str], patterns: Sequence[str], naming: Naming = SHARED
) -> dict[str, str]:
    """Returns each file's name, by its path. Files that no pattern has found have short names."""
    if naming.is_short or not patterns:
        return _short_names(file_paths, patterns)
    folder = shared_folder(patterns) if naming.folder is None else naming.folder
    names = {path: _name(path, folder) for path in file_paths}

    # Only the queries of their URLs tell some files apart.
    seen: collections.Counter[str] = collections.Counter()
    for path, name in names.items():
        names[path] = name + "+" * seen[name]
        seen[name] += 1
    return names


def kept_folder(
    folder: str | None, sizes_by_name: Mapping[str, int], listed: Sequence[files.File]
) -> str | None:
    """Returns where the folder is now below which some files had their names, if any are left."""
    if any(_name(file.path, folder) in sizes_by_name for file in listed):
        return folder

    votes: collections.Counter[str] = collections.Counter()
    sizes_by_path = {_as_one_path(file.path): file.size for file in listed}
    for name in [name for name in sizes_by_name if not name.startswith("../")][:_VOTERS]:
        ending = f"/{name}"
        for path in (path for path in sizes_by_path if path.endswith(ending)):
            votes[path.removesuffix(ending)] += 1 + (sizes_by_path[path] == sizes_by_name[name])
    if votes:
        return votes.most_common(1)[0][0]
    return folder if any(path.startswith(f"{folder}/") for path in sizes_by_path) else None


def _short_names(file_paths: Iterable[str], patterns: Sequence[str]) -> dict[str, str]:
    """Returns each file's path below its pattern's first wildcard, or else its own name.

    A name that an earlier file has is lengthened by a folder at a time.
    """
    roots = {_root(pattern) for pattern in patterns if glob.has_magic(pattern)}
    names: dict[str, str] = {}
    taken: set[str] = set()
    for path in file_paths:
        member, archive = paths.split_archive(path)
        if member.startswith(paths.WEB):
            member = member.partition("?")[0]  # A query may hold a signature.

        folder = member.rpartition("/")[0]
        while folder and folder not in roots:
            folder = folder.rpartition("/")[0]
        name = member[len(folder) + 1 :] if folder in roots else files.base_name(path)

        parts = f"{archive.removeprefix('::')}/{member}".split("/")
        depth = name.count("/") + 1
        while name in taken:
            depth += 1
            name = "/".join(parts[-depth:]) if depth <= len(parts) else f"{name}+"
        taken.add(name)
        names[path] = name
    return names
