"""Shards a model's parameters along their first dimension over the ranks.

`units` unshards them block by block, `unshard_on_access` does so for any other use, and
`collective_order` has the other ranks join both kinds of collective. A block is a module, such as a
transformer layer, whose parameters are all-gathered together; an `FSDPUnit` manages one block.
"""

from __future__ import annotations

import contextlib
import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from raytrainer.distributed import replica_check
from raytrainer.distributed.fsdp.collective_order import CollectiveNegotiator
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard, all_gather_parameter
from raytrainer.distributed.fsdp.unshard_on_access import ParameterUnsharder
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import (
    Classes,
    ModelLayout,
    blocks_of,
    is_placeholder,
    placeholder,
)
from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import LazyTensor, TensorShard
from raytrainer.serialization.nested_state import SAFETENSORS_DTYPES
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import Number
from raytrainer.utils.device import accelerator_for

if TYPE_CHECKING:
    from raytrainer.distributed.fsdp.units import FSDPUnit

# torch records each forward pass, for a backward pass that may never come.
_MAX_PASSES_WITHOUT_BACKWARD = 4096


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
        self._blocks = choose_blocks(model, settings.blocks)
        self._shards: dict[int, ParameterShard] = {}  # The keys are the parameters' ids.
        self._shards_by_block: dict[nn.Module | None, dict[ParameterShard, Any]] = {}
        self._units: dict[nn.Module | None, FSDPUnit] = {}
        self._undo = contextlib.ExitStack()
        self._passes = 0  # The number of forward passes since the last backward pass.
        self._changes: list[tuple[ParameterShard, Number]] = []  # See `FSDPContext.changes`.

    def place(self, mesh: Mesh) -> None:
        self.mesh, replicas = mesh, self._settings._replicas_for(mesh.data.size)
        self._offload = self._settings.offload and not accelerator_for(self.device).on_host
        if mesh.data.size == replicas and not self._offload:
            super().place(mesh)
            return
        replica_check.sync_tensors(
            mesh.data, [p for p in self.model.parameters() if not is_placeholder(p)]
        )
        mesh.connect_fsdp_groups(replicas)
        self._make_shards()
        shards = list(self._shards.values())
        self._negotiator = CollectiveNegotiator(self.mesh.shard, shards, self.device, self.averages)
        self._unsharder = ParameterUnsharder(self.mesh.shard, shards, self._negotiator, self.device)
        for shard in shards:
            # Only the unsharded tensors are to move to the device.
            shard.parameter.data = shard.data.new_empty(0)
        super().place(mesh)
        self._make_units()
        for block in self._units:
            if block is not None:
                self._wrap(block)
        self.is_sharded = bool(shards)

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
                value = all_gather_parameter(self.mesh.shard, shard, value, self.device)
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
        self._passes += 1
        self._negotiator.sync_pass()
        call = partial(step, compiled if list(self._units) == [None] else self.model, batch)
        with self._running_step():
            output = self._units[None].run(call) if None in self._units else call()
        self._negotiator.sync_pass()
        return output

    @contextlib.contextmanager
    def backward(self, without: Sequence[torch.Tensor]) -> Iterator[None]:
        """Return the context in which a backward pass through the sharded model must run.

        It unshards parameters on access, and reduce-scatters any remaining gradients on exit. The
        gradients of the parameters in `without` are dropped.
        """
        self._passes, unwanted = 0, set(map(id, without))
        for key, shard in self._shards.items():
            shard.is_reduced = key not in unwanted
        for unit in self._units.values():
            unit.copy_requires_grad()  # The step function may have frozen parameters for a while.
        try:
            with self._running_step():
                yield
        except BaseException:
            for unit in self._units.values():
                unit.is_broken = True
            raise
        for unit in self._units.values():
            unit.reduce_scatter_remaining()

    def sync_shards(self) -> None:
        """End a forward or backward pass, and add the reduce-scattered gradients to each `grad`.

        Each sharded parameter gets this rank's shard of its gradient. Before that, this rank takes
        part in other ranks' FSDP collectives until all ranks have called this method. Raises
        `ConfigError` if the step function has changed a parameter in place.
        """
        if not self._shards:
            return
        self._reset_units()
        self._negotiator.sync_end()
        for unit in self._units.values():
            unit.collect_gradients()
        for shard in self._shards.values():
            if shard.gradient is not None:
                previous_grad = shard.parameter.grad
                shard.parameter.grad = (
                    shard.gradient if previous_grad is None else previous_grad + shard.gradient
                )
                shard.gradient = None
        changed = [shard.name for shard, differs in self._changes if float(differs)]
        self._changes.clear()
        if changed:
            raise ConfigError(
                f"The step changes {changed[0]} in place, which FSDP would lose when it frees the "
                "parameter. Change it in a callback's on_step_end."
            )

    def barrier(self) -> None:
        if self._shards:
            self._negotiator.barrier()

    def wait_for_device(self) -> None:
        """Wait for the device, and raise if the group was aborted, since results may be garbage."""
        accelerator_for(self.device).synchronize()
        self.mesh.data.mark_device_synchronized()

    def close(self) -> None:
        for unit in self._units.values():
            unit.is_broken = True
            unit.release()
        self._undo.close()
        self._shards, self._shards_by_block, self._units = {}, {}, {}

    def _make_shards(self) -> None:
        """Create a `ParameterShard` for each shardable parameter.

        Also arrange for `close` to clear the parameter's gradient, and to restore or free its data.
        """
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
                self._shards_by_block.setdefault(block, {})[shard] = slots[id(parameter)]
                is_borrowed = id(parameter) in self._borrowed_ids
                final_data = (
                    shard.data if is_borrowed else placeholder(shard.shape, parameter.dtype)
                )
                self._undo.callback(shard.set_data, final_data)
                self._undo.callback(setattr, parameter, "grad", None)

    def _make_units(self) -> None:
        """Apply `fully_shard` to each module that is sharded as a whole, through an `FSDPUnit`.

        An `FSDPUnit` is a proxy that holds one module's shards. All of these proxies are then put
        under one FSDP root module.
        """
        from raytrainer.distributed.fsdp import units  # Importing torch's FSDP takes a second.

        context = units.FSDPContext(
            self.mesh.shard,
            self._negotiator,
            self.device,
            self._offload,
            self._changes,
            lambda: self.side_outputs.values(),
        )
        for block, slots in self._shards_by_block.items():
            reshard = self._settings.reshard and block is not None
            self._units[block] = units.FSDPUnit(block, slots, context, reshard)
        self._root, self._passes = units.join_under_root(list(self._units.values()), context), 0

    def _wrap(self, block: Any) -> None:
        """Make the module `block` all-gather its parameters whenever it is called.

        The module is also compiled, if this model has `torch.compile` options. The wrapper goes
        around the module's hooks, as that of `nn.Module.compile` does.
        """
        self._undo.callback(setattr, block, "_compiled_call_impl", block._compiled_call_impl)
        inner = block._compiled_call_impl or block._call_impl
        if self._compile_options is not None:
            inner = torch.compile(inner, **self._compile_options)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._unsharder.write_back()
            unit = self._units[block]
            output = unit.run(inner, *args, **kwargs)
            if not (torch.is_grad_enabled() and self._unsharder.in_step):
                unit.release()
            return output

        block._compiled_call_impl = call

    @contextlib.contextmanager
    def _unsharding(self, on: bool) -> Iterator[None]:
        """Set, within the context, whether using a sharded parameter all-gathers it.

        All modules are resharded on entry and on exit.
        """
        self._reset_units()
        with self._unsharder.unsharding(on):
            try:
                yield
            finally:
                for unit in self._units.values():
                    unit.release()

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
        with self._unsharding(on=False), swap, self._unsharding(on=True):
            yield

    @contextlib.contextmanager
    def _running_step(self) -> Iterator[None]:
        """Return a context for a forward or backward pass of the user's code on the sharded model.

        Inside it, using a sharded parameter all-gathers that parameter, and reading its `grad` is
        an error.
        """
        self._unsharder.in_step = True
        try:
            with self._unsharder.unsharding(on=True):
                yield
        finally:
            self._unsharder.in_step = False

    def _reset_units(self) -> None:
        """Reshard all FSDP-wrapped modules, and rebuild torch's FSDP state if it is unusable.

        The state is unusable after an interrupted pass, or after very many forward passes without a
        backward pass. Every `FSDPUnit`, the proxy that holds one module's shards, is then replaced.
        """
        for unit in self._units.values():
            unit.release()
        has_too_many_passes = self._passes > _MAX_PASSES_WITHOUT_BACKWARD
        if has_too_many_passes or any(unit.is_broken for unit in self._units.values()):
            accelerator_for(self.device).synchronize()
            with self._unsharder.unsharding(on=False):
                for unit in self._units.values():
                    unit.collect_gradients()
                    unit.free()
                self._make_units()
            gc.collect()


