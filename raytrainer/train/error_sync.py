"""Carries an exception from one worker to all the others, and on to the caller.

A rank whose code raises must not leave the others waiting in a collective. It captures the error,
and goes on to the next step status or `sync_errors`. There all ranks agree on the failure to
report, save if they can, and raise together.

The step status is the record that the ranks all-reduce with each step's gradients.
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
from raytrainer.data.ray_data import ExecutionLostError
from raytrainer.distributed import default_group, step_status
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout, RankMismatchError
from raytrainer.distributed.peer_sync import PeerExit, PeerMismatchError, different_paths_error
from raytrainer.distributed.process_group import GroupBrokenError, merge_distinct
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

_PACKAGE_FOLDER = os.path.dirname(raytrainer.__file__) + os.sep
_REMEDIES = {
    r"shared memory ?\(shm\)|insufficient shared memory|file </torch_": (
        "Loader processes hand over their batches in /dev/shm, which is too small for them. "
        "Enlarge it (Docker's --shm-size, or an emptyDir with medium: Memory on Kubernetes), or "
        "lower the DataLoader's num_workers or prefetch_factor."
    ),
}
T = TypeVar("T")


class WorkerTraceback(Exception):  # noqa: N818 - it is shown, never raised.
    """Holds the text of a traceback from another process, to be shown as an error's cause."""


@dataclass(frozen=True)
class WorkerFailure:
    """Describes a worker's exception in a form that can be sent to other processes."""

    rank: int
    step: int
    summary: str
    trace: str
    pickled: bytes | None
    # The step's own collective or its stream lost a peer, so another worker has failed first.
    follows_peer_loss: bool = False
    where: str = ""  # It names the activity, such as "in validation", or is empty in a step.
    lost: bool = False  # The device is to blame, so this worker is replaced.
    is_secondary: bool = False  # It is to be reported only if no other worker has failed.

    @property
    def regroup_reason(self) -> str:
        """Return why the process group is formed anew after this failure, for the user to read."""
        if self.follows_peer_loss:
            return f"A worker has lost its connection to another ({self.summary})"
        return self.summary

    @classmethod
    def from_error(
        cls, error: BaseException, rank: int, step: int, where: str = "", *, lost: bool = False
    ) -> Self:
        """Build a `WorkerFailure` from an exception, with any credentials in its text redacted.

        The traceback loses raytrainer's own frames that lead to the user's code.
        """
        _drop_our_frames(error)
        redact_error(error)  # Only this process may know the secrets of its machine.
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        summary = for_display(f"{type(error).__name__}: {error}")
        signs = ("gloo/transport", "NCCL communicator was aborted")
        is_echo = isinstance(error, ExecutionLostError) or (
            isinstance(error, RuntimeError) and any(sign in summary for sign in signs)
        )
        trace = for_display("".join(traceback.format_exception(error)))
        is_secondary = isinstance(error, RankMismatchError)
        return cls(
            rank, step, summary, trace, pickled, is_echo and not lost, where, lost, is_secondary
        )

    def to_error(self, original: BaseException | None = None) -> BaseException:
        """Return the exception that `fit` raises for this failure.

        Pass the `original` exception if it was raised in this process.
        """
        cause = original or self._rebuild_cause()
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

    def _rebuild_cause(self) -> BaseException:
        """Unpickle the exception, or make a stand-in, with the worker's traceback as its cause."""
        try:
            cause: BaseException = pickle.loads(self.pickled or b"")
        except Exception:  # Many exception classes cannot be rebuilt from their arguments.
            cause = RuntimeError(self.summary)
        cause.__cause__ = WorkerTraceback(f"on worker {self.rank}\n\n{self.trace}")
        return cause


class AgreedFailureError(BaseException):
    """Unwinds all ranks together, once they have agreed on which worker's exception to report."""

    def __init__(self, failures: list[WorkerFailure]) -> None:
        self.failure = min(
            failures,
            key=lambda failure: (failure.follows_peer_loss, failure.is_secondary, failure.rank),
        )


def traceback_of(error: BaseException) -> str:
    """Return the original traceback of an error from `fit`, `evaluate` or `predict`, as text.

    If the error was raised in another process, this is that process's traceback.
    """
    cause = error.__cause__ if isinstance(error, TrainingError) and error.__cause__ else error
    if isinstance(cause.__cause__, WorkerTraceback):
        return str(cause.__cause__).partition("\n\n")[2].rstrip()
    return for_display("".join(traceback.format_exception(cause))).rstrip()


def _drop_our_frames(error: BaseException) -> None:
    """Remove the library's frames that lead to the user's code from an error's traceback.

    An unexpected error in the library itself keeps all its frames.
    """
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        trace = trace.tb_next
    if trace is not None or isinstance(error, RaytrainerError):
        error.__traceback__ = trace


