"""Tracks the microbatch size, and how each step's batch was split over workers and microbatches."""

from __future__ import annotations

from typing import Any

from raytrainer.data.microbatch import BatchSplitter
from raytrainer.errors import MEMORY_REMEDIES, ConfigError
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import BatchSplit, BatchSplits
from raytrainer.tracking.step_tables import as_batch_splits
from raytrainer.utils.device import Accelerator


class MicrobatchSize:
    """Holds the maximum number of samples in a microbatch.

    If the setting is "auto", the maximum is halved after each out-of-memory error.
    """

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
        self._deterministic = deterministic
        self._accelerator = accelerator
        self._event_buffer = event_buffer

    def make_splitter(
        self, rank: int, world_size: int, batches: int = 1, min_samples: int = 1
    ) -> BatchSplitter:
        """Return a `BatchSplitter` that cuts this rank's microbatches at the current size."""
        return BatchSplitter(
            rank, world_size, batches, self.max_samples, self._deterministic, min_samples
        )

    def halve(self, largest: int, sliceable: bool) -> None:
        """Halve the microbatch size after a microbatch of `largest` samples ran out of memory.

        Raises:
            ConfigError: The microbatch has one sample, or `sliceable` is False, which means that
                the batches arrive collated and cannot be split.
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
        """Return the maximum number of samples in a microbatch, or None if unlimited."""
        return self.max_samples

    def load_state_dict(self, state: int | None) -> None:
        """Restore the saved microbatch size if the setting is "auto", and else ignore it."""
        self.max_samples = state if self.is_auto else self.max_samples


class BatchSplitHistory:
    """Records the steps at which the worker count or the microbatch size changed.

    `Trainer.replay` needs this to split a past step's batch as the run did.
    """

    def __init__(self) -> None:
        self.splits: BatchSplits = ()

    def add(self, step: int, workers: int, max_samples: int | None) -> None:
        """Record a step's worker count and microbatch size, if either has changed."""
        if not self.splits or self.splits[-1][1:] != (workers, max_samples):
            self.splits = (
                *self.splits,
                BatchSplit(step, int(workers), max_samples and int(max_samples)),
            )

    def state_dict(self) -> list[list[Any]]:
        """Return a `[step, workers, microbatch size]` list for each recorded change."""
        return list(map(list, self.splits))

    def load_state_dict(self, state: list[list[Any]]) -> None:
        """Restore the recorded changes of worker count and microbatch size."""
        self.splits = as_batch_splits(state)
