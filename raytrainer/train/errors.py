"""The first error of a generation, and the one way to raise it: agree, save, raise.

A worker whose code raises must not leave the others waiting in a collective. So it holds the
error, and goes on to the next vote or to the next `sync_errors`, where all learn of it.

How a worker's exception reaches the other workers and the caller.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import cloudpickle
import torch

import raytrainer
from raytrainer.data.ray_data import StreamLostError
from raytrainer.distributed import default_group
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout, RankMismatchError
from raytrainer.distributed.process_group import GroupBrokenError
from raytrainer.errors import (
    MEMORY_REMEDIES,
    CheckpointError,
    ConfigError,
    RaytrainerError,
    TrainingError,
)
from raytrainer.redaction import for_display, redact_error
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.train.context import Context, UserRequests
from raytrainer.utils.device import accelerator_for

_OURS = os.path.dirname(raytrainer.__file__) + os.sep
_REMEDIES = {
    r"shared memory ?\(shm\)|insufficient shared memory|file </torch_": (
        "Loader processes hand over their batches in /dev/shm, which is too small for them. "
        "Enlarge it (Docker's --shm-size, or an emptyDir with medium: Memory on Kubernetes), or "
        "lower the DataLoader's num_workers or prefetch_factor."
    ),
}
T = TypeVar("T")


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


class WorkerExitError(BaseException):
    """This worker has failed, and cannot tell the others. It passes users' `except Exception`."""


class ErrorSync:
    """`lockstep`: the user's code may be waiting for this worker in collectives of its own."""

    def __init__(
        self,
        mesh: Mesh,
        sharding: ModelLayout,
        context: Context,
        inbox: UserRequests,
        lockstep: bool,
    ) -> None:
        self._sharding = sharding
        self._world, self._context, self._inbox = mesh.world, context, inbox
        self._lockstep = lockstep and mesh.world.size > 1
        self._failure: WorkerFailure | None = None
        self.error: BaseException | None = None  # The exception behind `failure`.
        self.broke_up = False  # For `failure`, of which the others can hear only in a new group.
        self.earlier: WorkerFailure | None = None  # Such a failure of the last group's.

    @property
    def failure(self) -> WorkerFailure | None:
        """This worker's own."""
        if self._inbox.error is not None:
            self.hold(self._inbox.error)
        return self._failure

    def hold(self, error: BaseException, where: str = "", rank: int | None = None) -> None:
        """`rank` blames another worker."""
        if self._failure is None:
            self.error, blamed = error, self._world.rank if rank is None else rank
            lost = accelerator_for(self._context.device).is_device_fault(error)
            self._failure = WorkerFailure.of(error, blamed, self._context.step, where, lost=lost)
            if not lost and self._world.may_be_corrupt():
                self._failure = replace(self._failure, echo=True)

    def recall(self) -> None:
        """Once the workers are able to save."""
        self._failure = self.earlier or self._failure

    @contextlib.contextmanager
    def confirming(self) -> Iterator[None]:
        """Around the user's code, where no vote will show that its own collectives were whole."""
        before = default_group.nccl_collectives() if self._lockstep else None
        yield
        if before is not None and before != default_group.nccl_collectives():
            self._world.unconfirmed = True
            self._world.confirm_collectives()

    def held(self, where: str = "") -> ErrorCapture:
        """Around the user's code, which this worker can leave without missing a collective."""
        return ErrorCapture(self, where)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Around our own calls. After an error in there, the others may be in any collective.

        So this worker leaves, and the back end has those who are whole save without it.
        """
        try:
            yield
        except (Exception, SystemExit) as error:
            self.hold(error)
            if self._world.size == 1:
                self.sync_errors()
            raise WorkerExitError from error

    def sync_shards(self) -> None:
        """After the user's code, and before any collective: the others' may need these shards."""
        try:
            self._sharding.sync_shards()
        except ConfigError as error:
            self.hold(error)

    def sync_errors(
        self, value: Any = None, hear: Callable[[list[Any]], None] | None = None
    ) -> list[Any]:
        """Every worker's `value`; or, if any has failed, all raise. `hear` gets them either way."""
        self.sync_shards()
        told = self._world.all_gather_object((self.failure, value))
        values = [value for _, value in told]
        if hear is not None:
            hear(values)
        if failures := [failure for failure, _ in told if failure]:
            failed = AgreedFailureError(failures)
            broken = failed.failure.echo or any(failure.lost for failure in failures)
            raise GroupBrokenError(failed.failure.summary) if broken else failed
        return values

    def broadcast_result(self, work: Callable[[], T], where: str = "") -> T:
        """Do `work` on worker 0 alone. All get its small result, or all raise."""
        result: list[Any] = []
        if self._world.rank == 0:
            try:
                result = [work()]
            except (Exception, SystemExit) as error:
                self.hold(error, where)
        if not (result := self._world.broadcast_object(result)):
            self.sync_errors()
        return result[0]  # type: ignore[no-any-return]

    def saving(self, work: Callable[[], T], save: Callable[[], None], outbox: EventBuffer) -> T:
        """Do `work`. If the workers agree on a failure in it, they `save` before it goes on up.

        By then all that `work` had entered, such as the averaged weights, has been left.
        """
        try:
            return work()
        except AgreedFailureError:
            try:
                save()
                self._world.barrier()  # The driver ends all workers as soon as one reports.
            except (Exception, GroupBrokenError, AgreedFailureError) as error:
                outbox.log("WARNING", f"Could not save after the failure: {error}")
            raise

    def _free_the_others(self) -> bool:
        """False if this worker must leave: its device is done for, or the group a launcher's."""
        lost = self._failure is not None and self._failure.lost
        if lost or accelerator_for(self._context.device).fatal_error():
            return False
        if self._lockstep:
            if not default_group.is_ours():
                return False
            self._lockstep = False
            if default_group.uses_nccl():  # Only an abort of their own frees them.
                self.broke_up = True
                self._world.abort()
            else:
                default_group.end()
        return True


class ErrorCapture:
    def __init__(self, faults: ErrorSync, where: str) -> None:
        self._faults, self._where = faults, where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception | SystemExit):
            return False
        self._faults.hold(error, self._where)
        return self._faults._free_the_others()
