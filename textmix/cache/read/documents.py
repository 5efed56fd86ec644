"""Says which document each cached example is from, and where that is in the source."""

import functools
from collections.abc import Iterator

import numba
import numpy as np
import pyarrow as pa

from textmix.cache.format import layout, shards
from textmix.cache.format.layout import weighted_sum
from textmix.cache.format.manifest import Split
from textmix.core import columns, specs
from textmix.core.addresses import pointer
from textmix.core.compiled import compiled
from textmix.formats import id_fields
from textmix.readers import document_ids
from textmix.readers.chunk_cache import Holder, Span, SpanArrays
from textmix.readers.chunks import Location


@compiled
def _looked_up(origins: np.ndarray, spans: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, int]:
    """Returns the rows' hashes, and the index of one that fails its checksum, or -1.

    `origins` has, for each span, the addresses that the hash and the checksum of the split's row 0
    would have, and whether the hashes are still to be checked.
    """
    hashes = np.empty(len(rows), np.int64)
    for index in range(len(rows)):
        hash_origin, checksum_origin, is_unchecked = origins[spans[index]]
        address = hash_origin + 8 * rows[index]
        hashes[index] = numba.carray(pointer(address), 1, np.int64)[0]
        if is_unchecked:
            stored = numba.carray(pointer(checksum_origin + 4 * rows[index]), 1, np.uint32)[0]
            if weighted_sum(numba.carray(pointer(address), 2, np.uint32)) != stored:
                return hashes, index
    return hashes, -1


class _StoredField:
    """The ids of a cache of format 1 or 2, which has them only if it kept the source's field."""

    def __init__(self, opened: shards.OpenShards, spec: specs.Spec, path: tuple[str, ...]):
        self._opened = opened
        self._path = path
        self._kinds = {path[0]: specs.empty(spec[path[0]]).type}

    def ids(self, rows: range) -> Iterator[tuple[int, pa.Array]]:
        for first, features in self._opened.columns(self._kinds, rows):
            data = columns.struct(features, len(features[self._path[0]]))
            yield first, id_fields.stated_ids(data, self._path)

    def hashes(self, rows: range) -> Iterator[tuple[int, np.ndarray]]:
        for first, ids in self.ids(rows):
            yield first, np.where(columns.lengths(ids) > 0, document_ids.hashes(ids), 0)


def _read_spans(source: shards.OpenShards | _StoredField, rows: range) -> list[Span]:
    read = source.hashes if isinstance(source, _StoredField) else source.document_hashes
    spans = []
    for first, hashes in read(rows):
        origin = hashes.__array_interface__["data"][0] - 8 * first
        spans.append(Span(range(first, first + len(hashes)), hashes, [origin, 0, False]))
    return spans


def _stored_id_path(split: Split, id_field: str) -> tuple[str, ...] | None:
    if split.weight is not None:  # It has format 3 or a later one, and so its own ids.
        return None
    return id_fields.path_in(specs.from_json(split.spec), id_field)


def has_ids(split: Split, id_field: str) -> bool:
    """Returns whether the ids of a cached split's documents are known."""
    return split.has_ids or _stored_id_path(split, id_field) is not None


def _mapped_spans(opened: shards.OpenShards, rows: range) -> SpanArrays:
    """Returns the spans of a whole local shard. It touches only the file's index."""
    file = opened.token_file_at(rows.start)
    edges = rows.start + file.edges
    counts = np.diff(edges)
    hashes, _ = file.mapped_buffers(layout.DOCUMENT, 1, least_sizes=8 * counts)
    checksums, _ = file.mapped_buffers(layout.CHECKSUM + layout.DOCUMENT, 1, least_sizes=4 * counts)
    origins = [hashes - 8 * edges[:-1], checksums - 4 * edges[:-1], np.ones_like(counts)]
    return SpanArrays(edges, file.memory, np.stack(origins, axis=1))


def hashes_in(opened: shards.OpenShards, split: Split, id_field: str, rows: range) -> np.ndarray:
    """Returns the hashes of the ids in some consecutive rows of a split that `has_ids`."""
    source: shards.OpenShards | _StoredField = opened
    if path := _stored_id_path(split, id_field):
        source = _StoredField(opened, specs.from_json(split.spec), path)
    return np.concatenate([span.content for span in _read_spans(source, rows)])


class CachedDocuments:
    """The documents of a cached split."""

    def __init__(self, opened: shards.OpenShards, split: Split, id_field: str, holder: Holder):
        self._opened = opened
        self._field: _StoredField | None = None
        if path := _stored_id_path(split, id_field):
            self._field = _StoredField(opened, specs.from_json(split.spec), path)
        self._has_ids = has_ids(split, id_field)
        if self._field or opened.is_remote:
            self._held = holder(("ids",), functools.partial(_read_spans, self._field or opened))
        else:
            self._held = holder(("ids",), functools.partial(_mapped_spans, opened))

    def hashes(self, places: np.ndarray) -> np.ndarray:
        """Returns the hash of each example's id, or 0 if that is unknown."""
        rows = np.array(places, np.int64)
        if not self._has_ids or not len(rows):
            return np.zeros(len(rows), np.int64)
        table, spans = self._held.find(rows)
        hashes, wrong = _looked_up(table.numbers, spans, rows)
        if wrong >= 0:
            path = self._opened.token_path(int(rows[wrong]))
            raise shards.damaged(path, "its documents' ids fail their checksum")
        return hashes

    def locate(self, row: int) -> Location:
        """Says where in the source a row came from, or else where it is in the cache."""
        ((index, within),) = shards.overlapping(self._opened.edges, range(row, row + 1))
        file = self._opened.field_file(index)
        location = Location(file.path, within.start + 1, "row")
        id_text = b""
        if self._field:
            ((_, ids),) = self._field.ids(range(row, row + 1))
            id_text = ids[0].as_py()

        if file.sources:
            kinds = dict(layout.PLACE_TYPES)
            if not file.shard.tokens:
                del kinds[layout.ID]
            ((_, stored),) = file.columns(kinds, within)
            place = {key: column[0].as_py() for key, column in stored.items()}
            path, unit = file.sources[place[layout.SOURCE]]
            lines_before = file.shard.lines_before if place[layout.SOURCE] == 0 else 0
            location = Location(path, place[layout.LINE] + lines_before, unit)
            id_text = place.get(layout.ID, id_text)
        return location._replace(id=id_text.decode(errors="backslashreplace") or None)
