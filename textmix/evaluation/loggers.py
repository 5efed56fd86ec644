"""Loggers write an evaluation's results: to Python's log, to JSON Lines, or for TensorBoard."""

import abc
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from textmix import files
from textmix.core.errors import TextmixError, import_extra
from textmix.evaluation import values


class Logger(abc.ABC):
    """Writes the results of one task at one step. A subclass gives `__call__`."""

    def __init__(self, output_dir: files.PathLike) -> None:
        self.output_dir = output_dir

    @abc.abstractmethod
    def __call__(
        self,
        task_name: str,
        step: int | None,
        metrics: Mapping[str, values.MetricValue],
        dataset: tf.data.Dataset | None,
        inferences: Mapping[str, Any] | None,
        targets: Sequence[Any] | None,
    ) -> None:
        """Logs the metrics. `inferences` and `targets` hold lists in the order of `dataset`."""


class PyLoggingLogger(Logger):
    """Logs a line for each metric. `level` is one of `absl.logging`, where 0 is INFO."""

    def __init__(self, output_dir: files.PathLike, level: int = logging.INFO) -> None:
        super().__init__(output_dir)
        self._level = level

    def __call__(
        self,
        task_name: str,
        step: int | None,
        metrics: Mapping[str, values.MetricValue],
        dataset: tf.data.Dataset | None,
        inferences: Mapping[str, Any] | None,
        targets: Sequence[Any] | None,
    ) -> None:
        for name, metric in metrics.items():
            shown = _plain(metric)
            if shown is None:
                shown = f"({type(metric).__name__})"
            logging.log(self._level, "%s/%s at step %d: %s", task_name, name, _step(step), shown)


class TensorBoardLogger(Logger):
    """Writes each metric as `eval/<name>` in the run `<task>`. Needs the extra `tensorboard`."""

    def __init__(self, output_dir: files.PathLike) -> None:
        import_extra("tensorboard", "tensorboard")
        super().__init__(output_dir)
        self._writers: dict[str, Any] = {}

    def __call__(
        self,
        task_name: str,
        step: int | None,
        metrics: Mapping[str, values.MetricValue],
        dataset: tf.data.Dataset | None,
        inferences: Mapping[str, Any] | None,
        targets: Sequence[Any] | None,
    ) -> None:
        if task_name not in self._writers:
            folder = _task_path(self.output_dir, task_name)
            self._writers[task_name] = tf.summary.create_file_writer(
                folder if files.is_remote(folder) else files.locate(folder)[1]
            )
        with self._writers[task_name].as_default(step=_step(step)):
            for name, metric in metrics.items():
                _write_summary(f"eval/{name}", metric)
        self._writers[task_name].flush()


