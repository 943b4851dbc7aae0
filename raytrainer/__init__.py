"""Trains PyTorch models on Ray, with data parallelism, crash recovery and exact resume."""

import importlib
from typing import TYPE_CHECKING, Any

from raytrainer.utils.imports import without_garbage_collection as _without_garbage_collection

__version__ = "0.1.0"

if TYPE_CHECKING:
    from raytrainer.checkpoint.config import (
        Checkpoints as Checkpoints,
        KeepBest as KeepBest,
        KeepLast as KeepLast,
    )
    from raytrainer.checkpoint.store import StoredCheckpoint as StoredCheckpoint
    from raytrainer.control.early_stopping import EarlyStopping as EarlyStopping
    from raytrainer.control.pending_actions import Every as Every
    from raytrainer.control.recovery_config import Recovery as Recovery
    from raytrainer.control.signals import Interrupter as Interrupter
    from raytrainer.data.parquet.dataset import ParquetDataset as ParquetDataset
    from raytrainer.data.prebatched import WholeBatches as WholeBatches
    from raytrainer.data.presharded import Shard as Shard, Shards as Shards
    from raytrainer.data.ray_data import RayData as RayData
    from raytrainer.debug.check.report import Report as Report
    from raytrainer.debug.replay.runner import Replay as Replay
    from raytrainer.distributed.fsdp.config import FSDP as FSDP
    from raytrainer.distributed.strategy import Peers as Peers, Strategy as Strategy
    from raytrainer.distributed.tensor_parallel.config import TensorParallel as TensorParallel
    from raytrainer.errors import (
        CheckpointError as CheckpointError,
        ConfigError as ConfigError,
        RaytrainerError as RaytrainerError,
        TrainingError as TrainingError,
    )
    from raytrainer.integrations.huggingface.step import transformers_step as transformers_step
    from raytrainer.learner import (
        EMA as EMA,
        Frozen as Frozen,
        Learner as Learner,
        Output as Output,
        Phase as Phase,
        SkipSpikes as SkipSpikes,
    )
    from raytrainer.lightning.adapter import from_lightning as from_lightning
    from raytrainer.loggers.csv import CSV as CSV
    from raytrainer.loggers.mlflow.config import MLflow as MLflow
    from raytrainer.loggers.tensorboard import TensorBoard as TensorBoard
    from raytrainer.loggers.wandb.config import WandB as WandB
    from raytrainer.media import Histogram as Histogram, Image as Image
    from raytrainer.result import Result as Result, load_weights as load_weights
    from raytrainer.run import Run as Run, open_run as open_run
    from raytrainer.runtime.ray.worker_reuse import keep_workers as keep_workers
    from raytrainer.state.collection import Collected as Collected
    from raytrainer.tracking.events import (
        BatchesDone as BatchesDone,
        CheckpointSaved as CheckpointSaved,
        EpochEnded as EpochEnded,
        Event as Event,
        HistoryChanged as HistoryChanged,
        Listener as Listener,
        LogLine as LogLine,
        MediaLogged as MediaLogged,
        RunDescribed as RunDescribed,
        RunEnded as RunEnded,
        RunStarted as RunStarted,
        SplitEnded as SplitEnded,
        SplitStarted as SplitStarted,
        StepsDone as StepsDone,
        TextLogged as TextLogged,
        ValuesLogged as ValuesLogged,
        WorkerReport as WorkerReport,
        WorkersChanged as WorkersChanged,
    )
    from raytrainer.train.context import (
        Callback as Callback,
        Context as Context,
        context as context,
    )
    from raytrainer.train.loop import Training as Training
    from raytrainer.trainer import Trainer as Trainer

# These are loaded on first use, so that the command line and the service actors never import torch.
_MODULES = {
    "debug.check.report": ("Report",),
    "checkpoint.config": ("Checkpoints", "KeepBest", "KeepLast"),
    "checkpoint.store": ("StoredCheckpoint",),
    "runtime.ray.worker_reuse": ("keep_workers",),
    "control.early_stopping": ("EarlyStopping",),
    "control.pending_actions": ("Every",),
    "control.signals": ("Interrupter",),
    "control.recovery_config": ("Recovery",),
    "data.parquet.dataset": ("ParquetDataset",),
    "data.ray_data": ("RayData",),
    "data.prebatched": ("WholeBatches",),
    "data.presharded": ("Shard", "Shards"),
    "train.context": ("Callback", "Context", "context"),
    "train.loop": ("Training",),
    "distributed.fsdp.config": ("FSDP",),
    "distributed.strategy": ("Peers", "Strategy"),
    "distributed.tensor_parallel.config": ("TensorParallel",),
    "errors": ("CheckpointError", "ConfigError", "RaytrainerError", "TrainingError"),
    "learner": ("EMA", "Frozen", "Learner", "Output", "Phase", "SkipSpikes"),
    "debug.replay.runner": ("Replay",),
    "integrations.huggingface.step": ("transformers_step",),
    "lightning.adapter": ("from_lightning",),
    "state.collection": ("Collected",),
    "media": ("Histogram", "Image"),
    "loggers.csv": ("CSV",),
    "loggers.mlflow.config": ("MLflow",),
    "loggers.tensorboard": ("TensorBoard",),
    "loggers.wandb.config": ("WandB",),
    "tracking.events": (
        "BatchesDone",
        "CheckpointSaved",
        "EpochEnded",
        "Event",
        "HistoryChanged",
        "Listener",
        "LogLine",
        "MediaLogged",
        "RunDescribed",
        "RunEnded",
        "RunStarted",
        "SplitEnded",
        "SplitStarted",
        "StepsDone",
        "TextLogged",
        "ValuesLogged",
        "WorkerReport",
        "WorkersChanged",
    ),
    "result": ("Result", "load_weights"),
    "run": ("Run", "open_run"),
    "trainer": ("Trainer",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'raytrainer' has no attribute {name!r}")
        with _without_garbage_collection():
            globals()[name] = getattr(importlib.import_module(f"raytrainer.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
