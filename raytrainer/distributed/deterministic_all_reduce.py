"""All-reduces gradients so that their bits do not depend on the number of workers.

Microbatch gradients are summed along a fixed binary tree over the microbatch numbers. Each rank has
a range of microbatches, sums the complete subtrees in it, and passes those on. The same pairs are
thus added in the same order, whichever rank adds them.

On one machine the subtree sums are in shared memory, and each rank adds a slice of them all.
Otherwise each sum is broadcast, and every rank adds them in full.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from raytrainer.data.loader import Microbatch
from raytrainer.distributed import step_status as flags
from raytrainer.distributed.grad_all_reduce import GradReducer
from raytrainer.distributed.grad_buckets import ParameterOrder, assign_buckets, move_to_bucket
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.step_status import RankStatus, StepStatus, merge_optional
from raytrainer.metrics.means import ExactMean
from raytrainer.utils.deferred_scalar import Number

NodeSpec = tuple[int, int, bool]  # A node's first microbatch, its width, and whether it has a sum.


class _Node(NamedTuple):
    """Holds the gradient sum of `width` consecutive microbatches, starting at number `first`.

    It is a node of the fixed binary tree along which gradients are added. `total` is None if all of
    these microbatches were left out of the loss.
    """

    first: int
    width: int
    total: Any


class _GradientSum(NamedTuple):
    """Holds the summed gradients of some microbatches, in one flat tensor for each bucket.

    `views` has each parameter's view of those tensors.
    """

    flats: list[torch.Tensor]
    views: list[list[torch.Tensor]]


class _SumPlan(NamedTuple):
    """Tells which partial gradient sums some consecutive ranks hold."""

    specs: list[list[NodeSpec]]  # By rank.
    used: set[int]  # The indices of the parameters that have a gradient.
    flags: int

    def merge(self, higher: _SumPlan) -> _SumPlan:
        """Return the plan of this one's ranks together with the next higher ones."""
        return _SumPlan(
            self.specs + higher.specs, self.used | higher.used, self.flags | higher.flags
        )


class _ExactStatus(NamedTuple):
    """Holds a step status with exact sums of the microbatches' losses, and perhaps a `_SumPlan`."""

    status: StepStatus
    loss: ExactMean
    plan: _SumPlan | None

    def merge(self, higher: _ExactStatus) -> _ExactStatus:
        """Return the status of this one's ranks together with the next higher ones."""
        return _ExactStatus(
            self.status.merge(higher.status),
            self.loss.merged(higher.loss),
            merge_optional(self.plan, higher.plan),
        )


