"""Keeps a separate `context().state` dict for each rank while one process replays all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from raytrainer.serialization import nested_state
from raytrainer.state.worker_state import (
    StateOwner,
    Values,
    WorkerState,
    WorkerStateEntries,
    common_state,
    copy_state,
    saved_world_size,
)
from raytrainer.utils.hashing import fingerprint


class RankStates(WorkerState):
    """Holds each rank's `context().state` dict in a replay, and swaps in the running rank's dict.

    Between steps, `context().state` is rank 0's, and the callbacks and the training loop run only
    for that rank. Their changes to the dict, such as clearing it at an epoch's end, are then
    applied to the other ranks' dicts.
    """

    def __init__(self, context: StateOwner, warn: Callable[[str, str], None]) -> None:
        super().__init__(context, warn)
        self._rank, self._workers = 0, 0  # No worker count is known until a load or a step.
        self._inactive: dict[int, Values] = {}  # The states that are not in the context, by rank.
        # These are the fingerprints of rank 0's items after the last step.
        self._last_fingerprints: dict[Any, int] = {}
        self._initial: Values = {}  # The items that `on_start` has put in the state.

    def finish_start(self) -> None:
        """Remember what the callbacks' `on_start` hooks have put in `context().state`.

        If the worker count changes later in the replay while the ranks' dicts differ, each rank's
        dict is reset to these items.
        """
        self._initial = copy_state(self._changed_items())
        super().finish_start()

    def begin_step(self, workers: int) -> None:
        """Copy to all ranks the changes made to rank 0's `context().state` since the last step.

        If the worker count has changed, every rank's dict restarts from the contents that all ranks
        had in common, or else from what the `on_start` hooks put there.
        """
        if self._workers not in (0, workers):
            changed, rank0_state = self._changed_items(), self._context.state
            removed = self._last_fingerprints.keys() - rank0_state.keys()
            others = (self._inactive.get(rank, {}) for rank in range(1, self._workers))
            states = [
                {k: v for k, v in state.items() if k not in removed} | changed for state in others
            ]
            self._replace_contents(
                common_state([rank0_state, *states]) or copy_state(self._initial)
            )
            self._inactive = {}
        self._workers, rank0_state = workers, self._context.state
        changed = self._changed_items()
        for rank in range(1, workers):
            if (state := self._inactive.get(rank)) is None:
                self._inactive[rank] = copy_state(rank0_state)
                continue
            for key in self._last_fingerprints.keys() - rank0_state.keys():
                state.pop(key, None)
            state.update(copy_state(changed))

    def switch_to(self, rank: int) -> None:
        """Set the current rank's `context().state` aside, and swap in that of `rank`."""
        if rank != self._rank:
            self._inactive[self._rank], self._rank = dict(self._context.state), rank
            self._replace_contents(self._inactive.pop(rank, {}))

    def end_step(self) -> None:
        """Swap rank 0's `context().state` back in, and fingerprint it to detect later changes."""
        self.switch_to(0)
        self._last_fingerprints = _fingerprint_items(self._context.state)

    def snapshot(self) -> Callable[[], None]:
        """Copy every rank's `context().state`, and return a function that restores the copies."""
        restore_rank0 = super().snapshot()
        last_fingerprints, workers = self._last_fingerprints, self._workers
        inactive = copy_state(self._inactive)

        def restore() -> None:
            restore_rank0()
            self._inactive, self._last_fingerprints = copy_state(inactive), last_fingerprints
            self._rank, self._workers = 0, workers

        return restore

    def load_state_dict(self, entries: WorkerStateEntries) -> None:
        """Load every rank's `context().state` dict from a checkpoint, and swap in rank 0's dict."""
        self._workers = saved_world_size(entries) or 0
        self._inactive = {rank: {} for rank in range(self._workers)}
        self._inactive |= {rank: self._load_entry(entry) for rank, entry in entries.items()}
        self._loaded = self._inactive.pop(0, None)
        self._replace_contents(copy_state(self._loaded or {}))
        self._last_fingerprints = _fingerprint_items(self._context.state)

    def _changed_items(self) -> Values:
        """Return the items of rank 0's `context().state` that changed since the last step.

        Before the first step, the changes are counted from the checkpoint that was loaded.
        """
        rank0_state = self._context.state
        return {
            k: rank0_state[k]
            for k, current in _fingerprint_items(rank0_state).items()
            if current != self._last_fingerprints.get(k)
        }


def _fingerprint_items(values: Values) -> dict[Any, int]:
    """Return a fingerprint of each value in a `context().state` dict, by key."""
    packed = {
        key: nested_state.pack(value, f"context().state[{key!r}]") for key, value in values.items()
    }
    return {key: fingerprint([repr(data), tensors]) for key, (data, tensors) in packed.items()}
