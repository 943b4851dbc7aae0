"""Writes the history's rows, and does what follows from each.

Each method ends its collectives before it changes anything, so that a lost worker never leaves
half of a change behind.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from raytrainer.control.every import falls_on
from raytrainer.control.monitor import Row, unknown_metric
from raytrainer.data.seeding import reseed
from raytrainer.engine.evaluation import merged
from raytrainer.engine.replica import Replica
from raytrainer.metrics import events as ev

Notes = list[tuple[str, float]]


class Journal:
    def __init__(self, replica: Replica) -> None:
        self._replica, self._site, self._history = replica, replica.site, replica.history
        self._train: tuple[int, Row] = (-1, {})
        self._checks: set[str] = set()  # The splits whose metric names can now be checked.
        self.notes: Notes = []  # What this worker's callbacks have logged for the last row.
        self.unjudged = bool(self._history)
        self.unreported = False
        self.wants_save = False
        self._site.outbox.announce(ev.HistoryChanged(start=0, rows=tuple(map(dict, self._history))))

    def start_training(self) -> None:
        replica, at = self._replica, self._replica.position
        event = ev.SplitStarted(
            split="train",
            epoch=at.epoch + 1,
            step=at.step,
            done=at.epoch_steps,
            total=replica.epoch_steps or at.learnt_steps,
            run_total=replica.run_total,
        )
        self._site.outbox.announce(event)

    def end_training(self) -> None:
        self._announce_end("train", self._train_values())

    def add_validation(self, values: Row, regular: bool) -> None:
        """A validation that is not `regular` only happens because the run completes here."""
        at, monitor = self._replica.position, self._site.plan.monitor
        row = self._write(self._train_values() | values)
        at.validated, self.unreported = at.step, True
        self._announce_end("valid", values)
        if regular and monitor.metric in row:
            for scheduler in self._replica.optimization.plateaus:
                scheduler.step(row[monitor.metric])
        self._call_back("on_validation_end", "valid")

    def add_last_row(self) -> None:
        """For a run without validation that completes within an epoch."""
        at = self._replica.position
        if not self._history or self._history[-1]["step"] != at.step:
            self._write(self._train_values())

    def end_epoch(self) -> None:
        site, replica, at = self._site, self._replica, self._replica.position
        row = self._write(self._train_values())
        if site.learner.schedule_every == "epoch":
            replica.optimization.schedule()
        if "valid" not in site.feeds and site.plan.monitor.metric in row:
            for scheduler in replica.optimization.plateaus:
                scheduler.step(row[site.plan.monitor.metric])
        at.epoch, at.learnt_steps = at.epoch + 1, at.epoch_steps
        at.restart_epoch()
        replica.stream = None
        replica.tally.load()
        checkpoints = site.plan.checkpoints
        self.wants_save |= checkpoints is not None and falls_on(at.epoch, checkpoints.every.epochs)
        site.outbox.announce(ev.EpochEnded(epoch=at.epoch, step=at.step, metrics=dict(row)))
        self._call_back("on_epoch_end", "train")

    def absorb(self, notes: Sequence[Notes]) -> None:
        """At a meeting: add what all callbacks logged, after which the last row is final."""
        values = defaultdict(list)
        for name, value in (note for own in notes for note in own):
            values[name].append(value)
        if values:
            self._write({name: sum(found) / len(found) for name, found in values.items()})
        if not self._checks:
            return
        plan, last = self._site.plan, len(self._history) - 1
        self.wants_save |= any(best.best(self._history) == [last] for best in plan.bests)
        watched = dict(plan.watched)
        if self._replica.optimization.plateaus:
            watched.setdefault(plan.monitor.metric, "monitor, for ReduceLROnPlateau,")
        names = {name for row in self._history for name in row}
        for metric, setting in watched.items():
            validated = metric.startswith("valid/") and "valid" in self._site.feeds
            if metric not in names and ("valid" if validated else "train") in self._checks:
                self._site.context._fail(unknown_metric(setting, metric, names))
        self._checks.clear()

    def _train_values(self) -> Row:
        """The train metrics of the epoch so far."""
        at = self._replica.position
        if self._train[0] != at.step:
            values: Row = merged(self._site, self._replica.tally, "train")
            if at.partial and values:
                values["partial"] = sorted(values)
            loss = {"train/loss": float(at.loss[0] / at.loss[1])} if at.loss[1] else {}
            self._train = at.step, loss | values
        return self._train[1]

    def _write(self, values: Row) -> Row:
        at = self._replica.position
        if not self._history or self._history[-1]["step"] != at.step:
            self._history.append({"epoch": at.last_epoch, "step": at.step})
            self.unreported |= "valid" not in self._site.feeds
        row = self._history[-1]
        self.unjudged |= not values.keys() <= row.keys()
        row.update(values)
        at.progress += 1
        self._site.outbox.announce(
            ev.HistoryChanged(start=len(self._history) - 1, rows=(dict(row),))
        )
        return row

    def _announce_end(self, split: str, values: Row) -> None:
        at = self._replica.position
        event = ev.SplitEnded(split=split, epoch=at.last_epoch, step=at.step, metrics=dict(values))
        self._site.outbox.announce(event)

    def _call_back(self, hook: str, split: str) -> None:
        site, at = self._site, self._replica.position
        site.context.epoch, site.context.step = at.last_epoch, at.step
        site.context._take_logged()
        reseed(site.plan.seed, hook, at.step, device=site.device)
        site.pulse.enter("computing")
        self._replica.call_back(hook)
        self.notes += [(f"{split}/{k}", float(v)) for k, v in site.context._take_logged()]
        self._checks.add(split)
