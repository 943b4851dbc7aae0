"""Calls the callbacks. A hook is done once it has returned on every worker.

Until the workers know that, it is tentative. If it raises on any of them, or one is lost with
what it has logged, the others take it back and it stays owed.

Refuses a callback's method that looks like a hook, and that nothing would ever call.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import CodeType
from typing import Any, NamedTuple

from raytrainer.control.early_stopping import unknown_metric_error
from raytrainer.control.pending_actions import PendingAction
from raytrainer.distributed.buffers import BufferTracker, StepBufferTracker
from raytrainer.distributed.mesh import Mesh
from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.state.hook_rollback import HookRollback, HookWatcher
from raytrainer.state.train_state import TrainState
from raytrainer.state.worker_config import WorkerConfig
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.tracking.events import StepValues
from raytrainer.train.context import Callback, Context, UserRequests
from raytrainer.train.errors import ErrorSync
from raytrainer.utils.deferred_scalar import DeferredScalar
from raytrainer.utils.seeding import reseed

HOOKS = ("on_start", "on_step_end", "on_validation_end", "on_epoch_end")
_EVENTS = "fit|train|training|epoch|step|batch|val|valid|validation|backward|update"
# Other trainers' spellings, such as `after_step` and `training_epoch_end`.
_FOREIGN = re.compile(f"(before|after|pre|post)(_({_EVENTS}))+|(({_EVENTS})_)+(start|begin|end)")
_SPLITS = {
    PendingAction.VALIDATION_HOOK: "valid",
    PendingAction.EPOCH_HOOK: "train",
}  # Whose row they log to.


def check_hook_names(callbacks: Sequence[Any], callers: Collection[Any]) -> None:
    """A method is a helper if the callbacks' other methods or the `callers` lead to it."""
    methods = [(each, name, method) for each in callbacks for name, method in _methods(each)]
    suspects = [entry for entry in methods if _looks_like_a_hook(*entry[1:])]
    reached = [*callers, *(m for _, name, m in methods if not _looks_like_a_hook(name, m))]
    while reached and suspects:
        words = {word for each in reached for word in _words(each)}
        reached = [method for _, name, method in suspects if _is_named(name, words)]
        suspects = [entry for entry in suspects if not _is_named(entry[1], words)]
    if suspects:
        names = " and ".join(f"{type(each).__name__}.{name}" for each, name, _ in suspects)
        raise ConfigError(
            f"{names} would never be called. The hooks are {', '.join(HOOKS)}. Use one of those, "
            "or give a method that is no hook another name."
        )


def _methods(callback: Any) -> list[tuple[str, Any]]:
    return inspect.getmembers(type(callback), lambda m: inspect.isroutine(m) or type(m) is property)


def _looks_like_a_hook(name: str, method: Any) -> bool:
    named = re.match("on[_A-Z]", name) or _FOREIGN.fullmatch(name)
    return bool(named) and name not in HOOKS and callable(method)


def _is_named(name: str, words: Collection[str]) -> bool:
    """A prefix, as in `getattr(self, f"on_{event}")`, names all that begin with it."""
    return name in words or any(
        w.startswith("on_") and w.endswith("_") and name.startswith(w) for w in words
    )


