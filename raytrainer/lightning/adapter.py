"""Defines `from_lightning`, and the callback that calls a module's hooks in Lightning's order."""

from __future__ import annotations

import contextlib
import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from raytrainer.data.sample_count import rows_in
from raytrainer.learner import Learner, Output
from raytrainer.lightning.logger_view import record
from raytrainer.lightning.runner import UPDATE_HOOKS, ModuleRunner
from raytrainer.lightning.support import is_module, overrides, unsupported
from raytrainer.lightning.trainer_view import RunPlan
from raytrainer.lightning.unavailable import Unavailable
from raytrainer.model.build import preserving_weights
from raytrainer.train.context import Callback, Context, context
from raytrainer.utils import validation

_OWN_FIELDS = (
    "model",
    "init",
    "encode",
    "step",
    "phases",
    "optimizer",
    "scheduler",
    "schedule_every",
)

_CLIPPING = "configure_gradient_clipping"
_NO_BATCH = "on_train_batch_end runs once on every worker after the update, and gets no batch."


def from_lightning(module: Any, **fields: Any) -> Learner:
    """Return the `Learner` that trains a `LightningModule` as Lightning's `Trainer` would.

    A trainer takes a module directly, so call this only to set more fields.

    Args:
        module: The `LightningModule`, which holds the trained weights after `fit`.
        **fields: Fields of `Learner` that the module does not supply, such as `precision`,
            `grad_accumulation` and `clip_norm`.

    Returns:
        A learner whose steps, optimizer and first callback run the module's methods.

    Raises:
        ConfigError: `module` is no `LightningModule`, or a field is invalid or is the module's.
    """
    if not is_module(module):
        validation.refuse("module", type(module).__name__, "use an instance of a LightningModule")
    for name in fields.keys() & _OWN_FIELDS:
        validation.refuse(name, fields[name], "the LightningModule supplies it, so leave it out")
    return adapt(module, fields, RunPlan())


def adapt(
    module: Any, fields: Mapping[str, Any], plan: RunPlan, adapter: LightningAdapter | None = None
) -> Learner:
    """Return the learner for one call of a trainer, which `plan` describes."""
    adapter = adapter or LightningAdapter(module, plan)
    own: dict[str, Any] = {
        "model": module,
        "step": ModuleStep(
            adapter.training_step,
            _methods_of(module, "(on_(?!test|predict|save|load)|training_step|transfer_)"),
        ),
        "optimizer": adapter.configure_optimizers,
        "valid_step": ModuleStep(adapter.evaluation_step, _methods_of(module, "validation_step")),
        "predict_step": ModuleStep(
            adapter.predict_step, _methods_of(module, ".*(predict_(?!data)|transfer)")
        ),
    }
    if overrides(module, "backward"):
        own["backward"] = module.backward
    learner = Learner(**own | dict(fields))
    adapter.compile = learner.compile
    plan.accumulate_grad_batches, plan.gradient_clip_val = (
        learner.grad_accumulation,
        learner.clip_norm,
    )
    plan.precision = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[
        learner.precision
    ]
    if learner.grad_accumulation > 1 and overrides(module, "on_train_batch_end"):
        advice = "It would run only once for all the batches of a step."
        raise unsupported(module, " has on_train_batch_end with grad_accumulation", advice)
    callbacks: list[Callback] = [adapter]
    if any(overrides(module, hook) for hook in (*UPDATE_HOOKS, _CLIPPING)):
        callbacks.append(UpdateHooks(adapter))
    clip_norm = None if overrides(module, _CLIPPING) else learner.clip_norm
    return replace(learner, callbacks=[*callbacks, *learner.callbacks], clip_norm=clip_norm)


