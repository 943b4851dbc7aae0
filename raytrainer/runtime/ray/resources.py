"""Decides how many workers a run gets, with what resources, and whether the cluster fits them."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raytrainer.errors import ConfigError
from raytrainer.runtime.peer_layout import UNSPLIT, PeerLayout
from raytrainer.utils import validation

Resources = Mapping[str, float]


@dataclass(frozen=True)
class ResourceSpec:
    """Holds a run's minimum and maximum worker counts, resources and placement strategy."""

    min_workers: int
    max_workers: int
    resources: Resources  # The resources of one worker.
    strategy: str = "PACK"
    threads: int | None = None  # This is set if the user gave a number of CPUs or threads.
    labels: Sequence[dict[str, str]] = field(default=())  # One selector for each worker.
    warning: str = ""  # A warning, if the user may have meant other resources.
    cpus: int | None = None  # The CPUs that the workers share, if not all of their machine's.
    bundle_size: int = 1  # The workers that share a placement group bundle, and so a machine.
    standby_workers: int = 0  # These come on top of `max_workers`, in whole bundles.

    @property
    def gpu(self) -> float:
        """The number of GPUs for each worker, which may be a fraction."""
        return self.resources.get("GPU", 0.0)

    @property
    def min_bundles(self) -> int:
        """The number of bundles that hold the minimum number of workers."""
        return self.min_workers // self.bundle_size

    @property
    def max_bundles(self) -> int:
        """The number of bundles that hold the maximum number of workers."""
        return self.max_workers // self.bundle_size

    @property
    def bundle(self) -> dict[str, float]:
        """The resources of one bundle, which are those of all its workers."""
        bundle = {name: amount * self.bundle_size for name, amount in self.resources.items()}
        if self.gpu < 1 < bundle.get("GPU", 0):  # Ray takes a fraction only of a single GPU.
            bundle["GPU"] = float(math.ceil(self.bundle_size / int(1 / self.gpu + 1e-6)))
        return bundle

    def labels_of(self, bundle: int) -> dict[str, str]:
        """Return the Ray label selector that restricts the nodes of the bundle with this index.

        A standby worker has the last worker's selector.
        """
        worker = min(bundle * self.bundle_size, self.max_workers - 1)
        return dict(self.labels[worker]) if self.labels else {}

    def __str__(self) -> str:
        amounts = ", ".join(f"{amount:g} {name}" for name, amount in self.resources.items())
        return f"{self.min_workers} worker{'s' * (self.min_workers != 1)} with {amounts} each"


def is_scaling_config(value: Any) -> bool:
    """Return whether `value` looks like a Ray Train `ScalingConfig`."""
    return hasattr(value, "num_workers") and hasattr(value, "resources_per_worker")


def worker_bounds(workers: Any) -> tuple[int, int]:
    """Validate the `workers` setting, and return its minimum and maximum counts."""
    count = workers.num_workers if is_scaling_config(workers) else workers
    min_workers, max_workers = count if isinstance(count, tuple) else (count, count)
    validation.check_integer("workers", min_workers)
    validation.check_integer("workers", max_workers, min_workers)
    return int(min_workers), int(max_workers)


def cpus_needed(workers: Any, standby_workers: int = 0) -> int:
    """Return the total CPUs for the most workers that `workers` allows, and those on standby."""
    given = (workers.resources_per_worker or {}) if is_scaling_config(workers) else {}
    return math.ceil((worker_bounds(workers)[1] + standby_workers) * float(given.get("CPU", 1)))


def plan_resources(
    workers: Any,
    device: str,
    alive: Sequence[Resources],
    addable: Sequence[Resources] | None,
    is_private: bool,
    peers: PeerLayout = UNSPLIT,
    standby_workers: int = 0,
) -> ResourceSpec:
    """Return a run's worker counts and resources, or raise `ConfigError` if they can never fit.

    `alive` has the resources of each live node, and `addable` those of each node that an autoscaler
    can add, or None if unknown. `is_private` means a local Ray that raytrainer has started.
    """
    possible = [*alive, *(addable or [])]
    if workers is None and device != "cpu" and _count_gpus(possible) and not _count_gpus(alive):
        workers = peers.size  # A default should not start every machine that the account allows.
    spec = choose_spec(workers, device, alive if workers is None else possible, is_private, peers)
    if addable is not None:
        check_capacity(spec, possible)
    spec = with_standby(spec, standby_workers, None if addable is None else possible)
    if addable is not None or spec.gpu or device != "auto" or is_scaling_config(workers):
        return spec
    advice = (
        "The cluster has no GPU now, and does not say whether it can add any. Pass "
        'device="cuda" to wait for GPUs, or device="cpu"'
    )
    if not any(node.get("CPU") for node in alive):
        raise ConfigError(f"{advice} to wait for CPUs, of which it has none either.")
    return replace(spec, warning=f"This run is on CPUs. {advice} if that is meant.")


