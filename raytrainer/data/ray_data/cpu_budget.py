"""Lets a dataset's tasks and actors start where placement groups have reserved the CPUs.

Ray Data plans with all of the cluster's CPUs, and many of its tasks take no options. So their
requests are lowered in Ray's launch hook, in the coordinator's process, which runs nothing else.
The plan is the same whether CPUs are free or not, and so is the order of the rows.
"""

from __future__ import annotations

from typing import Any

import ray
import ray.remote_function
from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # type: ignore[attr-defined]
from ray.data import ActorPoolStrategy

from raytrainer.data.ray_data import seeded_plan

# These submit all of their tasks at once. Ray Data limits the others itself, and pauses them.
_UNLIMITED = ("planner.exchange.", "_internal.split", "zip_operator", "sort_sampling")


def at_most(tasks: int, name: str) -> dict[str, float]:
    """Return resources that let this many tasks run on each node at a time, without a CPU."""
    return {f"{IMPLICIT_RESOURCE_PREFIX}raytrainer_{name}": max(1e4 // tasks / 1e4, 1e-4)}


class CpuBudget:
    """The CPUs that one execution may ask for. What needs more shares those of the workers."""

    def __init__(self) -> None:
        self._total = total = ray.cluster_resources().get("CPU", 0)
        free = min(ray.available_resources().get("CPU", 0), _unreserved(pending=True))
        # Ray Data starts a task for each CPU of the cluster, and paused tasks would hold the few.
        self._free = free if 2 * free >= total else 0
        self._largest = 0.0  # Of the requests that were left as they are.
        sizes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        smallest = min(filter(None, sizes), default=1)
        self._slot = at_most(max(int(smallest), 1), "shuffle")

    def apply(self, dataset: Any) -> None:
        """Apply it to the dataset's actors, and to all tasks that this process launches."""
        hook: Any = self._on_task
        ray.remote_function._task_launch_hook = hook
        for operator in seeded_plan.operators(dataset):
            if isinstance(seeded_plan.get(operator, "compute"), ActorPoolStrategy):
                self._limit_actors(operator)
        for name in () if self._free else ("join", "hash_shuffle", "hash_aggregate"):
            setattr(dataset.context, f"{name}_operator_actor_num_cpus_override", 0)

    def is_starved(self) -> bool:
        """Whether placement groups have since reserved CPUs that its tasks wait for."""
        return bool(self._largest) and _unreserved(pending=False) < self._largest

    def _on_task(self, function: Any, resources: dict[str, float], strategy: Any) -> None:
        cpus = resources.get("CPU", 0)
        if not cpus or hasattr(strategy, "placement_group"):
            return
        if cpus <= self._free:
            self._largest = max(self._largest, cpus)
            return
        del resources["CPU"]
        if any(name in function.module_name for name in _UNLIMITED):
            resources.update(self._slot)

    def _limit_actors(self, operator: Any) -> None:
        """Every pool gets a function for its options, since that keeps Ray from fusing it."""
        fixed, own = (
            seeded_plan.get(operator, "ray_remote_args"),
            seeded_plan.get(operator, "ray_remote_args_fn"),
        )
        if seeded_plan.kind(operator).startswith("Read"):  # Reads take no such function.
            fixed |= {} if self._free else {"num_cpus": 0}
            return

        def options() -> dict[str, Any]:
            found = dict(own()) if own else {}
            cpus = (fixed | found).get("num_cpus", 1)
            if cpus >= self._free:  # An actor keeps its CPUs, so some must be left for the tasks.
                return found | {"num_cpus": 0}
            self._free -= cpus
            self._largest = max(self._largest, cpus)
            return found

        seeded_plan.put(operator, "ray_remote_args_fn", options)
        if not fixed.get("num_gpus") and (cpus := fixed.get("num_cpus", 1)):
            pool = seeded_plan.get(
                operator, "compute"
            )  # Actors without a CPU would have no other limit.
            pool.max_size = min(pool.max_size, max(int(self._total // cpus), pool.initial_size))


def _unreserved(pending: bool) -> float:
    """Return the CPUs that no placement group holds, or with `pending` also waits for."""
    groups = ray.util.placement_group_table().values()
    ignored = ("REMOVED",) if pending else ("REMOVED", "PENDING")
    bundles = (b for g in groups if g["state"] not in ignored for b in g["bundles"].values())
    return float(ray.cluster_resources().get("CPU", 0) - sum(b.get("CPU", 0) for b in bundles))
