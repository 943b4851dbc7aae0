"""Validates `context_parallel` and `tensor_parallel`, and chooses workers in whole sets of peers.

Peers are the workers that get the same microbatches, and split their sequences and layers. A set of
peers has consecutive ranks. Within it, each run of `tensor_parallel` ranks is on one machine.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from raytrainer.distributed.factory import fsdp_of
from raytrainer.distributed.tensor_parallel.config import TensorParallel
from raytrainer.errors import ConfigError
from raytrainer.utils import validation


@dataclass(frozen=True)
class PeerLayout:
    """Holds the numbers of workers that share each sequence and each layer."""

    context: int = 1
    tensor: int = 1

    @classmethod
    def of(cls, settings: Any) -> PeerLayout:
        """Validate and return the layout of a trainer or of a `WorkerConfig`."""
        validation.check_integer("context_parallel", settings.context_parallel)
        tensor = as_tensor_parallel(settings.tensor_parallel)
        return cls(int(settings.context_parallel), int(tensor.size))

    @property
    def size(self) -> int:
        """The number of workers in a set of peers."""
        return self.context * self.tensor

    def __str__(self) -> str:
        sizes = {"context_parallel": self.context, "tensor_parallel": self.tensor}
        return " with ".join(f"{name}={size}" for name, size in sizes.items() if size > 1)

    def check_workers(self, min_workers: int, max_workers: int) -> None:
        """Raise `ConfigError` unless both bounds of `workers` are whole sets of peers."""
        if self.size == 1:
            return
        if min_workers == 0:
            fix = f"{self} needs several processes. Use a multiple of {self.size}"
            validation.refuse("workers", 0, fix)
        if min_workers % self.size or max_workers % self.size:
            is_elastic = min_workers != max_workers
            subject = "each bound" if is_elastic else "it"
            validation.refuse(
                "workers",
                (min_workers, max_workers) if is_elastic else min_workers,
                f"{subject} counts all workers, so under {self} use a multiple of {self.size}",
            )

    def check_launcher(self, world_size: int, local_world_size: int | None) -> None:
        """Raise `ConfigError` unless a launcher's processes form whole sets of peers.

        `local_world_size` is the number of processes on one machine, if the launcher tells it.
        """
        if world_size % self.size:
            raise ConfigError(
                f"{self} needs a multiple of {self.size} workers, but the launcher has started "
                f"{world_size}."
            )
        if local_world_size is not None and local_world_size % self.tensor:
            raise ConfigError(
                f"tensor_parallel={self.tensor} needs a multiple of {self.tensor} workers on each "
                "machine, since tensor peers share one, but the launcher has started "
                f"{local_world_size} on one."
            )

    def check_strategy(self, strategy: Any, deterministic: bool, workers: Any) -> None:
        """Raise `ConfigError` if the trainer's other settings cannot work with this layout."""
        if self.size == 1:
            return
        fsdp = fsdp_of(strategy)
        if fsdp is None and strategy != "ddp":
            shown = strategy if isinstance(strategy, str) else type(strategy).__name__
            validation.refuse("strategy", shown, f'under {self}, use "ddp", "fsdp" or rt.FSDP(...)')
        if deterministic:
            reason = f"{self} adds partial results in an order that depends on the layout"
            validation.refuse("deterministic", True, f"{reason}. Drop one of the two")
        if fsdp and isinstance(workers, int) and workers // self.tensor % fsdp.replicas:
            fix = f"it must divide workers / tensor_parallel, which is {workers // self.tensor}"
            validation.refuse("FSDP.replicas", fsdp.replicas, fix)

    def check_lockstep(self, lockstep: bool) -> None:
        """Raise `ConfigError` if the learner's step runs collectives of its own among peers."""
        if lockstep and self.size > 1:
            reason = f"under {self}, peers hold the same samples, which a collective would repeat"
            validation.refuse("lockstep", True, f"{reason}. Drop one of the two")


UNSPLIT = PeerLayout()


class Candidate(NamedTuple):
    """Describes a worker that is ready to get a rank."""

    node: str
    change_count: int | None = None  # How advanced its training state is, if it is consistent.
    has_trained: bool = False  # If so, it may hold a part of the in-memory replica.
    is_standby: bool = False

    @property
    def priority(self) -> tuple[int, bool, bool]:
        """A key that is greater for a worker whose memory or placement is worth more."""
        change_count = -1 if self.change_count is None else self.change_count
        return change_count, self.has_trained, not self.is_standby


def choose_members(
    candidates: Sequence[Candidate], peers: PeerLayout, limit: int | None = None
) -> list[int]:
    """Return, in ascending order, the indices of the most candidates that form whole sets of peers.

    They are a multiple of `peers.tensor` on each node, a multiple of `peers.size` in all, and at
    most `limit`. Workers with newer training state are preferred, and then earlier ones.
    """
    by_node: dict[str, list[int]] = defaultdict(list)
    for index in sorted(range(len(candidates)), key=lambda i: candidates[i].priority, reverse=True):
        by_node[candidates[index].node].append(index)
    tensor_groups = [
        indices[start : start + peers.tensor]
        for indices in by_node.values()
        for start in range(0, len(indices) - peers.tensor + 1, peers.tensor)
    ]
    tensor_groups.sort(key=lambda group: [candidates[i].priority for i in group], reverse=True)
    count = len(tensor_groups) if limit is None else min(len(tensor_groups), limit // peers.tensor)
    return sorted(i for group in tensor_groups[: count - count % peers.context] for i in group)


def choose_savers(candidates: Sequence[Candidate], peers: PeerLayout) -> list[int]:
    """Return the indices of the candidates that save a last checkpoint before the run ends.

    They train no step, so they need only be whole groups of tensor peers. A worker without state is
    taken only to complete such a group. The result is empty if no such group has a state to save.
    """
    tensor_only = PeerLayout(tensor=peers.tensor)
    usable = [candidates[index] for index in choose_members(candidates, tensor_only)]
    holders = Counter(worker.node for worker in usable if worker.change_count is not None)
    groups = sum(math.ceil(count / peers.tensor) for count in holders.values())
    return choose_members(candidates, tensor_only, groups * peers.tensor)


def as_tensor_parallel(setting: Any) -> TensorParallel:
    """Validate the `tensor_parallel` setting, which may be a number, and return it as an object."""
    if isinstance(setting, TensorParallel):
        return setting
    if not hasattr(setting, "__index__"):
        fix = "use a whole number, or rt.TensorParallel(size, plan)"
        validation.refuse("tensor_parallel", setting, fix)
    validation.check_integer("tensor_parallel", setting)
    return TensorParallel(int(setting))
