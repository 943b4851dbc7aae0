"""The optimizers' state of each parameter, which lies with the worker that owns it.

The optimizers, and how saved ones meet the settings in the code.

An optimizer's and a scheduler's settings, as the run's record has them.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from raytrainer.distributed.data_parallel import DataParallel
from raytrainer.distributed.model_layout import ModelLayout
from raytrainer.distributed.strategy import optimized
from raytrainer.errors import ConfigError
from raytrainer.learner import Phase
from raytrainer.model.build import all_read, plain_name
from raytrainer.optim import shardability, state_dict
from raytrainer.optim.lr_scheduler import GoTo, SchedulerContainer
from raytrainer.optim.param_groups import MEMBER_KEYS, ParamGroupTracker, including
from raytrainer.optim.scheduler_digest import SchedulerDigest
from raytrainer.optim.scheduler_dry_run import error_without_total
from raytrainer.optim.state_dict import uncovered
from raytrainer.tracking.event_buffer import EventBuffer
from raytrainer.utils.deferred_scalar import Number, defer_scalar

_GROUPS = 8  # A layer-wise decay has hundreds.
_NO_SETTINGS = ("last_epoch", "verbose")
_NO_TOTAL = (
    "The scheduler needs `total`, which is None, since the number of {unit} in this run is not "
    "known in advance. Set Trainer({setting}=...){or_else}, or use a schedule without `total`."
)


def of_optimizer(name: str, optimizer: Any, groups: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A setting in which the groups differ is a list."""
    found: dict[str, Any] = {name: type(optimizer).__name__}
    for key in groups[0] if groups else ():
        values = [_json_value(group.get(key)) for group in groups]
        if any(value != values[0] for value in values):
            found[f"{name}.{key}"] = str(values[:_GROUPS]) + "..." * (len(values) > _GROUPS)
        elif values[0] is not None:
            found[f"{name}.{key}"] = values[0]
    return found


def of_scheduler(name: str, scheduler: Any) -> dict[str, Any]:
    """Those of its arguments that it keeps under their names, and those bound to its function."""
    if scheduler is None:
        return {}
    arguments = inspect.signature(type(scheduler).__init__).parameters
    given = {key: getattr(scheduler, key, None) for key in arguments if key not in _NO_SETTINGS}
    for function in getattr(scheduler, "lr_lambdas", ())[:1]:
        given |= getattr(function, "keywords", {})
    settings = {f"{name}.{key}": _json_value(value) for key, value in given.items()}
    return {name: type(scheduler).__name__} | {k: v for k, v in settings.items() if v is not None}


def _json_value(value: Any) -> Any:
    """As JSON has it, or `None`."""
    if isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, list | tuple | dict):  # Milestones are a counter's keys.
        items = list(map(_json_value, value))
        return None if None in items else str(tuple(items))
    return None


# Stands in for the saved schedulers of a phase that the code has added since.
_NO_SCHEDULE: Mapping[str, Any] = {
    "driven": [],
    "overridden": False,
    "plateaus": [],
    "digests": [],
    "last_move": None,
}


class SchedulerProgress(NamedTuple):
    """How often a phase's schedulers will step in all, how often they have, and if they are to."""

    total: int | None
    done: int
    owed: bool


