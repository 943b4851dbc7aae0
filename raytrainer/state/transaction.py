"""Rolls back a step's changes to buffers, metrics and worker state unless all ranks commit it."""

from __future__ import annotations

from typing import Self

from raytrainer.data.loader import Microbatch
from raytrainer.distributed.buffers import specs_of
from raytrainer.state.train_state import TrainState


class StepTransaction:
    """Encloses one attempt at a step. Leaving it without a commit rolls its changes back."""

    def __init__(self, state: TrainState, deterministic: bool) -> None:
        self._buffers, self._accumulator, self._worker_state = (
            state.buffers,
            state.accumulator,
            state.worker_state,
        )
        self._restore_worker_state = state.worker_state.snapshot()
        self._first_microbatch_only = deterministic  # See `after_microbatch`.
        self._buffers_before = self._buffers_after_first = state.buffers.begin()
        self._is_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.abort()

    @property
    def has_reshaped_buffers(self) -> bool:
        """Return whether the step has changed the form of a buffer, such as its shape."""
        return bool(self._buffers_before) and self._buffers.specs() != specs_of(
            self._buffers_before
        )

    def after_microbatch(self, microbatch: Microbatch, is_last: bool) -> None:
        """In deterministic mode, keep only the first microbatch's changes to the buffers."""
        if self._first_microbatch_only and self._buffers_before:
            if microbatch.number == 0:
                self._buffers_after_first = self._buffers.copy()
            self._buffers.restore(self._buffers_after_first if is_last else self._buffers_before)

    def commit(self) -> None:
        """Keep the step's changes. Raise if `context().state` holds something unstorable."""
        self._is_open = False
        self._accumulator.commit()
        self._worker_state.check_storable()

    def skip(self, *, is_corrupted: bool) -> None:
        """End a step that counts without its update.

        The data moves on, and `context().state` moves with it, unless the step has corrupted it.
        """
        self._roll_back()
        if is_corrupted:
            self._restore_worker_state()

    def abort(self) -> None:
        """Roll back all of the step's changes, unless it was committed or skipped."""
        if self._is_open:
            self._roll_back()
            self._restore_worker_state()

    def _roll_back(self) -> None:
        """Close the transaction, and restore the metrics and the buffers."""
        self._is_open = False
        self._accumulator.rollback()
        self._buffers.undo(self._buffers_before)
