"""Holds a step's window until the step is committed, and keeps one piece ahead on a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from raytrainer.data.loader import Microbatch, StepBatch
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.utils.device import Move, accelerator_for
from raytrainer.utils.pytree import map_tensors


class BatchPrefetcher:
    def __init__(
        self,
        open_: Callable[[], Iterator[StepBatch]],
        device: torch.device,
        activity: ActivityTimer,
    ) -> None:
        self._open, self._lane, self._activity = (
            open_,
            accelerator_for(device).new_copy_stream(),
            activity,
        )
        self._windows: Iterator[StepBatch] | None = None
        self._loaded: list[StepBatch | Exception | None] = []
        self._sent: tuple[Microbatch, Callable[[], Microbatch]] | None = None

    def current(self) -> StepBatch | None:
        """`None` once the data has run out."""
        if not self._loaded:
            self._load()
        window = self._loaded[0]
        if isinstance(window, Exception):
            raise window
        return window

    def on_device(self, pieces: list[Microbatch], index: int) -> Microbatch:
        """One of `pieces`. The next sets out now, so that the device never holds a whole window."""
        if self._lane is None:
            return pieces[index]
        sent, self._sent = self._sent, None
        if sent is None or sent[0] is not pieces[index]:
            sent = self._send(pieces[index])
        with self._activity("loading"):
            piece = sent[1]()
        if index + 1 < len(pieces):
            self._sent = self._send(pieces[index + 1])
        return piece

    def load_ahead(self) -> None:
        """Call while the device is busy. An error waits for the step that it belongs to."""
        if self._lane and len(self._loaded) == 1 and isinstance(self._loaded[0], StepBatch):
            self._load()
            if isinstance(window := self._loaded[1], StepBatch) and window.microbatches:
                self._sent = self._send(window.microbatches[0])

    def advance(self) -> None:
        del self._loaded[:1]

    def reset(self) -> None:
        """Forget what was read: the next window comes from opening the data anew."""
        self._windows, self._loaded, self._sent = None, [], None

    def _load(self) -> None:
        try:
            with self._activity("loading"):
                if self._windows is None:
                    self._windows = self._open()
                self._loaded.append(next(self._windows, None))
        except Exception as error:
            self._loaded.append(error)

    def _send(self, piece: Microbatch) -> tuple[Microbatch, Callable[[], Microbatch]]:
        assert self._lane is not None
        return piece, self._lane.prefetch(partial(moved, piece))


def moved(piece: Microbatch, move: Move) -> Microbatch:
    return piece._replace(batch=map_tensors(piece.batch, move, move))
