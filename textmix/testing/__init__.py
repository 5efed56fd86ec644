"""Helpers for the tests of your own tasks. They work with any test runner."""

from textmix.testing.assertions import (
    assert_dataset,
    assert_datasets_eq,
    assert_datasets_neq,
    assert_dict_contains,
    assert_dict_values_equal,
)
from textmix.testing.datasets import create_default_dataset, dataset_as_text
from textmix.testing.injection import DataInjector
from textmix.testing.registries import clear_mixtures, clear_tasks, temporary_registry
from textmix.testing.tasks import (
    create_prediction,
    encode_str,
    test_postprocessing,
    test_preprocessing,
    test_preprocessing_single,
    test_task,
)
from textmix.testing.vocabulary import MockVocabulary

__all__ = [
    "DataInjector",
    "MockVocabulary",
    "assert_dataset",
    "assert_datasets_eq",
    "assert_datasets_neq",
    "assert_dict_contains",
    "assert_dict_values_equal",
    "clear_mixtures",
    "clear_tasks",
    "create_default_dataset",
    "create_prediction",
    "dataset_as_text",
    "encode_str",
    "temporary_registry",
    "test_postprocessing",
    "test_preprocessing",
    "test_preprocessing_single",
    "test_task",
]
