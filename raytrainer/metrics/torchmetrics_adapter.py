"""torchmetrics objects: fed on each worker, merged once, computed once.

What a metric holds beside its declared states, such as the best value so far.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import pickle
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from raytrainer.errors import ConfigError
from raytrainer.redaction import redact_name
from raytrainer.utils.machine import imported_module

_SMALL = 4096
State = dict[str, dict[str, Any]]  # For the metric and each one nested in it: its states.
_BULK_PIECES = 64
_BULK_ELEMENTS = 1 << 18
# These only count, and read each sample alone. So one update with many pieces gives the same
# state as an update for each, at a fraction of the cost.
_COUNTERS = {"MulticlassStatScores", "MulticlassConfusionMatrix"}
# torchmetrics 1.9 has these the wrong way round.
_DIRECTIONS = {
    "DaviesBouldinScore": False,
    "SpectralDistortionIndex": False,
    "WordInfoPreserved": True,
}
# Beside a metric's states: what else it has changed, and states that it has declared as it ran.
_ATTRIBUTES, _DECLARED = ".attributes", ".declared"
_LOST = ".lost"  # The names of changed attributes that are not plain.
_COUNTING = ".counting"  # And of those that change again when the same batch is fed twice.


def moved(value: Any, device: torch.device | str | None) -> Any:
    if isinstance(value, list):
        if device is None:
            return list(value)
        return [item.to(device) if torch.is_tensor(item) else item for item in value]
    if isinstance(value, dict | set | np.ndarray):
        return copy.deepcopy(value)
    return value.to(device, copy=True) if torch.is_tensor(value) else value


def attributes_of(part: Any, *, small: bool = False) -> dict[str, Any]:
    """Copies of its plain ones. Only the `small` ones are worth a copy in each step."""
    limit = _SMALL if small else float("inf")
    return {name: moved(each, None) for name, each in _own(part).items() if _is_plain(each, limit)}


def changed_since(
    part: Any, before: Mapping[str, Any], device: str | None, *, small: bool = False
) -> dict[str, Any]:
    now = attributes_of(part, small=small).items()
    return {k: moved(v, device) for k, v in now if k not in before or not same(before[k], v)}


def others_of(part: Any) -> dict[str, int]:
    """Digests of the attributes that are not plain, and so can be neither sent nor saved."""
    found = {}
    for name, value in _own(part).items():
        if not (callable(value) or _is_plain(value, float("inf"))):
            with contextlib.suppress(Exception):
                found[name] = zlib.crc32(pickle.dumps(value))
    return found


def put(part: Any, name: str, value: Any) -> None:
    """A dict stays of its own class, which a checkpoint does not keep."""
    if isinstance(current := vars(part).get(name), dict) and isinstance(value, dict):
        value, items = copy.copy(current), value
        value.clear()
        value.update(items)
    setattr(part, name, value)


def _own(part: Any) -> dict[str, Any]:
    """Those that are neither states nor torchmetrics' own."""
    return {name: vars(part)[name] for name in vars(part).keys() - _usual() - part._defaults.keys()}


@functools.cache
def _usual() -> frozenset[str]:
    import torchmetrics

    return frozenset(vars(torchmetrics.SumMetric())) & frozenset(vars(torchmetrics.R2Score()))


def _is_plain(value: Any, limit: float) -> bool:
    if type(value) in (list, tuple, set) or isinstance(value, dict):
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= limit and all(_is_plain(item, limit) for item in items)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.size <= limit
    if torch.is_tensor(value):
        return value.numel() <= limit
    return value is None or type(value) in (bool, int, float, str)