class DeterministicReducer(GradReducer):
    """Sums microbatch gradients along a fixed tree, to get the same bits on any number of ranks."""

    def __init__(
        self, parameters: Sequence[nn.Parameter], group: ProcessGroup, sparse: Collection[int]
    ) -> None:
        super().__init__(parameters, group)
        self._buckets = assign_buckets(
            parameters, ParameterOrder.last_to_first(len(parameters)).late, sparse
        )
        # Shared memory for this rank's first sums of a step, in order.
        self._shared_sums: list[_GradientSum] = []
        self._is_on_host = self._uses_shared_memory = bool(parameters) and parameters[0].is_cpu
        self.begin()

    def begin(self) -> None:
        super().begin()
        self._nodes: list[_Node] = []
        self._used: set[int] = set()
        self._unbucketed: list[tuple[int, torch.Tensor]] = []

    def after_microbatch(self, microbatch: Microbatch, counts: bool) -> None:
        node = _Node(microbatch.number, 1, None)
        if counts:
            # A microbatch that is added to its left sibling at once needs no memory.
            sibling = (
                self._nodes[-1].total
                if self._nodes and _are_siblings(self._nodes[-1], node)
                else None
            )
            target = sibling or self._allocate_sum()
            for bucket, views in zip(self._buckets, target.views, strict=True):
                self._used.update(move_to_bucket(bucket, views, self.parameters, add=bool(sibling)))
            node = node if sibling else _Node(microbatch.number, 1, target)
        for index, parameter in enumerate(self.parameters):
            if parameter.grad is not None:
                self._unbucketed += [(index, parameter.grad)] if counts else []
                parameter.grad = None
        _push(self._nodes, node, _add_in_place)

    def start_all_reduce(self, rank_status: RankStatus) -> Number | None:
        if self._is_on_host:  # The plan travels with the status, which has no sum to prove.
            return None
        self._all_reduce(self._group.all_reduce_object(self._plan(rank_status), _SumPlan.merge))
        return self.norm()

    def all_reduce_status(
        self, rank_status: RankStatus, totals: Sequence[tuple[float, float]]
    ) -> StepStatus:
        if self._unbucketed:
            rank_status = rank_status._replace(flags=rank_status.flags | flags.UNBUCKETED)
        loss = ExactMean()
        for weight, total in totals if rank_status.weight else ():
            loss = loss.merged(ExactMean.of_sums(total, weight))
        local = _ExactStatus(
            StepStatus.of_rank(self._group.rank, rank_status),
            loss,
            self._plan(rank_status) if self._is_on_host else None,
        )
        status, loss, plan = self._group.all_reduce_object(local, _ExactStatus.merge)
        if plan is not None:
            self._all_reduce(plan)
        return status._replace(weight=loss.total_weight, loss=loss.weighted_sum)

    def finish_all_reduce(self, status: StepStatus) -> None:
        for bucket, flat in zip(self._buckets, self.tensors, strict=False):
            for index, view in zip(bucket.offsets, bucket.views(flat), strict=True):
                self.parameters[index].grad = view if index in self._used else None
        self.all_reduce_unbucketed(status, self._unbucketed)

    def _plan(self, rank_status: RankStatus) -> _SumPlan:
        """Return the description of this rank's partial gradient sums."""
        specs = [(node.first, node.width, bool(node.total)) for node in self._nodes]
        return _SumPlan([specs], self._used, rank_status.flags)

    def _all_reduce(self, plan: _SumPlan) -> None:
        """Add all ranks' partial sums into `self.tensors`, unless the step is dropped."""
        local_sums = [node.total.flats for node in self._nodes if node.total]
        self._nodes, self._used = [], plan.used
        counts = [sum(has_sum for *_, has_sum in rank_specs) for rank_specs in plan.specs]
        if not any(counts) or plan.flags & flags.DROPPED:
            return
        add = partial(_sum_tree, [node for rank_specs in plan.specs for node in rank_specs])
        sources = [(rank, n) for rank, count in enumerate(counts) for n in range(count)]
        is_shared = self._sync_shared_memory(local_sums, max(counts))
        self.tensors = [
            self._group.all_reduce_shared(
                [(rank, self._shared_sums[n].flats[bucket_index]) for rank, n in sources], add
            )
            if is_shared
            else add(self._broadcast(bucket_index, local_sums, sources))
            for bucket_index in range(len(self._buckets))
        ]

    def _allocate_sum(self) -> _GradientSum:
        """Return a set of gradient buckets in which to sum another range of microbatches.

        The buckets are in shared memory if any is free.
        """
        used_count = sum(bool(node.total) for node in self._nodes)
        if used_count < len(self._shared_sums):
            return self._shared_sums[used_count]
        template = self.parameters[0] if self._buckets else torch.empty(0)
        return self._wrap_flats(
            [template.new_zeros(bucket.numel, dtype=bucket.dtype) for bucket in self._buckets]
        )

    def _wrap_flats(self, flats: list[torch.Tensor]) -> _GradientSum:
        """Bundle `flats`, one tensor per gradient bucket, with a view into them for each parameter.

        The resulting `_GradientSum` is the storage in which microbatch gradients are accumulated.
        """
        return _GradientSum(
            flats, [b.views(flat) for b, flat in zip(self._buckets, flats, strict=True)]
        )

    def _sync_shared_memory(self, local_sums: list[list[torch.Tensor]], max_sums: int) -> bool:
        """Put this rank's partial gradient sums in shared memory, where all ranks can add them.

        The memory grows to hold `max_sums` sums per rank. Return False on all ranks if shared
        memory is unavailable. This is a collective.
        """
        while self._uses_shared_memory and (shared_count := len(self._shared_sums)) < max_sums:
            allocated = [
                self._group.shared_buffer(bucket.numel, bucket.dtype) for bucket in self._buckets
            ]
            flats = [flat for flat in allocated if flat is not None]
            self._buffers += flats
            if not flats or len(flats) < len(allocated):
                self._uses_shared_memory, self._shared_sums = False, []
                break
            if shared_count < len(local_sums):
                torch._foreach_copy_(flats, local_sums[shared_count])
            self._shared_sums.append(self._wrap_flats(flats))
        return self._uses_shared_memory

    def _broadcast(
        self,
        bucket_index: int,
        local_sums: list[list[torch.Tensor]],
        sources: list[tuple[int, int]],
    ) -> Iterator[torch.Tensor]:
        """Yield every rank's gradient sums for one bucket, broadcast one by one to save memory."""
        bucket, template = self._buckets[bucket_index], self.parameters[0]
        for rank, number in sources:
            if rank == self._group.rank:
                flat = local_sums[number].pop(0)
            else:
                flat = template.new_empty(bucket.numel, dtype=bucket.dtype)
            self._group.broadcast(flat, rank)
            yield flat
            del flat


def _add_in_place(left: _GradientSum, right: _GradientSum) -> None:
    """Add the gradients of `right` to those of `left`."""
    for flat, other in zip(left.flats, right.flats, strict=True):
        flat.add_(other)


def _sum_tree(specs: Sequence[NodeSpec], terms: Iterable[torch.Tensor]) -> torch.Tensor:
    """Add partial gradient sums in an order that is the same for any number of ranks.

    The order is that of a binary tree over the microbatch numbers. `specs` gives each partial sum's
    range of microbatches, and whether it has a tensor in `terms`. The total overwrites the first
    tensor, which is returned.
    """
    nodes: list[_Node] = []
    terms = iter(terms)
    for first, width, has_sum in specs:
        _push(nodes, _Node(first, width, next(terms) if has_sum else None), torch.Tensor.add_)
    total: Any = None
    while nodes:
        total = _add_optional(nodes.pop().total, total, torch.Tensor.add_)
    return total  # type: ignore[no-any-return]


def _are_siblings(left: _Node, right: _Node) -> bool:
    """Return whether two partial gradient sums are siblings in the fixed binary summation tree."""
    are_adjacent = (left.width, left.first + left.width) == (right.width, right.first)
    return are_adjacent and not left.first % (2 * left.width)


def _push(nodes: list[_Node], node: _Node, add: Callable[[Any, Any], object]) -> None:
    """Push a partial gradient sum on the stack `nodes`, and merge the sums that pair up.

    While the top two are siblings in the binary tree over microbatches, `add` combines them into
    their parent.
    """
    while nodes and _are_siblings(nodes[-1], node):
        left = nodes.pop()
        node = _Node(left.first, 2 * left.width, _add_optional(left.total, node.total, add))
    nodes.append(node)


def _add_optional(left: Any, right: Any, add: Callable[[Any, Any], object]) -> Any:
    """Add `right` into `left`, and return the sum. Either may be None."""
    if left is not None and right is not None:
        add(left, right)
    return right if left is None else left
