"""Tracks which parameters are trained and which modules are in training mode."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.model.build import plain_name

_PARTS = ("coded", "current")


class TrainableFlags:
    """Saves and restores the changes to `requires_grad` and train/eval modes made during a run.

    A callback or the user's loop can make such changes. If the user has since edited the code so
    that a parameter or module starts out with another value, the edit wins over the saved change.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._as_built = self._read()
        self._from_code: dict[str, bool] = {}  # The flags as `on_start` leaves them.
        # The stored key "coded" has the flags that the code gave, and "current" those at the save.
        self._saved: dict[str, Any] = {"coded": {}, "current": {}}

    def apply_saved(self) -> None:
        """Restore the saved `requires_grad` and train/eval modes. Call this after `on_start`.

        A parameter or module is left alone if the user's code now gives it another initial value
        than in the saved run.
        """
        self._from_code, saved = self._read(), self._saved
        coded, current = ({plain_name(k): v for k, v in saved[part].items()} for part in _PARTS)
        unchanged = (key for key, on in self._from_code.items() if coded.get(plain_name(key)) == on)
        self._write({key: current[plain_name(key)] for key in unchanged})

    def trained_when_saved(self) -> set[int]:
        """Return the ids of the parameters that were trainable when the checkpoint was saved.

        The set is empty unless `load_state_dict` has been called.
        """
        on = {plain_name(key) for key, value in self._saved["current"].items() if value}
        return {id(p) for n, p in self._model.named_parameters() if plain_name(f"train {n}") in on}

    def state_dict(self) -> dict[str, Any]:
        """Return each parameter's `requires_grad` and each module's train/eval mode, to be saved.

        "current" has the present values. "coded" has the values right after the `on_start` hooks,
        from which a resume can tell whether the user has since edited the initial values.
        """
        return {"coded": self._from_code, "current": self._read()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Store saved `requires_grad` flags and train/eval modes, for `apply_saved` to set later.

        For now the model is reset to the flags and modes that it was built with, so that the
        `on_start` hooks see the model as in a new run.
        """
        self._write(self._as_built)
        self._saved = state

    def _read(self) -> dict[str, bool]:
        """Return each parameter's `requires_grad` and each module's `training` flag in one dict.

        The keys are "train <parameter name>" and "mode <module name>".
        """
        model = self._model
        trained = {f"train {name}": p.requires_grad for name, p in model.named_parameters()}
        return trained | {f"mode {name}": module.training for name, module in model.named_modules()}

    def _write(self, flags: dict[str, bool]) -> None:
        """Set the `requires_grad` and train/eval modes that `flags` lists, and leave the rest."""
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(flags.get(f"train {name}", parameter.requires_grad))
        for name, module in self._model.named_modules():
            module.training = flags.get(f"mode {name}", module.training)


class UnfreezeTracker:
    """Puts an eval-mode submodule into training mode when user code unfreezes its parameters.

    It compares the model before and after a callback hook, or a section of the user's own training
    loop. A parameter counts as unfrozen when its `requires_grad` is turned on, or when it is added
    to an optimizer.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], *, enabled: bool = True
    ) -> None:
        self._model, self._optimizers, self._enabled = model, optimizers, enabled
        self.refresh()
        self._before: tuple[set[int], set[int]] | None = None  # Set only while watching.
        self._in_eval: list[nn.Module] = []
        # This maps a module's id to the last mode that its `train` was given.
        self._requested_modes: dict[int, bool] = {}

    def refresh(self) -> None:
        """Cache the model's modules and parameters, which take too long to list in every step."""
        self._modules, self._parameters = list(self._model.modules()), [*self._model.parameters()]

    @contextlib.contextmanager
    def watching(self, *, besides: Collection[int] = ()) -> Iterator[None]:
        """On exit, put into training mode the submodules whose parameters the block has unfrozen.

        The parameters whose ids are in `besides` are treated as already unfrozen on entry.
        """
        self._begin(besides)
        try:
            yield
        finally:
            self._end()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Temporarily stop watching for unfrozen parameters, while raytrainer's own code runs.

        Use this inside `watching`, where the user's training loop calls into raytrainer.
        """
        was_watching = self._before is not None
        self._end()
        try:
            yield
        finally:
            if was_watching:
                self._begin(())

    def _begin(self, besides: Collection[int]) -> None:
        """Start watching for unfrozen parameters, by noting which parameters are trained now.

        Calls of `train()` and `eval()` on eval-mode modules are recorded from here on, so that a
        mode which the user sets explicitly is kept.
        """
        self._in_eval = [m for m in self._modules if not m.training] if self._enabled else []
        requiring_grad, trained = self._trainable_ids() if self._in_eval else (set(), set())
        self._before = (requiring_grad.union(besides), trained.union(besides))
        self._requested_modes = {}
        for module in self._in_eval:
            vars(module).setdefault("train", _RecordingTrain(module, self._requested_modes))

    def _end(self) -> None:
        """Stop watching for unfrozen parameters, and put their submodules into training mode.

        Only parameters that user code has unfrozen since `_begin` started the watching count.
        """
        before, self._before = self._before, None
        if before is None or not self._in_eval:
            return
        for module in self._in_eval:
            if isinstance(vars(module).get("train"), _RecordingTrain):
                del vars(module)["train"]
        requiring_grad, trained = self._trainable_ids()
        if unfrozen := (requiring_grad - before[0]) | (trained - before[1]):
            self._enter_training_mode(unfrozen, before[1])

    def _trainable_ids(self) -> tuple[set[int], set[int]]:
        """Return the ids of the parameters with `requires_grad`, and the subset in an optimizer."""
        requiring_grad = {
            id(parameter) for parameter in self._parameters if parameter.requires_grad
        }
        return requiring_grad, requiring_grad.intersection(
            map(id, optimized_parameters(self._optimizers))
        )

    def _enter_training_mode(self, unfrozen: set[int], trained_before: set[int]) -> None:
        """Call `train` on newly unfrozen modules and their parameterless children, like dropout."""
        switched: dict[int, nn.Module] = {}
        for module in self._in_eval:
            parameter_ids = set(map(id, module.parameters()))
            if parameter_ids & unfrozen and not parameter_ids & trained_before:
                bare = (child for child in module.children() if not list(child.parameters()))
                parts = [module, *(descendant for child in bare for descendant in child.modules())]
                switched |= {
                    id(part): part for part in parts if self._requested_modes.get(id(part), True)
                }
        others = [
            (module, module.training) for module in self._modules if id(module) not in switched
        ]
        for module in switched.values():
            if not module.training:
                module.train()  # Some modules do more in `train` than set a flag.
        for module, training in others:
            module.training = training


class _RecordingTrain:
    """Wraps a module's `train` method to record which mode the user's code asks for.

    Calling `eval()` on a module that is already in eval mode could not be detected otherwise.
    """

    def __init__(self, module: nn.Module, requested_modes: dict[int, bool]) -> None:
        self._module, self._requested_modes = module, requested_modes

    def __call__(self, mode: bool = True, *arguments: Any, **options: Any) -> nn.Module:
        self._requested_modes[id(self._module)] = mode
        return type(self._module).train(self._module, mode, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle or deep-copy as the module's plain `train` method, without the recording."""
        return partial, (type(self._module).train, self._module)