def user_fields(learner: Learner) -> dict[str, Any] | None:
    """Return the fields that the user has set on a learner from `adapt`, or None for any other."""
    adapter = next((c for c in learner.callbacks if isinstance(c, LightningAdapter)), None)
    if adapter is None:
        return None
    fields = {
        name: value
        for name, value in vars(learner).items()
        if not isinstance(value, ModuleStep)
        and getattr(value, "__self__", None) not in (adapter, adapter.runner.module)
    }
    fields["callbacks"] = [
        c for c in learner.callbacks if not isinstance(c, LightningAdapter | UpdateHooks)
    ]
    if learner.model is not adapter.runner.module:
        validation.refuse("model", type(learner.model).__name__, "call from_lightning with it")
    if overrides(learner.model, _CLIPPING):
        fields["clip_norm"] = learner.clip_norm or adapter.runner.plan.gradient_clip_val
    return fields


@dataclass(frozen=True, eq=False)
class ModuleStep:
    """Is a learner's step function that runs some of a module's methods.

    Attributes:
        methods: Those methods' functions, in which a resume looks for changed code.
    """

    run: Callable[[nn.Module, Any], Any]
    methods: tuple[Any, ...]

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        return self.run(model, batch)


def _methods_of(module: Any, pattern: str) -> tuple[Any, ...]:
    """Return the functions of the methods that a module overrides and whose names match."""
    names = (name for name in dir(type(module)) if re.match(pattern, name))
    functions = ((name, getattr(type(module), name)) for name in names)
    return tuple(f for name, f in functions if inspect.isfunction(f) and overrides(module, name))


