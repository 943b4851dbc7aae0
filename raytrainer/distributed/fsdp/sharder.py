"""Splits modules' parameters into shards, and wraps their blocks so that calls all-gather them.

A rank has one `ModuleSharder` for the trained model and all frozen modules. Their collectives thus
have one order, and a rank that waits in one module still serves the ranks that run another.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from raytrainer.distributed import replica_check
from raytrainer.distributed.fsdp.autocast_parameter import (
    AutocastParameter,
    DispatchingAutocastParameter,
    may_be_cast,
)
from raytrainer.distributed.fsdp.blocks import (
    BlockWrapper,
    assign_to_blocks,
    choose_blocks,
    is_precompiled,
)
from raytrainer.distributed.fsdp.collective_order import CollectiveNegotiator
from raytrainer.distributed.fsdp.collectives import ShardCollectives
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.fsdp.frozen_unit import FrozenUnit
from raytrainer.distributed.fsdp.gathered_parameter import PossibleChange
from raytrainer.distributed.fsdp.offload import shard_memory
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.fsdp.recorded_order import LearnedOrders
from raytrainer.distributed.fsdp.units import BlockCall, FSDPContext, FSDPUnit, Slots
from raytrainer.distributed.fsdp.unshard_on_access import ParameterUnsharder
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout, is_placeholder, placeholder
from raytrainer.errors import ConfigError
from raytrainer.utils.device import accelerator_for

# This calls the function that it is given first, with a block's parameters gathered.
Runner = Callable[..., Any]
_SlotsByBlock = dict[nn.Module | None, dict[ParameterShard, Slots]]


class ModuleSharder:
    """Holds one rank's shards of the trained model and the frozen modules.

    `layout` is that of the trained model. `borrowed_ids` are the ids of the parameters that the
    user still holds after `close`, which therefore gives them their data back.

    Attributes:
        shards: The shards of all modules, by the id of their parameter.
        units: The units of all modules' blocks.
        changes: What forward passes may have done to their parameters.
        in_backward: The calls of blocks whose backward pass has begun and not ended.
        gathers_blocks: Whether a call of a block all-gathers its parameters. Tensor parallelism
            turns that off where it gathers each parameter itself.
    """

    def __init__(self, layout: ModelLayout, settings: FSDP, borrowed_ids: Collection[int]) -> None:
        self._layout, self._settings, self._borrowed_ids = layout, settings, borrowed_ids
        self._offloads = settings.offload and not accelerator_for(layout.device).on_host
        self.shards: dict[int, ParameterShard] = {}
        self.units: list[FSDPUnit] = []
        self.learned = LearnedOrders()
        self.changes: list[PossibleChange] = []
        self.in_backward: list[BlockCall] = []
        self.gathers_blocks = True
        self._numbered: list[ParameterShard] = []
        self._context: FSDPContext | None = None
        self._undo = contextlib.ExitStack()

    def connect(self, mesh: Mesh) -> bool:
        """Prepare the collectives, and return whether to shard at all. This is a collective."""
        layout, replicas = self._layout, self._settings._replicas_for(mesh.gradient.size)
        if mesh.gradient.size == replicas and not self._offloads:
            return False
        if self._context is None:
            mesh.connect_fsdp_groups(replicas)
            self._mesh, memory = mesh, shard_memory(layout.device, self._offloads)
            self.collectives = ShardCollectives(
                mesh.shard, self._numbered, layout.device, memory, layout.averages
            )
            self.negotiator = CollectiveNegotiator(
                mesh, self.collectives, self.learned, follows_orders=not layout.lockstep
            )
            self.unsharder = ParameterUnsharder(self._numbered, self.negotiator, layout.device)
            self._context = FSDPContext(
                mesh.shard,
                self.negotiator,
                self.learned,
                layout.device,
                self.changes,
                self.in_backward,
                lambda: layout.side_outputs.values(),
            )
        return True

    def shard_model(
        self, model: nn.Module, compile_options: Mapping[str, Any] | None
    ) -> dict[nn.Module | None, Runner]:
        """Shard the trained model, and return the runner of each block. This is a collective.

        The key None has the runner for the parameters outside the blocks, in which the caller must
        run the whole step. `compile_options` are the arguments with which to compile the blocks.
        """
        runners = {}
        for block, unit in self._shard(model, "", FSDPUnit, compile_options).items():
            runners[block] = self._make_runner(unit, block is None or not self._settings.reshard)
            if block is not None:
                self._wrap(block, runners[block], compile_options)
        return runners

    def shard_frozen(self, module: nn.Module, name: str) -> None:
        """Shard a frozen module, which messages call `name`. This is a collective.

        The parameters outside its blocks are gathered only during a call of the module itself.
        """
        for block, unit in self._shard(module, name, FrozenUnit, None).items():
            runner = self._make_runner(unit, not self._settings.reshard)
            self._wrap(module if block is None else block, runner, None)

    def close(self) -> None:
        """Remove the wrappers from all modules, and free their shards."""
        for unit in self.units:
            unit.close()
        if self.shards:
            self.collectives.clear_gradients()
            self.negotiator.close()
        self._undo.close()
        for held in (self.shards, self._numbered, self.units, self.changes, self.in_backward):
            held.clear()

    def _shard(
        self,
        root: nn.Module,
        prefix: str,
        unit_class: type[FSDPUnit],
        compile_options: Mapping[str, Any] | None,
    ) -> dict[nn.Module | None, FSDPUnit]:
        """Move `root` to the device with only this rank's shards, and return its units by block.

        A parameter that it shares with an earlier module stays in that module's unit.
        """
        assert self._context is not None
        has_compiled = any(map(is_precompiled, root.modules()))
        new = [p for p in root.parameters() if id(p) not in self.shards]
        replica_check.sync_tensors(self._mesh.gradient, [p for p in new if not is_placeholder(p)])
        first = len(self._numbered)
        units = {
            block: unit_class(
                block, slots, self._castable(slots, compile_options, has_compiled), self._context
            )
            for block, slots in self._make_shards(root, prefix).items()
        }
        self.units += units.values()
        shards = [self.shards[id(p)] for p in root.parameters() if id(p) in self.shards]
        for shard in shards:
            # Only the unsharded tensors are to move to the device.
            shard.parameter.data = shard.data.new_empty(0)
        ModelLayout(root, self._layout.device).place(self._mesh)
        for shard in shards:
            rows = shard.data
            if shard.number >= first:
                rows = rows[shard.rows]
                rows = self.collectives.memory.empty(rows.shape, shard.dtype).copy_(rows)
            shard.set_data(rows)
        return units

    def _make_shards(self, root: nn.Module, prefix: str) -> _SlotsByBlock:
        """Create a `ParameterShard` for each shardable parameter, and return them by block.

        Also arrange for `close` to clear the parameter's gradient, and to restore or free its data.
        """
        slots_by_block: _SlotsByBlock = defaultdict(dict)
        slots = defaultdict(list)
        for module in root.modules():
            for key, parameter in module._parameters.items():
                slots[id(parameter)].append((module, key))
        names = {id(parameter): name for name, parameter in root.named_parameters(prefix)}
        blocks = choose_blocks(root, self._settings.blocks)
        for block, parameters in assign_to_blocks(root, blocks).items():
            for parameter in (p for p in parameters if id(p) not in self.shards):
                shard = ParameterShard(
                    names[id(parameter)], parameter, len(self.shards), self._mesh.shard
                )
                self.shards[id(parameter)] = shard
                self._numbered.append(shard)
                slots_by_block[block][shard] = slots[id(parameter)]
                is_borrowed = id(parameter) in self._borrowed_ids
                final_data = (
                    shard.data if is_borrowed else placeholder(shard.shape, parameter.dtype)
                )
                self._undo.callback(shard.set_data, final_data)
                self._undo.callback(setattr, parameter, "grad", None)
        return slots_by_block

    def _castable(
        self,
        slots: Mapping[ParameterShard, Slots],
        options: Mapping[str, Any] | None,
        has_compiled: bool,
    ) -> dict[ParameterShard, type[AutocastParameter]]:
        """Return a block's shards to gather in autocast's dtype, each with its stand-in's class."""
        # To fetch a weight's full precision would break the graph.
        if not self._settings.autocast_gather or (options is not None and options.get("fullgraph")):
            return {}
        is_compiled = options is not None or has_compiled
        return {
            shard: AutocastParameter if is_compiled else DispatchingAutocastParameter
            for shard, places in slots.items()
            if shard.dtype == torch.float32
            and all(may_be_cast(*place, is_compiled) for place in places)
        }

    def _make_runner(self, unit: FSDPUnit, keeps: bool) -> Runner:
        """Return a function that runs a forward pass with the parameters of `unit` gathered.

        With `keeps`, they stay gathered for a step's backward pass.
        """

        def begin_forward() -> BlockCall:
            if not self.unsharder.is_enabled:  # The other ranks would not join the all-gather.
                raise ConfigError(
                    "Under FSDP, only a step, a metric, a callback, a loop or data code can run "
                    "the model or a frozen module"
                )
            self.unsharder.write_back()
            return unit.begin_forward()

        # The user may have compiled a function that calls the block.
        begin, end, leave = map(
            torch.compiler.disable, (begin_forward, unit.end_forward, unit.leave)
        )

        def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self.gathers_blocks:
                return forward(*args, **kwargs)
            call = begin()
            try:
                return end(call, forward(*args, **kwargs), (args, kwargs))
            finally:
                leave(call, keep=keeps and torch.is_grad_enabled() and self.unsharder.in_step)

        return run

    def _wrap(self, block: Any, runner: Runner, compile_options: Mapping[str, Any] | None) -> None:
        """Make every call of the module `block` go through `runner`, and compile it if asked.

        The wrapper goes around the module's hooks, as that of `nn.Module.compile` does.
        """
        self._undo.callback(setattr, block, "_compiled_call_impl", block._compiled_call_impl)
        inner = block._compiled_call_impl or block._call_impl
        if compile_options is not None:
            inner = torch.compile(inner, **compile_options)
        block._compiled_call_impl = BlockWrapper(runner, inner)
