"""Pools BatchNorm's statistics and their gradients across ranks.

A round is one exchange of fixed size between the hosts, in which every rank also names the layer
that it needs next, and whether for the forward or the backward pass. Nearly always all ranks name
the same. Otherwise the call that a single process would run first goes first, and the other ranks
add nothing to it. Nor does a rank that is idle, done or has failed, so it needs no stand-in
microbatch.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError

Channels = NDArray[np.float64]  # Two rows of float64, with a column for each channel.

_FORWARD, _BACKWARD = 0, 1
# If the squared mean is this many times the variance, float64 keeps nine digits of the variance.
_CANCELLATION_RATIO = 1e7


class _Request(NamedTuple):
    """Identifies the BatchNorm call, forward or backward, that a rank needs to all-reduce next.

    Requests sort in the order in which a single process would run them.
    """

    batch: float
    direction: int
    # Going forward, this counts the layer's earlier calls. Going backward, it is the number of the
    # forward round, negated.
    order: int = 0
    layer: int = 0
    channels: int = 0


_IDLE, _FINISHED = _Request(math.inf, 0), _Request(math.inf, 1)


class _Sums(NamedTuple):
    """Holds what some consecutive ranks add to the earliest request among them."""

    request: _Request
    total: int  # The sum of the ranks' `LocalStatistics.count`.
    ranks: int  # The ranks that have samples.
    tracking: int  # The ranks that update running statistics.
    momentum: float  # The sum of those ranks' momenta.
    values: bytes  # The sums, as `Channels`. Bytes are quicker to pickle than an array.
    stopped: bool  # Whether any rank, whatever its request, has dropped the step.

    @np.errstate(all="ignore")
    def merge(self, higher: _Sums) -> _Sums:
        """Return the sums of this one's ranks together with the next higher ones."""
        stopped = self.stopped or higher.stopped
        if self.request != higher.request:
            return (self if self.request < higher.request else higher)._replace(stopped=stopped)
        return _Sums(
            self.request,
            self.total + higher.total,
            self.ranks + higher.ranks,
            self.tracking + higher.tracking,
            self.momentum + higher.momentum,
            (np.frombuffer(self.values) + np.frombuffer(higher.values)).tobytes(),
            stopped,
        )

    @property
    def channels(self) -> Channels:
        """Return a copy of the per-channel sums."""
        return np.frombuffer(self.values).reshape(2, -1).copy()


@dataclass
class LocalStatistics:
    """Holds what one rank adds to a BatchNorm all-reduce. Without `values` it adds zeros."""

    has_samples: bool = False
    # Going forward, this is the number of values in each channel. Going backward, it is 1 if the
    # rank has a gradient.
    count: int = 0
    # These are the mean and the biased variance, or going backward their gradients' sums.
    values: Channels | None = None
    momentum: float | None = None  # This is set if the layer updates its running statistics.


class GlobalStatistics(NamedTuple):
    """Holds one BatchNorm call's statistics, or their gradients, pooled over all ranks.

    All fields but `has_samples` are the same on every rank.
    """

    batch: int
    layer: int
    round: int
    ranks: int  # The number of ranks that took part with samples.
    total: int  # The sum of the ranks' counts.
    values: Channels
    has_samples: bool  # Whether this rank took part with samples.


