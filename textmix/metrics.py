"""Metric value types, the base classes of metric objects, and ready metric functions."""

from textmix.evaluation.metric_objects import CollectingMetric, Metric, ModelOutputType
from textmix.evaluation.standard import accuracy, bleu, exact_match, f1, rouge
from textmix.evaluation.values import Audio, Generic, Histogram, Image, MetricValue, Scalar, Text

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
    "accuracy",
    "bleu",
    "exact_match",
    "f1",
    "rouge",
]
