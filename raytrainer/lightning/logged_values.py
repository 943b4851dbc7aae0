"""Reduces what a module passes to `self.log` over steps and epochs, as Lightning does."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raytrainer.global_loss.reductions import REDUCTIONS, reduce_parts
from raytrainer.lightning.metric_states import MetricStates, States
from raytrainer.state.collection import Collected
from raytrainer.utils import validation


class LogCall(NamedTuple):
    """Holds the options of one call of `self.log`, with Lightning's defaults filled in.

    Attributes:
        key: The name under which the call's value is collected.
        metric: The name of the logged metric object, or "" if a number was logged.
    """

    key: str
    hook: str
    name: str
    on_step: bool
    on_epoch: bool
    reduction: str
    metric: str
    to_logger: bool

    def forked(self, suffix: str) -> str:
        """Return the name of the step's or the epoch's value, which differ if both are logged."""
        return f"{self.name}_{suffix}" if self.on_step and self.on_epoch else self.name

    @property
    def size_key(self) -> str:
        """Return the name under which the call's `batch_size` is collected."""
        return f"batch_size of {self.key}"


def reduction_name(reduce_fx: Any) -> str:
    """Return the name of a `reduce_fx`, or raise a `ConfigError` if Lightning would refuse it."""
    name = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
    validation.check_choice("reduce_fx", name, REDUCTIONS)
    return name


class LoggedValues:
    """Keeps the running reductions of an epoch and of a validation, and the newest values.

    Attributes:
        latest: The newest value under each name, which is Lightning's `callback_metrics`.
    """

    def __init__(self, metrics: MetricStates) -> None:
        self._metrics = metrics
        # For "train" and "valid", a call, its running value and its total weight, by hook and name.
        self._running: dict[str, dict[str, list[Any]]] = {"train": {}, "valid": {}}
        self._steps: dict[str, float] = {}  # The values of the training step in progress.
        self._warned: set[str] = set()
        self.latest: dict[str, float] = {}

    def add(self, split: str, call: LogCall, value: float | None, weight: float = 1) -> None:
        """Add one value, such as a whole batch's. A metric object has a value only for a step."""
        if call.on_step and value is not None:
            self.latest[call.name] = self.latest[call.forked("step")] = value
            if call.to_logger and split == "train":
                self._steps[call.forked("step")] = value
        if not (call.on_epoch or call.metric or split == "valid"):
            return
        entry = self._running[split].setdefault(f"{call.hook} {call.name}", [call, None, 0.0])
        if value is None or (call.metric and call.on_epoch):
            return
        if entry[1] is None or not call.on_epoch:
            entry[1:] = value, weight
        elif entry[2] + weight:
            pair, weights = (entry[1], value), (entry[2], weight)
            entry[1:] = reduce_parts(call.reduction, pair, weights), sum(weights)

    def add_batch(self, split: str, batch: Collected, states: States) -> None:
        """Add what a step has logged for a batch. `states` are the metrics' for that batch."""
        calls = {call[0]: LogCall(*call) for part in batch.parts for call in part.value["logs"]}
        for call in calls.values():
            if call.metric:
                has_value = call.on_step and call.metric in states
                value = float(self._metrics.compute(call.metric, states)) if has_value else None
                self.add(split, call, value)
            else:
                self.add(split, call, self._value_of(call, batch, states), _weight_of(call, batch))

    def _value_of(self, call: LogCall, batch: Collected, states: States) -> float:
        """Return a logged number's value for the whole batch, as far as that can be known."""
        if batch.is_exact[call.key]:
            return batch.numbers[call.key]
        values = [part.numbers.get(call.key) for part in batch.parts]
        for name in states:  # It may be what a metric object has returned.
            if None not in values and values == [part.numbers.get(name) for part in batch.parts]:
                return float(self._metrics.compute(name, states))
        if batch.is_exact[call.key] is False and call.name not in self._warned:
            self._warned.add(call.name)
            logging.getLogger("raytrainer").warning(
                f"training_step logs {call.name!r}, which does not follow from a batch's parts. "
                "It is averaged over the parts of each batch. A torchmetrics object would be exact."
            )
        is_constant = len(set(values)) == 1 and values[0] != batch.parts[0].samples
        if batch.is_exact[call.key] is None and call.reduction != "mean" and not is_constant:
            return reduce_parts(call.reduction, [v for v in values if v is not None], ())
        return batch.numbers[call.key]

    def take_step(self) -> dict[str, float]:
        """Return the values to record for the training step that has ended, and forget them."""
        values, self._steps = self._steps, {}
        return values

    def epoch_values(self, split: str, known: Mapping[str, float]) -> dict[str, float]:
        """Return the reduced values of an epoch or a validation, and make them the latest.

        A metric object whose value is `known` is not computed again, as a hook may have reset it.
        """
        values: dict[str, float] = {}
        for call, value, _ in self._running[split].values():
            name = call.forked("epoch") if call.on_epoch else call.name
            if call.metric and call.on_epoch:
                states = self._metrics.states
                value = known[name] if name in known else self._metrics.compute(call.metric, states)
            if value is not None:
                values[name] = values[call.name] = _as_number(call, value)
        self.latest |= values
        return values

    def restart(self, split: str) -> None:
        """Begin a new epoch or validation, and reset the metric objects that were logged."""
        for call, *_ in self._running[split].values():
            if call.metric:
                self._metrics.reset(call.metric)
        self._running[split] = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the running reductions and the newest values."""
        running = {
            split: {key: [tuple(call), *rest] for key, (call, *rest) in entries.items()}
            for split, entries in self._running.items()
        }
        return {"running": running, "steps": self._steps, "latest": self.latest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` has returned."""
        self._running = {
            split: {key: [LogCall(*call), *rest] for key, (call, *rest) in entries.items()}
            for split, entries in state["running"].items()
        }
        self._steps, self.latest = dict(state["steps"]), dict(state["latest"])


def _weight_of(call: LogCall, batch: Collected) -> float:
    """Return a batch's weight in an epoch's mean: the call's `batch_size`, or else its samples."""
    samples: Sequence[int] = [part.samples for part in batch.parts]
    if call.size_key not in batch.numbers:
        return max(sum(samples), 1)
    sizes = [part.numbers.get(call.size_key) for part in batch.parts]
    return (
        sum(samples)
        if sizes == samples and not batch.is_exact[call.size_key]
        else batch.numbers[call.size_key]
    )


def _as_number(call: LogCall, value: Any) -> float:
    """Return a logged value as a float, or raise a `ConfigError` if a metric has given more."""
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        validation.refuse(f"the metric logged as {call.name!r}", value, "it must give one number")
