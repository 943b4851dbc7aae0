"""Applies `fully_shard` to proxy modules that stand in for the user's blocks.

The user's model thus keeps its classes and parameters, and never shows a `DTensor`. torch
all-gathers, prefetches, frees and reduces, and each collective goes through `CollectiveNegotiator`.

A block is a module whose parameters are all-gathered together, and its proxy is called a unit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from raytrainer.distributed.fsdp import parameter_shard as collectives
from raytrainer.distributed.fsdp.collective_order import CollectiveKind, CollectiveNegotiator
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.fsdp.unshard_on_access import UnshardOnAccess, unshard
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.utils.deferred_scalar import Number, defer_scalar
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.pytree import map_tensors, tensors_in

Slots = Sequence[tuple[nn.Module, str]]  # Where the user's model has a parameter.

_WORD_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FSDPContext(NamedTuple):
    """Holds the process group, device and other objects that every `FSDPUnit` of a rank uses."""

    group: ProcessGroup
    negotiator: CollectiveNegotiator
    device: torch.device
    offload: bool
    # The parameters that a forward pass may have changed, each with whether it did.
    changes: list[tuple[ParameterShard, Number]]
    # This returns the tensors that a backward pass may start from, although no block returned them.
    side_outputs: Callable[[], Iterable[torch.Tensor]]


class _StandaloneDeviceMesh(DeviceMesh):
    """Gives `fully_shard` a size and a rank, without needing a default process group."""

    def __init__(self, context: FSDPContext) -> None:
        rank, size = context.group.rank, context.group.size
        # Without a name for each rank, torch's caches would hand this out for any equal mesh.
        names = (f"raytrainer {rank}",)
        super().__init__(
            context.device.type, range(size), mesh_dim_names=names, _init_backend=False, _rank=rank
        )
        self._group = dist.ProcessGroup(dist.HashStore(), rank, size)

    def get_group(self, mesh_dim: Any = None) -> dist.ProcessGroup:
        return self._group


class _Collective(NamedTuple):
    """Wraps a function as a custom all-gather or reduce-scatter for torch's `fully_shard`.

    It has the interface that `set_custom_all_gather` and `set_custom_reduce_scatter` expect.
    """

    run: Callable[[torch.Tensor, torch.Tensor], None]

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        """Allocate the collective's buffer."""
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self.run(output_tensor, input_tensor)


