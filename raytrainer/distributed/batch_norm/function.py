"""Computes `F.batch_norm` with the statistics of all ranks, from torch's own fused kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from raytrainer.distributed.batch_norm.statistics_exchange import (
    Channels,
    GlobalStatistics,
    LocalStatistics,
    StatisticsExchange,
    update_running_stats,
)


def global_batch_norm(
    exchange: StatisticsExchange,
    number: int,
    layer: nn.Module,
    input: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> torch.Tensor:
    """Compute `F.batch_norm` for `layer`, with the mean and variance of all ranks' samples.

    This is a collective. `exchange` all-reduces the statistics, and `number` is the index of
    `layer` among the BatchNorm layers that `exchange` serves.
    """
    pooled, is_recomputing = None, ModuleTracker().is_bw
    if training and input.ndim > 1 and 0 < input.shape[1] <= exchange.width:
        tracks_running_stats = running_mean is not None and running_mean is layer.running_mean
        local = _local_statistics(input)
        count = input.numel() // input.shape[1]
        contribution = LocalStatistics(
            count > 0, count, local, momentum if tracks_running_stats else None
        )
        pooled = (
            exchange.recall(number, local)
            if is_recomputing
            else exchange.all_reduce_statistics(number, contribution)
        )
        momentum = momentum if contribution.momentum is None else contribution.momentum
    # torch refuses a batch of one value. After another rank's failure that would mislead.
    if pooled is None or (pooled.total < 2 and not exchange.is_abandoned):
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if running_mean is not None and running_var is not None:
        update_running_stats(running_mean, running_var, pooled, momentum)
    # The copy unshards a parameter that FSDP would only unshard on access.
    weight, bias = (
        tensor
        if tensor is None
        else tensor.to(_compute_dtype(input), copy=type(tensor) is not nn.Parameter)
        for tensor in (weight, bias)
    )
    output, handle = _normalize(input, weight, bias, eps, exchange, pooled)
    if handle.requires_grad and not is_recomputing:
        exchange.handles[pooled.round] = handle
    return output


class _Normalize(torch.autograd.Function):
    """Applies BatchNorm with all ranks' statistics, and all-reduces their gradients in backward.

    Its second output is a zero. A rank without a loss can run backward from that zero, to take part
    in the all-reduce.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        eps: float,
        exchange: StatisticsExchange,
        pooled: GlobalStatistics,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        mean, variance = _on_device(pooled.values, input)
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        ctx.eps, ctx.exchange, ctx.pooled, ctx.moments = eps, exchange, pooled, (mean, variance)
        return _affine(input, mean, variance, weight, bias, eps), mean.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None, _: Any) -> tuple[Any, ...]:
        if gradient is not None and torch.is_grad_enabled():
            gradients = _differentiable_backward(ctx, gradient)
        else:
            gradients = _fused_backward(ctx, gradient)
        needed = zip(gradients, ctx.needs_input_grad, strict=False)
        return (*(tensor if is_needed else None for tensor, is_needed in needed), None, None, None)


class _AllReduce(torch.autograd.Function):
    """Sums a `(2, channels)` tensor of BatchNorm terms over the ranks, differentiably."""

    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, exchange: StatisticsExchange, pooled: GlobalStatistics
    ) -> torch.Tensor:
        ctx.exchange, ctx.pooled = exchange, exchange.all_reduce_gradients(pooled, _on_host(values))
        return _on_device(ctx.pooled.values, values)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return _all_reduce(gradient, ctx.exchange, ctx.pooled), None, None


_normalize: Callable[..., tuple[torch.Tensor, torch.Tensor]] = _Normalize.apply
_all_reduce: Callable[..., torch.Tensor] = _AllReduce.apply