class LightningAdapter(Callback):
    """Supplies a learner's functions from a module's methods, and calls the module's hooks.

    Attributes:
        runner: What calls the module.
        compile: The learner's `compile` field.
    """

    def __init__(self, module: Any, plan: RunPlan) -> None:
        self.runner = ModuleRunner(module, plan)
        self.compile: bool | dict[str, Any] = False
        self._is_prepared = False  # This worker has called the hooks that start a fit or predict.
        self._has_started = False  # Some worker of the run has.
        self._epoch_is_open = False
        self._scheduled_epoch = 0  # The last epoch after which the schedulers have stepped.

    # The learner's functions.

    def configure_optimizers(self, model: nn.Module) -> Any:
        """Return the optimizer that the module builds."""
        self.runner.attach()
        self.runner.position.stage = "train"
        return self.runner.schedulers.configure(self.runner.module)[0]

    def training_step(self, model: nn.Module, batch: Any) -> Any:
        """Run the module's `training_step` on a microbatch, and return its loss or None."""
        runner, current = self._enter("train")
        index = current.batch_index

        def run() -> Any:
            moved = runner.transfer(batch, 0)
            if runner.call("on_train_batch_start", moved, index) == -1:
                advice = "Use limit_train_batches."
                raise unsupported(runner.module, ".on_train_batch_start returns -1", advice)
            result = runner.call("training_step", moved, index)
            if isinstance(result, Mapping) and "loss" not in result:
                validation.refuse("training_step's result", [*result], "give it the key 'loss'")
            if (loss := _loss_in(result)) is not None:
                runner.call("on_before_backward", loss)
            return {"loss": result} if torch.is_tensor(result) else result

        return self._weighted(_loss_in(runner.step(current, run)), batch)

    def _weighted(self, loss: Any, batch: Any) -> Any:
        """Return a training loss, with Lightning's batch size if the batch does not show one."""
        runner = self.runner
        if loss is not None and runner.plan.is_collated and rows_in(batch) is None:
            return Output(loss, weight=runner.size_of(batch))  # Such a batch is never split.
        return loss

    def evaluation_step(self, model: nn.Module, batch: Any) -> Output:
        """Run the module's `validation_step` or `test_step` on a batch."""
        runner, current = self._enter(self._evaluation_stage)
        name, sets = self._evaluation_name, runner.plan.sets
        set_index = sets.index(current.split) if current.split in sets else 0
        indices = (current.batch_index, set_index)

        def run() -> Any:
            moved = runner.transfer(batch, set_index)
            runner.call(f"on_{name}_batch_start", moved, *indices)
            result = runner.call(f"{name}_step", moved, *indices)
            runner.call(f"on_{name}_batch_end", result, moved, *indices)
            return result

        has_suffix = len(sets) > 1 and runner.plan.stage == "fit"
        loss = _loss_in(runner.step(current, run, set_index if has_suffix else None))
        weight = runner.size_of(batch) if rows_in(batch) is None else None
        return Output(loss if torch.is_tensor(loss) and loss.ndim == 0 else None, weight=weight)

    def predict_step(self, model: nn.Module, batch: Any) -> Any:
        """Run the module's `predict_step`, or else its `forward`, on a microbatch."""
        runner, current = self._enter("predict")
        if not self._is_prepared:
            self._is_prepared = True
            runner.hook("valid", "on_predict_start")
            runner.hook("valid", "on_predict_epoch_start")

        def run() -> Any:
            arguments = runner.transfer(batch, 0), current.batch_index, 0
            runner.call("on_predict_batch_start", *arguments)
            has_step = runner.has("predict_step")
            result = runner.call("predict_step", *arguments) if has_step else model(arguments[0])
            runner.call("on_predict_batch_end", result, *arguments)
            return result

        return runner.step(current, run)

    def _enter(self, stage: str) -> tuple[ModuleRunner, Context]:
        """Prepare the module for a step, and return its runner and the context."""
        current = context()
        if self.compile is not False:
            _compile_layers(self.runner.module, {} if self.compile is True else self.compile)
            self.compile = False
        self.runner.locate(current, stage, current.step - (stage == "train"))
        return self.runner, current

    @property
    def _evaluation_stage(self) -> str:
        return "test" if self.runner.plan.stage == "test" else "validate"

    @property
    def _evaluation_name(self) -> str:
        return "test" if self.runner.plan.stage == "test" else "validation"

    # The hooks.

    def on_start(self, context: Context) -> None:
        """Call `on_fit_start` and `on_train_start`, once on each worker.

        A worker that takes over a run keeps only what they set up and what no checkpoint holds.
        """
        runner = self.runner
        runner.locate(context, "train", context.step, context.rank)
        hooks = [hook for hook in ("on_fit_start", "on_train_start") if runner.has(hook)]
        if hooks and not self._is_prepared:
            with self._preserving_run() if self._has_started else contextlib.nullcontext():
                for hook in hooks:
                    runner.hook("train", hook)
        self._is_prepared = self._has_started = True

    @contextlib.contextmanager
    def _preserving_run(self) -> Iterator[None]:
        """Restore the module's weights and saved state after a block."""
        state = copy.deepcopy(self.runner.state_dict())
        with preserving_weights(self.runner.module):
            yield
        self.runner.load_state_dict(state)

    def on_epoch_start(self, context: Context) -> None:
        """Call `on_train_epoch_start`."""
        self.runner.locate(context, "train", context.step, context.rank)
        if self._epoch_is_open:  # A branch starts its unfinished epoch again.
            self.runner.logs.restart("train")
        self._epoch_is_open = True
        self.runner.hook("train", "on_train_epoch_start")

    def on_step_end(self, context: Context) -> None:
        """Add the step's batches to the module, step schedulers, and call `on_train_batch_end`."""
        runner, count = self.runner, context.batch_index + 1
        runner.locate(context, "train", context.step, context.rank)
        self._epoch_is_open = True
        runner.absorb(context.collected, "train")
        self._schedule("step", count)
        if count == runner.plan.num_training_batches:
            self._schedule_epoch(context.epoch)
        if runner.has("on_train_batch_end"):
            outputs = runner.outputs_of(context.collected)
            runner.hook("train", "on_train_batch_end", outputs, Unavailable(_NO_BATCH), count - 1)
        self._schedule("step", count, runner.logs.latest)
        for name, value in runner.logs.take_step().items():
            record("train", name, value)

    def on_validation_start(self, context: Context) -> None:
        """Call the hooks that start a validation or a test."""
        runner, name = self.runner, self._evaluation_name
        runner.locate(context, self._evaluation_stage, context.step, context.rank)
        with torch.no_grad():
            runner.hook("valid", f"on_{name}_start")
            runner.hook("valid", f"on_{name}_epoch_start")

    def on_validation_end(self, context: Context) -> None:
        """Add the validation's batches to the module, call its hooks, and record the values."""
        runner, name = self.runner, self._evaluation_name
        runner.locate(context, self._evaluation_stage, context.step, context.rank)
        runner.absorb(context.collected, "valid")
        has_hooks = runner.has(f"on_{name}_epoch_end") or runner.has(f"on_{name}_end")
        with context.averaged() if has_hooks else contextlib.nullcontext(), torch.no_grad():
            self._end_split("valid", context.split, f"on_{name}_epoch_end")
            runner.hook("valid", f"on_{name}_end")

    def on_epoch_end(self, context: Context) -> None:
        """Call `on_train_epoch_end`, record the epoch's values, and step the schedulers."""
        self.runner.locate(context, "train", context.step, context.rank)
        self._epoch_is_open = False
        self._schedule_epoch(context.epoch)
        self._end_split("train", "train", "on_train_epoch_end")
        self._schedule("epoch", context.epoch, self.runner.logs.latest)

    def on_end(self, context: Context) -> None:
        """Call `on_train_end` and `on_fit_end`, after ending an epoch that was cut short."""
        runner = self.runner
        runner.locate(context, "train", context.step, context.rank)
        if self._epoch_is_open:
            self._epoch_is_open = False
            self._end_split("train", "train", "on_train_epoch_end")
        runner.position.current_epoch = context.epoch
        runner.hook("train", "on_train_end")
        runner.hook("train", "on_fit_end")

    def _end_split(self, split: str, prefix: str, hook: str) -> None:
        """Call the hook that ends an epoch or a validation, and record the reduced values."""
        logs = self.runner.logs
        values = logs.epoch_values(split, {})
        if self.runner.has(hook):
            self.runner.hook(split, hook)
            values = logs.epoch_values(split, values)
        logs.restart(split)
        for name, value in values.items():
            record(prefix, name, value)

    def _schedule_epoch(self, epoch: int) -> None:
        """Step the schedulers that follow the epochs, unless they have stepped for this one."""
        if self._scheduled_epoch < epoch:
            self._scheduled_epoch = epoch
            self._schedule("epoch", epoch)

    def _schedule(
        self, interval: str, count: int, metrics: Mapping[str, float] | None = None
    ) -> None:
        """Step the schedulers that are due. See `Schedulers.step`."""
        module = self.runner.module
        if module.automatic_optimization:
            self.runner.schedulers.step(interval, count, module.lr_scheduler_step, metrics)

    def state_dict(self) -> dict[str, Any]:
        """Return the module's state besides its weights, and how far its hooks have got."""
        hooks = [self._has_started, self._epoch_is_open, self._scheduled_epoch]
        return self.runner.state_dict() | {"hooks": hooks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` has returned."""
        self.runner.load_state_dict(state)
        self._has_started, self._epoch_is_open, self._scheduled_epoch = state["hooks"]


class UpdateHooks(Callback):
    """Calls the module's hooks that see the gradient. A module without them is spared the cost."""

    def __init__(self, adapter: LightningAdapter) -> None:
        self._runner = adapter.runner

    def on_before_update(self, context: Context) -> None:
        """Call the hooks between the backward pass and the optimizer's step, with all gradients."""
        runner = self._runner
        runner.locate(context, "train", context.step - 1, context.rank)
        for hook in UPDATE_HOOKS:
            runner.hook("train", hook, context.optimizer)
        runner.hook("train", _CLIPPING, context.optimizer, runner.plan.gradient_clip_val, None)


def _loss_in(result: Any) -> Any:
    """Return the loss in what a step has returned."""
    return result.get("loss") if isinstance(result, Mapping) else result


def _compile_layers(module: nn.Module, options: Mapping[str, Any]) -> None:
    """Compile the submodules that have parameters, since a step may call any of them."""
    for child in module.children():
        if type(child).forward is nn.Module.forward or is_module(child):
            _compile_layers(child, options)
        elif next(child.parameters(), None) is not None:
            child.compile(**options)
