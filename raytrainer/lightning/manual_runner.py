"""Calls the steps of a module that optimizes manually, and stands in for Lightning's strategy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from raytrainer.lightning.logger_view import LoggerView
from raytrainer.lightning.manual_step import ManualStep, Weights, replacing_items
from raytrainer.lightning.runner import ModuleRunner
from raytrainer.lightning.support import lightning_import, unsupported
from raytrainer.lightning.trainer_view import RunPlan, StrategyView
from raytrainer.train.context import Context
from raytrainer.utils import validation


class ManualRunner(ModuleRunner):
    """Runs one worker's copy of a module that optimizes manually.

    Attributes:
        optimizer_steps: Lightning's `global_step`, which counts the steps of all optimizers.
        carried: The parameters that earlier batches have left with a gradient.
        effects: The value and the numbers to collect for the last training step.
    """

    def __init__(self, module: Any, plan: RunPlan) -> None:
        super().__init__(module, plan)
        self.optimizer_steps = self.carried = 0
        self.is_in_step = False
        self.effects: tuple[dict[str, Any], dict[str, Any]] = {}, {}

    def attach(self) -> None:
        super().attach()
        if not isinstance(self.module.trainer.strategy, _ManualStrategy):
            vars(self.module.trainer)["strategy"] = _ManualStrategy(self)

    def locate(self, context: Context, stage: str, steps_done: int, rank: int = 0) -> None:
        super().locate(context, stage, self.optimizer_steps, rank)

    def train(self, step: ManualStep, batch: Any, previous: Weights) -> dict[str, Any] | None:
        """Run `training_step` under `step`, and return the outputs for `on_train_batch_end`."""
        index = self.position.batch_index

        def run() -> Any:
            moved = self.transfer(batch, 0)
            if self.call("on_train_batch_start", moved, index) == -1:
                advice = "Use limit_train_batches."
                raise unsupported(self.module, ".on_train_batch_start returns -1", advice)
            return self.call("training_step", moved, index)

        self.is_in_step = True
        try:
            result = step.run(run, previous)
        finally:
            self.is_in_step = False
        if not (result is None or isinstance(result, Mapping | torch.Tensor)):
            fix = "return a tensor, a dict or nothing"
            validation.refuse("training_step's result", type(result).__name__, fix)
        return {"loss": result} if torch.is_tensor(result) else dict(result or {})

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """Drop what the module gives to `self.logger` in a block."""
        logger = _SilentLogger()
        with replacing_items(vars(self.module.trainer), {"logger": logger, "loggers": [logger]}):
            yield

    def _collect(self, context: Context, value: dict[str, Any], numbers: dict[str, Any]) -> None:
        if self.position.stage == "train":
            self.effects = value, numbers
        else:
            super()._collect(context, value, numbers)

    def state_dict(self) -> dict[str, Any]:
        manual = {"optimizer_steps": self.optimizer_steps, "carried": hex(self.carried)}
        return super().state_dict() | manual | {"update_order": list(self.plan.update_order)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.optimizer_steps = state.get("optimizer_steps", 0)
        self.carried = int(state.get("carried", "0"), 16)


class _ManualStrategy(StrategyView):
    """Receives `manual_backward` and the steps of Lightning's optimizer wrappers."""

    def __init__(self, runner: ManualRunner) -> None:
        super().__init__(runner.module, runner.position)
        self._runner = runner

    def backward(self, loss: torch.Tensor, _: Any, *arguments: Any, **options: Any) -> None:
        """Call the module's `backward` between its two hooks."""
        self._check_in_step("manual_backward")
        self._call("on_before_backward", loss)
        self._module.backward(loss, *arguments, **options)
        self._call("on_after_backward")

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **options: Any) -> Any:
        """Step an optimizer, and count that in `global_step`."""
        self._check_in_step("an optimizer's step")
        is_absent = closure is lightning_import(self._module, "core.optimizer").do_nothing_closure
        result = optimizer.step(None if is_absent else closure, **options)
        self._position.global_step += 1
        return result

    def _call(self, hook: str, *arguments: Any) -> None:
        """Call a hook from within `training_step`, under whose name later values are logged."""
        name = self._module._current_fx_name
        self._runner.call(hook, *arguments)
        self._module._current_fx_name = name

    def _check_in_step(self, what: str) -> None:
        """Raise a `ConfigError` unless `training_step` is running."""
        if not self._runner.is_in_step:
            raise unsupported(self._module, f" calls {what} outside training_step", "Move it.")


class _SilentLogger(LoggerView):
    """Has the logger's methods, and drops what they are given."""


for _name in vars(LoggerView):
    if _name.startswith(("add_", "log_")):
        setattr(_SilentLogger, _name, lambda *arguments, **options: None)
