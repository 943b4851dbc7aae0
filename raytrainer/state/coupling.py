"""Whether an optimizer can be split among owners: each parameter's update must be its own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from raytrainer.data.contents import digest
from raytrainer.data.seeding import preserved
from raytrainer.state import optimizers

_STEPS = 12  # Some do their joint work only every few steps.
_TRIED = 8  # Parameters of each group.


def is_separable(built: Sequence[Any], build: Callable[[], list[Any]], model: nn.Module) -> bool:
    """Tries it on tiny stand-ins, once with all their gradients and once with half of them."""
    if all(map(_is_torchs, built)):
        return True
    parameters = list(model.parameters())
    with contextlib.suppress(Exception), preserved(parameters[0].device):
        whole, half = (_trial(build, model, parameters, stride) for stride in (1, 2))
        return whole == half
    return False


def _is_torchs(optimizer: Any) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.") and not (
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )


def _trial(
    build: Callable[[], list[Any]], model: nn.Module, parameters: list[nn.Parameter], stride: int
) -> list[int]:
    """Digests of all that must not depend on the parameters without a gradient."""
    generator = torch.Generator().manual_seed(0)
    with _shrunk(parameters, generator):
        built = build()
        groups = (group["params"] for each in built for group in each.param_groups)
        tried = [p for group in groups for p in [p for p in group if p.requires_grad][:_TRIED]]
        pulls = [torch.randn(p.shape, generator=generator) * n for n, p in enumerate(tried, 1)]
        idle = [p.detach().clone() for p in tried[1::2]]
        for _ in range(_STEPS):
            for parameter, pull in list(zip(tried, pulls, strict=True))[::stride]:
                parameter.grad = parameter.detach() + pull.to(parameter)
            for optimizer in built:
                optimizer.step()
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        shared = [
            [[{**group, "params": None} for group in each.param_groups], optimizers.scalars(each)]
            for each in built
        ]
        rest = [optimizers.split(each, names)[1:] for each in built]
        seen = [*tried[::2], *(tried[1::2] if stride > 1 else idle)]
        return [digest(each, 8) for each in (*seen, shared, rest)]


@contextlib.contextmanager
def _shrunk(parameters: list[nn.Parameter], generator: torch.Generator) -> Iterator[None]:
    kept = [(parameter.data, parameter.grad) for parameter in parameters]
    try:
        for parameter in parameters:
            shape = [min(length, 4) for length in parameter.shape]
            parameter.grad = None
            parameter.data = torch.randn(shape, generator=generator).to(parameter)
        yield
    finally:
        for parameter, (data, gradient) in zip(parameters, kept, strict=True):
            parameter.grad, parameter.data = None, data
            parameter.grad = gradient
