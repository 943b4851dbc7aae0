"""Adapts torchmetrics objects: each rank updates its own copy, and `compute` merges the states.

Besides the states declared with `add_state`, a metric may hold ordinary attributes, such as the
best value so far. Attributes that are "plain" (numbers, strings, tensors, arrays and containers of
them) are saved and rolled back too. A "part" is a metric, or any metric nested inside another.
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

State = dict[str, dict[str, Any]]  # The states of each part, by the part's module name.

_SMALL_ELEMENTS = 4096  # Attributes with more elements are not copied in every step.
# Buffered microbatches are fed to the metric when one of these limits is reached.
_BULK_MICROBATCHES = 64
_BULK_ELEMENTS = 1 << 18
# These metrics only count, and read each sample alone. So one update with many microbatches gives
# the same state as an update for each, at a fraction of the cost.
_BULK_METRICS = {"MulticlassStatScores", "MulticlassConfusionMatrix"}
# torchmetrics 1.9 has `higher_is_better` the wrong way round for these metrics.
_CORRECTED_DIRECTIONS = {
    "DaviesBouldinScore": False,
    "SpectralDistortionIndex": False,
    "WordInfoPreserved": True,
}
# These keys are stored beside a part's states: the plain attributes that it has changed, and the
# states that it declared after it was built.
_ATTRIBUTES, _DECLARED = ".attributes", ".declared"
_LOST = ".lost"  # The names of changed attributes that are not plain.
_COUNTING = ".counting"  # The names of attributes that change again when a batch is fed twice.


class TorchMetricAdapter:
    """Updates this rank's copy of a torchmetrics object, and can roll back to the last `commit`."""

    def __init__(self, name: str, template: Any, device: torch.device) -> None:
        self._name = name
        self._metric = _unsynced_copy(template).to(device)
        self._device = device
        self._initial_attributes = {
            name: _plain_attributes(part) for name, part in _named_parts(self._metric)
        }
        self._initial_digests = {
            name: _opaque_digests(part) for name, part in _named_parts(self._metric)
        }
        self._defaults = {name: dict(part._defaults) for name, part in _named_parts(self._metric)}
        self._is_aggregator = _is_aggregator(self._metric)
        kind = type(template)
        self._allows_bulk = (
            kind.__module__.startswith("torchmetrics.")
            and any(base.__name__ in _BULK_METRICS for base in kind.__mro__)
            and getattr(template, "multidim_average", "global") == "global"
        )
        self._user_parts = [
            (name, part) for name, part in _named_parts(self._metric) if _is_user_defined(part)
        ]
        # Both sets hold (part name, attribute name): the changed attributes that were tested, and
        # those that turned out to accumulate.
        self._tested: set[tuple[str, str]] = set()
        self._counting: set[tuple[str, str]] = set()
        self._buffered: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._num_committed = 0  # How many of the buffered microbatches are committed.
        self._buffered_elements = 0
        # The shapes and dtypes of the microbatches that can be buffered.
        self._bulk_signature: tuple[Any, ...] | None = None
        self._undo: tuple[State, bool] | None = None
        self._was_updated = False
        self._lost: dict[str, set[str]] = {}  # The attributes that the loaded state could not hold.
        self.has_lost_updates = False  # Whether an update with committed microbatches has raised.

    def update(self, preds: Any, targets: Any) -> None:
        """Feed one microbatch to the metric, or buffer it if the metric allows bulk updates."""
        if self._allows_bulk and torch.is_tensor(preds) and torch.is_tensor(targets):
            signature = (preds.shape[1:], preds.dtype, targets.shape[1:], targets.dtype)
            is_small = preds.numel() < _BULK_ELEMENTS // 8
            if signature == self._bulk_signature and is_small and len(preds) == len(targets):
                self._buffered.append((preds.clone(), targets.clone()))
                self._buffered_elements += preds.numel()
                return
            # The first microbatch is fed alone, so that a wrong shape fails in its own step.
            self._bulk_signature = self._bulk_signature or signature
        if self._undo is None:
            self._undo = (self._copy_state(None), self._was_updated)
        self._was_updated = True
        arguments = (preds,) if targets is None or self._is_aggregator else (preds, targets)
        self._metric.update(*arguments)
        self._find_counters(arguments)

    def commit(self) -> None:
        """Make the metric's updates so far permanent, so that `rollback` keeps them.

        If enough microbatches are buffered for a bulk update, they are fed to the metric now.
        """
        self._undo, self._num_committed = None, len(self._buffered)
        if self._num_committed >= _BULK_MICROBATCHES or self._buffered_elements >= _BULK_ELEMENTS:
            self.flush()

    def rollback(self) -> None:
        """Undo the metric's updates since the last `commit`.

        This restores the states declared with `add_state`, and any ordinary attributes that are
        small enough to be copied in every step.
        """
        del self._buffered[self._num_committed :]
        if self._undo is not None:
            state, self._was_updated = self._undo
            initial = {
                name: {
                    _ATTRIBUTES: {
                        key: value
                        for key, value in self._initial_attributes.get(name, {}).items()
                        if key in current
                    }
                }
                for name, part in _named_parts(self._metric)
                for current in [_plain_attributes(part, small=True)]
            }
            _load_state(self._metric, initial, self._device)
            _load_state(self._metric, state, self._device)
            self._undo = None

    def state(self) -> State | None:
        """Return a CPU copy of the metric's state on this rank, or None before any update."""
        self.flush()
        return self._copy_state("cpu") if self._was_updated else None

    def load(self, state: State | None) -> None:
        """Reset the metric, and then load `state` unless it is None."""
        self._metric.reset()
        self._buffered, self._num_committed, self._buffered_elements, self._undo = [], 0, 0, None
        self._was_updated = state is not None
        self._initial_digests = {
            name: _opaque_digests(part) for name, part in _named_parts(self._metric)
        }
        if state is not None:
            _load_state(self._metric, state, self._device)
            self._counting |= {
                (name, key)
                for name, part_state in state.items()
                for key in part_state.get(_COUNTING, ())
            }
            self._lost = {
                name: set(part_state.get(_LOST, ())) for name, part_state in state.items()
            }
        else:
            self._lost = {}

    def compute(self, states: Sequence[State], memory: State) -> tuple[Any, State]:
        """Compute the metric's result from all ranks' `states`, and return `(result, memory)`.

        `memory` holds the attributes that the metric sets in its own `compute` and keeps across
        `reset`, such as the best value so far. It is passed in, and returned updated. Raises
        `ConfigError` if the result depends on an attribute that cannot be merged across ranks.
        """
        metric = self._merged_metric(states)
        before = {name: _plain_attributes(part) for name, part in _named_parts(metric)}
        _load_state(metric, memory, self._device)
        value = copy.deepcopy(metric.compute())
        for name, key in _unmergeable(metric, states):
            if self._depends_on(name, key, states, memory, value):
                raise ConfigError(
                    f"The metric {self._name!r} keeps what it is fed in its attribute {key}, which "
                    "can be neither merged between workers nor restored. Declare it as a state, as "
                    f'in self.add_state("{key}", torch.tensor(0), dist_reduce_fx="sum").'
                )
        changes = {
            name: _changed_attributes(part, before[name], "cpu")
            for name, part in _named_parts(metric)
        }
        metric.reset()  # Any attribute that `reset` clears was only a cache.
        for name, part in _named_parts(metric):
            for key in _changed_attributes(part, changes.get(name, {}), "cpu"):
                changes.get(name, {}).pop(key, None)
        return value, {
            name: {_ATTRIBUTES: attributes} for name, attributes in changes.items() if attributes
        }

    def flush(self) -> None:
        """Feed all buffered microbatches to the metric in one update."""
        buffered, self._buffered = self._buffered, []
        self._num_committed = self._buffered_elements = 0
        if buffered:
            preds, targets = zip(*buffered, strict=True)
            # The flag stays set if the update raises.
            had_lost_updates = self.has_lost_updates
            self._was_updated = self.has_lost_updates = True
            self._metric.update(torch.cat(preds), torch.cat(targets))
            self.has_lost_updates = had_lost_updates

    def _merged_metric(self, states: Sequence[State]) -> Any:
        """Return a new copy of the metric, loaded with the merge of several ranks' `states`."""
        metric = _unsynced_copy(self._metric)
        _load_state(metric, states[0], self._device)
        if len(states) > 1:
            _load_state(metric, _merge_states(metric, states), self._device)
        return metric

    def _depends_on(
        self, name: str, key: str, states: Sequence[State], memory: State, value: Any
    ) -> bool:
        """Return whether the metric's result depends on the attribute `key` of sub-metric `name`.

        The metric is rebuilt from the ranks' `states` and from `memory`, the attributes that its
        earlier `compute` calls set. The result depends on the attribute if, with that attribute
        deleted, `compute` raises or no longer gives `value`.
        """
        metric = self._merged_metric(states)
        _load_state(metric, memory, self._device)
        vars(metric.get_submodule(name)).pop(key, None)
        try:
            without_key = repr([*flatten_result("", metric.compute())])
            return without_key != repr([*flatten_result("", value)])
        except Exception:
            return True

    def _find_counters(self, arguments: tuple[Any, ...]) -> None:
        """Find and remember the metric's attributes that accumulate data without `add_state`.

        Such attributes cannot be merged across ranks. They are found by calling `update` on a copy
        of the metric with the last batch's `arguments` again, and seeing what changes. Comparing
        ranks would miss them: a count of 8 on every rank looks like a constant, such as a number of
        classes.
        """
        for name, part in self._user_parts:
            current = _plain_attributes(part, small=True)
            current = {
                key: value for key, value in current.items() if (name, key) not in self._tested
            }
            initial = self._initial_attributes.get(name, {})
            if changed := [
                k for k, v in current.items() if k not in initial or not _are_equal(initial[k], v)
            ]:
                self._tested.update((name, key) for key in changed)
                metric_copy = copy.deepcopy(self._metric)
                metric_copy.update(*arguments)
                changed_again = _changed_attributes(
                    metric_copy.get_submodule(name), current, None, small=True
                )
                self._counting.update((name, key) for key in changed if key in changed_again)

    def _copy_state(self, device: str | None) -> State:
        """Return a copy of the state of the metric and its sub-metrics.

        With a `device`, the copy is for saving: its tensors move to that device, and it includes
        large attributes. With None, the copy is for a rollback, and its tensors are not moved.
        """
        states = {}
        for name, part in _named_parts(self._metric):
            state = {key: _copy_to(value, device) for key, value in part.metric_state.items()}
            if changed := _changed_attributes(
                part, self._initial_attributes.get(name, {}), device, small=not device
            ):
                state[_ATTRIBUTES] = changed
            if device:
                changed_digests = (
                    _opaque_digests(part).items() - self._initial_digests.get(name, {}).items()
                )
                if lost := {key for key, _ in changed_digests} | self._lost.get(name, set()):
                    state[_LOST] = sorted(lost)
                if counting := [key for owner, key in self._counting if owner == name]:
                    state[_COUNTING] = sorted(counting)
            for key, default in part._defaults.items():
                if self._defaults.get(name, {}).get(key) is not default:
                    reduction_name = getattr(part._reductions[key], "__name__", "")
                    reduce = reduction_name.removeprefix("dim_zero_")
                    state.setdefault(_DECLARED, {})[key] = _copy_to(default, device), reduce
            states[name] = state
        return states


