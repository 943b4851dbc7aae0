"""Turns the `strategy` setting, such as "ddp" or "fsdp", into the objects that carry it out.

A `ModelLayout` puts the model on its device, and under FSDP shards it. A `DataParallel`, which is
not torch's class of that name, reduces the gradients across ranks. A `Strategy` then steps the
optimizers.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.distributed.data_parallel import DataParallel, LocalUpdateDataParallel
from raytrainer.distributed.fsdp.blocks import check_block_classes
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.fsdp.data_parallel import FullyShardedDataParallel
from raytrainer.distributed.fsdp.model import ShardedModel
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import Strategy
from raytrainer.distributed.tensor_parallel.data_parallel import (
    DDPWithTensorPeers,
    FSDPWithTensorPeers,
)
from raytrainer.distributed.tensor_parallel.model import TensorParallelModel
from raytrainer.distributed.zero1 import Zero1
from raytrainer.learner import Learner
from raytrainer.utils import validation

Choice = str | FSDP | Strategy


def check_strategy(choice: Any, deterministic: bool, workers: Any) -> None:
    """Raise a `ConfigError` if `choice`, the user's `strategy` setting, is invalid.

    FSDP is also refused if `deterministic` is set, or if its number of replicas does not divide
    `workers`.
    """
    if not isinstance(choice, FSDP | Strategy):
        validation.check_instance("strategy", choice, str, "a name, rt.FSDP(...) or an rt.Strategy")
        validation.check_choice("strategy", choice, ("ddp", "zero1", "main", "fsdp"))
    if (fsdp := fsdp_of(choice)) is None:
        return
    if deterministic:
        reason = 'FSDP sums gradients in an order that depends on the worker count. Use "zero1"'
        validation.refuse("deterministic", True, reason)
    if isinstance(workers, int) and workers > 1 and workers % fsdp.replicas:
        validation.refuse("FSDP.replicas", fsdp.replicas, f"it must divide the {workers} workers")


def fsdp_of(choice: Choice) -> FSDP | None:
    """Return the FSDP settings that a strategy stands for, or None if it is not FSDP."""
    return choice if isinstance(choice, FSDP) else FSDP() if choice == "fsdp" else None


def make_layout(
    choice: Choice,
    model: nn.Module,
    frozen: Iterable[nn.Module],
    device: torch.device,
    learner: Learner,
    borrowed_ids: Collection[int],
) -> ModelLayout:
    """Build the `ModelLayout` that places the model on its device, and under FSDP shards it.

    `borrowed_ids` are the ids of the parameters that the user still holds after `fit`, `evaluate`
    or `predict` returns, and whose data FSDP must therefore not free.
    """
    if (fsdp := fsdp_of(choice)) is None:
        return ModelLayout(model, device)
    check_block_classes([model, *frozen], fsdp.blocks)
    return ShardedModel(model, device, fsdp, compile_options_of(learner), borrowed_ids)


def compile_options_of(learner: Learner) -> Mapping[str, Any] | None:
    """Return the learner's arguments for `torch.compile`, or None if it does not compile."""
    return {} if learner.compile is True else None if learner.compile is False else learner.compile


def make_strategy(choice: Choice) -> Strategy:
    """Return the object that steps the optimizers once the gradients are reduced.

    That is `choice` itself if the user passed a `Strategy`, and otherwise the default one, with
    which every worker steps every optimizer. Its state is saved with the run.
    """
    return choice if isinstance(choice, Strategy) else Strategy()


def data_parallel_class(
    choice: Choice, workers: int, layout: ModelLayout
) -> Callable[..., DataParallel]:
    """Return the constructor of the `DataParallel` that runs a strategy on `workers` data ranks."""
    if isinstance(layout, TensorParallelModel):
        return FSDPWithTensorPeers if fsdp_of(choice) else DDPWithTensorPeers
    if isinstance(choice, Strategy):
        return DataParallel if choice.shares_gradients or workers == 1 else LocalUpdateDataParallel
    if fsdp_of(choice):
        return FullyShardedDataParallel
    if choice == "ddp":
        return DataParallel
    return partial(Zero1, owners=workers if choice == "zero1" else 1)