def choose_blocks(model: nn.Module, classes: Classes | None) -> list[nn.Module]:
    """Return the modules whose parameters FSDP all-gathers together, one module at a time.

    They are the instances of `classes`. By default they are the model's repeated layers, or its
    direct children if no layer repeats.
    """
    blocks = blocks_of(model, classes)
    if classes and not blocks:
        validation.refuse(
            "FSDP.blocks", classes, "the model has no module of these classes inside it"
        )
    return blocks or _top_level_layers(model)


def assign_to_blocks(
    model: nn.Module, blocks: list[nn.Module]
) -> dict[nn.Module | None, list[nn.Parameter]]:
    """Map each module in `blocks` to the shardable parameters that are all-gathered for it.

    The key `None` gets the parameters that belong to no such module, or to several.
    """
    ids_in_blocks = {id(module) for block in blocks for module in block.modules()}
    owners: dict[int, set[nn.Module | None]] = defaultdict(set)
    for block in blocks:
        for parameter in block.parameters():
            owners[id(parameter)].add(block)
    for module in model.modules():
        for parameter in () if id(module) in ids_in_blocks else module.parameters(recurse=False):
            owners[id(parameter)].add(None)
    by_block: dict[nn.Module | None, list[nn.Parameter]] = {None: [], **{b: [] for b in blocks}}
    for parameter in _shardable(model):
        owner, *others = owners[id(parameter)]
        by_block[None if others else owner].append(parameter)
    return {
        owner: _of_main_dtype(parameters) for owner, parameters in by_block.items() if parameters
    }


