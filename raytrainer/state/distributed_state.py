"""Gathers the training state from all ranks, and restores it on any number of ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.state_transfer import broadcast_state
from raytrainer.errors import ConfigError
from raytrainer.model.build import materialize_all
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import materialize
from raytrainer.state import checkpoint_schema
from raytrainer.state.parts import StateScope
from raytrainer.state.train_state import StateDict, TrainState

# These hold users' tensors, which must return to the device. Other parts place their own.
_USER_PARTS = ("optimization", "strategy", "callbacks", "remembered")
# These parts change without raising `Progress.change_count`, so ranks at equal counts may differ.
_UNCOUNTED_PARTS = ("agenda", "guards", "phases", "micro", "loss_plans", "ledger")
_PARTS_BY_PARAMETER = ("weights", "ema", "gradients")


@dataclass(frozen=True)
class DistributedState:
    """Gathers all ranks' `TrainState`s into one state, and loads that on any set of ranks.

    It implements `Checkpointable` for the `CheckpointManager`.
    """

    state: TrainState
    parallel: DataParallel

    @property
    def change_count(self) -> int:
        """Return a counter that goes up with every step or other change to the `TrainState`."""
        return self.state.progress.change_count

    @property
    def is_sharded(self) -> bool:
        """Return whether the optimizer state is split over the ranks, as in ZeRO-1 or FSDP."""
        return self.parallel.shards_optimizer_state

    @property
    def has_rank_local_state(self) -> bool:
        """Return whether the loader or `context().state` holds state that no other rank has."""
        return self.state.loader.has_local_state or self.state.worker_state.is_irreplaceable

    def why_unstorable(self) -> str:
        """Return why this rank's state cannot be serialized, or an empty string if it can."""
        try:
            for name, (part, _) in self.state.named_parts(self.parallel).items():
                nested_state.pack(part.state_dict(), name)
        except ConfigError as error:
            return str(error)
        return ""

    def gather_checkpoint_contents(self) -> CheckpointContents:
        """Return the weights and other training state that this rank must write to a checkpoint.

        This is a collective. The tensors in the result are not copies, so further training changes
        them.
        """
        staged_by_owners = ("parameter_states", *["gradients"] * self.state.layout.is_sharded)
        gathered = self.gather_state_dict(without=staged_by_owners)
        return checkpoint_schema.encode(self.state, self.parallel, gathered)

    def gather_state_dict(
        self, *, to_all: bool = False, is_current: bool = True, without: Sequence[str] = ()
    ) -> StateDict:
        """Gather the complete training state on rank 0, or with `to_all` on every rank.

        This is a collective. Local tensors are not copied, and the other ranks get an empty dict. A
        rank whose state is out of date passes `is_current=False`, and contributes nothing.
        `without` names the entries to leave out.
        """
        mesh, parts = self.parallel.mesh, self.state.named_parts(self.parallel)
        parts = {name: entry for name, entry in parts.items() if name not in without}
        receives = to_all or mesh.world.rank == 0
        unreplicated = [
            name for name, (_, scope) in parts.items() if scope is not StateScope.REPLICATED
        ]
        local = {name: parts[name][0].state_dict() for name in unreplicated} if is_current else {}
        by_rank = [
            broadcast_state(mesh.world, local, rank, receives) for rank in range(mesh.world.size)
        ]
        if not receives:
            return {}
        gathered = {
            name: part.state_dict() for name, (part, _) in parts.items() if name not in unreplicated
        }
        for name in unreplicated:
            if parts[name][1] is StateScope.PER_WORKER:
                gathered[name] = [states.get(name, []) for states in by_rank]
            else:
                gathered[name] = {
                    k: v for states in by_rank for k, v in states.get(name, {}).items()
                }
        gathered["on_device"] = _list_device_tensors(gathered, self.state.layout.device)
        return gathered | {
            "data": checkpoint_schema.data_identity(self.state),
            "workers": mesh.data.size,
        }

    def load_state_dict(self, gathered: StateDict) -> None:
        """Restore the whole `TrainState` from a state dict that was gathered from all ranks.

        If a large tensor is still in storage (a `LazyTensor`), only this rank's shard is read.
        """
        state, local = self.state, {}
        state.is_consistent = False
        for name, value in gathered.items():
            if name in _PARTS_BY_PARAMETER:
                local[name] = state.layout.take_all_shards(value)
            else:
                local[name] = (
                    value if name in ("parameter_states", "history") else materialize_all(value)
                )
        local = _restore_device_tensors(local, state.layout.device)
        self._load_parts(local, state.named_parts(self.parallel))
        state.is_consistent = True

    def load_rank_local_parts(self, gathered: StateDict) -> None:
        """Restore only this rank's metrics, loader state and `context().state`.

        Use this on a worker whose rank has changed, but whose other training state is up to date.
        """
        self._load_parts(gathered, ("tally", "bookmarks", "worker_state"))

    def broadcast_uncounted_parts(self) -> None:
        """Broadcast from rank 0 the training state whose changes `change_count` does not count.

        That counter normally shows whether a rank's training state is up to date. But some small
        state can change while the counter stays the same, such as the fp16 loss scale, the
        microbatch size and the actions that are due between steps.
        """
        parts = self.state.named_parts(self.parallel)
        local = {name: parts[name][0].state_dict() for name in _UNCOUNTED_PARTS}
        self._load_parts(self.parallel.mesh.world.broadcast_object(local), _UNCOUNTED_PARTS)

    def _load_parts(self, gathered: StateDict, names: Iterable[str]) -> None:
        """Load the entries `names` of a gathered state dict into this rank's `TrainState`.

        If there are fewer ranks than before, rank 0 also takes over the missing ranks' per-worker
        entries, such as their accumulated metrics.
        """
        parts, world = self.state.named_parts(self.parallel), self.parallel.mesh.world
        for name in names:
            (part, scope), value = parts[name], gathered[name]
            if scope is StateScope.PER_WORKER:
                inherited = value[world.size :] if world.rank == 0 else []
                assigned = value[world.rank : world.rank + 1] + inherited
                value = [share for shares in assigned for share in shares]
            part.load_state_dict(value)


def _list_device_tensors(gathered: StateDict, device: torch.device) -> dict[str, list[str]]:
    """Name the user-defined tensors on the accelerator, so that a load can put them back there.

    `gathered` is the training state from all ranks. The result maps an entry of it, such as
    "callbacks", or the key of a module's `_extra_state`, to the names of such tensors in that
    entry.
    """
    extra = {k: v for k, v in gathered["weights"].items() if k.endswith("_extra_state")}
    states = {name: gathered[name] for name in _USER_PARTS} | extra
    names_by_key = {
        key: [name for name, tensor in nested_state.pack(state)[1].items() if not tensor.is_cpu]
        for key, state in (states.items() if device.type != "cpu" else ())
    }
    return {key: names for key, names in names_by_key.items() if names}


def _restore_device_tensors(gathered: StateDict, device: torch.device) -> StateDict:
    """Return `gathered` with user-defined tensors, such as a callback's, back on the device.

    Only tensors that were on the accelerator when they were saved are moved. `gathered` itself is
    not changed.
    """
    placed = {**gathered, "weights": dict(gathered["weights"])}
    for key, names in gathered["on_device"].items():
        if key in (holder := placed if key in _USER_PARTS else placed["weights"]):
            data, tensors = nested_state.pack(holder[key])
            moved = {name: materialize(tensors[name]).to(device) for name in names}
            holder[key] = nested_state.unpack(data, tensors | moved)
    return placed
