"""`fully_shard`, applied to modules of our own that stand in for the user's blocks.

So the user's model keeps its classes and its parameters, and never shows a `DTensor`. torch
gathers, prefetches, frees and reduces; each of its collectives goes through our `Service`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from raytrainer.comm.group import Group
from raytrainer.data.nested import map_tensors, tensors_in
from raytrainer.errors import ConfigError
from raytrainer.parallel.fsdp import shards as collectives
from raytrainer.parallel.fsdp.lending import Lent, whole
from raytrainer.parallel.fsdp.service import Service, Want
from raytrainer.parallel.fsdp.shards import Shard
from raytrainer.parallel.replicas import checksums

Places = Sequence[tuple[nn.Module, str]]  # Where the user's model has a parameter.

_WATCHED_PASSES = 2  # For a change through `data`. Looking means waiting for the device.


class Site(NamedTuple):
    """What all units of a worker have in common."""

    group: Group
    service: Service
    device: torch.device
    offload: bool


class _Mesh(DeviceMesh):
    """torch only asks it for the size and the rank, so it needs no default process group."""

    def __init__(self, site: Site) -> None:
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


class Unit(nn.Module):
    """Parameters that are gathered as one. It takes over their rows."""

    def __init__(self, held: dict[Shard, Places], site: Site, reshard: bool) -> None:
        super().__init__()
        self._site, self._shards, self._places = site, list(held), list(held.values())
        self._wholes: dict[int, nn.Parameter] = {}  # As torch gathers them, by their place here.
        self._arrived: set[int] = set()  # Those with a gradient that is not reduced yet.
        self._watched = _WATCHED_PASSES
        self._call: Callable[..., Any] | None = None
        self._output: Any = None
        self.is_gathered = self.is_broken = False
        for index, shard in enumerate(held):
            form = torch.empty(shard.shape, dtype=shard.data.dtype, device="meta")
            self._parameters[str(index)] = nn.Parameter(form, requires_grad=False)
        self._torchs: Any = None
        policy = CPUOffloadPolicy() if site.offload else OffloadPolicy()
        own: Any = fully_shard(
            self, mesh=_Mesh(site), reshard_after_forward=reshard, offload_policy=policy
        )
        own.set_custom_all_gather(_Collective(self._all_gather))
        own.set_custom_reduce_scatter(_Collective(self._reduce_scatter))
        own.set_gradient_divide_factor(1.0)
        own.set_force_sum_reduction_for_comms(True)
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
        for module, key in self._places[index]:
            module._parameters[key] = value if self.is_gathered else self._shards[index].parameter

    def run(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`call`, with these parameters whole in the user's model."""
        with torch._C.DisableTorchFunctionSubclass():
            for shard, sharded in zip(self._shards, self._torchs, strict=True):
                if sharded.requires_grad != (trained := shard.parameter.requires_grad):
                    sharded.requires_grad_(trained)
        self._call = call
        try:
            recording = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(recording):
                self(*args, **kwargs)  # What torch gathers into must serve for training too.
            return self._output
        except BaseException:
            self.is_broken = not _is_recomputing()  # That ends with an exception, as planned.
            raise
        finally:
            self._call = self._output = None

    def forward(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        """Returns the tensors whose gradients must find the parameters gathered."""
        assert self._call is not None
        before = self._marks()
        output = self._call(*args, **kwargs)
        if changed := [
            s.name for s, a, b in zip(self._shards, before, self._marks(), strict=True) if a != b
        ]:
            raise ConfigError(
                f"The step changes {changed[0]} in place, which FSDP would lose when it frees the "
                "parameter. Change it in a callback's on_step_end."
            )
        self._watched -= bool(self._watched)
        torch.clear_autocast_cache()  # It would hold every block's weights.
        found = _tensors(output)
        if any(map(self._is_short_lived, found)):
            found = _tensors(output := map_tensors(output, self._lasting))
        self._output = output
        # A hook on a view is dropped if the view is changed in place. One on its base is not.
        ends = [t if t._base is None else t._base for t in found if t.requires_grad]
        ends = [tensor for tensor in ends if tensor.grad_fn is not None]
        for tensor in ends:
            tensor.register_hook(_refuse_second_order)
        return ends

    def reduce_the_rest(self) -> None:
        """Gradients that came after torch had reduced this unit's, or that it never looked for."""
        if late := [i for i in sorted(self._arrived) if self._wholes[i].grad is not None]:
            shards, (group, service, device, _) = [self._shards[i] for i in late], self._site
            gradients: list[Any] = [self._wholes[index].grad.to_dense() for index in late]  # type: ignore[union-attr]
            service.ask(
                Want.SUM, shards, lambda: collectives.reduce(group, shards, gradients, device)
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
                lambda own: None if own.grad is None else self._arrived.add(index)
            )
            gathered.requires_grad_(trained)

    def _all_gather(self, output: torch.Tensor, own: torch.Tensor) -> None:
        """`own` lies in `output` already."""
        self._site.service.ask(
            Want.WEIGHTS, self._shards, lambda: self._site.group.all_gather(output)
        )

    def _reduce_scatter(self, output: torch.Tensor, gradients: torch.Tensor) -> None:
        shards = [self._shards[index] for index in sorted(self._arrived)]
        self._arrived.clear()
        assert output.numel() == sum(shard.room for shard in shards)
        self._site.service.ask(
            Want.SUM, shards, lambda: self._site.group.reduce_scatter(output, gradients)
        )

    def _marks(self) -> list[int]:
        wholes = list(self._wholes.values())
        return checksums(wholes) if self._watched else [each._version for each in wholes]

    def _is_short_lived(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is Lent or tensor.layout != torch.strided or tensor.is_nested:
            return type(tensor) is Lent
        storage = tensor.untyped_storage()
        return any(storage is each.untyped_storage() for each in self._wholes.values())

    def _lasting(self, tensor: torch.Tensor) -> torch.Tensor:
        """An output that is a parameter, or a view of one, would go with it."""
        if type(tensor) is Lent:
            return whole(tensor)
        return tensor.clone() if self._is_short_lived(tensor) else tensor


def tie(units: Sequence[Unit], site: Site) -> nn.Module:
    """Give them one root, and so common streams and one order to prefetch by."""
    root: Any = _Root(units)
    fully_shard(root, mesh=_Mesh(site))
    root()
    return root  # type: ignore[no-any-return]


class _Root(nn.ModuleList):
    def forward(self) -> None:
        pass


def _tensors(output: Any) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output]
    return [each for each in tensors_in(output, scalars=True) if torch.is_tensor(each)]


def _refuse_second_order(gradient: torch.Tensor) -> None:
    if torch.is_grad_enabled():
        raise ConfigError(
            "FSDP frees a block after one backward pass, so a step cannot use create_graph=True, "
            'as a gradient penalty does. Use strategy="zero1".'
        )


def _is_recomputing() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
