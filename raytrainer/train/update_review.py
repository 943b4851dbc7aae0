"""Shows an all-reduced gradient to the update guards and to the callbacks' `on_before_update`.

The hook belongs to the attempt at the update. If the attempt is given up, as when a worker is lost
or the gradient is not finite, the hook's call is undone, and the next attempt calls it again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raytrainer.distributed.data_parallel import DataParallel, ReducedGradient
from raytrainer.distributed.step_status import StepStatus
from raytrainer.optim.hyperparameters import HyperparameterReading
from raytrainer.optim.update_guards import GuardResult
from raytrainer.state.collection import PendingRecords
from raytrainer.state.hook_rollback import HookRollback
from raytrainer.state.phases import LoggedSums
from raytrainer.state.train_state import TrainState
from raytrainer.train.callbacks import HookOutcome, overriding
from raytrainer.train.context import Callback, Context, UserRequests
from raytrainer.train.error_sync import ErrorSync
from raytrainer.utils.deferred_scalar import Number
from raytrainer.utils.seeding import reseed

_HOOK = "on_before_update"


class UpdateSettings(NamedTuple):
    """Holds the learning rate and the other hyperparameters to record for an optimizer update."""

    lr: Number
    hyperparameters: HyperparameterReading


def read_settings(state: TrainState, phase: int) -> UpdateSettings:
    """Return the optimizers' settings for the step's update `phase`, without a GPU sync."""
    optimizers, name = state.optimizers.by_phase[phase], state.phases.definitions[phase].name
    return UpdateSettings(state.optimizers.lr, state.hyperparameters.read(optimizers, name))


class Reviewed(NamedTuple):
    """Holds an update as the guards and the hook have left it.

    Attributes:
        objection: A guard's reason not to apply the update, or None.
        logged: The numbers that the step function and the hook have logged.
    """

    objection: GuardResult | None
    gradient: ReducedGradient
    lr: float
    logged: LoggedSums


class UpdateReview:
    """Runs the update guards, and between them `on_before_update` if any callback overrides it."""

    def __init__(
        self,
        state: TrainState,
        parallel: DataParallel,
        error_sync: ErrorSync,
        callbacks: Sequence[Callback],
        context: Context,
        user_requests: UserRequests,
    ) -> None:
        self._state, self._parallel, self._error_sync = state, parallel, error_sync
        self._context, self._user_requests = context, user_requests
        self._callbacks = overriding(callbacks, _HOOK)
        self._phase = 0
        self._rollback: HookRollback | None = None  # That of a call that is not yet committed.
        self._values: dict[str, float] = {}  # What that call has logged.

    def in_phase(self, phase: int) -> UpdateReview:
        """Return the context of one attempt at the step's update `phase`.

        It sets `Context.phase`, and on exit undoes a hook call that was not committed.
        """
        self._phase = phase
        return self

    def __enter__(self) -> None:
        self._context.phase = self._state.phases.definitions[self._phase].name or None

    def __exit__(self, *error: object) -> None:
        self._context.phase = None
        if (rollback := self._rollback) is not None:
            state, self._rollback, self._values = self._state, None, {}
            was_consistent, state.is_consistent = state.is_consistent, False
            with self._error_sync.capturing("in load_state_dict"):
                state.is_consistent = rollback.roll_back() and was_consistent

    def review(
        self,
        gradient: ReducedGradient,
        settings: UpdateSettings,
        logged: LoggedSums,
        status: StepStatus,
    ) -> Reviewed:
        """Decide whether the update is applied, and record its hyperparameters.

        The hook is not called if no update can follow whatever it does, as after an fp16 overflow.
        With the hook this is a collective, which raises on all ranks if the hook fails on any.
        """
        state = self._state
        guards, step = state.phases.guards[self._phase], state.progress.step + 1
        if not self._callbacks:
            objection = guards.check_step(step, gradient)
        elif (objection := guards.check_step(step, gradient, after_hooks=False)) is None:
            gradient = self._parallel.unscale(gradient)
            self._call_hook(gradient, status)
            gradient = gradient._replace(norm=self._parallel.all_reduce_changed_norm())
            settings = read_settings(state, self._phase)
            logged = logged | {name: (value, 1.0) for name, value in self._values.items()}
            objection = guards.check_step(step, gradient, after_hooks=True)
        state.hyperparameters.add(settings.hyperparameters)
        return Reviewed(objection, gradient, float(settings.lr), logged)

    def commit(self, applied: bool) -> None:
        """Keep the hook's effects. Its numbers count in the epoch's if the update was `applied`."""
        if self._rollback is not None:
            for name, value in self._values.items() if applied else ():
                self._state.accumulator.aggregator.add_number(name, value, 1.0)
            self._rollback, self._values = None, {}

    def _call_hook(self, gradient: ReducedGradient, status: StepStatus) -> None:
        """Call the hook on every callback, and all-reduce the numbers that it has logged."""
        state, context, error_sync = self._state, self._context, self._error_sync
        context.loss, context.grad_norm, context.skipped = gradient.loss, gradient.norm, False
        records = PendingRecords()
        records.add(() if status.report is None else status.report.collected)
        context.collected = records.by_batch(context.device, state.loss_plans)
        reseed(state.seed, _HOOK, context.step, self._phase, device=context.device)
        self._user_requests.take_logged()  # Discard stale numbers, such as a left-out microbatch's.
        notes: list[tuple[str, float]] = []
        with error_sync.capturing(), self._undoable():
            with (
                error_sync.confirming_collectives(),
                state.unfreeze_tracker.watching(),
                state.layout.unsharded(),
            ):
                for callback in self._callbacks:
                    callback.on_before_update(context)
            notes = [(name, float(value)) for name, value in self._user_requests.take_logged()]
            for name, _ in notes:
                state.accumulator.register_name(name)
        context.collected = []
        outcome = error_sync.all_reduce_or_raise(
            HookOutcome.of_rank(notes=notes), HookOutcome.merge
        )
        self._values = outcome.mean_values(state.accumulator.redacted_name)

    @contextlib.contextmanager
    def _undoable(self) -> Iterator[None]:
        """Record what is needed to undo the hook call in the block."""
        state = self._state
        self._rollback = HookRollback(
            state.hook_watcher,
            state.optimizers.optimizers,
            self._callbacks,
            state.worker_state,
            thorough=False,
        )
        try:
            yield
        finally:
            self._rollback.seal()
