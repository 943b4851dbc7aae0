"""Fits a trial's reserved bundles to its peers, which the sweep's `settings` function may vary."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raytrainer.config import TrainerConfig
from raytrainer.errors import ConfigError
from raytrainer.runtime.peer_layout import PeerLayout
from raytrainer.runtime.ray import resources
from raytrainer.runtime.ray.resources import Resources, ResourceSpec

# For each trainable of this process, the function from a config to the trial's settings. Tune
# stores the trainable, which must therefore hold neither the user's functions nor secrets.
settings_by_trainable: dict[str, Callable[[dict[str, Any]], TrainerConfig]] = {}


def peers_to_reserve(trainable_id: str, config: dict[str, Any], default: PeerLayout) -> PeerLayout:
    """Return the layout of peers in the trial with `config`, or `default` if that is unknown.

    Tune also asks with configs that are empty or not yet sampled. An error in the settings is left
    for the trial to report.
    """
    with contextlib.suppress(Exception):
        if config and trainable_id in settings_by_trainable:
            return PeerLayout.of(settings_by_trainable[trainable_id](config))
    return default


def reserved_resources(
    settings: TrainerConfig, peers: PeerLayout, bundles: Sequence[Resources]
) -> ResourceSpec:
    """Return the number of a trial's workers, and the resources that Tune has reserved for each.

    The workers take the last of `bundles`, which are those of the trial's placement group.
    """
    workers = settings.workers or peers.size
    spec = resources.choose_spec(workers, str(settings.device), [], is_private=False)
    spec, last = replace(spec, max_workers=spec.min_workers), bundles[-1]
    size, remainder = divmod(spec.min_workers, sum(map(_is_for_workers, bundles)) or 1)
    if size > 1 and not remainder and last.get("CPU", 0) >= size * spec.resources.get("CPU", 0):
        if resources.is_scaling_config(workers):
            return replace(spec, bundle_size=size)
        shares = {name: amount / size for name, amount in last.items()}
        return replace(spec, resources=shares, bundle_size=size)
    if len(bundles) < spec.min_workers:
        raise ConfigError(
            f"A trial has {len(bundles)} bundles for {spec.min_workers} workers. The "
            "trainable declares its own resources: set `workers` instead of tune.with_resources."
        )
    return replace(spec, resources=last)


def check_reserved(spec: ResourceSpec, peers: PeerLayout, machines: int) -> None:
    """Raise `ConfigError` unless a trial's workers, which `spec` describes, can form its `peers`.

    `machines` is the number of the cluster's nodes.
    """
    if spec.min_workers % peers.size or (machines > 1 and spec.bundle_size % peers.tensor):
        raise ConfigError(
            f"A trial with {peers} cannot use the {spec.min_workers} workers that Tune has "
            f"reserved for it, in bundles of {spec.bundle_size}. Tune reserves them once, so these "
            "sizes must not grow while a trial runs."
        )


def _is_for_workers(bundle: Mapping[str, float]) -> bool:
    """Return whether a bundle reserves more than the place of the trial's driver."""
    return any(amount and not name.startswith("node:") for name, amount in bundle.items())
