"""Presents a plan as an ordinary `tf.data.Dataset`.

The stream's state is the state of a `scan`, and the callback is a pure function of it. So
`tf.train.Checkpoint` saves and restores an iterator like any other.
"""

import collections
import json
import threading
import uuid
from typing import Any

import numpy as np
import tensorflow as tf

from textmix.core import wire
from textmix.core.callbacks import call_python
from textmix.core.errors import TextmixError
from textmix.core.plans import Plan
from textmix.core.reports import Reporter
from textmix.core.streams import STATE_VERSION, Stream

# TensorFlow does not say when an iterator is dropped, so each dataset keeps only its latest
# streams open. An iterator whose stream was closed opens it again from its state.
_OPEN_STREAMS = 8


class _Server:
    """Maps a position to the next block and the next position."""

    def __init__(self, plan: Plan):
        self._plan = plan
        self._leaves = wire.leaves(plan.schema.spec)
        self._open: dict[str, tuple[Stream, Reporter]] = collections.OrderedDict()
        self._lock = threading.Lock()
        self._nothing = self._send(wire.empty(plan.schema.spec))

    def _send(self, data: Any) -> list[np.ndarray]:
        found = wire.leaf_columns(self._plan.schema.spec, data)
        parts = [
            part for pair in zip(self._leaves, found, strict=True) for part in wire.send(*pair)
        ]
        if size := self._plan.batch_size:
            return [part.reshape(len(data) // size, size, *part.shape[1:]) for part in parts]
        return parts

    def _resume(self, position: bytes) -> tuple[Stream, Reporter]:
        with self._lock:
            if found := self._open.pop(position[:32].decode(), None):
                return found
        version, state = json.loads(position[32:]) if position else (STATE_VERSION, None)
        if version > STATE_VERSION:
            raise TextmixError("This iterator was saved by a newer textmix. Upgrade textmix.")
        if position and self._plan.hazards:
            raise TextmixError(f"The iterator cannot be resumed. {self._plan.hazards[0]}")
        return self._plan.open(state), Reporter(self._plan.tasks)

    def __call__(self, position: bytes) -> list[Any]:
        """Returns the next position, the block's size, and its wires."""
        try:
            stream, reporter = self._resume(position)
            for block, state in stream:
                reporter.add(block)
                if len(block):
                    ticket = uuid.uuid4().hex
                    with self._lock:
                        self._open[ticket] = stream, reporter
                        if len(self._open) > _OPEN_STREAMS:
                            del self._open[next(iter(self._open))]
                    after = (ticket + json.dumps([STATE_VERSION, state])).encode()
                    return [after, np.int64(len(block)), *self._send(block.data)]
            reporter.finish()
            return [position, np.int64(0), *self._nothing]
        except TextmixError as error:
            message = str(error).encode(errors="replace").decode()
        raise TextmixError(message)  # TensorFlow appends the traceback, so it is kept short.


def as_dataset(plan: Plan) -> tf.data.Dataset:
    """Returns the plan's examples, or its batches. The plan is the attribute `textmix_plan`."""
    spec, server = plan.schema.spec, _Server(plan)
    leaves = wire.leaves(spec)
    dtypes = [tf.string, tf.int64, *(d for leaf in leaves for d in wire.dtypes(leaf))]
    leading = [None, plan.batch_size] if plan.batch_size else [None]

    def advance(position: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Any]:
        after, size, *parts = call_python(server, [position], dtypes)
        for scalar in (after, size):
            scalar.set_shape([])
        for leaf, leaf_wire in zip(leaves, wire.grouped(leaves, parts), strict=True):
            for part in leaf_wire:
                part.set_shape([*leading, *leaf.shape] if wire.is_fixed(leaf) else [None])
        return after, (size, *parts)

    def examples(size: tf.Tensor, *parts: tf.Tensor) -> tf.data.Dataset:
        if leaves and all(map(wire.is_fixed, tf.nest.flatten(spec))):
            return tf.data.Dataset.from_tensor_slices(wire.element_of(spec, iter(parts)))
        wires = [wire.indexed(leaf_wire) for leaf_wire in wire.grouped(leaves, parts)]

        def example(index: tf.Tensor) -> Any:
            found = (wire.example_at(*pair, index) for pair in zip(leaves, wires, strict=True))
            return wire.element_of(spec, found)

        return tf.data.Dataset.range(size).map(plain(example))

    dataset = (
        tf.data.Dataset.from_tensors(0)
        .repeat()
        .scan(tf.constant(""), plain(advance))
        .take_while(plain(lambda size, *_: size > 0))
    )
    if plan.batch_size:  # The next block is then made while this one's batches are read.
        dataset = dataset.prefetch(1)
    dataset = dataset.flat_map(plain(examples))
    dataset.textmix_plan = plan
    return dataset


# Our own graph code has no Python control flow on tensors, so AutoGraph would only cost time.
plain = tf.autograph.experimental.do_not_convert
