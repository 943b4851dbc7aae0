"""Gradient sums through flat buckets, sent in a fixed order while the backward pass runs.

From each worker's gradients to their sum, where no exchange is needed; and the common part.

Where each gradient lies in the flat buffers.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrainer.data.loader import Microbatch
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.process_group import BUCKET_BYTES, ProcessGroup, Wait
from raytrainer.distributed.step_status import RankStatus, StatusBuffer, StepStatus
from raytrainer.utils.deferred_scalar import Number, defer_scalar

_ALIGN = 16
# By a parameter's name, its place among the gradients of a backward pass. `None` if it came never,
# or twice. It is stored with the run, because a sum's last bits depend on the layout.
Arrival = Mapping[str, int | None]
_CPU = torch.device("cpu")
_AS_IT_IS = contextlib.nullcontext()
FIRST_BYTES = 1 << 20  # A small first bucket puts the link to work early.
_SHARES = 4  # Of a model that would fit in one bucket: nothing hides the last bucket's sum.
_LEAST_BYTES = 1 << 18


class ParameterOrder(NamedTuple):
    """Of the parameters' indices."""

    early: Sequence[int]  # These may leave during the backward pass.
    late: Sequence[int]
    watched: bool  # Whether to follow the gradients as they come.

    @classmethod
    def plain(cls, count: int, watched: bool = False) -> ParameterOrder:
        return cls((), range(count)[::-1], watched)

    @classmethod
    def learnt(cls, names: Sequence[str], arrival: Arrival) -> ParameterOrder:
        places = {i: place for i, name in enumerate(names) if (place := arrival[name]) is not None}
        late = [index for index in range(len(names)) if index not in places]
        return cls(sorted(places, key=places.__getitem__), late, True)


