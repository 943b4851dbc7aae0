"""Defines the settings for when checkpoints are saved and which ones are kept."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from raytrainer.checkpoint.store import StoredCheckpoint
from raytrainer.control.early_stopping import MODES, Monitor, choose_mode
from raytrainer.control.pending_actions import Every
from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

KeepRule = Callable[[list[StoredCheckpoint]], Iterable[StoredCheckpoint]]


@check_argument_names
@dataclass(frozen=True)
class KeepLast:
    """Keeps the `n` newest checkpoints. It is a rule for `Checkpoints(keep=...)`.

    Attributes:
        n: The number of checkpoints to keep.
    """

    n: int = 1

    def __post_init__(self) -> None:
        validation.check_integer("KeepLast.n", self.n)

    def __call__(self, checkpoints: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
        """Return the `n` newest of the checkpoints, which are given oldest first."""
        return checkpoints[-self.n :]


@check_argument_names
@dataclass(frozen=True)
class KeepBest:
    """Keeps the `n` best checkpoints by a metric. It is a rule for `Checkpoints(keep=...)`.

    The earlier checkpoint wins a tie.

    Attributes:
        metric: The metric's name, such as `"valid/loss"`. The default is the trainer's `monitor`.
        mode: `"min"` or `"max"`. The default is the monitor's, or is inferred for another metric.
        n: The number of checkpoints to keep.
    """

    metric: str | None = None
    mode: str | None = None
    n: int = 1

    def __post_init__(self) -> None:
        validation.check_instance(
            "KeepBest.metric", self.metric, (str, type(None)), "a metric's name"
        )
        validation.check_choice("KeepBest.mode", self.mode, MODES)
        validation.check_integer("KeepBest.n", self.n)

    @property
    def _monitor(self) -> Monitor:
        """Return the metric and the direction to rank by, with defaults filled in."""
        metric = self.metric or "valid/loss"
        return Monitor(metric, self.mode or choose_mode(metric, {}))

    def __call__(self, checkpoints: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
        """Return the `n` best of the checkpoints, judged by their `metrics`."""
        best = self._monitor.best([checkpoint.metrics for checkpoint in checkpoints], self.n)
        return [checkpoints[index] for index in best]


@check_argument_names
@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """Configures when checkpoints are saved, what they hold and which ones are kept.

    Attributes:
        every: The interval between saves. A run also saves at each new best and at every stop.
        keep: Rules such as `KeepLast` and `KeepBest`. A rule is a function that takes the
            checkpoints, oldest first, and returns those to keep. A checkpoint stays if any rule
            returns it, and the newest always stays.
        weights: `"all"`, or `"trainable"` to leave out the parameters that were never trained.
    """

    every: Every = Every(epochs=1, seconds=600)  # noqa: RUF009 - it is frozen.
    keep: Sequence[KeepRule] = (KeepLast(2), KeepBest())
    weights: str = "all"

    def __post_init__(self) -> None:
        validation.check_instance("Checkpoints.every", self.every, Every, "an Every")
        if callable(self.keep):
            object.__setattr__(self, "keep", (self.keep,))
        wanted = "a tuple of rules, such as rt.KeepLast(2) and rt.KeepBest()"
        validation.check_instance("Checkpoints.keep", self.keep, (list, tuple), wanted)
        for rule in self.keep:
            if not validation.is_function(rule):
                validation.refuse("Checkpoints.keep", rule, f"use {wanted}")
            validation.check_callable("Checkpoints.keep", rule, "checkpoints")
        validation.check_choice("Checkpoints.weights", self.weights, ("all", "trainable"))


def folders_to_keep(rules: Sequence[KeepRule], checkpoints: list[StoredCheckpoint]) -> set[str]:
    """Return the folder names of the checkpoints that pruning must keep.

    These are the newest checkpoint, and each one that a rule such as `KeepLast` selects.
    """
    kept = checkpoints[-1:]
    for rule in rules:
        selected = rule(list(checkpoints))
        selected = list(selected) if isinstance(selected, Iterable) else [selected]
        if not all(isinstance(checkpoint, StoredCheckpoint) for checkpoint in selected):
            validation.refuse(
                "Checkpoints.keep", rule, "return some of the checkpoints it is given"
            )
        kept += selected
    return {checkpoint._files.name for checkpoint in kept}
