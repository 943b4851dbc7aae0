"""Calls the callbacks' hooks so that each takes effect on all ranks or on none.

A hook call is tentative until the ranks know that it has returned on every rank. If it raises on
any rank, or a worker is lost together with the numbers that the hook logged there, the other ranks
undo the call, and the hook stays due.

The ranks learn the outcome from the next step status (the record all-reduced with the gradients) or
control sync (the collective that fetches the coordinator's decision).
"""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from raytrainer.control.early_stopping import unknown_metric_error
from raytrainer.control.pending_actions import PendingAction
from raytrainer.distributed.buffers import BufferTracker, StepBufferTracker
from raytrainer.distributed.mesh import Mesh
from raytrainer.metrics.means import ExactMean, merge_means
from raytrainer.model.build import preserving_modes
from raytrainer.serialization import nested_state
from raytrainer.state.hook_rollback import HookRollback, HookWatcher
from raytrainer.state.train_state import TrainState
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import StepValues
from raytrainer.train.context import Callback, Context, UserRequests
from raytrainer.train.error_sync import ErrorSync
from raytrainer.utils.deferred_scalar import DeferredScalar
from raytrainer.utils.seeding import reseed

# The split under which each hook's numbers are added to the newest row of the history.
_SPLIT_OF_HOOK = {
    PendingAction.VALIDATION_HOOK: "valid",
    PendingAction.EPOCH_HOOK: "train",
}
_GET_COLLECTED = (PendingAction.STEP_HOOK, PendingAction.VALIDATION_HOOK)
# These run once for each position of the run, and only if a callback overrides them.
_POSITIONED_HOOKS = (
    PendingAction.EPOCH_START_HOOK,
    PendingAction.VALIDATION_START_HOOK,
    PendingAction.END_HOOK,
)


def overriding(callbacks: Sequence[Callback], hook: str) -> list[Callback]:
    """Return the callbacks that override the hook of this name."""
    inherited = getattr(Callback, hook)
    return [c for c in callbacks if getattr(getattr(c, hook), "__func__", None) is not inherited]


class HookOutcome(NamedTuple):
    """Holds whether a callback hook raised on some consecutive ranks, and what it logged there.

    Attributes:
        means: The mean of each number that the hook has logged.
        first_notes: The names and numbers that the first of these ranks has logged.
        alike: The number of these ranks if all have logged the same, and otherwise 0.
        has_media: A text or a picture was logged outside the train split.
    """

    failed: bool
    means: dict[str, ExactMean]
    first_notes: Sequence[tuple[str, float]]
    alike: int
    has_media: bool

    @classmethod
    def of_rank(
        cls, failed: bool = False, notes: Sequence[tuple[str, float]] = (), has_media: bool = False
    ) -> HookOutcome:
        """Return the outcome on one rank, which has logged the names and numbers in `notes`."""
        means: dict[str, ExactMean] = {}
        for name, value in notes:
            means[name] = means.get(name, ExactMean()).plus(value, 1.0)
        return cls(failed, means, tuple(notes), 1, has_media)

    def merge(self, higher: HookOutcome) -> HookOutcome:
        """Return the outcome on this one's ranks together with the next higher ones."""
        are_alike = self.alike and higher.alike and self.first_notes == higher.first_notes
        return HookOutcome(
            self.failed or higher.failed,
            merge_means(self.means, higher.means),
            self.first_notes,
            self.alike + higher.alike if are_alike else 0,
            self.has_media or higher.has_media,
        )

    def mean_values(self, redacted: Callable[[str], str]) -> dict[str, float]:
        """Return the mean of each logged number, by the name that `redacted` gives it."""
        means = ((name, mean.value) for name, mean in self.means.items())
        return {redacted(name): value for name, value in means if value is not None}


_QUIET = HookOutcome.of_rank()


