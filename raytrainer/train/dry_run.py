"""Runs the user's step function as a dry run, undoing its changes to the model and `Context`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from raytrainer.distributed.batch_norm.layers import is_batch_norm
from raytrainer.distributed.buffers import BufferTracker
from raytrainer.global_loss.tracer import ScalarTracer, exclude_from_compile
from raytrainer.model.build import preserving_requires_grad
from raytrainer.train.context import Context
from raytrainer.utils.pytree import tensors_in

_COPIED_BYTES = 1 << 18  # A larger buffer is copied only once it is written to.
_STANDARD_ATTRIBUTES = frozenset(vars(nn.Module())) - {"training"}


class DryRun:
    """Undoes the side effects that a `with` block has on the model and the `Context`.

    It restores buffers, parameters, and module attributes that are numbers or tensors. It sees a
    write to a parameter or a large buffer only if `tracer` was entered, and cannot see closures,
    globals, or a write to a large tensor that is neither, unless that is among `watched`.

    Attributes:
        buffers: After exit, the values that the changed buffers had been given, by name.
        attributes: After exit, the names of the modules' plain attributes that had been changed.
        changed_weights: After exit, the names of the trained parameters that had been written to.
    """

    def __init__(
        self, context: Context, sharded: bool, watched: Sequence[torch.Tensor] = ()
    ) -> None:
        self._context, self._sharded, self._watched = context, sharded, watched
        self.tracer = ScalarTracer(self.before_write)
        self.buffers: dict[str, torch.Tensor] = {}
        self.attributes: list[str] = []

    def __enter__(self) -> DryRun:
        """Snapshot the model's state and the `Context`, so that both are restored on exit."""
        context, model = self._context, self._context.model
        roots = {"model": model, **context.frozen}
        modules = [pair for name, root in roots.items() for pair in root.named_modules(prefix=name)]
        self._module_attributes = [(name, module, dict(vars(module))) for name, module in modules]
        self._lists = [
            (v, len(v))
            for *_, attributes in self._module_attributes
            for v in attributes.values()
            if type(v) is list
        ]
        self._buffer_dicts = [(module._buffers, dict(module._buffers)) for _, module in modules]
        saved = BufferTracker(model).by_name()
        self._large_buffers = {
            name: tensor for name, tensor in saved.items() if tensor.nbytes > _COPIED_BYTES
        }
        self._small_buffers = BufferTracker(model, saved.keys() - self._large_buffers.keys())
        self._small_buffer_values = self._small_buffers.copy()
        weights = [] if self._sharded else [p for root in roots.values() for p in root.parameters()]
        owned = (*weights, *(tensor for root in roots.values() for tensor in root.buffers()))
        self._small_attributes = [
            (value, value._version, value.clone())
            for *_, attributes in self._module_attributes
            for value in attributes.values()
            if _is_plain_data(value) and value.nbytes <= _COPIED_BYTES
        ]
        dense = [tensor for tensor in owned if tensor.layout == torch.strided]
        self._parameter_data = [
            (tensor, tensor.data) for tensor in dense if isinstance(tensor, nn.Parameter)
        ]
        self._unwritten = {
            tensor.untyped_storage().data_ptr(): tensor.data for tensor in (*self._watched, *dense)
        }
        self._written: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(preserving_requires_grad(model))
        self._undo.enter_context(context._trial())
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()
        written = {tensor.data_ptr() for tensor, _ in self._written}
        named = self._context.model.named_parameters() if written and not self._sharded else ()
        self.changed_weights = [n for n, p in named if p.requires_grad and p.data_ptr() in written]
        self.buffers = self._small_buffers.changed_since(self._small_buffer_values)
        large_buffers = BufferTracker(self._context.model, self._large_buffers).by_name()
        for name, buffer in large_buffers.items():
            address = buffer.data_ptr()
            if address in written or address != self._large_buffers[name].data_ptr():
                self.buffers[name] = buffer.to("cpu", copy=True)
        for slots, before in self._buffer_dicts:
            for name, buffer in before.items():  # A TorchScript module's are not in a dict.
                slots[name] = buffer
        for parameter, data in self._parameter_data:
            parameter.data = data
        for tensor, values in self._written:
            tensor.copy_(values)
        for tensor, version, values in self._small_attributes:
            if tensor._version != version:
                tensor.data.copy_(values)
        self._small_buffers.restore(self._small_buffer_values)
        for items, length in self._lists:
            del items[length:]
        for name, module, before in self._module_attributes:
            self._restore_attributes(name, vars(module), before)

    def before_write(self, tensor: torch.Tensor) -> None:
        """Copy a parameter or a buffer just before the first write to its storage.

        The tracer calls this. Call it also for a tensor that a torch function writes to in passing.
        """
        if type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided:
            with contextlib.suppress(RuntimeError):  # Under vmap a tensor has no storage.
                original = self._unwritten.pop(tensor.untyped_storage().data_ptr(), None)
                if original is not None:
                    self._written.append((original, original.clone()))

    def _restore_attributes(
        self, path: str, current: dict[str, Any], before: dict[str, Any]
    ) -> None:
        """Restore a module's training mode, and its changed attributes that are numbers or tensors.

        Booleans and other objects keep their new values, since a library may have used them to set
        itself up on its first call.
        """
        for name, value in list(current.items()):
            if name in _STANDARD_ATTRIBUTES or before.get(name) is value:
                continue
            tensors = tensors_in(value, 0, scalars=True)
            holds_data = tensors and not any(isinstance(tensor, nn.Parameter) for tensor in tensors)
            if holds_data or name == "training" or type(value) in (int, float):
                self.attributes += [f"{path}.{name}"] * (name != "training")
                if name in before:
                    current[name] = before[name]
                else:
                    del current[name]


def _is_plain_data(value: Any) -> bool:
    """Return whether a value is a dense tensor outside autograd, such as a metric's state."""
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
        return False
    if value.requires_grad or value.is_inference() or not value.is_contiguous():
        return False
    return value.untyped_storage().nbytes() > 0  # FSDP frees the storage of gathered weights.


class _FixedStatistics(TorchFunctionMode):
    """Makes torch's batch norm functions use running statistics, or mean 0 and variance 1."""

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
def use_running_statistics(model: nn.Module) -> Iterator[None]:
    """Make each BatchNorm layer use fixed statistics for the length of a `with` block.

    A layer that computes its statistics without torch's batch norm function is not affected.
    """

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
