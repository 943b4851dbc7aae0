"""What cloudpickle would drop of torch's objects, refuse, or put on the wrong GPU."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
# torch pickles these dtypes in a form that only `torch.load` reads.
_UNREADABLE = tuple(
    f"torch.{name}" for name in ("float8", "float4", "uint16", "uint32", "uint64", "complex32")
)
_landing: ContextVar[Any] = ContextVar("landing", default=None)


@contextlib.contextmanager
def landing_on(device: Any) -> Iterator[None]:
    token = _landing.set(device)
    try:
        yield
    finally:
        _landing.reset(token)


def reduced(value: Any) -> Any:
    """For a pickler's `reducer_override`. `None` if the pickler needs no help."""
    if isinstance(value, ModuleType):  # Such as torch.backends.cudnn, a module of its own class.
        name = value.__name__
        if type(value) is not ModuleType and sys.modules.get(name) is value:
            return importlib.import_module, (name,)
    elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        hooks = [
            (register, hook)
            for held, register in _HOOKS.items()
            for hook in (getattr(value, held) or {}).values()
        ]
        if hooks:
            return (*value.__reduce_ex__(5), hooks, None, None, _register)
        if type(value) is torch.Tensor and str(value.dtype).startswith(_UNREADABLE):
            whole = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[value.itemsize]
            return _viewed, (value.detach().view(whole), value.dtype)
    elif torch and isinstance(value, torch.device):
        if value.type == "cuda" and value.index is not None:
            return _gpu, (value.index,)
    elif (
        torch and isinstance(value, torch.TypedStorage) and (raw := value._untyped_storage).is_cuda
    ):
        as_bytes = torch.empty(0, dtype=torch.uint8, device=raw.device).set_(raw)
        return _storage, (as_bytes.cpu(), value.dtype, raw.device)
    return None


class PortableTensors(dict[str, Any]):
    """Tensors by name, for a pickler that does not ask `reduced`. It arrives as a plain dict."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ({name: _Reduced.of(value) for name, value in self.items()},)


@dataclass
class _Reduced:
    parts: tuple[Any, ...]

    @classmethod
    def of(cls, value: Any) -> Any:
        return cls(parts) if (parts := reduced(value)) else value

    def __reduce__(self) -> tuple[Any, ...]:
        return self.parts


def _gpu(index: int) -> Any:
    import torch

    return _landing.get() or torch.device("cuda", index)


def _storage(as_bytes: Any, dtype: Any, device: Any) -> Any:
    return as_bytes.to(device, copy=True).view(dtype)._typed_storage()


def _viewed(tensor: Any, dtype: Any) -> Any:
    return tensor.view(dtype)


def _register(tensor: Any, hooks: list[tuple[str, Any]]) -> None:
    trained = tensor.requires_grad  # A hook stays when its tensor is frozen.
    for register, hook in hooks:
        getattr(tensor.requires_grad_(), register)(hook)
    tensor.requires_grad_(trained)
