"""Converts the entries of `Trainer(loggers=...)` into logger factories and listeners."""

from __future__ import annotations

from functools import partial

from raytrainer.loggers.csv import CSV
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.mlflow.logger import MLflowLogger
from raytrainer.loggers.tensorboard import TensorBoard, TensorBoardLogger
from raytrainer.loggers.wandb.config import WandB
from raytrainer.tracking.dispatch import LoggerFactory
from raytrainer.tracking.events import Listener

Logger = MLflow | TensorBoard | WandB | CSV | Listener


def make_logger_factory(logger: Logger) -> LoggerFactory | Listener:
    """Convert one of the `Trainer`'s `loggers` into a function that builds that logger.

    `logger` holds TensorBoard or MLflow settings, the latter already resolved to an
    `MLflowDestination`. If it is a user's `Listener` instead, it is returned unchanged.
    """
    if isinstance(logger, MLflowDestination):
        return partial(MLflowLogger, logger)
    assert not isinstance(logger, MLflow | WandB | CSV)
    return partial(TensorBoardLogger, logger) if isinstance(logger, TensorBoard) else logger
