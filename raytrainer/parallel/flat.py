"""Gradient sums through flat buckets, sent in a fixed order while the backward pass runs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import nn

from raytrainer.comm.group import BUCKET_BYTES, Group, Wait
from raytrainer.parallel import vote as flags
from raytrainer.parallel.sums import Sums
from raytrainer.parallel.vote import Ballot, BallotBox, Vote

_ALIGN = 16


@dataclass
class Bucket:
    """Where some parameters of one type lie in a flat buffer."""

    dtype: torch.dtype
    numel: int = 0
    offsets: dict[int, int] = field(default_factory=dict)  # By the parameter's index.

    def views(self, flat: torch.Tensor, parameters: Sequence[nn.Parameter]) -> list[torch.Tensor]:
        """With each parameter's own strides, which fused optimizers insist on."""
        views = []
        for index, offset in self.offsets.items():
            form = torch.empty_like(parameters[index], device="meta")
            views.append(flat[offset : offset + form.numel()].as_strided(form.shape, form.stride()))
        return views


def lay_out(
    parameters: Sequence[nn.Parameter], sparse: Collection[int], limit: float
) -> list[Bucket]:
    """Buckets in about the order in which a backward pass fills them."""
    buckets: list[Bucket] = []
    filling: dict[torch.dtype, Bucket] = {}
    for index, parameter in reversed(list(enumerate(parameters))):
        if id(parameter) in sparse or not parameter.numel():
            continue
        bucket = filling.get(parameter.dtype)
        if bucket is None or bucket.numel * parameter.element_size() >= limit:
            bucket = filling[parameter.dtype] = Bucket(parameter.dtype)
            buckets.append(bucket)
        bucket.offsets[index] = bucket.numel
        bucket.numel += -(-parameter.numel() // _ALIGN) * _ALIGN
    return buckets


def take(
    bucket: Bucket, views: list[torch.Tensor], parameters: Sequence[nn.Parameter]
) -> list[int]:
    """Move a bucket's dense gradients into `views`. Returns the parameters that had one."""
    taken, targets, gradients = [], [], []
    for index, view in zip(bucket.offsets, views, strict=True):
        gradient = parameters[index].grad
        if gradient is None or gradient.is_sparse:
            view.zero_()
        else:
            taken.append(index)
            targets.append(view)
            gradients.append(gradient.detach() if gradient.requires_grad else gradient)
            parameters[index].grad = None
    if taken:
        torch._foreach_copy_(targets, gradients)
    return taken


class FlatSums(Sums):
    """Every worker sends every bucket once, in order, whatever its own step did."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], group: Group, sparse: Collection[int]
    ) -> None:
        super().__init__(parameters, group)
        limit = BUCKET_BYTES if group.overlaps else float("inf")
        self._buckets = lay_out(parameters, sparse, limit)
        device = parameters[0].device if parameters else torch.device("cpu")
        # On CPUs the vote rides at the end of the last bucket. Elsewhere it goes by itself.
        rides = device.type == "cpu" and [b.dtype for b in self._buckets[-1:]] == [torch.float32]
        room = BallotBox.length(group.size, len(parameters))
        self._flats = [
            self._buffer(b.numel + room * (rides and b is self._buckets[-1]), b.dtype, device)
            for b in self._buckets
        ]
        self._alone = None if rides else self._buffer(room, torch.float32, torch.device("cpu"))
        region = self._flats[-1][-room:] if self._alone is None else self._alone
        self._ballots = BallotBox(region, group.rank, len(parameters))
        pairs = list(zip(self._buckets, self._flats, strict=True))
        self._bodies = [flat[: bucket.numel] for bucket, flat in pairs]
        self._views = [bucket.views(flat, parameters) for bucket, flat in pairs]
        self._early = len(self._buckets) - rides if group.overlaps else 0
        self._hooks = [
            parameters[index].register_post_accumulate_grad_hook(partial(self._arrive, at, index))
            for at, bucket in enumerate(self._buckets[: self._early])
            for index in bucket.offsets
        ]
        self._counts: list[float] = []
        self._strays: list[tuple[int, torch.Tensor]] = []
        self.begin()

    def begin(self) -> None:
        super().begin()
        self._missing: list[set[int]] | None = None  # While the last backward pass runs.
        self._sent: list[Wait] = []
        self._used = [False] * len(self.parameters)

    def before_backward(self, last: bool) -> None:
        if last and self._early:
            self._missing = [set(bucket.offsets) for bucket in self._buckets[: self._early]]

    def vote(self, ballot: Ballot) -> Vote:
        self._missing = None
        rest = range(len(self._sent), len(self._buckets))
        for at in rest:
            self._take(at)
        self._strays = [(i, p.grad) for i, p in enumerate(self.parameters) if p.grad is not None]
        if self._strays:
            ballot = ballot._replace(flags=ballot.flags | flags.STRAYS)
            if any(self._used[index] for index, _ in self._strays):
                self._early = 0  # Gradients come twice in this model, so wait for them all.
        self._ballots.cast(ballot, self._used)
        self._sent += [self._group.start_all_reduce(self._flats[at]) for at in rest]
        if self._alone is not None:
            self._group.all_reduce(self._alone)
        for wait in self._sent:
            wait()
        vote, self._counts = self._ballots.count()
        return vote

    def collect(self, vote: Vote) -> None:
        for index, _ in self._strays:
            self.parameters[index].grad = None
        for bucket, views in zip(self._buckets, self._views, strict=True):
            for index, view in zip(bucket.offsets, views, strict=True):
                if self._counts[index]:  # As in a plain loop, an unused parameter has no gradient.
                    self.parameters[index].grad = view
        self.tensors = list(self._bodies)
        if vote.flags & flags.STRAYS:
            self._add_strays(vote, self._strays)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        super().close()

    def _take(self, at: int) -> None:
        for index in take(self._buckets[at], self._views[at], self.parameters):
            self._used[index] = True

    def _arrive(self, at: int, index: int, parameter: torch.Tensor) -> None:
        missing = self._missing
        if missing is None:
            return
        missing[at].discard(index)
        while (ready := len(self._sent)) < len(missing) and not missing[ready]:
            self._take(ready)
            self._sent.append(self._group.start_all_reduce(self._flats[ready]))
