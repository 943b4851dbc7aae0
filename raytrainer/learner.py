"""Defines `Learner`, which describes the model and how it is trained, and its option classes.

A phase is one of several optimizer updates in a step, such as a GAN's two updates.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any

import torch
from torch import nn

from raytrainer.utils import validation
from raytrainer.utils.argument_names import check_argument_names

StepFunction = Callable[[Any, Any], Any]


@dataclass
class Output:
    """Holds what a step function returns: a loss, its weight, predictions and targets.

    A step function may return an `Output` instead of a bare loss.

    Attributes:
        loss: The loss, as one process would compute it on these samples. Only training needs one.
        weight: How much this loss counts in gradient accumulation and in an epoch's mean, such as
            the number of tokens. The default is the number of samples; 0 leaves the microbatch out.
        preds: The predictions, which metric objects receive and `predict` returns.
        targets: The targets, which metric objects receive.
        extras: Anything else that a metric function needs.
        tokens: The number of tokens that the model has processed, for the throughput metrics.
    """

    loss: Any = None
    _: KW_ONLY
    weight: Any = None
    preds: Any = None
    targets: Any = None
    extras: Any = None
    tokens: Any = None


@check_argument_names
@dataclass(frozen=True)
class Phase:
    """Describes one of several optimizer updates in a step, such as a GAN's discriminator update.

    Args:
        name: The phase's name, which must be unique within the learner.
        step: A function of `(model, batch)` that returns the phase's loss, like `Learner.step`.
        optimizer: A function of `(model)` that returns the phase's optimizer.
        scheduler: A function of `(optimizer, total)` that returns a learning rate scheduler. The
            default is the learner's.
        every: The phase runs in the steps whose number is a multiple of this.
        clip_norm: The maximum gradient norm. The default is the learner's.
        share_seed: Whether `step` draws the same random numbers as the first phase's does.
    """

    name: str
    step: StepFunction
    optimizer: Callable[[Any], Any]
    _: KW_ONLY
    scheduler: Callable[[Any, Any], Any] | None = None
    every: int = 1
    clip_norm: float | None = None
    share_seed: bool = False

    def __post_init__(self) -> None:
        validation.check_label("Phase.name", self.name)
        validation.check_callable("Phase.step", self.step, "model", "batch")
        _check_optimizer("Phase.optimizer", self.optimizer)
        validation.check_callable(
            "Phase.scheduler", self.scheduler, "optimizer", "total", optional=True
        )
        validation.check_integer("Phase.every", self.every)
        validation.check_positive("Phase.clip_norm", self.clip_norm, optional=True)
        validation.check_choice("Phase.share_seed", self.share_seed, (False, True))


class _OnlyPhase(Phase):
    """Represents the one optimizer update of a learner without `phases`, as an unnamed `Phase`."""

    def __post_init__(self) -> None:
        pass


@check_argument_names
@dataclass(frozen=True)
class EMA:
    """Configures an exponential moving average of the trained weights.

    Validation uses the averaged weights, and a checkpoint stores them as its model.

    Args:
        decay: The decay, between 0 and 1, such as 0.999. It is warmed up from 0.
        buffers: Whether floating-point buffers are averaged too.
    """

    decay: float
    _: KW_ONLY
    buffers: bool = True

    def __post_init__(self) -> None:
        _check_decay("EMA.decay", self.decay)
        validation.check_choice("EMA.buffers", self.buffers, (False, True))


@check_argument_names
@dataclass(frozen=True)
class SkipSpikes:
    """Skips an update whose loss or gradient norm is far above the recent mean.

    Args:
        sigmas: The number of standard deviations above the mean that counts as a spike.
        window: The number of recent steps that give the mean and the deviation, at least 4.
    """

    sigmas: float = 6
    window: int = 128

    def __post_init__(self) -> None:
        validation.check_positive("SkipSpikes.sigmas", self.sigmas)
        validation.check_integer("SkipSpikes.window", self.window, 4)


@check_argument_names
@dataclass(frozen=True)
class Frozen:
    """Describes a value of `Learner.frozen` that is built without memory, and then filled.

    Under FSDP each worker thus never holds more of it than its shard and the running block.

    Args:
        model: A function that builds the module. Without `init`, it may be the module itself.
        init: What supplies the weights, as in `Learner.init`. It is used at every start.
    """

    model: nn.Module | Callable[[], nn.Module]
    _: KW_ONLY
    init: Any = None

    def __post_init__(self) -> None:
        _check_module("Frozen.model", self.model)
        _check_init(self.init, self.model)


@check_argument_names
@dataclass(kw_only=True)
class Learner:
    """Describes the model, what a step computes, and how the weights are updated.

    All arguments are keyword-only and are validated at construction. A microbatch is the part of a
    batch that one worker passes to one call of `step`.

    Args:
        model: An `nn.Module`, which holds the trained weights after `fit`, or a function that
            builds one on each worker under the run's seed.
        init: A path, a Hugging Face hub name, a checkpoint or a function of `(model)` that supplies
            the initial weights. The model must then be a function, and is built on the meta device.
        frozen: Modules that are not trained, such as a teacher, by name. Each is a module, a
            function that builds it or a `Frozen`. A step finds them in `context().frozen`.
        processor: A Hugging Face tokenizer or processor, which is saved with checkpoints, exports
            and logged models. It does not prepare the batches.
        encode: A function of `(model, microbatch)` that returns one row for each sample. The steps
            then receive the rows of the whole batch, as a contrastive loss needs.
        step: A function of `(model, batch)` that returns a loss, an `Output`, a model output with a
            `loss`, or `None` to leave the microbatch out.
        optimizer: A function of `(model)` that returns an optimizer, or a list of optimizers that
            step together. Only training needs one.
        phases: Several `Phase` updates that run in turn, in place of `step` and `optimizer`.
        scheduler: A function of `(optimizer, total)` that returns a learning rate scheduler.
            `total` is how often the scheduler will step, or `None` if that is unknown.
        schedule_every: When the scheduler steps: `"step"` or `"epoch"`. `ReduceLROnPlateau` steps
            after each validation instead, on the trainer's `monitor`.
        valid_step: The step for validation, which runs in eval mode without gradients. The default
            is `step`.
        predict_step: The step for `predict`, which may return the predictions themselves. The
            default is `valid_step`.
        backward: The function that runs the backward pass on each microbatch's scaled loss.
        lockstep: Whether the step may use collectives. Data that cannot give every worker the same
            number of microbatches is then refused.
        batch_scope: With `"global"`, losses, BatchNorm and metric functions are those of the whole
            batch. With `"local"`, each microbatch has its own, as in ordinary DDP.
        grad_accumulation: The number of batches whose gradients are accumulated in one step.
        micro_batch_size: The maximum number of samples in a microbatch. `"auto"` halves it and
            redoes the step when memory runs out.
        clip_norm: The maximum norm of the step's whole gradient.
        precision: `"fp32"`, or mixed precision with `"bf16"` or `"fp16"`. `"fp16"` uses loss
            scaling.
        compile: `True` to use `torch.compile`, or a dict of its arguments.
        grad_checkpointing: `True` for activation checkpointing of the model's repeated blocks, or a
            tuple of the module classes to checkpoint.
        ema: An `EMA`, or just its decay, to keep a moving average of the weights.
        on_nonfinite: What to do with a step whose loss or gradient is not finite: `"skip"` or
            `"raise"`.
        on_spike: A `SkipSpikes`, to skip updates with an unusually high loss or gradient norm.
        flops_per_token: The floating-point operations that training spends on one token. With
            `Output.tokens`, it gives the metrics `step/tflops` and `step/mfu`.
        callbacks: `Callback`s that belong to the model. They run before the trainer's, and their
            validation hooks also run in `evaluate`. After `fit` they hold their final state.

    Raises:
        ConfigError: If an argument is invalid.
    """

    model: nn.Module | Callable[[], nn.Module]
    init: Any = None
    frozen: Mapping[str, nn.Module | Callable[[], nn.Module] | Frozen] = field(default_factory=dict)
    processor: Any = None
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
    flops_per_token: float | None = None
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        _check_module("model", self.model)
        _check_init(self.init, self.model)
        validation.check_instance("frozen", self.frozen, Mapping, "a dict from names to modules")
        for name, module in self.frozen.items():
            if not isinstance(module, Frozen):
                _check_module(f"frozen[{name!r}]", module)
        if self.processor is not None and not hasattr(self.processor, "save_pretrained"):
            fix = "use a tokenizer or processor, such as AutoTokenizer.from_pretrained(name)"
            validation.refuse("processor", self.processor, fix)
        validation.check_callable("encode", self.encode, "model", "batch", optional=True)
        self._check_phases()
        has_other_step = bool(self.phases or self.valid_step or self.predict_step)
        validation.check_callable("step", self.step, "model", "batch", optional=has_other_step)
        if self.optimizer is not None:
            _check_optimizer("optimizer", self.optimizer)
        validation.check_callable("scheduler", self.scheduler, "optimizer", "total", optional=True)
        validation.check_choice("schedule_every", self.schedule_every, ("step", "epoch"))
        validation.check_callable("valid_step", self.valid_step, "model", "batch", optional=True)
        validation.check_callable(
            "predict_step", self.predict_step, "model", "batch", optional=True
        )
        validation.check_callable("backward", self.backward, "loss")
        validation.check_choice("lockstep", self.lockstep, (False, True))
        validation.check_choice("batch_scope", self.batch_scope, ("global", "local"))
        validation.check_integer("grad_accumulation", self.grad_accumulation)
        if self.micro_batch_size != "auto":
            validation.check_integer("micro_batch_size", self.micro_batch_size, optional=True)
        validation.check_positive("clip_norm", self.clip_norm, optional=True)
        validation.check_choice("precision", self.precision, ("fp32", "bf16", "fp16"))
        validation.check_instance(
            "compile", self.compile, (bool, dict), "True or torch.compile's arguments"
        )
        blocks: Any = self.grad_checkpointing
        if not isinstance(blocks, bool) and not (
            isinstance(blocks, tuple)
            and all(isinstance(block, type) and issubclass(block, nn.Module) for block in blocks)
        ):
            validation.refuse("grad_checkpointing", blocks, "use True or a tuple of module classes")
        if isinstance(self.ema, Mapping):
            validation.refuse("ema", self.ema, "use rt.EMA(...), or a decay such as 0.999")
        if not isinstance(self.ema, EMA | None):
            _check_decay("ema", self.ema)
        validation.check_choice("on_nonfinite", self.on_nonfinite, ("skip", "raise"))
        spike_types = (SkipSpikes, type(None))
        validation.check_instance("on_spike", self.on_spike, spike_types, "rt.SkipSpikes() or None")
        validation.check_positive("flops_per_token", self.flops_per_token, optional=True)

    def _check_phases(self) -> None:
        """Raise `ConfigError` unless `phases`, the optimizer updates of each step, are valid.

        Their names must be distinct, at least one must run in every step, and the learner must not
        also have `step` or `optimizer`.
        """
        validation.check_instance("phases", self.phases, (list, tuple), "a list of rt.Phase")
        for phase in self.phases:
            validation.check_instance("phases", phase, Phase, "a list of rt.Phase")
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
    """Return the optimizer updates (`Phase`s) of a step, with the learner's defaults filled in.

    A learner without `phases` gives a single update, from its `step` and `optimizer`. Raises
    `ConfigError` if either of these is then missing.
    """
    phases = learner.phases
    if not phases:
        if learner.step is None or learner.optimizer is None:
            missing = "step" if learner.step is None else "optimizer"
            validation.refuse(missing, None, "training needs a step and an optimizer, or phases")
        phases = [_OnlyPhase("", learner.step, learner.optimizer)]
    return [
        replace(
            phase,
            scheduler=phase.scheduler or learner.scheduler,
            clip_norm=phase.clip_norm or learner.clip_norm,
        )
        for phase in phases
    ]


def frozen_of(learner: Learner) -> dict[str, Frozen]:
    """Return the learner's frozen modules by name, each as a `Frozen`."""
    return {
        name: source if isinstance(source, Frozen) else Frozen(source)
        for name, source in learner.frozen.items()
    }


