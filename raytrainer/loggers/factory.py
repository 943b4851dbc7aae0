"""Converts the entries of `Trainer(loggers=...)` into logger factories and listeners."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from raytrainer.loggers.csv import CSV, CSVLogger
from raytrainer.loggers.mlflow.config import MLflow
from raytrainer.loggers.mlflow.destination import MLflowDestination, resolve_destination
from raytrainer.loggers.mlflow.logger import MLflowLogger
from raytrainer.loggers.tensorboard import TensorBoard, TensorBoardLogger
from raytrainer.loggers.wandb.config import WandB
from raytrainer.loggers.wandb.destination import WandBDestination, resolve_wandb, stored_wandb
from raytrainer.loggers.wandb.logger import WandBLogger
from raytrainer.storage.files import Files
from raytrainer.tracking.dispatch import LoggerFactory
from raytrainer.tracking.events import Listener

Logger = MLflow | TensorBoard | WandB | CSV | Listener
STORED_LOGGER_KEYS = ("mlflow", "wandb", "csv")  # In `run.json`.


def resolve_loggers(loggers: Sequence[Logger], storage: Files) -> list[Logger]:
    """Complete the loggers' settings from this process, so that they mean the same in any other.

    Raises `ConfigError` if a logger's library is missing, or cannot use its settings.
    """

    def resolve(logger: Logger) -> Logger:
        if isinstance(logger, MLflow):
            return resolve_destination(logger, storage)
        return resolve_wandb(logger) if isinstance(logger, WandB) else logger

    return list(map(resolve, loggers))


def make_logger_factory(logger: Logger) -> LoggerFactory | Listener:
    """Convert one of the results of `resolve_loggers` into a function that builds that logger.

    A user's `Listener` is returned unchanged.
    """
    match logger:
        case MLflowDestination():
            return partial(MLflowLogger, logger)
        case WandBDestination():
            return partial(WandBLogger, logger)
        case TensorBoard():
            return partial(TensorBoardLogger, logger)
        case CSV():
            return partial(CSVLogger, logger)
    assert isinstance(logger, Listener)
    return logger


def stored_logger_settings(loggers: Sequence[Logger]) -> dict[str, Any]:
    """Return the resolved loggers' entries for `run.json`, which `raytrainer sync` reads."""
    stored = {}
    for logger in loggers:
        match logger:
            case MLflowDestination():
                stored["mlflow"] = logger.stored_fields()
            case WandBDestination():
                stored["wandb"] = logger.stored_fields()
            case CSV():
                stored["csv"] = asdict(logger)
    return stored


def stored_logger_factories(metadata: Mapping[str, Any]) -> list[LoggerFactory]:
    """Return factories for the CSV and W&B loggers that the contents of a `run.json` name."""
    factories: list[LoggerFactory] = []
    if "csv" in metadata:
        factories.append(partial(CSVLogger, CSV(**metadata["csv"])))
    if "wandb" in metadata:
        factories.append(partial(WandBLogger, stored_wandb(metadata["wandb"])))
    return factories
