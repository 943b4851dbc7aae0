"""Defines the numbers that travel in the step status besides the loss and the flags."""

from __future__ import annotations

from typing import NamedTuple

from raytrainer.distributed.batch_norm.running_stats import RunningUpdate
from raytrainer.distributed.step_status import merge_optional
from raytrainer.metrics.report import MetricReport
from raytrainer.state.collection import Record
from raytrainer.state.phases import LoggedSums
from raytrainer.train.callbacks import HookOutcome


class StepReport(NamedTuple):
    """Holds what one rank, or several consecutive ones, have logged and measured in a step.

    Attributes:
        hook: What the previous step's `on_step_end` call has logged.
        logged: The sums of the numbers that the step function has logged.
        metrics: What the step adds to the epoch's metrics.
        batch_norm: The change to BatchNorm's running statistics, if each rank runs whole batches.
        tokens: The total of `Output.tokens`, or None if no microbatch has given any.
        collected: What the step function has passed to `Context.collect`.
    """

    hook: HookOutcome | None = None
    logged: LoggedSums | None = None
    metrics: MetricReport | None = None
    batch_norm: RunningUpdate | None = None
    tokens: float | None = None
    collected: tuple[Record, ...] = ()

    def without_step(self) -> StepReport:
        """Return the report without the step function's numbers, which a peer reports too."""
        return StepReport(self.hook)

    def merge(self, higher: StepReport) -> StepReport:
        """Return the report of this one's ranks together with the next higher ones."""
        logged = dict(self.logged or {})
        for name, (total, weight) in (higher.logged or {}).items():
            before = logged.get(name, (0.0, 0.0))
            logged[name] = before[0] + total, before[1] + weight
        return StepReport(
            merge_optional(self.hook, higher.hook),
            logged,
            merge_optional(self.metrics, higher.metrics),
            merge_optional(self.batch_norm, higher.batch_norm),
            higher.tokens if self.tokens is None else self.tokens + (higher.tokens or 0),
            self.collected + higher.collected,
        )
