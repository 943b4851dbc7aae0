"""What a step computes."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import torch
from torch import nn

from raytrainer.utils import validation

StepFunction = Callable[[Any, Any], Any]


@dataclass
class Output:
    """What a step may return instead of a bare loss.

    Attributes:
        loss: The loss, as one process would compute it on these samples. Only training needs one.
        weight: The loss weight, by which accumulated batches and an epoch's batches count, such as
            the number of tokens. It defaults to the number of samples; 0 leaves the piece out.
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


@dataclass(frozen=True)
class Phase:
    """One of several updates in a step. It runs in the steps whose number `every` divides."""

    name: str
    step: StepFunction
    optimizer: Callable[[Any], Any]
    _: KW_ONLY
    scheduler: Callable[[Any, Any], Any] | None = None
    every: int = 1
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        validation.label("Phase.name", self.name)
        validation.function("Phase.step", self.step, "model", "batch")
        _check_optimizer("Phase.optimizer", self.optimizer)
        validation.function("Phase.scheduler", self.scheduler, "optimizer", "total", optional=True)
        validation.whole("Phase.every", self.every)
        validation.positive("Phase.clip_norm", self.clip_norm, optional=True)


class _OnlyPhase(Phase):
    """A learner's own step and optimizer. It has no name."""

    def __post_init__(self) -> None:
        pass


@dataclass(frozen=True)
class EMA:
    """A moving average of the trained weights and, with `buffers`, of floating-point buffers."""

    decay: float
    _: KW_ONLY
    buffers: bool = True

    def __post_init__(self) -> None:
        _check_decay("EMA.decay", self.decay)
        validation.choice("EMA.buffers", self.buffers, (False, True))


@dataclass(frozen=True)
class SkipSpikes:
    """Skips an update whose loss or gradient norm is `sigmas` deviations above the recent mean."""

    sigmas: float = 6
    window: int = 128

    def __post_init__(self) -> None:
        validation.positive("SkipSpikes.sigmas", self.sigmas)
        validation.whole("SkipSpikes.window", self.window, 4)


