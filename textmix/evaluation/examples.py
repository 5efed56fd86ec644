"""Chooses the tasks of an evaluation, and measures their examples."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from textmix.core.errors import TextmixError, choices
from textmix.evaluation.scoring import output_types
from textmix.registry.task import Task


def get_valid_eval_tasks(tasks: Sequence[Task], split: str) -> list[Task]:
    """Returns the tasks that have metrics and the split. A split that none has is an error."""
    splits = {name for task in tasks for name in task.splits}
    if split not in splits:
        raise TextmixError(
            f"No task of {[task.name for task in tasks][:20]} has the split {split!r}. "
            f"{choices(split, splits, 'splits')}"
        )
    scored = [task for task in tasks if output_types(task)]
    if not scored:
        logging.warning("No task has metric_fns or metric_objs: nothing is evaluated.")
    if lacking := [task.name for task in scored if split not in task.splits]:
        logging.warning("The tasks %s lack the split %r and are left out.", lacking, split)
    return [task for task in scored if split in task.splits]


def measure(
    task: Task, dataset: tf.data.Dataset, limits: Mapping[str, int], specs: Mapping[str, Any]
) -> tuple[int, dict[str, int]]:
    """Returns the number of examples and each feature's greatest length, in one pass.

    `specs` are the converter's, which may put a feature's sequence on another axis than the first.
    """
    axes = {
        key: getattr(specs.get(key), "sequence_dim", 0)
        for key, feature in task.output_features.items()
        if feature.rank and key in dataset.element_spec
    }

    def lengths(example: dict[str, Any]) -> tf.Tensor:
        return tf.stack([1, *(_length(example[key], axis) for key, axis in axes.items())])

    count = 0
    longest = dict.fromkeys(axes, 1)
    full: collections.Counter[str] = collections.Counter()
    for block in dataset.map(lengths).batch(4096).as_numpy_iterator():
        count += len(block)
        for key, column in zip(axes, block.T[1:], strict=True):
            longest[key] = max(longest[key], int(column.max()))
            if key in limits:
                full[key] += int((column >= limits[key]).sum())
    for key, reached in (+full).items():
        logging.warning(
            f"Task {task.name!r}: {reached} of {count} examples fill the length {limits[key]} of "
            f"{key!r} and may have been cut. With sequence_length=None, nothing is cut."
        )
    return count, longest


def _length(value: Any, axis: int) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        return value.bounding_shape(axis, out_type=tf.int32)
    return tf.shape(value)[axis]
