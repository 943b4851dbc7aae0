"""Steps the learning rate schedulers, and on a resume brings new ones to the run's current step.

A step-based scheduler follows the number of steps or epochs, and a plateau scheduler follows a
metric. `total` is the run's length in a scheduler's steps.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import math
import re
import warnings
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from raytrainer.errors import ConfigError
from raytrainer.optim.param_groups import ParamGroupsSnapshot
from raytrainer.optim.scheduler_digest import SchedulerDigest, digest_scheduler
from raytrainer.utils import validation
from raytrainer.utils.deferred_scalar import Number, defer_scalar

SetSchedulerCount = Callable[[int], None]  # Takes a scheduler's count. It is built at 0.
PLACEHOLDER_TOTAL = 10**6  # Stands in for an unknown total, to see whether a scheduler needs it.
_PLATEAU_COUNTERS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_COUNT = re.compile(r"\w*(epoch|step|iter|iteration|update|count|counter)s?(num|no|idx)?|batches")
_METRIC = re.compile(r"\w*(metric|loss|losse|score|acc|accuracy|accuracie)s?(val|value)?|error")


class SchedulerContainer:
    """Steps, saves and restores the LR schedulers of one phase (one of a step's optimizer updates).

    On a resume the schedulers are built anew by the user's function, `make`. If the user has not
    edited them since the save, they load their saved state, since they may depend on more than
    their step count. Edited schedulers are instead stepped from the start to the run's step.

    `mode` is "min" or "max" for the monitored metric, and is set on `ReduceLROnPlateau` too.
    `no_total` is the error message for a scheduler that needs `total`, the run's length, while that
    is None.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        make: Callable[[Any, Any], Any] | None,
        total: int | None,
        mode: str,
        no_total: str,
    ) -> None:
        self._no_total = no_total if total is None else ""
        self.schedulers: list[Any] = [
            make and self._make(make, optimizer, total) for optimizer in optimizers
        ]
        for scheduler in self.schedulers:
            if scheduler is not None and not hasattr(scheduler, "step"):
                validation.refuse(
                    "what `scheduler` returned", scheduler, "return a torch scheduler"
                )
        self.plateaus = [
            s for s in self.schedulers if s is not None and _step_argument(s) == "metric"
        ]
        self.is_step_based = [s is not None and s not in self.plateaus for s in self.schedulers]
        self.flipped_plateau_count = [
            _set_plateau_mode(plateau, mode) for plateau in self.plateaus
        ].count(True)
        self._built = copy.deepcopy(list(map(_plain_attributes, self.plateaus)))
        self._step_based = list(compress(self.schedulers, self.is_step_based))
        self._steppers = list(map(make_stepper, self._step_based))
        self._optimizers = list(compress(optimizers, self.is_step_based))
        self._plateau_optimizers = [
            o for o, s in zip(optimizers, self.schedulers, strict=True) if s in self.plateaus
        ]
        self._scheduled = self._rates()
        self._overridden = False  # The user's code has changed a rate that a scheduler set.
        # Rates on a device are compared a step late, when they have been read anyway.
        self._to_compare = self._scheduled, self._scheduled
        plain = all(
            isinstance(s, LRScheduler) and _is_data(s.state_dict()) for s in self._step_based
        )
        self._start: Any = copy.deepcopy([total, self._states()]) if plain else None
        self._built_attributes = copy.deepcopy(
            [] if plain else list(map(_plain_attributes, self._step_based))
        )
        self.built_digests = self._digests()
        self.steps = 0
        self.matches_saved = False  # `fast_forward` found the schedule to be the saved one.
        # The states and the settings before the last step.
        self._before: tuple[list[Any], ParamGroupsSnapshot] | None = None
        # The saved record of the last step, until the next step.
        self._saved_step_record: dict[str, Any] | None = None

    def step(self) -> None:
        """Step the schedulers that are not driven by a metric.

        If a scheduler raises, the learning rates are restored, so that the call can be retried.
        """
        if not self._step_based:
            return
        self._overridden |= _rates_differ(*self._to_compare)
        self._to_compare = self._rates(), self._scheduled
        self._before, self._saved_step_record = None, None
        settings = ParamGroupsSnapshot(self._optimizers)
        states = self._states() if self._start else None
        try:
            self._step_once(self.steps + 1)
        except BaseException:
            settings.restore()
            raise
        self._before = None if states is None else (states, settings)
        self.steps, self._scheduled = self.steps + 1, self._rates()

    def step_plateaus(self, value: float) -> None:
        """Step the metric-driven schedulers, such as `ReduceLROnPlateau`, with `value`.

        If a scheduler raises, all of them are rolled back.
        """
        settings = ParamGroupsSnapshot(self._plateau_optimizers)
        before = [dict(vars(plateau)) for plateau in self.plateaus]
        try:
            for plateau in self.plateaus:
                plateau.step(value)
        except BaseException:
            settings.restore()
            for plateau, attributes in zip(self.plateaus, before, strict=True):
                vars(plateau).update(attributes)
            raise

    def state_dict(self) -> dict[str, Any]:
        """Return the schedulers' states, and hashes that let a resume detect edits to them."""
        return {
            "driven": self.is_step_based,
            "overridden": self._overridden
            or _rates_differ(*self._to_compare)
            or _rates_differ(self._rates(), self._scheduled),
            "plateaus": [
                {
                    k: v
                    for k, v in _plain_attributes(s).items()
                    if built.get(k, ...) != v or k in _PLATEAU_COUNTERS
                }
                for s, built in zip(self.plateaus, self._built, strict=True)
            ],
            "last_move": self._saved_step_record or self._last_step_record(),
            # A script's own values may change as it trains, and a notebook resumes with those.
            "digests": [
                [*built, now.code]
                for built, now in zip(self.built_digests, self._digests(), strict=True)
            ],
            "schedulers": self._states_to_save(),
        }

    def fast_forward(
        self,
        steps: int,
        saved: Mapping[str, Any],
        same_settings: bool,
        set_count: SetSchedulerCount,
    ) -> None:
        """On a resume, bring newly built LR schedulers to their state after `steps` steps.

        `same_settings` says that the user has not edited the optimizers' hyperparameters since the
        save. If so, and the schedulers are unedited too, the schedulers load their states from
        `saved`. Otherwise they are stepped up to `steps`, while `set_count(count)` sets `context()`
        to its past values. Metric-driven schedulers always get their saved counters back.
        """
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects an optimizer step before these.
            if self._step_based and same_settings and self._is_unedited(saved["digests"]):
                self._restore(steps, saved, set_count)
            elif self._step_based:
                set_count(steps)
                if not (same_settings and self._redo_last_step(steps, saved["last_move"])):
                    self._step_through(steps, set_count)
        for plateau, counters in zip(self.plateaus, saved["plateaus"], strict=False):
            # An infinite `best` is "none yet", perhaps in the other direction.
            finite = {k: v for k, v in counters.items() if v not in (math.inf, -math.inf)}
            _set_attributes(plateau, copy.deepcopy(finite))

    def finish_resume(self, saved: Mapping[str, Any]) -> None:
        """Remember the restored learning rates, to detect when user code later overwrites them.

        Call this last in a resume, once the optimizers have their learning rates back. `saved` is
        this object's state dict from the checkpoint, which says whether user code had already
        overwritten a scheduled learning rate.
        """
        self._overridden, self._scheduled = saved["overridden"], self._rates()
        self._to_compare = self._scheduled, self._scheduled

    def _step_once(self, number: int) -> None:
        """Advance each step- or epoch-based scheduler by one step, to the count `number`.

        If a scheduler fails because `total`, the run's length, is None, raise a `ConfigError` that
        says so.
        """
        try:
            for step in self._steppers:
                step(number)
        except TypeError as error:
            if self._no_total and is_none_type_error(error):
                raise ConfigError(f"{self._no_total} It raised: {error}") from error
            raise

    def _make(self, make: Callable[[Any, Any], Any], optimizer: Any, total: int | None) -> Any:
        """Build one scheduler by calling the user's `make(optimizer, total)`.

        If that fails because `total`, the run's length, is None, raise a `ConfigError` that says
        so.
        """
        try:
            return make(optimizer, total)
        except Exception as error:
            if total is None and _builds_with_total(make, optimizer):
                raise ConfigError(self._no_total) from error
            raise

    def _digests(self) -> list[SchedulerDigest]:
        """Return hashes of the settings and code of each scheduler not driven by a metric."""
        return list(map(digest_scheduler, self._step_based, self._optimizers))

    def _is_unedited(self, saved: Sequence[Sequence[str]]) -> bool:
        """Return whether the schedulers' settings and code still match the checkpoint's hashes."""
        return len(saved) == len(self.built_digests) and all(
            digest.attributes == attributes and digest.code in codes
            for digest, (attributes, *codes) in zip(self.built_digests, saved, strict=True)
        )

    def _states_to_save(self) -> list[dict[str, Any]]:
        """Return what a checkpoint stores for each scheduler that is not driven by a metric.

        That is the scheduler's `state_dict`. If any scheduler lacks one that a checkpoint can hold,
        it is instead the attributes, made of numbers and strings, that have changed since the
        scheduler was built.
        """
        if self._start and _is_data(states := self._states()):
            return [{"state": state} for state in states]
        built = self._built_attributes or [{}] * len(self._step_based)
        return [
            {
                "attributes": {
                    k: v
                    for k, v in _plain_attributes(scheduler).items()
                    if as_built.get(k, ...) != v
                }
            }
            for scheduler, as_built in zip(self._step_based, built, strict=True)
        ]

    def _restore(self, steps: int, saved: Mapping[str, Any], set_count: SetSchedulerCount) -> None:
        """Load the LR schedulers' states from `saved`, on a resume with an unedited schedule.

        If the checkpoint has only the schedulers' attributes, and no `state_dict`, the schedulers
        are first stepped `steps` times. Before each of those steps, `set_count(count)` sets
        `context()` to its values at that count.
        """
        if not all("state" in record for record in saved["schedulers"]):
            with contextlib.suppress(Exception):  # What a scheduler read then may be gone.
                self._step_through(steps, set_count)
        for scheduler, entry in zip(
            self._step_based, copy.deepcopy(saved["schedulers"]), strict=True
        ):
            if "state" in entry:
                scheduler.load_state_dict(entry["state"])
            else:
                _set_attributes(scheduler, entry["attributes"])
        self.steps, self.matches_saved = steps, True
        self._before, self._saved_step_record = None, saved["last_move"]

    def _step_through(self, steps: int, set_count: SetSchedulerCount) -> None:
        """Step newly built LR schedulers `steps` times, to catch up with a resumed run.

        A scheduler may read `context()`. So before each step, `set_count(count)` sets the epoch,
        step and history in `context()` to what they were at that count.
        """
        for number in range(1, steps):
            set_count(number)
            self._step_once(number)
        self.steps = max(steps - 1, 0)
        if steps:
            set_count(steps)
            self.step()

    def _redo_last_step(self, steps: int, record: Mapping[str, Any] | None) -> bool:
        """Try to resume the LR schedulers by repeating only their last step before the checkpoint.

        `record` is the checkpoint's record of that step: the schedulers' states and learning rates
        before and after it. Return whether the repeat reproduces that record, and undo the repeat
        if not. A mismatch reveals an edited schedule function, which no `state_dict` shows.
        """
        if record is None or self._start is None or [steps, self._start] != record["from"]:
            return False
        if len(record["rates"]) != len(self._groups()):
            return False
        fresh = ParamGroupsSnapshot(self._optimizers)
        self._load(record["states"])
        for group, rate in zip(self._groups(), record["rates"], strict=False):
            group["lr"] = rate
        self.steps = steps - 1
        self.step()
        self.matches_saved = self._last_step_record() == record
        if self.matches_saved:
            return True
        self._load(self._start[1])
        fresh.restore()
        return False

    def _last_step_record(self) -> dict[str, Any] | None:
        """Return the schedulers' states and learning rates before and after their last step.

        Return None if they are unknown, or if a checkpoint could not store them.
        """
        if self._before is None:
            return None
        states, settings = self._before
        record = {"from": [self.steps, self._start], "states": states, "rates": settings.rates}
        record["to"] = [self._states(), list(map(float, self._scheduled)), settings.changes()]
        return record if _is_data(record) else None

    def _states(self) -> list[Any]:
        """Return the `state_dict` of each scheduler that is not driven by a metric."""
        return [scheduler.state_dict() for scheduler in self._step_based]

    def _load(self, states: Sequence[Any]) -> None:
        """Load a copy of each state into the matching step- or epoch-based scheduler."""
        for scheduler, state in zip(self._step_based, copy.deepcopy(states), strict=True):
            scheduler.load_state_dict(state)

    def _groups(self) -> list[dict[str, Any]]:
        """Return the `param_groups` of the optimizers with a step- or epoch-based scheduler."""
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _rates(self) -> list[Number]:
        """Return the learning rates that step- or epoch-based schedulers control.

        Reading them causes no device synchronization.
        """
        return [defer_scalar(group["lr"]) for group in self._groups()]


