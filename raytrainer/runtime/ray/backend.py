"""Runs a `fit`, `evaluate` or `predict` call on Ray workers, from connecting to cleaning up."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import ray
import torch

from raytrainer.control.recovery_config import Recovery, heartbeat_interval
from raytrainer.learner import learner_fields
from raytrainer.runtime.driver_session import DriverSession
from raytrainer.runtime.job import Job, JobFinished
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.process_setup import ProcessSetup
from raytrainer.runtime.ray import nodes
from raytrainer.runtime.ray.connection import RayConnection
from raytrainer.runtime.ray.driver_client import DriverClient
from raytrainer.runtime.ray.job_pickling import ImportPaths, PickledJob, pack
from raytrainer.runtime.ray.recovery_controller import Controller
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.runtime.ray.worker_actor import WorkerArgs
from raytrainer.runtime.ray.worker_client import ServiceHandles
from raytrainer.runtime.ray.worker_group import ActorPool, WorkerGroup
from raytrainer.runtime.ray.worker_reuse import WorkerCache
from raytrainer.tracking.events import Event
from raytrainer.utils.machine import usable_cores


class WorkerRequest(NamedTuple):
    """Holds the trainer's `workers`, `device`, `threads` and peers, for the Ray back end."""

    workers: Any
    device: str
    threads: int | None
    cpus: int  # The CPUs that the training workers share on a private Ray.
    peers: PeerLayout


class RayBackend:
    """Runs a `fit`, `evaluate` or `predict` on Ray worker actors, from the driver.

    `shared_workers` is an optional pool or cache of actors to reuse. Its actors stay alive after
    the job.
    """

    def __init__(
        self,
        connection: RayConnection,
        request: WorkerRequest,
        recovery: Recovery,
        shared_workers: ActorPool | WorkerCache | None,
    ) -> None:
        self._connection, self._request = connection, request
        self._recovery, self._shared_workers = recovery, shared_workers
        self._driver_client: DriverClient | None = None
        self._worker_cleanup = contextlib.ExitStack()
        self._pool_cleanup = contextlib.ExitStack()

    def run(self, job: Job, session: DriverSession) -> JobFinished:
        """Pickle the job, connect to Ray, start the workers, and supervise them to the end."""
        # Packing comes first: what cannot be pickled is refused before any worker starts.
        packed = pack(replace(job, data={}), job.data, _named_parts(job))
        recording = pack(session.recording, None, {"loggers": session.recording.loggers})
        folders = filter(None, (job.files, job.start_from, job.output))
        self._connection.connect(needs_disk=not all(folder.in_object_store for folder in folders))
        session.signals.install()
        pool, spec = self._open_pool(session)
        import_paths = ImportPaths.capture(with_sources=not self._connection.is_private)
        reimports = isinstance(self._shared_workers, WorkerCache)
        import_paths = replace(
            import_paths, environment=self._connection.environment_changes(), reimports=reimports
        )
        stall = self._recovery.stall_seconds
        self._driver_client = DriverClient(
            pool, session, PickledJob(replace(import_paths, sources={}), *recording), stall
        )
        payload = ray.put(PickledJob(import_paths, *packed))
        del packed
        worker_group = WorkerGroup(
            pool, spec.max_workers, payload, self._make_worker_args(job, session, pool, spec)
        )
        controller = Controller(
            pool, spec, worker_group, self._driver_client, session, self._recovery, job.config
        )
        if self._shared_workers is not None:
            self._worker_cleanup.callback(controller.release_workers)
        return controller.run()

    def close(self, last: Sequence[Event], short_wait: bool) -> Sequence[Event]:
        """Release the workers, close the run's logs, and return log events not yet displayed.

        `last` holds the driver's final events, which are logged first. With `short_wait`, as after
        a second Ctrl-C, the loggers get only a moment to finish.
        """
        with self._pool_cleanup:
            self._worker_cleanup.close()
            return self._driver_client.close(last, short_wait) if self._driver_client else ()

    def _open_pool(self, session: DriverSession) -> tuple[ActorPool, ResourceSpec]:
        """Return a shared or new actor pool, and the worker counts and resources for this job."""
        if isinstance(self._shared_workers, ActorPool):
            pool, spec = self._shared_workers, self._shared_workers.spec
        elif self._shared_workers is not None:
            pool = self._shared_workers.pool(spec := self._resolve(session))
        else:
            spec = self._resolve(session)
            pool = ActorPool(spec, metrics_runtime_env=self._connection.metrics_runtime_env)
            self._worker_cleanup.callback(pool.end_workers)
            self._pool_cleanup.callback(pool.close)
        return pool, replace(spec, threads=self._request.threads or spec.threads)

    def _resolve(self, session: DriverSession) -> ResourceSpec:
        """Choose the worker counts and resources for this cluster, and warn if they look wrong."""
        request = self._request
        spec = nodes.resolve(
            request.workers,
            request.device,
            self._connection.is_private,
            request.peers,
            self._recovery.standby_workers,
        )
        if spec.warning:
            session.warn(spec.warning)
        if not self._connection.is_private:
            return spec
        if 0 < spec.gpu < 1:
            session.log(
                f"{spec.max_workers} workers share {torch.cuda.device_count()} GPUs, over Gloo"
            )
        elif spec.max_workers > usable_cores():
            session.log(f"{spec.max_workers} workers share {usable_cores()} cores")
        return replace(spec, cpus=self._request.cpus)

    def _make_worker_args(
        self, job: Job, session: DriverSession, pool: ActorPool, spec: ResourceSpec
    ) -> WorkerArgs:
        """Return the actor handles, torch settings and log level that each worker needs."""
        stall = self._recovery.stall_seconds
        device = torch.device("cuda" if spec.gpu else "cpu")
        return WorkerArgs(
            ServiceHandles(
                session.recording.call,
                pool.coordinator,
                pool.metrics,
                pool.node,
                heartbeat_interval(spec.max_workers, stall),
                stall,
            ),
            ProcessSetup.from_driver(spec.threads or 1, job.config.deterministic, device),
            log_level=min(logging.getLogger().getEffectiveLevel(), logging.INFO),
            step_seconds=session.event_delay_seconds,
            wants_weights=isinstance(job.learner.model, torch.nn.Module)
            or not job.config.checkpoints,
            may_be_reused=self._shared_workers is not None,
        )


def _named_parts(job: Job) -> dict[str, Any]:
    """Return the objects in `job` by the argument names under which the user passed them.

    A pickling error uses these names to say which object is at fault.
    """
    learner = learner_fields(job.learner)
    return {**learner, **vars(job.config), **job.data, "storage_filesystem": job.files}