class StatisticsExchange:
    """All-reduces BatchNorm's statistics and gradients for one rank.

    `barrier` is called before each exchange. Under FSDP it must wait until no other rank needs this
    rank for an all-gather or a reduce-scatter.
    """

    def __init__(
        self, group: ProcessGroup, barrier: Callable[[], None], layers: Mapping[str, Any]
    ) -> None:
        self._group, self._barrier = group, barrier
        self._names, self._layers = list(layers), list(layers.values())
        self._rounds = 0
        self.reset(lambda: False)

    @cached_property
    def width(self) -> int:
        """Return the most channels that any of the layers has."""
        return int(max(layer.num_features for layer in self._layers))

    def reset(self, is_step_abandoned: Callable[[], bool]) -> None:
        """Clear the last step's BatchNorm statistics, to begin a new step.

        `is_step_abandoned` tells whether this rank has dropped the new step.
        """
        self._is_stopped = is_step_abandoned
        self.is_abandoned = False  # Whether some rank has dropped the step.
        # Maps each forward round whose backward is still to come to a zero that can start it.
        self.handles: dict[int, torch.Tensor] = {}
        self._missed: set[_Request] = set()  # The requests to which this rank added only zeros.
        self._history: dict[int, list[tuple[Channels, GlobalStatistics]]] = defaultdict(list)
        self.select(0)

    def select(self, batch: int) -> None:
        """Record which of the step's gradient-accumulation batches the next forward pass is on.

        BatchNorm statistics are pooled only between ranks that pass the same `batch` index.
        """
        self._batch, self._calls = batch, Counter[int]()

    def sync_idle(self) -> None:
        """Wait until no rank needs a BatchNorm all-reduce, adding zeros to those that others run.

        This returns once every rank is in this method or in `sync_finished`.
        """
        self._sync_turn(_IDLE, LocalStatistics())

    def sync_finished(self) -> None:
        """Wait until all ranks have finished the step's forward and backward passes.

        Meanwhile this rank joins the other ranks' BatchNorm all-reduces with zeros, so that they do
        not hang.
        """
        self._sync_turn(_FINISHED, LocalStatistics())

    def all_reduce_statistics(self, layer: int, local: LocalStatistics) -> GlobalStatistics:
        """Return a BatchNorm layer's mean and biased variance over all ranks' samples.

        This is a collective. If the layer keeps a cumulative average (`momentum=None`) and other
        ranks' calls update it first, `local.momentum` is lowered to account for those calls.
        """
        assert local.values is not None
        if not self._calls:  # This is the first layer of a new forward pass.
            self.handles.clear()
        request = _Request(self._batch, _FORWARD, self._calls[layer], layer, local.values.shape[1])
        self._calls[layer] += 1
        pooled = self._all_reduce_request(request, local)
        self._history[layer].append((local.values, pooled))
        return pooled

    def recall(self, layer: int, local_values: Channels) -> GlobalStatistics | None:
        """Return the global statistics of an earlier BatchNorm call, without a new all-reduce.

        This serves the recomputation in activation checkpointing. If the layer was called several
        times, the call whose local statistics are closest to `local_values` is chosen. Return None
        if the layer has had no call with that number of channels in this step.
        """
        calls = [
            (values, pooled)
            for values, pooled in self._history[layer]
            if values.shape == local_values.shape
        ]
        in_batch = [(values, pooled) for values, pooled in calls if pooled.batch == self._batch]
        calls = in_batch or calls
        if not calls:
            return None
        _, pooled = min(calls[::-1], key=lambda call: float(np.abs(call[0] - local_values).sum()))
        return pooled

    def all_reduce_gradients(
        self, forward: GlobalStatistics, values: Channels | None
    ) -> GlobalStatistics:
        """Sum a BatchNorm call's per-channel gradients, `values`, over the ranks.

        `forward` holds the statistics from that call's forward pass, and identifies the call. The
        result's `total` is the number of ranks whose `values` were not None.
        """
        self.handles.pop(forward.round, None)
        request = _Request(
            forward.batch, _BACKWARD, -forward.round, forward.layer, forward.values.shape[1]
        )
        sums = self._all_reduce_request(
            request, LocalStatistics(forward.has_samples, values is not None, values)
        )
        if sums.total and sums.ranks < forward.ranks and not self.is_abandoned:
            raise ConfigError(
                f"A worker's samples are in the statistics of {self._names[forward.layer]}, but "
                "its backward pass does not reach that layer. Multiply a term of the loss by zero "
                'instead of leaving it out, or use Learner(batch_scope="local").'
            )
        return sums

    def _all_reduce_request(self, request: _Request, local: LocalStatistics) -> GlobalStatistics:
        """All-reduce the statistics or gradients of the BatchNorm call that `request` identifies.

        Raises `ConfigError` if other ranks have already all-reduced that call without this rank's
        samples, which means that the ranks reach the layers in different orders.
        """
        if request in self._missed and not self.is_abandoned:
            raise ConfigError(
                f"The workers reach the BatchNorm {self._names[request.layer]} in different "
                "orders, so it cannot see the whole batch. Call it on every worker, if need be "
                "with no samples; or define the layers in the order in which they run; or use "
                'Learner(batch_scope="local").'
            )
        self._sync_turn(request, local)
        return self._pool(request, local)

    def _sync_turn(self, request: _Request, local: LocalStatistics) -> None:
        """All-reduce one BatchNorm call's statistics or gradients, `local`, into `self._sums`.

        `request` identifies the call. If other ranks need all-reduces for earlier BatchNorm calls,
        those run first, and this rank contributes zeros to them.
        """
        while True:
            self._barrier()
            self._all_reduce(request, local)
            first, self.is_abandoned = self._sums.request, self._sums.stopped
            if first >= _IDLE:
                self._missed.clear()
            if first == request:
                return
            if first < _IDLE:
                self._missed.add(first)
                sums, pooled = self._sums, self._pool(first, LocalStatistics())
                if sums.tracking:
                    waiting = local if request.layer == first.layer else None
                    self._track_remote_call(pooled, sums.momentum / sums.tracking, waiting)

    def _all_reduce(
        self, request: _Request, local: LocalStatistics, centre: np.ndarray | float = 0.0
    ) -> None:
        """All-reduce this rank's BatchNorm statistics or gradients, `local`, into `self._sums`.

        `request` is the layer and direction (forward or backward) that this rank needs next. Only
        the ranks with the earliest request are in the sums. In the forward direction, the sums are
        taken relative to `centre`, for precision.
        """
        values = np.zeros((2, request.channels))
        if local.values is not None and local.count:
            is_forward = request.direction == _FORWARD
            values[:] = (
                _power_sums(local.values, local.count, centre) if is_forward else local.values
            )
        sums = _Sums(
            request,
            int(local.count),
            int(local.has_samples),
            int(local.momentum is not None),
            float(local.momentum or 0),
            values.tobytes(),
            self._is_stopped(),
        )
        self._sums = self._group.all_reduce_object(sums, _Sums.merge)

    def _pool(self, request: _Request, local: LocalStatistics) -> GlobalStatistics:
        """Turn the last all-reduce's sums into a BatchNorm call's global statistics or gradients.

        If the variance has lost digits to cancellation, all-reduce again with the values centred on
        the mean.
        """
        total, sums = self._sums.total, self._sums.channels
        values = sums if request.direction == _BACKWARD else _moments(sums, total)
        if request.direction == _FORWARD and _cancels(values):
            centre = values[0]
            self._all_reduce(request, local, centre)
            values = _moments(self._sums.channels, total)
            values[0] += centre
        self._rounds += 1
        batch, ranks = int(request.batch), self._sums.ranks
        return GlobalStatistics(
            batch, request.layer, self._rounds, ranks, total, values, local.has_samples
        )

    def _track_remote_call(
        self, pooled: GlobalStatistics, momentum: float, waiting: LocalStatistics | None
    ) -> None:
        """Update a BatchNorm layer's running statistics for a call that only other ranks made.

        This keeps the running statistics equal on all ranks. `pooled` has that call's mean and
        variance. `waiting` is this rank's own pending call of the same layer, if any, whose
        momentum is lowered if the layer keeps a cumulative average.
        """
        layer = self._layers[pooled.layer]
        if layer.running_mean is not None:
            update_running_stats(layer.running_mean, layer.running_var, pooled, momentum)
        if layer.num_batches_tracked is not None:
            layer.num_batches_tracked.add_(1)
        if layer.momentum is None and waiting is not None and waiting.momentum:
            # This rank's call comes one batch later.
            waiting.momentum = 1 / (1 / waiting.momentum + 1)


