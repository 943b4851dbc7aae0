"""The protocol by which ranks pool BatchNorm's statistics and their gradients.

Each round is one all-reduce on the hosts, in which every rank states what it wants. Nearly always
all want the same. Otherwise the earliest request goes first, and the other ranks add zeros. A rank
that is idle, done or has failed does only that, so it needs no stand-in microbatch.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError

Channels = NDArray[np.float64]  # Two rows of float64, with a column for each channel.

_FORWARD, _BACKWARD = 0, 1
_CANCELLING = 1e7  # A squared mean of this many variances leaves a variance nine of its digits.


class _Request(NamedTuple):
    """What a rank wants. Requests sort in the order in which one process would make them."""

    batch: float
    direction: int
    order: int = 0  # Forward, the layer's earlier calls. Backward, the forward round, negated.
    layer: int = 0
    channels: int = 0


_SERVING, _FINISHED = _Request(math.inf, 0), _Request(math.inf, 1)


class _Scalars(NamedTuple):
    """What each round sums besides the channels."""

    total: float
    ranks: float
    tracking: float
    momentum: float
    stopped: float


@dataclass
class LocalStatistics:
    """One rank's part in a request. Without `values` it adds zeros."""

    has_samples: bool = False
    count: int = 0  # Forward, its values for each channel. Backward, 1 if it has a gradient.
    values: Channels | None = None  # Forward, the mean and the biased variance.
    momentum: float | None = None  # Given if the call updates the layer's own running statistics.


class GlobalStatistics(NamedTuple):
    """The result of a round, which but for `has_samples` is the same on all ranks."""

    batch: int
    layer: int
    round: int
    ranks: int  # Those that took part with samples.
    total: int  # The sum of the shares' counts.
    values: Channels
    has_samples: bool  # This rank took part with samples.


