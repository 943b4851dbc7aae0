"""Holds what the probes of context and tensor parallelism share.

Such a probe runs a module both split and unsplit, and compares the results before the first update.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch._C import _len_torch_function_stack
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import _pop_mode_temporarily

from raytrainer.distributed.buffers import BufferTracker
from raytrainer.errors import ConfigError
from raytrainer.utils.seeding import preserve_rng_state

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_AGREEING_SHARE = 0.9  # Rounding may send a few tokens to another expert.


@contextlib.contextmanager
def probing(
    module: nn.Module, device: torch.device, *, in_eval_mode: bool = True
) -> Iterator[None]:
    """Keep calls of `module` in the block from the user's hooks, its buffers and the loss's tracer.

    `in_eval_mode` also makes the calls repeatable.
    """
    with contextlib.ExitStack() as undo:
        for _ in range(_len_torch_function_stack()):
            undo.enter_context(_pop_mode_temporarily())
        for submodule in module.modules():
            undo.callback(setattr, submodule, "training", submodule.training)
            # In training, BatchNorm would exchange its statistics with ranks that do not probe.
            submodule.training &= not (in_eval_mode or isinstance(submodule, _BatchNorm))
            for hooks in (getattr(submodule, key) for key in _HOOK_TABLES):
                for number in [number for number, hook in hooks.items() if _is_users(hook)]:
                    undo.callback(hooks.__setitem__, number, hooks[number])
                    hooks[number] = lambda *_: None
        if not in_eval_mode:
            buffers = BufferTracker(module)
            undo.callback(buffers.restore, buffers.copy())
        undo.enter_context(preserve_rng_state(device))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield


def refuse_forward_hooks(modules: Iterable[tuple[str, nn.Module]], setting: str, part: str) -> None:
    """Raise a `ConfigError` if the user has a forward hook on one of these named modules.

    Under the trainer's `setting`, the hook would see only a peer's own `part`, such as "tokens".
    """
    for name, module in modules:
        if (module._forward_hooks or module._forward_pre_hooks) and any(
            _is_users(hook) for key in _HOOK_TABLES for hook in getattr(module, key).values()
        ):
            raise ConfigError(
                f"Under {setting}, the forward hook on {name} would see only one worker's {part}. "
                "Use the model's outputs instead, as with output_hidden_states=True, or hook a "
                "module that contains the split ones."
            )


def refuse_backward_hooks(model: nn.Module) -> None:
    """Raise a `ConfigError` if the user has a backward hook on a module or a parameter of `model`.

    Each peer has only one term of every gradient, so a hook that clips would change the result.
    """
    if not torch.is_grad_enabled():
        return
    with torch._C.DisableTorchFunction():  # Reading a sharded parameter's hooks would gather it.
        for name, owner in chain(model.named_modules(), model.named_parameters()):
            tables = filter(None, (getattr(owner, key, None) for key in _backward_tables(owner)))
            if any(_is_users(hook) for table in tables for hook in table.values()):
                raise ConfigError(
                    f"Under context or tensor parallelism, the backward hook on {name} would see "
                    "only one worker's part of the gradient. Read or change the summed gradients "
                    "in a callback's on_before_update."
                )


def _backward_tables(owner: object) -> tuple[str, str]:
    """Return the names of the attributes in which a module or a parameter keeps backward hooks."""
    is_module = isinstance(owner, nn.Module)
    return "_backward_hooks", "_backward_pre_hooks" if is_module else "_post_accumulate_grad_hooks"


def _is_users(hook: Any) -> bool:
    """Return whether a hook is the user's, and not one with which a library does its own work."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return package not in ("torch", "transformers", "peft", "accelerate", "raytrainer")


@contextlib.contextmanager
def failing_as(refusal: str) -> Iterator[None]:
    """Raise a `ConfigError` with `refusal` if a split call in the block fails."""
    try:
        yield
    except (ConfigError, torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
        raise
    except Exception as error:
        raise ConfigError(f"{refusal} ({type(error).__name__}: {error})") from error


def tolerance_for(module: nn.Module, device: torch.device) -> float:
    """Return the relative error that rounding may cause in the activations of `module`."""
    if any(p.is_floating_point() and p.itemsize < 4 for p in module.parameters()):
        return 0.1
    return 2e-4 if device.type == "cpu" else 1e-2  # A GPU may multiply in TF32.


def rows_differ(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Return whether the vectors along the last dimension differ by more than rounding."""
    if actual.shape != expected.shape:
        return True
    if not actual.numel():
        return False
    actual, expected = (
        torch.atleast_2d(t).double().nan_to_num(0, 0, 0) for t in (actual, expected)
    )
    agrees = (actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)
    return bool(agrees.double().mean() < _AGREEING_SHARE)
