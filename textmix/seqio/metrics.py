"""The names of `seqio.metrics`."""

from textmix.metrics import (
    Audio,
    CollectingMetric,
    Generic,
    Histogram,
    Image,
    Metric,
    MetricValue,
    ModelOutputType,
    Scalar,
    Text,
)

__all__ = [
    "Audio",
    "CollectingMetric",
    "Generic",
    "Histogram",
    "Image",
    "Metric",
    "MetricValue",
    "ModelOutputType",
    "Scalar",
    "Text",
]
