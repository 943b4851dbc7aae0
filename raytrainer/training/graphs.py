"""CUDA graphs write each replay's results over the last one's, gradients among them."""

from __future__ import annotations

import sys

import torch
from torch import nn


def before_replay(model: nn.Module) -> None:
    """Call before each piece. Whoever compiled the model, torch has imported this if it replays."""
    if "torch._inductor.cudagraph_trees" not in sys.modules:
        return
    for parameter in model.parameters():
        gradient = parameter.grad
        # A view lies in one of our buckets.
        if gradient is not None and gradient._base is None and not vars(gradient):
            parameter.grad = gradient.clone()
            vars(parameter.grad)["outside_graphs"] = True
    torch.compiler.cudagraph_mark_step_begin()
