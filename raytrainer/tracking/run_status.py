"""A run as it stands now: the sum of its events. Every display draws from this."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from raytrainer.text import plural
from raytrainer.tracking import events as ev

PHASES = ("loading", "computing", "waiting")
_RECENT = 50
_RECENT_LOSSES = 20
_RATE_SECONDS = 10.0
_STRAGGLING = 0.2  # How much more of their time the others must wait than the straggler does.
_STARVING = 0.4


@dataclass
class RunStatus:
    name: str = ""
    status: str = "starting"
    reason: str = ""
    about: dict[str, Any] = field(default_factory=dict)  # The fields of `RunStarted`.
    began: float = 0.0  # When this call of `fit` began to train, and when it was last heard of.
    heard: float = 0.0
    world_size: int = 0
    step: int = 0
    run_total: int | None = None
    epoch: int = 0
    split: str = "train"
    done: int = 0
    total: int | None = None
    last: dict[str, Any] = field(default_factory=dict)  # The newest `Step`.
    losses: list[float] = field(default_factory=list)  # Of the last steps, like the next.
    weights: list[float] = field(default_factory=list)
    marks: list[tuple[float, int]] = field(default_factory=list)  # Recent (time, step).
    checkpoint: dict[str, Any] = field(default_factory=dict)
    workers: dict[str, dict[str, Any]] = field(default_factory=dict)
    notices: list[tuple[float, str, str]] = field(default_factory=list)  # (time, kind, text)
    texts: list[dict[str, Any]] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # By topic.
    suspect: str = ""  # See `Suspected`.
    traceback: str = ""  # Of the last call that failed.

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        return cls(**{f.name: data[f.name] for f in fields(cls) if f.name in data})

    def apply(self, event: ev.Event) -> None:
        self.heard = time.time()
        if isinstance(event, ev.FailureHint | ev.StepsDone | ev.SplitEnded | ev.RunStarted):
            self.suspect = getattr(event, "text", "")
        match event:
            case ev.RunStarted():
                self.began, self.split, self.done, self.total = self.heard, "train", 0, None
                self.name, self.status, self.reason = event.name, "running", ""
                self.about, self.step, self.marks = asdict(event), event.step, []
                self.traceback = ""
                self._resize(event.workers)
            case ev.SplitStarted():
                self.split, self.epoch, self.step = event.split, event.epoch, event.step
                self.done, self.total, self.run_total = event.done, event.total, event.run_total
            case ev.StepsDone():
                self._advance(event.steps)
            case ev.BatchesDone():
                self.done = event.done
            case ev.SplitEnded():
                self.done = self.total = self.total or self.done
            case ev.CheckpointSaved():
                self.checkpoint = asdict(event)
                # Frequent saves must not push a recovery or a warning out of sight.
                if self.notices and self.notices[-1][1] == "SAVE":
                    self.notices = self.notices[:-1]
                self.notice("SAVE", f"Saved a checkpoint at step {event.step:,}")
            case ev.WorkersChanged():
                self._resize(event.workers)
                self.notice("RECOVERY", describe_change(event))
            case ev.WorkerReport():
                self._report(event)
            case ev.TextLogged():
                self.texts = [
                    *self.texts[1 - _RECENT :],
                    {**asdict(event), "text": event.text[:2000]},
                ]
            case ev.LogLine(level="WARNING" | "ERROR" | "CRITICAL" | "NOTE"):
                self.notice(event.level, event.text)
                if event.topic is not None:
                    self.warnings = {**self.warnings, event.topic: event.text}
            case ev.LogLine(level="TRACEBACK"):
                self.traceback = event.text
            case ev.RunEnded():
                self.status, self.reason = event.status, event.reason

    @property
    def rate(self) -> float | None:
        """Steps per second of late, pauses included."""
        if len(self.marks) < 2:
            return None
        (then, first), (now, last) = self.marks[0], self.marks[-1]
        return (last - first) / (now - then) if now > then and last > first else None

    @property
    def recent_loss(self) -> float | None:
        """The mean over the last few steps, which is calm enough to read."""
        return sum(self.losses) / len(self.losses) if self.losses else None

    @property
    def eta(self) -> float | None:
        if self.status != "running" or not self.rate or self.run_total is None:
            return None
        return max(self.run_total - self.step, 0) / self.rate

    def fractions(self, rank: str) -> dict[str, float]:
        """The share of a worker's time that each phase took, with recent time counting most."""
        seconds = self.workers[rank]["seconds"]
        whole = sum(seconds.values()) or 1.0
        return {phase: seconds.get(phase, 0.0) / whole for phase in PHASES}

    def straggler(self) -> tuple[str, float] | None:
        """The rank that the others wait for, if any, and the share of their time that costs."""
        waiting = {rank: self.fractions(rank)["waiting"] for rank in self._measured()}
        if len(waiting) < 2:
            return None
        slowest = min(waiting, key=waiting.__getitem__)
        others = (sum(waiting.values()) - waiting[slowest]) / (len(waiting) - 1)
        return (slowest, others) if others - waiting[slowest] > _STRAGGLING else None

    def diagnosis(self) -> list[str]:
        """What holds the run back, if anything does."""
        found = []
        if straggler := self.straggler():
            rank, share = straggler
            found.append(
                f"Worker {rank} is the straggler: the others wait {share:.0%} of the time."
            )
        loading = max((self.fractions(rank)["loading"] for rank in self._measured()), default=0.0)
        if loading > _STARVING:
            found.append(
                f"Starved of data: loading takes {loading:.0%} of the time. Try more num_workers."
            )
        return found

    def notice(self, kind: str, text: str) -> None:
        """`kind` is "SAVE", "RECOVERY" or the level of a `Logged`."""
        text = text[:500]
        # Workers say the same thing at the same moment; a second recovery is news.
        if kind == "RECOVERY" or all(text != seen for *_, seen in self.notices[-3:]):
            self.notices = [*self.notices[1 - _RECENT :], (time.time(), kind, text)]

    def _measured(self) -> list[str]:
        """The ranks that have worked long enough to be judged."""
        return [rank for rank, w in self.workers.items() if sum(w["seconds"].values()) > 1]

    def _advance(self, steps: tuple[ev.StepRecord, ...]) -> None:
        last = steps[-1]
        if self.split == "train":
            self.done += max(last.step - self.step, 0)
        self.step, self.last = max(last.step, self.step), last._asdict()
        finite = (step.loss for step in steps[-_RECENT_LOSSES:] if math.isfinite(step.loss))
        self.losses = [*self.losses, *finite][-_RECENT_LOSSES:]
        weights = (step.weight for step in steps[-_RECENT_LOSSES:] if math.isfinite(step.weight))
        self.weights = [*self.weights, *weights][-_RECENT_LOSSES:]
        self.marks = [*(self.marks or [(steps[0].time, steps[0].step)]), (last.time, last.step)]
        while len(self.marks) > 2 and last.time - self.marks[1][0] > _RATE_SECONDS:
            del self.marks[0]

    def _report(self, report: ev.WorkerReport) -> None:
        before = self.workers.get(str(report.rank), {}).get("seconds", {})
        fade = 0.5 ** (sum(report.seconds.values()) / 30)
        seconds = {p: before.get(p, 0.0) * fade + report.seconds.get(p, 0.0) for p in PHASES}
        self.workers[str(report.rank)] = {**vars(report), "seconds": seconds}

    def _resize(self, workers: int) -> None:
        self.world_size, self.workers = workers, {}


def weight_per_second(step: Mapping[str, Any]) -> float | None:
    """Only where the weight counts something other than samples."""
    weight, samples = step.get("weight"), step.get("samples")
    if weight and samples and math.isfinite(weight) and weight != samples:
        return float(step["samples_per_second"] * weight / samples)
    return None


def describe_change(change: ev.WorkersChanged) -> str:
    return f"{change.reason}; going on with {plural(change.workers, 'worker')}"
