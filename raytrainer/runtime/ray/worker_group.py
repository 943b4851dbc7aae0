"""Starts a run's actors, tracks which workers are ready, and orders them by rank."""

from __future__ import annotations

import contextlib
import itertools
import socket
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
import torch.distributed as dist
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from raytrainer.runtime.peer_layout import Candidate
from raytrainer.runtime.ray.placement import PlacementGroups, WorkerSlot
from raytrainer.runtime.ray.resources import ResourceSpec
from raytrainer.runtime.ray.service_actors import MetricsActor, StepCoordinator
from raytrainer.runtime.ray.worker_actor import TrainWorker, WorkerArgs, WorkerInfo
from raytrainer.tracking.log_capture import filtering_stderr
from raytrainer.train.error_sync import WorkerFailure

_PING_TIMEOUT_SECONDS = 5.0
# NCCL must see a machine's other GPUs to reach them directly, so Ray must not hide them.
_ALL_GPUS_VISIBLE = {
    "env_vars": {f"RAY_EXPERIMENTAL_NOSET_{kind}_VISIBLE_DEVICES": "1" for kind in ("CUDA", "HIP")}
}


class ActorPool:
    """Owns the worker, coordinator and metrics actors and the rendezvous store, across jobs.

    `reserved` is a placement group that Tune has made for a trial. The workers use its last
    bundles.
    """

    def __init__(
        self,
        spec: ResourceSpec,
        reserved: PlacementGroup | None = None,
        metrics_runtime_env: dict[str, Any] | None = None,
    ) -> None:
        self.spec = spec
        self.generations = itertools.count(1)
        self.placement = PlacementGroups(spec, reserved)
        self.slots = self.placement.slots
        self.node = ray.get_runtime_context().get_node_id()
        # This starts first, since MLflow's imports and a new database take longest.
        self.metrics = self._start_service(MetricsActor, runtime_env=metrics_runtime_env)
        for slot in self.slots:
            self.start_worker(slot)
        self.coordinator = self._start_service(StepCoordinator, max_concurrency=100_000)
        self.store_address, self._store = _serve_store(ray.util.get_node_ip_address())

    def can_serve(self, spec: ResourceSpec) -> bool:
        """Return whether this pool's workers have the count and resources that `spec` asks for."""
        pool_spec, count = self.spec, spec.max_workers
        wanted = spec.resources, spec.strategy, list(spec.labels)
        offered = (
            pool_spec.resources,
            pool_spec.strategy,
            list(pool_spec.labels[:count]),
        )
        if count > pool_spec.max_workers or wanted != offered:
            return False
        if spec.bundle_size != pool_spec.bundle_size:
            return False
        return spec.min_workers == pool_spec.min_workers or all(
            slot.placed for slot in self.slots[:count]
        )

    def grow(self, workers: int) -> None:
        """Reserve resources for further workers and start them, until the pool has `workers`."""
        known = len(self.slots)
        self.placement.grow(workers)
        for slot in self.slots[known:]:
            self.start_worker(slot)

    def start_worker(self, slot: WorkerSlot) -> None:
        """Start a worker actor in `slot`'s placement group bundle, killing any actor there."""
        if slot.actor is not None:
            ray.kill(slot.actor)
        options: dict[str, Any] = {"num_gpus": self.spec.gpu, "runtime_env": _ALL_GPUS_VISIBLE}
        slot.worker, slot.inherited = uuid.uuid4().hex, False
        actor: Any = ray.remote(TrainWorker)
        slot.actor = actor.options(
            num_cpus=0,  # The bundle reserves them.
            scheduling_strategy=PlacementGroupSchedulingStrategy(slot.group, slot.bundle),
            **(options if self.spec.gpu else {}),
        ).remote(slot.worker)

    def end_workers(self) -> None:
        """Kill the workers and free their resources. The metrics actor keeps running."""
        for slot in self.slots:
            ray.kill(slot.actor)
        self.placement.release()

    def close(self) -> None:
        """Kill all actors, wait briefly until they are gone, and close the rendezvous store."""
        self.end_workers()
        ray.kill(self.coordinator)
        ray.kill(self.metrics)
        actors = [self.coordinator, self.metrics, *(slot.actor for slot in self.slots)]
        # An RPC to a killed actor fails once the actor is gone, so this waits for that.
        with contextlib.suppress(ray.exceptions.RayError, AttributeError):
            rpcs = [actor.__ray_ready__.options(max_task_retries=0).remote() for actor in actors]
            ray.wait(rpcs, num_returns=len(rpcs), timeout=5)
        del self._store

    def _start_service(self, actor_class: type, **options: Any) -> Any:
        """Start a restartable actor on the driver's node, where local run and MLflow files are."""
        here = NodeAffinitySchedulingStrategy(self.node, soft=False)
        actor: Any = ray.remote(actor_class)
        return actor.options(
            num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=here, **options
        ).remote()


def _serve_store(address: str) -> tuple[tuple[str, int], dist.Store]:
    """Start the workers' rendezvous `TCPStore`, and return its host and port, and the store.

    It runs in the driver, so that it survives the loss of any worker.
    """
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)  # torch would listen everywhere.
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    # Without a name server, torch warns about a name that it only wanted for its own messages.
    with filtering_stderr(b"The hostname of the client socket cannot be retrieved"):
        store = dist.TCPStore(address, port, is_master=True, **options)
    return (address, port), store


