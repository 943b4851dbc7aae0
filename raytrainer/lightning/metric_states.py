"""Merges the states of a module's torchmetrics objects over microbatches and workers.

Between calls the objects are empty. A step thus leaves in them only what its microbatch adds, which
is sent to all workers. The merged states are put into the objects for the length of a hook.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.wrappers import Running

from raytrainer.lightning.attributes import Holder, describe, walk
from raytrainer.lightning.scalar_updates import State, WatchedUpdate, state_numbers, whole_state
from raytrainer.lightning.support import unsupported
from raytrainer.state.collection import Collected

States = dict[str, State]  # By the metric's name, for the metrics that have been updated.

_PAIRWISE = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}


class MetricStates:
    """Keeps the states that a module's metrics would have in one process.

    Attributes:
        metrics: The metric objects, by the name under which the module's code finds them.
        states: The merged states.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.metrics: dict[str, Any] = {}
        self.states: States = {}
        self._has_states = False  # `states` has been taken from the metrics, or loaded.
        self._warned: set[str] = set()
        self.find_metrics()

    def find_metrics(self) -> None:
        """List the metrics among the module's submodules, and in its plain dicts and lists."""
        roots: list[tuple[str, nn.Module]] = [("self", self._module)]
        for item in walk(self._module, every_module=True):
            if not isinstance(item, Holder) and isinstance(item.value, Metric | MetricCollection):
                roots.append((describe(item.path), item.value))
        seen: set[nn.Module] = set()
        found = [pair for name, root in roots for pair in root.named_modules(seen, name)]
        self.metrics = {name: part for name, part in found if isinstance(part, Metric)}
        for name, part in found:
            if isinstance(part, Running):
                raise unsupported(self._module, f" has a Running metric, {name}", "Remove it.")
            if isinstance(part, MetricCollection) and part._enable_compute_groups:
                # A group's members share their states, which could then not be taken one by one.
                part._enable_compute_groups = part._groups_checked = False
                part._init_compute_groups()
        if self._has_states:
            self._watch_updates()

    def _watch_updates(self) -> None:
        """Have each metric note its updates with scalars. A copy of a metric does not."""
        for metric in self.metrics.values():
            if not isinstance(metric.update, WatchedUpdate):
                metric.update = WatchedUpdate(metric.update)

    def take_over(self) -> None:
        """Empty the metrics before the first call. What they held counts, unless a run resumes."""
        self._watch_updates()
        states = self._take()
        if not self._has_states:
            self.states, self._has_states = states, True

    def hand_back(self) -> None:
        """Leave the merged states in the metrics, for the script to compute after a call."""
        for metric in self.metrics.values():
            if isinstance(metric.update, WatchedUpdate):
                metric.update = metric.update.update
        if self._has_states:
            self._take()
            with self._loaded(self.states, within="self"):
                self._has_states = False

    def name_of(self, metric: Metric) -> str:
        """Return the name of one of the module's metrics."""
        return next(name for name, known in self.metrics.items() if known is metric)

    def renew(self) -> None:
        """Give the metrics new states for a trial step, after which the old ones are put back."""
        for metric in self.metrics.values():
            Metric.reset(metric)

    def take_step(self, *, trains: bool) -> tuple[States, dict[str, torch.Tensor]]:
        """Empty the metrics after a step, and return their states and the numbers to collect."""
        values: dict[str, Any] = {}
        computed, given_scalars = [], []
        for name, metric in self.metrics.items():
            if getattr(metric.update, "had_scalars", False):
                metric.update.had_scalars = False
                given_scalars += [name] * trains
            if metric.update_count == 1 and _is_scalar(metric._forward_cache):
                values[name] = metric._forward_cache
            computed += [name] * (metric._computed is not None)
        states = self._take()
        if computed:
            advice = "Log the metric object, or compute it in the hook that ends the epoch."
            raise unsupported(self._module, f" calls {computed[0]}.compute() in a step", advice)
        for name in given_scalars:
            values |= state_numbers(name, states.get(name, {}))
        return states, values

    def merge(self, batch: Collected) -> States:
        """Return the states that the metrics would have after one step on a whole batch."""
        parts = [part.value["metrics"] for part in batch.parts]
        merged: States = {}
        for name, state in parts[0].items() if len(parts) > 1 else ():
            whole, is_inexact = whole_state(name, state, batch)
            if whole:
                merged[name] = whole
            if is_inexact and name not in self._warned:
                self._warned.add(name)
                logging.getLogger("raytrainer").warning(
                    f"training_step updates {name} with a number that is no mean, sum or extreme "
                    "over samples. It gets the values of the parts of each batch instead."
                )
        joined = set(merged)
        for part in parts:
            self._add(merged, {name: state for name, state in part.items() if name not in joined})
        return merged

    def add(self, states: States) -> None:
        """Add a batch's states to the merged ones."""
        self._add(self.states, states)

    def compute(self, name: str, states: States) -> Any:
        """Return what a metric computes from `states`."""
        with self._loaded(states, within=name):
            try:
                return self.metrics[name].compute()
            finally:
                self._take()

    def reset(self, name: str) -> None:
        """Reset a metric, as Lightning does after an epoch in which it was logged."""
        self.metrics[name].reset()
        self.states = {key: state for key, state in self.states.items() if not _is_in(key, name)}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the metrics their merged states for a block, which may update or reset them."""
        with self._loaded(self.states, within="self"):
            try:
                yield
            finally:
                self.states = self._take()

    def _add(self, total: States, part: States) -> None:
        """Add the states of `part` to `total`, reducing at once what can be."""
        for name, state in part.items():
            if (metric := self.metrics.get(name)) is None:  # The code has changed since a save.
                continue
            sums = total.setdefault(name, {})
            for key, values in state.items():
                reduction = getattr(metric._reductions[key], "__name__", "")
                default, known = metric._defaults[key], sums.setdefault(key, [])
                if known and torch.is_tensor(default) and reduction in _PAIRWISE:
                    (value,) = values
                    is_sum = reduction == "dim_zero_sum"  # Each part has begun at the default.
                    value = value - default.to(value.device) if is_sum else value
                    known[0] = _PAIRWISE[reduction](known[0].to(value.device), value)  # type: ignore[operator]
                else:
                    known += values

    def _take(self) -> States:
        """Return the states of the metrics that have been updated, and empty those metrics."""
        states = {}
        for name, metric in self.metrics.items():
            if metric.update_called:  # A subclass's `reset` may clear more than the states.
                state = metric.metric_state.items()
                states[name] = {k: list(v) if isinstance(v, list) else [v] for k, v in state}
                Metric.reset(metric)  # A subclass's may clear more than the states.
            metric._computed = None
        return states

    @contextlib.contextmanager
    def _loaded(self, states: States, within: str) -> Iterator[None]:
        """Load `states` into the metrics below `within`, and keep them from all-gathering."""
        metrics = {name: m for name, m in self.metrics.items() if _is_in(name, within)}
        checks = [metric.distributed_available_fn for metric in metrics.values()]
        for name, metric in metrics.items():
            metric.distributed_available_fn = bool
            for key, values in states.get(name, {}).items():
                setattr(metric, key, self._reduce(name, key, values))
            metric._update_count = int(name in states)
        try:
            yield
        finally:
            for metric, check in zip(metrics.values(), checks, strict=True):
                metric.distributed_available_fn = check

    def _reduce(self, name: str, key: str, values: list[Any]) -> Any:
        """Return the value of a metric's state, reduced as among the processes of DDP."""
        metric = self.metrics[name]
        if isinstance(metric._defaults[key], list):
            return list(values)
        if len(values) == 1:
            return values[0].clone()
        reduce: Any = metric._reductions[key]
        kind = getattr(reduce, "__name__", None)
        is_library = type(metric).compute.__module__.startswith("torchmetrics.")
        if kind in (None, "dim_zero_mean") and not is_library:
            advice = f'Declare it as in add_state("{key}", ..., dist_reduce_fx="sum").'
            what = f" has a metric, {name}, whose state {key} cannot be merged over batches"
            raise unsupported(self._module, what, advice)
        if kind == "dim_zero_cat":
            return reduce(values)
        if reduce is None:  # An earlier hook may have left a stack.
            rank = min(value.ndim for value in values)
            return torch.cat([value if value.ndim > rank else value[None] for value in values])
        return reduce(torch.stack(values))

    def state_dict(self) -> States:
        """Return the merged states."""
        return self.states

    def load_state_dict(self, states: Mapping[str, State]) -> None:
        """Replace the merged states."""
        self.states, self._has_states = dict(states), True


def _is_in(name: str, outer: str) -> bool:
    """Return whether `name` is the metric `outer` or a part of it."""
    return name == outer or name.startswith((f"{outer}.", f"{outer}["))


def _is_scalar(value: Any) -> bool:
    """Return whether a value is a tensor of one element."""
    return torch.is_tensor(value) and value.numel() == 1
