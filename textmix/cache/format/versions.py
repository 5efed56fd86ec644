"""The versions of a cache. `manifest.json` is the newest, and `versions/` holds them all."""

import contextlib
import errno
import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
from absl import logging

from textmix import files
from textmix.cache.format import ledger, manifest
from textmix.cache.format.ledger import Ledger
from textmix.cache.format.manifest import Manifest
from textmix.core.errors import TextmixError

SUBSETS = "subsets"  # The folder with the lists of subsets.
# The files that builds of any format write. Nothing else in a folder is ever removed.
_WRITTEN_BY_BUILDS = re.compile(
    r".+-([0-9a-f]{12}|[0-9a-f]{24})(\.tokens)?\.arrow|receipt-.+\.json|\..+\.partial"
)
_RECEIPT = re.compile(r"[0-9a-f]{24}\.json|\..+\.partial")
# How NFS and Lustre mounts without locks answer. 524 is the Linux kernel's own ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)


def _path(folder: str, version: str) -> str:
    return files.join(folder, "versions", f"{version}.json")


def _listed(folder: str, *pattern: str) -> list[files.File]:
    return files.match(files.join(glob.escape(folder), *pattern))


def newest(folder: str) -> Manifest | None:
    """Returns the published version, unless there is none that can be understood."""
    with contextlib.suppress(FileNotFoundError, manifest.Damaged):
        return manifest.read(folder)
    return None


def names(folder: str) -> list[str]:
    """Returns the names of the versions that are kept in `versions/`, newest first."""
    stems = [files.base_name(file.path)[:-5] for file in _listed(folder, "versions", "*.json")]
    kept = [stem for stem in stems if manifest.VERSION_NAME.fullmatch(stem)]
    return sorted(kept, key=manifest.number_of, reverse=True)


def named(folder: str, version: str) -> Manifest | None:
    """Returns a version, if the folder has it."""
    if not manifest.VERSION_NAME.fullmatch(version):
        raise TextmixError(f"{version!r} is not the name of a cache's version.")
    with contextlib.suppress(FileNotFoundError):
        return manifest.read_file(_path(folder, version))
    latest = newest(folder)  # A cache of format 1 or 2 has only its manifest.
    return latest if latest and latest.version == version else None


def every(folder: str) -> Iterator[Manifest]:
    """Yields each version that can be understood, newest first."""
    latest = newest(folder)
    if latest:
        yield latest
    for name in names(folder):
        if latest is None or name != latest.version:
            with contextlib.suppress(FileNotFoundError, manifest.Damaged):
                yield manifest.read_file(_path(folder, name))


@contextlib.contextmanager
def alone(folder: str) -> Iterator[None]:
    """Lets one process at a time publish or prune in a folder, if its file system has locks."""
    if files.is_remote(folder):
        yield
        return
    path = Path(files.locate(folder)[1])
    path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            # A file that stands for a lock would outlast a killed build, and block all later ones.
            stack.enter_context(filelock.FileLock(path / ".lock", fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            logging.info("%s has no locks, so nothing keeps two builds apart: %s", folder, error)
        yield


def publish(folder: str, new: Manifest, ledgers: dict[str, Ledger]) -> None:
    """Makes a version the newest, in one step. The one before stays readable."""
    old = newest(folder)
    if old and old.format_version < 3:
        files.write(_path(folder, old.version), files.read(files.join(folder, manifest.NAME)))
    text = new.to_bytes()
    ledger.write(folder, new.version, ledgers)
    files.write(_path(folder, new.version), text)
    files.write(files.join(folder, manifest.NAME), text)


def remove_unfinished(folder: str, job_keys: set[str]) -> None:
    """Removes what killed runs of some finished jobs have left."""
    if files.is_remote(folder):
        return
    for file in _listed(folder, ".*.partial"):
        if files.base_name(file.path).split(".")[1] in job_keys:
            files.remove(file.path)


class Pruned(NamedTuple):
    versions: int
    bytes: int


def prune(folder: str) -> Pruned:
    """Removes all versions but the newest, and whatever unfinished builds have left."""
    with alone(folder):
        latest = manifest.read(folder)
        needed = {file.file for file in latest.files()}
        old_names = set(names(folder)) - {latest.version}

        # The lists go first, so that no version is left that names a missing shard.
        lists = [
            file
            for file in _listed(folder, "versions", "*")
            if files.base_name(file.path).partition(".")[0] in old_names
        ]
        for file in [*_listed(folder, "jobs", "*"), *_listed(folder, "jobs", ".*")]:
            if _RECEIPT.fullmatch(files.base_name(file.path)):
                lists.append(file)
        spare = []
        for file in [*_listed(folder, "*"), *_listed(folder, ".*")]:
            name = files.base_name(file.path)
            if _WRITTEN_BY_BUILDS.fullmatch(name) and name not in needed:
                spare.append(file)
        contents = {split.content_digest for split in latest.splits.values()}
        for file in _listed(folder, SUBSETS, "*", "*.rows"):
            if file.path.split("/")[-2] not in contents:
                spare.append(file)

        for removed in (lists, spare):
            files.map_requests(files.remove, [file.path for file in removed], [folder])
    return Pruned(len(old_names), sum(file.size for file in lists + spare))
