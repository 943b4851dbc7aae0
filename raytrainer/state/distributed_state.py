"""Gathers the training state from all ranks, and restores it on any number of ranks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from raytrainer.checkpoint.contents import CheckpointContents
from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.state_transfer import HOST, broadcast_state, gather_state
from raytrainer.errors import ConfigError
from raytrainer.model.build import materialize_all
from raytrainer.model.load import weight_destinations
from raytrainer.optim.parameter_states import ParameterStates
from raytrainer.optim.state_dict import loads_onto_parameters, nested_optimizers
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import materialize
from raytrainer.state import checkpoint_schema
from raytrainer.state.parts import StateScope
from raytrainer.state.train_state import StateDict, TrainState

# These hold users' tensors, which must return to the device. Other parts place their own.
_USER_PARTS = ("optimization", "strategy", "callbacks", "remembered", "extra_state")
# These parts change without raising `Progress.change_count`, so ranks at equal counts may differ.
_UNCOUNTED_PARTS = ("agenda", "guards", "phases", "micro", "loss_plans", "ledger")
_RANK_LOCAL_PARTS = ("tally", "bookmarks", "worker_state")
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
        # The optimizer state is too large to pass through one rank's host memory.
        is_apart = to_all and parts.pop("parameter_states", None) is not None
        scopes = {n: scope for n, (_, scope) in parts.items() if scope is not StateScope.REPLICATED}
        local = {name: parts[name][0].state_dict() for name in scopes} if is_current else {}
        gathered = _gather_parts(mesh, local, scopes)
        if to_all:
            gathered = broadcast_state(mesh.world, gathered, 0)
        elif mesh.world.rank != 0:
            return {}
        if is_apart:
            gathered["parameter_states"] = self._all_gather_parameter_states()
        gathered = {n: p.state_dict() for n, (p, _) in parts.items() if n not in scopes} | gathered
        gathered["on_device"] = _list_device_tensors(gathered, self.state.layout.device)
        return gathered | {
            "data": checkpoint_schema.data_identity(self.state),
            "workers": mesh.data.size,
        }

    def _all_gather_parameter_states(self) -> dict[tuple[int, str], Any]:
        """Return the optimizer state of every parameter. This is a collective.

        If every rank holds all of it, nothing is sent. Otherwise the other ranks' shares are kept
        in host memory, since the device may have no room for them.
        """
        world, states = (
            self.parallel.mesh.world,
            ParameterStates(self.state.optimizers, self.parallel),
        )
        if self.parallel.survives_worker_loss:
            return states.state_dict(all_owned=True)
        own, device = states.state_dict(), self.state.layout.device
        gathered: dict[tuple[int, str], Any] = {}
        for rank, has_share in enumerate(world.all_gather_object(bool(own))):
            if has_share:
                gathered |= broadcast_state(world, own, rank, device=device, into=HOST)
        return gathered

    def broadcast_stored(self, stored: StateDict) -> StateDict:
        """Read rank 0's state dict from a checkpoint, and return it on all ranks.

        This is a collective. The weights are written straight into the model, and the optimizer
        state and the EMA go to the device, so no rank holds them all in host memory.
        """
        state, device = self.state, self.state.layout.device
        into: StateDict = {"weights": weight_destinations(state.model)}
        if stored:
            kinds = zip(state.optimizers.optimizers, stored["optimization"]["kinds"], strict=False)
            resumed = {
                number
                for number, (optimizer, kind) in enumerate(kinds)
                if type(optimizer).__name__ == kind and loads_onto_parameters(optimizer)
            }
            into["parameter_states"] = {
                key: device for key in stored["parameter_states"] if key[0] in resumed
            }
            into["ema"] = device if state.ema.is_enabled else HOST
        world = self.parallel.mesh.world
        return dict(broadcast_state(world, stored, 0, device=device, into=into))

    def broadcast_gathered(self, gathered: StateDict | None, *, keep: bool, overwrite: bool) -> Any:
        """Return rank 0's gathered state dict on the ranks that `keep` it. This is a collective.

        With `overwrite`, this rank's own state is given up first, and the new one takes its place
        on the device. Otherwise the new state arrives in host memory, so that the old one is intact
        if the transfer fails.
        """
        state = self.state
        into: Any = HOST
        if overwrite:
            state.is_consistent, state.ema.averages = False, {}
            for optimizer in state.optimizers.optimizers:
                for layer in nested_optimizers(optimizer).values():
                    getattr(layer, "state", {}).clear()
            into = {"weights": weight_destinations(state.model)}
            if self.is_sharded:  # This rank will take only its share.
                into["parameter_states"] = HOST
        world, device = self.parallel.mesh.world, state.layout.device
        return broadcast_state(world, gathered, 0, keep, device=device, into=into)

    def broadcast_rank_local_parts(self, gathered: StateDict | None) -> StateDict:
        """Broadcast the entries of rank 0's `gathered` that `load_rank_local_parts` loads.

        This is a collective.
        """
        parts = gathered and {name: gathered[name] for name in _RANK_LOCAL_PARTS}
        return dict(broadcast_state(self.parallel.mesh.world, parts, 0))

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
        self._load_parts(gathered, _RANK_LOCAL_PARTS)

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
        parts, data = self.state.named_parts(self.parallel), self.parallel.mesh.data
        for name in names:
            (part, scope), value = parts[name], gathered[name]
            if scope is StateScope.PER_WORKER:
                inherited = value[data.size :] if data.rank == 0 else []
                assigned = value[data.rank : data.rank + 1] + inherited
                value = [share for shares in assigned for share in shares]
            part.load_state_dict(value)


def _gather_parts(mesh: Mesh, local: StateDict, scopes: Mapping[str, StateScope]) -> StateDict:
    """Return on rank 0 the parts `scopes`, combined from each rank's `local` state of them.

    This is a collective. An entry of a sharded part that rank 0 holds itself is not sent to it.
    Context and tensor peers have seen the same samples, so only the first one's share counts.
    """
    world = mesh.world
    sharded = [name for name in local if scopes[name] is StateScope.SHARDED]
    known = world.broadcast_object({name: set(local[name]) for name in sharded})
    if world.rank != 0:
        local = local | {
            name: {key: value for key, value in local[name].items() if key not in known[name]}
            for name in sharded
        }
    by_rank = gather_state(world, local)
    return {
        name: (
            [states.get(name, []) for states in by_rank[:: mesh.peers.size]]
            if scope is StateScope.PER_WORKER
            else {k: v for states in by_rank for k, v in states.get(name, {}).items()}
        )
        for name, scope in scopes.items()
    }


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
