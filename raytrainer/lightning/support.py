"""Recognizes Lightning's objects under both import names, and refuses what is not supported."""

from __future__ import annotations

import dis
import importlib
import inspect
from collections.abc import Collection
from types import ModuleType
from typing import Any

from raytrainer.errors import ConfigError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

_USE_MODES = "Set the modules' modes in the hook that starts the epoch."
_USE_PREDICTIONS = "Work on the predictions that `predict` returns."
_REMOVED = "Lightning 2 has removed it too. Collect the outputs in a list, and use on_{}."
# For each stage, the methods that it would have to call but cannot, and what to do instead.
_UNSUPPORTED = {
    "fit": {
        "optimizer_step": (
            "Set the learning rate with a scheduler, or in on_before_optimizer_step."
        ),
        "optimizer_zero_grad": "The gradients are set to None after each step, so remove it.",
        "training_epoch_end": _REMOVED.format("train_epoch_end"),
    },
    "validate": {
        "on_validation_model_eval": _USE_MODES,
        "on_validation_model_train": _USE_MODES,
        "on_validation_model_zero_grad": "Remove it.",
        "validation_epoch_end": _REMOVED.format("validation_epoch_end"),
    },
    "test": {
        "on_test_model_eval": _USE_MODES,
        "on_test_model_train": _USE_MODES,
        "test_epoch_end": _REMOVED.format("test_epoch_end"),
    },
    "predict": {
        "on_predict_model_eval": _USE_MODES,
        "on_predict_epoch_end": _USE_PREDICTIONS,
        "on_predict_end": _USE_PREDICTIONS,
    },
}
_ALWAYS_UNSUPPORTED = {"configure_sharded_model": "Rename it to configure_model."}


def lightning_base(value: Any, name: str) -> type | None:
    """Return Lightning's class of this name if `value` is an instance of it, and otherwise None."""
    for base in type(value).__mro__:
        if base.__name__ == name and base.__module__.startswith(_PACKAGES):
            return base
    return None


def is_module(value: Any) -> bool:
    """Return whether a value is a `LightningModule`."""
    return lightning_base(value, "LightningModule") is not None


def is_datamodule(value: Any) -> bool:
    """Return whether a value is a `LightningDataModule`."""
    return lightning_base(value, "LightningDataModule") is not None


def lightning_import(module: Any, submodule: str) -> ModuleType:
    """Import a part of Lightning, under the import name that `module`'s class has used."""
    base = lightning_base(module, "LightningModule") or lightning_base(
        module, "LightningDataModule"
    )
    assert base is not None
    package = next(name for name in _PACKAGES if base.__module__.startswith(name))
    return importlib.import_module(f"{package}.{submodule}")


def overrides(owner: Any, method: str) -> bool:
    """Return whether a module or a data module has its own version of a method."""
    base = lightning_base(owner, "LightningModule") or lightning_base(owner, "LightningDataModule")
    own = getattr(owner, method, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(base, method, None)


def argument_count(method: Any) -> int:
    """Return how many positional arguments a bound method takes, or 3 if it takes any number."""
    kinds = [parameter.kind.name for parameter in inspect.signature(method).parameters.values()]
    return 3 if "VAR_POSITIONAL" in kinds else sum("POSITIONAL" in kind for kind in kinds)


def uses_first_argument(method: Any) -> bool:
    """Return whether a bound method may read its first argument."""
    code = getattr(getattr(method, "__func__", None), "__code__", None)
    if code is None or len(code.co_varnames) < 2 or {"locals", "vars"} & set(code.co_names):
        return True
    name = code.co_varnames[1]
    operands = (op.argval for op in dis.get_instructions(code))
    return any(name in item if isinstance(item, tuple) else item == name for item in operands)


def unsupported(module: Any, what: str, advice: str) -> ConfigError:
    """Return the error for something that a module does and that raytrainer cannot run."""
    return ConfigError(f"{type(module).__name__}{what}, which is not supported. {advice}")


def check_module(module: Any, stages: Collection[str]) -> None:
    """Raise a `ConfigError` if Lightning would call a method in these stages and we would not."""
    methods = dict(_ALWAYS_UNSUPPORTED)
    for stage in stages:
        methods |= _UNSUPPORTED[stage]
    for method, advice in methods.items():
        if overrides(module, method):
            raise unsupported(module, f" overrides {method}", advice)
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        parameters = inspect.signature(getattr(module, step)).parameters
        for name in {"dataloader_iter", "optimizer_idx"} & parameters.keys():
            raise unsupported(module, f".{step} takes {name}", "Take (batch, batch_idx).")
    if "fit" in stages and (callbacks := module.configure_callbacks()):
        listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
        names = ", ".join(type(callback).__name__ for callback in listed)
        advice = "Use the trainer's early_stopping, checkpoints and callbacks instead."
        raise unsupported(module, f".configure_callbacks returns {names}", advice)
