"""Tracks the phases of the step in progress, and the counts that their schedulers follow.

A phase is one of several optimizer updates in a step. A learner without phases has a single unnamed
one. Between two phases the state can be sent to another worker, but it is never saved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrainer.control.early_stopping import Row
from raytrainer.control.pending_actions import PendingAction, PendingActions
from raytrainer.learner import Phase
from raytrainer.metrics.accumulator import NO_MEAN, Mean, add_to_mean
from raytrainer.optim import lr_scheduler
from raytrainer.optim.container import OptimizerContainer, SchedulerProgress
from raytrainer.optim.scheduler_dry_run import epoch_schedule_warning
from raytrainer.optim.update_guards import GuardChain
from raytrainer.progress import Progress

LoggedSums = dict[str, tuple[float, float]]  # Each name maps to a weighted sum and its weight.


class PhaseResult(NamedTuple):
    """Holds one optimizer update's loss, norm and rate over all ranks. It is stored as a tuple."""

    phase: int = 0
    applied: bool = False
    loss_sum: float = math.nan  # The loss times the loss weight.
    loss_weight: float = 0.0
    norm: float = math.nan
    lr: float = math.nan
    samples: int = 0

    @property
    def loss(self) -> float:
        """Return the phase's mean loss, or NaN if its loss weight is zero."""
        return self.loss_sum / self.loss_weight if self.loss_weight else math.nan


class PhaseStates:
    """Tracks a step's phases (optimizer updates): which are done, and their guards and losses.

    The first phase's guards are saved as a part of their own, as in a run without phases.
    """

    def __init__(
        self, phases: Sequence[Phase], progress: Progress, make_guards: Callable[[str], GuardChain]
    ) -> None:
        self.definitions, self._progress = phases, progress
        self.guards = [make_guards(phase.name) for phase in phases]
        self._named = [(index, phase.name) for index, phase in enumerate(phases) if phase.name]
        # These and `_logged` belong to the step in progress.
        self.completed: list[PhaseResult] = []
        self._logged: LoggedSums = {}
        self._updates: dict[str, int] = {}
        self._not_applied: list[str] = []  # The phases that the last step did not apply.
        self._losses: dict[str, Mean] = {}  # The epoch's mean loss, by phase.

    def next_due(self, after: int | None = None) -> int | None:
        """Return the next phase that is due in this step, or None if there is none.

        The search starts behind the phase `after`, or else behind the last completed one.
        """
        if after is None:
            after = self.completed[-1].phase if self.completed else -1
        for index in range(after + 1, len(self.definitions)):
            if not (self._progress.step + 1) % self.definitions[index].every:
                return index
        return None

    def update_count(self, index: int) -> int:
        """Return how many updates a phase has applied in completed steps."""
        phase = self.definitions[index]
        return self._updates.get(phase.name, self._progress.updates // phase.every)

    def was_applied(self, index: int) -> bool:
        """Return whether a phase's update was applied in the last step."""
        return self.definitions[index].name not in self._not_applied

    def record_phase(self, result: PhaseResult, logged: Sequence[LoggedSums]) -> None:
        """Record a completed phase, and the values that the ranks logged in it."""
        self.completed.append(result)
        for name, (total, weight) in (pair for sums in logged for pair in sums.items()):
            before = self._logged.get(name, (0.0, 0.0))
            self._logged[name] = before[0] + total, before[1] + weight

    def end_step(self) -> dict[str, float]:
        """Close the step, and return its values to log. Call this before the progress advances."""
        done, logged, self.completed, self._logged = self.completed, self._logged, [], {}
        values = {name: total / weight for name, (total, weight) in logged.items()}
        self._not_applied = []
        for index, name in self._named:
            result = next((entry for entry in done if entry.phase == index), PhaseResult())
            self._updates[name] = self.update_count(index) + result.applied
            if result.loss_weight:
                values[f"{name}/loss"] = result.loss
            if result.applied:
                self._losses[name] = add_to_mean(
                    self._losses.get(name, NO_MEAN), result.loss_sum, result.loss_weight
                )
            else:
                self._not_applied.append(name)
        return values

    def mean_losses(self) -> dict[str, float]:
        """Return each named phase's mean loss over the epoch so far."""
        losses = ((name, self._losses[name]) for _, name in self._named if name in self._losses)
        return {f"train/{name}/loss": float(total / weight) for name, (total, weight) in losses}

    def restart_epoch(self) -> None:
        """Reset each named optimizer phase's mean loss for a new epoch."""
        self._losses = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of all phases, without the first phase's guards."""
        return {
            "done": list(map(tuple, self.completed)),
            "logged": self._logged,
            "updates": self._updates,
            "passed_over": self._not_applied,
            "losses": self._losses,
            "guards": {name: self.guards[n].state_dict() for n, name in self._named if n},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the state of all phases, without the first phase's guards."""
        self.completed = [PhaseResult(*entry) for entry in state["done"]]
        self._logged = dict(state["logged"])
        self._updates = dict(state["updates"])
        self._not_applied = list(state["passed_over"])
        self._losses = dict(state["losses"])
        for index, name in self._named[1:]:
            self.guards[index].load_state_dict(state["guards"].get(name, {}))


@dataclass(kw_only=True)
class ScheduleClock:
    """Derives the run's length, and how often each phase's schedulers step, from its progress."""

    progress: Progress
    pending_actions: PendingActions
    phases: PhaseStates
    history: Sequence[Row]
    context: lr_scheduler.SchedulerContext
    by_epoch: bool  # The schedulers step once in an epoch, and not once in a step.
    epoch_steps: int | None  # None if the data does not tell its length.

    @property
    def total_steps(self) -> int | None:
        """Return the run's number of steps, if the data or the last epoch tells it."""
        epoch_steps = self.epoch_steps or self.progress.learnt_steps
        return self.progress.total_steps(self.pending_actions.intervals, epoch_steps)

    def scheduler_progress(self, phase: int) -> SchedulerProgress:
        """Return how far the phase's schedulers should have come, and whether a step is pending."""
        progress, intervals, phases = self.progress, self.pending_actions.intervals, self.phases
        pending = self.pending_actions.is_pending(PendingAction.SCHEDULE)
        if self.by_epoch:
            total = progress.total_epochs(intervals, self.epoch_steps)
            return SchedulerProgress(total, max(progress.epoch - pending, 0), pending)
        pending = pending and phases.was_applied(phase)
        total = progress.total_steps(intervals, self.epoch_steps)
        total = total and max(total // phases.definitions[phase].every, 1)
        return SchedulerProgress(total, max(phases.update_count(phase) - pending, 0), pending)

    def rewind_context(self, phase: int) -> AbstractContextManager[lr_scheduler.SetSchedulerCount]:
        """Return a context manager whose function rewinds `context()` to a past scheduler step."""
        _, done, pending = self.scheduler_progress(phase)
        every = None if self.by_epoch else self.phases.definitions[phase].every
        return lr_scheduler.rewind_context(
            self.context, self.progress, self.history, every, done + pending
        )

    def check_units(self, optimizers: OptimizerContainer, warn: Callable[[str], None]) -> None:
        """Before the first step, warn of per-step schedules that look meant for epochs."""
        intervals = self.pending_actions.intervals
        if self.progress.step or intervals.schedule != "step":
            return
        epochs = self.progress.total_epochs(intervals, self.epoch_steps)
        for phase, scheduler, optimizer in optimizers.counting_schedulers():
            steps = self.scheduler_progress(phase).total
            if text := epoch_schedule_warning(scheduler, optimizer, steps, epochs):
                warn(text)
