"""Shows the user's code each sharded parameter whole, wherever it reaches for one.

Inside a block's forward pass `fully_shard` does that. But a step may add a penalty over all the
parameters, and a callback may read their norms or clamp them. Such a use gathers the one
parameter. Its gradient is summed like any other, and a change goes back into the rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from raytrainer.distributed.fsdp import parameter_shard as collectives
from raytrainer.distributed.fsdp.negotiation import CollectiveKind, CollectiveNegotiator, held
from raytrainer.distributed.fsdp.parameter_shard import ParameterShard
from raytrainer.distributed.model_layout import RankMismatchError, hollow
from raytrainer.distributed.process_group import ProcessGroup
from raytrainer.distributed.replica_check import checksums
from raytrainer.errors import ConfigError

# These need no other worker: the rows answer the first, and a stand-in of the whole shape the rest.
_OF_THE_ROWS = {"requires_grad", "requires_grad_", "is_leaf", "grad_fn", "retains_grad", "__hash__"}
_OF_THE_FORM = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "nbytes"),
    *("dtype", "is_floating_point", "is_complex", "element_size", "itemsize", "layout"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized"),
}
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook"}


class UnshardOnAccess(nn.Parameter):
    """A sharded parameter has this class while the user's code runs."""

    lenders: ClassVar[
        dict[int, tuple[ParameterUnsharder, ParameterShard]]
    ] = {}  # By the parameter's id.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in ("__get__", "__set__"):
            name = func.__self__.__name__
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise ConfigError(
                "Under FSDP, a parameter's gradient comes only from a plain backward()"
            )
        if args and type(args[0]) is cls:
            lender, shard = cls.lenders[id(args[0])]
            if name in _OF_THE_ROWS:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name in _OF_THE_FORM:
                return func(lender.form(shard), *args[1:], **kwargs)
            if name in _HOOKS:
                raise ConfigError(
                    f"Under FSDP, a hook on {shard.name} must be there when the model is built"
                )
            if name in ("data", "grad"):
                want = CollectiveKind.WEIGHTS if name == "data" else CollectiveKind.GRADIENTS
                return lender.put(shard, want, args[1]) if args[1:] else lender.get(shard, want)
        given, kwargs = tree_map_only(cls, whole, (args, kwargs))
        result = func(*given, **kwargs)
        return args[0] if args and result is given[0] else result

    def to_local(self) -> torch.Tensor:
        """This worker's rows. Code that was written for `DTensor`s asks for this and the next."""
        return self.lenders[id(self)][1].data

    def full_tensor(self) -> torch.Tensor:
        return whole(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))  # type: ignore[no-any-return]


def whole(parameter: torch.Tensor) -> torch.Tensor:
    """Of a parameter that is lent. Its gradient finds its way back."""
    lender, shard = UnshardOnAccess.lenders[id(parameter)]
    data = lender.get(shard, CollectiveKind.WEIGHTS)
    assert data is not None
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return data
    data.requires_grad_().register_post_accumulate_grad_hook(lambda own: lender.sum(shard, own))
    return data


@dataclass
class _UnshardedParameter:
    tensor: torch.Tensor
    in_step: bool
    version: int = 0
    checksum: int = 0

    def note(self) -> None:
        self.version, (self.checksum,) = self.tensor._version, checksums([self.tensor])

    @property
    def is_in_use(self) -> bool:
        storage = self.tensor.untyped_storage()
        return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # Those of these two lines.