class FSDPUnit(nn.Module):
    """Owns the parameter shards of one module, `block`, and all-gathers them while it runs.

    It is a proxy to which `fully_shard` is applied, so that the user's module stays unchanged.
    """

    def __init__(
        self,
        block: nn.Module | None,
        slots_by_shard: dict[ParameterShard, Slots],
        context: FSDPContext,
        reshard: bool,
    ) -> None:
        super().__init__()
        self._context = context
        self._shards = list(slots_by_shard)
        self._slots_by_shard = list(slots_by_shard.values())
        # The parameters as torch unshards them, by index.
        self._unsharded: dict[int, nn.Parameter] = {}
        self._arrived: set[int] = set()  # The indices of parameters with an unreduced gradient.
        self._attributes = [vars(module) for module in block.modules()] if block is not None else []
        self._on_host = accelerator_for(context.device).on_host
        # A unit is broken once an interrupted pass has left torch's FSDP state invalid.
        self.is_gathered = self.is_broken = False
        for index, shard in enumerate(slots_by_shard):
            template = torch.empty(shard.shape, dtype=shard.data.dtype, device="meta")
            self._parameters[str(index)] = nn.Parameter(template, requires_grad=False)
        self._dtensors: Any = None
        policy = CPUOffloadPolicy() if context.offload else OffloadPolicy()
        fsdp_module: Any = fully_shard(
            self,
            mesh=_StandaloneDeviceMesh(context),
            reshard_after_forward=reshard,
            offload_policy=policy,
        )
        fsdp_module.set_custom_all_gather(_Collective(self._all_gather))
        fsdp_module.set_custom_reduce_scatter(_Collective(self._reduce_scatter))
        fsdp_module.set_gradient_divide_factor(1.0)
        fsdp_module.set_force_sum_reduction_for_comms(True)
        if self._on_host:  # Nothing runs meanwhile, so a prefetch would only take memory.
            fsdp_module.set_modules_to_backward_prefetch([self])
        self.to_empty(device="cpu" if context.offload else context.device)
        self._dtensors = list(self._parameters.values())  # The shards, as torch holds them.
        for shard, sharded in zip(slots_by_shard, self._dtensors, strict=True):
            is_unsharded = shard.data.shape == shard.shape
            rows = sharded._local_tensor.view(-1, *shard.shape[1:])
            shard.set_data(rows.copy_(shard.data[shard.rows] if is_unsharded else shard.data))

    def __setattr__(self, name: str, value: Any) -> None:
        """Set an attribute, and if it is a parameter, update the user's model to match.

        torch unshards and reshards a parameter by assigning it to this proxy module. The user's
        model then gets the unsharded tensor, or its own sharded parameter back.
        """
        if not name.isdigit():
            super().__setattr__(name, value)
            return
        index, self._parameters[name] = int(name), value
        self.is_gathered = not isinstance(value, DTensor)
        if self.is_gathered and index not in self._unsharded:
            self._register_unsharded(index, value)
        original, gathered = self._shards[index].parameter, self._unsharded.get(index)
        for module, key in self._slots_by_shard[index]:
            # A parameter that `functional_call` has substituted is left alone.
            if (current := module._parameters[key]) is original or current is gathered:
                module._parameters[key] = value if self.is_gathered else original

    def copy_requires_grad(self) -> None:
        """Copy `requires_grad` from the user's parameters to FSDP's own tensors for them."""
        with torch._C.DisableTorchFunctionSubclass():
            for index, (shard, sharded) in enumerate(
                zip(self._shards, self._dtensors, strict=True)
            ):
                # User code may have frozen only the gathered tensor, and that may have been undone.
                for tensor in (sharded, self._unsharded.get(index, sharded)):
                    if tensor.requires_grad != shard.parameter.requires_grad:
                        tensor.requires_grad_(shard.parameter.requires_grad)

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `call`, the wrapped module's forward pass, with its parameters all-gathered."""
        self.copy_requires_grad()
        positional, outputs = list(args), []
        # torch learns from the inputs' gradients that the block's backward pass is over. It is
        # shown only the tensors, since it would copy a list that the block is meant to fill.
        slots = _gradient_input_slots(positional, kwargs)

        def run_block(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            for (container, key), tensor in zip(slots, inputs, strict=True):
                container[key] = tensor
            before = self._reachable_tensors(positional, kwargs)
            outputs.append(self._run_watched(partial(call, *positional, **kwargs)))
            after = self._reachable_tensors(positional, kwargs).items()
            return _backward_roots(
                [*_tensors(outputs), *(t for key, t in after if key not in before)]
            )

        try:
            is_grad_enabled = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
                # What torch gathers into must serve for training too.
                self(run_block, *(container[key] for container, key in slots))
            return outputs.pop()
        except BaseException:
            # Activation checkpointing ends its recomputation with an exception, by design.
            self.is_broken = not _is_recomputing()
            raise

    def forward(self, run_block: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        """Run the user's module through `run_block`, inside the hooks of `fully_shard`.

        Return the tensors from which the module's backward pass can start, so that torch unshards
        the parameters again when their gradients arrive.
        """
        return run_block(inputs)

    def reduce_scatter_remaining(self) -> None:
        """Reduce-scatter any full-size gradients that are left after the backward pass.

        torch's FSDP hooks either missed them, or had already run when they arrived.
        """
        if late := [i for i in sorted(self._arrived) if self._unsharded[i].grad is not None]:
            shards = [self._shards[index] for index in late]
            group, negotiator, device, *_ = self._context
            gradients: list[Any] = [self._unsharded[index].grad.to_dense() for index in late]  # type: ignore[union-attr]
            negotiator.sync_request(
                CollectiveKind.REDUCE_SCATTER,
                shards,
                lambda: collectives.reduce_scatter_gradients(group, shards, gradients, device),
            )
            for index in late:
                self._unsharded[index].grad = None
        self._arrived.clear()

    def collect_gradients(self) -> None:
        """Move the reduce-scattered gradients from FSDP's `DTensor`s to the `ParameterShard`s."""
        for shard, sharded in zip(self._shards, self._dtensors, strict=True):
            if (gradient := sharded.grad) is not None:
                sharded.grad = None
                shard.add_gradient(gradient._local_tensor.view(shard.data.shape))

    def release(self) -> None:
        """Free the module's all-gathered parameters, and put the sharded ones back in the model."""
        if self.is_gathered and not self.is_broken:
            self.reshard()  # type: ignore[operator]
        for index, sharded in enumerate(self._dtensors if self.is_gathered else ()):
            setattr(self, str(index), sharded)

    def free(self) -> None:
        """Free this `FSDPUnit`'s shards and all-gathered tensors now, when it is being discarded.

        Reference cycles would otherwise keep that memory allocated.
        """
        for gathered in self._unsharded.values():
            gathered.grad = None
            gathered.untyped_storage().resize_(0)
        for sharded in self._dtensors:
            sharded._local_tensor = sharded._local_tensor.new_empty(0)

    def _register_unsharded(self, index: int, gathered: nn.Parameter) -> None:
        """Set up `gathered`, a parameter's all-gathered tensor, when torch first creates it.

        It gets the Python attributes of the user's parameter, and a hook that notes each gradient.
        """
        self._unsharded[index] = gathered
        vars(gathered).update(vars(self._shards[index].parameter))
        if gathered.is_floating_point() or gathered.is_complex():
            requires_grad = gathered.requires_grad  # A hook stays when its tensor is frozen.
            gathered.requires_grad_().register_post_accumulate_grad_hook(
                partial(self._on_gradient, index)
            )
            gathered.requires_grad_(requires_grad)

    def _on_gradient(self, index: int, gathered: torch.Tensor) -> None:
        """Record that the all-gathered parameter `gathered` now has a gradient to reduce-scatter.

        A step may consist of several optimizer updates. If the parameter belongs only to other
        updates than the current one, its gradient is discarded instead.
        """
        if not self._shards[index].is_reduced:
            gathered.grad = None
        elif gathered.grad is not None:
            self._arrived.add(index)

    def _all_gather(self, output: torch.Tensor, local: torch.Tensor) -> None:
        """All-gather one module's parameter shards into `output`, as `fully_shard`'s collective.

        `output` already holds this rank's part.
        """
        self._context.negotiator.sync_request(
            CollectiveKind.WEIGHTS,
            self._shards,
            lambda: self._context.group.start_all_gather(output)(),
        )

    def _reduce_scatter(self, output: torch.Tensor, gradients: torch.Tensor) -> None:
        """Reduce-scatter `gradients` into `output`, as the custom collective of `fully_shard`.

        `gradients` is one flat tensor, into which torch has packed the gradients of this module's
        parameters. Parameters without a gradient are left out.
        """
        shards = [self._shards[index] for index in sorted(self._arrived)]
        self._arrived.clear()
        assert output.numel() == sum(shard.padded_numel for shard in shards)
        self._context.negotiator.sync_request(
            CollectiveKind.REDUCE_SCATTER,
            shards,
            lambda: self._context.group.start_reduce_scatter(output, gradients)(),
        )
        if self._on_host:  # torch would keep this buffer until the next block's reduce-scatter.
            gradients.untyped_storage().resize_(0)

    def _run_watched(self, call: Callable[[], Any]) -> Any:
        """Run a module's forward pass, `call`, and detect in-place changes to its parameters.

        Resharding would lose such changes to the all-gathered parameters, so they are recorded, to
        be reported as an error later. Outputs that share memory with those parameters are copied,
        since resharding frees that memory.
        """
        before = [
            (tensor._version, tensor.data_ptr(), tensor.requires_grad)
            for tensor in self._unsharded.values()
        ]
        output = call()
        torch.clear_autocast_cache()  # It would hold every block's weights.
        if not self.is_gathered:  # A backward pass in the step function has resharded the unit.
            return output
        for (index, gathered), (*identity, required_grad) in zip(
            self._unsharded.items(), before, strict=True
        ):
            shard = self._shards[index]
            if gathered.requires_grad != required_grad:
                shard.parameter.requires_grad_(gathered.requires_grad)
            # A change through `data` bumps no version, but shows in some rank's shard.
            was_modified = identity != [gathered._version, gathered.data_ptr()]
            if differs := was_modified or _differ(gathered.detach()[shard.rows], shard.data):
                self._context.changes.append((shard, differs))
        has_alias = any(map(self._aliases_parameter, _tensors(output)))
        return map_tensors(output, self._copy_if_aliased) if has_alias else output

    def _reachable_tensors(self, *arguments: Any) -> dict[int, torch.Tensor]:
        """Return by id the tensors in the places where a module may store a result as it runs.

        A module may store an auxiliary loss, for example, instead of returning it. Comparing the
        tensors before and after the forward pass finds such results. The places are the module's
        attributes, its call's `arguments`, and `FSDPContext.side_outputs`, where synchronized
        BatchNorm leaves tensors from which a backward pass can start.
        """
        if not torch.is_grad_enabled():
            return {}
        attributes = (
            v for attrs in self._attributes for v in attrs.values() if type(v) is torch.Tensor
        )
        tensors = (*attributes, *_tensors(arguments), *self._context.side_outputs())
        return {id(tensor): tensor for tensor in tensors}

    def _aliases_parameter(self, tensor: torch.Tensor) -> bool:
        """Return whether `tensor` is a parameter or a view of one, which resharding would free."""
        if type(tensor) is UnshardOnAccess or tensor.layout != torch.strided or tensor.is_nested:
            return type(tensor) is UnshardOnAccess
        storage = tensor.untyped_storage()
        return any(storage is param.untyped_storage() for param in self._unsharded.values())

    def _copy_if_aliased(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a module's output, copied if it shares memory with a parameter.

        Resharding frees that memory. An output that is itself a sharded parameter is all-gathered.
        """
        if type(tensor) is UnshardOnAccess:
            return unshard(tensor)
        return tensor.clone() if self._aliases_parameter(tensor) else tensor


def join_under_root(units: Sequence[FSDPUnit], context: FSDPContext) -> nn.Module:
    """Put the `FSDPUnit`s under one `fully_shard` root module, and return that root.

    They then share streams and a prefetch order.
    """
    root: Any = _Root(units)
    fully_shard(root, mesh=_StandaloneDeviceMesh(context))
    root()
    return root  # type: ignore[no-any-return]


class _Root(nn.ModuleList):
    """Serves as the root module that `fully_shard` needs above all `FSDPUnit`s.

    Its `forward` computes nothing.
    """

    def forward(self) -> None:
        pass


def _gradient_input_slots(args: list[Any], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Find the tensors that require a gradient among a call's arguments, to replace them later.

    Return `(container, key)` pairs, such that `container[key]` is the tensor. Nested lists and
    dicts are searched level by level, and only the first level that has such tensors is returned.
    """
    containers: list[Any] = [args, kwargs] if torch.is_grad_enabled() else []
    while containers:
        entries = [(h, k) for h in containers for k in (h if type(h) is dict else range(len(h)))]
        if slots := [
            (h, k) for h, k in entries if type(h[k]) is torch.Tensor and h[k].requires_grad
        ]:
            return slots
        containers = [h[k] for h, k in entries if type(h[k]) in (list, dict)]
    return []


def _backward_roots(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return those of a module's results from which its backward pass can start.

    Each gets a hook that raises `ConfigError` under `create_graph=True`. Views are replaced by
    their bases, since an in-place change drops a view's hooks.
    """
    bases = (t if t._base is None else t._base for t in tensors if t.requires_grad)
    roots = [tensor for tensor in bases if tensor.grad_fn is not None]
    for tensor in roots:
        tensor.register_hook(_refuse_second_order)
    return roots


def _differ(gathered: torch.Tensor, rows: torch.Tensor) -> Number:
    """Return whether two tensors differ in any bit, without waiting for the device."""
    left, right = (
        tensor.to(gathered.device).view(_WORD_DTYPES[tensor.itemsize])
        for tensor in (gathered, rows)
    )
    return not torch.equal(left, right) if left.is_cpu else defer_scalar((left != right).any())


def _tensors(output: Any) -> list[torch.Tensor]:
    """Return all tensors in a nested value."""
    return [tensor for tensor in tensors_in(output, scalars=True) if torch.is_tensor(tensor)]


def _refuse_second_order(gradient: torch.Tensor) -> None:
    """Raise a `ConfigError` if the backward pass runs with `create_graph=True`."""
    if torch.is_grad_enabled():
        raise ConfigError(
            "FSDP frees a block after one backward pass, so a step cannot use create_graph=True, "
            'as a gradient penalty does. Use strategy="zero1".'
        )


def _is_recomputing() -> bool:
    """Return whether a backward pass is running, as when activation checkpointing recomputes."""
    return bool(torch._C._current_graph_task_id() != -1)
