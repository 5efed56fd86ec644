"""Reads any `tf.data.Dataset` as a stream of columns that can be resumed."""

import base64
import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import tensorflow as tf

from textmix.core import threads, wire
from textmix.core.bridge import plain, untuned
from textmix.core.errors import TextmixError
from textmix.core.plans import describe
from textmix.core.streams import State

PIECE_ROWS = 256


class Pieces:
    """A dataset's examples, `PIECE_ROWS` at a time.

    A state holds the number of pieces read, and a snapshot of the iterator from not long before.
    Snapshots hold shuffle buffers, so the larger they are, the more rarely they are taken.
    """

    def __init__(self, dataset: tf.data.Dataset, share: float = 1.0, label: str = ""):
        self.spec, self._label = dataset.element_spec, label
        self._leaves = leaves = wire.leaves(self.spec)
        spec = self.spec

        def wires(*element: Any) -> tuple[tf.Tensor, ...]:
            found = wire.leaf_tensors(spec, element if type(spec) is tuple else element[0])
            pairs = zip(leaves, found, strict=True)
            return (tf.constant(True), *(p for pair in pairs for p in wire.wire_of_example(*pair)))

        def flat(*parts: Any) -> tuple[tf.Tensor, ...]:
            return tuple(getattr(part, "flat_values", part) for part in parts)

        options = untuned()
        options.deterministic = True
        options.experimental_optimization.inject_prefetch = False  # No pass may start early.
        # Callbacks that wait for this iterator may hold all the threads of the shared pool.
        options.threading.private_threadpool_size = 1 + min(threads.lookahead(share), 16)
        with tf.device("/CPU:0"):
            dataset = dataset.map(plain(wires))
            if all(map(wire.is_fixed, leaves)):
                dataset = dataset.batch(PIECE_ROWS)
            else:
                dataset = dataset.ragged_batch(PIECE_ROWS).map(plain(flat))
            # Making an iterator takes tens of milliseconds, which would stall short epochs. So one
            # iterator makes every pass, and an empty piece ends each.
            end = tuple(tf.zeros([0, *part.shape[1:]], part.dtype) for part in dataset.element_spec)
            dataset = dataset.concatenate(tf.data.Dataset.from_tensors(end)).repeat()
            self._dataset = dataset.with_options(options)
        self._idle: list[Any] = []

    def _column(self, marks: tf.Tensor, *parts: tf.Tensor) -> pa.Array:
        wires = wire.grouped(self._leaves, [part.numpy() for part in parts])
        found = (wire.receive(*pair) for pair in zip(self._leaves, wires, strict=True))
        return wire.assemble(self.spec, found, len(marks))

    def read(
        self, state: State = None, snapshots: bool = False
    ) -> Iterator[tuple[pa.Array, State]]:
        done, saved_at, snapshot = state or (0, 0, None)
        try:
            with tf.device("/CPU:0"):
                iterator = self._idle.pop() if self._idle else iter(self._dataset)
                if snapshot is not None and not _restore(iterator, snapshot):
                    iterator, saved_at, snapshot = iter(self._dataset), 0, None
            unsaved = 0
            pieces = itertools.takewhile(lambda parts: len(parts[0]), iterator)
            for parts in itertools.islice(pieces, done - saved_at, None):
                column = self._column(*parts)
                done, unsaved = done + 1, unsaved + column.nbytes
                due = done >= saved_at + 32 and unsaved >= 4 * len(snapshot or "")
                if snapshots and due and (snapshots := bool(taken := _snapshot(iterator))):
                    saved_at, snapshot, unsaved = done, taken, 0
                yield column, [done, saved_at, snapshot]
            self._idle.append(iterator)
        except tf.errors.OpError as error:
            message = describe(error)
            prefix = "" if message.startswith(self._label.split(": ")[0]) else self._label
            raise TextmixError(prefix + message) from error


def _snapshot(iterator: Any) -> str | None:
    """Returns None for an iterator that TensorFlow cannot save. It is then read again."""
    try:
        with tf.device("/CPU:0"):
            saved = tf.raw_ops.SerializeIterator(
                resource_handle=iterator._iterator_resource,
                external_state_policy=2,  # Fail.
            )
            return base64.b64encode(tf.io.serialize_tensor(saved).numpy()).decode()
    except tf.errors.OpError:
        return None


def _restore(iterator: Any, snapshot: str) -> bool:
    """Returns False for a snapshot that this release of TensorFlow cannot read."""
    try:
        saved = tf.io.parse_tensor(base64.b64decode(snapshot), tf.variant)
        tf.raw_ops.DeserializeIterator(
            resource_handle=iterator._iterator_resource, serialized=saved
        )
    except tf.errors.OpError:
        return False
    return True
