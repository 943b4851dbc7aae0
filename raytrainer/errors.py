"""Defines the errors that raytrainer raises."""

from __future__ import annotations

from typing import Any

from raytrainer.redaction import for_display

MEMORY_REMEDIES = (
    "To need less memory, lower the learner's micro_batch_size, or set its grad_checkpointing or "
    'precision="bf16". If the model itself is too large, use strategy="fsdp", on more workers or '
    "with offload, and give the learner an init, so that it is never built whole."
)


class RaytrainerError(Exception):
    """Serves as the base of raytrainer's errors, and keeps secrets out of their messages.

    Terminal control codes in a message are escaped too.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*(for_display(arg) if isinstance(arg, str) else arg for arg in args))

    def __str__(self) -> str:
        return for_display(super().__str__())  # The message may have been extended since.


class ConfigError(RaytrainerError, ValueError):
    """Reports an invalid setting or input. The message names it and says how to fix it."""


class CheckpointError(RaytrainerError):
    """Reports that a run or checkpoint could not be read or written, and names the path."""


class TrainingError(RaytrainerError):
    """Reports that a worker failed. `__cause__` is the worker's exception, with its traceback.

    Args:
        message: What failed, and from which checkpoint the run can resume.
        rank: The rank of the worker that failed, if known. It is also an attribute.
        step: The step in which it failed, if known. It is also an attribute.
    """

    def __init__(self, message: str, rank: int | None = None, step: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.step = step

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank, self.step)
