"""What a trial reserves. Tune gets it all at once, so no two trials can starve each other."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ray
from ray.tune import PlacementGroupFactory
from ray.util.placement_group import PlacementGroup

from raytrainer.cluster import shape as shapes
from raytrainer.cluster.backend import resolve
from raytrainer.cluster.shape import Shape
from raytrainer.errors import ConfigError


def request(workers: Any, device: str, *, pinned: bool, own: bool) -> PlacementGroupFactory:
    """With `pinned`, a trial's driver stays on this machine, where the files are."""
    shape = resolve(workers or 1, device, own)
    bundles = [dict(shape.resources) for _ in range(shape.least)]
    # A strict strategy would apply to the driver's bundle too, and so move the workers.
    head = _this_machine() if pinned and not shape.strategy.startswith("STRICT") else {}
    if workers == 0:
        return PlacementGroupFactory([bundles[0] | head])
    return PlacementGroupFactory([head, *bundles], shape.strategy)


def reserved_shape(workers: Any, device: str, group: PlacementGroup) -> Shape:
    """The workers that go into a trial's group. They take its last bundles."""
    shape = shapes.choose(workers or 1, device, [], own=False)
    if len(group.bundle_specs) < shape.least:
        raise ConfigError(
            f"A trial has {len(group.bundle_specs)} bundles for {shape.least} workers. The "
            "trainable declares its own resources: set `workers` instead of tune.with_resources."
        )
    return replace(shape, most=shape.least, resources=group.bundle_specs[-1])


def _this_machine() -> dict[str, float]:
    here = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in ray.nodes() if node["NodeID"] == here)
    return {f"node:{node['NodeManagerAddress']}": 0.001}
