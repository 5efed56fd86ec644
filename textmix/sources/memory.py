"""The source for examples that are already in Python."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, specs
from textmix.core.errors import TextmixError
from textmix.core.projection import RECORD, Projection, paths
from textmix.files.storage import PIECE_BYTES
from textmix.formats import python_values
from textmix.readers.chunks import ChunkReader, Listing, Location, Records
from textmix.sources.base import ChunkedSource


def _column(values: list[Any], name: str, exact: bool) -> tuple[specs.Spec, pa.Array]:
    """Returns the spec and column of one feature's values, typed as `tf.constant` would.

    With `exact`, Python floats take 64 bits if 32 would print otherwise.
    """
    values = [value.numpy() if hasattr(value, "numpy") else value for value in values]
    if values and all(isinstance(value, Mapping) for value in values):
        for index, value in enumerate(values):
            if value.keys() != values[0].keys():
                raise TextmixError(
                    f"{name}[{index}] has the keys {list(value)}, but the first has "
                    f"{list(values[0])}. Give every example the same keys."
                )
        by_key = {
            key: _column([value[key] for value in values], f"{name}[{key!r}]", exact)
            for key in values[0]
        }
        data = columns.struct({key: column for key, (_, column) in by_key.items()}, len(values))
        return {key: spec for key, (spec, _) in by_key.items()}, data
    if values and all(isinstance(v, list | tuple) or np.ndim(v) > 0 for v in values):
        inner, flat = _column([item for value in values for item in value], name, exact=False)
        lengths = np.array([len(value) for value in values], np.int64)
        return _sequence(inner, flat, lengths)
    kinds = {str if isinstance(value, str | bytes) else type(value) for value in values}
    if kinds == {str}:
        return specs.TEXT, pa.array(values, pa.large_binary())
    numbers = np.array(values) if all(map(np.isscalar, values)) else None
    if numbers is None or numbers.dtype.kind not in "biuf" or (bool in kinds and len(kinds) > 1):
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TextmixError(f"{name} holds {names}. Give text, numbers, or lists of one of them.")
    if kinds <= {int}:
        fits = np.array_equal(numbers, numbers.astype(np.int32))
        numbers = numbers.astype(np.int32) if fits else numbers
    elif kinds <= {int, float}:
        with np.errstate(over="ignore"):
            narrow = numbers.astype(np.float32)
        if not exact or _prints_as(narrow, numbers):
            numbers = narrow
    return specs.dense([], numbers.dtype), columns.from_numpy(numbers)


def _prints_as(narrow: np.ndarray, numbers: np.ndarray) -> bool:
    return np.array_equal(narrow.astype(str).astype(np.float64), numbers, equal_nan=True)


def _sequence(
    inner: specs.Spec, flat: pa.Array, lengths: np.ndarray
) -> tuple[specs.Spec, pa.Array]:
    """Adds a dimension. A list of dicts becomes a dict of lists, as in TFDS."""
    if isinstance(inner, dict):
        by_key = {key: _sequence(spec, flat.field(key), lengths) for key, spec in inner.items()}
        data = columns.struct({key: column for key, (_, column) in by_key.items()}, len(lengths))
        return {key: spec for key, (spec, _) in by_key.items()}, data
    shape = [None, *inner.shape]
    if inner.rank:
        widths = np.unique(columns.lengths(flat))
        if inner.kind == "ragged" or len(widths) > 1:
            return specs.ragged([None] * len(shape), inner.dtype), columns.rows(flat, lengths)
        shape[1] = int(widths[0])
    return specs.dense(shape, inner.dtype), columns.rows(flat, lengths)


def _is_json(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(key, str) and _is_json(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_json, value))
    return isinstance(value, str | int | float | None)


def _columns_change(value: Any, in_list: bool = False) -> bool:
    """Says whether a value comes back otherwise from columns: a float, or a list of dicts."""
    if isinstance(value, Mapping):
        return in_list or any(map(_columns_change, value.values()))
    if isinstance(value, list | tuple):
        return bool(value) and _columns_change(value[0], in_list=True)
    return type(value) is float and not in_list


@dataclasses.dataclass(frozen=True)
class _Split:
    """The examples of one split.

    Attributes:
      examples: As they were given, if a step could not get them back from `data`. Else None.
      spec: That of one example.
      data: The column of all examples, if they all have the same keys and types. Else None.
    """

    examples: list[Any] | None
    spec: specs.Spec
    data: pa.Array | None

    @classmethod
    def of(cls, examples: list[Any], name: str) -> "_Split":
        are_dicts = all(isinstance(example, Mapping) for example in examples)
        try:
            spec, data = _column(examples, name, exact=True)
        except TextmixError:
            if not are_dicts or not _is_json(examples):
                raise
            return cls(copy.deepcopy(examples), python_values.infer(examples), None)
        if are_dicts and any(map(_columns_change, examples)):
            return cls(copy.deepcopy(examples), spec, data)
        return cls(None, spec, data)

    def column(self, start: int, stop: int, demand: Projection | None) -> pa.Array:
        """Returns some examples with what a task needs of them. None is every field."""
        if self.data is None:
            examples = (self.examples or [])[start:stop]
            wanted = demand or Projection(kept=paths(self.spec))
            return python_values.to_column(examples, self.spec, wanted, lambda row, path: True)

        data = self.data.slice(start, stop - start)
        examples = (self.examples or [])[start:stop]
        if examples and demand:
            data = python_values.with_null_bits(data, examples, demand.nulls)
        if not self.gives_records(demand):
            return data
        restated = map(_restated, python_values.records(data, self.spec), examples)
        records = python_values.record_column(restated)
        return columns.struct(columns.fields(data) | {RECORD: records}, len(data))

    def gives_records(self, demand: Projection | None) -> bool:
        return bool(self.examples and demand and demand.written)

    @functools.cached_property
    def weights(self) -> np.ndarray:
        if self.data is None:
            return columns.weights(python_values.record_column(self.examples or []))
        return columns.weights(self.data)

    @functools.cached_property
    def digest(self) -> str:
        if self.data is None:
            return hashlib.sha256(json.dumps(self.examples, default=dict).encode()).hexdigest()
        return hashlib.sha256(pa.record_batch([self.data], ["example"]).serialize()).hexdigest()


def _restated(from_columns: dict[str, Any], example: Mapping[str, Any]) -> python_values.Restated:
    """Tokens stay the NumPy arrays that the columns give."""
    restated = python_values.Restated(from_columns)
    restated.written = {}
    for key, value in example.items():
        is_changed = _columns_change(value) or isinstance(from_columns[key], dict)
        restated.written[key] = value if is_changed and _is_json(value) else from_columns[key]
    return restated


class InMemoryDataSource(ChunkedSource):
    """Examples given as `{split: list of dicts}`.

    Python integers become int32 and floats float32, or take 64 bits if a value needs them. Floats
    in lists are always float32. NumPy values keep their type. Dicts whose keys or types differ are
    read as JSON Lines would be. An empty split takes its features from another split.
    """

    _has_columns = True

    def __init__(self, split_to_examples: Mapping[str, Iterable[Any]]):
        if not isinstance(split_to_examples, Mapping):
            raise TextmixError("Give the examples by split, as {'train': [example, ...]}.")
        super().__init__(split_to_examples)
        listed = {split: list(examples) for split, examples in split_to_examples.items()}
        self._filled = {split: _Split.of(rows, split) for split, rows in listed.items() if rows}

    @property
    def _data(self) -> dict[str, tuple[specs.Spec, pa.Array]]:
        """The spec and the whole column of each split that has examples."""
        return {
            name: (split.spec, split.column(0, len(split.weights), None))
            for name, split in self._filled.items()
        }

    def _list(self, split: str) -> Listing:
        if split not in self._filled:
            return Listing(next((other.spec for other in self._filled.values()), {}), [])
        return _listing(self._filled[split], None)


def _listing(split: _Split, demand: Projection | None) -> Listing:
    def chunk(start: int, stop: int) -> ChunkReader:
        def read() -> Iterator[Records]:
            yield Records(split.column(start, stop, demand))

        def where(record: int) -> Location:
            return Location(None, start + record + 1, "example")

        return ChunkReader(read, PIECE_BYTES, where, stop - start)

    ends = np.cumsum(split.weights)
    edges = [0, *(np.flatnonzero(np.diff(ends // PIECE_BYTES)) + 1).tolist(), len(ends)]
    chunks = [chunk(start, stop) for start, stop in itertools.pairwise(edges)]
    listing = Listing(split.spec, chunks, identity=split.digest)
    if split.examples:
        listing = dataclasses.replace(listing, on_demand=functools.partial(_listing, split))
        if demand and demand.nulls:
            listing = dataclasses.replace(listing, spec=split.spec | python_values.NULL_BITS_SPEC)
    if not split.gives_records(demand):
        return listing
    # Records that only repeat the columns do not count towards a shuffle's pool.
    repeated = () if split.data is None else (RECORD,)
    return dataclasses.replace(listing, spec=listing.spec | {RECORD: specs.TEXT}, located=repeated)
