"""The names of `seqio.loggers`."""

from textmix.evaluation.loggers import (
    JSONLogger,
    Logger,
    PyLoggingLogger,
    TensorAndNumpyEncoder,
    TensorBoardLogger,
)

__all__ = ["JSONLogger", "Logger", "PyLoggingLogger", "TensorAndNumpyEncoder", "TensorBoardLogger"]