@dataclass(eq=False)
class WorkerHandle:
    """Tracks one worker actor during a job: its pending RPC, its readiness and its progress."""

    slot: WorkerSlot
    worker: str
    rpc: Any = None  # The RPC that the worker is busy with.
    ready: WorkerInfo | None = None
    change_count: int | None = None  # How advanced its state is, if it has any.
    has_trained: bool = False  # Whether it has been a member of a process group in this job.
    is_standby: bool = False  # Its slot is beyond the job's maximum number of workers.

    @property
    def info(self) -> WorkerInfo:
        """What the worker reported when it became ready, such as its node and core count."""
        assert self.ready is not None
        return self.ready

    @property
    def candidate(self) -> Candidate:
        """What decides whether this ready worker is chosen for the next process group."""
        return Candidate(self.info.node, self.change_count, self.has_trained, self.is_standby)


class WorkerGroup:
    """Tracks the workers of one job as they start, fail and are replaced."""

    def __init__(self, pool: ActorPool, count: int, payload: Any, worker_args: WorkerArgs) -> None:
        self._pool, self._payload, self._worker_args = pool, payload, worker_args
        self._count = count
        self.members = [self._prepare_worker(slot) for slot in pool.slots[:count]]

    @property
    def ready(self) -> list[WorkerHandle]:
        """The workers that have built the job's model and data."""
        return [member for member in self.members if member.ready is not None]

    @property
    def starting(self) -> list[WorkerHandle]:
        """The workers that have not built the job's model and data yet."""
        return [member for member in self.members if member.ready is None]

    def replace(self, member: WorkerHandle) -> None:
        """Kill a worker's actor, and start a new one in the same placement group bundle."""
        self._pool.start_worker(member.slot)
        self.members[self.members.index(member)] = self._prepare_worker(member.slot)

    def drop(self, member: WorkerHandle) -> None:
        """Remove a failed worker without replacing it."""
        self.members.remove(member)
        member.slot.actor.finish.remote()

    def collect(self, members: Sequence[WorkerHandle], seconds: float) -> dict[WorkerHandle, Any]:
        """Wait up to `seconds`, and return the results of the workers whose RPC has finished.

        The result of a worker that died is Ray's error.
        """
        rpcs = {member.rpc: member for member in members}
        if not rpcs:
            time.sleep(seconds)
            return {}
        results: dict[WorkerHandle, Any] = {}
        if ray.wait(list(rpcs), timeout=seconds)[0]:
            for rpc in ray.wait(list(rpcs), num_returns=len(rpcs), timeout=0)[0]:
                rpcs[rpc].rpc = None
                try:
                    results[rpcs[rpc]] = ray.get(rpc)
                except RayError as error:
                    results[rpcs[rpc]] = error
        return results

    def admit(self, seconds: float) -> dict[WorkerHandle, WorkerFailure | RayError]:
        """Mark the workers that have built their model and data as ready, waiting up to `seconds`.

        Returns the error of each worker that failed to start. Such a worker is replaced if it died
        or lost its device, and is otherwise removed.
        """
        failures = {}
        for member, result in self.collect(self.starting, seconds).items():
            if isinstance(result, WorkerInfo):
                member.ready, member.slot.inherited = result, False
            elif result is None or (member.slot.inherited and isinstance(result, RayError)):
                self.replace(member)  # An earlier job left side effects, or it died while idle.
            else:
                failures[member] = result
                failed = isinstance(result, WorkerFailure) and not result.lost
                (self.drop if failed else self.replace)(member)
        return failures

    def add_standby(self, count: int) -> None:
        """Have `count` workers beyond the job's own build its model and data."""
        self._pool.grow(end := self._count + count)
        self.members += map(self._prepare_worker, self._pool.slots[self._count : end])

    def replace_unusable(self, waiting: Sequence[WorkerHandle]) -> None:
        """Ping ready workers that have no rank, and replace any that is dead, hung or leaving."""
        for member in waiting:
            member.rpc = member.slot.actor.is_usable.remote()
        answers: dict[WorkerHandle, Any] = {}
        deadline = time.monotonic() + _PING_TIMEOUT_SECONDS
        while len(answers) < len(waiting) and time.monotonic() < deadline:
            answers |= self.collect([member for member in waiting if member not in answers], 0.2)
        for member in waiting:
            if answers.get(member) is not True:
                self.replace(member)

    def _prepare_worker(self, slot: WorkerSlot) -> WorkerHandle:
        """Ask the actor in `slot` to build the job's model and data, and return its handle."""
        index = self._pool.slots.index(slot)
        rpc = slot.actor.prepare.remote(self._payload, self._worker_args, index)
        return WorkerHandle(slot, slot.worker, rpc, is_standby=index >= self._count)


def in_rank_order(members: Sequence[WorkerHandle], driver_node: str) -> list[WorkerHandle]:
    """Return the workers in the order in which they get ranks.

    The worker with the newest training state comes first, since the others copy from rank 0. The
    rest are grouped by node, so that tensor peers, whose ranks are consecutive, share one.
    """
    first = max(
        members,
        key=lambda m: (
            -1 if m.change_count is None else m.change_count,
            m.info.node == driver_node,
        ),
    )
    nodes = list(dict.fromkeys(member.info.node for member in (first, *members)))
    return sorted(members, key=lambda m: (m is not first, nodes.index(m.info.node)))


def threads_per_worker(members: Sequence[WorkerHandle], cpus: dict[str, float]) -> int:
    """Return the torch thread count for each worker: the smallest even share of a node's cores.

    All workers get the same count, since a CPU kernel's rounding can depend on it.
    """
    sharing = Counter(member.info.node for member in members)
    return min(
        max(int(min(m.info.cores, cpus.get(m.info.node, 1))) // sharing[m.info.node], 1)
        for m in members
    )
