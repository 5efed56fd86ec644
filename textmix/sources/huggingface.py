"""A source over Hugging Face datasets."""

import dataclasses
import glob
import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix import files, fingerprints
from textmix.core.errors import TextmixError, choices, import_extra
from textmix.core.projection import Projection
from textmix.files.storage import PIECE_BYTES
from textmix.formats import row_ranges, selection, tables
from textmix.formats.bad_records import MAX_SKIPPED_SHARE, BadRecords, OnError
from textmix.readers.chunks import ChunkReader, Listing
from textmix.sources.base import ChunkedSource

_MAX_CHUNKS = 100_000
_WHOLLY_HASHED = 256 << 20
_HASHED_ROWS = 1024


def _is_saved(path: str) -> bool:
    return any(files.exists(files.join(path, name)) for name in ("dataset_dict.json", "state.json"))


def _split_names(spec: Any) -> list[str]:
    """Returns the names in a description such as `train[:10%]+test`."""
    return [part.partition("[")[0].strip() for part in str(spec).split("+")]


def _identity(rows: Any, names: list[str], size: int) -> tuple[list[files.File], str]:
    """Returns the files that identify a dataset, and a digest of its rows, or of some of them.

    The library's own fingerprint changes whenever a file is touched or copied.
    """
    if fingerprints.current_rules() == 1:
        return [], rows._fingerprint
    paths = [glob.escape(each["filename"]) for each in rows.cache_files] * (size > _WHOLLY_HASHED)
    view = rows.with_format("arrow", columns=names)
    total = hashlib.sha256(b"%d" % len(rows))
    parts = (view[at : at + _HASHED_ROWS] for at in range(0, len(rows), _HASHED_ROWS))
    if paths and len(rows):
        parts = (
            view[[at]] for at in np.linspace(0, len(rows) - 1, _HASHED_ROWS, dtype=int).tolist()
        )
    for part in parts:
        for batch in part.combine_chunks().take(np.arange(len(part))).to_batches():
            total.update(batch.serialize())
    return files.require(paths) if paths else [], total.hexdigest()[:32]