@dataclass
class Bucket:
    """Where some parameters of one type lie in a flat buffer."""

    dtype: torch.dtype
    numel: int = 0
    offsets: dict[int, int] = field(default_factory=dict)  # By the parameter's index.
    _forms: list[tuple[torch.Size, tuple[int, ...], int]] = field(default_factory=list)

    def add(self, index: int, parameter: nn.Parameter) -> None:
        form = torch.empty_like(parameter, device="meta")
        self._forms.append((form.shape, form.stride(), self.numel))
        self.offsets[index] = self.numel
        self.numel += -(-parameter.numel() // _ALIGN) * _ALIGN

    def views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """With each parameter's own strides, which fused optimizers insist on."""
        start = flat.storage_offset()
        return [flat.as_strided(shape, strides, start + at) for shape, strides, at in self._forms]


def lay_out(
    parameters: Sequence[nn.Parameter],
    order: Iterable[int],
    sparse: Collection[int],
    *limits: float,
) -> list[Bucket]:
    """Buckets in the order in which they fill. The last of the `limits`, in bytes, is repeated."""
    full: list[Bucket] = []
    filling: dict[torch.dtype, Bucket] = {}
    for index in order:
        parameter = parameters[index]
        if id(parameter) in sparse or not parameter.numel():
            continue
        bucket = filling.setdefault(parameter.dtype, Bucket(parameter.dtype))
        bucket.add(index, parameter)
        limit = limits[min(len(full), len(limits) - 1)] if limits else math.inf
        if bucket.numel * parameter.element_size() >= limit:
            full.append(filling.pop(parameter.dtype))
    return [*full, *filling.values()]


def take(
    bucket: Bucket, views: list[torch.Tensor], parameters: Sequence[nn.Parameter], add: bool = False
) -> list[int]:
    """Move a bucket's dense gradients into `views`. Returns the parameters that had one."""
    taken, targets, gradients = [], [], []
    for index, view in zip(bucket.offsets, views, strict=True):
        gradient = parameters[index].grad
        if gradient is None or gradient.is_sparse:
            if not add:
                view.zero_()
            continue
        taken.append(index)
        parameters[index].grad = None
        if gradient is not view:
            targets.append(view)
            gradients.append(gradient.detach() if gradient.requires_grad else gradient)
    if targets and add:
        torch._foreach_add_(targets, gradients)
    elif targets:
        torch._foreach_copy_(targets, gradients)
    return taken


class GradReducer:
    """Leaves the gradients where autograd put them: for one worker, or a local strategy.

    A step calls `begin`, `before_backward` and `after_piece` for each piece, then
    `start_all_reduce` and `all_reduce_status`. If the step is to be applied it calls
    `finish_all_reduce`, after which `tensors` hold the sums.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], group: ProcessGroup) -> None:
        self.parameters = list(parameters)
        self.tensors: list[torch.Tensor] = []
        self._group = group
        self._buffers: list[torch.Tensor] = []
        self._box: tuple[StatusBuffer, torch.Tensor] | None = None

    @property
    def is_kept(self) -> bool:
        """Whether `begin` found that the user's code still holds gradients in reused memory.

        The attempt must then be dropped, and the next one use another `GradReducer`.
        """
        return False

    def begin(self) -> None:
        self.tensors = []
        for parameter in self.parameters:
            parameter.grad = None

    def forwarding(self) -> AbstractContextManager[None]:
        """Around a piece's forward pass."""
        return _AS_IT_IS

    def before_backward(self, last: bool, plain: bool) -> None:
        """`last`: this worker has no further piece in the step.

        Unless the pass is `plain`, the user's code may look at the gradients, and keep them.
        """

    def after_piece(self, piece: Microbatch, counts: bool) -> None:
        """Also called for a piece that was left out."""

    def arrivals(self) -> list[int]:
        """The parameters that got a gradient just once in the last backward pass, in that order."""
        return []

    def start_all_reduce(self, ballot: RankStatus) -> Number | None:
        """Start all that the vote need not go before. Returns the norm, if that is all but strays.

        So far, a ballot's weight only tells whether a piece counts.
        """
        self.tensors = [_values(p) for p in self.parameters if p.grad is not None]
        return self.norm()

    def all_reduce_status(
        self, ballot: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        """`totals` has each piece's weight, and its loss times that."""
        if self._group.size == 1:
            return StepStatus([ballot])
        if self._box is None:
            region = self._buffer(StatusBuffer.length(self._group.size, 0), torch.float32, _CPU)
            self._box = StatusBuffer(region, self._group.rank, 0), region
        box, region = self._box
        box.cast(ballot, [])
        self._group.all_reduce(region)
        return box.count()[0]

    def finish_all_reduce(self, vote: StepStatus) -> None:
        """Give the parameters their gradients."""

    def norm(self) -> Number:
        """The norm of all `tensors`. To read it is to wait for all that came before."""
        tensors = self.tensors
        if not tensors:
            return defer_scalar(self.parameters[0].new_zeros(()).real) if self.parameters else 0.0
        if tensors[0].is_cpu:
            return math.sqrt(sum(map(_square, tensors)))
        norms: list[torch.Tensor] = []
        if full := [tensor for tensor in tensors if tensor.itemsize > 2]:
            norms += torch._foreach_norm(full)
        if half := [tensor for tensor in tensors if tensor.itemsize <= 2]:
            norms += torch._foreach_norm(half, 2, dtype=torch.float32)
        return defer_scalar(torch.linalg.vector_norm(torch.stack(norms)))

    def all_reduce_norm(self) -> float:
        """Return the whole gradient's norm. This is a collective if the gradient is sharded."""
        return float(self.norm())

    def scale(self, factor: float) -> None:
        if factor != 1 and self.tensors:
            torch._foreach_mul_(self.tensors, factor)

    def copy_out(self) -> None:
        """After `scale`, give the parameters gradients whose memory no later step writes to."""

    def close(self) -> None:
        self.begin()
        for buffer in self._buffers:
            self._group.release(buffer)

    def _buffer(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        self._buffers.append(self._group.buffer(numel, dtype, device))
        return self._buffers[-1]

    def _all_reduce_strays(self, vote: StepStatus, own: list[tuple[int, torch.Tensor]]) -> None:
        """Add the gradients that no flat buffer holds: sparse ones, and ones that came late."""
        found: dict[int, list[torch.Tensor]] = defaultdict(list)
        for rank, ballot in enumerate(vote.ballots):
            if ballot.flags & flags.STRAYS:
                for index, gradient in self._group.broadcast_state(own, rank):
                    found[index].append(gradient.to(self.parameters[index].device))
        for index, gradients in sorted(found.items()):
            parameter = self.parameters[index]
            if parameter.grad is not None:
                for gradient in gradients:
                    parameter.grad.add_(gradient)
                continue
            dense_first = sorted(gradients, key=lambda gradient: gradient.is_sparse)
            parameter.grad = sum(dense_first[1:], dense_first[0])
            self.tensors.append(_values(parameter))


def _values(parameter: nn.Parameter) -> torch.Tensor:
    """The numbers in a gradient, which scaling changes in place."""
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad._values()
    return parameter.grad


def _square(tensor: torch.Tensor) -> float:
    if tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous():
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        return float(torch.dot(flat, flat))  # Several times quicker than `vector_norm`.
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor, dtype=wide)) ** 2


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

    def start_all_reduce(self, ballot: RankStatus) -> Number | None:
        self._missing = None
        for at in range(len(self._sent), len(self._buckets)):
            self._take(at)
        self._strays = [(i, p.grad) for i, p in enumerate(self.parameters) if p.grad is not None]
        if any(self._used[index] for index, _ in self._strays):
            self._early = 0  # Gradients come twice in this model, so wait for them all.
        if self._alone is None:
            return None
        self._all_reduce_remaining()
        self.tensors = list(self._bodies)
        return self.norm()

    def all_reduce_status(
        self, ballot: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        if self._strays:
            ballot = ballot._replace(flags=ballot.flags | flags.STRAYS)
        self._ballots.cast(ballot, self._used)
        if self._alone is None:
            self._all_reduce_remaining()
        else:
            self._group.all_reduce(self._alone)
        vote, self._counts = self._ballots.count()
        self._put_kept_back()
        return vote

    def finish_all_reduce(self, vote: StepStatus) -> None:
        for index, _ in self._strays:
            self.parameters[index].grad = None
        for bucket, views in zip(self._buckets, self._views, strict=True):
            for index, view in zip(bucket.offsets, views, strict=True):
                if self._counts[index]:  # As in a plain loop, an unused parameter has no gradient.
                    self.parameters[index].grad = view
        self.tensors, self._lent = list(self._bodies), True
        if vote.flags & flags.STRAYS:
            self._all_reduce_strays(vote, self._strays)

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

    def _all_reduce_remaining(self) -> None:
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
