"""`fully_shard`, applied to modules of our own that stand in for the user's blocks.

So the user's model keeps its classes and its parameters, and never shows a `DTensor`. torch
gathers, prefetches, frees and reduces; each of its collectives goes through our
`CollectiveNegotiator`.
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
from raytrainer.distributed.fsdp.negotiation import CollectiveKind, CollectiveNegotiator
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.fsdp.unshard_on_access import UnshardOnAccess, whole
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.errors import ConfigError
from raytrainer.utils.deferred_scalar import Number, defer_scalar
from raytrainer.utils.device import accelerator_for
from raytrainer.utils.pytree import map_tensors, tensors_in

Places = Sequence[tuple[nn.Module, str]]  # Where the user's model has a parameter.

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class FSDPContext(NamedTuple):
    """What all units of a worker have in common."""

    group: ProcessGroup
    service: CollectiveNegotiator
    device: torch.device
    offload: bool
    changes: list[
        tuple[ParameterShard, Number]
    ]  # Whether a forward pass may have changed a parameter.
    side_outputs: Callable[[], Iterable[torch.Tensor]]


class _StandaloneDeviceMesh(DeviceMesh):
    """torch only asks it for the size and the rank, so it needs no default process group."""

    def __init__(self, site: FSDPContext) -> None:
        rank, size = site.group.rank, site.group.size
        names = (f"raytrainer {rank}",)  # torch's caches would hand it out for any equal mesh.
        super().__init__(
            site.device.type, range(size), mesh_dim_names=names, _init_backend=False, _rank=rank
        )
        self._group = dist.ProcessGroup(dist.HashStore(), rank, size)

    def get_group(self, mesh_dim: Any = None) -> dist.ProcessGroup:
        return self._group


class _Collective(NamedTuple):
    """What `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    run: Callable[[torch.Tensor, torch.Tensor], None]

    def allocate(self, size: Sequence[int], **options: Any) -> torch.Tensor:
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self.run(output_tensor, input_tensor)


class FSDPUnit(nn.Module):
    """Parameters that are gathered as one. It takes over their rows."""

    def __init__(
        self,
        block: nn.Module | None,
        held: dict[ParameterShard, Places],
        site: FSDPContext,
        reshard: bool,
    ) -> None:
        super().__init__()
        self._site, self._shards, self._places = site, list(held), list(held.values())
        self._wholes: dict[int, nn.Parameter] = {}  # As torch gathers them, by their place here.
        self._arrived: set[int] = set()  # Those with a gradient that is not reduced yet.
        self._attributes = [vars(module) for module in block.modules()] if block is not None else []
        self._on_host = accelerator_for(site.device).on_host
        self.is_gathered = self.is_broken = False
        for index, shard in enumerate(held):
            form = torch.empty(shard.shape, dtype=shard.data.dtype, device="meta")
            self._parameters[str(index)] = nn.Parameter(form, requires_grad=False)
        self._torchs: Any = None
        policy = CPUOffloadPolicy() if site.offload else OffloadPolicy()
        own: Any = fully_shard(
            self,
            mesh=_StandaloneDeviceMesh(site),
            reshard_after_forward=reshard,
            offload_policy=policy,
        )
        own.set_custom_all_gather(_Collective(self._all_gather))
        own.set_custom_reduce_scatter(_Collective(self._reduce_scatter))
        own.set_gradient_divide_factor(1.0)
        own.set_force_sum_reduction_for_comms(True)
        if self._on_host:  # Nothing runs meanwhile, so a prefetch would only take memory.
            own.set_modules_to_backward_prefetch([self])
        self.to_empty(device="cpu" if site.offload else site.device)
        self._torchs = list(self._parameters.values())  # Its `DTensor`s.
        for shard, sharded in zip(held, self._torchs, strict=True):
            is_whole = shard.data.shape == shard.shape
            rows = sharded._local_tensor.view(-1, *shard.shape[1:])
            shard.hold(rows.copy_(shard.data[shard.rows] if is_whole else shard.data))

    def __setattr__(self, name: str, value: Any) -> None:
        """torch gathers or frees a parameter. The user's model follows."""
        if not name.isdigit():
            super().__setattr__(name, value)
            return
        index, self._parameters[name] = int(name), value
        self.is_gathered = not isinstance(value, DTensor)
        if self.is_gathered and index not in self._wholes:
            self._adopt(index, value)
        own, gathered = self._shards[index].parameter, self._wholes.get(index)
        for module, key in self._places[index]:
            if (
                there := module._parameters[key]
            ) is own or there is gathered:  # Not in `functional_call`.
                module._parameters[key] = value if self.is_gathered else own

    def follow_switches(self) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            for index, (shard, sharded) in enumerate(zip(self._shards, self._torchs, strict=True)):
                # A step may have frozen only the gathered tensor, and that may have been undone.
                for tensor in (sharded, self._wholes.get(index, sharded)):
                    if tensor.requires_grad != shard.parameter.requires_grad:
                        tensor.requires_grad_(shard.parameter.requires_grad)

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`call`, with these parameters whole in the user's model."""
        self.follow_switches()
        given, outputs = list(args), []
        # torch learns from the inputs' gradients that the block's backward pass is over. It is
        # shown only the tensors, since it would copy a list that the block is meant to fill.
        slots = _slots(given, kwargs)

        def inside(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            for (holder, key), tensor in zip(slots, inputs, strict=True):
                holder[key] = tensor
            before = self._within_reach(given, kwargs)
            outputs.append(self._watched(partial(call, *given, **kwargs)))
            left = self._within_reach(given, kwargs).items()
            return _ends([*_tensors(outputs), *(t for key, t in left if key not in before)])

        try:
            recording = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(recording):
                # What torch gathers into must serve for training too.
                self(inside, *(holder[key] for holder, key in slots))
            return outputs.pop()
        except BaseException:
            self.is_broken = not _is_recomputing()  # That ends with an exception, as planned.
            raise

    def forward(self, inside: Callable[..., Any], *inputs: torch.Tensor) -> Any:
        """Returns the tensors whose gradients must find the parameters gathered."""
        return inside(inputs)

    def reduce_the_rest(self) -> None:
        """Gradients that came after torch had reduced this unit's, or that it never looked for."""
        if late := [i for i in sorted(self._arrived) if self._wholes[i].grad is not None]:
            shards, (group, service, device, *_) = [self._shards[i] for i in late], self._site
            gradients: list[Any] = [self._wholes[index].grad.to_dense() for index in late]  # type: ignore[union-attr]
            service.sync_request(
                CollectiveKind.SUM,
                shards,
                lambda: collectives.reduce_scatter_gradients(group, shards, gradients, device),
            )
            for index in late:
                self._wholes[index].grad = None
        self._arrived.clear()

    def hand_in_gradients(self) -> None:
        for shard, sharded in zip(self._shards, self._torchs, strict=True):
            if (gradient := sharded.grad) is not None:
                sharded.grad = None
                shard.add_gradient(gradient._local_tensor.view(shard.data.shape))

    def release(self) -> None:
        """The user's model has its own parameters back."""
        if self.is_gathered and not self.is_broken:
            self.reshard()  # type: ignore[operator]
        for index, sharded in enumerate(self._torchs if self.is_gathered else ()):
            setattr(self, str(index), sharded)

    def free(self) -> None:
        """It is of no more use, and its cycles would keep the memory until they are collected."""
        for gathered in self._wholes.values():
            gathered.grad = None
            gathered.untyped_storage().resize_(0)
        for sharded in self._torchs:
            sharded._local_tensor = sharded._local_tensor.new_empty(0)

    def _adopt(self, index: int, gathered: nn.Parameter) -> None:
        self._wholes[index] = gathered
        vars(gathered).update(vars(self._shards[index].parameter))
        if gathered.is_floating_point() or gathered.is_complex():
            trained = gathered.requires_grad  # A hook stays when its tensor is frozen.
            gathered.requires_grad_().register_post_accumulate_grad_hook(
                partial(self._arrive, index)
            )
            gathered.requires_grad_(trained)

    def _arrive(self, index: int, gathered: torch.Tensor) -> None:
        if not self._shards[index].is_summed:
            gathered.grad = None
        elif gathered.grad is not None:
            self._arrived.add(index)

    def _all_gather(self, output: torch.Tensor, own: torch.Tensor) -> None:
        """`own` lies in `output` already."""
        self._site.service.sync_request(
            CollectiveKind.WEIGHTS, self._shards, lambda: self._site.group.all_gather(output)
        )

    def _reduce_scatter(self, output: torch.Tensor, gradients: torch.Tensor) -> None:
        shards = [self._shards[index] for index in sorted(self._arrived)]
        self._arrived.clear()
        assert output.numel() == sum(shard.room for shard in shards)
        self._site.service.sync_request(
            CollectiveKind.SUM, shards, lambda: self._site.group.reduce_scatter(output, gradients)
        )
        if self._on_host:  # torch would keep it until the next block's is due.
            gradients.untyped_storage().resize_(0)

    def _watched(self, call: Callable[[], Any]) -> Any:
        before = [
            (each._version, each.data_ptr(), each.requires_grad) for each in self._wholes.values()
        ]
        output = call()
        torch.clear_autocast_cache()  # It would hold every block's weights.
        if not self.is_gathered:  # By a backward pass within the step.
            return output
        for (index, gathered), (*marks, trained) in zip(self._wholes.items(), before, strict=True):
            shard = self._shards[index]
            if gathered.requires_grad != trained:
                shard.parameter.requires_grad_(gathered.requires_grad)
            # A change through `data` leaves no mark, but shows in some worker's rows.
            marked = marks != [gathered._version, gathered.data_ptr()]
            if differs := marked or _differ(gathered.detach()[shard.rows], shard.data):
                self._site.changes.append((shard, differs))
        short_lived = any(map(self._is_short_lived, _tensors(output)))
        return map_tensors(output, self._lasting) if short_lived else output

    def _within_reach(self, *arguments: Any) -> dict[int, torch.Tensor]:
        """Where a block may leave a tensor besides returning it, such as a router's loss."""
        if not torch.is_grad_enabled():
            return {}
        kept = (v for held in self._attributes for v in held.values() if type(v) is torch.Tensor)
        found = (*kept, *_tensors(arguments), *self._site.side_outputs())
        return {id(tensor): tensor for tensor in found}

    def _is_short_lived(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is UnshardOnAccess or tensor.layout != torch.strided or tensor.is_nested:
            return type(tensor) is UnshardOnAccess
        storage = tensor.untyped_storage()
        return any(storage is each.untyped_storage() for each in self._wholes.values())

    def _lasting(self, tensor: torch.Tensor) -> torch.Tensor:
        """An output that is a parameter, or a view of one, would go with it."""
        if type(tensor) is UnshardOnAccess:
            return whole(tensor)
        return tensor.clone() if self._is_short_lived(tensor) else tensor


def tie(units: Sequence[FSDPUnit], site: FSDPContext) -> nn.Module:
    """Give them one root, and so common streams and one order to prefetch by."""
    root: Any = _Root(units)
    fully_shard(root, mesh=_StandaloneDeviceMesh(site))
    root()
    return root  # type: ignore[no-any-return]


class _Root(nn.ModuleList):
    def forward(self) -> None:
        pass


def _slots(args: list[Any], kwargs: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Where the outermost inputs with a gradient lie, as holders with their keys."""
    holders: list[Any] = [args, kwargs] if torch.is_grad_enabled() else []
    while holders:
        places = [(h, k) for h in holders for k in (h if type(h) is dict else range(len(h)))]
        if found := [
            (h, k) for h, k in places if type(h[k]) is torch.Tensor and h[k].requires_grad
        ]:
            return found
        holders = [h[k] for h, k in places if type(h[k]) in (list, dict)]
    return []


def _ends(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A hook on a view is dropped if the view is changed in place. One on its base is not."""
    bases = (t if t._base is None else t._base for t in tensors if t.requires_grad)
    ends = [tensor for tensor in bases if tensor.grad_fn is not None]
    for tensor in ends:
        tensor.register_hook(_refuse_second_order)
    return ends


def _differ(gathered: torch.Tensor, rows: torch.Tensor) -> Number:
    left, right = (
        each.to(gathered.device).view(_WORDS[each.itemsize]) for each in (gathered, rows)
    )
    return not torch.equal(left, right) if left.is_cpu else defer_scalar((left != right).any())


def _tensors(output: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(output, scalars=True) if torch.is_tensor(each)]


def _refuse_second_order(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise ConfigError(
            "FSDP frees a block after one backward pass, so a step cannot use create_graph=True, "
            'as a gradient penalty does. Use strategy="zero1".'
        )


def _is_recomputing() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
