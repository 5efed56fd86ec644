"""Reads any `tf.data.Dataset` as a stream of columns that can be resumed."""

import base64
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import tensorflow as tf

from textmix.core import specs, tf_private
from textmix.core.errors import TextmixError
from textmix.core.steps import describe
from textmix.core.streams import State
from textmix.runtime import threads
from textmix.tfdata import tensor_codec
from textmix.tfdata.bridge import plain, untuned

PIECE_ROWS = 256


class Position(NamedTuple):
    """The number of pieces read, and a snapshot of the iterator after `saved_at` of them."""

    pieces: int = 0
    saved_at: int = 0
    snapshot: str | None = None


class DatasetReader:
    """A dataset's examples, `PIECE_ROWS` at a time.

    Snapshots hold shuffle buffers, so the larger they are, the more rarely they are taken.
    """

    def __init__(self, dataset: tf.data.Dataset, share: float = 1.0, label: str = ""):
        self.spec = spec = tensor_codec.from_tf_spec(dataset.element_spec)
        self._label = label
        leaves = specs.leaves(spec)

        def encoded(*element: Any) -> tuple[tf.Tensor, ...]:
            return tensor_codec.encode_element(spec, element if type(spec) is tuple else element[0])

        def flat(*parts: Any) -> tuple[tf.Tensor, ...]:
            return tuple(getattr(part, "flat_values", part) for part in parts)

        options = untuned()
        options.deterministic = True
        options.experimental_optimization.inject_prefetch = False  # No pass may start early.
        # Callbacks that wait for this iterator may hold all the threads of the shared pool.
        options.threading.private_threadpool_size = 1 + min(threads.lookahead(share), 16)
        with tf.device("/CPU:0"):
            dataset = dataset.map(plain(encoded))
            if all(map(specs.is_fixed, leaves)):
                dataset = dataset.batch(PIECE_ROWS)
            else:
                dataset = dataset.ragged_batch(PIECE_ROWS).map(plain(flat))
            # Making an iterator takes tens of milliseconds, which would stall short epochs. So one
            # iterator makes every pass, and an empty piece ends each.
            end = tuple(tf.zeros([0, *part.shape[1:]], part.dtype) for part in dataset.element_spec)
            dataset = dataset.concatenate(tf.data.Dataset.from_tensors(end)).repeat()
            self._dataset = dataset.with_options(options)
        self._idle: list[Any] = []

    def read(
        self, state: State = None, snapshots: bool = False
    ) -> Iterator[tuple[pa.Array, Position]]:
        done, saved_at, snapshot = state or Position()
        try:
            with tf.device("/CPU:0"):
                iterator = self._idle.pop() if self._idle else iter(self._dataset)
                if snapshot is not None and not _restore(iterator, snapshot):
                    iterator = iter(self._dataset)
                    saved_at = 0
                    snapshot = None
            unsaved = 0
            pieces = itertools.takewhile(lambda parts: len(parts[0]), iterator)
            for parts in itertools.islice(pieces, done - saved_at, None):
                column = tensor_codec.decode_examples(self.spec, parts[1:], len(parts[0]))
                done += 1
                unsaved += column.nbytes
                due = done >= saved_at + 32 and unsaved >= 4 * len(snapshot or "")
                if snapshots and due and (snapshots := bool(taken := _snapshot(iterator))):
                    saved_at = done
                    snapshot = taken
                    unsaved = 0
                yield column, Position(done, saved_at, snapshot)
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
                resource_handle=tf_private.resource_of(iterator),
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
            resource_handle=tf_private.resource_of(iterator), serialized=saved
        )
    except tf.errors.OpError:
        return False
    return True
