"""The placement groups of a pool's workers.

A group cannot grow, shrink or leave a node. So a worker whose room is no good lodges in a group of
its own, and a group is given up once nobody lives in it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raytrainer.runtime.ray import nodes
from raytrainer.runtime.ray.resources import ResourceSpec, misplaced, wanted_nodes

_NODE_LABEL = "ray.io/node-id"


@dataclass(eq=False)
class WorkerSlot:
    """Room for one worker. If its machine dies, Ray finds the room elsewhere."""

    group: PlacementGroup
    bundle: int
    worker: str = ""
    actor: Any = None
    inherited: bool = False  # Its actor was started for an earlier call.
    home: tuple[PlacementGroup, int] | None = None  # While it lodges: the room that we still hold.
    wanted: str | None = None  # The nodes that its own group was asked for on.

    @property
    def placed(self) -> bool:
        return bool(ray.util.placement_group_table(self.group).get("state") == "CREATED")


class PlacementGroups:
    """With `reserved`, the workers go into the last bundles of a group that Tune has reserved."""

    def __init__(self, shape: ResourceSpec, reserved: PlacementGroup | None) -> None:
        self._shape = shape
        self._groups: list[PlacementGroup] = []
        if reserved is not None:
            bundles = range(len(reserved.bundle_specs))[-shape.least :]
            self.slots = [WorkerSlot(reserved, bundle) for bundle in bundles]
        else:
            # The least that can train is reserved all at once, so two runs cannot deadlock.
            core = self._reserve(range(shape.least))
            self.slots = [WorkerSlot(core, bundle) for bundle in range(shape.least)]
            self.slots += [
                WorkerSlot(self._reserve([n]), 0) for n in range(shape.least, shape.most)
            ]

    def misplaced(self, draining: Collection[str]) -> list[WorkerSlot]:
        """Those that should `move`: off a draining node, for a strict strategy, or back home."""
        strategy = self._shape.strategy
        if not (draining or strategy.startswith("STRICT") or any(s.home for s in self.slots)):
            return []
        places = self._places()
        wrong = misplaced(strategy, places, draining)

        def is_stale(number: int, slot: WorkerSlot) -> bool:
            alone = len(slot.group.bundle_specs) == 1 and slot.group in self._groups
            waits = places[number] is None and alone
            return waits and slot.wanted != wanted_nodes(strategy, places, number, draining)

        return [
            slot
            for number, slot in enumerate(self.slots)
            if number in wrong or is_stale(number, slot) or self._can_return(slot, places, draining)
        ]

    def move(self, slots: Sequence[WorkerSlot], draining: Collection[str]) -> None:
        """Their actors are to be replaced."""
        shape, places = self._shape, self._places()
        leaving = []
        for slot in slots:
            if slot.home and self._can_return(slot, places, draining):
                (slot.group, slot.bundle), slot.home = slot.home, None
            else:
                leaving.append(self.slots.index(slot))
        places = [None if number in leaving else node for number, node in enumerate(places)]
        packed = [n for n in leaving if n < shape.least and shape.strategy == "STRICT_PACK"]
        for numbers in filter(None, [packed, *([n] for n in leaving if n not in packed)]):
            wanted = wanted_nodes(shape.strategy, places, numbers[0], draining)
            group = self._reserve(numbers, wanted)
            for bundle, slot in enumerate(self.slots[number] for number in numbers):
                slot.home = slot.home or (slot.group, slot.bundle)
                slot.group, slot.bundle, slot.wanted = group, bundle, wanted
        self._give_up([g for g in self._groups if all(slot.group != g for slot in self.slots)])

    def release(self) -> None:
        self._give_up(list(self._groups))

    def _give_up(self, groups: Sequence[PlacementGroup]) -> None:
        for group in groups:
            self._groups.remove(group)
            ray.util.remove_placement_group(group)
        for slot in self.slots:
            slot.home = None if slot.home and slot.home[0] in groups else slot.home

    def _can_return(
        self, slot: WorkerSlot, places: list[str | None], draining: Collection[str]
    ) -> bool:
        """Ray has found the room elsewhere by now, and two rooms would keep a machine idle."""
        if slot.home is None or (node := _node_of(*slot.home, nodes.alive())) is None:
            return False
        after = [node if each is slot else at for each, at in zip(self.slots, places, strict=True)]
        strategy = self._shape.strategy
        return node not in draining and not (
            strategy == "STRICT_SPREAD" and misplaced(strategy, after, ())
        )

    def _places(self) -> list[str | None]:
        alive = nodes.alive()
        return [_node_of(slot.group, slot.bundle, alive) for slot in self.slots]

    def _reserve(self, numbers: Sequence[int], wanted: str | None = None) -> PlacementGroup:
        shape = self._shape
        labels = [
            {**shape.labels_of(number), **({_NODE_LABEL: wanted} if wanted else {})}
            for number in numbers
        ]
        bundles = [dict(shape.resources) for _ in numbers]
        self._groups.append(
            ray.util.placement_group(
                bundles, shape.strategy, bundle_label_selector=labels if any(labels) else None
            )
        )
        return self._groups[-1]


def _node_of(group: PlacementGroup, bundle: int, alive: Collection[str]) -> str | None:
    node = ray.util.placement_group_table(group).get("bundles_to_node_id", {}).get(bundle)
    return node if node in alive else None
