"""How a worker's exception reaches the other workers and the caller."""

from __future__ import annotations

import os
import pickle
import re
import traceback
from dataclasses import dataclass
from typing import Self

import cloudpickle
import torch

import raytrainer
from raytrainer.data.ray_data import StreamLostError
from raytrainer.errors import (
    MEMORY_REMEDIES,
    CheckpointError,
    ConfigError,
    RaytrainerError,
    TrainingError,
)
from raytrainer.parallel.sharding import RankMismatchError
from raytrainer.redaction import for_display, redact_error

_OURS = os.path.dirname(raytrainer.__file__) + os.sep
_REMEDIES = {
    r"shared memory ?\(shm\)|insufficient shared memory|file </torch_": (
        "Loader processes hand over their batches in /dev/shm, which is too small for them. "
        "Enlarge it (Docker's --shm-size, or an emptyDir with medium: Memory on Kubernetes), or "
        "lower the DataLoader's num_workers or prefetch_factor."
    ),
}


class WorkerTraceback(Exception):  # noqa: N818 - it is shown, never raised.
    """The text of a traceback from another process."""


@dataclass(frozen=True)
class WorkerFailure:
    rank: int
    step: int
    summary: str
    trace: str
    pickled: bytes | None
    # The step's own collective or its stream lost a peer: the echo of another worker's failure.
    echo: bool = False
    where: str = ""  # Such as "in validation". Without it, in the step.
    lost: bool = False  # The device is to blame, so this worker is replaced.
    second: bool = False  # It is to be reported only if no other worker has failed.

    @classmethod
    def of(
        cls, error: BaseException, rank: int, step: int, where: str = "", *, lost: bool = False
    ) -> Self:
        _drop_our_frames(error)
        redact_error(error)  # Only this process may know the secrets of its machine.
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        summary = for_display(f"{type(error).__name__}: {error}")
        signs = ("gloo/transport", "NCCL communicator was aborted")
        echo = isinstance(error, StreamLostError) or (
            isinstance(error, RuntimeError) and any(sign in summary for sign in signs)
        )
        trace = for_display("".join(traceback.format_exception(error)))
        second = isinstance(error, RankMismatchError)
        return cls(rank, step, summary, trace, pickled, echo and not lost, where, lost, second)

    def error(self, original: BaseException | None = None) -> BaseException:
        """What `fit` raises. `original` is the exception itself, if it is from this process."""
        cause = original or self._rebuilt()
        if isinstance(cause, ConfigError | CheckpointError):
            return cause
        step = f"{'after' if self.where else 'in'} step {self.step}" if self.step else ""
        what = " ".join(filter(None, (f"Worker {self.rank} failed", self.where, step)))
        lines = [f"{what}: {self.summary}"]
        lines += [remedy for signs, remedy in _REMEDIES.items() if re.search(signs, self.summary)]
        lines += [MEMORY_REMEDIES] if is_out_of_memory(cause) else []
        error = TrainingError("\n".join(lines), self.rank, self.step)
        error.__cause__ = cause
        return error

    def _rebuilt(self) -> BaseException:
        try:
            cause: BaseException = pickle.loads(self.pickled or b"")
        except Exception:  # Many exception classes cannot be rebuilt from their arguments.
            cause = RuntimeError(self.summary)
        cause.__cause__ = WorkerTraceback(f"on worker {self.rank}\n\n{self.trace}")
        return cause


class AgreedFailureError(BaseException):
    """All workers raise this together, once they have agreed on the failure to report."""

    def __init__(self, failures: list[WorkerFailure]) -> None:
        self.failure = min(
            failures, key=lambda failure: (failure.echo, failure.second, failure.rank)
        )


def traceback_of(error: BaseException) -> str:
    """Return the traceback behind an error of a call, from the process that raised it."""
    cause = error.__cause__ if isinstance(error, TrainingError) and error.__cause__ else error
    if isinstance(cause.__cause__, WorkerTraceback):
        return str(cause.__cause__).partition("\n\n")[2].rstrip()
    return for_display("".join(traceback.format_exception(cause))).rstrip()


def _drop_our_frames(error: BaseException) -> None:
    """Those that lead to the user's code. An error of our own keeps them, unless it is meant."""
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(_OURS):
        trace = trace.tb_next
    if trace is not None or isinstance(error, RaytrainerError):
        error.__traceback__ = trace


def is_torchs(error: BaseException) -> bool:
    """Whether torch has objected to its input, as BatchNorm does to a single sample."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    inside = frame.f_globals.get("__name__", "").startswith("torch.")
    return (
        inside
        and isinstance(error, ValueError | RuntimeError | IndexError)
        and not is_out_of_memory(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(sign in str(error) for sign in ("can't allocate memory", "out of memory"))
    )