class OptimizerContainer:
    """Its state is all but `ParameterStates`. Loading builds the optimizers anew."""

    def __init__(
        self,
        phases: Sequence[Phase],
        sharding: ModelLayout,
        mode: str,
        bearings: Callable[[int], SchedulerProgress],
        outbox: EventBuffer,
        *,
        by_epoch: bool,
        rewound: Callable[[int], AbstractContextManager[GoTo]],
    ) -> None:
        self._phases, self._model, self._mode = phases, sharding.model, mode
        self._sharding, self._rewound = sharding, rewound
        self._no_total = _NO_TOTAL.format(
            unit="epochs" if by_epoch else "steps",
            setting="epochs" if by_epoch else "max_steps",
            or_else=', or max_steps with schedule_every="step"' if by_epoch else "",
        )
        self._digests: dict[
            tuple[int, int | None], list[SchedulerDigest]
        ] = {}  # By phase and total.
        self._bearings, self._note = bearings, outbox.note
        self.optimizers: list[Optimizer] = []
        self.by_phase: list[list[Optimizer]] = []  # Always this very list.
        self.continued: list[int] = []  # Those that are of the class that was saved.
        self.saved: Mapping[str, Any] = {}  # What was loaded, until the parameters' states are.
        self.build()
        if any(each.turned for each in self._schedules):
            self._note(f"ReduceLROnPlateau follows the monitor, and so uses mode={mode!r}")

    @property
    def lr(self) -> Number:
        rate = self.optimizers[0].param_groups[0].get("lr")
        return 0.0 if rate is None else defer_scalar(rate)

    @property
    def names(self) -> dict[int, str]:
        return {id(parameter): name for name, parameter in self._model.named_parameters()}

    @property
    def modal(self) -> list[Any]:
        """Those that hold other weights for evaluating than for training."""
        return [each for each in self.optimizers if _has_modes(each)]

    @property
    def has_plateaus(self) -> bool:
        return any(each.plateaus for each in self._schedules)

    def scheduled(self) -> Iterator[tuple[int, Any, Optimizer]]:
        """Yield each scheduler that goes by a count, between its phase and its optimizer."""
        for phase, schedules in enumerate(self._schedules):
            for number, optimizer in enumerate(self.by_phase[phase]):
                if schedules.driven[number]:
                    yield phase, schedules.each[number], optimizer

    def step_schedulers(self) -> None:
        """After one has raised, those that had stepped do not again."""
        for phase, schedules in enumerate(self._schedules):
            if (bearings := self._bearings(phase)).owed and schedules.steps <= bearings.done:
                schedules.step()

    def step_plateaus(self, value: float) -> None:
        for schedules in self._schedules:
            schedules.step_plateaus(value)

    def described(self) -> dict[str, Any]:
        """The settings that the code gives, for the run's record."""
        found: dict[str, Any] = {}
        coded = iter(self._coded)
        for phase, own, schedules in zip(self._phases, self.by_phase, self._schedules, strict=True):
            for number, (optimizer, scheduler) in enumerate(zip(own, schedules.each, strict=True)):
                prefix, suffix = phase.name and f"{phase.name}.", str(number + 1) if number else ""
                found |= of_optimizer(f"{prefix}optimizer{suffix}", optimizer, next(coded))
                found |= of_scheduler(f"{prefix}scheduler{suffix}", scheduler)
        return found

    def is_separable(self) -> bool:
        return not self.modal and shardability.is_separable(
            self.optimizers, self._make, self._model
        )

    def check_elementwise(self) -> None:
        if not shardability.is_elementwise(self.optimizers, self._make, self._model):
            kinds = " and ".join(type(each).__name__ for each in self.optimizers)
            raise ConfigError(
                f"Under FSDP each worker updates only some rows of a parameter, and {kinds} needs "
                "whole tensors: on rows it makes another update, or keeps state that cannot be "
                'split. Use strategy="zero1", or an optimizer that works element by element.'
            )

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards the weights have their very bits back, which `train` alone would not give."""
        parameters = [parameter.detach() for parameter in optimized(self.modal)]
        raw = [parameter.clone() for parameter in parameters]
        with contextlib.ExitStack() as undo:
            if parameters:
                undo.callback(torch._foreach_copy_, parameters, raw)
            for optimizer in self.modal:
                before = _settings(optimizer), state_dict.scalars(optimizer)
                optimizer.eval()
                same = _same(before, (_settings(optimizer), state_dict.scalars(optimizer)))
                if not (same and all(map(torch.equal, parameters, raw))):  # Else the user had.
                    undo.callback(optimizer.train)
            yield

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Wrap `on_start`, so that it changes no group a second time."""
        with contextlib.ExitStack() as stack:
            for groups in self.groups:
                stack.enter_context(groups.starting())
            yield

    def state_dict(self) -> dict[str, Any]:
        names = self.names
        parts = [
            {path: state_dict.split(layer, names)[1:] for path, layer in uncovered(each).items()}
            for each in self.optimizers
        ]
        return {
            **self._schedules[0].state_dict(),
            "later_phases": [each.state_dict() for each in self._schedules[1:]],
            "kinds": [type(optimizer).__name__ for optimizer in self.optimizers],
            "coded": self._coded,
            "current": self._settings(),
            # Some optimizers keep state under keys of their own, beside the parameters'.
            "loose": [layers[""][0] for layers in parts],
            "parts": parts,
            "scalars": [
                {k: v for k, v in state_dict.scalars(each).items() if built.get(k, ...) != v}
                for each, built in zip(self.optimizers, self._scalars, strict=True)
            ],
            "groups": [each.state_dict(names) for each in self.groups],
            "dtypes": {
                name: str(parameter.dtype)
                for name, parameter in self._model.named_parameters()
                if parameter.dtype is not torch.float32
            },
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.build()
        records = [saved, *saved["later_phases"], *[_NO_SCHEDULE] * len(self._phases)]
        pairs, same = (
            list(zip(self._schedules, records, strict=False)),
            _same(self._coded, saved["coded"]),
        )
        for phase, (schedules, record) in enumerate(pairs):
            with self._rewound(phase) as go_to:
                schedules.move_to(self._bearings(phase).done, record, same, go_to)
        self.continued, self.saved = [], saved
        rates = [(each["overridden"], driven) for each in records for driven in each["driven"]]
        for number, optimizer in enumerate(self.optimizers):
            kind = type(optimizer).__name__
            continues = saved["kinds"][number : number + 1] == [kind]
            if not continues:
                self._note(f"The optimizer is now {kind}, and starts without state")
            if number >= len(saved["kinds"]):
                continue
            groups, settings = saved["groups"][number], saved["current"][number]
            if continues:
                self.continued.append(number)
                state_dict.set_scalars(optimizer, saved["scalars"][number])
                current = dict(zip(groups["origins"], settings, strict=False))
                for change in self._load_settings(number, saved, current, *rates[number]):
                    self._note(change)
            else:
                settings = _rates_for(self._coded[number], saved["coded"][number], settings)
            self.groups[number].restore(groups, settings)
        for schedules, record in pairs:
            schedules.resumed(record)

    def _make(self) -> list[Any]:
        return [optimizer for phase in self._phases for optimizer in self._make_for(phase)]

    def _make_for(self, phase: Phase) -> list[Any]:
        built = phase.optimizer(self._model)
        made = list(built) if isinstance(built, list | tuple) and built else [built]
        for optimizer in made:
            state_dict.check_optimizer(optimizer)
            if _has_modes(optimizer):
                optimizer.train()
        return made

    def build(self) -> None:
        """Anew, on the model as it is now. If that is split, all workers call this."""
        self.optimizers.clear()
        self.by_phase.clear()
        with self._sharding.lent():
            self.by_phase += map(self._make_for, self._phases)
        self.optimizers += [optimizer for own in self.by_phase for optimizer in own]
        self._sharding.sync_shards()
        for layer in (
            layer for each in self.optimizers for layer in state_dict.layers(each).values()
        ):
            held = getattr(layer, "state", {})  # Some make their state up front.
            for parameter in list(filter(self._sharding.splits, held)):
                held[parameter] = self._sharding.cut(parameter, held[parameter])
        if not self.names.keys() >= set(map(id, optimized(self.optimizers))):
            raise ConfigError(
                "The optimizer holds a tensor that is not a parameter of the model, and so would "
                "not be saved. Build it from the model it is given, and register every trained "
                "tensor in that model."
            )
        self._coded = self._settings()
        self.groups = [ParamGroupTracker(each, self._model) for each in self.optimizers]
        self._scalars = list(map(state_dict.scalars, self.optimizers))
        self._schedules = list(map(self._make_schedules, range(len(self._phases))))

    def _make_schedules(self, phase: int) -> SchedulerContainer:
        make, own = self._phases[phase].scheduler, self.by_phase[phase]
        total = self._bearings(phase).total
        with self._rewound(phase) as go_to:
            go_to(0)
            schedules = SchedulerContainer(own, make, total, self._mode, self._no_total)
            if total is None and (phase, total) not in self._digests:
                for pair in compress(zip(schedules.each, own, strict=True), schedules.driven):
                    if error := error_without_total(make, *pair):
                        raise ConfigError(self._no_total) from error
        # The first ones stay, so that a rank that has trained decides as a new one does.
        schedules.as_built = self._digests.setdefault((phase, total), schedules.as_built)
        return schedules

    def _load_settings(
        self,
        number: int,
        saved: Mapping[str, Any],
        by_origin: Mapping[int | None, Any],
        overridden: bool,
        was_driven: bool,
    ) -> list[str]:
        """Set the groups that the code builds. `by_origin` has their saved settings, by index."""
        schedules, place = [(each, n) for each in self._schedules for n in range(len(each.each))][
            number
        ]
        driven, plateau = schedules.driven[place], schedules.each[place] in schedules.plateaus
        changes = []
        groups = self.optimizers[number].param_groups
        built = zip(groups, self._coded[number], saved["coded"][number], strict=False)
        for index, (group, coded, was) in enumerate(built):
            current = by_origin.get(index, {})
            for key in coded.keys() & was.keys() & current.keys():
                if not _same(coded[key], was[key]):
                    changes.append(f"The optimizer's {key} changes from {was[key]} to {coded[key]}")
                    if key == "lr" and plateau and was[key]:
                        group[key] = coded[key] * current[key] / was[key]  # It keeps its cuts.
                elif key == "lr":
                    if overridden or schedules.jumped or not (driven or was_driven):
                        group[key] = _beside(current[key], coded[key])
                elif schedules.jumped or _same(group[key], coded[key]):
                    group[key] = current[key]  # Else a changed schedule has just set it.
            # What the optimizer itself has put in the group while it ran.
            group.update({k: v for k, v in current.items() if k not in group and k != "initial_lr"})
        return sorted(set(changes))

    def _settings(self) -> list[list[dict[str, Any]]]:
        return list(map(_settings, self.optimizers))


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    return [
        {k: copy.deepcopy(v) for k, v in group.items() if k not in MEMBER_KEYS and _plain(v)}
        for group in optimizer.param_groups
    ]


def _beside(value: Any, other: Any) -> Any:
    """A copy, on the other's device."""
    both = torch.is_tensor(value) and torch.is_tensor(other)
    return value.to(other.device, copy=True) if both else value


def _rates_for(
    coded: Sequence[Mapping[str, Any]],
    was: Sequence[Mapping[str, Any]],
    settings: Sequence[Mapping[str, Any]],
) -> list[dict[str, Any]]:
    """For an optimizer of another class, keep only each group's rate relative to the first's."""
    new, old = coded[0].get("lr"), was[0].get("lr")
    return [
        {"lr": each["lr"] * (new / old)} if new and old and each.get("lr") is not None else {}
        for each in settings
    ]


def _has_modes(optimizer: Any) -> bool:
    modes = (getattr(optimizer, name, None) for name in ("train", "eval"))
    return all(map(callable, modes)) and not isinstance(optimizer, nn.Module)


def _plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_plain, value))
    if type(value) is dict:
        return all(isinstance(key, str | int) and _plain(item) for key, item in value.items())
    numbers = int | float | np.integer | np.floating | torch.Tensor
    return value is None or isinstance(value, numbers | str)


