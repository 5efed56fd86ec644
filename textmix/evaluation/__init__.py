"""Evaluation: the evaluator, metrics and loggers."""
