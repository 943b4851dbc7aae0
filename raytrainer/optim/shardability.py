"""Whether an optimizer can be split: among owners, by parameter; or under FSDP, by rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn, optim

from raytrainer.introspection.value_state import digest
from raytrainer.optim import state_dict
from raytrainer.serialization import nested_state
from raytrainer.utils.seeding import preserve_rng_state

_STEPS = 12  # Some do their joint work only every few steps.
_TRIED = 8  # Parameters of each group.
_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)


def is_separable(built: Sequence[Any], build: Callable[[], list[Any]], model: nn.Module) -> bool:
    """Tries it on tiny stand-ins, once with all their gradients and once with half of them."""
    if all(map(_is_torchs, built)):
        return True
    parameters = list(model.parameters())
    with contextlib.suppress(Exception), preserve_rng_state(parameters[0].device):
        whole, half = (_trial(build, model, parameters, stride) for stride in (1, 2))
        return whole == half
    return False


def is_elementwise(built: Sequence[Any], build: Callable[[], list[Any]], model: nn.Module) -> bool:
    """Tries it on tiny stand-ins, once whole and once without their first rows."""
    if all(type(each) in _ELEMENTWISE and _is_torchs(each) for each in built):
        return True
    parameters = list(model.parameters())
    with contextlib.suppress(Exception), preserve_rng_state(parameters[0].device):
        (whole, shared), (rows, same) = (_row_trial(build, model, parameters, n) for n in (0, 1))
        for tensor, part in zip(whole, rows, strict=True):
            torch.testing.assert_close(_last_rows(tensor, 1), part, equal_nan=True)
        return shared == same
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
        tried = _tried(built)
        pulls = [torch.randn(p.shape, generator=generator) * n for n, p in enumerate(tried, 1)]
        idle = [p.detach().clone() for p in tried[1::2]]
        for _ in range(_STEPS):
            for parameter, pull in list(zip(tried, pulls, strict=True))[::stride]:
                parameter.grad = parameter.detach() + pull.to(parameter)
            for optimizer in built:
                optimizer.step()
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        seen = [*tried[::2], *(tried[1::2] if stride > 1 else idle)]
        return [digest(each, 8) for each in (*seen, _shared(built, names))]


def _row_trial(
    build: Callable[[], list[Any]], model: nn.Module, parameters: list[nn.Parameter], skip: int
) -> tuple[list[torch.Tensor], int]:
    """The parameters and their states' tensors, and a digest of all else."""
    generator = torch.Generator().manual_seed(0)
    with _shrunk(parameters, generator):
        pulls = {
            id(p): _last_rows(torch.randn(p.shape, generator=generator), skip) for p in parameters
        }
        for parameter in parameters:
            parameter.data = _last_rows(parameter.data, skip).clone()
        tried = _tried(built := build())
        for step in range(_STEPS):
            for parameter in tried:
                parameter.grad = parameter.detach() + pulls[id(parameter)].to(parameter) * (-2) ** (
                    step % 3
                )
            torch.default_generator.manual_seed(step)
            for optimizer in built:
                optimizer.step()
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        layers = (layer for each in built for layer in state_dict.uncovered(each).values())
        data, tensors = nested_state.pack([state_dict.split(layer, names)[0] for layer in layers])
        shared = digest([data, _shared(built, names)], 8)
        return [*(p.detach().clone() for p in tried), *tensors.values()], shared


def _last_rows(tensor: torch.Tensor, skip: int) -> torch.Tensor:
    return tensor[skip:] if tensor.ndim and len(tensor) > 1 else tensor


def _tried(built: Sequence[Any]) -> list[nn.Parameter]:
    groups = (group["params"] for each in built for group in each.param_groups)
    return [p for group in groups for p in [p for p in group if p.requires_grad][:_TRIED]]


def _shared(built: Sequence[Any], names: state_dict.Names) -> list[Any]:
    """All their state that is no parameter's."""
    return [
        [
            [{**group, "params": None} for group in each.param_groups],
            state_dict.scalars(each),
            state_dict.split(each, names)[1:],
        ]
        for each in built
    ]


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