def update_running_stats(
    mean: torch.Tensor, variance: torch.Tensor, pooled: GlobalStatistics, momentum: float
) -> None:
    """Update running statistics as torch does: with the unbiased variance, unseen by autograd."""
    if pooled.total > 1:
        values = torch.from_numpy(pooled.values * [[1], [pooled.total / (pooled.total - 1)]])
        for running, value in zip((mean, variance), values.to(mean), strict=True):
            running.data.lerp_(value, momentum)


@np.errstate(all="ignore")
def _power_sums(moments: Channels, count: int, centre: np.ndarray | float) -> Channels:
    """Convert a mean and a biased variance into sums that can be added across ranks.

    For the `count` values `x` that `moments` describes, return the per-channel sums of `x - centre`
    and of its square.
    """
    mean = moments[0] - centre
    return np.array([count * mean, count * (moments[1] + mean * mean)])


@np.errstate(all="ignore")
def _moments(sums: Channels, total: int) -> Channels:
    """Return the mean and the biased variance, from the sums of values and of squares."""
    moments: Channels = sums / max(total, 1)
    moments[1] = np.maximum(moments[1] - moments[0] * moments[0], 0)
    return moments


@np.errstate(all="ignore")
def _cancels(moments: Channels) -> bool:
    """Return whether a mean is so large that the variance has lost its digits to cancellation."""
    return bool((moments[0] * moments[0] > _CANCELLATION_RATIO * (moments[1] + 1e-5)).any())
