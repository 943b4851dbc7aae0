"""From the `strategy` setting to a `DataParallel`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.data_parallel import DataParallel, LocalGradients
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.fsdp.data_parallel import FullyShardedDataParallel
from raytrainer.distributed.fsdp.model import ShardedModel
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import Strategy
from raytrainer.distributed.zero1 import Zero1
from raytrainer.learner import Learner
from raytrainer.utils import validation

Choice = str | FSDP | Strategy


def check_strategy(choice: Any, deterministic: bool, workers: Any) -> None:
    if not isinstance(choice, FSDP | Strategy):
        validation.check_choice("strategy", choice, ("ddp", "zero1", "main", "fsdp"))
    if (fsdp := fsdp_of(choice)) is None:
        return
    if deterministic:
        why = 'FSDP sums gradients in an order that depends on the worker count. Use "zero1"'
        validation.refuse("deterministic", True, why)
    if isinstance(workers, int) and workers > 1 and workers % fsdp.replicas:
        validation.refuse("FSDP.replicas", fsdp.replicas, f"it must divide the {workers} workers")


def fsdp_of(choice: Choice) -> FSDP | None:
    return choice if isinstance(choice, FSDP) else FSDP() if choice == "fsdp" else None


def make_sharding(
    choice: Choice,
    model: nn.Module,
    device: torch.device,
    learner: Learner,
    lasting: Collection[int],
) -> ModelLayout:
    if (fsdp := fsdp_of(choice)) is None:
        return ModelLayout(model, device)
    compiling = (
        {} if learner.compile is True else None if learner.compile is False else learner.compile
    )
    return ShardedModel(model, device, fsdp, compiling, lasting)


def make_strategy(choice: Choice) -> Strategy:
    """What applies the gradients. It lives for the run, and its state is saved."""
    return choice if isinstance(choice, Strategy) else Strategy()


def parallelism(choice: Choice, workers: int) -> Callable[..., DataParallel]:
    """What lays the training out over one generation's workers."""
    if isinstance(choice, Strategy):
        return DataParallel if choice.shares_gradients or workers == 1 else LocalGradients
    if fsdp_of(choice):
        return FullyShardedDataParallel
    if choice == "ddp":
        return DataParallel
    return partial(Zero1, owners=workers if choice == "zero1" else 1)
