"""From the `strategy` setting to a `Parallelism`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from raytrainer import checks
from raytrainer.parallel.independent import Independent
from raytrainer.parallel.owned import Owned
from raytrainer.parallel.parallelism import Parallelism
from raytrainer.parallel.strategy import Strategy


def check_strategy(choice: Any) -> None:
    if not isinstance(choice, Strategy):
        checks.choice("strategy", choice, ("ddp", "zero1", "main"))


def make_strategy(choice: str | Strategy) -> Strategy:
    """What applies the gradients. It lives for the run, and its state is saved."""
    return choice if isinstance(choice, Strategy) else Strategy()


def parallelism(choice: str | Strategy, workers: int) -> Callable[..., Parallelism]:
    """What lays the training out over one generation's workers."""
    if isinstance(choice, Strategy):
        return Parallelism if choice.shares_gradients or workers == 1 else Independent
    if choice == "ddp":
        return Parallelism
    return partial(Owned, owners=workers if choice == "zero1" else 1)
