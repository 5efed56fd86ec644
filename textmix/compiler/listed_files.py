"""Refuses a list of excluded documents that calls a file by another name than its ids do.

Such ids would match nothing, and the documents would be trained on. An id of a file that is not
there under any name is no error, as the file may have been deleted.
"""

from collections.abc import Mapping, Sequence

from textmix import files
from textmix.cache import file_names
from textmix.cache.format import ledger, shards
from textmix.cache.read.splits import CachedSplit
from textmix.core.errors import TextmixError, task_label
from textmix.definitions import TaskDefinition
from textmix.readers.exclusions import Exclusions
from textmix.sources import names
from textmix.sources.names import Naming
from textmix.sources.tokens import TokenArrayDataSource


def _source_files(task: TaskDefinition, split: str) -> Sequence[files.File]:
    try:
        return task.source._contents(split)[0]
    except Exception:  # A user's source may fail in any way, and a cache can do without it.
        return ()


def _names(
    task: TaskDefinition, split: str, listed: Sequence[files.File], naming: Naming
) -> list[str]:
    by_path = task.source._file_names(split, listed, naming) if listed else {}
    return [by_path[file.path] for file in listed]


def in_source(task: TaskDefinition, split: str, naming: Naming) -> list[str]:
    """Returns the names of the files in the ids of a task that is read from its source."""
    return _names(task, split, _source_files(task, split), naming)


def _misnamed(
    exclusions: Exclusions, own_names: Sequence[str], by_other_name: Mapping[str, str]
) -> dict[str, str]:
    """Returns the listed names that no id has, each with the file that it stands for."""
    unknown = by_other_name.keys() - set(own_names)
    return {name: by_other_name[name] for name in exclusions.named_files(sorted(unknown))}


def _other_name(task: TaskDefinition, split: str, listed_name: str, name: str) -> TextmixError:
    return TextmixError(
        f"{task_label(task.name, split)}its list of excluded documents names the file "
        f"{listed_name!r}, which the ids call {name!r}. Those documents would not be excluded. "
        f"Write {name!r} in the list."
    )


def _is_of_raw_tokens(task: TaskDefinition) -> bool:
    return isinstance(task.source._innermost, TokenArrayDataSource)


def _check_numbers(
    task: TaskDefinition, split: str, exclusions: Exclusions, own: Sequence[str], has_offsets: bool
) -> None:
    """Refuses a list that counts the documents of raw token files otherwise than the ids do."""
    for name in exclusions.misnumbered_files(own, has_offsets):
        why = (
            f"by their numbers, as in '{name}:3', but the ids of a raw token file now have the "
            f"offset of a document's first token, as in '{name}@8120'"
        )
        if not has_offsets:
            why = (
                f"by their offsets, as in '{name}@8120', but this run or cache was begun by an "
                f"earlier textmix, and its ids have the documents' numbers, as in '{name}:3'"
            )
        raise TextmixError(
            f"{task_label(task.name, split)}its list of excluded documents names some {why}. "
            "Those documents would not be excluded. Write the list in the form that the ids have."
        )


def check_source(task: TaskDefinition, split: str, exclusions: Exclusions, naming: Naming) -> None:
    listed = _source_files(task, split) if len(exclusions.file_hashes) else ()
    own_names = _names(task, split, listed, naming)
    other_names = _names(task, split, listed, names.SHARED if naming.is_short else names.SHORT)
    by_other_name = dict(zip(other_names, own_names, strict=True))
    for listed_name, name in _misnamed(exclusions, own_names, by_other_name).items():
        raise _other_name(task, split, listed_name, name)
    if _is_of_raw_tokens(task):
        _check_numbers(task, split, exclusions, own_names, has_offsets=not naming.is_short)


def check_cache(task: TaskDefinition, cached: CachedSplit, exclusions: Exclusions) -> None:
    split = cached.name
    if _is_of_raw_tokens(task) and len(exclusions.file_hashes) and cached.split.shards:
        first = shards.OpenShards(cached.folder, cached.split.shards, cached.split.edges)
        has_offsets = any(unit == "token" for _, unit in first.field_file(0).sources)
        stored_names = file_names.stored(cached.folder, cached.version, split)
        _check_numbers(task, split, exclusions, stored_names, has_offsets)

    listed = _source_files(task, split) if len(exclusions.file_hashes) else ()
    split_ledger = ledger.read(cached.folder, cached.version).get(split) if listed else None
    if split_ledger is None:
        return

    cached_names = [file.name for file in split_ledger.files]
    present_names = file_names.present(task, split, cached.split, split_ledger, listed)
    # Below a folder that the cache has kept, a deleted file's name may be another's short one.
    has_kept_folder = file_names.kept_naming(task, split, cached.split, split_ledger, listed).folder
    by_other_name: dict[str, str] = {}
    for naming in [names.SHARED] if has_kept_folder else [names.SHORT, names.SHARED]:
        by_other_name |= zip(_names(task, split, listed, naming), present_names, strict=True)
    by_other_name |= zip(present_names, present_names, strict=True)

    vanished = sorted(set(cached_names).difference(present_names))
    for listed_name, name in _misnamed(exclusions, cached_names, by_other_name).items():
        if name in cached_names:
            raise _other_name(task, split, listed_name, name)
        if vanished:
            raise TextmixError(
                f"{task_label(task.name, split)}its list of excluded documents names the file "
                f"{listed_name!r}, which the cache in {cached.folder} does not know. If "
                f"{vanished[0]!r} or another file was renamed, those documents would not be "
                "excluded. Run `textmix cache`, which brings the ids up to date."
            )