def is_none_type_error(error: BaseException | None) -> bool:
    """Return whether an error is a `TypeError` that a None value caused."""
    return isinstance(error, TypeError) and "NoneType" in str(error)


def _builds_with_total(make: Callable[[Any, Any], Any], optimizer: Any) -> bool:
    """Return whether `make` builds a scheduler without error if given a run length, `total`."""
    try:
        make(optimizer, PLACEHOLDER_TOTAL)
    except Exception:
        return False
    return True


def _set_attributes(scheduler: Any, values: Mapping[str, Any]) -> None:
    """Restore a scheduler's attributes by name. A dotted name goes to a scheduler inside it."""
    for path, value in values.items():
        inner, _, name = path.rpartition(".")
        if hasattr(scheduler, inner or "step"):
            vars(getattr(scheduler, inner) if inner else scheduler)[name] = value


def _rates_differ(left: Sequence[Number], right: Sequence[Number]) -> bool:
    """Return whether two lists of learning rates differ."""
    return list(map(float, left)) != list(map(float, right))


def make_stepper(scheduler: Any) -> Callable[[int], None]:
    """Return `step(count)`, which advances a step- or epoch-based scheduler to `count`.

    The count is passed on only if the scheduler's own `step` requires one, as timm's do.
    """
    if _step_argument(scheduler) is None:
        return lambda number: scheduler.step()

    def step(number: int) -> None:
        scheduler.step(number)
        if hasattr(scheduler, "step_update"):  # timm's schedulers use one of the two methods.
            scheduler.step_update(number)

    return step


