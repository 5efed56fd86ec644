"""Takes splits out of a source's `train`, by a hash of each record.

Users rely on a record staying in its split for good, so the hash must never change.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from textmix.core import columns, projection, specs
from textmix.core.blocks import Block
from textmix.core.errors import TextmixError, choices
from textmix.core.projection import RECORD, Projection
from textmix.core.steps import Schema, Step
from textmix.formats import python_values, selection
from textmix.readers.chunks import ChunkReader, Listing, Records, StoredCounts, changed_chunks

Key = str | tuple[str, ...] | None


def _canonical(value: Any) -> Any:
    """Returns JSON data that is the same for a record in any format."""
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): _canonical(part) for key, part in value.items() if part is not None}
    if isinstance(value, np.ndarray | np.generic):
        return _canonical(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(_canonical, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def draw(value: Any, salt: int = 0) -> float:
    """Returns the hash of a record or field, as a number from 0 to 1."""
    text = json.dumps(_canonical(value), sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256(f"{salt}:{text}".encode()).digest()
    return (int.from_bytes(digest[:8]) >> 11) / (1 << 53)


def _paths(spec: specs.Spec, key: str) -> frozenset[projection.Path]:
    """Returns the paths of the values within a field, which must exist."""
    all_paths = projection.paths(spec)
    within = {path for path in all_paths if f"{'.'.join(path)}.".startswith(f"{key}.")}
    if not within:
        hint = choices(key, filter(None, map(".".join, all_paths)), "fields")
        raise TextmixError(f"with_holdout has key={key!r}, which the records lack. {hint}")
    return frozenset(within)


def _field_values(data: pa.Array, spec: specs.Spec, key: str) -> list[Any]:
    path = min(_paths(spec, key))
    for depth, name in enumerate(path):
        if ".".join(path[:depth]) == key:
            break
        data = data.field(name)
        spec = spec[name]
    return python_values.records(data, spec)


@dataclasses.dataclass(frozen=True)
class Share:
    """The records whose hash, as a number from 0 to 1, is in a range.

    Attributes:
      key: The name or dotted path of the field that is hashed. Several are hashed as a record that
        has no other fields. None is the whole record.
      low, high: The range.
      salt: How many holdouts the source has had before, so that each draws anew.
    """

    key: Key
    low: float
    high: float
    salt: int

    def kept(self, data: pa.Array, spec: specs.Spec, located: Collection[str] = ()) -> np.ndarray:
        """Returns the indices of the records that belong to the share."""
        if isinstance(self.key, str):
            values = _field_values(data, spec, self.key)
        elif self.key:
            for name in self.key:
                _paths(spec, name)
            records = python_values.records(data, spec)
            values = [selection.only(record, self.key) for record in records]
        elif located:
            content = {name: part for name, part in spec.items() if name not in located}
            values = python_values.records(data, content)
        else:
            values = python_values.records(data, spec)
        draws = np.array(list(map(functools.partial(draw, salt=self.salt), values)))
        return np.flatnonzero((self.low <= draws) & (draws < self.high))

    def step(self, schema: Schema) -> Step:
        """Returns the step for a source that has no chunks. What it leaves out is not lost."""

        def run(block: Block) -> Block:
            kept = self.kept(block.data, schema.spec)
            owners = np.searchsorted(kept, np.arange(len(block)))
            return block.regrouped(columns.take(block.data, kept), kept, owners)

        return Step("holdout", schema, run)

    def of(self, listing: Listing, wanted: Projection | None = None) -> Listing:
        """Returns the listing of the share, for a task that needs this of each record."""
        needed = wanted or python_values.read_all(listing.spec)
        if isinstance(self.key, str):
            needed = dataclasses.replace(needed, read=needed.read | _paths(listing.spec, self.key))
        else:
            needed = dataclasses.replace(needed, written=frozenset(projection.EVERY_FIELD))
        inner = listing.narrowed(needed)
        is_dict = isinstance(inner.spec, Mapping)
        drops_record = is_dict and RECORD in inner.spec and not (wanted and wanted.written)
        spec = inner.spec
        if drops_record:
            spec = {key: part for key, part in spec.items() if key != RECORD}

        def own(parse: Callable[[], Records]) -> Records:
            piece = parse()
            data = piece.data
            kept = self.kept(piece.data, listing.spec, listing.located)
            if drops_record:
                fields = {key: each for key, each in columns.fields(data).items() if key != RECORD}
                data = columns.struct(fields, len(data))
            return Records(columns.take(data, kept), piece.skipped, piece.rows[kept])

        def chunk(number: int, whole: ChunkReader) -> ChunkReader:
            def unparsed() -> Iterator[Callable[[], Records]]:
                return (functools.partial(own, parse) for parse in whole.lazy_pieces())

            def read() -> Iterator[Records]:
                return (parse() for parse in unparsed())

            return dataclasses.replace(
                whole, read=read, unparsed=unparsed, count=None, counter=None, estimator=None
            )

        return dataclasses.replace(
            inner,
            spec=spec,
            chunks=changed_chunks(inner.chunks, chunk, keeps_counts=False),
            stored=StoredCounts(),
            identity=f"{listing.identity} {self}",
            on_demand=listing.on_demand and functools.partial(self.of, listing),
        )


def settled_key(key: Any, chosen_fields: Sequence[str] | None) -> Key:
    """Checks the argument `key`, for a source that reads only `chosen_fields`, if any are given."""
    if key is None and chosen_fields:
        raise TextmixError(
            f"with_holdout needs a key, because the source reads only {list(chosen_fields)}. A "
            "source that reads other fields of the same files would hold out other records, and "
            "train on these. Pass the same key to both: the field or fields that identify a "
            f"record. key={list(chosen_fields)} gives the split by all that this source reads."
        )
    if key is None or isinstance(key, str):
        return key

    is_list = isinstance(key, list | tuple) and all(isinstance(name, str) for name in key)
    if not is_list or not key:
        raise TextmixError(
            f"with_holdout needs the name of a field, or a list of names, as its key, not {key!r}."
        )
    if set(key) == set(chosen_fields or ()):  # The whole record, so that stored digests still fit.
        return None
    return tuple(sorted(set(key)))


def shares(key: Key, given: Mapping[str, Any], salt: int) -> dict[str, Share]:
    """Returns the share of each new split, in the order given, and of what is left of `train`."""
    numbers = all(isinstance(share, int | float) and share > 0 for share in given.values())
    if not given or not numbers or sum(given.values()) >= 1:
        raise TextmixError(
            "with_holdout needs shares above 0 that add up to less than 1, such as "
            f"validation=0.01, not {dict(given)}."
        )
    edges = [0.0, *np.cumsum(list(given.values())).tolist(), 1.0]
    names = enumerate([*given, "train"])
    return {name: Share(key, edges[n], edges[n + 1], salt) for n, name in names}
