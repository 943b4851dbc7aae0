"""Undoes a failed step's changes to the model's buffers, the metrics and `context().state`.

The changes are kept only if all ranks commit the step.
"""

from __future__ import annotations

from typing import Self

from raytrainer.data.loader import Microbatch
from raytrainer.distributed.buffers import specs_of
from raytrainer.state.train_state import TrainState


class StepTransaction:
    """Undoes a step's changes to the model's buffers, the metrics and `context().state`.

    This happens when the `with` block ends, unless the step was committed.
    """

    def __init__(self, state: TrainState, deterministic: bool) -> None:
        self._buffers = state.buffers
        self._accumulator = state.accumulator
        self._worker_state = state.worker_state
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
        """Return whether this step has changed the shape or dtype of any of the model's buffers."""
        return bool(self._buffers_before) and self._buffers.specs() != specs_of(
            self._buffers_before
        )

    def after_microbatch(self, microbatch: Microbatch, is_last: bool) -> None:
        """In deterministic mode, let only the step's first microbatch change the model's buffers.

        The buffers, such as BatchNorm's running statistics, are reset after each microbatch, so
        that all microbatches start from the same values. After the step's last microbatch
        (`is_last`), they get the values that the first microbatch left.
        """
        if self._first_microbatch_only and self._buffers_before:
            if microbatch.number == 0:
                self._buffers_after_first = self._buffers.copy()
            self._buffers.restore(self._buffers_after_first if is_last else self._buffers_before)

    def commit(self) -> None:
        """Make this step's changes to the model's buffers, metrics and `context().state` final.

        They are then no longer rolled back. Raise if `context().state` holds something that a
        checkpoint cannot store.
        """
        self._is_open = False
        self._accumulator.commit()
        self._worker_state.check_storable()

    def skip(self, *, is_corrupted: bool) -> None:
        """Roll back the model's buffers and the metrics for a step whose update is skipped.

        The step's batch still counts as consumed, so changes to `context().state` are kept. They
        are rolled back too if `is_corrupted`, as after a NaN loss.
        """
        self._roll_back()
        if is_corrupted:
            self._restore_worker_state()

    def abort(self) -> None:
        """Undo this step's changes to the model's buffers, the metrics and `context().state`.

        This has no effect once the step was committed or skipped.
        """
        if self._is_open:
            self._roll_back()
            self._restore_worker_state()

    def _roll_back(self) -> None:
        """End the transaction, and reset the metrics and model buffers to before the step."""
        self._is_open = False
        self._accumulator.rollback()
        self._buffers.undo(self._buffers_before)
