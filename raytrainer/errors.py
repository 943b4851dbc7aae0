"""The errors that raytrainer raises."""

from __future__ import annotations

from typing import Any

from raytrainer.redaction import for_display

MEMORY_REMEDIES = (
    "To need less memory, lower the learner's micro_batch_size, or set its grad_checkpointing or "
    'precision="bf16". If the model itself is too large, use strategy="fsdp", on more workers or '
    "with offload, and give the learner an init, so that it is never built whole."
)


class RaytrainerError(Exception):
    """The base of every error that raytrainer raises. It shows no secret and no control code."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(for_display(each) if isinstance(each, str) else each for each in args))

    def __str__(self) -> str:
        return for_display(super().__str__())  # The message may have been extended since.


class ConfigError(RaytrainerError, ValueError):
    """A setting or an input is wrong. The message names it and the fix."""


class CheckpointError(RaytrainerError):
    """A run or a checkpoint could not be read or written. The message names the path."""


class TrainingError(RaytrainerError):
    """A worker failed. `__cause__` is its own exception, with its traceback."""

    def __init__(self, message: str, rank: int | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.step = step

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank, self.step)