class HuggingFaceDataSource(ChunkedSource):
    """Reads the rows of Hugging Face datasets, as `ParquetDataSource` would. Needs the extra.

    Args:
      dataset: What `datasets.load_dataset` takes as its path, or a folder that `save_to_disk`
        wrote. Or a dict from each split to one of these or to a `datasets.Dataset`, such as a
        `DatasetDict`. Nothing is loaded until it is needed.
      name: The dataset's configuration.
      splits: The splits to offer, or a dict from each to a split of the dataset, which may be a
        slice such as "train[:90%]". By default, all.
      fields: The columns to read, as names or dotted paths. By default, all.
      load_kwargs: More arguments for `datasets.load_dataset`, such as `revision`.
      caching_permitted: Whether tasks over this source may be cached.
      on_error: "skip" counts and skips the rows that hold a null.
      max_skipped_share: The share of skipped rows past which reading stops.
      defaults: The value of each field that may be missing or null, by name or dotted path.
    """

    _has_columns = True

    def __init__(
        self,
        dataset: files.PathLike | Mapping[str, Any],
        name: str | None = None,
        *,
        splits: Iterable[str] | Mapping[str, str] | None = None,
        fields: Iterable[str] | None = None,
        load_kwargs: Mapping[str, Any] | None = None,
        caching_permitted: bool = True,
        on_error: OnError = "raise",
        max_skipped_share: float = MAX_SKIPPED_SHARE,
        defaults: Mapping[str, Any] | None = None,
    ):
        if not isinstance(dataset, Mapping | str) and not hasattr(dataset, "__fspath__"):
            raise TextmixError(
                f"Expected a dataset's name or a dict of splits, not a {type(dataset).__name__}. "
                "Pass {'train': dataset}."
            )
        own = dataset if isinstance(dataset, Mapping) else ()
        super().__init__(own if splits is None else splits, None, caching_permitted)
        self._dataset = dataset
        self._name = name
        self._split_map = dict(splits) if isinstance(splits, Mapping) else {}
        self._fields = tables.as_fields(fields)
        self._load_kwargs = dict(load_kwargs or {})
        if self._load_kwargs.get("streaming"):
            raise TextmixError(
                "A streaming dataset cannot be counted, sharded or resumed. Leave streaming out, "
                "or read its files with ParquetDataSource."
            )
        self._defaults = selection.as_defaults(defaults)
        self._bad = BadRecords(on_error, max_skipped_share)
        self._loaded: dict[tuple[str, str | None], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaded": {}}

    @property
    def splits(self) -> Sequence[str]:
        if self._splits or isinstance(self._dataset, Mapping):
            return self._splits
        whole = self._load(self._dataset, None)
        return tuple(map(str, whole)) if isinstance(whole, Mapping) else ("train",)

    def _load(self, path: files.PathLike, split: str | None) -> Any:
        datasets = import_extra("datasets", "huggingface")
        key = path, split = files.as_patterns(path)[0], split
        if key not in self._loaded:
            try:
                if _is_saved(path):
                    self._loaded[key] = datasets.load_from_disk(path)
                else:
                    options = {"split": split, **self._load_kwargs}
                    self._loaded[key] = datasets.load_dataset(path, self._name, **options)
            except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
                raise TextmixError(f"Cannot load the dataset {path!r}: {error}") from error
        return self._loaded[key]

    def _rows(self, split: str) -> Any:
        """Returns a split's rows. `load_dataset` takes a slice itself; saved datasets do not."""
        spec = str(self._split_map.get(split, split))
        dataset = self._dataset
        is_loaded = isinstance(dataset, Mapping) or _is_saved(files.as_patterns(dataset)[0])
        if not is_loaded or not re.search(r"[\[+]", spec):
            return self._whole(split, spec)
        datasets = import_extra("datasets", "huggingface")
        wholes = {name: self._whole(split, name) for name in _split_names(spec)}
        try:
            sizes = {name: len(rows) for name, rows in wholes.items()}
            parts = datasets.ReadInstruction.from_spec(spec).to_absolute(sizes)
        except ValueError as error:
            raise TextmixError(f"Cannot take {spec!r} of the dataset: {error}") from error
        taken = [wholes[part.splitname].select(range(part.from_, part.to)) for part in parts]
        return datasets.concatenate_datasets(taken) if len(taken) > 1 else taken[0]

    def _whole(self, split: str, inner: str) -> Any:
        datasets = import_extra("datasets", "huggingface")
        dataset = self._dataset
        if not isinstance(dataset, Mapping):
            path = files.as_patterns(dataset)[0]
            dataset = self._load(dataset, inner)
            names = {n for s in self._splits for n in _split_names(self._split_map.get(s, s))}
            if len(names) > 1 and not isinstance(dataset, Mapping) and _is_saved(path):
                raise TextmixError(
                    f"{path} holds one split, so {sorted(names)} would be the same rows. Take "
                    "slices, as in splits={'train': 'train[:90%]', 'test': 'train[90%:]'}."
                )
        elif inner in dataset and not isinstance(dataset[inner], datasets.Dataset):
            dataset = dataset[inner]
            if isinstance(dataset, str) or hasattr(dataset, "__fspath__"):
                dataset = self._load(dataset, None)
                if isinstance(dataset, Mapping) and len(dataset) == 1:
                    (dataset,) = dataset.values()
        if isinstance(dataset, Mapping):
            if inner not in dataset:
                hint = choices(inner, dataset, "splits")
                raise TextmixError(f"The dataset has no split {inner!r}. {hint}")
            dataset = dataset[inner]
        if not isinstance(dataset, datasets.Dataset):
            raise TextmixError(
                f"Split {split!r} is a {type(dataset).__name__}. Give a datasets.Dataset, or wrap "
                "a stream in a FunctionDataSource."
            )
        return dataset

    def _list(self, split: str) -> Listing:
        rows = self._rows(split)
        origin = f"Hugging Face split {split!r}"
        if rows.format["type"] == "custom":
            raise TextmixError(f"{origin} has a transform. Apply it with dataset.map instead.")
        chosen = selection.of_tables([rows.data.schema], self._fields, self._defaults, origin)
        stored = sum(rows.data.column(name).nbytes for name in chosen.needed(rows.column_names))
        row_bytes = max(1.0, stored / max(rows.data.num_rows, 1))
        piece_rows = math.ceil(PIECE_BYTES / row_bytes)
        step = piece_rows * max(1, math.ceil(len(rows) / piece_rows / _MAX_CHUNKS))
        paths = list(tables.leaves(chosen.kind))
        names = chosen.needed(rows.column_names) if self._fields else rows.column_names
        data_files, content = _identity(rows, names, rows.data.nbytes)
        options = ("huggingface", content, paths, self._bad.skips)
        identity = repr((*options, self._defaults) if self._defaults else options)

        def listing(demand: Projection | None) -> Listing:
            own = dataclasses.replace(chosen, demand=demand)
            names = own.needed(rows.column_names) or rows.column_names[:1]
            view = rows.with_format("arrow", columns=names)

            def chunk(start: int) -> ChunkReader:
                stop = min(start + step, len(rows))

                def read() -> Iterator[pa.Table]:
                    starts = range(start, stop, piece_rows)
                    return (view[at : min(at + piece_rows, stop)] for at in starts)

                size = int((stop - start) * row_bytes)
                part = row_ranges.RowRange(origin, read, size, start, stop - start)
                return row_ranges.chunk(part, own.decode, self._bad, "row")

            chunks = list(map(chunk, range(0, len(rows), step)))
            return Listing(own.spec, chunks, data_files, identity, self._bad.max_share, (), listing)

        return listing(None)
