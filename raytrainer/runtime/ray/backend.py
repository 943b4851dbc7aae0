"""A call on Ray workers, from connecting to cleaning up."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray
import torch

from raytrainer.control.recovery import Recovery, heartbeat_interval
from raytrainer.learner import learner_fields
from raytrainer.runtime.job import Job, JobFinished
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.ray import nodes
from raytrainer.runtime.ray.connection import RayConnection
from raytrainer.runtime.ray.controller import Controller
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob, pack
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.runtime.ray.worker_actor import WorkerArgs
from raytrainer.runtime.ray.worker_client import ServiceHandles
from raytrainer.runtime.ray.worker_group import ActorPool, WorkerGroup
from raytrainer.runtime.ray.worker_reuse import WorkerCache
from raytrainer.runtime.session import DriverSession
from raytrainer.tracking.events import Event
from raytrainer.utils.machine import usable_cores


class WorkerRequest(NamedTuple):
    workers: Any
    device: str
    threads: int | None
    cpus: int  # Of a private Ray that is started for this call alone.


class RayBackend:
    """The workers of a `lender` are borrowed, and stay warm."""

    def __init__(
        self,
        runtime: RayConnection,
        request: WorkerRequest,
        recovery: Recovery,
        lender: ActorPool | WorkerCache | None,
    ) -> None:
        self._runtime, self._request = runtime, request
        self._recovery, self._lender = recovery, lender
        self._link: DriverClient | None = None
        self._workers_gone = contextlib.ExitStack()
        self._pool_gone = contextlib.ExitStack()

    def run(self, job: Job, session: DriverSession) -> JobFinished:
        # Packing comes first: what cannot be pickled is refused before any worker starts.
        packed = pack(replace(job, data={}), job.data, _parts(job))
        recording = pack(session.recording, None, {"loggers": session.recording.loggers})
        folders = filter(None, (job.files, job.start_from, job.output))
        self._runtime.connect(needs_disk=not all(each.in_object_store for each in folders))
        session.signals.install()
        pool, shape = self._open_pool(session)
        origin = ImportPaths.here(with_sources=not self._runtime.own)
        anew = isinstance(self._lender, WorkerCache)
        origin = replace(origin, environment=self._runtime.unseen_environment(), anew=anew)
        stall = self._recovery.stall_seconds
        self._link = DriverClient(
            pool, session, PickledJob(replace(origin, sources={}), *recording), stall
        )
        payload = ray.put(PickledJob(origin, *packed))
        del packed
        roster = WorkerGroup(pool, shape.most, payload, self._briefing(job, session, pool, shape))
        supervisor = Controller(pool, shape, roster, self._link, session, self._recovery)
        if self._lender is not None:
            self._workers_gone.callback(supervisor.dismiss)
        return supervisor.run()

    def close(self, last: Sequence[Event], hurry: bool) -> Sequence[Event]:
        with self._pool_gone:
            self._workers_gone.close()
            return self._link.close(last, hurry) if self._link else ()

    def _open_pool(self, session: DriverSession) -> tuple[ActorPool, ResourceSpec]:
        if isinstance(self._lender, ActorPool):
            pool, shape = self._lender, self._lender.shape
        elif self._lender is not None:
            pool = self._lender.pool(shape := self._resolve(session))
        else:
            pool = ActorPool(shape := self._resolve(session))
            self._workers_gone.callback(pool.end_workers)
            self._pool_gone.callback(pool.close)
        return pool, replace(shape, threads=self._request.threads or shape.threads)

    def _resolve(self, session: DriverSession) -> ResourceSpec:
        shape = nodes.resolve(self._request.workers, self._request.device, self._runtime.own)
        if shape.doubt:
            session.warn(shape.doubt)
        if not self._runtime.own:
            return shape
        if 0 < shape.gpu < 1:
            session.say(f"{shape.most} workers share {torch.cuda.device_count()} GPUs, over Gloo")
        elif shape.most > usable_cores():
            session.say(f"{shape.most} workers share {usable_cores()} cores")
        return replace(shape, cpus=self._request.cpus)

    def _briefing(
        self, job: Job, session: DriverSession, pool: ActorPool, shape: ResourceSpec
    ) -> WorkerArgs:
        stall = self._recovery.stall_seconds
        device = torch.device("cuda" if shape.gpu else "cpu")
        return WorkerArgs(
            ServiceHandles(
                session.recording.call,
                pool.coordinator,
                pool.metrics,
                pool.node,
                heartbeat_interval(shape.most, stall),
                stall,
            ),
            ProcessSetup.of_driver(shape.threads or 1, job.plan.deterministic, device),
            log_level=min(logging.getLogger().getEffectiveLevel(), logging.INFO),
            step_seconds=session.news_seconds,
            wants_weights=isinstance(job.learner.model, torch.nn.Module)
            or not job.plan.checkpoints,
        )


def _parts(job: Job) -> dict[str, Any]:
    """The job's parts, under the names that the user gave them."""
    learner = learner_fields(job.learner)
    return {**learner, **vars(job.plan), **job.data, "storage_filesystem": job.files}