@dataclass
class _TentativeHook:
    """Holds a hook call that is not yet known to have returned on all ranks."""

    action: PendingAction
    failed: bool = True
    rollback: HookRollback | None = None
    logged: list[tuple[str, Any]] = field(default_factory=list)
    # All ranks' numbers that were on their hosts, if those were all-reduced.
    shared: HookOutcome | None = None


def _outcome_on_host(tentative: _TentativeHook) -> HookOutcome:
    """Return the numbers that a callback hook has logged, except those still on the device.

    The device may be broken or busy, so it is not read.
    """
    return HookOutcome.of_rank(
        notes=[note for note in tentative.logged if not isinstance(note[1], DeferredScalar)]
    )


class CallbackRunner:
    """Calls the callbacks' hooks on one rank, and undoes a call that has failed on any rank."""

    def __init__(
        self,
        state: TrainState,
        config: WorkerConfig,
        context: Context,
        user_requests: UserRequests,
        error_sync: ErrorSync,
        event_buffer: EventBuffer,
        mesh: Mesh,
    ) -> None:
        self._state, self._config, self._error_sync, self._mesh = state, config, error_sync, mesh
        self._context = context
        self._user_requests = user_requests
        self._event_buffer = event_buffer
        self._tentative: _TentativeHook | None = None
        self._ranks_differ = False  # The ranks have logged different numbers in `on_step_end`.
        # An `on_validation_start` that has returned on all ranks, until its validation is complete.
        self._validation_start: _TentativeHook | None = None
        # The modules that the last `on_validation_start` has put back in train mode.
        self.left_in_train_mode: list[nn.Module] = []

    def start(self) -> None:
        """Call `on_start`, once the process group exists and any saved state has been restored."""
        state, context = self._state, self._context
        optimizers = state.optimizers.optimizers
        context.optimizer = list(optimizers) if len(optimizers) > 1 else optimizers[0]
        context.history = state.history.rows
        context.epoch, context.step = state.progress.epoch + 1, state.progress.step
        context.batch_index = state.progress.batches
        with state.unfreeze_tracker.watching(besides=state.trainable_flags.trained_when_saved()):
            with self._error_sync.capturing("in on_start"):
                with state.optimizers.during_on_start(), state.layout.unsharded():
                    for callback in self._config.callbacks:
                        callback.on_start(context)
                state.callbacks.finish_start()
                state.worker_state.finish_start()
                self._check_storable()
            self._error_sync.sync_shards()
            state.trainable_flags.apply_saved()
        self._track_model()

    def _check_storable(self) -> None:
        """Raise before training if the model, optimizer or strategy state cannot be saved."""
        if self._config.checkpoints is not None:
            nested_state.pack(self._state.model.state_dict(), "model.state_dict()")
            nested_state.pack(self._state.optimizers.state_dict(), "the optimizer's state")
            nested_state.pack(self._state.strategy.state_dict(), "strategy.state_dict()")

    def _track_model(self) -> None:
        """Rebuild the helpers that detect changes to the model's buffers and modules.

        `on_start` may have added or replaced some of those buffers and modules.
        """
        state = self._state

        def mark_inconsistent() -> None:
            state.is_consistent = False

        state.buffers = StepBufferTracker(state.model, on_lost=mark_inconsistent)
        state.hook_watcher = HookWatcher(state.model, BufferTracker(state.model))
        state.unfreeze_tracker.refresh()

    def is_due(self, hook: PendingAction) -> bool:
        """Return whether `on_epoch_start`, `on_validation_start` or `on_end` has yet to run here.

        None is due unless a callback overrides it.
        """
        progress = self._state.progress
        if hook is PendingAction.EPOCH_START_HOOK and progress.epoch_steps:
            return False
        is_done = progress.hook_positions.get(hook.value) == self._position(hook)
        return bool(self._callbacks_by_hook[hook]) and not is_done

    def _position(self, hook: PendingAction) -> int:
        """Return the epoch or the step for which a hook would now be called."""
        progress = self._state.progress
        return progress.epoch + 1 if hook is PendingAction.EPOCH_START_HOOK else progress.step

    def end_validation(self, *, is_complete: bool) -> None:
        """Commit `on_validation_start` with its validation, or undo it if that was interrupted.

        The hook then runs again before the next attempt, on new workers too. A call that cannot be
        undone, as one that has changed the weights, is committed in either case.
        """
        started, self._validation_start = self._validation_start, None
        if started is None or started.rollback is None or started.shared is None:
            return
        if is_complete or not started.rollback.can_roll_back:
            self._commit_positioned(started.action, started.shared)
        else:
            self._roll_back(started)

    def _commit_positioned(self, hook: PendingAction, outcome: HookOutcome) -> None:
        """Record that a hook has run at the run's position, and the numbers that it has logged."""
        state, values = self._state, self._mean_logged(outcome)
        with state.changing():
            state.progress.hook_positions[hook.value] = self._position(hook)
            if hook is PendingAction.EPOCH_START_HOOK:
                for name, value in values.items():
                    state.accumulator.aggregator.add_number(name, value, 1.0)
            elif values:
                split = "train" if hook is PendingAction.END_HOOK else "valid"
                state.history.write(state.progress, {f"{split}/{k}": v for k, v in values.items()})

    def run(self, action: PendingAction) -> None:
        """Call the hook `action` on every callback, after any due learning rate scheduler step.

        The hook's effects can still be undone until `commit_or_roll_back`.

        This is a collective only if the ranks log different numbers, or if the model is sharded and
        a callback overrides the hook.
        """
        state, context, progress = self._state, self._context, self._state.progress
        context.epoch = progress.last_epoch + (action is PendingAction.EPOCH_START_HOOK)
        context.step = progress.step
        validates = action in (PendingAction.VALIDATION_START_HOOK, PendingAction.VALIDATION_HOOK)
        context.split = "valid" if validates else "train"
        context.batch_index, last = max(progress.batches - 1, 0), state.last_step
        context.loss, context.grad_norm, context.skipped = last.loss, last.grad_norm, last.skipped
        self._tentative = tentative = _TentativeHook(action)
        state.gradients.restore()
        if state.pending_actions.is_pending(PendingAction.SCHEDULE):
            with self._error_sync.capturing("in the scheduler"):
                state.optimizers.step_schedulers()
                state.pending_actions.mark_done(PendingAction.SCHEDULE)
                progress.change_count += 1
        try:
            if not state.pending_actions.is_pending(PendingAction.SCHEDULE):
                with self._error_sync.capturing(
                    "" if action is PendingAction.STEP_HOOK else f"in {action}"
                ):
                    if self._config.callbacks or action is not PendingAction.STEP_HOOK:
                        self._call_hook(tentative)
                    tentative.failed = False
        finally:
            if tentative.rollback is not None:
                tentative.rollback.seal()
            if (
                tentative.failed
                and action is PendingAction.STEP_HOOK
                and not state.layout.is_sharded
            ):
                state.gradients.copy_to_host()  # The step status's all-reduce would overwrite them.
        world = self._mesh.world
        if self._callbacks_by_hook[action] and state.layout.is_sharded:
            has_failed = self._error_sync.sync_shards(tentative.failed)
            if has_failed and action is PendingAction.STEP_HOOK:
                state.gradients.copy_to_host()  # Each rank has only its shard of them.
        if action is PendingAction.STEP_HOOK and self._ranks_differ:
            # Otherwise a rank that is lost before the next step status would lose its numbers.
            outcome = _outcome_on_host(tentative)
            tentative.shared = world.all_reduce_object(outcome, HookOutcome.merge)

    @property
    def is_tentative(self) -> bool:
        """Return whether a hook call may still be undone, as other ranks may have failed in it."""
        return self._tentative is not None

    @property
    def has_logged(self) -> bool:
        """Return whether the last hook call has logged numbers that the ranks have yet to share."""
        return self._tentative is not None and bool(self._tentative.logged)

    @property
    def outcome(self) -> HookOutcome:
        """Return whether the last hook call raised on this rank, and what it logged.

        The outcome is empty once the call has been committed or undone. Reading the logged numbers
        may wait for the device.
        """
        if (tentative := self._tentative) is None:
            return _QUIET
        notes = [(name, float(value)) for name, value in tentative.logged]
        return HookOutcome.of_rank(tentative.failed, notes, self._user_requests.has_media)

    def commit_or_roll_back(self, outcome: HookOutcome | None) -> None:
        """Mark the last hook call as done and record its logs, or undo it if any rank failed in it.

        `outcome` is merged over the ranks. It may leave out those that have neither failed nor
        logged anything, and is None if that leaves out all.
        """
        is_step_hook = self._tentative and self._tentative.action is PendingAction.STEP_HOOK
        if is_step_hook and outcome is not None and outcome.means and not outcome.failed:
            self._ranks_differ |= outcome.alike < self._mesh.world.size
        self._resolve(outcome or _QUIET)

    def _resolve(self, outcome: HookOutcome) -> None:
        """Commit the last hook call with the numbers in `outcome`, or undo it if it failed."""
        tentative, self._tentative = self._tentative, None
        if tentative is None:
            return
        if outcome.failed:
            self._roll_back(tentative)
        elif tentative.action is PendingAction.VALIDATION_START_HOOK:
            tentative.shared, self._validation_start = outcome, tentative
        elif tentative.action in _POSITIONED_HOOKS:
            self._commit_positioned(tentative.action, outcome)
        else:
            self._commit_pending(tentative, outcome)

    def _commit_pending(self, tentative: _TentativeHook, outcome: HookOutcome) -> None:
        """Mark a hook that was a pending action as done, and record the numbers that it logged."""
        with self._state.changing():
            if tentative.action in _SPLIT_OF_HOOK:
                self._complete_row(_SPLIT_OF_HOOK[tentative.action], outcome)
            elif values := self._mean_logged(outcome):
                for name, value in values.items():  # All steps have the same weight.
                    self._state.accumulator.aggregator.add_number(name, value, 1.0)
                step = self._state.progress.step
                step_values = StepValues(step, late=True, time=time.time(), values=values)
                self._event_buffer.record_values(step_values)
            self._state.pending_actions.mark_done(tentative.action)
            if tentative.action in _GET_COLLECTED:
                self._state.collected.clear()

    def resolve_locally(self) -> None:
        """Keep or undo the last hook call on this rank alone, when the other ranks cannot answer.

        An `on_step_end` that has returned is kept. Any other hook call is undone, and stays due.
        """
        if (tentative := self._tentative) is not None:
            failed = tentative.failed or tentative.action is not PendingAction.STEP_HOOK
            accumulator, unread = self._state.accumulator, defaultdict(list)
            for name, value in () if failed else tentative.logged:
                if isinstance(value, DeferredScalar):
                    unread[accumulator.redacted_name(name)].append(value)
            for name, values in unread.items():
                accumulator.aggregator.add_deferred(name, values)
            self._resolve((tentative.shared or _outcome_on_host(tentative))._replace(failed=failed))

    @cached_property
    def _callbacks_by_hook(self) -> dict[PendingAction, list[Callback]]:
        """Return, for each hook, the callbacks that override it."""
        hooks = (PendingAction.STEP_HOOK, *_SPLIT_OF_HOOK, *_POSITIONED_HOOKS)
        return {hook: overriding(self._config.callbacks, hook) for hook in hooks}

    def _call_hook(self, tentative: _TentativeHook) -> None:
        """Call one hook, such as `on_step_end`, on every callback, so that the call can be undone.

        The random generators are seeded first. `tentative` names the hook, and receives the numbers
        that the hook logs and a snapshot of the state from before the call.
        """
        state, context, hook = self._state, self._context, tentative.action
        is_step_hook = hook is PendingAction.STEP_HOOK
        # Seed even without callbacks, because a custom loop's own code draws from this seed.
        reseed(
            self._config.seed,
            "callbacks" if is_step_hook else hook,
            context.step,
            device=context.device,
        )
        if self._callbacks_by_hook[hook]:
            tentative.rollback = HookRollback(
                state.hook_watcher,
                state.optimizers.optimizers,
                self._callbacks_by_hook[hook],
                state.worker_state,
                thorough=not is_step_hook,
            )
        self._user_requests.take_logged()  # Discard stale numbers, such as a left-out microbatch's.
        unfreezing = (
            state.unfreeze_tracker.watching()
            if self._callbacks_by_hook[hook]
            else contextlib.nullcontext()
        )
        if hook in _GET_COLLECTED and self._callbacks_by_hook[hook]:
            context.collected = state.collected.by_batch(context.device, state.loss_plans)
        is_eval = hook is PendingAction.VALIDATION_START_HOOK
        with (
            self._in_eval_mode() if is_eval else contextlib.nullcontext(),
            self._error_sync.confirming_collectives(),
            unfreezing,
            state.layout.unsharded(),
        ):
            for callback in self._config.callbacks:
                getattr(callback, hook)(context)
        tentative.logged, context.collected = self._user_requests.take_logged(), []
        for name, _ in tentative.logged:
            state.accumulator.register_name(name)

    @contextlib.contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        """Put the model in eval mode for a block, and note the modules that it switches back."""
        model = self._state.model
        with preserving_modes(model):
            model.eval()
            in_eval_mode = [module for module in model.modules() if not module.training]
            yield
            self.left_in_train_mode = [module for module in in_eval_mode if module.training]

    def _roll_back(self, tentative: _TentativeHook) -> None:
        """Undo a hook call's changes, or mark the training state as unfit to save if that fails."""
        if tentative.rollback is not None:
            was_consistent, self._state.is_consistent = self._state.is_consistent, False
            with self._error_sync.capturing("in load_state_dict"):
                self._state.is_consistent = tentative.rollback.roll_back() and was_consistent

    def _mean_logged(self, outcome: HookOutcome) -> dict[str, float]:
        """Return the mean over all ranks of each number that a hook has logged."""
        return outcome.mean_values(self._state.accumulator.redacted_name)

    def _complete_row(self, split: str, outcome: HookOutcome) -> None:
        """Add the numbers that an epoch-end or validation-end hook logged to the metrics history.

        If the newest metrics have the best monitored value so far, a checkpoint becomes due. Record
        an error if a metric that a setting such as early stopping needs is still missing.
        """
        state, config = self._state, self._config
        if values := self._mean_logged(outcome):
            state.history.write(state.progress, {f"{split}/{k}": v for k, v in values.items()})
        if state.history.last_is_best:
            state.pending_actions.add(PendingAction.SAVE)
        if split == "valid":
            has_numbers = any(name.startswith("valid/") for name in state.history.names)
            measured = has_numbers or outcome.has_media or bool(state.collected)
            with self._error_sync.capturing("in validation"):
                state.empty_run_check.record_validation(
                    measured, bool(self._callbacks_by_hook[PendingAction.VALIDATION_HOOK])
                )
        watched = dict(config.required_metrics)
        if state.optimizers.has_plateaus and not config.fast_dev_run:
            watched.setdefault(config.monitor.metric, "monitor, for ReduceLROnPlateau,")
        for metric, setting in watched.items():
            validated = (
                metric.startswith("valid/") and state.pending_actions.intervals.validate is not None
            )
            if metric not in state.history.names and validated == (split == "valid"):
                self._error_sync.capture(unknown_metric_error(setting, metric, state.history.names))