class TensorAndNumpyEncoder(json.JSONEncoder):
    """Encodes tensors, arrays, bytes and dataclasses too. A larger array becomes a summary."""

    def __init__(self, *args: Any, max_ndarray_size: int = 32, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.max_ndarray_size = max_ndarray_size

    def default(self, obj: Any) -> Any:
        """Returns a form of `obj` that is nearer to JSON."""
        if isinstance(obj, tf.RaggedTensor):
            return obj.to_list()
        if isinstance(obj, bytes):
            return obj.decode(errors="backslashreplace")
        if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
            return dataclasses.asdict(obj)
        if not hasattr(obj, "__array__"):
            return super().default(obj)
        array = np.asarray(obj)
        if array.size <= self.max_ndarray_size or not array.ndim:
            return array.tolist()
        ends = (", ".join(map(str, part)) for part in (array.flat[:5], array.flat[-5:]))
        return f"ndarray(shape={array.shape}, dtype={array.dtype}); summary: {' ... '.join(ends)}"


class JSONLogger(Logger):
    """Adds a line to `<task>-metrics.jsonl`, and writes the examples to `<task>-<step>.jsonl`.

    `write_n_results` limits the examples; None writes all. What JSON cannot hold, such as an
    image, is left out with a warning.
    """

    def __init__(
        self,
        output_dir: files.PathLike,
        write_n_results: int | None = None,
        json_encoder_cls: type[json.JSONEncoder] = TensorAndNumpyEncoder,
    ) -> None:
        if write_n_results is not None and write_n_results < 0:
            raise TextmixError(f"write_n_results must be None or from 0 up, not {write_n_results}.")
        super().__init__(output_dir)
        self._limit = write_n_results
        self._encoder = json_encoder_cls()

    def __call__(
        self,
        task_name: str,
        step: int | None,
        metrics: Mapping[str, values.MetricValue],
        dataset: tf.data.Dataset | None,
        inferences: Mapping[str, Any] | None,
        targets: Sequence[Any] | None,
    ) -> None:
        if "step" in metrics:
            raise TextmixError(
                f"Task {task_name!r}: a metric named 'step' hides the step. Rename it."
            )
        prefix = _task_path(self.output_dir, task_name)
        step = _step(step)
        plain = {name: _plain(metric) for name, metric in metrics.items()}
        skipped = {name for name, value in plain.items() if value is None}
        line = {"step": step} | {name: plain[name] for name in plain if name not in skipped}
        _append(f"{prefix}-metrics.jsonl", self._line(line, skipped))
        if self._limit != 0 and dataset is not None and (inferences or targets is not None):
            with files.replacing(f"{prefix}-{step:06}.jsonl") as out:
                for row in itertools.islice(_rows(dataset, inferences, targets), self._limit):
                    out.write(self._line(row, skipped))
        if skipped:
            logging.warning("Task %r: JSON cannot hold %s; left out.", task_name, sorted(skipped))

    def _line(self, fields: dict[str, Any], skipped: set[str]) -> bytes:
        try:
            return f"{self._encoder.encode(fields)}\n".encode()
        except TypeError:
            for name in list(fields):
                try:
                    self._encoder.encode(fields[name])
                except TypeError:
                    skipped.add(name)
                    del fields[name]
            return f"{self._encoder.encode(fields)}\n".encode()


def _step(step: int | None) -> int:
    return -1 if step is None else int(step)


def _plain(metric: Any) -> Any:
    """Returns the number or text of a metric, or None if it is of another kind."""
    metric = values.as_metric_value(metric)
    if isinstance(metric, values.Scalar):
        return metric.value
    return metric.textdata if isinstance(metric, values.Text) else None


def _task_path(folder: files.PathLike, task_name: str) -> str:
    if task_name in ("", ".", "..") or "/" in task_name or "\\" in task_name:
        raise TextmixError(f"The task name {task_name!r} cannot name a log file. Rename the task.")
    return files.join(folder, task_name)


def _append(path: str, line: bytes) -> None:
    if files.is_remote(path):  # Not every object store can append.
        files.write(path, (files.read(path) if files.exists(path) else b"") + line)
        return
    system, inner = files.locate(path)
    system.makedirs(os.path.dirname(inner), exist_ok=True)
    with system.open(inner, "ab") as out:
        out.write(line)


def _rows(
    dataset: tf.data.Dataset, inferences: Mapping[str, Any] | None, targets: Sequence[Any] | None
) -> Iterator[dict[str, Any]]:
    columns: dict[str, Any] = {} if targets is None else {"target": targets}
    columns |= inferences or {}
    columns |= {f"aux_{name}": column for name, column in columns.pop("aux_value", {}).items()}
    for example, *items in zip(dataset.as_numpy_iterator(), *columns.values(), strict=True):
        yield {"input": example} | dict(zip(columns, items, strict=True))


def _write_summary(tag: str, metric: Any) -> None:
    match values.as_metric_value(metric):
        case values.Scalar(value):
            tf.summary.scalar(tag, value)
        case values.Text(text):
            tf.summary.text(tag, text)
        case values.Image(image, max_outputs):
            tf.summary.image(tag, image, max_outputs=max_outputs)
        case values.Audio(audio, sample_rate, max_outputs):
            tf.summary.audio(tag, tf.cast(audio, tf.float32), sample_rate, max_outputs=max_outputs)
        case values.Histogram(numbers, bins):
            tf.summary.histogram(tag, numbers, buckets=bins)
        case values.Generic(tensor, metadata):
            tf.summary.write(tag, tensor, metadata=metadata)
        case other:
            raise TextmixError(
                f"TensorBoard has no form for {tag!r}, a {type(other).__name__}. Use Generic."
            )
