"""The names that a cache gives its source's files. See `sources.names`."""

from collections.abc import Sequence

from textmix import files
from textmix.cache.format import ledger as ledgers
from textmix.cache.format.ledger import Ledger
from textmix.cache.format.manifest import Split
from textmix.definitions import TaskDefinition
from textmix.sources import names
from textmix.sources.names import Naming


def stored(folder: str, version: str, split: str) -> list[str]:
    """Returns the names of a version's source files, if it knows them."""
    ledger = ledgers.read(folder, version).get(split)
    return [file.name for file in ledger.files] if ledger else []


def folder_of(task: TaskDefinition, split: str, naming: Naming) -> str | None:
    """Returns what a manifest stores of a naming."""
    if naming.folder is not None:
        return naming.folder
    return names.shared_folder(task.source._file_patterns(split))


def kept_naming(
    task: TaskDefinition, split: str, cached: Split, ledger: Ledger, listed: Sequence[files.File]
) -> Naming:
    """Returns the naming of a cache's next version."""
    if cached.source.get("folder") is None:  # It has whole URLs, or the short names of 0.2.0.
        return names.SHARED
    sizes = {file.name: file.size for file in ledger.files}
    folder = names.kept_folder(cached.source["folder"], sizes, listed)
    return names.SHARED if folder == folder_of(task, split, names.SHARED) else Naming(folder)


def present(
    task: TaskDefinition, split: str, cached: Split, ledger: Ledger, listed: Sequence[files.File]
) -> list[str]:
    """Returns what a version would call the source's present files."""
    naming = names.SHORT
    if "folder" in cached.source:
        naming = kept_naming(task, split, cached, ledger, listed)
    by_path = task.source._file_names(split, listed, naming)
    return [by_path[file.path] for file in listed]
