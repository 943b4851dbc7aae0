"""How far the step in progress has come, and what each phase keeps over the run.

A learner without phases has one, without a name. Between two phases the state can be handed to
another worker, but it is never saved.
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
from raytrainer.optim.scheduler_dry_run import why_meant_for_epochs
from raytrainer.progress import Progress
from raytrainer.state.guards import GuardChain

Sums = dict[str, tuple[float, float]]  # By a logged name: its weighted sum, and that weight.


class PhaseResult(NamedTuple):
    """One phase of one step, over all workers."""

    phase: int = 0
    applied: bool = False
    total: float = math.nan  # The loss times the weight.
    weight: float = 0.0
    norm: float = math.nan
    lr: float = math.nan
    samples: int = 0

    @property
    def loss(self) -> float:
        return self.total / self.weight if self.weight else math.nan


class PhaseStates:
    """The first one's guards are a part of their own, as in a run without phases."""

    def __init__(
        self, each: Sequence[Phase], at: Progress, guards: Callable[[str], GuardChain]
    ) -> None:
        self.each, self._at = each, at
        self.guards = [guards(phase.name) for phase in each]
        self._named = [(number, phase.name) for number, phase in enumerate(each) if phase.name]
        self.done: list[PhaseResult] = []  # In the step in progress, like the next.
        self._logged: Sums = {}
        self._updates: dict[str, int] = {}
        self._passed_over: list[str] = []  # By the last step.
        self._losses: dict[str, Mean] = {}  # In the epoch.

    def next(self, after: int | None = None) -> int | None:
        """The phase that is due after that one, or else after those that are done."""
        if after is None:
            after = self.done[-1].phase if self.done else -1
        for number in range(after + 1, len(self.each)):
            if not (self._at.step + 1) % self.each[number].every:
                return number
        return None

    def updates(self, number: int) -> int:
        """In the steps that are whole."""
        phase = self.each[number]
        return self._updates.get(phase.name, self._at.updates // phase.every)

    def was_applied(self, number: int) -> bool:
        """In the last step."""
        return self.each[number].name not in self._passed_over

    def add(self, done: PhaseResult, logged: Sequence[Sums]) -> None:
        self.done.append(done)
        for name, (total, weight) in (pair for sums in logged for pair in sums.items()):
            before = self._logged.get(name, (0.0, 0.0))
            self._logged[name] = before[0] + total, before[1] + weight

    def end_step(self) -> dict[str, float]:
        """Before the position moves. Returns the step's values for the curves."""
        done, logged, self.done, self._logged = self.done, self._logged, [], {}
        values = {name: total / weight for name, (total, weight) in logged.items()}
        self._passed_over = []
        for number, name in self._named:
            own = next((each for each in done if each.phase == number), PhaseResult())
            self._updates[name] = self.updates(number) + own.applied
            if own.weight:
                values[f"{name}/loss"] = own.loss
            if own.applied:
                self._losses[name] = add_to_mean(
                    self._losses.get(name, NO_MEAN), own.total, own.weight
                )
            else:
                self._passed_over.append(name)
        return values

    def mean_losses(self) -> dict[str, float]:
        """Of the epoch so far."""
        found = ((name, self._losses[name]) for _, name in self._named if name in self._losses)
        return {f"train/{name}/loss": float(total / weight) for name, (total, weight) in found}

    def restart_epoch(self) -> None:
        self._losses = {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "done": list(map(tuple, self.done)),
            "logged": self._logged,
            "updates": self._updates,
            "passed_over": self._passed_over,
            "losses": self._losses,
            "guards": {name: self.guards[n].state_dict() for n, name in self._named if n},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.done = [PhaseResult(*each) for each in state["done"]]
        self._logged = dict(state["logged"])
        self._updates = dict(state["updates"])
        self._passed_over = list(state["passed_over"])
        self._losses = dict(state["losses"])
        for number, name in self._named[1:]:
            self.guards[number].load_state_dict(state["guards"].get(name, {}))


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
        total = total and max(total // phases.each[phase].every, 1)
        return SchedulerProgress(total, max(phases.updates(phase) - pending, 0), pending)

    def rewound(self, phase: int) -> AbstractContextManager[lr_scheduler.GoTo]:
        """Yield a function that sets the context back to an earlier step of the schedulers."""
        _, done, pending = self.scheduler_progress(phase)
        every = None if self.by_epoch else self.phases.each[phase].every
        return lr_scheduler.rewound(
            self.context, self.progress, self.history, every, done + pending
        )

    def check_units(self, optimizers: OptimizerContainer, warn: Callable[[str], None]) -> None:
        """Before the first step, warn of per-step schedules that look meant for epochs."""
        intervals = self.pending_actions.intervals
        if self.progress.step or intervals.schedule != "step":
            return
        epochs = self.progress.total_epochs(intervals, self.epoch_steps)
        for phase, scheduler, optimizer in optimizers.scheduled():
            steps = self.scheduler_progress(phase).total
            if text := why_meant_for_epochs(scheduler, optimizer, steps, epochs):
                warn(text)