class ParameterUnsharder:
    def __init__(
        self,
        group: ProcessGroup,
        shards: Sequence[ParameterShard],
        service: CollectiveNegotiator,
        device: torch.device,
    ) -> None:
        self._group, self._shards, self._service, self._device = group, shards, service, device
        self._loans: dict[tuple[ParameterShard, CollectiveKind], _UnshardedParameter] = {}
        self._forms: dict[ParameterShard, torch.Tensor] = {}
        self._on = False
        self.in_step = False  # Its gradients are half summed.

    @contextlib.contextmanager
    def lending(self, on: bool) -> Iterator[None]:
        before = self._on
        try:
            self._switch(on)
            yield
        except Exception:
            with contextlib.suppress(RankMismatchError):
                self._switch(before)
            raise
        except BaseException:  # No other worker may be left to ask.
            self._loans.clear()
            self._switch(before)
            raise
        self._switch(before)

    def form(self, shard: ParameterShard) -> torch.Tensor:
        if shard not in self._forms:
            self._forms[shard] = hollow(shard.shape, shard.data.dtype, self._device)
        return self._forms[shard]

    def get(self, shard: ParameterShard, want: CollectiveKind) -> torch.Tensor | None:
        if want is CollectiveKind.GRADIENTS and (self.in_step or self._service.has_summed):
            raise ConfigError(
                f"Under FSDP no worker has a gradient of {shard.name} of its own. Read the summed "
                "one in a callback's on_step_end."
            )
        if held(shard, want) is None:
            return None
        self._settle(lambda loan: loan.tensor._version != loan.version or not loan.is_in_use)
        if (shard, want) not in self._loans:
            self._loans[shard, want] = loan = _UnshardedParameter(
                self._gather(shard, want), self.in_step
            )
            loan.note()
        return self._loans[shard, want].tensor.detach()

    def put(self, shard: ParameterShard, want: CollectiveKind, value: torch.Tensor | None) -> None:
        if value is not None and (value.shape, value.dtype) != (shard.shape, shard.data.dtype):
            raise ConfigError(f"Under FSDP, {shard.name} must keep its shape and its dtype")
        if want is CollectiveKind.GRADIENTS:
            self._loans.pop((shard, want), None)
            rows = None if value is None else torch.zeros_like(shard.data)
            with torch._C.DisableTorchFunctionSubclass():
                shard.parameter.grad = rows
        if value is not None and (target := self.get(shard, want)) is not None:
            target.copy_(value.detach())

    def sum(self, shard: ParameterShard, tensor: torch.Tensor) -> None:
        """The gradient of one use of a parameter."""
        gradient, tensor.grad = tensor.grad, None
        if gradient is not None and shard.is_summed:
            dense = [gradient.to_dense()]
            self._service.sync_request(
                CollectiveKind.SUM,
                [shard],
                lambda: collectives.reduce_scatter_gradients(
                    self._group, [shard], dense, self._device
                ),
            )

    def settle(self) -> None:
        """Before the rows are read."""
        if self._loans:
            self._settle(lambda loan: True)

    def _gather(self, shard: ParameterShard, want: CollectiveKind) -> torch.Tensor:
        rows = held(shard, want)
        with torch.inference_mode(False), torch.no_grad():
            return self._service.sync_request(
                want,
                [shard],
                lambda: collectives.all_gather_parameter(self._group, shard, rows, self._device),
            )

    def _settle(self, due: Callable[[_UnshardedParameter], bool]) -> None:
        for (shard, want), loan in [(key, loan) for key, loan in self._loans.items() if due(loan)]:
            before = loan.checksum
            loan.note()
            if not loan.is_in_use:
                del self._loans[shard, want]
            if loan.checksum != before and (rows := held(shard, want)) is not None:
                if not self._service.sync_change(shard, loan.checksum):
                    self._loans.clear()
                    raise RankMismatchError(
                        f"The workers change {shard.name} or its gradient in different ways, or "
                        "not all of them change it. Under FSDP, make the same change on all."
                    )
                rows.detach().copy_(loan.tensor[shard.rows])

    def _switch(self, on: bool) -> None:
        """What a callback has kept of a parameter, such as its `data`, stays that parameter."""
        if on == self._on:
            return
        self._on = on
        for shard in self._shards:
            shard.parameter.__class__ = UnshardOnAccess if on else nn.Parameter
            if on:
                UnshardOnAccess.lenders[id(shard.parameter)] = self, shard
            else:
                del UnshardOnAccess.lenders[id(shard.parameter)]
        if not on:
            self.settle()
        self._loans = {
            (shard, want): loan
            for (shard, want), loan in self._loans.items()
            if want is CollectiveKind.WEIGHTS and not loan.in_step and loan.is_in_use
        }
        for (shard, want), loan in self._loans.items() if on else ():
            loan.tensor.data.copy_(self._gather(shard, want))
            loan.note()
