"""Runs a model on the tasks of a mixture, and computes and logs their metrics."""

import concurrent.futures
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from textmix import files
from textmix.converters.base import FeatureConverter
from textmix.core import seeds
from textmix.core.errors import TextmixError, check_positive, choices
from textmix.evaluation.examples import get_valid_eval_tasks, measure
from textmix.evaluation.loggers import Logger
from textmix.evaluation.metric_objects import ModelOutputType
from textmix.evaluation.outputs import in_example_order
from textmix.evaluation.scoring import output_types, score_task
from textmix.evaluation.values import as_metric_value
from textmix.registry.mixture import Mixture
from textmix.registry.registries import get_mixture_or_task, get_subtasks
from textmix.registry.task import Task

ModelFn = Callable[[tf.data.Dataset], Any]
Outputs = dict[str, dict[ModelOutputType, Any]]

_ARGUMENTS = {
    ModelOutputType.PREDICTION: "predict_fn",
    ModelOutputType.SCORE: "score_fn",
    ModelOutputType.PREDICTION_WITH_AUX: "predict_with_aux_fn",
    ModelOutputType.SCORE_WITH_INTERMEDIATES: "model_fns",
}


class Evaluator:
    """Evaluates a model on each task that has metrics and the split. It reads the data at once.

    Args:
        mixture_or_task_name: A registered name, a Task or a Mixture.
        feature_converter: Makes the model's features. It must have `pack=False`.
        eval_split: The split to read.
        use_cached: Whether to read the tasks' offline caches.
        seed: Fixes the shuffle and random preprocessors, for every evaluation alike.
        sequence_length: Lengths by feature. One that is absent or None is that of the longest
            example of any task.
        num_examples: The most examples to take from each task.
        shuffle: Whether to shuffle before taking them.
        logger_cls: Makers of loggers, each called with `output_dir=log_dir`.
        log_dir: Where loggers write.
        use_memory_cache: Whether to hold the examples in memory. If not, they are read again
            for each use, so every step of a task must follow the seed.
        async_compute_metrics: Whether to compute metrics in a thread, while training goes on.
        target_field_name: The feature that holds the right answer.
    """

    def __init__(
        self,
        mixture_or_task_name: str | Task | Mixture,
        feature_converter: FeatureConverter,
        eval_split: str = "validation",
        use_cached: bool = False,
        seed: int | None = 42,
        sequence_length: Mapping[str, int | None] | None = None,
        num_examples: int | None = None,
        shuffle: bool = False,
        logger_cls: Sequence[Callable[..., Logger]] = (),
        log_dir: files.PathLike | None = None,
        use_memory_cache: bool = True,
        async_compute_metrics: bool = True,
        target_field_name: str = "targets",
    ) -> None:
        if feature_converter.pack:
            raise TextmixError(
                "Evaluation needs one example in each row. Make the feature converter with "
                "pack=False."
            )
        if logger_cls and not log_dir:
            raise TextmixError("logger_cls needs a log_dir. Give the folder to write to.")
        if num_examples is not None:
            check_positive("num_examples", num_examples)
        provider = mixture_or_task_name
        if isinstance(provider, str):
            provider = get_mixture_or_task(provider)
        self._tasks = get_valid_eval_tasks(get_subtasks(provider), eval_split)
        self._target_field = target_field_name
        self._loggers = tuple(make(output_dir=log_dir) for make in logger_cls)
        self._asynchronous = async_compute_metrics
        self._pending: concurrent.futures.Future[Any] | None = None

        limits = {key: size for key, size in (sequence_length or {}).items() if size is not None}
        longest: dict[str, int] = {}
        self._counts: dict[str, int] = {}
        self._task_datasets: dict[str, tf.data.Dataset] = {}
        for task in self._tasks:
            if task.metric_fns and target_field_name not in task.output_features:
                raise TextmixError(
                    f"Task {task.name!r} has no feature {target_field_name!r}: set "
                    f"target_field_name. "
                    f"{choices(target_field_name, task.output_features, 'features')}"
                )
            dataset = task.get_dataset(
                sequence_length=limits or None,
                split=eval_split,
                use_cached=use_cached,
                shuffle=shuffle,
                seed=seeds.or_random(seed),  # Every pass must see the same order.
                num_epochs=1,
            ).take(num_examples or -1)
            if use_memory_cache:
                dataset = dataset.cache()
            count, lengths = measure(task, dataset, limits, feature_converter.TASK_FEATURES)
            if not count:
                raise TextmixError(
                    f"Task {task.name!r} has no example in the split {eval_split!r}. Check its "
                    "source and filters."
                )
            self._task_datasets[task.name] = dataset
            self._counts[task.name] = count
            longest |= {key: max(size, longest.get(key, 0)) for key, size in lengths.items()}

        self._model_datasets: dict[str, tf.data.Dataset] = {}
        self._shapes: dict[str, tuple[int | None, ...]] = {}
        for name, dataset in self._task_datasets.items():
            lengths = {key: size for key, size in longest.items() if key in dataset.element_spec}
            rows = feature_converter(dataset, lengths | limits)
            self._model_datasets[name] = rows.enumerate()
            self._shapes |= {
                key: tuple(spec.shape.as_list())
                for key, spec in rows.element_spec.items()
                if spec.shape.rank is not None
            }

    @property
    def eval_tasks(self) -> Sequence[Task]:
        """The tasks that are evaluated."""
        return self._tasks

    @property
    def cached_task_datasets(self) -> Mapping[str, tf.data.Dataset]:
        """Each task's examples."""
        return self._task_datasets

    @property
    def cached_model_datasets(self) -> Mapping[str, tf.data.Dataset]:
        """Each task's (index, model features) pairs, as the model functions get them."""
        return self._model_datasets

    @property
    def model_feature_shapes(self) -> Mapping[str, tuple[int | None, ...]]:
        """The shape of each model feature, for one example."""
        return self._shapes

    @property
    def loggers(self) -> tuple[Logger, ...]:
        """The loggers made from `logger_cls`."""
        return self._loggers

    def evaluate(
        self,
        *,
        compute_metrics: bool,
        step: int | None = None,
        predict_fn: ModelFn | None = None,
        score_fn: ModelFn | None = None,
        predict_with_aux_fn: ModelFn | None = None,
        model_fns: Mapping[ModelOutputType, ModelFn] | None = None,
    ) -> tuple[concurrent.futures.Future[Any], Outputs]:
        """Runs the model functions that the metrics need, then computes and logs the metrics.

        A model function takes a data set of (index, features) and returns (index, output) pairs
        in any order. An output is token ids or a score. `predict_with_aux_fn` returns
        `(pairs, {name: values})`, with the values in the order of the pairs.

        Returns:
            A future of `{task: {metric: value}}`, or of None without `compute_metrics`; and
            `{task: {ModelOutputType: outputs}}`, in the order of the examples.
        """
        functions = {
            ModelOutputType.PREDICTION: predict_fn,
            ModelOutputType.SCORE: score_fn,
            ModelOutputType.PREDICTION_WITH_AUX: predict_with_aux_fn,
            **(model_fns or {}),
        }
        runs = []
        for task in self._tasks:
            for kind in output_types(task):
                if (function := functions.get(kind)) is None:
                    raise TextmixError(
                        f"Task {task.name!r} has a metric that needs {kind.name}. Pass "
                        f"{_ARGUMENTS[kind]}."
                    )
                runs.append((task.name, kind, function))
        outputs: Outputs = {task.name: {} for task in self._tasks}
        for name, kind, function in runs:
            outputs[name][kind] = self._run(name, kind, function)

        self.close()  # Keeps the logs in order, and only one evaluation's outputs waiting.
        if compute_metrics and self._asynchronous:
            thread = concurrent.futures.ThreadPoolExecutor(1, "textmix-metrics")
            self._pending = thread.submit(self._compute, outputs, step)
            self._pending.add_done_callback(_log_failure)
            thread.shutdown(wait=False)
            return self._pending, outputs
        done: concurrent.futures.Future[Any] = concurrent.futures.Future()
        done.set_result(self._compute(outputs, step) if compute_metrics else None)
        return done, outputs

    def close(self) -> None:
        """Waits until the last evaluation's metrics are computed and logged."""
        if self._pending is not None:
            concurrent.futures.wait([self._pending])

    def _run(self, name: str, kind: ModelOutputType, function: ModelFn) -> Any:
        returned = function(self._model_datasets[name])
        try:
            output = in_example_order(returned, self._counts[name])
            if kind == ModelOutputType.PREDICTION_WITH_AUX and not isinstance(output, tuple):
                raise TextmixError(
                    "the model must return (pairs, {name: values}), not pairs alone."
                )
        except TextmixError as error:
            raise TextmixError(f"Task {name!r}, {_ARGUMENTS[kind]}: {error}") from None
        return output

    def _compute(self, outputs: Outputs, step: int | None) -> dict[str, dict[str, Any]]:
        metrics = {}
        for task in self._tasks:
            dataset = self._task_datasets[task.name]
            try:
                report = score_task(task, dataset, outputs[task.name], self._target_field)
            except Exception as error:
                raise TextmixError(f"Cannot evaluate task {task.name!r}: {error}") from error
            metrics[task.name] = report.metrics
            for logger in self._loggers:
                logger(
                    task_name=task.name,
                    step=step,
                    metrics={key: as_metric_value(value) for key, value in report.metrics.items()},
                    dataset=dataset,
                    inferences=report.inferences,
                    targets=report.targets,
                )
        return metrics


def _log_failure(future: concurrent.futures.Future[Any]) -> None:
    """A training loop may never look at the future, so its error is logged too."""
    if not future.cancelled() and (error := future.exception()):
        logging.error("Computing the metrics failed.", exc_info=error)
