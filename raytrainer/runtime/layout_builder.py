"""Builds the `ModelLayout` for a job's strategy, with any tensor or context parallelism."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import torch
from torch import nn

from raytrainer.distributed.factory import compile_options_of, fsdp_of, make_layout
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.tensor_parallel.model import TensorParallelModel
from raytrainer.integrations.huggingface.context_split import ContextSplit
from raytrainer.integrations.huggingface.tensor_plan import split_layers_of
from raytrainer.runtime.job import Job


def build_layout(
    job: Job,
    model: nn.Module,
    frozen: Mapping[str, nn.Module],
    device: torch.device,
    borrowed_ids: Collection[int],
    note: Callable[[str], None],
) -> ModelLayout:
    """Return the layout of `model`, or raise a `ConfigError` if it cannot be split as asked.

    `borrowed_ids` are the ids of the parameters that the user still holds after the job.
    """
    config, learner = job.config, job.learner
    layout = make_layout(config.strategy, model, frozen.values(), device, learner, borrowed_ids)
    if config.tensor_parallel.size > 1:
        layers = split_layers_of(model, config.tensor_parallel, note)
        layout = TensorParallelModel(layout, layers, borrowed_ids)
    if config.context_parallel > 1:
        options = None if fsdp_of(config.strategy) else compile_options_of(learner)
        layout.splits.append(ContextSplit(model, frozen.values(), options))
    return layout
