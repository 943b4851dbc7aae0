"""Refuses a step that would update a moving average of weights once for each microbatch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from raytrainer.lightning.support import unsupported

_CHECKS = 8  # Not only one, since an average begins as a copy, which its first update keeps.
_VALUES = 16  # This many values of each parameter are compared.


class FrozenWriteCheck:
    """Checks the first few training steps that run on a batch's later microbatches."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._checks_left = module, _CHECKS
        self._batch = self._checked = -1, -1

    def run(self, step: Callable[[], Any], batch: tuple[int, int]) -> Any:
        """Call a training step on a microbatch of `batch`, which is a step and an index."""
        is_repeated, self._batch = batch == self._batch, batch
        if not (self._checks_left and is_repeated) or batch == self._checked:
            return step()
        self._checks_left, self._checked = self._checks_left - 1, batch
        before, result = self._sample(), step()
        for key, values in self._sample().items():
            if key in before and not torch.equal(values, before[key]):
                what = f" writes to self.{key[0]} in a step, which runs for each microbatch"
                raise unsupported(self._module, what, "Do that in on_train_batch_end.")
        return result

    def _sample(self) -> dict[tuple[str, Any], torch.Tensor]:
        """Return some values of each frozen parameter, by its name and its shard's shape."""
        sample = {}
        for name, parameter in self._module.named_parameters():
            is_plain = type(parameter) is nn.Parameter and not parameter.requires_grad
            with contextlib.suppress(RuntimeError):  # It may be sparse, or freed by FSDP.
                if is_plain and parameter.untyped_storage().size():
                    sample[name, parameter.shape] = parameter.view(-1)[:_VALUES].nan_to_num()
        return sample
