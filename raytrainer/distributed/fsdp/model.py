"""A model whose parameters are split by rows over the workers.

`units` gathers them block by block, `lending` for any other use, and `service` has the other
workers take part in both.

Which parameters are gathered together, and which stay whole on every worker.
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
from raytrainer.distributed.fsdp.config import FSDP
from raytrainer.distributed.fsdp.negotiation import CollectiveNegotiator
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard, all_gather_parameter
from raytrainer.distributed.fsdp.unshard_on_access import ParameterUnsharder
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import Classes, ModelLayout, blocks_of, hollow, is_hollow
from raytrainer.errors import ConfigError
from raytrainer.serialization import nested_state
from raytrainer.serialization.lazy_tensor import LazyTensor, TensorShard
from raytrainer.serialization.nested_state import SAFETENSORS_DTYPES
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import Number
from raytrainer.utils.device import accelerator_for

if TYPE_CHECKING:
    from raytrainer.distributed.fsdp.units import FSDPUnit

_PASSES_WITHOUT_BACKWARD = 4096  # torch notes each, for a backward pass that may never come.


def choose_blocks(model: nn.Module, classes: Classes | None) -> list[nn.Module]:
    blocks = blocks_of(model, classes)
    if classes and not blocks:
        validation.refuse(
            "FSDP.blocks", classes, "the model has no module of these classes inside it"
        )
    return blocks or _layers(model)


def assign(model: nn.Module, blocks: list[nn.Module]) -> dict[nn.Module | None, list[nn.Parameter]]:
    """By block. Under `None`: those that lie outside the blocks, or in more than one."""
    inside = {id(module) for block in blocks for module in block.modules()}
    homes: dict[int, set[nn.Module | None]] = defaultdict(set)
    for block in blocks:
        for parameter in block.parameters():
            homes[id(parameter)].add(block)
    for module in model.modules():
        for parameter in () if id(module) in inside else module.parameters(recurse=False):
            homes[id(parameter)].add(None)
    found: dict[nn.Module | None, list[nn.Parameter]] = {None: [], **{b: [] for b in blocks}}
    for parameter in _shardable(model):
        home, *others = homes[id(parameter)]
        found[None if others else home].append(parameter)
    return {home: _of_main_dtype(own) for home, own in found.items() if own}


def _layers(parent: nn.Module) -> list[nn.Module]:
    found = []
    for child in parent.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            found += _layers(child)
        elif not isinstance(child, nn.ParameterList | nn.ParameterDict):
            found.append(child)
    return list(dict.fromkeys(found))


def _shardable(model: nn.Module) -> list[nn.Parameter]:
    """The others have no rows, or behaviour that would not survive being gathered."""
    stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
    special = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, nn.RNNBase) or getattr(module, "sparse", None) is True
        for parameter in module.parameters(recurse=False)
    }
    return [
        p
        for p in model.parameters()
        if id(p) in stored
        and id(p) not in special
        and type(p) is nn.Parameter
        and p.layout == torch.strided
        and p.dtype in SAFETENSORS_DTYPES
        and p.numel() > 1
        and not (p._backward_hooks or p._post_accumulate_grad_hooks)
    ]


def _of_main_dtype(parameters: list[nn.Parameter]) -> list[nn.Parameter]:
    """torch reduces a block's gradients in one dtype."""
    sizes: Counter[torch.dtype] = Counter()
    for parameter in parameters:
        sizes[parameter.dtype] += parameter.numel()
    return [p for p in parameters if p.dtype == sizes.most_common(1)[0][0]]


