"""From what the user lists in `loggers` to what the recorder runs."""

from __future__ import annotations

from functools import partial

from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.mlflow.mirror import MLflowLogger
from raytrainer.loggers.mlflow.settings import MLflow
from raytrainer.loggers.tensorboard import TensorBoard, TensorBoardLogger
from raytrainer.record.couriers import MakeMirror
from raytrainer.record.events import Listener

Logger = MLflow | TensorBoard | Listener


def for_recorder(logger: Logger) -> MakeMirror | Listener:
    if isinstance(logger, MLflowDestination):
        return partial(MLflowLogger, logger)
    assert not isinstance(logger, MLflow)
    return partial(TensorBoardLogger, logger) if isinstance(logger, TensorBoard) else logger
