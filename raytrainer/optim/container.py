"""Builds a learner's optimizers and schedulers, and saves and restores their state.

If the user has edited a setting such as `lr` since the checkpoint, the edited value is used.

A phase is one of a step's optimizer updates, and has its own optimizers and schedulers.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import optimized_parameters
from raytrainer.errors import ConfigError
from raytrainer.learner import Phase
from raytrainer.optim import shardability, state_dict
from raytrainer.optim.hyperparameters import describe_optimizer, describe_scheduler
from raytrainer.optim.lr_scheduler import SchedulerContainer, SetSchedulerCount
from raytrainer.optim.param_groups import MEMBER_KEYS, ParamGroupTracker
from raytrainer.optim.scheduler_digest import SchedulerDigest
from raytrainer.optim.scheduler_dry_run import error_without_total
from raytrainer.optim.state_dict import separately_saved
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.utils.deferred_scalar import Number, defer_scalar

_NO_TOTAL = (
    "The scheduler needs `total`, which is None, since the number of {unit} in this run is not "
    "known in advance. Set Trainer({setting}=...){or_else}, or use a schedule without `total`."
)


# Stands in for the saved schedulers of a phase that the code has added since.
_NO_SCHEDULE: Mapping[str, Any] = {
    "driven": [],
    "overridden": False,
    "plateaus": [],
    "digests": [],
    "last_move": None,
}


class SchedulerProgress(NamedTuple):
    """Holds an LR scheduler's total and completed steps, and whether another step is due."""

    total: int | None
    done: int
    is_pending: bool