class ShardedModel(ModelLayout):
    """`compiling`: the arguments of `torch.compile`.

    `lasting`: the ids of parameters that outlive this model, and so get their data back.
    """

    needs_group = True

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        settings: FSDP,
        compiling: Mapping[str, Any] | None,
        lasting: Collection[int],
    ) -> None:
        super().__init__(model, device)
        self._settings, self._compiling, self._lasting = settings, compiling, lasting
        self._blocks = choose_blocks(model, settings.blocks)
        self._shards: dict[int, ParameterShard] = {}  # By the parameter's id.
        self._held: dict[nn.Module | None, dict[ParameterShard, Any]] = {}
        self._units: dict[nn.Module | None, FSDPUnit] = {}
        self._undo = contextlib.ExitStack()
        self._passes = 0
        self._changes: list[tuple[ParameterShard, Number]] = []  # See `Site`.

    def place(self, mesh: Mesh) -> None:
        self.mesh, copies = mesh, self._settings._copies(mesh.data.size)
        self._offload = self._settings.offload and not accelerator_for(self.device).on_host
        if mesh.data.size == copies and not self._offload:
            super().place(mesh)
            return
        replica_check.sync_tensors(
            mesh.data, [p for p in self.model.parameters() if not is_hollow(p)]
        )
        mesh.connect_fsdp_groups(copies)
        self._make_shards()
        shards = list(self._shards.values())
        self._service = CollectiveNegotiator(self.mesh.shard, shards, self.device, self.averages)
        self._lender = ParameterUnsharder(self.mesh.shard, shards, self._service, self.device)
        for shard in shards:
            shard.parameter.data = shard.data.new_empty(0)  # So that only the rest moves.
        super().place(mesh)
        self._make_units()
        for block in self._units:
            if block is not None:
                self._wrap(block)
        self.is_split = bool(shards)

    def splits(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._shards

    def shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return self._shards[id(tensor)].shape if self.splits(tensor) else super().shape(tensor)

    def marked(self, parameter: torch.Tensor | None, value: Any) -> Any:
        def mark(tensor: torch.Tensor) -> Any:
            if tensor.ndim and tensor.shape != shard.data.shape:
                raise ConfigError(
                    f"The optimizer keeps state for {shard.name} that is not a number for each of "
                    'its elements, so FSDP cannot split it. Use strategy="zero1".'
                )
            return TensorShard(tensor, shard.shape) if tensor.ndim else tensor

        if id(parameter) not in self._shards:
            return value
        shard = self._shards[id(parameter)]
        return nested_state.map_state_tensors(value, mark)

    def cut(self, parameter: torch.Tensor | None, value: Any) -> Any:
        def own(tensor: torch.Tensor | LazyTensor) -> Any:
            if tuple(tensor.shape) != shard.shape:
                return tensor
            rows = tensor[shard.rows]
            return rows if isinstance(rows, LazyTensor) else rows.to(shard.data.device, copy=True)

        if id(parameter) not in self._shards:
            return value
        shard = self._shards[id(parameter)]
        return nested_state.map_state_tensors(value, own)

    def all_reduce_checksums(
        self, parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None
    ) -> list[int]:
        split = [self._shards[id(p)] for p in parameters if self.splits(p)]
        held = ((s.data.to(dtype or s.data.dtype), s.rows.start) for s in split)
        found = iter(replica_check.all_reduce_checksums(self.mesh.shard, held))
        rest = iter(
            super().all_reduce_checksums([p for p in parameters if not self.splits(p)], dtype)
        )
        return [next(found if self.splits(parameter) else rest) for parameter in parameters]

    def all_gather_weights(self, weights: Mapping[str, Any], keep: bool) -> dict[str, Any]:
        named, found = dict(self.model.named_parameters(remove_duplicate=False)), {}
        for name, value in weights.items():
            if shard := self._shards.get(id(named.get(name))):
                value = all_gather_parameter(self.mesh.shard, shard, value, self.device)
                value = value.cpu() if keep else None
            found[name] = value
        self.mesh.shard.confirm_collectives()
        return found

    def lent(self, on: bool = True) -> AbstractContextManager[None]:
        return self._lending(on) if self._shards else super().lent(on)

    def swapping(self, swap: AbstractContextManager[None]) -> AbstractContextManager[None]:
        return self._swapping(swap) if self._shards else super().swapping(swap)

    def run(self, step: Callable[[Any, Any], Any], compiled: nn.Module, batch: Any) -> Any:
        if not self._shards:
            return super().run(step, compiled, batch)
        self._tidy()
        self._passes += 1
        self._service.sync_pass()
        call = partial(step, compiled if list(self._units) == [None] else self.model, batch)
        with self._in_step():
            output = self._units[None].run(call) if None in self._units else call()
        self._service.sync_pass()
        return output

    @contextlib.contextmanager
    def backward(self, without: Sequence[torch.Tensor]) -> Iterator[None]:
        self._passes, unwanted = 0, set(map(id, without))
        for key, shard in self._shards.items():
            shard.is_summed = key not in unwanted
        for unit in self._units.values():
            unit.follow_switches()  # The step may have frozen some for a while.
        try:
            with self._in_step():
                yield
        except BaseException:
            for unit in self._units.values():
                unit.is_broken = True
            raise
        for unit in self._units.values():
            unit.reduce_the_rest()

    def sync_shards(self) -> None:
        if not self._shards:
            return
        self._tidy()
        self._service.sync_end()
        for unit in self._units.values():
            unit.hand_in_gradients()
        for shard in self._shards.values():
            if shard.gradient is not None:
                before = shard.parameter.grad
                shard.parameter.grad = shard.gradient if before is None else before + shard.gradient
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
            self._service.barrier()

    def wait(self) -> None:
        """For the device. It raises if the group was aborted, and a sum so may be garbage."""
        accelerator_for(self.device).synchronize()
        self.mesh.data.mark_device_synchronized()

    def close(self) -> None:
        for unit in self._units.values():
            unit.is_broken = True
            unit.release()
        self._undo.close()
        self._shards, self._held, self._units = {}, {}, {}

    def _make_shards(self) -> None:
        places = defaultdict(list)
        for module in self.model.modules():
            for key, parameter in module._parameters.items():
                places[id(parameter)].append((module, key))
        names = {id(parameter): name for name, parameter in self.model.named_parameters()}
        for block, parameters in assign(self.model, self._blocks).items():
            for parameter in parameters:
                shard = ParameterShard(
                    names[id(parameter)], parameter, len(self._shards), self.mesh.shard
                )
                self._shards[id(parameter)] = shard
                self._held.setdefault(block, {})[shard] = places[id(parameter)]
                lasts = id(parameter) in self._lasting
                last = shard.data if lasts else hollow(shard.shape, parameter.dtype)
                self._undo.callback(shard.hold, last)
                self._undo.callback(setattr, parameter, "grad", None)

    def _make_units(self) -> None:
        from raytrainer.distributed.fsdp import units  # torch takes a second to import its part.

        site = units.FSDPContext(
            self.mesh.shard,
            self._service,
            self.device,
            self._offload,
            self._changes,
            lambda: self.side_outputs.values(),
        )
        for block, held in self._held.items():
            reshard = self._settings.reshard and block is not None
            self._units[block] = units.FSDPUnit(block, held, site, reshard)
        self._root, self._passes = units.tie(list(self._units.values()), site), 0

    def _wrap(self, block: Any) -> None:
        """In the place of `nn.Module.compile`, which goes around the block's hooks too."""
        self._undo.callback(setattr, block, "_compiled_call_impl", block._compiled_call_impl)
        inner = block._compiled_call_impl or block._call_impl
        if self._compiling is not None:
            inner = torch.compile(inner, **self._compiling)

        def call(*args: Any, **kwargs: Any) -> Any:
            self._lender.settle()
            unit = self._units[block]
            output = unit.run(inner, *args, **kwargs)
            if not (torch.is_grad_enabled() and self._lender.in_step):
                unit.release()
            return output

        block._compiled_call_impl = call

    @contextlib.contextmanager
    def _lending(self, on: bool) -> Iterator[None]:
        self._tidy()
        with self._lender.lending(on):
            try:
                yield
            finally:
                for unit in self._units.values():
                    unit.release()

    @contextlib.contextmanager
    def _swapping(self, swap: AbstractContextManager[None]) -> Iterator[None]:
        if self._lender.in_step:
            raise ConfigError(
                "Under FSDP a step's weights are gathered already, so it cannot use averaged(). "
                'Use that in a callback, or use strategy="zero1".'
            )
        with self._lending(False), swap, self._lending(True):
            yield

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        self._lender.in_step = True
        try:
            with self._lender.lending(True):
                yield
        finally:
            self._lender.in_step = False

    def _tidy(self) -> None:
        """After a pass. One that was broken off has left torch's own state half-way."""
        for unit in self._units.values():
            unit.release()
        worn = self._passes > _PASSES_WITHOUT_BACKWARD
        if worn or any(unit.is_broken for unit in self._units.values()):
            accelerator_for(self.device).synchronize()
            with self._lender.lending(False):
                for unit in self._units.values():
                    unit.hand_in_gradients()
                    unit.free()
                self._make_units()
            gc.collect()
