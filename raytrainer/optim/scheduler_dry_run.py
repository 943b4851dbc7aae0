"""Finds mistakes in an LR scheduler before training, by stepping a copy of the scheduler.

It finds a per-epoch schedule that is stepped after every update, and a scheduler that needs
`total`, the run's length, when that is unknown.
"""

from __future__ import annotations

import contextlib
import copy
import io
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import CyclicLR

from raytrainer.introspection.code_snapshot import CodeSnapshot, collect_user_code
from raytrainer.optim.lr_scheduler import PLACEHOLDER_TOTAL, is_none_type_error, make_stepper
from raytrainer.optim.param_groups import ParamGroupsSnapshot
from raytrainer.utils.pytree import SCALARS
from raytrainer.utils.seeding import preserve_rng_state

_MAX_STEPS = 2000  # A dry run takes at most this many steps.
_FAR_COUNTS = [2**power for power in range(25)]  # The last are beyond any warm-up.
_ASSUMED_EPOCH_STEPS = 10  # The steps that an epoch of unknown length is taken to have.
_NEGLIGIBLE = 0.009  # A fraction of the peak rate. Two cuts by a tenth stay above it.


def epoch_schedule_warning(
    scheduler: Any, optimizer: Any, steps: int | None, epochs: int | None
) -> str | None:
    """Return a warning if a scheduler that is stepped per update seems to count epochs.

    `steps` and `epochs` give the run's length. The result is None if the schedule looks right.
    """
    steps = steps or _ASSUMED_EPOCH_STEPS * (epochs or 0)
    if steps <= (epochs or 1) or isinstance(scheduler, CyclicLR):
        return None
    wanted = min(steps, _MAX_STEPS)
    rates = _dry_run(scheduler, optimizer, wanted)
    if (symptom := _find_symptom(rates, wanted, steps, epochs or 0)) is None:
        return None
    return (
        f"{type(scheduler).__name__} is stepped after every update, and so {symptom}. If it counts "
        'epochs, set Learner(schedule_every="epoch"). If not, size it by the scheduler\'s `total`.'
    )