def _top_level_layers(parent: nn.Module) -> list[nn.Module]:
    """Return a module's children, looking through `ModuleList` and `ModuleDict`."""
    layers = []
    for child in parent.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            layers += _top_level_layers(child)
        elif not isinstance(child, nn.ParameterList | nn.ParameterDict):
            layers.append(child)
    return list(dict.fromkeys(layers))


def _shardable(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that can be sharded.

    The others are too small, or have behaviour such as hooks that unsharding would lose.
    """
    stored_ids = {id(value) for value in model.state_dict(keep_vars=True).values()}
    excluded_ids = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, nn.RNNBase) or getattr(module, "sparse", None) is True
        for parameter in module.parameters(recurse=False)
    }
    return [
        p
        for p in model.parameters()
        if id(p) in stored_ids
        and id(p) not in excluded_ids
        and type(p) is nn.Parameter
        and p.layout == torch.strided
        and p.dtype in SAFETENSORS_DTYPES
        and p.numel() > 1
        and not (p._backward_hooks or p._post_accumulate_grad_hooks)
    ]


def _of_main_dtype(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """Return only the parameters of the most common dtype, counted by number of elements.

    torch reduce-scatters a module's gradients in one dtype, so parameters of any other dtype stay
    unsharded.
    """
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return [p for p in parameters if p.dtype == sizes.most_common(1)[0][0]]
