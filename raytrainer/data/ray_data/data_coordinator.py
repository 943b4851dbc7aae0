"""Defines the data coordinator, the actor that executes a Ray dataset for all ranks."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrainer.data.ray_data import ExecutionLostError, fingerprint, seeded_plan
from raytrainer.data.ray_data.execution import BlockReply, Execution

_THREADS = 32  # Requests beyond this many queue, but only while all threads wait for a block.


class ExecutionRequest(NamedTuple):
    """Names the execution of a Ray dataset from which a rank wants blocks, and how to start it.

    `number` counts the executions, and is the same on all ranks.
    """

    number: int
    epoch: int
    seed: int
    ranks: int


class DataCoordinator:
    """Executes a Ray dataset for all ranks, as an actor that hands out references to its blocks.

    The rows themselves never pass through the actor. It holds nothing that a checkpoint needs, so a
    new actor can take its place.
    """

    def __init__(self, dataset: Any) -> None:
        self._pickled = cloudpickle.dumps(dataset)
        self._execution_number = 0
        self._execution: Execution | None = None
        self._lock = threading.Lock()

    def blocks(self, request: ExecutionRequest, rank: int, row: int) -> BlockReply:
        """Return references to the dataset's next few blocks, from row number `row` on.

        If `request` names a newer execution of the dataset, the running execution is closed and the
        new one is started. A request for an older execution raises `ExecutionLostError`.
        """
        with self._lock:
            if request.number > self._execution_number:
                self.close()
                dataset = seeded_plan.seeded_copy(self._pickled, request.seed, request.epoch)
                self._execution = Execution(dataset, request.ranks)
                self._execution_number = request.number
            if request.number < self._execution_number or self._execution is None:
                raise ExecutionLostError("A newer execution of the dataset has replaced this one")
            execution = self._execution
        return execution.next_blocks(rank, row)

    def fingerprint(self) -> dict[str, str | int | None]:
        """Return the size and the digests that identify the dataset. This reads its first rows."""
        return fingerprint.dataset_facts(self._pickled)

    def close(self) -> None:
        """Stop executing the dataset, so that Ray Data frees its resources for other datasets."""
        if self._execution is not None:
            self._execution.close()


def start(dataset: Any) -> Any:
    """Start an actor on this node that executes `dataset` for all ranks, and return its handle.

    The actor, a `DataCoordinator`, ends with this process at the latest.
    """
    on_this_node = NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=True
    )
    actor: Any = ray.remote(DataCoordinator)
    options = {"num_cpus": 0, "scheduling_strategy": on_this_node, "max_concurrency": _THREADS}
    return actor.options(**options).remote(dataset)
