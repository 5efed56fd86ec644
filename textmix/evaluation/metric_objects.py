"""Metrics that see the model's raw output, not decoded text."""

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np


class ModelOutputType(enum.IntEnum):
    """What a metric needs from the model."""

    PREDICTION = 1
    SCORE = 2
    PREDICTION_WITH_AUX = 3
    SCORE_WITH_INTERMEDIATES = 4

    @classmethod
    def to_str(cls, enm: "ModelOutputType") -> str:
        """Returns the name in lower case."""
        return cls(enm).name.lower()


@dataclasses.dataclass(frozen=True)
class Metric:
    """A metric for a task's `metric_objs`. A subclass gives `from_model_output` and `compute`."""

    model_output_type: ModelOutputType

    @classmethod
    def from_model_output(
        cls,
        inputs: Iterable[Mapping[str, Any]],
        model_output: Any,
        features: Mapping[str, Any],
        target_field_name: str = "targets",
        mask: np.ndarray | None = None,
        indices_2d: np.ndarray | None = None,
    ) -> Self:
        """Returns a metric that holds what it needs of the examples and their outputs."""
        raise NotImplementedError(f"{cls.__name__} must define from_model_output.")

    def compute(self) -> Mapping[str, Any]:
        """Returns the values by name."""
        raise NotImplementedError(f"{type(self).__name__} must define compute.")

    def replace(self, **updates: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **updates)


@dataclasses.dataclass(frozen=True)
class CollectingMetric:
    """A metric that keeps all outputs in `values["model_output"]`, in the examples' order.

    A subclass gives `actual_compute`, and sets `model_output_type` unless it needs predictions.
    """

    values: Mapping[str, Any]
    model_output_type: ClassVar[ModelOutputType] = ModelOutputType.PREDICTION

    @classmethod
    def empty(cls) -> Self:
        """Returns the metric with nothing collected, to pass in `metric_objs`."""
        return cls(values={})

    @classmethod
    def from_model_output(
        cls,
        inputs: Iterable[Mapping[str, Any]],
        model_output: Any,
        features: Mapping[str, Any],
        target_field_name: str = "targets",
        mask: np.ndarray | None = None,
        indices_2d: np.ndarray | None = None,
    ) -> Self:
        """Collects the outputs, a `mask` of the real ones and their (shard, index) pairs."""
        count = len(model_output[0] if isinstance(model_output, tuple) else model_output)
        if mask is None:
            mask = np.ones(count, np.int32)
        if indices_2d is None:
            indices_2d = np.stack([np.zeros(count, np.int32), np.arange(count, dtype=np.int32)], 1)
        return cls(values={"model_output": model_output, "indices_2d": indices_2d, "mask": mask})

    def actual_compute(
        self,
        task_dataset_as_numpy: Iterable[Mapping[str, Any]],
        task_output_features: Mapping[str, Any],
        target_field_name: str = "targets",
        cached_targets: list[Any] | None = None,
    ) -> tuple[Mapping[str, Any], Mapping[str, Any] | None]:
        """Returns the values by name, and None or lists to log, with one item for each example."""
        raise NotImplementedError(f"{type(self).__name__} must define actual_compute.")

    def replace(self, **updates: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **updates)
