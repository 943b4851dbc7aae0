"""Watches the torch calls of a `training_step` whose backward passes and updates are postponed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from raytrainer.global_loss.tracer import exclude_from_compile
from raytrainer.lightning.manual_gradients import PostponedGradients
from raytrainer.lightning.support import unsupported
from raytrainer.lightning.unavailable import Unavailable
from raytrainer.utils.pytree import leaves

ORDER_ADVICE = "have configure_optimizers list the optimizers in the order of their steps."
_USE_HOOK = "Do that in on_train_batch_end."
_GRADIENT_ADVICE = (
    "Use self.clip_gradients, zero_grad() without arguments, on_before_optimizer_step or "
    "torch.autograd.grad."
)
# These neither read nor write a tensor's values.
_METADATA = frozenset(
    {"__get__", "__hash__", "__len__", "size", "dim", "numel", "requires_grad_", "detach"}
)
_ASSIGNING = frozenset(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")
)


class ParameterWatcher(TorchFunctionMode):
    """Passes `backward` and `zero_grad` to `PostponedGradients`, and refuses what would go wrong.

    That is any other use of a gradient, a write to a parameter, and a read of an outdated one.

    Attributes:
        is_paused: Whether all calls are let through.
    """

    def __init__(self, module: Any, gradients: PostponedGradients) -> None:
        super().__init__()
        self._module, self._gradients = module, gradients
        self._storages: set[int] = set()
        self._outdated: set[int] = set()
        self._has_backward = self.is_paused = False
        reason = unsupported(module, " uses a tensor's grad in training_step", _GRADIENT_ADVICE)
        self._gradient = Unavailable(str(reason))
        self.protect(module.parameters())

    def protect(self, tensors: Iterable[torch.Tensor]) -> None:
        """Refuse writes to the memory of these parameters."""
        self._storages |= _storages_of(tensors)

    def mark_outdated(self, tensors: Iterable[torch.Tensor]) -> None:
        """Refuse reads of these parameters, whose update has yet to be applied."""
        self._outdated |= _storages_of(tensors)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or self.is_paused:
            return func(*args, **kwargs)
        name = func.__name__
        if name == "backward":
            return self._backward(func, args, kwargs)
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in ("grad", "_grad") and (self._has_backward or self._is_weight(args[:1])):
                return self._gradient if name == "__get__" else self._set_gradient(*args)
            if attribute == "data" and name == "__set__":
                self._check_write(args[:1])
        elif name not in _METADATA:
            if name in _ASSIGNING or (name[-1] == "_" and name[-2] != "_"):
                self._check_write(args[:1] or [*kwargs.values()][:1])
            if "out" in kwargs:
                self._check_write(kwargs["out"])
            if self._outdated and self._outdated & _storages_of(_tensors([*args, kwargs])):
                what = " uses the updated parameters after its last optimizer's step"
                advice = f"{_USE_HOOK} If another step follows, {ORDER_ADVICE}"
                raise unsupported(self._module, what, advice)
        return func(*args, **kwargs)

    def _backward(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Note a backward pass instead of running it."""
        if func is not torch.Tensor.backward:
            what = " calls torch.autograd.backward"
            raise unsupported(self._module, what, "Use self.manual_backward.")
        if kwargs.get("gradient") is not None or kwargs.get("create_graph"):
            what = " passes gradient or create_graph to manual_backward"
            raise unsupported(self._module, what, "Use torch.autograd.grad, and pass one loss.")
        if not args[0].requires_grad or args[0].numel() != 1:
            args[0].backward()  # It raises torch's own error.
        self._has_backward = True
        self._gradients.add(args[0], kwargs.get("inputs"))

    def _set_gradient(self, tensor: torch.Tensor, value: Any) -> None:
        """Note that a gradient is cleared, or refuse any other value for it."""
        if value is not None:
            raise unsupported(self._module, " sets a grad in training_step", _GRADIENT_ADVICE)
        self._gradients.zero(tensor)

    def _is_weight(self, values: Any) -> bool:
        """Return whether any tensor in `values` shares its memory with a parameter."""
        return not self._storages.isdisjoint(_storages_of(_tensors(values)))

    def _check_write(self, targets: Any) -> None:
        """Raise a `ConfigError` if any of the tensors to be written is a parameter."""
        if self._is_weight(targets):
            raise unsupported(self._module, " changes a parameter in training_step", _USE_HOOK)


exclude_from_compile(ParameterWatcher)


def _tensors(values: Any) -> list[torch.Tensor]:
    """Return the tensors among a call's arguments."""
    return [leaf for leaf in leaves(values) if isinstance(leaf, torch.Tensor)]


def _storages_of(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Return the addresses of the tensors' storages. Sparse and empty tensors have none."""
    addresses = set()
    for tensor in tensors:
        with contextlib.suppress(RuntimeError, ValueError):
            addresses.add(tensor.untyped_storage().data_ptr())
    return addresses - {0}
