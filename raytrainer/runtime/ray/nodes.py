"""Queries the connected cluster for its nodes: alive, draining, and yet to be added."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from raytrainer.runtime.peer_layout import UNSPLIT, PeerLayout
from raytrainer.runtime.ray import resources
from raytrainer.runtime.ray.resources import Resources, ResourceSpec

_HEAD = "node:__internal_head__"
_HEAD_SECONDS = 30.0


def labels() -> dict[str, dict[str, str]]:
    """Return each node's labels, by node id."""
    return {node["NodeID"]: node.get("Labels", {}) for node in ray.nodes()}


def alive() -> dict[str, Resources]:
    """Return each live node's resources, by node id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def draining() -> set[str]:
    """Return the ids of the nodes that Ray is draining, or an empty set if Ray cannot tell.

    If a drain is missed, its workers are later handled like any others that die.
    """
    with contextlib.suppress(Exception):  # This also fails behind a ray:// address.
        from ray._private.state import state

        return set(state.get_draining_nodes())
    return set()


def resolve(
    workers: Any,
    device: str,
    is_private: bool,
    peers: PeerLayout = UNSPLIT,
    standby_workers: int = 0,
) -> ResourceSpec:
    """Choose a run's worker counts and resources per worker, for the connected Ray cluster.

    Raises `ConfigError` if the cluster can never fit those workers. `is_private` says that it is a
    local Ray that raytrainer has started, so workers may share a GPU.
    """
    nodes = alive()
    spec = resources.plan_resources(
        workers,
        device,
        list(nodes.values()),
        [] if is_private else _addable_nodes(nodes),
        is_private,
        peers,
        standby_workers,
    )
    is_device_open = device == "auto" and not resources.is_scaling_config(workers)
    if is_device_open and not (spec.gpu or spec.warning) and torch.cuda.device_count():
        warning = (
            "This run is on CPUs: torch finds a GPU here, but Ray was started without any. Start "
            'it with --num-gpus, or pass device="cpu" if that is meant.'
        )
        return replace(spec, warning=warning)
    return spec


def current_node() -> Any:
    """Return Ray's description of this process's node."""
    node_id = ray.get_runtime_context().get_node_id()
    return next(node for node in ray.nodes() if node["NodeID"] == node_id)


def _addable_nodes(nodes: dict[str, Resources]) -> list[Resources] | None:
    """Return the nodes that an autoscaler can add, or None if that is unknown.

    Only the head node knows whether there is an autoscaler, so this may run a task there.
    """
    port = str(ray.get_runtime_context().gcs_address).rpartition(":")[2]

    def read_autoscaler_config() -> tuple[list[str], str | None]:
        """Read the autoscaler's config. This is pickled by value, as raytrainer may be absent."""
        import os

        import psutil

        # `ray up` writes the config to this path.
        path, config_option = os.path.expanduser("~/ray_bootstrap_config.yaml"), None
        for process in psutil.process_iter(["cmdline", "cwd"]):
            options = dict(word.partition("=")[::2] for word in process.info["cmdline"] or ())
            is_this_cluster = options.get("--gcs-address", "").endswith(f":{port}")
            if is_this_cluster and "--autoscaling-config" in options:
                config_option = os.path.expanduser(options["--autoscaling-config"])
                path = os.path.join(process.info["cwd"] or "", config_option)
        if not os.access(path, os.R_OK):
            return list(os.environ), None if config_option else ""
        with open(path) as file:
            return list(os.environ), file.read()

    addable = resources.addable_nodes(len(nodes), *read_autoscaler_config())
    heads = [node for node, capacity in nodes.items() if _HEAD in capacity]
    if addable != [] or heads in ([], [ray.get_runtime_context().get_node_id()]):
        return addable
    task: Any = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(read_autoscaler_config)
    try:
        head_config = ray.get(task.remote(), timeout=_HEAD_SECONDS)
    except RayError:
        return None
    return resources.addable_nodes(len(nodes), *head_config)
