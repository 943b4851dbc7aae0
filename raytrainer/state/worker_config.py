"""Defines the trainer's settings as a worker receives them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raytrainer.checkpoint.config import Checkpoints
from raytrainer.control.early_stopping import Monitor, Row
from raytrainer.control.pending_actions import Every
from raytrainer.distributed.factory import Choice
from raytrainer.distributed.tensor_parallel.config import TensorParallel
from raytrainer.model.checkpoint_adapter import CheckpointAdapter
from raytrainer.model.weight_files import WeightSource


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """Holds the trainer's settings for a worker, with every default resolved."""

    epochs: int | None
    max_steps: int | None
    limit_train_batches: int | None = None
    limit_valid_batches: int | None = None
    fast_dev_run: bool = False
    seed: int
    deterministic: bool
    exact_streams: bool = True
    spare_every: Every | None = None  # It says how often an in-memory replica is made.
    init: WeightSource | Callable[[Any], Any] | None = None
    frozen_inits: Mapping[str, Any] = field(default_factory=dict)  # The same, by frozen module.
    checkpoint_adapter: CheckpointAdapter
    keeps_modes: bool = False  # Only the user's code puts a submodule in training mode.
    strategy: Choice
    context_parallel: int = 1
    tensor_parallel: TensorParallel = field(default=TensorParallel(1))
    loop: Callable[[Any], None] | None
    metrics: Mapping[str, Any]
    monitor: Monitor
    best_monitors: Sequence[Monitor]  # A new best in any of these is saved.
    # Metrics that something must produce, and the setting naming each.
    required_metrics: Mapping[str, str]
    validate_every: Every
    early_stopping: Callable[[Sequence[Row]], str | None] | None
    checkpoints: Checkpoints | None
    callbacks: Sequence[Any]
    skip_steps: frozenset[int] = frozenset()
    profile: range | None = None
