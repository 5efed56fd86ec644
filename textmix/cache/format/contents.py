"""Says which rows of two versions of a cache are the same documents.

Two are the same if their tokens are equal, and their ids too where the records state them. File and
line play no part, and equal copies are matched by count.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from textmix.cache.format import layout, shards
from textmix.cache.format.manifest import Split
from textmix.cache.format.row_maps import NOWHERE
from textmix.core import columns, seeds, specs
from textmix.core.compiled import compiled
from textmix.readers import document_ids

DOCUMENT = np.dtype(
    [
        ("content", "<u8"),  # A hash of its tokens. The stored checksums collide far too often.
        ("id", "<i8"),  # That of its id, or 0 if the id is unknown.
        ("states_id", "?"),  # Whether the id is the record's own, and not its file and line.
        ("serial", "<i8"),  # See `numbering`.
    ]
)
_ROWS_AT_ONCE = 4096


@compiled
def _row_hashes(words: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Caches store these hashes, so they must never change."""
    hashes = np.empty(len(edges) - 1, np.uint64)
    for row in range(len(hashes)):
        state = np.uint64(0x9E3779B97F4A7C15)
        for position in range(edges[row], edges[row + 1]):
            state = (state ^ words[position]) * np.uint64(0xBF58476D1CE4E5B9)
            state = (state ^ (state >> np.uint64(32))) + np.uint64(0x94D049BB133111EB)
        hashes[row] = state
    return hashes


def _hashes(column: pa.Array) -> np.ndarray:
    """Returns a uint64 for each row of any column."""
    if pa.types.is_struct(column.type):
        return _of_fields(columns.fields(column), len(column))
    if pa.types.is_large_binary(column.type):
        return document_ids.hashes(column).view(np.uint64)
    if pa.types.is_large_list(column.type):
        edges = columns.offsets(column)
        return _row_hashes(_hashes(columns.values(column)), edges - edges[0])
    values = columns.to_numpy(column)
    return values.view(f"u{values.itemsize}").astype(np.uint64)


def _of_fields(fields: Mapping[str, pa.Array], count: int) -> np.ndarray:
    hashes = np.zeros(count, np.uint64)
    for key in sorted(fields):
        hashes = seeds.scramble(_hashes(fields[key]), hashes)
    return hashes


def compared_types(split: Split, output_keys: Sequence[str]) -> dict[str, pa.DataType]:
    """Returns the output features, or all fields if steps after the mark make some of those."""
    types = shards.column_types(specs.empty(specs.from_json(split.spec)).type)
    if output_keys and types.keys() >= set(output_keys):
        return {key: types[key] for key in output_keys}
    return types


def _states_id(ids: pa.Array, lines: pa.Array) -> np.ndarray:
    """An id that ends in its record's own line or offset was made of that."""
    endings = pc.replace_substring_regex(ids, r"(?s)^.*[:@]", "")
    is_line = pc.equal(endings, lines.cast(pa.large_string()).cast(pa.large_binary()))
    return ~columns.to_numpy(is_line) & (columns.lengths(ids) > 0)


def _fields(
    opened: shards.OpenShards, types: Mapping[str, pa.DataType], rows: range
) -> dict[str, pa.Array]:
    parts = [part for _, part in opened.columns(types, rows)] if types else []
    return {key: pa.concat_arrays([part[key] for part in parts]) for key in types}


def documents(
    opened: shards.OpenShards, index: int, types: Mapping[str, pa.DataType], has_ids: bool
) -> np.ndarray:
    """Returns a `DOCUMENT` for each row of a shard, with no serial number yet."""
    token_types = {key: kind for key, kind in types.items() if layout.is_token_type(kind)}
    field_types = {key: kind for key, kind in types.items() if key not in token_types}
    if has_ids:
        field_types |= {key: layout.PLACE_TYPES[key] for key in (layout.ID, layout.LINE)}

    first, end = opened.edges[index : index + 2]
    described = np.zeros(end - first, DOCUMENT)
    for start in range(first, end, _ROWS_AT_ONCE):
        rows = range(start, min(start + _ROWS_AT_ONCE, end))
        some = described[rows.start - first : rows.stop - first]
        fields = _fields(opened, field_types, rows)
        if has_ids:
            ids = fields.pop(layout.ID)
            some["id"] = document_ids.hashes(ids)
            some["states_id"] = _states_id(ids, fields.pop(layout.LINE))
        for key, kind in token_types.items():
            fields[key] = opened.token_column(key, kind, rows)
        some["content"] = _of_fields(fields, len(rows))
    return described


def _paired(old_keys: np.ndarray, new_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs the n-th old item that has a key with the n-th new one. Returns their indices."""
    old_order = np.argsort(old_keys, kind="stable")
    new_order = np.argsort(new_keys, kind="stable")
    old_sorted = old_keys[old_order]
    new_sorted = new_keys[new_order]

    copy_numbers = np.arange(len(new_sorted)) - np.searchsorted(new_sorted, new_sorted)
    partners = np.searchsorted(old_sorted, new_sorted) + copy_numbers
    has_partner = partners < np.searchsorted(old_sorted, new_sorted, "right")
    return old_order[partners[has_partner]], new_order[has_partner]


def matched(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns for each new `DOCUMENT` the index of the old one that it is, or `NOWHERE`."""
    partners = np.full(len(new), NOWHERE)
    is_taken = np.zeros(len(old), bool)

    def pair(old_ones: np.ndarray, new_ones: np.ndarray, by_id: bool) -> None:
        indices = [np.flatnonzero(old_ones & ~is_taken), np.flatnonzero(new_ones & (partners < 0))]
        keys = [
            seeds.scramble(side["content"][chosen], side["id"][chosen] if by_id else 0)
            for side, chosen in zip((old, new), indices, strict=True)
        ]
        old_paired, new_paired = _paired(*keys)
        partners[indices[1][new_paired]] = indices[0][old_paired]
        is_taken[indices[0][old_paired]] = True

    # Of equal copies, those that have kept their file and line come first.
    every_new = np.ones(len(new), bool)
    pair(old["id"] != 0, every_new, by_id=True)
    pair(~old["states_id"], ~new["states_id"], by_id=False)
    pair(old["id"] == 0, every_new, by_id=False)  # An older cache does not know its ids.
    return partners