def _same(left: Any, right: Any) -> bool:
    if torch.is_tensor(left) or torch.is_tensor(right):
        return torch.equal(torch.as_tensor(left).cpu(), torch.as_tensor(right).cpu())
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_same(v, right[k]) for k, v in left.items())
    if isinstance(left, list | tuple) and type(left) is type(right):
        return len(left) == len(right) and all(map(_same, left, right))
    return bool(left == right)


class ParameterStates:
    """By the optimizer's number and the name, before which a wrapped optimizer's path stands."""

    def __init__(self, optimization: OptimizerContainer, parallel: DataParallel) -> None:
        self._optimization, self._parallel = optimization, parallel

    def disown(self) -> None:
        """Drop the state that an optimizer made up front for other workers' parameters."""
        for optimizer in self._optimization.optimizers:
            others = [p for p in optimized([optimizer]) if not self._parallel.owns(p)]
            for layer in state_dict.layers(optimizer).values():
                for parameter in others:
                    getattr(layer, "state", {}).pop(parameter, None)

    def state_dict(self) -> dict[tuple[int, str], Any]:
        with contextlib.ExitStack() as stack:
            for optimizer in self._optimization.optimizers:
                held, names = getattr(optimizer, "state", {}), self._optimization.names
                stack.enter_context(including(optimizer, [p for p in held if id(p) in names]))
            return self._states()

    def load_state_dict(self, states: Mapping[tuple[int, str], Any]) -> None:
        self.disown()
        optimization = self._optimization
        states = {(number, plain_name(name)): state for (number, name), state in states.items()}
        named = list(self._parallel.sharding.model.named_parameters())
        with contextlib.ExitStack() as stack:
            # Else a parameter that is in no group is one that the code has dropped.
            for number in (n for n in optimization.continued if optimization.groups[n].is_edited):
                saved = [each for name, each in named if (number, plain_name(name)) in states]
                stack.enter_context(including(optimization.optimizers[number], saved))
            self._load(states)

    def _states(self) -> dict[tuple[int, str], Any]:
        found: dict[tuple[int, str], Any] = {}
        names = self._optimization.names
        for number, optimizer in enumerate(self._optimization.optimizers):
            for path, layer in state_dict.uncovered(optimizer).items():
                own = {names.get(id(p)): p for p in optimized([layer]) if self._parallel.saves(p)}
                states = state_dict.split(layer, names)[0].items() if own else ()
                found |= {
                    (number, path + name): self._parallel.sharding.marked(own[name], state)
                    for name, state in states
                    if name in own
                }
        return found

    def _load(self, states: Mapping[tuple[int, str], Any]) -> None:
        optimization, names = self._optimization, self._optimization.names
        saved, optimization.saved = optimization.saved, {}
        dtypes = {plain_name(name): dtype for name, dtype in saved["dtypes"].items()}
        for number in optimization.continued:
            parts = saved["parts"][number]
            for path, layer in state_dict.uncovered(optimization.optimizers[number]).items():
                own, same_type = {}, set()
                for parameter in filter(self._parallel.owns, optimized([layer])):
                    name = names.get(id(parameter), "")
                    if (key := (number, plain_name(path + name))) in states:
                        own[name] = all_read(self._parallel.sharding.cut(parameter, states[key]))
                    if dtypes.get(plain_name(name), "torch.float32") == str(parameter.dtype):
                        same_type.add(name)
                loose, beside = parts.get(path, ({}, {}))
                state_dict.load(layer, names, own, loose, beside, same_type)