def with_standby(
    spec: ResourceSpec, standby_workers: int, nodes: Sequence[Resources] | None
) -> ResourceSpec:
    """Return `spec` with as many of the standby workers as `nodes` can hold beside the workers.

    `nodes` is None if the cluster may grow to any size.
    """
    wanted = whole_bundles(standby_workers, spec.bundle_size)
    room = wanted if nodes is None else max(worker_capacity(spec, nodes) - spec.max_workers, 0)
    if room >= wanted:
        return replace(spec, standby_workers=wanted)
    warning = (
        f"Recovery(standby_workers={standby_workers}): beside {spec.max_workers} workers, the "
        f"cluster has the resources for {room} more, so the run keeps {room} on standby."
    )
    return replace(spec, standby_workers=room, warning=f"{spec.warning} {warning}".strip())


def whole_bundles(workers: int, bundle_size: int) -> int:
    """Round a number of workers up to a multiple of the workers in one bundle."""
    return math.ceil(workers / bundle_size) * bundle_size


def choose_spec(
    workers: Any,
    device: str,
    nodes: Sequence[Resources],
    is_private: bool,
    peers: PeerLayout = UNSPLIT,
) -> ResourceSpec:
    """Turn the `workers` and `device` settings into worker counts and resources per worker.

    `nodes` holds the resources of the machines that exist or can be added. `is_private` says that
    the cluster is a local Ray that raytrainer has started, so workers may share a GPU. The tensor
    peers of the layout `peers` share a bundle.
    """
    gpus = _count_gpus(nodes) if device != "cpu" else 0
    if is_scaling_config(workers):
        min_workers, max_workers = worker_bounds(workers)
        given = dict(workers.resources_per_worker or {})
        resources = {"CPU": 1.0, "GPU": float(workers.use_gpu or device == "cuda"), **given}
        if resources["GPU"] and device == "cpu":
            validation.refuse(
                "device", device, "the ScalingConfig asks for GPUs: drop one of the two"
            )
        if not any(resources.values()):
            validation.refuse("workers.resources_per_worker", given, "ask for some CPU or GPU")
        if accelerator := getattr(workers, "accelerator_type", None):
            resources[f"accelerator_type:{accelerator}"] = 0.001
        selector = getattr(workers, "label_selector", None) or []
        labels = [selector] * max_workers if isinstance(selector, dict) else selector
        if any(own != labels[rank - rank % peers.tensor] for rank, own in enumerate(labels)):
            fix = f"tensor peers share a machine, so give each {peers.tensor} in a row one selector"
            validation.refuse("workers.label_selector", selector, fix)
        return ResourceSpec(
            min_workers,
            max_workers,
            {name: amount for name, amount in resources.items() if amount},
            workers.placement_strategy,
            int(given.get("CPU", 0)) or None,
            labels,
            bundle_size=peers.tensor,
        )
    count = workers or _default_count(gpus, nodes, peers)
    if not gpus and device != "cuda":
        strategy = "SPREAD" if workers is None else "PACK"
        return ResourceSpec(count, count, {"CPU": 1.0}, strategy, bundle_size=peers.tensor)
    sharing = math.ceil(count / gpus) if is_private and gpus else 1
    resources = {"CPU": 1.0, "GPU": math.floor(1e4 / sharing) / 1e4}
    # Workers that share GPUs are on one machine anyway, and larger bundles might not fit the GPUs.
    return ResourceSpec(count, count, resources, bundle_size=peers.tensor if sharing == 1 else 1)


