"""Lets a Ray dataset's tasks and actors start although placement groups have reserved the CPUs.

Ray Data plans with all of the cluster's CPUs, and many of its tasks take no resource options. So
the tasks' CPU requests are lowered in Ray's task launch hook. The hook is set in the process of the
actor that executes the dataset, which runs nothing else. Ray Data's execution plan is the same
whether CPUs are free or not, and so is the order of the rows.
"""

from __future__ import annotations

from typing import Any

import ray
import ray.remote_function
from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # type: ignore[attr-defined]
from ray.data import ActorPoolStrategy

from raytrainer.data.ray_data import seeded_plan

# These Ray Data modules submit all of their tasks at once. Ray Data throttles other tasks itself.
_UNTHROTTLED_MODULES = ("planner.exchange.", "_internal.split", "zip_operator", "sort_sampling")


def per_node_task_limit(tasks: int, name: str) -> dict[str, float]:
    """Return a Ray resource request that lets at most `tasks` tasks run on a node at a time.

    It asks for a fraction of an implicit per-node resource called `name`, and for no CPU.
    """
    return {f"{IMPLICIT_RESOURCE_PREFIX}raytrainer_{name}": max(1e4 // tasks / 1e4, 1e-4)}


class CpuBudget:
    """Keeps a Ray dataset's tasks and actors from waiting for CPUs that placement groups hold.

    A task or actor that asks for more CPUs than are free reserves none, and so shares the CPUs of
    the training workers.
    """

    def __init__(self) -> None:
        self._total_cpus = total = ray.cluster_resources().get("CPU", 0)
        free = min(ray.available_resources().get("CPU", 0), _unreserved_cpus(pending=True))
        # Ray Data starts a task for each CPU of the cluster. If few CPUs are free, paused tasks
        # would hold them all, so none is reserved.
        self._free_cpus = free if 2 * free >= total else 0
        self._largest_request = 0.0  # The largest CPU request that was left unchanged.
        sizes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        smallest = min(filter(None, sizes), default=1)
        self._shuffle_resources = per_node_task_limit(max(int(smallest), 1), "shuffle")

    def apply(self, dataset: Any) -> None:
        """Limit the CPU requests of the dataset's actors, and of all of this process's tasks."""
        hook: Any = self._adjust_task_resources
        ray.remote_function._task_launch_hook = hook
        for operator in seeded_plan.operators(dataset):
            if isinstance(seeded_plan.get_argument(operator, "compute"), ActorPoolStrategy):
                self._limit_actors(operator)
        for name in () if self._free_cpus else ("join", "hash_shuffle", "hash_aggregate"):
            setattr(dataset.context, f"{name}_operator_actor_num_cpus_override", 0)

    def is_starved(self) -> bool:
        """Return whether new placement groups have left too few CPUs for the dataset's tasks."""
        return (
            bool(self._largest_request) and _unreserved_cpus(pending=False) < self._largest_request
        )

    def _adjust_task_resources(
        self, function: Any, resources: dict[str, float], strategy: Any
    ) -> None:
        """Remove a launching task's CPU request, in place, if the free CPUs cannot satisfy it."""
        cpus = resources.get("CPU", 0)
        if not cpus or hasattr(strategy, "placement_group"):
            return
        if cpus <= self._free_cpus:
            self._largest_request = max(self._largest_request, cpus)
            return
        del resources["CPU"]
        if any(name in function.module_name for name in _UNTHROTTLED_MODULES):
            resources.update(self._shuffle_resources)

    def _limit_actors(self, operator: Any) -> None:
        """Limit the CPU requests and the size of a Ray Data operator's actor pool.

        An actor reserves no CPU if it would leave none free for tasks. Every pool gets a
        `ray_remote_args_fn`, even where CPUs are free: that keeps Ray from fusing the operator, so
        the execution plan is always the same.
        """
        fixed_options = seeded_plan.get_argument(operator, "ray_remote_args")
        user_options_fn = seeded_plan.get_argument(operator, "ray_remote_args_fn")
        if seeded_plan.class_name(operator).startswith("Read"):  # Reads take no such function.
            fixed_options |= {} if self._free_cpus else {"num_cpus": 0}
            return

        def options() -> dict[str, Any]:
            user_options = dict(user_options_fn()) if user_options_fn else {}
            cpus = (fixed_options | user_options).get("num_cpus", 1)
            # An actor keeps its CPUs, so some must be left for the tasks.
            if cpus >= self._free_cpus:
                return user_options | {"num_cpus": 0}
            self._free_cpus -= cpus
            self._largest_request = max(self._largest_request, cpus)
            return user_options

        seeded_plan.set_argument(operator, "ray_remote_args_fn", options)
        if not fixed_options.get("num_gpus") and (cpus := fixed_options.get("num_cpus", 1)):
            # Actors that ask for no CPU would have no other limit.
            pool = seeded_plan.get_argument(operator, "compute")
            pool.max_size = min(
                pool.max_size, max(int(self._total_cpus // cpus), pool.initial_size)
            )


def _unreserved_cpus(pending: bool) -> float:
    """Return the number of the cluster's CPUs that no placement group has reserved.

    With `pending`, the CPUs that pending placement groups wait for also count as reserved.
    """
    groups = ray.util.placement_group_table().values()
    ignored = ("REMOVED",) if pending else ("REMOVED", "PENDING")
    bundles = (b for g in groups if g["state"] not in ignored for b in g["bundles"].values())
    return float(ray.cluster_resources().get("CPU", 0) - sum(b.get("CPU", 0) for b in bundles))
