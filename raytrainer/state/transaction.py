"""What a step changes before all workers have agreed to it: buffers, metrics and their states."""

from __future__ import annotations

from typing import Self

from raytrainer.data.loader import Microbatch
from raytrainer.distributed.buffers import forms_of
from raytrainer.state.train_state import TrainState


class StepTransaction:
    """Unless it is committed, leaving it puts them all back."""

    def __init__(self, state: TrainState, deterministic: bool) -> None:
        self._buffers, self._tally, self._worker_state = (
            state.buffers,
            state.tally,
            state.worker_state,
        )
        self._take_state_back = state.worker_state.mark()
        self._first_piece_only = deterministic  # Only that one's changes to the buffers count.
        self._before = self._after_first = state.buffers.begin()
        self._open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.abort()

    @property
    def reshaped(self) -> bool:
        return bool(self._before) and self._buffers.forms() != forms_of(self._before)

    def after_piece(self, piece: Microbatch, last: bool) -> None:
        if self._first_piece_only and self._before:
            if piece.number == 0:
                self._after_first = self._buffers.copy()
            self._buffers.restore(self._after_first if last else self._before)

    def commit(self) -> None:
        self._open = False
        self._tally.commit()
        self._worker_state.check()

    def skip(self, *, spoilt: bool) -> None:
        """End a step that counts without its update.

        The data moves on, and `context().state` moves with it, unless the step has `spoilt` it.
        """
        self._roll_back()
        if spoilt:
            self._take_state_back()

    def abort(self) -> None:
        if self._open:
            self._roll_back()
            self._take_state_back()

    def _roll_back(self) -> None:
        self._open = False
        self._tally.rollback()
        self._buffers.undo(self._before)
