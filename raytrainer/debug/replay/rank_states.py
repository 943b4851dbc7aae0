"""Keeps a `context().state` for each rank, in the one process that stands in for them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raytrainer.serialization import nested_state
from raytrainer.state.worker_state import (
    Entries,
    StateOwner,
    Values,
    WorkerState,
    common,
    copy_of,
    workers_of,
)
from raytrainer.utils.pytree import fingerprint


class RankStates(WorkerState):
    """Between steps the context has rank 0's state, and hooks and the loop run only for that rank.

    What they do to it, such as clearing it at an epoch's end, is then done to the others too.
    """

    def __init__(self, holder: StateOwner, warn: Callable[[str, str], None]) -> None:
        super().__init__(holder, warn)
        self._rank, self._workers = 0, 0  # No worker count is known until a load or a step.
        self._waiting: dict[int, Values] = {}  # Those of the ranks whose turn it is not.
        self._left: dict[Any, int] = {}  # Fingerprints of rank 0's, as the last step left it.
        self._initial: Values = {}  # What `on_start` has put there.

    def started(self) -> None:
        self._initial = copy_of(self._changed())
        super().started()

    def begin_step(self, workers: int) -> None:
        if self._workers not in (0, workers):
            changed, first = self._changed(), self._holder.state
            gone = self._left.keys() - first.keys()
            others = (self._waiting.get(rank, {}) for rank in range(1, self._workers))
            states = [{k: v for k, v in own.items() if k not in gone} | changed for own in others]
            self._put(common([first, *states]) or copy_of(self._initial))
            self._waiting = {}
        self._workers, first = workers, self._holder.state
        changed = self._changed()
        for rank in range(1, workers):
            if (own := self._waiting.get(rank)) is None:
                self._waiting[rank] = copy_of(first)
                continue
            for key in self._left.keys() - first.keys():
                own.pop(key, None)
            own.update(copy_of(changed))

    def turn_to(self, rank: int) -> None:
        if rank != self._rank:
            self._waiting[self._rank], self._rank = dict(self._holder.state), rank
            self._put(self._waiting.pop(rank, {}))

    def end_step(self) -> None:
        self.turn_to(0)
        self._left = _fingerprints(self._holder.state)

    def mark(self) -> Callable[[], None]:
        put_back_first, left, workers = super().mark(), self._left, self._workers
        waiting = copy_of(self._waiting)

        def put_back() -> None:
            put_back_first()
            self._waiting, self._left = copy_of(waiting), left
            self._rank, self._workers = 0, workers

        return put_back

    def load_state_dict(self, entries: Entries) -> None:
        self._workers = workers_of(entries) or 0
        self._waiting = {rank: {} for rank in range(self._workers)}
        self._waiting |= {rank: self._values_of(entry) for rank, entry in entries.items()}
        self._loaded = self._waiting.pop(0, None)
        self._put(copy_of(self._loaded or {}))
        self._left = _fingerprints(self._holder.state)

    def _changed(self) -> Values:
        """Return the items of rank 0's state that were set since the last step or load."""
        first = self._holder.state
        return {k: first[k] for k, now in _fingerprints(first).items() if now != self._left.get(k)}


def _fingerprints(values: Values) -> dict[Any, int]:
    packed = {
        key: nested_state.pack(value, f"context().state[{key!r}]") for key, value in values.items()
    }
    return {key: fingerprint([repr(data), tensors]) for key, (data, tensors) in packed.items()}
