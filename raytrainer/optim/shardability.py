"""Tests whether an optimizer can be sharded: by parameter for ZeRO-1, or by rows for FSDP."""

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
_PARAMETERS_PER_GROUP = 8  # A trial updates this many parameters of each group.
_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)


def is_separable(built: Sequence[Any], build: Callable[[], list[Any]], model: nn.Module) -> bool:
    """Return whether each parameter's update is independent of the other parameters.

    Unknown optimizers are tried on tiny stand-ins, with all gradients and then with half of them.
    """
    if all(map(_is_stock_optimizer, built)):
        return True
    parameters = list(model.parameters())
    with contextlib.suppress(Exception), preserve_rng_state(parameters[0].device):
        full, half = (_run_parameter_trial(build, model, parameters, stride) for stride in (1, 2))
        return full == half
    return False


def is_elementwise(built: Sequence[Any], build: Callable[[], list[Any]], model: nn.Module) -> bool:
    """Return whether the optimizers update a shard as they would within the full tensor.

    Unknown optimizers are tried on tiny stand-ins, complete and then without their first rows.
    """
    if all(type(item) in _ELEMENTWISE and _is_stock_optimizer(item) for item in built):
        return True
    parameters = list(model.parameters())
    with contextlib.suppress(Exception), preserve_rng_state(parameters[0].device):
        (full, shared), (rows, same) = (
            _run_shard_trial(build, model, parameters, n) for n in (0, 1)
        )
        for tensor, part in zip(full, rows, strict=True):
            torch.testing.assert_close(_last_rows(tensor, 1), part, equal_nan=True)
        return shared == same
    return False


def _is_stock_optimizer(optimizer: Any) -> bool:
    """Return whether an optimizer is one of torch's own, without step hooks."""
    return type(optimizer).__module__.startswith("torch.optim.") and not (
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )


def _run_parameter_trial(
    build: Callable[[], list[Any]], model: nn.Module, parameters: list[nn.Parameter], stride: int
) -> list[int]:
    """Step new optimizers with a gradient on every `stride`th parameter.

    Return digests of all that must not depend on the parameters without a gradient.
    """
    generator = torch.Generator().manual_seed(0)
    with _tiny_parameters(parameters, generator):
        built = build()
        tried = _trial_parameters(built)
        offsets = [torch.randn(p.shape, generator=generator) * n for n, p in enumerate(tried, 1)]
        idle = [p.detach().clone() for p in tried[1::2]]
        for _ in range(_STEPS):
            for parameter, offset in list(zip(tried, offsets, strict=True))[::stride]:
                parameter.grad = parameter.detach() + offset.to(parameter)
            for optimizer in built:
                optimizer.step()
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        seen = [*tried[::2], *(tried[1::2] if stride > 1 else idle)]
        return [digest(item, 8) for item in (*seen, _shared_state(built, names))]


def _run_shard_trial(
    build: Callable[[], list[Any]], model: nn.Module, parameters: list[nn.Parameter], skip: int
) -> tuple[list[torch.Tensor], int]:
    """Step new optimizers on parameters without their first `skip` rows.

    Return the parameters and their state tensors, and a digest of all other state.
    """
    generator = torch.Generator().manual_seed(0)
    with _tiny_parameters(parameters, generator):
        offsets = {
            id(p): _last_rows(torch.randn(p.shape, generator=generator), skip) for p in parameters
        }
        for parameter in parameters:
            parameter.data = _last_rows(parameter.data, skip).clone()
        tried = _trial_parameters(built := build())
        for step in range(_STEPS):
            for parameter in tried:
                parameter.grad = parameter.detach() + offsets[id(parameter)].to(parameter) * (
                    -2
                ) ** (step % 3)
            torch.default_generator.manual_seed(step)
            for optimizer in built:
                optimizer.step()
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        layers = (layer for item in built for layer in state_dict.separately_saved(item).values())
        data, tensors = nested_state.pack(
            [state_dict.split_state(layer, names)[0] for layer in layers]
        )
        shared = digest([data, _shared_state(built, names)], 8)
        return [*(p.detach().clone() for p in tried), *tensors.values()], shared


def _last_rows(tensor: torch.Tensor, skip: int) -> torch.Tensor:
    """Return a tensor without its first `skip` rows, unless it has at most one."""
    return tensor[skip:] if tensor.ndim and len(tensor) > 1 else tensor


def _trial_parameters(built: Sequence[Any]) -> list[nn.Parameter]:
    """Return the first few trainable parameters of each group, which a trial updates."""
    groups = (group["params"] for item in built for group in item.param_groups)
    return [
        p for group in groups for p in [p for p in group if p.requires_grad][:_PARAMETERS_PER_GROUP]
    ]


def _shared_state(built: Sequence[Any], names: state_dict.ParameterNames) -> list[Any]:
    """Return the optimizers' state that belongs to no single parameter."""
    return [
        [
            [{**group, "params": None} for group in item.param_groups],
            state_dict.scalar_attributes(item),
            state_dict.split_state(item, names)[1:],
        ]
        for item in built
    ]


@contextlib.contextmanager
def _tiny_parameters(parameters: list[nn.Parameter], generator: torch.Generator) -> Iterator[None]:
    """Temporarily replace the parameters' data with tiny random tensors."""
    originals = [(parameter.data, parameter.grad) for parameter in parameters]
    try:
        for parameter in parameters:
            shape = [min(length, 4) for length in parameter.shape]
            parameter.grad = None
            parameter.data = torch.randn(shape, generator=generator).to(parameter)
        yield
    finally:
        for parameter, (data, gradient) in zip(parameters, originals, strict=True):
            parameter.grad, parameter.data = None, data
            parameter.grad = gradient