class OptimizerContainer:
    """Owns all of a learner's optimizers and LR schedulers.

    They are grouped by phase, which is one of a step's optimizer updates. `state_dict` has
    everything but the per-parameter state, such as Adam's moments, which `ParameterStates` saves.
    `load_state_dict` builds the optimizers anew.
    """

    def __init__(
        self,
        phases: Sequence[Phase],
        layout: ModelLayout,
        mode: str,
        scheduler_progress: Callable[[int], SchedulerProgress],
        event_buffer: EventBuffer,
        *,
        by_epoch: bool,
        rewound: Callable[[int], AbstractContextManager[SetSchedulerCount]],
    ) -> None:
        self._phases, self._model, self._mode = phases, layout.model, mode
        self._layout, self._rewound = layout, rewound
        self._no_total_message = _NO_TOTAL.format(
            unit="epochs" if by_epoch else "steps",
            setting="epochs" if by_epoch else "max_steps",
            or_else=', or max_steps with schedule_every="step"' if by_epoch else "",
        )
        # The keys are a phase and a total.
        self._digests: dict[tuple[int, int | None], list[SchedulerDigest]] = {}
        self._scheduler_progress, self._note = scheduler_progress, event_buffer.note
        self.optimizers: list[Optimizer] = []
        self.by_phase: list[list[Optimizer]] = []  # Others keep this list, so it is never replaced.
        # The indices of the optimizers whose class is as saved.
        self.resumed_indices: list[int] = []
        # The loaded state, until `ParameterStates` is loaded too.
        self._loaded_state: Mapping[str, Any] = {}
        self.build()
        if any(schedulers.flipped_plateau_count for schedulers in self._schedulers):
            self._note(f"ReduceLROnPlateau follows the monitor, and so uses mode={mode!r}")

    @property
    def lr(self) -> Number:
        """Return the first optimizer's first learning rate, without a device synchronization."""
        rate = self.optimizers[0].param_groups[0].get("lr")
        return 0.0 if rate is None else defer_scalar(rate)

    @property
    def parameter_names(self) -> dict[int, str]:
        """Return the name of each of the model's parameters, by the parameter's id."""
        return {id(parameter): name for name, parameter in self._model.named_parameters()}

    @property
    def with_eval_mode(self) -> list[Any]:
        """Return the optimizers whose `eval()` changes the weights, as schedule-free ones do."""
        return [optimizer for optimizer in self.optimizers if _has_modes(optimizer)]

    @property
    def has_plateaus(self) -> bool:
        """Return whether any scheduler steps on a metric, as `ReduceLROnPlateau` does."""
        return any(schedulers.plateaus for schedulers in self._schedulers)

    def step_based_schedulers(self) -> Iterator[tuple[int, Any, Optimizer]]:
        """Yield `(phase, scheduler, optimizer)` for each LR scheduler not driven by a metric.

        `phase` is the index of the optimizer update, within a step, that the scheduler belongs to.
        """
        for phase, phase_schedulers in enumerate(self._schedulers):
            for number, optimizer in enumerate(self.by_phase[phase]):
                if phase_schedulers.is_step_based[number]:
                    yield phase, phase_schedulers.schedulers[number], optimizer

    def step_schedulers(self) -> None:
        """Step the LR schedulers that are due, other than those driven by a metric.

        If a scheduler raises, a retry skips the phases (a step's optimizer updates) whose
        schedulers have already stepped.
        """
        for phase, phase_schedulers in enumerate(self._schedulers):
            progress = self._scheduler_progress(phase)
            if progress.is_pending and phase_schedulers.steps <= progress.done:
                phase_schedulers.step()

    def step_plateaus(self, value: float) -> None:
        """Step every metric-driven scheduler, such as `ReduceLROnPlateau`, with `value`."""
        for phase_schedulers in self._schedulers:
            phase_schedulers.step_plateaus(value)

    def describe(self) -> dict[str, Any]:
        """Return the optimizers' and schedulers' classes and initial settings, for logging."""
        described: dict[str, Any] = {}
        as_built = iter(self._built_settings)
        for phase, phase_optimizers, phase_schedulers in zip(
            self._phases, self.by_phase, self._schedulers, strict=True
        ):
            for number, (optimizer, scheduler) in enumerate(
                zip(phase_optimizers, phase_schedulers.schedulers, strict=True)
            ):
                prefix, suffix = phase.name and f"{phase.name}.", str(number + 1) if number else ""
                described |= describe_optimizer(
                    f"{prefix}optimizer{suffix}", optimizer, next(as_built)
                )
                described |= describe_scheduler(f"{prefix}scheduler{suffix}", scheduler)
        return described

    def is_separable(self) -> bool:
        """Return whether the optimizers' parameters can be divided among ranks, as ZeRO-1 needs."""
        return not self.with_eval_mode and shardability.is_separable(
            self.optimizers, self._build_all, self._model
        )

    def find_whole_tensor_optimizers(self, dims: Sequence[int]) -> list[int]:
        """Return the indices of the optimizers that cannot update shards along `dims`."""
        return shardability.find_whole_tensor_optimizers(
            self.optimizers, self._build_all, self._model, dims
        )

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Temporarily call `eval()` on the optimizers that have it, as schedule-free ones do.

        On exit the model's weights are restored bit for bit, which the optimizer's `train()` alone
        would not do.
        """
        parameters = [parameter.detach() for parameter in optimized_parameters(self.with_eval_mode)]
        raw = [parameter.clone() for parameter in parameters]
        with contextlib.ExitStack() as undo:
            if parameters:
                undo.callback(torch._foreach_copy_, parameters, raw)
            for optimizer in self.with_eval_mode:
                before = _copy_settings(optimizer), state_dict.scalar_attributes(optimizer)
                optimizer.eval()
                same = _are_equal(
                    before, (_copy_settings(optimizer), state_dict.scalar_attributes(optimizer))
                )
                # Otherwise the user had already switched to eval mode.
                if not (same and all(map(torch.equal, parameters, raw))):
                    undo.callback(optimizer.train)
            yield

    @contextlib.contextmanager
    def during_on_start(self) -> Iterator[None]:
        """Wrap the callbacks' `on_start` hooks, so that a resume repeats no `param_groups` edit.

        `on_start` runs again on every resume, but the groups restored from the checkpoint already
        include its edits, such as an added group.
        """
        with contextlib.ExitStack() as stack:
            for groups in self.groups:
                stack.enter_context(groups.during_on_start())
            yield

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizers' `param_groups` and the schedulers' states.

        Per-parameter state, such as Adam's moments, is left to `ParameterStates`.
        """
        names = self.parameter_names
        parts = [
            {
                path: state_dict.split_state(layer, names)[1:]
                for path, layer in separately_saved(item).items()
            }
            for item in self.optimizers
        ]
        return {
            **self._schedulers[0].state_dict(),
            "later_phases": [item.state_dict() for item in self._schedulers[1:]],
            "kinds": [type(optimizer).__name__ for optimizer in self.optimizers],
            "coded": self._built_settings,  # The groups' settings as the code built them.
            "current": self._copy_settings(),
            # Some optimizers keep state under keys of their own, beside the parameters'.
            "loose": [layers[""][0] for layers in parts],
            "parts": parts,
            "scalars": [
                {
                    k: v
                    for k, v in state_dict.scalar_attributes(item).items()
                    if built.get(k, ...) != v
                }
                for item, built in zip(self.optimizers, self._scalars, strict=True)
            ],
            "groups": [item.state_dict(names) for item in self.groups],
            "dtypes": {
                name: str(parameter.dtype)
                for name, parameter in self._model.named_parameters()
                if parameter.dtype is not torch.float32
            },
            # An export needs these to number the parameters as torch's `state_dict` does.
            "names": [
                [[names.get(id(p)) for p in group["params"]] for group in item.param_groups]
                for item in self.optimizers
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Rebuild the optimizers and schedulers with the user's functions, and load `saved`.

        An optimizer whose class has changed since the save starts without state.
        """
        self.build()
        records = [saved, *saved["later_phases"], *[_NO_SCHEDULE] * len(self._phases)]
        pairs = list(zip(self._schedulers, records, strict=False))
        same_settings = _are_equal(self._built_settings, saved["coded"])
        for phase, (phase_schedulers, record) in enumerate(pairs):
            with self._rewound(phase) as set_count:
                phase_schedulers.fast_forward(
                    self._scheduler_progress(phase).done, record, same_settings, set_count
                )
        self.resumed_indices, self._loaded_state = [], saved
        rates = [
            (entry["overridden"], is_step_based)
            for entry in records
            for is_step_based in entry["driven"]
        ]
        for number, optimizer in enumerate(self.optimizers):
            kind = type(optimizer).__name__
            continues = saved["kinds"][number : number + 1] == [kind]
            if not continues:
                self._note(f"The optimizer is now {kind}, and starts without state")
            if number >= len(saved["kinds"]):
                continue
            groups, settings = saved["groups"][number], saved["current"][number]
            if continues:
                self.resumed_indices.append(number)
                state_dict.set_scalar_attributes(optimizer, saved["scalars"][number])
                current = dict(zip(groups["origins"], settings, strict=False))
                for change in self._load_settings(number, saved, current, *rates[number]):
                    self._note(change)
            else:
                settings = _rescale_rates(
                    self._built_settings[number], saved["coded"][number], settings
                )
            self.groups[number].restore(groups, settings)
        for phase_schedulers, record in pairs:
            phase_schedulers.finish_resume(record)

    def pop_loaded_state(self) -> Mapping[str, Any]:
        """Return the saved state that `load_state_dict` last got, and drop the reference to it.

        `ParameterStates` needs that state to finish loading the optimizers from a checkpoint.
        """
        loaded, self._loaded_state = self._loaded_state, {}
        return loaded

    def _build_all(self) -> list[Any]:
        """Build a throwaway set of all optimizers, to test whether they can be sharded."""
        return [optimizer for phase in self._phases for optimizer in self._build_for_phase(phase)]

    def _build_for_phase(self, phase: Phase) -> list[Any]:
        """Call a `Phase`'s `optimizer` function on the model, and validate what it returns."""
        built = phase.optimizer(self._model)
        optimizers = list(built) if isinstance(built, list | tuple) and built else [built]
        for optimizer in optimizers:
            state_dict.check_optimizer(optimizer)
            if _has_modes(optimizer):
                optimizer.train()
        return optimizers

    def build(self) -> None:
        """Build new optimizers and schedulers for the model's current parameters.

        This is a collective if the model is sharded.
        """
        self.optimizers.clear()
        self.by_phase.clear()
        with self._layout.unsharded():
            self.by_phase += map(self._build_for_phase, self._phases)
        self.optimizers += [
            optimizer for phase_optimizers in self.by_phase for optimizer in phase_optimizers
        ]
        self._layout.sync_shards()
        self._layout.check_unchanged()
        for layer in (
            layer
            for number, built in enumerate(self.optimizers)
            if number not in self._layout.whole_tensor_optimizers
            for layer in state_dict.nested_optimizers(built).values()
        ):
            optimizer_state = getattr(layer, "state", {})  # Some make their state up front.
            for parameter in list(filter(self._layout.is_parameter_sharded, optimizer_state)):
                optimizer_state[parameter] = self._layout.take_shard(
                    parameter, optimizer_state[parameter]
                )
        if not self.parameter_names.keys() >= set(map(id, optimized_parameters(self.optimizers))):
            raise ConfigError(
                "The optimizer holds a tensor that is not a parameter of the model, and so would "
                "not be saved. Build it from the model it is given, and register every trained "
                "tensor in that model."
            )
        self._built_settings = self._copy_settings()
        self.groups = [ParamGroupTracker(built, self._model) for built in self.optimizers]
        self._scalars = list(map(state_dict.scalar_attributes, self.optimizers))
        self._schedulers = list(map(self._build_schedulers, range(len(self._phases))))

    def _build_schedulers(self, phase: int) -> SchedulerContainer:
        """Build the LR schedulers for one phase, that is, one of a step's optimizer updates.

        Raise `ConfigError` if a scheduler needs `total`, the run's length, and that is unknown.
        """
        make, phase_optimizers = self._phases[phase].scheduler, self.by_phase[phase]
        total = self._scheduler_progress(phase).total
        with self._rewound(phase) as set_count:
            set_count(0)
            phase_schedulers = SchedulerContainer(
                phase_optimizers, make, total, self._mode, self._no_total_message
            )
            if total is None and (phase, total) not in self._digests:
                for pair in compress(
                    zip(phase_schedulers.schedulers, phase_optimizers, strict=True),
                    phase_schedulers.is_step_based,
                ):
                    if error := error_without_total(make, *pair):
                        raise ConfigError(self._no_total_message) from error
        # Keep the first build's hashes, so that old and new workers agree on whether a scheduler
        # was edited.
        phase_schedulers.built_digests = self._digests.setdefault(
            (phase, total), phase_schedulers.built_digests
        )
        return phase_schedulers

    def _load_settings(
        self,
        number: int,
        saved: Mapping[str, Any],
        by_origin: Mapping[int | None, Any],
        overridden: bool,
        was_step_based: bool,
    ) -> list[str]:
        """Restore the hyperparameters in the `param_groups` of the optimizer at index `number`.

        A value that the user has edited since the save is not restored, and the result has a
        message for each such edit. `by_origin` maps the index of each group that the user's
        `optimizer` function builds to the group's saved values. `overridden` says that user code
        had overwritten a scheduled learning rate, and `was_step_based` that a step- or epoch-based
        scheduler was in use.
        """
        phase_schedulers, place = [
            (schedulers, n)
            for schedulers in self._schedulers
            for n in range(len(schedulers.schedulers))
        ][number]
        is_step_based = phase_schedulers.is_step_based[place]
        plateau = phase_schedulers.schedulers[place] in phase_schedulers.plateaus
        changes = []
        groups = self.optimizers[number].param_groups
        built = zip(groups, self._built_settings[number], saved["coded"][number], strict=False)
        for index, (group, as_built, as_saved) in enumerate(built):
            current = by_origin.get(index, {})
            for key in as_built.keys() & as_saved.keys() & current.keys():
                if not _are_equal(as_built[key], as_saved[key]):
                    changes.append(
                        f"The optimizer's {key} changes from {as_saved[key]} to {as_built[key]}"
                    )
                    if key == "lr" and plateau and as_saved[key]:
                        # The plateau scheduler's reductions stay.
                        group[key] = as_built[key] * current[key] / as_saved[key]
                elif key == "lr":
                    if (
                        overridden
                        or phase_schedulers.matches_saved
                        or not (is_step_based or was_step_based)
                    ):
                        group[key] = _to_device_of(current[key], as_built[key])
                elif phase_schedulers.matches_saved or _are_equal(group[key], as_built[key]):
                    group[key] = current[key]  # No changed schedule has set it.
            # Restore the keys that the optimizer itself added to the group while it ran.
            group.update({k: v for k, v in current.items() if k not in group and k != "initial_lr"})
        return sorted(set(changes))

    def _copy_settings(self) -> list[list[dict[str, Any]]]:
        """Return a copy of the hyperparameters in every optimizer's `param_groups`."""
        return list(map(_copy_settings, self.optimizers))


def _copy_settings(optimizer: Any) -> list[dict[str, Any]]:
    """Return a copy of the hyperparameters in each of an optimizer's `param_groups`.

    Only values made of numbers, tensors, strings and None are copied, since a checkpoint can hold
    those.
    """
    return [
        {k: copy.deepcopy(v) for k, v in group.items() if k not in MEMBER_KEYS and _is_plain(v)}
        for group in optimizer.param_groups
    ]


def _to_device_of(value: Any, other: Any) -> Any:
    """Return `value`, copied to the device of `other` if both are tensors."""
    both = torch.is_tensor(value) and torch.is_tensor(other)
    return value.to(other.device, copy=True) if both else value


def _rescale_rates(
    new_initial: Sequence[Mapping[str, Any]],
    old_initial: Sequence[Mapping[str, Any]],
    old_current: Sequence[Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """Return each group's learning rate for a resume with an optimizer of another class.

    Each saved rate in `old_current` is multiplied by the ratio of the new optimizer's initial rate
    (in `new_initial`) to the old optimizer's initial rate (in `old_initial`).
    """
    new, old = new_initial[0].get("lr"), old_initial[0].get("lr")
    return [
        {"lr": group_settings["lr"] * (new / old)}
        if new and old and group_settings.get("lr") is not None
        else {}
        for group_settings in old_current
    ]


def _has_modes(optimizer: Any) -> bool:
    """Return whether an optimizer has `train` and `eval` methods, as schedule-free ones do."""
    modes = (getattr(optimizer, name, None) for name in ("train", "eval"))
    return all(map(callable, modes)) and not isinstance(optimizer, nn.Module)


def _is_plain(value: Any) -> bool:
    """Return whether a setting consists only of numbers, tensors, strings and None."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(isinstance(key, str | int) and _is_plain(item) for key, item in value.items())
    numbers = int | float | np.integer | np.floating | torch.Tensor
    return value is None or isinstance(value, numbers | str)


def _are_equal(left: Any, right: Any) -> bool:
    """Return whether two nested settings are equal, comparing tensors by value."""
    if torch.is_tensor(left) or torch.is_tensor(right):
        return torch.equal(torch.as_tensor(left).cpu(), torch.as_tensor(right).cpu())
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_are_equal(v, right[k]) for k, v in left.items())
    if isinstance(left, list | tuple) and type(left) is type(right):
        return len(left) == len(right) and all(map(_are_equal, left, right))
    return bool(left == right)
