"""Lets ranks run different FSDP all-gathers and reduce-scatters without a deadlock.

A rank may have fewer microbatches than the others or none, take another path through the model, or
raise. So the ranks negotiate: in a round on the hosts each announces the collective that it needs,
and then all join every announced collective.

Once a training step has run the same collectives twice in a row, the ranks follow that order
without any round. A rank that needs something else first takes part in the rest of the order, and
then asks for it in the round that ends the step. That round also carries the step status.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.data import get_worker_info

from raytrainer.distributed.fsdp.collectives import Gradients, ShardCollective, ShardCollectives
from raytrainer.distributed.fsdp.parameter_shard import (
    CollectiveKind,
    CollectiveRequest,
    ParameterShard,
)
from raytrainer.distributed.fsdp.recorded_order import (
    PAUSE,
    LearnedOrders,
    OrderFollower,
    RecordedOrder,
)
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import ConfigError
from raytrainer.utils.device import accelerator_for

T = TypeVar("T")

_END = CollectiveRequest(CollectiveKind.END)
_EVALUATION = "evaluation"
# The start of a forward pass without gradients, outside a training step.
_EVALUATION_PAUSE = CollectiveRequest(CollectiveKind.PAUSE, (1,))


class _Round(NamedTuple):
    """Holds what one or more ranks announce in a round. Its size does not grow with the ranks.

    Attributes:
        requests: The distinct collectives that the ranks need next, and the points where they wait.
        used: A bit for each collective of the followed order that a rank has needed.
        with_gradient: A bit for each shard for which a rank has sent a gradient.
        full_precision: A bit for each shard that a rank has used other than through autocast.
        value: What the caller of `sync_end` merges over the ranks, or None if a rank sent none.
    """

    requests: tuple[CollectiveRequest, ...]
    used: int
    with_gradient: int
    full_precision: int
    value: Any


def _merge_rounds(merge: Callable[[Any, Any], Any], lower: _Round, higher: _Round) -> _Round:
    """Merge the announcements of two sets of ranks, and their values with `merge`."""
    has_values = lower.value is not None and higher.value is not None
    return _Round(
        tuple(dict.fromkeys(lower.requests + higher.requests)),
        lower.used | higher.used,
        lower.with_gradient | higher.with_gradient,
        lower.full_precision | higher.full_precision,
        merge(lower.value, higher.value) if has_values else None,
    )


class CollectiveNegotiator:
    """Keeps FSDP's collectives matched when ranks run different parts of the model.

    All ranks of `mesh.gradient` negotiate, so that the replicas of hybrid sharding keep one order.
    A rank waits for them only once its context and tensor peers are about to do the same.
    `follows_orders` must be false if the user's code runs collectives: a rank that left the order
    would wait for ranks that wait for it in one of those.
    """

    def __init__(
        self,
        mesh: Mesh,
        collectives: ShardCollectives,
        learned: LearnedOrders,
        *,
        follows_orders: bool,
    ) -> None:
        self._follows_orders = follows_orders
        self._group, self._peers = mesh.gradient, mesh.peer_sync
        self._collectives, self._learned = collectives, learned
        self._with_gradient = self._full_precision = 0
        self._phase: int | None = None  # The phase whose forward and backward passes are running.
        # What those passes have shown. It counts only once the phase is committed.
        self._revised: dict[str, RecordedOrder] = {}
        self._begin_segment(None)

    @property
    def has_reduced(self) -> bool:
        """Return whether this rank has sent gradients since the last `sync_end`."""
        return bool(self._with_gradient)

    def begin_passes(self, phase: int) -> None:
        """Start following the recorded order of a phase, one of a step's optimizer updates."""
        self._phase, self._revised, self._full_precision = phase, {}, 0
        self._begin_segment(f"{phase}.0")

    def commit_passes(self) -> None:
        """Keep what the last phase has shown, now that it will not be redone."""
        self._learned.training.update(self._revised)
        self._learned.full_precision |= self._full_precision

    def note_full_precision(self, shard: ParameterShard) -> None:
        """Have later steps all-gather `shard` in its own dtype, and not in autocast's."""
        self._full_precision |= 1 << shard.number

    def all_gather(self, request: CollectiveRequest) -> torch.Tensor:
        """Run an all-gather with the other ranks, and return its `ShardCollective.buffer`."""
        if get_worker_info() is not None:  # It would write to the sockets of its parent.
            raise ConfigError(
                "A DataLoader's worker process cannot use a model that FSDP has sharded. Set "
                "num_workers=0, or use the model in the step."
            )
        if request.kind is CollectiveKind.WEIGHTS and self._collectives.averages.is_applied:
            request = request._replace(kind=CollectiveKind.AVERAGES)
        return self.all_gather_as_requested(request)

    def all_gather_as_requested(self, request: CollectiveRequest) -> torch.Tensor:
        """Do what `all_gather` does, whichever weights this rank has swapped into its model."""
        collective = self._run(request, {})
        assert collective is not None
        return collective.buffer

    def reduce_scatter(self, numbers: tuple[int, ...], gradients: Gradients) -> None:
        """Sum full-size gradients over the ranks, into the shards with these `numbers`."""
        self._run(CollectiveRequest(CollectiveKind.REDUCE_SCATTER, numbers), gradients)
        for number in gradients:
            self._with_gradient |= 1 << number

    def sync_pass(self, *, begins: bool) -> None:
        """Align the ranks' collectives at the start or end of a forward pass.

        This waits for the other ranks, unless they follow a recorded order.
        """
        self._peers.sync_intent(PAUSE)
        if (position := self._follower.find(PAUSE)) is not None:
            self._follower.run(position, {})
        else:
            evaluates = begins and self._phase is None and not torch.is_grad_enabled()
            self._sync_until(_EVALUATION_PAUSE if evaluates else PAUSE)

    def barrier(self) -> None:
        """Join other ranks' FSDP collectives until all are ready for a non-FSDP collective."""
        self._peers.sync_intent(request := CollectiveRequest(CollectiveKind.BARRIER))
        self._sync_until(request)

    def sync_change(self, shard: ParameterShard, checksum: int) -> bool:
        """Wait until no rank needs to all-gather `shard`, so that it can be overwritten.

        Return whether all ranks are about to make the same change to the parameter, judging by
        `checksum`, the checksum of the new, unsharded value.
        """
        local = CollectiveRequest(CollectiveKind.CHANGE, (shard.number, checksum))
        self._peers.sync_intent(local._replace(numbers=(shard.number,)))
        is_agreed = len(self._sync_until(local).requests) == 1
        self._collectives.memory.synchronize()
        return is_agreed

    def finish_order(self) -> None:
        """Take part in what is left of the recorded order."""
        with self._aborting_on_error():
            self._follower.finish()

    def sync_end(
        self, value: Callable[[], T], merge: Callable[[T, T], T], *, ends_passes: bool
    ) -> tuple[T, int]:
        """Wait until every rank has returned from user code, joining their FSDP collectives.

        Return the ranks' `value()`s, merged with `merge`, and a bit for each shard for which any
        rank has sent a gradient. If no rank needs more than the recorded order, this is one round.
        `value` is called again after further collectives. Returning proves that no abort has cut a
        collective short, since each rank waits for its device before it sends a value.

        `ends_passes` ends what `begin_passes` began.
        """
        self._peers.sync_intent(_END)
        self.finish_order()
        while True:
            local = value()
            self._collectives.wait_for_device()
            merged = self._sync_until(_END, local, merge)
            if merged.value is not None:
                break
        self._with_gradient = 0
        if ends_passes:
            self._phase, self._full_precision = None, merged.full_precision
        self._end_segment(merged)
        return merged.value, merged.with_gradient

    def close(self) -> None:
        """Drop the buffers of any all-gathers that were prefetched."""
        self._begin_segment(None)

    def _run(self, request: CollectiveRequest, gradients: Gradients) -> ShardCollective | None:
        """Run a collective that this rank needs, and return it if it is an all-gather."""
        self._peers.sync_intent(request)
        if (position := self._follower.find(request)) is not None:
            return self._follower.run(position, gradients)
        self._follower.finish()
        collective = self._collectives.prepare(request, gradients)
        self._run_requests(self._announce(request), collective)
        return collective

    def _sync_until(
        self, local: CollectiveRequest, value: Any = None, merge: Callable[[Any, Any], Any] = max
    ) -> _Round:
        """Take part in other ranks' FSDP collectives until all ranks have caught up with this one.

        `local.kind` says where this rank waits, such as at the end of a forward pass. A rank has
        caught up once it announces that `CollectiveKind` or a higher-numbered one. Return the round
        in which that happens. `value` is sent only in the first round.
        """
        while True:
            self.finish_order()
            merged, value = self._announce(local, value, merge), None
            lowest = min(request.kind for request in merged.requests)
            if lowest < CollectiveKind.CHANGE:
                self._run_requests(merged, None)
            elif lowest is CollectiveKind.PAUSE and self._phase is not None:
                self._negotiated.append(PAUSE)
            elif lowest < CollectiveKind.END:
                self._end_segment(merged)
            if lowest >= local.kind:
                return merged

    def _announce(
        self, local: CollectiveRequest, value: Any = None, merge: Callable[[Any, Any], Any] = max
    ) -> _Round:
        """Tell all ranks what this one needs next, and return what all need. A collective."""
        used = self._follower.used
        announcement = _Round((local,), used, self._with_gradient, self._full_precision, value)
        return self._group.all_reduce_object(announcement, partial(_merge_rounds, merge))

    def _run_requests(self, merged: _Round, local: ShardCollective | None) -> None:
        """Run the collectives that the ranks have announced. `local` is this rank's own."""
        with self._aborting_on_error():
            for request in merged.requests:
                if request.kind >= CollectiveKind.CHANGE:
                    continue
                self._negotiated.append(request)
                if local is not None and request == local.request:
                    collective = local
                else:
                    collective = self._collectives.prepare(request, {})
                self._collectives.launch(collective)
                if request.is_all_gather:
                    self._collectives.wait(collective)

    def _begin_segment(self, key: str | None) -> None:
        """Start the segment named `key`, or with None one whose order is not recorded."""
        key = key if self._follows_orders else None
        self._key, self._negotiated = key, list[CollectiveRequest]()
        self._order = (
            self._learned.evaluation
            if key == _EVALUATION
            else self._learned.training.get(key or "", RecordedOrder())
        )
        followed = self._order.requests if self._order.is_followed else ()
        self._follower = OrderFollower(followed, self._collectives)

    def _end_segment(self, merged: _Round) -> None:
        """Revise the segment's order, and start the next one, after a round in which all waited."""
        is_used_up = merged.used.bit_count() == len(self._order.requests)
        if self._key == _EVALUATION:
            self._learned.evaluation = self._order.revised(self._negotiated, is_used_up)
        elif self._key is not None:
            self._revised[self._key] = self._order.revised(self._negotiated, is_used_up)
        if self._phase is not None:
            self._begin_segment(f"{self._phase}.{len(self._revised)}")
        else:
            self._begin_segment(_EVALUATION if _EVALUATION_PAUSE in merged.requests else None)

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        """Abort the process group if the block fails, since other ranks wait in its collectives."""
        try:
            yield
        except Exception as error:
            if accelerator_for(self._collectives.device).is_device_fault(error):
                raise
            self._group.abort()
            raise GroupBrokenError(f"{type(error).__name__}: {error}") from error
