"""Writes a job's examples to more shards, for a split that has fewer than were asked for."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from textmix.cache.format import layout, shards, writer
from textmix.cache.format.ledger import Receipt
from textmix.core import shards as even
from textmix.core import specs
from textmix.core.shards import ShardInfo

_ROWS_AT_ONCE = 1024


def shard_counts(receipts: Sequence[Receipt], least: int) -> list[int]:
    """Returns how many shards each job needs, so that there are `least`, or one for each row."""
    counts = [len(receipt.shards) for receipt in receipts]
    rows = [receipt.counts.stats["examples"] for receipt in receipts]
    for _ in range(min(least, sum(rows)) - sum(counts)):
        fullest = max(range(len(counts)), key=lambda job: rows[job] / max(counts[job], 1))
        counts[fullest] += 1
    return counts


def recut(receipt: Receipt, count: int, target: writer.Destination) -> Receipt:
    """Returns a receipt for the same examples in `count` shards."""
    edges = [0, *itertools.accumulate(shard.rows for shard in receipt.shards)]
    opened = shards.OpenShards(target.folder, receipt.shards, edges)
    kinds = shards.column_types(specs.empty(specs.from_json(receipt.spec)).type)
    token_kinds = {key: kinds[key] for key in kinds if layout.is_token_type(kinds[key])}
    field_kinds = {key: kinds[key] for key in kinds if key not in token_kinds} | layout.PLACE_TYPES
    if opened.field_file(0).has_nulls:
        field_kinds[layout.NULLS] = pa.int64()
    # Each shard of a job lists the job's files so far.
    sources: Any = opened.field_file(len(receipt.shards) - 1).sources

    def pieces(rows: range) -> Iterator[writer.Piece]:
        for start in range(rows.start, rows.stop, _ROWS_AT_ONCE):
            some_rows = range(start, min(start + _ROWS_AT_ONCE, rows.stop))
            for first, fields in opened.columns(field_kinds, some_rows):
                same_rows = range(first, first + len(fields[layout.LINE]))
                tokens = {
                    key: opened.token_column(key, kind, same_rows)
                    for key, kind in token_kinds.items()
                }
                yield {key: (fields | tokens)[key] for key in [*kinds, *field_kinds]}

    new_shards = []
    for index in range(count):
        rows = range(*even.bounds(edges[-1], ShardInfo(index, count)))
        new_shards += writer.write_shards(target, pieces(rows), sources)
    return dataclasses.replace(receipt, shards=new_shards)
