"""Under `deterministic`, has torch insist on deterministic kernels while a piece is computed.

If torch may merely warn, fused attention keeps its racy backward pass. But insisting raises where
no deterministic kernel exists, so after that it only warns again.
"""

from __future__ import annotations

import torch

from raytrainer.record.outbox import EventBuffer


class DeterministicMode:
    def __init__(self, wanted: bool, outbox: EventBuffer) -> None:
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        self._on = wanted and lenient and torch.are_deterministic_algorithms_enabled()
        self._outbox = outbox

    def __enter__(self) -> None:
        if self._on:
            torch.use_deterministic_algorithms(True)

    def __exit__(self, *error: object) -> None:
        if self._on:
            torch.use_deterministic_algorithms(True, warn_only=True)

    def relents(self, error: Exception) -> bool:
        """Whether `error` came of insisting, and will not come again."""
        if not self._on or "use_deterministic_algorithms(True)" not in str(error):
            return False
        self._on = False
        what = str(error).partition(", but ")[0]
        self._outbox.warn(f"{what}, so two runs may differ in their last bits.", "kernels")
        return True
