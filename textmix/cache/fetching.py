"""Reads a cached split: a stream of row numbers, and a step that fetches their examples."""

import collections
import threading
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa

from textmix.cache import order, store
from textmix.cache.manifest import Split
from textmix.engine import columns, dtypes, specs, streams
from textmix.engine.blocks import PLACE, Block
from textmix.engine.plans import Plan, Schema, Step
from textmix.engine.requests import ReadRequest
from textmix.engine.streams import State, Stream
from textmix.reading.epochs import EpochPlanner


def row_bytes(split: Split, spec: specs.Spec) -> float:
    """Returns about how large a row is with the features in `spec`."""
    size = sum(shard.bytes for shard in split.shards)
    if isinstance(spec, Mapping) and spec.keys() <= split.id_ranges.keys():
        size = sum(4 * split.stats[f"{key}_tokens"] for key in spec)
    return size / max(split.stats["examples"], 1)


def row_epochs(split: Split, request: ReadRequest) -> EpochPlanner:
    """Returns the passes whose examples are the numbers of rows."""
    rows, step = order.Order(split.shards, request.shard), streams.block_rows(request.block_share)
    schema = Schema(specs.dense([], dtypes.int64))

    def epoch_plan(epoch: int) -> Plan:
        seed = request.order_seed("cache", epoch) if request.shuffle else None
        keys = request.key_seed("cache", epoch)

        def stream(state: State) -> Stream:
            for found, after in rows.rows(seed, state or 0, step):
                yield Block.placed(columns.from_numpy(found), request.index, keys, found), after

        return request.plan(
            stream, schema, locate=lambda _, row: f"cached row {row}", epochs_identical=lambda: True
        )

    return epoch_plan


def _grouped(labels: np.ndarray, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each label that occurs, with the indices at which it does."""
    by_label = np.argsort(labels.astype(np.min_scalar_type(count)), kind="stable")
    edges = columns.offsets_of(np.bincount(labels))
    for label in np.flatnonzero(np.diff(edges)).tolist():
        yield label, by_label[edges[label] : edges[label + 1]]


class Fetcher:
    """Fetches rows, of the features in `spec`. It keeps the shards of about two groups open."""

    def __init__(self, folder: str, split: Split, spec: specs.Spec):
        self._folder, self._shards, self._spec = folder, split.shards, spec
        self._kind = specs.empty(spec).type
        self._edges = columns.offsets_of(np.array([shard.rows for shard in split.shards], np.int64))
        self._open: collections.OrderedDict[int, store.OpenShard] = collections.OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def _shard(self, index: int) -> store.OpenShard:
        with self._lock:
            if index not in self._open:
                while self._bytes > 2 * order.GROUP_BYTES:
                    self._bytes -= self._shards[self._open.popitem(last=False)[0]].bytes
                self._open[index] = store.open_shard(self._folder, self._shards[index], self._kind)
                self._bytes += self._shards[index].bytes
            self._open.move_to_end(index)
            return self._open[index]

    def _located(self, rows: np.ndarray) -> tuple[list[pa.Array], list[np.ndarray], np.ndarray]:
        """Returns the arguments of `columns.gather`."""
        parts, within, slots = [], [], []
        owners = np.searchsorted(self._edges, rows, "right") - 1
        for index, chosen in _grouped(owners, len(self._edges)):
            batches, edges = self._shard(index).batches()
            local = rows[chosen] - self._edges[index]
            for batch, inner in _grouped(np.searchsorted(edges, local, "right") - 1, len(edges)):
                parts.append(batches[batch])
                within.append(local[inner] - edges[batch])
                slots.append(chosen[inner])
        return parts, within, np.concatenate(slots)

    def step(self) -> Step:
        def run(block: Block) -> Block:
            return block.with_data(columns.gather(*self._located(block.meta[:, PLACE])))

        return Step("read the cache", Schema(self._spec), run)

    def blank_step(self, fillers: Mapping[str, int]) -> Step:
        """Returns a step that reads only lengths, and repeats one token for each feature."""

        def run(block: Block) -> Block:
            parts, within, slots = self._located(block.meta[:, PLACE])
            found = {}
            for key, token in fillers.items():
                lengths = np.empty(len(block), np.int64)
                pairs = zip((columns.offsets(p.field(key)) for p in parts), within, strict=True)
                lengths[slots] = np.concatenate([edges[at + 1] - edges[at] for edges, at in pairs])
                flat = np.full(lengths.sum(), token, self._spec[key].dtype.numpy)
                found[key] = columns.rows(flat, lengths)
            return block.with_features(found)

        return Step("read the cache's lengths", Schema(self._spec), run)
