"""Lets a dataset's tasks and actors start where placement groups have reserved the CPUs.

Ray Data plans with all of the cluster's CPUs, and many of its tasks take no options. So their
requests are lowered in Ray's launch hooks, in the coordinator's process, which runs nothing else.
The plan stays as it is, and so does the order of the rows.
"""

from __future__ import annotations

import os
from typing import Any

import ray
import ray.actor
import ray.remote_function
from ray._raylet import IMPLICIT_RESOURCE_PREFIX

# These submit all of their tasks at once. Ray Data limits the others itself, and pauses them.
_UNLIMITED = ("planner.exchange.", "_internal.split", "zip_operator", "sort_sampling")


def at_most(tasks: int, name: str) -> dict[str, float]:
    """Return resources that let this many tasks run on each node at a time, without a CPU."""
    return {f"{IMPLICIT_RESOURCE_PREFIX}raytrainer_{name}": max(1e4 // tasks / 1e4, 1e-4)}


class CpuBudget:
    """The CPUs that one execution may ask for. What needs more shares those of the workers."""

    def __init__(self) -> None:
        total = ray.cluster_resources().get("CPU", 0)
        free = min(ray.available_resources().get("CPU", 0), _unreserved(pending=True))
        # Ray Data starts a task for each CPU of the cluster, and paused tasks would hold the few.
        self._free = free if 2 * free >= total else 0
        self._largest = 0.0  # Of the tasks' requests that were left as they are.
        sizes = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]]
        smallest = min(filter(None, sizes), default=1)
        self._slot = at_most(max(min(int(smallest), os.cpu_count() or 1), 1), "shuffle")

    def install(self) -> None:
        """Apply it to all that this process launches from now on."""
        hooks: Any = (self._on_task, self._on_actor)
        ray.remote_function._task_launch_hook, ray.actor._actor_launch_hook = hooks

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

    def _on_actor(self, function: Any, resources: dict[str, float], strategy: Any) -> None:
        cpus = resources.get("CPU", 0)
        if not cpus or hasattr(strategy, "placement_group"):
            return
        if cpus < self._free:  # An actor keeps its CPUs, so some must be left for the tasks.
            self._free -= cpus
            self._largest = max(self._largest, cpus)
        else:
            del resources["CPU"]


def _unreserved(pending: bool) -> float:
    """Return the CPUs that no placement group holds, or with `pending` also waits for."""
    groups = ray.util.placement_group_table().values()
    ignored = ("REMOVED",) if pending else ("REMOVED", "PENDING")
    bundles = (b for g in groups if g["state"] not in ignored for b in g["bundles"].values())
    return float(ray.cluster_resources().get("CPU", 0) - sum(b.get("CPU", 0) for b in bundles))
