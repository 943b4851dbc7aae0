"""Switches torch to deterministic kernels, for `Trainer(deterministic=True)`."""

from __future__ import annotations

import torch

from raytrainer.tracking.event_buffer import EventBuffer


class DeterministicMode:
    """Makes torch require deterministic kernels while a microbatch is computed.

    Under `warn_only=True`, fused attention keeps its nondeterministic backward pass, so this
    context turns `warn_only` off. But torch then raises for an operation that has no deterministic
    kernel. After one such error, the context leaves `warn_only` on.
    """

    def __init__(self, wanted: bool, event_buffer: EventBuffer) -> None:
        lenient = torch.is_deterministic_algorithms_warn_only_enabled()
        self._is_strict = wanted and lenient and torch.are_deterministic_algorithms_enabled()
        self._event_buffer = event_buffer

    def __enter__(self) -> None:
        if self._is_strict:
            torch.use_deterministic_algorithms(True)

    def __exit__(self, *error: object) -> None:
        if self._is_strict:
            torch.use_deterministic_algorithms(True, warn_only=True)

    def relax_after(self, error: Exception) -> bool:
        """Stop requiring deterministic kernels if `error` says that an operation has none.

        Return True in that case. From then on torch only warns about such operations.
        """
        if not self._is_strict or "use_deterministic_algorithms(True)" not in str(error):
            return False
        self._is_strict = False
        what = str(error).partition(", but ")[0]
        self._event_buffer.warn(f"{what}, so two runs may differ in their last bits.", "kernels")
        return True
