"""torch's process-wide settings, which a worker takes over from the driver."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Self

import torch


@dataclass(frozen=True)
class TorchSettings:
    """What a script typically sets at its top, where no worker would see it."""

    threads: int
    dtype: torch.dtype
    matmul_precision: str | None
    cudnn_benchmark: bool
    cudnn_deterministic: bool
    deterministic: bool
    warn_only: bool

    @classmethod
    def current(cls) -> Self:
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # It was set for each backend, and has no one value.
            precision = None
        return cls(
            torch.get_num_threads(),
            torch.get_default_dtype(),
            precision,
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.deterministic,
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )

    def reproducible(self, device: str) -> Self:
        """Kernels that give the same bits each time. On a CPU they do already."""
        if device != "cuda":
            return self
        warn_only = self.warn_only or not self.deterministic
        return replace(
            self,
            cudnn_benchmark=False,
            cudnn_deterministic=True,
            deterministic=True,
            warn_only=warn_only,
        )

    def apply(self) -> None:
        now = self.current()
        torch.set_num_threads(self.threads)
        torch.set_default_dtype(self.dtype)
        torch.backends.cudnn.benchmark = self.cudnn_benchmark
        torch.backends.cudnn.deterministic = self.cudnn_deterministic
        if self.matmul_precision not in (None, now.matmul_precision):
            torch.set_float32_matmul_precision(str(self.matmul_precision))
        if (self.deterministic, self.warn_only) != (now.deterministic, now.warn_only):
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
