"""Shards a model's parameters along their first dimension over the ranks.

`units` unshards them block by block, `unshard_on_access` does so for any other use, and
`collective_order` has the other ranks join both kinds of collective. A block is a module, such as a
transformer layer, whose parameters are all-gathered together; an `FSDPUnit` manages one block.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from raytrainer.distributed import replica_check
from raytrainer.distributed.fsdp.autocast_parameter import (
    AutocastParameter,
    DispatchingAutocastParameter,
    may_be_cast,
)
from raytrainer.distributed.fsdp.blocks import assign_to_blocks, choose_blocks
from raytrainer.distributed.fsdp.collective_order import CollectiveNegotiator
from raytrainer.distributed.fsdp.collectives import ShardCollectives
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.fsdp.gathered_parameter import PossibleChange
from raytrainer.distributed.fsdp.offload import shard_memory
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.fsdp.recorded_order import LearnedOrders
from raytrainer.distributed.fsdp.units import BlockCall, FSDPContext, FSDPUnit, Slots
from raytrainer.distributed.fsdp.unshard_on_access import ParameterUnsharder
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout, is_placeholder, placeholder
from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import LazyTensor, TensorShard
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.hashing import fingerprint

T = TypeVar("T")


class ShardedModel(ModelLayout):
    """Shards a model with FSDP, while user code still sees ordinary, complete parameters.

    `compile_options` are the arguments of `torch.compile`, or None not to compile. `borrowed_ids`
    are the ids of the parameters that the user still holds after `close`, which therefore gives
    them their data back.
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
        self._settings = settings
        self._compile_options = compile_options
        self._borrowed_ids = borrowed_ids
        self._is_precompiled = any(
            module._compiled_call_impl or hasattr(module, "_orig_mod") for module in model.modules()
        )
        self._blocks = choose_blocks(model, settings.blocks)
        self._shards: dict[int, ParameterShard] = {}  # The keys are the parameters' ids.
        self._units: dict[nn.Module | None, FSDPUnit] = {}
        self._undo = contextlib.ExitStack()
        self._learned = LearnedOrders()
        self._changes: list[PossibleChange] = []
        self._in_backward: list[BlockCall] = []

    def place(self, mesh: Mesh) -> None:
        self.mesh, replicas = mesh, self._settings._replicas_for(mesh.data.size)
        offload = self._settings.offload and not accelerator_for(self.device).on_host
        if mesh.data.size == replicas and not offload:
            super().place(mesh)
            return
        replica_check.sync_tensors(
            mesh.data, [p for p in self.model.parameters() if not is_placeholder(p)]
        )
        mesh.connect_fsdp_groups(replicas)
        slots_by_block = self._make_shards()
        shards, memory = list(self._shards.values()), shard_memory(self.device, offload)
        self._collectives = ShardCollectives(mesh.shard, shards, self.device, memory, self.averages)
        self._negotiator = CollectiveNegotiator(
            mesh.data, self._collectives, self._learned, follows_orders=not self.lockstep
        )
        self._unsharder = ParameterUnsharder(shards, self._negotiator, self.device)
        context = FSDPContext(
            mesh.shard,
            self._negotiator,
            self._learned,
            self.device,
            self._changes,
            self._in_backward,
            lambda: self.side_outputs.values(),
        )
        for block, slots in slots_by_block.items():
            self._units[block] = FSDPUnit(block, slots, self._castable(slots), context)
        for shard in shards:
            # Only the unsharded tensors are to move to the device.
            shard.parameter.data = shard.data.new_empty(0)
        super().place(mesh)
        for shard in shards:
            rows = shard.data[shard.rows]
            shard.set_data(memory.empty(rows.shape, shard.dtype).copy_(rows))
        self._runners = {block: self._make_runner(block) for block in self._units}
        for block in self._units:
            if block is not None:
                self._wrap(block)
        self.is_sharded = bool(shards)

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
        def wrap(tensor: torch.Tensor) -> Any:
            if tensor.ndim and tensor.shape != shard.data.shape:
                raise ConfigError(
                    f"The optimizer keeps state for {shard.name} that is not a number for each of "
                    'its elements, so FSDP cannot split it. Use strategy="zero1".'
                )
            return TensorShard(tensor, shard.shape) if tensor.ndim else tensor

        if id(parameter) not in self._shards:
            return value
        shard = self._shards[id(parameter)]
        return nested_state.map_state_tensors(value, wrap)

    def take_shard(self, parameter: torch.Tensor | None, value: Any) -> Any:
        def take(tensor: torch.Tensor | LazyTensor) -> Any:
            if tuple(tensor.shape) != shard.shape:
                return tensor
            rows = tensor[shard.rows]
            return rows if isinstance(rows, LazyTensor) else rows.to(shard.data.device, copy=True)

        if id(parameter) not in self._shards:
            return value
        shard = self._shards[id(parameter)]
        return nested_state.map_state_tensors(value, take)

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

    def all_gather_weights(self, weights: Mapping[str, Any], keep: bool) -> dict[str, Any]:
        named, gathered = dict(self.model.named_parameters(remove_duplicate=False)), {}
        for name, value in weights.items():
            if shard := self._shards.get(id(named.get(name))):
                value = self._collectives.all_gather_now(shard, value)
                value = value.cpu() if keep else None
            gathered[name] = value
        self.mesh.shard.confirm_collectives()
        return gathered

    def unsharded(self, on: bool = True) -> AbstractContextManager[None]:
        return self._unsharding(on) if self._shards else super().unsharded(on)

    def swapping(self, swap: AbstractContextManager[None]) -> AbstractContextManager[None]:
        return self._swapping(swap) if self._shards else super().swapping(swap)

    def run_step(self, step: Callable[[Any, Any], Any], compiled: nn.Module, batch: Any) -> Any:
        if not self._shards:
            return super().run_step(step, compiled, batch)
        self._reset_units()
        self._negotiator.sync_pass(begins=True)
        call = partial(step, compiled if list(self._units) == [None] else self.model, batch)
        with self._running_step():
            output = self._runners[None](call) if None in self._units else call()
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
        for unit in self._units.values():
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
        """Follow an optimizer that has assigned to a parameter's `data`, instead of changing it."""
        for shard in self._shards.values():
            if shard.parameter.data_ptr() != shard.data.data_ptr():
                shard.data = shard.parameter.detach()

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
        names = [change.changed_name() for change in self._changes]
        self._changes.clear()
        if name := next(filter(None, names), None):
            raise ConfigError(
                f"The step changes {name} in place, which FSDP would lose when it frees the "
                "parameter. Change it in a callback's on_step_end."
            )

    def barrier(self) -> None:
        if self._shards:
            self._negotiator.barrier()

    def close(self) -> None:
        for unit in self._units.values():
            unit.close()
        if self._shards:
            self._collectives.clear_gradients()
            self._negotiator.close()
        self._undo.close()
        self._shards, self._units, self._runners = {}, {}, {}
        self._changes.clear()
        self._in_backward.clear()

    def _make_shards(self) -> dict[nn.Module | None, dict[ParameterShard, Slots]]:
        """Create a `ParameterShard` for each shardable parameter, and return them by block.

        Also arrange for `close` to clear the parameter's gradient, and to restore or free its data.
        """
        slots_by_block: dict[nn.Module | None, dict[ParameterShard, Slots]] = defaultdict(dict)
        slots = defaultdict(list)
        for module in self.model.modules():
            for key, parameter in module._parameters.items():
                slots[id(parameter)].append((module, key))
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for block, parameters in assign_to_blocks(self.model, self._blocks).items():
            for parameter in parameters:
                shard = ParameterShard(
                    names[id(parameter)], parameter, len(self._shards), self.mesh.shard
                )
                self._shards[id(parameter)] = shard
                slots_by_block[block][shard] = slots[id(parameter)]
                is_borrowed = id(parameter) in self._borrowed_ids
                final_data = (
                    shard.data if is_borrowed else placeholder(shard.shape, parameter.dtype)
                )
                self._undo.callback(shard.set_data, final_data)
                self._undo.callback(setattr, parameter, "grad", None)
        return slots_by_block

    def _castable(
        self, slots: Mapping[ParameterShard, Slots]
    ) -> dict[ParameterShard, type[AutocastParameter]]:
        """Return a block's shards to gather in autocast's dtype, each with its stand-in's class."""
        options = self._compile_options
        # To fetch a weight's full precision would break the graph.
        if not self._settings.autocast_gather or (options is not None and options.get("fullgraph")):
            return {}
        is_compiled = options is not None or self._is_precompiled
        return {
            shard: AutocastParameter if is_compiled else DispatchingAutocastParameter
            for shard, places in slots.items()
            if shard.dtype == torch.float32
            and all(may_be_cast(*place, is_compiled) for place in places)
        }

    def _fingerprint(self) -> int:
        """Return a hash of the shards' shapes and dtypes, on which a recorded order depends."""
        return fingerprint([(shard.shape, str(shard.dtype)) for shard in self._shards.values()])

    def _make_runner(self, block: nn.Module | None) -> Callable[..., Any]:
        """Return a function that runs a forward pass with the parameters of `block` gathered."""
        unit, keeps = self._units[block], block is None or not self._settings.reshard

        def begin_forward() -> BlockCall:
            self._unsharder.write_back()
            return unit.begin_forward()

        # The user may have compiled a module around the block.
        begin, end, leave = map(
            torch.compiler.disable, (begin_forward, unit.end_forward, unit.leave)
        )

        def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            call = begin()
            try:
                return end(call, forward(*args, **kwargs), (args, kwargs))
            finally:
                leave(call, keep=keeps and torch.is_grad_enabled() and self._unsharder.in_step)

        return run

    def _wrap(self, block: Any) -> None:
        """Make the module `block` all-gather its parameters whenever it is called.

        The module is also compiled, if this model has `torch.compile` options. The wrapper goes
        around the module's hooks, as that of `nn.Module.compile` does.
        """
        self._undo.callback(setattr, block, "_compiled_call_impl", block._compiled_call_impl)
        inner = block._compiled_call_impl or block._call_impl
        if self._compile_options is not None:
            inner = torch.compile(inner, **self._compile_options)
        block._compiled_call_impl = partial(self._runners[block], inner)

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
        self._in_backward.clear()
        for unit in self._units.values():
            unit.reset()


def _single_threaded_autograd() -> AbstractContextManager[Any]:
    """Return a context in which autograd runs its nodes strictly from the last to the first."""
    return torch.autograd.set_multithreading_enabled(False)
