"""The kinds of value that a metric can have."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass
class MetricValue:
    """The base of all metric values. A plain number counts as a `Scalar`."""


@dataclasses.dataclass
class Scalar(MetricValue):
    """A number."""

    value: int | float


@dataclasses.dataclass
class Text(MetricValue):
    """A text, which TensorBoard shows as Markdown."""

    textdata: str | bytes


@dataclasses.dataclass
class Image(MetricValue):
    """Images of shape [count, height, width, channels], of which `max_outputs` are logged."""

    image: np.ndarray
    max_outputs: int = 3


@dataclasses.dataclass
class Audio(MetricValue):
    """Sounds of shape [count, frames, channels] in [-1, 1], of which `max_outputs` are logged."""

    audiodata: np.ndarray
    sample_rate: int = 44100
    max_outputs: int = 3


@dataclasses.dataclass
class Histogram(MetricValue):
    """Numbers to count in `bins` bins."""

    values: np.ndarray
    bins: int | None = None


@dataclasses.dataclass
class Generic(MetricValue):
    """A tensor and the `SummaryMetadata` that names the TensorBoard plugin for it."""

    tensor: np.ndarray
    metadata: Any


def as_metric_value(value: Any) -> MetricValue:
    if isinstance(value, MetricValue):
        return value
    return Text(value) if isinstance(value, str | bytes) else Scalar(value)
