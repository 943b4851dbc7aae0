"""What cloudpickle would drop of torch's objects, or refuse."""

from __future__ import annotations

import importlib
import sys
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
    return None


class Portable(dict[str, Any]):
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


def _viewed(tensor: Any, dtype: Any) -> Any:
    return tensor.view(dtype)


def _register(tensor: Any, hooks: list[tuple[str, Any]]) -> None:
    trained = tensor.requires_grad  # A hook stays when its tensor is frozen.
    for register, hook in hooks:
        getattr(tensor.requires_grad_(), register)(hook)
    tensor.requires_grad_(trained)