def _words(value: Any) -> Iterator[str]:
    """Yield the names and strings in a function's code, through decorators and partials."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from value.co_names
        yield from _words(value.co_consts)
    elif isinstance(value, tuple | frozenset):
        for each in value:
            yield from _words(each)
    elif isinstance(value, property):
        yield from _words(value.fget)
    elif isinstance(value, functools.partial):
        yield from _words((value.func, *value.args, *value.keywords.values()))
    elif inspect.ismethod(value):
        yield value.__name__
        yield from _words(value.__func__)
    elif inspect.isfunction(value):
        yield from _words((value.__code__, getattr(value, "__wrapped__", None)))
    elif callable(value) and not isinstance(value, type):
        yield from _words(getattr(type(value).__call__, "__code__", None))


class HookOutcome(NamedTuple):
    """What a worker tells the others of its tentative hook."""

    failed: bool = False
    notes: Sequence[tuple[str, float]] = ()
    has_media: bool = False


@dataclass
class _Tentative:
    duty: PendingAction
    failed: bool = True
    undo: HookRollback | None = None
    logged: list[tuple[str, Any]] = field(default_factory=list)
    everyones: Sequence[
        HookOutcome
    ] = ()  # With the numbers that were on the hosts, if they were sent.


def _on_host(tentative: _Tentative) -> HookOutcome:
    """Return the numbers that can be read without the device, which may be broken or busy."""
    return HookOutcome(
        notes=[note for note in tentative.logged if not isinstance(note[1], DeferredScalar)]
    )


class CallbackRunner:
    def __init__(
        self,
        state: TrainState,
        plan: WorkerConfig,
        context: Context,
        inbox: UserRequests,
        faults: ErrorSync,
        outbox: EventBuffer,
        mesh: Mesh,
    ) -> None:
        self._state, self._config, self._faults, self._mesh = state, plan, faults, mesh
        self._context, self._inbox, self._outbox = context, inbox, outbox
        self._tentative: _Tentative | None = None
        self._ranks_differ = False  # In what `on_step_end` logs.

    def start(self) -> None:
        """Once the group is there, and any saved state has been restored."""
        state, context = self._state, self._context
        optimizers = state.optimization.optimizers
        context.optimizer = list(optimizers) if len(optimizers) > 1 else optimizers[0]
        context.history = state.history.rows
        context.epoch, context.step = state.position.epoch + 1, state.position.step
        context.batch_index = state.position.batches
        with state.thawing.watching(besides=state.switches.trained_when_saved()):
            with self._faults.held("in on_start"):
                with state.optimization.starting(), state.sharding.lent():
                    for callback in self._config.callbacks:
                        callback.on_start(context)
                state.callbacks.started()
                state.worker_state.started()
                self._check_storable()
            self._faults.sync_shards()
            state.switches.settle()
        self._track_model()

    def _check_storable(self) -> None:
        """Refuse a state that a checkpoint cannot hold, before any step is spent on it."""
        if self._config.checkpoints is not None:
            nested_state.pack(self._state.model.state_dict(), "model.state_dict()")
            nested_state.pack(self._state.optimization.state_dict(), "the optimizer's state")
            nested_state.pack(self._state.strategy.state_dict(), "strategy.state_dict()")

    def _track_model(self) -> None:
        """List the model's buffers and modules, to which `on_start` may have added."""
        state = self._state

        def mark_inconsistent() -> None:
            state.whole = False

        state.buffers = StepBufferTracker(state.model, on_lost=mark_inconsistent)
        state.hook_watcher = HookWatcher(state.model, BufferTracker(state.model))
        state.thawing.survey()

    def run(self, duty: PendingAction) -> None:
        """Step the schedulers if that is owed, then call the hook.

        It waits for nobody, unless the model is split or the ranks log different numbers.
        """
        state, context, at = self._state, self._context, self._state.position
        context.epoch, context.step, context.split = (
            at.last_epoch,
            at.step,
            _SPLITS.get(duty, "train"),
        )
        context.batch_index, last = max(at.batches - 1, 0), state.last_step
        context.loss, context.grad_norm, context.skipped = last.loss, last.grad_norm, last.skipped
        self._tentative = tentative = _Tentative(duty)
        state.gradients.put_back()
        if state.agenda.is_pending(PendingAction.SCHEDULE):
            with self._faults.held("in the scheduler"):
                state.optimization.step_schedulers()
                state.agenda.mark_done(PendingAction.SCHEDULE)
                at.progress += 1
        try:
            if not state.agenda.is_pending(PendingAction.SCHEDULE):
                with self._faults.held("" if duty is PendingAction.STEP_HOOK else f"in {duty}"):
                    if self._config.callbacks or duty is not PendingAction.STEP_HOOK:
                        self._call(tentative)
                    tentative.failed = False
        finally:
            if tentative.undo is not None:
                tentative.undo.seal()
            if tentative.failed and duty is PendingAction.STEP_HOOK and not state.sharding.is_split:
                state.gradients.keep()  # The vote that tells the others will overwrite them.
        if self._config.callbacks and state.sharding.is_split:
            self._faults.sync_shards()
            if duty is PendingAction.STEP_HOOK and any(
                self._mesh.world.all_gather_object(tentative.failed)
            ):
                state.gradients.keep()  # Each has only its rows of them.
        if duty is PendingAction.STEP_HOOK and self._ranks_differ:
            # No survivor could speak for a rank that is lost before the next step's status.
            tentative.everyones = self._mesh.world.all_gather_object_fast(_on_host(tentative))

    @property
    def is_tentative(self) -> bool:
        return self._tentative is not None

    @property
    def has_logged(self) -> bool:
        return self._tentative is not None and bool(self._tentative.logged)

    @property
    def outcome(self) -> HookOutcome:
        if (tentative := self._tentative) is None:
            return HookOutcome()
        notes = [(name, float(value)) for name, value in tentative.logged]
        return HookOutcome(tentative.failed, notes, self._inbox.has_media)

    def settle(self, outcomes: Sequence[HookOutcome] = ()) -> None:
        """With every worker's `outcome`; or without any, after a vote in which none had failed."""
        tentative, self._tentative = self._tentative, None
        if tentative is None:
            return
        if any(outcome.failed for outcome in outcomes):
            self._take_back(tentative)
            return
        with self._state.changing():
            if tentative.duty in _SPLITS:
                self._complete_row(_SPLITS[tentative.duty], outcomes)
            else:
                self._ranks_differ |= any(each.notes != outcomes[0].notes for each in outcomes)
                if values := self._means(outcomes):
                    for name, value in values.items():  # Steps weigh alike.
                        self._state.tally.aggregator.add_number(name, value, 1.0)
                    step = self._state.position.step
                    self._outbox.record_values(StepValues(step, True, time.time(), values))
            self._state.agenda.mark_done(tentative.duty)

    def abandon(self) -> None:
        """No word will come from the others. A step's hook that has returned stands."""
        if (tentative := self._tentative) is not None:
            failed = tentative.failed or tentative.duty in _SPLITS
            tally, unread = self._state.tally, defaultdict(list)
            for name, value in () if failed else tentative.logged:
                if isinstance(value, DeferredScalar):
                    unread[tally.redacted_name(name)].append(value)
            for name, values in unread.items():
                tally.aggregator.add_deferred(name, values)
            self.settle(
                [
                    HookOutcome(failed, each.notes)
                    for each in tentative.everyones or [_on_host(tentative)]
                ]
            )

    @cached_property
    def _listeners(self) -> dict[PendingAction, list[Callback]]:
        """For each hook, the callbacks that have one of their own."""
        return {
            hook: [
                callback
                for callback in self._config.callbacks
                if getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)
            ]
            for hook in (PendingAction.STEP_HOOK, *_SPLITS)
        }

    def _call(self, tentative: _Tentative) -> None:
        state, context, hook = self._state, self._context, tentative.duty
        in_step = hook is PendingAction.STEP_HOOK
        # Also without callbacks: the loop's own code draws from this seed.
        reseed(
            self._config.seed, "callbacks" if in_step else hook, context.step, device=context.device
        )
        if self._listeners[hook]:
            tentative.undo = HookRollback(
                state.hook_watcher,
                state.optimization.optimizers,
                self._listeners[hook],
                state.worker_state,
                thorough=not in_step,
            )
        self._inbox.take_logged()  # Such as a left-out piece's.
        thawing = state.thawing.watching() if self._listeners[hook] else contextlib.nullcontext()
        with self._faults.confirming(), thawing, state.sharding.lent():
            for callback in self._config.callbacks:
                getattr(callback, hook)(context)
        tentative.logged = self._inbox.take_logged()
        for name, _ in tentative.logged:
            state.tally.register_name(name)

    def _take_back(self, tentative: _Tentative) -> None:
        if tentative.undo is not None:
            whole, self._state.whole = self._state.whole, False
            with self._faults.held("in load_state_dict"):
                self._state.whole = tentative.undo.apply() and whole

    def _means(self, outcomes: Sequence[HookOutcome]) -> dict[str, float]:
        values = defaultdict(list)
        for name, value in (note for outcome in outcomes for note in outcome.notes):
            values[self._state.tally.redacted_name(name)].append(value)
        return {name: statistics.mean(found) for name, found in values.items()}

    def _complete_row(self, split: str, outcomes: Sequence[HookOutcome]) -> None:
        state, plan = self._state, self._config
        if values := self._means(outcomes):
            state.history.write(state.position, {f"{split}/{k}": v for k, v in values.items()})
        if state.history.ends_best:
            state.agenda.add(PendingAction.SAVE)
        if split == "valid":
            numbers = any(name.startswith("valid/") for name in state.history.names)
            measured = numbers or any(outcome.has_media for outcome in outcomes)
            with self._faults.held("in validation"):
                state.effects.note_validation(
                    measured, bool(self._listeners[PendingAction.VALIDATION_HOOK])
                )
        watched = dict(plan.watched)
        if state.optimization.has_plateaus:
            watched.setdefault(plan.monitor.metric, "monitor, for ReduceLROnPlateau,")
        for metric, setting in watched.items():
            validated = metric.startswith("valid/") and state.agenda.intervals.validate is not None
            if metric not in state.history.names and validated == (split == "valid"):
                self._faults.hold(unknown_metric_error(setting, metric, state.history.names))
