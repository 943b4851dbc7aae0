"""How many workers, with what resources, and whether the cluster can ever hold them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.utils import validation

Resources = Mapping[str, float]


@dataclass(frozen=True)
class ResourceSpec:
    least: int
    most: int
    resources: Resources  # Of one worker.
    strategy: str = "PACK"
    threads: int | None = None  # Known where the CPUs were asked for by number.
    labels: Sequence[dict[str, str]] = field(default=())  # One selector for each worker.
    doubt: str = ""  # Why the user may have meant another.
    cpus: int | None = None  # That the workers' threads share, where not all of their machine's.

    @property
    def gpu(self) -> float:
        return self.resources.get("GPU", 0.0)

    def labels_of(self, worker: int) -> dict[str, str]:
        return dict(self.labels[worker]) if self.labels else {}

    def __str__(self) -> str:
        each = ", ".join(f"{amount:g} {name}" for name, amount in self.resources.items())
        return f"{self.least} worker{'s' * (self.least != 1)} with {each} each"


def is_scaling_config(value: Any) -> bool:
    return hasattr(value, "num_workers") and hasattr(value, "resources_per_worker")


def bounds(workers: Any) -> tuple[int, int]:
    count = workers.num_workers if is_scaling_config(workers) else workers
    least, most = count if isinstance(count, tuple) else (count, count)
    validation.check_integer("workers", least)
    validation.check_integer("workers", most, least)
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
) -> ResourceSpec:
    """The shape of a run, refused if the cluster can never hold it. `more` is from `growth`."""
    possible = [*alive, *(more or [])]
    if workers is None and device != "cpu" and _gpus(possible) and not _gpus(alive):
        workers = 1  # A default should not start every machine that the account allows.
    shape = choose(workers, device, alive if workers is None else possible, own)
    if more is not None:
        check_room(shape, possible)
    if more is not None or shape.gpu or device != "auto" or is_scaling_config(workers):
        return shape
    doubt = (
        "The cluster has no GPU now, and does not say whether it can add any. Pass "
        'device="cuda" to wait for GPUs, or device="cpu"'
    )
    if not any(node.get("CPU") for node in alive):
        raise ConfigError(f"{doubt} to wait for CPUs, of which it has none either.")
    return replace(shape, doubt=f"This run is on CPUs. {doubt} if that is meant.")


def choose(workers: Any, device: str, nodes: Sequence[Resources], own: bool) -> ResourceSpec:
    """`nodes` are the resources of the machines there are or can be; `own` is a private Ray."""
    gpus = _gpus(nodes) if device != "cpu" else 0
    if is_scaling_config(workers):
        least, most = bounds(workers)
        given = dict(workers.resources_per_worker or {})
        resources = {"CPU": 1.0, "GPU": float(workers.use_gpu or device == "cuda"), **given}
        if resources["GPU"] and device == "cpu":
            validation.refuse(
                "device", device, "the ScalingConfig asks for GPUs: drop one of the two"
            )
        if not any(resources.values()):
            validation.refuse("workers.resources_per_worker", given, "ask for some CPU or GPU")
        if kind := getattr(workers, "accelerator_type", None):
            resources[f"accelerator_type:{kind}"] = 0.001
        selector = getattr(workers, "label_selector", None) or []
        return ResourceSpec(
            least,
            most,
            {name: amount for name, amount in resources.items() if amount},
            workers.placement_strategy,
            int(given.get("CPU", 0)) or None,
            [selector] * most if isinstance(selector, dict) else selector,
        )
    count = workers or gpus or max(sum(node.get("CPU", 0) >= 1 for node in nodes), 1)
    if not gpus and device != "cuda":
        return ResourceSpec(count, count, {"CPU": 1.0}, "SPREAD" if workers is None else "PACK")
    sharing = math.ceil(count / gpus) if own and gpus else 1
    return ResourceSpec(count, count, {"CPU": 1.0, "GPU": math.floor(1e4 / sharing) / 1e4})


def room(shape: ResourceSpec, nodes: Sequence[Resources]) -> int:
    """How many such workers these machines hold."""
    each = [
        min(int(node.get(name, 0) / amount + 1e-6) for name, amount in shape.resources.items())
        for node in nodes
    ]
    if shape.strategy == "STRICT_PACK":
        return max(each, default=0)
    return sum(min(fit, 1) if shape.strategy == "STRICT_SPREAD" else fit for fit in each)


def matches(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """By Ray's forms: `a`, `in(a,b)`, and either after `!`."""

    def holds(key: str, condition: str) -> bool:
        wanted = condition.removeprefix("!")
        values = wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted]
        return (labels.get(key) in [v.strip() for v in values]) != condition.startswith("!")

    return all(holds(*each) for each in selector.items())


def check_room(shape: ResourceSpec, nodes: Sequence[Resources]) -> None:
    if (fit := room(shape, nodes)) < shape.least:
        totals = (f"{sum(n.get(name, 0) for n in nodes):g} {name}" for name in shape.resources)
        how = f" under {shape.strategy}" if shape.strategy.startswith("STRICT") else ""
        raise ConfigError(
            f"workers: the run needs {shape}, but the cluster has {' and '.join(totals)} in all, "
            f"which hold {fit}{how}, and it cannot grow beyond that. "
            "Ask for fewer, or add machines."
        )


def misplaced(strategy: str, places: Sequence[str | None], draining: Collection[str]) -> set[int]:
    """The workers that must leave their node. Of two that clash, the earlier one stays."""
    wrong: set[int] = set()
    taken: list[str] = []
    for number, node in enumerate(places):
        clashes = {
            "STRICT_SPREAD": node in taken,
            "STRICT_PACK": bool(taken) and node not in taken,
        }
        if node is not None and (node in draining or clashes.get(strategy)):
            wrong.add(number)
        elif node is not None:
            taken.append(node)
    return wrong


def wanted_nodes(
    strategy: str, places: Sequence[str | None], number: int, draining: Collection[str]
) -> str | None:
    """A selector of the nodes where that worker keeps a strict strategy, beside the others."""
    gone = {number, *misplaced(strategy, places, draining)}
    others = [node for each, node in enumerate(places) if node and each not in gone]
    if not others or not strategy.startswith("STRICT"):
        return None
    return others[0] if strategy == "STRICT_PACK" else f"!in({','.join(sorted(others))})"


def growth(alive: int, variables: Collection[str], file: str | None) -> list[Resources] | None:
    """The machines that an autoscaler can still add: `None` if it can, but does not say which.

    `variables` are the names in the head's environment, and `file` the text of the cluster's,
    or `None` if that cannot be read.
    """
    kuberay = {"RAY_CLOUD_INSTANCE_ID", "KUBERNETES_SERVICE_HOST"} <= set(variables)
    if file is None or kuberay or "ANYSCALE_SESSION_ID" in variables:
        return None
    import yaml

    try:
        config = yaml.safe_load(file) or {}
    except yaml.YAMLError:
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
