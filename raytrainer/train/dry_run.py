"""Calls the user's step for information only, and takes back what it changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from raytrainer.distributed.batch_norm.scope import is_batch_norm
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.losses.tracer import ScalarTracer, exclude_from_compile
from raytrainer.model.build import keeping_trained
from raytrainer.train.context import Context
from raytrainer.utils.pytree import tensors_in

_COPIED_BYTES = 1 << 18  # A larger buffer is copied only once it is written to.
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


class DryRun:
    """On exit it restores buffers, parameters, modules' own numbers and tensors, and the context.

    It sees a write to a parameter or a large buffer only if `tracer` was entered.
    It cannot see closures or globals.

    Attributes:
        buffers: After exit, the values that the changed buffers had been given, by name.
        attributes: After exit, the names of the modules' plain attributes that had been changed.
        changed_weights: After exit, the names of the trained parameters that had been written to.
    """

    def __init__(self, context: Context, sharded: bool) -> None:
        self._context, self._sharded = context, sharded
        self.tracer = ScalarTracer(self._before_write)
        self.buffers: dict[str, torch.Tensor] = {}
        self.attributes: list[str] = []

    def __enter__(self) -> DryRun:
        context, model = self._context, self._context.model
        roots = {"model": model, **context.frozen}
        modules = [pair for name, root in roots.items() for pair in root.named_modules(prefix=name)]
        self._vars = [(name, module, dict(vars(module))) for name, module in modules]
        self._lists = [
            (v, len(v)) for *_, own in self._vars for v in own.values() if type(v) is list
        ]
        self._slots = [(module._buffers, dict(module._buffers)) for _, module in modules]
        saved = BufferTracker(model).by_name()
        self._large = {name: each for name, each in saved.items() if each.nbytes > _COPIED_BYTES}
        self._saved = BufferTracker(model, saved.keys() - self._large.keys())
        self._before = self._saved.copy()
        weights = [] if self._sharded else [p for root in roots.values() for p in root.parameters()]
        owned = (*weights, *(each for root in roots.values() for each in root.buffers()))
        dense = [each for each in owned if each.layout == torch.strided]
        self._data = [(each, each.data) for each in dense if isinstance(each, nn.Parameter)]
        self._unwritten = {each.untyped_storage().data_ptr(): each.data for each in dense}
        self._written: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(keeping_trained(model))
        self._undo.enter_context(context._muted())
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        written = {tensor.data_ptr() for tensor, _ in self._written}
        named = self._context.model.named_parameters() if written and not self._sharded else ()
        self.changed_weights = [n for n, p in named if p.requires_grad and p.data_ptr() in written]
        self.buffers = self._saved.changed_since(self._before)
        for name, now in BufferTracker(self._context.model, self._large).by_name().items():
            if now.data_ptr() in written or now.data_ptr() != self._large[name].data_ptr():
                self.buffers[name] = now.to("cpu", copy=True)
        for slots, before in self._slots:
            slots.update(before)
        for parameter, data in self._data:
            parameter.data = data
        for tensor, values in self._written:
            tensor.copy_(values)
        self._saved.restore(self._before)
        for items, length in self._lists:
            del items[length:]
        for name, module, before in self._vars:
            self._restore_attributes(name, vars(module), before)

    def _before_write(self, tensor: torch.Tensor) -> None:
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided:
            with contextlib.suppress(RuntimeError):  # Under vmap a tensor has no storage.
                if (
                    own := self._unwritten.pop(tensor.untyped_storage().data_ptr(), None)
                ) is not None:
                    self._written.append((own, own.clone()))

    def _restore_attributes(self, path: str, now: dict[str, Any], before: dict[str, Any]) -> None:
        """Flags and objects stay, since a library may have set itself up on its first call."""
        for name, value in list(now.items()):
            if name in _OF_EVERY_MODULE or before.get(name) is value:
                continue
            tensors = tensors_in(value, 0, scalars=True)
            data = tensors and not any(isinstance(each, nn.Parameter) for each in tensors)
            if data or name == "training" or type(value) in (int, float):
                self.attributes += [f"{path}.{name}"] * (name != "training")
                if name in before:
                    now[name] = before[name]
                else:
                    del now[name]


class _FixedStatistics(TorchFunctionMode):
    """Turns a layer's call of the batch norm function into one that uses no batch's statistics."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.batch_norm:
            inputs, weight, bias, mean, variance, _, _, eps, _ = args
        elif func is F.batch_norm:  # It passes its first three arguments on by position.
            (inputs, mean, variance), options = args, kwargs
            weight, bias, eps = options["weight"], options["bias"], options["eps"]
        else:
            return func(*args, **(kwargs or {}))
        if mean is None or variance is None:
            mean = inputs.new_zeros(inputs.shape[1])
            variance = mean + 1
        return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)


exclude_from_compile(_FixedStatistics)


@contextlib.contextmanager
def running_statistics(model: nn.Module) -> Iterator[None]:
    """Have each BatchNorm use fixed statistics. One that computes its own stays as it is."""

    def before(module: Any, args: Any) -> None:
        stack = entered[module] = contextlib.ExitStack()
        if (count := module.num_batches_tracked) is not None:
            stack.callback(setattr, module, "num_batches_tracked", count)
            module.num_batches_tracked = count.clone()
        stack.enter_context(_FixedStatistics())

    entered: dict[nn.Module, contextlib.ExitStack] = {}
    with contextlib.ExitStack() as undo:
        for module in filter(is_batch_norm, model.modules()):
            undo.enter_context(module.register_forward_pre_hook(before))
            undo.enter_context(
                module.register_forward_hook(lambda m, *_: entered.pop(m).close(), always_call=True)
            )
        yield
