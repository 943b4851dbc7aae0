"""Tracks the microbatch size, and how each of the run's steps was split."""

from __future__ import annotations

from typing import Any

from raytrainer.data.microbatch import BatchSplitter
from raytrainer.errors import MEMORY_REMEDIES, ConfigError
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import BatchSplit, BatchSplits
from raytrainer.tracking.step_tables import as_batch_splits
from raytrainer.utils.device import Accelerator


class MicrobatchSize:
    """Holds the limit on a microbatch's samples. With "auto" it halves when memory runs out."""

    def __init__(
        self,
        setting: int | str | None,
        deterministic: bool,
        accelerator: Accelerator,
        event_buffer: EventBuffer,
        name: str = "micro_batch_size",
    ) -> None:
        self._setting_name = name
        self.is_auto = setting == "auto"
        self.max_samples = None if isinstance(setting, str) else setting
        self._deterministic, self._accelerator, self._event_buffer = (
            deterministic,
            accelerator,
            event_buffer,
        )

    def make_splitter(
        self, rank: int, world_size: int, batches: int = 1, min_samples: int = 1
    ) -> BatchSplitter:
        """Return the splitter that assigns this rank its microbatches under the current limit."""
        return BatchSplitter(
            rank, world_size, batches, self.max_samples, self._deterministic, min_samples
        )

    def halve(self, largest: int, sliceable: bool) -> None:
        """Halve the limit after a microbatch of `largest` samples ran out of memory.

        Raises:
            ConfigError: The microbatch cannot get smaller.
        """
        if largest <= 1 or not sliceable:
            reason = "one sample does not fit" if sliceable else "its batches arrive collated"
            raise ConfigError(
                f"Out of memory, and a microbatch cannot shrink: {reason}. {MEMORY_REMEDIES}"
            )
        self.max_samples = -(-largest // 2)
        self._event_buffer.note(
            f"Out of memory: {self._setting_name} is now {self.max_samples}", "WARNING"
        )
        self._accelerator.empty_cache()

    def state_dict(self) -> int | None:
        """Return the current limit, or None if there is none."""
        return self.max_samples

    def load_state_dict(self, state: int | None) -> None:
        """Restore the saved limit if the setting is "auto". A fixed setting wins."""
        self.max_samples = state if self.is_auto else self.max_samples


class BatchSplitHistory:
    """Records each change of the worker count or the microbatch size, which a replay needs."""

    def __init__(self) -> None:
        self.splits: BatchSplits = ()

    def add(self, step: int, workers: int, max_samples: int | None) -> None:
        """Record how a step was split, if that differs from the step before."""
        if not self.splits or self.splits[-1][1:] != (workers, max_samples):
            self.splits = (
                *self.splits,
                BatchSplit(step, int(workers), max_samples and int(max_samples)),
            )

    def state_dict(self) -> list[list[Any]]:
        """Return the recorded splits as plain lists."""
        return list(map(list, self.splits))

    def load_state_dict(self, state: list[list[Any]]) -> None:
        """Replace the recorded splits with saved ones."""
        self.splits = as_batch_splits(state)