def _fused_backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, Any, Any]:
    """Return BatchNorm's gradients for the input, the weight and the bias, from fused kernels.

    This is a collective. The last two gradients cover only this rank's samples.
    """
    (input, weight), (mean, variance), eps = ctx.saved_tensors, ctx.moments, ctx.eps
    invstd = (variance + eps).rsqrt()
    weight = torch.ones_like(mean) if weight is None else weight
    weight_grad = bias_grad = local = None
    if gradient is not None:
        if input.numel():
            _, weight_grad, bias_grad = torch.ops.aten.native_batch_norm_backward(
                gradient, input, weight, None, None, mean, invstd, True, eps, [False, True, True]
            )
        else:
            weight_grad, bias_grad = torch.zeros_like(mean), torch.zeros_like(mean)
        local = torch.stack([weight_grad, bias_grad])
    sums = ctx.exchange.all_reduce_gradients(ctx.pooled, None if local is None else _on_host(local))
    if not (sums.total and ctx.needs_input_grad[0]):
        return None, weight_grad, bias_grad
    scale = weight * invstd
    slope, shift = _on_device(sums.values / -max(ctx.pooled.total, 1), input) * scale
    input_grad = _affine(input, mean, variance, slope, shift, eps)
    if gradient is not None:
        input_grad.addcmul_(gradient, _per_channel(scale, input))
    return input_grad, weight_grad, bias_grad


def _differentiable_backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, Any, Any]:
    """Return BatchNorm's input, weight and bias gradients so that they can be differentiated.

    This serves `create_graph=True`. It is a collective, and the graph reaches all ranks' inputs.
    """
    input, weight = ctx.saved_tensors
    dims = [0, *range(2, input.ndim)]

    def means(*terms: torch.Tensor) -> list[torch.Tensor]:
        local = torch.stack([term.sum(dims) for term in terms])
        sums = _all_reduce(local, ctx.exchange, ctx.pooled)
        return [_per_channel(row, input) for row in sums / max(ctx.pooled.total, 1)]

    gradient, centred = (
        gradient.to(_compute_dtype(input)),
        input - _per_channel(ctx.moments[0], input),
    )
    shift, square = means(centred, centred * centred)
    invstd = (square - shift * shift + ctx.eps).rsqrt()
    normalized = (centred - shift) * invstd
    product = gradient * normalized
    mean_gradient, mean_product = means(gradient, product)
    scale = invstd if weight is None else invstd * _per_channel(weight, input)
    input_grad = (gradient - mean_gradient - normalized * mean_product) * scale
    return input_grad.to(input.dtype), product.sum(dims), gradient.sum(dims)


def _local_statistics(input: torch.Tensor) -> Channels:
    """Return the per-channel mean and biased variance of this rank's input."""
    if not input.numel():
        return np.zeros((2, input.shape[1]))
    # Only beside float32 running statistics does the CPU's kernel return float32 for half inputs.
    mean, variance = input.new_zeros(2, input.shape[1], dtype=_compute_dtype(input))
    return _on_host(torch.stack(torch.batch_norm_update_stats(input.detach(), mean, variance, 0.0)))


def _affine(
    input: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    """Apply BatchNorm to `input` with the given mean and variance, as in eval mode."""
    if not input.numel():
        return torch.empty_like(input)
    return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]


def _compute_dtype(input: torch.Tensor) -> torch.dtype:
    """Return the input's dtype, widened to at least float32."""
    return torch.promote_types(input.dtype, torch.float32)


def _per_channel(channels: torch.Tensor, input: torch.Tensor) -> torch.Tensor:
    """Reshape per-channel values so that they broadcast against `input`."""
    return channels.view(-1, *[1] * (input.ndim - 2))


def _on_host(values: torch.Tensor) -> Channels:
    """Copy per-channel values to the host, as float64."""
    return values.detach().cpu().numpy().astype(np.float64)


def _on_device(values: Channels, like: torch.Tensor) -> torch.Tensor:
    """Copy per-channel values to the device of `like`, in at least float32."""
    return torch.from_numpy(values).to(_compute_dtype(like), copy=True).to(like.device)
