"""One worker's life: built once, then seated in one group after another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from raytrainer.checkpoint.store import open_checkpoint
from raytrainer.control.coordinator import Request, Stop
from raytrainer.data.ray_data import RayDataFeed
from raytrainer.engine import joining
from raytrainer.engine.context import entered
from raytrainer.engine.evaluation import measure, predictions
from raytrainer.engine.failure import FailedError, Failure, GroupBrokenError
from raytrainer.engine.group import Group
from raytrainer.engine.job import Finished, Job, Link, Outcome, Regroup, Seat
from raytrainer.engine.loop import Training
from raytrainer.engine.meeting import RegroupError, ask
from raytrainer.engine.model import fill, recomputing
from raytrainer.engine.replica import Replica
from raytrainer.engine.saving import Saver
from raytrainer.engine.site import Site
from raytrainer.metrics.events import RunStarted, SplitEnded
from raytrainer.metrics.outbox import Outbox
from raytrainer.metrics.system import Pulse, Reporter


class Worker:
    """`load` gives the job as the user handed it over, each time it is called."""

    site: Site

    def __init__(self, load: Callable[[], Job], device: torch.device, link: Link, pulse: Pulse):
        self._load, self._device, self._link, self._pulse = load, device, link, pulse
        self.outbox = Outbox(link.call, link.send)
        self.error: BaseException | None = None  # The exception behind this worker's `Failure`.
        self._replica: Replica | None = None
        self._saver: Saver | None = None
        self._memory = joining.Memory()
        self._built = contextlib.ExitStack()

    def prepare(self, rank: int = 0) -> Failure | None:
        """Build the model, the data and the optimizer, none of which needs a group."""
        self.outbox.seat(rank, 0)
        try:
            self._build()
        except (Exception, SystemExit) as error:
            self.error = error
            return Failure.of(error, rank, 0)
        return None

    def run(self, seat: Seat, group: Group) -> Outcome:
        self.outbox.seat(group.rank, seat.generation)
        try:
            self._sit(seat, group)
            if self._replica is None:
                with entered(self.site.context):
                    return self._infer()
            return self._fit(seat, group)
        except RegroupError:
            return self.regroup(None)
        except GroupBrokenError as error:
            own = self.site.context._failure
            if own is None or own.echo:
                return self.regroup(error)
            self.error = self.site.context._error
            return own
        except FailedError as failed:
            own = self.site.context._failure
            self.error = self.site.context._error if own == failed.failure else None
            return failed.failure
        except (Exception, SystemExit) as error:
            self.error = error
            return Failure.of(error, group.rank, self.site.context.step)
        finally:
            self._pulse.enter("waiting")
            self.outbox.report = lambda: None

    def regroup(self, cause: GroupBrokenError | None) -> Regroup:
        at = self._replica.position if self._replica and self._memory.workers else None
        self.site.context._failure = None
        return Regroup(
            progress=at.progress if at else None,
            steps=at.step if at else 0,
            broken=cause is not None,
            leaving=self._link.leaving,
            cause=str(cause or ""),
        )

    def settle(self) -> None:
        """Wait until the checkpoint being written, and all events, have arrived."""
        if self._saver is not None:
            self._saver.wait()
        self.outbox.flush(seconds=20)

    def close(self) -> None:
        self.outbox.close()
        self._built.close()

    def _build(self) -> None:
        self._built.close()
        self.site = site = Site(self._load(), self._device, self._link, self.outbox, self._pulse)
        self._built.callback(site.close)
        self._memory = joining.Memory()
        if site.job.kind == "fit":
            self._built.enter_context(recomputing(site.model, site.learner.grad_checkpointing))
            self._replica = Replica(site)
            self._saver = self._saver or Saver(site)
            self._saver.site = site

    def _sit(self, seat: Seat, group: Group) -> None:
        site = self.site
        site.group, site.context.rank, site.context.world_size = group, group.rank, group.size
        for feed in site.feeds.values():
            if isinstance(feed, RayDataFeed):
                feed.take(site.on_first(partial(feed.split, group.size, seat.crowded))[group.rank])

    def _fit(self, seat: Seat, group: Group) -> Finished:
        assert self._replica is not None
        assert self._saver is not None
        if group.rank != 0:
            self._saver.wait()  # It may have been worker 0 before.
        go_on = joining.can_go_on(self._replica, self._memory)
        if not go_on and self._memory.workers:
            self._saver.wait()
            self.outbox.note("Part of the state was lost: going back to the last checkpoint")
            self._build()
            self._sit(seat, group)
        replica, saver, site = self._replica, self._saver, self.site
        with entered(site.context):
            if go_on:
                joining.take_over(replica, saver, self._memory)
            else:
                joining.start(replica, saver)
            self._memory = joining.Memory(group.size)
            if not replica.feed.resumable and not replica.position.trained:
                replica.position.restart_epoch()
                replica.tally.load()
            self._announce(seat, replica)
            reporter = Reporter(self._pulse, str(self._device), _gpu_uuid(self._device))
            self.outbox.report = lambda: reporter.report(group.rank)
            try:
                stop = Training(replica, saver, seat)._run()
            except RegroupError:
                self._memory.handover = replica.capture(everywhere=True)
                raise
        if last := reporter.report(group.rank, now=True):
            self.outbox.put(last)
        return Finished(
            stop=stop,
            progress=replica.position.progress,
            steps=replica.position.step,
            epochs=replica.position.epoch,
            history=replica.history,
            weights=replica.weights(),
        )

    def _announce(self, seat: Seat, replica: Replica) -> None:
        site, feed = self.site, replica.feed
        if not seat.announce:
            return
        assert site.job.files is not None
        parameters = list(site.model.parameters())
        link = f", {site.group.transport}" if site.group.size > 1 else ""
        started = RunStarted(
            name=site.job.files.name,
            step=replica.position.step,
            epochs=site.plan.epochs,
            workers=site.group.size,
            device=self._device.type + link,
            batch_size=feed.batch_size,
            model=type(site.model).__name__,
            parameters=sum(parameter.numel() for parameter in parameters),
            trainable=sum(p.numel() for p in parameters if p.requires_grad),
        )
        self.outbox.announce(started)
        if site.plan.deterministic and feed.own_split:
            text = "This data decides its own split, so other worker counts will give other bits"
            self.outbox.note(text, "WARNING")
        if (
            not feed.own_split
            and not feed.sliceable
            and site.group.size > site.learner.grad_accumulation
        ):
            text = "The batches arrive collated and cannot be split, so some workers sit idle"
            self.outbox.note(f"{text}. Use rt.Shards, or raise grad_accumulation.", "WARNING")

    def _infer(self) -> Finished:
        site = self.site
        if (start := site.job.start_from) is not None:
            site.on_first(lambda: fill(site.model, open_checkpoint(self._link.reach(start))))
        site.take_first_model()
        values: dict[str, float] = {}
        found: Any = []
        for name, feed in site.feeds.items():
            done = predictions(site, feed) if site.job.kind == "predict" else measure(site, feed)
            met = site.group.gather((site.context._failure, Request(leaving=self._link.leaving)))
            if failures := [failure for failure, _ in met if failure]:
                raise FailedError(failures)
            if done is None:
                verdict = site.on_first(lambda: ask(site, [request for _, request in met]))  # noqa: B023
                if verdict.stop is None:
                    raise RegroupError
                return Finished(stop=verdict.stop)
            if isinstance(done, dict):
                values |= done
                self.outbox.announce(SplitEnded(split=name, epoch=1, step=0, metrics=done))
            else:
                found = done
        return Finished(stop=Stop("completed", ""), values=values, predictions=found)


def _gpu_uuid(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None
