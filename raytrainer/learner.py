"""What a step computes."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import nn

from raytrainer import checks

StepFunction = Callable[[Any, Any], Any]


@dataclass
class Output:
    """What a step may return instead of a bare loss.

    Attributes:
        loss: A mean over the piece. Only training needs one.
        weight: What the loss is a mean over, such as tokens. It defaults to the piece's number
            of samples; 0 leaves the piece out.
        preds: Fed to metric objects, and returned by `predict`.
        targets: Fed to metric objects.
        extras: Anything else that a metric function wants.
    """

    loss: Any = None
    _: KW_ONLY
    weight: Any = None
    preds: Any = None
    targets: Any = None
    extras: Any = None


@dataclass(kw_only=True)
class Learner:
    """The model, the step and the update. `docs/api.md` describes each field."""

    model: nn.Module | Callable[[], nn.Module]
    init: Any = None
    step: StepFunction
    optimizer: Callable[[Any], Any]
    scheduler: Callable[[Any, Any], Any] | None = None
    schedule_every: str = "step"
    valid_step: StepFunction | None = None
    predict_step: StepFunction | None = None
    backward: Callable[[torch.Tensor], Any] = torch.Tensor.backward
    lockstep: bool = False
    grad_accumulation: int = 1
    micro_batch_size: int | str | None = None
    clip_norm: float | None = None
    precision: str = "fp32"
    compile: bool | dict[str, Any] = False
    grad_checkpointing: bool | tuple[type[nn.Module], ...] = False
    ema: float | None = None
    on_nonfinite: str = "skip"

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            if not callable(self.model):
                checks.refuse("model", self.model, "use an nn.Module or a function that builds one")
            checks.function("model", self.model)
        self._check_init()
        if isinstance(self.optimizer, torch.optim.Optimizer):
            checks.refuse(
                "optimizer",
                type(self.optimizer).__name__,
                "each worker builds its own, so use a function of (model), such as "
                "lambda model: AdamW(model.parameters())",
            )
        if isinstance(self.optimizer, type) and issubclass(self.optimizer, torch.optim.Optimizer):
            name = self.optimizer.__name__
            checks.refuse("optimizer", name, f"use lambda model: {name}(model.parameters())")
        checks.function("step", self.step, "model", "batch")
        checks.function("optimizer", self.optimizer, "model")
        checks.function("scheduler", self.scheduler, "optimizer", "total", optional=True)
        checks.choice("schedule_every", self.schedule_every, ("step", "epoch"))
        checks.function("valid_step", self.valid_step, "model", "batch", optional=True)
        checks.function("predict_step", self.predict_step, "model", "batch", optional=True)
        checks.function("backward", self.backward, "loss")
        checks.choice("lockstep", self.lockstep, (False, True))
        checks.whole("grad_accumulation", self.grad_accumulation)
        if self.micro_batch_size != "auto":
            checks.whole("micro_batch_size", self.micro_batch_size, optional=True)
        checks.positive("clip_norm", self.clip_norm, optional=True)
        checks.choice("precision", self.precision, ("fp32", "bf16", "fp16"))
        checks.instance("compile", self.compile, (bool, dict), "True or torch.compile's arguments")
        blocks: Any = self.grad_checkpointing
        if not isinstance(blocks, bool) and not (
            isinstance(blocks, tuple)
            and all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in blocks)
        ):
            checks.refuse("grad_checkpointing", blocks, "use True or a tuple of module classes")
        checks.positive("ema", self.ema, optional=True)
        if self.ema is not None and self.ema >= 1:
            checks.refuse("ema", self.ema, "use a decay between 0 and 1, such as 0.999")
        checks.choice("on_nonfinite", self.on_nonfinite, ("skip", "raise"))

    def _check_init(self) -> None:
        if callable(self.init):
            checks.function("init", self.init, "model")
        elif self.init is not None and not (
            (isinstance(self.init, str | os.PathLike) and self.init != "")
            or hasattr(self.init, "path")
        ):
            checks.refuse("init", self.init, "use a path, a checkpoint or a function of (model)")
        if self.init is not None and isinstance(self.model, nn.Module):
            fix = "with init, use a function that builds it, so that it can be built without memory"
            checks.refuse("model", type(self.model).__name__, fix)
