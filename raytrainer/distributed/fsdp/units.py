"""All-gathers a block's parameters while it runs, and reduce-scatters their gradients.

A block is a module, such as a transformer layer, whose parameters are all-gathered together. Its
`FSDPUnit` puts the full-size tensors into the user's model, and afterwards puts the sharded
parameters back, so the model keeps its classes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C._autograd import _get_sequence_nr

from raytrainer.distributed.fsdp import gathered_parameter
from raytrainer.distributed.fsdp.autocast_parameter import AutocastParameter
from raytrainer.distributed.fsdp.collective_order import CollectiveNegotiator
from raytrainer.distributed.fsdp.gathered_parameter import (
    ChangeWatcher,
    GatheredParameter,
    PossibleChange,
)
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.fsdp.recorded_order import LearnedOrders
from raytrainer.distributed.fsdp.unshard_on_access import UnshardOnAccess, unshard
from raytrainer.distributed.model_layout import placeholder
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.utils.pytree import map_tensors, tensors_in

Slots = Sequence[tuple[nn.Module, str]]  # Where the user's model has a parameter.


class FSDPContext(NamedTuple):
    """Holds the process group, device and other objects that every `FSDPUnit` of a rank uses."""

    group: ProcessGroup
    negotiator: CollectiveNegotiator
    learned: LearnedOrders
    device: torch.device
    changes: list[PossibleChange]  # What forward passes may have done to their parameters.
    in_backward: list[BlockCall]  # The calls whose backward pass has begun and not ended.
    # This returns the tensors that a backward pass may start from, although no block returned them.
    side_outputs: Callable[[], Iterable[torch.Tensor]]


@dataclass(eq=False)
class BlockCall:
    """Describes one call of a block, so that its backward pass can get the same tensors again.

    Attributes:
        parameters: One tensor for each of the unit's shards, in the dtype that the call uses.
        first_node: The sequence number of the first autograd node that the call creates.
        trained: Each parameter's `requires_grad` when the pass began.
        added: Full-precision tensors that the call needed besides its half-precision ones.
        watchers: What detects in-place changes during the forward pass.
        has_backward: For a frozen block, whether gradients can flow through the call.
    """

    unit: FSDPUnit
    parameters: Sequence[GatheredParameter]
    first_node: int
    trained: list[bool] = field(default_factory=list)
    added: list[GatheredParameter] = field(default_factory=list)
    watchers: list[ChangeWatcher] = field(default_factory=list)
    has_backward: bool = False


class FSDPUnit:
    """Gathers and frees the parameters of one module, `block`, or with None those of no block."""

    def __init__(
        self,
        block: nn.Module | None,
        slots: dict[ParameterShard, Slots],
        castable: Mapping[ParameterShard, type[AutocastParameter]],
        context: FSDPContext,
    ) -> None:
        """Manage the shards in `slots`.

        Those in `castable` may be gathered in autocast's dtype, behind a stand-in of that class.
        """
        self._context, self._slots, self._castable = context, slots, castable
        self._attributes = [vars(module) for module in block.modules()] if block is not None else []
        self._gathered: dict[tuple[ParameterShard, torch.dtype], GatheredParameter] = {}
        self._stand_ins: dict[GatheredParameter, AutocastParameter] = {}
        self._placed: dict[ParameterShard, nn.Parameter] = {}  # What the user's model now holds.
        self._calls: list[BlockCall] = []  # Those whose forward or backward pass is running.
        self._is_touched = False  # Whether the unit was used since `reset`.

    def begin_forward(self) -> BlockCall:
        """All-gather the parameters for a forward pass, and put them into the user's model."""
        kind, half = self._context.device.type, None
        if torch.is_autocast_enabled(kind):
            half = torch.get_autocast_dtype(kind)
        full_precision = self._context.learned.full_precision
        parameters = [
            self._in_dtype(shard, half)
            if half and shard in self._castable and not full_precision >> shard.number & 1
            else self._in_dtype(shard, shard.dtype)
            for shard in self._slots
        ]
        self._enter(call := BlockCall(self, parameters, _get_sequence_nr()))
        if own := [p for p in parameters if p.dtype == p.shard.dtype]:
            call.watchers.append(ChangeWatcher(own))
        return call

    def end_forward(self, call: BlockCall, output: Any, arguments: Any) -> Any:
        """Prepare the backward pass of a forward pass that has returned `output`.

        Return the output, copied where it shares memory with a parameter, since that is freed.
        """
        torch.clear_autocast_cache()  # It would hold the casts of every block's parameters.
        outputs = _tensors(output)
        if any(map(self._aliases_parameter, outputs)):
            outputs = _tensors(output := map_tensors(output, self._copy_if_aliased))
        changes = (watcher.possible_change() for watcher in call.watchers)
        self._context.changes.extend(filter(None, changes))
        with torch._C.DisableTorchFunctionSubclass():
            for (shard, placed), before in zip(self._placed.items(), call.trained, strict=True):
                if placed.requires_grad != before:  # The user's code has frozen or unfrozen it.
                    shard.parameter.requires_grad_(placed.requires_grad)
            if torch.is_grad_enabled():
                self._hook_results(call, [*outputs, *self._side_results(arguments)])
        return output

    def leave(self, call: BlockCall, *, keep: bool) -> None:
        """End a pass, also a failed one, and free the parameters unless told to `keep` them."""
        call.watchers.clear()
        if call in self._calls:
            self._calls.remove(call)
        if not self._calls:
            self._restore_model()
            if not keep:
                self._free()

    def reduce_scatter(self) -> None:
        """Reduce-scatter the gradients that the gathered tensors have collected, if any.

        A step may consist of several optimizer updates. The gradients of parameters that belong
        only to other updates than the current one are discarded.
        """
        gradients: dict[int, torch.Tensor] = {}
        with torch._C.DisableTorchFunctionSubclass():
            for shard, tensor in self._leaves():
                if (gradient := tensor.grad) is None:
                    continue
                tensor.grad = None
                if shard.is_reduced and shard.parameter.requires_grad:
                    gradient, earlier = gradient.to_dense(), gradients.get(shard.number)
                    total = gradient if earlier is None else earlier.to(shard.dtype) + gradient
                    gradients[shard.number] = total
            if not gradients:
                return
            # Zeros stand for an unused parameter, so that all ranks ask for the same collective.
            trained = (s for s in self._slots if s.is_reduced and s.parameter.requires_grad)
            numbers = tuple(shard.number for shard in trained)
        self._context.negotiator.reduce_scatter(numbers, gradients)

    def reset(self) -> None:
        """Free the parameters, and drop what an interrupted pass has left behind."""
        if self._is_touched:
            self._calls.clear()
            self._is_touched = False
            self._restore_model()
            self._free()
            with torch._C.DisableTorchFunctionSubclass():
                for _, tensor in self._leaves():
                    tensor.grad = None

    def close(self) -> None:
        """Free everything now, without waiting for the garbage collector."""
        self.reset()
        self._gathered, self._stand_ins, self._slots, self._castable = {}, {}, {}, {}

    def _in_dtype(self, shard: ParameterShard, dtype: torch.dtype) -> GatheredParameter:
        """Return the full-size tensor for `shard` in `dtype`, which need not be gathered."""
        if (parameter := self._gathered.get((shard, dtype))) is None:
            parameter = GatheredParameter(shard, dtype, self._context.group, self._context.device)
            self._gathered[shard, dtype] = parameter
            if dtype != shard.dtype:
                parameter.tensor.requires_grad_()
                self._stand_ins[parameter] = self._make_stand_in(parameter)
        return parameter

    def _make_stand_in(self, half: GatheredParameter) -> AutocastParameter:
        """Return what the user's model holds while a weight is gathered in half precision."""
        shard = half.shard
        with torch.inference_mode(False), torch._C.DisableTorchFunction():
            stand_in = self._castable[shard](self._in_dtype(shard, shard.dtype).tensor.data)
            vars(stand_in).update(vars(shard.parameter))
            stand_in.like = placeholder(shard.shape, shard.dtype, self._context.device)
        stand_in.in_full_precision = torch.compiler.disable(partial(self._in_full_precision, half))
        return stand_in

    def _in_full_precision(self, half: GatheredParameter) -> torch.Tensor:
        """Return a weight in its own dtype, although it was all-gathered in half precision."""
        shard = half.shard
        if not self._calls:  # The user's code has kept the weight.
            return unshard(shard.parameter)
        self._context.negotiator.note_full_precision(shard)
        full = self._in_dtype(shard, shard.dtype)
        with torch._C._DisableFuncTorch():  # This may be inside `vmap` or `torch.func.grad`.
            gathered_parameter.all_gather(self._context.negotiator, [full])
            if full not in (call := self._calls[-1]).added:
                call.added.append(full)
                call.watchers.append(ChangeWatcher([full]))
        if not self._stand_ins[half].requires_grad:
            return full.tensor.detach()
        if not full.tensor.requires_grad:
            full.tensor.requires_grad = True
        return full.tensor

    def _enter(self, call: BlockCall) -> None:
        """All-gather a call's parameters, and put them into the user's model."""
        self._is_touched = True
        gathered_parameter.all_gather(self._context.negotiator, [*call.parameters, *call.added])
        self._calls.append(call)
        with torch._C.DisableTorchFunctionSubclass():
            call.trained = [p.shard.parameter.requires_grad for p in call.parameters]
            for parameter in call.parameters:
                shard, tensor = parameter.shard, parameter.tensor
                if (stand_in := self._stand_ins.get(parameter)) is not None:
                    stand_in.in_half_precision, tensor = tensor, stand_in
                if tensor.requires_grad != shard.parameter.requires_grad:
                    tensor.requires_grad_(shard.parameter.requires_grad)
                self._place(shard, tensor)
                self._placed[shard] = tensor

    def _restore_model(self) -> None:
        """Put the sharded parameters back into the user's model."""
        for shard in self._placed:
            self._place(shard, shard.parameter)
        self._placed = {}

    def _free(self) -> None:
        """Free the all-gathered tensors."""
        for parameter in self._gathered.values():
            parameter.free()
        for stand_in in self._stand_ins.values():
            stand_in.in_half_precision = None

    def _place(self, shard: ParameterShard, tensor: nn.Parameter) -> None:
        """Put `tensor` wherever the model has the parameter of `shard`."""
        placed = self._placed.get(shard, shard.parameter)
        for module, key in self._slots[shard]:
            # A parameter that `functional_call` has substituted is left alone.
            if (current := module._parameters[key]) is placed or current is shard.parameter:
                module._parameters[key] = tensor

    def _leaves(self) -> list[tuple[ParameterShard, torch.Tensor]]:
        """Return the tensors on which autograd may leave a gradient, each with its shard."""
        leaves = [(p.shard, p.tensor) for p in self._gathered.values()]
        return [*leaves, *((p.shard, stand_in) for p, stand_in in self._stand_ins.items())]

    def _side_results(self, arguments: Any) -> list[torch.Tensor]:
        """Return the tensors in the places where a block may leave a result without returning it.

        An auxiliary loss is an example. The places are the modules' attributes, the call's
        `arguments`, and `FSDPContext.side_outputs`, which synchronized BatchNorm fills.
        """
        attributes = (
            v for attrs in self._attributes for v in attrs.values() if type(v) is torch.Tensor
        )
        return [*attributes, *_tensors(arguments), *self._context.side_outputs()]

    def _hook_results(self, call: BlockCall, tensors: Sequence[torch.Tensor]) -> None:
        """Have a call's backward pass begin when the gradient of any of its results arrives."""
        # An in-place change of a view would drop a hook on the view, but not one on its base.
        for tensor in (t for result in tensors for t in (result, result._base) if t is not None):
            node = tensor.grad_fn
            if node is not None and (number := node._sequence_nr()) >= call.first_node:
                tensor.register_hook(partial(self._begin_backward, call, number))

    def _begin_backward(self, call: BlockCall, node: int, gradient: torch.Tensor) -> None:
        """Gather the parameters for a call's backward pass, and end those of later calls.

        Autograd runs the nodes in the reverse order of their creation. So when it reaches `node`,
        it is done with every call that began after that node was created.
        """
        if torch.is_grad_enabled():
            raise ConfigError(
                "FSDP frees a block after one backward pass, so a step cannot use "
                'create_graph=True, as a gradient penalty does. Use strategy="zero1".'
            )
        in_backward = self._context.in_backward
        for later in [other for other in in_backward if other.first_node > node]:
            later.unit.end_backward(later)
        if call not in self._calls:
            self._enter(call)
            in_backward.append(call)
            engine = torch.autograd.Variable._execution_engine
            engine.queue_callback(partial(self.end_backward, call))

    def end_backward(self, call: BlockCall) -> None:
        """Free the parameters after a call's backward pass, and reduce-scatter their gradients."""
        if call in self._context.in_backward:
            self._context.in_backward.remove(call)
            self.leave(call, keep=False)
            self.reduce_scatter()

    def _aliases_parameter(self, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` is a parameter or a view of one, which resharding would free."""
        if isinstance(tensor, UnshardOnAccess | AutocastParameter):
            return True
        if tensor.layout != torch.strided or tensor.is_nested:
            return False
        storage = tensor.untyped_storage()
        return any(storage is parameter.storage for parameter in self._gathered.values())

    def _copy_if_aliased(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a block's output, copied if it shares memory with a parameter."""
        return tensor.clone() if self._aliases_parameter(tensor) else tensor


def _tensors(output: Any) -> list[torch.Tensor]:
    """Return all tensors in a nested value."""
    return [tensor for tensor in tensors_in(output, scalars=True) if torch.is_tensor(tensor)]
