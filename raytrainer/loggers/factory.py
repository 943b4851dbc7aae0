"""From what the user lists in `loggers` to what the recorder runs."""

from __future__ import annotations

from functools import partial

from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import MLflowDestination
from raytrainer.loggers.mlflow.logger import MLflowLogger
from raytrainer.loggers.tensorboard import TensorBoard, TensorBoardLogger
from raytrainer.tracking.dispatch import MakeMirror
from raytrainer.tracking.events import Listener

Logger = MLflow | TensorBoard | Listener


def for_recorder(logger: Logger) -> MakeMirror | Listener:
    if isinstance(logger, MLflowDestination):
        return partial(MLflowLogger, logger)
    assert not isinstance(logger, MLflow)
    return partial(TensorBoardLogger, logger) if isinstance(logger, TensorBoard) else logger
