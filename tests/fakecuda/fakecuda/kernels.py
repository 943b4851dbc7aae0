"""Implements each CUDA kernel by running the CPU's on the same bytes, under CUDA's rules."""

from functools import cache, partial

import torch
from fakecuda import streams
from fakecuda.shim import on_host

generators = tuple(torch.Generator() for _ in range(8))
aten = torch.library.Library("aten", "IMPL")
_any = torch.library.Library("_", "IMPL")

_CPU = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These read no element, so the CPU's kernel takes a tensor of any device.
_FORMAL = {"resize_", "set_", "is_set_to"}
# These synchronize: they return a number, or a tensor whose shape depends on the data.
_WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}  # Their indices may be on the host.


class Operator:
    """Runs one ATen operator on the CPU, after checking its tensors' devices and streams."""

    def __init__(self, op):
        self.op, self.name = op, op._schema.name.partition("::")[2]
        self.names = [argument.name for argument in op._schema.arguments]
        self.writes = [argument.name for argument in op._schema.arguments if argument.is_write]
        self.formal = op.is_view or self.name in _FORMAL
        self.waits = bool(_WAITING.intersection(op.tags))

    def __call__(self, *args, **kwargs):
        if self.formal:
            return self.op.redispatch(_CPU_KERNEL, *args, **kwargs)
        given = dict(zip(self.names, args, strict=False)) | kwargs
        tensors = _tensors(list(given.values()))
        own = [tensor for tensor in tensors if tensor.is_cuda]
        device = own[0].device if own else given["device"]
        written = _tensors([given.get(name) for name in self.writes])
        self._check_devices(device, tensors, written)
        streams.use(own, written)
        if self._must_wait(given):
            streams.current().synchronize()
        twins = {id(tensor): on_host(tensor) for tensor in own}
        args, kwargs = _swapped(args, twins), {k: _swapped(v, twins) for k, v in kwargs.items()}
        if "generator" in self.names and "generator" not in given:
            kwargs["generator"] = generators[device.index or 0]
        with torch._C._DisableAutocast(), torch.no_grad():
            result = self.op(*args, **kwargs)
            for tensor in written:  # An `out` may have been resized.
                if (twin := twins[id(tensor)]).shape != tensor.shape:
                    numbers = twin.clone()
                    on_host(tensor.resize_(twin.shape)).copy_(numbers)
            return _on_device(result, device, {id(twins[id(t)]): t for t in own})

    def _check_devices(self, device, tensors, written):
        for tensor in tensors:
            passes = tensor.is_cpu and (tensor.ndim == 0 or self.name in _INDEXING)
            if tensor.device != device and (not passes or any(tensor is t for t in written)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {device} and {tensor.device}! (in {self.op})"
                )

    def _must_wait(self, given):
        if self.name in _INDEXING:
            return any(t.is_cpu or t.dtype == torch.bool for t in _tensors(given["indices"]))
        return self.waits


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _swapped(value, twins):
    if isinstance(value, list | tuple):
        return [_swapped(item, twins) for item in value]
    return _CPU if isinstance(value, torch.device) else twins.get(id(value), value)


def _on_device(result, device, inputs):
    if isinstance(result, list | tuple):
        return type(result)(_on_device(item, device, inputs) for item in result)
    if not isinstance(result, torch.Tensor) or id(result) in inputs:
        return inputs.get(id(result), result)
    made = torch.empty_like(result, device=device)
    streams.use([], [made])
    on_host(made).copy_(result)
    return made


def _copy(target, source, non_blocking=False):
    streams.use([t for t in (target, source) if t.is_cuda], [target] if target.is_cuda else [])
    if target.is_cuda != source.is_cuda and target.numel():
        overlaps = non_blocking and (target.is_cuda or target.is_pinned())
        if not overlaps:
            streams.current().synchronize()
    with torch.no_grad():
        on_host(target).data.copy_(on_host(source))
    return target


def _dropout(inputs, rate, train):
    kept = torch.empty_like(inputs).bernoulli_(1 - rate if train is not False else 1)
    return inputs * kept * (1 / (1 - rate) if train is not False and rate < 1 else 1), kept.bool()


@cache
def _operator(op):
    return Operator(op)


def _run(op, *args, **kwargs):
    return _operator(op)(*args, **kwargs)


def install():
    aten.impl("copy_", _copy, "CUDA")
    aten.impl("native_dropout", _dropout, "CUDA")  # The CPU's takes no generator.
    _any.fallback(_run, "CUDA")
    # A composite kernel takes precedence over a fallback, even where the CPU has a better one.
    having = lambda key: set(torch._C._dispatch_get_registrations_for_dispatch_key(key))  # noqa: E731
    general = having("CompositeExplicitAutograd") | having("CompositeExplicitAutogradNonFunctional")
    for name in having("CPU") & general - having("CUDA"):
        space, _, rest = name.partition("::")
        if space == "aten":
            packet, _, overload = rest.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(op, partial(_run, op), "CUDA")
