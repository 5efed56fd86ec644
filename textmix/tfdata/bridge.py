"""Presents a plan as an ordinary `tf.data.Dataset`.

The stream's state is the state of a `scan`, and the callback is a pure function of it. So
`tf.train.Checkpoint` saves and restores an iterator like any other.
"""

import json
import threading
import uuid
import weakref
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from textmix.core import specs, tf_private
from textmix.core.errors import TextmixError
from textmix.core.reports import Reporter
from textmix.core.streams import STATE_VERSION, Stream
from textmix.readers.plans import Checkpoint, Plan
from textmix.tfdata import tensor_codec
from textmix.tfdata.callbacks import call_python

_ALIGNMENT = 64


def _lease() -> np.ndarray:
    """Returns an array that TensorFlow borrows without a copy, as it is aligned.

    TensorFlow does not say when an iterator is dropped. But the iterator's state holds this
    array, so a weak reference to it tells.
    """
    room = np.zeros(2 * _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + 1]


class _Running(NamedTuple):
    """An open stream. `origin` is the JSON of its plan's, which each position repeats."""

    stream: Stream
    reporter: Reporter
    origin: str


class _Server:
    """Maps a position to the next block and the next position."""

    def __init__(self, plan: Plan):
        self.plan = plan
        self._leaves = specs.leaves(plan.schema.spec)
        self._open: dict[str, tuple[_Running, weakref.ref]] = {}
        self._lock = threading.Lock()
        self._nothing = self._send(specs.empty(plan.schema.spec))

    def _send(self, data: Any) -> list[np.ndarray]:
        leaf_columns = specs.leaf_columns(self.plan.schema.spec, data)
        parts = [
            part
            for pair in zip(self._leaves, leaf_columns, strict=True)
            for part in tensor_codec.encode(*pair)
        ]
        if size := self.plan.batch_size:
            return [part.reshape(len(data) // size, size, *part.shape[1:]) for part in parts]
        return parts

    def _resume(self, position: bytes) -> _Running:
        with self._lock:
            known = self._open.pop(position[:32].decode(), None)
            dropped = [
                self._open.pop(key) for key, (_, lease) in [*self._open.items()] if lease() is None
            ]
        del dropped  # Closing a stream may wait for its threads, so the lock is released first.
        if known:
            return known[0]

        plan = self.plan
        state = None
        if position:
            checkpoint = Checkpoint(*json.loads(position[32:]))
            if checkpoint.version > STATE_VERSION:
                raise TextmixError("This iterator was saved by a newer textmix. Upgrade textmix.")
            if plan.nondeterminism:
                raise TextmixError(f"The iterator cannot be resumed. {plan.nondeterminism[0]}")
            plan, state = plan.restored(checkpoint)
        return _Running(plan.open(state), Reporter(plan.tasks), json.dumps(plan.origin))

    def __call__(self, position: bytes) -> list[Any]:
        """Returns the next position, its lease, the block's size, and its encoded features."""
        try:
            running = self._resume(position)
            for block, state in running.stream:
                running.reporter.add(block)
                if len(block):
                    ticket = uuid.uuid4().hex
                    lease = _lease()
                    with self._lock:
                        self._open[ticket] = running, weakref.ref(lease)
                    checkpoint = f"[{STATE_VERSION}, {json.dumps(state)}, {running.origin}]"
                    after = (ticket + checkpoint).encode()
                    return [after, lease, np.int64(len(block)), *self._send(block.data)]
            running.reporter.finish()
            return [position, _lease(), np.int64(0), *self._nothing]
        except TextmixError as error:
            message = str(error).encode(errors="replace").decode()
        raise TextmixError(message)  # TensorFlow appends the traceback, so it is kept short.


def untuned() -> tf.data.Options:
    """Returns options that start no tuning thread.

    That thread can miss its signal to stop. Dropping the iterator then waits for up to a minute.
    """
    options = tf.data.Options()
    options.autotune.enabled = False
    return options


def as_dataset(plan: Plan) -> tf.data.Dataset:
    """Returns the plan's examples, or its batches. The plan is the attribute `textmix_plan`."""
    spec = plan.schema.spec
    server = _Server(plan)
    leaves = specs.leaves(spec)
    dtypes = [
        tf.string,
        tf.uint8,
        tf.int64,
        *(d for leaf in leaves for d in tensor_codec.dtypes(leaf)),
    ]
    leading = [None, plan.batch_size] if plan.batch_size else [None]

    def advance(state: tuple[tf.Tensor, tf.Tensor], _: tf.Tensor) -> tuple[Any, Any]:
        after, lease, size, *parts = call_python(server, [state[0]], dtypes)
        lease.set_shape([1])
        for scalar in (after, size):
            scalar.set_shape([])
        for leaf, encoded_leaf in zip(leaves, tensor_codec.grouped(leaves, parts), strict=True):
            for part in encoded_leaf:
                part.set_shape([*leading, *leaf.shape] if specs.is_fixed(leaf) else [None])
        return (after, lease), (size, *parts)

    def examples(size: tf.Tensor, *parts: tf.Tensor) -> tf.data.Dataset:
        if leaves and all(map(specs.is_fixed, specs.tensors(spec))):
            return tf.data.Dataset.from_tensor_slices(tensor_codec.element_of(spec, iter(parts)))
        encoded = [
            tensor_codec.indexed(encoded_leaf)
            for encoded_leaf in tensor_codec.grouped(leaves, parts)
        ]

        def example(index: tf.Tensor) -> Any:
            tensors = (
                tensor_codec.example_at(*pair, index) for pair in zip(leaves, encoded, strict=True)
            )
            return tensor_codec.element_of(spec, tensors)

        return tf.data.Dataset.range(size).map(plain(example))

    def blocks(_: tf.Tensor) -> tf.data.Dataset:
        start = (tf.constant(""), tf.zeros([1], tf.uint8))
        return tf.data.Dataset.from_tensors(0).repeat().scan(start, plain(advance))

    # A scan that is made outside a function stays in the default graph for ever, and so would
    # the server with its buffers.
    dataset = tf.data.Dataset.from_tensors(0).flat_map(plain(blocks))
    dataset = dataset.take_while(plain(lambda size, *_: size > 0))
    if plan.batch_size:  # The next block is then made while this one's batches are read.
        dataset = dataset.prefetch(1)
    dataset = dataset.flat_map(plain(examples)).with_options(untuned())
    dataset.textmix_plan = plan
    dataset.textmix_server = server
    return dataset


def start_as_of(dataset: tf.data.Dataset, since_format: int) -> None:
    """Has the datasets of textmix that a user's dataset reads start with a release's defaults."""
    if since_format == STATE_VERSION:
        return
    waiting = [dataset]
    while waiting:
        step = waiting.pop()
        if hasattr(step, "textmix_server"):
            step.textmix_plan, _ = step.textmix_plan.restored(Checkpoint(since_format))
            step.textmix_server.plan = step.textmix_plan
        else:
            waiting += tf_private.inputs_of(step)


# Our own graph code has no Python control flow on tensors, so AutoGraph would only cost time.
plain = tf.autograph.experimental.do_not_convert