class StatisticsExchange:
    """One rank's side of the protocol. Creating it is a collective.

    `barrier` returns once no rank needs a parameter's shard from this one.
    """

    def __init__(
        self, group: ProcessGroup, barrier: Callable[[], None], layers: Mapping[str, Any]
    ) -> None:
        self._group, self._barrier = group, barrier
        self._names, self._layers = list(layers), list(layers.values())
        self.width = max(layer.num_features for layer in self._layers)
        header = group.size * len(_Request._fields)
        body = header + len(_Scalars._fields)
        self._buffer = group.buffer(body + 2 * self.width, torch.float64, torch.device("cpu"))
        self._all = self._buffer.numpy()
        self._requests = self._all[:header].reshape(group.size, -1)
        self._scalars = self._all[header:body]
        self._values = self._all[body:].reshape(2, -1)
        self._rounds = 0
        self.reset(lambda: False)

    def reset(self, is_stopped: Callable[[], bool]) -> None:
        """Forget the last step. `is_stopped` tells whether this rank has given the step up."""
        self._is_stopped = is_stopped
        self.is_abandoned = False  # Some rank has given it up, so it will not be applied.
        self.handles: dict[int, torch.Tensor] = {}  # By round, while its backward pass is to come.
        self._missed: set[_Request] = set()
        self._history: dict[int, list[tuple[Channels, GlobalStatistics]]] = defaultdict(list)
        self.select(0)

    def select(self, batch: int) -> None:
        """Begin a pass over this rank's share of `batch`."""
        self._batch, self._calls = batch, Counter[int]()

    def all_reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` holds on some rank. It is a collective, outside any pass."""
        self._all_reduce(_SERVING, LocalStatistics(count=flag))
        return bool(self._sums.total)

    def sync_idle(self) -> None:
        """Join the other ranks' rounds until each has called this or `sync_finished`."""
        self._sync_turn(_SERVING, LocalStatistics())

    def sync_finished(self) -> None:
        """Join the other ranks' rounds until each has called this."""
        self._sync_turn(_FINISHED, LocalStatistics())

    def all_reduce_statistics(self, layer: int, share: LocalStatistics) -> GlobalStatistics:
        """Return the mean and the biased variance over all ranks. It may correct the momentum."""
        assert share.values is not None
        if not self._calls:  # It is a new pass.
            self.handles.clear()
        request = _Request(self._batch, _FORWARD, self._calls[layer], layer, share.values.shape[1])
        self._calls[layer] += 1
        pooled = self._all_reduce_request(request, share)
        self._history[layer].append((share.values, pooled))
        return pooled

    def recall(self, layer: int, own: Channels) -> GlobalStatistics | None:
        """Return the statistics of the call that activation checkpointing is repeating.

        A layer may have been called several times, and its own statistics tell which call it is.
        """
        calls = [call for call in self._history[layer] if call[0].shape == own.shape]
        calls = [call for call in calls if call[1].batch == self._batch] or calls
        if not calls:
            return None
        _, pooled = min(calls[::-1], key=lambda call: float(np.abs(call[0] - own).sum()))
        return pooled

    def all_reduce_gradients(
        self, of: GlobalStatistics, values: Channels | None
    ) -> GlobalStatistics:
        """Sum `values` for the backward pass of a round. `total` counts the ranks that gave any."""
        self.handles.pop(of.round, None)
        request = _Request(of.batch, _BACKWARD, -of.round, of.layer, of.values.shape[1])
        sums = self._all_reduce_request(
            request, LocalStatistics(of.has_samples, values is not None, values)
        )
        if sums.total and sums.ranks < of.ranks and not self.is_abandoned:
            raise ConfigError(
                f"A worker's samples are in the statistics of {self._names[of.layer]}, but its "
                "backward pass does not reach that layer. Multiply a term of the loss by zero "
                'instead of leaving it out, or use Learner(batch_scope="local").'
            )
        return sums

    def _all_reduce_request(self, own: _Request, share: LocalStatistics) -> GlobalStatistics:
        if own in self._missed and not self.is_abandoned:
            raise ConfigError(
                f"The workers reach the BatchNorm {self._names[own.layer]} in different orders, so "
                "it cannot see the whole batch. Call it on every worker, if need be with no "
                "samples; or define the layers in the order in which they run; or use "
                'Learner(batch_scope="local").'
            )
        self._sync_turn(own, share)
        return self._pool(own, share)

    def _sync_turn(self, own: _Request, share: LocalStatistics) -> None:
        """Add zeros to the rounds that come before `own`, whose sums are then in the buffer."""
        while True:
            self._barrier()
            requests = self._all_reduce(own, share)
            first = min(requests)
            self.is_abandoned = bool(self._sums.stopped)
            if first >= _SERVING:
                self._missed.clear()
            elif any(first < other < _SERVING for other in requests):
                self._all_reduce(own, share if first == own else LocalStatistics())
            if first == own:
                return
            if first < _SERVING:
                self._missed.add(first)
                sums, pooled = self._sums, self._pool(first, LocalStatistics())
                if sums.tracking:
                    waiting = share if own.layer == first.layer else None
                    self._follow(pooled, sums.momentum / sums.tracking, waiting)

    def _all_reduce(
        self, own: _Request, share: LocalStatistics, centre: np.ndarray | float = 0.0
    ) -> list[_Request]:
        """Leave the sums in the buffer, and return the distinct requests."""
        self._all.fill(0)
        self._requests[self._group.rank] = own
        self._scalars[:] = _Scalars(
            total=share.count,
            ranks=share.has_samples,
            tracking=share.momentum is not None,
            momentum=share.momentum or 0,
            stopped=self._is_stopped(),
        )
        if share.values is not None and share.count:
            values = self._values[:, : own.channels]
            forward = own.direction == _FORWARD
            values[:] = _powers(share.values, share.count, centre) if forward else share.values
        self._group.all_reduce(self._buffer)
        self._sums = _Scalars(*self._scalars.tolist())
        rows = set(map(tuple, self._requests.tolist()))
        return [_Request(batch, *map(int, rest)) for batch, *rest in rows]

    def _pool(self, request: _Request, given: LocalStatistics) -> GlobalStatistics:
        total, sums = int(self._sums.total), self._values[:, : request.channels]
        values = sums.copy() if request.direction == _BACKWARD else _moments(sums, total)
        if request.direction == _FORWARD and _cancels(values):
            centre = values[0]
            self._all_reduce(request, given, centre)
            values = _moments(sums, total)
            values[0] += centre
        self._rounds += 1
        batch, ranks = int(request.batch), int(self._sums.ranks)
        return GlobalStatistics(
            batch, request.layer, self._rounds, ranks, total, values, given.has_samples
        )

    def _follow(
        self, pooled: GlobalStatistics, momentum: float, waiting: LocalStatistics | None
    ) -> None:
        """Update the running statistics of a layer that only other ranks have called."""
        layer = self._layers[pooled.layer]
        if layer.running_mean is not None:
            track(layer.running_mean, layer.running_var, pooled, momentum)
        if layer.num_batches_tracked is not None:
            layer.num_batches_tracked.add_(1)
        if layer.momentum is None and waiting is not None and waiting.momentum:
            waiting.momentum = 1 / (1 / waiting.momentum + 1)  # It now comes one batch later.


def track(
    mean: torch.Tensor, variance: torch.Tensor, pooled: GlobalStatistics, momentum: float
) -> None:
    """Update running statistics as torch does: with the unbiased variance, unseen by autograd."""
    if pooled.total > 1:
        values = torch.from_numpy(pooled.values * [[1], [pooled.total / (pooled.total - 1)]])
        for running, value in zip((mean, variance), values.to(mean), strict=True):
            running.data.lerp_(value, momentum)


@np.errstate(all="ignore")
def _powers(moments: Channels, count: int, centre: np.ndarray | float) -> Channels:
    """Return the sum of the values' distances from `centre`, and the sum of their squares."""
    mean = moments[0] - centre
    return np.array([count * mean, count * (moments[1] + mean * mean)])


@np.errstate(all="ignore")
def _moments(sums: Channels, total: int) -> Channels:
    moments: Channels = sums / max(total, 1)
    moments[1] = np.maximum(moments[1] - moments[0] * moments[0], 0)
    return moments


@np.errstate(all="ignore")
def _cancels(moments: Channels) -> bool:
    """Return whether the squares must be summed again, this time around the mean."""
    return bool((moments[0] * moments[0] > _CANCELLING * (moments[1] + 1e-5)).any())