def is_metric(value: Any) -> bool:
    """Return whether a value is a torchmetrics `Metric`, without importing torchmetrics."""
    module = imported_module("torchmetrics")  # If a metric exists, the module is imported.
    return module is not None and isinstance(value, module.Metric)


def higher_is_better(metric: Any) -> bool | None:
    """Return whether higher values of a metric are better, or None if it does not say."""
    owner = next((kind for kind in type(metric).__mro__ if "higher_is_better" in vars(kind)), None)
    if (
        owner
        and owner.__module__.startswith("torchmetrics.")
        and owner.__name__ in _CORRECTED_DIRECTIONS
    ):
        return _CORRECTED_DIRECTIONS[owner.__name__]
    return getattr(metric, "higher_is_better", None)


def expand_collection(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield (name, metric) for each member of `value`, if it is a `MetricCollection`.

    A member is named `name/key`. Any other `value` is yielded as the single pair (name, value).
    Secrets in the names are hidden.
    """
    module = imported_module("torchmetrics")
    if module is not None and isinstance(value, module.MetricCollection):
        for key, metric in value.items():
            yield f"{redact_name(name)}/{redact_name(key)}", metric
    else:
        yield redact_name(name), value


def flatten_result(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield a metric's nested result as (name, float) pairs, such as `("f1/0", 0.9)`.

    Raises `ConfigError` if the result holds anything but numbers.
    """
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if hasattr(value, "tolist"):
        value = value.item() if value.reshape(-1).shape[0] == 1 else value.tolist()
    if isinstance(value, int | float):
        yield name, float(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from flatten_result(f"{name}/{key}", item)
    else:
        raise ConfigError(f"The metric {name} gave a {type(value).__name__}: it must give numbers")


def _copy_to(value: Any, device: torch.device | str | None) -> Any:
    """Return a copy of a metric's state or attribute, with its tensors on `device` if given.

    A list is copied shallowly: its tensors are shared unless they change device.
    """
    if isinstance(value, list):
        if device is None:
            return list(value)
        return [item.to(device) if torch.is_tensor(item) else item for item in value]
    if isinstance(value, dict | set | np.ndarray):
        return copy.deepcopy(value)
    return value.to(device, copy=True) if torch.is_tensor(value) else value


def _plain_attributes(part: Any, *, small: bool = False) -> dict[str, Any]:
    """Return copies of a metric's own attributes that hold numbers, text, arrays or containers.

    States declared with `add_state` are left out. `small` also leaves out attributes that are too
    large to copy in every step.
    """
    limit = _SMALL_ELEMENTS if small else float("inf")
    return {
        name: _copy_to(value, None)
        for name, value in _extra_attributes(part).items()
        if _is_plain(value, limit)
    }


def _changed_attributes(
    part: Any, before: Mapping[str, Any], device: str | None, *, small: bool = False
) -> dict[str, Any]:
    """Return copies of a metric's ordinary attributes that are new or differ from `before`.

    These are the attributes that a checkpoint can hold, apart from the states declared with
    `add_state`. Tensors are copied to `device`, if given. `small` leaves out attributes that are
    too large to copy in every step.
    """
    current = _plain_attributes(part, small=small).items()
    return {
        name: _copy_to(value, device)
        for name, value in current
        if name not in before or not _are_equal(before[name], value)
    }


def _opaque_digests(part: Any) -> dict[str, int]:
    """Return a checksum, by name, of each attribute of a metric that a checkpoint cannot hold.

    A changed checksum shows that the attribute has been updated, and that a save would lose the
    update.
    """
    digests = {}
    for name, value in _extra_attributes(part).items():
        if not (callable(value) or _is_plain(value, float("inf"))):
            with contextlib.suppress(Exception):
                digests[name] = zlib.crc32(pickle.dumps(value))
    return digests


def _set_attribute(part: Any, name: str, value: Any) -> None:
    """Set a metric's attribute, keeping the class of a dict that it replaces.

    Checkpoints store a dict subclass, such as a `defaultdict`, as a plain dict.
    """
    if isinstance(current := vars(part).get(name), dict) and isinstance(value, dict):
        value, items = copy.copy(current), value
        value.clear()
        value.update(items)
    setattr(part, name, value)


def _extra_attributes(part: Any) -> dict[str, Any]:
    """Return a metric's attributes that are neither declared states nor torchmetrics' own."""
    return {
        name: vars(part)[name]
        for name in vars(part).keys() - _base_attribute_names() - part._defaults.keys()
    }


@functools.cache
def _base_attribute_names() -> frozenset[str]:
    """Return the names of the attributes that every torchmetrics metric has."""
    import torchmetrics

    return frozenset(vars(torchmetrics.SumMetric())) & frozenset(vars(torchmetrics.R2Score()))


def _is_plain(value: Any, limit: float) -> bool:
    """Return whether a value has only numbers, text, None, tensors, arrays and containers of them.

    No tensor, array or container may have more than `limit` elements.
    """
    if type(value) in (list, tuple, set) or isinstance(value, dict):
        items = value.items() if isinstance(value, dict) else value
        return len(value) <= limit and all(_is_plain(item, limit) for item in items)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.size <= limit
    if torch.is_tensor(value):
        return value.numel() <= limit
    return value is None or type(value) in (bool, int, float, str)


def _are_equal(left: Any, right: Any) -> bool:
    """Return whether two values, which may nest tensors and arrays, match in type and content."""
    if type(left) is not type(right):
        return False
    if isinstance(left, dict):
        return _are_equal(list(left.items()), list(right.items()))
    if type(left) in (list, tuple):
        return len(left) == len(right) and all(map(_are_equal, left, right))
    if torch.is_tensor(left):
        return torch.equal(left.to(right.device), right)
    return np.array_equal(left, right) if isinstance(left, np.ndarray) else bool(left == right)


def _unmergeable(metric: Any, states: Sequence[State]) -> Iterator[tuple[str, str]]:
    """Yield (sub-metric name, attribute name) for attributes that cannot be merged across ranks.

    These are attributes that were not declared with `add_state`, and that accumulate data, differ
    between ranks or could not be saved.
    """
    for name, part in _named_parts(metric):
        shares = [state.get(name, {}) for state in states]
        keys = {key for share in shares for key in share.get(_LOST, ()) if _is_user_defined(part)}
        if len(shares) > 1:
            first, *others = changed = [share.get(_ATTRIBUTES, {}) for share in shares]
            counting = {key for share in shares for key in share.get(_COUNTING, ())}
            for key in set().union(*changed):
                if key in counting or not all(
                    _are_equal(first.get(key), other.get(key)) for other in others
                ):
                    keys.add(key)
        yield from ((name, key) for key in sorted(keys))


def _is_user_defined(part: Any) -> bool:
    """Return whether a metric's `update` method is defined outside torchmetrics."""
    return not type(part).update.__module__.startswith("torchmetrics.")


def _is_aggregator(metric: Any) -> bool:
    """Return whether a metric's `update` takes one stream of values, as `MeanMetric`'s does.

    Such a metric must not be passed the targets: it would reject them, or use them as weights.
    """
    leaves = (part for _, part in _named_parts(metric) if len(list(_named_parts(part))) == 1)
    return all(type(part).update.__module__ == "torchmetrics.aggregation" for part in leaves)


def _named_parts(metric: Any) -> Iterator[tuple[str, Any]]:
    """Yield a metric and each metric nested in it, with their module names."""
    return ((name, part) for name, part in metric.named_modules() if is_metric(part))


def _unsynced_copy(template: Any) -> Any:
    """Return a reset copy of a metric that never synchronizes with other ranks."""
    metric = copy.deepcopy(template)
    for _, part in _named_parts(metric):
        part.sync_on_compute = part._to_sync = False  # This keeps `compute` free of collectives.
    metric.reset()
    return metric


def _load_state(metric: Any, state: State, device: torch.device) -> None:
    """Load states and attributes into a metric and its sub-metrics, on `device`."""
    for name, part in _named_parts(metric):
        values = dict(state.get(name, {}))
        for key, (default, reduce) in values.pop(_DECLARED, {}).items():
            known = reduce if reduce in ("sum", "mean", "cat", "min", "max") else None
            part.add_state(key, _copy_to(default, device), known or part._reductions.get(key))
        values.pop(_LOST, None)
        values.pop(_COUNTING, None)
        for key, value in (values.pop(_ATTRIBUTES, {}) | values).items():
            _set_attribute(part, key, _copy_to(value, device))
        part._update_count, part._computed = 1, None


def _merge_states(metric: Any, states: Sequence[State]) -> State:
    """Merge the declared states of several ranks, each by its own `dist_reduce_fx`."""
    merged: State = {}
    for name, part in _named_parts(metric):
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
