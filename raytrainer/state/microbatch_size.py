"""The most samples in a piece, and how the run's steps have been cut."""

from __future__ import annotations

from typing import Any

from raytrainer.data.microbatch import BatchSplitter
from raytrainer.errors import MEMORY_REMEDIES, ConfigError
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import BatchSplit, BatchSplits
from raytrainer.tracking.step_tables import as_batch_splits
from raytrainer.utils.device import Accelerator


class MicrobatchSize:
    def __init__(
        self,
        setting: int | str | None,
        deterministic: bool,
        kind: Accelerator,
        outbox: EventBuffer,
        name: str = "micro_batch_size",
    ) -> None:
        self._name = name
        self.adapts = setting == "auto"
        self.most = None if isinstance(setting, str) else setting
        self._deterministic, self._kind, self._outbox = deterministic, kind, outbox

    def cut(self, rank: int, size: int, batches: int = 1, least: int = 1) -> BatchSplitter:
        return BatchSplitter(rank, size, batches, self.most, self._deterministic, least)

    def halve(self, largest: int, sliceable: bool) -> None:
        """After running out of memory on a piece of `largest` samples."""
        if largest <= 1 or not sliceable:
            why = "one sample does not fit" if sliceable else "its batches arrive collated"
            raise ConfigError(f"Out of memory, and a piece cannot shrink: {why}. {MEMORY_REMEDIES}")
        self.most = -(-largest // 2)
        self._outbox.note(f"Out of memory: {self._name} is now {self.most}", "WARNING")
        self._kind.empty_cache()

    def state_dict(self) -> int | None:
        return self.most

    def load_state_dict(self, state: int | None) -> None:
        self.most = state if self.adapts else self.most


class BatchSplitHistory:
    """What a replay must know besides the position."""

    def __init__(self) -> None:
        self.all: BatchSplits = ()

    def add(self, step: int, workers: int, most: int | None) -> None:
        if not self.all or self.all[-1][1:] != (workers, most):
            self.all = (*self.all, BatchSplit(step, int(workers), most and int(most)))

    def state_dict(self) -> list[list[Any]]:
        return list(map(list, self.all))

    def load_state_dict(self, state: list[list[Any]]) -> None:
        self.all = as_batch_splits(state)
