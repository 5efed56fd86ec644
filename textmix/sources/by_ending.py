"""Chooses the class of source that reads some files, by the ending of their patterns."""

from collections.abc import Mapping
from typing import Any

from textmix import files
from textmix.core.errors import TextmixError
from textmix.files import storage
from textmix.formats import datatrove
from textmix.sources.csv import CsvDataSource
from textmix.sources.jsonl import JsonlDataSource
from textmix.sources.parquet import ParquetDataSource
from textmix.sources.patterns import PatternSource, as_patterns, by_split, check_splits
from textmix.sources.text import TextLineDataSource
from textmix.sources.tokens import DatatroveDataSource, MegatronDataSource, TokenArrayDataSource

Splits = Mapping[str, list[str]]

_SOURCES: dict[str, type[PatternSource]] = {
    "jsonl": JsonlDataSource,
    "json": JsonlDataSource,
    "ndjson": JsonlDataSource,
    "parquet": ParquetDataSource,
    "csv": CsvDataSource,
    "tsv": CsvDataSource,
    "txt": TextLineDataSource,
    "npy": TokenArrayDataSource,
    "bin": TokenArrayDataSource,
    "idx": MegatronDataSource,
    "ds": DatatroveDataSource,
}


def as_splits(given: Any) -> Splits:
    """Returns the patterns of each split, from a pattern, a list or a dict of those."""
    splits = by_split(given)
    check_splits(splits)
    return {str(split): as_patterns(split, patterns) for split, patterns in splits.items()}


def _source_class(pattern: str) -> type[PatternSource]:
    ending = storage.format_ending(pattern)
    if ending not in _SOURCES and files.match(datatrove.data_pattern(pattern)):
        return DatatroveDataSource
    if ending not in _SOURCES:
        endings = ", ".join(f".{ending}" for ending in _SOURCES)
        raise TextmixError(
            f"the ending of {pattern!r} names no format. End the pattern with one of {endings}, "
            "as in 'data/*.jsonl.gz'. For other files pass a source in its place, such as "
            "textmix.JsonlDataSource({'train': pattern})."
        )
    if pattern.endswith(".bin") and files.match(pattern.removesuffix(".bin") + ".idx"):
        return MegatronDataSource
    return _SOURCES[ending]


def source_class(splits: Splits) -> type[PatternSource]:
    """Returns the one class that reads all the splits. It lists `.bin` files and folders."""
    patterns = [pattern for listed in splits.values() for pattern in listed]
    if not patterns:
        raise TextmixError("the list of files is empty. Give at least one path or pattern.")

    classes = files.map_requests(_source_class, patterns, patterns)
    for pattern, other in zip(patterns, classes, strict=True):
        if other is not classes[0]:
            raise TextmixError(
                f"{patterns[0]!r} is for a {classes[0].__name__}, but {pattern!r} is for a "
                f"{other.__name__}. Add a task for each format, and mix them."
            )
    return classes[0]


def first_file(splits: Splits) -> Splits | None:
    """Returns the split `train` of only the first file, or None if no file is there yet."""
    for patterns in splits.values():
        if patterns and (matches := files.match(patterns[0])):
            return {"train": [matches[0].path]}
    return None
