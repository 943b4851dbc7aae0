"""Converts the entries of `Trainer(loggers=...)` into logger factories and listeners."""

from __future__ import annotations

from functools import partial

from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.mlflow.logger import MLflowLogger
from raytrainer.loggers.tensorboard import TensorBoard, TensorBoardLogger
from raytrainer.tracking.dispatch import LoggerFactory
from raytrainer.tracking.events import Listener

Logger = MLflow | TensorBoard | Listener


def make_logger_factory(logger: Logger) -> LoggerFactory | Listener:
    """Return a function that builds the logger for `MLflow` or `TensorBoard` settings.

    A user's `Listener` is returned unchanged. `MLflow` settings must have been resolved to an
    `MLflowDestination`.
    """
    if isinstance(logger, MLflowDestination):
        return partial(MLflowLogger, logger)
    assert not isinstance(logger, MLflow)
    return partial(TensorBoardLogger, logger) if isinstance(logger, TensorBoard) else logger
