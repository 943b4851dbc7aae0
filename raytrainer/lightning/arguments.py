"""Turns the Lightning objects among a trainer's arguments into a learner and data, on the driver.

The data hooks run here, once, and the workers get the loaders that they have built.
"""

from __future__ import annotations

import contextlib
import copy
import fcntl
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader

from raytrainer.checkpoint.config import KeepBest
from raytrainer.config_objects import as_container
from raytrainer.control.early_stopping import EarlyStopping
from raytrainer.learner import Learner
from raytrainer.lightning.ckpt import restore_datamodule
from raytrainer.lightning.loaders import evaluation_data, is_collated, training_data
from raytrainer.lightning.support import (
    check_module,
    is_datamodule,
    is_module,
    overrides,
    unsupported,
)
from raytrainer.lightning.trainer_view import RunPlan, RunPosition, TrainerView
from raytrainer.utils import validation

if TYPE_CHECKING:
    from raytrainer.config import TrainerConfig

Settings = TypeVar("Settings", bound="TrainerConfig")
_LOADER_METHODS = {"validate": "val", "test": "test", "predict": "predict"}
_MAX_HPARAM_ITEMS = 100


class FitArguments(NamedTuple):
    """Holds the settings and the arguments of a fit, with nothing of Lightning's left in them."""

    settings: Any
    learner: Learner
    train: Any
    valid: Any


@contextlib.contextmanager
def fit_arguments(
    settings: TrainerConfig, learner: Any, train: Any, valid: Any, resume_from: Any = None
) -> Iterator[FitArguments]:
    """Yield what to train with. On exit, call the `teardown` hooks if the fit has not failed."""
    unlimited = settings.epochs is settings.max_steps is settings.max_seconds is None
    plan = RunPlan(
        max_epochs=1 if unlimited else settings.epochs or -1,
        max_steps=settings.max_steps or -1,
        datamodule=train if is_datamodule(train) else None,
    )
    module, fields = _module_of(learner)
    if module is None and plan.datamodule is None:
        yield FitArguments(settings, learner, train, valid)
        return
    if module is not None:
        if not overrides(module, "training_step"):
            validation.refuse("learner", type(module).__name__, "give it a training_step")
        learner = _adapt(module, fields, plan)
    with _set_up(module, plan):
        restore_datamodule(plan.datamodule, resume_from)
        validates = module is None or overrides(module, "validation_step")
        if not validates and valid is not None:
            validation.refuse("valid", type(valid).__name__, "give the module a validation_step")
        if train is None or plan.datamodule is not None:
            source = plan.datamodule or module
            train = _loaders_of(source, "train")
            if valid is None and validates and overrides(source, "val_dataloader"):
                valid = _loaders_of(source, "val")
        plan.train_dataloader, plan.val_dataloaders = train, valid
        train, valid = training_data(module or plan.datamodule, train), evaluation_data(valid)
        if module is not None:
            check_module(module, ["fit"] if valid is None else ["fit", "validate"])
            _count_batches(plan, settings, train, valid)
            plan.is_collated = is_collated(train)
            if module.automatic_optimization:  # `setup` may have added layers and metrics.
                learner = _adapt(module, fields, plan)
            else:
                from raytrainer.lightning.manual import adapt_manual

                learner = adapt_manual(module, fields, plan, settings)
            settings = _with_history_names(settings, validates=bool(plan.sets))
            hparams = {**getattr(plan.datamodule, "hparams", {}), **module.hparams}
            settings.params = {**{k: _plain(v) for k, v in hparams.items()}, **settings.params}
        with _releasing(module, learner):
            yield FitArguments(settings, learner, train, valid)


@contextlib.contextmanager
def inference_arguments(
    settings: Settings, kind: str, learner: Any, data: Any
) -> Iterator[tuple[Settings, Learner, Any]]:
    """Yield the settings, the learner and the data for "evaluate" or "predict", as `kind` says."""
    module, fields = _module_of(learner)
    plan = RunPlan(datamodule=data if is_datamodule(data) else None)
    if module is None and plan.datamodule is None:
        yield settings, learner, data
        return
    source = plan.datamodule or (module if data is None else None)
    plan.stage = "predict" if kind == "predict" else _evaluation_stage(module, source, data)
    if module is not None:
        check_module(module, [plan.stage])
    with _set_up(module, plan):
        if source is not None:
            data = _loaders_of(source, _LOADER_METHODS[plan.stage])
        data = evaluation_data(data)
        if kind == "predict" and isinstance(data, Mapping):
            advice = "Call predict with each of them."
            raise unsupported(source or module, " predicts on several loaders", advice)
        if source is not None and kind == "evaluate":
            name = "test" if plan.stage == "test" else "valid"
            is_named = isinstance(data, Mapping)
            data = {f"{name}/{k}": v for k, v in data.items()} if is_named else {name: data}
        if module is not None:
            plan.sets = list(data) if isinstance(data, Mapping) else []
            learner = _adapt(module, fields, plan)
            settings = _with_history_names(settings, validates=True)
        with _releasing(module, learner):
            yield settings, learner, data


@contextlib.contextmanager
def _releasing(module: Any, learner: Any) -> Iterator[None]:
    """Leave a module, if there is one, in the state that a block's run has given it."""
    try:
        yield
    finally:
        if module is not None:
            learner.callbacks[0].runner.release()


