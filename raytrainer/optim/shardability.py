"""Tests whether an optimizer still gives the same updates when its parameters are sharded.

ZeRO-1 gives whole parameters to each rank. FSDP splits each tensor along its first dimension, and
tensor parallelism along its first or its second.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn, optim

from raytrainer.distributed.strategy import optimized_parameters, without_parameters
from raytrainer.errors import ConfigError
from raytrainer.introspection.value_state import digest
from raytrainer.optim import state_dict
from raytrainer.serialization import nested_state
from raytrainer.utils.seeding import preserve_rng_state

_STEPS = 12  # Some optimizers combine their parameters' statistics only every few steps.
_PARAMETERS_PER_GROUP = 8  # A trial updates this many parameters of each group.
_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop)


def is_separable(
    built: Sequence[Any], build: Callable[[], list[Any]], model: nn.Module, *, removes: bool = False
) -> bool:
    """Return whether the optimizers update each parameter independently, as ZeRO-1 needs.

    `built` has the optimizers, and `build()` makes throwaway ones like them. Optimizers other than
    torch's own are tested on tiny random parameters: once with a gradient on every parameter, and
    once with a gradient on only half of the parameters. `removes` also takes the other half out of
    the groups, as the update of whole tensors does.
    """
    if all(map(_is_stock_optimizer, built)):
        return True
    parameters = list(model.parameters())
    with contextlib.suppress(Exception), preserve_rng_state(parameters[0].device):
        full, half = (
            _run_parameter_trial(build, model, parameters, stride, removes) for stride in (1, 2)
        )
        return full == half
    return False


def find_whole_tensor_optimizers(
    built: Sequence[Any], build: Callable[[], list[Any]], model: nn.Module, dims: Sequence[int]
) -> list[int]:
    """Return the indices of the optimizers that cannot update a tensor's shards along `dims`.

    `built` has the optimizers, and `build()` makes throwaway ones like them. An optimizer that
    shares a parameter with one of those gets whole tensors too.

    Raises:
        ConfigError: If one of them also needs all of its parameters on one rank.
    """

    def builder_of(number: int) -> Callable[[], list[Any]]:
        return lambda: [build()[number]]

    members = [set(map(id, optimized_parameters([item]))) for item in built]
    numbers = [
        number
        for number, item in enumerate(built)
        if not all(_is_elementwise(item, builder_of(number), model, dim) for dim in dims)
    ]
    for number in numbers:  # The list grows as it is read.
        numbers += [
            n for n, ids in enumerate(members) if n not in numbers and ids & members[number]
        ]
        item = built[number]
        if hasattr(item, "eval") or not is_separable(
            [item], builder_of(number), model, removes=True
        ):
            raise ConfigError(
                f"Each worker holds only a shard of the parameters, and {type(item).__name__} "
                "needs whole tensors, all on one worker: it does not update each parameter on its "
                'own. Use another optimizer, or strategy="ddp" without tensor_parallel.'
            )
    return sorted(numbers)


def _is_elementwise(
    optimizer: Any, build: Callable[[], list[Any]], model: nn.Module, dim: int
) -> bool:
    """Return whether an optimizer updates a tensor's shards along `dim` as it would the whole.

    One that is not known to work elementwise is tested on tiny random parameters: once on the whole
    tensors, and once with each tensor's first row or column cut off.
    """
    if type(optimizer) in _ELEMENTWISE and _is_stock_optimizer(optimizer):
        return True
    parameters = list(model.parameters())
    with contextlib.suppress(Exception), preserve_rng_state(parameters[0].device):
        (full, shared), (shards, same) = (
            _run_shard_trial(build, model, parameters, cut) for cut in (None, dim)
        )
        for tensor, part in zip(full, shards, strict=True):
            torch.testing.assert_close(_without_first(tensor, dim), part, equal_nan=True)
        return shared == same
    return False


def _is_stock_optimizer(optimizer: Any) -> bool:
    """Return whether an optimizer is one of torch's own, without step hooks."""
    return type(optimizer).__module__.startswith("torch.optim.") and not (
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )


def _run_parameter_trial(
    build: Callable[[], list[Any]],
    model: nn.Module,
    parameters: list[nn.Parameter],
    stride: int,
    removes: bool,
) -> list[int]:
    """Step throwaway optimizers with a gradient on only every `stride`th parameter.

    Return hashes of the resulting parameters and of the optimizers' global state. The hashes for
    strides 1 and 2 are equal if each parameter is updated independently of the others.
    """
    generator = torch.Generator().manual_seed(0)
    with _tiny_parameters(parameters, generator):
        built = build()
        tried = _trial_parameters(built)
        offsets = [torch.randn(p.shape, generator=generator) * n for n, p in enumerate(tried, 1)]
        removed = set(map(id, tried[1::2])) if removes and stride > 1 else set()
        idle = [p.detach().clone() for p in tried[1::2]]
        for _ in range(_STEPS):
            for parameter, offset in list(zip(tried, offsets, strict=True))[::stride]:
                parameter.grad = parameter.detach() + offset.to(parameter)
            with without_parameters(built, removed):
                for optimizer in built:
                    optimizer.step()
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        seen = [*tried[::2], *(tried[1::2] if stride > 1 else idle)]
        return [digest(item, 8) for item in (*seen, _shared_state(built, names))]


def _run_shard_trial(
    build: Callable[[], list[Any]],
    model: nn.Module,
    parameters: list[nn.Parameter],
    dim: int | None,
) -> tuple[list[torch.Tensor], int]:
    """Step throwaway optimizers on tiny parameters, to test whether sharding affects them.

    To imitate a shard, the first slice along `dim` of each parameter is cut off. Return the updated
    parameters followed by their optimizer state tensors, and a hash of all other optimizer state.
    """
    generator = torch.Generator().manual_seed(0)
    with _tiny_parameters(parameters, generator):
        offsets = {
            id(p): _without_first(torch.randn(p.shape, generator=generator), dim)
            for p in parameters
        }
        for parameter in parameters:
            parameter.data = _without_first(parameter.data, dim).clone()
        tried = _trial_parameters(built := build())
        for step in range(_STEPS):
            for parameter in tried:
                offset = offsets[id(parameter)].to(parameter) * (-2) ** (step % 3)
                parameter.grad = parameter.detach() + offset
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


def _without_first(tensor: torch.Tensor, dim: int | None) -> torch.Tensor:
    """Return `tensor` without its first slice along `dim`, if it has several along that."""
    if dim is None or dim >= tensor.ndim or tensor.shape[dim] < 2:
        return tensor
    return tensor.narrow(dim, 1, tensor.shape[dim] - 1)


def _trial_parameters(built: Sequence[Any]) -> list[nn.Parameter]:
    """Return the first few trainable parameters of each optimizer group, for a sharding test."""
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
