"""The most samples in a piece."""

from __future__ import annotations

from raytrainer.data.cutting import Cut
from raytrainer.devices.kinds import Kind
from raytrainer.errors import MEMORY_REMEDIES, ConfigError
from raytrainer.record.outbox import Outbox


class PieceSize:
    def __init__(
        self, setting: int | str | None, deterministic: bool, kind: Kind, outbox: Outbox
    ) -> None:
        self.adapts = setting == "auto"
        self._most = None if isinstance(setting, str) else setting
        self._deterministic, self._kind, self._outbox = deterministic, kind, outbox

    def cut(self, rank: int, size: int, batches: int = 1) -> Cut:
        return Cut(rank, size, batches, self._most, self._deterministic)

    def halve(self, largest: int, sliceable: bool) -> None:
        """After running out of memory on a piece of `largest` samples."""
        if largest <= 1 or not sliceable:
            why = "one sample does not fit" if sliceable else "its batches arrive collated"
            raise ConfigError(f"Out of memory, and a piece cannot shrink: {why}. {MEMORY_REMEDIES}")
        self._most = -(-largest // 2)
        self._outbox.note(f"Out of memory: micro_batch_size is now {self._most}", "WARNING")
        self._kind.free_cache()

    def state_dict(self) -> int | None:
        return self._most

    def load_state_dict(self, state: int | None) -> None:
        self._most = state if self.adapts else self._most