@dataclass(kw_only=True)
class Learner:
    """The model, the step and the update. `docs/api.md` describes each field."""

    model: nn.Module | Callable[[], nn.Module]
    init: Any = None
    frozen: Mapping[str, nn.Module | Callable[[], nn.Module]] = field(default_factory=dict)
    encode: StepFunction | None = None
    step: StepFunction | None = None
    optimizer: Callable[[Any], Any] | None = None
    phases: Sequence[Phase] = ()
    scheduler: Callable[[Any, Any], Any] | None = None
    schedule_every: str = "step"
    valid_step: StepFunction | None = None
    predict_step: StepFunction | None = None
    backward: Callable[[torch.Tensor], Any] = torch.Tensor.backward
    lockstep: bool = False
    batch_scope: str = "global"
    grad_accumulation: int = 1
    micro_batch_size: int | str | None = None
    clip_norm: float | None = None
    precision: str = "fp32"
    compile: bool | dict[str, Any] = False
    grad_checkpointing: bool | tuple[type[nn.Module], ...] = False
    ema: float | EMA | None = None
    on_nonfinite: str = "skip"
    on_spike: SkipSpikes | None = None

    def __post_init__(self) -> None:
        _check_module("model", self.model)
        self._check_init()
        validation.instance("frozen", self.frozen, Mapping, "a dict from names to modules")
        for name, module in self.frozen.items():
            _check_module(f"frozen[{name!r}]", module)
        validation.function("encode", self.encode, "model", "batch", optional=True)
        self._check_phases()
        has_other = bool(self.phases or self.valid_step or self.predict_step)
        validation.function("step", self.step, "model", "batch", optional=has_other)
        if self.optimizer is not None:
            _check_optimizer("optimizer", self.optimizer)
        validation.function("scheduler", self.scheduler, "optimizer", "total", optional=True)
        validation.choice("schedule_every", self.schedule_every, ("step", "epoch"))
        validation.function("valid_step", self.valid_step, "model", "batch", optional=True)
        validation.function("predict_step", self.predict_step, "model", "batch", optional=True)
        validation.function("backward", self.backward, "loss")
        validation.choice("lockstep", self.lockstep, (False, True))
        validation.choice("batch_scope", self.batch_scope, ("global", "local"))
        validation.whole("grad_accumulation", self.grad_accumulation)
        if self.micro_batch_size != "auto":
            validation.whole("micro_batch_size", self.micro_batch_size, optional=True)
        validation.positive("clip_norm", self.clip_norm, optional=True)
        validation.choice("precision", self.precision, ("fp32", "bf16", "fp16"))
        validation.instance(
            "compile", self.compile, (bool, dict), "True or torch.compile's arguments"
        )
        blocks: Any = self.grad_checkpointing
        if not isinstance(blocks, bool) and not (
            isinstance(blocks, tuple)
            and all(isinstance(kind, type) and issubclass(kind, nn.Module) for kind in blocks)
        ):
            validation.refuse("grad_checkpointing", blocks, "use True or a tuple of module classes")
        if not isinstance(self.ema, EMA | None):
            _check_decay("ema", self.ema)
        validation.choice("on_nonfinite", self.on_nonfinite, ("skip", "raise"))
        kinds = (SkipSpikes, type(None))
        validation.instance("on_spike", self.on_spike, kinds, "rt.SkipSpikes() or None")

    def _check_init(self) -> None:
        if callable(self.init):
            validation.function("init", self.init, "model")
        elif self.init is not None and not (
            (isinstance(self.init, str | os.PathLike) and self.init != "")
            or hasattr(self.init, "path")
        ):
            validation.refuse(
                "init", self.init, "use a path, a checkpoint or a function of (model)"
            )
        if self.init is not None and isinstance(self.model, nn.Module):
            fix = "with init, use a function that builds it, so that it can be built without memory"
            validation.refuse("model", type(self.model).__name__, fix)

    def _check_phases(self) -> None:
        validation.instance("phases", self.phases, (list, tuple), "a list of rt.Phase")
        for phase in self.phases:
            validation.instance("phases", phase, Phase, "a list of rt.Phase")
        if not (names := [phase.name for phase in self.phases]):
            return
        if self.step is not None or self.optimizer is not None:
            validation.refuse(
                "phases", names, "they take the place of step and optimizer: drop those"
            )
        if len(set(names)) < len(names):
            validation.refuse("phases", names, "give each its own name")
        if all(phase.every > 1 for phase in self.phases):
            validation.refuse("phases", names, "some steps would run none, so give one every=1")


def phases_of(learner: Learner) -> list[Phase]:
    """What a training step is made of. The learner's settings stand in for those a phase lacks."""
    phases = learner.phases
    if not phases:
        if learner.step is None or learner.optimizer is None:
            lacking = "step" if learner.step is None else "optimizer"
            validation.refuse(lacking, None, "training needs a step and an optimizer, or phases")
        phases = [_OnlyPhase("", learner.step, learner.optimizer)]
    return [
        replace(
            phase,
            scheduler=phase.scheduler or learner.scheduler,
            clip_norm=phase.clip_norm or learner.clip_norm,
        )
        for phase in phases
    ]


def named_fields(learner: Learner) -> dict[str, Any]:
    return {f"learner.{each.name}": getattr(learner, each.name) for each in fields(learner)}


def valid_step_of(learner: Learner) -> StepFunction:
    for step in (learner.valid_step, learner.step, *(phase.step for phase in learner.phases)):
        if step is not None:
            return step
    validation.refuse("step", None, "to evaluate, give the learner a step or a valid_step")


def _check_module(name: str, module: Any) -> None:
    if not isinstance(module, nn.Module):
        if not callable(module):
            validation.refuse(name, module, "use an nn.Module or a function that builds one")
        validation.function(name, module)


def _check_optimizer(name: str, optimizer: Any) -> None:
    if isinstance(optimizer, torch.optim.Optimizer):
        validation.refuse(
            name,
            type(optimizer).__name__,
            "each worker builds its own, so use a function of (model), such as "
            "lambda model: AdamW(model.parameters())",
        )
    if isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer):
        kind = optimizer.__name__
        validation.refuse(name, kind, f"use lambda model: {kind}(model.parameters())")
    validation.function(name, optimizer, "model")


def _check_decay(name: str, decay: Any) -> None:
    validation.positive(name, decay)
    if decay >= 1:
        validation.refuse(name, decay, "use a decay between 0 and 1, such as 0.999")
