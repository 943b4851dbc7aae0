"""The actor that executes a dataset for all ranks. It hands out references, never rows."""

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
    """One execution. All ranks make the same passes over the data, and number them alike."""

    number: int
    epoch: int
    seed: int
    ranks: int


class DataCoordinator:
    """It holds nothing that a checkpoint needs, so a new one can take its place."""

    def __init__(self, dataset: Any) -> None:
        self._pickled = cloudpickle.dumps(dataset)
        self._number = 0
        self._execution: Execution | None = None
        self._lock = threading.Lock()

    def blocks(self, of: ExecutionRequest, rank: int, row: int) -> BlockReply:
        """Return the next blocks of a pass from `row` on. A new pass ends the one before it."""
        with self._lock:
            if of.number > self._number:
                self.close()
                dataset = seeded_plan.repeatable(self._pickled, of.seed, of.epoch)
                self._execution, self._number = Execution(dataset, of.ranks), of.number
            if of.number < self._number or self._execution is None:
                raise StreamLostError("Another pass has begun")
            execution = self._execution
        return execution.after(rank, row)

    def fingerprint(self) -> dict[str, str | int | None]:
        return fingerprint.of(self._pickled)

    def close(self) -> None:
        """End the pass, so that Ray Data gives its share of the cluster to other datasets."""
        if self._execution is not None:
            self._execution.close()


def start(dataset: Any) -> Any:
    """Start a coordinator on this node. It ends with this process at the latest."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    actor: Any = ray.remote(DataCoordinator)
    options = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": _THREADS}
    return actor.options(**options).remote(dataset)