def _module_of(learner: Any) -> tuple[Any, dict[str, Any]]:
    """Return the module that `learner` is or was made from, or None, and the user's fields."""
    if is_module(learner):
        return learner, {}
    if isinstance(learner, Learner) and is_module(learner.model):
        from raytrainer.lightning.adapter import user_fields

        if (fields := user_fields(learner)) is not None:
            return learner.model, fields
    return None, {}


def _adapt(module: Any, fields: Mapping[str, Any], plan: RunPlan) -> Learner:
    """Return a new learner for a module. Only then is torchmetrics imported, which takes long."""
    from raytrainer.lightning.adapter import adapt

    return adapt(module, fields, plan)


@contextlib.contextmanager
def _set_up(module: Any, plan: RunPlan) -> Iterator[None]:
    """Call the hooks that prepare the data and the model, and after the block `teardown`."""
    owners = [owner for owner in (plan.datamodule, module) if owner is not None]
    if module is None:
        for hook in (
            "on_before_batch_transfer",
            "transfer_batch_to_device",
            "on_after_batch_transfer",
        ):
            if overrides(plan.datamodule, hook):
                advice = "Do that in the step, or use a LightningModule."
                raise unsupported(
                    plan.datamodule, f" has {hook} and is used with a Learner", advice
                )
    stage: Any = plan.stage
    if module is not None:
        view = TrainerView(module, plan, RunPosition())
        stage = view.state.fn
        for owner in owners:
            owner.trainer = view
    for owner in owners:
        if overrides(owner, "prepare_data"):
            with _one_process_at_a_time():
                owner.prepare_data()
    for owner in owners:
        owner.setup(stage=stage)
    if module is not None:
        module.configure_model()
    yield
    for owner in owners:
        owner.teardown(stage=stage)


@contextlib.contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """Lock the working folder, so that torchrun's ranks or a sweep's trials take turns."""
    folder = os.open(".", os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        with contextlib.suppress(OSError):  # A forked child may still have the descriptor.
            fcntl.flock(folder, fcntl.LOCK_UN)
        os.close(folder)


def _loaders_of(source: Any, split: str) -> Any:
    """Return what a module's or a data module's loader method returns."""
    if not overrides(source, method := f"{split}_dataloader"):
        validation.refuse("the data", None, f"pass it, or give {type(source).__name__} a {method}")
    return getattr(source, method)()


def _evaluation_stage(module: Any, source: Any, data: Any) -> str:
    """Return "test" if there is test data and a `test_step`, and otherwise "validate"."""
    if source is not None:
        has_test_data = overrides(source, "test_dataloader")
    else:
        names = data if isinstance(data, Mapping) else ["test"]
        has_test_data = not all(str(name).startswith("val") for name in names)
    if module is None:
        return "test" if has_test_data else "validate"
    tests, validates = overrides(module, "test_step"), overrides(module, "validation_step")
    if not (tests or validates):
        validation.refuse("learner", type(module).__name__, "give it a test_step to evaluate with")
    return "test" if tests and (has_test_data or not validates) else "validate"


def _count_batches(plan: RunPlan, settings: Any, train: Any, valid: Any) -> None:
    """Enter in the plan how many batches an epoch and each validation set have."""

    def count(loader: Any, limit: int | None) -> float:
        length = float("inf")
        with contextlib.suppress(TypeError):  # A stream may have no length.
            length = len(loader if isinstance(loader, DataLoader) else getattr(loader, "loader", 0))  # type: ignore[arg-type]
        return length if limit is None else min(length, limit)

    train_limit, valid_limit = settings.limit_train_batches, settings.limit_valid_batches
    sets = valid if isinstance(valid, Mapping) else {} if valid is None else {"valid": valid}
    plan.sets, plan.fast_dev_run = list(sets), settings.fast_dev_run
    plan.num_training_batches = count(train, train_limit)
    plan.num_val_batches = [count(loader, valid_limit) for loader in sets.values()]
    plan.limit_train_batches = 1.0 if train_limit is None else train_limit
    plan.limit_val_batches = 1.0 if valid_limit is None else valid_limit


def _with_history_names(settings: Settings, *, validates: bool) -> Settings:
    """Return a copy of the settings in which each monitored metric has the history's name."""

    def renamed(rule: Any) -> Any:
        if isinstance(rule, EarlyStopping | KeepBest) and rule.metric:
            return replace(rule, metric=_history_name(rule.metric, validates))
        return rule

    settings = copy.copy(settings)
    settings.monitor = _history_name(settings.monitor, validates)
    settings.early_stopping = renamed(settings.early_stopping)
    if (checkpoints := settings.checkpoints) is not None:
        settings.checkpoints = replace(checkpoints, keep=tuple(map(renamed, checkpoints.keep)))
    return settings


def _history_name(name: str, validates: bool) -> str:
    """Return the history's name for a name that a module logs, which lacks the split."""
    if name.startswith(("train/", "valid/")):
        return name
    return f"valid/{name}" if validates and "train" not in name.lower() else f"train/{name}"


def _plain(value: Any) -> Any:
    """Return hyperparameters as plain values. Any other object is given by its class's name."""
    value = as_container(value)
    if isinstance(value, Mapping | list | tuple) and len(value) <= _MAX_HPARAM_ITEMS:
        if isinstance(value, Mapping):
            return {str(key): _plain(item) for key, item in value.items()}
        return [_plain(item) for item in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "__fspath__"):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
