"""Where all workers, at the same step, get one verdict from the coordinator.

They pool their requests and worker 0 asks for all. So a meeting is one actor call at any size,
and no restart of the coordinator can give two workers different answers.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from raytrainer.control.coordinator import Request, Stop, Verdict
from raytrainer.control.every import Every
from raytrainer.control.monitor import judged
from raytrainer.engine.failure import FailedError, GroupBrokenError
from raytrainer.engine.journal import Journal
from raytrainer.engine.replica import Replica
from raytrainer.engine.saving import Saver
from raytrainer.engine.site import Site
from raytrainer.metrics.events import Paused


class RegroupError(BaseException):
    """The verdict is to form a new group. This unwinds the loop, on every worker."""


class _Timer:
    def __init__(self, every: Every | None) -> None:
        self._seconds = every.seconds if every else None
        self.restart()

    def restart(self) -> None:
        self._began = time.monotonic()

    @property
    def due(self) -> bool:
        return self._seconds is not None and time.monotonic() - self._began >= self._seconds


class Meetings:
    def __init__(self, replica: Replica, saver: Saver, journal: Journal) -> None:
        self._replica, self._site = replica, replica.site
        self._saver, self._journal = saver, journal
        plan = replica.site.plan
        self._save_timer = _Timer(plan.checkpoints.every if plan.checkpoints else None)
        self._valid_timer = _Timer(plan.validate_every if "valid" in self._site.feeds else None)
        self.stop: Stop | None = None
        self.save_asked = False
        self.validation_asked = False

    def wanted(self) -> bool:
        """Whether this worker should call a meeting in its next vote."""
        site = self._site
        if site.group.rank != 0:
            return site.link.leaving or site.link.meet
        if site.outbox.full:  # The recorder is away, and no step may go unrecorded.
            left = site.pulse.enter("waiting")
            site.outbox.flush()
            site.pulse.enter(left)
        timed = self._save_timer.due or self._valid_timer.due
        return timed or site.link.meet or site.link.leaving or self._saver.error is not None

    def meet(self, paused_at: int | None = None, *, timed: bool = False) -> bool:
        """Every worker calls this at the same point. Returns whether a timer has come due."""
        site, journal = self._site, self._journal
        first = site.group.rank == 0
        own = Request(
            stop=site.context._stop,
            save=timed and first and self._save_timer.due,
            validate=timed and first and self._valid_timer.due,
            leaving=site.link.leaving,
            paused_at=paused_at,
        )
        notes, journal.notes = journal.notes, []
        requests, all_notes = zip(*site.group.gather((own, notes)), strict=True)
        journal.absorb(all_notes)
        self.settle_failures()
        judge, journal.unjudged = journal.unjudged, False
        verdict = site.on_first(lambda: self._ask(requests, judge))
        self.stop = verdict.stop
        if verdict.regroup:
            self._replica.agree()
            raise RegroupError
        if verdict.save:
            self.save_asked = True
            self._save_timer.restart()
        if verdict.validate:
            self.validation_asked = True
            self._valid_timer.restart()
        return verdict.save or verdict.validate

    def settle_failures(self) -> None:
        """If any worker has failed: save the last finished step, and raise on all."""
        site = self._site
        if self._saver.error is not None:
            site.context._fail(self._saver.error)
        failures = [failure for failure in site.group.gather(site.context._failure) if failure]
        if not failures:
            return
        failed = FailedError(failures)
        if failed.failure.echo:
            raise GroupBrokenError(failed.failure.summary)
        try:
            self.save()
            self._saver.wait()
            site.group.gather(None)  # The driver ends all workers as soon as one reports.
        except (Exception, GroupBrokenError) as error:
            site.outbox.log("WARNING", f"Could not save after the failure: {error}")
        raise failed

    def save(self) -> None:
        if self._saver.saved != self._replica.position.progress and self._site.plan.checkpoints:
            self._replica.agree()
            self._saver.save(self._replica)
        self.save_asked = self._journal.wants_save = False
        self._save_timer.restart()

    def validation_done(self) -> None:
        self.validation_asked = False
        self._valid_timer.restart()

    def finish(self) -> None:
        """Save, and wait until the checkpoint is whole."""
        self.save()
        self._saver.wait()
        self.settle_failures()

    def report(self, *, wait: bool) -> None:
        """Hand the last row, with its checkpoint, to whoever judges this run."""
        site = self._site
        self._journal.unreported = False
        self.finish()
        rows = judged(self._replica.history)
        paused = Paused(row=dict(rows[-1]), number=len(rows), folder=self._saver.folder)
        site.link.report(paused)
        if wait:
            site.outbox.announce(paused)
            site.outbox.flush()
            self.meet(paused_at=self._replica.position.step)

    def _ask(self, requests: Sequence[Request], judge: bool) -> Verdict:
        rule = self._site.plan.early_stopping
        if judge and rule and (reason := rule([dict(row) for row in self._replica.history])):
            early = Stop("early_stopped", reason if isinstance(reason, str) else "early_stopping")
            requests = [*requests, Request(stop=early)]
        return ask(self._site, requests)


def ask(site: Site, requests: Sequence[Request]) -> Verdict:
    left = site.pulse.enter("waiting")
    try:
        return site.link.verdict(list(dict.fromkeys(requests)))
    finally:
        site.pulse.enter(left)
