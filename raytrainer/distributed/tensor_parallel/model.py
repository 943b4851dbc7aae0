"""Leaves each tensor peer one slice of the split layers' parameters.

The slices are then placed like any model: whole on each rank's device, or sharded again by FSDP.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from raytrainer.distributed import replica_check
from raytrainer.distributed.fsdp.model import ShardedModel
from raytrainer.distributed.mesh import Mesh
from raytrainer.distributed.model_layout import ModelLayout, is_placeholder, placeholder
from raytrainer.distributed.peer_collectives import all_gather_slices, even_bounds
from raytrainer.distributed.tensor_parallel.layers import SplitLayer
from raytrainer.distributed.tensor_parallel.parameter_access import ParameterAccess, ParameterBlock
from raytrainer.distributed.tensor_parallel.slices import SLICE_ATTRIBUTE, ParameterSlice
from raytrainer.distributed.tensor_parallel.split import TensorSplit
from raytrainer.utils.hashing import fingerprint

# Others set these attributes of a layout, and the inner layout reads them too.
_SHARED_ATTRIBUTES = ("mesh", "averages", "side_outputs")


class TensorParallelModel(ModelLayout):
    """Splits `layers` over the tensor peers, and leaves the rest of the placement to `inner`.

    `borrowed_ids` are the ids of the parameters that the user still holds after `close`, which
    therefore gives them their data back.
    """

    needs_group = True

    def __init__(
        self, inner: ModelLayout, layers: Sequence[SplitLayer], borrowed_ids: Collection[int]
    ) -> None:
        self.inner, self._layers, self._borrowed_ids = inner, layers, borrowed_ids
        super().__init__(inner.model, inner.device)
        self._blocks: dict[int, ParameterBlock] = {}  # Those of split parameters, by their ids.
        self._access: ParameterAccess | None = None
        self._split: TensorSplit | None = None
        self._undo = contextlib.ExitStack()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _SHARED_ATTRIBUTES:
            setattr(self.inner, name, value)

    def place(self, mesh: Mesh) -> None:
        self.mesh = mesh
        slices = self._slice_parameters() if mesh.tensor.size > 1 else {}
        self.inner.place(mesh)
        self.is_sharded = bool(slices) or self.inner.is_sharded
        if not slices:
            return
        inner = self.inner
        sharder = inner.sharder if isinstance(inner, ShardedModel) and inner.is_sharded else None
        self._access = ParameterAccess(self, slices, sharder)
        self._blocks = {id(b.parameter): b for b in self._access.blocks if b.part is not None}
        self._split = TensorSplit(self.model, self._layers, mesh)
        self.splits.append(self._split)

    def for_frozen(self, module: nn.Module, name: str) -> ModelLayout:
        return self.inner.for_frozen(module, name)

    def state_dict(self) -> dict[str, Any]:
        state = self.inner.state_dict()
        return state and state | {"shards": self._fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # FSDP's own fingerprint may differ between the peers, who must all follow one order.
        fits = state.get("shards") == self._fingerprint()
        own = self.inner.state_dict().get("shards")
        self.inner.load_state_dict(state | {"shards": own} if fits else {})

    def is_parameter_split(self, parameter: torch.Tensor) -> bool:
        """Return whether the tensor peers hold different slices of `parameter`."""
        return id(parameter) in self._blocks

    def is_parameter_sharded(self, parameter: torch.Tensor) -> bool:
        return self.is_parameter_split(parameter) or self.inner.is_parameter_sharded(parameter)

    def holds_first_copy(self, parameter: torch.Tensor) -> bool:
        is_first_peer = self.is_parameter_split(parameter) or self.mesh.tensor.rank == 0
        return is_first_peer and self.inner.holds_first_copy(parameter)

    def all_gather_parameter(self, parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        local = self.inner.all_gather_parameter(parameter, shard)
        if (block := self._blocks.get(id(parameter))) is None or (part := block.part) is None:
            return local
        return all_gather_slices(self.mesh.tensor, local, part.dim, part.shape[part.dim])

    def adopt_replaced_data(self) -> None:
        self.inner.adopt_replaced_data()
        for block in self._access.blocks if self._access else ():
            if block.parameter.data_ptr() != block.data.data_ptr():
                block.data = block.parameter.detach()

    def full_shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        block = self._blocks.get(id(tensor))
        return self.inner.full_shape(tensor) if block is None else block.shape

    def wrap_shards(self, parameter: torch.Tensor | None, value: Any) -> Any:
        if (block := self._blocks.get(id(parameter))) is None:
            return self.inner.wrap_shards(parameter, value)
        return block.wrap_state(value)

    def take_shard(self, parameter: torch.Tensor | None, value: Any) -> Any:
        if (block := self._blocks.get(id(parameter))) is None:
            return self.inner.take_shard(parameter, value)
        return block.slice_state(value)

    def all_reduce_checksums(
        self, parameters: Sequence[torch.Tensor], dtype: torch.dtype | None = None
    ) -> list[int]:
        whole = (self.all_gather_parameter(p, p.detach()) for p in parameters)
        return replica_check.checksums(tensor.to(dtype or tensor.dtype) for tensor in whole)

    def unsharded(self, on: bool = True) -> AbstractContextManager[None]:
        if self._access is None or self.mesh.peer_sync.is_active:
            return self.inner.unsharded(on)
        return self._access.unsharding(on)

    def swapping(self, swap: AbstractContextManager[None]) -> AbstractContextManager[None]:
        if self._access is None or self.mesh.peer_sync.is_active:
            return self.inner.swapping(swap)
        return self._swapping(self._access, swap)

    def run_step(self, step: Callable[[Any, Any], Any], compiled: nn.Module, batch: Any) -> Any:
        if self._split is not None:
            step = partial(self._split.run_step, step)
        return self.inner.run_step(step, compiled, batch)

    def recomputing(self) -> AbstractContextManager[Any]:
        """Return the context in which a backward pass through the split model must run."""
        return contextlib.nullcontext() if self._split is None else self._split.recomputing()

    def sync_shards(self, flag: bool = False) -> bool:
        if self._access is None:
            return self.inner.sync_shards(flag)
        if self.mesh.peer_sync.is_active:
            self.mesh.peer_sync.sync_intent("the end of a pass")
        else:
            self._access.sync_end()
        return self.mesh.world.all_reduce_any(self.inner.sync_shards(flag))

    def check_unchanged(self) -> None:
        self.inner.check_unchanged()

    def barrier(self) -> None:
        self.mesh.peer_sync.sync_intent("a barrier")
        self.inner.barrier()

    def close(self) -> None:
        self.inner.close()
        self._undo.close()
        self._blocks, self._access, self._split, self.splits = {}, None, None, []

    @contextlib.contextmanager
    def applying_splits(self, mesh: Mesh) -> Iterator[None]:
        with self.unsharded(on=False), super().applying_splits(mesh):
            yield

    @contextlib.contextmanager
    def _swapping(
        self, access: ParameterAccess, swap: AbstractContextManager[None]
    ) -> Iterator[None]:
        """Enter `swap`, which puts the averaged (EMA) weights into this rank's slices."""
        access.wait_for_offloaded_shards()
        with access.unsharding(on=False), swap, access.unsharding(on=True):
            try:
                yield
            finally:
                access.wait_for_offloaded_shards()

    def _fingerprint(self) -> Any:
        """Return a hash of the sharded parameters' whole shapes and dtypes, alike on all peers."""
        if self._access is None:
            return self.inner.state_dict().get("shards")
        return fingerprint([(block.shape, str(block.dtype)) for block in self._access.blocks])

    def _slice_parameters(self) -> dict[nn.Parameter, ParameterSlice]:
        """Keep only this peer's slice of each split parameter. This is a collective."""
        group, slices = self.mesh.tensor, {}
        dims = {parameter: dim for layer in self._layers for parameter, dim in layer.dims.items()}
        filled = [p for p in self.model.parameters() if not is_placeholder(p)]
        replica_check.sync_tensors(self.mesh.world, filled)
        for name, parameter in self.model.named_parameters():
            if (dim := dims.get(parameter)) is None:
                continue
            whole, bounds = parameter.data, even_bounds(parameter.shape[dim], group.size)
            part = slices[parameter] = ParameterSlice(
                name, tuple(whole.shape), dim, bounds[group.rank], bounds[group.rank + 1]
            )
            local = part.of(whole)
            if not is_placeholder(whole):
                local = local.clone(memory_format=torch.contiguous_format)
            is_borrowed = id(parameter) in self._borrowed_ids
            final_data = whole if is_borrowed else placeholder(whole.shape, whole.dtype)
            self._undo.callback(setattr, parameter, "data", final_data)
            self._undo.callback(setattr, parameter, "grad", None)
            self._undo.callback(delattr, parameter, SLICE_ATTRIBUTE)
            parameter.data, vars(parameter)[SLICE_ATTRIBUTE] = local, part
        return slices