def learner_fields(learner: Learner) -> dict[str, Any]:
    """Return the learner's fields that affect training, keyed by `"learner.<field>"`."""
    names = (spec.name for spec in fields(learner) if spec.name not in ("processor", "callbacks"))
    return {f"learner.{name}": getattr(learner, name) for name in names}


def valid_step_of(learner: Learner) -> StepFunction:
    """Return the step function for validation, or raise `ConfigError` if there is none."""
    for step in (learner.valid_step, learner.step, *(phase.step for phase in learner.phases)):
        if step is not None:
            return step
    validation.refuse("step", None, "to evaluate, give the learner a step or a valid_step")


def _check_module(name: str, module: Any) -> None:
    """Raise `ConfigError` unless `module` is an `nn.Module` or a function that builds one."""
    if not isinstance(module, nn.Module):
        if not callable(module):
            validation.refuse(name, module, "use an nn.Module or a function that builds one")
        validation.check_callable(name, module)


def _check_init(init: Any, model: Any) -> None:
    """Raise `ConfigError` unless `init`, the source of the initial weights of `model`, is valid.

    It must be a path, a checkpoint or a function, and `model` must then be a function too.
    """
    if callable(init):
        validation.check_callable("init", init, "model")
    elif init is not None and not (
        (isinstance(init, str | os.PathLike) and init != "") or hasattr(init, "path")
    ):
        validation.refuse("init", init, "use a path, a checkpoint or a function of (model)")
    if init is not None and isinstance(model, nn.Module):
        fix = "with init, use a function that builds it, so that it can be built without memory"
        validation.refuse("model", type(model).__name__, fix)


def _check_optimizer(name: str, optimizer: Any) -> None:
    """Raise `ConfigError` unless `optimizer` is a function from a model to an optimizer."""
    if isinstance(optimizer, torch.optim.Optimizer):
        validation.refuse(
            name,
            type(optimizer).__name__,
            "each worker builds its own, so use a function of (model), such as "
            "lambda model: AdamW(model.parameters())",
        )
    if isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer):
        class_name = optimizer.__name__
        validation.refuse(name, class_name, f"use lambda model: {class_name}(model.parameters())")
    validation.check_callable(name, optimizer, "model")


def _check_decay(name: str, decay: Any) -> None:
    """Raise `ConfigError` unless `decay` is strictly between 0 and 1."""
    validation.check_positive(name, decay)
    if decay >= 1:
        validation.refuse(name, decay, "use a decay between 0 and 1, such as 0.999")
