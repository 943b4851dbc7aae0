"""The actors of a run. A pool can serve many runs."""

from __future__ import annotations

import contextlib
import itertools
import socket
import uuid
from typing import Any

import ray
import torch.distributed as dist
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from raytrainer.cluster.actors.services import MetricsActor, StepCoordinator
from raytrainer.cluster.actors.worker import TrainWorker
from raytrainer.cluster.rooms import PlacementGroups, WorkerSlot
from raytrainer.cluster.shape import ResourceSpec
from raytrainer.record.logs import hiding_native_lines

# NCCL must see a machine's other GPUs to reach them directly, so Ray must not hide them.
_ALL_GPUS_VISIBLE = {
    "env_vars": {f"RAY_EXPERIMENTAL_NOSET_{kind}_VISIBLE_DEVICES": "1" for kind in ("CUDA", "HIP")}
}


class ActorPool:
    """With `reserved`, the workers go into the last bundles of a group that Tune has reserved."""

    def __init__(self, shape: ResourceSpec, reserved: PlacementGroup | None = None) -> None:
        self.shape = shape
        self.generations = itertools.count(1)
        self.rooms = PlacementGroups(shape, reserved)
        self.slots = self.rooms.slots
        self.node = ray.get_runtime_context().get_node_id()
        self.metrics = self._service(MetricsActor)  # First: a new MLflow file takes longest.
        for slot in self.slots:
            self.fill(slot)
        self.coordinator = self._service(StepCoordinator, max_concurrency=100_000)
        self.store_address, self._store = _serve_store(ray.util.get_node_ip_address())

    def serves(self, shape: ResourceSpec) -> bool:
        """Whether its first slots are as good for that run as a pool of its own."""
        own, count = self.shape, shape.most
        wanted = shape.resources, shape.strategy, list(shape.labels)
        if count > own.most or wanted != (own.resources, own.strategy, list(own.labels[:count])):
            return False
        return shape.least == own.least or all(slot.placed for slot in self.slots[:count])

    def fill(self, slot: WorkerSlot) -> None:
        """Start a worker in `slot`, ending the one that was there."""
        if slot.actor is not None:
            ray.kill(slot.actor)
        options: dict[str, Any] = {"num_gpus": self.shape.gpu, "runtime_env": _ALL_GPUS_VISIBLE}
        slot.worker, slot.inherited = uuid.uuid4().hex, False
        actor: Any = ray.remote(TrainWorker)
        slot.actor = actor.options(
            num_cpus=0,  # The bundle reserves them.
            scheduling_strategy=PlacementGroupSchedulingStrategy(slot.group, slot.bundle),
            **(options if self.shape.gpu else {}),
        ).remote(slot.worker)

    def end_workers(self) -> None:
        """Free the cluster at once, while the loggers may still have work to do."""
        for slot in self.slots:
            ray.kill(slot.actor)
        self.rooms.release()

    def close(self) -> None:
        self.end_workers()
        ray.kill(self.coordinator)
        ray.kill(self.metrics)
        actors = [self.coordinator, self.metrics, *(slot.actor for slot in self.slots)]
        with contextlib.suppress(ray.exceptions.RayError, AttributeError):  # Until they have gone.
            calls = [actor.__ray_ready__.options(max_task_retries=0).remote() for actor in actors]
            ray.wait(calls, num_returns=len(calls), timeout=5)
        del self._store

    def _service(self, kind: type, **options: Any) -> Any:
        """On the driver's machine, where a local `storage_path` and MLflow's SQLite file are."""
        here = NodeAffinitySchedulingStrategy(self.node, soft=False)
        actor: Any = ray.remote(kind)
        return actor.options(
            num_cpus=0, max_restarts=-1, max_task_retries=-1, scheduling_strategy=here, **options
        ).remote()


def _serve_store(address: str) -> tuple[tuple[str, int], dist.Store]:
    """The rendezvous lives in the driver, which outlives every worker."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)  # Else torch listens everywhere.
    port = listener.getsockname()[1]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    # Without a name server, torch warns about a name that it only wanted for its own messages.
    with hiding_native_lines(b"The hostname of the client socket cannot be retrieved"):
        store = dist.TCPStore(address, port, is_master=True, **options)
    return (address, port), store
