"""Decides for each step which samples a BatchNorm layer sees, and reroutes the layers to match.

A rank's share is its part of one batch. Rerouting replaces a layer's `forward`, so that it
normalizes with statistics that are pooled over all ranks' shares.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from raytrainer.data.loader import Microbatch, StepLoader
from raytrainer.distributed.batch_norm.function import global_batch_norm
from raytrainer.distributed.batch_norm.running_stats import RunningStatistics
from raytrainer.distributed.batch_norm.statistics_exchange import StatisticsExchange
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.tracking.event_buffer import EventBuffer

_NO_OP = contextlib.nullcontext()
_GRAPH_BREAK = (
    "BatchNorm exchanges its statistics with the other workers between two graphs. Leave out "
    'fullgraph=True, or use Learner(batch_scope="local").'
)


class LocalBatchNorm:
    """Leaves BatchNorm to use each microbatch's own statistics, as in plain torch.

    It is also the interface through which a training step drives `GlobalBatchNorm`.
    """

    is_global = False  # Whether the ranks pool their statistics in the step in progress.
    _running: RunningStatistics | None = None

    def step(
        self, microbatches: Sequence[Microbatch], is_step_abandoned: Callable[[], bool]
    ) -> AbstractContextManager[None]:
        """Return the context in which BatchNorm may use all ranks' samples, for one update.

        It must enclose all forward and backward passes of that optimizer update. In this base class
        it is a no-op. In `GlobalBatchNorm`, entering and leaving it are collectives.
        `is_step_abandoned` tells whether this rank has dropped the step.
        """
        return _NO_OP

    def select(self, batch: int) -> None:
        """Record which of the step's accumulated batches the next forward pass belongs to.

        `GlobalBatchNorm` uses this to pool statistics only within one batch. This base class does
        nothing.
        """

    def for_each(self, microbatches: Sequence[Microbatch], run: Callable[[int], None]) -> None:
        """Call `run` with each microbatch's index, to run its forward and backward pass.

        Before each call, record which of the step's gradient-accumulation batches the microbatch is
        from, since BatchNorm statistics are pooled only within one batch. All passes must go
        through this method. The subclass that replays a recorded step in one process overrides it,
        to interleave the microbatches of different ranks.
        """
        for index, microbatch in enumerate(microbatches):
            self.select(microbatch.batch_index)
            run(index)

    def join_remaining_all_reduces(self) -> None:
        """Wait until no rank needs this one for a BatchNorm all-reduce. This base does nothing.

        `GlobalBatchNorm` adds zeros to the other ranks' all-reduces, until each rank has called
        this method or has left the `step` context. Call it before any other collective inside that
        context, and between two forward passes over one batch.
        """

    def local(self) -> AbstractContextManager[None]:
        """Return a context in which BatchNorm uses only this rank's samples.

        It must enclose both the forward passes and their backward passes. This base class never
        shares statistics, so its context changes nothing.
        """
        return _NO_OP

    def pooled(self) -> AbstractContextManager[None]:
        """Return a context that undoes `local()`, so that BatchNorm uses all ranks' samples.

        In this base class, which never shares statistics between ranks, it is a no-op.
        """
        return _NO_OP

    def take_running_statistics(self) -> RunningStatistics | None:
        """Return, once, the running statistics that the last `step` has left to be combined.

        There are some only if each rank has run whole batches of its own.
        """
        running, self._running = self._running, None
        return running

    def zero_loss(self) -> torch.Tensor | None:
        """Return a stand-in loss for a microbatch that has no loss but must still run backward.

        Only `GlobalBatchNorm` needs that, since other ranks' gradients flow through its shared
        statistics. This base class returns None.
        """
        return None


@dataclass(kw_only=True, eq=False)
class GlobalBatchNorm(LocalBatchNorm):
    """Makes BatchNorm `layers` normalize over all ranks' samples of a batch, like SyncBatchNorm.

    This applies inside the `step` context. `may_split` tells whether any rank might split its part
    of a batch into several microbatches, and must give the same answer on all ranks.
    """

    layers: Mapping[str, nn.Module]
    parallel: DataParallel
    loader: StepLoader
    batches: int  # The number of batches in a step.
    deterministic: bool
    may_split: Callable[[], bool]
    event_buffer: EventBuffer

    def __post_init__(self) -> None:
        self._numbers = {layer: number for number, layer in enumerate(self.layers.values())}
        self._original_forwards: dict[nn.Module, Callable[..., Any] | None] = {}
        group, barrier = self.parallel.mesh.data, self.parallel.layout.barrier
        self._exchange = StatisticsExchange(group, barrier, self.layers)
        self._is_rerouted = self._has_explained = False

    @contextlib.contextmanager
    def step(
        self, microbatches: Sequence[Microbatch], is_step_abandoned: Callable[[], bool]
    ) -> Iterator[None]:
        """Make BatchNorm use all ranks' samples in the enclosed forward and backward passes.

        Entering and leaving are collectives. Each microbatch uses its own statistics instead in a
        deterministic run, if any rank divides its part of a batch into several microbatches, or if
        each rank gets whole batches. `is_step_abandoned` tells whether this rank has dropped the
        step.
        """
        if self.deterministic or self._any_share_is_split(microbatches):
            self._note_local_statistics()
            yield
        elif self._world_size == 1:
            yield
        elif self.loader.is_presharded or self.loader.sliceable:
            with self._pooling(is_step_abandoned):
                yield
        else:
            with self._chaining() if self.batches > 1 else _NO_OP:
                yield

    def select(self, batch: int) -> None:
        if self._is_rerouted:
            self._exchange.select(batch)

    def join_remaining_all_reduces(self) -> None:
        if self.is_global:
            self._exchange.sync_idle()

    def local(self) -> AbstractContextManager[None]:
        return self._rerouting(on=False)

    def pooled(self) -> AbstractContextManager[None]:
        return self._rerouting(self.is_global)

    def zero_loss(self) -> torch.Tensor | None:
        """Return a zero-valued stand-in loss, for a forward pass that has produced no loss.

        The pass's samples are part of the global BatchNorm statistics, so the other ranks' losses
        have a gradient through those samples. Calling `backward` on the zero computes that
        gradient. Return None if the pass added to no global statistics that need a gradient.
        """
        if not self._is_rerouted:
            return None
        handles = [handle.float() for handle in self._exchange.handles.values()]
        return torch.stack(handles).sum() if handles else None

    @property
    def _world_size(self) -> int:
        """Return the number of data-parallel ranks."""
        return self.parallel.mesh.data.size

    def _any_share_is_split(self, microbatches: Sequence[Microbatch]) -> bool:
        """Return whether any rank splits its share of a batch into microbatches. A collective."""
        if not self.may_split():
            return False
        is_split = len({microbatch.batch_index for microbatch in microbatches}) < len(microbatches)
        return self.parallel.mesh.data.all_reduce_any(is_split)

    def _note_local_statistics(self) -> None:
        """Tell the user, once, that BatchNorm uses each microbatch's own statistics."""
        if not self._has_explained and any(map(_uses_batch, self._numbers)):
            self._has_explained = True
            cause = (
                "deterministic=True" if self.deterministic else "micro_batch_size splits a batch"
            )
            self.event_buffer.note(
                f"Since {cause}, BatchNorm normalises each microbatch with its own statistics, and "
                "not with those of the whole batch"
            )

    @contextlib.contextmanager
    def _pooling(self, is_step_abandoned: Callable[[], bool]) -> Iterator[None]:
        """Make BatchNorm use all ranks' samples in the enclosed forward and backward passes.

        On exit, wait for the ranks that are still running, and add zeros to their BatchNorm
        all-reduces.
        """
        self._exchange.reset(is_step_abandoned)
        self.parallel.layout.side_outputs = self._exchange.handles
        try:
            with self._global_mode():
                yield
            self._exchange.sync_finished()
        finally:
            self._exchange.handles.clear()

    @contextlib.contextmanager
    def _global_mode(self) -> Iterator[None]:
        """Make the BatchNorm layers all-reduce their statistics within the context.

        To keep the collectives in the same order on all ranks, gradient buckets are sent only after
        the backward pass, and autograd runs on one thread.
        """
        self.is_global = self.parallel.defers_buckets = True
        try:
            # On one thread, autograd visits the layers in the same order on every rank.
            with self._rerouting(on=True), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self.is_global = self.parallel.defers_buckets = False

    @contextlib.contextmanager
    def _chaining(self) -> Iterator[None]:
        """Record BatchNorm's running statistics, for the step status to merge the ranks' updates.

        The result is what one process would have after running all the ranks' batches in turn. This
        is for steps in which each rank runs whole batches of its own.
        """
        self._running = RunningStatistics(self._numbers)
        yield

    @contextlib.contextmanager
    def _rerouting(self, on: bool) -> Iterator[None]:
        """Set, within the context, whether the BatchNorm layers use all ranks' statistics."""
        before = self._is_rerouted
        self._reroute(on)
        try:
            yield
        finally:
            self._reroute(before)

    def _reroute(self, on: bool) -> None:
        """Install or remove the `forward` that makes a BatchNorm layer use all ranks' statistics.

        That `forward` is set on each instance, so that the layer's class stays as it is.
        """
        if on == self._is_rerouted:
            return
        self._is_rerouted = on
        for layer in self._numbers:
            attributes = vars(layer)
            if on:
                self._original_forwards[layer] = attributes.get("forward")
                attributes["forward"] = MethodType(self._forward, layer)
            elif (original := self._original_forwards[layer]) is None:
                del attributes["forward"]
            else:
                attributes["forward"] = original

    @cached_property
    def _forward(self) -> Callable[..., Any]:
        """Return the replacement `forward` that makes a BatchNorm layer use all ranks' statistics.

        It is a plain function that takes the layer, so that a deep copy of a layer binds it to the
        copy.
        """
        pooled = torch.compiler.disable(self._pooled_forward, reason=_GRAPH_BREAK)
        has_override = any("forward" in vars(layer) for layer in self._numbers)

        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            if _uses_batch(layer) or has_override:
                return pooled(layer, *args, **kwargs)
            return type(layer).forward(layer, *args, **kwargs)

        return forward

    def _pooled_forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Run a BatchNorm layer's original `forward`, but with the statistics of all ranks.

        The layer's call of `F.batch_norm` is redirected to `global_batch_norm`.
        """
        forward = self._original_forwards.get(layer) or MethodType(type(layer).forward, layer)
        if not self._is_rerouted or layer not in self._numbers:
            return forward(*args, **kwargs)
        with _BatchNormInterceptor(self._exchange, self._numbers[layer], layer):
            return forward(*args, **kwargs)


class _BatchNormInterceptor(TorchFunctionMode):
    """Redirects a layer's `F.batch_norm` call to `global_batch_norm`, which spans all ranks.

    It also catches `torch.batch_norm`. The rest of the layer's `forward` runs unchanged.
    """

    def __init__(self, exchange: StatisticsExchange, number: int, layer: nn.Module) -> None:
        super().__init__()
        self._layer_args = exchange, number, layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.batch_norm and len(args) == 9:
            input, weight, bias, mean, variance, *options, _ = args
            args = input, mean, variance, weight, bias, *options
        elif func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        return global_batch_norm(*self._layer_args, *args, **(kwargs or {}))


def batch_norm_layers(model: nn.Module, frozen: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Return by name the BatchNorm layers that may normalize with a batch's own statistics.

    These are all BatchNorm layers of `model`, and some of the auxiliary `frozen` modules. Since
    `frozen` modules are in eval mode, their layers count only if they have no running statistics or
    were put back in training mode.
    """
    layers = {name: layer for name, layer in model.named_modules() if is_batch_norm(layer)}
    for key, module in frozen.items():
        named: Iterable[tuple[str, nn.Module]] = module.named_modules(prefix=f"frozen[{key!r}]")
        layers |= {
            name: layer for name, layer in named if is_batch_norm(layer) and _uses_batch(layer)
        }
    return layers


def is_batch_norm(module: nn.Module) -> bool:
    """Return whether a module is one of torch's BatchNorm layers, or a subclass."""
    return isinstance(module, _BatchNorm)


@contextlib.contextmanager
def plain_sync_batch_norm() -> Iterator[None]:
    """Make `SyncBatchNorm` act as plain BatchNorm within the context, without its collectives."""
    cls: Any = nn.SyncBatchNorm
    original, cls.forward = cls.forward, _BatchNorm.forward
    try:
        yield
    finally:
        cls.forward = original


def _uses_batch(layer: Any) -> bool:
    """Return whether a layer normalizes with the batch's statistics rather than running ones."""
    return bool(layer.training or layer.running_mean is None)
