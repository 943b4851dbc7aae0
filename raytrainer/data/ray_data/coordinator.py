"""Defines the data coordinator, the actor that executes a Ray dataset for all ranks."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.data.ray_data import StreamLostError, fingerprint, seeded_plan
from raytrainer.data.ray_data.execution import BlockReply, Execution

_THREADS = 32  # Further ranks queue, but only while these wait for the next block.


class ExecutionRequest(NamedTuple):
    """Identifies one execution of a dataset. All ranks count the executions alike, by `number`."""

    number: int
    epoch: int
    seed: int
    ranks: int


class DataCoordinator:
    """Executes a dataset for all ranks, as an actor that hands out references and never rows.

    The actor holds nothing that a checkpoint needs, so a new one can take its place.
    """

    def __init__(self, dataset: Any) -> None:
        self._pickled = cloudpickle.dumps(dataset)
        self._execution_number = 0
        self._execution: Execution | None = None
        self._lock = threading.Lock()

    def blocks(self, request: ExecutionRequest, rank: int, row: int) -> BlockReply:
        """Return an execution's blocks from `row` on. A new execution ends the previous one."""
        with self._lock:
            if request.number > self._execution_number:
                self.close()
                dataset = seeded_plan.seeded_copy(self._pickled, request.seed, request.epoch)
                self._execution = Execution(dataset, request.ranks)
                self._execution_number = request.number
            if request.number < self._execution_number or self._execution is None:
                raise StreamLostError("A newer execution of the dataset has replaced this one")
            execution = self._execution
        return execution.next_blocks(rank, row)

    def fingerprint(self) -> dict[str, str | int | None]:
        """Return the size and the digests that identify the dataset. This reads its first rows."""
        return fingerprint.dataset_facts(self._pickled)

    def close(self) -> None:
        """End the execution, so that Ray Data gives its share of the cluster to other datasets."""
        if self._execution is not None:
            self._execution.close()


def start(dataset: Any) -> Any:
    """Start a data coordinator actor on this node. It ends with this process at the latest."""
    on_this_node = NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=True
    )
    actor: Any = ray.remote(DataCoordinator)
    options = {"num_cpus": 0, "scheduling_strategy": on_this_node, "max_concurrency": _THREADS}
    return actor.options(**options).remote(dataset)
