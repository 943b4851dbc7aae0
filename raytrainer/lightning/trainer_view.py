"""Defines the stand-in for `self.trainer`, which describes the run as that of one process."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from raytrainer.lightning.logger_view import LoggerView
from raytrainer.lightning.support import lightning_import, unsupported
from raytrainer.train.context import context

_INFINITE = float("inf")
_STAGES = {
    "training": "train",
    "validating": "validate",
    "testing": "test",
    "predicting": "predict",
}
_CONSTANTS = {
    "world_size": 1,
    "num_devices": 1,
    "num_nodes": 1,
    "node_rank": 0,
    "min_epochs": None,
    "min_steps": None,
    "sanity_checking": False,
    "num_sanity_val_steps": 0,
    "barebones": False,
    "callbacks": (),
    "checkpoint_callback": None,
    "early_stopping_callback": None,
    "progress_bar_callback": None,
    "log_every_n_steps": 1,
    "gradient_clip_algorithm": None,
    # `LightningModule.log` uses these two.
    "_accelerator_connector": SimpleNamespace(is_distributed=False),
    "_logger_connector": SimpleNamespace(should_reset_tensors=lambda hook: False),
}


@dataclass(kw_only=True)
class RunPlan:
    """Holds what the driver knows of a call, under the names that Lightning's `Trainer` uses."""

    stage: str = "fit"  # Or "validate", "test" or "predict".
    sets: list[str] = field(default_factory=list)  # The names of the sets that are not trained on.
    max_epochs: int = -1
    max_steps: int = -1
    num_training_batches: float = _INFINITE
    num_val_batches: list[float] = field(default_factory=list)
    limit_train_batches: float = 1.0
    limit_val_batches: float = 1.0
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    precision: str = "32-true"
    fast_dev_run: bool = False
    is_collated: bool = False  # The training data gives batches, and not samples to collate.
    datamodule: Any = None
    train_dataloader: Any = None
    val_dataloaders: Any = None
    update_order: tuple[int, ...] = (0,)  # The optimizers' indices, in the order of their steps.

    def __deepcopy__(self, memo: Any) -> RunPlan:
        """Return this plan itself, so that a copy of a learner does not copy the data."""
        return self

    @property
    def estimated_stepping_batches(self) -> float:
        """The number of steps in the whole run, or what Lightning gives if that is unknown."""
        if self.max_epochs == -1:
            return _INFINITE if self.max_steps == -1 else self.max_steps
        if self.num_training_batches == _INFINITE:
            return self.max_steps
        steps = -(-self.num_training_batches // self.accumulate_grad_batches) * self.max_epochs
        return steps if self.max_steps == -1 else min(steps, self.max_steps)


@dataclass(kw_only=True)
class RunPosition:
    """Holds where the run stands during one call of the module's code."""

    stage: str | None = None  # The value of Lightning's `RunningStage`.
    current_epoch: int = 0
    global_step: int = 0
    batch_index: int = 0
    global_rank: int = 0
    optimizers: list[Any] = field(default_factory=list)
    lr_scheduler_configs: list[Any] = field(default_factory=list)


class StrategyView:
    """Offers the collectives of one process, which return what they are given."""

    def __init__(self, module: Any, position: RunPosition) -> None:
        self._module, self._position, self.lightning_module = module, position, module
        self._wrappers: list[Any] = []

    def reduce(self, value: Any, *arguments: Any, **options: Any) -> Any:
        return value

    all_gather = reduce

    @property
    def root_device(self) -> Any:
        return self._module.device

    @property
    def _lightning_optimizers(self) -> list[Any]:
        optimizers = self._position.optimizers
        if [wrapper.optimizer for wrapper in self._wrappers] != optimizers:
            kind = lightning_import(self._module, "core.optimizer").LightningOptimizer
            self._wrappers = [kind._to_lightning_optimizer(item, self) for item in optimizers]
        return self._wrappers

    def __getattr__(self, name: str) -> NoReturn:
        _refuse(self._module, f"self.trainer.strategy.{name}")


class TrainerView:
    """Answers what a module asks of its trainer, and refuses by name what it cannot answer."""

    def __init__(
        self,
        module: Any,
        plan: RunPlan,
        position: RunPosition,
        latest: Callable[[], dict[str, float]] = dict,
        results: Any = None,
    ) -> None:
        """`latest` returns the newest logged values, and `results` receives `self.log`'s calls."""
        logger = LoggerView()
        vars(self).update(
            _CONSTANTS,
            _plan=plan,
            _position=position,
            _latest=latest,
            _results=results,
            lightning_module=module,
            model=module,
            logger=logger,
            loggers=[logger],
            strategy=StrategyView(module, position),
        )

    @property
    def state(self) -> Any:
        """Lightning's `TrainerState` for the running stage."""
        states = lightning_import(self.lightning_module, "trainer.states")
        return states.TrainerState(
            status=states.TrainerStatus.RUNNING,
            fn=states.TrainerFn(self._plan.stage),
            stage=self._position.stage and states.RunningStage(self._position.stage),
        )

    @property
    def evaluating(self) -> bool:
        """Whether a validation or a test is running."""
        return self._position.stage in ("validate", "test")

    @property
    def is_global_zero(self) -> bool:
        """Whether this is rank 0. Every step takes itself for rank 0, as in one process."""
        return not self._position.global_rank

    @property
    def local_rank(self) -> int:
        """The same as `global_rank`."""
        return int(self._position.global_rank)

    @property
    def is_last_batch(self) -> bool:
        """Whether the batch in training is the last of its epoch."""
        if self._plan.num_training_batches == _INFINITE:
            _refuse(self.lightning_module, "self.trainer.is_last_batch for data without a length")
        return bool(self._position.batch_index + 1 == self._plan.num_training_batches)

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        """The newest value under each logged name."""
        return {name: torch.tensor(value) for name, value in self._latest().items()}

    logged_metrics = callback_metrics

    @property
    def precision_plugin(self) -> Any:
        """Lightning's plain precision plugin, through which a module clips gradients."""
        return lightning_import(self.lightning_module, "plugins").Precision()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_plan" not in vars(self):
            raise AttributeError(name)
        if name in _STAGES:
            return self._position.stage == _STAGES[name]
        for source in (self._position, self._plan):
            if hasattr(source, name):
                return getattr(source, name)
        return False if name == "should_stop" else _refuse(self.model, f"self.trainer.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "should_stop":
            raise unsupported(self.model, f" sets self.trainer.{name}", "Set it on rt.Trainer.")
        if value:
            context().stop("the module has set should_stop")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, as a module does its trainer, since each worker attaches its own."""
        return type(None), ()


def _refuse(module: Any, what: str) -> NoReturn:
    """Raise for something that the module has asked of its trainer."""
    if "__" in what:  # Python probes for special methods.
        raise AttributeError(what)
    raise unsupported(module, f" reads {what}", "See the guide for what self.trainer offers.")
