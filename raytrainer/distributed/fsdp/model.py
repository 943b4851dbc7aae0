"""Shards a model's parameters along their first dimension over the ranks.

`sharder` splits them, `units` unshards them block by block, `unshard_on_access` does so for any
other use, and `collective_order` has the other ranks join both kinds of collective. A block is a
module, such as a transformer layer, whose parameters are all-gathered together.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from raytrainer.distributed import replica_check
from raytrainer.distributed.fsdp.collective_order import CollectiveNegotiator
from raytrainer.distributed.fsdp.collectives import ShardCollectives
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.fsdp.recorded_order import LearnedOrders
from raytrainer.distributed.fsdp.sharder import ModuleSharder, Runner
from raytrainer.distributed.fsdp.unshard_on_access import ParameterUnsharder
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.errors import ConfigError
from raytrainer.utils.hashing import fingerprint

T = TypeVar("T")


class ShardedModel(ModelLayout):
    """Shards a model with FSDP, while user code still sees ordinary, complete parameters.

    `compile_options` are the arguments of `torch.compile`, or None not to compile. `borrowed_ids`
    are the ids of the parameters that the user still holds after `close`, which therefore gives
    them their data back. Passes and `unsharded` also cover the modules given to `for_frozen`.
    """

    needs_group = True

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        settings: FSDP,
        compile_options: Mapping[str, Any] | None,
        borrowed_ids: Collection[int],
    ) -> None:
        super().__init__(model, device)
        self._compile_options = compile_options
        self._use(ModuleSharder(self, settings, borrowed_ids))

    def for_frozen(self, module: nn.Module, name: str) -> ModelLayout:
        return _ShardedFrozenModule(module, self.device, name, self._sharder)

    def place(self, mesh: Mesh) -> None:
        self.mesh = mesh
        if not self._sharder.connect(mesh):
            super().place(mesh)
            return
        self._shard()
        self.is_sharded = bool(self._shards)

    def state_dict(self) -> dict[str, Any]:
        return {"shards": self._fingerprint(), **self._learned.state_dict()} if self._shards else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fits = state.get("shards") == self._fingerprint()
        self._learned.load_state_dict(state if fits else LearnedOrders().state_dict())

    def is_parameter_sharded(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._shards

    def full_shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return (
            self._shards[id(tensor)].shape
            if self.is_parameter_sharded(tensor)
            else super().full_shape(tensor)
        )

    def wrap_shards(self, parameter: torch.Tensor | None, value: Any) -> Any:
        shard = self._shards.get(id(parameter))
        return value if shard is None else shard.wrap_state(value)

    def take_shard(self, parameter: torch.Tensor | None, value: Any) -> Any:
        shard = self._shards.get(id(parameter))
        return value if shard is None else shard.slice_state(value)

    def all_reduce_checksums(
        self, parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None
    ) -> list[int]:
        shards = [self._shards[id(p)] for p in parameters if self.is_parameter_sharded(p)]
        local = ((s.data.to(dtype or s.data.dtype), s.rows.start) for s in shards)
        sharded_sums = iter(replica_check.all_reduce_checksums(self.mesh.shard, local))
        replicated_sums = iter(
            super().all_reduce_checksums(
                [p for p in parameters if not self.is_parameter_sharded(p)], dtype
            )
        )
        return [
            next(sharded_sums if self.is_parameter_sharded(parameter) else replicated_sums)
            for parameter in parameters
        ]

    def holds_first_copy(self, parameter: torch.Tensor) -> bool:
        if self.is_parameter_sharded(parameter):
            return self.mesh.replicate.rank == 0
        return super().holds_first_copy(parameter)

    def all_gather_parameter(self, parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        if not self.is_parameter_sharded(parameter):
            return shard
        return self._collectives.all_gather_now(self._shards[id(parameter)], shard)

    def unsharded(self, on: bool = True) -> AbstractContextManager[None]:
        return self._unsharding(on) if self._shards else super().unsharded(on)

    def swapping(self, swap: AbstractContextManager[None]) -> AbstractContextManager[None]:
        return self._swapping(swap) if self._shards else super().swapping(swap)

    def run_step(self, step: Callable[[Any, Any], Any], compiled: nn.Module, batch: Any) -> Any:
        if not self._shards:
            return super().run_step(step, compiled, batch)
        self._reset_units()
        self._negotiator.sync_pass(begins=True)
        has_blocks = any(block is not None for block in self._runners)
        call = partial(step, self.model if has_blocks else compiled, batch)
        with self._running_step():
            output = self._runners[None](call) if None in self._runners else call()
        self._negotiator.sync_pass(begins=False)
        return output

    @contextlib.contextmanager
    def backward(self, without: Sequence[torch.Tensor]) -> Iterator[None]:
        """Return the context in which a backward pass through the sharded model must run.

        It unshards parameters on access, and reduce-scatters any remaining gradients on exit. The
        gradients of the parameters in `without` are dropped.
        """
        unwanted = set(map(id, without))
        for key, shard in self._shards.items():
            shard.is_reduced = key not in unwanted
        with self._running_step():
            yield
        for unit in self._units:
            unit.reduce_scatter()

    def begin_passes(self, phase: int) -> None:
        """Start the forward and backward passes of a phase, one of a step's optimizer updates."""
        self._negotiator.begin_passes(phase)

    def end_passes(self) -> None:
        """Take part in the rest of the recorded collectives, and wait for the device.

        Raises `ConfigError` if the step function has changed a parameter in place.
        """
        self._reset_units()
        self._negotiator.finish_order()
        self._collectives.wait_for_device()
        self.check_unchanged()

    def all_reduce_after_passes(
        self, summarize: Callable[[dict[int, torch.Tensor]], T], merge: Callable[[T, T], T]
    ) -> T:
        """Do what `sync_shards` does after `end_passes`, and merge a value over the ranks.

        `summarize` returns this rank's value, given its gradient shards by parameter id.
        """
        return self._sync_gradients(summarize, merge, ends_passes=True)

    def commit_passes(self) -> None:
        """Keep the order of the collectives of a phase that will not be redone."""
        if self._shards:
            self._negotiator.commit_passes()

    def adopt_replaced_data(self) -> None:
        for shard in self._shards.values():
            if shard.parameter.data_ptr() != shard.data.data_ptr():
                shard.data = shard.parameter.detach()

    @property
    def sharder(self) -> ModuleSharder:
        """Return the owner of this rank's shards, which also has those of the frozen modules."""
        return self._sharder

    def sync_shards(self, flag: bool = False) -> bool:
        """End a forward or backward pass, and add the reduce-scattered gradients to each `grad`.

        Each sharded parameter gets this rank's shard of its gradient. Before that, this rank takes
        part in other ranks' FSDP collectives until all ranks have called this method.
        """
        if not self._shards:
            return flag
        self._reset_units()
        return self._sync_gradients(lambda _: flag, max, ends_passes=False)

    def check_unchanged(self) -> None:
        names = [change.changed_name() for change in self._sharder.changes]
        self._sharder.changes.clear()
        if name := next(filter(None, names), None):
            raise ConfigError(
                f"The step changes {name} in place, which FSDP would lose when it frees the "
                "parameter. Change it in a callback's on_step_end."
            )

    def barrier(self) -> None:
        if self._shards:
            self._negotiator.barrier()

    def close(self) -> None:
        self._sharder.close()
        self._runners.clear()

    @property
    def _collectives(self) -> ShardCollectives:
        return self._sharder.collectives

    @property
    def _negotiator(self) -> CollectiveNegotiator:
        return self._sharder.negotiator

    @property
    def _unsharder(self) -> ParameterUnsharder:
        return self._sharder.unsharder

    def _use(self, sharder: ModuleSharder) -> None:
        """Keep the shards in `sharder`, together with those of this rank's other modules."""
        self._sharder, self._shards, self._units = sharder, sharder.shards, sharder.units
        self._learned = sharder.learned
        self._runners: dict[nn.Module | None, Runner] = {}

    def _shard(self) -> None:
        """Shard the model's parameters, and move its other tensors to the device."""
        self._runners = self._sharder.shard_model(self.model, self._compile_options)

    def _fingerprint(self) -> int:
        """Return a hash of the shards' shapes and dtypes, on which a recorded order depends."""
        return fingerprint([(shard.shape, str(shard.dtype)) for shard in self._shards.values()])

    def _sync_gradients(
        self,
        summarize: Callable[[dict[int, torch.Tensor]], T],
        merge: Callable[[T, T], T],
        *,
        ends_passes: bool,
    ) -> T:
        """Wait for all ranks, set each shard's `grad`, and return the ranks' merged summaries."""
        totals: dict[ParameterShard, torch.Tensor] = {}

        def local_summary() -> T:
            totals.update((s, g) for s in self._shards.values() if (g := s.gradient) is not None)
            for shard, rows in self._collectives.reduced_gradients().items():
                totals[shard] = rows if (earlier := shard.gradient) is None else earlier + rows
            return summarize({id(shard.parameter): total for shard, total in totals.items()})

        merged, with_gradient = self._negotiator.sync_end(
            local_summary, merge, ends_passes=ends_passes
        )
        self._collectives.clear_gradients()
        for shard, total in totals.items():
            if with_gradient >> shard.number & 1:  # An unused parameter gets no gradient.
                shard.parameter.grad = total
        return merged

    @contextlib.contextmanager
    def _unsharding(self, on: bool) -> Iterator[None]:
        """Set, within the context, whether using a sharded parameter all-gathers it.

        All modules are resharded on entry and on exit.
        """
        self._reset_units()
        with self._unsharder.unsharding(on), _single_threaded_autograd():
            try:
                yield
            finally:
                self._reset_units()

    @contextlib.contextmanager
    def _swapping(self, swap: AbstractContextManager[None]) -> Iterator[None]:
        """Enter `swap`, which puts the averaged (EMA) weights into this rank's shards.

        Inside the block, user code sees the averaged weights unsharded. Raises `ConfigError` inside
        the step function or its backward pass.
        """
        if self._unsharder.in_step:
            raise ConfigError(
                "Under FSDP a step's weights are gathered already, so it cannot use averaged(). "
                'Use that in a callback, or use strategy="zero1".'
            )
        self._collectives.memory.synchronize()
        with self._unsharding(on=False), swap, self._unsharding(on=True):
            try:
                yield
            finally:
                self._collectives.memory.synchronize()

    @contextlib.contextmanager
    def _running_step(self) -> Iterator[None]:
        """Return a context for a forward or backward pass of the user's code on the sharded model.

        Inside it, using a sharded parameter all-gathers that parameter, and reading its `grad` is
        an error.
        """
        self._unsharder.in_step = True
        try:
            with self._unsharder.unsharding(on=True), _single_threaded_autograd():
                yield
        finally:
            self._unsharder.in_step = False

    def _reset_units(self) -> None:
        """Reshard all blocks, and drop what an interrupted pass has left behind."""
        self._sharder.in_backward.clear()
        for unit in self._units:
            unit.reset()


class _ShardedFrozenModule(ShardedModel):
    """Shards a frozen module alongside the trained model, whose layout runs and closes both."""

    def __init__(
        self, module: nn.Module, device: torch.device, name: str, sharder: ModuleSharder
    ) -> None:
        ModelLayout.__init__(self, module, device)
        self._name = name
        self._use(sharder)

    def _shard(self) -> None:
        self._sharder.shard_frozen(self.model, self._name)


def _single_threaded_autograd() -> AbstractContextManager[Any]:
    """Return a context in which autograd runs its nodes strictly from the last to the first."""
    return torch.autograd.set_multithreading_enabled(False)
