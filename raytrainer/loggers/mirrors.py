"""From what the user lists in `loggers` to what the recorder runs."""

from __future__ import annotations

from functools import partial

from raytrainer.loggers.mlflow import MLflow
from raytrainer.loggers.mlflow_mirror import MLflowMirror
from raytrainer.loggers.tensorboard import TensorBoard, TensorBoardMirror
from raytrainer.metrics.events import Listener
from raytrainer.metrics.feeds import MakeMirror

Logger = MLflow | TensorBoard | Listener


def for_recorder(logger: Logger) -> MakeMirror | Listener:
    if isinstance(logger, MLflow):
        return partial(MLflowMirror, logger)
    return partial(TensorBoardMirror, logger) if isinstance(logger, TensorBoard) else logger