def _default_count(gpus: int, nodes: Sequence[Resources], peers: PeerLayout) -> int:
    """Return the number of workers for `workers=None`, which must be whole sets of `peers`.

    That is one for each GPU. Without GPUs, it is one group of tensor peers for each machine, and at
    least one set of peers.
    """
    if gpus % peers.size:
        validation.refuse(
            "workers",
            None,
            f"the default is one for each GPU, which makes {gpus}, but {peers} needs a multiple "
            f"of {peers.size}. Give the number",
        )
    machines = sum(node.get("CPU", 0) >= peers.tensor for node in nodes)
    return gpus or max(machines // peers.context, 1) * peers.size


def worker_capacity(spec: ResourceSpec, nodes: Sequence[Resources]) -> int:
    """Return how many workers fit on `nodes`, given `spec`'s resources and placement strategy.

    Only whole bundles count.
    """
    fit_per_node = [
        min(int(node.get(name, 0) / amount + 1e-6) for name, amount in spec.bundle.items())
        for node in nodes
    ]
    if spec.strategy == "STRICT_PACK":
        return max(fit_per_node, default=0) * spec.bundle_size
    if spec.strategy == "STRICT_SPREAD":
        fit_per_node = [min(fit, 1) for fit in fit_per_node]
    return sum(fit_per_node) * spec.bundle_size


def matches(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Return whether a node's `labels` satisfy every condition of a Ray label selector.

    A condition is a value, `in(a,b)`, or either of these negated by a leading `!`.
    """

    def holds(key: str, condition: str) -> bool:
        wanted = condition.removeprefix("!")
        values = wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted]
        return (labels.get(key) in [v.strip() for v in values]) != condition.startswith("!")

    return all(holds(*requirement) for requirement in selector.items())


def check_capacity(spec: ResourceSpec, nodes: Sequence[Resources]) -> None:
    """Raise `ConfigError` if `nodes` cannot fit the minimum number of workers."""
    if (fit := worker_capacity(spec, nodes)) < spec.min_workers:
        totals = (f"{sum(n.get(name, 0) for n in nodes):g} {name}" for name in spec.resources)
        how = f" under {spec.strategy}" if spec.strategy.startswith("STRICT") else ""
        if worker_capacity(replace(spec, bundle_size=1), nodes) > fit:
            how += f" since tensor_parallel={spec.bundle_size} puts as many on one machine"
        raise ConfigError(
            f"workers: the run needs {spec}, but the cluster has {' and '.join(totals)} in all, "
            f"which hold {fit}{how}, and it cannot grow beyond that. "
            "Ask for fewer, or add machines."
        )


def misplaced(strategy: str, places: Sequence[str | None], draining: Collection[str]) -> set[int]:
    """Return the indices of the bundles that must move, given each one's node id in `places`.

    A bundle must move if its node is draining or it breaks `STRICT_SPREAD` or `STRICT_PACK`. Of two
    bundles that clash under such a strategy, the one with the lower index stays.
    """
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
    """Return a Ray label selector for the node ids to which bundle `number` may move.

    That is the other bundles' node under `STRICT_PACK`, and any node but theirs under
    `STRICT_SPREAD`. `places` has each bundle's node id. Returns None if any node will do.
    """
    gone = {number, *misplaced(strategy, places, draining)}
    others = [node for other, node in enumerate(places) if node and other not in gone]
    if not others or not strategy.startswith("STRICT"):
        return None
    return others[0] if strategy == "STRICT_PACK" else f"!in({','.join(sorted(others))})"


def addable_nodes(
    alive: int, variables: Collection[str], config_text: str | None
) -> list[Resources] | None:
    """Return the resources of each machine that an autoscaler can still add, or None if unknown.

    `variables` are the names in the head node's environment. `config_text` is the autoscaler's YAML
    config, or `None` if that cannot be read.
    """
    kuberay = {"RAY_CLOUD_INSTANCE_ID", "KUBERNETES_SERVICE_HOST"} <= set(variables)
    if config_text is None or kuberay or "ANYSCALE_SESSION_ID" in variables:
        return None
    import yaml

    try:
        config = yaml.safe_load(config_text) or {}
    except yaml.YAMLError:
        return []
    spare = config.get("max_workers", 0) + 1 - alive
    if spare <= 0:
        return []
    node_types = [
        k for k in config.get("available_node_types", {}).values() if k.get("max_workers")
    ]
    if not node_types or not all(kind.get("resources", {}).get("CPU") for kind in node_types):
        return None
    return [k["resources"] for k in node_types for _ in range(min(k["max_workers"], spare))]


def _count_gpus(nodes: Sequence[Resources]) -> int:
    """Return the total number of GPUs on `nodes`."""
    return int(sum(node.get("GPU", 0) for node in nodes))
