"""What a trial reserves. Tune gets it all at once, so no two trials can starve each other."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ray.tune import PlacementGroupFactory
from ray.util.placement_group import PlacementGroup

from raytrainer.cluster import nodes, shape as shapes
from raytrainer.cluster.shape import ResourceSpec
from raytrainer.errors import ConfigError


def request(shape: ResourceSpec, *, alone: bool, pinned: bool) -> PlacementGroupFactory:
    """`alone`: the trial trains in its driver. `pinned`: that stays here, where the files are."""
    bundles = [dict(shape.resources) for _ in range(shape.least)]
    labels = [shape.labels_of(number) for number in range(shape.least)]
    here = nodes.here()
    head = {f"node:{here['NodeManagerAddress']}": 0.001} if pinned else {}
    if alone or (pinned and _shares_a_bundle(shape, here["NodeID"])):
        bundles[0] |= head
        bundles[:0] = [] if alone else [{}]  # Tune runs an empty head in the next bundle.
    elif pinned and shape.strategy != "STRICT_PACK":
        bundles, labels = [head, *bundles], [{}, *labels]
    else:
        bundles.insert(0, {})
    options = {"bundle_label_selector": labels} if any(labels) else {}
    return PlacementGroupFactory(bundles, shape.strategy, **options)


def _shares_a_bundle(shape: ResourceSpec, here: str) -> bool:
    """A strict strategy holds for the driver's own bundle too, which may leave too few nodes."""
    alive, labels = nodes.alive(), nodes.labels()
    selectors = [shape.labels_of(number) for number in range(shape.least)]
    others = {
        node: resources
        for node, resources in alive.items()
        if node != here and any(shapes.matches(each, labels[node]) for each in selectors)
    }
    own = [alive[here]] if shapes.matches(selectors[0], labels[here]) else []
    if shape.strategy == "STRICT_PACK":
        return shapes.room(shape, own) >= shape.least
    too_few = shapes.room(shape, list(others.values())) < shape.least
    return shape.strategy == "STRICT_SPREAD" and too_few and shapes.room(shape, own) > 0


def reserved_shape(workers: Any, device: str, group: PlacementGroup) -> ResourceSpec:
    """The workers that go into a trial's group. They take its last bundles."""
    shape = shapes.choose(workers or 1, device, [], own=False)
    if len(group.bundle_specs) < shape.least:
        raise ConfigError(
            f"A trial has {len(group.bundle_specs)} bundles for {shape.least} workers. The "
            "trainable declares its own resources: set `workers` instead of tune.with_resources."
        )
    return replace(shape, most=shape.least, resources=group.bundle_specs[-1])
