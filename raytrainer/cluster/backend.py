"""A call on Ray workers, from connecting to cleaning up."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import ray
import torch

from raytrainer.cluster import nodes, shape as shapes
from raytrainer.cluster.actors.worker import Briefing
from raytrainer.cluster.driver_link import DriverLink
from raytrainer.cluster.payload import Origin, Payload, pack
from raytrainer.cluster.pool import Pool
from raytrainer.cluster.private.runtime import Runtime
from raytrainer.cluster.roster import Roster
from raytrainer.cluster.shape import Shape
from raytrainer.cluster.supervisor import Supervisor
from raytrainer.cluster.worker_link import Contacts
from raytrainer.control.recovery import Recovery
from raytrainer.driver.session import Session
from raytrainer.machine import usable_cores
from raytrainer.record.events import Event
from raytrainer.worker.job import Finished, Job
from raytrainer.worker.setup import Setup


class OnRay:
    """With a `pool`, its workers are borrowed and stay warm."""

    def __init__(
        self,
        runtime: Runtime,
        workers: Any,
        device: str,
        threads: int | None,
        recovery: Recovery,
        pool: Pool | None = None,
    ) -> None:
        self._runtime, self._workers, self._device = runtime, workers, device
        self._threads, self._recovery, self._pool = threads, recovery, pool
        self._link: DriverLink | None = None
        self._workers_gone = contextlib.ExitStack()
        self._pool_gone = contextlib.ExitStack()

    def run(self, job: Job, session: Session) -> Finished:
        # Packing comes first: what cannot be pickled is refused before any worker starts.
        packed = pack(replace(job, data={}), job.data, _parts(job))
        recording = pack(session.recording, None, {"loggers": session.recording.loggers})
        folders = filter(None, (job.files, job.start_from, job.output))
        self._runtime.connect(needs_disk=not all(each.shared for each in folders))
        session.signals.arm()
        pool, shape = self._open_pool(session)
        origin = Origin.here(with_sources=not self._runtime.own)
        stall = self._recovery.stall_seconds
        self._link = DriverLink(
            pool, session, Payload(replace(origin, sources={}), *recording), stall
        )
        payload = ray.put(Payload(origin, *packed))
        del packed
        roster = Roster(pool, shape.most, payload, self._briefing(job, session, pool, shape))
        supervisor = Supervisor(pool, shape, roster, self._link, session, self._recovery)
        if self._pool is not None:
            self._workers_gone.callback(supervisor.dismiss)
        return supervisor.run()

    def close(self, last: Sequence[Event], hurry: bool) -> Sequence[Event]:
        with self._pool_gone:
            self._workers_gone.close()
            return self._link.close(last, hurry) if self._link else ()

    def _open_pool(self, session: Session) -> tuple[Pool, Shape]:
        if (pool := self._pool) is not None:
            least, most = (
                min(n, len(pool.slots)) for n in shapes.bounds(self._workers or pool.shape.most)
            )
            shape = replace(pool.shape, least=least, most=most)
        else:
            shape = nodes.resolve(self._workers, self._device, self._runtime.own)
            if shape.doubt:
                session.warn(shape.doubt)
            pool = Pool(shape)
            self._workers_gone.callback(pool.end_workers)
            self._pool_gone.callback(pool.close)
            if self._runtime.own and 0 < shape.gpu < 1:
                session.say(
                    f"{shape.most} workers share {torch.cuda.device_count()} GPUs, over Gloo"
                )
            elif self._runtime.own and shape.most > usable_cores():
                session.say(f"{shape.most} workers share {usable_cores()} cores")
        return pool, replace(shape, threads=self._threads or shape.threads)

    def _briefing(self, job: Job, session: Session, pool: Pool, shape: Shape) -> Briefing:
        stall = self._recovery.stall_seconds
        beat_seconds = min(max(shape.most / 128, 1.0), stall / 4)
        device = torch.device("cuda" if shape.gpu else "cpu")
        return Briefing(
            Contacts(
                session.recording.call,
                pool.coordinator,
                pool.metrics,
                pool.node,
                beat_seconds,
                stall,
            ),
            Setup.of_driver(shape.threads or 1, job.plan.deterministic, device),
            log_level=min(logging.getLogger().getEffectiveLevel(), logging.INFO),
            wants_weights=isinstance(job.learner.model, torch.nn.Module)
            or not job.plan.checkpoints,
        )


def _parts(job: Job) -> dict[str, Any]:
    """The job's parts, under the names that the user gave them."""
    learner = {f"learner.{f.name}": getattr(job.learner, f.name) for f in fields(job.learner)}
    return {**learner, **vars(job.plan), **job.data, "storage_filesystem": job.files}