def _find_symptom(rates: Sequence[float], wanted: int, steps: int, epochs: int) -> str | None:
    """Describe what in a learning rate curve suggests a per-epoch schedule, or return None.

    An example is a decay that ends very early. `rates` has the learning rates of the first `wanted`
    steps, or of fewer steps if the scheduler raised.
    """
    if len(set(rates)) < 2:
        return None
    if len(rates) < wanted:
        ends = abs(len(rates) - epochs) <= 2
        return f"runs out after {len(rates):,} steps" if ends else None
    peak = max(rates)
    useful = 1 + max(
        n for n, rate in enumerate(rates) if rate >= _NEGLIGIBLE * peak or rate == peak
    )
    if 2 * useful <= wanted:
        return f"the learning rate is under 1% of its peak from step {useful + 1:,} on"
    changes = [n for n in range(1, wanted) if rates[n] != rates[n - 1]]
    if rates[-1] < peak and changes[-1] <= min(epochs, wanted // 3):
        return f"the learning rate has done all its decay after {changes[-1]:,} steps"
    fall = next((n for n in changes if rates[n] < rates[n - 1]), wanted)
    rise = next((n for n in changes if n > fall and rates[n] > rates[n - 1]), None)
    if rise is None or rise > epochs + 1 or 2 * rise > wanted:
        return None
    # A restart at each epoch's end is sound. A smooth turn is a cosine that has run past its end.
    restarts_each_epoch = rise * epochs == steps and rates[rise] == rates[0]
    if not restarts_each_epoch and (rise >= epochs or 2 * rise * epochs <= steps):
        return f"the learning rate reaches its low after {rise - 1:,} steps, and rises again"
    return None


def error_without_total(make: Any, scheduler: Any, optimizer: Any) -> Exception | None:
    """Return the error that a scheduler would raise mid-run because the run length is unknown.

    `scheduler` was built by `make(optimizer, total)` with None as `total`, the run's length. Return
    None if a dry run finds no such error, or if the scheduler fails with a `total` too.
    """
    if (error := _first_error(scheduler, optimizer)) is None:
        return None
    settings = ParamGroupsSnapshot([optimizer])
    try:
        return None if _first_error(make(optimizer, PLACEHOLDER_TOTAL), optimizer) else error
    except Exception:
        return None
    finally:
        settings.restore()


def _first_error(scheduler: Any, optimizer: Any) -> Exception | None:
    """Return the `TypeError` that a None value would cause in a scheduler's later steps, if any.

    A copy of the scheduler is stepped at exponentially growing step counts.
    """
    try:
        with _isolated_copy(scheduler, optimizer) as (clone, _, parts):
            advance = make_stepper(clone)
            before = [(vars(part), dict(vars(part))) for part in parts]
            advance(1)
            counters = [
                (attributes, name)
                for attributes, old in before
                for name, value in attributes.items()
                if type(value) is int and type(old.get(name)) is int and value == old[name] + 1
            ]
            for count in _FAR_COUNTS:
                for attributes, name in counters:
                    attributes[name] = count
                for number in range(count + 1, count + 4):
                    advance(number)
    except Exception as error:
        return error if is_none_type_error(error) else None
    return None


def _dry_run(scheduler: Any, optimizer: Any, steps: int) -> list[float]:
    """Step a copy of a scheduler, and return each step's learning rate summed over the groups.

    The list is empty if the scheduler cannot be copied safely.
    """
    rates: list[float] = []
    with contextlib.suppress(Exception), _isolated_copy(scheduler, optimizer) as (clone, groups, _):
        advance = make_stepper(clone)
        for number in range(steps):
            if number:
                advance(number)
            rates.append(sum(float(group["lr"]) for group in groups))
    return rates


@contextlib.contextmanager
def _isolated_copy(scheduler: Any, optimizer: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
    """Yield a copy of a scheduler that can be stepped without affecting the training.

    With the copy come the `param_groups` that it writes to, and a list of every scheduler and
    config object that was copied, nested ones included. Raise if no such copy can be made.
    """
    with contextlib.ExitStack() as undo:
        copier = _SchedulerCopier(optimizer)
        clone, groups = copier.copy(scheduler), copier.copy(optimizer.param_groups)
        # The user's functions are shared with the copy, so what they change is put back.
        roots = {
            str(n): root
            for n, root in enumerate([*copier.shared, *collect_user_code(copier.copied)])
        }
        before, settings = CodeSnapshot(roots, [optimizer]), ParamGroupsSnapshot([optimizer])
        if before.references_training:
            raise RuntimeError("A scheduler that reaches the training cannot be dry-run")
        undo.callback(
            lambda: before.restore(CodeSnapshot(roots, [optimizer]), use_state_dict=False)
        )
        undo.callback(_restore_if_changed, settings, optimizer)
        undo.enter_context(preserve_rng_state(torch.device("cpu")))
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        undo.enter_context(contextlib.redirect_stdout(io.StringIO()))
        yield clone, groups, list(map(copier.copy, copier.copied))


def _restore_if_changed(settings: ParamGroupsSnapshot, optimizer: Any) -> None:
    """Reset `param_groups` to the snapshot `settings` if a scheduler's dry run has changed them."""
    if any(settings.changes()) or settings.rates != ParamGroupsSnapshot([optimizer]).rates:
        settings.restore()


class _SchedulerCopier:
    """Copies an LR scheduler for a dry run, and attaches the copy to a dummy optimizer.

    The dummy has the real optimizer's hyperparameters, but no parameters. Copying raises if the
    scheduler holds an object that a dry run might change, such as a model or a logger.
    """

    def __init__(self, optimizer: Any) -> None:
        self.shared: list[Callable[..., Any]] = []
        self.copied: list[Any] = []
        groups: list[dict[str, Any]] = [
            {
                key: value.clone() if torch.is_tensor(value) else value
                for key, value in group.items()
            }
            | {"params": []}
            for group in optimizer.param_groups
        ]
        stand_in = SimpleNamespace(param_groups=groups, defaults={}, step=lambda: None)
        self._clones = dict(zip(map(id, optimizer.param_groups), groups, strict=True))
        self._clones |= {id(optimizer): stand_in, id(optimizer.param_groups): groups}  # type: ignore[dict-item]

    def copy(self, value: Any) -> Any:
        """Deep-copy a scheduler or one of its attributes, but share the functions in it.

        Raise `RuntimeError` for an object that cannot be copied safely, such as a model.
        """
        kind = type(value)
        if id(value) in self._clones:
            return self._clones[id(value)]
        if kind in SCALARS or isinstance(value, np.generic | range):
            return value
        if kind in (list, tuple, set):
            return kind(map(self.copy, value))
        if kind in (dict, Counter):
            return kind({key: self.copy(item) for key, item in value.items()})
        if kind in (torch.Tensor, np.ndarray):
            return copy.deepcopy(value)
        is_config = is_dataclass(kind) or kind in (SimpleNamespace, Namespace)
        is_part = hasattr(value, "step") and not isinstance(value, torch.optim.Optimizer)
        if (is_config or is_part) and not isinstance(value, nn.Module):
            self._clones[id(value)] = clone = copy.copy(value)
            self.copied.append(value)
            vars(clone).update(self.copy(dict(vars(value))))
            return clone
        if callable(value) and not isinstance(value, nn.Module):
            self.shared.append(value)
            return value
        raise RuntimeError(f"A scheduler that holds a {kind.__name__} cannot be dry-run")
