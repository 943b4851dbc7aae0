"""Gradient sums through flat buckets, sent in a fixed order while the backward pass runs."""

from __future__ import annotations

import contextlib
import math
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrainer.comm.group import BUCKET_BYTES, ProcessGroup, Wait
from raytrainer.data.feed import Microbatch
from raytrainer.devices.later import Number
from raytrainer.parallel import vote as flags
from raytrainer.parallel.buckets import ParameterOrder, lay_out, take
from raytrainer.parallel.sums import GradReducer
from raytrainer.parallel.vote import RankStatus, StatusBuffer, StepStatus

FIRST_BYTES = 1 << 20  # A small first bucket puts the link to work early.
_SHARES = 4  # Of a model that would fit in one bucket: nothing hides the last bucket's sum.
_LEAST_BYTES = 1 << 18
_CPU = torch.device("cpu")


class BucketedReducer(GradReducer):
    """Every worker sends every bucket once, in order, whatever its own step did."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        group: ProcessGroup,
        sparse: Collection[int],
        order: ParameterOrder,
    ) -> None:
        super().__init__(parameters, group)
        whole = sum(each.nbytes for each in parameters)
        most = BUCKET_BYTES if whole > BUCKET_BYTES else max(whole // _SHARES, _LEAST_BYTES)
        limits = (min(FIRST_BYTES, most), most) if group.overlaps else ()
        early = lay_out(parameters, order.early, sparse, *limits)
        late = lay_out(parameters, order.late, sparse, BUCKET_BYTES if limits else math.inf)
        self._buckets = early + late
        device = parameters[0].device if parameters else _CPU
        # On CPUs the vote rides at the end of the last bucket. Elsewhere it goes by itself.
        rides = device == _CPU and [b.dtype for b in self._buckets[-1:]] == [torch.float32]
        room = StatusBuffer.length(group.size, len(parameters))
        self._flats = [
            self._buffer(b.numel + room * (rides and b is self._buckets[-1]), b.dtype, device)
            for b in self._buckets
        ]
        self._alone = None if rides else self._buffer(room, torch.float32, _CPU)
        region = self._flats[-1][-room:] if self._alone is None else self._alone
        self._ballots = StatusBuffer(region, group.rank, len(parameters))
        pairs = list(zip(self._buckets, self._flats, strict=True))
        self._bodies = [flat[: bucket.numel] for bucket, flat in pairs]
        self._views = [bucket.views(flat) for bucket, flat in pairs]
        self._early = min(len(early), len(self._buckets) - rides)
        self._bytes = sum(body.nbytes for body in self._bodies)
        self._hooks = [
            parameters[index].register_post_accumulate_grad_hook(
                partial(self._arrive, at, index, view)
            )
            for at, bucket in enumerate(self._buckets if order.watched else ())
            for index, view in zip(bucket.offsets, self._views[at], strict=True)
        ]
        self._counts: list[float] = []
        self._strays: list[tuple[int, torch.Tensor]] = []
        self._lent = False  # The parameters were given views of the buckets.
        self._kept: list[torch.Tensor] = []  # Copies of the bodies, if those views were kept.
        self._storages = [flat.untyped_storage() for flat in self._flats]
        self._own_references = math.inf  # The fewest that there have been between two steps.
        self.begin()

    @property
    def is_kept(self) -> bool:
        return bool(self._kept)

    def begin(self) -> None:
        super().begin()
        self._missing: list[set[int]] | None = None  # While the last backward pass runs.
        self._sent: list[Wait] = []
        self._used = [False] * len(self.parameters)
        self._arrived: list[int] = []
        self._outside: list[tuple[torch.Tensor, torch.Tensor]] = []  # Parameters, with their views.
        self._outside_bytes = 0
        self._moving = False  # Whether gradients may move into their buckets as they come.
        self._strays = []
        references = self._references()
        self._own_references = min(self._own_references, references)
        if self._lent and references > self._own_references:
            self._kept = [body.clone() for body in self._bodies]
        self._lent = False

    def forwarding(self) -> AbstractContextManager[None]:
        splits = self._group.overlaps and self._bytes > BUCKET_BYTES
        return _splitting_graphs() if splits else super().forwarding()

    def before_backward(self, last: bool, plain: bool) -> None:
        self._arrived, self._moving = [], plain
        if last and plain and self._early:
            self._missing = [set(bucket.offsets) for bucket in self._buckets[: self._early]]

    def after_piece(self, piece: Microbatch, counts: bool) -> None:
        self._moving = False

    def arrivals(self) -> list[int]:
        return [index for index, times in Counter(self._arrived).items() if times == 1]

    def send(self, ballot: RankStatus) -> Number | None:
        self._missing = None
        for at in range(len(self._sent), len(self._buckets)):
            self._take(at)
        self._strays = [(i, p.grad) for i, p in enumerate(self.parameters) if p.grad is not None]
        if any(self._used[index] for index, _ in self._strays):
            self._early = 0  # Gradients come twice in this model, so wait for them all.
        if self._alone is None:
            return None
        self._send_the_rest()
        self.tensors = list(self._bodies)
        return self.norm()

    def vote(self, ballot: RankStatus, totals: Sequence[tuple[float, float]]) -> StepStatus:
        if self._strays:
            ballot = ballot._replace(flags=ballot.flags | flags.STRAYS)
        self._ballots.cast(ballot, self._used)
        if self._alone is None:
            self._send_the_rest()
        else:
            self._group.all_reduce(self._alone)
        vote, self._counts = self._ballots.count()
        self._put_kept_back()
        return vote

    def collect(self, vote: StepStatus) -> None:
        for index, _ in self._strays:
            self.parameters[index].grad = None
        for bucket, views in zip(self._buckets, self._views, strict=True):
            for index, view in zip(bucket.offsets, views, strict=True):
                if self._counts[index]:  # As in a plain loop, an unused parameter has no gradient.
                    self.parameters[index].grad = view
        self.tensors, self._lent = list(self._bodies), True
        if vote.flags & flags.STRAYS:
            self._add_strays(vote, self._strays)

    def copy_out(self) -> None:
        for bucket, views in zip(self._buckets, self._views, strict=True):
            for index, view in zip(bucket.offsets, views, strict=True):
                if self.parameters[index].grad is view:
                    self.parameters[index].grad = view.clone()
        self._lent = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._put_kept_back()
        self._lent, self._kept = False, []
        super().close()

    def _references(self) -> int:
        """Count the references to the views, and the tensors and arrays that share their memory."""
        aliases = sum(torch._C._storage_Use_Count(each._cdata) for each in self._storages)
        return aliases + sum(map(sys.getrefcount, chain.from_iterable(self._views)))

    def _put_kept_back(self) -> None:
        """Restore them after the all-reduce, in which even a dropped attempt takes part."""
        if self._kept:
            torch._foreach_copy_(self._bodies, self._kept)

    def _take(self, at: int) -> None:
        for index in take(self._buckets[at], self._views[at], self.parameters):
            self._used[index] = True

    def _send_the_rest(self) -> None:
        self._sent += map(self._group.start_all_reduce, self._flats[len(self._sent) :])
        for wait in self._sent:
            wait()

    def _arrive(self, at: int, index: int, view: torch.Tensor, parameter: torch.Tensor) -> None:
        self._arrived.append(index)
        if self._moving and at >= len(self._sent) and parameter.grad is not view:
            self._outside.append((parameter, view))
            self._outside_bytes += view.nbytes
            if self._outside_bytes >= min(BUCKET_BYTES, self._bytes // 16):
                self._move_in()
        if (missing := self._missing) is not None and at < len(missing):
            missing[at].discard(index)
            while (ready := len(self._sent)) < len(missing) and not missing[ready]:
                self._move_in()
                self._take(ready)
                self._sent.append(self._group.start_all_reduce(self._flats[ready]))

    def _move_in(self) -> None:
        """Gradients go on accumulating in their buckets, so that none is held twice for long."""
        pairs = [(p, view) for p, view in self._outside if _is_movable(p.grad)]
        self._outside, self._outside_bytes = [], 0
        if pairs:
            torch._foreach_copy_([view for _, view in pairs], [p.grad for p, _ in pairs])  # type: ignore[misc]
        for parameter, view in pairs:
            parameter.grad = view


def _is_movable(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and not (gradient.is_sparse or gradient.requires_grad)


@contextlib.contextmanager
def _splitting_graphs() -> Iterator[None]:
    """A compiled graph gives all its gradients at once. torch cuts it up only inside a DDP."""
    before = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = SimpleNamespace(bucket_bytes_cap=BUCKET_BYTES)  # type: ignore[assignment]
    try:
        yield
    finally:
        DistributedDataParallel._active_ddp_module = before