def is_torch_input_error(error: BaseException) -> bool:
    """Return whether torch has rejected its input, as BatchNorm rejects a single sample."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    inside = frame.f_globals.get("__name__", "").startswith("torch.")
    return (
        inside
        and isinstance(error, ValueError | RuntimeError | IndexError)
        and not is_out_of_memory(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that the host or the device has run out of memory."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError)
        and any(sign in str(error) for sign in ("can't allocate memory", "out of memory"))
    )


class WorkerExitError(BaseException):
    """Unwinds a worker that has failed and cannot tell the others.

    It is a `BaseException`, so that a user's `except Exception` does not catch it.
    """


class ErrorSync:
    """Records this rank's first exception, and later raises it on all ranks together.

    `lockstep` says that the user's code runs collectives of its own. A failed rank must then also
    release the ranks that wait for it in those collectives.
    """

    def __init__(
        self,
        mesh: Mesh,
        layout: ModelLayout,
        context: Context,
        user_requests: UserRequests,
        lockstep: bool,
    ) -> None:
        self._layout, self._mesh = layout, mesh
        self._world, self._context, self._user_requests = mesh.world, context, user_requests
        self._lockstep = lockstep and mesh.world.size > 1
        self._failure: WorkerFailure | None = None
        self.error: BaseException | None = None  # The exception behind `failure`.
        self.aborted_group = False  # The others can learn of `failure` only in a new group.
        # This is the failure that aborted the last process group.
        self.earlier_failure: WorkerFailure | None = None

    @property
    def failure(self) -> WorkerFailure | None:
        """Return the error that this rank has recorded for all ranks to raise together, if any."""
        if self._user_requests.error is not None:
            self.capture(self._user_requests.error)
        return self._failure

    def capture(self, error: BaseException, where: str = "", rank: int | None = None) -> None:
        """Record an error for the next `sync_errors` to raise, unless one is recorded already.

        `where` names the activity, such as "in validation". `rank` is the worker to name as the
        cause, by default this one.
        """
        if self._failure is None:
            self.error, blamed = error, self._world.rank if rank is None else rank
            lost = accelerator_for(self._context.device).is_device_fault(error)
            self._failure = WorkerFailure.from_error(
                error, blamed, self._context.step, where, lost=lost
            )
            if not lost and self._world.may_be_corrupt():
                self._failure = replace(self._failure, follows_peer_loss=True)

    def forget_failure(self) -> None:
        """Drop the recorded error. All ranks must call this after an `AgreedFailureError`."""
        self._failure = self.error = None

    def date_failure(self) -> None:
        """Give the recorded error, if there is one, the step that the context has now."""
        self._failure = self._failure and replace(self._failure, step=self._context.step)

    def restore_earlier_failure(self) -> None:
        """Record again the error, if any, that made this worker abort its previous process group.

        The other ranks could not be told of the error then, so all ranks of the new group will
        raise it. Call this only once the new group can write a checkpoint, since the ranks save
        before they fail.
        """
        self._failure = self.earlier_failure or self._failure

    @contextlib.contextmanager
    def confirming_collectives(self) -> Iterator[None]:
        """After the block, check that any NCCL collectives that user code ran in it succeeded.

        Use it around user code, such as a hook, that no gradient all-reduce follows. Elsewhere that
        all-reduce reveals a failed collective.
        """
        before = default_group.nccl_collective_count() if self._lockstep else None
        yield
        if before is not None and before != default_group.nccl_collective_count():
            self._world.unconfirmed = True
            self._world.confirm_collectives()

    def capturing(self, where: str = "") -> ErrorCapture:
        """Return a context manager that records an error, for all ranks to raise together later.

        Use it only around code that this rank can leave without missing a collective.
        """
        return ErrorCapture(self, where)

    @contextlib.contextmanager
    def exiting_on_error(self) -> Iterator[None]:
        """Turn an exception in the block into `WorkerExitError`, which ends this worker.

        Use this around raytrainer's own code. After an error there, the other ranks may be in any
        collective and cannot be told. The remaining workers whose training state is consistent are
        then told to save a checkpoint without this worker.

        If this is the only worker, the error is raised through `sync_errors` instead.
        """
        try:
            yield
        except (Exception, SystemExit) as error:
            self.capture(error)
            if self._world.size == 1:
                self.sync_errors()
            raise WorkerExitError from error

    def sync_peers(self, point: PeerExit, flags: int = 0) -> int:
        """Wait for the context and tensor peers to leave the user's code, and return their flags.

        `flags` are this rank's reasons to drop its work, such as `OUT_OF_MEMORY`. The result also
        has `HALT` if a peer has recorded an error.
        """
        peers = self._mesh.peer_sync
        if not peers.is_active:
            return flags
        flags = peers.sync_exit(point, flags | (step_status.HALT if self.failure else 0))
        if flags == step_status.PEERS_DIFFER:  # No error explains why they have parted.
            self.capture(different_paths_error())
            return step_status.HALT
        return flags & ~step_status.PEERS_DIFFER

    def sync_shards(self, flag: bool = False) -> bool:
        """Under FSDP, join slower ranks' parameter all-gathers until all ranks have arrived here.

        The slower ranks would otherwise hang, waiting for this rank's shards. Call this after the
        user's code, and before any other collective. Under FSDP, return whether any rank has passed
        a true `flag`, and otherwise `flag` itself.
        """
        flag = self._layout.sync_shards(flag)
        try:
            self._layout.check_unchanged()
        except ConfigError as error:
            self.capture(error)
        return flag

    def sync_errors(self, value: T | None = None) -> list[T]:
        """Raise on all ranks if any has captured an error, and otherwise all-gather `value`.

        The result has each distinct value once, in rank order, and no None.
        """
        return self.all_reduce_or_raise([] if value is None else [value], merge_distinct)

    def all_reduce_or_raise(
        self, value: T, merge: Callable[[T, T], T], on_result: Callable[[T], None] | None = None
    ) -> T:
        """Merge `value` over the ranks, or raise on all of them if any has captured an error.

        `on_result` receives the merged value in either case.
        """
        self.sync_shards()
        failures, value = self._world.all_reduce_object(
            ([self.failure] if self.failure else [], value),
            lambda lower, higher: (lower[0] + higher[0], merge(lower[1], higher[1])),
        )
        if on_result is not None:
            on_result(value)
        if failures:
            failed = AgreedFailureError(failures)
            broken = failed.failure.follows_peer_loss or any(failure.lost for failure in failures)
            raise GroupBrokenError(failed.failure.regroup_reason) if broken else failed
        return value

    def broadcast_result(
        self, work: Callable[[], T], where: str = "", *, unsharded: bool = False
    ) -> T:
        """Run `work` on rank 0 and broadcast its small result. If it raises, all ranks raise.

        With `unsharded`, the work may use the modules that FSDP has sharded.
        """
        result: list[Any] = []
        if self._world.rank == 0:
            try:
                with self._layout.unsharded() if unsharded else contextlib.nullcontext():
                    result = [work()]
            except (Exception, SystemExit) as error:
                self.capture(error, where)
        if unsharded:
            self._layout.sync_shards()
        if not (result := self._world.broadcast_object(result)):
            self.sync_errors()
        return result[0]  # type: ignore[no-any-return]

    def run_saving_on_failure(
        self, work: Callable[[], T], save: Callable[[], None], event_buffer: EventBuffer
    ) -> T:
        """Return `work()`, but call `save` to checkpoint the run if `work` fails on all ranks.

        That failure is an `AgreedFailureError`, with which all ranks raise one worker's error
        together. It is re-raised after the save. `save` runs after `work` has unwound, so temporary
        changes such as swapped-in EMA weights have been undone.
        """
        try:
            return work()
        except AgreedFailureError:
            try:
                save()
                self._world.barrier()  # The driver ends all workers as soon as one reports.
            except (Exception, GroupBrokenError, AgreedFailureError) as error:
                event_buffer.log("WARNING", f"Could not save after the failure: {error}")
            raise

    def _unblock_other_ranks(self) -> bool:
        """After an error, release the ranks that wait for this one in the user's own collectives.

        Return False if this worker must exit instead: its device has failed, or the default process
        group, which would have to be ended, belongs to a launcher such as torchrun.
        """
        lost = self._failure is not None and self._failure.lost
        if lost or accelerator_for(self._context.device).fatal_error():
            return False
        if self._lockstep:
            if not default_group.is_ours():
                return False
            self._lockstep = False
            if default_group.uses_nccl():  # Only aborting the group frees ranks that wait in NCCL.
                self.aborted_group = True
                self._world.abort()
            else:
                default_group.end()
        return True


class ErrorCapture:
    """Records an exception from its `with` block in `ErrorSync`, for all ranks to raise later.

    The exception is suppressed unless this worker must exit, as after a device fault. A
    `PeerMismatchError` usually follows from a peer's error, and so is left to `sync_peers`.
    """

    def __init__(self, error_sync: ErrorSync, where: str) -> None:
        self._error_sync, self._where = error_sync, where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if not isinstance(error, Exception | SystemExit):
            return isinstance(error, PeerMismatchError)
        self._error_sync.capture(error, self._where)
        return self._error_sync._unblock_other_ranks()
