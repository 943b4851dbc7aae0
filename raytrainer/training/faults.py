"""The first error of a generation, and the one way to raise it: agree, save, raise.

A worker whose code raises must not leave the others waiting in a collective. So it holds the
error, and goes on to the next vote or to the next `agree`, where all learn of it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from raytrainer.comm import default_group
from raytrainer.comm.errors import GroupBrokenError
from raytrainer.comm.group import ProcessGroup
from raytrainer.devices.kinds import kind_of
from raytrainer.errors import ConfigError
from raytrainer.parallel.sharding import ModelLayout
from raytrainer.record.outbox import EventBuffer
from raytrainer.training.context import Context, UserRequests
from raytrainer.training.failure import AgreedFailureError, WorkerFailure

T = TypeVar("T")


class WorkerExitError(BaseException):
    """This worker has failed, and cannot tell the others. It passes users' `except Exception`."""


class ErrorSync:
    """`lockstep`: the user's code may be waiting for this worker in collectives of its own."""

    def __init__(
        self,
        group: ProcessGroup,
        sharding: ModelLayout,
        context: Context,
        inbox: UserRequests,
        lockstep: bool,
    ) -> None:
        self._sharding = sharding
        self._group, self._context, self._inbox = group, context, inbox
        self._lockstep = lockstep and group.size > 1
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
            self.error, blamed = error, self._group.rank if rank is None else rank
            lost = kind_of(self._context.device).is_broken(error)
            self._failure = WorkerFailure.of(error, blamed, self._context.step, where, lost=lost)
            if not lost and self._group.may_give_garbage():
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
            self._group.unconfirmed = True
            self._group.confirm()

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
            if self._group.size == 1:
                self.agree()
            raise WorkerExitError from error

    def serve(self) -> None:
        """After the user's code, and before any collective: the others' may need these shards."""
        try:
            self._sharding.serve()
        except ConfigError as error:
            self.hold(error)

    def agree(
        self, value: Any = None, hear: Callable[[list[Any]], None] | None = None
    ) -> list[Any]:
        """Every worker's `value`; or, if any has failed, all raise. `hear` gets them either way."""
        self.serve()
        told = self._group.gather((self.failure, value))
        values = [value for _, value in told]
        if hear is not None:
            hear(values)
        if failures := [failure for failure, _ in told if failure]:
            failed = AgreedFailureError(failures)
            broken = failed.failure.echo or any(failure.lost for failure in failures)
            raise GroupBrokenError(failed.failure.summary) if broken else failed
        return values

    def on_first(self, work: Callable[[], T], where: str = "") -> T:
        """Do `work` on worker 0 alone. All get its small result, or all raise."""
        result: list[Any] = []
        if self._group.rank == 0:
            try:
                result = [work()]
            except (Exception, SystemExit) as error:
                self.hold(error, where)
        if not (result := self._group.tell(result)):
            self.agree()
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
                self._group.gather(None)  # The driver ends all workers as soon as one reports.
            except (Exception, GroupBrokenError, AgreedFailureError) as error:
                outbox.log("WARNING", f"Could not save after the failure: {error}")
            raise

    def _free_the_others(self) -> bool:
        """False if this worker must leave: its device is done for, or the group a launcher's."""
        lost = self._failure is not None and self._failure.lost
        if lost or kind_of(self._context.device).lasting_fault():
            return False
        if self._lockstep:
            if not default_group.is_ours():
                return False
            self._lockstep = False
            if default_group.uses_nccl():  # Only an abort of their own frees them.
                self.broke_up = True
                self._group.abort()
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
