"""Records the order of FSDP's collectives, so that the ranks can follow it without negotiating.

A segment is a stretch of work between two points at which all ranks exchange something on the
hosts. A quiet training step is one segment, and so is a forward pass of a validation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from raytrainer.distributed.fsdp.collectives import Gradients, ShardCollective, ShardCollectives
from raytrainer.distributed.fsdp.parameter_shard import CollectiveKind, CollectiveRequest

PAUSE = CollectiveRequest(CollectiveKind.PAUSE)


class RecordedOrder(NamedTuple):
    """Holds the collectives that a segment has run, with a `PAUSE` around each forward pass.

    Attributes:
        requests: The collectives, in order.
        is_followed: Whether the segment has run these twice in a row, so that ranks rely on it.
        has_missed: Whether the last run of the segment needed more or fewer collectives.
    """

    requests: tuple[CollectiveRequest, ...] = ()
    is_followed: bool = False
    has_missed: bool = False

    def revised(self, negotiated: Sequence[CollectiveRequest], is_used_up: bool) -> RecordedOrder:
        """Return the order for the segment's next run.

        `negotiated` are the collectives that the ranks had to ask for in this run. `is_used_up`
        says that each collective of a followed order was needed by some rank. One run that does
        not fit, such as an epoch's short last step, keeps the order, and two in a row drop it.
        """
        if not self.is_followed:
            return RecordedOrder(tuple(negotiated), tuple(negotiated) == self.requests != ())
        fits = is_used_up and not negotiated
        return (
            self._replace(has_missed=not fits) if fits or not self.has_missed else RecordedOrder()
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the order as JSON values, with each distinct collective listed once."""
        indices = {request: index for index, request in enumerate(dict.fromkeys(self.requests))}
        return {
            "collectives": [[int(r.kind), list(r.numbers), list(r.cast), r.dtype] for r in indices],
            "sequence": [indices[request] for request in self.requests],
            "followed": self.is_followed,
            "missed": self.has_missed,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> RecordedOrder:
        """Return the order that `state_dict` has described."""
        distinct = [
            CollectiveRequest(CollectiveKind(kind), tuple(numbers), tuple(cast), dtype)
            for kind, numbers, cast, dtype in state["collectives"]
        ]
        requests = tuple(distinct[index] for index in state["sequence"])
        return cls(requests, state["followed"], state["missed"])


class OrderFollower:
    """Runs a recorded order's collectives on one rank, whether or not the rank needs them.

    Every rank launches every collective of the order, in the same sequence. Where it does not need
    one, it contributes its shards or zero gradients. On a GPU each all-gather is launched as soon
    as the previous one has arrived, so that it overlaps with the block before it.

    Attributes:
        used: A bit for each collective of the order that this rank has needed.
    """

    def __init__(
        self, requests: Sequence[CollectiveRequest], collectives: ShardCollectives
    ) -> None:
        self._requests, self._collectives = requests, collectives
        self._position = self.used = 0
        self._launched: dict[int, ShardCollective] = {}  # All-gathers, by their position.

    def find(self, request: CollectiveRequest) -> int | None:
        """Return the position of `request` in the rest of the current pass, if it is there."""
        for position in range(self._position, len(self._requests)):
            if self._requests[position] == request:
                return position
            if self._requests[position] == PAUSE:
                break
        return None

    def run(self, position: int, gradients: Gradients) -> ShardCollective | None:
        """Run the order up to and including `position`, whose collective this rank needs.

        An error, such as running out of memory, leaves the rank able to go on with the order.
        """
        self._serve_until(position)
        collective = self._run_next(gradients)
        self.used |= 1 << position
        return collective

    def finish(self) -> None:
        """Take part in the rest of the order, without needing any of it."""
        self._serve_until(len(self._requests))

    def _serve_until(self, position: int) -> None:
        """Take part in the collectives before `position`."""
        while self._position < position:
            self._run_next({})

    def _run_next(self, gradients: Gradients) -> ShardCollective | None:
        """Run the order's next collective, and return it if it is an all-gather."""
        position, request, collective = self._position, self._requests[self._position], None
        if request.is_all_gather:
            self._collectives.wait(collective := self._launch_all_gather(position))
            if self._collectives.overlaps:
                later = range(position + 1, len(self._requests))
                if following := next((n for n in later if self._requests[n].is_all_gather), None):
                    self._launch_all_gather(following)
            del self._launched[position]
        elif request.kind is CollectiveKind.REDUCE_SCATTER:
            self._collectives.launch(self._collectives.prepare(request, gradients))
        self._position += 1
        return collective

    def _launch_all_gather(self, position: int) -> ShardCollective:
        """Return the all-gather at `position`, launching it unless it was prefetched."""
        if position not in self._launched:
            collective = self._collectives.prepare(self._requests[position], {})
            self._collectives.launch(collective)
            self._launched[position] = collective
        return self._launched[position]


class LearnedOrders:
    """Holds what the ranks have learned from earlier steps. It is the same on all of them.

    It is stored with the run. When ranks run different blocks, the order decides which gradients
    are summed first, and a resumed run must round as the unbroken one does.

    Attributes:
        training: The order of each segment of a training step, by phase and index.
        full_precision: A bit for each shard that is used other than through autocast.
        evaluation: The order of a forward pass without gradients. It is not stored.
    """

    def __init__(self) -> None:
        self.training: dict[str, RecordedOrder] = {}
        self.full_precision = 0
        self.evaluation = RecordedOrder()

    def state_dict(self) -> dict[str, Any]:
        """Return the training orders and the full-precision shards as JSON values."""
        bits = self.full_precision
        return {
            "orders": {key: order.state_dict() for key, order in self.training.items()},
            "full_precision": [n for n in range(bits.bit_length()) if bits >> n & 1],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        orders = state["orders"].items()
        self.training = {key: RecordedOrder.from_state_dict(order) for key, order in orders}
        self.full_precision = sum(1 << number for number in state["full_precision"])
