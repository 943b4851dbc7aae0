"""Gives a metric that a training step updates with one number, such as its loss, the batch's state.

Such a metric gets one update for each microbatch, where one process would make a single one. So its
states are not merged. They are collected as numbers, and the loss probe finds how they combine.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from raytrainer.state.collection import Collected

State = dict[str, list[Any]]  # A metric's states by name, each as values yet to be reduced.


class WatchedUpdate:
    """Stands in for a metric's `update`, and notes whether a call has had only scalars."""

    def __init__(self, update: Callable[..., Any]) -> None:
        self.update, self.had_scalars = update, False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.had_scalars |= all(map(_is_scalar, (*arguments, *options.values())))
        return self.update(*arguments, **options)


def state_numbers(name: str, state: State) -> dict[str, Any]:
    """Return the values of a metric's state to collect, which are none unless all are scalars."""
    numbers = dict(_named_values(name, state))
    are_scalars = all(torch.is_tensor(value) and value.numel() == 1 for value in numbers.values())
    return {key: value.reshape(()) for key, value in numbers.items()} if are_scalars else {}


def whole_state(name: str, state: State, batch: Collected) -> tuple[State | None, bool]:
    """Return a metric's state for a whole batch, and whether that is known to be inexact.

    `state` is the first microbatch's. The result is None if the parts' states must be merged.
    """
    keys = [key for key, _ in _named_values(name, state)]
    if not all(key in part.numbers for part in batch.parts for key in keys):
        return None, False
    exact, first = [key for key in keys if batch.is_exact[key]], batch.parts[0].numbers
    counts_calls = any(first[key] == batch.numbers[key] == 1 for key in exact)
    is_inexact = any(batch.is_exact[key] is False for key in keys)
    if len(exact) < len(keys) and not counts_calls:
        return None, is_inexact
    numbers = (batch.numbers[key] for key in keys)
    whole = {key: [_like(v, next(numbers)) for v in values] for key, values in state.items()}
    return whole, is_inexact


def _named_values(name: str, state: Mapping[str, list[Any]]) -> Iterator[tuple[str, Any]]:
    """Yield each value of a metric's state, after the name under which it is collected."""
    for key, values in state.items():
        for index, value in enumerate(values):
            yield f"{name}.{key}[{index}]", value


def _like(tensor: torch.Tensor, number: float) -> torch.Tensor:
    """Return a number in the shape and the dtype of a tensor."""
    return torch.full_like(tensor, number if tensor.is_floating_point() else round(number))


def _is_scalar(value: Any) -> bool:
    """Return whether a value is a number, or a tensor without dimensions."""
    return isinstance(value, int | float | np.number) or getattr(value, "ndim", None) == 0
