"""Manages the Ray placement groups that reserve the workers' resources.

A bundle holds one worker, or one group of tensor peers, which thus share a machine. A group cannot
grow, shrink or leave a node. So a bundle that must move is replaced by a temporary group of its
own, and a group is removed once no worker uses it.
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
    """Holds the placement group bundle reserved for one worker, and the actor that now runs in it.

    If the bundle's node dies, Ray places the bundle on another node.
    """

    group: PlacementGroup
    bundle: int
    worker: str = ""
    actor: Any = None
    inherited: bool = False  # Its actor was started for an earlier trainer call.
    home: tuple[PlacementGroup, int] | None = None  # The original bundle, after a move.
    wanted: str | None = None  # The node selector with which its temporary group was requested.

    @property
    def placed(self) -> bool:
        """Whether Ray has reserved the resources of this slot's placement group."""
        return bool(ray.util.placement_group_table(self.group).get("state") == "CREATED")


class PlacementGroups:
    """Reserves the workers' bundles, and moves whole bundles of workers between placement groups.

    With `reserved`, the workers use the last bundles of a group that Tune has reserved.
    """

    def __init__(self, spec: ResourceSpec, reserved: PlacementGroup | None) -> None:
        self._spec = spec
        self._groups: list[PlacementGroup] = []
        if reserved is not None:
            numbers = range(len(reserved.bundle_specs))[-spec.min_bundles :]
            bundles = [(reserved, number) for number in numbers]
        else:
            # The minimum number of workers is reserved at once, so two runs cannot deadlock.
            core = self._reserve(range(spec.min_bundles))
            bundles = [(core, number) for number in range(spec.min_bundles)]
            bundles += [(self._reserve([n]), 0) for n in range(spec.min_bundles, spec.max_bundles)]
        self._bundles: list[list[WorkerSlot]] = []
        # The slots of one bundle always move together, so the first one stands for them all.
        self._first_slots: list[WorkerSlot] = []
        self.slots: list[WorkerSlot] = []
        for group, bundle in bundles:
            self._add_slots(group, bundle)

    def grow(self, workers: int) -> None:
        """Reserve further bundles, each in a group of its own, until there are `workers` slots."""
        while len(self.slots) < workers:
            self._add_slots(self._reserve([len(self._bundles)]), 0)

    def _add_slots(self, group: PlacementGroup, bundle: int) -> None:
        """Add a slot for each worker of a placement group's bundle."""
        self._bundles.append([WorkerSlot(group, bundle) for _ in range(self._spec.bundle_size)])
        self._first_slots.append(self._bundles[-1][0])
        self.slots += self._bundles[-1]

    def misplaced(self, draining: Collection[str]) -> list[WorkerSlot]:
        """Return the `WorkerSlot` of each worker that must move to another node.

        Such a worker is on a draining node, breaks `STRICT_PACK` or `STRICT_SPREAD`, waits for a
        placement group bundle with an outdated node selector, or was moved and can return to its
        original bundle.
        """
        strategy = self._spec.strategy
        if not (draining or strategy.startswith("STRICT") or any(s.home for s in self.slots)):
            return []
        slot_nodes = self._current_nodes()
        wrong = misplaced(strategy, slot_nodes, draining)

        def is_stale(number: int, slot: WorkerSlot) -> bool:
            alone = len(slot.group.bundle_specs) == 1 and slot.group in self._groups
            waits = slot_nodes[number] is None and alone
            return waits and slot.wanted != wanted_nodes(strategy, slot_nodes, number, draining)

        return [
            slot
            for number, first in enumerate(self._first_slots)
            if number in wrong
            or is_stale(number, first)
            or self._can_return(first, slot_nodes, draining)
            for slot in self._bundles[number]
        ]

    def move(self, slots: Sequence[WorkerSlot], draining: Collection[str]) -> None:
        """Give each worker slot a bundle on another node, such as when its own is draining.

        A slot returns to its original bundle if that is usable, and otherwise gets a new placement
        group. All slots of a bundle move with any one. The caller must then restart their actors.
        """
        spec, slot_nodes = self._spec, self._current_nodes()
        leaving = []
        for number, first in enumerate(self._first_slots):
            if not any(slot in slots for slot in self._bundles[number]):
                continue
            if (home := first.home) and self._can_return(first, slot_nodes, draining):
                for slot in self._bundles[number]:
                    (slot.group, slot.bundle), slot.home = home, None
            else:
                leaving.append(number)
        slot_nodes = [None if number in leaving else node for number, node in enumerate(slot_nodes)]
        packed = [n for n in leaving if n < spec.min_bundles and spec.strategy == "STRICT_PACK"]
        for numbers in filter(None, [packed, *([n] for n in leaving if n not in packed)]):
            wanted = wanted_nodes(spec.strategy, slot_nodes, numbers[0], draining)
            group = self._reserve(numbers, wanted)
            for bundle, number in enumerate(numbers):
                for slot in self._bundles[number]:
                    slot.home = slot.home or (slot.group, slot.bundle)
                    slot.group, slot.bundle, slot.wanted = group, bundle, wanted
        self._remove_groups(
            [g for g in self._groups if all(slot.group != g for slot in self.slots)]
        )

    def release(self) -> None:
        """Remove all placement groups that this object has reserved."""
        self._remove_groups(list(self._groups))

    def _remove_groups(self, groups: Sequence[PlacementGroup]) -> None:
        """Remove placement groups from Ray, which frees their resources.

        A worker that was moved off a bundle in one of these groups will no longer return to that
        bundle.
        """
        for group in groups:
            self._groups.remove(group)
            ray.util.remove_placement_group(group)
        for slot in self.slots:
            slot.home = None if slot.home and slot.home[0] in groups else slot.home

    def _can_return(
        self, slot: WorkerSlot, slot_nodes: list[str | None], draining: Collection[str]
    ) -> bool:
        """Return whether a worker that was moved off its original bundle can go back to it.

        Going back frees the temporary bundle. Holding both bundles would keep a machine idle.
        """
        if slot.home is None or (node := _node_of(*slot.home, nodes.alive())) is None:
            return False
        after = [
            node if other is slot else current
            for other, current in zip(self._first_slots, slot_nodes, strict=True)
        ]
        strategy = self._spec.strategy
        return node not in draining and not (
            strategy == "STRICT_SPREAD" and misplaced(strategy, after, ())
        )

    def _current_nodes(self) -> list[str | None]:
        """Return each bundle's node id, or None for a bundle that is not on a live node."""
        alive = nodes.alive()
        return [_node_of(slot.group, slot.bundle, alive) for slot in self._first_slots]

    def _reserve(self, numbers: Sequence[int], wanted: str | None = None) -> PlacementGroup:
        """Request a placement group for the bundles whose indices are `numbers`.

        `wanted` is a Ray label selector on node ids that restricts where the bundles may go.
        """
        spec = self._spec
        labels = [
            {**spec.labels_of(number), **({_NODE_LABEL: wanted} if wanted else {})}
            for number in numbers
        ]
        bundles = [spec.bundle for _ in numbers]
        self._groups.append(
            ray.util.placement_group(
                bundles, spec.strategy, bundle_label_selector=labels if any(labels) else None
            )
        )
        return self._groups[-1]


def _node_of(group: PlacementGroup, bundle: int, alive: Collection[str]) -> str | None:
    """Return the id of a placement group bundle's node, or None if it is on no live node."""
    node = ray.util.placement_group_table(group).get("bundles_to_node_id", {}).get(bundle)
    return node if node in alive else None
