"""Computes one task's metrics from the model's ordered outputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

from textmix.core.errors import TextmixError
from textmix.evaluation.metric_objects import CollectingMetric, ModelOutputType
from textmix.evaluation.outputs import as_arrays
from textmix.registry.task import Task


@dataclasses.dataclass
class Report:
    """A task's metrics, and what loggers show of each example."""

    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    inferences: dict[str, Any] = dataclasses.field(default_factory=dict)
    targets: list[Any] | None = None

    def add(self, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise TextmixError(
                f"a metric must return a dict of values by name, not {values!r:.80}."
            )
        if twice := sorted(self.metrics.keys() & values.keys()):
            raise TextmixError(f"two metrics return the names {twice}. Rename one of them.")
        self.metrics.update(values)


def output_types(task: Task) -> list[ModelOutputType]:
    """Returns what the task's metrics need from the model."""
    needed = {kind for kind, functions in _functions(task).items() if functions}
    return sorted(needed | {ModelOutputType(each.model_output_type) for each in task.metric_objs})


def score_task(
    task: Task, dataset: tf.data.Dataset, outputs: Mapping[ModelOutputType, Any], target_field: str
) -> Report:
    report = Report()
    for kind, functions in _functions(task).items():
        if not functions:
            continue
        if report.targets is None:
            report.targets = [
                task.postprocess_fn(_target(task, each, target_field), example=each, is_target=True)
                for each in dataset.as_numpy_iterator()
            ]
        arguments = _arguments(task, dataset, kind, outputs[kind], target_field, report.inferences)
        for function in functions:
            report.add(function(targets=list(report.targets), **arguments))
    for metric in task.metric_objs:
        examples = tfds.as_numpy(dataset)
        features = task.output_features
        output = as_arrays(outputs[metric.model_output_type])
        filled = metric.from_model_output(examples, output, features, target_field)
        if isinstance(filled, CollectingMetric):
            values, shown = filled.actual_compute(examples, features, target_field)
            report.inferences.update(shown or {})
            report.targets = report.inferences.pop("targets", report.targets)
        else:
            values = filled.compute()
        report.add(values)
    return report


def _functions(task: Task) -> dict[ModelOutputType, Any]:
    return {
        ModelOutputType.PREDICTION: task.predict_metric_fns,
        ModelOutputType.SCORE: task.score_metric_fns,
        ModelOutputType.PREDICTION_WITH_AUX: task.predict_with_aux_metric_fns,
    }


def _arguments(
    task: Task,
    dataset: tf.data.Dataset,
    kind: ModelOutputType,
    output: Any,
    target_field: str,
    inferences: dict[str, Any],
) -> dict[str, Any]:
    """Returns the arguments of one kind of metric function, and notes them in `inferences`."""
    rows, extra = output if isinstance(output, tuple) else (output, None)
    if kind == ModelOutputType.SCORE:
        inferences["score"] = rows
        return {"scores": as_arrays(output)}
    inferences["output"] = [_decode(task, ids, target_field) for ids in rows]
    inferences["prediction"] = [
        task.postprocess_fn(text, example=example, is_target=False)
        for text, example in zip(inferences["output"], dataset.as_numpy_iterator(), strict=True)
    ]
    arguments: dict[str, Any] = {"predictions": list(inferences["prediction"])}
    if kind == ModelOutputType.PREDICTION_WITH_AUX:
        inferences["aux_value"] = extra
        arguments["aux_values"] = as_arrays(output)[1]
    return arguments


def _target(task: Task, example: Mapping[str, Any], field: str) -> Any:
    text = example.get(f"{field}_pretokenized")
    if text is None:
        return _decode(task, example[field], field)
    return text.decode() if isinstance(text, bytes) else text


def _decode(task: Task, ids: Any, field: str) -> Any:
    """Decodes one sequence of ids, or each of several."""
    if isinstance(ids, str | bytes):
        raise TextmixError(f"a prediction must be token ids, not the text {ids!r:.80}. Encode it.")
    if len(ids) and np.ndim(ids[0]):
        return [_decode(task, row, field) for row in ids]
    return task.output_features[field].vocabulary.decode(np.asarray(ids).tolist())
