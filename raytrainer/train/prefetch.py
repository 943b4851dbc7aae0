"""Reads step batches, and copies the next microbatch to the device while this one is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from raytrainer.data.loader import Microbatch, StepBatch
from raytrainer.tracking.timers import ActivityTimer
from raytrainer.utils.device import Move, accelerator_for
from raytrainer.utils.pytree import map_tensors


class BatchPrefetcher:
    """Keeps a step batch until its step is committed, and one microbatch ahead on the device."""

    def __init__(
        self,
        open_: Callable[[], Iterator[StepBatch]],
        device: torch.device,
        timer: ActivityTimer,
    ) -> None:
        self._open, self._copy_stream, self._timer = (
            open_,
            accelerator_for(device).new_copy_stream(),
            timer,
        )
        self._step_batches: Iterator[StepBatch] | None = None
        self._loaded: list[StepBatch | Exception | None] = []
        self._in_flight: tuple[Microbatch, Callable[[], Microbatch]] | None = None

    def current(self) -> StepBatch | None:
        """Return the current step batch, or None once the data has ended.

        Raise its loading error.
        """
        if not self._loaded:
            self._load()
        step_batch = self._loaded[0]
        if isinstance(step_batch, Exception):
            raise step_batch
        return step_batch

    def on_device(self, microbatches: list[Microbatch], index: int) -> Microbatch:
        """Return one microbatch on the device, and start copying the next.

        Copying just one ahead keeps the device from holding a whole step batch.
        """
        if self._copy_stream is None:
            return microbatches[index]
        copying, self._in_flight = self._in_flight, None
        if copying is None or copying[0] is not microbatches[index]:
            copying = self._start_copy(microbatches[index])
        with self._timer("loading"):
            microbatch = copying[1]()
        if index + 1 < len(microbatches):
            self._in_flight = self._start_copy(microbatches[index + 1])
        return microbatch

    def load_ahead(self) -> None:
        """Load the next step batch while the device is busy. An error is kept for its own step."""
        if self._copy_stream and len(self._loaded) == 1 and isinstance(self._loaded[0], StepBatch):
            self._load()
            if isinstance(step_batch := self._loaded[1], StepBatch) and step_batch.microbatches:
                self._in_flight = self._start_copy(step_batch.microbatches[0])

    def advance(self) -> None:
        """Drop the current step batch, so that the next one becomes current."""
        del self._loaded[:1]

    def reset(self) -> None:
        """Forget what was read, so that the next step batch comes from opening the data again."""
        self._step_batches, self._loaded, self._in_flight = None, [], None

    def _load(self) -> None:
        """Queue the next step batch, None at the end of the data, or the loading error."""
        try:
            with self._timer("loading"):
                if self._step_batches is None:
                    self._step_batches = self._open()
                self._loaded.append(next(self._step_batches, None))
        except Exception as error:
            self._loaded.append(error)

    def _start_copy(self, microbatch: Microbatch) -> tuple[Microbatch, Callable[[], Microbatch]]:
        """Start copying a microbatch to the device.

        Return it with a function that awaits the copy.
        """
        assert self._copy_stream is not None
        return microbatch, self._copy_stream.prefetch(partial(move_microbatch, microbatch))


def move_microbatch(microbatch: Microbatch, move: Move) -> Microbatch:
    """Return a microbatch with `move` applied to each of its tensors."""
    return microbatch._replace(batch=map_tensors(microbatch.batch, move, move))
