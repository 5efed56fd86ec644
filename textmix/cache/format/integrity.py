"""Checks that a cache's files are there and whole."""

import glob
import hashlib
import os
from collections.abc import Iterable

from textmix import files
from textmix.cache.format.manifest import Shard

_READ_BYTES = 32 << 20


def sizes(folder: str) -> dict[str, int]:
    """Returns the size of each Arrow file in a folder."""
    if files.is_remote(folder):
        listed = files.match(files.join(glob.escape(folder), "*.arrow"))
        return {files.base_name(file.path): file.size for file in listed}

    # Every run waits for this, and `files.match` takes five times as long for each file.
    sizes_by_name = {}
    try:
        with os.scandir(files.paths.local_path(folder)) as entries:
            for entry in entries:
                try:
                    sizes_by_name[entry.name] = entry.stat().st_size
                except FileNotFoundError:  # A build has just renamed it, or it is a broken link.
                    continue
    except FileNotFoundError:
        return {}
    return {name: size for name, size in sizes_by_name.items() if name.endswith(".arrow")}


def sizes_of(folder: str, shards: Iterable[Shard]) -> dict[str, int]:
    """Like `sizes`, but asks for a few files by name."""
    patterns = [glob.escape(files.join(folder, shard.file)) for shard in shards]
    listed = [file for pattern in patterns for file in files.match(pattern)]
    return {files.base_name(file.path): file.size for file in listed}


def size_faults(folder: str, shards: Iterable[Shard]) -> list[str]:
    """Returns what is wrong with some files, as far as their sizes tell."""
    present = sizes(folder)
    faults = []
    for shard in shards:
        size = present.get(shard.file)
        if size != shard.bytes:
            state = "is missing" if size is None else f"has {size} bytes, not {shard.bytes}"
            faults.append(f"the shard {files.join(folder, shard.file)} {state}.")
    return faults


def content_fault(folder: str, shard: Shard) -> str | None:
    """Reads all of a file, and says what is wrong with it, if anything is."""
    path = files.join(folder, shard.file)
    digest = hashlib.sha256()
    try:
        for start in range(0, shard.bytes, _READ_BYTES):
            digest.update(files.read(path, start, start + _READ_BYTES))
    except OSError as error:
        return str(error)
    if digest.hexdigest() != shard.sha256:
        return f"the shard {path} fails its checksum."
    return None


def holds(folder: str, shard: Shard) -> bool:
    """Returns whether a folder has a file already, with the right size and digest."""
    has_size = sizes_of(folder, [shard]).get(shard.file) == shard.bytes
    return has_size and content_fault(folder, shard) is None
