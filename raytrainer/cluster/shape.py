"""How many workers, with what resources, and whether the cluster can ever hold them."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raytrainer import checks
from raytrainer.errors import ConfigError

Resources = Mapping[str, float]


@dataclass(frozen=True)
class Shape:
    least: int
    most: int
    resources: Resources  # Of one worker.
    strategy: str = "PACK"
    threads: int | None = None  # Known where the CPUs were asked for by number.
    labels: Sequence[dict[str, str]] = field(default=())  # One selector for each worker.

    @property
    def gpu(self) -> float:
        return self.resources.get("GPU", 0.0)

    def __str__(self) -> str:
        each = ", ".join(f"{amount:g} {name}" for name, amount in self.resources.items())
        return f"{self.least} worker{'s' * (self.least != 1)} with {each} each"


def is_scaling_config(value: Any) -> bool:
    return hasattr(value, "num_workers") and hasattr(value, "resources_per_worker")


def bounds(workers: Any) -> tuple[int, int]:
    count = workers.num_workers if is_scaling_config(workers) else workers
    least, most = count if isinstance(count, tuple) else (count, count)
    checks.whole("workers", least)
    checks.whole("workers", most, least)
    return int(least), int(most)


def cpus_needed(workers: Any) -> int:
    given = (workers.resources_per_worker or {}) if is_scaling_config(workers) else {}
    return math.ceil(bounds(workers)[1] * float(given.get("CPU", 1)))


def plan(
    workers: Any,
    device: str,
    alive: Sequence[Resources],
    more: Sequence[Resources] | None,
    own: bool,
) -> Shape:
    """The shape of a run, refused if the cluster can never hold it. `more` is from `growth`."""
    possible = [*alive, *(more or [])]
    if workers is None and device != "cpu" and _gpus(possible) and not _gpus(alive):
        workers = 1  # A default should not start every machine that the account allows.
    shape = choose(workers, device, alive if workers is None else possible, own)
    if more is not None:
        check_room(shape, possible)
    return shape


def choose(workers: Any, device: str, nodes: Sequence[Resources], own: bool) -> Shape:
    """`nodes` are the resources of the machines there are or can be; `own` is a private Ray."""
    gpus = _gpus(nodes) if device != "cpu" else 0
    if is_scaling_config(workers):
        least, most = bounds(workers)
        given = dict(workers.resources_per_worker or {})
        resources = {"CPU": 1.0, "GPU": float(workers.use_gpu or device == "cuda"), **given}
        if resources["GPU"] and device == "cpu":
            checks.refuse("device", device, "the ScalingConfig asks for GPUs: drop one of the two")
        if not any(resources.values()):
            checks.refuse("workers.resources_per_worker", given, "ask for some CPU or GPU")
        if kind := getattr(workers, "accelerator_type", None):
            resources[f"accelerator_type:{kind}"] = 0.001
        selector = getattr(workers, "label_selector", None) or []
        return Shape(
            least,
            most,
            {name: amount for name, amount in resources.items() if amount},
            workers.placement_strategy,
            int(given.get("CPU", 0)) or None,
            [selector] * most if isinstance(selector, dict) else selector,
        )
    count = workers or gpus or max(sum(node.get("CPU", 0) >= 1 for node in nodes), 1)
    if not gpus and device != "cuda":
        return Shape(count, count, {"CPU": 1.0}, "SPREAD" if workers is None else "PACK")
    sharing = math.ceil(count / gpus) if own and gpus else 1
    return Shape(count, count, {"CPU": 1.0, "GPU": math.floor(1e4 / sharing) / 1e4})


def room(shape: Shape, nodes: Sequence[Resources]) -> int:
    """How many such workers these machines hold."""
    each = [
        min(int(node.get(name, 0) / amount + 1e-6) for name, amount in shape.resources.items())
        for node in nodes
    ]
    if shape.strategy == "STRICT_PACK":
        return max(each, default=0)
    return sum(min(fit, 1) if shape.strategy == "STRICT_SPREAD" else fit for fit in each)


def check_room(shape: Shape, nodes: Sequence[Resources]) -> None:
    if (fit := room(shape, nodes)) < shape.least:
        totals = (f"{sum(n.get(name, 0) for n in nodes):g} {name}" for name in shape.resources)
        how = f" under {shape.strategy}" if shape.strategy.startswith("STRICT") else ""
        raise ConfigError(
            f"workers: the run needs {shape}, but the cluster has {' and '.join(totals)} in all, "
            f"which hold {fit}{how}, and it cannot grow beyond that. "
            "Ask for fewer, or add machines."
        )


def growth(alive: int) -> list[Resources] | None:
    """The machines that an autoscaler can still add: `None` if it can, but does not say which."""
    if "RAY_CLOUD_INSTANCE_ID" in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ:
        return None
    if "ANYSCALE_SESSION_ID" in os.environ:
        return None
    import yaml

    try:  # `ray up` leaves the cluster's file on the head.
        config = yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_text()) or {}
    except (OSError, yaml.YAMLError):
        return []
    spare = config.get("max_workers", 0) + 1 - alive
    if spare <= 0:
        return []
    kinds = [k for k in config.get("available_node_types", {}).values() if k.get("max_workers")]
    if not kinds or not all(kind.get("resources", {}).get("CPU") for kind in kinds):
        return None
    return [k["resources"] for k in kinds for _ in range(min(k["max_workers"], spare))]


def _gpus(nodes: Sequence[Resources]) -> int:
    return int(sum(node.get("GPU", 0) for node in nodes))
