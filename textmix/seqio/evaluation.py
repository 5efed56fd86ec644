"""The names of `seqio.evaluation`."""

from textmix import EncDecFeatureConverter, Evaluator, FeatureConverter, Task
from textmix.evaluation.examples import get_valid_eval_tasks
from textmix.metrics import ModelOutputType

__all__ = [
    "EncDecFeatureConverter",
    "Evaluator",
    "FeatureConverter",
    "ModelOutputType",
    "Task",
    "get_valid_eval_tasks",
]