def same(left: Any, right: Any) -> bool:
    """Whether two plain values are equal."""
    if type(left) is not type(right):
        return False
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if type(left) in (list, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    if torch.is_tensor(left):
        return torch.equal(left.to(right.device), right)
    return np.array_equal(left, right) if isinstance(left, np.ndarray) else bool(left == right)


def is_metric(value: Any) -> bool:
    module = imported_module("torchmetrics")  # Whoever has a metric has imported it.
    return module is not None and isinstance(value, module.Metric)


def higher_is_better(metric: Any) -> bool | None:
    owner = next((kind for kind in type(metric).__mro__ if "higher_is_better" in vars(kind)), None)
    if owner and owner.__module__.startswith("torchmetrics.") and owner.__name__ in _DIRECTIONS:
        return _DIRECTIONS[owner.__name__]
    return getattr(metric, "higher_is_better", None)


def members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A collection's metrics under their own names; anything else as it is."""
    module = imported_module("torchmetrics")
    if module is not None and isinstance(value, module.MetricCollection):
        for key, metric in value.items():
            yield f"{redact_name(name)}/{redact_name(key)}", metric
    else:
        yield redact_name(name), value


def flatten(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A metric's result as named numbers."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if hasattr(value, "tolist"):
        value = value.item() if value.reshape(-1).shape[0] == 1 else value.tolist()
    if isinstance(value, int | float):
        yield name, float(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten(f"{name}/{key}", item)
    else:
        raise ConfigError(f"The metric {name} gave a {type(value).__name__}: it must give numbers")


class TorchMetricAdapter:
    """One worker's share of a metric. Updates since `commit` can be taken back."""

    def __init__(self, name: str, template: Any, device: torch.device) -> None:
        self._name = name
        self._metric = _private_copy(template).to(device)
        self._device = device
        self._built = {name: attributes_of(part) for name, part in _parts(self._metric)}
        self._others = {name: others_of(part) for name, part in _parts(self._metric)}
        self._defaults = {name: dict(part._defaults) for name, part in _parts(self._metric)}
        self._aggregates = _aggregates(self._metric)
        kind = type(template)
        self._bulk = (
            kind.__module__.startswith("torchmetrics.")
            and any(base.__name__ in _COUNTERS for base in kind.__mro__)
            and getattr(template, "multidim_average", "global") == "global"
        )
        self._own_parts = [(name, part) for name, part in _parts(self._metric) if _is_users(part)]
        self._tried: set[tuple[str, str]] = set()  # Changed attributes, each after its part's name.
        self._counting: set[tuple[str, str]] = set()
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._committed = 0
        self._elements = 0
        self._form: tuple[Any, ...] | None = None
        self._undo: tuple[State, bool] | None = None
        self._fed = False
        self._lost: dict[str, set[str]] = {}  # Before the state was loaded.
        self.lossy = False

    def update(self, preds: Any, targets: Any) -> None:
        if self._bulk and torch.is_tensor(preds) and torch.is_tensor(targets):
            form = (preds.shape[1:], preds.dtype, targets.shape[1:], targets.dtype)
            small = preds.numel() < _BULK_ELEMENTS // 8
            if form == self._form and small and len(preds) == len(targets):
                self._waiting.append((preds.clone(), targets.clone()))
                self._elements += preds.numel()
                return
            # The first piece goes in alone, so that a wrong shape fails in the step it is from.
            self._form = self._form or form
        if self._undo is None:
            self._undo = (self._read(None), self._fed)
        self._fed = True
        arguments = (preds,) if targets is None or self._aggregates else (preds, targets)
        self._metric.update(*arguments)
        self._find_counters(arguments)

    def commit(self) -> None:
        self._undo, self._committed = None, len(self._waiting)
        if self._committed >= _BULK_PIECES or self._elements >= _BULK_ELEMENTS:
            self.feed_waiting()

    def rollback(self) -> None:
        del self._waiting[self._committed :]
        if self._undo is not None:
            state, self._fed = self._undo
            built = {
                name: {
                    _ATTRIBUTES: {k: v for k, v in self._built.get(name, {}).items() if k in now}
                }
                for name, part in _parts(self._metric)
                for now in [attributes_of(part, small=True)]
            }
            _write(self._metric, built, self._device)
            _write(self._metric, state, self._device)
            self._undo = None

    def state(self) -> State | None:
        """`None` if this worker has seen nothing."""
        self.feed_waiting()
        return self._read("cpu") if self._fed else None

    def load(self, state: State | None) -> None:
        self._metric.reset()
        self._waiting, self._committed, self._elements, self._undo = [], 0, 0, None
        self._fed = state is not None
        self._others = {name: others_of(part) for name, part in _parts(self._metric)}
        if state is not None:
            _write(self._metric, state, self._device)
            self._counting |= {(n, k) for n, own in state.items() for k in own.get(_COUNTING, ())}
            self._lost = {n: set(own.get(_LOST, ())) for n, own in state.items()}
        else:
            self._lost = {}

    def compute(self, states: Sequence[State], memory: State) -> tuple[Any, State]:
        """The result over all `states`, each merged by its own reduction; and the new `memory`."""
        metric = self._merged(states)
        before = {name: attributes_of(part) for name, part in _parts(metric)}
        _write(metric, memory, self._device)
        value = copy.deepcopy(metric.compute())
        for name, key in _unmergeable(metric, states):
            if self._depends_on(name, key, states, memory, value):
                raise ConfigError(
                    f"The metric {self._name!r} keeps what it is fed in its attribute {key}, which "
                    "can be neither merged between workers nor restored. Declare it as a state, as "
                    f'in self.add_state("{key}", torch.tensor(0), dist_reduce_fx="sum").'
                )
        changes = {name: changed_since(part, before[name], "cpu") for name, part in _parts(metric)}
        metric.reset()  # What it clears was a cache.
        for name, part in _parts(metric):
            for key in changed_since(part, changes.get(name, {}), "cpu"):
                changes.get(name, {}).pop(key, None)
        return value, {name: {_ATTRIBUTES: each} for name, each in changes.items() if each}

    def feed_waiting(self) -> None:
        waiting, self._waiting, self._committed, self._elements = self._waiting, [], 0, 0
        if waiting:
            preds, targets = zip(*waiting, strict=True)
            lossy, self._fed, self.lossy = self.lossy, True, True
            self._metric.update(torch.cat(preds), torch.cat(targets))
            self.lossy = lossy

    def _merged(self, states: Sequence[State]) -> Any:
        metric = _private_copy(self._metric)
        _write(metric, states[0], self._device)
        if len(states) > 1:
            _write(metric, _merge(metric, states), self._device)
        return metric

    def _depends_on(
        self, name: str, key: str, states: Sequence[State], memory: State, value: Any
    ) -> bool:
        """Whether `compute` fails without this attribute, or gives another value."""
        metric = self._merged(states)
        _write(metric, memory, self._device)
        vars(metric.get_submodule(name)).pop(key, None)
        try:
            return repr([*flatten("", metric.compute())]) != repr([*flatten("", value)])
        except Exception:
            return True

    def _find_counters(self, arguments: tuple[Any, ...]) -> None:
        """When an attribute first changes, feed a copy the batch again to see if it accumulates.

        Equal values on all ranks do not tell a count of 8 from a number of classes.
        """
        for name, part in self._own_parts:
            now = attributes_of(part, small=True)
            now = {key: value for key, value in now.items() if (name, key) not in self._tried}
            built = self._built.get(name, {})
            if new := [k for k, v in now.items() if k not in built or not same(built[k], v)]:
                self._tried.update((name, key) for key in new)
                twin = copy.deepcopy(self._metric)
                twin.update(*arguments)
                again = changed_since(twin.get_submodule(name), now, None, small=True)
                self._counting.update((name, key) for key in new if key in again)

    def _read(self, device: str | None) -> State:
        found = {}
        for name, part in _parts(self._metric):
            state = {key: moved(value, device) for key, value in part.metric_state.items()}
            if changed := changed_since(part, self._built.get(name, {}), device, small=not device):
                state[_ATTRIBUTES] = changed
            if device:
                others = others_of(part).items() - self._others.get(name, {}).items()
                if lost := {key for key, _ in others} | self._lost.get(name, set()):
                    state[_LOST] = sorted(lost)
                if counting := [key for owner, key in self._counting if owner == name]:
                    state[_COUNTING] = sorted(counting)
            for key, default in part._defaults.items():
                if self._defaults.get(name, {}).get(key) is not default:
                    reduce = getattr(part._reductions[key], "__name__", "").removeprefix(
                        "dim_zero_"
                    )
                    state.setdefault(_DECLARED, {})[key] = moved(default, device), reduce
            found[name] = state
        return found


def _unmergeable(metric: Any, states: Sequence[State]) -> Iterator[tuple[str, str]]:
    """Yield the attributes that are no states, and that no one share has the whole of."""
    for name, part in _parts(metric):
        shares = [state.get(name, {}) for state in states]
        found = {key for each in shares for key in each.get(_LOST, ()) if _is_users(part)}
        if len(shares) > 1:
            first, *others = changed = [each.get(_ATTRIBUTES, {}) for each in shares]
            counting = {key for each in shares for key in each.get(_COUNTING, ())}
            for key in set().union(*changed):
                if key in counting or not all(same(first.get(key), o.get(key)) for o in others):
                    found.add(key)
        yield from ((name, key) for key in sorted(found))


def _is_users(part: Any) -> bool:
    return not type(part).update.__module__.startswith("torchmetrics.")


def _aggregates(metric: Any) -> bool:
    """Whether it sums up one value, and would take the targets for weights or not at all."""
    leaves = (part for _, part in _parts(metric) if len(list(_parts(part))) == 1)
    return all(type(part).update.__module__ == "torchmetrics.aggregation" for part in leaves)


def _parts(metric: Any) -> Iterator[tuple[str, Any]]:
    return ((name, part) for name, part in metric.named_modules() if is_metric(part))


def _private_copy(template: Any) -> Any:
    metric = copy.deepcopy(template)
    for _, part in _parts(metric):
        part.sync_on_compute = part._to_sync = False  # Else `compute` is a collective.
    metric.reset()
    return metric


def _write(metric: Any, state: State, device: torch.device) -> None:
    for name, part in _parts(metric):
        values = dict(state.get(name, {}))
        for key, (default, reduce) in values.pop(_DECLARED, {}).items():
            known = reduce if reduce in ("sum", "mean", "cat", "min", "max") else None
            part.add_state(key, moved(default, device), known or part._reductions.get(key))
        values.pop(_LOST, None)
        values.pop(_COUNTING, None)
        for key, value in (values.pop(_ATTRIBUTES, {}) | values).items():
            put(part, key, moved(value, device))
        part._update_count, part._computed = 1, None


def _merge(metric: Any, states: Sequence[State]) -> State:
    merged: State = {}
    for name, part in _parts(metric):
        merged[name] = {}
        for key, reduce in part._reductions.items():
            values = [state[name][key] for state in states]
            if isinstance(values[0], list):
                merged[name][key] = [item for value in values for item in value]
            elif getattr(reduce, "__name__", "") == "dim_zero_cat":
                merged[name][key] = reduce(values)
            else:
                stacked = torch.stack(values)
                merged[name][key] = stacked if reduce is None else reduce(stacked)
    return merged
