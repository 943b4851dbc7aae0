"""Holds what the probes of context and tensor parallelism share.

Such a probe runs a module both split and unsplit, and compares the results before the first update.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn
from torch._C import _len_torch_function_stack
from torch.overrides import _pop_mode_temporarily

from raytrainer.errors import ConfigError
from raytrainer.utils.seeding import preserve_rng_state

_AGREEING_SHARE = 0.9  # Rounding may send a few tokens to another expert.


@contextlib.contextmanager
def probing(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Make calls of `module` repeatable within the block, and hide them from the loss's tracer."""
    with contextlib.ExitStack() as undo:
        for _ in range(_len_torch_function_stack()):
            undo.enter_context(_pop_mode_temporarily())
        for submodule in module.modules():
            undo.callback(setattr, submodule, "training", submodule.training)
            submodule.training = False
        with (
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
            preserve_rng_state(device),
        ):
            yield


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