def _step_argument(scheduler: Any) -> str | None:
    """Return "count" or "metric" for the argument that a scheduler's `step` method requires.

    "count" is a step or epoch number. Return None if `step` requires no argument, and raise
    `ConfigError` if it is unclear what to pass.
    """
    if isinstance(scheduler, ReduceLROnPlateau):
        return "metric"
    given = inspect.signature(scheduler.step).parameters.values()
    needed = [p for p in given if p.default is p.empty and "VAR" not in p.kind.name]
    if not needed:
        return None
    meaning = _classify_argument(needed[0]) if len(needed) == 1 else None
    measures = any(isinstance(inner, ReduceLROnPlateau) for inner in vars(scheduler).values())
    if meaning is None or (measures and meaning == "count"):
        call = f"{type(scheduler).__name__}.step({', '.join(p.name for p in needed)})"
        fix = "use one whose step takes nothing, the epoch or step, or a metric"
        validation.refuse("scheduler", call, fix)
    return meaning


def _classify_argument(argument: inspect.Parameter) -> str | None:
    """Guess whether an argument of a scheduler's `step` is a "count" or a "metric", else None.

    The last recognized word in the argument's name decides: `epoch_loss` is a metric, and
    `val_step` is a count.
    """
    name = re.sub("(?<=[a-z])(?=[A-Z])", "_", argument.name).lower()
    words = re.findall("[a-z]+", re.split("_(?:at|per|of|for|in|since|after)_", name)[0])
    for word in reversed(words):
        if _COUNT.fullmatch(word):
            return "count"
        if _METRIC.fullmatch(word):
            return "metric"
    if argument.annotation in (int, "int") or name in ("t", "n", "i", "it", "idx", "index"):
        return "count"
    return "metric" if any(word.startswith("val") for word in words) else None


