"""All-reduces gradients in flat buckets, in a fixed order and overlapped with the backward pass.

`GradReducer` is the interface, and is itself used when no gradients are exchanged.
`BucketedReducer` works as DDP does. A gradient is "unbucketed" if it is sparse, or arrived after
its bucket was sent. Each rank's `RankStatus`, its loss and failure flags for the step, travels with
the gradients.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from raytrainer.data.loader import Microbatch
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.grad_buckets import ParameterOrder, assign_buckets, move_to_bucket
from raytrainer.distributed.process_group import BUCKET_BYTES, ProcessGroup, Wait
from raytrainer.distributed.state_transfer import broadcast_state, gather_state
from raytrainer.distributed.step_status import RankStatus, StepStatus
from raytrainer.utils.deferred_scalar import Number, defer_scalar

_CPU = torch.device("cpu")
_NO_OP = contextlib.nullcontext()
FIRST_BUCKET_BYTES = 1 << 20  # A small first bucket starts communication early.
# A model that fits one bucket is split, since the last bucket overlaps with nothing.
_SMALL_MODEL_BUCKETS = 4
_MIN_BUCKET_BYTES = 1 << 18


class GradReducer:
    """Defines the interface for all-reducing gradients. This base class exchanges no gradients.

    It serves a single rank, and strategies in which each rank uses its own gradients.

    A step calls `begin`, then `before_backward` and `after_microbatch` for each microbatch, then
    `start_all_reduce` and `all_reduce_status`. If the step is to be applied it calls
    `finish_all_reduce`, after which `tensors` hold the summed gradients.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], group: ProcessGroup) -> None:
        self.parameters = list(parameters)
        self.tensors: list[torch.Tensor] = []
        self._group = group
        self._buffers: list[torch.Tensor] = []

    @property
    def has_retained_gradients(self) -> bool:
        """Return whether user code still holds gradients in memory that this step would overwrite.

        The step must then be dropped, and run again with another `GradReducer`. This base class
        reuses no memory, and so returns False.
        """
        return False

    def begin(self) -> None:
        """Clear the parameters' gradients, before a step's first microbatch."""
        self.tensors = []
        for parameter in self.parameters:
            parameter.grad = None

    def forward_context(self) -> AbstractContextManager[None]:
        """Return a context for the forward pass that lets all-reduces overlap with backward.

        This base class all-reduces no gradients, and so returns a no-op.
        """
        return _NO_OP

    def before_backward(self, last: bool, is_plain: bool) -> None:
        """Prepare to all-reduce during the coming backward pass. This base class does nothing.

        `last` means that this rank has no further microbatch. `is_plain` is false if the user's own
        function runs the pass, and so may read the gradients and keep them.
        """

    def after_microbatch(self, microbatch: Microbatch, counts: bool) -> None:
        """Collect the gradients of a microbatch that has ended. This base class does nothing.

        `counts` is false if the microbatch is left out of the batch's loss and gradient.
        """

    def arrivals(self) -> list[int]:
        """Return parameter indices in the order that the last backward pass gave their gradients.

        Only parameters that got exactly one gradient are listed. This base class records none.
        """
        return []

    def start_all_reduce(self, rank_status: RankStatus) -> Number | None:
        """Start the gradient all-reduce after the last microbatch, and return the gradient norm.

        This base class exchanges nothing, and only collects the local gradients in `self.tensors`.
        A subclass may put off its all-reduces until `all_reduce_status`, and then returns None. The
        norm from a subclass includes only the gradients that are in its buckets.

        `rank_status` is this rank's report on the step. Its `weight` is not yet the loss weight,
        and only tells whether this rank has a microbatch that adds to the loss.
        """
        self.tensors = [_gradient_values(p) for p in self.parameters if p.grad is not None]
        return self.norm()

    def all_reduce_status(
        self, rank_status: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        """Exchange each rank's loss and failure flags, and return them as one `StepStatus`.

        This is a collective. `totals` has the loss weight and the weighted loss of each of this
        rank's microbatches.
        """
        local = StepStatus.of_rank(self._group.rank, rank_status)
        return self._group.all_reduce_object(local, StepStatus.merge)

    def finish_all_reduce(self, status: StepStatus) -> None:
        """Complete the all-reduce and set each parameter's `grad`. This base class does nothing."""

    def norm(self) -> Number:
        """Return the gradients' L2 norm. Converting it to a float waits for the device."""
        tensors = self.tensors
        if not tensors:
            return defer_scalar(self.parameters[0].new_zeros(()).real) if self.parameters else 0.0
        if tensors[0].is_cpu:
            return math.sqrt(sum(map(_squared_norm, tensors)))
        norms: list[torch.Tensor] = []
        if wide_tensors := [tensor for tensor in tensors if tensor.itemsize > 2]:
            norms += torch._foreach_norm(wide_tensors)
        if half_tensors := [tensor for tensor in tensors if tensor.itemsize <= 2]:
            norms += torch._foreach_norm(half_tensors, 2, dtype=torch.float32)
        return defer_scalar(torch.linalg.vector_norm(torch.stack(norms)))

    def all_reduce_norm(self) -> float:
        """Return the global gradient norm. This is a collective if the gradient is sharded."""
        return float(self.norm())

    def adopt_gradients(self) -> float:
        """Take over the gradients that the parameters now have, and return their global norm.

        This is a collective if the gradient is sharded.
        """
        self.tensors = [_gradient_values(p) for p in self.parameters if p.grad is not None]
        return float(self.norm())

    def scale(self, factor: float) -> None:
        """Multiply the summed gradients by `factor`, in place."""
        if factor != 1 and self.tensors:
            torch._foreach_mul_(self.tensors, factor)

    def clone_gradients(self) -> None:
        """Copy the gradients out of buckets that later steps reuse, so user code can keep them.

        Call it after `scale`. This base class has no buckets, and does nothing.
        """

    def close(self) -> None:
        """Clear the gradients and release the communication buffers."""
        self.begin()
        for buffer in self._buffers:
            self._group.release(buffer)

    def _allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Allocate a communication buffer that `close` releases. This is a collective."""
        self._buffers.append(self._group.buffer(numel, dtype, device))
        return self._buffers[-1]

    def all_reduce_unbucketed(
        self, status: StepStatus, local: list[tuple[int, torch.Tensor]]
    ) -> None:
        """Sum over the ranks the gradients that were not all-reduced in a bucket.

        These are sparse, or arrived after their bucket was sent. `local` has this rank's, each with
        its parameter's index. Rank 0 adds them in the microbatches' order, and broadcasts the sums.
        """
        if not status.flags & flags.UNBUCKETED:
            return
        by_index: dict[int, list[torch.Tensor]] = defaultdict(list)
        for index, gradient in chain.from_iterable(gather_state(self._group, local)):
            by_index[index].append(gradient.to(self.parameters[index].device))
        sums = [(index, _sum_gradients(terms)) for index, terms in sorted(by_index.items())]
        for index, total in broadcast_state(self._group, sums, 0):
            parameter = self.parameters[index]
            if parameter.grad is None:
                parameter.grad = total.to(parameter.device)
                self.tensors.append(_gradient_values(parameter))
            else:
                parameter.grad.add_(total.to(parameter.device))


class BucketedReducer(GradReducer):
    """All-reduces gradients in buckets, starting during the last backward pass where it can.

    Every rank sends every bucket once and in order, even if its own step failed.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        group: ProcessGroup,
        sparse: Collection[int],
        order: ParameterOrder,
    ) -> None:
        super().__init__(parameters, group)
        total_bytes = sum(parameter.nbytes for parameter in parameters)
        max_bytes = (
            BUCKET_BYTES
            if total_bytes > BUCKET_BYTES
            else max(total_bytes // _SMALL_MODEL_BUCKETS, _MIN_BUCKET_BYTES)
        )
        limits = (min(FIRST_BUCKET_BYTES, max_bytes), max_bytes) if group.overlaps else ()
        early = assign_buckets(parameters, order.early, sparse, *limits)
        late = assign_buckets(parameters, order.late, sparse, BUCKET_BYTES if limits else math.inf)
        self._buckets = early + late
        device = parameters[0].device if parameters else _CPU
        self._is_on_host = device == _CPU
        self._flats = [self._allocate(b.numel, b.dtype, device) for b in self._buckets]
        self._views = [b.views(flat) for b, flat in zip(self._buckets, self._flats, strict=True)]
        # On CPUs the last bucket waits for the step status, which travels with it.
        self._early_count = min(len(early), max(len(self._buckets) - self._is_on_host, 0))
        self._total_bytes = sum(flat.nbytes for flat in self._flats)
        self._hooks = [
            parameters[index].register_post_accumulate_grad_hook(
                partial(self._on_gradient, bucket_index, index, view)
            )
            for bucket_index, bucket in enumerate(self._buckets if order.watched else ())
            for index, view in zip(bucket.offsets, self._views[bucket_index], strict=True)
        ]
        self._unbucketed: list[tuple[int, torch.Tensor]] = []
        self._views_assigned = False  # Whether the parameters were given views of the buckets.
        # Copies of the buckets, if user code has kept those views.
        self._retained: list[torch.Tensor] = []
        self._storages = [flat.untyped_storage() for flat in self._flats]
        # The lowest result of `_count_references` between two steps, when user code held nothing.
        self._baseline_references = math.inf
        self.begin()

    @property
    def has_retained_gradients(self) -> bool:
        return bool(self._retained)

    def begin(self) -> None:
        super().begin()
        # During the last backward pass, the gradients that each early bucket awaits.
        self._missing: list[set[int]] | None = None
        self._waits: list[Wait] = []
        self._used = 0  # It has a bit for each parameter that has a gradient in its bucket.
        self._arrived: list[int] = []
        self._unmoved: list[tuple[torch.Tensor, torch.Tensor]] = []  # Parameters, with their views.
        self._unmoved_bytes = 0
        self._may_move = False  # Whether gradients may move into their buckets as they come.
        self._unbucketed = []
        references = self._count_references()
        self._baseline_references = min(self._baseline_references, references)
        if self._views_assigned and references > self._baseline_references:
            self._retained = [flat.clone() for flat in self._flats]
        self._views_assigned = False

    def forward_context(self) -> AbstractContextManager[None]:
        """Return a context that makes `torch.compile` split its graphs at bucket boundaries.

        That lets all-reduces overlap with the backward pass. The context is a no-op if the process
        group cannot overlap them, or the gradients fit in one full-size bucket.
        """
        splits_graphs = self._group.overlaps and self._total_bytes > BUCKET_BYTES
        return _splitting_graphs() if splits_graphs else super().forward_context()

    def before_backward(self, last: bool, is_plain: bool) -> None:
        self._arrived, self._may_move = [], is_plain
        if last and is_plain and self._early_count:
            self._missing = [set(bucket.offsets) for bucket in self._buckets[: self._early_count]]

    def after_microbatch(self, microbatch: Microbatch, counts: bool) -> None:
        self._may_move = False

    def arrivals(self) -> list[int]:
        return [index for index, times in Counter(self._arrived).items() if times == 1]

    def start_all_reduce(self, rank_status: RankStatus) -> Number | None:
        self._missing = None
        for bucket_index in range(len(self._waits), len(self._buckets)):
            self._fill_bucket(bucket_index)
        self._unbucketed = [
            (i, p.grad) for i, p in enumerate(self.parameters) if p.grad is not None
        ]
        if any(self._used >> index & 1 for index, _ in self._unbucketed):
            self._early_count = 0  # Gradients come twice in this model, so wait for them all.
        if self._is_on_host:
            return None
        self._launch(self._flats)
        self._wait()
        self.tensors = list(self._flats)
        return self.norm()

    def all_reduce_status(
        self, rank_status: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        if self._unbucketed:
            rank_status = rank_status._replace(flags=rank_status.flags | flags.UNBUCKETED)
        group, local = self._group, (StepStatus.of_rank(self._group.rank, rank_status), self._used)
        if self._is_on_host and self._flats:
            self._launch(self._flats[:-1])
            status, self._used = group.all_reduce_with_object(self._flats[-1], local, _merge_status)
            self._wait()
        else:
            status, self._used = group.all_reduce_object(local, _merge_status)
        self._restore_retained()
        return status

    def finish_all_reduce(self, status: StepStatus) -> None:
        for index, _ in self._unbucketed:
            self.parameters[index].grad = None
        for bucket, views in zip(self._buckets, self._views, strict=True):
            for index, view in zip(bucket.offsets, views, strict=True):
                # As in a plain loop, an unused parameter has no gradient.
                if self._used >> index & 1:
                    self.parameters[index].grad = view
        self.tensors, self._views_assigned = list(self._flats), True
        self.all_reduce_unbucketed(status, self._unbucketed)

    def clone_gradients(self) -> None:
        for bucket, views in zip(self._buckets, self._views, strict=True):
            for index, view in zip(bucket.offsets, views, strict=True):
                if self.parameters[index].grad is view:
                    self.parameters[index].grad = view.clone()
        self._views_assigned = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._restore_retained()
        self._views_assigned, self._retained = False, []
        super().close()

    def _count_references(self) -> int:
        """Count the references to the buckets' memory, to detect gradients that user code keeps."""
        aliases = sum(torch._C._storage_Use_Count(storage._cdata) for storage in self._storages)
        return aliases + sum(map(sys.getrefcount, chain.from_iterable(self._views)))

    def _restore_retained(self) -> None:
        """Restore the buckets' earlier contents, if user code still holds gradients in them.

        A `grad` that user code has kept from an earlier step is a view of a bucket, which the
        current step overwrites even if it is dropped. `begin` saved the contents for this purpose.
        """
        if self._retained:
            torch._foreach_copy_(self._flats, self._retained)

    def _fill_bucket(self, bucket_index: int) -> None:
        """Move the gradients of a bucket's parameters into that bucket.

        Also record which of these parameters had a gradient.
        """
        for index in move_to_bucket(
            self._buckets[bucket_index], self._views[bucket_index], self.parameters
        ):
            self._used |= 1 << index

    def _launch(self, flats: list[torch.Tensor]) -> None:
        """Launch the all-reduces of those of the first buckets, `flats`, that are not sent yet."""
        self._waits += map(self._group.start_all_reduce, flats[len(self._waits) :])

    def _wait(self) -> None:
        """Wait for all the all-reduces that were launched."""
        for wait in self._waits:
            wait()

    def _on_gradient(
        self, bucket_index: int, index: int, view: torch.Tensor, parameter: torch.Tensor
    ) -> None:
        """Record that a gradient has arrived, and launch the all-reduce of each complete bucket."""
        self._arrived.append(index)
        if self._may_move and bucket_index >= len(self._waits) and parameter.grad is not view:
            self._unmoved.append((parameter, view))
            self._unmoved_bytes += view.nbytes
            if self._unmoved_bytes >= min(BUCKET_BYTES, self._total_bytes // 16):
                self._move_to_buckets()
        if (missing := self._missing) is not None and bucket_index < len(missing):
            missing[bucket_index].discard(index)
            while (ready := len(self._waits)) < len(missing) and not missing[ready]:
                self._move_to_buckets()
                self._fill_bucket(ready)
                self._waits.append(self._group.start_all_reduce(self._flats[ready]))

    def _move_to_buckets(self) -> None:
        """Replace newly computed gradients with views of their buckets, to save memory.

        Later microbatches then accumulate straight into the buckets.
        """
        pairs = [(p, view) for p, view in self._unmoved if _is_movable(p.grad)]
        self._unmoved, self._unmoved_bytes = [], 0
        if pairs:
            torch._foreach_copy_([view for _, view in pairs], [p.grad for p, _ in pairs])  # type: ignore[misc]
        for parameter, view in pairs:
            parameter.grad = view


def _merge_status(
    lower: tuple[StepStatus, int], higher: tuple[StepStatus, int]
) -> tuple[StepStatus, int]:
    """Merge two step statuses, each with the bits of the parameters that have a gradient."""
    return lower[0].merge(higher[0]), lower[1] | higher[1]


def _sum_gradients(gradients: list[torch.Tensor]) -> torch.Tensor:
    """Return the sum of one parameter's gradients, which is sparse if they all are."""
    first, *others = sorted(gradients, key=lambda gradient: gradient.is_sparse)
    total = sum(others, first)
    return total.coalesce() if total.is_sparse else total


def _is_movable(gradient: torch.Tensor | None) -> bool:
    """Return whether a gradient can be replaced with a view of its all-reduce bucket.

    It must be dense, and not part of an autograd graph.
    """
    return gradient is not None and not (gradient.is_sparse or gradient.requires_grad)


@contextlib.contextmanager
def _splitting_graphs() -> Iterator[None]:
    """Make `torch.compile` split its graphs at bucket boundaries, as it does only inside DDP.

    An unsplit graph returns all its gradients at once, which leaves nothing to overlap.
    """
    before = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = SimpleNamespace(bucket_bytes_cap=BUCKET_BYTES)  # type: ignore[assignment]
    try:
        yield
    finally:
        DistributedDataParallel._active_ddp_module = before


def _gradient_values(parameter: nn.Parameter) -> torch.Tensor:
    """Return the dense values of a parameter's gradient, which can be scaled in place."""
    assert parameter.grad is not None
    if parameter.grad.is_sparse:
        parameter.grad = parameter.grad.coalesce()
        return parameter.grad.detach().values()
    return parameter.grad


def _squared_norm(tensor: torch.Tensor) -> float:
    """Return the squared L2 norm of a CPU tensor."""
    if tensor.dtype in (torch.float32, torch.float64) and tensor.is_contiguous():
        flat = tensor if tensor.ndim == 1 else tensor.view(-1)
        return float(torch.dot(flat, flat))  # Several times quicker than `vector_norm`.
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor, dtype=wide)) ** 2