def _plain_attributes(scheduler: Any) -> dict[str, Any]:
    """Return the attributes of a scheduler, and of those it wraps, that a checkpoint can hold.

    Those are the attributes made only of Python scalars, strings and basic containers.
    """
    if type(scheduler) is ReduceLROnPlateau:
        return {name: getattr(scheduler, name) for name in _PLATEAU_COUNTERS}
    attributes = getattr(scheduler, "__dict__", {})
    plain = {name: value for name, value in attributes.items() if _is_data(value)}
    for name, inner in attributes.items():
        if isinstance(inner, LRScheduler):
            plain |= {f"{name}.{key}": item for key, item in vars(inner).items() if _is_data(item)}
    return plain


def _set_plateau_mode(plateau: Any, mode: str) -> bool:
    """Set a `ReduceLROnPlateau` to `mode`, "min" or "max", and return whether the mode changed."""
    if not isinstance(plateau, ReduceLROnPlateau) or plateau.mode == mode:
        return False
    plateau.mode = mode
    plateau.best = plateau.mode_worse = math.inf if mode == "min" else -math.inf
    return True


def _is_data(value: Any) -> bool:
    """Return whether a value is made only of Python scalars, strings and basic containers.

    Such a value comes back unchanged when a checkpoint is saved and loaded.
    """
    if type(value) in (dict, Counter):
        return all(map(_is_data, value.items()))
    if type(value) in (list, tuple, deque):
        return all(map(_is_data, value))
    return value is None or type(value) in (bool, int, str) or isinstance(value, float)
